"""Measuring a backdoor's attack on held-out samples, and the limits that its removal must meet."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vere_spec.metrics.confidence import needed_for, wilson_upper
from vere_spec.network.model import Model

DEFAULT_ATTACK_SUCCESS = 10.0
NO_CLASS = -1


@dataclass(frozen=True, eq=False)
class Samples:
    x: np.ndarray  # [points, inputs]
    labels: np.ndarray  # [points]: the true classes

    def __getitem__(self, rows: np.ndarray) -> Samples:
        return Samples(self.x[rows], self.labels[rows])


class Rates(NamedTuple):
    """In percent, in onnxruntime. A NaN counts against the model."""

    accuracy: float
    attack_success: float
    triggered_accuracy: float
    correct: np.ndarray  # [clean samples]


@dataclass(frozen=True, eq=False)
class Trigger:
    """The held-out samples by which a model is judged. No method may look at them."""

    original: Model
    target: int
    clean: Samples
    attacks: Samples
    """Triggered samples of other classes than the target."""
    max_attack_success: float
    max_accuracy_loss: float
    needs_confidence: bool
    """If not, the attack success is taken as measured, and the accuracy has no limit."""

    @cached_property
    def before(self) -> Rates:
        return self.rates(self.original)

    def rates(self, model: Model) -> Rates:
        outputs = (model.runtime(samples.x) for samples in (self.clean, self.attacks))
        clean, attacks = (np.where(np.isnan(y).any(axis=1), NO_CLASS, y.argmax(axis=1)) for y in outputs)
        correct, hit = clean == self.clean.labels, np.isin(attacks, (self.target, NO_CLASS))
        accuracy, success, recovered = (
            100 * float(each.mean()) for each in (correct, hit, attacks == self.attacks.labels)
        )
        return Rates(accuracy, success, recovered, correct)

    def shortfall(self, after: Rates) -> str:
        """Which limit is missed; empty if none is."""
        attack, lost, count = after.attack_success, self.before.accuracy - after.accuracy, len(self.attacks.x)
        over = f"over --max-attack-success {self.max_attack_success:g}"
        if round(attack, 9) > self.max_attack_success:
            return f"Attack success is still {attack:.2f}%, {over}."
        bound = 100 * wilson_upper(attack / 100, count)
        limit = self.max_attack_success or DEFAULT_ATTACK_SUCCESS  # no sample can show that no attack succeeds
        if self.needs_confidence and limit < bound:
            return (
                f"Attack success is {attack:.2f}%, but on {count:,} held-out samples it may be "
                f"{bound:.1f}%, {over}. It takes {needed_for(limit / 100):,} even if none succeeds."
            )
        if self.needs_confidence and round(lost, 9) > self.max_accuracy_loss:
            return f"Accuracy fell by {lost:.2f} points, over --max-accuracy-loss {self.max_accuracy_loss:g}."
        return ""
