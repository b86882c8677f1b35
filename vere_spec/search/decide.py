"""The verdict on one property: attack first, then pick a prover for each region."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.model import DISAGREEMENT, Model
from vere_spec.operators import Unsupported
from vere_spec.search import foreign, splitting
from vere_spec.search.attacks import always_violated, attack, attack_harder, referee
from vere_spec.search.crosscheck import Replay
from vere_spec.search.falsifier import Falsifier
from vere_spec.search.proof import Proof, Referee, Settings, Witness
from vere_spec.spec.covering import covering
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region

Verdict = Literal["holds", "violated", "unknown"]
Prover = Callable[[Region, Referee], Proof]

SPLITTING_SUFFICES = 6
"""With more free inputs than this, compiled input splitting takes turns with the batched engine."""
HEAD_START = 4e9
"""The work that it does alone first: about the time that importing torch takes."""
BRIEF_SECONDS = 2.0
"""For each stage of the attack on a graph that we cannot bound. No proof follows that could use more time."""

ALWAYS_VIOLATED = "every sampled point violates; VNN-LIB states the bad case, so is the condition the wrong way round?"

_REWRITTEN = (
    "onnxruntime may drop nodes of this graph or compute its constants differently, and a proof covers each way"
)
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
    """Why the verdict is unknown and what to try, or a remark on a violation or a proof."""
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
    decision = _attack_versions(model, prop, settings, budget) or _prove_versions(model, prop, settings, budget, rng)
    seconds = time.monotonic() - started
    if decision.witness and always_violated(model, prop, rng):
        decision = replace(decision, reason=ALWAYS_VIOLATED)
    return replace(decision, seconds=seconds)


def regions_suffice(model: Model, prop: Property, settings: Settings) -> bool:
    """Whether a proof of `prop.regions` on `model.network` gives `holds`. If not, the verdict is for `decide`."""
    replay = Replay.of(model, prop, settings.seed)
    is_whole = not model.rewritten and covering(prop, replay.y, (-math.inf, math.inf)) is prop
    return is_whole and not replay.refutes(model, prop, settings.arithmetic)


def _attack_versions(model: Model, prop: Property, settings: Settings, budget: Budget) -> Decision | None:
    attacking = budget if isinstance(model.graph, Network) else budget.capped(BRIEF_SECONDS)
    attempts = (attack(version, prop, settings, attacking) for version in model.versions)
    witness = next(filter(None, attempts), None) if settings.attack else None
    return Decision("violated", witness) if witness else None


def _prove_versions(
    model: Model, prop: Property, settings: Settings, budget: Budget, rng: np.random.Generator
) -> Decision:
    """Prove the graph as written and as onnxruntime may rewrite it, and then compare with onnxruntime itself."""
    replay = Replay.of(model, prop, settings.seed)
    covered = covering(prop, replay.y, model.output_limits)
    if covered is not prop and (violated := _attack_versions(model, covered, settings, budget)):
        return violated
    if not isinstance(model.graph, Network):
        falsifiers = [Falsifier(model.function, region, rng, budget) for region in covered.regions]
        return _settle_foreign(model, covered, falsifiers, settings, budget)
    decisions = []
    for version in model.versions:
        falsifiers = [Falsifier(version.function, region, rng, budget) for region in covered.regions]
        prover = partial(prove, version.network, settings=settings, budget=budget)
        decision = _settle(version, covered, falsifiers, settings, prover)
        if decision.verdict == "unknown" and model.rewritten:
            which = "as written" if version is model else "as onnxruntime may rewrite it"
            decision = replace(decision, reason=f"for the graph {which}, {decision.reason}; {_REWRITTEN}")
        decisions.append(decision)
        if decision.witness:
            break
    branches, failed = sum(d.branches for d in decisions), [d for d in decisions if d.verdict != "holds"]
    if failed:
        return replace(failed[-1] if failed[-1].witness else failed[0], branches=branches)
    if not replay.refutes(model, prop, settings.arithmetic):
        return Decision("holds", branches=branches)
    black_box = Model(model.stored, model.runtime, Unsupported(DISAGREEMENT))
    if witness := replay.witness(prop) or attack(black_box, covered, settings, budget):
        return Decision("violated", witness, branches=branches)
    return Decision("unknown", reason=f"inside the region, the model has {DISAGREEMENT}", branches=branches)


def _settle(model: Model, prop: Property, falsifiers: list[Falsifier], settings: Settings, prover: Prover) -> Decision:
    """Prove each region, and attack harder if that fails."""
    proofs: list[Proof] = []
    for falsifier in falsifiers:
        proofs.append(prover(falsifier.region, referee(model, prop, falsifier, settings)))
        if proofs[-1].witness:
            break
    branches, failed = sum(proof.branches for proof in proofs), [p for p in proofs if p.status != "proved"]
    if not failed:
        return Decision("holds", branches=branches)
    if witness := proofs[-1].witness or attack_harder(model, prop, falsifiers[0], settings, settings.last_attacks):
        return Decision("violated", witness, branches=branches)
    reason = _REASONS[failed[0].status].format(share=failed[0].share)
    if failed[0].status in ("rounding", "overflow") and settings.arithmetic == "float":
        reason += "; --arithmetic real proves the network over the real numbers instead"
    return Decision("unknown", None, reason, any(proof.status == "timeout" for proof in failed), branches)


def _settle_foreign(
    model: Model, prop: Property, falsifiers: list[Falsifier], settings: Settings, budget: Budget
) -> Decision:
    """For a graph that we cannot bound: gradients from onnx2torch, and real-valued bounds from auto_LiRPA."""
    beyond = f"the model has {model.graph}, which vere-spec cannot bound itself"
    if budget.spent:
        return Decision("unknown", reason=f"{beyond}; {_REASONS['timeout'].format(share=0)}", timed_out=True)
    try:
        conversion = foreign.convert(model, prop, settings.seed, budget)
        falsifiers = [replace(falsifier, gradient=conversion.gradient) for falsifier in falsifiers]
        if witness := attack_harder(model, prop, falsifiers[0], settings, (2,)):
            return Decision("violated", witness)
        bounder = foreign.bounder(conversion, budget)
        decision = _settle(model, prop, falsifiers, settings, partial(foreign.prove, bounder, budget=budget))
    except Unsupported as obstacle:
        brief = replace(falsifiers[0], budget=budget.capped(BRIEF_SECONDS))
        if witness := attack_harder(model, prop, brief, settings, settings.last_attacks):
            return Decision("violated", witness)
        return Decision("unknown", reason=f"no violation was found; {beyond}; {obstacle}")
    if decision.verdict == "unknown":
        return replace(decision, reason=f"{beyond}; with auto_LiRPA's bounds, {decision.reason}")
    if decision.verdict == "violated":
        return decision
    reason = f"{beyond}; auto_LiRPA's bounds prove the property over the real numbers"
    if settings.arithmetic == "real":
        return replace(decision, reason=reason)
    return replace(decision, verdict="unknown", reason=f"{reason} only; --arithmetic real accepts that proof")


def decide_all(
    model: Model,
    properties: Sequence[Property],
    settings: Settings,
    budget: Budget,
    decisions: dict[Property, Decision] | None = None,
) -> dict[Property, Decision]:
    """Each gets an equal share of the time that is left, and those that run out a second turn with the rest.

    `decisions` gets each as it is made.
    """
    decisions = {} if decisions is None else decisions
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
    rival = None
    if splitting.applies(network, region):
        rival = splitting.Prover(network, region, referee, settings.arithmetic)
        proof = rival.advance(budget, math.inf if len(region.free) <= SPLITTING_SUFFICES else HEAD_START)
        if rival.finished or budget.spent:
            return proof
    from vere_spec.search import branching

    return branching.prove(network, region, referee, settings, budget, rival)
