"""The weights of any export of a module, for our own. Exporters rename them, and fold BatchNorm into them."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper

from vere_spec.errors import InputError
from vere_spec.network.export import changed_tensors
from vere_spec.network.model import Model
from vere_spec.operators import Scale


def tensors_like(ours: Model, theirs: Model) -> dict[str, np.ndarray]:
    """New values for tensors of `ours`, from the layers of `theirs`."""
    shapes = [[list(model.network.weighted(i).weight.shape) for i in model.network.layers] for model in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise InputError(f"{theirs.path}: has layers of the shapes {shapes[1]}, but {ours.path} has {shapes[0]}.")
    parameters, tensors = {}, {}
    stored = {tensor.name: tensor for tensor in ours.stored.proto.graph.initializer}
    for own, other in zip(ours.network.layers, theirs.network.layers, strict=True):
        old_weight, old_bias = ours.network.parameters(own)
        weight, bias = theirs.network.parameters(other)
        if (norm := _batch_norm_behind(ours, own)) and not _batch_norm_behind(theirs, other):
            scale = next(node.operator for node in reversed(ours.network.nodes) if node.name == norm.output[0])
            assert isinstance(scale, Scale)
            factor = scale.weight.reshape(len(bias), -1)[:, 0]
            weight = np.divide(weight.T, factor, out=old_weight.T.copy(), where=factor != 0).T
            mean = numpy_helper.to_array(stored[norm.input[3]])
            if norm.input[2] in stored:  # the BatchNorm's own bias takes the change, as the layer often has none
                tensors[norm.input[2]], bias = bias - factor * (old_bias - mean), old_bias
            else:
                bias = mean + bias / factor
        parameters[own] = weight, bias
    changed = changed_tensors(ours.network, ours.network.with_parameters(parameters))
    return tensors | {slot.tensor: values for slot, values in changed}


def _batch_norm_behind(model: Model, layer: int) -> onnx.NodeProto | None:
    name, nodes = model.network.nodes[layer].name, model.stored.proto.graph.node
    return next((node for node in nodes if node.op_type == "BatchNormalization" and node.input[0] == name), None)
