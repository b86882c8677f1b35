"""What counts as keeping a model's behaviour, and the least that a repair must keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vere_spec.checker.domain import Domain

Rule = Literal["argmin", "argmax"]


def decide(y: np.ndarray, rule: Rule) -> np.ndarray:
    return y.argmin(axis=1) if rule == "argmin" else y.argmax(axis=1)


def rules_for(decision: str | None, outputs: int) -> tuple[Rule, ...]:
    """Without a stated decision, a model with one output has none, and any other may have either."""
    both: tuple[Rule, ...] = ("argmin", "argmax")
    return tuple(rule for rule in both if rule == decision or (decision is None and outputs > 1))


@dataclass(frozen=True)
class Behaviour:
    domain: Domain
    rules: tuple[Rule, ...]
    """The decisions to protect. With none, the outputs themselves are protected."""
    min_agreement: float = 95.0
    max_deviation: float | None = None
    """Defaults to 0.05 for a model without a decision, and to no limit otherwise."""

    @property
    def deviation_limit(self) -> float:
        return self.max_deviation if self.max_deviation is not None else np.inf if self.rules else 0.05
