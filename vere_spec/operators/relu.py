"""ReLU, and the piecewise-linear activations that are written with it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vere_spec.operators.activation import Activation, Array, Lines, library
from vere_spec.operators.arithmetic import plus
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Variable, imports


@dataclass(frozen=True, eq=False)
class Relu(Activation):
    """It needs no allowance: the rounding of a leak's product counts towards the affine run that follows."""

    leak: float = 0.0
    """The slope below zero, in [0, 1]."""
    is_piecewise_linear = is_increasing = is_lipschitz = True

    @property
    def keeps_order(self) -> bool:
        return self.leak > 0

    def __call__(self, x: Array) -> Array:
        if self.leak:
            return library(x).maximum(x, self.leak * x)
        return np.maximum(x, 0) if library(x) is np else x.relu()

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.where(y > 0, gradient, self.leak * gradient) if self.leak else gradient * (y > 0),)

    @np.errstate(divide="ignore", invalid="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return np.where(y >= 0, y, y / self.leak)

    def with_least_slope(self, slope: float) -> Relu:
        return Relu(max(self.leak, slope))

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self(lower), self(upper)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return ~((lower >= 0) | (upper <= 0))

    def slope_range(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp = library(lower)
        leak, one = xp.full_like(lower, self.leak), xp.ones_like(lower)
        return xp.where(lower >= 0, one, leak), xp.where((upper <= 0) & (lower < 0), leak, one)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """For a slope between the two of the function, and equal to the one in force if the neuron is stable."""
        highest = self._highest(slope, lower.clip(max=0), upper.clip(min=0))
        return library(highest).zeros_like(highest), highest

    def _highest(self, slope: Array, negative: Array, positive: Array) -> Array:
        return library(slope).maximum(positive * (1 - slope), negative * (self.leak - slope))

    def lines(self, lower: Array, upper: Array) -> Lines:
        """The chord above. Below, the piece that is in force over more of the interval."""
        negative, positive = lower.clip(max=0), upper.clip(min=0)
        width = positive - negative
        share = positive / (width + (width == 0))
        below, above = (s + self.leak * (1 - s) if self.leak else s for s in (share.round(), share))
        return Lines(below, 0.0, above, self._highest(above, negative, positive))

    def parallel_lines(self, lower: Array, upper: Array) -> Lines:
        lines = self.lines(lower, upper)
        return lines._replace(lower_slope=lines.upper_slope)


@imports("Relu")
def relu(builder: Builder, call: Call) -> Variable:
    return clamp(builder, call.variable(), 0.0, 1.0)


@imports("LeakyRelu", "PRelu")
def leaky_relu(builder: Builder, call: Call) -> Variable:
    is_learnt = call.proto.op_type == "PRelu"
    leak = call.constant(1) if is_learnt else np.array(call.attribute("alpha", float(np.float32(0.01))))
    if not is_learnt and 0 < abs(leak) < builder.tiny:
        raise call.unsupported(f"with alpha {leak:g}, which its type cannot hold")
    return _leaky(builder, call.variable(), leak)


@imports("Abs")
def absolute(builder: Builder, call: Call) -> Variable:
    return builder.limited(_leaky(builder, call.variable(), np.array(-1.0)), 0.0, math.inf)


def _leaky(builder: Builder, x: Variable, leak: np.ndarray) -> Variable:
    """Slopes that `Relu` cannot take are written as leak * x + (1 - leak) * relu(x)."""
    first = float(leak.flat[0])
    if (leak == first).all() and (first == 0 or builder.tiny <= first <= 1):
        return builder.add(Relu(first), builder.broadcast(x, np.broadcast_shapes(x.shape, leak.shape)))
    return plus(builder, builder.scale(x, leak), builder.scale(builder.add(Relu(), x), 1 - leak))


def clamp(builder: Builder, x: Variable, limit: Any, sign: float) -> Variable:
    """max(x, low) is low + relu(x - low), and for a `sign` of -1, min(x, high) is high - relu(high - x)."""
    ends = (np.reshape(end, x.shape) if np.ndim(end) else end for end in builder.nodes[x.node].limits)
    y = builder.scale(builder.add(Relu(), builder.scale(x, sign, -sign * limit)), sign, limit)
    return builder.limited(y, *((np.maximum if sign > 0 else np.minimum)(end, limit) for end in ends))


@imports("Clip")
def clip(builder: Builder, call: Call) -> Variable:
    """A limit at the end of its type's range is how exporters write that there is none."""
    x = call.variable()
    for position, name, sign in ((1, "min", 1.0), (2, "max", -1.0)):
        limit = call.optional(position)
        limit = np.array(call.attribute(name, -sign * math.inf), np.float32) if limit is None else limit
        if -sign * limit.item() < float(np.finfo(limit.dtype).max):
            x = clamp(builder, x, limit.item(), sign)
    return x


@imports("HardSigmoid")
def hard_sigmoid(builder: Builder, call: Call) -> Variable:
    line = builder.scale(call.variable(), *hard_sigmoid_line(call), 3)
    return clamp(builder, clamp(builder, line, 0.0, 1.0), 1.0, -1.0)


def hard_sigmoid_line(call: Call) -> tuple[float, float]:
    return call.attribute("alpha", float(np.float32(0.2))), call.attribute("beta", 0.5)
