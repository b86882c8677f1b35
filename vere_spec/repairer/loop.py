"""The one loop that judges: a method proposes, and the proposal is attacked, proved and measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.domain import Points
from vere_spec.metrics.drift import Drift, measure_drift
from vere_spec.metrics.evidence import lack_of_evidence
from vere_spec.metrics.gate import ways_on
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.rounding import Rounding
from vere_spec.repairer.examiner import Examiner
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.targets import make_target, ordering_network
from vere_spec.repairer.task import Method, Neuron, Options, Task
from vere_spec.search.attacks import always_violated, attack
from vere_spec.search.collect import collect
from vere_spec.search.decide import ALWAYS_VIOLATED, Decision, find_violations
from vere_spec.search.falsifier import affordable, confirm
from vere_spec.search.proof import Settings
from vere_spec.spec.property import Property

MAX_ROUNDS = 200
NARROW = 1.3
METHODS = ("auto", "vere", "lp")


@dataclass(frozen=True)
class Outcome:
    model: Model | None
    """The best model, as loaded again from its bytes; None if there is none. It fails if `drift` has a shortfall."""
    drift: Drift | None = None
    decisions: dict[Property, Decision] = field(default_factory=dict)
    counterexamples: dict[Property, np.ndarray] = field(default_factory=dict)
    before: dict[Property, Decision] = field(default_factory=dict)
    """What is known of the original."""
    neurons: tuple[Neuron, ...] = ()
    rounds: int = 0
    boxes: int = 0
    failure: str = ""
    """How far a failed repair got, and what to try."""
    undecided: bool = False
    """Whether it failed for want of time or of a proof, rather than of a repair."""


def _method(task: Task) -> Method:
    if task.options.method == "vere":
        from vere_spec.repairer.vere.method import Vere

        return Vere(task)
    if task.options.method == "lp":
        from vere_spec.repairer.lp import LinearProgram

        return LinearProgram(task)
    from vere_spec.repairer.auto.method import Auto

    return Auto(task)


def repair(
    model: Model,
    given: Sequence[Property],
    kept: Sequence[Property],
    behaviour: Behaviour,
    options: Options,
    settings: Settings,
    budget: Budget,
) -> Outcome:
    """The properties to repair and those to keep must all hold afterwards."""
    rng, properties = np.random.default_rng(settings.seed), [*given, *kept]
    decisions = find_violations(model, properties, settings, budget.capped(budget.seconds_left / 2))
    witnesses = {prop: decision.witness.x[None] for prop, decision in decisions.items() if decision.witness}

    def measure(repaired: Model) -> Drift:
        return measure_drift(model, repaired, list(dict.fromkeys([*given, *witnesses])), behaviour, settings.seed)

    if not witnesses:
        open_ones = [decision for decision in decisions.values() if decision.verdict != "holds"]
        if not open_ones or not (options.proof or any(decision.timed_out for decision in open_ones)):
            return Outcome(model, measure(model), decisions)
        if budget.spent or not options.proof or not isinstance(model.graph, Network):
            return Outcome(None, failure=open_ones[0].reason, undecided=True)
    for prop in witnesses:
        if not options.rewrite_region and always_violated(model, prop, rng):
            raise InputError(f"{prop.path}: {ALWAYS_VIOLATED} If it is meant, pass --rewrite-region.")
    if not model.network.layers:
        raise InputError(f"{model.path}: the model has no dense or convolutional layer whose weights could change")
    if lack := lack_of_evidence(model, properties, behaviour):
        return Outcome(None, before=decisions, failure=lack)

    samples = options.samples or affordable(model.function, 10_000 if options.method == "vere" else 2_000, least=200)
    budget.report("Collecting counterexamples")
    found = {
        prop: collect(model, prop, samples, rng, budget.capped(budget.seconds_left / 4), known)
        for prop, known in witnesses.items()
    }
    found = {prop: x if len(x) else witnesses[prop] for prop, x in found.items()}
    network = ordering_network(model.network, properties, found)
    rounding = Rounding.of(network, settings.arithmetic if options.proof else "real")
    nothing = np.zeros((0, network.inputs))
    targets = tuple(
        make_target(network, region, found.get(prop, nothing), len(prop.regions) ** -0.5, rounding, rng, budget)
        for prop in properties
        for region in prop.regions
    )
    task = Task(network, Goal(targets), behaviour, options, samples, rng, budget, settings.device, settings.arithmetic)
    outcome, goal = _run(model, properties, task, settings, measure)
    if _missed_narrowly(outcome) and not isinstance(behaviour.domain, Points):  # rows would be held out no longer
        again, _ = _run(model, properties, replace(task, goal=goal), settings, measure)
        outcome = replace(again, rounds=outcome.rounds + again.rounds) if again.model else outcome
    return replace(outcome, counterexamples=found, before=decisions)


def _missed_narrowly(outcome: Outcome) -> bool:
    """Whether it is worth starting afresh, on other samples and with all the weak points that are known by now."""
    drift = outcome.drift
    return bool(drift and drift.shortfall and all(figure.used < NARROW for figure in drift.figures))


def _run(
    model: Model, properties: Sequence[Property], task: Task, settings: Settings, measure: Callable[[Model], Drift]
) -> tuple[Outcome, Goal]:
    goal = task.goal
    method, examiner, budget, rounds = _method(task), Examiner(task, settings), task.budget, 0
    while rounds < MAX_ROUNDS and not budget.spent:
        budget.report("Changing weights", stage=f"Round {rounds + 1}")
        with np.errstate(all="ignore"):
            proposal = method.propose(goal)
        changed = {i: proposal.network.parameters(i) for i in task.network.layers} if proposal else {}
        if proposal is None or not all(np.isfinite(part).all() for pair in changed.values() for part in pair):
            break
        rounds += 1
        withstood, goal = True, goal.with_margins(proposal.margins)
        if task.options.proof:
            withstood, goal = examiner.attack(proposal.network, goal)
        if not withstood and not proposal.doubtful:
            continue
        repaired = model.with_network(model.network.with_parameters(changed))
        if not isinstance(repaired.graph, Network):
            break
        if proposal.doubtful and (drift := measure(repaired)).shortfall:  # more demands would not lower the damage
            return Outcome(repaired, drift, neurons=proposal.neurons, rounds=rounds, boxes=examiner.boxes), goal
        if not withstood:
            continue
        if task.options.proof:
            decisions, goal = examiner.prove(repaired, properties, goal)
        else:
            decisions = _unproved(repaired, properties, goal, settings)
        if decisions:
            drift = measure(repaired)
            return Outcome(
                repaired, drift, decisions, neurons=proposal.neurons, rounds=rounds, boxes=examiner.boxes
            ), goal
    advice = "a longer --timeout" if budget.spent else "another --method or --layer"
    advice += ", or --no-proof for an unproved repair" * bool(rounds and task.options.proof)
    cause = "time ran out" if budget.spent else "no provable repair was found"
    failure = f"{cause} in round {max(rounds, 1)}: {examiner.state}. Try {advice}."
    if not budget.spent and (task.behaviour.limits_decisions or task.behaviour.limits_values):
        failure = f"{failure} The limits on behaviour may be in the way. {ways_on(task.behaviour)}".strip()
    return Outcome(None, rounds=rounds, boxes=examiner.boxes, failure=failure, undecided=budget.spent), goal


def _unproved(
    repaired: Model, properties: Sequence[Property], goal: Goal, settings: Settings
) -> dict[Property, Decision]:
    """`violated` where an attack, or a counterexample of the original, still succeeds; otherwise `unknown`."""
    decisions = {}
    for prop in properties:
        witness = attack(repaired, prop, settings, Budget())
        for target in goal.targets_of(prop):
            margins = target.region.condition.margin(target.points, repaired(target.points))
            witness = witness or confirm(repaired, prop, target.region, target.points, margins)
        decisions[prop] = Decision("violated" if witness else "unknown", witness)
    return decisions
