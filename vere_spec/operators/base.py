"""What every operator can be asked. All work on rows of flat vectors: [points, size]."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from vere_spec.operators.activation import Activation, Array
    from vere_spec.operators.layers import Conv
    from vere_spec.operators.product import Product
    from vere_spec.operators.rowwise import Ball

DOUBLE_UNIT = 2.0**-53


@dataclass(frozen=True)
class Slot:
    """The ONNX tensor that holds a weight or bias: `parameter = scale * tensor`, up to layout."""

    tensor: str
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float = 1.0
    transposes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    """On the way to the parameter, the tensor is given each of these shapes and then that order of axes."""
    uses: int = 1
    """How many of the graph's nodes the layer stands for: more than one where their parameters are tied."""
    attribute: str = ""
    """If given, the values are in this attribute of the node whose output is `tensor`."""
    mirrored: bool = False
    """Whether the attribute holds the negated values first, for the other of two classes."""

    def laid_out(self, parameter: np.ndarray) -> np.ndarray:
        """The parameter's entries in the tensor's order and shape."""
        for shape, order in reversed(self.transposes):
            parameter = parameter.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        return parameter.reshape(self.shape)

    def rounded(self, parameter: np.ndarray) -> np.ndarray:
        """The nearest value that the file can hold."""
        return (parameter / self.scale).astype(self.dtype).astype(np.float64) * self.scale


class Assembler(Protocol):
    """The steps from which the batched engine builds an operator. Each takes and returns the numbers of steps."""

    @property
    def unit(self) -> float: ...
    def size(self, source: int) -> int: ...
    def matrix(self, weight: np.ndarray, bias: np.ndarray, source: int) -> int: ...
    def diagonal(self, weight: np.ndarray, bias: np.ndarray, source: int) -> int: ...
    def sparse(self, weight: csr_array, bias: np.ndarray, source: int) -> int: ...
    def convolution(self, layer: Conv, source: int, *, transposed: bool = False) -> int: ...
    def gather(self, index: np.ndarray, *sources: int) -> int: ...
    def total(self, *sources: int) -> int: ...
    def difference(self, first: int, second: int) -> int: ...
    def activate(self, activation: Activation, source: int) -> int: ...
    def multiply(self, product: Product, source: int) -> int: ...
    def confine(self, ball: Ball, source: int, deviations: int, *others: int) -> int: ...
    def tournament(self, source: int, index: np.ndarray, activation: Activation) -> int: ...
    def settle(self, source: int, roundings: int, *, error: float = 0.0) -> int: ...


@dataclass(frozen=True, eq=False)
class Operator:
    """A fact that an operator does not state is false, and a method that it lacks fails with its name."""

    is_piecewise_linear = False
    is_increasing = False
    """It works entry by entry and never falls, so `inverse` turns a limit on an output into one on its input."""
    may_fail = False
    """It may overflow, or be undefined, at an input that is in range."""

    @property
    def keeps_order(self) -> bool:
        """Whether, over the reals, one output exceeds another exactly where its input exceeds the other's."""
        return False

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return self(x[0])

    def __call__(self, x: Array) -> Array:
        """An activation's outputs, in NumPy or in torch."""
        raise self.lacks("evaluation")

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradient at each input, given the gradient at the output `y`."""
        raise self.lacks("gradient")

    def inverse(self, y: np.ndarray) -> np.ndarray:
        """Infinite beyond the function's range."""
        raise self.lacks("inverse")

    def assemble(self, into: Assembler, *sources: int) -> int:
        """Add the steps that bound this operator, and return the one that holds its outputs."""
        raise self.lacks("bounds")

    def cost(self, size: int) -> int:
        """The multiply-adds for `size` outputs, beyond the few that any operator spends on each."""
        return 0

    def with_least_slope(self, slope: float) -> Operator:
        """A stand-in for `backward` that has this slope where the operator is flat, if there is one."""
        return self

    def astype(self, dtype: np.dtype) -> Self:
        return self

    def equals(self, other: object) -> bool:
        """Whether it is the same function, whatever its allowance and wherever a file keeps its parameters."""
        names = [part.name for part in fields(self) if part.compare]
        return type(self) is type(other) and all(np.array_equal(getattr(self, n), getattr(other, n)) for n in names)

    @cached_property
    def single(self) -> Self:
        """In float32. A repair's candidates share most operators, so it is kept here."""
        return self.astype(np.dtype(np.float32))

    def lacks(self, fact: str) -> NotImplementedError:
        return NotImplementedError(f"the operator {type(self).__name__} defines no {fact}")


@dataclass(frozen=True, eq=False)
class Affine(Operator):
    roundings: int = field(default=0, kw_only=True)
    """How many roundings one term can meet on its way to the result."""
    ceiling: float = field(default=math.inf, kw_only=True)
    """It stands for the file's nodes only while magnitudes stay below this, as they do wherever nothing overflows."""
    is_piecewise_linear = True

    @property
    def is_dense(self) -> bool:
        """Whether little is lost by writing the map as a matrix, as the compiled engine does."""
        return True

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        """The roundings that each entry's terms have met, given the `most` of any, and those of each input's.

        The first input's entries that `is_zero` flags are exactly zero.
        """
        return np.array(most)

    def absolute(self, floor: float) -> Self:
        """The same map with `|p| + floor` for each parameter `p`: it bounds every partial result."""
        return self


@dataclass(frozen=True, eq=False)
class Weighted(Affine):
    weight: np.ndarray
    bias: np.ndarray
    weight_slot: Slot | None = field(default=None, kw_only=True, compare=False)
    """None where a repair cannot change it: the file holds no such tensor, or something else reads it too."""
    bias_slot: Slot | None = field(default=None, kw_only=True, compare=False)
    factor: np.ndarray | float = field(default=1.0, kw_only=True)
    """A constant that is multiplied into `weight` here, but that a runtime may apply apart."""

    @property
    def has_patches(self) -> bool:
        """Whether all neurons read the same inputs. The repair methods need that of a layer that they change."""
        return False

    @property
    def products(self) -> int:
        """How many constants a term is multiplied by."""
        return 1 + bool(np.any(self.factor != 1))

    @property
    def gain(self) -> float:
        """The most that the weights, or either of their factors, can enlarge an input; at least one."""
        rows = np.abs(self.weight / self.factor).reshape(len(self.weight), -1)
        return float(rows.sum(axis=1).max(initial=1)) * float(np.abs(self.factor).max(initial=1))

    def patches(self, x: np.ndarray) -> np.ndarray:
        """[points, positions, inputs]: what every neuron's weights multiply. Only where `has_patches`."""
        raise self.lacks("patches")

    def astype(self, dtype: np.dtype) -> Self:
        return replace(self, weight=self.weight.astype(dtype), bias=self.bias.astype(dtype))

    def absolute(self, floor: float) -> Self:
        return replace(self, weight=np.abs(self.weight) + floor, bias=np.abs(self.bias) + floor)


@dataclass(frozen=True, eq=False)
class Node:
    operator: Operator
    inputs: tuple[int, ...]
    size: int
    name: str = ""
    """The ONNX tensor that this node computes, or helps to compute."""
    limits: tuple[np.ndarray | float, np.ndarray | float] = (-math.inf, math.inf)
    """No entry lies outside these, whatever the rounding. Each is one number, or one for each entry."""
    twin: int | None = None
    """In joined runs, the nodes with one number do the same job in each run, so their values may be close."""
