"""What counts as keeping a model's behaviour, and the least that a repair must keep."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from vere_spec.metrics.domain import Domain
from vere_spec.metrics.reading import Reading, Rule, decide


@dataclass(frozen=True)
class Limits:
    agreement: float
    """The least percentage of decisions to keep."""
    class_agreement: float
    """The same within each class."""
    deviation: float
    """The largest root mean square change of any output, over that output's standard deviation."""
    accuracy_loss: float
    """In percentage points."""

    def loosening(self, agreement: float) -> float:
        """The factor by which the limit `agreement` allows more changed decisions than this one; at least 1."""
        return max(1.0, (100 - agreement) / (100 - self.agreement)) if agreement else math.inf

    def with_options(
        self, agreement: float | None, class_agreement: float | None, deviation: float | None, accuracy: float | None
    ) -> Limits:
        """A looser overall limit loosens those on classes and accuracy in proportion, and zero turns them off."""
        agreement = self.agreement if agreement is None else agreement
        times = self.loosening(agreement)
        return Limits(
            agreement,
            max(0.0, 100 - times * (100 - self.class_agreement)) if class_agreement is None else class_agreement,
            self.deviation if deviation is None else deviation,
            min(100.0, times * self.accuracy_loss) if accuracy is None else accuracy,
        )

    def at_least(self, other: Limits) -> Limits:
        """The stricter of each pair."""
        return Limits(
            max(self.agreement, other.agreement),
            max(self.class_agreement, other.class_agreement),
            min(self.deviation, other.deviation),
            min(self.accuracy_loss, other.accuracy_loss),
        )


def default_limits(domain: Domain) -> Limits:
    """The limits are stricter on a guessed domain, because real inputs can fare worse than guessed ones."""
    return Limits(97.0, 90.0, 0.08, 3.0) if domain.is_guess else Limits(95.0, 85.0, 0.12, 3.0)


@dataclass(frozen=True)
class Behaviour:
    domain: Domain
    reading: Reading
    limits: Limits
    others: tuple[tuple[str, Behaviour], ...] = ()
    """By name, what to keep of each further output of the file. Only the gate sees those, in onnxruntime."""

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.reading.rules

    @property
    def limits_decisions(self) -> bool:
        return bool(self.rules) and (self.limits.agreement > 0 or self.limits.class_agreement > 0)

    @property
    def limits_values(self) -> bool:
        return self.reading.values and self.limits.deviation < math.inf

    @property
    def slack(self) -> float:
        """The factor by which the user's limits are looser than the defaults; at least 1."""
        defaults = default_limits(self.domain)
        on_decisions = defaults.loosening(self.limits.agreement) if self.rules else math.inf
        on_values = self.limits.deviation / defaults.deviation if self.reading.values else math.inf
        return max(1.0, min(on_decisions, on_values))

    def decide(self, y: np.ndarray, rule: Rule) -> np.ndarray:
        return decide(y, rule, self.reading.threshold)
