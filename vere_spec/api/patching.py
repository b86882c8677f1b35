"""`patch`: the smallest change of weights that fixes given points."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from vere_spec.api.inputs import PathLike, as_paths, layer_number, require_choice, require_range
from vere_spec.budget import Budget, Progress
from vere_spec.checker.reading import RANKINGS, Ranking
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output
from vere_spec.network.model import Model
from vere_spec.patcher import wishes
from vere_spec.patcher.result import PatchResult
from vere_spec.patcher.rounding import failing_points
from vere_spec.patcher.search import Search
from vere_spec.patcher.split import EXPECTED_STEPS
from vere_spec.patcher.strategies import STRATEGIES
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.minimal import Norm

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
    biases: bool = False,
    decision: Ranking | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> PatchResult:
    """Write the model nearest to `model` that gives `points` their labels, or keeps them out of `prop`'s bad case.

    It changes the last layer, or `layer`, or the last layer and those in `split` (3M-DNN, on a grid of `reach` steps
    of `step` each way). `keep_points` keep their decisions. With `tolerance`, `y` holds outputs rather than labels.
    """
    started, budget = time.monotonic(), search_clock(timeout, progress)
    require_choice("norm", norm, get_args(Norm))
    require_choice("strategy", strategy, tuple(STRATEGIES))
    require_choice("decision", decision, (*get_args(Ranking), None))
    for name, value in ("margin", margin), ("step", step), ("tolerance", tolerance), ("seed", seed), ("reach", reach):
        require_range(name, value, 0, LARGEST_NUMBER)
    if layer is not None and split:
        raise InputError("--layer changes one layer and --split several. Give only one of them.")
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *as_paths(points, prop, keep_points)])
    nodes = _nodes(original, layer, split)
    wanted = _wanted(original, Path(points), prop, decision, tolerance, margin)
    rules = (decision or "argmax",) if decision or prop is None else RANKINGS
    kept = [] if keep_points is None else wishes.keeping(original, Path(keep_points), rules, tolerance)
    failed = len(failing_points(original, wanted))
    counts = len(wanted.x), len(kept[0].x) if kept else 0, failed
    patched: Model | None = original
    result = PatchResult("unchanged", norm, *counts, 0.0, 0.0, minimal=True, written_cost=0.0)
    if failed:
        search = Search(original, Demands.join([wanted, *kept]), nodes, biases, strategy, step, reach, seed)
        patched, result = search.run(PatchResult("unknown", norm, *counts), budget, exact=margin is not None)
    if patched is not None:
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


def _wanted(
    model: Model,
    points: Path,
    prop: PathLike | None,
    decision: Ranking | None,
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
