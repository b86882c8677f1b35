"""The smallest change to one layer, between a lower and an upper bound that close in on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.budget import Budget
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Infeasible, Norm, Unsolved, size
from vere_spec.repairer.patch import derived
from vere_spec.repairer.patch.descent import approach, descend, first_order_cost, pursue, restore, unmet
from vere_spec.repairer.patch.gradient import climb

GAP = 1e-4
"""Bounds this close, relative to the cost, count as equal."""
SEARCH_SECONDS = 10.0
"""How long to go on improving an answer when no time limit is given."""
LEAKS = (1e-4, 5e-3)
FARTHEST = 100
"""Changes beyond this multiple of the layer's own size are not looked for."""


@dataclass(frozen=True, eq=False)
class Bracket:
    change: np.ndarray | None
    lower: float
    """No smaller change meets the demands. Infinite if none does."""
    exhausted: bool = False
    """Whether no change of any reasonable size exists."""


def search_budget(budget: Budget) -> Budget:
    return budget.capped(SEARCH_SECONDS) if budget.deadline == np.inf else budget


def solve_layer(layer: Layer, demands: Demands, norm: Norm, budget: Budget) -> Bracket:
    y = layer.outputs(layer.unchanged)
    if not unmet(demands, y).any():
        return Bracket(layer.unchanged, 0.0)
    if np.isneginf(demands.clause_slack(y)).any():  # beyond the range of the last activation
        return Bracket(None, np.inf, True)
    if not layer.is_linear or demands.has_choices:
        return _Bisection(layer, demands, norm, budget).run()
    try:
        change = pursue(layer, demands, layer.unchanged, layer.unchanged, norm, budget)
    except Infeasible:
        return Bracket(None, np.inf, True)
    except Unsolved:
        return Bracket(None, float(first_order_cost(layer, demands, norm).max()))
    return Bracket(change, size(change, norm))


class _Bisection:
    """Asks the derived network for the smallest change under a cap. A lower cap leaves fewer neurons undecided.

    Points join the derived network only once a solution fails at them.
    """

    def __init__(self, layer: Layer, demands: Demands, norm: Norm, budget: Budget) -> None:
        self.layer, self.demands, self.norm = layer, demands, norm
        self.best: np.ndarray | None = None
        self.budget, self.lower = budget, 0.0
        self.points = self._failing(layer.unchanged)[:1]
        self.scale = size(layer.network.weighted(layer.node).weight, norm) or 1.0
        costs = first_order_cost(layer, demands, norm)
        self.guess = float(costs[np.isfinite(costs)].max(initial=0)) or self.scale / 1024
        self.ceiling = np.inf
        """The lowest cap at which nothing could be concluded."""

    @property
    def upper(self) -> float:
        return np.inf if self.best is None else size(self.best, self.norm)

    def run(self) -> Bracket:
        self.budget.report("Looking for a small change")
        self._look()
        self.budget = search_budget(self.budget)
        while not self.budget.spent and self.lower < FARTHEST * self.scale:
            top = min(self.upper, self.ceiling)
            if self.lower >= (1 - GAP) * top or top < GAP * self.guess:
                break
            self.budget.report(f"The smallest change is between {self.lower:.6g} and {self.upper:.6g}")
            self._probe(self._cap(top), top)
        return Bracket(self.best, min(self.lower, self.upper), self.lower >= FARTHEST * self.scale)

    def _look(self) -> None:
        """Local searches from several starts. Once one succeeds, the others share half of the time."""
        layer, demands, norm, budget = self.layer, self.demands, self.norm, self.budget
        if layer.is_linear:
            self._improve(layer.unchanged, budget)
            return
        self._offer(restore(layer, demands, layer.unchanged, norm, budget))
        for leak in LEAKS:
            budget = self._share(budget)
            self._offer(climb(layer, demands, self.guess / 4, leak, norm, budget))
        if self.best is not None:
            self._offer(descend(layer, demands, self.best, norm, self._share(budget)))
        budget = self._share(budget)
        self._improve(approach(layer, demands, norm, budget), budget)
        self._improve(layer.unchanged, self._share(budget))

    def _share(self, budget: Budget) -> Budget:
        return budget if self.best is None else budget.capped(search_budget(self.budget).seconds_left / 2)

    def _improve(self, start: np.ndarray, budget: Budget) -> None:
        if size(start, self.norm) < (1 - GAP) * self.upper:
            if not self.layer.is_linear:
                self._offer(restore(self.layer, self.demands, start, self.norm, budget))
            self._offer(descend(self.layer, self.demands, start, self.norm, budget))

    def _offer(self, change: np.ndarray | None) -> None:
        if change is not None and size(change, self.norm) < self.upper:
            self.best = change

    def _cap(self, top: float) -> float:
        close = derived.is_exact(self.layer) and top == self.upper and self.lower > 0.8 * top
        if top < np.inf and (self.layer.is_linear or close):
            return top * (1 + GAP)
        return min((self.lower + top) / 2, max(2 * self.lower, min(self.guess / 2, top / 16)))

    def _probe(self, cap: float, top: float) -> None:
        if not derived.fits(self.layer, len(self.points)):
            from vere_spec.repairer.patch.refutation import refutes

            if refutes(self.layer, self.demands, self.points, cap, self.norm):
                self.lower = cap
            else:
                self.ceiling = min(cap, 0.99 * top)
            return
        budget = self.budget.capped(self.budget.seconds_left / (1 if cap >= top else 2))
        answer = derived.solve(self.layer, self.demands, self.points, cap, self.norm, budget)
        self.lower, fresh = max(self.lower, answer.lower), self.points[:0]
        if answer.change is not None:
            self._improve(answer.change, self.budget)
            failing = self._failing(answer.change)
            fresh = failing[~np.isin(failing, self.points)][: 4 if self.layer.is_linear else 1]
            self.points = np.concatenate([self.points, fresh])
        if answer.lower < cap and not (answer.finished and len(fresh)):
            self.ceiling = min(cap, 0.99 * top)

    def _failing(self, change: np.ndarray) -> np.ndarray:
        """The points at which `change` fails, those that look dearest to fix first."""
        y, demands = self.layer.outputs(change), self.demands
        owners, missed = demands.point[demands.starts], unmet(demands, y)
        leverage = np.abs(self.layer.features).sum(axis=(1, 2))[owners] + 1e-300
        with np.errstate(over="ignore"):
            points = owners[missed][np.argsort((demands.clause_slack(y) / leverage)[missed], kind="stable")]
        return points[np.sort(np.unique(points, return_index=True)[1])]
