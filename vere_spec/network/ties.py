"""Tied parameters: layers that read one tensor. No two slots are left with one tensor, so no change can untie them.

Uses of a weight that do not depend on one another, as in a twin network, become one layer over their stacked inputs.
Any other shared tensor loses its slots, and so stays as it is.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from vere_spec.network.graph import Network, renumbered
from vere_spec.operators import Conv, Dense, Node, Scale, Select, Slot, Weighted

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def tied(network: Network, graph: Sequence[onnx.NodeProto], constants: Mapping[str, np.ndarray]) -> Network:
    """`network` was read from some of the nodes `graph`. `constants` has the stored tensors and those it computed."""
    views = {node.output[0]: node for node in graph if node.op_type in _VIEWS}
    network = _with_slots(network, lambda slot: _behind_views(slot, views, constants))
    network = merge_layers(network, lambda layer: layer.weight_slot and layer.weight_slot.tensor)
    sources, uses = _constant_uses(graph, constants)
    stored = constants.keys() - {name for node in graph if node.op_type != "Constant" for name in node.output}
    weights = {name for name in stored if constants[name].size > 1 and constants[name].dtype != np.int64}

    def if_sole_reader(slot: Slot) -> Slot | None:
        """Of its tensor, and of the weights that the graph computes that tensor from."""
        if slot.attribute:
            return slot
        family = {slot.tensor} | (sources[slot.tensor] & weights)
        return slot if all(uses[name] == slot.uses for name in family) else None

    return _with_slots(network, if_sole_reader)


def changing_only(network: Network, tensors: Container[str]) -> Network:
    return _with_slots(network, lambda slot: slot if slot.tensor in tensors else None)


def _with_slots(network: Network, change: Callable[[Slot], Slot | None]) -> Network:
    nodes = list(network.nodes)
    for i, node in enumerate(nodes):
        if isinstance(layer := node.operator, Weighted):
            weight, bias = (slot and change(slot) for slot in (layer.weight_slot, layer.bias_slot))
            if (weight, bias) != (layer.weight_slot, layer.bias_slot):  # a copy would work out its windows again
                nodes[i] = replace(node, operator=replace(layer, weight_slot=weight, bias_slot=bias))
    return replace(network, nodes=tuple(nodes))


def _behind_views(slot: Slot, views: Mapping[str, onnx.NodeProto], constants: Mapping[str, np.ndarray]) -> Slot:
    while view := views.get(slot.tensor):
        slot = replace(slot, tensor=view.input[0], shape=constants[view.input[0]].shape)
        if view.op_type == "Transpose":
            order = tuple(view.attribute[0].ints if view.attribute else reversed(range(len(slot.shape))))
            slot = replace(slot, transposes=((slot.shape, order), *slot.transposes))
    return slot


def _constant_uses(
    graph: Sequence[onnx.NodeProto], constants: Mapping[str, np.ndarray]
) -> tuple[dict[str, set[str]], Counter[str]]:
    """The tensors that each constant is made from, itself included, and how often each meets the network's input."""
    sources, uses = {name: {name} for name in constants}, Counter[str]()
    for node in graph:
        read = [] if node.op_type in ("Shape", "Size") else [name for name in node.input if name]
        if all(name in sources for name in read) and not any(part.HasField("g") for part in node.attribute):
            sources |= {output: {output}.union(*(sources[name] for name in read)) for output in node.output}
        else:
            uses.update(source for name in read for source in sources.get(name, ()))
    return sources, uses


def merge_layers(network: Network, identity: Callable[[Dense | Conv], Hashable]) -> Network:
    """Make one layer of those with the same `identity`, where that is possible. None stands for no identity."""

    def groups() -> dict[Hashable, list[int]]:
        found = defaultdict(list)
        for i, node in enumerate(network.nodes):
            if isinstance(node.operator, Dense | Conv) and (key := identity(node.operator)):
                found[key].append(i)
        return found

    for key in [key for key, group in groups().items() if len(group) > 1]:
        network = replace(network, nodes=_merged(network.nodes, groups()[key]))
    return network


def _merged(nodes: tuple[Node, ...], group: list[int]) -> tuple[Node, ...]:
    """The nodes with one layer in place of `group`, or as they are if it is not one layer at several positions."""
    later: set[int] = set()
    for i, node in enumerate(nodes):
        if any(j in later or j in group for j in node.inputs):
            later.add(i)
    layers = [layer.as_conv() for i in group if isinstance(layer := nodes[i].operator, Dense | Conv)]
    first = layers[0]
    if later.intersection(group) or not all(_same_weight(first, layer) for layer in layers):
        return nodes

    share_bias = all(np.array_equal(first.bias, c.bias) and _same_slot(first.bias_slot, c.bias_slot) for c in layers)
    conv, inputs, outputs = Conv.stacked(layers)
    conv = replace(
        conv,
        bias=first.bias if share_bias else np.zeros_like(first.bias),
        weight_slot=_for_all([layer.weight_slot for layer in layers]),
        bias_slot=_for_all([layer.bias_slot for layer in layers]) if share_bias else None,
    )
    # New nodes have negative keys. Each of the group becomes a selection from the one layer's outputs.
    name, sources = nodes[group[0]].name, tuple(nodes[i].inputs[0] for i in group)
    result = {i: node for i, node in enumerate(nodes) if i not in later and i not in group}
    result[-1] = Node(Select(inputs), sources, inputs.size, name)
    result[-2] = Node(conv, (-1,), int(np.prod(conv.output_shape)), name)
    for i, layer, index in zip(group, layers, outputs, strict=True):
        part = replace(nodes[i], operator=Select(index), inputs=(-2,))
        if not share_bias:
            result[-2 - i], bias = part, layer.bias.repeat(part.size // len(layer.bias))
            part = replace(part, operator=Scale(np.ones(part.size), bias, roundings=2), inputs=(-2 - i,))
        result[i] = part
    return renumbered(result | {i: nodes[i] for i in sorted(later)})


def _same_weight(first: Conv, second: Conv) -> bool:
    forms = [(conv.strides, conv.dilations, conv.groups, conv.factor) for conv in (first, second)]
    same_values = forms[0] == forms[1] and np.array_equal(first.weight, second.weight)
    return same_values and _same_slot(first.weight_slot, second.weight_slot)


def _same_slot(first: Slot | None, second: Slot | None) -> bool:
    if first is None or second is None:
        return first is second
    numbers = np.arange(np.prod(first.shape))
    same_tensor = (first.tensor, first.scale) == (second.tensor, second.scale)
    return same_tensor and np.array_equal(first.laid_out(numbers), second.laid_out(numbers))


def _for_all(slots: list[Slot | None]) -> Slot | None:
    return slots[0] and replace(slots[0], uses=sum(slot.uses for slot in slots if slot))
