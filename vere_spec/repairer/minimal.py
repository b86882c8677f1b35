"""The smallest change to one layer's weights that meets linear constraints on the layer's values."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog

from vere_spec.budget import Budget

Norm = Literal["linf", "l1"]

TOLERANCE = 1e-9
"""What HiGHS may miss a row by. Rows and costs are scaled to about one first, and its answer is checked unscaled."""
FIRST_BATCH = 48
"""How many violated rows join the first program. Later batches grow with it."""


class Infeasible(Exception):
    """No change of this layer meets the constraints."""


class Unsolved(Exception):
    """Time ran out, or the solver gave up."""


def size(change: np.ndarray, norm: Norm) -> float:
    return float(np.abs(change).max(initial=0) if norm == "linf" else np.abs(change).sum())


def typical_sizes(features: np.ndarray) -> np.ndarray:
    """[features]: the root mean square of each."""
    return np.sqrt(np.square(features).mean(axis=(0, 1)))


@dataclass(frozen=True, eq=False)
class Constraints:
    """`rows @ shift >= need`, where `shift` [points, neurons, positions] is what a change adds to the layer's values.

    A change is [neurons, features]. A dense layer has one position; a convolution's neurons are its filters.
    """

    features: np.ndarray  # [points, positions, features]
    rows: sparse.csr_array  # [constraints, points * neurons * positions]
    need: np.ndarray  # [constraints]

    @property
    def shape(self) -> tuple[int, int]:
        points, positions, features = self.features.shape
        return self.rows.shape[1] // (points * positions), features

    def take(self, chosen: np.ndarray) -> Constraints:
        return Constraints(self.features, self.rows[chosen], self.need[chosen])

    def beyond(self, change: np.ndarray) -> Constraints:
        """The same constraints on what is added to `change`."""
        return Constraints(self.features, self.rows, self.need - self.gains(change))

    def gains(self, change: np.ndarray) -> np.ndarray:
        """[constraints]: the left-hand sides."""
        points, positions, width = self.features.shape
        shift = (self.features.reshape(-1, width) @ change.T).reshape(points, positions, -1)
        return self.rows @ shift.transpose(0, 2, 1).ravel()

    def matrix(self, chosen: np.ndarray) -> sparse.csr_array:
        """[chosen, neurons * features]: these rows as functions of the change."""
        (neurons, width), positions = self.shape, self.features.shape[1]
        terms = self.rows[chosen].tocoo()
        point, neuron, position = np.unravel_index(terms.col, (len(self.features), neurons, positions))
        seen = sparse.coo_array(terms.data[:, None] * self.features[point, position])
        places = terms.row[seen.row], neuron[seen.row] * width + seen.col
        return sparse.csr_array((seen.data, places), shape=(len(chosen), neurons * width))

    def least_costs(self, norm: Norm) -> np.ndarray:
        """[constraints]: a lower bound on the cost of each row alone; exact for a dense layer."""
        return self._costs(self.leverage(norm))

    def exact_costs(self, norm: Norm) -> np.ndarray:
        """[constraints]: the cost of each row alone, which is its need over the dual norm of its coefficients."""
        rows = np.arange(len(self.need))
        parts = (abs(self.matrix(some)) for some in np.array_split(rows, 1 + len(rows) // 256))
        duals = [part.sum(axis=1) if norm == "linf" else part.max(axis=1).toarray().ravel() for part in parts]
        return self._costs(np.concatenate(duals))

    @np.errstate(divide="ignore", invalid="ignore")
    def _costs(self, leverage: np.ndarray) -> np.ndarray:
        return np.where(self.need > 0, self.need / leverage, 0.0)

    def leverage(self, norm: Norm) -> np.ndarray:
        """[constraints]: at least what a change of size one can gain."""
        if norm == "linf":
            return self._absolute.gains(np.ones(self.shape))
        points, positions, _ = self.features.shape
        largest = np.broadcast_to(self._absolute.features.max(axis=2)[:, None], (points, self.shape[0], positions))
        return positions * (self._absolute.rows * largest.ravel()).max(axis=1).toarray().ravel()

    def missed(self, change: np.ndarray) -> np.ndarray:
        """[constraints]: by how much each row fails, beyond the rounding of this very sum."""
        return self.need - self.gains(change) - 1e-11 * self._absolute.gains(np.abs(change))

    @cached_property
    def _absolute(self) -> Constraints:
        return Constraints(np.abs(self.features), abs(self.rows), self.need)


def smallest_change(
    constraints: Constraints, norm: Norm, budget: Budget, usage: np.ndarray | None = None
) -> np.ndarray:
    """[neurons, features]. Rows join the program only once a solution violates them.

    Many changes share the least L-infinity norm. Of those, this is the one with the least sum of `usage * |change|`,
    where `usage` [features] is how large each feature usually is.
    """
    change = np.zeros(constraints.shape)
    if not (constraints.need > 0).any():
        return change
    if np.isinf(constraints.least_costs("linf")).any():
        raise Infeasible
    leverage = np.maximum(constraints.leverage("linf"), np.finfo(float).tiny)
    prices = np.broadcast_to(1.0 if usage is None else usage / (usage.max() or 1) + 1e-3, constraints.shape).ravel()
    active = np.zeros(len(leverage), bool)
    extra = np.zeros(len(leverage))
    while ((missed := constraints.missed(change)) > 0).any():
        fresh = np.flatnonzero((missed > 0) & ~active)
        if not len(fresh) and change.any():  # rows are met only within the solver's tolerance: ask for that much more
            extra += (missed > 0) * (3 * extra + missed + TOLERANCE * np.abs(change).max() * leverage / change.size)
        worst = np.argsort(-missed[fresh] / leverage[fresh], kind="stable")
        active[fresh[worst[: FIRST_BATCH + active.sum() // 2]]] = True
        chosen = np.flatnonzero(active)
        try:
            flat = _solve(constraints.matrix(chosen), (constraints.need + extra)[chosen], norm, prices, budget)
        except Infeasible:
            if not extra.any():
                raise
            break  # the rows leave no room at all, as two that form an equation
        change = flat.reshape(constraints.shape)
    return change


def _solve(matrix: sparse.csr_array, need: np.ndarray, norm: Norm, prices: np.ndarray, budget: Budget) -> np.ndarray:
    """[columns]: the smallest `w` with `matrix @ w >= need`."""
    used, change = np.unique(matrix.indices), np.zeros(matrix.shape[1])
    largest = abs(matrix).max(axis=1).toarray().ravel()
    matrix, need = sparse.csr_array(matrix[:, used] / largest[:, None]), need / largest
    unit = (need / abs(matrix).sum(axis=1)).max() if norm == "linf" else need.max()
    if unit > 0:
        need = np.maximum(need / unit, -1e12)
        if norm == "linf":
            change[used] = unit * _least_largest(matrix, need, prices[used], budget)
        else:
            change[used] = unit * _least_sum(matrix, need, np.ones(len(used)), np.inf, budget)
    return change


def _least_largest(matrix: sparse.csr_array, need: np.ndarray, prices: np.ndarray, budget: Budget) -> np.ndarray:
    """Solved for `w / cost` and `1 / cost`, so that the norm is a bound on each variable and adds no rows."""
    columns = matrix.shape[1]
    if len(need) == 1:
        return np.sign(matrix.toarray()[0]) * need / abs(matrix).sum()
    bounds = np.vstack([np.tile([-1.0, 1.0], (columns, 1)), [0.0, np.inf]])
    goal = np.append(np.zeros(columns), -1.0)
    result = _highs(goal, sparse.hstack([-matrix, need[:, None]]), np.zeros(len(need)), bounds, budget)
    direction, inverse = result.x[:-1], result.x[-1]
    if inverse < 10 * TOLERANCE:
        raise Infeasible
    # A variable whose bound has a price is on that bound in every optimum. The others are free to shrink.
    free = np.abs(result.lower.marginals + result.upper.marginals)[:-1] <= TOLERANCE * inverse
    if free.any():
        rest = np.minimum(need * inverse, matrix @ direction) - matrix @ np.where(free, 0, direction)
        with suppress(Infeasible, Unsolved):  # then the first optimum stands
            direction[free] = _least_sum(matrix[:, free], rest, prices[free], 1.0, budget)
    return direction / inverse


def _least_sum(
    matrix: sparse.csr_array, need: np.ndarray, prices: np.ndarray, limit: float, budget: Budget
) -> np.ndarray:
    """Each variable is a rise minus a fall, which makes the sum of absolute values linear."""
    result = _highs(np.tile(prices, 2), sparse.hstack([-matrix, matrix]), -need, (0, limit), budget)
    rise, fall = result.x.reshape(2, -1)
    return rise - fall


def _highs(goal: np.ndarray, matrix: sparse.sparray, limits: np.ndarray, bounds: Any, budget: Budget) -> OptimizeResult:
    options = {"primal_feasibility_tolerance": TOLERANCE, "dual_feasibility_tolerance": TOLERANCE, "presolve": False}
    for method in ("highs-ds", "highs-ipm"):
        if budget.spent:
            break
        timed = {**options, "time_limit": budget.seconds_left}
        result = linprog(goal, matrix, limits, bounds=bounds, method=method, options=timed)
        if result.status == 0:
            return result
        if result.status == 2:
            raise Infeasible
    raise Unsolved
