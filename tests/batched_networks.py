"""Small ONNX models that between them use every operator of the batched engine."""

import numpy as np
from models import Graph


def chain(activation, last=None, inputs=4, **attributes):
    def build(seed):
        g = Graph([1, inputs], seed)
        hidden = g(activation, g.dense("x", inputs, 6), **attributes)
        y = g.dense(g(activation, g.dense(hidden, 6, 5), **attributes), 5, 3)
        if last:
            g(last, y)
        return g

    return build


def convolution(seed):
    g = Graph([1, 2, 4, 3], seed)
    x = g("Conv", "x", g.random(4, 1, 2, 2), g.random(4), group=2, dilations=[2, 1], pads=[1, 0, 0, 2], strides=[2, 2])
    x = g("Conv", g("Relu", x), g.random(2, 4, 2, 1), g.random(2), pads=[0, 1, 0, 0])
    g.dense(g("Flatten", g("Relu", x)), 6, 3)
    return g


def residual(seed):
    """One affine value feeds an activation and a sum, and the input reaches the output directly."""
    g = Graph([1, 4], seed)
    first = g.dense(g("Add", g("Mul", "x", g.random(4)), g.random(4)), 4, 5)
    both = g("Relu", g("Add", first, g.dense(g("Relu", first), 5, 5)))
    g.dense(g("Concat", both, g("Gather", "x", np.array([3, 0, 0]), axis=1), axis=1), 8, 3)
    return g


def pooling(operator):
    def build(seed):
        g = Graph([1, 1, 2, 3], seed)
        x = g("Relu", g("Conv", "x", g.random(2, 1, 1, 1), g.random(2)))
        g.dense(g("Flatten", g(operator, x, kernel_shape=[1, 3], strides=[1, 2], pads=[0, 0, 0, 2])), 8, 3)
        return g

    return build


def affine(seed):
    g = Graph([1, 4], seed)
    g.dense("x", 4, 3)
    return g


BUILDERS = {
    "affine": affine,
    "relu": chain("Relu"),
    "many inputs": chain("Relu", inputs=30),
    "final relu": chain("Relu", "Relu"),
    "leaky": chain("LeakyRelu", alpha=0.2),
    "sigmoid": chain("Sigmoid"),
    "tanh": chain("Tanh"),
    "final sigmoid, many inputs": chain("Relu", "Sigmoid", inputs=30),
    "softmax": chain("Relu", "Softmax"),
    "convolution": convolution,
    "residual": residual,
    "max pool": pooling("MaxPool"),
    "average pool": pooling("AveragePool"),
}
