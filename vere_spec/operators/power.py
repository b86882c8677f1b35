"""Powers with a constant exponent, Exp and Log. They grow without limit, and some are not defined everywhere."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.base import DOUBLE_UNIT
from vere_spec.operators.table import Call, Variable, imports

if TYPE_CHECKING:
    from vere_spec.operators.builder import Builder


@dataclass(frozen=True, eq=False)
class _Growing(Curve):
    """Its error is relative to its value. A result that underflows is covered by the affine run that follows."""

    may_fail = True
    allowance = 16
    bends = (0.0,)

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, relative_error=own + self.allowance * (unit + DOUBLE_UNIT))

    def is_defined(self, lower: Array, upper: Array) -> Array:
        """Whether it is, on all of the interval."""
        return ~library(lower).isnan(lower)

    @np.errstate(all="ignore")
    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Infinite where the function is not defined."""
        where, is_defined = library(lower).where, self.is_defined(lower, upper)
        low, high = super().interval(lower, upper)
        return where(is_defined, low, -math.inf), where(is_defined, high, math.inf)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The error is the interval's largest, since one that varies would move the touching points."""
        xp, x = library(lower), self._candidates(slope, lower, upper)
        value, line = self(x), slope * x
        gaps, error = value - line, xp.amax(self.error(abs(value) + abs(line)), 0)
        return xp.amin(gaps, 0) - error, xp.amax(gaps, 0) + error


@dataclass(frozen=True, eq=False)
class Power(_Growing):
    exponent: float
    """Neither 0 nor 1."""

    def __call__(self, x: Array) -> Array:
        if library(x) is np or not 0 < self.exponent < 1:
            return x**self.exponent
        return (x + (x == 0)) ** self.exponent * (x != 0)  # so that torch's gradient is that of `backward`

    def derivative(self, x: Array) -> Array:
        return self.exponent * x ** (self.exponent - 1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        """A root is infinitely steep at zero, where a norm takes it. Its gradient there counts as zero."""
        return (np.where(x[0] == 0, 0, gradient * self.derivative(x[0])),)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        distance = abs(slope / self.exponent) ** (1 / (self.exponent - 1))
        return -distance, distance

    def is_defined(self, lower: Array, upper: Array) -> Array:
        if self.exponent % 1:
            return lower >= 0 if self.exponent > 0 else lower > 0
        return (lower > 0) | (upper < 0) | (self.exponent > 0)


class Exp(_Growing):
    is_increasing = keeps_order = True

    def __call__(self, x: Array) -> Array:
        return library(x).exp(x)

    derivative = __call__

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return np.log(y.clip(min=0))

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array]:
        return (library(slope).log(slope.clip(min=0)),)


class Log(_Growing):
    def __call__(self, x: Array) -> Array:
        return library(x).log(x)

    def derivative(self, x: Array) -> Array:
        return 1 / x

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array]:
        return (1 / slope,)

    def is_defined(self, lower: Array, upper: Array) -> Array:
        return lower > 0


@imports("Exp", "Log", "Reciprocal", "Sqrt")
def growing(builder: Builder, call: Call) -> Variable:
    curves = {"Exp": Exp(), "Log": Log(), "Reciprocal": Power(-1), "Sqrt": Power(0.5)}
    return builder.add(curves[call.proto.op_type], call.variable())


@imports("Pow")
def power(builder: Builder, call: Call) -> Variable:
    exponents, x = call.constant(1), call.variable()
    exponent, x = exponents.item(0), builder.broadcast(x, np.broadcast_shapes(x.shape, exponents.shape))
    if (exponents != exponent).any() or not math.isfinite(exponent):
        raise call.unsupported("whose exponent is not one number")
    if exponent in (0, 1):
        return builder.scale(x, exponent, 1 - exponent)
    return builder.add(Power(exponent), x)
