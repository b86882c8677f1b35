"""`backdoor`: remove a classifier's backdoor, given clean and triggered samples. Measured, not proved."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vere_spec.api.inputs import PathLike, as_paths, require_choice, require_range
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError
from vere_spec.files.data import class_labels, read_data
from vere_spec.files.writing import check_output
from vere_spec.network.model import Model
from vere_spec.network.runtime import Runtime
from vere_spec.repairer.task import Neuron
from vere_spec.repairer.vere.backdoor import Samples, remove_backdoor
from vere_spec.repairer.vere.engine import INTERVALS
from vere_spec.repairer.vere.head import cut
from vere_spec.repairer.vere.intervals import RULES
from vere_spec.repairer.vere.score import Lead

HELD_OUT_SHARE = 0.2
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
    layer: int | None = None,
    intervals: int = INTERVALS,
    rule: str = "ideal",
    max_attack_success: float = 10.0,
    max_accuracy_loss: float = 5.0,
    timeout: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> BackdoorResult:
    """Write a model in which the trigger in the `poisoned` samples no longer leads to the `target` class.

    All files hold true labels. Without its `test_` file, a fifth of `clean` or `poisoned` is held out for measuring.
    Nothing is written if the held-out samples miss `max_attack_success` (percent) or `max_accuracy_loss` (points).
    """
    started, budget = time.monotonic(), Budget.of(timeout, progress=progress)
    require_choice("rule", rule, tuple(RULES))
    require_range("intervals", intervals, 1, 256)
    require_range("max-attack-success", max_attack_success, 0, 100)
    require_range("max-accuracy-loss", max_accuracy_loss, 0, 100)
    require_range("seed", seed, 0)
    require_range("timeout", timeout, 0)
    original, output = Model.load(Path(model)), Path(output)
    check_output(output, [*original.stored.files, *as_paths(clean, poisoned, test_clean, test_poisoned)])
    if original.runtime.outputs < 2:
        raise InputError(f"{original.path}: has one output, but a score for each class is needed.")
    require_range("target", target, 0, original.runtime.outputs - 1)
    head = cut(original, layer)

    budget.report("Running the layers in front")
    normal, held_normal = _read_and_split(original, Path(clean), test_clean, seed)
    triggered, held_triggered = _read_and_split(original, Path(poisoned), test_poisoned, seed)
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
        changed, neurons = remove_backdoor(
            head.site, normal, triggered, target, losable, RULES[rule], intervals, rng, budget
        )
        repaired = original.with_network(changed, original=network)

    budget.report("Measuring on held-out samples")
    accuracy_before, attack_before, unharmed = _measure(original, held_normal, attacks, target)
    accuracy, attack, recovered = _measure(repaired, held_normal, attacks, target)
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
    )
    if missed := _shortfall(result, max_attack_success, max_accuracy_loss):
        advice = "a longer --timeout" if budget.spent else "more samples or another --layer"
        result = replace(result, status="unknown" if budget.spent else "failed", message=f"{missed}. Try {advice}.")
    else:
        repaired.save(output)
        result = replace(result, output=output, message="" if neurons else "No neuron needed changing.")
    return replace(result, seconds=time.monotonic() - started)


def _read(model: Model, path: Path) -> Samples:
    data = read_data(path, model.runtime.inputs)
    if data.y is None:
        raise InputError(f"{path}: holds no labels. Add each sample's true class as y, or as a last column.")
    with np.errstate(over="ignore"):
        x = data.x.astype(model.runtime.input_type, copy=False)
    if not np.isfinite(x).all():
        raise InputError(f"{path}: holds a number that is too large for the model's {x.dtype} input.")
    return Samples(x, class_labels(path, data.y, model.runtime.outputs))


def _read_and_split(model: Model, path: Path, test: PathLike | None, seed: int) -> tuple[Samples, Samples]:
    """The samples to repair on, and others to measure on. Two files of one length are split alike."""
    shown = _read(model, path)
    if test is None:
        order = np.random.default_rng(seed).permutation(len(shown.x))
        count = round(HELD_OUT_SHARE * len(order))
        held, shown = shown[order[:count]], shown[order[count:]]
    else:
        held = _read(model, Path(test))
    seen = {hash(row.tobytes()) for row in shown.x}
    held = held[np.flatnonzero([hash(row.tobytes()) not in seen for row in held.x])]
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


def _measure(model: Model, normal: Samples, attacks: Samples, target: int) -> list[float]:
    """Accuracy, attack success and accuracy under attack, in percent. A NaN output counts against the model."""
    outputs = (model.runtime(samples.x) for samples in (normal, attacks))
    on_normal, on_attacks = (np.where(np.isnan(y).any(axis=1), NO_CLASS, y.argmax(axis=1)) for y in outputs)
    hits = on_normal == normal.labels, np.isin(on_attacks, (target, NO_CLASS)), on_attacks == attacks.labels
    return [100 * float(part.mean()) for part in hits]


def _shortfall(result: BackdoorResult, max_attack_success: float, max_accuracy_loss: float) -> str:
    attack, lost = result.attack_success_after, result.accuracy_before - result.accuracy_after
    if round(attack, 9) > max_attack_success:
        return f"Attack success is still {attack:.2f}%, over --max-attack-success {max_attack_success:g}"
    if round(lost, 9) > max_accuracy_loss:
        return f"Accuracy fell by {lost:.2f} points, over --max-accuracy-loss {max_accuracy_loss:g}"
    return ""
