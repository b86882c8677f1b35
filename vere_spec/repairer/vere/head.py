"""Cutting a classifier at a dense hidden layer. Only what lies behind the cut has to be a graph that we can read."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import helper

from vere_spec.errors import InputError
from vere_spec.network.importer import read_graph
from vere_spec.network.model import Model
from vere_spec.network.ports import Port
from vere_spec.network.runtime import Runtime
from vere_spec.operators import Dense, Unsupported
from vere_spec.repairer.vere.hidden import NEEDED, HiddenLayer

_DENSE = ("Gemm", "MatMul")
_NORMALISING = ("Softmax", "LogSoftmax", "Identity", "ZipMap")
"""Left off the end before the graph is read. They change no decision."""
TRIES = 4
"""How many dense layers, from the end, are tried when none is named."""


def cut(model: Model, layer: int | None) -> tuple[Runtime, HiddenLayer]:
    """What lies in front of a layer, and the layer in a network that runs from there to the classes' raw scores.

    `layer` counts the dense and convolutional layers, from the end if negative. By default it is the last hidden one.
    """
    graph, layers = model.stored.proto.graph, _layers(model)
    dense = [number for number, (index, _) in enumerate(layers[:-1], 1) if graph.node[index].op_type in _DENSE]
    wanted = dense[::-1][:TRIES] if layer is None else [layer if layer >= 0 else len(layers) + 1 + layer]
    for number in wanted:
        with suppress(Unsupported):
            if number in dense and (parts := _cut_at(model, *layers[number - 1])):
                return parts[0], replace(parts[1], number=number)
    if layer is None:
        raise InputError(f"{model.path}: removing a backdoor needs {NEEDED}, and this model has none.")
    raise InputError(f"{model.path}: --layer {layer} is not {NEEDED}. Its dense hidden layers are {dense}.")


def _layers(model: Model) -> list[tuple[int, str]]:
    """The index of each node that applies weights, and the tensor that it applies them to."""
    varying, found = {port.name for port in model.runtime.input_ports}, []
    for index, node in enumerate(model.stored.proto.graph.node):
        operands = [name for name in node.input[:2] if name in varying]
        if node.op_type in (*_DENSE, "Conv", "ConvTranspose") and len(operands) == 1:
            found.append((index, operands[0]))
        if varying.intersection(node.input) or any(attribute.HasField("g") for attribute in node.attribute):
            varying.update(filter(None, node.output))
    return found


def _cut_at(model: Model, index: int, tensor: str) -> tuple[Runtime, HiddenLayer] | None:
    proto, kind = onnx.ModelProto(), model.runtime.working_type
    proto.CopyFrom(model.stored.proto)
    graph, element = proto.graph, helper.np_dtype_to_tensor_dtype(kind)
    scores, features, behind = model.runtime.output_names[0], f"{tensor} at the cut", list(graph.node[index:])
    for node in reversed(behind):
        if node.op_type in _NORMALISING and node.output[0] == scores:
            scores = node.input[0]

    del graph.node[index:], graph.output[1:]
    graph.node.append(helper.make_node("Cast", [tensor], [features], to=element))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(features, element, None))
    front = Runtime(proto, str(model.path), model.runtime.input_shape)

    del graph.node[index:]
    graph.node.extend(behind)
    graph.output[0].name = scores
    graph.output.extend(model.stored.proto.graph.output)
    network = read_graph(proto, [Port(tensor, front.output_ports[0].shape, kind=kind)], [scores]).network
    if network.last.keeps_order:
        network, _ = network.split_activation()
    first = next((i for i, node in enumerate(network.nodes) if isinstance(node.operator, Dense)), 0)
    layer = HiddenLayer.at(network, first) if first in network.layers else None
    return (front, layer) if layer else None
