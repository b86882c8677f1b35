"""Rows of `STEPS` for products, powers and the layers that are built from them.

Only in a badly scaled graph may they overflow, or leave their domain.
"""

import math
from functools import partial

import numpy as np


def bounded(g, x):
    return x if g.decades and g.pick(True, False) else g.node("Tanh", x)


def mixed(g, x, *shape):
    """Some other activation of this shape."""
    sums = g.node("MatMul", g.reshape(x, 1, x.size), g.weights(x.size, math.prod(shape)))
    return g.reshape(bounded(g, sums), *shape)


def positive(g, x):
    if g.decades and g.pick(True, False):
        return g.pick(x, g.node("Abs", x), g.node("Relu", x))
    return g.node("Add", g.node("Sigmoid", x), g.constant(g.pick(0.3, 1.0)))


def product(g, x):
    other = mixed(g, x, *g.pick(g.like(x), (2, *[1] * len(x.shape))))
    return g.node("Mul", *[bounded(g, x), other][:: g.pick(1, -1)])


def square(g, x):
    x = bounded(g, x)
    return g.node("Mul", x, x)


def quotient(g, x):
    divisor = positive(g, mixed(g, x, *g.like(x)))
    return g.node("Div", g.pick(x, x, g.weights(*x.shape)), g.pick(divisor, g.node("Neg", divisor)))


def matrix_product(g, x):
    shapes = g.pick(((2, 3), (3, 2)), ((2, 1, 2, 3), (2, 3, 1)), ((3,), (2, 3, 2)), ((2, 3), (3,)), ((2, 1), (1, 2)))
    left, right = (mixed(g, x, *shape) for shape in shapes)
    return g.node("MatMul", g.pick(left, g.node("Mul", left, g.constant(g.values()))), right)


def gemm(g, x):
    flips = g.integers(0, 1, 2)
    sides = (mixed(g, x, *shape[:: 1 - 2 * flip]) for shape, flip in zip(((2, 3), (3, 4)), flips, strict=True))
    return g.node("Gemm", *sides, g.weights(4), transA=flips[0], transB=flips[1], alpha=g.pick(1.0, -0.3))


def einsum(g, x):
    equation, *shapes = g.pick(
        ("bt,btd->bd", (2, 3), (2, 3, 2)),
        ("...ik, ...jk -> ...ji", (2, 2, 3), (1, 3)),
        ("iab,baj->ji", (2, 2, 3), (3, 2, 2)),
        ("i,j->ij", (2,), (3,)),
    )
    right = g.pick(mixed(g, x, *shapes[1]), g.weights(*shapes[1]))
    return g.node("Einsum", mixed(g, x, *shapes[0]), right, equation=equation)


def power(g, x):
    exponent = g.pick(0, 1, 2, 3, 4, -2, 0.5, 1.5, -0.5)
    return g.node("Pow", bounded(g, x) if exponent in range(5) else positive(g, x), g.constant(exponent))


def of_positive(kind, g, x):
    return g.node(kind, positive(g, x))


def axis(g, x):
    return int(g.rng.integers(len(x.shape))) - g.pick(0, len(x.shape) * (g.opset >= 11))


def along_an_axis(kind, g, x):
    x = g.pick(x, x, mixed(g, x, 3, 11))
    return g.node(kind, x, axis=axis(g, x))


def mask(g, rows, columns):
    low = g.pick(-np.inf, np.finfo(g.dtype).min, -1e4, -1e4 if g.dtype == np.float16 else -1e9)
    return g.constant(np.where(np.tri(rows, columns), g.values(rows, columns), low))


def masked_softmax(g, x):
    return g.node("Softmax", g.node("Add", mixed(g, x, 1, 3, 3), mask(g, 3, 3)), axis=2)


def without_nan(g, x):
    weights = masked_softmax(g, x)
    return g.node("Where", g.node("IsNaN", weights), g.constant(0), g.pick(weights, g.node("Neg", weights)))


def reduced(kind, g, x):
    x = g.reshape(bounded(g, x), 1, *x.shape)
    return g.since(18, kind, x, axes=[axis(g, x)])


def spread(g, x, *shape):
    """Its variance is well above zero along the last axis."""
    return g.node("Add", mixed(g, x, *shape), g.constant(3 * np.arange(shape[-1])))


def layer_norm(kind, g, x):
    x, start = spread(g, x, 1, 2, 4), g.pick(-1, -1, 1)
    parameters = [g.weights(*x.shape[start:]) for _ in range(g.pick(1, 2) if kind == "LayerNormalization" else 1)]
    return g.node(kind, x, *parameters, axis=start, **g.pick({}, {"epsilon": 0.1}))


def group_norm(kind, g, x):
    attributes = {"num_groups": g.pick(1, 2)} if kind == "GroupNormalization" else {}
    return g.node(kind, spread(g, x, g.pick(1, 2), 4, 3), g.weights(4), g.weights(4), **attributes)


def written_out(g, x, exponent=2):
    """A layer normalisation of the last axis, in the nodes that onnxruntime fuses."""
    centred = g.node("Sub", x, g.since(18, "ReduceMean", x, axes=[len(x.shape) - 1]))
    variance = g.since(18, "ReduceMean", g.node("Pow", centred, g.constant(exponent)), axes=[len(x.shape) - 1])
    y = g.node("Div", centred, g.node("Sqrt", g.node("Add", variance, g.constant(1e-3))))
    return g.node("Add", g.node("Mul", y, g.weights(x.shape[-1])), g.weights(x.shape[-1]))


def attention(g, x):
    heads, shared, keys = 2, g.pick(1, 2), g.pick(2, 3)
    shapes = (heads, 2, 2), (shared, keys, 2), (shared, keys, 3)
    attributes = {"is_causal": g.pick(0, 1), **g.pick({}, {"scale": 0.3})}
    if g.pick(True, False):
        shapes = [(length, count * size) for count, length, size in shapes]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    masks = g.pick([], [mask(g, 2, keys)], [g.constant(np.tri(2, keys, 1), bool)])
    return g.node("Attention", *(mixed(g, x, 1, *shape) for shape in shapes), *masks, **attributes)


def recurrent(kind, g, x):
    direction, batch, gates = g.pick("forward", "reverse", "bidirectional"), g.pick(1, 2), GATES[kind]
    sides, states = 1 + (direction == "bidirectional"), 1 + (kind == "LSTM")
    inputs = [mixed(g, x, 2, batch, 3), g.weights(sides, 2 * gates, 3), g.weights(sides, 2 * gates, 2)]
    inputs += [g.pick(None, g.weights(sides, 4 * gates)), g.pick(None, g.constant([2] * batch, np.int32))]
    inputs += [g.pick(None, g.weights(sides, batch, 2), mixed(g, x, sides, batch, 2)) for _ in range(states)]
    attributes = {"GRU": {"linear_before_reset": g.pick(0, 1)}, "RNN": g.pick({}, {"activations": ["Relu"] * sides})}
    outputs = g.node(kind, *inputs, outputs=1 + states, hidden_size=2, direction=direction, **attributes.get(kind, {}))
    return g.pick(*outputs)


def _each(form, *kinds):
    return {kind: partial(form, kind) for kind in kinds}


GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}

STEPS = {
    "Attention": attention,
    "IsNaN": without_nan,
    "LayerNormalization, written out": lambda g, x: written_out(g, spread(g, x, 2, 4)),
    "LogSoftmax": partial(along_an_axis, "LogSoftmax"),
    "MatMul, a stack of weights": lambda g, x: g.node("MatMul", mixed(g, x, 2, 1, 3), g.weights(2, 3, 2)),
    "Softmax, any axis": partial(along_an_axis, "Softmax"),
    "Softmax, masked": masked_softmax,
    "Div": quotient,
    "Einsum": einsum,
    "Gemm, activations": gemm,
    "MatMul, activations": matrix_product,
    "Mul": product,
    "Mul, square": square,
    "Pow": power,
    **_each(group_norm, "GroupNormalization", "InstanceNormalization"),
    **_each(layer_norm, "LayerNormalization", "RMSNormalization"),
    **_each(of_positive, "Exp", "Log", "Reciprocal", "Sqrt"),
    **_each(recurrent, *GATES),
    **_each(reduced, "ReduceL2", "ReduceLogSumExp", "ReduceSumSquare"),
}
