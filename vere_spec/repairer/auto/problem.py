"""The contract between the default method and its stages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.constraints import Constraints
from vere_spec.repairer.auto.dominance import Dominance
from vere_spec.repairer.auto.reference import Reference
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Task
from vere_spec.spec.region import Region

ACCEPTABLE = 0.6
"""The cost at which a search ends. The gate needs the rest of each limit for its confidence bounds."""


@dataclass(frozen=True, eq=False)
class Problem:
    task: Task
    goal: Goal
    """As it is in this round."""
    original: Network
    """Without an activation behind its last layer. Such a network is called a body."""
    layers: list[int]
    """The nodes that may change."""
    reference: Reference
    negligible: float
    """The cost that is not worth lowering."""
    dominances: tuple[Dominance, ...] = ()
    certified: Mapping[Region, float] = field(default_factory=dict)
    """The regions whose proof has stalled, each with the share of CROWN's bound in its margin. At 1, that proves it."""

    @property
    def constraints(self) -> Constraints:
        return Constraints(self.goal.targets, self.reference.activation)

    @property
    def certified_targets(self) -> list[Target]:
        return [target for target in self.goal.targets if target.region in self.certified]

    def whole(self, body: Network) -> Network:
        return self.task.network.with_layers_of(body, body.layers)


@dataclass(frozen=True, eq=False)
class Candidate:
    problem: Problem
    body: Network
    cost: float
    """The largest share that it uses of any limit on behaviour; infinite if it does not solve the problem."""
    solver: Solver


class Solver(Protocol):
    def solve(self, problem: Problem) -> Candidate:
        """A quick refit, for when the problem has gained points or changed its margins."""


Stage = Callable[[Candidate], Iterator[Candidate]]
"""From the best candidate so far, further attempts at its problem; none where the stage does not apply."""
