"""What a property keeps of the rule that it came from: its words, and what its file says of the model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from vere_spec.files.columns import Columns

DecisionKind = Literal["argmax", "argmin", "sign"]


@dataclass(frozen=True, eq=False)
class Names:
    """In the model's own order. Inputs and outputs that the file does not name are `X_i` and `Y_j`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    classes: tuple[str, ...]
    """What a decision is called: by its output's name, or else by the model's label or number for it."""
    decision: DecisionKind | None
    """None if the file never speaks of a decision. Of equal outputs the first wins."""
    threshold: float
    """`sign` is positive above this, and negative at it."""
    box: np.ndarray
    """[2, inputs]: the ends of each input's range; infinite where it has none."""
    whole: np.ndarray
    """Indices of the inputs that take whole values."""
    groups: tuple[np.ndarray, ...]
    """Indices of each one-hot group's flags, in the file's order."""
    notices: tuple[str, ...]
    """On names that stand for other names of the model's own."""
    table: Path | None = None
    """The file of `inputs from`, if it has every input."""
    columns: Columns = Columns()
    """How to read a CSV file of inputs: by these names, without the `except` columns."""

    @property
    def names_inputs(self) -> bool:
        return any(name != f"X_{index}" for index, name in enumerate(self.inputs))


@dataclass(frozen=True, eq=False)
class Rule:
    text: str
    line: int
    names: Names
    decisions: tuple[int, ...] = ()
    """For `steady`: the class that each point of its file has to keep."""
