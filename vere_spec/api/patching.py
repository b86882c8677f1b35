"""`patch`: the smallest change of weights that fixes given points."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from vere_spec import watchdog
from vere_spec.api.behaviour import make_behaviour
from vere_spec.api.inputs import (
    ColumnNames,
    PathLike,
    as_columns,
    layer_number,
    require_choice,
    require_range,
    with_named_files,
)
from vere_spec.api.points import avoiding, keeping, read_points, wanted
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import Data
from vere_spec.files.writing import check_output
from vere_spec.metrics.domain import Points
from vere_spec.metrics.drift import measuring_seconds
from vere_spec.metrics.reading import Rule, rules_at_points
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.loop import Loop
from vere_spec.repairer.minimal import Norm, size
from vere_spec.repairer.patch.method import MinimalModification
from vere_spec.repairer.patch.result import LayerChange, PatchResult
from vere_spec.repairer.patch.split import EXPECTED_STEPS
from vere_spec.repairer.patch.strategies import STRATEGIES
from vere_spec.search.collect import fingerprints
from vere_spec.search.proof import Settings

LARGEST_NUMBER = 2**32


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
    data: PathLike | None = None,
    label_column: ColumnNames = (),
    skip_column: ColumnNames = (),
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
    The result's `drift` says what changed on the rows of `data`.
    """
    started, budget = time.monotonic(), search_clock(timeout, progress)
    watchdog.on_timeout(OutOfTime)
    require_choice("norm", norm, get_args(Norm))
    require_choice("strategy", strategy, tuple(STRATEGIES))
    require_choice("decision", decision, (*get_args(Rule), None))
    for name, value in ("margin", margin), ("step", step), ("tolerance", tolerance), ("seed", seed), ("reach", reach):
        require_range(name, value, 0, LARGEST_NUMBER)
    if layer is not None and split:
        raise InputError("--layer changes one layer and --split several. Give only one of them.")
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *with_named_files(points, prop, keep_points, data)])
    nodes = _nodes(original, layer, split)
    columns, rules = as_columns(label_column, skip_column), rules_at_points(original, decision, labelled=prop is None)
    given, kept = read_points(Path(points), original, columns), []
    if prop is None:
        demands = wanted(original, Path(points), given, rules, tolerance, margin or 0.0)
    else:
        demands = avoiding(original, Path(prop), given.x, margin or 0.0)
    demands = replace(demands, ties=demands.ties & (margin == 0))
    if keep_points is not None:
        x = read_points(Path(keep_points), original, columns).x
        kept = keeping(original, Path(keep_points), x, rules, tolerance)
    behaviour = None
    if data is not None:
        stated = _stated_decision(decision, rules, prop is None, tolerance)
        behaviour = make_behaviour(original, (), _other_rows(original, Path(data), columns, given, seed), stated)
        budget = budget.reserving(measuring_seconds(original))

    loop, goal = Loop(original, behaviour, Settings(seed=seed), budget), Goal(points=Demands.join([demands, *kept]))
    result = PatchResult("unknown", norm, len(given.x), len(kept[0].x) if kept else 0, len(demands.missed_by(original)))
    if result.failed_before:
        exact = margin is not None
        method = MinimalModification(
            original.network, result, budget, nodes, biases, exact, strategy, step, reach, seed
        )
        outcome = loop.run(goal, method, original.network)
        result = replace(method.result, status="patched") if outcome.model else method.result
    else:
        outcome = loop.measure(original, goal)
        result = replace(result, status="unchanged", cost=0.0, lower_bound=0.0, minimal=True)
    if outcome.model:
        watchdog.on_timeout(None)
        outcome.model.save(output)
        layers = tuple(_layer_changes(original, outcome.model, nodes, norm)) if result.failed_before else ()
        written = size(np.array([change.cost for change in layers]), norm)
        result = replace(result, output=output, drift=outcome.drift, layers=layers, written_cost=written)
        result = replace(result, cost=written) if margin is None else result
    return replace(result, upper_bound=result.cost, seconds=time.monotonic() - started)


def search_clock(timeout: float | None, progress: Progress | None) -> Budget:
    """Without a limit, searches choose their own, so an infinite one is stored as a very long one."""
    require_range("timeout", timeout, 0)
    return Budget.of(None if timeout is None else min(timeout, LARGEST_NUMBER), progress=progress)


def _nodes(model: Model, layer: int | None, split: Sequence[int]) -> list[int]:
    layers, option = model.network.layers, "--split" if split else "--layer"
    nodes = [layers[layer_number(model, number, option) - 1] for number in (*split, -1 if layer is None else layer)]
    if layers[-1] in nodes[:-1]:
        raise InputError(f"{model.path}: --split cuts behind a hidden layer, but layer {len(layers)} is the last one.")
    return sorted(set(nodes))


def _stated_decision(
    decision: Rule | None, rules: tuple[Rule, ...], labelled: bool, tolerance: float | None
) -> str | None:
    """How the outputs are used, as far as the arguments tell."""
    if tolerance is not None and not decision:
        return "none"
    return rules[0] if rules and (decision or labelled) else None


def _other_rows(model: Model, path: Path, columns: Columns, given: Data, seed: int) -> Points:
    """The rows of `path` other than the `given` points, which are meant to change."""
    rows = read_points(path, model, columns)
    others = ~np.isin(fingerprints(rows.x), fingerprints(given.x))
    if not others.any():
        raise InputError(f"{path}: holds only the points to patch. Give other rows, to see what else changes.")
    return Points.split(rows.x[others], None if rows.y is None else rows.y[others], 0, seed, path.name)


def _layer_changes(original: Model, patched: Model, nodes: list[int], norm: Norm) -> Iterator[LayerChange]:
    for node in nodes:
        old, new = original.network.weighted(node), patched.network.weighted(node)
        change = np.append(new.weight - old.weight, new.bias - old.bias)
        if change.any() or node == nodes[-1]:
            number = original.network.layers.index(node) + 1
            yield LayerChange(number, size(change, norm), int(np.count_nonzero(change)))
