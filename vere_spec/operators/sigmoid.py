"""Curves that level off on both sides: Sigmoid, Tanh, Erf and Softsign."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Variable, imports


def logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x) if library(x) is np else x.sigmoid()


def erf(x: Array) -> Array:
    if library(x) is not np:
        return x.erf()
    from scipy import special

    return special.erf(x if x.dtype == np.float32 else x.astype(np.float64, copy=False))


@dataclass(frozen=True, eq=False)
class _SCurve(Curve):
    """Symmetric about zero, convex below it and concave above. `touching` gives the point below zero first."""

    is_increasing = keeps_order = saturates = True
    allowance = 16
    bends = (0.0,)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self._lower_slope(lower, upper), self._lower_slope(-upper, -lower)

    @np.errstate(divide="ignore")
    def _lower_slope(self, lower: Array, upper: Array) -> Array:
        """The convex envelope follows the curve up to `start`, and then runs straight to the upper end."""
        start = lower
        for _ in range(2):
            start = self.touching(self.chord_slope(start, upper), lower, upper)[0].clip(lower, upper)
        middle = (lower + upper) / 2
        return library(lower).where(middle < start, self.derivative(middle), self.chord_slope(start, upper))


class _ScaledTanh(_SCurve):
    """`scale * tanh(scale * x) + 1 - scale`"""

    scale: ClassVar[float]

    def derivative(self, x: Array) -> Array:
        share = logistic(-2 * self.scale * abs(x))
        return 4 * self.scale**2 * share * (1 - share)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, ratio = library(slope), (slope / self.scale**2).clip(0, 1)
        distance = xp.log((1 + xp.sqrt(1 - ratio)) / xp.sqrt(ratio)) / self.scale
        return -distance, distance


class Sigmoid(_ScaledTanh):
    scale = 0.5

    def __call__(self, x: Array) -> Array:
        return logistic(x)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * y * (1 - y),)

    def inverse(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import logit

        return logit(np.clip(y, 0, 1))


class Tanh(_ScaledTanh):
    scale = 1.0

    def __call__(self, x: Array) -> Array:
        return library(x).tanh(x)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * (1 - y * y),)

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return np.arctanh(np.clip(y, -1, 1))


class Erf(_SCurve):
    def __call__(self, x: Array) -> Array:
        return erf(x)

    def derivative(self, x: Array) -> Array:
        return 2 / math.sqrt(math.pi) * library(x).exp(-x * x)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        distance = library(slope).sqrt(-library(slope).log((slope * math.sqrt(math.pi) / 2).clip(0, 1)))
        return -distance, distance

    def inverse(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import erfinv

        return erfinv(np.clip(y, -1, 1))


class Softsign(_SCurve):
    grows = True
    """onnxruntime multiplies by `1 / (1 + |x|)`, which may underflow."""

    def __call__(self, x: Array) -> Array:
        return x / (1 + abs(x))

    def derivative(self, x: Array) -> Array:
        return (1 + abs(x)) ** -2

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        distance = abs(slope).clip(max=1) ** -0.5 - 1
        return -distance, distance

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return y / (1 - np.abs(y).clip(max=1))


_CURVES = {curve.__name__: curve for curve in (Erf, Sigmoid, Softsign, Tanh)}


@imports(*_CURVES)
def s_curve(builder: Builder, call: Call) -> Variable:
    return builder.add(_CURVES[call.proto.op_type](), call.variable())
