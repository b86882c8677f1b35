"""From demands to a patched model: search one layer or several, then round the answer into the file."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Norm, size
from vere_spec.repairer.patch.result import LayerChange, PatchResult
from vere_spec.repairer.patch.rounding import past_ties, settle
from vere_spec.repairer.patch.single import GAP, Bracket, solve_layer
from vere_spec.repairer.patch.split import Changes, Grid, total
from vere_spec.repairer.patch.strategies import STRATEGIES

ONLY_TIES = "The smallest change meets the demands only as a tie, or not after rounding."
ROUNDING_SECONDS = 10.0
"""What a search leaves of the time limit for rounding its best answer into the file."""


@dataclass(frozen=True)
class Search:
    """`nodes` are the layers to change. `strategy`, `step`, `reach` and `seed` matter only if there are several."""

    model: Model
    demands: Demands
    nodes: list[int]
    biases: bool
    strategy: str
    step: float | None
    reach: int
    seed: int

    def run(self, blank: PatchResult, budget: Budget, exact: bool) -> tuple[Model | None, PatchResult]:
        """If the minimum is a tie with no room round it, the file comes from a second search with a small margin."""
        network, demands = without_last_activation(self.model.network, self.demands)
        changes, result = self._changes(network, demands, blank, budget.reserving(ROUNDING_SECONDS))
        patched = self._settle(changes, blank.norm, budget)
        if changes and patched is None:
            spare = budget.reserving(ROUNDING_SECONDS)
            changes, clear = self._changes(network, past_ties(network, demands), blank, spare)
            patched = self._settle(changes, blank.norm, budget)
            if patched is None:
                status = "unknown" if changes else clear.status
                return None, replace(blank, status=status, message=f"{ONLY_TIES} {clear.message}".strip())
            result = replace(result, message=f"{ONLY_TIES} The written change is a larger one.") if exact else clear
        if patched is None or changes is None:
            return None, result
        written = {node: _difference(self.model.network, patched.network, node) for node in sorted(changes)}
        layers = tuple(
            LayerChange(network.layers.index(node) + 1, size(change, blank.norm), int(np.count_nonzero(change)))
            for node, change in written.items()
        )
        return patched, replace(result, status="patched", written_cost=total(written, blank.norm), layers=layers)

    def _settle(self, changes: Changes | None, norm: Norm, budget: Budget) -> Model | None:
        if changes is None:
            return None
        budget.report("Replaying the rounded model")
        return settle(self.model, self.demands, changes, norm, self.biases, budget)

    def _changes(
        self, network: Network, demands: Demands, blank: PatchResult, budget: Budget
    ) -> tuple[Changes | None, PatchResult]:
        if len(self.nodes) == 1:
            found = solve_layer(Layer.of(network, self.nodes[0], demands.x, self.biases), demands, blank.norm, budget)
            return None if found.change is None else {self.nodes[0]: found.change}, _bracketed(found, blank)
        grid = Grid(network, demands, self.nodes[:-1], blank.norm, budget, self.biases, self.step, self.reach)
        STRATEGIES[self.strategy](grid, np.random.default_rng(self.seed))
        alone = grid.alone if grid.alone < math.inf else None
        result = replace(blank, last_layer_cost=alone, grid_points=len(grid.costs))
        if grid.changes is None:
            message = "No grid point gave a change. Try a longer --timeout, a larger --step or another --split."
            return None, replace(result, status="unknown" if grid.budget.spent else "impossible", message=message)
        return grid.changes, replace(result, cost=grid.lowest)


def _bracketed(found: Bracket, blank: PatchResult) -> PatchResult:
    if found.change is not None:
        cost = size(found.change, blank.norm)
        return replace(blank, cost=cost, lower_bound=found.lower, minimal=found.lower >= (1 - GAP) * cost)
    if not found.exhausted:
        message = "No change was found in time. Try a longer --timeout or another --layer."
        return replace(blank, lower_bound=found.lower, message=message)
    limit = "" if found.lower == math.inf else f" up to a size of {found.lower:.3g}"
    advice = "Check for contradictory demands, or try another --layer, --biases or a smaller --margin."
    return replace(blank, status="impossible", message=f"No change of this layer{limit} meets every demand. {advice}")


def _difference(before: Network, after: Network, node: int) -> np.ndarray:
    old, new = before.weighted(node), after.weighted(node)
    return np.append(new.weight - old.weight, new.bias - old.bias)
