"""The state of one ONNX import: which tensors are constants, and the nodes built so far."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from vere_spec.network.graph import Node
from vere_spec.operators import Operator, Scale, Select, Slot


class Unsupported(Exception):
    """The graph is valid ONNX, but uses something that we cannot bound. The message names it."""


@dataclass(frozen=True)
class Activation:
    """A tensor that depends on the input: a node's flat value, seen in this shape."""

    node: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> Activation:
        return replace(self, shape=shape)


Value = Activation | np.ndarray


@dataclass(frozen=True)
class Call:
    """One ONNX node with its arguments looked up. An omitted optional input is None."""

    index: int
    proto: onnx.NodeProto
    arguments: list[Value | None]

    @property
    def depends_on_input(self) -> bool:
        return any(isinstance(value, Activation) for value in self.arguments)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (onnx.helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        value = next(found, default)
        return value.decode() if isinstance(value, bytes) else value

    def activation(self, position: int = 0) -> Activation:
        value = self.arguments[position]
        if not isinstance(value, Activation):
            raise self.unsupported(f"with a constant as input {position}")
        return value

    def optional(self, position: int) -> np.ndarray | None:
        value = self.arguments[position] if position < len(self.arguments) else None
        if isinstance(value, Activation):
            raise self.unsupported(f"whose input {position} depends on the network's input")
        return value

    def constant(self, position: int) -> np.ndarray:
        value = self.optional(position)
        assert value is not None  # onnxruntime has accepted the graph
        return value.astype(np.float64)

    def slot(self, position: int, transposed: bool = False, scale: float = 1.0) -> Slot | None:
        tensor = self.optional(position)
        if tensor is None or scale == 0:
            return None
        return Slot(self.index, position, tensor.shape, tensor.dtype, transposed, scale)

    def unsupported(self, detail: str = "") -> Unsupported:
        return Unsupported(f"{self.proto.op_type} {detail}".strip())


class Builder:
    def __init__(self, model: onnx.ModelProto, source: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.model = model
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        self.nodes = [Node(Operator(), (), math.prod(shape), source)]
        self.types = {dtype}
        self.uses = Counter(name for node in model.graph.node for name in node.input)
        self.uses.update(output.name for output in model.graph.output)
        self.quotients = {node.output[0] for node in model.graph.node if node.op_type == "Div"}
        self.name = source
        """The tensor being built."""

    @property
    def tiny(self) -> float:
        """The smallest number that every type used so far holds with full precision."""
        return max(float(np.finfo(kind).tiny) for kind in self.types)

    def add(self, operator: Operator, *inputs: Activation, shape: tuple[int, ...] | None = None) -> Activation:
        shape = inputs[0].shape if shape is None else shape
        self.nodes.append(Node(operator, tuple(x.node for x in inputs), math.prod(shape), self.name))
        return Activation(len(self.nodes) - 1, shape)

    def select(self, index: np.ndarray, *inputs: Activation) -> Activation:
        """The entries `index` of the inputs laid end to end. A mere change of shape adds no node."""
        if len(inputs) == 1 and np.array_equal(index.ravel(), np.arange(inputs[0].size)):
            return inputs[0].reshaped(*index.shape)
        return self.add(Select(index.ravel()), *inputs, shape=index.shape)

    def broadcast(self, x: Activation, shape: tuple[int, ...]) -> Activation:
        return self.select(np.broadcast_to(np.arange(x.size).reshape(x.shape), shape), x)

    def stack(self, *inputs: Activation) -> Activation:
        """The inputs, broadcast together, along a new first axis."""
        shape, starts = np.broadcast_shapes(*(x.shape for x in inputs)), np.cumsum([0, *(x.size for x in inputs)])
        numbers = (np.arange(x.size).reshape(x.shape) + start for x, start in zip(inputs, starts, strict=False))
        return self.select(np.stack([np.broadcast_to(part, shape) for part in numbers]), *inputs)

    def swap_last_axes(self, x: Activation) -> Activation:
        return self.select(np.arange(x.size).reshape(x.shape).swapaxes(-1, -2), x)

    def scale(self, x: Activation, factor: Any = 1.0, shift: Any = 0.0, roundings: int = 1) -> Activation:
        """`factor * x + shift`, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(x.shape, np.shape(factor), np.shape(shift))
        factor, shift = (np.broadcast_to(part, shape).astype(np.float64).ravel() for part in (factor, shift))
        x = self.broadcast(x, shape)
        if (factor == 1).all() and not shift.any():
            return x
        return self.add(Scale(factor, shift, roundings=roundings), x)
