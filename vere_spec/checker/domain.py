"""The inputs on which a repair must keep the model's behaviour."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample_regions


class Domain(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def is_assumed(self) -> bool: ...

    def for_repair(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """At most `count` points that a repair may fit."""

    def held_out(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Points that no repair has seen, and their true labels if known."""


@dataclass(frozen=True)
class Boxes:
    """An equal mixture of regions."""

    regions: tuple[Region, ...]
    description: str
    is_assumed: bool = False

    def for_repair(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return sample_regions(self.regions, count, rng)

    def held_out(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        return sample_regions(self.regions, count, rng), None


@dataclass(frozen=True)
class Points:
    """A data file, of which the first `shown` points, in random order, may be shown to a repair."""

    x: np.ndarray
    labels: np.ndarray | None
    shown: int
    description: str
    is_assumed = False

    @classmethod
    def split(cls, x: np.ndarray, labels: np.ndarray | None, share: float, seed: int, name: str) -> Points:
        order, shown = np.random.default_rng(seed).permutation(len(x)), int(share * len(x))
        description = f"{len(x) - shown:,} {'held-out ' if shown else ''}points of {name}"
        return cls(x[order], None if labels is None else labels[order], shown, description)

    def for_repair(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.x[rng.permutation(self.shown)[:count]]

    def held_out(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        return self.x[self.shown :], None if self.labels is None else self.labels[self.shown :]


def surroundings(regions: Sequence[Region]) -> Boxes:
    """The domain to assume when none is given. Inputs may be in very different units, so it covers several scales."""

    def box(region: Region, centre: np.ndarray | float, radius: np.ndarray) -> Region:
        plain = Region(region.lower, region.upper, region.normals[:0], region.limits[:0], region.condition)
        return replace(plain, lower=centre - radius, upper=centre + radius)

    grown = [box(r, (r.lower + r.upper) / 2, times * (r.upper - r.lower) / 2) for times in (3, 9) for r in regions]
    reach = np.max([np.maximum(-region.lower, region.upper) for region in regions], axis=0)
    centred = [box(regions[0], 0.0, reach), box(regions[0], 0.0, np.full_like(reach, reach.max()))]
    description = (
        f"an assumed domain: the region grown 3 and 9 times, and two boxes round zero, out to {reach.max():.4g}"
    )
    return Boxes((*grown, *centred * len(regions)), description, is_assumed=True)
