"""Sums, and products with constants, entry by entry."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np
from onnx import helper

from vere_spec.operators.base import Affine, Assembler, Weighted
from vere_spec.operators.power import Power
from vere_spec.operators.product import contract
from vere_spec.operators.table import FLOAT_TYPES, Call, Variable, imports

if TYPE_CHECKING:
    from vere_spec.operators.builder import Builder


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

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        return before[0] + self.roundings

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.diagonal(self.weight, self.bias, *sources)


@dataclass(frozen=True, eq=False)
class Add(Affine):
    def forward(self, *x: np.ndarray) -> np.ndarray:
        return x[0] + x[1]

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return gradient, gradient

    def entry_roundings(self, most: int, before: list[np.ndarray], is_zero: np.ndarray) -> np.ndarray:
        return before[0] + before[1] + self.roundings

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.total(*sources)


@imports("Add", "Sub")
def add(builder: Builder, call: Call) -> Variable:
    sign = -1.0 if call.proto.op_type == "Sub" else 1.0
    left, right = call.arguments
    if not isinstance(left, Variable):
        if sign < 0:
            return builder.scale(call.variable(1), sign, call.constant(0))
        return add_constant(builder, call.variable(1), call, 0, sign, _is_sole_use(builder, call, 1))
    if not isinstance(right, Variable):
        return add_constant(builder, left, call, 1, sign, _is_sole_use(builder, call, 0))
    return plus(builder, left, builder.scale(right, sign, roundings=0))


@imports("Sum", "Mean")
def add_all(builder: Builder, call: Call) -> Variable:
    total = reduce(partial(plus, builder), (value for value in call.arguments if isinstance(value, Variable)))
    for constant in (value for value in call.arguments if isinstance(value, np.ndarray)):
        total = builder.scale(total, shift=constant)
    return builder.scale(total, 1 / len(call.arguments) if call.proto.op_type == "Mean" else 1.0, roundings=2)


def plus(builder: Builder, left: Variable, right: Variable) -> Variable:
    shape = np.broadcast_shapes(left.shape, right.shape)
    return builder.add(Add(roundings=1), builder.broadcast(left, shape), builder.broadcast(right, shape))


def _is_sole_use(builder: Builder, call: Call, position: int) -> bool:
    name = call.proto.input[position]
    return builder.uses[name] == 1 and builder.nodes[call.variable(position).node].name == name


def add_constant(builder: Builder, x: Variable, call: Call, position: int, scale: float, exclusive: bool) -> Variable:
    """`x + scale * constant`. Where nothing else reads `x`, the constant becomes the bias of the layer before."""
    constant, node = scale * call.constant(position), builder.nodes[x.node]
    layer, shape = node.operator, np.broadcast_shapes(x.shape, constant.shape)
    can_fold = exclusive and not isinstance(layer, Scale)
    if can_fold and isinstance(layer, Weighted) and not layer.bias_slot and not layer.bias.any():
        spread = np.broadcast_to(np.arange(constant.size).reshape(constant.shape), shape).ravel()
        if np.array_equal(spread, np.arange(len(layer.bias)).repeat(x.size // len(layer.bias))):
            slot, roundings = call.slot(position, scale=scale), layer.roundings + 2
            layer = replace(layer, bias=constant.ravel(), bias_slot=slot, roundings=roundings)
            builder.nodes[x.node] = replace(node, operator=layer, name=builder.name)
            return x.reshaped(*shape)
    return builder.scale(x, shift=constant, roundings=2)


@imports("Mul")
def multiply(builder: Builder, call: Call) -> Variable:
    """A runtime may turn `x * (1 / c)` into `x / c`, which lacks the rounding that is in our constant."""
    if all(isinstance(value, Variable) for value in call.arguments):
        return times(builder, call.variable(0), call.variable(1))
    side = 1 if isinstance(call.arguments[0], Variable) else 0
    roundings = 1 + (call.proto.input[side] in builder.quotients)
    return builder.scale(call.variable(1 - side), call.constant(side), roundings=roundings)


def times(builder: Builder, left: Variable, right: Variable) -> Variable:
    if left == right:
        return builder.add(Power(2), left)
    return contract(builder, left, right, left.entries[..., None], right.entries[..., None])


@imports("Div")
def divide(builder: Builder, call: Call) -> Variable:
    if isinstance(call.arguments[1], Variable):
        reciprocal = builder.add(Power(-1), call.variable(1))
        if isinstance(call.arguments[0], Variable):
            return times(builder, call.variable(), reciprocal)
        return builder.scale(reciprocal, call.constant(0))
    divisor = call.constant(1)
    if not divisor.all():
        raise call.unsupported("by zero")
    return builder.scale(call.variable(), 1 / divisor, roundings=2)


@imports("Neg")
def negate(builder: Builder, call: Call) -> Variable:
    return builder.scale(call.variable(), -1.0, roundings=0)


@imports("Cast")
def cast(builder: Builder, call: Call) -> Variable:
    x, target = call.variable(), helper.tensor_dtype_to_np_dtype(call.attribute("to"))
    if target not in FLOAT_TYPES:
        raise call.unsupported(f"to {target}")
    builder.types.add(target)
    if all(kind.itemsize <= target.itemsize for kind in builder.types):
        return x
    return builder.add(Scale(np.ones(x.size), np.zeros(x.size), roundings=1), x)


@imports("BatchNormalization")
def batch_normalization(builder: Builder, call: Call) -> Variable:
    """Two steps, so that the magnitude covers `mean * factor` however the runtime folds it."""
    x = call.variable()
    gamma, beta, mean, variance = (call.constant(i).reshape(-1, *(1,) * (len(x.shape) - 2)) for i in range(1, 5))
    epsilon = call.attribute("epsilon", float(np.float32(1e-5)))
    if call.attribute("training_mode", 0) or not call.attribute("spatial", 1) or len(call.proto.output) > 1:
        raise call.unsupported("in training mode")
    if not ((variance >= 0) & (variance + epsilon > 0)).all() or epsilon < 0:
        raise call.unsupported("with a variance that is not positive")
    roundings = 10 + int(builder.tiny / (variance + epsilon).min())  # a subnormal variance is held less precisely
    parts = (gamma / np.sqrt(variance + epsilon), beta, 1 / np.sqrt(variance + epsilon))
    weight, bias, factor = (np.broadcast_to(part, x.shape).ravel() for part in parts)
    return builder.add(Scale(weight, bias, factor=factor, roundings=roundings), builder.scale(x, shift=-mean))
