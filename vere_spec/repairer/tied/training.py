"""Distillation from the original, within bounds on the weights and against violating pairs."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from vere_spec import watchdog
from vere_spec.network.graph import Network
from vere_spec.repairer.adam import LONG_MEMORY, Adam
from vere_spec.repairer.auto.coordinates import Coordinates
from vere_spec.repairer.auto.kfac import batch_limit, layer_gradients
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.auto.trainer import ATTACK_PERIOD, BATCH, GROWTH, WARM_UP
from vere_spec.repairer.tied.adversary import Adversary
from vere_spec.repairer.weight_bounds import WeightBounds, bounded, bounds_of, parameters
from vere_spec.search.falsifier import affordable

STEPS, BOUNDS_PERIOD, RATE = 640, 20, 0.04
FULL_SHORTFALL, LEAST_SHARE = 4.0, 0.01
"""The whole rate is for pairs that lack so many standard deviations, or weights that cost 1 when clipped at once.

A smaller task gets its share of that, since the steps themselves would shake the outputs by more than it needs."""
TIME_SHARE = 0.2
"""Of the time that is left, the most that one run takes. Other runs and a proof are to follow."""


def train(problem: Problem, start: Network, adversaries: Collection[Adversary] = (), steps: int = STEPS) -> Network:
    """A body near the original's behaviour, whose weights lie within the bounds that `start` carries.

    The bounds close in over the first half, since a deep network does not recover from a jump.
    """
    task, layers, loss, body = problem.task, problem.layers, problem.reference.training_loss(), start
    limit = batch_limit(start, layers)
    size = min(limit, affordable(start, 8 * BATCH, BATCH) // 8)
    coordinates = Coordinates(start, layers, loss.x[:limit], loss.x[:0], {})
    adam = Adam(np.zeros(coordinates.size), LONG_MEMORY)
    if adversaries:
        share = max(adversary.shortfall(start) for adversary in adversaries) / FULL_SHORTFALL
    else:
        share = problem.reference.cost(coordinates.moved(start, np.zeros(coordinates.size)))
    top_rate = RATE * np.clip(share, LEAST_SHARE, 1)
    started, seconds = watchdog.now(), TIME_SHARE * task.budget.seconds_left + 1e-9
    for step in range(steps):
        if (done := max(step / steps, (watchdog.now() - started) / seconds)) >= 1:
            break
        task.budget.report("Distilling", done)
        if step % BOUNDS_PERIOD == 0:
            bounds = _on_the_way(start, layers, max(0.0, 1 - 2 * (done + BOUNDS_PERIOD / steps)))
            body = bounded(problem.original.with_layers_of(body, layers), bounds)
        batch = loss[task.rng.integers(len(loss.x), size=size)]
        values = body.trace(batch.x)
        parts = [layer_gradients(body, layers, values, batch(values[-1])[1])]
        for adversary in adversaries:
            if step % ATTACK_PERIOD == 0:
                adversary.attack(body)
            parts += adversary.gradients(body, layers, GROWTH / steps)
        gradient = np.sum(list(map(coordinates.gradient, parts)), axis=0)
        if not np.isfinite(gradient).all():
            break
        rate = top_rate * min(1.0, (step + 1) / WARM_UP, 2 * (1 - done))
        body = coordinates.moved(body, -adam.step(gradient, rate))
    return start.with_layers_of(body, layers)


def _on_the_way(start: Network, layers: list[int], left: float) -> WeightBounds:
    """Its bounds, widened by this share of the way to its weights."""
    found = {}
    for node in layers:
        if np.isfinite(ends := bounds_of(start.weighted(node))).any():
            weights = parameters(start.weighted(node))
            reached = (inside := weights.clip(*ends)) + left * (weights - inside)
            found[node] = np.stack([np.minimum(ends[0], reached), np.maximum(ends[1], reached)])
    return found
