"""Writing changed parameters back into the user's own graph."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.network.graph import Network
from vere_spec.operators import Slot

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def with_weights(model: onnx.ModelProto, old: Network, new: Network) -> onnx.ModelProto:
    """A copy of `model`, which was imported as `old`, that holds the parameters of `new`."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for node in old.layers:
        before, after = old.weighted(node), new.weighted(node)
        if before.weight_slot and not np.array_equal(before.weight, after.weight):
            _store(result, before.weight_slot, after.weight)
        if before.bias_slot and not np.array_equal(before.bias, after.bias):
            _store(result, before.bias_slot, after.bias)
    return result


def _store(model: onnx.ModelProto, slot: Slot, parameter: np.ndarray) -> None:
    """Change the tensor in place. One that is shared or computed gets a private copy, so nothing else changes."""
    graph, consumer = model.graph, model.graph.node[slot.node]
    name, values = consumer.input[slot.position], slot.tensor(parameter)
    if _overwrite(graph, name, values):
        return

    taken = {tensor.name for tensor in graph.initializer} | {out for node in graph.node for out in node.output}
    while name in taken or name == consumer.input[slot.position]:
        name += "_repaired"
    tensor = numpy_helper.from_array(values, name)
    graph.initializer.append(tensor)
    consumer.input[slot.position] = name
    if model.ir_version < 4:  # these versions list every initializer as an input
        graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, values.shape))


def _overwrite(graph: onnx.GraphProto, name: str, values: np.ndarray) -> bool:
    """Give `name` these values by changing the stored tensor that it is a view of, if nothing else reads that."""
    if sum(list(node.input).count(name) for node in graph.node) != 1:
        return False
    stored = [tensor for tensor in graph.initializer if tensor.name == name]
    for node in (node for node in graph.node if name in node.output):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Transpose":
            order = np.argsort(attributes["perm"].ints).tolist() if "perm" in attributes else None
            return _overwrite(graph, node.input[0], values.transpose(order))
        if node.op_type in _RESHAPING:
            source = next((tensor for tensor in graph.initializer if tensor.name == node.input[0]), None)
            return source is not None and _overwrite(graph, source.name, values.reshape(source.dims))
        if node.op_type == "Constant" and "value" in attributes:
            stored.append(attributes["value"].t)
    if stored:
        stored[0].CopyFrom(numpy_helper.from_array(values, stored[0].name))
    return bool(stored)
