"""Operators that only move entries, or that give constants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from onnx import numpy_helper

from vere_spec.operators.base import Affine, Assembler
from vere_spec.operators.table import FLOAT_TYPES, Call, Value, Variable, imports

if TYPE_CHECKING:
    from vere_spec.operators.builder import Builder

LAYOUT = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


@dataclass(frozen=True, eq=False)
class Select(Affine):
    """Entries of the inputs laid end to end; index -1 gives zero."""

    index: np.ndarray

    def forward(self, *x: np.ndarray) -> np.ndarray:
        return with_zero(*x).take(self.index, axis=1)

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        ends = np.cumsum([part.shape[1] for part in x])
        return tuple(np.split(scatter(gradient, self.index, ends[-1]), ends[:-1], axis=1))

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        return np.concatenate([*before, [0]])[self.index] + self.roundings

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.gather(self.index, *sources)


def with_zero(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([*parts, np.zeros((len(parts[0]), 1), parts[0].dtype)], axis=1)


def scatter(values: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    """Sum each row of `values` into `size` bins, dropping index -1."""
    bins = index + 1 + (size + 1) * np.arange(len(values))[:, None]
    sums = np.bincount(bins.ravel(), values.ravel(), len(values) * (size + 1))
    return sums.reshape(-1, size + 1)[:, 1:].astype(values.dtype)


@imports(*LAYOUT)
def rearrange(builder: Builder, call: Call) -> list[Value]:
    """Find where a node moves each entry, by running it on the entries' numbers.

    It runs twice, with all numbers one higher the second time. What does not change is a constant, such as padding.
    """
    if call.proto.op_type != "Concat":
        call.variable(0)
        for position in range(1, len(call.arguments)):
            call.optional(position)
    sources = list(dict.fromkeys(value for value in call.arguments if isinstance(value, Variable)))
    starts = dict(zip(sources, np.cumsum([0, *(x.size for x in sources)]).tolist(), strict=False))

    def numbered(value: Value | None, offset: int) -> np.ndarray | None:
        if isinstance(value, Variable):
            return np.arange(value.size, dtype=np.float64).reshape(value.shape) + np.array(starts[value] + offset)
        return value.astype(np.float64) if value is not None and value.dtype in FLOAT_TYPES else value

    results: list[Value] = []
    runs = (builder.run(call, [numbered(value, offset) for value in call.arguments]) for offset in (0, 1))
    for first, second in zip(*runs, strict=True):
        constants = np.where(first == second, first, 0.0)
        if not np.isfinite(constants).all():
            raise call.unsupported("with a constant that is not finite")
        moved = builder.select(np.where(first == second, -1, first).astype(np.int64), *sources)
        results.append(builder.scale(moved, shift=constants))
    return results


@imports("Dropout")
def dropout(builder: Builder, call: Call) -> Value:
    training = call.optional(2)
    if call.arguments[0] is None or (training is not None and training.any()):
        raise call.unsupported("in training mode")
    return call.arguments[0]


@imports("Constant", "Shape", "Size")
def constant(builder: Builder, call: Call) -> list[Value]:
    """Also the rule for any other node whose inputs are all constants."""
    if call.proto.op_type == "Constant" and call.attribute("value") is not None:
        return [numpy_helper.to_array(call.attribute("value"))]
    stand_ins = [np.zeros(v.shape, np.float32) if isinstance(v, Variable) else v for v in call.arguments]
    return list(builder.run(call, stand_ins))
