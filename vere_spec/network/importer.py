"""ONNX graph to `Network`: one table from operator to rule, and one traversal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.network import lower_activations, lower_linear, lower_windows
from vere_spec.network.builder import Activation, Builder, Call, Unsupported, Value
from vere_spec.network.graph import Network
from vere_spec.network.runtime import FLOAT_TYPES, open_session
from vere_spec.network.sizes import check_node_sizes
from vere_spec.operators import Scale, Sigmoid, Softmax, Tanh


@dataclass(frozen=True)
class Rewrite:
    """How a runtime departs from the graph as written."""

    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The values that these computed constants have where they meet the input."""
    dropped: frozenset[int] = frozenset()
    """Nodes with one constant argument that pass the other one on unchanged."""


class Reading(NamedTuple):
    network: Network
    calls: list[Call]
    """The nodes that it was read from."""


def import_graph(model: onnx.ModelProto, source: str, shape: tuple[int, ...], dtype: np.dtype) -> Network:
    """The network from the tensor `source` to the graph's output. Raises `Unsupported`."""
    return read_graph(model, source, shape, dtype, Rewrite()).network


def read_graph(
    model: onnx.ModelProto, source: str, shape: tuple[int, ...], dtype: np.dtype, rewrite: Rewrite
) -> Reading:
    calls: list[Call] = []
    builder = Builder(model, source, shape, dtype)
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values[source] = Activation(0, shape)
    for index, node in _nodes_between(model.graph, source):
        if missing := [name for name in node.input if name and name not in values]:
            raise Unsupported(f"{node.op_type}, which reads {missing[0]!r}")
        builder.name = node.output[0]
        call = Call(index, node, [values[name] if name else None for name in node.input])
        calls.append(call := _rewritten(call, rewrite))
        if any(isinstance(value, Activation) and not value.size for value in call.arguments):
            raise call.unsupported("over an empty tensor")
        try:
            values.update(zip(node.output, _lower(builder, call), strict=False))
        except InputError:
            raise
        except (ValueError, TypeError, IndexError) as error:  # onnxruntime lets some invalid shapes and attributes pass
            raise call.unsupported("in this form") from error

    output = values.get(model.graph.output[0].name)
    if not isinstance(output, Activation):
        raise Unsupported("an output that does not depend on the input")
    precision = min(builder.types, key=lambda kind: kind.itemsize)
    network = Network(tuple(builder.nodes), dtype, precision).head(output.node)
    if any(isinstance(node.operator, Softmax) for node in network.nodes[:-1]):
        raise Unsupported("Softmax before the last layer")
    return Reading(network, calls)


def _rewritten(call: Call, rewrite: Rewrite) -> Call:
    if not call.depends_on_input:
        return call
    named = zip(call.proto.input, call.arguments, strict=True)
    arguments = [rewrite.constants.get(name, value) for name, value in named]
    if call.index in rewrite.dropped:
        identity = float(call.proto.op_type in ("Mul", "Div"))
        arguments = [np.full_like(value, identity) if isinstance(value, np.ndarray) else value for value in arguments]
    return Call(call.index, call.proto, arguments)


def _nodes_between(graph: onnx.GraphProto, source: str) -> list[tuple[int, onnx.NodeProto]]:
    needed, nodes = {graph.output[0].name}, []
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.intersection(node.output) - {source, ""}:
            needed.update(node.input)
            nodes.append((index, node))
    return nodes[::-1]


def _lower(builder: Builder, call: Call) -> list[Value]:
    kind = call.proto.op_type
    has_subgraph = any(a.type in (a.GRAPH, a.GRAPHS) for a in call.proto.attribute)
    if call.proto.domain not in ("", "ai.onnx") or has_subgraph or kind.startswith(_RANDOM):
        raise call.unsupported()
    if kind == "Constant" and call.attribute("value") is not None:
        return [numpy_helper.to_array(call.attribute("value"))]
    if kind == "Dropout":
        return [_dropout(call)]
    if kind in ("Shape", "Size") or not call.depends_on_input:
        stand_ins = [np.zeros(v.shape, np.float32) if isinstance(v, Activation) else v for v in call.arguments]
        return list(_evaluate(builder, call, stand_ins))
    if kind in LAYOUT:
        return _rearrange(builder, call)
    if kind not in RULES:
        raise call.unsupported()
    return [RULES[kind](builder, call)]


def _evaluate(builder: Builder, call: Call, arguments: list[np.ndarray | None]) -> list[np.ndarray]:
    """Run one node in onnxruntime, which knows every opset's form of it."""
    feed = {name: value for name, value in zip(call.proto.input, arguments, strict=True) if value is not None}
    check_node_sizes(builder.model, call.proto, feed)
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), None) for n, v in feed.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.proto.output]
    graph = helper.make_graph([call.proto], "node", inputs, outputs)
    model = helper.make_model(graph, ir_version=builder.model.ir_version, opset_imports=builder.model.opset_import)
    try:
        return open_session(model.SerializeToString(), optimise=False).run(None, feed)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise call.unsupported("in this form") from error


def _rearrange(builder: Builder, call: Call) -> list[Value]:
    """Find where a node moves each entry, by running it on the entries' numbers.

    It runs twice, with all numbers one higher the second time. What does not change is a constant, such as padding.
    """
    if call.proto.op_type != "Concat":
        call.activation(0)
        for position in range(1, len(call.arguments)):
            call.optional(position)
    sources = list(dict.fromkeys(value for value in call.arguments if isinstance(value, Activation)))
    starts = dict(zip(sources, np.cumsum([0, *(x.size for x in sources)]).tolist(), strict=False))

    def numbered(value: Value | None, offset: int) -> np.ndarray | None:
        if isinstance(value, Activation):
            return np.arange(value.size, dtype=np.float64).reshape(value.shape) + np.array(starts[value] + offset)
        return value.astype(np.float64) if value is not None and value.dtype in FLOAT_TYPES else value

    results: list[Value] = []
    runs = (_evaluate(builder, call, [numbered(value, offset) for value in call.arguments]) for offset in (0, 1))
    for first, second in zip(*runs, strict=True):
        constants = np.where(first == second, first, 0.0)
        if not np.isfinite(constants).all():
            raise call.unsupported("with a constant that is not finite")
        moved = builder.select(np.where(first == second, -1, first).astype(np.int64), *sources)
        results.append(builder.scale(moved, shift=constants))
    return results


def _dropout(call: Call) -> Value:
    training = call.optional(2)
    if call.arguments[0] is None or (training is not None and training.any()):
        raise call.unsupported("in training mode")
    return call.arguments[0]


def _cast(builder: Builder, call: Call) -> Activation:
    x, target = call.activation(), helper.tensor_dtype_to_np_dtype(call.attribute("to"))
    if target not in FLOAT_TYPES:
        raise call.unsupported(f"to {target}")
    builder.types.add(target)
    if all(kind.itemsize <= target.itemsize for kind in builder.types):
        return x
    return builder.add(Scale(np.ones(x.size), np.zeros(x.size), roundings=1), x)


_RANDOM = ("Random", "Bernoulli", "Multinomial")

LAYOUT = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)

RULES: dict[str, Callable[[Builder, Call], Activation]] = {
    "Abs": lower_activations.absolute,
    "Add": lower_linear.add,
    "AveragePool": lower_windows.average_pool,
    "BatchNormalization": lower_linear.batch_normalization,
    "Cast": _cast,
    "Clip": lower_activations.clip,
    "Conv": lower_windows.conv,
    "ConvTranspose": lower_windows.conv_transpose,
    "Div": lower_linear.divide,
    "Gemm": lower_linear.gemm,
    "GlobalAveragePool": lower_windows.average_pool,
    "GlobalMaxPool": lower_windows.max_pool,
    "HardSigmoid": lower_activations.hard_sigmoid,
    "LeakyRelu": lower_activations.leaky_relu,
    "MatMul": lower_linear.matmul,
    "Max": lower_activations.extreme,
    "MaxPool": lower_windows.max_pool,
    "Mean": lower_linear.add_all,
    "Min": lower_activations.extreme,
    "Mul": lower_linear.multiply,
    "Neg": lower_linear.negate,
    "PRelu": lower_activations.leaky_relu,
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), lower_windows.reduce_axes),
    "Relu": lower_activations.relu,
    "Sigmoid": lambda builder, call: builder.add(Sigmoid(), call.activation()),
    "Softmax": lower_activations.softmax,
    "Sub": lower_linear.add,
    "Sum": lower_linear.add_all,
    "Tanh": lambda builder, call: builder.add(Tanh(), call.activation()),
}

OPERATORS = tuple(sorted({*RULES, *LAYOUT, "Constant", "Dropout", "Shape", "Size"}))
"""Every ONNX operator that can be bounded. Any other is fine where its inputs are constants."""
