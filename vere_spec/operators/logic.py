"""Comparisons, Boolean operators and Where. A truth value is held as the number 0 or 1."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from vere_spec.operators.arithmetic import plus, times
from vere_spec.operators.builder import Builder
from vere_spec.operators.layout import Select
from vere_spec.operators.stairs import Staircase, UnitStep
from vere_spec.operators.table import Call, Value, Variable, imports, recognises

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
TESTS = (*COMPARISONS, "Equal", "And", "Not", "Or", "Xor")
"""These give truth values."""


def _operands(call: Call) -> list[Value]:
    return [value if isinstance(value, Variable) else call.constant(i) for i, value in enumerate(call.arguments)]


def _sum(builder: Builder, left: Value, right: Value, sign: float = 1.0) -> Variable:
    """`left + sign * right`, of which one at least depends on the input."""
    if not isinstance(right, Variable):
        assert isinstance(left, Variable)
        return builder.scale(left, shift=sign * right)
    if not isinstance(left, Variable):
        return builder.scale(right, sign, left)
    return plus(builder, left, builder.scale(right, sign, roundings=0))


def _is_whole(builder: Builder, value: Value) -> bool:
    if not isinstance(value, Variable):
        return bool((value == np.round(value)).all())
    if value.integer:
        return True
    node = builder.nodes[value.node]
    if isinstance(node.operator, Select):
        return all(_is_whole(builder, Variable(source, ())) for source in node.inputs)
    return isinstance(node.operator, Staircase)


def _exceeds(builder: Builder, left: Value, right: Value, or_equals: bool) -> Variable:
    """Whole numbers often tie, which bounds with rounding errors cannot settle. Their step goes halfway to the next."""
    excess = _sum(builder, left, right, -1.0)
    if _is_whole(builder, left) and _is_whole(builder, right):
        excess = builder.scale(excess, shift=or_equals - 0.5)
    return builder.add(UnitStep(or_equals), excess)


def _at_least(builder: Builder, count: int, left: Value, right: Value) -> Variable:
    """Whether so many of two truth values are true."""
    return builder.add(UnitStep(), builder.scale(_sum(builder, left, right), shift=0.5 - count))


def _differs(builder: Builder, left: Value, right: Value) -> Variable:
    return _at_least(builder, 1, _exceeds(builder, left, right, False), _exceeds(builder, right, left, False))


def _negated(builder: Builder, truth: Variable) -> Variable:
    return builder.add(UnitStep(), builder.scale(truth, -1.0, 0.5))


@imports(*COMPARISONS)
def compare(builder: Builder, call: Call) -> Variable:
    kind = call.proto.op_type
    larger, smaller = _operands(call)[:: -1 if kind.startswith("Less") else 1]
    return _exceeds(builder, larger, smaller, kind.endswith("OrEqual"))


@imports("Equal", "Xor")
def equal(builder: Builder, call: Call) -> Variable:
    differs = _differs(builder, *_operands(call))
    return differs if call.proto.op_type == "Xor" else _negated(builder, differs)


@imports("And", "Or")
def connect(builder: Builder, call: Call) -> Variable:
    return _at_least(builder, 2 if call.proto.op_type == "And" else 1, *_operands(call))


@imports("Not")
def negation(builder: Builder, call: Call) -> Variable:
    return _negated(builder, call.variable())


@imports("IsNaN")
def is_nan(builder: Builder, call: Call) -> Variable:
    """False, since a proof shows that no node gives NaN. It still reads its input, so that the proof covers that."""
    x = call.variable()
    return builder.select(np.full(x.shape, -1), x)


@recognises("Where")
def without_nan(builder: Builder, call: Call) -> Variable | None:
    """`Where(IsNaN(x), 0, x)`, which torch writes behind attention with a Boolean mask."""
    condition, chosen, x = call.arguments
    if not (isinstance(condition, Variable) and isinstance(x, Variable) and isinstance(chosen, np.ndarray)):
        return None
    node = builder.nodes[condition.node]
    is_false = isinstance(node.operator, Select) and (node.operator.index < 0).all() and node.inputs == (x.node,)
    return builder.broadcast(x, np.broadcast_shapes(condition.shape, chosen.shape, x.shape)) if is_false else None


@recognises("Cast")
def truth_value(builder: Builder, call: Call) -> Variable | None:
    x = call.variable()
    if call.attribute("to") != TensorProto.BOOL:
        return None
    return x if isinstance(builder.nodes[x.node].operator, UnitStep) else _differs(builder, x, np.zeros(()))


@imports("Where")
def where(builder: Builder, call: Call) -> Variable:
    """`otherwise + condition * (chosen - otherwise)`. So both sides must be finite, also where they are not chosen."""
    condition, chosen, otherwise = _operands(call)
    if any(side.dtype.kind in "iu" for side in call.arguments[1:] if isinstance(side, np.ndarray)):
        raise call.unsupported("of integers")
    if not isinstance(condition, Variable):
        return _sum(builder, _masked(builder, chosen, condition != 0), _masked(builder, otherwise, condition == 0))
    if not all(np.isfinite(side).all() for side in (chosen, otherwise) if not isinstance(side, Variable)):
        raise call.unsupported("with a constant that is not finite, on a condition that depends on the input")
    if not isinstance(chosen, Variable) and not isinstance(otherwise, Variable):
        truth = Variable(condition.node, condition.shape)
        if (chosen - otherwise + otherwise == chosen).all():  # an output's limits are read off this Scale
            return builder.scale(truth, chosen - otherwise, otherwise)
        return plus(builder, builder.scale(truth, chosen), builder.scale(_negated(builder, truth), otherwise))
    return _sum(builder, times(builder, condition, _sum(builder, chosen, otherwise, -1.0)), otherwise)


def _masked(builder: Builder, value: Value, mask: np.ndarray) -> Value:
    """Zero outside the mask."""
    if isinstance(value, Variable):
        return builder.select(np.where(mask, value.entries, -1), value)
    return np.where(mask, value, 0.0)
