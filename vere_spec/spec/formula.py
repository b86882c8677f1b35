"""A property's formula with its exact numbers, and its truth at a point."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

Exact = Decimal | Fraction
"""Python compares these types with each other and with floats exactly."""
Terms = tuple[tuple[int, Fraction], ...]
"""Indices in rising order, each with a coefficient that is not zero."""
LARGEST, SMALLEST = Fraction(sys.float_info.max), Fraction(sys.float_info.min)


def exact(number: str | float | Fraction) -> Exact:
    return number if isinstance(number, Fraction) else Decimal(number)


@dataclass(frozen=True)
class Point:
    x: np.ndarray  # [inputs], the float64 nearest to each exact input
    y: np.ndarray  # [outputs], float64
    moved: dict[int, Exact] = field(default_factory=dict)  # the exact inputs, where they may differ from `x`
    monomials: tuple[tuple[int, ...], ...] = ()  # the variables whose products the last outputs stand for

    def input(self, index: int) -> Exact:
        return self.moved[index] if index in self.moved else Decimal(self.x.item(index))

    def output(self, index: int) -> Fraction:
        if index < len(self.y) - len(self.monomials):
            return Fraction(self.y.item(index))
        factors = (Fraction(self.input(i)) if i >= 0 else self.output(~i) for i in self.monomials[index - len(self.y)])
        return math.prod(factors, start=Fraction(1))


@dataclass(frozen=True)
class Atom:
    """`inputs @ x + outputs @ y + offset <= 0`, or `< 0` if strict."""

    inputs: Terms
    outputs: Terms
    offset: Fraction
    strict: bool

    def value(self, point: Point) -> Fraction:
        on_inputs = sum(factor * Fraction(point.input(index)) for index, factor in self.inputs)
        return self.offset + on_inputs + sum(factor * point.output(index) for index, factor in self.outputs)

    def holds(self, point: Point) -> bool:
        return self.value(point) < 0 if self.strict else self.value(point) <= 0


class Interval(NamedTuple):
    lower: Exact | float = -np.inf
    upper: Exact | float = np.inf
    open_lower: bool = False
    open_upper: bool = False

    @property
    def empty(self) -> bool:
        return self.lower > self.upper or (self.lower == self.upper and (self.open_lower or self.open_upper))

    def holds(self, value: Exact | float) -> bool:
        above = value > self.lower if self.open_lower else value >= self.lower
        return above and (value < self.upper if self.open_upper else value <= self.upper)

    def cut(self, limit: Exact, is_upper: bool, strict: bool) -> Interval:
        if is_upper and (limit < self.upper or (strict and limit == self.upper)):
            return Interval(self.lower, limit, self.open_lower, strict)
        if not is_upper and (limit > self.lower or (strict and limit == self.lower)):
            return Interval(limit, self.upper, strict, self.open_upper)
        return self


BoundRow = tuple[int, bool, bool, float, int, str | float | Fraction]
_BOUND_ROW = np.dtype(
    [("index", "i4"), ("is_upper", "?"), ("strict", "?"), ("nearest", "f8"), ("place", "i4"), ("limit", "O")]
)


@dataclass(frozen=True, eq=False, slots=True)
class Bounds:
    """An `and` of bounds on single inputs, one per entry.

    Rounding is monotone, so the nearest floats decide every comparison but a tie, and only ties need `limit`.
    """

    index: np.ndarray
    is_upper: np.ndarray
    strict: np.ndarray
    nearest: np.ndarray
    place: np.ndarray  # offsets in the file
    limit: np.ndarray  # decimal strings, floats and fractions

    @classmethod
    def of(cls, rows: list[BoundRow]) -> Bounds:
        table = np.array(rows, _BOUND_ROW)
        return cls(*(table[name] for name in cls.__slots__))

    @classmethod
    def joined(cls, parts: Sequence[Bounds]) -> Bounds:
        if len(parts) <= 1:
            return parts[0] if parts else cls.of([])
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__slots__))

    def box(self, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        """The nearest lower and upper bounds, [inputs] each; infinite where there is none."""
        lower, upper = np.full(inputs, -np.inf), np.full(inputs, np.inf)
        np.maximum.at(lower, self.index, np.where(self.is_upper, -np.inf, self.nearest))
        np.minimum.at(upper, self.index, np.where(self.is_upper, self.nearest, np.inf))
        return lower + 0.0, upper + 0.0  # no negative zeros

    def intervals(self, wanted: np.ndarray) -> dict[int, Interval]:
        """The exact interval of each input that the mask `wanted` [inputs] selects."""
        found = dict.fromkeys(np.flatnonzero(wanted).tolist(), Interval())
        for index, is_upper, strict, limit in self._rows(wanted[self.index]):
            found[index] = found[index].cut(limit, is_upper, strict)
        return found

    def contradiction(self, lower: np.ndarray, upper: np.ndarray) -> int | None:
        """An input that no real number satisfies, given this `box`."""
        if (lower < upper).all():
            return None
        doubtful = lower > upper
        tied = (lower == upper)[self.index]
        index, limit = self.index[tied], self.limit[tied]
        one_limit = np.empty(len(lower), object)
        one_limit[index] = limit
        doubtful[index[(one_limit[index] != limit) | self.strict[tied]]] = True
        if not doubtful.any():
            return None
        return next((index for index, interval in self.intervals(doubtful).items() if interval.empty), None)

    def broken(self, point: Point) -> np.ndarray:
        """[bounds]: which of them the point does not meet."""
        values = point.x[self.index]
        broken = np.where(self.is_upper, values > self.nearest, values < self.nearest)
        tied = values == self.nearest
        broken[tied] = [
            strict if (value := point.input(index)) == limit else (value > limit) == is_upper
            for index, is_upper, strict, limit in self._rows(tied)
        ]
        return broken

    def holds(self, point: Point) -> bool:
        return not self.broken(point).any()

    def _rows(self, chosen: np.ndarray) -> Iterable[tuple[int, bool, bool, Exact]]:
        columns = (self.index[chosen].tolist(), self.is_upper[chosen].tolist(), self.strict[chosen].tolist())
        return zip(*columns, map(exact, self.limit[chosen]), strict=True)


@dataclass(frozen=True, eq=False)
class Junction:
    """An `and` or an `or`. With no parts, the first is true and the second false."""

    is_and: bool
    parts: tuple[Formula, ...]

    def holds(self, point: Point) -> bool:
        if self.is_and:
            return all(part.holds(point) for part in self.parts)
        bounds, owners = self._boxes
        ruled_out = np.bincount(owners[bounds.broken(point)], minlength=len(self.parts))
        return any(self.parts[i].holds(point) for i in np.flatnonzero(ruled_out == 0))

    @cached_property
    def _boxes(self) -> tuple[Bounds, np.ndarray]:
        """The boxes of an `or`'s parts, joined to be tested in one step, and the part that each bound is from."""
        firsts = (p.parts[0] if isinstance(p, Junction) and p.is_and and p.parts else p for p in self.parts)
        boxes = {i: first for i, first in enumerate(firsts) if isinstance(first, Bounds)}
        owners = np.array(list(boxes), int).repeat([len(box.index) for box in boxes.values()])
        return Bounds.joined(list(boxes.values())), owners

    @cached_property
    def restricts_inputs(self) -> bool:
        return any(map(restricts_inputs, self.parts))


Formula = Atom | Bounds | Junction
TRUE, FALSE = Junction(True, ()), Junction(False, ())


def restricts_inputs(formula: Formula) -> bool:
    """Whether some atom in it names inputs alone."""
    if isinstance(formula, Junction):
        return formula.restricts_inputs
    return isinstance(formula, Bounds) or not formula.outputs


def join(is_and: bool, parts: Iterable[Formula]) -> Formula:
    """The flat `and` or `or` of the parts. The bounds of an `and` become one box."""
    flat: list[Formula] = []
    for part in parts:
        flat.extend(part.parts if isinstance(part, Junction) and part.is_and == is_and else [part])
    if is_and and (boxes := [part for part in flat if isinstance(part, Bounds)]):
        flat = [Bounds.joined(boxes), *(part for part in flat if not isinstance(part, Bounds))]
    return flat[0] if len(flat) == 1 else Junction(is_and, tuple(flat))
