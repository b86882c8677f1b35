"""Regions that keep their exact numbers, and the real point that a floating-point input stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

import numpy as np

from vere_spec.spec.formula import Atom, Bounds, Exact, Interval, Point
from vere_spec.spec.region import Region

_REACH = 1024
"""In rounding steps: a point further than this from an equality is not moved onto it."""


@dataclass(frozen=True, eq=False)
class WrittenRegion(Region):
    """A region as read from a file. `atoms` are the rows of `normals` and `limits`."""

    bounds: tuple[Bounds, ...]
    atoms: tuple[Atom, ...]

    @property
    def as_written(self) -> Region:
        lower, upper = Bounds.joined(self.bounds).box(len(self.lower)) if self.atoms else (self.lower, self.upper)
        is_same = np.array_equal(lower, self.lower) and np.array_equal(upper, self.upper)
        return self if is_same else replace(self, lower=lower, upper=upper)

    @cached_property
    def inner_box(self) -> tuple[np.ndarray, np.ndarray]:
        """The outermost float64 numbers that meet the exact bounds; they cross where an interval holds none."""
        bounds = Bounds.joined(self.bounds)
        ends = []
        for end, is_upper in ((self.lower, False), (self.upper, True)):
            outside = bounds.index[bounds.broken(Point(end, end)) & (bounds.is_upper == is_upper)]
            ends.append(end.copy())
            ends[-1][outside] = np.nextafter(end[outside], -np.inf if is_upper else np.inf)
        return ends[0], ends[1]

    def on_equalities(self, x: np.ndarray) -> np.ndarray:
        """The float64 nearest to an exact solution of the equalities, for a point [inputs] that nearly is one."""
        gaps = np.spacing(np.abs(x))
        lower, upper = self.inner_box
        room = np.where((lower < x) & (x < upper), gaps, 0.0)
        return _nearest(x, _meet_equalities(self.atoms, Point(x, x), room, gaps))

    def real_point(self, x: np.ndarray, y: np.ndarray) -> Point | None:
        """A real point whose cast to the type of `x` [inputs] is `x`, meant to lie in this region.

        It differs from `x` only where that type leaves no choice: in an input whose interval holds none of its
        numbers, and across an equality between inputs.
        """
        with np.errstate(over="ignore"):
            below, above = (np.nextafter(x, x.dtype.type(end)).astype(np.float64) for end in (-np.inf, np.inf))
        if (above < self.lower).any() or (below > self.upper).any():
            return None
        given = Point(x.astype(np.float64), y)
        bounds = Bounds.joined(self.bounds)
        outside = np.zeros(len(x), bool)
        outside[bounds.index[bounds.broken(given)]] = True
        moved: dict[int, Exact] = {}
        for index, interval in bounds.intervals(outside).items():
            if interval.holds(below.item(index)) or interval.holds(above.item(index)):
                return None
            moved[index] = _closest(interval, given.x.item(index))
        if self.atoms and np.isfinite(above - below).all():
            lower, upper = bounds.box(len(x))
            inside = (lower < given.x) & (given.x < upper)
            gaps = np.minimum(above - given.x, given.x - below)
            moved |= _meet_equalities(self.atoms, Point(given.x, y, moved), np.where(inside, gaps, 0.0), gaps)
        nearest = _nearest(given.x, moved)
        return Point(nearest, y, moved) if moved and _casts_to(x, nearest, moved, below, above) else None


def _nearest(x: np.ndarray, moved: dict[int, Exact]) -> np.ndarray:
    nearest = x.copy()
    nearest[list(moved)] = [float(value) for value in moved.values()]
    return nearest


def _closest(interval: Interval, value: float) -> Exact:
    """The point of the interval that is closest to a value outside it, or just inside an open end."""
    near, far, is_open = interval.lower, interval.upper, interval.open_lower
    if value > near:
        near, far, is_open = far, near, interval.open_upper
    if is_open and not isinstance(far, float):
        return Fraction(near) + (Fraction(far) - Fraction(near)) / 2**64
    return Decimal(near) if isinstance(near, float) else near


def _casts_to(
    x: np.ndarray, nearest: np.ndarray, moved: dict[int, Exact], below: np.ndarray, above: np.ndarray
) -> bool:
    """Whether each moved input rounds to `x`. Rounding twice is exact unless the first lands on a midpoint."""
    centre = x.astype(np.float64)
    with np.errstate(over="ignore"):
        casts = nearest.astype(x.dtype) == x
        midway = (nearest != centre) & ((2 * nearest == centre + below) | (2 * nearest == centre + above))
    for index in np.flatnonzero(midway).tolist():
        if moved[index] != nearest.item(index):
            casts[index] = (moved[index] < nearest.item(index)) == (centre[index] < nearest[index])
    return bool(casts.all())


def _equalities(atoms: tuple[Atom, ...], gaps: np.ndarray) -> Iterator[Atom]:
    """The middle plane of each pair of opposite atoms that lie closer together than one rounding step."""
    offsets: dict[tuple[tuple[int, Fraction], ...], Fraction] = {}
    for atom in atoms:
        scale = abs(atom.inputs[0][1])
        terms, offset = tuple((index, factor / scale) for index, factor in atom.inputs), atom.offset / scale
        offsets[terms] = max(offset, offsets.get(terms, offset))
    for terms, offset in offsets.items():
        opposite = offsets.get(tuple((index, -factor) for index, factor in terms)) if terms[0][1] > 0 else None
        if opposite is not None and -(offset + opposite) <= max(abs(a) * Fraction(gaps.item(i)) for i, a in terms):
            yield Atom(terms, (), (offset - opposite) / 2, False)


def _meet_equalities(atoms: tuple[Atom, ...], point: Point, room: np.ndarray, gaps: np.ndarray) -> dict[int, Exact]:
    """The inputs after the least weighted move onto every equality, by exact Gram-Schmidt.

    The weights share the move out in proportion to each input's `room`, which is the best way for one equality.
    """
    if all(atom.holds(point) for atom in atoms):
        return {}
    planes = list(_equalities(atoms, gaps))
    sizes = {index: abs(factor) for plane in planes for index, factor in plane.inputs if room[index]}
    weights = np.array([Fraction(room.item(index)) / size for index, size in sizes.items()], object)
    move = weights * 0
    done: list[tuple[np.ndarray, Fraction]] = []
    for plane in planes if sizes else []:
        factors = dict(plane.inputs)
        row = direction = np.array([factors.get(index, 0) for index in sizes], object)
        for earlier, norm in done:
            direction = direction - earlier * ((row * weights) @ earlier / norm)
        if norm := (direction * weights) @ direction:
            move = move - weights * direction * ((plane.value(point) + row @ move) / norm)
            done.append((direction, norm))
    if any(abs(step) > _REACH * gaps.max() for step in move):
        return {}
    return {index: Fraction(point.input(index)) + step for index, step in zip(sizes, move, strict=True)}
