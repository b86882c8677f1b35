"""The last nodes of a graph whose outputs are chosen, as a whole, by a test: as ONNX has them, with their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.network.ports import Port
from vere_spec.network.runtime import Runtime, open_session

MOVING = ("Concat", "Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze", "ZipMap")
_LOGIC = ("And", "Greater", "Less", "Max", "Min", "Not", "Or", "ReduceMax", "ReduceMin", "Where")
_READ = (*MOVING, *_LOGIC, "Abs", "Add", "Cast", "MatMul")


class Entries(NamedTuple):
    tensor: str
    places: np.ndarray
    """Into the flattened tensor."""


class Choice(NamedTuple):
    test: str
    """A tensor with one truth value."""
    otherwise: Entries
    chosen: Entries


@dataclass(frozen=True, eq=False)
class Tail:
    nodes: dict[str, onnx.NodeProto]
    """By their result, in evaluation order. A tensor that some other kind of node makes may hold anything."""
    constants: dict[str, np.ndarray]
    examples: dict[str, np.ndarray]
    """Every tensor of these nodes at one input, for its shape and type."""
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: onnx.ModelProto, runtime: Runtime, x: np.ndarray) -> Tail | None:
        """None if the outputs come from no choice, or the model does not run at `x` [inputs]."""
        graph, nodes, needed = model.graph, {}, set(runtime.output_names)
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for node in reversed(graph.node):
            if node.domain in ("", "ai.onnx") or (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
                if node.op_type == "Constant":
                    stored.update((node.output[0], part.t) for part in node.attribute if part.name == "value")
                elif node.op_type in _READ and node.output[0] in needed:
                    nodes[node.output[0]] = node
                    needed.update(filter(None, node.input))
        last = nodes.get(runtime.output_names[0])
        while last and last.op_type in MOVING and (last.op_type != "Gather" or last.input[1] in stored):
            last = nodes.get(last.input[0])
        if not last or last.op_type not in ("Gather", "Where"):
            return None
        constants = {name: numpy_helper.to_array(stored[name]) for name in needed & stored.keys()}
        examples = _run(model, sorted(needed - stored.keys()), runtime.feed(x))
        if examples is None:
            return None
        in_order = dict(reversed(nodes.items()))
        return cls(in_order, constants, constants | examples, runtime.input_ports, tuple(runtime.output_names))

    @cached_property
    def of_inputs(self) -> frozenset[str]:
        """The tensors that the nodes compute from inputs and constants alone, with no choice."""
        known = {"", *self.constants, *(port.name for port in self.inputs)}
        for name, node in self.nodes.items():
            if known.issuperset(node.input) and not self.choice(Entries(name, np.zeros(0, int))):
                known.add(name)
        return frozenset(known)

    def readers(self, name: str) -> set[str]:
        """The tensor, and all that the nodes compute from it."""
        found = {name}
        for result, node in self.nodes.items():
            if not found.isdisjoint(node.input):
                found.add(result)
        return found

    def sources(self, name: str) -> Sequence[str]:
        """The tensors whose entries make up this one, if its node only moves entries. Otherwise none."""
        node = self.nodes.get(name)
        if not node or node.op_type not in MOVING or (node.op_type == "Gather" and node.input[1] not in self.constants):
            return ()
        return node.input if node.op_type == "Concat" else node.input[:1]

    def moved(self, name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Applies that node to arrays in the shapes of its sources, which may have further axes behind."""
        node = self.nodes[name]
        rank = self.examples[node.input[0]].ndim
        if node.op_type == "Concat":
            return np.concatenate(parts, attribute(node, "axis") % rank)
        if node.op_type == "Gather":
            return parts[0].take(self.constants[node.input[1]], attribute(node, "axis", 0) % rank)
        return parts[0].reshape(self.examples[name].shape + parts[0].shape[rank:])

    def origin(self, *parts: Entries) -> Entries | None:
        """Follows the entries, laid end to end, back through nodes that only move them. None if they part ways."""
        ends: set[str] = set()
        index = np.concatenate([self._followed(*part, ends) for part in parts])
        return Entries(ends.pop(), index) if len(ends) == 1 else None

    def whole(self, name: str) -> Entries:
        return Entries(name, np.arange(self.examples[name].size))

    def _numbered(self, name: str) -> np.ndarray:
        return self.whole(name).places.reshape(self.examples[name].shape)

    def _followed(self, name: str, index: np.ndarray, ends: set[str]) -> np.ndarray:
        if not (sources := self.sources(name)):
            ends.add(name)
            return index
        starts = np.cumsum([0, *(self.examples[source].size for source in sources)])
        numbered = [self._numbered(source) + start for source, start in zip(sources, starts, strict=False)]
        places = self.moved(name, numbered).ravel()[index]
        owners = np.searchsorted(starts, places, "right") - 1
        for owner in np.unique(owners):
            own = owners == owner
            places[own] = self._followed(sources[owner], places[own] - starts[owner], ends)
        return places

    def choice(self, entries: Entries) -> Choice | None:
        """A Where, or as before opset 9 a Gather of one of two rows by a truth value that is cast to an index."""
        node, shape = self.nodes.get(entries.tensor), self.examples[entries.tensor].shape
        if node and node.op_type == "Where":
            test, chosen, otherwise = node.input
        elif node and node.op_type == "Gather" and attribute(node, "axis", 0) == 0:
            pair, cast = (self.nodes.get(name) for name in node.input)
            if not (pair and cast and pair.op_type == "Concat" and cast.op_type == "Cast" and len(pair.input) == 2):
                return None
            (test,), (otherwise, chosen) = cast.input, pair.input
            rows = {self.examples[side].shape for side in pair.input}
            if attribute(pair, "axis") != 0 or rows != {shape} or shape[0] != 1:
                return None
        else:
            return None
        if self.examples[test].size != 1 or self.examples[test].dtype != bool:
            return None
        places = (np.broadcast_to(self._numbered(side), shape).ravel()[entries.places] for side in (otherwise, chosen))
        return Choice(test, *map(Entries, (otherwise, chosen), places))

    def axes(self, name: str) -> tuple[int, ...] | None:
        """Those that a Reduce node names; None if it names none, or computes them."""
        node = self.nodes[name]
        given = self.constants.get(node.input[1], ()) if node.input[1:] else attribute(node, "axes", ())
        return tuple(int(axis) % self.examples[node.input[0]].ndim for axis in np.ravel(given)) or None


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(part) for part in node.attribute if part.name == name), default)


def _run(model: onnx.ModelProto, names: list[str], feed: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    inner = [name for name in names if name not in feed]
    listed = {value.name for value in model.graph.output}
    probed.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in inner if name not in listed)
    try:
        values = open_session(probed.SerializeToString(), optimise=False).run(inner, feed)
    except Exception:  # onnxruntime's errors share no narrower base class
        return None
    arrays = (np.zeros((len(v), len(v[0])), np.float32) if isinstance(v, list) else v for v in values)  # a ZipMap's
    return feed | dict(zip(inner, arrays, strict=True))
