"""Refusing a small file that makes a huge tensor, as Expand can, before anything computes that tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from vere_spec.errors import InputError
from vere_spec.network.ports import Port

MAX_ENTRIES = 2**24
GROWTH = 64
"""A larger tensor is allowed up to this many times the input, and up to the largest stored one."""
_SHAPE_ENTRIES = 64
"""A stored tensor with more entries than this says nothing about shapes."""


def check_tensor_sizes(model: onnx.ModelProto, inputs: Sequence[Port], label: str) -> None:
    """A tensor whose shape cannot be inferred passes."""
    stored = model.graph.initializer
    small = [tensor for tensor in stored if math.prod(tensor.dims) <= _SHAPE_ENTRIES]
    with suppress(UnicodeDecodeError):  # a damaged name, which onnxruntime reports
        ports = [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in stored]
        ports += [
            helper.make_tensor_value_info(p.name, helper.np_dtype_to_tensor_dtype(p.kind), p.shape) for p in inputs
        ]
        _check(model, list(model.graph.node), ports, small, GROWTH * sum(port.size for port in inputs), label)


def check_node_sizes(model: onnx.ModelProto, node: onnx.NodeProto, arguments: dict[str, np.ndarray]) -> None:
    """For a node of `model` whose shape depends on values that the graph computes."""
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for n, v in arguments.items()
    ]
    small = [numpy_helper.from_array(value, name) for name, value in arguments.items() if value.size <= _SHAPE_ENTRIES]
    _check(model, [node], ports, small, 4 * sum(map(_size, ports)), "the model")


def _check(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    ports: list[onnx.ValueInfoProto],
    known: list[onnx.TensorProto],
    allowed: int,
    label: str,
) -> None:
    try:
        graph = helper.make_graph(nodes, "outline", ports, [], known)
        inferred = shape_inference.infer_shapes(helper.make_model(graph, opset_imports=model.opset_import))
    except Exception:  # onnxruntime says better what is wrong with the graph
        return
    sizes = {value.name: _size(value) for value in inferred.graph.value_info}
    made = [(node.op_type, sizes.get(name, 0)) for node in nodes for name in node.output]
    limit = max(MAX_ENTRIES, allowed, *map(_size, ports), *(size for kind, size in made if kind == "Constant"))
    for kind, size in made:
        if size > limit:
            raise InputError(f"{label} has a tensor of {size:,} entries, from {kind}; the limit is {limit:,}")


def _size(value: onnx.ValueInfoProto) -> int:
    return math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim)
