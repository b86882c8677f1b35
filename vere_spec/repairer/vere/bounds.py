"""CROWN (Zhang et al., NeurIPS 2018) for one neuron at a time: lower bounds on a score as its value sweeps an interval.

The perturbation has one dimension, so a line is held as its values at the interval's two ends. These bounds only guide
a repair; they ignore rounding and prove nothing.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from vere_spec.operators import Activation, Lines, Operator, Weighted
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.vere.hidden import HiddenLayer

CHUNK = 2**17
"""Numbers in the largest array of one step: small enough for the processor's cache."""
MOST_ATOMS = 15
"""Where all atoms must hold, as with a classifier's labels, only this many are bounded: those with the least slack."""


class Bounds(NamedTuple):
    """Lower bounds on the score, for each point, neuron and interval."""

    ends: np.ndarray  # [2, points, neurons, intervals]: at the interval's two ends
    least: np.ndarray  # [points, neurons, intervals]: anywhere in it


def bound(layer: HiddenLayer, values: np.ndarray, demands: Demands, neurons: np.ndarray, edges: np.ndarray) -> Bounds:
    """`values` is [points, all neurons]; `edges` is [len(neurons), intervals + 1] and cuts each neuron's range.

    Every point must have clauses of the same sizes.
    """
    sums, atoms = layer.next_layer.forward(values), np.arange(len(demands.point)).reshape(len(values), -1).T
    if len(atoms) > MOST_ATOMS and not demands.has_choices:
        order = np.argsort(demands.slack(layer.outputs(sums))[atoms], axis=0)
        atoms = np.take_along_axis(atoms, order[:MOST_ATOMS], axis=0)
    terms, outputs = demands.rows[atoms.ravel()].tocoo(), layer.network.outputs
    directions = np.zeros((*atoms.shape, outputs), values.dtype)
    directions.reshape(-1, outputs)[terms.row, terms.col % outputs] = terms.data
    offsets, clauses = demands.offset[atoms].astype(values.dtype), demands.clause[atoms[:, 0]]

    def score(lines: np.ndarray) -> np.ndarray:
        return np.min([lines[clauses == clause].max(axis=0) for clause in np.unique(clauses)], axis=0)

    ends = np.stack([edges[:, :-1], edges[:, 1:]]).astype(values.dtype)
    nodes = layer.network.nodes[layer.next_node :]
    width = max((node.size for node in nodes if isinstance(node.operator, Activation)), default=2)
    step, found = max(1, CHUNK // (atoms.size * ends.shape[2] * width)), []
    for start in range(0, len(neurons), step):
        some = neurons[start : start + step]
        moves = ends[:, None, start : start + step] - values[:, some, None]
        lines = _atom_lines(layer, sums, layer.next_layer.weight.T[some], moves, directions)
        lines = lines + offsets[:, None, :, None, None]
        found.append((score(lines), score(lines.min(axis=1))))
    return Bounds(*(np.concatenate(parts, axis=-2) for parts in zip(*found, strict=True)))


def _atom_lines(
    layer: HiddenLayer, sums: np.ndarray, columns: np.ndarray, moves: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """[atoms, 2, points, neurons, intervals], when `sums` gains `moves` [2, points, neurons, intervals] x `columns`."""
    operators = layer.behind
    affine = [operator for operator in operators if isinstance(operator, Weighted)]
    if len(affine) == len(operators):  # the lines are exact, and need no array as wide as a layer
        now = np.vecdot(directions, layer.outputs(sums))
        slopes = reduce(_times, [operator.weight for operator in reversed(affine)], directions) @ columns.T
        return now[:, None, :, None, None] + slopes[:, None, :, :, None] * moves
    first = sums[:, None, None] + moves[..., None] * columns[:, None]
    relaxations = _relaxations(operators, first)
    coefficients, constant = directions[:, :, None, None], np.zeros(1, sums.dtype)
    for operator in reversed(operators):
        if isinstance(operator, Weighted):
            constant = constant + coefficients @ operator.bias
            coefficients = _times(coefficients, operator.weight)
            continue
        lines, negative = relaxations.pop(), np.minimum(coefficients, 0)
        constant = constant + np.vecdot(negative, lines.upper_offset - lines.lower_offset)
        if np.ndim(lines.lower_offset):
            constant += np.vecdot(coefficients, lines.lower_offset)
        coefficients = coefficients * lines.lower_slope + negative * (lines.upper_slope - lines.lower_slope)
    return np.vecdot(coefficients[:, None], first) + constant[:, None]


def _relaxations(operators: list[Operator], first: np.ndarray) -> list[Lines]:
    """Each activation's relaxation, from lines that are carried forward."""
    lower, upper, found = first, first, list[Lines]()
    count = sum(isinstance(operator, Activation) for operator in operators)
    for operator in operators:
        if isinstance(operator, Activation):
            found.append(lines := operator.lines(lower.min(axis=0), upper.max(axis=0)))
            if len(found) == count:
                break
            if not operator.is_increasing:  # a falling line is lowest at the upper bound
                under = np.where(lines.lower_slope < 0, upper, lower)
                lower, upper = under, np.where(lines.upper_slope < 0, lower, upper)
            lower = lines.lower_slope * lower + lines.lower_offset
            upper = lines.upper_slope * upper + lines.upper_offset
        elif isinstance(operator, Weighted):
            centre = _times(upper + lower, operator.weight.T / 2) + operator.bias
            radius = _times(upper - lower, np.abs(operator.weight.T) / 2)
            lower, upper = centre - radius, centre + radius
    return found


def _times(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`weight` is a matrix, or the diagonal of one."""
    if weight.ndim == 1:
        return rows * weight
    return (rows.reshape(-1, len(weight)) @ weight).reshape(*rows.shape[:-1], -1)
