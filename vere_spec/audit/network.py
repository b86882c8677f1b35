"""A ReLU network as layers. Each is an affine function of earlier ones, which a runtime computes with rounding errors.

Values and coefficients are float64 arrays [rows, entries].
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

Rows = dict[int, np.ndarray]
DOUBLE_UNIT = 2.0**-53
LARGEST, NEGLIGIBLE = 1e100, 1e-100
"""No magnitude may exceed the first. Then the second covers every underflow in the auditor's own arithmetic."""


@dataclass(frozen=True)
class Scale:
    """A linear map that multiplies each entry by its weight. `backward` is the transpose of `forward`."""

    weight: np.ndarray

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * self.weight

    def backward(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.weight

    @cached_property
    def absolute(self) -> "Scale":
        return replace(self, weight=np.abs(self.weight))


@dataclass(frozen=True)
class Product(Scale):
    """`x @ weight`, where x is a matrix with as many rows as fit."""

    def forward(self, x: np.ndarray) -> np.ndarray:
        return (x.reshape(-1, len(self.weight)) @ self.weight).reshape(len(x), -1)

    def backward(self, rows: np.ndarray) -> np.ndarray:
        return (rows.reshape(-1, self.weight.shape[1]) @ self.weight.T).reshape(len(rows), -1)


@dataclass(frozen=True)
class Filters(Scale):
    """`weight @ x`, for weights [groups, filters, terms] and x [groups, terms, positions]."""

    def forward(self, x: np.ndarray) -> np.ndarray:
        return (self.weight @ x.reshape(len(x), *self.weight.shape[::2], -1)).reshape(len(x), -1)

    def backward(self, rows: np.ndarray) -> np.ndarray:
        return (self.weight.mT @ rows.reshape(len(rows), *self.weight.shape[:2], -1)).reshape(len(rows), -1)


@dataclass(frozen=True)
class Select(Scale):
    """`x[index]`, for an x of `size` entries, where the index -1 gives zero. The weight is one."""

    index: np.ndarray
    size: int

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.hstack([x, np.zeros((len(x), 1))]).take(self.index, axis=1)

    def backward(self, rows: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(self.index + 1, row, self.size + 1)[1:] for row in rows])


@dataclass(frozen=True)
class Node:
    """A sum of linear maps of earlier nodes, or a constant; or else the activated values of a layer."""

    size: int
    terms: tuple[tuple[int, Scale], ...] = ()
    constant: np.ndarray | None = None
    layer: int | None = None
    roundings: int = 0
    """The most that a term meets on its way from a layer or a constant to here, however the steps are fused."""
    gain: float = 1.0
    """The sum of all terms, if each layer's values were one and no constant were below one in magnitude."""


class Layer:
    """The node `end` as a function of the activated values of earlier layers, which are given by their numbers."""

    def __init__(self, nodes: list[Node], end: int) -> None:
        needed = {end}
        for i in range(end, -1, -1):
            needed.update(source for source, _ in nodes[i].terms if i in needed)
        self.run, self.end, self.last = {i: nodes[i] for i in sorted(needed)}, end, nodes[end]
        self.sources = [node.layer for node in self.run.values() if node.layer is not None]

    def forward(self, sources: Rows, absolute: bool = False, constants: bool = True) -> np.ndarray:
        values: Rows = {}
        for i, node in self.run.items():
            if node.layer is not None:
                values[i] = sources[node.layer]
            elif node.constant is not None:
                values[i] = constants * (np.abs(node.constant) if absolute else node.constant)[None]
            else:
                parts = [(map_.absolute if absolute else map_).forward(values[j]) for j, map_ in node.terms]
                values[i] = sum(parts[1:], parts[0])
        return values[self.end]

    def backward(self, rows: np.ndarray) -> tuple[Rows, np.ndarray]:
        """The coefficients on the sources, and the constant, that equal `rows` on this layer in exact arithmetic."""
        pending, found, constant = {self.end: rows}, {}, np.zeros(len(rows))
        for i, node in reversed(self.run.items()):
            rows = pending.pop(i)
            if node.layer is not None:
                found[node.layer] = rows
            elif node.constant is not None:
                constant += rows @ node.constant
            for j, map_ in node.terms:
                pending[j] = pending[j] + map_.backward(rows) if j in pending else map_.backward(rows)
        return found, constant

    @cached_property
    def _matrices(self) -> Rows:
        """The whole map's absolute matrices, unless they are large. Terms may cancel in them."""
        if self.last.size * max(node.size for node in self.run.values()) > 2**22:
            return {}
        return {k: np.abs(matrix.T) for k, matrix in self.backward(np.eye(self.last.size))[0].items()}

    def interval(self, lower: Rows, upper: Rows, rounding: "Rounding") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centre and radius of the computed values, and their error: infinite if a value may overflow."""
        centres, radii = {k: (upper[k] + lower[k]) / 2 for k in lower}, {k: (upper[k] - lower[k]) / 2 for k in lower}
        sizes = {k: np.maximum(-lower[k], upper[k]) for k in lower}
        growth = math.expm1(min(700, self.last.roundings * rounding.unit))  # at least (1 + u)^n - 1
        reach = (1 + growth) * self.last.gain * np.hstack([*sizes.values()]).max(axis=1, initial=1, keepdims=True)
        # Each operand and result may be flushed to zero, and that loss multiplied by the other factors of its term.
        underflow = np.where(reach < rounding.ceiling, 2 * (self.last.roundings + 1) * rounding.tiny * reach, np.inf)
        error = (growth + rounding.own * (1 + growth)) * self.forward(sizes, True) + underflow + NEGLIGIBLE
        parts = [radii[k] @ matrix for k, matrix in self._matrices.items()] or [self.forward(radii, True, False)]
        return self.forward(centres), sum(parts, error), error


class Rounding:
    """Of a network that runs in the type `kind`, or over the reals if that is None."""

    def __init__(self, kind: np.dtype | None, numbers: int) -> None:
        self.kind = kind
        self.unit = 0.0 if kind is None else float(np.finfo(kind).eps) / 2
        self.tiny = 0.0 if kind is None else float(np.finfo(kind).tiny)
        self.ceiling = LARGEST if kind is None else min(LARGEST, float(np.finfo(kind).max) / 4)
        self.own = 8 * DOUBLE_UNIT * (numbers + 64)
        """The auditor's relative error. In one pass a term meets under four roundings for each of the `numbers`."""

    def cast(self, box: np.ndarray) -> np.ndarray:
        """[2, inputs]: bounds on the inputs as the model gets them, from the float64 nearest to the exact ones."""
        return np.nextafter(box, [[-np.inf], [np.inf]]).astype(self.kind or float).astype(float)
