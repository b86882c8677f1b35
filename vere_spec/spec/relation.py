"""What a rule demands of two runs: of one model at two inputs, or of two models at one."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, eq=False)
class Relation:
    """Both runs' inputs lie in the property's regions, and are equal but for `varied`.

    It compares either `outputs`, each by its value, or the `decision`.
    """

    kind: Literal["ignores", "rises", "falls", "matches"]
    varied: tuple[int, ...] = ()
    """One input, or the flags of a one-hot group from lowest to highest. Empty for `matches`."""
    outputs: tuple[int, ...] = ()
    decision: Literal["argmax", "argmin", "sign"] | None = None
    """Of equal outputs the first wins. `sign` is positive above 0, or above 0.5 if that run gives a probability."""
    tolerance: Fraction = Fraction(0)
    """How far each of `outputs` may differ, or go the wrong way."""
    other: Path | None = None
    """For `matches`: the model of the second run."""

    def __post_init__(self) -> None:
        if bool(self.outputs) == bool(self.decision) or (self.decision and self.is_monotone):
            raise ValueError("a relation compares either outputs or a decision, and only outputs can rise or fall")
        if bool(self.varied) == bool(self.other) or bool(self.other) != (self.kind == "matches"):
            raise ValueError("`matches` needs another model, and every other relation needs inputs to vary")

    @property
    def is_monotone(self) -> bool:
        return self.kind in ("rises", "falls")
