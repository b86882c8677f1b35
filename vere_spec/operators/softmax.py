"""Softmax, LogSoftmax and the log-sum-exp. All are bounded with a tournament of Softplus."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.arithmetic import Scale
from vere_spec.operators.base import DOUBLE_UNIT, Assembler, Operator
from vere_spec.operators.builder import Builder
from vere_spec.operators.pooling import Max, groups
from vere_spec.operators.rowwise import Simplex
from vere_spec.operators.sigmoid import Sigmoid
from vere_spec.operators.softplus import Softplus
from vere_spec.operators.table import Call, Variable, imports

MOST_PAIRS = 256
"""Up to so many pairs of classes, each class of a Softmax gets a tournament of its own, which is tighter."""
MASK = -1e4
"""A constant that is added to a logit counts as a mask from here down."""
_CERTAIN = 100.0
"""Log-odds whose Sigmoid is 1 in float64."""


@dataclass(frozen=True, eq=False)
class _OverRows(Operator):
    """It works on each of so many rows of equal length."""

    rows: int = 1

    @staticmethod
    def error(size: int, unit: float) -> float:
        """The absolute error allowed to each output of a row of `size`, in a runtime with this unit roundoff."""
        return (size + 32) * (unit + DOUBLE_UNIT)

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.rows, x.shape[-1] // self.rows)

    def _logs(self, x: Array) -> tuple[Array, Array]:
        """The log-probabilities [..., rows, classes], and the log-sum-exp [..., rows, 1]."""
        xp, logits = library(x), self._split(x)
        top = xp.amax(logits, -1)[..., None]
        total = xp.log(xp.exp(logits - top).sum(-1))[..., None]
        return logits - top - total, top + total

    def _log_sum_exp(self, into: Assembler, logits: int) -> int:
        return into.tournament(logits, self._split(np.arange(into.size(logits))).T, _ExactSoftplus())

    def _log_probabilities(self, into: Assembler, logits: int) -> int:
        """Where two of a row are compared, the log-sum-exp cancels in CROWN's pass, and leaves their logits."""
        row = np.arange(self.rows).repeat(into.size(logits) // self.rows)
        return into.difference(logits, into.gather(row, self._log_sum_exp(into, logits)))

    def _with_error(self, into: Assembler, logarithms: int, logits: int) -> int:
        """A logarithm's error is a probability's, and a few roundings of its own size."""
        return into.settle(logarithms, 8, error=self.error(into.size(logits) // self.rows, into.unit))


class LogSumExp(_OverRows):
    def __call__(self, x: Array) -> Array:
        return self._logs(x)[1][..., 0]

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return ((gradient[..., None] * np.exp(self._logs(x[0])[0])).reshape(x[0].shape),)

    def assemble(self, into: Assembler, *sources: int) -> int:
        return self._with_error(into, self._log_sum_exp(into, *sources), *sources)


class LogSoftmax(_OverRows):
    @property
    def keeps_order(self) -> bool:
        return self.rows == 1

    def __call__(self, x: Array) -> Array:
        return self._logs(x)[0].reshape(x.shape)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        total = self._split(gradient).sum(-1, keepdims=True)
        return (gradient - (np.exp(self._split(y)) * total).reshape(y.shape),)

    def assemble(self, into: Assembler, *sources: int) -> int:
        return self._with_error(into, self._log_probabilities(into, *sources), *sources)


class Softmax(_OverRows):
    @property
    def keeps_order(self) -> bool:
        return self.rows == 1

    def __call__(self, x: Array) -> Array:
        logits = self._split(x)
        if library(x) is not np:
            return logits.softmax(-1).reshape(x.shape)
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return (powers / powers.sum(axis=-1, keepdims=True)).reshape(x.shape)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        mean = self._split(gradient * y).sum(-1, keepdims=True)
        return (y * (self._split(gradient) - mean).reshape(y.shape),)

    def assemble(self, into: Assembler, *sources: int, classes: np.ndarray | None = None) -> int:
        """All outputs, or those of `classes`: each is the Sigmoid of its logit less the log-sum-exp of the others."""
        (logits,), size = sources, into.size(*sources)
        width = size // self.rows
        if classes is None and size * (width - 1) > MOST_PAIRS:
            exact = into.activate(_Exponential(), self._log_probabilities(into, logits))
        else:
            exact = into.activate(
                _Logistic(), self._odds(into, logits, np.arange(size) if classes is None else classes)
            )
        if classes is None:
            exact = into.activate(Simplex(width), into.settle(exact, 0))
        return into.settle(exact, 0, error=self.error(width, into.unit))

    def _odds(self, into: Assembler, logits: int, classes: np.ndarray) -> int:
        width = into.size(logits) // self.rows
        if width == 1:
            return into.settle(into.diagonal(np.zeros(self.rows), np.full(self.rows, _CERTAIN), logits), 0)
        others = classes // width * width + (classes + np.arange(1, width)[:, None]) % width
        return into.difference(into.gather(classes, logits), into.tournament(logits, others, _ExactSoftplus()))


class _Exact(Curve):
    """A step of a Softmax. No runtime computes it, so its only error is our own."""

    def as_computed(self, unit: float, own: float) -> Self:
        return replace(self, absolute_error=own, relative_error=own)


class _Logistic(_Exact, Sigmoid):
    """From the log-odds."""


class _Exponential(_Exact):
    """From the log-probability. It stays at 1 above zero, where only loose bounds reach."""

    is_increasing = True
    bends = ()

    def __call__(self, x: Array) -> Array:
        return library(x).exp(x.clip(max=0))

    derivative = __call__

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        return library(slope).log(slope.clip(0, 1)), library(slope).zeros_like(slope)


class _ExactSoftplus(_Exact, Softplus):
    """A step of the log-sum-exp."""

    grows = False


@imports("Softmax", "LogSoftmax")
def softmax(builder: Builder, call: Call) -> Variable:
    """Before opset 13 it works on `axis` and all later axes together."""
    x, kind = call.variable(), Softmax if call.proto.op_type == "Softmax" else LogSoftmax
    axis = call.attribute("axis", -1 if builder.opset >= 13 else 1)
    index = np.moveaxis(x.entries, axis, -1) if builder.opset >= 13 else x.entries.reshape(*x.shape[:axis], -1)
    rows = index.reshape(-1, index.shape[-1])
    logits = masked_logits(builder, x, rows) if kind is Softmax else builder.select(rows, x)
    return builder.select(np.argsort(rows.ravel()).reshape(x.shape), builder.add(kind(len(rows)), logits))


def masked_logits(builder: Builder, x: Variable, rows: np.ndarray) -> Variable:
    """`x[rows]`, or logits of a moderate size with the same Softmax if a mask has just been added to `x`.

    A masked logit is raised to `_CERTAIN` below its row's first open one. That changes less than any rounding does.
    """
    node = builder.nodes[x.node]
    if not isinstance(mask := node.operator, Scale):
        return builder.select(rows, x)
    is_masked = mask.bias[rows] <= MASK
    is_masked &= ~is_masked.all(axis=1, keepdims=True)
    if not is_masked.any():
        return builder.select(rows, x)
    masked = rows[is_masked]
    firsts = np.take_along_axis(rows, is_masked.argmin(axis=1)[:, None], 1).repeat(rows.shape[1], 1)[is_masked]
    # Nothing that is in range makes up for the lowest number of a type, and so such a mask need not be added.
    lowest = np.finfo(max(builder.types, key=lambda kind: kind.itemsize)).min
    if is_total := bool((mask.bias[masked] <= lowest).all()):
        bias, ceiling = mask.bias.copy(), -float(mask.bias[masked].max()) / 2 - _CERTAIN
        bias[masked] = 0
        x = builder.add(replace(mask, bias=bias, ceiling=ceiling), Variable(node.inputs[0], x.shape))
    raised = builder.scale(builder.select(firsts, x), shift=-_CERTAIN)
    if not is_total:
        pairs = builder.stack(raised, builder.select(masked, x))
        raised = builder.add(Max(pairs.entries), pairs, shape=masked.shape)
    index = rows.copy()
    index[is_masked] = x.size + np.arange(len(masked))
    return builder.select(index, x, raised)


@imports("ReduceLogSumExp")
def log_sum_exp(builder: Builder, call: Call) -> Variable:
    index = groups(call)
    shape = index.shape[:-1]
    return builder.add(LogSumExp(math.prod(shape)), builder.select(index, call.variable()), shape=shape)
