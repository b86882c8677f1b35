"""Verdicts on a model's properties, which share one time limit."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import cache, partial

from threadpoolctl import ThreadpoolController

from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.search.attacks import attack
from vere_spec.search.pairs import Pair
from vere_spec.search.proof import ProvedRegion, Settings
from vere_spec.search.scheduler import TIME_SLICE, Task, charge, pause, take_turns
from vere_spec.search.verification import Decision, Verification
from vere_spec.spec.property import Property

FIRST_TURN = 0.01
"""In seconds. It is short, so that every property is attacked before any gets the time for a proof."""
MOST_MEMORY = 3 * 2**30
"""While the process holds more bytes than this, a proof whose turn ends is dropped.

It starts again once the others have ended, if more time is left for it than it has had."""


def check_sizes(model: Model, prop: Property) -> None:
    for kind, declared, actual, ports in (
        ("inputs", prop.inputs, model.runtime.inputs, model.runtime.input_ports),
        ("outputs", prop.outputs, model.runtime.outputs, model.runtime.output_ports),
    ):
        if declared != actual:
            sizes = ", ".join(f"{port.size} in {port.name!r}" for port in ports)
            detail = f": {sizes}" * (len(ports) > 1 or bool(model.runtime.labels))
            raise InputError(f"{prop.path}: declares {declared} {kind}, but {model.path} has {actual}{detail}")
    if prop.relation:
        Pair.of(model, prop)  # the other model has to fit too, and some pair has to exist


def decide(
    model: Model, prop: Property, settings: Settings, budget: Budget, proved: Collection[ProvedRegion] = ()
) -> Decision:
    with closing(Verification(model, prop, settings, budget, proved)) as verification:
        return verification.advance(math.inf)


def in_fixed_order(properties: Iterable[Property]) -> list[Property]:
    """By path and name, so that no result depends on the order in which the user gave them."""
    return sorted(dict.fromkeys(properties), key=lambda prop: (prop.key, prop.regions[0].point))


def decide_all(
    model: Model,
    properties: Sequence[Property],
    settings: Settings,
    budget: Budget,
    decisions: dict[Property, Decision] | None = None,
    until_violated: bool = False,
) -> dict[Property, Decision]:
    """The properties take turns, each of an equal share of the time that is left. `decisions` is kept up to date."""
    found, unfinished = {} if decisions is None else decisions, set(properties)

    def in_turns(prop: Property) -> Decision:
        with closing(Verification(model, prop, settings, budget)) as verification:
            found[prop] = verification.advance(FIRST_TURN if len(unfinished) > 1 else math.inf)
            while found[prop].timed_out and not budget.spent:
                charge(TIME_SLICE)
                pause()
                found[prop] = verification.advance(max(TIME_SLICE, budget.seconds_left / len(unfinished)))
                if found[prop].timed_out and not budget.spent and _is_memory_short():
                    break
        unfinished.remove(prop)
        return found[prop]

    def is_final(decision: Decision) -> bool:
        return until_violated and decision.verdict == "violated"

    # On busy cores, BLAS threads that wait for each other slow the attack's small products many times over.
    with _thread_pools().limit(limits=1, user_api="blas"):
        while unfinished:
            if is_final(take_turns([Task(partial(in_turns, prop)) for prop in in_fixed_order(unfinished)], is_final)):
                break
            dropped = [prop for prop in properties if found[prop].timed_out]
            unfinished.update(prop for prop in dropped if found[prop].seconds < budget.seconds_left / len(dropped))
    return {prop: found[prop] for prop in properties if prop in found}


@cache
def _thread_pools() -> ThreadpoolController:
    """NumPy's among them. Finding them takes a few milliseconds."""
    return ThreadpoolController()


def _is_memory_short() -> bool:
    import psutil

    return bool(psutil.Process().memory_info().rss > MOST_MEMORY)


def find_violations(
    model: Model, properties: Sequence[Property], settings: Settings, budget: Budget, every: bool = False
) -> dict[Property, Decision]:
    """Attack each property. The prover is asked about the rest only until one fails, unless `every` is set."""
    witnesses = {prop: attack(model, prop, settings, budget) for prop in properties}
    decisions = {prop: Decision("violated", witness) for prop, witness in witnesses.items() if witness}
    if decisions and not every:
        return decisions
    rest = [prop for prop in properties if prop not in decisions]
    return decisions | decide_all(model, rest, settings, budget, until_violated=not every)
