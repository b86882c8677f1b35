"""The few operators that every supported ONNX node is lowered to. All work on rows of flat vectors: [points, size]."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Slot:
    """Where a weight or bias is stored in the ONNX graph: `parameter = scale * tensor`, up to layout."""

    node: int
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype
    transposed: bool = False
    scale: float = 1.0

    def tensor(self, parameter: np.ndarray) -> np.ndarray:
        rows = parameter.reshape(len(parameter), -1) / self.scale
        return (rows.T if self.transposed else rows).astype(self.dtype).reshape(self.shape)

    def rounded(self, parameter: np.ndarray) -> np.ndarray:
        """The nearest value that the file can hold."""
        return (parameter / self.scale).astype(self.dtype).astype(np.float64) * self.scale


@dataclass(frozen=True, eq=False)
class Operator:
    def forward(self, *x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradient at each input, given the gradient at the output `y`."""
        raise NotImplementedError

    def astype(self, dtype: np.dtype) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Affine(Operator):
    roundings: int = field(default=0, kw_only=True)
    """How many roundings one term can meet on its way to the result."""

    def absolute(self, floor: float) -> Self:
        """The same map with `|p| + floor` for each parameter `p`: it bounds every partial result."""
        return self


@dataclass(frozen=True, eq=False)
class Weighted(Affine):
    weight: np.ndarray
    bias: np.ndarray
    weight_slot: Slot | None = field(default=None, kw_only=True)
    """None where the file holds no such tensor, so that a repair cannot change it."""
    bias_slot: Slot | None = field(default=None, kw_only=True)
    factor: np.ndarray | float = field(default=1.0, kw_only=True)
    """A constant that is multiplied into `weight` here, but that a runtime may apply apart."""

    @property
    def products(self) -> int:
        """How many constants a term is multiplied by."""
        return 1 + bool(np.any(self.factor != 1))

    @property
    def gain(self) -> float:
        """The most that the weights, or either of their factors, can enlarge an input; at least one."""
        rows = np.abs(self.weight / self.factor).reshape(len(self.weight), -1)
        return float(rows.sum(axis=1).max(initial=1)) * float(np.abs(self.factor).max(initial=1))

    def astype(self, dtype: np.dtype) -> Self:
        return replace(self, weight=self.weight.astype(dtype), bias=self.bias.astype(dtype))

    def absolute(self, floor: float) -> Self:
        return replace(self, weight=np.abs(self.weight) + floor, bias=np.abs(self.bias) + floor)


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    """`weight` is [outputs, inputs]."""

    def forward(self, *x: np.ndarray) -> np.ndarray:
        y = x[0] @ self.weight.T
        y += self.bias
        return y

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient @ self.weight,)

    def patches(self, x: np.ndarray) -> np.ndarray:
        """[points, 1, inputs], as `Conv.patches`."""
        return x[:, None]


@dataclass(frozen=True, eq=False)
class Scale(Weighted):
    """`weight * x + bias`, entry by entry."""

    @property
    def products(self) -> int:
        return super().products - bool((np.abs(self.weight) == 1).all() and np.all(self.factor == 1))

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return x[0] * self.weight + self.bias

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * self.weight,)


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    """A 2-D convolution. `weight` is [filters, channels / groups, height, width] and `bias` is [filters]."""

    input_shape: tuple[int, int, int]  # channels, height, width
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1

    @cached_property
    def windows(self) -> np.ndarray:
        """[channels, kernel height, kernel width, output height, output width]: flat input indices, -1 in padding."""
        return window_indices(self.input_shape, self.weight.shape[2:], self.strides, self.pads, self.dilations)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return len(self.weight), self.windows.shape[3], self.windows.shape[4]

    def patches(self, x: np.ndarray) -> np.ndarray:
        """[points, positions, inputs]: what the filters of an ungrouped convolution see at each position."""
        return _with_zero(x).take(self.windows.reshape(self.weight[0].size, -1).T, axis=1)

    def forward(self, *x: np.ndarray) -> np.ndarray:
        kernels = self.weight.reshape(self.groups, len(self.weight) // self.groups, -1)
        windows = self.windows.reshape(self.groups, kernels.shape[2], -1)
        chunks = np.array_split(_with_zero(x[0]), 1 + len(x[0]) * windows.size // 2**20)
        y = np.concatenate([kernels @ chunk.take(windows, axis=1) for chunk in chunks])
        y += self.bias.reshape(self.groups, -1, 1)
        return y.reshape(len(y), -1)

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
            results.append(padded[:, top : top + height, left : left + width].reshape(x[0].shape[1], chunk.shape[1]).T)
        return (np.concatenate(results),)


@dataclass(frozen=True, eq=False)
class Select(Affine):
    """Entries of the inputs laid end to end; index -1 gives zero."""

    index: np.ndarray

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return _with_zero(*x).take(self.index, axis=1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        ends = np.cumsum([part.shape[1] for part in x])
        return tuple(np.split(_scatter(gradient, self.index, ends[-1]), ends[:-1], axis=1))


@dataclass(frozen=True, eq=False)
class Add(Affine):
    def forward(self, *x: np.ndarray) -> np.ndarray:
        return x[0] + x[1]

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return gradient, gradient


@dataclass(frozen=True, eq=False)
class Relu(Operator):
    leak: float = 0.0
    """The slope below zero, in [0, 1]."""

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return np.maximum(x[0], self.leak * x[0] if self.leak else 0)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.where(y > 0, gradient, self.leak * gradient) if self.leak else gradient * (y > 0),)


@dataclass(frozen=True, eq=False)
class Sigmoid(Operator):
    def forward(self, *x: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(0.5 * x[0])

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * y * (1 - y),)


@dataclass(frozen=True, eq=False)
class Tanh(Operator):
    def forward(self, *x: np.ndarray) -> np.ndarray:
        return np.tanh(x[0])

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (gradient * (1 - y * y),)


@dataclass(frozen=True, eq=False)
class Max(Operator):
    index: np.ndarray
    """[window, outputs]: each output is the largest of these inputs. A short window repeats one of its entries."""

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return x[0].take(self.index, axis=1).max(axis=1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        winners = self.index[x[0].take(self.index, axis=1).argmax(axis=1), np.arange(y.shape[1])]
        return (_scatter(gradient, winners, x[0].shape[1]),)


@dataclass(frozen=True, eq=False)
class Softmax(Operator):
    """Over the whole vector; only ever a network's last operator."""

    def forward(self, *x: np.ndarray) -> np.ndarray:
        powers = np.exp(x[0] - x[0].max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (y * (gradient - (gradient * y).sum(axis=1, keepdims=True)),)


def window_indices(
    shape: tuple[int, ...],
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    pads: tuple[int, ...],
    dilations: tuple[int, ...],
) -> np.ndarray:
    """[channels, kernel height, kernel width, output height, output width] indices into `shape`; -1 in padding."""
    index = np.pad(np.arange(math.prod(shape)).reshape(shape), [(0, 0), pads[::2], pads[1::2]], constant_values=-1)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    windows = sliding_window_view(index, spans, axis=(1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return np.ascontiguousarray(windows.transpose(0, 3, 4, 1, 2))


def _with_zero(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([*parts, np.zeros((len(parts[0]), 1), parts[0].dtype)], axis=1)


def _scatter(values: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    """Sum each row of `values` into `size` bins, dropping index -1."""
    rows = zip(np.broadcast_to(index + 1, values.shape), values, strict=True)
    return np.array([np.bincount(bins, row, size + 1)[1:] for bins, row in rows], values.dtype)
