"""The one loop that judges. A method proposes; the proposal is written, loaded again, checked and measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.drift import Drift, measure_drift
from vere_spec.metrics.evidence import lack_of_evidence
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.task import Method, Neuron, Task
from vere_spec.repairer.triggers import Rates
from vere_spec.search.attacks import attack
from vere_spec.search.decide import decide
from vere_spec.search.falsifier import confirm
from vere_spec.search.proof import Settings
from vere_spec.search.verification import Decision
from vere_spec.spec.property import Property

if TYPE_CHECKING:
    from vere_spec.repairer.examiner import Examiner

MAX_ROUNDS = 200


@dataclass(frozen=True)
class Outcome:
    goal: Goal = field(default_factory=Goal)
    """With all that was learnt on the way."""
    model: Model | None = None
    """The best model, as loaded again from its bytes."""
    failure: str = ""
    """Which limit that model misses, or why there is no model."""
    drift: Drift | None = None
    rates: Rates | None = None
    decisions: dict[Property, Decision] = field(default_factory=dict)
    neurons: tuple[Neuron, ...] = ()
    rounds: int = 0
    remark: str = ""
    """What the user of the model should know."""


@dataclass(frozen=True, eq=False)
class Loop:
    original: Model
    behaviour: Behaviour | None
    """What should stay as it is. Without it, nothing is measured."""
    settings: Settings
    budget: Budget
    violated: Sequence[Property] = ()
    """Where the original violates these, its behaviour is meant to change."""

    @cached_property
    def lack_of_evidence(self) -> str:
        return lack_of_evidence(self.original, self.violated, self.behaviour) if self.behaviour else ""

    def run(
        self, goal: Goal, method: Method, network: Network, examiner: Examiner | None = None, task: Task | None = None
    ) -> Outcome:
        """The first proposal that meets the goal, or none. Proposals are changed copies of `network`.

        Without an `examiner`, regions are attacked but not proved. Points are quick to judge, so a method that
        has only points watches the clock itself, and its last proposal counts even if it is late. A `task` is told
        of each proposal, and of how far its proof got.
        """
        rounds = 0
        while rounds < MAX_ROUNDS and not (goal.regions and self.budget.spent):
            if task:
                task.standing.round += 1
            self.budget.report("Changing weights", stage=f"Round {task.standing.round}" if task else None)
            with np.errstate(all="ignore"):
                proposal = method.propose(goal)
            if proposal is None or not proposal.is_finite:
                break
            rounds += 1
            if task:
                task.offer(proposal.network)
            withstood, goal = True, replace(goal.with_margins(proposal.margins), setbacks={})
            if examiner:
                withstood, goal = examiner.attack(proposal.network, goal)
            if not withstood and not proposal.doubtful:
                continue
            repaired = self.original.with_network(proposal.network, network)
            if goal.regions and not isinstance(repaired.graph, Network):
                break
            measured = self.measure(repaired, goal) if proposal.doubtful else None
            if measured and measured.failure:  # more demands would not lower the damage
                return replace(measured, neurons=proposal.neurons, rounds=rounds)
            if not withstood or goal.misses_points(repaired):
                continue
            related, goal = self._related(repaired, goal, proposal.proof_seconds if examiner else None)
            if goal.setbacks:
                continue
            if examiner:
                decisions, goal = examiner.prove(repaired, goal.properties, goal, proposal.bounding_seconds)
                if task and len(decisions) < len(goal.properties):
                    task.offer(proposal.network, 100 * sum(examiner.shares.values()) / len(goal.targets))
            else:
                decisions = {prop: self._attacked(repaired, prop, goal) for prop in goal.properties}
            if len(decisions) == len(goal.properties):
                measured, decisions = measured or self.measure(repaired, goal), decisions | related
                return replace(measured, goal=goal, decisions=decisions, neurons=proposal.neurons, rounds=rounds)
        return Outcome(goal, rounds=rounds)

    def measure(self, repaired: Model, goal: Goal) -> Outcome:
        """The gate: what changed on samples that no method has seen, and which limit that misses."""
        if self.behaviour is None:
            return Outcome(goal, repaired)
        self.budget.report("Measuring on held-out samples")
        seed = self.settings.seed
        drift = measure_drift(self.original, repaired, self.violated, self.behaviour, seed, self.lack_of_evidence)
        if goal.trigger is None:
            return Outcome(goal, repaired, drift.shortfall, drift)
        rates, on_clean = goal.trigger.rates(repaired), drift.shortfall and f"On the clean samples: {drift.shortfall}"
        return Outcome(goal, repaired, goal.trigger.shortfall(rates) or on_clean, drift, rates)

    def _related(self, repaired: Model, goal: Goal, seconds: float | None) -> tuple[dict[Property, Decision], Goal]:
        """Prove each rule over two runs in so many seconds, or with None only attack it. Stops at a setback."""
        decisions = {}
        for prop in goal.relations:
            if seconds is None:
                witness = attack(repaired, prop, self.settings, Budget())
                decision = Decision("violated" if witness else "unknown", witness)
            else:
                decision = decide(repaired, prop, self.settings, self.budget.capped(seconds))
            if decision.witness or (seconds is not None and decision.verdict != "holds"):
                return {}, replace(goal, setbacks={prop: decision})
            decisions[prop] = decision
        return decisions, goal

    def _attacked(self, repaired: Model, prop: Property, goal: Goal) -> Decision:
        """`violated` where an attack, or a counterexample of the original, still succeeds; otherwise `unknown`."""
        witness = attack(repaired, prop, self.settings, Budget())
        points = np.concatenate([target.points for target in goal.targets_of(prop)])
        for region in prop.regions:
            if not witness and len(x := points[region.contains(points)]):
                witness = confirm(repaired, prop, region, x, region.condition.margin(x, repaired(x)))
        return Decision("violated" if witness else "unknown", witness)
