"""Attacks on a whole property: before a proof, during one, and after one has failed."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search.falsifier import Falsifier, Gradient, confirm, operations
from vere_spec.search.proof import Referee, Settings, Witness
from vere_spec.spec.property import Property
from vere_spec.spec.sampling import sample

PAUSE = 20
"""After a fresh attack during a proof, the next one waits this many times as long as it took."""


def referee(model: Model, prop: Property, falsifier: Falsifier, settings: Settings) -> Referee:
    """Besides judging the prover's points, it restarts the attack, ever harder, while a proof drags on."""
    region, due, effort = falsifier.region, time.monotonic() + 0.5, 1
    afresh = replace(falsifier, rng=np.random.default_rng([settings.seed, 0, 1]))

    def judge(x: np.ndarray) -> Witness | None:
        witness = confirm(model, prop, region, x, falsifier.margins(x))
        if witness or not settings.attack:
            return witness
        starts = int(np.clip(2e7 / operations(model.function), 4, 64))
        witness = confirm(model, prop, region, *falsifier.refine(x[np.argsort(falsifier.margins(x))[:starts]]))
        return witness or restart()

    def restart() -> Witness | None:
        nonlocal due, effort
        if (started := time.monotonic()) < due or falsifier.budget.spent:
            return None
        effort = min(2 * effort, 32)
        witness = confirm(model, prop, region, *afresh.attack(effort))
        due = started + PAUSE * (time.monotonic() - started)
        return witness

    return judge


def always_violated(model: Model, prop: Property, rng: np.random.Generator) -> bool:
    """Whether a sample of the regions holds no safe point."""
    count = int(np.clip(1e9 / operations(model.function), 32, 1000)) // len(prop.regions) + 1
    points = (sample(region, count, rng) for region in prop.regions)
    return all((prop.margin(x, model(x)) <= 0).all() for x in points)


def attack(
    model: Model, prop: Property, settings: Settings, budget: Budget, effort: int = 1, gradient: Gradient | None = None
) -> Witness | None:
    rng = np.random.default_rng([settings.seed, effort])
    budget.report("Searching for a violation")
    for region in prop.regions:
        if budget.spent:
            break
        falsifier = Falsifier(model.function, region, rng, budget, gradient=gradient)
        if witness := confirm(model, prop, region, *falsifier.attack(effort / len(prop.regions) ** 0.5)):
            return witness
    return None


def attack_harder(
    model: Model, prop: Property, like: Falsifier, settings: Settings, efforts: tuple[int, ...]
) -> Witness | None:
    """Attack every region with the budget and the gradient of `like`."""
    attempts = (attack(model, prop, settings, like.budget, effort, like.gradient) for effort in efforts)
    return next(filter(None, attempts), None) if settings.attack else None
