"""Many distinct counterexamples, spread over the violating set however small it is."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.search import compiled
from vere_spec.search.falsifier import Falsifier, operations
from vere_spec.search.pairs import Pair, plain_inputs
from vere_spec.search.proof import Obligation, Settings, Witness
from vere_spec.spec.property import Property
from vere_spec.spec.sampling import pull_inside, round_inside, sample

FEW = 64
"""With fewer sampled violations than this, a region is attacked as well."""
SEARCHED_REGIONS = 16
PROVER_WORK, PROVER_POINTS = 0.375, 256
"""A run of the prover for counterexamples ends after this much work, or with this many points."""
SWEEPS = 8
"""Random-walk steps that every point takes once there are enough points."""


def collect(
    model: Model, prop: Property, count: int, rng: np.random.Generator, budget: Budget, known: np.ndarray
) -> np.ndarray:
    """Up to `count` violating inputs, in the model's type, by our own evaluation. `known` are violations to start from.

    Where violations are common this is rejection sampling. Elsewhere the ones that attacks find are multiplied by a
    random walk that stays inside the violating set, and so tends to the same uniform spread.
    """
    falsifiers = [Falsifier(model.function, region, rng, budget, goal=-np.inf) for region in prop.regions]
    seeds = [_sampled(falsifier, count, len(falsifiers)) for falsifier in falsifiers]
    for i in np.argsort([-len(x) for x in seeds], kind="stable"):
        if len(seeds[i]) < FEW and (len(seeds) <= SEARCHED_REGIONS or sum(map(len, seeds)) < FEW) and not budget.spent:
            seeds[i] = np.concatenate([seeds[i], _searched(falsifiers[i], len(seeds))])
    seeds = [
        _violations(f, np.vstack([x, known[f.region.contains(known)]])) if len(x) < FEW else x
        for f, x in zip(falsifiers, seeds, strict=True)
    ]
    richest = [i for i in np.argsort([-len(x) for x in seeds], kind="stable")[:SEARCHED_REGIONS] if len(seeds[i])]
    missing = count - sum(map(len, seeds))
    for i in richest if missing > 0 else ():
        seeds[i] = _spread(falsifiers[i], seeds[i], len(seeds[i]) + -(-missing // len(richest)))
    found = [
        round_inside(f.region, x, model.runtime.input_type) for f, x in zip(falsifiers, seeds, strict=True) if len(x)
    ]
    x = distinct(np.concatenate([np.zeros((0, prop.inputs), model.runtime.input_type), *found]))
    return rng.permutation(x[prop.margin(x, model(x)) <= 0])[:count]


def counterexamples(
    model: Model,
    prop: Property,
    witness: Witness,
    count: int,
    rng: np.random.Generator,
    collecting: Budget,
    confirming: Budget,
) -> list[Witness]:
    """Up to `count`: `witness`, and others that onnxruntime confirms."""
    if prop.relation:
        pair, second = Pair.of(model, prop), witness.second or witness
        both = Witness(plain_inputs(prop, witness)[0], np.append(witness.y, second.y))
        return list(map(pair.split, counterexamples(pair.model, pair.prop, both, count, rng, collecting, confirming)))
    x, found = collect(model, prop, count + count // 20 + 8, rng, collecting, witness.x[None]), [witness]
    for point in distinct(np.vstack([witness.x, x]))[1:]:
        if len(found) == count or confirming.spent:
            break
        if prop.is_witness(point, y := model.runtime.replay(point[None])[0]):
            found.append(Witness(point, model.all_outputs(point, y)))
    return found


def distinct(x: np.ndarray) -> np.ndarray:
    return x[np.sort(np.unique(fingerprints(x), return_index=True)[1])]


def fingerprints(x: np.ndarray) -> np.ndarray:
    """[points]: equal for equal rows, and practically never otherwise."""
    words = (x.astype(np.float64) + 0.0).view(np.uint64)
    factors = np.random.default_rng(0).integers(0, 2**63, x.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    return ((words ^ (words >> np.uint64(29))) * factors).sum(axis=1)


def _violations(falsifier: Falsifier, x: np.ndarray) -> np.ndarray:
    return x[falsifier.margins(x) <= 0].astype(np.float64) if len(x) else x.astype(np.float64)


def _sampled(falsifier: Falsifier, count: int, regions: int) -> np.ndarray:
    batch = int(np.clip(2e9 / operations(falsifier.function), 64, 2 * count)) // regions + 16
    found = _violations(falsifier, sample(falsifier.region, batch, falsifier.rng))
    missing = count // regions + 1 - len(found)
    if len(found) * 8 <= batch or missing <= 0 or falsifier.budget.spent:
        return found
    more = sample(falsifier.region, min(8 * batch, int(1.2 * missing * batch / len(found))), falsifier.rng)
    return np.concatenate([found, _violations(falsifier, more)])


def _searched(falsifier: Falsifier, regions: int) -> np.ndarray:
    x, margins = falsifier.attack(4 / regions**0.5)
    return _violations(falsifier, np.concatenate([x[margins <= 0], _from_prover(falsifier)]))


def _from_prover(falsifier: Falsifier) -> np.ndarray:
    """Violations in the boxes that a short run of the prover cannot clear: it finds islands that sampling misses."""
    network, region = falsifier.function, falsifier.region
    found = [np.zeros((0, len(region.lower)))]
    if isinstance(network, Network) and compiled.applies(network, region) and not compiled.is_huge(network):
        obligation = Obligation(region, Settings("real"), replace(falsifier.budget, progress=None), found.append)
        search = compiled.CompiledSplitting(network, obligation)
        search.run(until=lambda: search.work > PROVER_WORK or sum(map(len, found)) > PROVER_POINTS)
    x = np.concatenate(found)
    return x[region.contains(x)]


def _spread(falsifier: Falsifier, x: np.ndarray, count: int) -> np.ndarray:
    rng, wanted = falsifier.rng, count + count // 20 + 4
    for _ in range(60):
        if len(x) >= wanted or falsifier.budget.spent:
            break
        parents = x[rng.integers(len(x), size=max(256, min(len(x), 4 * (wanted - len(x)))))]
        x = distinct(np.concatenate([x, _walk(falsifier, parents, x)]))
    for _ in range(SWEEPS):
        x = x if falsifier.budget.spent else _walk(falsifier, x, x)
    return x


def _walk(falsifier: Falsifier, x: np.ndarray, population: np.ndarray) -> np.ndarray:
    """One Metropolis step. Steps are differences between other points, so they take the violating set's shape."""
    rng, region = falsifier.rng, falsifier.region
    first, second = population[rng.integers(len(population), size=(2, len(x)))]
    noise = rng.uniform(-1, 1, x.shape) * (region.upper - region.lower) * 10 ** rng.uniform(-7, -1.5, (len(x), 1))
    moved = x + 10 ** rng.uniform(-1.5, 0, (len(x), 1)) * (first - second) + noise
    moved = np.where(moved < region.lower, 2 * region.lower - moved, np.minimum(moved, 2 * region.upper - moved))
    moved = pull_inside(region, moved)
    return np.where((falsifier.margins(moved) <= 0)[:, None], moved, x)
