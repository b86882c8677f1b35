"""What a repair raises at each sample: a score that is positive where the outputs are right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from vere_spec.spec.region import Condition

RIVALS = 15
"""The bounds on a classifier's score follow at most this many other classes: those that score highest."""


class Score(Protocol):
    def __call__(self, y: np.ndarray) -> np.ndarray:
        """[points], given one row of outputs for each of the score's points."""

    def take(self, rows: np.ndarray) -> Self:
        """The score of some of its points."""

    def atoms(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear functions that the score is made of near `y`: [atoms, points, outputs] and [atoms, points]."""

    def combine(self, values: np.ndarray) -> np.ndarray:
        """The score, from the atoms' values along the first axis. It never falls when one of them rises."""


@dataclass(frozen=True, eq=False)
class Margin:
    """A property's own margin at the inputs `x`."""

    condition: Condition
    x: np.ndarray

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return self.condition.margin(self.x, y)

    def take(self, rows: np.ndarray) -> Margin:
        return Margin(self.condition, self.x[rows])

    def atoms(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = self.condition.on_outputs[:, None].repeat(len(y), axis=1)
        return directions, self.condition.atom_values(self.x, np.zeros_like(y))

    def combine(self, values: np.ndarray) -> np.ndarray:
        return np.min([values[atoms].max(axis=0) for atoms in self.condition.clauses], axis=0)


@dataclass(frozen=True, eq=False)
class Lead:
    """How far each point's own class is ahead of all the others, once each class has had its head start."""

    labels: np.ndarray
    head_start: np.ndarray | float = 0.0  # [classes]

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return (y + self.head_start)[np.arange(len(y)), self.labels] - self._others(y).max(axis=1)

    def take(self, rows: np.ndarray) -> Lead:
        return Lead(self.labels[rows], self.head_start)

    def atoms(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        classes = np.arange(y.shape[1])
        rivals = np.argsort(-self._others(y), axis=1)[:, : min(RIVALS, len(classes) - 1)].T
        directions = (classes == self.labels[:, None]).astype(y.dtype) - (classes == rivals[..., None])
        return directions, (directions * self.head_start).sum(axis=2)

    def combine(self, values: np.ndarray) -> np.ndarray:
        return values.min(axis=0)

    def _others(self, y: np.ndarray) -> np.ndarray:
        return np.where(np.arange(y.shape[1]) == self.labels[:, None], -np.inf, y + self.head_start)
