"""The derived network as a MILP. Its input is the change, and it has one copy of the later layers for each point.

Each value is kept as an affine form in variables that range over [-1, 1], so a form also gives its own bounds.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.operators import Activation, Affine, Max, Operator, Relu, Softmax
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.minimal import Constraints, Norm
from vere_spec.repairer.patch.program import Program
from vere_spec.repairer.problem import Problem

MAX_WEIGHTS = 100_000
MAX_NEURONS = 3_000
"""Beyond these sizes the verifier's bounds take the MILP's place."""


class Bracket(NamedTuple):
    """The best change that a search found, and a lower bound."""

    change: np.ndarray | None
    lower: float
    """No smaller change meets the demands. Infinite if none does."""
    finished: bool = True
    """Whether more time would not have found a change, or a better one."""


def solve(problem: Problem, points: np.ndarray, cap: float, budget: Budget) -> Bracket:
    """The smallest change of at most `cap` that meets the demands at `points`.

    A curved activation is only enclosed between two lines, so that only the lower bound can be relied on.
    """
    if not _fits(problem, len(points)):
        return Bracket(None, cap if any(_is_refuted(problem, point, cap) for point in points) else 0.0)
    seen, norm = problem.features[points], problem.norm
    basis = _basis(seen, norm)
    features = (seen.reshape(-1, seen.shape[2]) @ basis).reshape(*seen.shape[:2], -1)
    neurons, values = len(problem.unchanged), problem.network.nodes[problem.node].size
    program, shifts = Program(), []
    for point in points:
        reach = problem.reach(point, cap)
        copy = _Copy(program, problem, point, reach, norm == "l1" and features.shape[1] == 1)
        copy.require(problem.demands.at(np.array([point])))
        shifts.append((copy.columns[:values], np.where(reach > 0, reach, cap) / cap))
    columns, reach = map(np.concatenate, zip(*shifts, strict=True))
    every = Constraints(features, sparse.diags_array(1 / reach, format="csr"), reach)
    weights, goal = _bounded_change(program, every.matrix(np.arange(len(reach))), columns, norm)
    result = program.minimise(goal, budget)
    if result.status == 2:
        return Bracket(None, cap)
    proved = result.fun if result.status == 0 and result.mip_dual_bound is None else result.mip_dual_bound
    change = None if result.x is None else cap * (result.x[weights[0]] - result.x[weights[1]]).reshape(neurons, -1)
    lower = cap * float(np.clip(proved or 0, 0, 1))
    return Bracket(None if change is None else change @ basis.T, lower, result.status == 0)


def _fits(problem: Problem, points: int) -> bool:
    """Whether the MILP can hold every later operator, and is small enough to be worth building."""
    nodes = problem.network.nodes[problem.node :]
    neurons = sum(node.size for node in nodes if not isinstance(node.operator, Affine))
    weights = 0 if points * problem.features.shape[1] == 1 else problem.unchanged.size
    is_known = all(isinstance(operator, Affine | Activation | Max | Softmax) for operator in problem.later)
    is_known &= not any(operator.may_fail for operator in problem.later)
    return is_known and weights <= MAX_WEIGHTS and max(neurons, nodes[0].size) <= MAX_NEURONS


def _is_refuted(problem: Problem, point: int, cap: float) -> bool:
    """Whether the verifier's bounds show that a clause at this point fails under every change of at most `cap`."""
    import torch

    from vere_spec.bounds.batched.outputs import lower_bounds

    tail, demands = problem.network.tail(problem.node), problem.demands.at(np.array([point]))
    if tail is None:
        return False
    centre, reach = problem.network(demands.x, problem.node), problem.reach(point, cap)
    lower, upper, rows = map(torch.from_numpy, (centre - reach, centre + reach, -demands.rows.toarray()))
    highest = -lower_bounds(tail, lower, upper, rows)[0].numpy()
    return bool((demands.by_clause(highest + (demands.offset - demands.margin)) < 0).any())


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

    def __init__(self, program: Program, problem: Problem, point: int, reach: np.ndarray, shared: bool) -> None:
        """The layer's values move by at most `reach`; if `shared`, only one of them can move that far at a time."""
        self.program, self.columns, self.shared = program, np.zeros(0, int), len(reach) * shared
        forms = problem.network.trace(problem.demands.x[[point]], problem.node)
        forms[-1] = self._plus_variables(forms[-1], reach, np.ones(len(reach), bool))
        for node in problem.network.nodes[problem.node + 1 :]:
            forms.append(self._apply(node.operator, *(self._full(forms[i]) for i in node.inputs)))
        self.outputs = self._full(forms[-1])

    def require(self, demands: Demands) -> None:
        """This point's demands. Each atom has a switch that turns it off, and each clause keeps one on."""
        slack = self.outputs @ demands.rows.T
        slack[0] += demands.offset - demands.margin
        lower, upper = self._bounds(slack)
        possible, certain = upper >= 0, lower >= 0
        clauses = demands.clause == np.arange(len(demands.starts))[:, None]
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
        if isinstance(operator, Activation):
            return self._enclosed(forms[0], operator)
        assert isinstance(operator, Softmax)
        half = np.full(forms[0].shape[1], 0.5)  # only its range is used
        return self._plus_variables(half[None], half, half > 0)

    def _rectified(self, form: np.ndarray, leak: float) -> np.ndarray:
        """The big-M encoding (Tjeng et al., ICLR 2019): each unstable neuron gets a binary variable."""
        lower, upper = self._bounds(form)
        unstable = (lower < 0) & (upper > 0)
        result = self._enclosed(form, Relu(), unstable)
        form, lower, upper = self._full(form), lower[unstable], upper[unstable]
        z, y, active = (
            form[:, unstable],
            result[:, unstable],
            self.program.variables(unstable.sum(), lowest=0, binary=True),
        )
        zero = np.zeros(len(active))
        self._at_least(np.hstack([y, y - z]), np.tile(zero, 2), active[:0], np.zeros((2 * len(active), 0)))
        self._at_least(-y, zero, active, np.diag(upper))
        self._at_least(z - y, lower, active, np.diag(lower))
        return leak * form + (1 - leak) * result

    def _enclosed(self, form: np.ndarray, activation: Activation, free: np.ndarray | None = None) -> np.ndarray:
        """Between two parallel lines. The `free` neurons get a variable for the gap; by default all that have one."""
        lines = activation.parallel_lines(*self._bounds(form))
        result, half = form * lines.upper_slope, (lines.upper_offset - lines.lower_offset) / 2
        result[0] += lines.lower_offset + half
        return self._plus_variables(result, half, half > 0 if free is None else free)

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
