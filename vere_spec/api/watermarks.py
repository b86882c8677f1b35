"""`watermark`: how large a change of the last layer's weights a set of marks withstands."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from vere_spec import watchdog
from vere_spec.api.inputs import ColumnNames, PathLike, as_columns, require_choice
from vere_spec.api.patching import search_clock
from vere_spec.budget import Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import class_labels
from vere_spec.metrics.reading import Ranking, decide
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Norm, Unsolved, size
from vere_spec.repairer.patch.marks import Marks, Removal
from vere_spec.repairer.patch.wishes import read_points

Accuracy = Callable[[np.ndarray], float]
"""The percent of the data that is classified correctly after a change."""


@dataclass(frozen=True)
class Mark:
    label: int
    cost: float | None
    """Zero if the model does not carry the mark; None if no change removes it."""
    rival: int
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
    network, columns = _scores(original), as_columns(label_column, skip_column)
    files = [(Path(path), *_labelled_layer(original, network, Path(path), columns, decision)) for path in marks]
    for path, _, labels in files:
        if together is not None and not 0 < together <= len(labels):
            raise InputError(f"{path}: holds {len(labels)} marks, so --together must be 1 to that, not {together}.")
    accuracy, before, count = None, None, 0
    if data is not None:
        layer, truth = _labelled_layer(original, network, Path(data), columns, decision, needs_labels=True)
        accuracy, count = _accuracy(layer, truth, decision), len(truth)
        before = accuracy(layer.unchanged)
    study = _Study(accuracy, together)
    sets = tuple(study.of(path, Marks(layer, labels, decision, norm, budget)) for path, layer, labels in files)
    mean = _summary(np.mean, [mark.cost for found in sets for mark in found.marks])
    return WatermarkResult(norm, mean, before, count, sets, study.timed_out, time.monotonic() - started)


def _scores(model: Model) -> Network:
    """The network up to the scores that decide, which must be linear in the last layer's weights."""
    whole = model.network
    if whole.outputs < 2 or not whole.layers:
        raise InputError(f"{model.path}: a watermark needs a classifier with stored weights and at least two outputs.")
    x = np.zeros((1, whole.inputs))
    network, _ = without_last_activation(whole, Demands.deciding(np.zeros(1, int), "argmax", x, whole.outputs, 0))
    if not Layer.of(network, network.layers[-1], x).is_linear:
        raise InputError(
            f"{model.path}: the decision is not linear in the last layer's weights, since a ReLU or a pooling follows. "
            "`patch` can measure the cost of another label there."
        )
    return network


def _labelled_layer(
    model: Model, network: Network, path: Path, columns: Columns, rule: Ranking, needs_labels: bool = False
) -> tuple[Layer, np.ndarray]:
    data = read_points(path, model, columns)
    if data.y is None and needs_labels:
        raise InputError(f"{path}: holds no true labels, so no accuracy can be measured. Add them as y.")
    labels = decide(network(data.x), rule) if data.y is None else class_labels(path, data.y, network.outputs)
    return Layer.of(network, network.layers[-1], data.x), labels


def _accuracy(layer: Layer, truth: np.ndarray, rule: Ranking) -> Accuracy:
    return lambda change: 100 * float((decide(layer.outputs(change), rule) == truth).mean())


@dataclass
class _Study:
    accuracy: Accuracy | None
    together: int | None
    timed_out: bool = False

    def of(self, path: Path, marks: Marks) -> MarkSet:
        removals = marks.removals()
        found: list[Mark] = []
        for label, removal in zip(marks.labels, removals, strict=True):
            marks.budget.report(f"Removing the marks of {path.name}", len(found) / len(removals))
            accuracy = self._remove(marks, [removal])[1] if self.accuracy else None
            found.append(Mark(int(label), _finite(removal.cost), removal.rival, accuracy))
        joint = None
        if self.together:
            cheapest = sorted(removals, key=lambda removal: removal.cost)[: self.together]
            cost, accuracy = self._remove(marks, cheapest)
            joint = Together(self.together, cost, _finite(cheapest[-1].cost), accuracy)
        costs, accuracies = [mark.cost for mark in found], [mark.accuracy for mark in found]
        lowest, mean, highest = (_summary(statistic, costs) for statistic in (np.min, np.mean, np.max))
        kept = _summary(np.mean, accuracies), _summary(np.min, accuracies)
        return MarkSet(path, sum(cost != 0 for cost in costs), lowest, mean, highest, *kept, joint, tuple(found))

    def _remove(self, marks: Marks, removals: list[Removal]) -> tuple[float | None, float | None]:
        """The cost, and the accuracy that is left."""
        try:
            if marks.budget.spent:
                raise Unsolved
            change = marks.change(removals)
        except Unsolved:
            self.timed_out, change = True, None
        if change is None:
            return None, None
        return size(change, marks.norm), self.accuracy(change) if self.accuracy else None


def _finite(value: float) -> float | None:
    return value if value < math.inf else None


def _summary(statistic: Callable, values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(statistic(known)) if known else None
