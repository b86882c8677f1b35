"""Parts of a region that are not proved, as Python holds them between searches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.bounds.compiled.state import UNVISITED


@dataclass(frozen=True, eq=False)
class Boxes:
    rows: np.ndarray
    """As `State.returned`."""
    bounds: np.ndarray
    """[boxes] objects: the neurons' bounds [2, neurons] on a box that holds this one, or None."""
    nodes: np.ndarray
    """[boxes]: their nodes in the proof's record, if there is one."""

    @classmethod
    def one(cls, lower: np.ndarray, upper: np.ndarray) -> Boxes:
        return cls(np.concatenate([[UNVISITED, 0], lower, lower, upper])[None], np.full(1, None), np.zeros(1, int))

    @classmethod
    def joined(cls, parts: list[Boxes]) -> Boxes:
        return cls(*map(np.concatenate, zip(*((part.rows, part.bounds, part.nodes) for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> Boxes:
        return Boxes(self.rows[chosen], self.bounds[chosen], self.nodes[chosen])

    def __add__(self, other: Boxes) -> Boxes:
        return Boxes.joined([self, other])

    @property
    def reasons(self) -> np.ndarray:
        return self.rows[:, 0]

    @property
    def margins(self) -> np.ndarray:
        return self.rows[:, 1]

    @property
    def points(self) -> np.ndarray:
        return self._third(0)

    @property
    def lower(self) -> np.ndarray:
        return self._third(1)

    @property
    def upper(self) -> np.ndarray:
        return self._third(2)

    def _third(self, place: int) -> np.ndarray:
        inputs = (self.rows.shape[1] - 2) // 3
        return self.rows[:, 2 + place * inputs : 2 + (place + 1) * inputs]
