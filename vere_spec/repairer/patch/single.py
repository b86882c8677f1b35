"""The smallest change to one layer, between a lower and an upper bound that close in on it."""

from __future__ import annotations

import numpy as np

from vere_spec.budget import Budget
from vere_spec.repairer.minimal import Infeasible, Unsolved
from vere_spec.repairer.patch import derived
from vere_spec.repairer.patch.derived import Bracket
from vere_spec.repairer.patch.descent import local_minimum, newton, projected_gradient
from vere_spec.repairer.problem import Problem

GAP = 1e-4
"""Bounds this close, relative to the cost, count as equal."""
SEARCH_SECONDS = 10.0
"""How long to go on improving an answer when no time limit is given."""
LEAKS = (1e-4, 5e-3)
"""One gradient search is made with each of these slopes for the neurons that are off."""
FARTHEST = 100
"""Changes beyond this multiple of the layer's own size are not looked for."""


def search_budget(budget: Budget) -> Budget:
    return budget.capped(SEARCH_SECONDS) if budget.deadline == np.inf else budget


def solve_layer(problem: Problem, budget: Budget) -> Bracket:
    demands, unchanged = problem.demands, problem.unchanged
    if not problem.unmet(unchanged).any():
        return Bracket(unchanged, 0.0)
    if np.isneginf(demands.by_clause(demands.slack(problem.outputs(unchanged)))).any():
        return Bracket(None, np.inf)  # a threshold lies beyond the range of the last activation
    if not problem.is_linear or demands.has_choices:
        return _Bisection(problem, budget).run()
    try:
        change = problem.solve(problem.tangent(unchanged), budget)
    except Infeasible:
        return Bracket(None, np.inf)
    except Unsolved:
        return Bracket(None, float(problem.first_order_costs().max()), finished=False)
    return Bracket(change, problem.cost(change))


class _Bisection:
    """Asks the derived network for the smallest change under a cap. A lower cap leaves fewer neurons unstable.

    Points join the derived network only once a solution fails at them.
    """

    def __init__(self, problem: Problem, budget: Budget) -> None:
        self.problem, self.budget, self.lower = problem, budget, 0.0
        self.best: np.ndarray | None = None
        self.points = self._failing(problem.unchanged)[:1]
        self.scale = problem.cost(problem.operator.weight) or 1.0
        costs = problem.first_order_costs()
        self.guess = float(costs[np.isfinite(costs)].max(initial=0)) or self.scale / 1024
        self.ceiling = np.inf
        """The lowest cap at which nothing could be concluded."""

    @property
    def upper(self) -> float:
        return np.inf if self.best is None else self.problem.cost(self.best)

    def run(self) -> Bracket:
        self.budget.report("Looking for a small change")
        self._search_locally()
        self.budget = search_budget(self.budget)
        while not self.budget.spent and self.lower < FARTHEST * self.scale:
            top = min(self.upper, self.ceiling)
            if self.lower >= (1 - GAP) * top or top < GAP * self.guess:
                break
            self.budget.report(f"The smallest change is between {self.lower:.6g} and {self.upper:.6g}")
            cap = self._cap(top)
            if not self._probe(cap, is_last=cap >= top):
                self.ceiling = min(cap, 0.99 * top)
        finished = self.lower >= min((1 - GAP) * self.upper, FARTHEST * self.scale)
        return Bracket(self.best, min(self.lower, self.upper), finished)

    def _search_locally(self) -> None:
        """From several starts. Once one succeeds, the others share half of the time."""
        problem, budget = self.problem, self.budget
        if not problem.is_linear:
            self._offer(newton(problem, problem.unchanged, budget))
            for leak in LEAKS:
                budget = self._share(budget)
                self._offer(projected_gradient(problem, self.guess / 4, leak, budget))
            if self.best is not None:
                self._offer(local_minimum(problem, self.best, self._share(budget)))
        self._improve(problem.unchanged, self._share(budget))

    def _share(self, budget: Budget) -> Budget:
        return budget if self.best is None else budget.capped(search_budget(self.budget).seconds_left / 2)

    def _improve(self, start: np.ndarray, budget: Budget) -> None:
        if self.problem.cost(start) < (1 - GAP) * self.upper:
            if not self.problem.is_linear:
                self._offer(newton(self.problem, start, budget))
            self._offer(local_minimum(self.problem, start, budget))

    def _offer(self, change: np.ndarray | None) -> None:
        if change is not None and self.problem.cost(change) < self.upper:
            self.best = change

    def _cap(self, top: float) -> float:
        is_exact = all(operator.is_piecewise_linear for operator in self.problem.later)
        is_close = is_exact and top == self.upper and self.lower > 0.8 * top
        if top < np.inf and (self.problem.is_linear or is_close):
            return top * (1 + GAP)
        return min((self.lower + top) / 2, max(2 * self.lower, min(self.guess / 2, top / 16)))

    def _probe(self, cap: float, is_last: bool) -> bool:
        """Whether the lower bound reached the cap, or a point was found that the derived network lacked."""
        budget = self.budget.capped(self.budget.seconds_left / (1 if is_last else 2))
        answer = derived.solve(self.problem, self.points, cap, budget)
        self.lower, fresh = max(self.lower, answer.lower), self.points[:0]
        if answer.change is not None:
            self._improve(answer.change, self.budget)
            failing = self._failing(answer.change)
            fresh = failing[~np.isin(failing, self.points)][: 4 if self.problem.is_linear else 1]
            self.points = np.concatenate([self.points, fresh])
        return answer.lower >= cap or (answer.finished and len(fresh) > 0)

    def _failing(self, change: np.ndarray) -> np.ndarray:
        """The points at which `change` fails, those that look dearest to fix first."""
        problem, demands = self.problem, self.problem.demands
        owners, missed = demands.point[demands.starts], problem.unmet(change)
        leverage = np.abs(problem.features).sum(axis=(1, 2))[owners] + 1e-300
        with np.errstate(over="ignore"):
            room = demands.by_clause(demands.slack(problem.outputs(change))) / leverage
        points = owners[missed][np.argsort(room[missed], kind="stable")]
        return points[np.sort(np.unique(points, return_index=True)[1])]
