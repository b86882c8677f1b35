"""Training all layers: distillation from the original, against an adversary and against bounds.

Each target has one constraint: its weakest point must have the margin. Where a proof has stalled, a share of CROWN's
bound is mixed into that point's margin, which closes the pockets that attacks miss and shortens the proof. The
exponential method of multipliers (Kort and Bertsekas, 1972) weighs the constraints against the loss. Bounds have a kink
wherever a weight or a neuron changes sign, so the steps are Adam's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.baseline import GroupKey
from vere_spec.network.graph import Network
from vere_spec.repairer.adam import LONG_MEMORY, Adam
from vere_spec.repairer.auto.adversary import renewed
from vere_spec.repairer.auto.constraints import Points, lowest
from vere_spec.repairer.auto.coordinates import Coordinates
from vere_spec.repairer.auto.kfac import batch_limit, layer_gradients
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import Candidate, Problem
from vere_spec.repairer.layer import Layer
from vere_spec.search.falsifier import affordable
from vere_spec.spec.region import Region

if TYPE_CHECKING:  # it loads torch
    from vere_spec.repairer.auto.certified import Partition

BATCH, WATCHED = 384, 32
"""The points of one step: from the domain, and the adversary's weakest."""
WARM_UP = 20
ATTACK_PERIOD, REWEIGHT_PERIOD = 5, 150
BOUND_PERIOD = 4
"""A share of the bounds steers so little that their gradient serves for this many steps."""
SOFTNESS, MOST_FORCE = 2.0, 1.5
"""In margins: points this near the weakest share its force, which stops growing once it falls this far short."""
LEAST_FACTOR = 0.7
"""On the weight of a group that is far from its limit, in each period."""
FIRST_MULTIPLIER, GROWTH = 1e-4, 40
"""In loss for each margin. A constraint that is missed for a whole run raises its logarithm by the second."""
REFIT_STEPS, REFIT_RATE, REFIT_GROWTH = 150, 0.01, 1.1
"""A short run for new weak points, where the output layer alone would raise the cost by that factor."""


@dataclass(frozen=True, eq=False)
class Trainer:
    """A body, and all that is needed to train it further."""

    body: Network
    fixed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The neurons of each layer that must stay as they are."""
    pool: Points | None = None
    multipliers: np.ndarray | float = FIRST_MULTIPLIER
    factors: dict[GroupKey, float] = field(default_factory=dict)
    partitions: dict[Region, Partition] = field(default_factory=dict)

    def solve(self, problem: Problem) -> Candidate:
        found = self.finished(problem)
        if found.cost <= max(problem.negligible, REFIT_GROWTH * problem.reference.cost(self.body)):
            return found
        again = self.trained(problem, REFIT_STEPS, REFIT_RATE, problem.task.budget).finished(problem)
        return min(found, again, key=lambda candidate: candidate.cost)

    def finished(self, problem: Problem) -> Candidate:
        """The output layer gives the points what they still lack."""
        return replace(OutputLayer(self.body, self.pool).solve(problem), solver=self)

    def trained(self, problem: Problem, steps: int, rate: float, budget: Budget) -> Trainer:
        """The rate falls to zero within so many steps, or within the budget if that is shorter."""
        run, seconds = _Run(self, problem), budget.seconds_left
        for step in range(steps):
            done = max(step / steps, 1 - np.nan_to_num(budget.seconds_left / max(seconds, 1e-9), nan=1.0))
            if done >= 1:
                break
            budget.report("Training", done)
            if step % ATTACK_PERIOD == 0:
                run.attack(refines=done < 0.5)
            if step and step % REWEIGHT_PERIOD == 0:
                run.reweight()
            if not run.step(rate * min(1.0, (step + 1) / WARM_UP, 1.5 * (1 - done)), min(0.1, GROWTH / steps)):
                break
        return replace(self, body=run.body, pool=run.pool, multipliers=run.multipliers, factors=run.reference.factors)


class _Run:
    def __init__(self, trainer: Trainer, problem: Problem) -> None:
        self._problem, self._constraints, targets = problem, problem.constraints, problem.goal.targets
        self.body, self.multipliers = trainer.body, np.full(len(targets), trainer.multipliers)
        self._first = first = Layer(self.body, problem.layers[0])
        self._top, self._layers = first.top.network, [node - first.cut for node in problem.layers]
        self.reference = replace(problem.reference.redrawn(problem.task), factors=trainer.factors)
        self._loss = self.reference.training_loss(self.body).at_cut(first)
        self._known = Points.of([target.points for target in targets], self.body.working_type)
        self.pool = trainer.pool + self._known if trainer.pool else self._known
        self._margins = np.array([target.margin for target in targets])

        limit = batch_limit(self._top, self._layers)
        self._batch = min(limit, affordable(self._top, 8 * BATCH, BATCH) // 8)
        weak = first.at_cut(problem.task.rng.permutation(self._known.x)[: limit // 32])
        fixed = {node - first.cut: neurons for node, neurons in trainer.fixed.items() if node > first.cut}
        self._coordinates = Coordinates(self._top, self._layers, self._loss.x[:limit], weak, fixed)
        self._adam = Adam(np.zeros(self._coordinates.size), LONG_MEMORY)

        self._partitions, self._bounds = {}, dict[int, tuple[float, np.ndarray]]()
        for owner, target in enumerate(targets):
            if target.region in problem.certified:
                from vere_spec.repairer.auto.certified import Partition

                self._partitions[owner] = trainer.partitions.setdefault(target.region, Partition(problem.task, target))

    def attack(self, refines: bool) -> None:
        self.pool = renewed(self._problem, self.body, self.pool, self._known)
        self._features = self._first.at_cut(self.pool.x)
        for partition in self._partitions.values() if refines else ():
            partition.refine(self._problem.whole(self.body))

    def reweight(self) -> None:
        self.reference = self.reference.redrawn(self._problem.task).reweighted(self.body, LEAST_FACTOR)
        self._loss = self.reference.training_loss(self.body).at_cut(self._first)

    def step(self, rate: float, growth: float) -> bool:
        """False if it has diverged, and so was not taken."""
        problem, top, cut = self._problem, self._top, self._first.cut
        shares = self._constraints.reached(self.pool, top(self._features))
        clauses, rows = lowest(shares, WATCHED * int(len(self._margins) ** 0.5), np.inf)
        shares, owners = shares[clauses, rows], self.pool.owners[rows]
        reached = np.full(len(self._margins), 2 + shares.max(initial=0))
        np.minimum.at(reached, owners, shares)

        mixed, on_points, gradient = reached.copy(), np.ones(len(self._margins)), np.zeros(self._coordinates.size)
        for owner, partition in self._partitions.items():
            share, margin = problem.certified[problem.goal.targets[owner].region], self._margins[owner]
            if share == 1 or self._adam.steps % BOUND_PERIOD == 0:
                bound, slopes = partition.weakest(problem.whole(self.body), problem.layers, margin / share)
                slope = self._coordinates.gradient({node - cut: part for node, part in slopes.items()})
                self._bounds[owner] = bound / margin, share / margin * slope
            mixed[owner] += share * (self._bounds[owner][0] - mixed[owner])
            on_points[owner] -= share
        self.multipliers = np.clip(self.multipliers * np.exp(growth * np.clip(1 - mixed, -1, 1)), 1e-8, 1e4)
        forces = self.multipliers * np.exp(np.minimum(1 - mixed, MOST_FORCE))
        for owner, (_, slope) in self._bounds.items():
            gradient -= forces[owner] * slope

        softness = np.maximum(SOFTNESS, (1 - reached) / 4)
        weights = np.exp((reached[owners] - shares) / softness[owners])
        weights *= (forces * on_points / self._margins)[owners] / np.bincount(owners, weights)[owners]
        batch = self._loss[problem.task.rng.integers(len(self._loss.x), size=self._batch)]
        values = top.trace(np.concatenate([batch.x, self._features[rows]]))
        y, z = np.split(values[-1], [self._batch])
        directions = self._constraints.linearise(self.pool[rows], clauses, z)[0]
        at_end = np.concatenate([batch(y)[1], -weights[:, None] * directions])
        gradient += self._coordinates.gradient(layer_gradients(top, self._layers, values, at_end))
        if not np.isfinite(gradient).all():
            return False
        self._top = self._coordinates.moved(top, -self._adam.step(gradient, rate))
        self.body = self.body.with_parameters({node + cut: self._top.parameters(node) for node in self._layers})
        return True
