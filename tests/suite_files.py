"""Small models and properties for the tests of batches, gates and the solver, and a way to run the commands."""

import csv

import numpy as np
import onnx
from onnx import helper, numpy_helper
from typer.testing import CliRunner

from vere_spec.cli.main import app


def write_model(path, scale=1.0, **saving):
    """y = scale * relu(x), on two inputs."""
    weights = {"a": np.eye(2), "b": np.zeros(2), "c": scale * np.eye(2), "d": np.zeros(2)}
    nodes = [
        helper.make_node("Gemm", ["x", "a", "b"], ["h"]),
        helper.make_node("Relu", ["h"], ["r"]),
        helper.make_node("Gemm", ["r", "c", "d"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2]) for name in "xy")
    tensors = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "toy", [x], [y], tensors)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path, **saving)
    return path


def write_split_model(path, scale=1.0):
    side_file = path.with_name(f"{path.name}.data")
    side_file.unlink(missing_ok=True)
    return write_model(path, scale, save_as_external_data=True, location=side_file.name, size_threshold=0)


def write_property(path, threshold):
    """Y_0 reaches `threshold` on the box [-1, 1]^2."""
    lines = [f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1")]
    lines += [f"(assert (>= X_{i} -1)) (assert (<= X_{i} 1))" for i in range(2)]
    path.write_text("\n".join([*lines, f"(assert (>= Y_0 {threshold}))"]))
    return path


def write_query(path, threshold, kind="float32", shape="1,2"):
    first = "0," * shape.count(",")
    lines = [f"(declare-network net (declare-input x {kind} [{shape}]) (declare-output y {kind} [1,2]))"]
    lines += [f"(assert (>= x[{first}{i}] -1.0)) (assert (<= x[{first}{i}] 1.0))" for i in range(2)]
    path.write_text("\n".join(["(vnnlib-version <2.0>)", *lines, f"(assert (>= y[0,0] {threshold}))"]))
    return path


def write_toys(folder):
    write_model(folder / "toy.onnx")
    write_property(folder / "safe.vnnlib", 2)
    write_property(folder / "unsafe.vnnlib", 0.99)


def write_table(folder, *rows):
    with (folder / "instances.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row.split() if isinstance(row, str) else row for row in rows)
    return folder / "instances.csv"


def read_results(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def command(*words, app=app):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
