"""What a prover is given and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vere_spec.network.rounding import Arithmetic

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Settings:
    arithmetic: Arithmetic = "float"
    device: Device = "cpu"
    seed: int = 0
    attack: bool = True
    """False switches the falsifier off, which leaves the prover alone to face a violated property."""
    last_attacks: tuple[int, ...] = (4, 16, 64)
    """The efforts of the attacks that follow a failed proof."""


@dataclass(frozen=True, eq=False)
class Witness:
    """An input of the region, in the model's type, and the violating output that onnxruntime gave for it."""

    x: np.ndarray
    y: np.ndarray


Referee = Callable[[np.ndarray], Witness | None]
"""Takes suspicious points [points, inputs], attacks from them, and returns a witness if onnxruntime confirms one."""


@dataclass(frozen=True)
class Proof:
    """The outcome for one region. `rounding`: the margin somewhere is smaller than the rounding error."""

    status: Literal["proved", "violated", "timeout", "rounding", "overflow", "undecided"]
    witness: Witness | None = None
    branches: int = 0
    """How many subproblems were bounded."""
    share: float = 0.0
    """How much of the region is proved, from 0 to 1."""
