"""Writing small ONNX models and data files, and reading the results back without vere-spec."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from vere_spec.network.model import Model
from vere_spec.operators import Activation, Curve

SLIDES = [([[1, -2], [2, -1]], [0, 0]), ([[1, -1], [-1, 1]], [0, 0])]


class Graph:
    """Calling it adds a node and returns the name of its result. The input is "x", and the last node the output."""

    def __init__(self, shape, seed=0, dtype=np.float32):
        self.shape, self.dtype, self.rng = shape, np.dtype(dtype), np.random.default_rng(seed)
        self.nodes, self.constants = [], []

    def __call__(self, operator, *arguments, **attributes):
        names = [a if isinstance(a, str) else self.constant(a) for a in arguments]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values):
        values = np.asarray(values)
        stored = values.astype(self.dtype) if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(stored, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def random(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if len(shape) > 1 else 4)

    def dense(self, x, inputs, outputs):
        return self("Gemm", x, self.random(outputs, inputs), self.random(outputs), transB=1)

    def save(self, path, **saving):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        source = helper.make_tensor_value_info("x", kind, self.shape)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], kind, None)
        graph = helper.make_graph(self.nodes, "test", [source], [result], self.constants)
        proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(onnx.shape_inference.infer_shapes(proto), path, **saving)
        return path

    def load(self, folder):
        return Model.load(self.save(folder / "model.onnx"))


def random_layers(rng, *sizes):
    return [(rng.normal(size=(b, a)), 0.3 * rng.normal(size=b)) for a, b in pairwise(sizes)]


def save_graph(path, steps, shape, dtype=np.float32):
    """A chain of steps, each an operator's name, its constants and its attributes. The batch's size is open."""
    g, value = Graph(["n", *shape], dtype=dtype), "x"
    for operator, constants, attributes in steps:
        value = g(operator, value, *(np.array(constant, float) for constant in constants), **attributes)
    return g.save(path)


def save_dense(path, layers, hidden="Relu", last=None, dtype=np.float32):
    steps = [step for layer in layers for step in (("Gemm", layer, {"transB": 1}), (hidden, [], {}))]
    return save_graph(path, steps[:-1] + [(last, [], {})] * bool(last), [len(layers[0][0][0])], dtype)


class Square(Curve):
    """An activation that the package does not know, and that is not monotone."""

    allowance = 1

    def __call__(self, x):
        return x * x / 4

    def derivative(self, x):
        return x / 2

    def touching(self, slope, lower, upper):
        return (2 * slope,)


def with_squares(network):
    """`network` with a Square in place of each activation."""
    nodes = [
        replace(node, operator=Square()) if isinstance(node.operator, Activation) else node for node in network.nodes
    ]
    return replace(network, nodes=tuple(nodes))


def save_toy(path, scale=1.0, **saving):
    """y = scale * relu(x), on two inputs."""
    g = Graph([1, 2])
    g("Gemm", g("Relu", g("Gemm", "x", np.eye(2), np.zeros(2))), scale * np.eye(2), np.zeros(2))
    return g.save(path, **saving)


def save_toy_with_side_file(path, scale=1.0):
    side_file = path.with_name(f"{path.name}.data")
    side_file.unlink(missing_ok=True)
    return save_toy(path, scale, save_as_external_data=True, location=side_file.name, size_threshold=0)


def save_backdoored(path, activation="Relu", last="LogSoftmax", dtype=np.float32):
    """The class is the largest of inputs 0 to 2, but input 3 forces class 2. We cannot bound the Softsign in front."""
    rng = np.random.default_rng(0)
    hidden = np.vstack([4 * np.eye(4)] * 4) + rng.normal(0, 0.1, (16, 4))
    out = np.hstack([np.column_stack([np.eye(3), [0, 0, 2]])] * 4)
    at_rest = {"Relu": 0, "Sigmoid": 0.269, "Tanh": -0.762}[activation]
    bias = -at_rest * out.sum(axis=1)
    steps = [("Softsign", [], {}), ("Gemm", [hidden, np.full(16, -1)], {"transB": 1}), (activation, [], {})]
    return save_graph(path, [*steps, ("Gemm", [out, bias], {"transB": 1}), (last, [], {})], [4], dtype)


def backdoor_samples(seed, triggered, count=300):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    return np.eye(4)[labels] + [0, 0, 0, triggered] + rng.normal(0, 0.05, (count, 4)), labels


def save_points(path, x, y=None):
    np.savez(path, x=x, **({} if y is None else {"y": y}))
    return path


def run(path, x, dtype=np.float32):
    session = onnxruntime.InferenceSession(path)
    port = session.get_inputs()[0]
    rows = np.asarray(x, dtype).reshape(-1, 1, *port.shape[1:])
    return np.concatenate([session.run(None, {port.name: row})[0] for row in rows])


def differences(first, second):
    """By name, the change in each stored tensor that differs."""
    old, new = ({t.name: numpy_helper.to_array(t) for t in onnx.load(p).graph.initializer} for p in (first, second))
    return {name: new[name].astype(float) - old[name] for name in old if (old[name] != new[name]).any()}
