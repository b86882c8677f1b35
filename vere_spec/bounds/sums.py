"""Exact bounds on short floating-point sums, over a box of variables and under one linear fact."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

ONE = 2**62
"""The variable whose value is 1. As a key, `~v` stands for the absolute value of the variable `v`."""
ZERO = Fraction(0)
TINY = Fraction(float(np.finfo(np.float32).tiny))
"""What underflow can lose, in float32 and float64. It also covers a float64 constant that onnxruntime takes for 0."""

Form = dict[int, Fraction]
"""A linear form: each key's factor."""
Range = Callable[[int], tuple[Fraction, Fraction]]


@dataclass(frozen=True)
class Sum:
    """Products of a constant and a variable, added in any order. Each meets at most so many `roundings`."""

    terms: tuple[tuple[int, Fraction], ...]
    roundings: int = 0
    reads_unknowns: bool = False
    """Whether it reads a value that may not be finite, even with the factor zero."""

    @property
    def has_factors(self) -> bool:
        return any(factor != 1 or key == ONE for key, factor in self.terms)


class Fact(NamedTuple):
    """`form <= 0`, or `< 0` if strict."""

    form: Form
    strict: bool


@dataclass(frozen=True)
class Box:
    range: Range
    unit: Fraction
    """The unit roundoff."""

    def size(self, key: int) -> Fraction:
        return max(map(abs, self.range(max(key, ~key))))

    def magnitude(self, value: Sum) -> Fraction:
        return sum((abs(factor) * self.size(key) for key, factor in value.terms), ZERO)

    def above(self, parts: Iterable[tuple[Fraction | int, Sum]]) -> Form:
        """A form that is at least this exact combination of the computed sums, provided that none overflows."""
        form: Form = defaultdict(Fraction)
        for weight, value in parts:
            size = abs(Fraction(weight))
            relative = value.roundings * self.unit / (1 - value.roundings * self.unit)
            for key, factor in value.terms:
                form[key] += weight * factor
                if value.roundings:
                    form[min(key, ~key)] += size * (relative * abs(factor) + 2 * TINY)
                    form[ONE] += size * 2 * TINY * (abs(factor) + value.roundings)
        return form

    def supremum(self, form: Form) -> Fraction:
        total = ZERO
        for variable in {max(key, ~key) for key in form}:
            low, high = self.range(variable)
            factor, absolute = form.get(variable, ZERO), form.get(~variable, ZERO)
            if factor or absolute:
                total += max(factor * value + absolute * abs(value) for value in (low, high, min(max(ZERO, low), high)))
        return total

    def is_negative(self, form: Form, or_zero: bool, fact: Fact | None = None) -> bool:
        """Any multiple of the fact may be taken from the form. This takes the one that cancels its widest term."""
        multiple = ZERO
        if fact:
            widest = max((key for key in fact.form if key >= 0), key=lambda key: abs(fact.form[key]) * self._width(key))
            if not fact.form[widest] or (multiple := form.get(widest, 0) / fact.form[widest]) <= 0:
                return False
            form = form | {key: form.get(key, 0) - multiple * factor for key, factor in fact.form.items()}
        highest = self.supremum(form)
        return highest < 0 or (highest == 0 and (or_zero or bool(fact and fact.strict)))

    def _width(self, variable: int) -> Fraction:
        low, high = self.range(variable)
        return high - low
