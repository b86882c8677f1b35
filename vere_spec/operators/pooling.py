"""The largest entry, or the sum, of each window or along some axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.operators.base import Assembler, Operator
from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import Conv
from vere_spec.operators.layout import scatter
from vere_spec.operators.power import Power
from vere_spec.operators.relu import Relu, clamp
from vere_spec.operators.table import Call, Variable, imports
from vere_spec.operators.windows import Window, padded_window, result_shape


@dataclass(frozen=True, eq=False)
class Max(Operator):
    index: np.ndarray
    """[window, outputs]: each output is the largest of these inputs. A short window repeats one of its entries."""
    is_piecewise_linear = True

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return x[0].take(self.index, axis=1).max(axis=1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        winners = self.index[x[0].take(self.index, axis=1).argmax(axis=1), np.arange(y.shape[1])]
        return (scatter(gradient, winners, x[0].shape[1]),)

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.tournament(sources[0], self.index, Relu())


def _pool_window(call: Call) -> tuple[Window, Window]:
    """The declared window, and the one that also covers the extra outputs of `ceil_mode`."""
    window = padded_window(call, tuple(call.attribute("kernel_shape", call.variable().shape[2:])))
    if call.attribute("auto_pad", "").startswith("SAME") and (window.span > window.kernel).any():
        raise call.unsupported("with both dilation and SAME padding, where onnxruntime departs from the standard")
    if not call.attribute("ceil_mode", 0):
        return window, window
    padded = window.size + window.before + window.after
    last = -((window.span - padded) // window.strides) * window.strides
    last -= window.strides * (last >= window.size + window.before)
    return window, replace(window, after=np.maximum(window.after, last + window.span - window.size - window.before))


@imports("AveragePool", "GlobalAveragePool")
def average_pool(builder: Builder, call: Call) -> Variable:
    declared, window = _pool_window(call)
    area = math.prod(window.kernel)
    layer = Conv.over(window, np.ones((window.channels, 1, area)), np.zeros(window.channels), window.channels)
    if call.attribute("count_include_pad", 0):
        size, zero = declared.size + declared.before + declared.after, np.zeros(2, int)
        window = replace(window, size=size, before=zero, after=window.after - declared.after)
    counts = (window.indices() >= 0).sum(axis=(1, 2))
    if not counts.all():
        raise call.unsupported("with a window that holds only padding")
    # The sum comes before the division, so it is the sum that must not overflow.
    total = builder.add(layer, call.variable(), shape=counts.shape)
    return builder.scale(total, 1 / counts, roundings=2).reshaped(*result_shape(call, *counts.shape))


@imports("MaxPool", "GlobalMaxPool")
def max_pool(builder: Builder, call: Call) -> Variable:
    windows = _pool_window(call)[1].indices()
    shape = result_shape(call, windows.shape[0], *windows.shape[3:])
    index = windows.transpose(1, 2, 0, 3, 4).reshape(-1, math.prod(shape))
    index = np.where(index < 0, index.max(axis=0), index)
    if (index < 0).any() or any(call.proto.output[1:]):
        raise call.unsupported("that returns indices, or has a window that holds only padding")
    return builder.add(Max(index), call.variable(), shape=shape)


def largest(builder: Builder, x: Variable, index: np.ndarray, sign: float) -> Variable:
    """Along the first axis of `x[index]`: the largest entry, or for a `sign` of -1 the smallest."""
    pooled = builder.add(Max(index.reshape(len(index), -1)), builder.scale(x, sign, roundings=0), shape=index.shape[1:])
    return builder.scale(pooled, sign, roundings=0)


@imports("Max", "Min")
def extreme(builder: Builder, call: Call) -> Variable:
    sign = 1.0 if call.proto.op_type == "Max" else -1.0
    x, *others = (value for value in call.arguments if isinstance(value, Variable))
    if others:
        x = builder.stack(x, *others)
        x = largest(builder, x, np.arange(x.size).reshape(x.shape), sign)
    for limit in (value for value in call.arguments if isinstance(value, np.ndarray)):
        x = clamp(builder, x, limit.astype(np.float64), sign)
    return x


def groups(call: Call) -> np.ndarray:
    """[*the result's shape, count]: the entries that each output of a Reduce node reads."""
    x, given = call.variable(), call.optional(1)
    axes = call.attribute("axes", []) if given is None else given.ravel().tolist()
    if not axes and call.attribute("noop_with_empty_axes", 0):
        return x.entries[..., None]
    axes = sorted({axis % len(x.shape) for axis in axes}) or list(range(len(x.shape)))
    shape = np.empty(x.shape, bool).any(axis=tuple(axes), keepdims=bool(call.attribute("keepdims", 1))).shape
    return np.moveaxis(x.entries, axes, range(-len(axes), 0)).reshape(*shape, -1)


def summed(builder: Builder, x: Variable, index: np.ndarray, kind: type[Conv] = Conv) -> Variable:
    """The sum of `x[index]` along the last axis."""
    count = index.shape[-1]
    layer = kind(np.ones((1, 1, 1, count)), np.zeros(1), (1, index.size // count, count), roundings=count)
    return builder.add(layer, builder.select(index, x), shape=index.shape[:-1])


@imports("ReduceMax", "ReduceMin")
def reduce_extreme(builder: Builder, call: Call) -> Variable:
    """Exporters often write global pooling so."""
    index = np.ascontiguousarray(np.moveaxis(groups(call), -1, 0))
    return largest(builder, call.variable(), index, 1.0 if call.proto.op_type == "ReduceMax" else -1.0)


@imports("ReduceSum")
def reduce_sum(builder: Builder, call: Call) -> Variable:
    return summed(builder, call.variable(), groups(call))


@imports("ReduceL2", "ReduceSumSquare")
def reduce_squares(builder: Builder, call: Call) -> Variable:
    total = summed(builder, builder.add(Power(2), call.variable()), groups(call))
    return builder.add(Power(0.5), total) if call.proto.op_type == "ReduceL2" else total
