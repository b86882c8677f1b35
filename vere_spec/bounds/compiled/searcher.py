"""One thread's workspace for the compiled search, and the reading of its results."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.bounds.compiled.boxes import Boxes
from vere_spec.bounds.compiled.native import Search
from vere_spec.bounds.compiled.problem import Problem, aligned
from vere_spec.bounds.compiled.state import FIELD_TYPES, LANES, MAX_DEPTH, State

MAX_QUOTA = 256
MAX_WORK = 10**8
"""Some tens of milliseconds."""


@dataclass(frozen=True)
class Result:
    visited: int
    work: int
    returned: Boxes
    worst: np.ndarray
    """As `State.worst`."""


class Searcher:
    def __init__(self, search: Search, problem: Problem, stop: np.ndarray) -> None:
        """`stop` is as `State.stop`."""
        fields: dict = {name: _workspace(name, size) for name, size in _sizes(problem).items()}
        for name, values in problem.net.items():
            fields[name][: len(values)] = values
        self._search, self._state = search, State(**problem.fields, **fields, stop=stop)
        self._table = np.array([field if isinstance(field, int) else field.ctypes.data for field in self._state])
        self._address = self._table.ctypes.data
        self._bounds = self._state.stack_bounds[: 2 * self._state.neurons].reshape(2, -1)

    def run(self, lower: np.ndarray, upper: np.ndarray, known: np.ndarray | None, quota: int, weak: float) -> Result:
        """Visit at most `quota` boxes below one. `known` is as in `Boxes.bounds`, and may lack the later neurons."""
        state, self._bounds[0], self._bounds[1] = self._state, -np.inf, np.inf
        if known is not None:
            self._bounds[:, : known.shape[1]] = known
        self._bounds[0, : len(lower)], self._bounds[1, : len(lower)] = lower, upper
        self._search(self._address, min(quota, MAX_QUOTA), MAX_WORK, weak)
        visited, count, work = state.counts.tolist()
        rows = state.returned.reshape(-1, 2 + 3 * state.inputs)[:count].copy()
        bounds = np.fromiter(map(np.copy, state.returned_bounds.reshape(-1, 2, state.neurons)[:count]), object, count)
        return Result(visited, work, Boxes(rows, bounds), state.worst.copy())


def _workspace(name: str, size: int) -> np.ndarray:
    return aligned(size) if FIELD_TYPES[name] == "Floats" else np.zeros(size, np.int64)


def _sizes(problem: Problem) -> dict[str, int]:
    inputs, neurons, clauses = problem.sizes[0], int(problem.start[-1]), len(problem.chain.clauses)
    return {
        **dict.fromkeys(("rows", "columns", "biases", "errors", "members"), MAX_DEPTH * neurons),
        **dict.fromkeys(("fold_end", "stack_margin", "stack_slot"), MAX_DEPTH),
        **dict.fromkeys(("centre", "radius", "low", "high", "chord", "intercept"), neurons),
        **dict.fromkeys(("alive", "unstable", "listed"), neurons),
        **dict.fromkeys(("alive_start", "unstable_start"), len(problem.start)),
        **dict.fromkeys(("plain_slope", "tuned_slope", "coefficient", "outer", "value", "activated"), neurons * LANES),
        **dict.fromkeys(("lane_clause", "lane_atom", "scratch"), LANES),
        **dict.fromkeys(("point", "worst"), 2 + inputs),
        "member_starts": MAX_DEPTH * len(problem.start),
        "fold_weight": problem.fold_room,
        "stack_bounds": MAX_DEPTH * 2 * neurons,
        "stack_open": MAX_DEPTH * clauses,
        "influence": neurons * inputs,
        "lane_score": inputs * LANES,
        "clause_box": clauses * 2 * inputs,
        "clause_bound": clauses,
        "clause_score": clauses * inputs,
        "returned": (MAX_QUOTA + MAX_DEPTH) * (2 + 3 * inputs),
        "returned_bounds": (MAX_QUOTA + MAX_DEPTH) * 2 * neurons,
        "counts": 3,
    }
