"""What the targets ask of a body's outputs at given points: how far each is from its margin, and in which direction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.goal import Target
from vere_spec.spec.region import Condition


@dataclass(frozen=True)
class Points:
    x: np.ndarray  # [points, inputs]
    owners: np.ndarray  # [points] indices of targets

    @classmethod
    def of(cls, parts: Sequence[np.ndarray], dtype: np.dtype) -> Points:
        """From each target's points."""
        return cls(np.concatenate(parts).astype(dtype), np.repeat(np.arange(len(parts)), list(map(len, parts))))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, chosen: np.ndarray) -> Points:
        return Points(self.x[chosen], self.owners[chosen])

    def __add__(self, other: Points) -> Points:
        return Points(np.concatenate([self.x, other.x]), np.concatenate([self.owners, other.owners]))


class Constraints:
    """Each clause must be false at each point, through the atom that is nearest to false. `z` is the body's output."""

    def __init__(self, targets: Sequence[Target], activation: Network | None) -> None:
        self._activation, self._margins = activation, np.array([target.margin for target in targets])
        self._conditions = list(dict.fromkeys(target.region.condition for target in targets))
        numbers = {condition: i for i, condition in enumerate(self._conditions)}
        self._condition_of = np.array([numbers[target.region.condition] for target in targets])
        self._clauses = max(len(condition.clauses) for condition in self._conditions)

    def _groups(self, points: Points) -> Iterator[tuple[Condition, np.ndarray]]:
        numbers = self._condition_of[points.owners]
        return ((self._conditions[number], np.flatnonzero(numbers == number)) for number in np.unique(numbers))

    def reached(self, points: Points, z: np.ndarray) -> np.ndarray:
        """[clauses, points]: the share of its margin that each point has; infinite for a clause that it lacks."""
        y = self._activation(z) if self._activation else z
        shares = np.full((self._clauses, len(z)), np.inf)
        for condition, rows in self._groups(points):
            shares[: len(condition.clauses), rows] = condition.clause_margins(points.x[rows], y[rows])
        return np.nan_to_num(shares / self._margins[points.owners], nan=np.inf, posinf=np.inf)

    def linearise(self, points: Points, clauses: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one clause of each point, `direction @ change of z >= shortfall` gives it its margin."""
        y = self._activation(z) if self._activation else z
        on_outputs, rest = np.zeros(y.shape), -self._margins[points.owners]
        for condition, rows in self._groups(points):
            atoms = condition.deciding_atoms(points.x[rows], y[rows])[clauses[rows], np.arange(len(rows))]
            on_outputs[rows] = condition.on_outputs[atoms]
            rest[rows] += condition.offset[atoms]
            if condition.on_inputs is not None:
                rest[rows] += (condition.on_inputs[atoms] * points.x[rows]).sum(axis=1)
        if self._activation:
            return _bisect(self._activation, z.astype(np.float64), on_outputs, rest)
        return on_outputs, -(on_outputs * y).sum(axis=1) - rest


def _bisect(tail: Network, z: np.ndarray, on_outputs: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where an activation is flat its tangent says nothing, so bisect for the distance to the margin instead."""
    direction = tail.gradients(tail.trace(z), on_outputs)[0]
    flat = np.abs(direction).max(axis=1, keepdims=True) < 1e-12
    direction = np.where(flat, tail.gradients(tail.trace(np.full_like(z, 1e-3)), on_outputs)[0], direction)
    direction /= np.linalg.norm(direction, axis=1, keepdims=True) + 1e-300
    reach = 4 * np.abs(z).max(axis=1) + 2 * np.abs(rest) + 20  # a sigmoid has saturated by 20
    near, far = -reach, reach
    for _ in range(32):
        middle = (near + far) / 2
        enough = (on_outputs * tail(z + middle[:, None] * direction)).sum(axis=1) + rest >= 0
        near, far = np.where(enough, near, middle), np.where(enough, middle, far)
    return direction, far


def lowest(shares: np.ndarray, count: int, below: float) -> tuple[np.ndarray, np.ndarray]:
    """The clauses and points of up to `count` of the lowest shares under `below`."""
    entries = np.flatnonzero(shares < below)
    if len(entries) > count:
        entries = entries[np.argpartition(shares.ravel()[entries], count)[:count]]
    return entries // shares.shape[1], entries % shares.shape[1]
