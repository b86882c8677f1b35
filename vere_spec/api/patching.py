"""`patch`: the smallest change of weights that fixes given points."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from vere_spec.api.inputs import PathLike, as_paths, require_choice, require_range
from vere_spec.budget import Budget, Progress
from vere_spec.checker.behaviour import Rule, rules_for
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.patcher import wishes
from vere_spec.patcher.rounding import failing_points, past_ties, settle
from vere_spec.patcher.single import GAP, SEARCH_SECONDS, Bracket, solve_layer
from vere_spec.patcher.split import EXPECTED_STEPS, Changes, Grid, total
from vere_spec.patcher.strategies import STRATEGIES
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Norm, size

LARGEST_NUMBER = 2**32
ONLY_TIES = "The smallest change meets the demands only as a tie, or not after rounding."
ROUNDING_SECONDS = 60.0
"""What writing the best answer may take once the search's own time is up."""


@dataclass(frozen=True)
class LayerChange:
    layer: int
    """Counted from 1."""
    cost: float
    weights: int
    """How many differ."""


@dataclass(frozen=True)
class PatchResult:
    status: Literal["patched", "unchanged", "impossible", "unknown"]
    norm: Norm
    points: int
    kept_points: int
    failed_before: int
    """How many points the original missed in onnxruntime."""
    cost: float | None = None
    """At the margin asked for, before rounding. Without a margin, it is `written_cost`."""
    lower_bound: float | None = None
    """No smaller change of that layer will do. None for several layers, and where no change will."""
    upper_bound: float | None = None
    minimal: bool = False
    """Whether the bounds meet. Otherwise `cost` is only an upper bound."""
    written_cost: float | None = None
    """The distance between the two files' weights."""
    layers: tuple[LayerChange, ...] = ()
    last_layer_cost: float | None = None
    """With `split`: the cost of changing the last layer alone."""
    grid_points: int = 0
    output: Path | None = None
    message: str = ""
    seconds: float = 0.0

    @property
    def exit_code(self) -> int:
        return {"impossible": 1, "unknown": 3}.get(self.status, 0)


def patch(
    model: PathLike,
    points: PathLike,
    prop: PathLike | None = None,
    *,
    output: PathLike,
    norm: Norm = "linf",
    margin: float | None = None,
    layer: int | None = None,
    split: Sequence[int] = (),
    strategy: str = "greedy",
    step: float | None = None,
    reach: int = 2 * EXPECTED_STEPS,
    keep_points: PathLike | None = None,
    biases: bool = False,
    decision: Rule | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> PatchResult:
    """Write the model nearest to `model` that gives `points` their labels, or keeps them out of `prop`'s bad case.

    It changes the last layer, or `layer`, or the last layer and those in `split` (3M-DNN, on a grid of `reach` steps
    of `step` each way). `keep_points` keep their decisions. With `tolerance`, `y` holds outputs rather than labels.
    """
    started, budget = time.monotonic(), start_clock(timeout, progress)
    require_choice("norm", norm, get_args(Norm))
    require_choice("strategy", strategy, tuple(STRATEGIES))
    require_choice("decision", decision, (*get_args(Rule), None))
    for name, value in ("margin", margin), ("step", step), ("tolerance", tolerance), ("seed", seed), ("reach", reach):
        require_range(name, value, 0, LARGEST_NUMBER)
    if layer is not None and split:
        raise InputError("--layer changes one layer and --split several. Give only one of them.")
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *as_paths(points, prop, keep_points)])
    nodes = _nodes(original, [*split, -1] if split else [-1 if layer is None else layer])
    wanted = _wanted(original, Path(points), prop, decision, tolerance, margin)
    rules = rules_for(decision or ("argmax" if prop is None else None), original.runtime.outputs)
    kept = [] if keep_points is None else wishes.keeping(original, Path(keep_points), rules, tolerance)
    failed = len(failing_points(original, wanted))
    counts = len(wanted.x), len(kept[0].x) if kept else 0, failed
    patched: Model | None = original
    result = PatchResult("unchanged", norm, *counts, 0.0, 0.0, minimal=True, written_cost=0.0)
    if failed:
        job = _Job(original, Demands.join([wanted, *kept]), nodes, biases, strategy, step, reach, seed)
        patched, result = job.run(PatchResult("unknown", norm, *counts), budget, exact=margin is not None)
    if patched is not None:
        patched.save(output)
        result = replace(result, output=output, cost=result.written_cost if margin is None else result.cost)
    return replace(result, upper_bound=result.cost, seconds=time.monotonic() - started)


def start_clock(timeout: float | None, progress: Progress | None) -> Budget:
    """Without a limit, searches choose their own. An infinite one must differ from that."""
    require_range("timeout", timeout, 0)
    return Budget.of(None if timeout is None else min(timeout, LARGEST_NUMBER), progress=progress)


def _nodes(model: Model, numbers: Sequence[int]) -> list[int]:
    layers = model.network.layers
    if not layers:
        raise InputError(f"{model.path}: stores no weights that could be changed.")
    for number in numbers:
        if not 0 < abs(number) <= len(layers):
            raise InputError(
                f"{model.path}: has no layer {number}. Its layers are 1 to {len(layers)}, or -1 for the last."
            )
    nodes = [layers[number - (number > 0)] for number in numbers]
    if layers[-1] in nodes[:-1]:
        raise InputError(f"{model.path}: --split cuts behind a hidden layer, but layer {len(layers)} is the last one.")
    return sorted(set(nodes))


def _wanted(
    model: Model,
    points: Path,
    prop: PathLike | None,
    decision: Rule | None,
    tolerance: float | None,
    margin: float | None,
) -> Demands:
    data = wishes.read_points(points, model)
    if prop is not None:
        demands = wishes.avoiding(model, Path(prop), data.x, margin or 0.0)
    elif data.y is None:
        raise InputError(f"{points}: holds no wanted labels. Add them as y or as a last column, or give a property.")
    elif tolerance is not None:
        demands = wishes.near(model, points, data.x, data.y, tolerance, margin or 0.0)
    else:
        demands = wishes.labelled(model, points, data, decision or "argmax", margin or 0.0)
    return replace(demands, ties=demands.ties & (margin == 0))


@dataclass(frozen=True)
class _Job:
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
        changes, result = self._search(network, demands, blank, budget)
        patched = self._settle(changes, blank.norm, budget)
        if changes and patched is None:
            spare = budget if budget.seconds_left > SEARCH_SECONDS else Budget.of(SEARCH_SECONDS)
            changes, clear = self._search(network, past_ties(network, demands), blank, spare)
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
        spare = Budget.of(max(budget.seconds_left, ROUNDING_SECONDS))
        return settle(self.model, self.demands, changes, norm, self.biases, spare)

    def _search(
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
