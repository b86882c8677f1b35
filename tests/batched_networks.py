"""Small ONNX models that between them use every operator of the batched engine."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from vere_spec.network.model import Model
from vere_spec.spec.region import Condition, Region


class Graph:
    def __init__(self, shape, seed=0):
        self.shape, self.rng = shape, np.random.default_rng(seed)
        self.nodes, self.constants = [], []

    def __call__(self, operator, *arguments, **attributes):
        names = [a if isinstance(a, str) else self.constant(a) for a in arguments]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values):
        values = np.asarray(values)
        stored = values.astype(np.float32) if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(stored, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def random(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if len(shape) > 1 else 4)

    def dense(self, x, inputs, outputs):
        return self("Gemm", x, self.random(outputs, inputs), self.random(outputs), transB=1)

    def load(self, folder):
        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [source], [result], self.constants)
        proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(onnx.shape_inference.infer_shapes(proto), folder / "model.onnx")
        return Model.load(folder / "model.onnx")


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


def region(lower, upper, rows, offsets, clauses=None, on_inputs=None, normals=None, limits=()):
    """By default the bad case is that all the atoms `rows @ y + offsets <= 0` hold."""
    lower, upper, rows, offsets, limits = (np.array(part, float) for part in (lower, upper, rows, offsets, limits))
    clauses = tuple(map(np.array, clauses or [range(len(rows))]))
    condition = Condition(rows, None if on_inputs is None else np.array(on_inputs, float), offsets, clauses)
    return Region(lower, upper, np.zeros((0, len(lower))) if normals is None else np.array(normals), limits, condition)
