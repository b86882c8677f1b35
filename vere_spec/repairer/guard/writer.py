"""Writing ONNX nodes at any opset from 8 on. A tensor is [rows, candidates, entries], and a flag is 0 or 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

TESTING, REPLACING = "test", "replace"
"""The stages, which are part of each name. The constants of the second bear only on outputs that fail the test."""


class Writer:
    """Calling it adds a node and returns its result's name. Numbers become constants, of the type `kind` if floats."""

    def __init__(self, prefix: str, opset: int, kind: np.dtype) -> None:
        self.prefix, self.opset, self.kind, self.stage = prefix, opset, kind, TESTING
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{self.prefix}{self.stage}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def constant(self, value: Any, kind: np.dtype | None = None) -> str:
        array = np.asarray(value)
        array = array.astype(kind or {"f": self.kind, "i": np.dtype(np.int64)}.get(array.dtype.kind, array.dtype))
        key = self.stage, array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
        name = f"{self.prefix}{self.stage}/constant_{len(self.constants)}"
        return self.constants.setdefault(key, numpy_helper.from_array(array, name)).name

    def cast(self, x: str, kind: np.dtype | None = None) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(kind or self.kind))

    def joined(self, parts: Sequence[str], axis: int = 2) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis)

    def take(self, x: str, index: Any, axis: int = 2) -> str:
        return self("Gather", x, np.asarray(index, np.int64), axis=axis)

    def reduce(self, kind: str, x: str, axis: int = 2, keep: bool = True) -> str:
        if self.opset >= (13 if kind == "Sum" else 18):
            return self(f"Reduce{kind}", x, [axis], keepdims=int(keep))
        return self(f"Reduce{kind}", x, axes=[axis], keepdims=int(keep))

    def grouped(self, kind: str, x: str, groups: Sequence[Sequence[int] | np.ndarray]) -> str:
        """The Min or the Max of each group of entries. Of flags, those are `and` and `or`."""
        if (longest := max(map(len, groups))) == 1:
            return self.take(x, [group[0] for group in groups])
        return self.reduce(kind, self.take(x, [np.resize(group, longest) for group in groups]), 3, keep=False)

    def best(self, operator: str, x: str, axis: int = 2) -> str:
        """ArgMin or ArgMax, without that axis. Old opsets have them for float32 alone."""
        is_direct = self.kind == np.float32 or self.opset >= 11
        return self(operator, x if is_direct else self.cast(x, np.dtype(np.float32)), axis=axis, keepdims=0)

    def choose(self, test: str, chosen: str, otherwise: str) -> str:
        """`otherwise` keeps even the sign of a zero. Opset 8 has no Where, and there the batch must be one row."""
        if self.opset >= 9:
            return self("Where", test, chosen, otherwise)
        return self(
            "Gather", self.joined([otherwise, chosen], 0), self.cast(self("Reshape", test, [1]), np.dtype(np.int64))
        )
