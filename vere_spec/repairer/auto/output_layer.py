"""The change to one layer that gives every known point its margin at the least distillation loss.

For the last layer this is a convex quadratic program. It is solved by cutting planes: each pass adds the constraints
that are most violated, and drops those that do not bind.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.constraints import Points, lowest
from vere_spec.repairer.auto.kfac import Kfac, batch_limit, least_distance
from vere_spec.repairer.auto.problem import Candidate, Problem
from vere_spec.repairer.layer import Layer

NEW_CONSTRAINTS, MAX_PASSES = 48, 60
MAX_BINDING = 600
"""More constraints than this, or than there are weights, bind at once only if they contradict each other."""
ENOUGH = 0.8
"""The share of its margin at which a point is left alone."""


@dataclass(frozen=True, eq=False)
class OutputLayer:
    """Changes the last of the problem's layers in `base`."""

    base: Network
    extra: Points | None = None
    """Points to keep safe beside those of the goal."""

    def solve(self, problem: Problem) -> Candidate:
        layer, constraints = Layer(self.base, problem.layers[-1]), problem.constraints
        points = Points.of([target.points for target in problem.goal.targets], self.base.working_type)
        points = points + self.extra if self.extra else points
        features, start, node = layer.at_cut(points.x).astype(float), layer.top.network, layer.top.node
        step = [np.zeros((len(layer.operator.bias), layer.operator.weight[0].size + 1))]
        top, kfac, binding = _dominated(start, problem), None, np.zeros((2, 0), int)
        for _ in range(MAX_PASSES):
            shares = constraints.reached(points, top(features))
            least, contradictory = shares.min(), binding.shape[1] > min(MAX_BINDING, step[0].size + NEW_CONSTRAINTS)
            if least >= ENOUGH or contradictory or problem.task.budget.spent:
                break
            if kfac is None:  # after another stage there is often nothing left to do
                loss = problem.reference.loss_at(self.base, layer.cut, batch_limit(start, [node]))
                kfac = Kfac(start, [node], loss, problem.task.rng)
            shares[*binding] = np.inf
            clauses, rows = np.concatenate([binding, lowest(shares, NEW_CONSTRAINTS, 1.0)], axis=1)
            values = top.trace(features[rows])
            direction, shortfall = constraints.linearise(points[rows], clauses, values[-1])
            jacobian = kfac.jacobian(top, values, direction)
            multipliers = least_distance(jacobian.gram(), shortfall + jacobian.times(step), softness=1e-9)
            binding, step = np.stack([clauses, rows])[:, multipliers > 0], jacobian.combine(multipliers)
            top = _dominated(kfac.moved(start, step), problem)
        body = self.base.with_parameters({layer.node: top.parameters(node)})
        return Candidate(problem, body, problem.reference.cost(body) if least > 0.5 else np.inf, self)


def _dominated(top: Network, problem: Problem) -> Network:
    for dominance in problem.dominances:
        top = dominance.apply(top, problem.goal.targets[dominance.owner])
    return top
