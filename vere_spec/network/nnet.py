"""The `.nnet` text format.

A file is read as its bare float32 weights, so properties are in the network's normalised units, as the ACAS Xu ones
are. The header's input limits, means and ranges are not applied. They travel in the model's metadata and are written
back unchanged.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.operators import Dense, Relu

UNITS = ".nnet inputs and outputs are in normalised units: the header's limits, means and ranges are not applied"

LINE_LENGTH = 10_238
"""The longest line that the format's reference reader, in C++, can take."""

_HEADER_KEY = "nnet_normalisation"
_NO_LIMIT = 3e38
_DECIMAL = re.compile(r"(\d+)\.?(\d*)(?:e([-+]\d+))?")


def parse(text: str, label: str) -> onnx.ModelProto:
    numbered = enumerate((line.strip() for line in text.splitlines()), 1)
    lines = iter([(number, line) for number, line in numbered if line and not line.startswith("//")])

    def numbers(count: int | None, what: str) -> list[float]:
        number, line = next(lines, (0, ""))
        if not number:
            raise InputError(f"{label}: the file ends before {what}")
        try:
            values = [float(cell) for cell in line.rstrip(", \t").split(",")]
        except ValueError:
            raise InputError(f"{label}:{number}: expected {what}, as numbers with commas between them") from None
        if count is not None and (len(values) != count or not (np.abs(values) <= np.finfo(np.float32).max).all()):
            raise InputError(f"{label}:{number}: expected {count} finite numbers for {what}")
        return values

    def counts(count: int, what: str) -> list[int]:
        values = numbers(count, what)
        if not all(value.is_integer() and value > 0 for value in values):
            raise InputError(f"{label}: {what} must be positive whole numbers")
        return [int(value) for value in values]

    layers, *ends, _ = counts(4, "the layer count, input size, output size and widest layer")
    sizes = counts(layers + 1, "the layer sizes")
    if ends != [sizes[0], sizes[-1]]:
        raise InputError(f"{label}: the header's first two lines disagree on the number of inputs or outputs")
    header = [numbers(None, what) for what in ("the flag", "the minima", "the maxima", "the means", "the ranges")]
    parameters = []
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 1):
        weight = [numbers(inputs, f"a row of layer {layer}'s weights") for _ in range(outputs)]
        bias = [numbers(1, f"a bias of layer {layer}")[0] for _ in range(outputs)]
        parameters.append((np.array(weight), np.array(bias)))
    if extra := next(lines, None):
        raise InputError(f"{label}:{extra[0]}: more lines follow the last layer that the header declares")
    model = dense_model(parameters)
    helper.set_model_props(model, {_HEADER_KEY: "\n".join(map(_line, header))})
    return model


def dense_model(parameters: list[tuple[np.ndarray, np.ndarray]]) -> onnx.ModelProto:
    """A float32 network of (weight [outputs, inputs], bias) layers, with Relu after all but the last."""
    nodes, tensors, value = [], [], "input"
    for layer, (weight, bias) in enumerate(parameters, 1):
        if layer > 1:
            nodes.append(helper.make_node("Relu", [value], [value := f"relu_{layer - 1}"]))
        names = [f"weight_{layer}", f"bias_{layer}"]
        tensors += [
            numpy_helper.from_array(p.astype(np.float32), n) for p, n in zip((weight, bias), names, strict=True)
        ]
        result = "output" if layer == len(parameters) else f"dense_{layer}"
        nodes.append(helper.make_node("Gemm", [value, *names], [value := result], transB=1))
    sizes = {"input": parameters[0][0].shape[1], "output": len(parameters[-1][0])}
    source, sink = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["batch", s]) for n, s in sizes.items())
    graph = helper.make_graph(nodes, "network", [source], [sink], tensors)
    return helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])


def render(model: onnx.ModelProto, network: Network | None, label: str) -> str:
    layers = dense_layers(network, label)
    sizes = [layers[0].weight.shape[1], *(len(layer.weight) for layer in layers)]
    neutral: list[list[float]] = [
        [0],
        [-_NO_LIMIT] * sizes[0],
        [_NO_LIMIT] * sizes[0],
        [0] * (sizes[0] + 1),
        [1] * (sizes[0] + 1),
    ]
    header = next((entry.value for entry in model.metadata_props if entry.key == _HEADER_KEY), None)
    lines = ["// Written by vere-spec. The weights work on normalised inputs and outputs."]
    lines += [_line([len(layers), sizes[0], sizes[-1], max(sizes)]), _line(sizes)]
    lines += header.split("\n") if header else map(_line, neutral)
    for layer in layers:
        lines += map(_single_line, [*layer.weight, *layer.bias[:, None]])
    return "".join(f"{_DECIMAL.sub(_tightest, line) if len(line) > LINE_LENGTH else line}\n" for line in lines)


def dense_layers(network: Network | None, label: str) -> list[Dense]:
    """The layers of a network that `.nnet` can hold exactly."""
    operators = [node.operator for node in network.nodes[1:]] if network else []
    layers = [op for op in operators[::2] if isinstance(op, Dense) and _is_single(op.weight) and _is_single(op.bias)]
    between = [op for op in operators[1::2] if isinstance(op, Relu) and not op.leak]
    plain = network and network.is_sequential and network.precision == network.input_type == np.float32
    if not plain or len(layers) + len(between) != len(operators) or len(layers) != len(between) + 1:
        raise InputError(f"{label}: .nnet holds only float32 dense layers with Relu between them; write .onnx instead")
    return layers


def _is_single(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values)


def _line(values: Iterable[float]) -> str:
    return "".join(f"{repr(value).removesuffix('.0')}," for value in values)


def _single_line(values: np.ndarray) -> str:
    """The fewest digits that give these float32 values back, also to a reader that goes by way of float64."""
    short = values.astype(np.float32).astype(str).astype(np.float64)
    exact = (short.astype(np.float32) == values) & (np.abs(short) <= np.finfo(np.float32).max)
    return _line(np.where(exact, short, values).tolist())


def _tightest(number: re.Match[str]) -> str:
    """The same number in the fewest characters, such as .0125 or 125e-8."""
    digits, exponent = int(number[1] + number[2]), int(number[3] or 0) - len(number[2])
    return min(number[0][number[0].startswith("0.") :], f"{digits}e{exponent}", key=len)
