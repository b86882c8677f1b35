"""Counting a fairness rule's domain for as long as there is time, with the cells that leave most undecided first."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from vere_spec import watchdog
from vere_spec.bounds.compiled.chain import build_chain, is_chain
from vere_spec.bounds.compiled.native import load_search
from vere_spec.bounds.compiled.problem import Problem
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.rounding import Arithmetic
from vere_spec.search.shares.counter import Cell, Counted, Counter
from vere_spec.search.shares.domain import Domain
from vere_spec.search.shares.outcomes import Outcomes
from vere_spec.spec.property import Property

ENOUGH, ROUGH = 0.01, 0.04
"""Counting ends once no more of the domain is undecided than the first. Over the second, it is worth a long wait."""
LEAST_GAIN = 1e-4
"""It also ends if a pass that has a second or more decides less: what is left are ties, or is out of reach."""
TILES = 512
"""How many cells the compiled engine's threads share. Each is counted again and again, more finely."""
MOST_TILES = 2**18
"""With the batched engine every cell is kept, up to so many."""
FIRST_PASS, GROWTH = 0.03, 6
"""The seconds of the first pass over the tiles, and how many times longer each is than the one before."""
SUMMING_ERROR = 1e-7
"""Relative. It covers sums of a billion cells."""


@dataclass(frozen=True)
class Shares:
    """Percentages of a rule's domain. The first two are proved lower bounds, and the three add up to 100."""

    fair: float
    unfair: float
    undecided: float
    cells: int
    """How many were bounded."""
    seconds: float


def count_all(
    model: Model,
    properties: Iterable[Property],
    arithmetic: Arithmetic,
    budget: Budget,
    brief: float,
    found: dict[Property, Shares],
) -> None:
    """Those that are `ignores` rules get equal parts of the time. `found` is kept up to date.

    Beyond `brief` seconds, a count goes on only while its shares are still rough.
    """
    rules, seconds = [prop for prop in properties if _can_count(model, prop)], budget.seconds_left
    if not (rules and seconds):
        return
    load_search(budget, "cells")
    budget = Budget.of(seconds, budget.threads, budget.progress)  # a first run's compile does not count
    for number, prop in enumerate(rules):
        turn = budget.capped(budget.seconds_left / (len(rules) - number))
        with closing(count_shares(model, prop, arithmetic, turn)) as counts:
            for shares in counts:
                found[prop] = shares
                budget.report(f"Counting who is treated fairly under {prop.name}", 1 - shares.undecided / 100)
                if shares.seconds > brief / len(rules) and shares.undecided <= 100 * ROUGH:
                    break


def _can_count(model: Model, prop: Property) -> bool:
    is_fairness = prop.rule and prop.relation and prop.relation.kind == "ignores"
    is_bounded = isinstance(model.graph, Network) and np.isin(model.whole_inputs, prop.regions[0].whole).all()
    return bool(is_fairness and is_bounded)


def count_shares(model: Model, prop: Property, arithmetic: Arithmetic, budget: Budget) -> Generator[Shares, None, None]:
    """The shares so far, from time to time. They hold for each graph that onnxruntime may run."""
    started, domain = watchdog.now(), Domain.of(prop)
    if not domain.roots:  # it has no volume
        return
    proved, cells = np.zeros((len(model.versions), 2)), 0
    for number, version in enumerate(model.versions):
        turn = budget.capped(budget.seconds_left / (len(proved) - number))
        census = Census(domain, Outcomes.of(version, prop, domain, arithmetic), turn)
        for found in census.run():
            proved[number] = np.maximum(proved[number], found)
            fair, unfair = (100 * proved.min(axis=0)).tolist()
            yield Shares(fair, unfair, 100 - fair - unfair, cells + census.visited, watchdog.now() - started)
        cells += census.visited


class Census:
    """It splits the domain into tiles. With the compiled engine, it then counts below each, ever more finely."""

    def __init__(self, domain: Domain, outcomes: Outcomes, budget: Budget) -> None:
        network, region = outcomes.network, outcomes.region
        chain = build_chain(network, region, outcomes.rounding) if is_chain(network) else None
        problem = Problem(chain) if chain and np.isin(region.free, chain.free).all() else None
        self._budget, self._stop, self._roots = budget, np.zeros(1, np.int64), domain.roots
        self._counters = [
            Counter(load_search(budget, "cells"), domain, outcomes, problem, self._stop)
            for _ in range(budget.threads if problem else 1)
        ]
        self._planes = None
        if not problem:
            from vere_spec.search.shares.batched import Planes

            self._planes = Planes(outcomes, budget.threads)
        self._proved = np.zeros(3)
        self._tiles: list[tuple[float, int, Counted]] = []
        """A heap of the cells that can be split."""
        self._numbers, self._pace = itertools.count(), _Pace(len(self._counters))

    @property
    def visited(self) -> int:
        return sum(counter.visited for counter in self._counters)

    def run(self) -> Iterator[np.ndarray]:
        """The shares that are fair and unfair, from time to time."""
        self._add([Cell.of(root) for root in self._roots])
        yield self._shares()
        while self._goes_on() and len(self._tiles) < (MOST_TILES if self._planes else TILES):
            self._split_tiles(self._planes.capacity if self._planes else TILES // 8)
            yield self._shares()
        seconds = FIRST_PASS
        while self._goes_on() and not self._planes:
            left, before = self._budget.seconds_left, self._shares().sum()
            yield from self._count_again(left if left < 2 * GROWTH * seconds else seconds)
            if seconds >= 1 and self._shares().sum() - before < LEAST_GAIN:
                return
            # The undecided share falls with about the fourth root of the time.
            seconds *= np.clip(((1 - self._shares().sum()) / ENOUGH) ** 4, 2, GROWTH)

    def count(self, cells: list[Cell]) -> Iterator[Counted]:
        """Each as a whole. Those for which no time is left are left out."""
        counter = self._counters[0]
        if not self._planes:
            return map(counter.count, itertools.takewhile(lambda _: not self._budget.spent, cells))
        rows = self._planes(np.concatenate([counter.boxes(cell) for cell in cells]))
        ends = np.cumsum([cell.pieces for cell in cells])
        return map(counter.count_given, cells, np.split(rows, ends[:-1]))

    def _shares(self) -> np.ndarray:
        """[2]: fair and unfair, of what is not proved to lie outside the domain."""
        proved = np.maximum(0, self._proved * (1 - SUMMING_ERROR) - 1e-13)
        return np.asarray(proved[:2] / (1 - proved[2]))

    def _goes_on(self) -> bool:
        return bool(self._tiles) and not self._budget.spent and 1 - self._shares().sum() > ENOUGH

    def _add(self, cells: list[Cell]) -> None:
        for tile in self.count(cells):
            self._proved += tile.proved
            if tile.parts and tile.undecided > SUMMING_ERROR * tile.cell.volume:
                heapq.heappush(self._tiles, (-tile.undecided / tile.cell.pieces, next(self._numbers), tile))

    def _split_tiles(self, most_pieces: int) -> None:
        """Those that leave most undecided, and at most an eighth of all."""
        parts, pieces, most = list[Cell](), 0, min(most_pieces, len(self._tiles) // 4 + 1)
        while self._tiles and pieces < most:
            tile = heapq.heappop(self._tiles)[2]
            self._proved -= tile.proved
            parts += tile.parts
            pieces += 2 * tile.cell.pieces
        self._add(parts)

    def _count_again(self, seconds: float) -> Iterator[np.ndarray]:
        """One pass over the tiles on every thread. This thread only waits, so that it can stop them."""
        tiles = [tile for _, _, tile in self._tiles if tile.undecided > SUMMING_ERROR * tile.cell.volume]
        random.Random(0).shuffle(tiles)
        self._pace.begin(seconds, sum(tile.undecided for tile in tiles))
        waiting, base = iter(tiles), self._proved - np.sum([tile.proved for tile in tiles], axis=0)

        def work(counter: Counter) -> None:
            while not self._stop[0] and (tile := next(waiting, None)):
                started, undecided, grain = watchdog.now(), tile.undecided, self._pace.grain(tile.undecided)
                tile.proved = np.maximum(tile.proved, counter.count(tile.cell, grain).proved)
                self._pace.note(watchdog.now() - started, undecided / grain)

        with ThreadPoolExecutor(len(self._counters)) as executor:
            try:
                jobs = [executor.submit(work, counter) for counter in self._counters]
                while wait(jobs, min(0.1, self._budget.seconds_left)).not_done and self._goes_on():
                    self._proved = base + np.sum([tile.proved for tile in tiles], axis=0)
                    yield self._shares()
            finally:
                self._stop[0] = 1
        self._stop[0] = 0
        for job in jobs:
            job.result()
        self._proved = base + np.sum([tile.proved for tile in tiles], axis=0)
        yield self._shares()


class _Pace:
    """Chooses each tile's grain so that a pass ends on time. A tile's time goes by its undecided part, in grains."""

    def __init__(self, threads: int) -> None:
        self._threads, self._seconds, self._grains = threads, 1e-5, 1.0
        self._end = self._undecided = self._length = 0.0

    def begin(self, seconds: float, undecided: float) -> None:
        self._end, self._length, self._undecided = watchdog.now() + seconds, seconds, undecided

    def grain(self, undecided: float) -> float:
        left = max(self._end - watchdog.now(), self._length / TILES) * self._threads
        grain = self._seconds / self._grains * max(self._undecided, undecided, 1e-300) / left
        self._undecided -= undecided
        return grain

    def note(self, seconds: float, grains: float) -> None:
        self._seconds, self._grains = 0.97 * self._seconds + seconds, 0.97 * self._grains + grains
