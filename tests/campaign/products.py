"""Rows of `STEPS` for products, powers and the layers that are built from them. Each stays inside its domain."""

import math
from functools import partial


def mixed(g, x, *shape):
    """Some other activation of this shape, between -1 and 1."""
    sums = g.node("MatMul", g.reshape(x, 1, x.size), g.weights(x.size, math.prod(shape)))
    return g.reshape(g.node("Tanh", sums), *shape)


def positive(g, x):
    return g.node("Add", g.node("Sigmoid", x), g.constant(g.pick(0.3, 1.0)))


def product(g, x):
    other = mixed(g, x, *g.pick(g.like(x), (2, *[1] * len(x.shape))))
    return g.node("Mul", *[g.node("Tanh", x), other][:: g.pick(1, -1)])


def square(g, x):
    x = g.node("Tanh", x)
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


def power(g, x):
    exponent = g.pick(0, 1, 2, 3, 4, -2, 0.5, 1.5, -0.5)
    return g.node("Pow", g.node("Tanh", x) if exponent in range(5) else positive(g, x), g.constant(exponent))


def of_positive(kind, g, x):
    return g.node(kind, positive(g, x))


STEPS = {
    "Div": quotient,
    "Gemm, activations": gemm,
    "MatMul, activations": matrix_product,
    "Mul": product,
    "Mul, square": square,
    "Pow": power,
    **{kind: partial(of_positive, kind) for kind in ("Exp", "Log", "Reciprocal", "Sqrt")},
}
