"""The verdict on one property: attack first, then pick a prover for each region."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample
from vere_spec.verifier import splitting
from vere_spec.verifier.falsifier import Falsifier, confirm, operations
from vere_spec.verifier.proof import Proof, Referee, Settings, Witness

Verdict = Literal["holds", "violated", "unknown"]

SPLITTING_SUFFICES = 6
"""With more free inputs than this, input splitting gets a limited turn before the batched engine takes over."""

ALWAYS_VIOLATED = "every sampled point violates; VNN-LIB states the bad case, so is the condition the wrong way round?"

_REASONS = {
    "timeout": "time ran out with {share:.1%} of a region proved; try a longer --timeout",
    "rounding": "somewhere the margin is within rounding error of zero, and no violation was found",
    "overflow": "a value inside the network may overflow",
    "undecided": "the prover's bounds cannot decide this property, and no violation was found",
}


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    witness: Witness | None = None
    reason: str = ""
    """Why the verdict is unknown and what to try, or a remark on a violation."""
    timed_out: bool = False
    branches: int = 0
    seconds: float = 0.0


def check_sizes(model: Model, prop: Property) -> None:
    for kind, declared, actual in (
        ("inputs", prop.inputs, model.runtime.inputs),
        ("outputs", prop.outputs, model.runtime.outputs),
    ):
        if declared != actual:
            raise InputError(f"{prop.path}: declares {declared} {kind}, but {model.path} has {actual}")


def prepare(model: Model, properties: list[Property], budget: Budget) -> None:
    """Compile the prover if it will be needed. Called before a time limit starts to run."""
    regions = (region for prop in properties for region in prop.regions)
    if isinstance(model.graph, Network) and any(splitting.applies(model.graph, region) for region in regions):
        load_search(budget)


def decide(model: Model, prop: Property, settings: Settings, budget: Budget) -> Decision:
    started, rng = time.monotonic(), np.random.default_rng(settings.seed)
    falsifiers = [Falsifier(model.function, region, rng, budget) for region in prop.regions]
    witness = attack(model, prop, settings, budget) if settings.attack else None
    proofs: list[Proof] = []
    for falsifier in falsifiers:
        if not witness and isinstance(model.graph, Network):
            judge = referee(model, prop, falsifier, settings)
            proofs.append(prove(model.graph, falsifier.region, judge, settings, budget))
            witness = proofs[-1].witness
    failed = [proof for proof in proofs if proof.status != "proved"]
    proved = len(proofs) == len(falsifiers) and not failed
    for effort in (4, 16, 64) if settings.attack and not proved else ():
        witness = witness or attack(model, prop, settings, budget, effort)

    branches, seconds = sum(proof.branches for proof in proofs), time.monotonic() - started
    if witness:
        reason = ALWAYS_VIOLATED if always_violated(model, prop, rng) else ""
        return Decision("violated", witness, reason, False, branches, seconds)
    if proved:
        return Decision("holds", None, "", False, branches, seconds)
    timed_out = any(proof.status == "timeout" for proof in failed)
    return Decision("unknown", None, _explain(model, failed, settings), timed_out, branches, seconds)


def decide_all(
    model: Model, properties: Sequence[Property], settings: Settings, budget: Budget
) -> dict[Property, Decision]:
    """Each gets an equal share of the time that is left, and those that run out a second turn with the rest."""
    decisions: dict[Property, Decision] = {}
    waiting = list(properties)
    for _ in range(2):
        for i, prop in enumerate(waiting):
            decisions[prop] = decide(model, prop, settings, budget.capped(budget.seconds_left / (len(waiting) - i)))
        waiting = [prop for prop in waiting if decisions[prop].timed_out and not budget.spent]
    return decisions


def find_violations(
    model: Model, properties: Sequence[Property], settings: Settings, budget: Budget, every: bool = False
) -> dict[Property, Decision]:
    """Attack each property. The prover is asked about the rest only until one fails, unless `every` is set."""
    witnesses = {prop: attack(model, prop, settings, budget) for prop in properties}
    decisions = {prop: Decision("violated", witness) for prop, witness in witnesses.items() if witness}
    for prop in properties:
        if prop not in decisions and (every or not any(decision.witness for decision in decisions.values())):
            decisions[prop] = decide(model, prop, settings, budget)
    return decisions


def prove(network: Network, region: Region, referee: Referee, settings: Settings, budget: Budget) -> Proof:
    if budget.spent:
        return Proof("timeout")
    if splitting.applies(network, region):
        suffices = len(region.free) <= SPLITTING_SUFFICES
        turn = budget if suffices else budget.capped(min(10.0, budget.seconds_left / 3))
        proof = splitting.prove(network, region, referee, settings.arithmetic, turn)
        if proof.status != "timeout" or suffices:
            return proof
        if proof.share > 0.5:  # that far in a third of the time: it is the better bet
            proof = splitting.prove(
                network, region, referee, settings.arithmetic, budget.capped(budget.seconds_left / 2)
            )
            if proof.status != "timeout":
                return proof
    from vere_spec.verifier import branching

    return branching.prove(network, region, referee, settings, budget)


def referee(model: Model, prop: Property, falsifier: Falsifier, settings: Settings) -> Referee:
    region = falsifier.region

    def judge(x: np.ndarray) -> Witness | None:
        witness = confirm(model, prop, region, x, falsifier.margins(x))
        if witness or not settings.attack:
            return witness
        starts = int(np.clip(2e7 / operations(model.function), 4, 64))
        return confirm(model, prop, region, *falsifier.refine(x[np.argsort(falsifier.margins(x))[:starts]]))

    return judge


def always_violated(model: Model, prop: Property, rng: np.random.Generator) -> bool:
    """Whether a sample of the regions holds no safe point."""
    count = int(np.clip(1e9 / operations(model.function), 32, 1000)) // len(prop.regions) + 1
    points = ((region, sample(region, count, rng)) for region in prop.regions)
    return all((prop.margin(x, model(x)) <= 0).all() for _, x in points)


def attack(model: Model, prop: Property, settings: Settings, budget: Budget, effort: int = 1) -> Witness | None:
    rng = np.random.default_rng([settings.seed, effort])
    budget.report("Searching for a violation")
    for region in prop.regions:
        if budget.spent:
            break
        found = Falsifier(model.function, region, rng, budget).attack(effort / len(prop.regions) ** 0.5)
        if witness := confirm(model, prop, region, *found):
            return witness
    return None


def _explain(model: Model, failed: list[Proof], settings: Settings) -> str:
    if not failed:
        return f"no violation was found, but nothing can be proved of a model that has {model.graph}"
    reason = _REASONS[failed[0].status].format(share=failed[0].share)
    if failed[0].status in ("rounding", "overflow") and settings.arithmetic == "float":
        reason += "; --arithmetic real proves the network over the real numbers instead"
    return reason
