"""Writing changed parameters back into the user's own graph."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.network.graph import Network
from vere_spec.operators import Slot


def with_weights(model: onnx.ModelProto, old: Network, new: Network) -> onnx.ModelProto:
    """A copy of `model`, which was imported as `old`, that holds the parameters of `new`."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for slot, values in changed_tensors(old, new):
        _store(result, slot, values)
    return result


def changed_tensors(old: Network, new: Network) -> Iterator[tuple[Slot, np.ndarray]]:
    """Each slot whose parameter differs in `new`, with the values for its tensor."""
    for node in old.layers:
        slots = old.weighted(node).weight_slot, old.weighted(node).bias_slot
        for slot, before, after in zip(slots, old.parameters(node), new.parameters(node), strict=True):
            if slot and not np.array_equal(before, after):
                yield slot, slot.laid_out(after / slot.scale).astype(slot.dtype)


def _store(model: onnx.ModelProto, slot: Slot, values: np.ndarray) -> None:
    """Change a stored tensor in place. A computed one gives way to a new initializer, for all that read it."""
    graph = model.graph
    if slot.attribute:
        node = next(node for node in graph.node if slot.tensor in node.output)
        attribute = next(part for part in node.attribute if part.name == slot.attribute)
        attribute.floats[:] = (np.append(-values, values) if slot.mirrored else values).tolist()
        return
    stored = [tensor for tensor in graph.initializer if tensor.name == slot.tensor]
    for node in graph.node:
        if node.op_type == "Constant" and slot.tensor in node.output:
            stored += [attribute.t for attribute in node.attribute if attribute.name == "value"]
    if stored:
        stored[0].CopyFrom(numpy_helper.from_array(values, stored[0].name))
        return

    name = slot.tensor
    taken = {tensor.name for tensor in graph.initializer} | {out for node in graph.node for out in node.output}
    while name in taken:
        name += "_repaired"
    graph.initializer.append(tensor := numpy_helper.from_array(values, name))
    for node in graph.node:
        node.input[:] = [name if read == slot.tensor else read for read in node.input]
    if model.ir_version < 4:  # these versions list every initializer as an input
        graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, values.shape))
