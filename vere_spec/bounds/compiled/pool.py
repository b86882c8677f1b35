"""The searchers of one problem, and running a batch of boxes on them."""

from __future__ import annotations

import threading
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor, wait
from weakref import WeakKeyDictionary

import numpy as np

from vere_spec import watchdog
from vere_spec.bounds.compiled.boxes import Boxes
from vere_spec.bounds.compiled.chain import build_chain, free_and_fixed
from vere_spec.bounds.compiled.native import RECORDED, load_search
from vere_spec.bounds.compiled.problem import Problem
from vere_spec.bounds.compiled.searcher import NeuronSearcher, Result, Searcher
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.spec.region import Region

BRIEF = 10**8
"""A lone box is searched without a thread if no box can take more work than this."""

_latest: WeakKeyDictionary[Network, tuple[tuple, dict[str, Pool]]] = WeakKeyDictionary()


class Pool:
    def __init__(self, problem: Problem, kind: str = "inputs") -> None:
        self.problem, self._kind = problem, kind
        self._searchers: list[Searcher] = []
        self._stop = np.zeros(1, np.int64)

    def run(
        self, batch: Boxes, done: Container[int], quota: int, weak: float, budget: Budget, until: float
    ) -> dict[int, Result]:
        """Results for the boxes that are not `done`, by their place. No further box is begun after the time `until`."""
        results: dict[int, Result] = {}
        waiting = iter([i for i in range(len(batch)) if i not in done])
        lower, upper, stop, threads = batch.lower, batch.upper, self._stop, min(budget.threads, len(batch))
        make, search = Searcher if self._kind.endswith("inputs") else NeuronSearcher, load_search(budget, self._kind)
        self._searchers += [make(search, self.problem, stop) for _ in range(len(self._searchers), threads)]

        def work(searcher: Searcher) -> None:
            run = searcher.record if self._kind.startswith(RECORDED) else searcher.run
            while not stop[0] and (i := next(waiting, None)) is not None:
                results[i] = run(lower[i], upper[i], batch.bounds[i], quota, weak)
                if watchdog.now() >= until:
                    break

        stop[0] = 0
        if len(batch) == 1 and self.problem.root_work < BRIEF:
            work(self._searchers[0])
            return results
        # This thread only waits, so that it can stop the others in mid-box at the deadline or on Ctrl-C.
        with ThreadPoolExecutor(threads) as executor:
            try:
                jobs = [executor.submit(work, searcher) for searcher in self._searchers[:threads]]
                while wait(jobs, min(0.2, budget.seconds_left)).not_done and not budget.spent:
                    pass
            finally:
                stop[0] = 1
        for job in jobs:
            job.result()
        return results


def pool_for(network: Network, region: Region, rounding: Rounding, kind: str = "inputs") -> Pool:
    """Plain boxes with one condition and the same fixed inputs are one problem, so a network keeps its latest pool."""
    free, fixed = free_and_fixed(*rounding.box(region.lower, region.upper))
    is_plain = region.condition.on_inputs is None and not len(region.limits)
    inputs = free.tobytes(), fixed.tobytes(), region.whole.tobytes()
    key = threading.get_ident(), rounding, region.condition if is_plain else region, inputs
    if (latest := _latest.get(network)) is None or latest[0] != key:
        problem = Problem(build_chain(network, region, rounding))
        kinds = (way + name for name in ("inputs", "neurons") for way in ("", RECORDED))
        _latest[network] = latest = key, {name: Pool(problem, name) for name in kinds}
    return latest[1][kind]
