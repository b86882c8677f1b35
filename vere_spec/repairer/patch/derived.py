"""The derived network, whose input is the change and which has one copy of the later layers for each point, as a MILP.

Each value is kept as an affine form in variables that range over [-1, 1], so a form also gives its own bounds.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.operators import Affine, Max, Operator, Relu, Sigmoid, Tanh
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Constraints, Norm
from vere_spec.repairer.patch.program import Program

MAX_WEIGHTS = 100_000
MAX_NEURONS = 3_000


@dataclass(frozen=True)
class Answer:
    lower: float
    """No smaller change meets the demands at these points."""
    change: np.ndarray | None
    finished: bool


def fits(layer: Layer, points: int) -> bool:
    """Whether a program for this many points is small enough to be worth building."""
    neurons = sum(node.size for node in layer.network.nodes[layer.node :] if not isinstance(node.operator, Affine))
    one_row = points * layer.features.shape[1] == 1
    weights = 0 if one_row else layer.unchanged.size
    return weights <= MAX_WEIGHTS and max(neurons, layer.network.nodes[layer.node].size) <= MAX_NEURONS


def is_exact(layer: Layer) -> bool:
    """Otherwise a curve is only enclosed between two lines, and the program gives only a lower bound."""
    return all(isinstance(node.operator, Affine | Relu | Max) for node in layer.network.nodes[layer.node :])


def solve(layer: Layer, demands: Demands, points: np.ndarray, cap: float, norm: Norm, budget: Budget) -> Answer:
    """The smallest change of at most `cap` that meets the demands at `points`."""
    seen = layer.features[points]
    basis = _basis(seen, norm)
    features = (seen.reshape(-1, seen.shape[2]) @ basis).reshape(*seen.shape[:2], -1)
    neurons, values = len(layer.unchanged), layer.network.nodes[layer.node].size
    program, shifts = Program(), []
    for point in points:
        reach = layer.reach(point, cap, norm)
        copy = _Copy(program, layer, point, reach, norm == "l1" and features.shape[1] == 1)
        copy.require(demands, point)
        shifts.append((copy.columns[:values], np.where(reach > 0, reach, cap) / cap))
    columns, reach = map(np.concatenate, zip(*shifts, strict=True))
    every = Constraints(features, sparse.diags_array(1 / reach, format="csr"), reach)
    weights, goal = _bounded_change(program, every.matrix(np.arange(len(reach))), columns, norm)
    result = program.minimise(goal, budget)
    if result.status == 2:
        return Answer(cap, None, True)
    proved = result.fun if result.status == 0 and result.mip_dual_bound is None else result.mip_dual_bound
    change = None if result.x is None else cap * (result.x[weights[0]] - result.x[weights[1]]).reshape(neurons, -1)
    lower = cap * float(np.clip(proved or 0, 0, 1))
    return Answer(lower, None if change is None else change @ basis.T, result.status == 0)


def _basis(features: np.ndarray, norm: Norm) -> sparse.csc_array:
    """[features, kept]: the ways of changing a neuron's weights that matter. One point leaves only one."""
    rows = features.reshape(-1, features.shape[2])
    units = sparse.eye_array(rows.shape[1], format="csc")
    if len(rows) > 1 and rows.any():
        return units[:, np.flatnonzero(rows.any(axis=0))]
    return sparse.csc_array(np.sign(rows[:1]).T) if norm == "linf" else units[:, [np.abs(rows[0]).argmax()]]


def _bounded_change(
    program: Program, effect: sparse.csr_array, shifts: np.ndarray, norm: Norm
) -> tuple[np.ndarray, int]:
    """Adds the weights' rises and falls [2, weights], which cause `shifts`, and their norm. Returns their columns."""
    count = effect.shape[1]
    weights, goal = program.variables(2 * count, lowest=0), program.variables(1, lowest=0)
    link = sparse.hstack([effect, -effect, -sparse.eye_array(len(shifts))])
    program.require(link, np.concatenate([weights, shifts]), np.zeros(len(shifts)), equal=True)
    groups = sparse.eye_array(count) if norm == "linf" else sparse.csr_array(np.ones((1, count)))
    limit = sparse.hstack([-groups, -groups, np.ones((groups.shape[0], 1))])
    program.require(limit, np.concatenate([weights, goal]), np.zeros(groups.shape[0]))
    return weights.reshape(2, -1), int(goal[0])


class _Copy:
    """The later layers at one point. A form is [1 + variables, size]: a constant row, then the variables' factors."""

    def __init__(self, program: Program, layer: Layer, point: int, reach: np.ndarray, shared: bool) -> None:
        """The layer's values move by at most `reach`; if `shared`, only one of them can move that far at a time."""
        self.program, self.columns, self.shared = program, np.zeros(0, int), len(reach) * shared
        forms = layer.network.trace(layer.x[[point]], layer.node)
        forms[-1] = self._plus_variables(forms[-1], reach, np.ones(len(reach), bool))
        for node in layer.network.nodes[layer.node + 1 :]:
            forms.append(self._apply(node.operator, *(self._full(forms[i]) for i in node.inputs)))
        self.outputs = self._full(forms[-1])

    def require(self, demands: Demands, point: int) -> None:
        """Each atom has a switch that turns it off, and each clause keeps one on."""
        atoms, width = np.flatnonzero(demands.point == point), self.outputs.shape[1]
        slack = self.outputs @ demands.rows[atoms][:, point * width : (point + 1) * width].T
        slack[0] += (demands.offset - demands.margin)[atoms]
        lower, upper = self._bounds(slack)
        possible, certain = upper >= 0, lower >= 0
        clauses = demands.clause[atoms] == np.unique(demands.clause[atoms])[:, None]
        clauses = clauses[~(clauses & certain).any(axis=1)] & possible
        kept = clauses.any(axis=0)
        on = self.program.variables(kept.sum(), lowest=0, binary=True)
        self._at_least(slack[:, kept], lower[kept], on, np.diag(lower[kept]))
        self.program.require(clauses[:, kept] * 1.0, on, np.ones(len(clauses)))

    def _apply(self, operator: Operator, *forms: np.ndarray) -> np.ndarray:
        if isinstance(operator, Affine):
            result = operator.forward(*forms)
            result[1:] -= operator.forward(*(np.zeros_like(form[:1]) for form in forms))
            return result
        if isinstance(operator, Relu):
            return self._rectified(forms[0], operator.leak)
        if isinstance(operator, Max):
            largest = forms[0][:, operator.index[0]]
            for index in operator.index[1:]:
                rise = self._rectified(self._full(forms[0][:, index]) - largest, 0)
                largest = self._full(largest) + rise
            return largest
        if isinstance(operator, Sigmoid | Tanh):
            return self._curved(operator, forms[0])
        half = np.full(forms[0].shape[1], 0.5)  # of a Softmax, only its range is used
        return self._plus_variables(half[None], half, half > 0)

    def _rectified(self, form: np.ndarray, leak: float) -> np.ndarray:
        lower, upper = self._bounds(form)
        bends = (lower < 0) & (upper > 0)
        slope = np.where(bends, upper / np.where(bends, upper - lower, 1), lower >= 0)
        half = -slope * lower * bends / 2
        result = form * slope
        result[0] += half
        result = self._plus_variables(result, half, bends)
        form, lower, upper = self._full(form), lower[bends], upper[bends]
        z, y, active = form[:, bends], result[:, bends], self.program.variables(bends.sum(), lowest=0, binary=True)
        zero = np.zeros(len(active))
        self._at_least(np.hstack([y, y - z]), np.tile(zero, 2), active[:0], np.zeros((2 * len(active), 0)))
        self._at_least(-y, zero, active, np.diag(upper))
        self._at_least(z - y, lower, active, np.diag(lower))
        return leak * form + (1 - leak) * result

    def _curved(self, curve: Sigmoid | Tanh, form: np.ndarray) -> np.ndarray:
        """Between two lines parallel to the chord. They touch the curve at an end, or where its slope is theirs."""
        lower, upper = self._bounds(form)
        slope = (curve.forward(upper) - curve.forward(lower)) / np.maximum(upper - lower, 1e-300)
        stretch = 2 if isinstance(curve, Sigmoid) else 1
        touch = stretch * np.arctanh(np.sqrt(np.clip(1 - stretch**2 * slope, 0, 1 - 1e-15)))
        places = np.clip([lower, upper, touch, -touch], lower, upper)
        gaps = curve.forward(places) - slope * places
        result, half = form * slope, np.ptp(gaps, axis=0) / 2
        result[0] += gaps.min(axis=0) + half
        return self._plus_variables(result, half, half > 0)

    def _at_least(self, form: np.ndarray, least: np.ndarray, switches: np.ndarray, factors: np.ndarray) -> None:
        """`form + factors @ switches >= least`."""
        columns = np.concatenate([self.columns, switches])
        self.program.require(np.hstack([form[1:].T, factors]), columns, least - form[0])

    def _plus_variables(self, form: np.ndarray, factors: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        form = np.vstack([self._full(form), np.diag(factors)[wanted]])
        self.columns = np.concatenate([self.columns, self.program.variables(int(wanted.sum()))])
        return form

    def _full(self, form: np.ndarray) -> np.ndarray:
        return np.pad(form, [(0, 1 + len(self.columns) - len(form)), (0, 0)])

    def _bounds(self, form: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shared, own = np.split(np.abs(form[1:]), [self.shared])
        radius = shared.max(axis=0, initial=0) + own.sum(axis=0)
        return form[0] - radius, form[0] + radius
