"""Judging proposals: attack, then prove, and return a goal that says where they fell short."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vere_spec.bounds.compiled.state import WEAK
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Task
from vere_spec.search import compiled
from vere_spec.search.compiled import MarginSearch, NeuronMarginSearch
from vere_spec.search.decide import decide
from vere_spec.search.engines import SPLITTING_SUFFICES
from vere_spec.search.falsifier import FEW_INPUTS, LARGE, Falsifier, operations
from vere_spec.search.proof import Obligation, ProvedRegion, Settings
from vere_spec.search.verification import Decision
from vere_spec.spec.narrowing import few_valued
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region

WEAK_POINTS = 256
"""How many weak points end a search."""
PATIENCE, PATIENT_BOXES = 0.5, 100
"""Input splitting has stalled after this much work, or that of so many of the hardest boxes if that is more.

The first stall often has a cheap remedy. After it, the share of the region that is proved raises this limit, up to
five times."""
NEURON_PATIENCE, NEURON_MARGIN = 0.5, 0.02
"""Neuron splitting has stalled after this much work, and then four times as much. It starts afresh for each proposal,
so it settles for this share of the margin."""
BOUNDING_ROOM = 4
"""A proof gets at least this many times what a method spent on the same bounds."""
SETBACKS = 40, 6
"""After so many rounds with weak points, with few free inputs and with many, points cannot pin a region down."""
FIRST_SECONDS = 1.5, 5.0
"""The general prover's time, where training is cheap and where it is not. It grows whenever failed proofs use it up."""


class Examiner:
    """Proofs carry over between rounds: each goes on from the boxes that the last proposal failed on or left open.

    What was proved of an earlier proposal only guides the search. A verdict needs one pass over the whole region.
    """

    def __init__(self, task: Task, settings: Settings) -> None:
        self._task, self._settings = task, replace(settings, last_attacks=())  # a wider margin is cheaper
        self._left: dict[Region, MarginSearch] = {}
        self._stalls: Counter[Region] = Counter()
        self._work: dict[Region, float] = {}
        """Spent on each since it last stalled or was proved."""
        self._setbacks: Counter[Region] = Counter()
        self._seconds, self._wasted = FIRST_SECONDS[operations(task.network) > LARGE], 0.0
        self.boxes = 0
        self.state = "no proposal was made"
        """How far the last proposal got."""
        self.shares: dict[Region, float] = {}
        """How much of each region the last proof covered."""

    def attack(self, network: Network, goal: Goal) -> tuple[bool, Goal]:
        """Whether the network withstood the falsifier, and the goal with the weak points that were found."""
        task, weakened = self._task, []
        goal = goal.updated(replace(t, stubborn_boxes=t.stubborn_boxes[:0], needs_bound=False) for t in goal.targets)
        for target in goal.targets:
            falsifier = Falsifier(network, target.region, task.rng, task.budget, -np.inf)
            x, margins = falsifier.attack((1 if target.violated else 0.25) * min(1, 2 / len(goal.targets) ** 0.5))
            if target.violated and len(goal.targets) < 100:
                recent = target.weak_points[-WEAK_POINTS:]
                near, reached = falsifier.refine(recent[np.argsort(falsifier.margins(recent))[:32]], 8, 0.02)
                x, margins = np.vstack([x, near]), np.concatenate([margins, reached])
            worst = np.argsort(margins)[:WEAK_POINTS]
            if margins[worst[0]] < target.margin / 2:
                weakened.append(self._noted(target, x[worst[margins[worst] < target.margin / 2]]))
                self.state = "the falsifier still found weak points"
        return not weakened, goal.updated(weakened)

    def prove(
        self, repaired: Model, properties: Sequence[Property], goal: Goal, bounding_seconds: float = 0.0
    ) -> tuple[dict[Property, Decision], Goal]:
        """The decisions, if all of them are `holds`. Otherwise none, and the goal with what the search has learnt."""
        self.shares = {}
        self._seconds = max(self._seconds, BOUNDING_ROOM * bounding_seconds)
        network, nodes = repaired.network, len(self._task.network.nodes)
        network = network if len(network.nodes) == nodes else network.head(nodes - 1)
        wide = [target for target in goal.targets if _splits_neurons(network, target.region)]
        targets = [target for target in goal.targets if target not in wide and self._splits(network, target)]
        resumed = [target for target in targets if target.region in self._left]
        passes = (
            [(target, self._left.pop(target.region), target.margin / 2) for target in resumed],
            [(target, None, target.margin / 2) for target in targets if target not in resumed],
            [(target, None, 0.0) for target in resumed],
        )
        proved: set[ProvedRegion] = set()
        if unproved := [found for target in wide if (found := self._search_neurons(network, proved, target))]:
            return {}, goal.updated(unproved)
        for searches in passes:
            if unproved := [target for search in searches if (target := self._search(network, proved, *search))]:
                return {}, goal.updated(unproved)

        decisions = {}
        for prop in properties:
            decisions[prop] = self._decide(repaired, prop, proved)
            self.shares |= {
                target.region: 1.0 for target in goal.targets_of(prop) if decisions[prop].verdict == "holds"
            }
            if decisions[prop].verdict != "holds":
                self._wasted += decisions[prop].seconds
                if has_stalled := decisions[prop].timed_out or self._wasted > 2 * self._seconds:
                    self._seconds, self._wasted = 1.5 * self._seconds, 0.0
                return {}, goal.updated(self._after(decisions[prop], t, has_stalled) for t in goal.targets_of(prop))
        return decisions, goal

    def _splits(self, network: Network, target: Target) -> bool:
        hopeful = len(target.region.free) <= SPLITTING_SUFFICES or self._stalls[target.region] < 2
        return hopeful and not len(few_valued(target.region)) and compiled.applies(network, target.region)

    def _search(
        self, network: Network, proved: set[ProvedRegion], target: Target, earlier: MarginSearch | None, margin: float
    ) -> Target | None:
        """Split what an `earlier` search left open, or else the whole region. None if proved, or the updated target."""
        budget, region = self._task.budget, target.region
        settings = replace(self._settings, certify=False) if earlier is not None else self._settings
        obligation = Obligation(region, settings, budget, branches=self.boxes)
        search, earlier_work = MarginSearch(network, obligation, margin, earlier), self._work.pop(region, 0.0)
        allowance = max(PATIENCE, PATIENT_BOXES * search.root_work) * 1.5 ** max(0, self._stalls[region] - 3)

        extension = 4 if self._stalls[region] else 0

        def has_stalled() -> bool:
            return search.work > 0 and earlier_work + search.work > allowance * (1 + extension * search.share)

        proof = search.run(until=lambda: len(search.failed) >= WEAK_POINTS or has_stalled())
        self.boxes, self.shares[region] = obligation.branches, search.share
        if proof.status == "proved":
            proved.update(filter(None, [search.proved_region]))
            return None

        if has_stalled() and len(search.open):
            some = search.open[self._task.rng.permutation(len(search.open))[:WEAK_POINTS]]
            boxes = np.stack([search.inputs(some.lower), search.inputs(some.upper)], axis=1)
            target = replace(target, stubborn_boxes=boxes)
            self._stalls[region] += 1
        else:
            self._work[region] = earlier_work + search.work
        self._left[region] = search
        return self._weakened(network, target, search)

    def _search_neurons(self, network: Network, proved: set[ProvedRegion], target: Target) -> Target | None:
        """As `_search`. Many searches that each find weak points count as one that stalls."""
        region, allowance = target.region, NEURON_PATIENCE * 4 ** self._stalls[target.region]
        obligation = Obligation(region, self._settings, self._task.budget, branches=self.boxes)
        search = NeuronMarginSearch(network, obligation, NEURON_MARGIN * target.margin)
        search.run(until=lambda: len(search.failed) >= WEAK_POINTS or search.work > allowance * (1 + search.share))
        self.boxes, self.shares[region] = obligation.branches, search.share
        if search.proved_region:
            proved.add(search.proved_region)
            return None
        self._work[region] = self._work.get(region, 0.0) + search.work
        if self._work[region] > allowance * (1 + bool(len(search.failed))):
            self._stalls[region] += 1
            target, self._work[region] = replace(target, needs_bound=True), 0.0
        return self._weakened(network, target, search)

    def _weakened(self, network: Network, target: Target, search: MarginSearch) -> Target:
        """With the points on which the search failed."""
        self.state = f"the last proof covered {search.share:.1%} of a region"
        if len(failed := search.failed):
            points = search.inputs(failed.points[np.argsort(failed.margins)[:WEAK_POINTS]])
            falsifier = Falsifier(network, target.region, self._task.rng, self._task.budget, -np.inf)
            target = self._noted(
                target, np.vstack([points[target.region.contains(points)], falsifier.refine(points[:64], 8, 0.01)[0]])
            )
            if (failed.margins[failed.reasons != WEAK] > target.margin / 2).any():
                target = replace(target, margin=2 * target.margin)  # it is within the rounding error
        return target

    def _decide(self, model: Model, prop: Property, proved: set[ProvedRegion]) -> Decision:
        decision = decide(model, prop, self._settings, self._task.budget.capped(self._seconds), proved)
        self.boxes += decision.branches
        if decision.verdict == "holds":
            return decision
        reason = "the last proof was not finished" if decision.timed_out else decision.reason.partition(";")[0]
        self.state = f"{prop.title} was violated" if decision.witness else reason
        return decision

    def _after(self, decision: Decision, target: Target, has_stalled: bool) -> Target:
        """One target of a property that the general prover did not prove."""
        if decision.witness and target.region.contains(decision.witness.x[None]):
            target = self._noted(target, decision.witness.x[None].astype(np.float64))
        elif not (decision.witness or decision.timed_out):
            target = replace(target, margin=4 * target.margin)
        return replace(target, needs_bound=True) if has_stalled else target

    def _noted(self, target: Target, points: np.ndarray) -> Target:
        region = target.region
        target = replace(target, weak_points=np.concatenate([target.weak_points, points]))
        self._setbacks[region] += 1
        if self._setbacks[region] < SETBACKS[len(region.free) > FEW_INPUTS]:
            return target
        self._setbacks[region] = 0
        return replace(target, needs_bound=target.needs_bound or len(region.free) > SPLITTING_SUFFICES)


def _splits_neurons(network: Network, region: Region) -> bool:
    is_wide = len(region.free) > SPLITTING_SUFFICES or len(few_valued(region)) > 0
    return is_wide and compiled.always_splits_neurons(network, region)
