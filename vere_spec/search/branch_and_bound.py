"""The branch and bound that every engine runs (Bunel et al., JMLR 2020).

An engine holds the open subproblems of one region. In each round it bounds a batch of them, closes those that the
bounds refute, and splits the rest. The region is proved once none is open and none was given up.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vere_spec.search.proof import Obligation, Obstacle, Proof, Witness
from vere_spec.search.scheduler import charge, pause

if TYPE_CHECKING:
    from vere_spec.bounds.evidence import Evidence

FIRST_ATTACK, ATTACK_SPACING = 0.05, 1.5
"""The worst points are attacked after this much work, and again whenever the work has grown by this factor."""
LAST_LOOK = 0.1
"""Once no proof is possible, a violation is sought for as much work again as was done so far, and this much more."""


class Round(NamedTuple):
    branches: int
    """How many subproblems it bounded."""
    points: np.ndarray
    """[points, inputs]: where their margins were lowest."""
    is_suspicious: bool
    """Whether one of those points may violate, so that they are attacked at once."""


class BranchAndBound(ABC):
    splits_whole_inputs = False
    """If not, the search stops wherever a whole input should be branched on."""

    def __init__(self, obligation: Obligation) -> None:
        self.obligation = obligation
        self.work = 0.0
        """In the scheduler's nominal seconds."""
        self.obstacle: Obstacle | None = None
        self.obstacle_is_final = True
        self._witness: Witness | None = None
        self._stopped_at: np.ndarray | None = None
        self._next_attack, self._most_work, self._in_round = FIRST_ATTACK, math.inf, False

    @abstractmethod
    def __len__(self) -> int:
        """How many subproblems are open."""

    @property
    @abstractmethod
    def share(self) -> float:
        """How much of the region is proved, from 0 to 1."""

    @abstractmethod
    def _bound_and_branch(self) -> Round:
        """Work on one batch. A subproblem that is neither refuted nor split needs a call of `_give_up`."""

    def evidence(self) -> Evidence | None:
        """The record of a finished proof. It is asked for only with `Settings.certify`."""
        return None

    @property
    def proof(self) -> Proof:
        """The outcome so far."""
        if self._witness:
            return Proof("violated", self._witness)
        if self._stopped_at is not None:
            return Proof("undecided", point=self._stopped_at)
        if self._in_round or (len(self) and self.work < self._most_work):
            return Proof("timeout")
        return Proof(self.obstacle, is_final=self.obstacle_is_final) if self.obstacle else Proof("proved")

    def run(self, until: Callable[[], bool] = lambda: False) -> Proof:
        """Search until there is an outcome, time is up, or `until()` is true. Another call goes on from there."""
        obligation = self.obligation
        if self._in_round:
            raise RuntimeError("a round was interrupted, so its subproblems are lost")
        while self.proof.status == "timeout" and not obligation.budget.spent and not until():
            pause()
            self._in_round = True
            found = self._bound_and_branch()
            self._in_round = False
            obligation.branches += found.branches
            obligation.share = min(1.0, max(obligation.share, self.share))
            step = f"Proving {obligation.budget.subject}".rstrip()
            obligation.budget.report(f"{step}: {obligation.branches:,} branches", obligation.share)
            if is_due := self.work >= self._next_attack and len(self) > 0:
                self._next_attack = ATTACK_SPACING * self.work
            if len(found.points) and (found.is_suspicious or is_due):
                self._witness = obligation.find_witness(found.points)
            if len(obligation.region.whole) and len(self) and not self.splits_whole_inputs:
                self._stop_for_whole_inputs(found)
        if obligation.settings.certify and self.proof.status == "proved":
            return Proof("proved", evidence=self.evidence())
        return self.proof

    def _stop_for_whole_inputs(self, found: Round) -> None:
        obligation = self.obligation
        worst = found.points[0] if len(found.points) and found.is_suspicious else obligation.region.lower
        if obligation.work > obligation.patience or len(obligation.region.fractional(worst)):
            self._stopped_at = worst

    def _charge(self, work: float) -> None:
        self.work += work
        self.obligation.work += work
        charge(work)

    def _give_up(self, obstacle: Obstacle, at_once: bool = False) -> None:
        """From now on the outcome cannot be a proof. Of several obstacles, any other is reported before `rounding`."""
        if self.obstacle in (None, "rounding"):
            self.obstacle = obstacle
        self._most_work = 0.0 if at_once else min(self._most_work, 2 * self.work + LAST_LOOK)
