"""Affine layers in torch. Values and coefficient rows are [..., size], with any leading axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from vere_spec.operators import Conv

Span = tuple[Tensor, Tensor]
"""Lower and upper bounds."""


@dataclass(frozen=True, eq=False)
class Linear:
    """`apply(*x) + bias`. This base class adds up its inputs."""

    weights: tuple[Tensor, ...] = field(default=(), kw_only=True)
    bias: Tensor | None = field(default=None, kw_only=True)
    mixes: ClassVar[bool] = False
    """Whether an output may read several entries of one input."""

    def apply(self, *x: Tensor) -> Tensor:
        return sum(x[1:], x[0])

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        """The coefficients on each input, given those on the output and the inputs' sizes."""
        return [rows] * len(sizes)

    def pick(self, index: Tensor, size: int, sizes: list[int]) -> list[Tensor]:
        """The rows `index` of the map, for each input."""
        rows = torch.zeros(len(index), size, dtype=torch.float64, device=index.device)
        return self.transpose(rows.scatter_(1, index[:, None], 1.0), sizes)

    def __call__(self, *x: Tensor) -> Tensor:
        return self.apply(*x) if self.bias is None else self.apply(*x) + self.bias

    def interval(self, absolute: Linear, *spans: Span) -> Span:
        if not self.weights:
            return self(*(span[0] for span in spans)), self(*(span[1] for span in spans))
        centre = self(*((lower + upper) / 2 for lower, upper in spans))
        radius = absolute.apply(*((upper - lower) / 2 for lower, upper in spans))
        return centre - radius, centre + radius

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        bias = None if self.bias is None else change(self.bias)
        return replace(self, weights=tuple(map(change, self.weights)), bias=bias)

    @property
    def products(self) -> int:
        """Multiplications for one row."""
        return sum(weight.numel() for weight in self.weights)


@dataclass(frozen=True, eq=False)
class Matrix(Linear):
    """One [outputs, inputs] matrix for each input."""

    mixes = True

    def apply(self, *x: Tensor) -> Tensor:
        return super().apply(*(part @ weight.T for part, weight in zip(x, self.weights, strict=True)))

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        return [rows @ weight for weight in self.weights]

    def pick(self, index: Tensor, size: int, sizes: list[int]) -> list[Tensor]:
        return [weight[index] for weight in self.weights]


@dataclass(frozen=True, eq=False)
class Diagonal(Linear):
    """One factor for each entry of each input."""

    def apply(self, *x: Tensor) -> Tensor:
        return super().apply(*(part * weight for part, weight in zip(x, self.weights, strict=True)))

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        return [rows * weight for weight in self.weights]


@dataclass(frozen=True, eq=False)
class Convolution(Linear):
    geometry: Conv
    windows: Tensor
    """The geometry's windows, flat and counted from one, so that zero is the padding."""
    mixes = True

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.geometry.output_shape

    def apply(self, *x: Tensor) -> Tensor:
        conv, (top, left, bottom, right) = self.geometry, self.geometry.pads
        images = functional.pad(x[0].reshape(-1, *conv.input_shape), (left, right, top, bottom))
        result = functional.conv2d(images, self.weights[0], None, conv.strides, 0, conv.dilations, conv.groups)
        return result.reshape(*x[0].shape[:-1], -1)

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        flat = rows.reshape(-1, rows.shape[-1])
        if rows.dtype == torch.float32:
            return [self._deconvolve(flat).reshape(*rows.shape[:-1], -1)]
        parts = [self._scatter(chunk, sizes[0]) for chunk in flat.split(max(1, 2**22 // len(self.windows)))]
        return [(torch.cat(parts, 1) if len(parts) > 1 else parts[0]).T.reshape(*rows.shape[:-1], -1)]

    def _deconvolve(self, rows: Tensor) -> Tensor:
        conv, (top, left, _, _) = self.geometry, self.geometry.pads
        images = rows.reshape(-1, *conv.output_shape)
        spread = functional.conv_transpose2d(
            images, self.weights[0], None, conv.strides, 0, 0, conv.groups, conv.dilations
        )
        bottom, right = top + conv.input_shape[1], left + conv.input_shape[2]
        if bottom > spread.shape[2] or right > spread.shape[3]:
            spread = functional.pad(spread, (0, max(0, right - spread.shape[3]), 0, max(0, bottom - spread.shape[2])))
        return spread[:, :, top:bottom, left:right]

    def _scatter(self, rows: Tensor, size: int) -> Tensor:
        """[size, rows]: one product and one sum. Torch has no fast convolution in float64."""
        kernels = self.weights[0].reshape(self.geometry.groups, -1, self.weights[0][0].numel())
        patches = (kernels.mT @ rows.T.reshape(*kernels.shape[:2], -1)).view(-1, len(rows))
        return rows.new_zeros(1 + size, len(rows)).index_add_(0, self.windows, patches)[1:]

    @property
    def products(self) -> int:
        return self.weights[0].numel() * math.prod(self.geometry.output_shape[1:])


@dataclass(frozen=True, eq=False)
class TransposedConvolution(Convolution):
    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.geometry.input_shape

    def apply(self, *x: Tensor) -> Tensor:
        return super().transpose(x[0], [math.prod(self.geometry.input_shape)])[0]

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        flat = rows.reshape(-1, rows.shape[-1])
        parts = [Convolution.apply(self, chunk) for chunk in flat.split(max(1, 2**22 // len(self.windows)))]
        return [torch.cat(parts).reshape(*rows.shape[:-1], -1)]


@dataclass(frozen=True, eq=False)
class Sparse(Linear):
    """A matrix by its entries that are not zero. The others give exact zeros, and so cannot underflow."""

    places: Tensor
    """[2, entries]: their rows and columns."""
    outputs: int
    mixes = True

    def apply(self, *x: Tensor) -> Tensor:
        return self._product(x[0], self.places[1], self.places[0], self.outputs)

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        return [self._product(rows, self.places[0], self.places[1], sizes[0])]

    def _product(self, x: Tensor, read: Tensor, written: Tensor, size: int) -> Tensor:
        terms = x.reshape(-1, x.shape[-1]).T.contiguous()[read] * self.weights[0][:, None]
        return terms.new_zeros(size, terms.shape[1]).index_add_(0, written, terms).T.reshape(*x.shape[:-1], size)


@dataclass(frozen=True, eq=False)
class Gather(Linear):
    """Entries of the inputs laid end to end, followed by one zero."""

    index: Tensor

    def apply(self, *x: Tensor) -> Tensor:
        return torch.cat([*x, torch.zeros_like(x[0][..., :1])], -1)[..., self.index]

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        spread = rows.new_zeros(*rows.shape[:-1], sum(sizes) + 1).scatter_add_(-1, self.index.expand_as(rows), rows)
        return list(spread.split([*sizes, 1], -1)[:-1])


@dataclass(frozen=True, eq=False)
class Winner(Linear):
    """`a + f(b - a)` from the inputs `a`, `f(b - a)` and `b`. With slopes in [0, 1], it rises with both."""

    def apply(self, *x: Tensor) -> Tensor:
        return x[0] + x[1]

    def transpose(self, rows: Tensor, sizes: list[int]) -> list[Tensor]:
        return [rows, rows]


class Larger(Winner):
    """Where `f` is ReLU."""

    def interval(self, absolute: Linear, *spans: Span) -> Span:
        return torch.maximum(spans[0][0], spans[2][0]), torch.maximum(spans[0][1], spans[2][1])
