"""CROWN for one neuron at a time: linear lower bounds on a score while that neuron's value sweeps an interval.

The perturbation has one dimension, so a line is held as its values at the interval's two ends. These bounds only guide
a repair; they ignore rounding and prove nothing.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from vere_spec.operators import Operator, Relu, Sigmoid
from vere_spec.repairer.vere.score import Score
from vere_spec.repairer.vere.site import Stages

CHUNK = 2**17
"""Numbers in the largest array of one step: small enough for the processor's cache."""


class Relaxation(NamedTuple):
    """Two lines that enclose an activation."""

    lower_slope: np.ndarray
    lower_offset: np.ndarray | float
    upper_slope: np.ndarray
    upper_offset: np.ndarray


class Bounds(NamedTuple):
    """Lower bounds on the score, for each point, neuron and interval."""

    ends: np.ndarray  # [2, points, neurons, intervals]: at the interval's two ends
    least: np.ndarray  # [points, neurons, intervals]: anywhere in it


def run(stages: Stages, sums: np.ndarray) -> np.ndarray:
    """The outputs, given the result of the first affine map."""
    for (_, activation), (dense, _) in itertools.pairwise(stages):
        assert activation is not None
        sums = dense.forward(activation.forward(sums))
    return sums


def bound(stages: Stages, values: np.ndarray, score: Score, neurons: np.ndarray, edges: np.ndarray) -> Bounds:
    """`values` is [points, all neurons]; `edges` is [len(neurons), intervals + 1] and cuts each neuron's range."""
    sums = stages[0][0].forward(values)
    directions, offsets = (part.astype(values.dtype) for part in score.atoms(run(stages, sums)))
    columns = stages[0][0].weight.T
    ends = np.stack([edges[:, :-1], edges[:, 1:]]).astype(values.dtype)
    width = max((len(dense.bias) for dense, _ in stages[:-1]), default=2)
    step = max(1, CHUNK // (directions[..., 0].size * ends.shape[2] * width))
    found = []
    for start in range(0, len(neurons), step):
        some = neurons[start : start + step]
        moves = ends[:, None, start : start + step] - values[:, some, None]
        atoms = _atom_lines(stages, sums, columns[some], moves, directions) + offsets[:, None, :, None, None]
        found.append((score.combine(atoms), score.combine(atoms.min(axis=1))))
    return Bounds(*(np.concatenate(parts, axis=-2) for parts in zip(*found, strict=True)))


def _atom_lines(
    stages: Stages, sums: np.ndarray, columns: np.ndarray, moves: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """[atoms, 2, points, neurons, intervals], when `sums` gains `moves` [2, points, neurons, intervals] x `columns`."""
    if len(stages) == 1:
        now, slopes = np.vecdot(directions, sums), directions @ columns.T
        return now[:, None, :, None, None] + slopes[:, None, :, :, None] * moves
    first = sums[:, None, None] + moves[..., None] * columns[:, None]
    coefficients, constant = directions[:, :, None, None], np.zeros(1, sums.dtype)
    for (dense, _), lines in zip(stages[:0:-1], _relaxations(stages, first)[::-1], strict=True):
        constant = constant + coefficients @ dense.bias
        coefficients = _times(coefficients, dense.weight)
        negative = np.minimum(coefficients, 0)
        constant = constant + np.vecdot(negative, lines.upper_offset - lines.lower_offset)
        if np.ndim(lines.lower_offset):
            constant += np.vecdot(coefficients, lines.lower_offset)
        coefficients = coefficients * lines.lower_slope + negative * (lines.upper_slope - lines.lower_slope)
    return np.vecdot(coefficients[:, None], first) + constant[:, None]


def _relaxations(stages: Stages, first: np.ndarray) -> list[Relaxation]:
    """Each activation's relaxation, from lines that are carried forward."""
    lower = upper = first
    found = [relax(stages[0][1], first.min(axis=0), first.max(axis=0))]
    for dense, activation in stages[1:-1]:
        lines = found[-1]
        lower, upper = lines.lower_slope * lower + lines.lower_offset, lines.upper_slope * upper + lines.upper_offset
        centre = _times(upper + lower, dense.weight.T / 2) + dense.bias
        radius = _times(upper - lower, np.abs(dense.weight.T) / 2)
        lower, upper = centre - radius, centre + radius
        found.append(relax(activation, lower.min(axis=0), upper.max(axis=0)))
    return found


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (rows.reshape(-1, len(matrix)) @ matrix).reshape(*rows.shape[:-1], -1)


def relax(activation: Operator | None, lower: np.ndarray, upper: np.ndarray) -> Relaxation:
    assert activation is not None
    if isinstance(activation, Relu):
        below, above, leak = np.minimum(lower, 0), np.maximum(upper, 0), activation.leak
        share = above / (above - below + np.finfo(lower.dtype).tiny)
        slopes = np.rint(share), share
        lower_slope, upper_slope = (leak + (1 - leak) * slope for slope in slopes) if leak else slopes
        return Relaxation(lower_slope, 0.0, upper_slope, (leak - upper_slope) * below)
    # An S-curve is farthest from its chord where it has the chord's slope.
    stretch = 2 if isinstance(activation, Sigmoid) else 1
    rise = activation.forward(upper) - activation.forward(lower)
    slope = np.clip(rise / np.maximum(upper - lower, 1e-6), 1e-7, 1 / stretch**2)
    turn = stretch * np.arccosh(np.maximum(1, 1 / (stretch * np.sqrt(slope))))
    gaps = [
        activation.forward(at) - slope * at for at in (lower, upper, *(np.clip(t, lower, upper) for t in (-turn, turn)))
    ]
    return Relaxation(slope, np.min(gaps, axis=0), slope, np.max(gaps, axis=0))
