"""The layers that hold weights: matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from vere_spec.operators.arithmetic import Scale, add_constant, plus
from vere_spec.operators.base import Assembler, Slot, Weighted
from vere_spec.operators.builder import Builder
from vere_spec.operators.layout import Select, with_zero
from vere_spec.operators.product import contract
from vere_spec.operators.table import Call, Variable, imports
from vere_spec.operators.windows import Window, declared_window, padded_window, pair, result_shape, window_indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FEW_ROWS = 4
"""A product with more rows than this is so sparse as a matrix that it is left to the batched engine."""
LARGE_MATRIX, SPARSE = 2**18, 0.02
"""With so many entries, of which at most this share is not zero, a sparse product is quicker."""


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    """`weight` is [outputs, inputs]."""

    has_patches = True

    @cached_property
    def sparse(self) -> csr_array | None:
        """The weight, if it is large and nearly all zero, as in networks that were built and not trained."""
        if not isinstance(self.weight, np.ndarray) or self.weight.size < LARGE_MATRIX:  # a tensor is being trained
            return None
        if np.count_nonzero(nonzero := self.weight != 0) > SPARSE * self.weight.size:
            return None
        from scipy.sparse import csr_array

        places = np.divmod(np.flatnonzero(nonzero), self.weight.shape[1])
        return csr_array((self.weight[places], places), self.weight.shape)

    @property
    def gain(self) -> float:
        if self.sparse is None or np.any(self.factor != 1):
            return super().gain
        return float(abs(self.sparse).sum(axis=1).max(initial=1))

    def astype(self, dtype: np.dtype) -> Self:
        return super().astype(dtype) if self.sparse is None else self

    def forward(self, *x: np.ndarray) -> np.ndarray:
        y = x[0] @ self.weight.T if self.sparse is None else (self.sparse.astype(x[0].dtype) @ x[0].T).T
        y += self.bias
        return y

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient @ (self.weight if self.sparse is None else self.sparse.astype(gradient.dtype)),)

    def patches(self, x: np.ndarray) -> np.ndarray:
        return x[:, None]

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        """Adding a term of zero is exact."""
        if self.sparse is None:
            return most - np.count_nonzero((self.weight == 0) | is_zero, axis=1)
        return most - len(is_zero) + (self.sparse != 0) @ (1.0 - is_zero)

    def assemble(self, into: Assembler, *sources: int) -> int:
        if self.sparse is None:
            return into.matrix(self.weight, self.bias, *sources)
        return into.sparse(self.sparse, self.bias, *sources)

    def cost(self, size: int) -> int:
        return self.weight.size if self.sparse is None else int(self.sparse.nnz / SPARSE)

    def as_conv(self, rows: int = 1) -> Conv:
        """The layer applied to each of `rows` rows. Its result is [outputs, rows]."""
        conv = Conv(self.weight[:, None, None], self.bias, (1, rows, self.weight.shape[1]), roundings=self.roundings)
        return replace(conv, weight_slot=self.weight_slot, bias_slot=self.bias_slot, factor=self.factor)


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    """A 2-D convolution. `weight` is [filters, channels / groups, height, width] and `bias` is [filters]."""

    input_shape: tuple[int, int, int]  # channels, height, width
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1

    @classmethod
    def over(cls, window: Window, weight: np.ndarray, bias: np.ndarray, groups: int) -> Conv:
        height, width = window.size.tolist()
        shape, pads = (window.channels, height, width), (*window.before.tolist(), *window.after.tolist())
        strides, dilations = tuple(window.strides.tolist()), tuple(window.dilations.tolist())
        weight = weight.reshape(*weight.shape[:2], *window.kernel)
        return cls(weight, bias, shape, strides, pads, dilations, groups, roundings=weight[0].size + 2)

    @staticmethod
    def stacked(layers: Sequence[Conv]) -> tuple[Conv, np.ndarray, list[np.ndarray]]:
        """One convolution for several that differ only in their inputs, which are padded and set one below the other.

        Also the indices of its input in their inputs laid end to end, and those of each one's output in its output.
        """
        stride, width = layers[0].strides[0], max(layer.input_shape[2] + sum(layer.pads[1::2]) for layer in layers)
        images, start = [], 0
        for layer in layers:
            image = start + np.arange(math.prod(layer.input_shape)).reshape(layer.input_shape)
            (top, left, bottom, _), start = layer.pads, start + image.size
            bottom += -(top + image.shape[1] + bottom) % stride  # so that a window starts where the next image does
            right = width - left - image.shape[2]
            images.append(np.pad(image, [(0, 0), (top, bottom), (left, right)], constant_values=-1))
        inputs, roundings = np.concatenate(images, axis=1), max(layer.roundings for layer in layers)
        conv = replace(layers[0], input_shape=inputs.shape, pads=(0, 0, 0, 0), roundings=roundings)
        rest, outputs = np.arange(math.prod(conv.output_shape)).reshape(conv.output_shape), []
        for layer, image in zip(layers, images, strict=True):
            outputs.append(rest[:, : layer.output_shape[1], : layer.output_shape[2]].ravel())
            rest = rest[:, image.shape[1] // stride :]
        return conv, inputs.ravel(), outputs

    def as_conv(self) -> Conv:
        return self

    @property
    def has_patches(self) -> bool:
        return self.groups == 1

    @property
    def is_dense(self) -> bool:
        channels, rows, width = self.input_shape
        return channels == 1 and rows <= FEW_ROWS and self.weight.shape[2:] == (1, width)

    @cached_property
    def windows(self) -> np.ndarray:
        """[channels, kernel height, kernel width, output height, output width]: flat input indices, -1 in padding."""
        return window_indices(self.input_shape, self.weight.shape[2:], self.strides, self.pads, self.dilations)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return len(self.weight), self.windows.shape[3], self.windows.shape[4]

    def patches(self, x: np.ndarray) -> np.ndarray:
        return with_zero(x).take(self.windows.reshape(self.weight[0].size, -1).T, axis=1)

    def forward(self, *x: np.ndarray) -> np.ndarray:
        kernels = self.weight.reshape(self.groups, len(self.weight) // self.groups, -1)
        windows = self.windows.reshape(self.groups, kernels.shape[2], -1)
        y, step = np.empty((len(x[0]), len(self.weight), windows.shape[2]), x[0].dtype), max(8, 2**19 // windows.size)
        for i in range(0, len(y), step):  # points last: contiguous copies, and one product
            seen = np.ascontiguousarray(with_zero(x[0][i : i + step]).T).take(windows, axis=0)
            sums = kernels @ seen.reshape(*windows.shape[:2], -1)
            y[i : i + step] = sums.reshape(*y.shape[1:], -1).transpose(2, 0, 1)
        y += self.bias[:, None]
        return y.reshape(len(y), math.prod(self.output_shape))

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        kernels, results = self.weight.reshape(self.groups, len(self.weight) // self.groups, -1), []
        (channels, height, width), (top, left, bottom, right) = self.input_shape, self.pads
        step = max(8, 2**19 // self.windows.size)
        for chunk in (gradient[i : i + step].T for i in range(0, len(gradient), step)):  # points last: contiguous sums
            spread = kernels.transpose(0, 2, 1) @ np.ascontiguousarray(chunk).reshape(*kernels.shape[:2], -1)
            spread = spread.reshape(*self.windows.shape, chunk.shape[1])
            padded = np.zeros((channels, top + height + bottom, left + width + right, chunk.shape[1]), spread.dtype)
            for i, j in np.ndindex(self.weight.shape[2:]):
                seen = padded[:, i * self.dilations[0] :: self.strides[0], j * self.dilations[1] :: self.strides[1]]
                seen[:, : spread.shape[3], : spread.shape[4]] += spread[:, i, j]
            results.append(padded[:, top : top + height, left : left + width].reshape(-1, chunk.shape[1]).T)
        return (np.concatenate(results),)

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        """As for `Dense`."""
        pattern = replace(self, weight=(self.weight != 0).astype(float), bias=np.zeros_like(self.bias))
        return most - self.weight[0].size + pattern.forward(1.0 - is_zero[None])[0]

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.convolution(self, *sources)

    def cost(self, size: int) -> int:
        return size * self.weight[0].size


@dataclass(frozen=True, eq=False)
class TransposedConv(Weighted):
    """The transpose of the convolution `geometry`, with this `weight`. Its bias is zero."""

    geometry: Conv
    is_dense = False

    @cached_property
    def transpose(self) -> Conv:
        return replace(self.geometry, weight=self.weight, bias=np.zeros(len(self.weight), self.weight.dtype))

    @property
    def gain(self) -> float:
        return float(np.abs(self.weight).sum(axis=(0, 2, 3)).max(initial=1))

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return self.transpose.backward(x[0], x[0])[0] + self.bias

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.transpose.forward(gradient),)

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.convolution(self.transpose, *sources, transposed=True)

    def cost(self, size: int) -> int:
        return self.transpose.cost(math.prod(self.transpose.output_shape))


@imports("Gemm")
def gemm(builder: Builder, call: Call) -> Variable:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    flips = bool(call.attribute("transA", 0)), bool(call.attribute("transB", 0))
    if not alpha:
        raise call.unsupported("with alpha 0")
    product = _product(builder, call, flips, alpha)
    if len(call.arguments) < 3 or call.arguments[2] is None:
        return product
    if isinstance(call.arguments[2], Variable):
        return plus(builder, product, builder.scale(call.arguments[2], beta))
    return add_constant(builder, product, call, 2, beta, exclusive=True)


@imports("MatMul")
def matmul(builder: Builder, call: Call) -> Variable:
    return _product(builder, call, (False, False), 1.0)


def _product(builder: Builder, call: Call, flips: tuple[bool, bool], scale: float) -> Variable:
    """`scale * A @ B` with each side transposed first if flipped."""
    sides = [value for value in call.arguments[:2] if value is not None]
    if all(isinstance(value, Variable) or math.prod(value.shape[:-2]) > 1 for value in sides):  # no one weight matrix
        pairs = zip(map(builder.variable, sides), flips, strict=True)
        left, right = (builder.swap_last_axes(x) if flip else x for x, flip in pairs)
        return matrix_product(builder, left, right, scale)
    side = 1 if isinstance(call.arguments[0], Variable) else 0
    x, weight = call.variable(1 - side), call.optional(side)
    assert weight is not None  # onnxruntime has accepted the graph
    rank, transposed = weight.ndim, weight.ndim > 1 and flips[side] != (side == 1)
    weight = weight.reshape(-1, weight.shape[-1])
    weight = _scaled_rows(weight.T if transposed else weight, scale)
    by_columns = side == 0 and len(x.shape) > 1
    if flips[1 - side] != by_columns:
        x = builder.swap_last_axes(x)
    y = rows_times(builder, x, weight, call.slot(side, transposed, scale), scale)
    if rank == 1:
        return y.reshaped(*y.shape[:-1])
    y = builder.swap_last_axes(y) if by_columns else y
    return y.reshaped(*(1,) * (rank - max(2, len(y.shape))), *y.shape)


def _scaled_rows(matrix: np.ndarray, scale: float) -> np.ndarray:
    """A float64 copy in row order, and no other. Narrow strips keep the reading of a large transpose in the cache."""
    copy = np.empty(matrix.shape)
    for start in range(0, matrix.shape[1], strip := 32):
        copy[:, start : start + strip] = matrix[:, start : start + strip]
    return copy if scale == 1 else np.multiply(copy, scale, out=copy)


def matrix_product(builder: Builder, x: Variable, y: Variable, scale: float = 1.0) -> Variable:
    """`scale * x @ y` for two activations."""
    left, right = x.entries, y.entries
    if right.ndim > 1:
        left, right = (left[..., None, :], right.mT[..., None, :, :]) if left.ndim > 1 else (left, right.mT)
    return sum_of_products(builder, x, y, left, right, scale)


def sum_of_products(
    builder: Builder, x: Variable, y: Variable, left: np.ndarray, right: np.ndarray, scale: float = 1.0
) -> Variable:
    """`scale` times `contract`. The spare roundings are for scalar factors that a runtime moves."""
    gain = _scalar_gain(builder, x.node) * _scalar_gain(builder, y.node) * max(abs(scale), 1 / abs(scale))
    sums = contract(builder, x, y, left, right, gain)
    return builder.add(Scale(np.full(sums.size, scale), np.zeros(sums.size), roundings=left.shape[-1] + 8), sums)


def _scalar_gain(builder: Builder, node: int) -> float:
    """The most that the scalar factors which a node ends with can enlarge or shrink a value."""
    operator, inputs = builder.nodes[node].operator, builder.nodes[node].inputs
    if isinstance(operator, Scale) and not operator.bias.any() and not np.ptp(operator.weight):
        factor = abs(operator.weight.item(0)) or 1.0
        return max(factor, 1 / factor) * _scalar_gain(builder, inputs[0])
    return max(_scalar_gain(builder, i) for i in inputs) if isinstance(operator, Select) else 1.0


def rows_times(builder: Builder, x: Variable, weight: np.ndarray, slot: Slot | None, factor: float = 1.0) -> Variable:
    """Apply `weight` [outputs, inputs] along the last axis of `x`."""
    (outputs, inputs), rows = weight.shape, math.prod(x.shape[:-1])
    layer = Dense(weight, np.zeros(outputs), weight_slot=slot, factor=factor, roundings=inputs + (factor != 1))
    if rows == 1:
        y = builder.add(layer, x, shape=(outputs,))
    else:
        y = builder.swap_last_axes(builder.add(layer.as_conv(rows), x, shape=(outputs, rows)))
    return y.reshaped(*x.shape[:-1], outputs)


def _bias(call: Call, filters: int) -> np.ndarray:
    return np.zeros(filters) if call.optional(2) is None else call.constant(2)


@imports("Conv")
def conv(builder: Builder, call: Call) -> Variable:
    x, weight = call.variable(), call.constant(1)
    layer = Conv.over(
        padded_window(call, weight.shape[2:]), weight, _bias(call, len(weight)), call.attribute("group", 1)
    )
    layer = replace(layer, weight_slot=call.slot(1), bias_slot=call.slot(2))
    shape = result_shape(call, *layer.output_shape)
    if weight[0].size == x.size and np.array_equal(layer.windows.ravel(), np.arange(x.size)):
        matrix, slots = weight.reshape(len(weight), -1), (layer.weight_slot, layer.bias_slot)
        dense = Dense(matrix, layer.bias, roundings=layer.roundings, weight_slot=slots[0], bias_slot=slots[1])
        return builder.add(dense, x, shape=shape)
    return builder.add(layer, x, shape=shape)


@imports("ConvTranspose")
def conv_transpose(builder: Builder, call: Call) -> Variable:
    """The whole result, which is then cut to its size, and then the bias."""
    x, weight, groups = call.variable(), call.constant(1), call.attribute("group", 1)
    window, mode = declared_window(call, weight.shape[2:]), call.attribute("auto_pad", "NOTSET")
    reached = (window.size - 1) * window.strides + window.span
    full = reached + pair(call.attribute("output_padding", []), 0)
    if call.attribute("output_shape") or mode.startswith("SAME"):
        stated = call.attribute("output_shape", [])[2 - len(x.shape) :]
        wanted = pair(stated, 1) if stated else window.size * window.strides
        window = window.padded(np.maximum(0, full - wanted), mode == "SAME_UPPER")
        full = np.maximum(full, wanted) if stated else full

    channels, zero = groups * weight.shape[1], np.zeros(2, int)
    whole = replace(window, channels=channels, size=reached, before=zero, after=zero)
    geometry = Conv.over(whole, weight, np.zeros(len(weight)), groups)
    terms = len(weight) // groups * int(np.bincount(geometry.windows[0].ravel()).max())  # any others are exact zeros
    layer = TransposedConv(geometry.weight, np.zeros(1), geometry, roundings=terms + 2)
    y = builder.add(layer, x, shape=(channels, *reached.tolist()))

    index = np.pad(np.arange(y.size).reshape(y.shape), [(0, 0), *((0, n) for n in full - reached)], constant_values=-1)
    ends = full - window.after
    index = index[:, window.before[0] : ends[0], window.before[1] : ends[1]]
    y = builder.scale(builder.select(index, y), shift=_bias(call, channels)[:, None, None])
    return y.reshaped(*result_shape(call, *index.shape))
