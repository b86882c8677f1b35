"""ONNX graph to `Network`: one traversal that applies each operator's rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.network.graph import Network, Port
from vere_spec.network.runtime import open_session
from vere_spec.network.sizes import check_node_sizes
from vere_spec.network.ties import tied
from vere_spec.operators import RULES, Unsupported, layout
from vere_spec.operators.builder import Builder
from vere_spec.operators.table import Call, Value, Variable

_RANDOM = ("Random", "Bernoulli", "Multinomial")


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
    builder = Builder(model, source, shape, dtype, partial(_run, model))
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values[source] = Variable(0, shape)
    for index, node in _nodes_between(model.graph, source):
        if missing := [name for name in node.input if name and name not in values]:
            raise Unsupported(f"{node.op_type}, which reads {missing[0]!r}")
        builder.name = node.output[0]
        call = Call(index, node, [values[name] if name else None for name in node.input])
        calls.append(call := _rewritten(call, rewrite))
        if any(isinstance(value, Variable) and not value.size for value in call.arguments):
            raise call.unsupported("over an empty tensor")
        try:
            values.update(zip(node.output, _lower(builder, call), strict=False))
        except InputError:
            raise
        except (ValueError, TypeError, IndexError) as error:  # onnxruntime lets some invalid shapes and attributes pass
            raise call.unsupported("in this form") from error

    output = values.get(model.graph.output[0].name)
    if not isinstance(output, Variable):
        raise Unsupported("an output that does not depend on the input")
    precision = min(builder.types, key=lambda kind: kind.itemsize)
    network = Network(tuple(builder.nodes), dtype, precision, (Port(source, shape),), ()).head(output.node)
    network = replace(network, output_ports=(Port(model.graph.output[0].name, output.shape),))
    constants = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return Reading(tied(network, [node for _, node in _nodes_between(model.graph, "")], constants), calls)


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
    is_constant = not call.depends_on_input and kind != "Dropout"  # which may be random
    if not is_constant and kind not in RULES:
        raise call.unsupported()
    outputs = layout.constant(builder, call) if is_constant else builder.lower(call)
    return outputs if isinstance(outputs, list) else [outputs]


def _run(model: onnx.ModelProto, call: Call, arguments: list[np.ndarray | None]) -> list[np.ndarray]:
    """Run one node in onnxruntime, which knows every opset's form of it."""
    feed = {name: value for name, value in zip(call.proto.input, arguments, strict=True) if value is not None}
    check_node_sizes(model, call.proto, feed)
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), None) for n, v in feed.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.proto.output]
    graph = helper.make_graph([call.proto], "node", inputs, outputs)
    single = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    try:
        return open_session(single.SerializeToString(), optimise=False).run(None, feed)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise call.unsupported("in this form") from error
