"""What two models compute alike: the same ONNX nodes, with the same constants, from the same inputs.

A runtime gives the same numbers for both, rounding included. Equal weights alone do not show that, since a Gemm and a
MatMul may sum in different orders.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from onnx import numpy_helper

from vere_spec.network.graph import Network, renumbered
from vere_spec.network.model import Model
from vere_spec.operators import Node


def origins(model: Model) -> dict[str, str]:
    """For each tensor of the file, a hash of all that it is computed from, whatever the names."""

    def digest(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    proto, found = model.stored.proto, defaultdict(lambda: uuid4().hex, {"": ""})  # what is not known equals nothing
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    opsets |= {function.domain: uuid4().int for function in proto.functions}
    for tensor in proto.graph.initializer:
        values = numpy_helper.to_array(tensor)
        content = values.tolist() if values.dtype == object else hashlib.sha256(values.tobytes()).digest()
        found[tensor.name] = digest(values.dtype, values.shape, content)
    found |= {port.name: digest(port.start, port.shape, port.kind) for port in model.runtime.input_ports}
    for node in (node for node in proto.graph.node if not any(part.HasField("g") for part in node.attribute)):
        settings = sorted(hashlib.sha256(part.SerializeToString()).digest() for part in node.attribute)
        call = digest(node.domain, opsets.get(node.domain), node.op_type, settings, [found[i] for i in node.input])
        found |= {name: digest(call, place) for place, name in enumerate(node.output) if name}
    return found


def computes_alike(first: Model, second: Model) -> bool:
    """Whether the two have the very same outputs."""
    ours, theirs = ([*map(origins(model).__getitem__, model.runtime.output_names)] for model in (first, second))
    return ours == theirs


def named_by_origin(networks: Sequence[Network], model: Model) -> list[Network]:
    """Readings of `model`, with each node named by its tensor's origin."""
    names = origins(model)
    return [replace(each, nodes=tuple(replace(n, name=names[n.name]) for n in each.nodes)) for each in networks]


def without_repeats(network: Network) -> Network:
    """With one node for all that have the same name, operator and inputs."""
    kept, stand_ins, candidates = dict[int, Node](), list[int](), defaultdict[object, list[int]](list)
    for i, node in enumerate(network.nodes):
        inputs = tuple(stand_ins[j] for j in node.inputs)
        alike = candidates[node.name, inputs]
        stand_ins.append(next((j for j in alike if kept[j].operator.equals(node.operator)), i))
        if stand_ins[i] == i:
            kept[i] = replace(node, inputs=inputs)
            alike.append(i)
    return replace(network, nodes=renumbered(kept))
