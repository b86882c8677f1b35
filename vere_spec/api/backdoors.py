"""`backdoor`: remove a classifier's backdoor, given clean and triggered samples. Measured, not proved."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vere_spec import watchdog
from vere_spec.api.behaviour import make_behaviour
from vere_spec.api.inputs import (
    ColumnNames,
    PathLike,
    as_columns,
    as_paths,
    read_rows,
    require_choice,
    require_one_output,
    require_range,
)
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import class_labels
from vere_spec.files.writing import check_output
from vere_spec.metrics.domain import Points
from vere_spec.metrics.drift import Drift, measuring_seconds
from vere_spec.metrics.reading import label_margins
from vere_spec.network.model import Model
from vere_spec.network.runtime import Runtime
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.loop import Loop, Outcome
from vere_spec.repairer.task import Neuron
from vere_spec.repairer.triggers import DEFAULT_ATTACK_SUCCESS, Samples, Trigger
from vere_spec.repairer.vere.backdoor import BackdoorRemoval
from vere_spec.repairer.vere.engine import INTERVALS
from vere_spec.repairer.vere.head import cut
from vere_spec.repairer.vere.intervals import RULES
from vere_spec.search.collect import fingerprints
from vere_spec.search.proof import Settings

HELD_OUT_SHARE = 0.2
LEAST_CLEAN, LEAST_TRIGGERED = 70, 35
"""At least this many are held out, up to half of a small file, since fewer cannot meet the default limits."""
EVIDENT = 0.1
"""The share of the triggered samples that must go to one wrong class for that to be taken as the target."""


@dataclass(frozen=True)
class BackdoorResult:
    """Percentages are of held-out samples, run in onnxruntime."""

    status: Literal["removed", "unchanged", "failed", "unknown"]
    target: int
    clean_samples: int
    """How many the repair saw."""
    poisoned_samples: int
    accuracy_before: float
    accuracy_after: float
    accuracy_samples: int
    attack_success_before: float
    """Of the triggered samples that are not of the target class, those classified as it."""
    attack_success_after: float
    attack_samples: int
    triggered_accuracy_before: float
    """Of the same samples, those that get their true class."""
    triggered_accuracy_after: float
    layer: int
    neurons: tuple[Neuron, ...]
    drift: Drift | None = None
    """On the held-out clean samples that the original got right."""
    proved: bool = False
    output: Path | None = None
    message: str = ""
    seconds: float = 0.0

    @property
    def exit_code(self) -> int:
        return {"failed": 1, "unknown": 3}.get(self.status, 0)


def backdoor(
    model: PathLike,
    clean: PathLike,
    poisoned: PathLike,
    output: PathLike,
    *,
    target: int | None = None,
    test_clean: PathLike | None = None,
    test_poisoned: PathLike | None = None,
    label_column: ColumnNames = (),
    skip_column: ColumnNames = (),
    layer: int | None = None,
    intervals: int = INTERVALS,
    rule: str = "ideal",
    max_attack_success: float = DEFAULT_ATTACK_SUCCESS,
    max_accuracy_loss: float = 5.0,
    min_agreement: float | None = None,
    min_class_agreement: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> BackdoorResult:
    """Write a model in which the trigger in the `poisoned` samples no longer leads to the `target` class.

    All files hold true labels. Without its `test_` file, a fifth of `clean` or `poisoned` is held out for measuring.
    Nothing is written unless they show, with confidence, at most `max_attack_success` (percent), and that the clean
    samples which were right stay so: in each class, and `min_agreement` (100 less `max_accuracy_loss`) percent in all.
    """
    started, budget = time.monotonic(), Budget.of(timeout, progress=progress)
    watchdog.on_timeout(OutOfTime)
    require_choice("rule", rule, tuple(RULES))
    require_range("intervals", intervals, 1, 256)
    require_range("max-attack-success", max_attack_success, 0, 100)
    require_range("max-accuracy-loss", max_accuracy_loss, 0, 100)
    require_range("min-agreement", min_agreement, 0, 100)
    require_range("min-class-agreement", min_class_agreement, 0, 100)
    require_range("seed", seed, 0)
    require_range("timeout", timeout, 0)
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *as_paths(clean, poisoned, test_clean, test_poisoned)])
    require_one_output(original)
    if original.runtime.outputs < 2:
        raise InputError(f"{original.path}: has one output, but a score for each class is needed.")
    require_range("target", target, 0, original.runtime.outputs - 1)
    front, hidden = cut(original, layer)

    budget.report("Running the layers in front")
    columns = as_columns(label_column, skip_column)
    normal, held_normal = _read_and_split(original, Path(clean), test_clean, columns, LEAST_CLEAN, seed)
    triggered, held_triggered = _read_and_split(original, Path(poisoned), test_poisoned, columns, LEAST_TRIGGERED, seed)
    normal, triggered = _features(front, normal, Path(clean)), _features(front, triggered, Path(poisoned))
    network = hidden.network
    _check_accuracy(Path(clean), network(normal.x), normal.labels)
    decisions = network(triggered.x).argmax(axis=1)
    target = _find_target(Path(poisoned), decisions, triggered.labels) if target is None else target
    attacks = _outside_class(Path(test_poisoned or poisoned), held_triggered, target)
    _outside_class(Path(poisoned), triggered, target)

    agreement = 100 - max_accuracy_loss if min_agreement is None else min_agreement
    trigger = Trigger(original, target, held_normal, attacks, max_attack_success, max_accuracy_loss, agreement > 0)
    before = trigger.before
    kept = held_normal[before.correct] if before.correct.any() else held_normal
    domain = Points.split(kept.x, None, 0, seed, f"{Path(test_clean or clean).name} (held out, and right before)")
    behaviour = make_behaviour(original, (), domain, "argmax", agreement, min_class_agreement)
    budget = budget.reserving(measuring_seconds(original))
    loop = Loop(original, behaviour, Settings(seed=seed), budget)
    goal = Goal(points=Demands.deciding(triggered.labels, "argmax", triggered.x, network.outputs, 0), trigger=trigger)
    outcome = Outcome()
    if ((decisions == target) & (triggered.labels != target)).any():
        rng = np.random.default_rng(seed)
        method = BackdoorRemoval(hidden, normal, max_accuracy_loss / 100, RULES[rule], intervals, rng, budget)
        outcome = loop.run(goal, method, network)
    outcome = outcome if outcome.model else loop.measure(original, goal)
    assert outcome.model and outcome.rates

    result = BackdoorResult(
        "removed" if outcome.neurons else "unchanged",
        target,
        len(normal.x),
        len(triggered.x),
        before.accuracy,
        outcome.rates.accuracy,
        len(held_normal.x),
        before.attack_success,
        outcome.rates.attack_success,
        len(attacks.x),
        before.triggered_accuracy,
        outcome.rates.triggered_accuracy,
        hidden.number,
        outcome.neurons,
        outcome.drift,
    )
    if outcome.failure:
        advice = "a longer --timeout" if budget.spent else "more samples or another --layer"
        message = f"{outcome.failure} Try {advice}."
        result = replace(result, status="unknown" if budget.spent else "failed", message=message)
    else:
        watchdog.on_timeout(None)
        outcome.model.save(output)
        result = replace(result, output=output, message="" if outcome.neurons else "No neuron needed changing.")
    return replace(result, seconds=time.monotonic() - started)


def _read(model: Model, path: Path, columns: Columns) -> Samples:
    data = read_rows(path, model, columns)
    if data.y is None:
        raise InputError(f"{path}: holds no labels. Add each sample's true class as y, or as a last column.")
    with np.errstate(over="ignore"):
        x = data.x.astype(model.runtime.input_type, copy=False)
    if not np.isfinite(x).all():
        raise InputError(f"{path}: holds a number that is too large for the model's {x.dtype} input.")
    return Samples(x, class_labels(path, data.y, model.runtime.outputs))


def _read_and_split(
    model: Model, path: Path, test: PathLike | None, columns: Columns, least: int, seed: int
) -> tuple[Samples, Samples]:
    """The samples to repair on, and others to measure on. Two files of one length are shuffled alike."""
    shown = _read(model, path, columns)
    if test is None:
        order = np.random.default_rng(seed).permutation(len(shown.x))
        count = max(round(HELD_OUT_SHARE * len(order)), min(least, len(order) // 2))
        held, shown = shown[order[:count]], shown[order[count:]]
    else:
        held = _read(model, Path(test), columns)
    distinct, firsts = np.unique(fingerprints(held.x), return_index=True)
    held = held[np.sort(firsts[~np.isin(distinct, fingerprints(shown.x))])]
    if not len(held.x):
        raise InputError(f"{test or path}: leaves no sample to measure on that the repair does not see. Give more.")
    return shown, held


def _features(front: Runtime, samples: Samples, path: Path) -> Samples:
    features = front(samples.x)
    if not np.isfinite(features).all():
        raise InputError(f"{path}: the model overflows on some of these samples.")
    return Samples(features, samples.labels)


def _check_accuracy(path: Path, y: np.ndarray, labels: np.ndarray) -> None:
    accuracy = (label_margins(y, labels) > 0).mean()
    if accuracy < min(0.5, 3 / y.shape[1]):
        raise InputError(
            f"{path}: the model gets only {accuracy:.1%} of these clean samples right. They must be scaled as the "
            "model takes them; or --clean and --poisoned may be swapped."
        )


def _find_target(path: Path, decisions: np.ndarray, labels: np.ndarray) -> int:
    counts = np.bincount(decisions[decisions != labels], minlength=1)
    if counts.max() < EVIDENT * len(labels):
        raise InputError(
            f"{path}: no backdoor shows: at most {counts.max()} of {len(labels)} samples go to any one wrong class. "
            "The labels must be the true classes, not the attacker's. If they are, pass --target."
        )
    return int(counts.argmax())


def _outside_class(path: Path, samples: Samples, target: int) -> Samples:
    if (samples.labels == target).all():
        raise InputError(
            f"{path}: too few samples have a label other than the target, {target}. Labels must be the true classes."
        )
    return samples[samples.labels != target]
