"""Rules for ONNX's sliding windows: convolutions and pooling, in one or two dimensions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.network.builder import Activation, Builder, Call
from vere_spec.operators import Conv, Dense, Max, window_indices


@dataclass(frozen=True)
class _Window:
    """A node's geometry, with one dimension seen as two. Arrays are [height, width]."""

    channels: int
    size: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @property
    def span(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    def padded(self, total: np.ndarray, extra_at_end: bool) -> _Window:
        small, large = total // 2, total - total // 2
        return replace(self, before=small if extra_at_end else large, after=large if extra_at_end else small)

    def conv(self, weight: np.ndarray, bias: np.ndarray, groups: int) -> Conv:
        height, width = self.size.tolist()
        shape, pads = (self.channels, height, width), (*self.before.tolist(), *self.after.tolist())
        strides, dilations = tuple(self.strides.tolist()), tuple(self.dilations.tolist())
        weight = weight.reshape(*weight.shape[:2], *self.kernel)
        return Conv(weight, bias, shape, strides, pads, dilations, groups, roundings=weight[0].size + 2)

    def indices(self) -> np.ndarray:
        pads = (*self.before, *self.after)
        shape = (self.channels, *self.size)
        return window_indices(shape, tuple(self.kernel), tuple(self.strides), pads, tuple(self.dilations))


def _pair(values: list[int] | tuple[int, ...], fill: int) -> np.ndarray:
    return np.array([fill, fill, *values][-2:])


def _declared_window(call: Call, kernel: tuple[int, ...]) -> _Window:
    shape = call.activation().shape
    if len(shape) not in (3, 4) or shape[0] != 1:
        raise call.unsupported(f"over a tensor of shape {list(shape)}")
    pads, rank = call.attribute("pads", []), len(shape) - 2
    strides, dilations = (_pair(call.attribute(name, []), 1) for name in ("strides", "dilations"))
    before, after = _pair(pads[:rank], 0), _pair(pads[rank:], 0)
    return _Window(shape[1], _pair(shape[2:], 1), _pair(kernel, 1), strides, dilations, before, after)


def _window(call: Call, kernel: tuple[int, ...]) -> _Window:
    window, mode = _declared_window(call, kernel), call.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window
    outputs = -(-window.size // window.strides)
    total = np.maximum(0, (outputs - 1) * window.strides + window.span - window.size)
    return window.padded(total, mode == "SAME_UPPER")


def _result_shape(call: Call, channels: int, height: int, width: int) -> tuple[int, ...]:
    return (1, channels, height, width) if len(call.activation().shape) == 4 else (1, channels, width)


def _bias(call: Call, filters: int) -> np.ndarray:
    return np.zeros(filters) if call.optional(2) is None else call.constant(2)


def conv(builder: Builder, call: Call) -> Activation:
    x, weight = call.activation(), call.constant(1)
    layer = _window(call, weight.shape[2:]).conv(weight, _bias(call, len(weight)), call.attribute("group", 1))
    layer = replace(layer, weight_slot=call.slot(1), bias_slot=call.slot(2))
    shape = _result_shape(call, *layer.output_shape)
    if weight[0].size == x.size and np.array_equal(layer.windows.ravel(), np.arange(x.size)):
        matrix, slots = weight.reshape(len(weight), -1), (layer.weight_slot, layer.bias_slot)
        dense = Dense(matrix, layer.bias, roundings=layer.roundings, weight_slot=slots[0], bias_slot=slots[1])
        return builder.add(dense, x, shape=shape)
    return builder.add(layer, x, shape=shape)


def conv_transpose(builder: Builder, call: Call) -> Activation:
    """A plain convolution with flipped kernels, over the input with zeros set between its entries."""
    x, weight, groups = call.activation(), call.constant(1), call.attribute("group", 1)
    window, mode = _declared_window(call, weight.shape[2:]), call.attribute("auto_pad", "NOTSET")
    spread = (window.size - 1) * window.strides + 1
    full = spread + window.span - 1 + _pair(call.attribute("output_padding", []), 0)
    if call.attribute("output_shape") or mode.startswith("SAME"):
        stated = call.attribute("output_shape", [])[2 - len(x.shape) :]
        wanted = _pair(stated, 1) if stated else window.size * window.strides
        window = window.padded(np.maximum(0, full - wanted), mode == "SAME_UPPER")
        full = np.maximum(full, wanted) if stated else full

    index = np.full((window.channels, *(full + window.span - 1)), -1)
    places = (slice(s - 1, s - 1 + n, step) for s, n, step in zip(window.span, spread, window.strides, strict=True))
    index[:, *places] = np.arange(x.size).reshape(-1, *window.size)
    ends = index.shape[1:] - window.after
    index = index[:, window.before[0] : ends[0], window.before[1] : ends[1]]

    kernels = weight.reshape(groups, -1, weight.shape[1], *window.kernel).swapaxes(1, 2)[..., ::-1, ::-1]
    kernels = np.ascontiguousarray(kernels).reshape(-1, *kernels.shape[2:])
    zero = np.zeros(2, int)
    plain = replace(window, size=np.array(index.shape[1:]), strides=zero + 1, before=zero, after=zero)
    layer = plain.conv(kernels, _bias(call, len(kernels)), groups)
    return builder.add(layer, builder.select(index, x), shape=_result_shape(call, *layer.output_shape))


def _pool_window(call: Call) -> tuple[_Window, _Window]:
    """The declared window, and the one that also covers the extra outputs of `ceil_mode`."""
    window = _window(call, tuple(call.attribute("kernel_shape", call.activation().shape[2:])))
    if call.attribute("auto_pad", "").startswith("SAME") and (window.span > window.kernel).any():
        raise call.unsupported("with both dilation and SAME padding, where onnxruntime departs from the standard")
    if not call.attribute("ceil_mode", 0):
        return window, window
    padded = window.size + window.before + window.after
    last = -((window.span - padded) // window.strides) * window.strides
    last -= window.strides * (last >= window.size + window.before)
    return window, replace(window, after=np.maximum(window.after, last + window.span - window.size - window.before))


def average_pool(builder: Builder, call: Call) -> Activation:
    declared, window = _pool_window(call)
    area = math.prod(window.kernel)
    layer = window.conv(np.ones((window.channels, 1, area)), np.zeros(window.channels), window.channels)
    if call.attribute("count_include_pad", 0):
        size, zero = declared.size + declared.before + declared.after, np.zeros(2, int)
        window = replace(window, size=size, before=zero, after=window.after - declared.after)
    counts = (window.indices() >= 0).sum(axis=(1, 2))
    if not counts.all():
        raise call.unsupported("with a window that holds only padding")
    # The sum comes before the division, so it is the sum that must not overflow.
    total = builder.add(layer, call.activation(), shape=counts.shape)
    return builder.scale(total, 1 / counts, roundings=2).reshaped(*_result_shape(call, *counts.shape))


def max_pool(builder: Builder, call: Call) -> Activation:
    windows = _pool_window(call)[1].indices()
    shape = _result_shape(call, windows.shape[0], *windows.shape[3:])
    index = windows.transpose(1, 2, 0, 3, 4).reshape(-1, math.prod(shape))
    index = np.where(index < 0, index.max(axis=0), index)
    if (index < 0).any() or any(call.proto.output[1:]):
        raise call.unsupported("that returns indices, or has a window that holds only padding")
    return builder.add(Max(index), call.activation(), shape=shape)


def largest(builder: Builder, x: Activation, index: np.ndarray, sign: float) -> Activation:
    """Along the first axis of `x[index]`: the largest entry, or for a `sign` of -1 the smallest."""
    pooled = builder.add(Max(index.reshape(len(index), -1)), builder.scale(x, sign, roundings=0), shape=index.shape[1:])
    return builder.scale(pooled, sign, roundings=0)


def reduce_axes(builder: Builder, call: Call) -> Activation:
    """ReduceMean, ReduceSum, ReduceMax and ReduceMin, which is how exporters often write global pooling."""
    x, given = call.activation(), call.optional(1)
    axes = call.attribute("axes", []) if given is None else given.ravel().tolist()
    if not axes and call.attribute("noop_with_empty_axes", 0):
        return x
    axes = sorted({axis % len(x.shape) for axis in axes}) or list(range(len(x.shape)))
    count = math.prod(x.shape[axis] for axis in axes)
    index = np.moveaxis(np.arange(x.size).reshape(x.shape), axes, range(-len(axes), 0))
    shape = np.empty(x.shape, bool).any(axis=tuple(axes), keepdims=bool(call.attribute("keepdims", 1))).shape
    if sign := {"ReduceMax": 1.0, "ReduceMin": -1.0}.get(call.proto.op_type):
        return largest(builder, x, np.ascontiguousarray(index.reshape(-1, count).T), sign).reshaped(*shape)
    layer = Conv(np.ones((1, 1, 1, count)), np.zeros(1), (1, x.size // count, count), roundings=count)
    total = builder.add(layer, builder.select(index, x), shape=shape)
    return builder.scale(total, 1 / count if call.proto.op_type == "ReduceMean" else 1.0, roundings=2)
