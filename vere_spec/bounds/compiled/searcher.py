"""One thread's workspace for the compiled search, and the reading of its results."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vere_spec.bounds.compiled.boxes import Boxes
from vere_spec.bounds.compiled.log import MARK, Log
from vere_spec.bounds.compiled.native import Search
from vere_spec.bounds.compiled.problem import Problem, aligned
from vere_spec.bounds.compiled.state import LANES, MAX_DEPTH, Program, State, field_types

MAX_QUOTA = 256
MAX_WORK = 10**8
"""Some tens of milliseconds."""
MOST_COLUMNS, MOST_ENTRIES = 384, 2**23
"""How many inputs and unstable neurons a linear program may have, and how many numbers one thread's tableaus."""


@dataclass(frozen=True)
class Result:
    visited: int
    work: int
    returned: Boxes
    worst: np.ndarray
    """As `State.worst`."""
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    """What the search recorded. Its node 0 is the box that it was given."""
    nodes: int = 1


class Searcher:
    _work = MAX_WORK

    def __init__(self, search: Search, problem: Problem, stop: np.ndarray) -> None:
        """`stop` is as `State.stop`."""
        self._search, self._problem, self._state = search, problem, new_state(problem, stop)
        self._log: Log | None = None
        self._lay_out(self._state)
        self._bounds = self._state.stack_bounds[: 2 * self._state.neurons].reshape(2, -1)

    def _lay_out(self, fields: tuple) -> None:
        self._table = table_of(fields)
        self._address = self._table.ctypes.data

    def record(self, *task: Any) -> Result:
        """`run`, for a search that was compiled to record. If the log runs over, it runs again with a larger one."""
        log = self._log or self._use(Log(self._problem))
        log.clear()
        result = self.run(*task)
        if log.is_full:
            self._use(Log(self._problem, 4 * log.room))
            return self.record(*task)
        tables = log.tables()
        result.returned.nodes[:] = tables.pop("returned", 0)
        return replace(result, tables=tables, nodes=log.nodes)

    def _use(self, log: Log) -> Log:
        """Every field of the compiled code that is the log gets this one's address."""
        before, self._log = self._log.memory if self._log else self._state.log, log
        self._table[self._table == before.ctypes.data] = log.memory.ctypes.data
        return log

    def run(self, lower: np.ndarray, upper: np.ndarray, known: np.ndarray | None, quota: int, weak: float) -> Result:
        """Visit at most `quota` boxes below one. `known` is as in `Boxes.bounds`, and may lack the later neurons."""
        state, self._bounds[0], self._bounds[1] = self._state, -np.inf, np.inf
        if known is not None:
            self._bounds[:, : known.shape[1]] = known
        self._bounds[0, : len(lower)], self._bounds[1, : len(lower)] = lower, upper
        self._search(self._address, min(quota, MAX_QUOTA), self._work, weak)
        visited, count, work = state.counts.tolist()
        rows = state.returned.reshape(-1, 2 + 3 * state.inputs)[:count].copy()
        bounds = np.fromiter(map(np.copy, state.returned_bounds.reshape(-1, 2, state.neurons)[:count]), object, count)
        return Result(visited, work, Boxes(rows, bounds, np.zeros(count, int)), state.worst.copy())


@dataclass(frozen=True, eq=False)
class Branch:
    """What neuron splitting keeps of a subproblem beside its box."""

    clause: int
    share: float
    """Of the region, if each clause has an equal part and each split halves it."""
    bounds: np.ndarray
    """[2, neurons], which hold wherever the clause does. A split is a bound at zero."""
    patience: int = 0
    """The work of a half that is worth tightening. Zero if this one is, and is tightened first."""


@dataclass(frozen=True, eq=False)
class Lemma:
    """One bound of a hidden neuron, to be tightened for the whole region with about so much `work`."""

    layer: int
    side: int
    """Its place in the flattened `bounds`."""
    work: int
    bounds: np.ndarray
    """[2, neurons], which hold throughout the region."""


class NeuronSearcher(Searcher):
    """What it knows of a box is a `Branch`, or a `Lemma`, which it hands back with tighter bounds."""

    def __init__(self, search: Search, problem: Problem, stop: np.ndarray) -> None:
        super().__init__(search, problem, stop)
        state, chain = self._state, problem.chain
        columns = min(MOST_COLUMNS, 1 + sum(problem.sizes[:-1]))
        variables, width = 3 * state.neurons + 2, columns + LANES
        room = min(MOST_ENTRIES, MAX_DEPTH * (variables + 3 * LANES) * (width + 3))
        sizes = {
            **dict.fromkeys(("slope", "multiplier", "outer", "constant", "passed", "variable", "unit"), state.neurons),
            **dict.fromkeys(("owner", "rate", "touched", "ratio", "pending", "atoms"), variables),
            **dict.fromkeys(("stack_share", "stack_work"), MAX_DEPTH),
            "shape": 5,
            "goal": 2,
            "forms": state.neurons * width,
            "frames": room,
            "indices": 2 * variables * MAX_DEPTH,
            **dict.fromkeys(("returned_share", "returned_patience"), MAX_QUOTA + MAX_DEPTH),
            "patience": 1,
            "mark": MARK,
        }
        fields = {name: getattr(state, name) for name in Program._fields[: Program._fields.index("row")]}
        fields |= {"row": state.rows, "bias": state.biases, "error": state.errors, "work": state.counts[2:]}
        matters = (problem.importance > 0).astype(np.int64)
        fields |= {"size": np.array(problem.sizes), "whole": chain.whole.astype(np.int64), "matters": matters}
        fields |= {"layer_matters": np.add.reduceat(matters, problem.start[:-1])}
        self._program = Program(**fields, **workspace(Program, sizes), most_columns=columns, room=room)
        self._chain = chain
        self._lay_out((*state, *self._program))

    def run(self, lower: np.ndarray, upper: np.ndarray, known: Any, quota: int, weak: float) -> Result:
        """For a `Branch`, the `quota` is work."""
        program, chain = self._program, self._chain
        if isinstance(known, Lemma):
            atoms = np.arange(chain.first_constraint, len(chain.atom_inputs))
            program.goal[:], self._work = (known.layer, known.side), known.work
        else:
            atoms, program.goal[0], program.stack_share[0] = chain.clauses[known.clause], program.layers, known.share
            program.patience[0], self._work = known.patience, quota
        program.atoms[: 1 + len(atoms)] = len(atoms), *atoms
        result = super().run(lower, upper, known.bounds, quota, weak)
        if isinstance(known, Branch):
            parts = zip(
                program.returned_share.tolist(),
                result.returned.bounds,
                program.returned_patience.tolist(),
                strict=False,
            )
            result.returned.bounds[:] = [Branch(known.clause, *part) for part in parts]
        return result


def new_state(problem: Problem, stop: np.ndarray) -> State:
    fields: dict = workspace(State, _sizes(problem))
    for name, values in problem.net.items():
        fields[name][: len(values)] = values
    return State(**problem.fields, **fields, stop=stop)


def table_of(fields: tuple) -> np.ndarray:
    """What compiled code reads: whole numbers, and the addresses of arrays."""
    return np.array([each if isinstance(each, int) else each.ctypes.data for each in fields])


def workspace(fields: type, sizes: dict[str, int]) -> dict[str, Any]:
    kinds = field_types(fields)
    return {
        name: aligned(size) if kinds[name] == "Floats" else np.zeros(size, np.int64) for name, size in sizes.items()
    }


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
        "log": 1,
    }
