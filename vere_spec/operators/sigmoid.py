"""Sigmoid and Tanh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Variable, imports


def logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x) if library(x) is np else x.sigmoid()


@dataclass(frozen=True, eq=False)
class _SCurve(Curve):
    """`scale * tanh(scale * x) + 1 - scale`, which is convex below zero and concave above."""

    scale: ClassVar[float]
    is_increasing = keeps_order = saturates = True
    allowance = 16

    def derivative(self, x: Array) -> Array:
        share = logistic(-2 * self.scale * abs(x))
        return 4 * self.scale**2 * share * (1 - share)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, ratio = library(slope), (slope / self.scale**2).clip(0, 1)
        distance = xp.log((1 + xp.sqrt(1 - ratio)) / xp.sqrt(ratio)) / self.scale
        return -distance, distance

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


class Sigmoid(_SCurve):
    scale = 0.5

    def __call__(self, x: Array) -> Array:
        return logistic(x)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * y * (1 - y),)

    def inverse(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import logit

        return logit(np.clip(y, 0, 1))


class Tanh(_SCurve):
    scale = 1.0

    def __call__(self, x: Array) -> Array:
        return library(x).tanh(x)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * (1 - y * y),)

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return np.arctanh(np.clip(y, -1, 1))


@imports("Sigmoid", "Tanh")
def s_curve(builder: Builder, call: Call) -> Variable:
    return builder.add(Sigmoid() if call.proto.op_type == "Sigmoid" else Tanh(), call.variable())
