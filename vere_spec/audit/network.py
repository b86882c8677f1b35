"""A ReLU network as layers: affine functions of earlier ones, which a runtime computes with rounding errors."""

from typing import NamedTuple

import numpy as np

ByNumber = dict[int, np.ndarray]  # values or coefficients [rows, entries] in float64, for some layers or nodes
LARGEST, NEGLIGIBLE = 1e100, 1e-100  # with no magnitude above the first, the second covers our own underflows


class Rounding:
    """Of a network that runs in the type `kind`, or over the reals if that is None."""

    def __init__(self, kind: np.dtype | None, numbers: int) -> None:
        limits = np.finfo(kind or float)
        self.unit, self.tiny = (float(limits.eps) / 2, float(limits.tiny)) if kind else (0.0, 0.0)
        self.type, self.ceiling = limits.dtype, min(LARGEST, float(limits.max) / 4)
        # Our own relative error. In one pass, a term meets under four roundings for each of the network's `numbers`.
        self.own = 8 * 2.0**-53 * (numbers + 64)


class Node(NamedTuple):
    """The activated values of a layer, or a constant, or a sum of linear maps of earlier nodes."""

    size: int
    layer: int | None = None
    constant: np.ndarray | None = None
    maps: tuple[tuple[int, np.ndarray], ...] = ()
    roundings: float = 0.0  # the most that a term meets on its way from a layer or a constant, however steps are fused
    gain: float = 1.0  # the sum of all terms, if each layer's values were one and each constant at least one


def applied(map_: np.ndarray, x: np.ndarray, absolute: bool) -> np.ndarray:
    """A map of integers picks entries, and -1 picks zero. A matrix multiplies from the right. Any other scales."""
    if map_.dtype.kind == "i":
        return np.hstack([x, np.zeros((len(x), 1))]).take(map_, axis=1)
    map_ = np.abs(map_) if absolute else map_
    return (x.reshape(-1, len(map_)) @ map_).reshape(len(x), -1) if map_.ndim == 2 else x * map_


def transposed(map_: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    if map_.dtype.kind == "i":
        return np.array([np.bincount(map_ + 1, row, size + 1)[1:] for row in rows])
    return applied(map_.T, rows, False) if map_.ndim else rows


class Layer:
    """The node `end` as a function of the activated values of earlier layers."""

    def __init__(self, nodes: list[Node], end: int) -> None:
        needed = {end}
        for i in range(end, -1, -1):
            needed.update(source for source, _ in nodes[i].maps if i in needed)
        self.run, self.end, self.last = {i: nodes[i] for i in sorted(needed)}, end, nodes[end]
        self.sources = [node.layer for node in self.run.values() if node.layer is not None]
        is_small = self.last.size * max(node.size for node in self.run.values()) <= 2**22
        # Terms may cancel in the whole function's matrices, which then give tighter intervals than its steps do.
        self.matrices = self.backward(np.eye(self.last.size))[0] if is_small else {}

    def forward(self, sources: ByNumber, absolute: bool = False, constants: bool = True) -> ByNumber:
        values: ByNumber = {}
        for i, node in self.run.items():
            if node.layer is not None:
                values[i] = sources[node.layer]
            elif node.constant is not None:
                values[i] = constants * (np.abs(node.constant) if absolute else node.constant)[None]
            else:
                values[i] = sum(applied(map_, values[j], absolute) for j, map_ in node.maps)  # type: ignore[assignment]
        return values

    def backward(self, rows: np.ndarray) -> tuple[ByNumber, np.ndarray]:
        """The coefficients on the sources, and the constant, that equal `rows` on this layer in exact arithmetic."""
        pending, found, constant = {self.end: rows}, {}, np.zeros(len(rows))
        for i, node in reversed(self.run.items()):
            rows = pending.pop(i)
            if node.layer is not None:
                found[node.layer] = rows
            elif node.constant is not None:
                constant += rows @ node.constant
            for j, map_ in node.maps:
                part = transposed(map_, rows, self.run[j].size)
                pending[j] = pending[j] + part if j in pending else part
        return found, constant

    def _exact_additions(self, sizes: ByNumber) -> np.ndarray:
        """How many of the roundings that are counted for each entry would only add a term that is zero."""
        spared = {i: np.zeros_like(size) for i, size in sizes.items()}
        for i, j, map_ in ((i, *each) for i, node in self.run.items() for each in node.maps):
            if map_.ndim == 2:
                spared[i] += len(map_) - applied(1.0 * (map_ != 0), 1.0 * (sizes[j] != 0), False)
            else:
                spared[i] += applied(map_, spared[j], False) if map_.dtype.kind == "i" else spared[j]
        return spared[self.end]

    def interval(self, lower: ByNumber, upper: ByNumber, rounding: Rounding) -> tuple[np.ndarray, ...]:
        """The centre and radius of the computed values, and their error: infinite if a value may overflow."""
        centres, radii = {k: (upper[k] + lower[k]) / 2 for k in lower}, {k: (upper[k] - lower[k]) / 2 for k in lower}
        sizes, most = self.forward({k: np.maximum(-lower[k], upper[k]) for k in lower}, True), self.last.roundings
        largest = np.abs(np.hstack([*lower.values(), *upper.values()])).max(axis=1, initial=1, keepdims=True)
        reach = np.exp(most * rounding.unit) * self.last.gain * largest  # no partial result is larger
        # Each operand and result may be flushed to zero, and that loss multiplied by the other factors of its term.
        underflow = np.where(reach < rounding.ceiling, 2 * (most + 1) * rounding.tiny * reach, np.inf)
        growth = np.expm1((most - self._exact_additions(sizes)) * rounding.unit)  # at least (1 + u)^n - 1
        error = (growth + rounding.own * (1 + growth)) * sizes[self.end] + underflow + NEGLIGIBLE
        parts = [radii[k] @ np.abs(matrix.T) for k, matrix in self.matrices.items()]
        return self.forward(centres)[self.end], sum(parts or [self.forward(radii, True, False)[self.end]], error), error
