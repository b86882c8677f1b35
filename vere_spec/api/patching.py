"""`patch`: the smallest change of weights that fixes given points."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vere_spec.budget import Budget, Progress
from vere_spec.checker.behaviour import Rule, rules_for
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.patcher import wishes
from vere_spec.patcher.rounding import failing_points, settle
from vere_spec.patcher.single import GAP, solve_layer
from vere_spec.patcher.split import EXPECTED_STEPS, Changes, Grid, total
from vere_spec.patcher.strategies import STRATEGIES
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Infeasible, Norm, Unsolved, size
from vere_spec.spec.vnnlib import read_condition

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
    model: str | Path,
    points: str | Path,
    prop: str | Path | None = None,
    *,
    output: str | Path,
    norm: Norm = "linf",
    margin: float | None = None,
    layer: int | None = None,
    split: Sequence[int] = (),
    strategy: str = "greedy",
    step: float | None = None,
    reach: int = 2 * EXPECTED_STEPS,
    keep_points: str | Path | None = None,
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
    started, budget = time.monotonic(), Budget.of(timeout, progress=progress)
    check_choice("--norm", norm, ("linf", "l1"))
    check_choice("--strategy", strategy, tuple(STRATEGIES))
    check_choice("--decision", decision or "argmax", ("argmin", "argmax"))
    _check_numbers(
        margin=margin, seed=seed, positive={"step": step, "reach": reach, "tolerance": tolerance, "timeout": timeout}
    )
    if layer is not None and split:
        raise InputError("--layer changes one layer and --split several. Give only one of them.")
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *(Path(path) for path in (points, prop, keep_points) if path)])
    nodes = _nodes(original, [*split, -1] if split else [-1 if layer is None else layer])
    wanted = _wanted(original, Path(points), prop, decision, tolerance, margin or 0.0)
    kept = []
    if keep_points is not None:
        rules = rules_for(decision or ("argmax" if prop is None else None), original.runtime.outputs)
        kept = wishes.keeping(
            original, Path(keep_points), wishes.read_points(Path(keep_points), original).x, rules, tolerance
        )
    demands = Demands.join([wanted, *kept])
    failed = len(failing_points(original, wanted))
    result = PatchResult(
        "unchanged", norm, len(wanted.x), len(kept[0].x) if kept else 0, failed, 0.0, 0.0, 0.0, True, 0.0
    )
    patched: Model | None = original
    if failed:
        network, inner = without_last_activation(original.network, demands)
        if split:
            grid = Grid(network, inner, nodes[:-1], norm, budget, biases, step, reach)
            changes, result = _search(grid, strategy, seed, result)
        else:
            changes, result = _solve(Layer.of(network, nodes[0], inner.x, biases), nodes[0], inner, budget, result)
        patched, result = _round(original, demands, changes, biases, budget, result)
    if patched is not None:
        patched.save(output)
        result = replace(result, output=output, cost=result.written_cost if margin is None else result.cost)
    return replace(result, upper_bound=result.cost, seconds=time.monotonic() - started)


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} is {value!r}, but must be one of {', '.join(choices)}.")


def _check_numbers(margin: float | None, seed: int, positive: dict[str, float | None]) -> None:
    for name, value in {"margin": margin, "seed": seed, **positive}.items():
        if value is not None and not (0 <= value < math.inf and (value > 0 or name not in positive)):
            raise InputError(
                f"--{name} is {value}, but must be a finite number {'above' if name in positive else 'of at least'} 0."
            )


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
    model: Model, points: Path, prop: str | Path | None, decision: Rule | None, tolerance: float | None, margin: float
) -> Demands:
    data = wishes.read_points(points, model)
    if prop is not None:
        return wishes.avoiding(model, Path(prop), read_condition(Path(prop)), data.x, margin)
    if data.y is None:
        raise InputError(f"{points}: holds no wanted labels. Add them as y or as a last column, or give a property.")
    if tolerance is not None:
        return wishes.near(model, points, data.x, data.y, tolerance, margin)
    return wishes.labelled(model, points, data, decision or "argmax", margin)


def _solve(
    layer: Layer, node: int, demands: Demands, budget: Budget, result: PatchResult
) -> tuple[Changes | None, PatchResult]:
    found = solve_layer(layer, demands, result.norm, budget)
    if found.change is not None:
        cost = size(found.change, result.norm)
        minimal = found.lower >= (1 - GAP) * cost
        return {node: found.change}, replace(result, cost=cost, lower_bound=found.lower, minimal=minimal)
    advice = "Check for points with contradictory demands, or try another --layer, --biases or a smaller --margin."
    if found.exhausted:
        limit = "" if found.lower == math.inf else f" up to a size of {found.lower:.3g}"
        return None, _failed(result, "impossible", f"No change of this layer{limit} meets every demand. {advice}")
    message = (
        f"No change was found, and none under {found.lower:.6g} exists. Try a longer --timeout or another --layer."
    )
    return None, replace(_failed(result, "unknown", message), lower_bound=found.lower)


def _search(grid: Grid, strategy: str, seed: int, result: PatchResult) -> tuple[Changes | None, PatchResult]:
    STRATEGIES[strategy](grid, np.random.default_rng(seed))
    alone = grid.alone if grid.alone < math.inf else None
    result = replace(result, lower_bound=None, minimal=False, last_layer_cost=alone, grid_points=len(grid.costs))
    if grid.changes is None:
        message = "No grid point gave a change. Try a longer --timeout, a larger --step or another --split."
        return None, _failed(result, "unknown" if grid.budget.spent else "impossible", message)
    return grid.changes, replace(result, cost=grid.lowest)


def _round(
    model: Model, demands: Demands, changes: Changes | None, biases: bool, budget: Budget, result: PatchResult
) -> tuple[Model | None, PatchResult]:
    if changes is None:
        return None, result
    budget.report("Replaying the rounded model")
    try:
        patched = settle(
            model, demands, changes, result.norm, biases, Budget.of(max(budget.seconds_left, ROUNDING_SECONDS))
        )
    except Infeasible:
        message = (
            f"The demands can be met only as exact ties, which {model.network.precision} does not keep. "
            "Check for equal points with different demands."
        )
        return None, _failed(result, "impossible", message)
    except Unsolved:
        return None, _failed(result, "unknown", "The change found did not survive rounding. Try a larger --margin.")
    written = {node: _difference(model.network, patched.network, node) for node in sorted(changes)}
    layers = tuple(
        LayerChange(model.network.layers.index(node) + 1, size(change, result.norm), int(np.count_nonzero(change)))
        for node, change in written.items()
    )
    return patched, replace(result, status="patched", written_cost=total(written, result.norm), layers=layers)


def _difference(before: Network, after: Network, node: int) -> np.ndarray:
    old, new = before.weighted(node), after.weighted(node)
    return np.append(new.weight - old.weight, new.bias - old.bias)


def _failed(result: PatchResult, status: Literal["impossible", "unknown"], message: str) -> PatchResult:
    return replace(
        result, status=status, message=message, cost=None, lower_bound=None, minimal=False, written_cost=None
    )
