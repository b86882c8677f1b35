"""Python's side of the compiled search: lays a chain out in memory and reads the results."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from vere_spec.bounds.compiled.chain import Chain
from vere_spec.bounds.compiled.native import Search
from vere_spec.bounds.compiled.state import LANES, MAX_DEPTH, State

MAX_QUOTA = 256


@dataclass(frozen=True)
class Result:
    visited: int
    returned: np.ndarray
    """As `State.returned`."""
    worst: np.ndarray
    """As `State.worst`."""


def pack(chain: Chain) -> dict[str, int | np.ndarray]:
    """The fields of `State` that threads share."""
    sizes = [len(chain.free), *(len(layer.bias) for layer in chain.layers)]
    padded = [-(-size // LANES) * LANES for size in sizes]
    start = np.cumsum([0, *padded])
    weight_start = np.cumsum([0, 0, *(rows * columns for rows, columns in zip(sizes, padded[1:], strict=False))])
    weights, biases = [_aligned(weight_start[-1]) for _ in range(2)], [_aligned(start[-1]) for _ in range(2)]
    for i, layer in enumerate(chain.layers, 1):
        for target, source in zip(weights, (layer.weight, layer.weight_error), strict=True):
            target[weight_start[i] : weight_start[i + 1]].reshape(sizes[i - 1], -1)[:, : sizes[i]] = source.T
        for target, source in zip(biases, (layer.bias, layer.bias_error), strict=True):
            target[start[i] : start[i] + sizes[i]] = source
    return {
        "inputs": sizes[0],
        "layers": len(chain.layers),
        "neurons": int(start[-1]),
        "start": start,
        "size": np.array(sizes),
        "weight_start": weight_start,
        "weight": weights[0],
        "weight_error": weights[1],
        "bias": biases[0],
        "bias_error": biases[1],
        "leak": np.array([1.0, *(layer.leak for layer in chain.layers)]),
        "ceiling": np.array([0.0, *(layer.ceiling for layer in chain.layers)]),
        "atom_inputs": np.ascontiguousarray(chain.atom_inputs),
        "first_constraint": chain.first_constraint,
        "clauses": len(chain.clauses),
        "clause_start": np.array([0, *itertools.accumulate(map(len, chain.clauses))]),
        "clause_atoms": np.concatenate(chain.clauses).astype(np.int64),
        "stop": np.zeros(1, np.int64),
    }


class Searcher:
    """One thread's workspace."""

    def __init__(self, search: Search, problem: dict) -> None:
        inputs, layers, neurons, clauses = (problem[name] for name in ("inputs", "layers", "neurons", "clauses"))
        floats = {
            **dict.fromkeys(("error", "low", "high", "chord", "intercept"), neurons),
            **dict.fromkeys(("plain_slope", "tuned_slope", "coefficient", "outer"), neurons * LANES),
            **dict.fromkeys(("value", "activated"), neurons * LANES),
            **dict.fromkeys(("point", "worst"), 2 + inputs),
            "stack_bounds": MAX_DEPTH * 2 * neurons,
            "stack_score": MAX_DEPTH,
            "influence": neurons * inputs,
            "lane_blame": inputs * LANES,
            "clause_box": clauses * 2 * inputs,
            "clause_bound": clauses,
            "clause_blame": clauses * inputs,
            "scratch": LANES,
            "returned": (MAX_QUOTA + MAX_DEPTH) * (2 + 3 * inputs),
        }
        integers = {
            **dict.fromkeys(("alive", "unstable"), neurons),
            **dict.fromkeys(("alive_count", "unstable_count"), layers + 1),
            **dict.fromkeys(("lane_clause", "lane_atom"), LANES),
            "stack_open": MAX_DEPTH * clauses,
            "counts": 2,
        }
        self._search = search
        fields: dict = {name: _aligned(size) for name, size in floats.items()}
        fields.update({name: np.zeros(size, np.int64) for name, size in integers.items()})
        self.state = State(**problem, **fields)
        self._table = np.array([field if isinstance(field, int) else field.ctypes.data for field in self.state])
        self._box = np.zeros(2 * inputs)
        self._addresses = self._table.ctypes.data, self._box.ctypes.data

    def run(self, box: np.ndarray, quota: int, weak: float) -> Result:
        """Visit at most `quota` boxes below `box`, which is the lower corner followed by the upper."""
        self._box[:] = box
        self._search(*self._addresses, min(quota, MAX_QUOTA), weak)
        visited, returned = self.state.counts.tolist()
        rows = self.state.returned.reshape(-1, 2 + 3 * self.state.inputs)
        return Result(visited, rows[:returned].copy(), self.state.worst.copy())


def _aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    block = np.zeros(size + LANES)
    skipped = -block.ctypes.data % 64 // 8
    return block[skipped : skipped + size]
