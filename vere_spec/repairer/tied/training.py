"""Distillation from the original by projected natural-gradient steps, within bounds and against violating pairs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.kfac import Kfac, Step, batch_limit
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.tied.adversary import Adversary
from vere_spec.repairer.weight_bounds import WeightBounds, bounded, bounds_of, parameters
from vere_spec.search.falsifier import affordable

PERIODS, STEPS, ATTACK_PERIOD = 16, 15, 5
"""K-FAC's factors are renewed for each period, which has so many steps. An adversary attacks more often."""
POLISHES = 40
"""Distillation pulls against the pairs' constraints, so up to this many last attacks are answered without it."""
BATCH, MOMENTUM = 1024, 0.7
FIRST_RATE, MAX_RATE, GROWTH, BACKOFF = 0.01, 0.3, 1.1, 0.6
"""A step that raises its batch's loss is taken back, and the rate falls. Any other raises the rate."""


def train(problem: Problem, start: Network, adversaries: tuple[Adversary, ...] = ()) -> Network:
    """A body near the original's behaviour, whose weights lie within the bounds that `start` carries.

    The bounds close in over the first half, since deep networks do not survive a jump.
    """
    task, layers, rng = problem.task, problem.layers, problem.task.rng
    loss, limit, body, rate = problem.reference.training_loss(), batch_limit(start, layers), start, FIRST_RATE
    with suppress(np.linalg.LinAlgError):  # a layer has died, and the cost will show it
        for period in range(PERIODS):
            if task.budget.spent:
                break
            task.budget.report("Distilling", period / PERIODS)
            done, decay = min(1.0, 2 * (period + 1) / PERIODS), min(1.0, 3 * (1 - period / PERIODS))
            body = bounded(problem.original.with_layers_of(body, layers), _on_the_way(start, layers, done))
            batch = loss.batch(min(limit, affordable(body, 2 * BATCH, BATCH // 2)), rng)
            kfac = Kfac(body, layers, batch, rng, raw=body.layers[0])
            rest: Step = [np.zeros(parameters(body.weighted(node)).shape, body.working_type) for node in layers]
            body, move = kfac.moved(body, rest), rest
            for step in range(STEPS):
                batch = loss.batch(min(limit, affordable(body, BATCH, BATCH // 8)), rng)
                values = body.trace(batch.x)
                before, at_end = batch(values[-1])
                parts = zip(move, kfac.gradient(body, values, at_end), strict=True)
                move = [MOMENTUM * last - decay * rate * part for last, part in parts]
                moved = kfac.moved(body, move)
                if batch(moved(batch.x))[0] <= before:
                    body, rate = moved, min(MAX_RATE, GROWTH * rate)
                else:
                    move, rate = rest, BACKOFF * rate
                for adversary in adversaries:
                    if step % ATTACK_PERIOD == 0:
                        adversary.attack(body)
                    if correction := adversary.correction(body, kfac):
                        body, move = kfac.moved(body, correction), list(map(np.add, move, correction))
        for _ in range(POLISHES):
            if task.budget.spent or not sum(adversary.violations(body) for adversary in adversaries):
                break
            for adversary in ATTACK_PERIOD * adversaries:
                if correction := adversary.correction(body, kfac):
                    body = kfac.moved(body, correction)
    return start.with_layers_of(body, layers)


def _on_the_way(start: Network, layers: list[int], done: float) -> WeightBounds:
    """Its bounds, widened to reach what is left of the way to its weights."""
    found = {}
    for node in layers:
        if np.isfinite(ends := bounds_of(start.weighted(node))).any():
            weights = parameters(start.weighted(node))
            reached = (inside := weights.clip(*ends)) + (1 - done) * (weights - inside)
            found[node] = np.stack([np.minimum(ends[0], reached), np.maximum(ends[1], reached)])
    return found
