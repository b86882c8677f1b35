"""Rows of `STEPS` for smooth activations, as single nodes and in the ways that exporters write them out."""

import math
from functools import partial


def either_way(g, kind, *operands):
    """Of tensors and numbers."""
    return g.node(kind, *(g.constant(v) if isinstance(v, float) else v for v in operands[:: g.pick(1, -1)]))


def gelu_of(g, x, gate):
    """`x * (1 + gate) / 2`, with the half in any place."""
    times, gate = partial(either_way, g, "Mul"), either_way(g, "Add", gate, 1.0)
    if (place := g.pick("x", "gate", "product")) == "product":
        return times(times(x, gate), 0.5)
    return times(times(x, 0.5), gate) if place == "x" else times(x, times(gate, 0.5))


def erf_gelu(g, x):
    """onnxruntime takes 1.41421 for the root of two."""
    root = g.pick(math.sqrt(2), 1.41421)
    inner = g.node("Div", x, g.constant(root)) if g.pick(True, True, False) else either_way(g, "Mul", x, 1 / root)
    return gelu_of(g, x, g.node("Erf", inner))


def tanh_gelu(g, x):
    times, rate = partial(either_way, g, "Mul"), g.pick(math.sqrt(2 / math.pi), 0.79789)
    if (form := g.pick("power", "products", "nested")) == "nested":
        inner = times(times(x, rate), either_way(g, "Add", times(times(x, 0.044715), x), 1.0))
    else:
        cube = g.node("Pow", x, g.constant(3)) if form == "power" else times(times(x, x), x)
        inner = times(either_way(g, "Add", x, times(cube, 0.044715)), rate)
    return gelu_of(g, x, g.node("Tanh", inner))


def silu(g, x):
    return either_way(g, "Mul", x, g.node("Sigmoid", either_way(g, "Mul", x, 1.702) if g.pick(True, False) else x))


def torch_softplus(g, x):
    beta = g.pick(1.0, 1.0, 0.3, 10.0)
    scaled = x if beta == 1 else either_way(g, "Mul", x, beta)
    below = g.node("Softplus", scaled)
    below = below if beta == 1 else g.node("Div", below, g.constant(beta))
    return g.node("Where", g.node("Greater", scaled, g.constant(20)), x, below)


def node(kind, *settings):
    return lambda g, x: g.node(kind, x, **g.pick({}, *settings))


WRITTEN_OUT = {
    "Gelu, with Erf": erf_gelu,
    "Gelu, with Tanh": tanh_gelu,
    "HardSwish, written out": lambda g, x: either_way(g, "Mul", x, node("HardSigmoid", {"alpha": 1 / 6})(g, x)),
    "Mish, written out": lambda g, x: either_way(g, "Mul", x, g.node("Tanh", g.node("Softplus", x))),
    "SiLU": silu,
    "Softplus, of torch": torch_softplus,
}

STEPS = WRITTEN_OUT | {
    "Celu": node("Celu", {"alpha": 0.3}, {"alpha": 2.5}),
    "Gelu": node("Gelu"),
    "Gelu, approximate": lambda g, x: g.node("Gelu", x, approximate="tanh"),
    "Selu": node("Selu", {"alpha": 0.7, "gamma": 3.0}),
    "Swish": node("Swish", {"alpha": 1.702}),
    **{kind: node(kind) for kind in ("Cos", "Erf", "HardSwish", "Mish", "Sin", "Softplus", "Softsign")},
}
