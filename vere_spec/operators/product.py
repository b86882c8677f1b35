"""Products of two activations, entry by entry or as matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.operators.activation import Array, library
from vere_spec.operators.base import Assembler, Operator
from vere_spec.operators.table import Variable

if TYPE_CHECKING:
    from vere_spec.operators.builder import Builder


@dataclass(frozen=True, eq=False)
class Product(Operator):
    """`left @ right.T`, for `left` [batch, rows, terms] and `right` [batch, columns, terms] laid end to end.

    It needs no allowance: its roundings count towards the affine run that follows, which starts from `magnitude`.
    """

    batch: int
    rows: int
    columns: int
    terms: int
    gain: float = 1.0
    """The most that scalar factors can change a value by, if a runtime moves them from the operands to the result."""
    may_fail = True

    @property
    def outputs(self) -> int:
        return self.batch * self.rows * self.columns

    def operands(self, x: Array) -> tuple[Array, Array]:
        split, leading = self.batch * self.rows * self.terms, (*x.shape[:-1], self.batch)
        left, right = x[..., :split], x[..., split:]
        return left.reshape(*leading, self.rows, self.terms), right.reshape(*leading, self.columns, self.terms)

    def between(self, first: Array, second: Array) -> Array:
        """The left operand of `first` times the right operand of `second`."""
        return _flat(_matmul(self.operands(first)[0], self.operands(second)[1].mT))

    def __call__(self, x: Array) -> Array:
        return self.between(x, x)

    def tangent(self, moves: Array, x: Array) -> Array:
        """How the outputs move, to first order, if the operands move so from `x`."""
        return self.between(moves, x) + self.between(x, moves)

    def gradient(self, at_outputs: Array, x: Array) -> Array:
        left, right = self.operands(x)
        matrices = at_outputs.reshape(*at_outputs.shape[:-1], self.batch, self.rows, self.columns)
        return library(x).concatenate([_flat(_matmul(matrices, right)), _flat(_matmul(matrices.mT, left))], -1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.gradient(gradient, x[0]),)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Each term is least and greatest at a corner."""
        xp, (left, right) = library(lower), self.operands(library(lower).stack([lower, upper]))
        corners = left[:, None, ..., None, :] * right[None, ..., None, :, :]
        return _flat(xp.amin(corners, (0, 1)).sum(-1)), _flat(xp.amax(corners, (0, 1)).sum(-1))

    def magnitude(self, x: Array) -> Array:
        """Bounds every partial result, given the operands' magnitudes. With a `gain`, also the factors' product."""
        return self(x) if self.gain == 1 else self.gain * (self(x) + 1)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        """Where an operand is wider than our own rounding makes it."""
        return ~(upper - lower <= 1e-9 * abs(upper + lower))

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.multiply(self, *sources)

    def cost(self, size: int) -> int:
        return size * self.terms


def _matmul(first: Array, second: Array) -> Array:
    """In torch, `@` would copy an operand that is broadcast."""
    if first.shape[-1] == 1:
        return first * second
    return first @ second if library(first) is np else library(first).einsum("...ik,...kj->...ij", first, second)


def _flat(matrices: Array) -> Array:
    return matrices.reshape(*matrices.shape[:-3], math.prod(matrices.shape[-3:]))


def contract(
    builder: Builder, x: Variable, y: Variable, left: np.ndarray, right: np.ndarray, gain: float = 1.0
) -> Variable:
    """The sum of `x[left] * y[right]` along the last axis. An entry that is broadcast stays one neuron."""
    shape = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    left, right = (index.reshape((1,) * (len(shape) + 1 - index.ndim) + index.shape) for index in (left, right))
    roles = np.array([(m == 1) + 2 * (n == 1) for n, m in zip(left.shape[:-1], right.shape[:-1], strict=True)], int)
    order = np.argsort(roles, kind="stable").tolist()  # the axes of both, of the left alone, and of the right alone
    batch, rows, columns = (int(np.array(shape, int)[roles == role].prod()) for role in range(3))
    index = np.concatenate([side.transpose(*order, -1).ravel() for side in (left, right + x.size)])
    product = Product(batch, rows, columns, left.shape[-1], gain)
    result = builder.add(product, builder.select(index, x, y), shape=(product.outputs,))
    return builder.select(result.entries.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)), result)
