"""A model's last Softmax or the like, which no certificate covers, and the model without it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.utils import Extractor

from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.operators.classical import TwoClasses

HEADS = {
    "Softmax": "The highest logit decides.",
    "LogSoftmax": "The highest logit decides.",
    "Sigmoid": "A probability is above p where its logit is above log(p / (1 - p)), so 0.5 becomes 0.",
    "Tanh": "An output is above y where its logit is above atanh(y).",
}
"""With how a property reads on the logits."""


def _has_two_classes(model: Model) -> bool:
    return isinstance(model.graph, Network) and isinstance(model.graph.last, TwoClasses)


def head_of(model: Model) -> onnx.NodeProto | None:
    """The graph's only node of these kinds, if it makes the outputs."""
    heads = [node for node in model.stored.proto.graph.node if node.op_type in HEADS]
    is_last = len(heads) == 1 and (heads[0].op_type == model.last_operator or _has_two_classes(model))
    return heads[0] if is_last else None


def without_head(model: Model, head: onnx.NodeProto) -> Model:
    """Where a binary classifier gives `1 - p` and `p`, its logit `z` becomes `-z` and `z`, as many as before."""
    cut = model.ending_at(name := head.input[0])
    graph, [port] = cut.stored.proto.graph, cut.runtime.output_ports
    shape = list(port.shape)
    if _has_two_classes(model):
        graph.initializer.append(numpy_helper.from_array(np.array([-1, 1], port.kind), f"{name}_signs"))
        graph.node.append(helper.make_node("Mul", [name, f"{name}_signs"], [name := f"{name}_by_class"]))
        shape[-1:] = [2]
    sizes = [None, *shape[1:]] if len(shape) > 1 else shape  # the batch's size may be open
    graph.output[0].CopyFrom(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(port.kind), sizes))
    needed = Extractor(cut.stored.proto).extract_model([each.name for each in cut.runtime.input_ports], [name])
    return Model.of(replace(cut.stored, proto=needed))
