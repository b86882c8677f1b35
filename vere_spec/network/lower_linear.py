"""Rules for ONNX's arithmetic: matrix products, sums, and products with constants."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from vere_spec.network.builder import Activation, Builder, Call
from vere_spec.operators import Add, Conv, Dense, Scale, Slot


def gemm(builder: Builder, call: Call) -> Activation:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    flips = bool(call.attribute("transA", 0)), bool(call.attribute("transB", 0))
    if not alpha:
        raise call.unsupported("with alpha 0")
    product = _product(builder, call, flips, alpha)
    if len(call.arguments) < 3 or call.arguments[2] is None:
        return product
    if isinstance(call.arguments[2], Activation):
        return plus(builder, product, builder.scale(call.arguments[2], beta))
    return _add_constant(builder, product, call, 2, beta, exclusive=True)


def matmul(builder: Builder, call: Call) -> Activation:
    return _product(builder, call, (False, False), 1.0)


def _product(builder: Builder, call: Call, flips: tuple[bool, bool], scale: float) -> Activation:
    """`scale * A @ B` for one constant and one activation, each transposed first if flipped."""
    side = 1 if isinstance(call.arguments[0], Activation) else 0
    x, weight = call.activation(1 - side), call.constant(side)
    if math.prod(weight.shape[:-2]) != 1:
        raise call.unsupported("with a stack of weight matrices")
    rank, transposed = weight.ndim, weight.ndim > 1 and flips[side] != (side == 1)
    weight = weight.reshape(-1, weight.shape[-1])
    weight = np.ascontiguousarray(scale * (weight.T if transposed else weight))
    by_columns = side == 0 and len(x.shape) > 1
    if flips[1 - side] != by_columns:
        x = builder.swap_last_axes(x)
    y = _rows_times(builder, x, weight, call.slot(side, transposed, scale), scale)
    if rank == 1:
        return y.reshaped(*y.shape[:-1])
    y = builder.swap_last_axes(y) if by_columns else y
    return y.reshaped(*(1,) * (rank - max(2, len(y.shape))), *y.shape)


def _rows_times(builder: Builder, x: Activation, weight: np.ndarray, slot: Slot | None, factor: float) -> Activation:
    """Apply `weight` [outputs, inputs] along the last axis of `x`."""
    (outputs, inputs), rows = weight.shape, math.prod(x.shape[:-1])
    bias, roundings = np.zeros(outputs), inputs + (factor != 1)
    if rows == 1:
        y = builder.add(Dense(weight, bias, weight_slot=slot, factor=factor, roundings=roundings), x, shape=(outputs,))
    else:
        conv = Conv(
            weight[:, None, None], bias, (1, rows, inputs), weight_slot=slot, factor=factor, roundings=roundings
        )
        y = builder.swap_last_axes(builder.add(conv, x, shape=(outputs, rows)))
    return y.reshaped(*x.shape[:-1], outputs)


def add(builder: Builder, call: Call) -> Activation:
    """Add and Sub."""
    sign = -1.0 if call.proto.op_type == "Sub" else 1.0
    left, right = call.arguments
    if not isinstance(left, Activation):
        if sign < 0:
            return builder.scale(call.activation(1), sign, call.constant(0))
        return _add_constant(builder, call.activation(1), call, 0, sign, _is_sole_use(builder, call, 1))
    if not isinstance(right, Activation):
        return _add_constant(builder, left, call, 1, sign, _is_sole_use(builder, call, 0))
    return plus(builder, left, builder.scale(right, sign, roundings=0))


def add_all(builder: Builder, call: Call) -> Activation:
    """Sum and Mean."""
    total = reduce(partial(plus, builder), (value for value in call.arguments if isinstance(value, Activation)))
    for constant in (value for value in call.arguments if isinstance(value, np.ndarray)):
        total = builder.scale(total, shift=constant)
    return builder.scale(total, 1 / len(call.arguments) if call.proto.op_type == "Mean" else 1.0, roundings=2)


def plus(builder: Builder, left: Activation, right: Activation) -> Activation:
    shape = np.broadcast_shapes(left.shape, right.shape)
    return builder.add(Add(roundings=1), builder.broadcast(left, shape), builder.broadcast(right, shape))


def _is_sole_use(builder: Builder, call: Call, position: int) -> bool:
    name = call.proto.input[position]
    return builder.uses[name] == 1 and builder.nodes[call.activation(position).node].name == name


def _add_constant(
    builder: Builder, x: Activation, call: Call, position: int, scale: float, exclusive: bool
) -> Activation:
    """`x + scale * constant`. Where nothing else reads `x`, the constant becomes the bias of the layer before."""
    constant, node = scale * call.constant(position), builder.nodes[x.node]
    layer, shape = node.operator, np.broadcast_shapes(x.shape, constant.shape)
    if exclusive and isinstance(layer, Dense | Conv) and not layer.bias_slot and not layer.bias.any():
        spread = np.broadcast_to(np.arange(constant.size).reshape(constant.shape), shape).ravel()
        if np.array_equal(spread, np.arange(len(layer.bias)).repeat(x.size // len(layer.bias))):
            slot, roundings = call.slot(position, scale=scale), layer.roundings + 2
            layer = replace(layer, bias=constant.ravel(), bias_slot=slot, roundings=roundings)
            builder.nodes[x.node] = replace(node, operator=layer, name=builder.name)
            return x.reshaped(*shape)
    return builder.scale(x, shift=constant, roundings=2)


def multiply(builder: Builder, call: Call) -> Activation:
    """A runtime may turn `x * (1 / c)` into `x / c`, which lacks the rounding that is in our constant."""
    side = 1 if isinstance(call.arguments[0], Activation) else 0
    roundings = 1 + (call.proto.input[side] in builder.quotients)
    return builder.scale(call.activation(1 - side), call.constant(side), roundings=roundings)


def divide(builder: Builder, call: Call) -> Activation:
    divisor = call.constant(1)
    if not divisor.all():
        raise call.unsupported("by zero")
    return builder.scale(call.activation(), 1 / divisor, roundings=2)


def negate(builder: Builder, call: Call) -> Activation:
    return builder.scale(call.activation(), -1.0, roundings=0)


def batch_normalization(builder: Builder, call: Call) -> Activation:
    """Two steps, so that the magnitude covers `mean * factor` however the runtime folds it."""
    x = call.activation()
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
