"""The method of `patch`: find the smallest change, then propose roundings of it with ever more room to spare."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.operators import Weighted
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.layer import Changes, changed, rounded
from vere_spec.repairer.minimal import Infeasible, Unsolved
from vere_spec.repairer.patch.descent import cutting_planes
from vere_spec.repairer.patch.result import PatchResult
from vere_spec.repairer.patch.single import GAP, solve_layer
from vere_spec.repairer.patch.split import Grid
from vere_spec.repairer.patch.strategies import STRATEGIES
from vere_spec.repairer.problem import Problem
from vere_spec.repairer.task import Proposal

ONLY_TIES = "The smallest change meets the demands only as a tie, or not after rounding."
ROUNDING_SECONDS = 10.0
"""What a search leaves of the time limit for rounding its best answer into the file."""
ROUNDINGS = 12
"""Each has four times the margin of the one before."""
CLEAR_MARGIN = 1e-4
"""As a share of the outputs: small beside them, but too large for a solver to take for zero."""


@dataclass
class MinimalModification:
    network: Network
    blank: PatchResult
    """The result with only the norm and the counts of points."""
    budget: Budget
    nodes: list[int]
    """The layers to change. `strategy`, `step`, `reach` and `seed` matter only if there are several."""
    biases: bool
    exact: bool
    """Whether to report the minimum even if it is a tie that cannot be written."""
    strategy: str
    step: float | None
    reach: int
    seed: int

    def __post_init__(self) -> None:
        self._proposals: Iterator[Proposal] | None = None
        self.result = self.blank
        """The cost and bounds of the search behind the latest proposal, or why there are no more proposals."""

    def propose(self, goal: Goal) -> Proposal | None:
        assert goal.points
        self._proposals = self._proposals or self._search(*goal.points.before_activation(self.network))
        return next((proposal for proposal in self._proposals if proposal.is_finite), None)

    def _search(self, body: Network, demands: Demands) -> Iterator[Proposal]:
        """If the minimum is a tie with no room round it, a second search asks for a small margin."""
        changes, self.result = self._smallest(body, demands)
        if changes is None:
            return
        yield from self._roundings(body, demands, changes)

        share = max(CLEAR_MARGIN, 8 * float(np.finfo(body.precision).eps))
        margin = share * (np.abs(body(demands.x)).max() or 1.0) * abs(demands.rows).sum(axis=1)
        changes, clear = self._smallest(body, replace(demands, margin=demands.margin + margin))
        if changes is not None:
            larger = replace(self.result, message=f"{ONLY_TIES} The written change is a larger one.")
            self.result = larger if self.exact else clear
            yield from self._roundings(body, demands, changes)
        self.result = replace(self.blank, status=clear.status, message=f"{ONLY_TIES} {clear.message}".strip())

    def _smallest(self, body: Network, demands: Demands) -> tuple[Changes | None, PatchResult]:
        blank, budget = self.blank, self.budget.reserving(ROUNDING_SECONDS)
        if len(self.nodes) > 1:
            return self._on_grid(body, demands, budget)
        problem = Problem.of(body, self.nodes[0], demands, blank.norm, self.biases)
        change, lower, finished = solve_layer(problem, budget)
        if change is not None:
            cost = problem.cost(change)
            result = replace(blank, cost=cost, lower_bound=lower, minimal=lower >= (1 - GAP) * cost)
            return {self.nodes[0]: change}, result
        if not finished:
            message = "No change was found in time. Try a longer --timeout or another --layer."
            return None, replace(blank, lower_bound=lower, message=message)
        limit = "" if lower == math.inf else f" up to a size of {lower:.3g}"
        advice = "Check for contradictory demands, or try another --layer, --biases or a smaller --margin."
        message = f"No change of this layer{limit} meets every demand. {advice}"
        return None, replace(blank, status="impossible", message=message)

    def _on_grid(self, body: Network, demands: Demands, budget: Budget) -> tuple[Changes | None, PatchResult]:
        grid = Grid(body, demands, self.nodes[:-1], self.blank.norm, budget, self.biases, self.step, self.reach)
        STRATEGIES[self.strategy](grid, np.random.default_rng(self.seed))
        alone = grid.alone if grid.alone < math.inf else None
        result = replace(self.blank, last_layer_cost=alone, grid_points=len(grid.costs))
        if grid.changes is None:
            message = "No grid point gave a change. Try a longer --timeout, a larger --step or another --split."
            return None, replace(result, status="unknown" if grid.budget.spent else "impossible", message=message)
        return grid.changes, replace(result, cost=grid.lowest)

    def _roundings(self, body: Network, demands: Demands, changes: Changes) -> Iterator[Proposal]:
        """The last changed layer moves to leave room for rounding. If a tie will do, the change is then stretched."""
        self.budget.report("Replaying the rounded model")
        node = max(changes)
        earlier = {other: change for other, change in changes.items() if other != node}
        problem = Problem.of(rounded(body, earlier), node, demands, self.blank.norm, self.biases)
        noise = abs(demands.rows) @ _noise(changed(body, changes), demands.x).ravel()
        with suppress(Infeasible, Unsolved):
            for attempt in range(ROUNDINGS):
                wider = replace(problem.demands, margin=demands.margin + noise * 4**attempt)
                change = cutting_planes(replace(problem, demands=wider), changes[node], changes[node], self.budget)
                yield Proposal(rounded(self.network, {**earlier, node: change}))
        if demands.ties.any():
            for stretch in 1 + np.finfo(body.precision).eps * 4.0 ** np.arange(5):
                yield Proposal(rounded(self.network, {node: stretch * change for node, change in changes.items()}))


def _noise(network: Network, x: np.ndarray) -> np.ndarray:
    """[points, outputs]: about how far one floating-point run may differ from another."""
    y, last = network(x), network.nodes[-1]
    magnitude = np.abs(y)
    if isinstance(last.operator, Weighted):
        magnitude = last.operator.absolute(0).forward(np.abs(network(x, last.inputs[0])))
    largest = magnitude.max(axis=1, keepdims=True)
    seen = np.nan_to_num(np.abs(evaluate(network, x) - y), posinf=0).max(axis=1, keepdims=True)
    return 2 * seen + np.finfo(network.precision).eps * (magnitude + np.where(largest > 0, largest, 1))
