"""Counting the batched engine's work. Each count is also a place where its task may pause."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from vere_spec.bounds.batched.crown import Crown
from vere_spec.search import scheduler

MULTIPLICATIONS_PER_SECOND = 2.8e10
"""Turns `Circuit.effort` into the scheduler's work."""


@dataclass
class Meter:
    charge: Callable[[float], None] = scheduler.charge
    work: float = 0.0

    def __call__(self, effort: int) -> None:
        self.work += effort / MULTIPLICATIONS_PER_SECOND
        self.charge(effort / MULTIPLICATIONS_PER_SECOND)
        scheduler.pause()

    @property
    def crown(self) -> Crown:
        return Crown(self)
