"""`patch`: the smallest change of weights that fixes given points."""

from __future__ import annotations

import time
from collections.abc import Sequence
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
    as_paths,
    layer_number,
    require_choice,
    require_range,
)
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import Data
from vere_spec.files.writing import check_output
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.domain import Points
from vere_spec.metrics.drift import measure_drift, measuring_seconds
from vere_spec.metrics.reading import RANKINGS, Rule, read_decision, sign_threshold
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.minimal import Norm
from vere_spec.repairer.patch import wishes
from vere_spec.repairer.patch.result import PatchResult
from vere_spec.repairer.patch.rounding import failing_points
from vere_spec.repairer.patch.search import Search
from vere_spec.repairer.patch.split import EXPECTED_STEPS
from vere_spec.repairer.patch.strategies import STRATEGIES
from vere_spec.search.collect import fingerprints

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
    check_output(output, [*original.stored.files, *as_paths(points, prop, keep_points, data)])
    nodes = _nodes(original, layer, split)
    columns, rules = as_columns(label_column, skip_column), _rules(original, decision, labelled=prop is None)
    given = wishes.read_points(Path(points), original, columns)
    wanted, kept = _wanted(original, Path(points), given, prop, next(iter(rules), None), tolerance, margin), []
    if keep_points is not None:
        x = wishes.read_points(Path(keep_points), original, columns).x
        kept = wishes.keeping(original, Path(keep_points), x, rules, tolerance)
    stated = decision or ("none" if tolerance is not None else next(iter(rules), None) if prop is None else None)
    behaviour = None if data is None else _behaviour(original, Path(data), columns, given, stated, seed)
    failed = len(failing_points(original, wanted))
    counts = len(wanted.x), len(kept[0].x) if kept else 0, failed
    patched: Model | None = original
    result = PatchResult("unchanged", norm, *counts, 0.0, 0.0, minimal=True, written_cost=0.0)
    if failed:
        search = Search(original, Demands.join([wanted, *kept]), nodes, biases, strategy, step, reach, seed)
        budget = budget.reserving(measuring_seconds(original)) if behaviour else budget
        patched, result = search.run(PatchResult("unknown", norm, *counts), budget, exact=margin is not None)
    if patched is not None:
        result = replace(result, drift=measure_drift(original, patched, (), behaviour, seed) if behaviour else None)
        watchdog.on_timeout(None)
        patched.save(output)
        result = replace(result, output=output, cost=result.written_cost if margin is None else result.cost)
    return replace(result, upper_bound=result.cost, seconds=time.monotonic() - started)


def search_clock(timeout: float | None, progress: Progress | None) -> Budget:
    """Without a limit, searches choose their own. An infinite one must differ from that."""
    require_range("timeout", timeout, 0)
    return Budget.of(None if timeout is None else min(timeout, LARGEST_NUMBER), progress=progress)


def _nodes(model: Model, layer: int | None, split: Sequence[int]) -> list[int]:
    layers, option = model.network.layers, "--split" if split else "--layer"
    nodes = [layers[layer_number(model, number, option) - 1] for number in (*split, -1 if layer is None else layer)]
    if layers[-1] in nodes[:-1]:
        raise InputError(f"{model.path}: --split cuts behind a hidden layer, but layer {len(layers)} is the last one.")
    return sorted(set(nodes))


def _rules(model: Model, decision: Rule | None, labelled: bool) -> tuple[Rule, ...]:
    """The decisions that labels name, and that kept points keep."""
    if decision == "sign" or (decision and model.runtime.outputs > 1):
        return read_decision(model, (), decision, None, None).rules
    if model.runtime.outputs == 1:
        return ("sign",) if sign_threshold(model) else ()
    return ("argmax",) if labelled else RANKINGS


def _behaviour(model: Model, path: Path, columns: Columns, given: Data, decision: str | None, seed: int) -> Behaviour:
    """On the rows of `path` other than the `given` points, which are meant to change."""
    rows = wishes.read_points(path, model, columns)
    others = ~np.isin(fingerprints(rows.x), fingerprints(given.x))
    if not others.any():
        raise InputError(f"{path}: holds only the points to patch. Give other rows, to see what else changes.")
    domain = Points.split(rows.x[others], None if rows.y is None else rows.y[others], 0, seed, path.name)
    return make_behaviour(
        model, (), domain, decision if model.runtime.outputs > 1 or decision in ("sign", "none") else None
    )


def _wanted(
    model: Model,
    points: Path,
    data: Data,
    prop: PathLike | None,
    decision: Rule | None,
    tolerance: float | None,
    margin: float | None,
) -> Demands:
    if prop is not None:
        demands = wishes.avoiding(model, Path(prop), data.x, margin or 0.0)
    elif data.y is None:
        raise InputError(f"{points}: holds no wanted labels. Add them as y or as a last column, or give a property.")
    elif tolerance is not None:
        demands = wishes.near(model, points, data.x, data.y, tolerance, margin or 0.0)
    else:
        demands = wishes.labelled(model, points, data, decision, margin or 0.0)
    return replace(demands, ties=demands.ties & (margin == 0))
