"""ONNX graph to `Network`: one traversal that applies each operator's rule."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.ports import Port, end_to_end, flat_type
from vere_spec.network.runtime import open_session
from vere_spec.network.sizes import check_node_sizes
from vere_spec.network.ties import tied
from vere_spec.operators import RULES, Scale, Select, Sigmoid, Unsupported, classical, layout
from vere_spec.operators.builder import Builder
from vere_spec.operators.choice import ArgMax
from vere_spec.operators.lookup import Truncation, lower_integers
from vere_spec.operators.table import Call, Value, Variable

_RANDOM = ("Random", "Bernoulli", "Multinomial")
GUARD_NOTE = "Added by vere-spec: replaces the outputs where they would violate a property."
"""On a guard's last choice. No proof relies on it."""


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
    values: Mapping[str, Value]
    """Their tensors."""


class NoNetwork(Unsupported):
    """The model is of another kind, such as a tree ensemble."""


class Guarded(Unsupported):
    """Its jumps and exact choices are lost in a `Network`. `search/tail.py` proves it without one."""


def read_graph(
    model: onnx.ModelProto, inputs: Sequence[Port], outputs: Sequence[str], rewrite: Rewrite | None = None
) -> Reading:
    """The network from the tensors `inputs` to those named `outputs`. Raises `Unsupported`."""
    calls: list[Call] = []
    nodes, dtype = _nodes_between(model.graph, [port.name for port in inputs], outputs), flat_type(inputs)
    if any(node.doc_string == GUARD_NOTE for _, node in nodes):
        raise Guarded("a guard")
    for _, node in nodes:
        for start, kind in classical.OTHER_MODELS.items():
            if node.op_type.startswith(start):
                raise NoNetwork(f"no neural network but {kind} ({node.op_type})")
    builder = Builder(model, inputs[0].name, sum(port.size for port in inputs), dtype, partial(_run, model))
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= {port.name: _input(builder, port, dtype) for port in inputs}
    for index, node in nodes:
        if missing := [name for name in node.input if name and name not in values]:
            raise Unsupported(f"{node.op_type}, which reads {missing[0]!r}")
        builder.name = node.output[0]
        call = Call(index, node, [values[name] if name else None for name in node.input])
        calls.append(call := _rewritten(call, rewrite) if rewrite else call)
        if any(isinstance(value, Variable) and not value.size for value in call.arguments):
            raise call.unsupported("over an empty tensor")
        try:
            made = zip(node.output, _lower(builder, call), strict=False)
            values.update((name, value) for name, value in made if value is not None)
        except InputError:
            raise
        except (ValueError, TypeError, IndexError) as error:  # onnxruntime lets some invalid shapes and attributes pass
            raise call.unsupported("in this form") from error

    ends = []
    for name in outputs:
        if isinstance(end := values.get(name), np.ndarray):  # it meets the input here, as far as rewrites go
            calls.append(Call(-1, helper.make_node("Identity", [name, ""], [""]), [end, builder.input]))
            end = builder.variable(rewrite.constants.get(name, end) if rewrite else end)
        if not isinstance(end, Variable) or not end.size:
            raise Unsupported("an empty output")
        ends.append(end)
    output = _as_two_classes(builder, builder.select(np.arange(sum(end.size for end in ends)), *ends))
    precision = min(builder.types, key=lambda kind: kind.itemsize)
    network = Network(tuple(builder.nodes), dtype, precision, tuple(inputs), ()).head(output.node)
    ports = end_to_end(Port(name, end.shape) for name, end in zip(outputs, ends, strict=True))
    network = replace(network, output_ports=ports)
    _check_truncations(network)
    if any(isinstance(node.operator, ArgMax) for node in network.nodes):
        raise Unsupported("ArgMax")
    constants = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    everything = _nodes_between(model.graph, (), [value.name for value in model.graph.output])
    return Reading(tied(network, [node for _, node in everything], constants), calls, values)


def _input(builder: Builder, port: Port, flat: np.dtype) -> Variable:
    x = builder.select(port.indices.reshape(port.shape), builder.input)
    if port.is_integer:
        return replace(x, integer=port.kind)
    builder.types.add(port.kind)
    return x if port.kind == flat else builder.add(Scale(np.ones(x.size), np.zeros(x.size), roundings=1), x)


def _as_two_classes(builder: Builder, output: Variable) -> Variable:
    """`1 - p` beside a Sigmoid's `p` is the Sigmoid of `-z` and `z`, which is a last activation like any other."""
    nodes, last = builder.nodes, builder.nodes[output.node]
    if isinstance(last.operator, Select) and last.operator.index.tolist() == [0, 1] and len(last.inputs) == 2:
        other, chance = (nodes[i] for i in last.inputs)
        is_other = isinstance(scale := other.operator, Scale) and [*scale.weight, *scale.bias] == [-1, 1]
        if is_other and other.inputs == last.inputs[1:] and type(chance.operator) is Sigmoid:
            return classical.two_classes(builder, Variable(chance.inputs[0], (1,)))
    return output


def truncated_inputs(network: Network) -> np.ndarray:
    """The indices of the floating-point inputs that the network casts to integers, and reads in no other way."""
    casts = [node.operator.index for node in network.nodes if isinstance(node.operator, Truncation)]
    return np.setdiff1d(np.concatenate(casts), -1) if casts else np.zeros(0, int)


def _check_truncations(network: Network) -> None:
    truncated = truncated_inputs(network)
    for node in network.nodes if len(truncated) else ():
        if 0 in node.inputs and not isinstance(node.operator, Truncation):
            picks = node.operator.index if isinstance(node.operator, Select) and node.inputs == (0,) else truncated
            if np.isin(picks, truncated).any():
                raise Unsupported("a Cast to integers of an input that is also read as it is")


def _rewritten(call: Call, rewrite: Rewrite) -> Call:
    if not call.depends_on_input:
        return call
    named = zip(call.proto.input, call.arguments, strict=True)
    arguments = [rewrite.constants.get(name, value) for name, value in named]
    if call.index in rewrite.dropped:
        identity = float(call.proto.op_type in ("Mul", "Div"))
        arguments = [np.full_like(value, identity) if isinstance(value, np.ndarray) else value for value in arguments]
    return Call(call.index, call.proto, arguments)


def _nodes_between(
    graph: onnx.GraphProto, sources: Collection[str], outputs: Collection[str]
) -> list[tuple[int, onnx.NodeProto]]:
    needed, nodes = set(outputs), []
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.intersection(node.output) - {*sources, ""}:
            needed.update(node.input)
            nodes.append((index, node))
    return nodes[::-1]


def _lower(builder: Builder, call: Call) -> Sequence[Value | None]:
    kind = call.proto.op_type
    has_subgraph = any(a.type in (a.GRAPH, a.GRAPHS) for a in call.proto.attribute)
    if call.proto.domain not in ("", "ai.onnx", classical.DOMAIN) or has_subgraph or kind.startswith(_RANDOM):
        raise call.unsupported()
    is_constant = not call.depends_on_input and kind != "Dropout"  # which may be random
    if not is_constant and kind not in RULES:
        raise call.unsupported()
    if is_constant:
        return layout.constant(builder, call)
    outputs = lower_integers(builder, call) or builder.lower(call)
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
