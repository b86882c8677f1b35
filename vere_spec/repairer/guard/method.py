"""Guards a model, proves the result like any other repair, and measures it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from vere_spec.bounds.compiled.chain import is_chain
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.drift import Drift, measure_drift
from vere_spec.metrics.gate import shortfall
from vere_spec.network.graph import Network
from vere_spec.network.importer import GUARD_NOTE
from vere_spec.network.model import Model
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.guard.cases import Cases
from vere_spec.repairer.guard.fallback import Contradiction, Fallback
from vere_spec.repairer.guard.habits import Habits
from vere_spec.repairer.guard.nearest import Nearest
from vere_spec.repairer.guard.tester import Tester
from vere_spec.repairer.guard.wiring import Wiring
from vere_spec.repairer.guard.writer import REPLACING, TESTING
from vere_spec.repairer.loop import Outcome
from vere_spec.repairer.regions import Repair, require_safe_points
from vere_spec.repairer.task import Options
from vere_spec.search.attacks import attack
from vere_spec.search.decide import decide_all
from vere_spec.search.proof import Settings
from vere_spec.search.verification import Decision
from vere_spec.spec.property import Property

DECIDING_SECONDS = 0.75, 10.0
"""For finding that the model needs no guard: with the compiled engine, and with the other, which loads torch first.

A guard that is not needed changes nothing, so this is not worth a long proof."""
SEARCH_SECONDS, BRIEF_SEARCH_SECONDS = 20.0, 0.5
"""For the outputs of last resort. Showing that there are none can take exponentially long."""
SAMPLES, SAMPLING_SECONDS = 200, 0.25
"""Fresh counterexamples, which only illustrate the proof."""
SHOWN_INPUTS = 12
UNCHANGED = "a guard is added; outputs that met the properties are as they were"


def repair(
    model: Model,
    given: Sequence[Property],
    kept: Sequence[Property],
    behaviour: Behaviour,
    options: Options,
    settings: Settings,
    budget: Budget,
) -> Repair:
    properties = (*given, *kept)
    cases = Cases.of(properties)
    before = _known(model, properties, settings, budget)
    witnesses = {prop: decision.witness.x[None] for prop, decision in before.items() if decision.witness}
    if len(before) == len(properties) and all(decision.verdict == "holds" for decision in before.values()):
        drift = measure(model, model, properties, behaviour, settings.seed)
        return Repair(Outcome(Goal(), model, drift=drift, decisions=before), before, {})
    require_safe_points(model, witnesses, options, np.random.default_rng(settings.seed))
    budget.report("Writing the guard")
    try:
        proto, remark = guarded(model, cases, budget)
    except Contradiction as found:
        return Repair(Outcome(failure=_explained(found)), before, {}, undecided=budget.spent)
    new = model.with_proto(proto)
    decisions = decide_all(new, properties, replace(settings, last_attacks=()), budget)
    for prop, decision in decisions.items():
        if decision.verdict != "holds":
            advice = "a longer --timeout" if decision.timed_out else "another --method"
            failure = f"the guard could not be proved for {prop.title}. Try {advice}."
            return Repair(Outcome(failure=failure, rounds=1), before, {}, undecided=decision.timed_out)
    budget.report("Measuring")
    drift = measure(model, new, properties, behaviour, settings.seed)
    return Repair(
        Outcome(Goal(), new, drift.shortfall, drift, decisions=decisions, rounds=1, remark=remark), before, witnesses
    )


def _known(
    model: Model, properties: Sequence[Property], settings: Settings, budget: Budget
) -> dict[Property, Decision]:
    """What attacks find. Only if that is nothing is the prover asked."""
    attacks = ((prop, attack(model, prop, settings, budget.capped(DECIDING_SECONDS[0]))) for prop in properties)
    if violated := {prop: Decision("violated", witness) for prop, witness in attacks if witness}:
        return violated
    seconds = DECIDING_SECONDS[isinstance(model.graph, Network) and not is_chain(model.graph)]
    return decide_all(model, properties, settings, budget.capped(min(seconds, budget.seconds_left / 2)), None, True)


def guarded(model: Model, cases: Cases, budget: Budget) -> tuple[onnx.ModelProto, str]:
    """The model's file with a guard, which depends on no seed, and what its user should know of it."""
    wiring = Wiring(model)
    g, tester, habits = wiring.g, Tester(wiring.g, cases, model.runtime.input_ports), Habits.of(model.runtime, cases)
    fails = g("Greater", tester.fails(wiring.y), 0.5)
    g.stage = REPLACING
    fallback = Fallback(tester, habits, budget.capped(SEARCH_SECONDS)).write()
    near = Nearest(tester, habits).to(wiring.y, fallback)
    replacement = g.choose(g("Greater", tester.fails(near), 0.5), fallback, near)
    g.stage = TESTING
    proto = wiring.finish(g.choose(fails, replacement, wiring.y))
    remarks = [
        f"{label!r} is not computed from the guarded outputs, and is as it was" for label in wiring.unguarded_labels
    ]
    if proto.opset_import != model.stored.proto.opset_import:
        remarks.append(f"the file now has opset {g.opset}, as a guard cannot be written with its own")
    return proto, "; ".join([UNCHANGED, *remarks])


def contradiction(model: Model, properties: Sequence[Property]) -> str:
    """For another method that has failed: which properties leave no safe output at some input; empty if none do."""
    try:
        guarded(model, Cases.of(properties), Budget().capped(BRIEF_SEARCH_SECONDS))
    except Contradiction as found:
        return _explained(found) if found.x is not None else ""
    except InputError:
        pass
    return ""


def is_guarded(original: Model, other: Model, properties: Sequence[Property]) -> bool:
    """Whether `other` is the original with the guard for just these properties, and so has the same safe outputs."""

    def without_replacements(graph: onnx.GraphProto) -> list[object]:
        known = {tensor.name for tensor in original.stored.proto.graph.initializer}
        kept = (t for t in graph.initializer if t.name in known or f"/{REPLACING}/" not in t.name)
        return [*graph.node, *graph.output, *kept]

    if any(node.doc_string == GUARD_NOTE for node in other.stored.proto.graph.node):
        with suppress(Contradiction, InputError):
            expected = guarded(original, Cases.of(properties), Budget())[0]
            return without_replacements(expected.graph) == without_replacements(other.stored.proto.graph)
    return False


def measure(original: Model, new: Model, properties: Sequence[Property], behaviour: Behaviour, seed: int) -> Drift:
    """A guard changes no safe output, so it needs no evidence and no confidence bounds. Accuracy may still fall.

    Both models run in onnxruntime, so that equal outputs are measured as equal.
    """
    old, new = (model.black_box(model.runtime.output_names) for model in (original, new))
    drift = measure_drift(old, new, properties, behaviour, seed, "")
    figures = tuple(replace(figure, bound=figure.value) for figure in drift.figures)
    return replace(drift, figures=figures, shortfall=shortfall(figures, behaviour))


def _explained(found: Contradiction) -> str:
    *others, last = sorted({case.prop.title for case in found.cases})
    titles = f"{', '.join(others)} and {last}" if others else last
    if found.x is None:
        return f"no output was found that meets {titles}, so {'they' if others else 'it'} may be contradictory."
    rule, values = found.cases[0].prop.rule, [f"{value:.9g}" for value in found.x[:SHOWN_INPUTS]]
    point = f"X = {' '.join(values)}"
    if rule and rule.names.names_inputs:
        point = ", ".join(f"{name} = {value}" for name, value in zip(rule.names.inputs, values, strict=False))
    return (
        f"{titles} {'contradict each other' if others else 'contradicts itself'}: no output is safe at {point}"
        f"{' ...' * (len(found.x) > SHOWN_INPUTS)}. Try narrower regions; those that only touch overlap too."
    )
