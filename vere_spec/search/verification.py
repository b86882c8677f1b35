"""The verdict on one property: attack it, prove each region, and compare with onnxruntime. Only this says `holds`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from vere_spec import watchdog
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.importer import Guarded
from vere_spec.network.model import DISAGREEMENT, Model
from vere_spec.operators import Unsupported
from vere_spec.search import engines, foreign
from vere_spec.search.attacks import Attacker, always_violated
from vere_spec.search.crosscheck import Replay
from vere_spec.search.narrowing import narrowed
from vere_spec.search.pair_proofs import PairProofs
from vere_spec.search.pairs import Pair
from vere_spec.search.proof import Obligation, Proof, ProvedRegion, Settings, Way, Witness
from vere_spec.search.scheduler import Task, take_turns
from vere_spec.search.tail import Rest, left_by_tail
from vere_spec.spec.covering import covering
from vere_spec.spec.narrowing import few_valued, halves
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region

Verdict = Literal["holds", "violated", "unknown"]
Ways = Callable[[Region], list[Way]]

BRIEF_SECONDS = 2.0
"""For each stage of the attack on a graph that we cannot bound. No proof follows that could use more time."""
RESTART_DELAY, RESTART_SHARE = 0.5, 0.04
"""Once a proof has done this much work, new attacks run beside it with this share of its time."""

ALWAYS_VIOLATED = "every sampled point violates; VNN-LIB states the bad case, so is the condition the wrong way round?"
ALWAYS_BROKEN = "every sampled point violates; a rule states what is wanted, so is its condition the wrong way round?"

_REWRITTEN = (
    "onnxruntime may drop nodes of this graph or compute its constants differently, and a proof covers each way"
)
_NOT_GUARDED = "no violation was found, but the model has a guard that does not test for this property"
_GUARD_AGAIN = "; give all its properties together to `repair --method guard`"
_REASONS = {
    "timeout": "time ran out with {share:.1%} of a region proved; try a longer --timeout",
    "rounding": "somewhere the margin is within rounding error of zero, and no violation was found",
    "overflow": "a value inside the network may overflow, or be undefined like the Log of a negative number",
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
    proofs: tuple[ProvedRegion, ...] = field(default=(), repr=False)
    """For `holds` with `Settings.certify`: each region, with its evidence."""


def of_empty_region(reason: str) -> Decision:
    """For a solver, once the asserts are known to leave no point."""
    return Decision("holds", reason=reason)


class Verification:
    """It can be advanced in turns, until `budget` is spent. One that is left unfinished has to be closed."""

    def __init__(
        self, model: Model, prop: Property, settings: Settings, budget: Budget, proved: Collection[ProvedRegion] = ()
    ) -> None:
        budget = replace(budget, subject=prop.title) if prop.rule else budget
        self._pair = pair = Pair.of(model, prop) if prop.relation else None
        model, (prop,) = (pair.model, [pair.prop]) if pair else narrowed(model, [prop])
        self._model, self._prop, self._settings, self._budget = model, prop, settings, budget
        self._proved, self._task = {each: each for each in proved}, Task(self._decide)
        self._proofs: list[ProvedRegion] = []
        self._current: list[Obligation] = []
        """One for each way that is being tried."""
        self._branches, self._share, self._patience, self._seconds = 0, 0.0, 0.0, 0.0
        self._failure: Decision | None = None
        """The first proof that failed. It stands unless a violation is found."""
        self._before, self._after = "", ""
        """What stands round a reason for `unknown`, to say what was being proved."""
        if not isinstance(model.graph, Network | Guarded):
            self._before = f"the model has {model.graph}, which vere-spec cannot bound itself; "

    def advance(self, seconds: float) -> Decision:
        """The decision after about so many more seconds. While it is `timed_out`, another turn goes on from there."""
        started = watchdog.now()
        self._task.run(self._budget.capped(seconds))
        self._seconds += watchdog.now() - started
        branches = self._branches + sum(obligation.branches for obligation in self._current)
        decision = self._task.result or (self._failure if self._budget.spent else None) or self._unknown("timeout")
        return replace(decision, branches=branches, seconds=self._seconds)

    def close(self) -> None:
        self._task.close()

    def _unknown(self, status: str) -> Decision:
        share = max((each.share for each in self._current), default=self._share)
        reason = _REASONS[status].format(share=min(share, 0.999))  # what is unfinished is not rounded up to all
        if status == "rounding" and self._pair and (self._pair.relation.decision or self._pair.relation.is_monotone):
            reason += "; `within` allows two runs' outputs a tolerance"
        elif status in ("rounding", "overflow") and self._settings.arithmetic == "float":
            reason += "; --arithmetic real proves the network over the real numbers instead"
        return Decision("unknown", reason=self._before + reason + self._after, timed_out=status == "timeout")

    def _violated(self, witness: Witness) -> Decision:
        if self._pair:
            return Decision("violated", self._pair.split(witness), self._pair.remark(witness))
        is_always = always_violated(self._model, self._prop, np.random.default_rng(self._settings.seed))
        return Decision("violated", witness, (ALWAYS_BROKEN if self._prop.rule else ALWAYS_VIOLATED) * is_always)

    def _decide(self) -> Decision:
        """Prove the graph as written and as onnxruntime may rewrite it, and then compare with onnxruntime itself."""
        model, prop, settings = self._model, self._prop, self._settings
        rest = left_by_tail(model, prop, settings.arithmetic, self._budget)
        if not all(self._earlier(model, region) for region in rest.regions) and (witness := self._attack(prop)):
            return self._violated(witness)
        replay = Replay.of(model, prop, settings.seed)
        if not rest.regions or isinstance(model.graph, Guarded):
            return self._decide_guarded(rest, replay)
        as_stated = settings.certify and not prop.declared  # the auditor moves no strict atom
        covered = prop if as_stated else covering(prop, replay.y, model.output_limit)
        if covered is not prop and (witness := self._attack(covered)):
            return self._violated(witness)
        if not isinstance(model.graph, Network):
            return self._decide_foreign(self._attacker(model, covered))
        proofs, decisions = self._pair and PairProofs(self._pair), []
        for number, version in enumerate(model.versions):
            if model.rewritten:
                which = "as written" if version is model else "as onnxruntime may rewrite it"
                self._before, self._after = f"for the graph {which}, ", f"; {_REWRITTEN}"
            attacker = self._attacker(version, covered)
            ways = partial(proofs.ways, attacker, number) if proofs else partial(engines.ways, attacker)
            decisions.append(self._prove(attacker, ways))
            if decisions[-1].witness:
                return decisions[-1]
        if failure := next((decision for decision in decisions if decision.verdict != "holds"), None):
            return failure
        if not replay.refutes(model, prop, settings.arithmetic):
            return Decision("holds", reason=proofs.remark if proofs else "", proofs=tuple(self._proofs))
        black_box = model.black_box(model.runtime.output_names)
        if witness := replay.witness(model, prop) or self._attacker(black_box, covered).attack(1):
            return self._violated(witness)
        return Decision("unknown", reason=f"inside the region, the model has {DISAGREEMENT}")

    def _decide_guarded(self, rest: Rest, replay: Replay) -> Decision:
        """For a graph that tests its own outputs. Where it passes them on untested, the nodes in front must be safe."""
        model, prop, settings, in_front = self._model, self._prop, self._settings, None
        if witness := replay.witness(model, prop):
            return self._violated(witness)
        if rest.front:
            in_front = Verification(rest.front, replace(prop, regions=rest.regions), settings, self._budget)._decide()
        if not rest.regions or (in_front and in_front.verdict == "holds"):
            return Decision("holds") if np.isfinite(replay.y).all() else self._unknown("overflow")
        if in_front and not in_front.witness:
            return in_front
        attacker = replace(self._attacker(model, prop), budget=self._budget.capped(BRIEF_SECONDS))
        if in_front and in_front.witness:
            witness = Replay(x := in_front.witness.x[None], model.runtime.replay(x)).witness(model, prop)
        if witness := witness or attacker.attack(*settings.last_attacks):
            return self._violated(witness)
        reason = _NOT_GUARDED + _GUARD_AGAIN * (not self._pair)
        return self._unknown("timeout") if self._budget.spent else Decision("unknown", reason=reason)

    def _earlier(self, version: Model, region: Region) -> Proof | None:
        """A finished proof that need not be repeated."""
        found = self._proved and self._proved.get(ProvedRegion(version.network, region, self._settings.arithmetic))
        if not found or (self._settings.certify and found.evidence is None):
            return None
        return Proof("proved", evidence=found.evidence)

    def _attacker(self, version: Model, prop: Property) -> Attacker:
        return Attacker(version, prop, self._settings, self._budget, pair=self._pair)

    def _attack(self, prop: Property) -> Witness | None:
        budget = self._budget if isinstance(self._model.graph, Network) else self._budget.capped(BRIEF_SECONDS)
        attempts = (replace(self._attacker(each, prop), budget=budget).attack(1) for each in self._model.versions)
        return next(filter(None, attempts), None)

    def _prove(self, attacker: Attacker, ways: Ways) -> Decision:
        """Prove the regions, with attacks beside the proof, and attack harder if it fails."""
        tasks = [Task(partial(self._prove_regions, attacker, ways))]
        if self._settings.attack:
            tasks.append(Task(attacker.restart_until_found, RESTART_SHARE, RESTART_DELAY * RESTART_SHARE))
        proof = take_turns(tasks)
        if proof.status == "proved":
            return Decision("holds")
        if proof.witness:
            return self._violated(proof.witness)
        status = "timeout" if self._budget.spent else proof.status  # an LP that is cut short looks like an obstacle
        self._failure = self._failure or self._unknown(status)
        witness = attacker.attack(*self._settings.last_attacks)
        return self._violated(witness) if witness else self._failure

    def _prove_regions(self, attacker: Attacker, ways: Ways) -> Proof:
        """After an obstacle the other regions are still searched, since they may hold a violation."""
        outcome, self._patience = Proof("proved"), 0.0
        for region in attacker.prop.regions:
            stated = region.as_written if self._settings.certify else region  # the auditor narrows no box
            if not (proof := self._earlier(attacker.model, stated)):
                tasks = [
                    Task(partial(self._prove_parts, way), way.weight, way.weight * way.delay) for way in ways(stated)
                ]
                proof = take_turns(tasks, lambda proof: proof.status in ("proved", "violated", "timeout"))
            if proof.status in ("violated", "timeout"):
                return proof
            if proof.evidence is not None:
                network, arithmetic = attacker.model.network, self._settings.arithmetic
                self._proofs.append(ProvedRegion(network, region, arithmetic, proof.evidence))
            if outcome.status == "proved":
                outcome = proof
        return outcome

    def _prove_parts(self, way: Way) -> Proof:
        """An obstacle may lie between whole numbers, so a region with a whole input that is free is halved instead.

        So is one with flags, once it has taken twice the work of the last part that was proved.
        """
        outcome, parts = Proof("proved" if way.is_proof else "rounding"), [way.region]
        while parts:
            part = parts.pop()
            limit = self._patience if len(few_valued(part)) else np.inf
            self._current.append(obligation := Obligation(part, self._settings, self._budget, way.find_witness, limit))
            try:
                proof = way.prover(obligation)
            finally:  # also when another way has finished first
                self._current.remove(obligation)
                self._branches, self._share = self._branches + obligation.branches, obligation.share
            if proof.status in ("violated", "timeout"):
                return proof
            if proof.status == "proved":
                self._patience = 2 * obligation.work
                outcome = replace(outcome, evidence=proof.evidence) if part is way.region and way.is_proof else outcome
            elif smaller := halves(part, part.lower if proof.point is None else proof.point, way.margins):
                parts += smaller
            elif outcome.status == "proved":
                outcome = proof
        return outcome

    def _decide_foreign(self, attacker: Attacker) -> Decision:
        """For a graph that we cannot bound: gradients from onnx2torch, and real-valued bounds from auto_LiRPA."""
        settings, budget, beyond = self._settings, self._budget, self._before
        if budget.spent:
            return self._unknown("timeout")
        try:
            conversion = foreign.convert(self._model, attacker.prop, settings.seed, budget)
            attacker = replace(attacker, gradient=conversion.gradient)
            if witness := attacker.attack(2):
                return self._violated(witness)
            bounder = foreign.bounder(conversion, budget)
            self._before += "with auto_LiRPA's bounds, "
            way = partial(attacker.way, prover=lambda obligation: foreign.LirpaSplitting(bounder, obligation).run())
            decision = self._prove(attacker, lambda region: [way(region)])
        except TimeoutError:
            return self._unknown("timeout")
        except Unsupported as obstacle:
            if witness := replace(attacker, budget=budget.capped(BRIEF_SECONDS)).attack(*settings.last_attacks):
                return self._violated(witness)
            return Decision("unknown", reason=f"no violation was found; {beyond}{obstacle}")
        if decision.verdict != "holds":
            return decision
        reason = f"{beyond}auto_LiRPA's bounds prove the property over the real numbers"
        if settings.arithmetic == "real":
            return replace(decision, reason=reason)
        return Decision("unknown", reason=f"{reason} only; --arithmetic real accepts that proof")
