"""Tensors of integers, and the tables that they index.

An integer is held as a floating-point number that is whole. A lookup is a one-hot vector times the table, so it is
bounded and repaired as a dense layer is. Between whole numbers it blends two rows, which only loosens a bound.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.arithmetic import plus
from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import rows_times
from vere_spec.operators.layout import LAYOUT, Select
from vere_spec.operators.logic import TESTS
from vere_spec.operators.relu import Relu
from vere_spec.operators.stairs import UnitStep, Whole
from vere_spec.operators.table import FLOAT_TYPES, Call, Value, Variable

LARGEST_INTEGER = 2**24
"""Up to here, a float32 holds every whole number."""
MOST_INDICATORS = 2**20

_MOVING = (*LAYOUT, "ArrayFeatureExtractor")
_READING = ("Cast", "LinearClassifier", "Normalizer", "Scaler", "Shape", "Size", *TESTS)
"""These turn integers into floating-point numbers or truth values before anything else, or read only their shape."""
_INT64 = np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Indicator(Curve):
    """One at zero, and zero at any other whole number. It is flat round each, so an allowance for rounding is lost."""

    allowance = 0
    bends = (-0.5, 0.0, 0.5)

    def __call__(self, x: Array) -> Array:
        return (1.5 - 2 * abs(x)).clip(0, 1)

    def derivative(self, x: Array) -> Array:
        return -2 * library(x).sign(x) * (abs(abs(x) - 0.5) < 0.25)

    def touching(self, slope: Array, lower: Array, upper: Array) -> list[Array]:
        return [library(lower).full_like(lower, kink) for kink in (-0.75, -0.25, 0.25, 0.75)]


@dataclass(frozen=True, eq=False)
class Guard(Curve):
    """The identity, but NaN in these open intervals, where the model fails. No bound over one of them is finite."""

    gaps: tuple[tuple[float, float], ...]
    may_fail = True
    allowance = 0
    bends = ()

    def __call__(self, x: Array) -> Array:
        for start, end in self.gaps:
            x = library(x).where((start < x) & (x < end), np.nan, x)
        return x

    def derivative(self, x: Array) -> Array:
        return library(x).ones_like(x)

    def touching(self, slope: Array, lower: Array, upper: Array) -> list[Array]:
        middles = (start / 2 + end / 2 for start, end in self.gaps)
        return [library(lower).full_like(lower, middle) for middle in middles if np.isfinite(middle)]


class Truncation(Select):
    """Floating-point inputs that are cast to integers. It is exact for whole numbers, so only those may be given."""


def truncate(builder: Builder, x: Variable) -> Variable:
    """A cast to integers of any numbers that a float32 can count to: `relu(floor(x)) - relu(floor(-x))`."""
    x = builder.add(Guard(((-np.inf, -LARGEST_INTEGER), (LARGEST_INTEGER, np.inf))), x)
    sides = (builder.scale(x, sign, roundings=0) for sign in (1.0, -1.0))
    above, below = (builder.add(Relu(), builder.add(Whole("floor", 0.0), side)) for side in sides)
    return plus(builder, above, builder.scale(below, -1.0, roundings=0))


def lower_integers(builder: Builder, call: Call) -> Value | list[Value] | None:
    """The outputs of a node that reads integers or makes them from inputs; None for any other node."""
    kind, x = call.proto.op_type, call.arguments[0]
    target = helper.tensor_dtype_to_np_dtype(call.attribute("to")) if kind == "Cast" else None
    if isinstance(x, Variable) and target is not None and target.kind in "iu":
        if isinstance(builder.nodes[x.node].operator, UnitStep):
            return replace(x, integer=target)
        return _cast(builder, call, x, target) if x.integer or x.node in builder.picks else None
    if not (types := [value.integer for value in call.arguments if isinstance(value, Variable) and value.integer]):
        return None
    if kind == "Gather" and isinstance(x, np.ndarray):
        return _embedding(builder, call, x)
    is_choice = kind == "Where" and not any(isinstance(side, Variable) and side.integer for side in call.arguments[1:])
    if kind in ("GatherElements", "LabelEncoder", "OneHotEncoder") or is_choice:
        return None
    constants = [value for value in call.arguments if isinstance(value, np.ndarray)]
    is_shift = kind in ("Add", "Sub") and types == [_INT64] and np.abs(constants[0]).max() <= LARGEST_INTEGER
    if kind not in _MOVING and kind not in _READING and not is_shift:
        raise call.unsupported("of integers")
    outputs, made = builder.lower(call), None if kind in _READING else types[0]
    listed = outputs if isinstance(outputs, list) else [outputs]
    return [replace(value, integer=made) if isinstance(value, Variable) else value for value in listed]


def _cast(builder: Builder, call: Call, x: Variable, target: np.dtype) -> Variable:
    if not x.integer:
        x = builder.add(Truncation(builder.picks[x.node]), builder.input, shape=x.shape)
    if not np.can_cast(x.integer or _INT64, target):  # it would wrap round
        limits = np.iinfo(target)
        x = builder.add(Guard(((-np.inf, limits.min - 0.5), (limits.max + 0.5, np.inf))), x)
    return replace(x, integer=target)


def one_hot(builder: Builder, call: Call, position: int, keys: Any, must_match: bool) -> Variable:
    """A new last axis, with a one at the entry's key. With `must_match`, the model fails where there is none."""
    x, keys = call.variable(position), np.array(keys, np.float64)
    if not x.integer or len(np.unique(keys)) != len(keys) or np.abs(keys).max() > LARGEST_INTEGER:
        raise call.unsupported("other than of integers, with distinct keys")
    if x.size * len(keys) > MOST_INDICATORS:
        raise call.unsupported(f"of {x.size:,} indices into {len(keys):,} rows")
    if must_match:
        ends = np.concatenate([[-np.inf], np.sort(keys), [np.inf]])
        wide = np.flatnonzero(np.diff(ends) > 1)
        x = builder.add(Guard(tuple((ends.item(i) + 0.5, ends.item(i + 1) - 0.5) for i in wide)), x)
    return builder.add(Indicator(), builder.scale(x.reshaped(*x.shape, 1), shift=-keys))


def _embedding(builder: Builder, call: Call, table: np.ndarray) -> Variable:
    """A negative index, which ONNX counts from the end, is never proved."""
    if table.dtype not in FLOAT_TYPES or call.attribute("axis", 0) % table.ndim:
        raise call.unsupported("by an input, other than of the rows of a floating-point table")
    builder.types.add(table.dtype)
    weight = np.ascontiguousarray(call.constant(0).reshape(len(table), -1).T)
    slot = call.slot(0, transposed=True) if table.ndim == 2 else None
    rows = rows_times(builder, one_hot(builder, call, 1, range(len(table)), True), weight, slot)
    return rows.reshaped(*call.variable(1).shape, *table.shape[1:])
