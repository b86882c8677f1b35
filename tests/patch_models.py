"""Small models and files for the tests of minimal modification."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SLIDES = [([[1, -2], [2, -1]], [0, 0]), ([[1, -1], [-1, 1]], [0, 0])]


def random_layers(rng, *sizes):
    return [(rng.normal(size=(b, a)), 0.3 * rng.normal(size=b)) for a, b in pairwise(sizes)]


def save_graph(path, steps, shape, dtype=np.float32):
    """A chain of steps, each an operator's name, its constants and its attributes."""
    nodes, tensors = [], []
    for i, (operator, constants, attributes) in enumerate(steps):
        names = [f"c{i}_{j}" for j in range(len(constants))]
        tensors += [numpy_helper.from_array(np.array(c, dtype), name) for c, name in zip(constants, names, strict=True)]
        nodes.append(helper.make_node(operator, [f"v{i}", *names], [f"v{i + 1}"], **attributes))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ports = [helper.make_tensor_value_info("v0", kind, ["n", *shape])]
    ends = [helper.make_tensor_value_info(f"v{len(steps)}", kind, None)]
    graph = helper.make_graph(nodes, "model", ports, ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def save_dense(path, layers, hidden="Relu", last=None, dtype=np.float32):
    steps = [step for layer in layers for step in (("Gemm", layer, {"transB": 1}), (hidden, [], {}))]
    return save_graph(path, steps[:-1] + [(last, [], {})] * bool(last), [len(layers[0][0][0])], dtype)


def save_points(path, x, y=None):
    np.savez(path, x=x, **({} if y is None else {"y": y}))
    return path


def save_condition(path, outputs, bad):
    path.write_text("".join(f"(declare-const Y_{i} Real)\n" for i in range(outputs)) + f"(assert {bad})\n")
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
