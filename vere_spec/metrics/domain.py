"""The inputs on which a repair must keep the model's behaviour, as the user gives them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from vere_spec.search.collect import fingerprints
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import made_whole, sample_regions

LEAST_ROWS = 25
"""Fewer distinct rows do not show where the data lies, however many points are sampled near them."""
MANY_ROWS = 1000
"""A class that is absent from this many rows is too rare to search for around them."""
Reach = tuple[float, float]
"""The range of distances between a sampled point and its row, in standard deviations of the data."""
NEAR, WIDE = (0.15, 0.8), (0.5, 1.5)


@dataclass(frozen=True, eq=False)
class Part:
    """A sample from one part of the domain. Each part must meet the limits by itself."""

    x: np.ndarray
    name: str = ""
    number: int = 0
    labels: np.ndarray | None = None
    rows: np.ndarray | None = None
    """[points]: the distinct row that each point is, or lies near. None for points that were drawn independently."""


class Domain(ABC):
    description: str
    is_guess = False

    @abstractmethod
    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        """At most `count` points in all, which a repair may fit."""

    def held_out(self, count: int, rng: np.random.Generator) -> list[Part]:
        """Points that no repair has seen: all held-out rows of a file, or else `count` fresh points in all."""
        return self.for_repair(count, rng)

    def has_classes(self, part: int) -> bool:
        """Whether the limit on each class applies in the part with this number."""
        return True


@dataclass(frozen=True)
class Boxes(Domain):
    """An equal mixture of regions."""

    regions: tuple[Region, ...]
    description: str

    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        return [Part(sample_regions(self.regions, count, rng))]


@dataclass(frozen=True, eq=False)
class Points(Domain):
    """A data file in random order, of which the first `shown` points may be shown to a repair."""

    x: np.ndarray
    labels: np.ndarray | None
    rows: np.ndarray
    """[points]: ascending, and equal for copies of one row, which count once as evidence."""
    shown: int
    share: float
    """The share of the distinct rows that is shown."""
    name: str
    description: str
    whole: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """Indices of the inputs that take whole values."""
    groups: tuple[np.ndarray, ...] = ()
    """Indices of each one-hot group's flags."""

    @classmethod
    def split(cls, x: np.ndarray, labels: np.ndarray | None, share: float, seed: int, name: str) -> Points:
        distinct, rows = np.unique(fingerprints(x), return_inverse=True)
        rows = np.random.default_rng(seed).permutation(len(distinct))[rows]
        order, shown = np.argsort(rows, kind="stable"), int((rows < int(share * len(distinct))).sum())
        description = f"{len(x) - shown:,} {'held-out ' if shown else ''}points of {name}"
        return cls(x[order], None if labels is None else labels[order], rows[order], shown, share, name, description)

    @property
    def distinct(self) -> int:
        return int(self.rows[-1]) + 1

    @property
    def needed(self) -> int:
        """How many distinct rows the file must have."""
        return round(LEAST_ROWS / (1 - self.share))

    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        """The rows shown. If they are too few to constrain a network, points sampled near them are added."""
        x = self.x[: self.shown]
        origins = np.resize(np.arange(len(x)), max(0, count // 4 - len(x)) if len(x) else 0)
        wide = len(origins) // 4 if len(x) < MANY_ROWS else 0
        moved = self._near(x, origins[wide:], NEAR, rng), self._near(x, origins[:wide], WIDE, rng)
        return [Part(rng.permutation(np.concatenate([x[rng.permutation(len(x))[:count]], *moved])))]

    def held_out(self, count: int, rng: np.random.Generator) -> list[Part]:
        labels = None if self.labels is None else self.labels[self.shown :]
        return [Part(self.x[self.shown :], labels=labels, rows=self.rows[self.shown :])]

    def near_held_out(self, origins: np.ndarray, count: int, rng: np.random.Generator) -> Part:
        """`count` points, near each of these held-out points in turn."""
        origins, x, rows = np.resize(origins, count), self.x[self.shown :], self.rows[self.shown :]
        return Part(self._near(x, origins, NEAR, rng), "near the rows", rows=rows[origins])

    def around_all(self, count: int, rng: np.random.Generator) -> Part:
        """Points further from the rows, where the model may choose a class that no row has."""
        x = self._near(self.x, rng.integers(len(self.x), size=count), WIDE, rng)
        return Part(x, "round the rows; no safe row has that class")

    def _near(self, x: np.ndarray, origins: np.ndarray, reach: Reach, rng: np.random.Generator) -> np.ndarray:
        """A smoothed bootstrap of `x[origins]`. Its steps are differences of rows, so they follow the data's shape."""
        if not len(origins):
            return x[:0]
        first, second = rng.integers(len(x), size=(2, len(origins)))
        lengths = reach[0] * (reach[1] / reach[0]) ** rng.random((len(origins), 1)) / np.sqrt(2)
        moved = x[origins] + lengths.astype(x.dtype) * (x[first] - x[second])
        kept = slice(None) if reach is NEAR else self.whole  # within the rows' range
        moved[:, kept] = np.clip(moved[:, kept], x[:, kept].min(axis=0), x[:, kept].max(axis=0))
        return made_whole(moved, self.whole, self.groups)
