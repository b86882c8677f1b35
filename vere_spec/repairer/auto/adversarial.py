"""Adversarial training (Madry et al., ICLR 2018) of hidden layers, so that the output layer has little left to do.

This is sequential quadratic programming in K-FAC's coordinates. Each step goes down the natural gradient of the
distillation loss, and is then projected onto the constraints of the points that are weakest at the time.
"""

from __future__ import annotations

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.repairer.auto.constraints import Points, lowest
from vere_spec.repairer.auto.kfac import Kfac, Step, batch_limit, least_distance, length
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.layer import Layer
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.spec.sampling import sample

BATCH, MOMENTUM, MAX_RATE = 1024, 0.7, 0.3
CONSTRAINTS = 192
"""How many each step is projected onto."""
WARM_UP = 0.3
"""The share of the steps over which the constraints rise from what the network has to what it needs."""
KFAC_PERIOD, ATTACK_PERIOD = 25, 3
STARTS, ATTACKED_TARGETS, ATTACK_STEPS, ATTACK_STRIDE = 32, 3, 5, 0.03
"""The attack is short, because it goes on from the points of the last one."""


def train_adversarially(problem: Problem, body: Network, steps: int, stride: float, budget: Budget) -> OutputLayer:
    """`stride` is the longest step of descent. The result keeps the points that the attack found."""
    first, rng, constraints = Layer(body, problem.layers[0]), problem.task.rng, problem.constraints
    top, layers = first.top.network, [node - first.cut for node in problem.layers]
    loss, limit = problem.reference.loss.at_cut(first), batch_limit(top, layers)
    known = Points.of([target.points for target in problem.goal.targets], body.working_type)
    binding = found = known[np.arange(0)]
    for step in range(steps):
        if budget.spent:
            break
        budget.report("Adversarial training", step / steps)
        if step % KFAC_PERIOD == 0:
            kfac = Kfac(top, layers, loss.batch(min(limit, affordable(top, 4 * BATCH, BATCH // 2)), rng), rng)
            move: Step = [np.zeros((), np.float32)] * len(layers)
        if step % ATTACK_PERIOD == 0:
            starts = _weak_points(problem, body, known + found) + binding
            attacked = _attack(problem, body, starts, budget)
            found, watched = found + attacked, attacked + starts
            features = first.at_cut(watched.x)

        batch = loss.batch(min(limit, affordable(top, BATCH, BATCH // 8)), rng)
        values = top.trace(batch.x)
        gradient = kfac.gradient(top, values, batch(values[-1])[1])
        radius = stride * min(1.0, 0.03 + 1.5 * (1 - step / steps))  # constant for a third, then falling linearly
        rate = min(MAX_RATE, radius / length(gradient))
        move = [MOMENTUM * last - rate * part for last, part in zip(move, gradient, strict=True)]

        clauses, rows = lowest(constraints.reached(watched, top(features)), CONSTRAINTS, np.inf)
        if len(rows):
            values = top.trace(features[rows])
            direction, shortfall = constraints.linearise(watched[rows], clauses, values[-1])
            jacobian = kfac.jacobian(top, values, direction)
            needed = np.minimum(shortfall, shortfall / max(1.0, WARM_UP * steps - step)) - jacobian.times(move)
            multipliers = least_distance(jacobian.gram(), needed, softness=1e-2)
            binding = watched[np.unique(rows[multipliers > 0])]
            move = [a + b for a, b in zip(move, jacobian.combine(multipliers), strict=True)]
        if not np.isfinite(length(move)):
            break
        move = [min(1.0, 4 * radius / length(move)) * part for part in move]  # the trust region
        top = kfac.moved(top, move)
        body = body.with_parameters({node + first.cut: top.parameters(node) for node in layers})
    return OutputLayer(body, found)


def _weak_points(problem: Problem, body: Network, known: Points) -> Points:
    """Of known and fresh points: the weakest, and for variety as many others that lack their margin or nearly do."""
    rng, targets = problem.task.rng, problem.goal.targets
    count = affordable(body, 16 * BATCH, BATCH) // 16
    weights = np.array([4.0 if target.violated else 1.0 for target in targets])
    counts = rng.multinomial(count, weights / weights.sum())
    fresh = [sample(target.region, n, rng, faces=True) for target, n in zip(targets, counts, strict=True)]
    pool = known[rng.permutation(len(known))[:count]] + Points.of(fresh, body.working_type)
    reached = problem.constraints.reached(pool, body(pool.x)).min(axis=0)
    order = np.argsort(reached)
    others = rng.permutation(order[STARTS : max(2 * STARTS, int((reached < 1).sum()))])
    return pool[np.concatenate([order[:STARTS], others[:STARTS]])]


def _attack(problem: Problem, body: Network, starts: Points, budget: Budget) -> Points:
    """Projected gradient descent, in the targets that have most of the starts."""
    rng, targets, network = problem.task.rng, problem.goal.targets, problem.whole(body)
    attacked, count = [starts.x[:0]] * len(targets), affordable(body, 200 * STARTS, BATCH) // 128
    for owner in np.argsort(-np.bincount(starts.owners))[:ATTACKED_TARGETS]:
        x = rng.permutation(starts.x[starts.owners == owner])[:count]
        if len(x):
            falsifier = Falsifier(network, targets[owner].region, rng, budget, -np.inf)
            attacked[owner] = falsifier.refine(x.astype(float), ATTACK_STEPS, ATTACK_STRIDE)[0]
    return Points.of(attacked, body.working_type)
