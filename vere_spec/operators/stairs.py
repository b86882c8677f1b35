"""Step functions: Sign, Floor, Ceil, Round, and the unit step that comparisons are written with.

A prover charges the input of each one an error that is positive and has room to spare. So an input that falls exactly
on a jump may be taken to lie a hair to the side whose value it gets, and an interval that ends at a jump is open there.
Both halves of a split at the jump are then level, while an input within its error of the jump belongs to both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from vere_spec.operators.activation import SHORTEST_CHORD, Activation, Array, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Variable, imports

HAIR = 1e-300
"""Half the width that Sign's middle step is given. It is far below any error that a prover charges."""


@dataclass(frozen=True, eq=False)
class Staircase(Activation):
    """Takes whole values, and rises by one at each jump. A runtime computes it exactly."""

    own: float = field(default=0.0, kw_only=True)
    """The relative error of a prover's own arithmetic. Without a prover, intervals are closed."""
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    is_piecewise_linear = True

    def jump(self, level: Array) -> Array:
        """Where it rises to this level."""
        raise self.lacks("jumps")

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.zeros_like(gradient),)

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, own=own)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, low, high = library(lower), self(lower), self(upper)
        if not self.own:
            return low, high
        low = xp.where(self.jump(low + 1) <= lower, low + 1, low).clip(*self.limits)
        high = xp.where(self.jump(high) >= upper, high - 1, high).clip(*self.limits)
        return low, xp.maximum(low, high)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        low, high = self.interval(lower, upper)
        return ~(high <= low)

    def slope_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        level = library(lower).zeros_like(lower)
        return level, library(lower).where(self.is_unstable(lower, upper), math.inf, level)

    def cut(self, lower: Array, upper: Array) -> Array:
        """The jump in the middle of the interval's jumps."""
        low, high = self.interval(lower, upper)
        return self.jump(library(low).ceil((low + high) / 2)).clip(lower, upper)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The extremes lie at the ends, or on either side of the first or the last jump."""
        xp, (low, high) = library(lower), self.interval(lower, upper)
        first, last = (self.jump(level).clip(lower, upper) for level in (low + 1, high))
        line = slope * xp.stack([lower, first, first, last, last, upper])
        gaps = xp.stack([low, low, low + 1, high - 1, high, high]).clip(low, high) - line
        return xp.amin(gaps - self.own * abs(line), 0), xp.amax(gaps + self.own * abs(line), 0)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """From the first jump's foot to the upper end, and from the lower end to the last jump's top; or else level."""
        where, (low, high) = library(lower).where, self.interval(lower, upper)
        runs, half = (upper - self.jump(low + 1), self.jump(high) - lower), (upper - lower) / 2
        below, above = (where(run > half, (high - low) / run.clip(min=SHORTEST_CHORD), 0.0) for run in runs)
        return below, above

    def chord_slope(self, lower: Array, upper: Array) -> Array:
        """Level lines are the closest pair of parallel ones, over a few jumps."""
        return library(lower).zeros_like(lower)


@dataclass(frozen=True, eq=False)
class UnitStep(Staircase):
    """1 above zero, and 0 below."""

    at_zero: bool = False
    limits = (0.0, 1.0)

    def __call__(self, x: Array) -> Array:
        return (library(x).sign(x) + self.at_zero).clip(0, 1)

    def jump(self, level: Array) -> Array:
        return library(level).zeros_like(level)


class Sign(Staircase):
    limits = (-1.0, 1.0)

    def __call__(self, x: Array) -> Array:
        return library(x).sign(x)

    def jump(self, level: Array) -> Array:
        return (2 * level - 1) * HAIR


@dataclass(frozen=True, eq=False)
class Whole(Staircase):
    """Floor, Ceil, or Round, which takes a half to the even side as NumPy and torch do."""

    function: str
    lead: float
    """How far before each whole number it rises to that number."""

    def __call__(self, x: Array) -> Array:
        return getattr(library(x), self.function)(x)

    def jump(self, level: Array) -> Array:
        return level - self.lead

    def chord_slope(self, lower: Array, upper: Array) -> Array:
        """Over several jumps, lines of slope 1 are only 1 apart."""
        low, high = self.interval(lower, upper)
        return (high - low - 1).clip(0, 1)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        chord = self.chord_slope(lower, upper)
        below, above = (library(slope).where(chord > 0, chord, slope) for slope in super().slopes(lower, upper))
        return below, above


_STAIRS = {"Ceil": Whole("ceil", 1.0), "Floor": Whole("floor", 0.0), "Round": Whole("round", 0.5), "Sign": Sign()}


@imports(*_STAIRS)
def staircase(builder: Builder, call: Call) -> Variable:
    return builder.add(_STAIRS[call.proto.op_type], call.variable())
