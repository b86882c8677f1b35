"""The adversary of training: a pool of weak points that projected gradient descent keeps up to date."""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.constraints import Points
from vere_spec.repairer.auto.problem import Problem
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.spec.sampling import sample

POOL, STARTS, ATTACKED_TARGETS = 384, 96, 3
STEPS, REACHES = 4, (0.02, 0.7)
"""An attack is short, because the next goes on from its points. Its first step is a random share of the region."""


def renewed(problem: Problem, body: Network, pool: Points, known: Points) -> Points:
    """The weakest of the `pool`, of some `known` points and of fresh ones, a random few more, and attacks from both."""
    rng, targets = problem.task.rng, problem.goal.targets
    size = affordable(body, 64 * POOL, least=8 * POOL) // 64
    weights = np.array([4.0 if target.violated else 1.0 for target in targets])
    counts = rng.multinomial(size // 4, weights / weights.sum())
    fresh = [sample(target.region, n, rng, faces=True) for target, n in zip(targets, counts, strict=True)]
    pool = pool + known[rng.integers(len(known), size=size // 4)] + Points.of(fresh, body.working_type)
    reached = problem.constraints.reached(pool, body(pool.x)).min(axis=0)
    order = np.unique(reached, return_index=True)[1]  # attacks often end at one corner
    kept = np.concatenate([order[: size // 2], rng.permutation(order[size // 2 :])[: size // 4]])
    count = min(STARTS, size // 4)
    starts = np.concatenate([kept[: count // 4], rng.permutation(kept[count // 4 :])[:count]])
    return pool[kept] + _attacked(problem, body, pool[starts])


def _attacked(problem: Problem, body: Network, starts: Points) -> Points:
    """In the targets that have most of the starts."""
    task, targets, network = problem.task, problem.goal.targets, problem.whole(body)
    found = [starts.x[:0]] * len(targets)
    for owner in np.argsort(-np.bincount(starts.owners))[:ATTACKED_TARGETS]:
        if len(x := starts.x[starts.owners == owner]):
            falsifier = Falsifier(network, targets[owner].region, task.rng, task.budget, -np.inf)
            found[owner] = falsifier.refine(x.astype(float), STEPS, np.exp(task.rng.uniform(*np.log(REACHES))))[0]
    return Points.of(found, body.working_type)
