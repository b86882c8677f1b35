"""Sin and Cos."""

from __future__ import annotations

import math
from typing import ClassVar

from vere_spec.operators.activation import SLOPE_ERROR, Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Variable, imports


class _Wave(Curve):
    """The allowance grows with the argument, because reducing that to one period costs digits."""

    rise: ClassVar[float]
    """Where it rises through zero."""
    grows = True
    allowance = 8

    def touching(self, slope: Array, lower: Array, upper: Array) -> list[Array]:
        """Two points in each period have the slope. Of each kind, the interval's first and last are the extremes."""
        xp = library(slope)
        angle = xp.arccos(slope.clip(-1, 1))
        return [
            start + math.tau * inwards((end - start) / math.tau)
            for start in (self.rise - angle, self.rise + angle)
            for inwards, end in ((xp.ceil, lower), (xp.floor, upper))
        ]

    def slope_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The derivative changes no faster than the argument."""
        middle, reach = self.derivative((lower + upper) / 2), (upper - lower) / 2 + SLOPE_ERROR * (1 + abs(upper))
        return (middle - reach).clip(min=-1), (middle + reach).clip(max=1)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Over a whole period, level lines are the closest."""
        (below, above), is_short = super().slopes(lower, upper), upper - lower < math.tau
        return below * is_short, above * is_short


class Sin(_Wave):
    rise = 0.0

    def __call__(self, x: Array) -> Array:
        return library(x).sin(x)

    def derivative(self, x: Array) -> Array:
        return library(x).cos(x)


class Cos(_Wave):
    rise = -math.pi / 2

    def __call__(self, x: Array) -> Array:
        return library(x).cos(x)

    def derivative(self, x: Array) -> Array:
        return -library(x).sin(x)


@imports("Cos", "Sin")
def wave(builder: Builder, call: Call) -> Variable:
    return builder.add(Sin() if call.proto.op_type == "Sin" else Cos(), call.variable())
