"""Softmax, which is bounded as a Sigmoid of a tournament of Softplus."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.base import DOUBLE_UNIT, Assembler, Operator
from vere_spec.operators.builder import Builder
from vere_spec.operators.sigmoid import Sigmoid, logistic
from vere_spec.operators.table import Call, Variable, imports


class Softmax(Operator):
    """Over the whole vector."""

    keeps_order = True

    @staticmethod
    def error(size: int, unit: float) -> float:
        """The absolute error allowed to each of `size` outputs, in a runtime with this unit roundoff."""
        return (size + 32) * (unit + DOUBLE_UNIT)

    def __call__(self, x: Array) -> Array:
        if library(x) is not np:
            return x.softmax(-1)
        powers = np.exp(x - x.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (y * (gradient - (gradient * y).sum(axis=1, keepdims=True)),)

    def assemble(self, into: Assembler, *sources: int, classes: np.ndarray | None = None) -> int:
        """All outputs, or those of `classes`: each is the Sigmoid of its logit less the log-sum-exp of the others."""
        (logits,), size = sources, into.size(*sources)
        classes = np.arange(size) if classes is None else classes
        if size == 1:
            odds = into.settle(into.diagonal(np.zeros(1), np.array([_CERTAIN]), logits), 0)
        else:
            others = into.tournament(logits, (classes + np.arange(1, size)[:, None]) % size, Softplus())
            odds = into.difference(into.gather(classes, logits), others)
        return into.settle(into.activate(_Probability(size), odds), 0)


_CERTAIN = 100.0
"""The log-odds of a lone class. Their Sigmoid is 1 in float64."""


@dataclass(frozen=True, eq=False)
class _Probability(Sigmoid):
    """The last step of a Softmax over `size` classes. It carries the error of the whole."""

    size: int

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, absolute_error=Softmax.error(self.size, unit), relative_error=own)


class Softplus(Curve):
    """A step of the log-sum-exp. No runtime computes it, so its only error is our own."""

    is_increasing = True

    def __call__(self, x: Array) -> Array:
        return library(x).logaddexp(x, library(x).zeros_like(x))

    def derivative(self, x: Array) -> Array:
        return logistic(x)

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array]:
        share = slope.clip(0, 1)
        return (library(slope).log(share / (1 - share)),)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.derivative((lower + upper) / 2), self.chord_slope(lower, upper)

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, absolute_error=own, relative_error=own)


@imports("Softmax")
def softmax(builder: Builder, call: Call) -> Variable:
    x = call.variable()
    axis = call.attribute("axis", -1 if builder.opset >= 13 else 1)
    if (x.shape[axis] if builder.opset >= 13 else math.prod(x.shape[axis:])) != x.size:
        raise call.unsupported("over part of a tensor")
    return builder.add(Softmax(), x)
