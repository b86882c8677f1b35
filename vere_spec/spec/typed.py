"""VNN-LIB 2.0's floating-point types: a constant is the nearest number of its type, and each operation rounds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, TypeVar

import numpy as np

from vere_spec.spec.formula import Atom, Point, exact

Postfix = tuple[int | Fraction | str, ...]
"""A term in postfix order: variables, numbers, the binary `+`, `-`, `*` and `/`, and `NEGATE`."""
NEGATE = "negate"

_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
T = TypeVar("T")


@cache
def _largest(kind: np.dtype) -> float:
    return float(np.finfo(kind).max)


def nearest(number: str | Fraction, kind: np.dtype) -> float:
    """The nearest number of that type, with ties to even. A number beyond the type's range only becomes a float64."""
    double = float(number)
    if abs(double) > _largest(kind):
        top_step = float(np.finfo(kind).eps) * 2.0 ** (np.finfo(kind).maxexp - 1)
        rounds_down = abs(Fraction(number)) < _largest(kind) + top_step / 2
        return math.copysign(_largest(kind), double) if rounds_down else double
    rounded = float(kind.type(double))
    other = double + (double - rounded)
    if rounded != double and float(kind.type(other)) == other and exact(number) != double:  # rounded onto a midpoint
        return max(rounded, other) if exact(number) > double else min(rounded, other)
    return rounded


def has_arithmetic(term: Postfix) -> bool:
    return any(isinstance(item, str) and item != NEGATE for item in term)


@dataclass(frozen=True)
class RoundedAtom(Atom):
    """`smaller <= larger`, or `<`, computed in the type `kind`. The fields of `Atom` are its value without rounding."""

    smaller: Postfix
    larger: Postfix
    kind: np.dtype
    place: int  # offset in the file

    @np.errstate(all="ignore")
    def holds(self, point: Point) -> bool:
        def leaf(item: int | Fraction) -> Any:
            if isinstance(item, Fraction):
                return self.kind.type(float(item))
            return self.kind.type(point.x[item] if item >= 0 else point.y[~item])

        def combine(name: str, left: Any, right: Any) -> Any:
            return _BINARY[name](left, right)

        sides: list[Any] = [_evaluate(term, leaf, operator.neg, combine) for term in (self.smaller, self.larger)]
        return bool(sides[0] < sides[1] if self.strict else sides[0] <= sides[1])

    def error(self, size_of: Callable[[int], float]) -> Fraction | None:
        """How far rounding can move `value`, given a bound on each variable's size. None if it may overflow."""
        sides = [_error(term, self.kind, size_of) for term in (self.smaller, self.larger)]
        return sum(map(Fraction, sides), Fraction(0)) if math.isfinite(sum(sides)) else None


def computed_outputs(atom: Atom) -> list[int]:
    """The outputs that a rounded atom computes with, even if they cancel in exact arithmetic."""
    items = atom.smaller + atom.larger if isinstance(atom, RoundedAtom) else ()
    return [~item for item in items if isinstance(item, int) and item < 0]


def _error(term: Postfix, kind: np.dtype, size_of: Callable[[int], float]) -> float:
    """`((1 + u)^n - 1) * m`, where a leaf meets at most `n` roundings and `m` is the term with every sign positive.

    A variable's own cast counts as one rounding. Adding `floor` to each size makes the relative error cover underflow.
    """
    limits = np.finfo(kind)
    unit = float(limits.eps) / 2
    floor = 2 * float(limits.smallest_subnormal) / unit

    def checked(size: float, roundings: int) -> tuple[float, int]:
        fits = size * math.exp(min(700, roundings * unit)) < _largest(kind)
        return size if fits else math.inf, roundings

    def leaf(item: int | Fraction) -> tuple[float, int]:
        return checked(abs(float(item)), 0) if isinstance(item, Fraction) else checked(size_of(item) + floor, 1)

    def combine(name: str, left: tuple[float, int], right: tuple[float, int]) -> tuple[float, int]:
        if name in "+-":
            return checked(left[0] + right[0], max(left[1], right[1]) + 1)
        if name == "*":
            return checked(left[0] * right[0] + floor, left[1] + right[1] + 1)
        is_number = not right[1] and 0 < right[0] < math.inf  # a computed divisor may be far smaller than its size
        return checked(left[0] / right[0] + floor if is_number else math.inf, left[1] + 1)

    size, roundings = _evaluate(term, leaf, lambda value: value, combine)
    own = 1 + len(term) * 2.0**-50  # for the rounding of these float64 sums
    return size * math.expm1(min(700, roundings * math.log1p(unit))) * own


def _evaluate(
    term: Postfix, leaf: Callable[[int | Fraction], T], negate: Callable[[T], T], combine: Callable[[str, T, T], T]
) -> T:
    stack: list[T] = []
    for item in term:
        if not isinstance(item, str):
            stack.append(leaf(item))
        elif item == NEGATE:
            stack[-1] = negate(stack[-1])
        else:
            right = stack.pop()
            stack[-1] = combine(item, stack[-1], right)
    return stack[0]
