"""Rows of `STEPS` for step functions, comparisons and Where."""

from functools import partial

from onnx import TensorProto, helper

from vere_spec.operators.logic import COMPARISONS


def other(g, x):
    """A constant, or another activation of the same shape."""
    if g.pick(True, False):
        return g.weights(*g.like(x))
    return g.reshape(g.node("MatMul", g.reshape(x, 1, x.size), g.weights(x.size, x.size)), *x.shape)


def truth(g, x, kind=None):
    return g.node(kind or g.pick("Greater", "Less"), *[x, other(g, x)][:: g.pick(1, -1)])


def as_number(g, truths):
    return g.node("Cast", truths, to=helper.np_dtype_to_tensor_dtype(g.dtype))


def comparison(kind, g, x):
    return as_number(g, truth(g, x, kind))


def equal(g, x):
    """Whole numbers tie, and others almost never do."""
    return as_number(g, g.node("Equal", g.pick(x, *[g.node("Floor", x)] * 2), g.constant(g.pick(0, 1))))


def connective(kind, g, x):
    second = truth(g, x) if g.pick(True, True, False) else g.constant(g.rng.random(g.like(x)) < 0.5, bool)
    return as_number(g, g.node(kind, truth(g, x), second))


def negation(g, x):
    truths = g.pick(truth(g, x), g.node("Floor", x))
    return as_number(g, g.node("Not", g.node("Cast", truths, to=TensorProto.BOOL)))


def where(g, x):
    if (form := g.pick("activation", "activation", "constants", "mask")) == "constants":
        return g.node("Where", truth(g, x), g.weights(*g.like(x)), g.weights())
    condition = g.constant(g.rng.random(g.like(x)) < 0.5, bool) if form == "mask" else truth(g, x)
    return g.node("Where", condition, *[x, other(g, x)][:: g.pick(1, -1)])


STEPS = {
    "Equal": equal,
    "Not": negation,
    "Where": where,
    **{kind: partial(comparison, kind) for kind in COMPARISONS},
    **{kind: partial(connective, kind) for kind in ("And", "Or", "Xor")},
    **{kind: lambda g, x, kind=kind: g.node(kind, x) for kind in ("Ceil", "Floor", "Round", "Sign")},
}
