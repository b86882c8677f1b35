"""The table from ONNX's operators to the rules that import them, and what a rule is given."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx

from vere_spec.operators.base import Slot

FLOAT_TYPES = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""Every ONNX operator that can be bounded. A rule takes the `Builder` and a `Call`, and returns the node's outputs."""


def imports(*kinds: str) -> Callable[[Rule], Rule]:
    """Enter a function in the table as the rule for these ONNX operators."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return enter


PATTERNS: dict[str, list[Callable[..., Variable | None]]] = {}
"""Tried before an operator's rule. Each may read a node and those that feed it as one function, or return None."""


def recognises(kind: str) -> Callable[[Rule], Rule]:
    """Enter a function in the table as a pattern that ends in this ONNX operator."""

    def enter(pattern: Rule) -> Rule:
        PATTERNS.setdefault(kind, []).append(pattern)
        return pattern

    return enter


class Unsupported(Exception):
    """The graph is valid ONNX, but uses something that we cannot bound. The message names it."""


@dataclass(frozen=True)
class Variable:
    """A tensor that depends on the input: a node's flat value, seen in this shape."""

    node: int
    shape: tuple[int, ...]
    integer: np.dtype | None = None
    """Its type, if it holds integers. Only `lookup.py` passes such a tensor to a rule."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def entries(self) -> np.ndarray:
        """The flat index of each entry."""
        return np.arange(self.size).reshape(self.shape)

    def reshaped(self, *shape: int) -> Variable:
        return replace(self, shape=shape)


Value = Variable | np.ndarray


@dataclass(frozen=True)
class Call:
    """One ONNX node with its arguments looked up. An omitted optional input is None."""

    index: int
    proto: onnx.NodeProto
    arguments: list[Value | None]

    @property
    def variables(self) -> list[Variable]:
        return [value for value in self.arguments if isinstance(value, Variable)]

    @property
    def depends_on_input(self) -> bool:
        return bool(self.variables)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (onnx.helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        value = next(found, default)
        return value.decode() if isinstance(value, bytes) else value

    def variable(self, position: int = 0) -> Variable:
        value = self.arguments[position]
        if not isinstance(value, Variable):
            raise self.unsupported(f"with a constant as input {position}")
        return value

    def optional(self, position: int) -> np.ndarray | None:
        value = self.arguments[position] if position < len(self.arguments) else None
        if isinstance(value, Variable):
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
        transposes = (((tensor.size // tensor.shape[-1], tensor.shape[-1]), (1, 0)),) if transposed else ()
        return Slot(self.proto.input[position], tensor.shape, tensor.dtype, scale, transposes)

    def unsupported(self, detail: str = "") -> Unsupported:
        return Unsupported(f"{self.proto.op_type} {detail}".strip())
