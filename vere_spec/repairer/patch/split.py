"""3M-DNN (Refaeli and Katz, 2021): a change to several layers, found by a search over the values between them."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Changes, changed
from vere_spec.repairer.minimal import Constraints, Infeasible, Norm, Unsolved, size
from vere_spec.repairer.patch.descent import local_minimum
from vere_spec.repairer.patch.single import search_budget, solve_layer
from vere_spec.repairer.problem import Problem

EXPECTED_STEPS = 6
"""The default grid is so fine that a good answer should lie this many steps from zero."""


def total(changes: Changes, norm: Norm) -> float:
    return size(np.array([size(change, norm) for change in changes.values()]), norm)


class Grid:
    """A grid point gives each neuron of each cut layer a whole number of steps, from `-reach` to `reach`.

    Each part of the network is one single-layer problem. A part that ends at a cut must move each neuron's weighted
    sum at least that far, at every point that fails. The last part must then meet the demands.
    """

    def __init__(
        self,
        network: Network,
        demands: Demands,
        cuts: list[int],
        norm: Norm,
        budget: Budget,
        biases: bool = False,
        step: float | None = None,
        reach: int = 2 * EXPECTED_STEPS,
    ) -> None:
        self.norm, self.reach, self.biases = norm, reach, biases
        self.first = Problem.of(network, cuts[0], demands, norm, biases)
        self.offset = cuts[0] - self.first.node
        """How many nodes in front of the first cut are evaluated only once."""
        self.cuts, self.last = [cut - self.offset for cut in cuts], network.layers[-1] - self.offset
        self.widths = [len(network.weighted(cut).weight) for cut in cuts]
        self.failing = np.unique(demands.point[demands.starts][self.first.unmet(self.first.unchanged)])

        self.best: Changes | None = None
        self.history: list[float] = []
        """The best cost after each grid point."""
        self.costs: dict[bytes, float] = {}
        self.budget = budget.capped(budget.seconds_left / 2)
        alone = solve_layer(self._problem(self.last, {}), self.budget).change
        self.alone = self._record(self.origin, None if alone is None else {self.last: alone})
        """The cost of changing the last layer alone."""
        self.budget = search_budget(budget)
        self._first_unit = self._unit(self.first)
        self.steps = [step] * len(cuts) if step else self._default_steps()

    @property
    def origin(self) -> np.ndarray:
        return np.zeros(sum(self.widths), int)

    @property
    def lowest(self) -> float:
        return self.history[-1]

    @property
    def is_open(self) -> bool:
        """Whether there is time left, and anything left to gain."""
        return not self.budget.spent and self.lowest > 0 and len(self.costs) < (2 * self.reach + 1) ** sum(self.widths)

    @property
    def changes(self) -> Changes | None:
        """The best so far, by the whole network's nodes."""
        return None if self.best is None else {node + self.offset: change for node, change in self.best.items()}

    def cost(self, levels: np.ndarray) -> float:
        """Infinite off the grid, where a part has no solution, and once time has run out."""
        if np.abs(levels).max() > self.reach:
            return np.inf
        if levels.tobytes() not in self.costs and not self.budget.spent:
            self._record(levels, self._solve(levels))
        return self.costs.get(levels.tobytes(), np.inf)

    def _record(self, levels: np.ndarray, changes: Changes | None) -> float:
        cost = self.costs[levels.tobytes()] = np.inf if changes is None else total(changes, self.norm)
        lowest = self.lowest if self.history else np.inf
        if cost < lowest:
            self.best = changes
            self.budget.report(f"The best change so far costs {cost:.6g}")
        self.history.append(min(cost, lowest))
        return cost

    def _solve(self, levels: np.ndarray) -> Changes | None:
        changes: Changes = {}
        for cut, step, part in zip(self.cuts, self.steps, np.split(levels, np.cumsum(self.widths)), strict=False):
            if part.any():
                unit = self._first_unit if cut == self.cuts[0] else self._unit(self._problem(cut, changes))
                changes[cut] = np.outer(step * part, unit)
        last = self._problem(self.last, changes)
        change = local_minimum(last, last.unchanged, self.budget)
        return None if change is None else {**changes, self.last: change}

    def _problem(self, node: int, changes: Changes) -> Problem:
        return Problem.of(changed(self.first.network, changes), node, self.first.demands, self.norm, self.biases)

    def _unit(self, problem: Problem) -> np.ndarray:
        """[features]: the smallest change that raises one neuron by 1 at the failing points, or at as many as it can.

        Neurons are independent, so a part's smallest change is this one times each neuron's distance.
        """
        rows = problem.features[self.failing].reshape(-1, 1, problem.features.shape[2])
        rows = rows[rows.any(axis=(1, 2))]
        while len(rows):
            with suppress(Infeasible, Unsolved):
                raised = Constraints(rows, sparse.eye_array(len(rows), format="csr"), np.ones(len(rows)))
                return problem.solve(raised, self.budget)[0]
            rows = rows[: len(rows) // 2]
        return np.zeros(problem.features.shape[2])

    def _default_steps(self) -> list[float]:
        """From each layer's first-order cost alone. In L-infinity the layers share the work, so it costs less."""
        problems = [self._problem(cut, {}) for cut in self.cuts]
        costs = [self.alone, *(problem.first_order_costs().max() for problem in problems)]
        known = np.array([cost for cost in costs if 0 < cost < np.inf] or [1.0])
        expected = 1 / (1 / known).sum() if self.norm == "linf" else known.min()
        return [expected / EXPECTED_STEPS / (problem.cost(self._unit(problem)) or 1) for problem in problems]
