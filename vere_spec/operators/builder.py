"""The state of one ONNX import: the nodes built so far, and the steps that many rules share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from vere_spec.operators.arithmetic import Scale
from vere_spec.operators.base import Node, Operator
from vere_spec.operators.layout import Select
from vere_spec.operators.table import PATTERNS, RULES, Call, Value, Variable

Run = Callable[[Call, list[np.ndarray | None]], list[np.ndarray]]
"""Runs one ONNX node on other arguments."""


class Builder:
    def __init__(self, model: onnx.ModelProto, source: str, size: int, dtype: np.dtype, run: Run) -> None:
        self.run = run
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        self.nodes = [Node(Operator(), (), size, source)]
        self.input, self.picks = Variable(0, (size,)), {0: np.arange(size)}
        """All inputs end to end, and for each node that only picks among them, their indices."""
        self.types = {dtype}
        self.uses = Counter(name for node in model.graph.node for name in node.input)
        self.uses.update(output.name for output in model.graph.output)
        self.quotients = {node.output[0] for node in model.graph.node if node.op_type == "Div"}
        self.name = source
        """The tensor being built."""
        self.origins: dict[Variable, Call] = {}
        """The ONNX node that made each variable, and did not merely pass it on as an Identity does."""

    @property
    def format(self) -> np.finfo[Any]:
        """The limits of the coarsest type used so far."""
        return np.finfo(min(self.types, key=lambda kind: kind.itemsize))

    @property
    def tiny(self) -> float:
        """The smallest number that every type used so far holds with full precision."""
        return float(self.format.tiny)

    def lower(self, call: Call) -> Value | list[Value]:
        """The outputs of a node, by the first pattern that fits, or else by its operator's rule."""
        found = (pattern(self, call) for pattern in PATTERNS.get(call.proto.op_type, ()))
        outputs = next(filter(None, found), None) or RULES[call.proto.op_type](self, call)
        if isinstance(outputs, Variable) and outputs not in call.variables:
            self.origins.setdefault(outputs, call)
        return outputs

    def add(self, operator: Operator, *inputs: Variable, shape: tuple[int, ...] | None = None) -> Variable:
        shape = inputs[0].shape if shape is None else shape
        self.nodes.append(Node(operator, tuple(x.node for x in inputs), math.prod(shape), self.name))
        return Variable(len(self.nodes) - 1, shape)

    def limited(self, x: Variable, lower: Any, upper: Any) -> Variable:
        """Note that the node just built for `x` only picks among values within these limits, which broadcast to it."""
        lower, upper = (np.broadcast_to(end, x.shape).ravel() if np.ndim(end) else float(end) for end in (lower, upper))
        self.nodes[x.node] = replace(self.nodes[x.node], limits=(lower, upper))
        return x

    def select(self, index: np.ndarray, *inputs: Variable) -> Variable:
        """The entries `index` of the inputs laid end to end. A mere change of shape adds no node."""
        if all(x.node in self.picks for x in inputs) and not _is_reshape(index, inputs):
            index, inputs = np.concatenate([*(self.picks[x.node] for x in inputs), [-1]])[index], (self.input,)
        if _is_reshape(index, inputs):
            return inputs[0].reshaped(*index.shape)
        y = self.add(Select(index.ravel()), *inputs, shape=index.shape)
        if inputs == (self.input,):
            self.picks[y.node] = index.ravel()
        return y

    def variable(self, value: Value) -> Variable:
        """A constant becomes a node that ignores the input."""
        if isinstance(value, Variable):
            return value
        return self.scale(self.select(np.full(value.shape, -1), Variable(0, (self.nodes[0].size,))), shift=value)

    def broadcast(self, x: Variable, shape: tuple[int, ...]) -> Variable:
        return self.select(np.broadcast_to(np.arange(x.size).reshape(x.shape), shape), x)

    def stack(self, *inputs: Variable) -> Variable:
        """The inputs, broadcast together, along a new first axis."""
        shape, starts = np.broadcast_shapes(*(x.shape for x in inputs)), np.cumsum([0, *(x.size for x in inputs)])
        numbers = (np.arange(x.size).reshape(x.shape) + start for x, start in zip(inputs, starts, strict=False))
        return self.select(np.stack([np.broadcast_to(part, shape) for part in numbers]), *inputs)

    def swap_last_axes(self, x: Variable) -> Variable:
        return self.select(np.arange(x.size).reshape(x.shape).swapaxes(-1, -2), x)

    def scale(self, x: Variable, factor: Any = 1.0, shift: Any = 0.0, roundings: int = 1) -> Variable:
        """`factor * x + shift`, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(x.shape, np.shape(factor), np.shape(shift))
        factor, shift = (np.broadcast_to(part, shape).astype(np.float64).ravel() for part in (factor, shift))
        x = self.broadcast(x, shape)
        if (factor == 1).all() and not shift.any():
            return x
        return self.add(Scale(factor, shift, roundings=roundings), x)


def _is_reshape(index: np.ndarray, inputs: tuple[Variable, ...]) -> bool:
    return len(inputs) == 1 and np.array_equal(index.ravel(), np.arange(inputs[0].size))
