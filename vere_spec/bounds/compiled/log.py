"""The memory in which a search writes a certificate's tables, and Python's reading of it.

It is one array: a header, and then room for each table. Floats lie in it bit for bit. The search counts nodes and
offsets from zero in each call, and names neurons and atoms by its own numbers.
"""

from __future__ import annotations

import mmap

import numpy as np

from vere_spec.bounds.compiled.problem import Problem
from vere_spec.bounds.compiled.state import LANES, MAX_DEPTH

INTERVALS, PASS, SPLIT, CASES = range(4)
NO_TARGET = -1

SHAPES: dict[str, tuple[int, ...]] = {"steps": (6,), "passes": (4,), "splits": (3,), "cases": (2,), "values": (2,)}
NAMES = ("steps", "passes", "splits", "cases", "entries", "columns", "coarse", "returned", "cuts", "values", "slopes")
"""`returned` is no part of a certificate. It has the node of each box that is handed back."""
STEPS, PASSES, SPLITS, CASE_ROWS, ENTRIES, COLUMNS, COARSE, RETURNED, CUTS, VALUES, SLOPES = range(len(NAMES))

# The header starts with how many numbers each table holds. A copy of the first MARK numbers is a point to go back to.
NODES, NODE, FIRST_COLUMN, FIRST_CHORD, FIRST_CASE, PLAIN, REFUTING, MARK = range(len(NAMES), len(NAMES) + 8)
"""How many nodes there are, and the one that gets the next step. Where its unstable neurons, their chords, the nodes of
its cases and its plain slopes start. And whether the last step holds rows of `refute`."""
ROOM, IS_FULL, STACK = MARK, MARK + 1, MARK + 2
"""Of each table; whether one has run over; and the node at each depth."""
BEST = STACK + MAX_DEPTH
"""Floats: each lane's best interval bound, and then the layer that it was met at."""
HEADER = BEST + 2 * LANES

FIRST_ROOM = 2**20
_CONVERTED = {"coarse": np.uint8, "steps": np.int32, "passes": np.int32}


class Log:
    def __init__(self, problem: Problem, room: int = FIRST_ROOM) -> None:
        self.room = max(room, 8 * int(problem.start[-1]))
        # NumPy would ask for huge pages, and clearing one for each table takes longer than a small proof.
        self.memory = np.frombuffer(mmap.mmap(-1, 8 * (HEADER + len(NAMES) * self.room), access=mmap.ACCESS_COPY), "i8")
        self.memory[ROOM] = self.room
        rooms = self.memory[HEADER:].reshape(len(NAMES), -1)
        self._rooms = [*rooms[:CUTS], *rooms[CUTS:].view(float)]
        self._variables = variables = problem.variables
        self._targets = np.concatenate([variables, variables + variables[problem.start[-2]], [NO_TARGET]])

    def clear(self) -> None:
        self.memory[:MARK], self.memory[IS_FULL:BEST], self.memory[NODES] = 0, 0, 1

    @property
    def is_full(self) -> bool:
        """If so, what it holds is useless."""
        return bool(self.memory[IS_FULL])

    @property
    def nodes(self) -> int:
        return int(self.memory[NODES])

    def tables(self) -> dict[str, np.ndarray]:
        """Copies, in which variables have the numbers of `Evidence`."""
        tables = {
            name: room[:used].astype(_CONVERTED.get(name, room.dtype)).reshape(-1, *SHAPES.get(name, ()))
            for name, room, used in zip(NAMES, self._rooms, self.memory[: len(NAMES)].tolist(), strict=True)
            if used
        }
        for name in tables.keys() & {"entries", "columns"}:
            tables[name] = self._variables[tables[name]]
        for name, numbers in (("splits", self._variables), ("passes", self._targets)):
            if name in tables:
                tables[name][:, 0] = numbers[tables[name][:, 0]]
        return tables
