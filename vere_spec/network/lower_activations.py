"""Rules for ONNX's activations. The piecewise-linear ones are all written with Relu and Max."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from vere_spec.network.builder import Activation, Builder, Call
from vere_spec.network.lower_linear import plus
from vere_spec.network.lower_windows import largest
from vere_spec.operators import Relu, Softmax


def relu(builder: Builder, call: Call) -> Activation:
    return _clamp(builder, call.activation(), 0.0, 1.0)


def leaky_relu(builder: Builder, call: Call) -> Activation:
    """LeakyRelu and PRelu."""
    is_learnt = call.proto.op_type == "PRelu"
    leak = call.constant(1) if is_learnt else np.array(call.attribute("alpha", float(np.float32(0.01))))
    if not is_learnt and 0 < abs(leak) < builder.tiny:
        raise call.unsupported(f"with alpha {leak:g}, which its type cannot hold")
    return _leaky(builder, call.activation(), leak)


def absolute(builder: Builder, call: Call) -> Activation:
    return _leaky(builder, call.activation(), np.array(-1.0))


def _leaky(builder: Builder, x: Activation, leak: np.ndarray) -> Activation:
    """Slopes that `Relu` cannot take are written as leak * x + (1 - leak) * relu(x)."""
    first = float(leak.flat[0])
    if (leak == first).all() and (first == 0 or builder.tiny <= first <= 1):
        return builder.add(Relu(first), builder.broadcast(x, np.broadcast_shapes(x.shape, leak.shape)))
    return plus(builder, builder.scale(x, leak), builder.scale(builder.add(Relu(), x), 1 - leak))


def _clamp(builder: Builder, x: Activation, limit: Any, sign: float) -> Activation:
    """max(x, low) is low + relu(x - low), and for a `sign` of -1, min(x, high) is high - relu(high - x)."""
    (lower, upper), pick = builder.nodes[x.node].limits, max if sign > 0 else min
    y = builder.scale(builder.add(Relu(), builder.scale(x, sign, -sign * limit)), sign, limit)
    limits = pick(lower, float(np.min(limit))), pick(upper, float(np.max(limit)))
    builder.nodes[y.node] = replace(builder.nodes[y.node], limits=limits)
    return y


def clip(builder: Builder, call: Call) -> Activation:
    """A limit at the end of its type's range is how exporters write that there is none."""
    x = call.activation()
    for position, name, sign in ((1, "min", 1.0), (2, "max", -1.0)):
        limit = call.optional(position)
        limit = np.array(call.attribute(name, -sign * math.inf), np.float32) if limit is None else limit
        if -sign * limit.item() < float(np.finfo(limit.dtype).max):
            x = _clamp(builder, x, limit.item(), sign)
    return x


def hard_sigmoid(builder: Builder, call: Call) -> Activation:
    slope, offset = call.attribute("alpha", float(np.float32(0.2))), call.attribute("beta", 0.5)
    line = builder.scale(call.activation(), slope, offset, roundings=3)
    return _clamp(builder, _clamp(builder, line, 0.0, 1.0), 1.0, -1.0)


def extreme(builder: Builder, call: Call) -> Activation:
    """Max and Min."""
    sign = 1.0 if call.proto.op_type == "Max" else -1.0
    x, *others = (value for value in call.arguments if isinstance(value, Activation))
    if others:
        x = builder.stack(x, *others)
        x = largest(builder, x, np.arange(x.size).reshape(x.shape), sign)
    for limit in (value for value in call.arguments if isinstance(value, np.ndarray)):
        x = _clamp(builder, x, limit.astype(np.float64), sign)
    return x


def softmax(builder: Builder, call: Call) -> Activation:
    x = call.activation()
    axis = call.attribute("axis", -1 if builder.opset >= 13 else 1)
    if (x.shape[axis] if builder.opset >= 13 else math.prod(x.shape[axis:])) != x.size:
        raise call.unsupported("over part of a tensor")
    return builder.add(Softmax(), x)
