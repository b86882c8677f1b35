"""Judging proposals: attack, then prove, and tell each target where it fell short."""

from __future__ import annotations

import os

import numpy as np

from vere_spec.bounds.compiled.state import WEAK
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.rounding import Arithmetic
from vere_spec.repairer.task import Target, Task
from vere_spec.spec.property import Property
from vere_spec.verifier import splitting
from vere_spec.verifier.decide import Decision, decide
from vere_spec.verifier.falsifier import Falsifier
from vere_spec.verifier.proof import Settings
from vere_spec.verifier.splitting import Boxes, Splitting

FIRST_SECONDS = 5.0
WEAK_POINTS = 256
"""How many weak points end a search."""
PATIENCE = float(os.environ.get("PAT", 5e10))
"""The work after which a proof that finds no weak point is taken to have stalled. It grows with each stall."""


class Examiner:
    """Proofs carry over between rounds: each goes on from the boxes that the last proposal failed on or left open.

    What was proved of an earlier proposal only guides the search. A verdict needs one pass over the whole region.
    """

    def __init__(self, task: Task, arithmetic: Arithmetic) -> None:
        self._task, self._arithmetic = task, arithmetic
        self._left: dict[Target, Boxes] = {}
        self._patience = dict.fromkeys(task.targets, PATIENCE)
        self._seconds = FIRST_SECONDS
        self.boxes = 0
        self.share = 0.0
        """How much the last unfinished proof covered."""

    def attack(self, network: Network) -> bool:
        """Whether the network withstood the falsifier."""
        task, found = self._task, False
        for target in task.targets:
            falsifier = Falsifier(network, target.region, task.rng, task.budget, -np.inf)
            x, margins = falsifier.attack((1 if target.violated else 0.25) / len(task.targets) ** 0.25)
            if target.violated:
                recent = target.weak_points[-WEAK_POINTS:]
                near, reached = falsifier.refine(recent[np.argsort(falsifier.margins(recent))[:32]], 8, 0.02)
                x, margins = np.vstack([x, near]), np.concatenate([margins, reached])
            worst = np.argsort(margins)[:WEAK_POINTS]
            found |= _note(target, x[worst[margins[worst] < target.margin / 2]])
        return not found

    def prove(self, network: Network) -> bool:
        """Whether every region that input splitting can take is now proved, whole, for this network."""
        targets = [target for target in self._task.targets if splitting.applies(network, target.region)]
        resumed = [target for target in targets if target in self._left]
        if not all([self._search(network, target, self._left.pop(target), 0.5) for target in resumed]):  # noqa: C419
            return False
        for group in ([t for t in targets if t not in resumed], resumed):
            if not all([self._search(network, t, None, 0.0 if t in resumed else 0.5) for t in group]):  # noqa: C419
                return False
        return True

    def decide(self, model: Model, prop: Property, settings: Settings) -> Decision:
        """The general prover's verdict, within a time that grows each time it runs out."""
        budget = self._task.budget
        decision = decide(model, prop, settings, budget.capped(self._seconds))
        self.boxes += decision.branches
        for target in self._task.targets:
            target.stubborn_boxes = target.stubborn_boxes[:0]
            if target.region not in prop.regions or decision.verdict == "holds":
                continue
            if decision.witness:
                x = decision.witness.x[None].astype(np.float64)
                _note(target, x[target.region.contains(decision.witness.x[None])])
            elif decision.timed_out:
                target.stubborn_boxes = np.array([[target.region.lower, target.region.upper]])
            else:
                target.margin *= 4
        self._seconds *= 1.5 if decision.timed_out else 1
        return decision

    def _search(self, network: Network, target: Target, start: Boxes | None, weak_share: float) -> bool:
        budget, search = self._task.budget, Splitting(network, target.region, self._arithmetic, start)
        target.stubborn_boxes = target.stubborn_boxes[:0]
        failed, enough = search.open[:0], self._patience[target]
        for stuck in search.waves(budget, weak_share * target.margin):
            if len(stuck) and not len(failed):
                enough = min(enough, 2 * search.work + PATIENCE / 5)
            failed += stuck
            if budget.progress:
                budget.report(f"Proving: {self.boxes + search.visited:,} boxes", 1 - search.share(search.open + failed))
            if len(failed) >= WEAK_POINTS or search.work > enough * (
                1 if len(failed) else 5 - 4 * search.share(search.open)
            ):
                break
        self.boxes += search.visited
        if os.environ.get("V"):
            print(
                "  search",
                self._task.targets.index(target),
                start is None,
                search.visited,
                len(failed),
                len(search.open),
                failed.margins.min() if len(failed) else "",
                target.margin,
                search.share(search.open),
            )
        if not len(failed) and not len(search.open):
            return True

        self._left[target] = search.open + failed
        self.share = 1 - search.share(self._left[target])
        if len(failed):
            points = search.inputs(failed.points[np.argsort(failed.margins)[:WEAK_POINTS]])
            falsifier = Falsifier(network, target.region, self._task.rng, budget, -np.inf)
            _note(target, np.vstack([points, falsifier.refine(points[:64], 8, 0.01)[0]]))
            if (failed.margins[failed.reasons != WEAK] > target.margin / 2).any():
                target.margin *= 2  # it is within the rounding error
        else:
            some = search.open[self._task.rng.permutation(len(search.open))[:WEAK_POINTS]]
            target.stubborn_boxes = np.stack([search.inputs(some.lower), search.inputs(some.upper)], axis=1)
        return False


def _note(target: Target, points: np.ndarray) -> bool:
    target.weak_points = np.concatenate([target.weak_points, points])
    return len(points) > 0
