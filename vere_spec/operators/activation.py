"""Functions of one entry at a time, and the lines that enclose them over an interval.

Each is written once for NumPy arrays and torch tensors, and is differentiable in torch. The relaxations are those of
CROWN (Zhang et al., NeurIPS 2018).
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from vere_spec.operators.base import DOUBLE_UNIT, Assembler, Operator

Array = Any
"""A NumPy array or a torch tensor."""

SHORTEST_CHORD = 1e-6
"""Over a shorter interval a chord's slope would be mostly rounding, so the tangent's is taken."""
SLOPE_ERROR = 1e-13
"""What a derivative may be off by in float64, both absolutely and as a share of itself."""


def library(x: Array) -> Any:
    """NumPy or torch, whichever `x` belongs to. Whoever passes a tensor has imported torch."""
    return np if isinstance(x, np.ndarray | np.generic) else sys.modules["torch"]


def detached(x: Array) -> Array:
    return x if library(x) is np else x.detach()


class Lines(NamedTuple):
    """`lower_slope * x + lower_offset <= f(x) <= upper_slope * x + upper_offset`. A ReLU's `lower_offset` is 0.0."""

    lower_slope: Array
    lower_offset: Array
    upper_slope: Array
    upper_offset: Array


@dataclass(frozen=True, eq=False)
class Activation(Operator):
    saturates = False
    """Whether it levels off on both sides, so that only inputs near zero matter."""
    is_lipschitz = False
    """Whether `slope_range` is finite on every interval."""

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.activate(self, *sources)

    def as_computed(self, unit: float, own: float) -> Self:
        """A copy whose bounds also hold for a runtime with this unit roundoff, and allow for our `own` rounding."""
        return self

    def error(self, value: Array) -> Array:
        """What the bounds allow for rounding, where the function has this value."""
        return 0.0

    def largest_error(self, lower: Array, upper: Array) -> Array:
        """What the bounds allow for rounding anywhere in the interval, or more."""
        xp = library(lower)
        return self.error(xp.amax(abs(xp.stack([lower, upper, *self.interval(lower, upper)])), 0))

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        raise self.lacks("interval")

    def slope_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Bounds on the slope of every chord within the interval. Infinite ones leave two runs independent."""
        most = library(lower).full_like(lower, np.inf)
        return -most, most

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        """Where tighter bounds would give a tighter relaxation."""
        raise self.lacks("test for unstable neurons")

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The range of `f(x) - slope * x` over the interval."""
        raise self.lacks("offsets")

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Of the lines below and above. Any slopes are sound, since `offsets` then places the lines."""
        raise self.lacks("relaxation")

    def chord_slope(self, lower: Array, upper: Array) -> Array:
        raise self.lacks("parallel relaxation")

    def lines(self, lower: Array, upper: Array) -> Lines:
        """Lines that are close to the function at the interval's middle."""
        below, above = self.slopes(detached(lower), detached(upper))
        low, high = self.offsets(below, lower, upper)[0], self.offsets(above, lower, upper)[1]
        return Lines(below, low, above, high)

    def parallel_lines(self, lower: Array, upper: Array) -> Lines:
        """Lines with the chord's slope. They are looser than `lines`, but a zonotope needs one slope."""
        slope = self.chord_slope(detached(lower), detached(upper))
        low, high = self.offsets(slope, lower, upper)
        return Lines(slope, low, slope, high)


@dataclass(frozen=True, eq=False)
class Curve(Activation):
    """A continuous function that need not be monotone. Slopes are chosen freely, and offsets then made valid.

    A subclass gives `__call__`, `derivative`, `touching` and `allowance`, and `bends` if it can. Soundness rests on
    `derivative` only with `bends`.
    """

    absolute_error: float = field(default=0.0, kw_only=True, compare=False)
    relative_error: float = field(default=0.0, kw_only=True, compare=False)
    """Of our own float64 arithmetic, and of the runtime's if the curve `grows`."""
    grows = False
    """Its allowance is a share of `1 + |x|`, which `|f(x)|` never exceeds. Otherwise the allowance is absolute."""

    def derivative(self, x: Array) -> Array:
        raise self.lacks("derivative")

    def touching(self, slope: Array, lower: Array, upper: Array) -> Sequence[Array]:
        """Where `f(x) - slope * x` may be least or greatest, other than at the interval's ends.

        These are the points where the curve has that slope, and its kinks. Further points do no harm.
        """
        raise self.lacks("touching points")

    @property
    def bends(self) -> Sequence[float] | None:
        """Where `derivative` may be least or greatest, other than at an interval's ends. None if that is not known."""
        return None

    @property
    def is_lipschitz(self) -> bool:  # type: ignore[override]
        return self.bends is not None and not self.may_fail

    @np.errstate(all="ignore")
    def slope_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        if self.bends is None:
            return super().slope_range(lower, upper)
        xp = library(lower)
        points = [lower, upper, *(xp.full_like(lower, bend).clip(lower, upper) for bend in self.bends)]
        slopes = self.derivative(xp.stack(points))
        error = SLOPE_ERROR * (1 + abs(slopes))
        least = xp.amin(slopes - error, 0)
        return least.clip(min=0) if self.is_increasing else least, xp.amax(slopes + error, 0)

    @property
    def allowance(self) -> float:
        """The error allowed to a runtime, in unit roundoffs. docs/guarantees.md has the measurements."""
        raise self.lacks("rounding allowance")

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The tangent on the side to which the curve bulges, and the chord on the other.

        The tangent at the middle is turned where it would pass an end on the wrong side.
        """
        xp, middle, half = library(lower), (lower + upper) / 2, ((upper - lower) / 2).clip(min=SHORTEST_CHORD)
        value, tangent = self(middle), self.derivative(middle)
        left, right = (
            xp.where(half > SHORTEST_CHORD, rise / half, tangent) for rise in (value - self(lower), self(upper) - value)
        )
        tangent, chord = tangent.clip(xp.minimum(left, right), xp.maximum(left, right)), (left + right) / 2
        return xp.where(left <= right, tangent, chord), xp.where(left <= right, chord, tangent)

    def chord_slope(self, lower: Array, upper: Array) -> Array:
        width = upper - lower
        secant = (self(upper) - self(lower)) / width.clip(min=SHORTEST_CHORD)
        return library(width).where(width > SHORTEST_CHORD, secant, self.derivative(lower))

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * self.derivative(x[0]),)

    def as_computed(self, unit: float, own: float) -> Self:
        error = self.allowance * (unit + DOUBLE_UNIT)
        return replace(self, absolute_error=error, relative_error=own + self.grows * error)

    def error(self, value: Array) -> Array:
        return self.absolute_error + self.relative_error * abs(value)

    def error_within(self, value: Array, lower: Array, upper: Array) -> Array:
        """As `error`, for a value that the function takes in this interval."""
        return self.error(library(lower).maximum(-lower, upper) if self.grows else value)

    @np.errstate(all="ignore")  # a slope that the curve never has touches it at infinity
    def _candidates(self, slope: Array, lower: Array, upper: Array) -> Array:
        """[candidates, ...]: the interval's ends, and the touching points moved into it."""
        inner = self.touching(detached(slope), detached(lower), detached(upper))
        return library(lower).stack([lower, upper, *(point.clip(lower, upper) for point in inner)])

    def _range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        if self.is_increasing:
            return self(lower), self(upper)
        xp = library(lower)
        values = self(self._candidates(xp.zeros_like(lower), lower, upper))
        return xp.amin(values, 0), xp.amax(values, 0)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        low, high = self._range(lower, upper)
        return low - self.error_within(low, lower, upper), high + self.error_within(high, lower, upper)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        low, high = self._range(lower, upper)
        return ~(high - low <= self.absolute_error)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, x = library(lower), self._candidates(slope, lower, upper)
        value, line = self(x), slope * x
        gaps, error = value - line, self.error_within(value, lower, upper) + self.relative_error * abs(line)
        return xp.amin(gaps - error, 0), xp.amax(gaps + error, 0)
