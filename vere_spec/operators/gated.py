"""Activations that multiply `x` by a gate between 0 and 1: Gelu, SiLU, Mish and HardSwish.

Gelu is due to Hendrycks and Gimpel (2016), SiLU to Elfwing et al. (2018), Mish to Misra (2020), and HardSwish to
Howard et al. (2019).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.sigmoid import erf, logistic
from vere_spec.operators.softplus import softplus
from vere_spec.operators.table import Call, Variable, imports

SIXTH = float(np.float32(1 / 6))
"""HardSwish's slope, as the standard's function body holds it."""
REACH = 40.0
"""Beyond this argument, every smooth gate is 0 or 1 to float64's precision."""


@dataclass(frozen=True, eq=False)
class Gated(Curve):
    """`x * gate(rate * x)`"""

    rate: float
    """Positive."""
    drift: float = field(default=0.0, kw_only=True, compare=False)
    """A runtime may use other constants, which moves the result by up to this share of `1 + |x|`."""
    largest: float = field(default=math.inf, kw_only=True, compare=False)
    """Where it is written as several nodes, one of them may overflow beyond this `|x|`."""
    grows = True
    allowance = 32

    def gate(self, t: Array) -> Array:
        raise self.lacks("gate")

    def gate_slope(self, t: Array) -> Array:
        raise self.lacks("slope of its gate")

    def __call__(self, x: Array) -> Array:
        return x * self.gate(self.rate * x)

    def derivative(self, x: Array) -> Array:
        t = self.rate * x
        return self.gate(t) + t * self.gate_slope(t)

    def as_computed(self, unit: float, own: float) -> Self:
        curve = super().as_computed(unit, own)
        if not unit:
            return replace(curve, largest=math.inf)
        absolute, relative = curve.absolute_error + self.drift, curve.relative_error + self.drift
        return replace(curve, absolute_error=absolute, relative_error=relative)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        (low, high), is_safe = super().interval(lower, upper), (-self.largest < lower) & (upper < self.largest)
        return library(low).where(is_safe, low, -math.inf), library(low).where(is_safe, high, math.inf)


@dataclass(frozen=True, eq=False)
class HardSwish(Gated):
    offset: float = 0.5

    @property
    def bends(self) -> list[float]:
        """Just inside its two kinks."""
        return [(level - self.offset) / self.rate for level in (1e-14, 1 - 1e-14)]

    def gate(self, t: Array) -> Array:
        return (t + self.offset).clip(0, 1)

    def gate_slope(self, t: Array) -> Array:
        return abs(t + self.offset - 0.5) < 0.5

    def touching(self, slope: Array, lower: Array, upper: Array) -> list[Array]:
        kinks = (library(slope).full_like(slope, level - self.offset) for level in (0, 1))
        return [t / self.rate for t in ((slope - self.offset) / 2, *kinks)]

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return ~(self.rate * lower + self.offset >= 1) & super().is_unstable(lower, upper)


class _Shape(NamedTuple):
    """Of a smooth gated curve whose rate is 1."""

    lowest: float
    inflections: tuple[float, float]
    tables: list[tuple[np.ndarray, np.ndarray]]
    """For each piece between inflections, rising slopes and the points that have them."""


class _Smooth(Gated):
    """Concave, then convex round its one minimum, then concave again.

    No formula says where it has a given slope. But each piece lies between its chord and its tangent at any point, so a
    point that is read from a table is as sound as the exact one. Soundness rests on `derivative` here.
    """

    @property
    def _shape(self) -> _Shape:
        return _shape(type(self))  # type: ignore[arg-type]

    @property
    def bends(self) -> list[float]:
        return [t / self.rate for t in self._shape.inflections]

    def _range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp = library(lower)
        lowest = xp.full_like(lower, self._shape.lowest / self.rate).clip(lower, upper)
        return self(lowest), xp.maximum(self(lower), self(upper))

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, shape = library(lower), self._shape
        bends = (xp.full_like(lower, t / self.rate).clip(lower, upper) for t in shape.inflections)
        ends = xp.stack([lower, *bends, upper])
        near = xp.stack([_interpolated(slope, *table) / self.rate for table in shape.tables]).clip(ends[:-1], ends[1:])
        value, tangent = self(near) - slope * near, self.derivative(near) - slope
        at_tangents = (value + tangent * (end - near) for end in (ends[:-1], ends[1:]))
        gaps = xp.concatenate([self(ends) - slope * ends, *at_tangents])
        error = self.error_within(gaps, lower, upper)
        return xp.amin(gaps, 0) - error, xp.amax(gaps, 0) + error


def _interpolated(slope: Array, slopes: np.ndarray, points: np.ndarray) -> Array:
    if library(slope) is np:
        return np.interp(slope, slopes, points)
    return slope.new_tensor(np.interp(slope.numpy(force=True), slopes, points))


@lru_cache
def _shape(kind: type[_Smooth], *parameters: float) -> _Shape:
    curve = kind(1.0, *parameters)
    inflections = _least(curve.derivative), _least(lambda t: -curve.derivative(t))
    grids = (np.linspace(*ends, 1024) for ends in pairwise((-REACH, *inflections, REACH)))
    tables = [(*np.unique(curve.derivative(grid), return_index=True), grid) for grid in grids]
    return _Shape(_least(curve), inflections, [(slopes, grid[index]) for slopes, index, grid in tables])


def _least(function: Callable[[np.ndarray], np.ndarray]) -> float:
    """A point where the function is within rounding of its minimum, found on ever finer grids."""
    best = 0.0
    for radius in REACH * 0.01 ** np.arange(5):
        grid = best + np.linspace(-radius, radius, 1001)
        best = float(grid[function(grid).argmin()])
    return best


class Silu(_Smooth):
    def gate(self, t: Array) -> Array:
        return logistic(t)

    def gate_slope(self, t: Array) -> Array:
        share = logistic(t)
        return share * (1 - share)


class Mish(_Smooth):
    def gate(self, t: Array) -> Array:
        return library(t).tanh(softplus(t))

    def gate_slope(self, t: Array) -> Array:
        return (1 - self.gate(t) ** 2) * logistic(t)


class ErfGelu(_Smooth):
    def gate(self, t: Array) -> Array:
        return 0.5 + 0.5 * erf(t)

    def gate_slope(self, t: Array) -> Array:
        return library(t).exp(-t * t) / math.sqrt(math.pi)


@dataclass(frozen=True, eq=False)
class TanhGelu(_Smooth):
    cubic: float
    """The gate's argument is `t + cubic * t**3`. It is close to that of `TANH_GELU`."""

    @property
    def _shape(self) -> _Shape:
        return _shape(TanhGelu, self.cubic)

    def gate(self, t: Array) -> Array:
        t = t.clip(-REACH, REACH)
        return 0.5 + 0.5 * library(t).tanh(t + self.cubic * t * t * t)

    def gate_slope(self, t: Array) -> Array:
        share = self.gate(t)
        return 2 * share * (1 - share) * (1 + 3 * self.cubic * t.clip(-REACH, REACH) ** 2)


ERF_GELU = ErfGelu(math.sqrt(0.5))
_TWO_BY_PI, _CUBIC = np.array([2 / math.pi, 0.044715], np.float32).tolist()
TANH_GELU = TanhGelu(math.sqrt(_TWO_BY_PI), _CUBIC / _TWO_BY_PI, drift=2.0**-24)
"""The standard's function body holds its constants in float32, and a kernel may not."""


@imports("Gelu")
def gelu(builder: Builder, call: Call) -> Variable:
    return builder.add(TANH_GELU if call.attribute("approximate") == "tanh" else ERF_GELU, call.variable())


@imports("HardSwish", "Mish")
def fixed_gate(builder: Builder, call: Call) -> Variable:
    return builder.add(Mish(1.0) if call.proto.op_type == "Mish" else HardSwish(SIXTH), call.variable())


@imports("Swish")
def swish(builder: Builder, call: Call) -> Variable:
    alpha = call.attribute("alpha", 1.0)
    if not 0 < alpha < math.inf:
        raise call.unsupported(f"with alpha {alpha}")
    return builder.add(Silu(alpha), call.variable())
