"""A mixed-integer linear program that grows by blocks of rows, and solving it with HiGHS."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult, milp

from vere_spec.budget import Budget


class Program:
    def __init__(self) -> None:
        self.lowest: list[float] = []
        self.binary: list[bool] = []
        self.blocks: list[tuple[sparse.coo_array, np.ndarray, np.ndarray, bool]] = []

    def variables(self, count: int, lowest: float = -1, binary: bool = False) -> np.ndarray:
        """New columns, each from `lowest` to one."""
        self.lowest += [lowest] * count
        self.binary += [binary] * count
        return np.arange(len(self.lowest) - count, len(self.lowest))

    def require(
        self, matrix: np.ndarray | sparse.sparray, columns: np.ndarray, least: np.ndarray, equal: bool = False
    ) -> None:
        """`matrix @ variables[columns] >= least`. Rows are scaled, since the solver's tolerances are absolute."""
        if len(least):
            matrix, largest = sparse.coo_array(matrix), np.zeros(len(least))
            np.maximum.at(largest, matrix.row, np.abs(matrix.data))
            scale = 1 / np.where(largest > 0, largest, np.where(least != 0, np.abs(least), 1))
            self.blocks.append((sparse.coo_array(sparse.diags_array(scale) @ matrix), columns, scale * least, equal))

    def minimise(self, goal: int, budget: Budget) -> OptimizeResult:
        width = len(self.lowest)
        constraints = [
            LinearConstraint(
                sparse.csr_array((block.data, (block.row, columns[block.col])), shape=(len(least), width)),
                least,
                least if equal else np.inf,
            )
            for block, columns, least, equal in self.blocks
        ]
        options = {"time_limit": budget.seconds_left, "mip_rel_gap": 1e-6}
        bounds, cost = Bounds(self.lowest, 1), np.eye(1, width, goal)[0]
        with _native_output_dropped():
            return _interruptible(
                partial(milp, cost, integrality=self.binary, bounds=bounds, constraints=constraints, options=options)
            )


def _interruptible(call: Callable[[], OptimizeResult]) -> OptimizeResult:
    """Ctrl-C cannot reach a thread that is inside HiGHS, so another thread makes the call."""
    outcome: Future[OptimizeResult] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome.result()


@contextmanager
def _native_output_dropped() -> Iterator[None]:
    """HiGHS's MILP solver has a stray `printf` that no option turns off, and it would land inside `--json` output."""
    library, stdout = ctypes.CDLL("ucrtbase" if os.name == "nt" else None), os.dup(1)
    library.fflush(None)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        library.fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
