"""Proof by input splitting, with the compiled engine on every core."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from vere_spec.bounds.compiled.chain import build_chain, is_chain
from vere_spec.bounds.compiled.native import load_search
from vere_spec.bounds.compiled.searcher import MAX_QUOTA, Result, Searcher, pack
from vere_spec.bounds.compiled.state import OVERFLOW, UNVISITED
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic, Rounding
from vere_spec.spec.region import Region
from vere_spec.verifier.proof import Proof, Referee

MAX_FREE_INPUTS = 24
WAVE = 64
"""Boxes handed out between two looks at the results. It is fixed, so that no result depends on the thread count."""
MIN_QUOTA = 64
"""Boxes visited below one that is handed out. Only they inherit its neurons' bounds, which saves most of the work."""
MAX_GIVEN_UP = 4096
"""How many boxes that rounding or overflow keeps from a proof are split further."""


def applies(network: Network, region: Region) -> bool:
    return is_chain(network) and len(region.free) <= MAX_FREE_INPUTS


class Boxes:
    """Rows of `State.returned`."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, inputs = rows, (rows.shape[1] - 2) // 3
        self.reasons, self.margins = rows[:, 0], rows[:, 1]
        self.points, self.corners = rows[:, 2 : 2 + inputs], rows[:, 2 + inputs :]
        self.lower, self.upper = self.corners[:, :inputs], self.corners[:, inputs:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> Boxes:
        return Boxes(self.rows[chosen])

    def __add__(self, other: Boxes) -> Boxes:
        return Boxes(np.concatenate([self.rows, other.rows]))


class Splitting:
    """The part of a region that is not yet proved, and the search that wears it down.

    `start` limits the search to boxes that an earlier one left over.
    """

    def __init__(self, network: Network, region: Region, arithmetic: Arithmetic, start: Boxes | None = None) -> None:
        self._chain = chain = build_chain(network, region, Rounding.of(network, arithmetic))
        self._problem = pack(chain)
        lower, upper = chain.lower[chain.free], chain.upper[chain.free]
        self._widths = np.maximum(upper - lower, 1e-300)
        self.open = Boxes(np.concatenate([[UNVISITED, 0], lower, lower, upper])[None]) if start is None else start
        self.visited = 0
        self.worst_points = np.zeros((0, network.inputs))
        """The points with the lowest margins in the last wave."""
        products = sum(layer.weight.size for layer in chain.layers)
        neurons = sum(len(layer.bias) for layer in chain.layers)
        self._box_cost = products * (neurons / 4 + 8 * len(chain.clauses))
        self._quota = int(np.clip(1e9 / self._box_cost, MIN_QUOTA, MAX_QUOTA))

    @property
    def work(self) -> float:
        """An estimate of the multiply-adds spent: a measure of time that is the same on every run."""
        return self.visited * self._box_cost

    def inputs(self, free: np.ndarray) -> np.ndarray:
        """Whole inputs, from values of the free ones."""
        x = np.tile(self._chain.lower, (len(free), 1))
        x[:, self._chain.free] = free
        return x

    @np.errstate(invalid="ignore")  # a box may be too wide for the model's type
    def share(self, boxes: Boxes) -> float:
        """Their part of the region's volume."""
        return min(1.0, float(((boxes.upper - boxes.lower) / self._widths).prod(axis=1).sum()))

    def waves(self, budget: Budget, weak: float = 0.0) -> Iterator[Boxes]:
        """Search until nothing is open or time is up. After each wave, yield the boxes that it gave up on.

        Those hold a point whose margin is below `weak` or the rounding error, or may overflow. They leave `open`.
        """
        search = load_search(budget)
        searchers = [Searcher(search, self._problem) for _ in range(min(budget.threads, WAVE))]
        with ThreadPoolExecutor(len(searchers)) as pool:
            while len(self.open) and not budget.spent:
                wave = self._take_wave()
                quota = min(self._quota, max(MIN_QUOTA // 4, self.visited // 2))
                yield self._collect(wave, _run_wave(pool, searchers[: len(wave)], wave, quota, weak, budget))

    def _take_wave(self) -> Boxes:
        """The boxes with the lowest margins among the newest, which keeps the frontier small."""
        recent = self.open[-16 * WAVE :]
        order = np.argsort(recent.margins, kind="stable")
        self.open = self.open[: -len(recent)] + recent[order[: WAVE - 1 : -1]]
        return recent[order[:WAVE]]

    def _collect(self, wave: Boxes, results: list[Result | None]) -> Boxes:
        done = [result for result in results if result]
        returned = Boxes(np.concatenate([wave.rows[:0], *(result.returned for result in done)]))
        self.open += wave[np.array([result is None for result in results])] + returned[returned.reasons == UNVISITED]
        self.visited += sum(result.visited for result in done)
        worst = sorted((result.worst for result in done if np.isfinite(result.worst[0])), key=lambda row: row[0])
        self.worst_points = self.inputs(np.array(worst).reshape(-1, 2 + len(self._widths))[:, 2:])
        return returned[returned.reasons != UNVISITED]

    @np.errstate(invalid="ignore", over="ignore")
    def halves(self, boxes: Boxes) -> Boxes:
        """Each box cut across its widest input. One that is too small to cut is left out."""
        widths = (boxes.upper - boxes.lower) / self._widths
        boxes, axes = boxes[widths.max(axis=1) > 1e-9], widths.argmax(axis=1)[widths.max(axis=1) > 1e-9]
        left, right, at = Boxes(boxes.rows.copy()), Boxes(boxes.rows.copy()), (np.arange(len(boxes)), axes)
        left.upper[at] = right.lower[at] = 0.5 * (boxes.lower[at] + boxes.upper[at])
        return left + right


def _run_wave(
    pool: ThreadPoolExecutor, searchers: list[Searcher], wave: Boxes, quota: int, weak: float, budget: Budget
) -> list[Result | None]:
    """This thread only waits, so that it can stop the others in mid-box at the deadline or on Ctrl-C."""
    results: list[Result | None] = [None] * len(wave)
    tickets, stop = itertools.count(), searchers[0].state.stop

    def work(searcher: Searcher) -> None:
        while not stop[0] and (i := next(tickets)) < len(wave):
            results[i] = searcher.run(wave.corners[i], quota, weak)

    stop[0] = 0
    try:
        jobs = [pool.submit(work, searcher) for searcher in searchers]
        while wait(jobs, min(0.2, budget.seconds_left)).not_done and not budget.spent:
            pass
    finally:
        stop[0] = 1
    for job in jobs:
        job.result()
    return results


def prove(network: Network, region: Region, referee: Referee, arithmetic: Arithmetic, budget: Budget) -> Proof:
    splitting = Splitting(network, region, arithmetic)
    given_up, overflow, abandoned, next_attack = 0, False, False, 4000
    for stuck in splitting.waves(budget):
        suspects = splitting.inputs(stuck.points[np.argsort(stuck.margins)[:WAVE]])
        if not len(stuck) and splitting.visited >= next_attack and len(splitting.open):
            suspects, next_attack = splitting.worst_points, splitting.visited * 3 // 2
        if len(suspects) and (witness := referee(suspects)):
            return Proof("violated", witness, splitting.visited)
        # Halves have smaller rounding errors, and may hold a witness that the whole box hid.
        halves = splitting.halves(stuck)
        splitting.open += halves
        given_up += len(stuck)
        overflow |= bool((stuck.reasons == OVERFLOW).any())
        abandoned |= len(halves) < 2 * len(stuck) or given_up > MAX_GIVEN_UP
        if given_up > MAX_GIVEN_UP:
            break
        if budget.progress:
            budget.report(f"Proving: {splitting.visited:,} boxes", 1 - splitting.share(splitting.open))
    share = 1 - splitting.share(splitting.open)
    if abandoned:
        return Proof("overflow" if overflow else "rounding", None, splitting.visited, share)
    return Proof("timeout" if len(splitting.open) else "proved", None, splitting.visited, share)
