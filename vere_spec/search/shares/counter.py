"""One thread's workspace for the compiled counting, and the reading of its results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vere_spec.bounds.compiled import cells
from vere_spec.bounds.compiled.cells import (
    BLOCK_POINTS,
    MOST_BINS,
    MOST_PIECES,
    MOST_TRIMS,
    OWN_ERROR,
    TABLE,
    Grid,
    Tally,
)
from vere_spec.bounds.compiled.native import Search
from vere_spec.bounds.compiled.problem import Problem
from vere_spec.bounds.compiled.searcher import new_state, table_of, workspace
from vere_spec.bounds.compiled.state import LANES, MAX_DEPTH, State, field_types
from vere_spec.network.rounding import Rounding
from vere_spec.search.shares.domain import Domain, Root
from vere_spec.search.shares.outcomes import Outcomes


class Cell(NamedTuple):
    root: Root
    ranges: np.ndarray  # [variables, 3]
    volume: float
    open: float = 0.5
    """The share of its parent that is undecided."""

    @classmethod
    def of(cls, root: Root) -> Cell:
        return cls(root, np.column_stack([root.ranges, np.ones(len(root.ranges))]), root.volume)

    @property
    def pieces(self) -> int:
        return int(math.prod(self.ranges[:, 2].tolist()))


@dataclass(slots=True)
class Counted:
    cell: Cell
    proved: np.ndarray
    """[3]: how much is fair, unfair and outside the domain, in the unit of its volume."""
    parts: list[Cell]
    """What it should be split into."""

    @property
    def undecided(self) -> float:
        return self.cell.volume - math.fsum(self.proved.tolist())


class Counter:
    """With a `problem` it bounds the chain itself. Without one it is given planes over all inputs."""

    def __init__(
        self, search: Search, domain: Domain, outcomes: Outcomes, problem: Problem | None, stop: np.ndarray
    ) -> None:
        self._search, self._domain = search, domain
        self._free = problem.chain.free if problem else np.arange(len(domain.lower))
        self._state = new_state(problem, stop) if problem else _no_state(stop)
        self._grid, self._variables = _grid(domain, self._free, outcomes.rounding)
        given = outcomes.rows * (1 if problem else MOST_PIECES)
        self._tally = _tally(self._grid, outcomes, self._state.neurons, given, max(len(r.faces) for r in domain.roots))
        self._table = table_of((*self._state, *self._grid, *self._tally))
        self._stack = self._tally.stack_cell.reshape(MAX_DEPTH, -1, 3)
        self._root: Root | None = None
        self.visited = 0

    def count(self, cell: Cell, grain: float = math.inf) -> Counted:
        """Down to parts that each leave about the volume `grain` undecided."""
        bounds = self._state.stack_bounds[: 2 * self._state.neurons].reshape(2, -1)
        bounds[0], bounds[1] = -np.inf, np.inf
        self._run(cell, cells.BOUND, grain / cell.volume)
        return self._counted(cell)

    def boxes(self, cell: Cell) -> np.ndarray:
        """[pieces, 2, inputs]"""
        self._run(cell, cells.ENCLOSE, math.inf)
        return np.array(self._tally.row[: 2 * cell.pieces * len(self._free)].reshape(cell.pieces, 2, -1))

    def count_given(self, cell: Cell, rows: np.ndarray) -> Counted:
        """`rows` is as `Tally.row`, for the cell's `boxes`."""
        self._tally.row[: rows.size] = rows.ravel()
        self._run(cell, cells.GIVEN, math.inf)
        return self._counted(cell)

    def _run(self, cell: Cell, task: int, grain: float) -> None:
        if cell.root is not self._root:
            self._root = cell.root
            self._set_faces(cell.root.faces)
        self._stack[0], self._tally.stack_open[0], self._tally.trims[0] = cell.ranges[self._variables], cell.open, 8
        self._search(self._table.ctypes.data, task, 0, grain)

    def _set_faces(self, faces: np.ndarray) -> None:
        """Those that this root does not need are positive everywhere."""
        planes = self._tally.face.reshape(self._tally.faces, len(self._free) + 1)
        fixed = np.append(self._domain.lower, 1.0)
        fixed[self._free] = 0
        planes[:, :-1], planes[:, -1] = 0, 1
        planes[: len(faces)] = np.column_stack([faces[:, self._free], faces @ fixed])

    def _counted(self, cell: Cell) -> Counted:
        tally, parts = self._tally, []
        self.visited += int(tally.result[4])
        for k in range(int(tally.result[3])):
            ranges = cell.ranges.copy()
            ranges[self._variables] = self._stack[k]
            parts.append(Cell(cell.root, ranges, cell.volume * tally.stack_volume.item(k), tally.stack_open.item(k)))
        proved = cell.volume * tally.result[:3]
        proved[1:] *= cell.root.is_exact
        return Counted(cell, proved, parts)


def _no_state(stop: np.ndarray) -> State:
    fields: dict[str, Any] = {n: 0 if kind == "int" else np.zeros(MAX_DEPTH) for n, kind in field_types(State).items()}
    return State(**fields)._replace(stop=stop)


def _grid(domain: Domain, free: np.ndarray, rounding: Rounding) -> tuple[Grid, np.ndarray]:
    """Over the `free` inputs, and which of the domain's variables it has."""
    kept = np.flatnonzero([variable.inputs[0] in free for variable in domain.variables])
    kinds, members = zip(*(domain.variables[v] for v in kept), strict=True)
    sizes = np.maximum(-domain.lower, domain.upper)
    blur = OWN_ERROR * sizes
    if rounding.input_type is not None:
        limits = np.finfo(rounding.input_type)
        is_cast = sizes * float(limits.eps) > 2
        is_cast[[inputs[0] for kind, inputs in domain.variables if kind == cells.REAL]] = True
        blur += is_cast * (float(limits.eps) * sizes + float(limits.tiny))
    room = {
        **dict.fromkeys(("mean", "variance", "radius", "worth", "left", "leading", "rank"), len(free)),
        **dict.fromkeys(("tables", "sides"), (2 * len(kept) + 1) * TABLE),
        **dict.fromkeys(("digit", "points", "spread"), 5 * BLOCK_POINTS.bit_length() * len(kept)),
        **dict.fromkeys(("functions", "histogram"), 7 * MOST_BINS),
    }
    grid = Grid(
        inputs=len(free),
        variables=len(kept),
        counted=int((kept < domain.counted).sum()),
        kind=np.array(kinds),
        first=np.cumsum([0, *map(len, members)]),
        member=np.searchsorted(free, np.concatenate(members)),
        blur=blur[free],
        **workspace(Grid, room),
    )
    return grid, kept


def _tally(grid: Grid, outcomes: Outcomes, neurons: int, rows: int, faces: int) -> Tally:
    plane, cell = grid.inputs + 1, 3 * grid.variables
    sizes = {
        **dict.fromkeys(("stack_volume", "stack_open"), MAX_DEPTH),
        **dict.fromkeys(("always", "sometimes", "score"), outcomes.count * plane),
        **dict.fromkeys(("trims", "result"), 5),
        "face": faces * plane,
        "stack_cell": MAX_DEPTH * cell,
        "piece": cell,
        "bounds": 2 * neurons,
        "row": rows * 2 * plane,
        "trim": MOST_TRIMS * plane,
        "merged": 2 * plane,
        "best": (neurons + 1) * (plane + 2) * LANES,
        "place": neurons,
    }
    return Tally(
        outcomes=outcomes.count,
        outcome_rows=outcomes.rows // outcomes.count,
        has_tolerance=int(outcomes.tolerance is not None),
        tolerance=np.array([outcomes.tolerance or 0.0]),
        faces=faces,
        **workspace(Tally, sizes),
    )
