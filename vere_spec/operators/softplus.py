"""Softplus: `log(1 + exp(x))`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.sigmoid import logistic
from vere_spec.operators.table import Call, Variable, imports


def softplus(x: Array) -> Array:
    return library(x).logaddexp(x, library(x).zeros_like(x))


@dataclass(frozen=True, eq=False)
class Softplus(Curve):
    threshold: float = field(default=math.inf, kw_only=True, compare=False)
    """Above this it is `x`, as in torch. The drop there, of less than `exp(-threshold)`, counts as an error."""
    is_increasing = keeps_order = grows = True
    allowance = 16
    bends = ()

    def __call__(self, x: Array) -> Array:
        return softplus(x) if self.threshold == math.inf else library(x).where(x > self.threshold, x, softplus(x))

    def derivative(self, x: Array) -> Array:
        return logistic(x)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array]:
        share = slope.clip(0, 1)
        return (library(slope).log(share / (1 - share)),)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.derivative((lower + upper) / 2), self.chord_slope(lower, upper)

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return y + np.log(-np.expm1(-y.clip(min=0)))

    def as_computed(self, unit: float, own: float) -> Self:
        computed = super().as_computed(unit, own)
        return replace(computed, absolute_error=computed.absolute_error + math.exp(-self.threshold))


@dataclass(frozen=True, eq=False)
class _Expanded(Softplus):
    """Computed as its formula is written, so that the `exp` may overflow."""

    limit: float
    """No argument below this does."""
    may_fail = True

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(super().as_computed(unit, own), limit=self.limit if unit else math.inf)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        low, high = super().interval(lower, upper)
        return low, library(high).where(upper < self.limit, high, math.inf)


@imports("Softplus")
def plain_softplus(builder: Builder, call: Call) -> Variable:
    """In opset 18, onnxruntime runs the operator's definition for any type but float32."""
    is_expanded = builder.opset == 18 and any(kind != np.float32 for kind in builder.types)
    return builder.add(_Expanded(math.log(builder.format.max) - 1) if is_expanded else Softplus(), call.variable())
