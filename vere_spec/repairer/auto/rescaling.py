"""The obvious repair: scale the last layer, and shift its bias."""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Dense
from vere_spec.repairer.auto.constraints import Points, lowest
from vere_spec.repairer.auto.distillation import variances
from vere_spec.repairer.auto.kfac import least_distance
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import Candidate, Problem

POINTS = 128
"""So many of the weakest decide the factor and the shift."""
REFINEMENTS = 4
"""Each solves for what the last left, since a loose bound may miss by far more than the margin."""


def rescale(best: Candidate) -> Candidate:
    """The original, rescaled until the goal's points have their margins, if that costs less than `best`.

    The output layer's least change is least only on average and to second order, and an activation may follow it.
    """
    problem, body = best.problem, best.problem.original
    if (
        problem.certified
        or not isinstance(best.solver, OutputLayer)
        or not problem.task.behaviour.reading.values
        or not can_rescale(problem)
    ):
        return best
    points = Points.of([target.points for target in problem.goal.targets], body.working_type)
    z = body(points.x)
    clauses, chosen = lowest(problem.constraints.reached(points, z), POINTS, np.inf)
    rows, shortfalls = problem.constraints.linearise(points[chosen], clauses, z[chosen])
    lows = (rows * z[chosen]).sum(axis=1)
    found = OutputLayer(rescaled(problem, body, rows, lows, lows + shortfalls)).solve(problem) if len(lows) else best
    return min(best, found, key=lambda each: each.cost)


def can_rescale(problem: Problem) -> bool:
    last = problem.original.last
    return problem.layers[-1] == len(problem.original.nodes) - 1 and isinstance(last, Dense) and bool(last.bias_slot)


def rescaled(problem: Problem, body: Network, rows: np.ndarray, lows: np.ndarray, needed: np.ndarray) -> Network:
    """The least change to `factor * y + shift` that raises the lower bounds `lows` on `rows @ y` to `needed`.

    With a factor of zero the outputs are constant, so it succeeds unless the rows contradict each other.
    """
    y, last = problem.reference.outputs, len(body.nodes) - 1
    mean, spreads, unit = y.mean(axis=0, dtype=float), np.sqrt(variances(y)), body.outputs**-0.5
    # The unknowns are how far the outputs shrink to their mean, and the shifts, so that equal steps do equal harm.
    slopes = np.vstack(
        [np.column_stack([unit * (rows @ mean - lows), rows * spreads]), -unit * np.eye(1, len(mean) + 1)]
    )
    step, gains = np.zeros(slopes.shape[1]), np.append(needed - lows, -1)
    for _ in range(REFINEMENTS):
        step += least_distance(slopes @ slopes.T, gains - slopes @ step, softness=1e-10) @ slopes
    factor, (weight, bias) = max(0.0, 1 - unit * step[0]), body.parameters(last)
    return body.with_parameters({last: (factor * weight, factor * bias + (1 - factor) * mean + step[1:] * spreads)})
