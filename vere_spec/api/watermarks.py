"""`watermark`: how large a change of the last layer's weights a set of marks withstands."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from vere_spec import watchdog
from vere_spec.api.inputs import ColumnNames, PathLike, as_columns, require_choice, require_one_output
from vere_spec.api.patching import search_clock
from vere_spec.api.points import read_points
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import class_labels
from vere_spec.metrics.reading import Ranking, decide
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Norm
from vere_spec.repairer.patch.marks import Marks

Accuracy = Callable[[Network], float]
"""The percent of the data that a network, which starts at the last layer's cut, classifies correctly."""


@dataclass(frozen=True)
class Mark:
    label: int
    cost: float | None
    """Zero if the model does not carry the mark; None if no change removes it."""
    rival: int
    """The class that takes over."""
    accuracy: float | None
    """In percent, once it is removed."""


@dataclass(frozen=True)
class Together:
    """Removing the `count` cheapest marks at once."""

    count: int
    cost: float | None
    """Of handing each to its rival: an upper bound on removing any `count` marks. None if that cannot be done."""
    lower_bound: float | None
    accuracy: float | None


@dataclass(frozen=True)
class MarkSet:
    path: Path
    carried: int
    """How many marks the model gives their label."""
    resilience: float | None
    """Every mark survives every smaller change. Here and below, None means that no change removes a mark."""
    mean_cost: float | None
    max_cost: float | None
    mean_accuracy: float | None
    lowest_accuracy: float | None
    together: Together | None
    marks: tuple[Mark, ...]


@dataclass(frozen=True)
class WatermarkResult:
    norm: Norm
    mean_cost: float | None
    """Over the removable marks of all sets."""
    accuracy: float | None
    """The original's, in percent."""
    data_points: int
    sets: tuple[MarkSet, ...]
    timed_out: bool
    """Whether some accuracies or joint costs are missing for want of time."""
    seconds: float

    @property
    def exit_code(self) -> int:
        return 3 if self.timed_out else 0


def watermark(
    model: PathLike,
    *marks: PathLike,
    norm: Norm = "linf",
    together: int | None = None,
    data: PathLike | None = None,
    label_column: ColumnNames = (),
    skip_column: ColumnNames = (),
    decision: Ranking = "argmax",
    timeout: float | None = None,
    progress: Progress | None = None,
) -> WatermarkResult:
    """The exact cost of removing each mark, and of `together` marks at once. Without `y`, labels are the model's."""
    started, budget = time.monotonic(), search_clock(timeout, progress)
    watchdog.on_timeout(OutOfTime)
    require_choice("norm", norm, get_args(Norm))
    require_choice("decision", decision, get_args(Ranking))
    if not marks:
        raise InputError("Give at least one file of marks.")
    original = Model.load(Path(model))
    require_one_output(original)
    network, columns = _scores(original), as_columns(label_column, skip_column)
    sets = [
        Marks(network, *_labelled(original, network, Path(path), columns, decision), decision, norm) for path in marks
    ]
    for path, count in zip(marks, (len(each.labels) for each in sets), strict=True):
        if together is not None and not 0 < together <= count:
            raise InputError(f"{path}: holds {count} marks, so --together must be 1 to that, not {together}.")
    accuracy, before, count = None, None, 0
    if data is not None:
        x, truth = _labelled(original, network, Path(data), columns, decision, needs_labels=True)
        layer = Layer(network, network.layers[-1])
        accuracy = partial(_accuracy, layer.at_cut(x), truth, decision)
        before, count = accuracy(layer.top.network), len(truth)
    found = tuple(
        _mark_set(Path(path), each, together, accuracy, budget) for path, each in zip(marks, sets, strict=True)
    )
    mean = _summary(np.mean, [mark.cost for each in found for mark in each.marks])
    timed_out = any(each.timed_out for each in sets)
    return WatermarkResult(norm, mean, before, count, found, timed_out, time.monotonic() - started)


def _scores(model: Model) -> Network:
    """The network up to the scores that decide, which must be linear in the last layer's weights."""
    whole = model.network
    if whole.outputs < 2 or not whole.layers:
        raise InputError(f"{model.path}: a watermark needs a classifier with stored weights and at least two outputs.")
    network = whole.split_activation()[0] if whole.last.keeps_order else whole
    if not Layer(network, network.layers[-1]).is_linear:
        raise InputError(
            f"{model.path}: the decision is not linear in the last layer's weights, since a ReLU or a pooling follows. "
            "`patch` can measure the cost of another label there."
        )
    return network


def _labelled(
    model: Model, network: Network, path: Path, columns: Columns, rule: Ranking, needs_labels: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    data = read_points(path, model, columns)
    if data.y is None and needs_labels:
        raise InputError(f"{path}: holds no true labels, so no accuracy can be measured. Add them as y.")
    return data.x, decide(network(data.x), rule) if data.y is None else class_labels(path, data.y, network.outputs)


def _accuracy(x: np.ndarray, truth: np.ndarray, rule: Ranking, network: Network) -> float:
    return 100 * float((decide(network(x), rule) == truth).mean())


def _mark_set(path: Path, marks: Marks, together: int | None, accuracy: Accuracy | None, budget: Budget) -> MarkSet:
    def accuracy_after(change: np.ndarray | None) -> float | None:
        return accuracy(marks.problem.changed(change)) if accuracy and change is not None else None

    costs, accuracies = [_finite(cost) for cost in marks.costs.tolist()], []
    for mark in range(len(costs)):
        budget.report(f"Removing the marks of {path.name}", mark / len(costs))
        accuracies.append(accuracy_after(marks.removal(np.array([mark]), budget)) if accuracy else None)
    joint = None
    if together:
        cheapest = np.argsort(marks.costs, kind="stable")[:together]
        change = marks.removal(cheapest, budget)
        cost = None if change is None else marks.problem.cost(change)
        joint = Together(together, cost, costs[cheapest[-1]], accuracy_after(change))
    lowest, mean, highest = (_summary(statistic, costs) for statistic in (np.min, np.mean, np.max))
    kept = _summary(np.mean, accuracies), _summary(np.min, accuracies)
    found = tuple(map(Mark, marks.labels.tolist(), costs, marks.rivals.tolist(), accuracies))
    return MarkSet(path, sum(cost != 0 for cost in costs), lowest, mean, highest, *kept, joint, found)


def _finite(value: float) -> float | None:
    return value if value < math.inf else None


def _summary(statistic: Callable, values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(statistic(known)) if known else None
