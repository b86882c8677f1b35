"""Proof by input splitting, with the compiled engine on every core."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vere_spec.bounds.compiled.boxes import Boxes
from vere_spec.bounds.compiled.chain import is_chain
from vere_spec.bounds.compiled.crew import crew_for
from vere_spec.bounds.compiled.searcher import MAX_QUOTA, Result
from vere_spec.bounds.compiled.state import OVERFLOW, UNVISITED
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic, Rounding
from vere_spec.search.proof import Proof, Referee, Witness
from vere_spec.spec.region import Region

MAX_FREE_INPUTS = 24
WAVE = 64
"""Boxes handed out between two looks at the results. It is fixed, so that no result depends on the thread count."""
MIN_QUOTA = 16
"""Boxes visited below one that is handed out, at first. The quota grows with the search."""
MAX_GIVEN_UP = 4096
"""How many boxes that rounding or overflow keeps from a proof are split further."""
REMEMBERED = 2**23
"""How many bounds on neurons the open boxes keep between them. The oldest boxes lose theirs."""


def applies(network: Network, region: Region) -> bool:
    return is_chain(network) and len(region.free) <= MAX_FREE_INPUTS


class Splitting:
    """The part of a region that is not yet proved, and the search that wears it down."""

    def __init__(self, network: Network, region: Region, arithmetic: Arithmetic) -> None:
        rounding = Rounding.of(network, arithmetic)
        self._crew = crew_for(network, region, rounding)
        self._corner, upper = rounding.box(region.lower, region.upper)
        self._free = self._crew.problem.chain.free
        self.open = Boxes.one(self._corner[self._free], upper[self._free])
        self._widths = np.maximum(self.open.upper[0] - self.open.lower[0], 1e-300)
        self.visited = 0
        self.work = 0
        """As the kernel counts it: a measure of time that is the same on every run."""
        self.worst_points = np.zeros((0, network.inputs))
        """The points with the lowest margins in the last wave."""

    @property
    def root_work(self) -> float:
        """About the work of a box in which every neuron is unstable."""
        return self._crew.problem.root_work

    def resume(self, earlier: Splitting) -> None:
        """Search only what was left open for other weights. Bounds on the layers before the first change still hold."""
        shared = self._crew.problem.shared_neurons(earlier._crew.problem)
        bounds = (known if known is None else known[:, :shared] for known in earlier.open.bounds)
        self.open = replace(earlier.open, bounds=np.fromiter(bounds, object))

    def inputs(self, free: np.ndarray) -> np.ndarray:
        """Whole inputs, from values of the free ones."""
        x = np.tile(self._corner, (len(free), 1))
        x[:, self._free] = free
        return x

    @np.errstate(invalid="ignore")  # a box may be too wide for the model's type
    def share(self, boxes: Boxes) -> float:
        """Their part of the region's volume."""
        return min(1.0, float(((boxes.upper - boxes.lower) / self._widths).prod(axis=1).sum()))

    def waves(self, budget: Budget, weak: float = 0.0) -> Iterator[Boxes]:
        """Search until nothing is open or time is up. After each wave, yield the boxes that it gave up on.

        Those hold a point whose margin is below `weak` or the rounding error, or may overflow. They leave `open`.
        """
        while len(self.open) and not budget.spent:
            wave, quota = self._take_wave(), min(MAX_QUOTA, max(MIN_QUOTA, self.visited // 2))
            yield self._collect(wave, self._crew.run(wave, quota, weak, budget))

    def _take_wave(self) -> Boxes:
        """The boxes with the lowest margins among the newest, which keeps the frontier small."""
        recent = self.open[-16 * WAVE :]
        order = np.argsort(recent.margins, kind="stable")
        self.open = self.open[: -len(recent)] + recent[order[: WAVE - 1 : -1]]
        return recent[order[:WAVE]]

    def _collect(self, wave: Boxes, results: list[Result | None]) -> Boxes:
        done = [result for result in results if result]
        returned = Boxes.joined([wave[:0], *(result.returned for result in done)])
        skipped = wave[np.array([result is None for result in results])]
        self.open = Boxes.joined([self.open, skipped, returned[returned.reasons == UNVISITED]])
        self.open.bounds[: -max(WAVE, REMEMBERED // (2 * self._crew.problem.start[-1]))] = None
        self.visited += sum(result.visited for result in done)
        self.work += sum(result.work for result in done)
        worst = sorted((result.worst for result in done if np.isfinite(result.worst[0])), key=lambda row: row[0])
        self.worst_points = self.inputs(np.array(worst).reshape(-1, 2 + len(self._widths))[:, 2:])
        return returned[returned.reasons != UNVISITED]

    @np.errstate(invalid="ignore", over="ignore")
    def halves(self, boxes: Boxes) -> Boxes:
        """Each box cut across its widest input. One that is too small to cut is left out."""
        widths = (boxes.upper - boxes.lower) / self._widths
        wide = widths.max(axis=1) > 1e-9
        left, right, at = boxes[wide], boxes[wide], (np.arange(wide.sum()), widths.argmax(axis=1)[wide])
        left.upper[at] = right.lower[at] = 0.5 * (left.lower[at] + left.upper[at])
        return left + right


class Prover:
    """The proof of one region, which can be taken in turns."""

    def __init__(self, network: Network, region: Region, referee: Referee, arithmetic: Arithmetic) -> None:
        self._splitting, self._referee = Splitting(network, region, arithmetic), referee
        self._given_up, self._overflow, self._abandoned, self._next_attack = 0, False, False, 4000
        self.proof = Proof("timeout")
        """As it stands, if no further turn were taken."""
        self.finished = False

    @property
    def work(self) -> int:
        return self._splitting.work

    def advance(self, budget: Budget, until: float = math.inf) -> Proof:
        """Go on until the proof is finished, time is up, or the work of all turns together reaches `until`."""
        if self.finished:  # the boxes that led to a witness are no longer open
            return self.proof
        splitting, witness = self._splitting, None
        for stuck in splitting.waves(budget):
            if witness := self._suspect(stuck):
                break
            self._split_further(stuck)
            if budget.progress:
                budget.report(f"Proving: {splitting.visited:,} boxes", 1 - splitting.share(splitting.open))
            if self._given_up > MAX_GIVEN_UP or splitting.work >= until:
                break
        share = 1 - splitting.share(splitting.open)
        self.finished = bool(witness) or self._given_up > MAX_GIVEN_UP or not len(splitting.open)
        if witness:
            self.proof = Proof("violated", witness, splitting.visited)
        elif self._abandoned:
            self.proof = Proof("overflow" if self._overflow else "rounding", None, splitting.visited, share)
        else:
            self.proof = Proof("timeout" if len(splitting.open) else "proved", None, splitting.visited, share)
        return self.proof

    def _suspect(self, stuck: Boxes) -> Witness | None:
        splitting = self._splitting
        suspects = splitting.inputs(stuck.points[np.argsort(stuck.margins)[:WAVE]])
        if not len(stuck) and splitting.visited >= self._next_attack and len(splitting.open):
            suspects, self._next_attack = splitting.worst_points, splitting.visited * 3 // 2
        return self._referee(suspects) if len(suspects) else None

    def _split_further(self, stuck: Boxes) -> None:
        """Halves have smaller rounding errors, and may hold a witness that the whole box hid."""
        halves = self._splitting.halves(stuck)
        self._splitting.open += halves
        self._given_up += len(stuck)
        self._overflow |= bool((stuck.reasons == OVERFLOW).any())
        self._abandoned |= len(halves) < 2 * len(stuck) or self._given_up > MAX_GIVEN_UP
