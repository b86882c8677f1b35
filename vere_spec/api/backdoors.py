"""`backdoor`: remove a classifier's backdoor, given clean and triggered samples. Measured, not proved."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vere_spec import watchdog
from vere_spec.api.inputs import ColumnNames, PathLike, as_columns, as_paths, require_choice, require_range
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.columns import Columns
from vere_spec.files.data import class_labels, read_data
from vere_spec.files.writing import check_output
from vere_spec.metrics.behaviour import Behaviour, default_limits
from vere_spec.metrics.confidence import needed_for, wilson_upper
from vere_spec.metrics.domain import Points
from vere_spec.metrics.drift import Drift, measure_drift, measuring_seconds
from vere_spec.metrics.reading import Reading
from vere_spec.network.model import Model
from vere_spec.network.runtime import Runtime
from vere_spec.repairer.task import Neuron
from vere_spec.repairer.vere.backdoor import Samples, remove_backdoor
from vere_spec.repairer.vere.engine import INTERVALS
from vere_spec.repairer.vere.head import cut
from vere_spec.repairer.vere.intervals import RULES
from vere_spec.repairer.vere.score import Lead
from vere_spec.search.collect import fingerprints

DEFAULT_ATTACK_SUCCESS = 10.0
HELD_OUT_SHARE = 0.2
LEAST_CLEAN, LEAST_TRIGGERED = 70, 35
"""So many are held out of a small file, up to half of it, since fewer cannot meet the default limits."""
NO_CLASS = -1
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
    if original.runtime.outputs < 2:
        raise InputError(f"{original.path}: has one output, but a score for each class is needed.")
    require_range("target", target, 0, original.runtime.outputs - 1)
    head = cut(original, layer)

    budget.report("Running the layers in front")
    columns = as_columns(label_column, skip_column)
    normal, held_normal = _read_and_split(original, Path(clean), test_clean, columns, LEAST_CLEAN, seed)
    triggered, held_triggered = _read_and_split(original, Path(poisoned), test_poisoned, columns, LEAST_TRIGGERED, seed)
    normal, triggered = _features(head.front, normal, Path(clean)), _features(head.front, triggered, Path(poisoned))
    network = head.site.network
    _check_accuracy(Path(clean), network(normal.x), normal.labels)
    decisions = network(triggered.x).argmax(axis=1)
    target = _find_target(Path(poisoned), decisions, triggered.labels) if target is None else target
    attacks = _outside_class(Path(test_poisoned or poisoned), held_triggered, target)
    _outside_class(Path(poisoned), triggered, target)

    repaired, neurons = original, dict[int, float]()
    if ((decisions == target) & (triggered.labels != target)).any():
        losable, rng = max_accuracy_loss / 100, np.random.default_rng(seed)
        budget = budget.reserving(measuring_seconds(original))
        changed, neurons = remove_backdoor(
            head.site, normal, triggered, target, losable, RULES[rule], intervals, rng, budget
        )
        repaired = original.with_network(changed, original=network)

    budget.report("Measuring on held-out samples")
    right, hits = _hits(original, held_normal, attacks, target), _hits(repaired, held_normal, attacks, target)
    accuracy_before, attack_before, unharmed, accuracy, attack, recovered = (
        100 * float(h.mean()) for h in right + hits
    )
    agreement = 100 - max_accuracy_loss if min_agreement is None else min_agreement
    kept, name = held_normal[right[0]] if right[0].any() else held_normal, Path(test_clean or clean).name
    domain = Points.split(kept.x, None, 0, seed, f"{name} (held out, and right before)")
    limits = default_limits(domain).with_options(agreement, min_class_agreement, None, None)
    drift = measure_drift(original, repaired, (), Behaviour(domain, Reading(("argmax",)), limits), seed)
    result = BackdoorResult(
        "removed" if neurons else "unchanged",
        target,
        len(normal.x),
        len(triggered.x),
        accuracy_before,
        accuracy,
        len(held_normal.x),
        attack_before,
        attack,
        len(attacks.x),
        unharmed,
        recovered,
        head.layer,
        tuple(Neuron(head.layer, *pair) for pair in neurons.items()),
        drift,
    )
    if missed := _shortfall(result, max_attack_success, max_accuracy_loss, sure=agreement > 0):
        advice = "a longer --timeout" if budget.spent else "more samples or another --layer"
        result = replace(result, status="unknown" if budget.spent else "failed", message=f"{missed} Try {advice}.")
    else:
        watchdog.on_timeout(None)
        repaired.save(output)
        result = replace(result, output=output, message="" if neurons else "No neuron needed changing.")
    return replace(result, seconds=time.monotonic() - started)


def _read(model: Model, path: Path, columns: Columns) -> Samples:
    data = read_data(path, model.runtime.inputs, columns)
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
    accuracy = (Lead(labels)(y) > 0).mean()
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


def _hits(model: Model, normal: Samples, attacks: Samples, target: int) -> tuple[np.ndarray, ...]:
    """Which clean samples are right, which attacks succeed, and which are right. A NaN counts against the model."""
    outputs = (model.runtime(samples.x) for samples in (normal, attacks))
    on_normal, on_attacks = (np.where(np.isnan(y).any(axis=1), NO_CLASS, y.argmax(axis=1)) for y in outputs)
    return on_normal == normal.labels, np.isin(on_attacks, (target, NO_CLASS)), on_attacks == attacks.labels


def _shortfall(result: BackdoorResult, max_attack_success: float, max_accuracy_loss: float, sure: bool) -> str:
    """Unless it must be `sure`, the attack success is taken as measured, and the accuracy has no limit."""
    attack, lost = result.attack_success_after, result.accuracy_before - result.accuracy_after
    over = f"over --max-attack-success {max_attack_success:g}"
    if round(attack, 9) > max_attack_success:
        return f"Attack success is still {attack:.2f}%, {over}."
    bound = 100 * wilson_upper(attack / 100, result.attack_samples)
    shown = max_attack_success or DEFAULT_ATTACK_SUCCESS  # no sample shows that none succeeds
    if sure and shown < bound:
        return (
            f"Attack success is {attack:.2f}%, but on {result.attack_samples:,} held-out samples it may be "
            f"{bound:.1f}%, {over}. It takes {needed_for(shown / 100):,} even if none succeeds."
        )
    if sure and round(lost, 9) > max_accuracy_loss:
        return f"Accuracy fell by {lost:.2f} points, over --max-accuracy-loss {max_accuracy_loss:g}."
    return f"On the clean samples: {result.drift.shortfall}" if result.drift and result.drift.shortfall else ""
