"""A chain laid out in memory: the part of the compiled search's state that all threads read."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vere_spec.bounds.compiled.chain import Chain
from vere_spec.bounds.compiled.state import LANES

FOLD_PRICE = 0.03
"""The work of one row of a fold, for each weight of the chain."""
MOST_FOLDED = 2**23
"""How many weights one thread's folds may have together."""


def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    block = np.zeros(size + LANES)
    skipped = -block.ctypes.data % 64 // 8
    return block[skipped : skipped + size]


@dataclass(frozen=True, eq=False)
class Problem:
    chain: Chain

    @cached_property
    def sizes(self) -> list[int]:
        return [len(self.chain.free), *(len(layer.bias) for layer in self.chain.layers)]

    @cached_property
    def start(self) -> np.ndarray:
        """As `State.start`."""
        return np.cumsum([0, *(-(-size // LANES) * LANES for size in self.sizes)])

    @cached_property
    def variables(self) -> np.ndarray:
        """[neurons]: their numbers in a proof's record."""
        table = np.zeros(self.start[-1], np.int32)
        table[self.net["members"]] = self.chain.variables
        return table

    @cached_property
    def products(self) -> int:
        return sum(layer.weight.size for layer in self.chain.layers)

    @property
    def root_work(self) -> float:
        return self.products * (sum(self.sizes) / LANES + len(self.chain.clauses))

    @property
    def fold_room(self) -> int:
        return min(MOST_FOLDED, 4 * sum(self.sizes) ** 2)

    @cached_property
    def net(self) -> dict[str, np.ndarray]:
        """The chain's slot of `State`. A neuron's row of weights spans its own layer and both beside it."""
        start, layers = self.start, np.repeat(np.arange(len(self.sizes)), np.diff(self.start))
        first, end = start[np.maximum(layers - 1, 0)], start[np.minimum(layers + 2, len(self.sizes))]
        return {
            "rows": np.cumsum(end - first) - end,
            "columns": np.arange(start[-1]),
            "biases": self._by_neuron([layer.bias for layer in self.chain.layers]),
            "members": np.concatenate([at + np.arange(size) for at, size in zip(start, self.sizes, strict=False)]),
            "member_starts": np.cumsum([0, *self.sizes]),
        }

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Those of `State` that are read only."""
        chain, layers = self.chain, self.chain.layers
        return {
            "inputs": self.sizes[0],
            "layers": len(layers),
            "neurons": int(self.start[-1]),
            "start": self.start,
            "weight": self._by_pair([layer.weight for layer in layers], both_ways=True),
            "weight_error": self._by_pair([layer.weight_error for layer in layers], both_ways=False),
            "bias_error": self._by_neuron([layer.bias_error for layer in layers]),
            "leak": np.array([1.0, *(layer.leak for layer in layers)]),
            "ceiling": np.array([0.0, *(layer.ceiling for layer in layers)]),
            "atom_inputs": np.ascontiguousarray(chain.atom_inputs),
            "first_constraint": chain.first_constraint,
            "clauses": len(chain.clauses),
            "clause_start": np.array([0, *itertools.accumulate(map(len, chain.clauses))]),
            "clause_atoms": np.concatenate(chain.clauses).astype(np.int64),
            "own_error": np.array([chain.own_error]),
            "fold_room": self.fold_room,
            "fold_price": int(np.ceil(FOLD_PRICE * self.products)),
        }

    @cached_property
    @np.errstate(all="ignore")
    def importance(self) -> np.ndarray:
        """[neurons]: how much a loose bound on each may cost the atoms. Of the inputs, only whole ones have any.

        In the last hidden layer, only a neuron that lowers an atom is relaxed by its chord, which needs its bounds.
        """
        layers, parts = self.chain.layers, []
        rows, is_exact = layers[-1].weight, True
        for layer in layers[-2::-1]:
            if is_exact and layer.leak < 1:
                rows, is_exact = np.vstack([np.maximum(-rows, 0).max(axis=0), np.abs(rows).max(axis=0)]), False
            parts.append(rows[0] * (layer.leak < 1))
            rows = rows @ layer.weight if is_exact else np.sqrt(rows[-1:] ** 2 @ layer.weight**2)
        table = self._by_neuron(parts[::-1])
        table[: self.sizes[0]] = self.chain.whole
        return table

    def _by_neuron(self, parts: list[np.ndarray]) -> np.ndarray:
        table = aligned(self.start[-1])
        for at, part in zip(self.start[1:], parts, strict=False):
            table[at : at + len(part)] = part
        return table

    def _by_pair(self, matrices: list[np.ndarray], both_ways: bool) -> np.ndarray:
        """Each layer's matrix in the rows of the layer before it, and if `both_ways`, in its own rows too."""
        rows, start = self.net["rows"], self.start
        table = aligned(rows[-1] + start[-1])

        def put(matrix: np.ndarray, row_layer: int, column_layer: int) -> None:
            row = rows[start[row_layer] :]
            corner = table[row[0] + start[column_layer] :]
            np.lib.stride_tricks.as_strided(corner, matrix.shape, (8 * (row[1] - row[0]), 8))[:] = matrix

        for layer, matrix in enumerate(matrices, 1):
            put(matrix.T, layer - 1, layer)
            if both_ways:
                put(matrix, layer, layer - 1)
        return table

    def shared_neurons(self, other: Problem) -> int:
        """How many of the first neurons have the same values in both, for two chains of one shape."""
        pairs = zip(self.chain.layers, other.chain.layers, strict=True)
        same = (np.array_equal(a.weight, b.weight) and np.array_equal(a.bias, b.bias) for a, b in pairs)
        return int(self.start[1 + sum(itertools.takewhile(bool, same))])
