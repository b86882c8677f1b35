"""Putting a guard into a graph, between the scores and whatever reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
import onnx
from onnx import helper, version_converter

from vere_spec.errors import InputError
from vere_spec.network.importer import GUARD_NOTE
from vere_spec.network.model import Model
from vere_spec.network.ports import UNGUARDED, deciding_node, map_input
from vere_spec.network.tail import attribute
from vere_spec.repairer.guard.writer import Writer

ANY_OPSET = 13
"""For a model that imports none."""


class Wiring:
    """The guard takes over the scores' names, so that a label or a ZipMap that is computed from them follows it."""

    def __init__(self, model: Model) -> None:
        self._path, self._ports = model.path, model.runtime.output_ports
        if len({port.kind for port in self._ports}) > 1 or self._ports[0].kind == np.float16:
            raise InputError(f"{self._path}: a guard needs outputs that are all float32 or all float64.")
        self.proto = _with_opset(model, 9 if _has_open_batch(model) else 8)
        graph = self.proto.graph
        self._scores = [map_input(graph, port.name) for port in self._ports]
        if not {name for node in graph.node for name in node.output}.issuperset(self._scores):
            raise InputError(f"{self._path}: an output is a constant or an input, so there is nothing to guard.")
        names = [name for node in graph.node for name in (node.name, *node.input, *node.output)]
        prefixes = (f"guard{number if number > 1 else ''}/" for number in count(1))
        prefix = next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names))
        self.g = g = Writer(prefix, _opset(self.proto), self._ports[0].kind)

        self._deciders: dict[str, tuple[onnx.NodeProto, int]] = {}
        """The nodes that pick a label by other numbers than the scores, with the scores that they agree with."""
        self.unguarded_labels: list[str] = []
        for label in model.runtime.labels:
            if not any(set(node.input) & set(self._scores) for node in _upstream(graph, [label])):
                rows = (i for i, port in enumerate(self._ports) if port.shape[-1:] == (port.size,))
                found = {
                    node.output[0]: (node, i)
                    for i in rows
                    if (node := deciding_node(graph, label, self._ports[i].name))
                }
                self._deciders |= found
                self.unguarded_labels += [label] * (not found)
        self._old = {name: prefix[:-1] + UNGUARDED + name for name in (*self._scores, *self._deciders)}
        self._rows = [
            g("Reshape", self._old[name], [-1, 1, port.size])
            for name, port in zip(self._scores, self._ports, strict=True)
        ]
        self.y = g.joined(self._rows)
        """[rows, 1, outputs], as the model gives them."""

    def finish(self, y: str) -> onnx.ModelProto:
        """The model with the outputs `y`."""
        g, graph = self.g, self.proto.graph
        g.nodes[-1].doc_string = GUARD_NOTE
        for name, port in zip(self._scores, self._ports, strict=True):
            own = y if len(self._ports) == 1 else g.take(y, port.indices)
            g("Reshape", own, g("Shape", self._old[name]))
            g.nodes[-1].output[0] = name
        for name, (node, number) in self._deciders.items():
            self._write_label(node, number)
            g.nodes[-1].output[0] = name

        front = _upstream(graph, self._old)
        places = set(map(id, front))
        behind = [node for node in graph.node if id(node) not in places]
        for node in (inner for outer in front for inner in _with_inner_nodes(outer)):
            for names in (node.input, node.output):
                names[:] = [self._old.get(name, name) for name in names]
        nodes = [*front, *g.nodes, *behind]
        result = onnx.ModelProto()
        result.CopyFrom(self.proto)
        del result.graph.node[:]
        result.graph.node.extend(nodes)
        result.graph.initializer.extend(constants := list(g.constants.values()))
        if result.ir_version < 4:  # these versions list every initializer as an input
            result.graph.input.extend(helper.make_tensor_value_info(c.name, c.data_type, c.dims) for c in constants)
        return result

    def _write_label(self, node: onnx.NodeProto, number: int) -> None:
        """By the highest score wherever the scores have changed, through this guard or a later one."""
        g, old = self.g, self._old[node.output[0]]
        scores = g("Reshape", self._scores[number], [-1, 1, self._ports[number].size])
        label = g.best("ArgMax", scores)
        if node.op_type != "ArgMax":
            lists = (attribute(node, f"classlabels_{kind}") for kind in ("strings", "ints", "int64s"))
            classes = next(filter(None, lists))
            label = g("Gather", np.array(classes, object if isinstance(classes[0], bytes) else int), label)
        change = g.reduce("Sum", g("Abs", g("Sub", scores, self._rows[number])))
        is_changed = g("Not", g("Less", change, float(np.finfo(g.kind).tiny)))
        label = g.choose(g("Reshape", is_changed, [-1, 1]), label, g("Reshape", old, [-1, 1]))
        g("Reshape", label, g("Shape", old))


def _has_open_batch(model: Model) -> bool:
    """Raises unless each tensor has a fixed size for each row of the batch, and the rows come first."""
    runtime, shapes = (
        model.runtime,
        {value.name: value.type.tensor_type.shape for value in model.stored.proto.graph.input},
    )
    places = {
        tuple(i for i, dim in enumerate(shapes[port.name].dim) if dim.dim_value < 1) for port in runtime.input_ports
    }
    ports = *runtime.input_ports, *(port for port in runtime.output_ports if len(port.shape) > 1)
    if places != {()} and (places != {(0,)} or any(port.shape[0] != 1 for port in ports)):
        raise InputError(
            f"{model.path}: a guard needs tensors of fixed sizes, apart from a batch that comes first in all of them. "
            "Export the model so."
        )
    return places != {()}


def _opset(proto: onnx.ModelProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def _with_opset(model: Model, least: int) -> onnx.ModelProto:
    """A copy of the model's file, converted if its opset is too old to choose between two tensors."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.stored.proto)
    if not (opset := _opset(proto)):
        proto.opset_import.append(helper.make_opsetid("", ANY_OPSET))
    elif opset < least:
        try:
            return version_converter.convert_version(proto, least)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(
                f"{model.path}: a guard needs opset {least}, and it has {opset}. Export it again."
            ) from error
    return proto


def _with_inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for inner in (inner for part in node.attribute for graph in (part.g, *part.graphs) for inner in graph.node):
        yield from _with_inner_nodes(inner)


def _upstream(graph: onnx.GraphProto, names: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that these tensors need, in the graph's order."""
    needed, nodes = set(names), []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(name for inner in _with_inner_nodes(node) for name in inner.input)
            nodes.append(node)
    return nodes[::-1]
