"""Means, and the layers that normalise by the mean and variance of their own input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from onnx import TensorProto

from vere_spec.operators.activation import Activation, Array, Lines, library
from vere_spec.operators.arithmetic import Add, Scale, plus, times
from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import Conv
from vere_spec.operators.pooling import groups, summed
from vere_spec.operators.power import Power
from vere_spec.operators.rowwise import Ball
from vere_spec.operators.table import Call, Variable, imports

LARGEST_SCALE = 1e15
"""A kernel may form `scale / deviation`, and the mean times that. Up to here neither overflows if nothing else does."""


@dataclass(frozen=True, eq=False)
class Roundoff(Activation):
    """Zero, give or take one rounding of its input: what is left of a value that a runtime adds and subtracts again."""

    unit: float = 0.0

    def __call__(self, x: Array) -> Array:
        return 0 * x

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.zeros_like(gradient),)

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, unit=unit)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        error = self.unit * library(lower).maximum(-lower, upper)
        return -error, error

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return library(lower).isnan(lower)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """For the slope zero."""
        return self.interval(lower, upper)

    def lines(self, lower: Array, upper: Array) -> Lines:
        flat, (low, high) = library(lower).zeros_like(lower), self.interval(lower, upper)
        return Lines(flat, low, flat, high)

    parallel_lines = lines


class _RunningSum(Conv):
    """Of a mean. A running mean is rounded at every entry, even at one that is zero."""

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        return np.array(most)


@imports("ReduceMean")
def reduce_mean(builder: Builder, call: Call) -> Variable:
    return _mean(builder, call.variable(), groups(call))


def _mean(builder: Builder, x: Variable, index: np.ndarray) -> Variable:
    """Of `x[index]` along the last axis. The spare roundings cover a running mean, as in Welford's algorithm.

    A runtime may compute a variance as `mean(x²) - mean(x)²`, which errs by up to `3 * count + 8` roundings of
    `mean(x²)`. That is the variance and the squared mean together, so each is charged.
    """
    count, centre = index.shape[-1], _centre(builder, x)
    roundings = 2 * count.bit_length() if centre is None else 4 * count + 16
    mean = builder.scale(summed(builder, x, index, _RunningSum), 1 / count, roundings=roundings)
    if centre is None:
        return mean
    squared = builder.add(Power(2), builder.select(index[..., 0], centre))
    return plus(builder, mean, builder.add(Roundoff(), builder.scale(squared, roundings)))


def _centre(builder: Builder, x: Variable) -> Variable | None:
    """If `x` is the square of a difference, what was subtracted, up to its sign."""
    node = builder.nodes[x.node]
    if not (isinstance(node.operator, Power) and node.operator.exponent == 2):
        return None
    node = builder.nodes[node.inputs[0]]
    while isinstance(node.operator, Scale):  # a Cast
        node = builder.nodes[node.inputs[0]]
    return Variable(node.inputs[1], x.shape) if isinstance(node.operator, Add) else None


def _normalised(builder: Builder, call: Call, rows: int, is_centred: bool = True) -> Variable:
    """The first input, with each of so many rows of equal length brought to a mean square of one."""
    if call.attribute("stash_type", TensorProto.FLOAT) != TensorProto.FLOAT:
        raise call.unsupported("with a stash_type other than float32")
    builder.types.add(np.dtype(np.float32))
    x = call.variable().reshaped(rows, call.variable().size // rows)
    index = x.entries[:, None]
    if is_centred:
        x = plus(builder, x, builder.scale(_mean(builder, x, index), -1.0, roundings=0))
    variance = _mean(builder, builder.add(Power(2), x), index)
    epsilon, last = call.attribute("epsilon", float(np.float32(1e-5))), builder.nodes[variance.node]
    roundoff = [Variable(last.inputs[1], variance.shape)] if isinstance(last.operator, Add) else []
    scale = builder.add(Power(-0.5), builder.scale(variance, shift=epsilon))
    ball = Ball(x.shape[1], epsilon, roundings=5 * x.shape[1] + 32)
    return builder.add(ball, times(builder, x, scale), x, scale, *roundoff, shape=call.variable().shape)


def _scaled(builder: Builder, call: Call, x: Variable, trailing: int = 0) -> Variable:
    """With the node's scale and bias, which stand before so many trailing axes. A runtime may apply the scale first."""
    scale, bias = call.constant(1), np.zeros(()) if call.optional(2) is None else call.constant(2)
    if np.abs(scale).max() > LARGEST_SCALE:
        raise call.unsupported(f"with a scale above {LARGEST_SCALE:g}")
    ones = (1,) * trailing
    return builder.scale(x, scale.reshape(scale.shape + ones), bias.reshape(bias.shape + ones), roundings=6)


@imports("LayerNormalization", "RMSNormalization")
def layer_normalization(builder: Builder, call: Call) -> Variable:
    rows = math.prod(call.variable().shape[: call.attribute("axis", -1)])
    return _scaled(builder, call, _normalised(builder, call, rows, call.proto.op_type == "LayerNormalization"))


@imports("GroupNormalization", "InstanceNormalization")
def group_normalization(builder: Builder, call: Call) -> Variable:
    batch, channels, *others = call.variable().shape
    if call.constant(1).size != channels:
        raise call.unsupported("with a scale for each group")
    return _scaled(
        builder, call, _normalised(builder, call, batch * call.attribute("num_groups", channels)), len(others)
    )
