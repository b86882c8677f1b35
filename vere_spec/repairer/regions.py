"""Repairing properties: find the original's violations, make each region a target, and run the loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.domain import Points
from vere_spec.metrics.gate import ways_on
from vere_spec.metrics.reading import SIGN
from vere_spec.network.graph import Network
from vere_spec.network.model import Model, evaluate
from vere_spec.network.rounding import Rounding
from vere_spec.operators.classical import TwoClasses
from vere_spec.repairer.examiner import Examiner
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.loop import Loop, Outcome
from vere_spec.repairer.standing import Standing
from vere_spec.repairer.task import Method, Options, Task
from vere_spec.search.attacks import always_violated
from vere_spec.search.collect import SWEEPS, collect
from vere_spec.search.decide import find_violations
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.search.heads import on_logits
from vere_spec.search.pairs import as_plain, plain_inputs
from vere_spec.search.proof import Settings
from vere_spec.search.verification import ALWAYS_BROKEN, ALWAYS_VIOLATED, Decision
from vere_spec.spec.covering import reachable
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.sampling import sample

METHODS = ("auto", "vere", "lp", "guard")
NARROW_MISS = 1.3
"""A repair that uses less than this share of every limit is tried again, on other samples."""
MARGIN_SHARE = 0.02
"""The margin to aim for, as a share of how much the margin varies over the region."""
NARROWEST = 1 / 8
"""Training may narrow the margin to this share of that."""
ROUNDING_ROOM = 2.5
"""The least margin, in rounding errors. Points count as weak under half of it."""


class Repair(NamedTuple):
    outcome: Outcome
    before: dict[Property, Decision]
    """What is known of the original."""
    counterexamples: dict[Property, np.ndarray]
    boxes: int = 0
    undecided: bool = False
    """Whether it failed for want of time or of a proof, rather than of a repair."""


def repair(
    model: Model,
    given: Sequence[Property],
    kept: Sequence[Property],
    behaviour: Behaviour,
    options: Options,
    settings: Settings,
    budget: Budget,
    standing: Standing,
) -> Repair:
    """The properties to repair and those to keep must all hold afterwards."""
    rng, properties = np.random.default_rng(settings.seed), (*given, *kept)
    relations = {prop: prop.relation for prop in properties if prop.relation}
    for prop in relations if options.method != "auto" else ():
        raise InputError(f"{prop.path}: {prop.title} is over two runs, which only --method auto repairs or keeps.")
    before = find_violations(model, properties, settings, budget.capped(budget.seconds_left / 2))
    witnesses = {prop: plain_inputs(prop, decision.witness) for prop, decision in before.items() if decision.witness}
    loop = Loop(model, behaviour, settings, budget, list(dict.fromkeys([*given, *witnesses])))
    if not witnesses:
        open_ones = [decision for decision in before.values() if decision.verdict != "holds"]
        if not open_ones or not (options.proof or any(decision.timed_out for decision in open_ones)):
            return Repair(replace(loop.measure(model, Goal()), decisions=before), before, {})
        if budget.spent or not options.proof or not isinstance(model.graph, Network):
            return Repair(Outcome(failure=open_ones[0].reason), before, {}, undecided=True)
    require_safe_points(model, witnesses, options, rng)
    if not model.network.layers:
        raise InputError(
            f"{model.path}: the model has no dense or convolutional layer whose weights could change{model.left_alone}"
        )
    if loop.lack_of_evidence:
        return Repair(Outcome(failure=loop.lack_of_evidence), before, {})

    samples = options.samples or affordable(model.function, 10_000 if options.method == "vere" else 2_000, least=200)
    if options.method == "auto" and not options.samples:  # it finds its own weak points, and each of these is costly
        samples = affordable(model.function, SWEEPS * samples, least=256) // SWEEPS
    budget.report("Collecting counterexamples")
    properties = tuple(prop for prop in properties if not prop.relation)
    found, aims = {}, {prop: reachable(prop, model.output_limit) for prop in properties}
    for prop, known in witnesses.items():
        x = collect(*as_plain(model, aims.get(prop, prop)), samples, rng, budget.capped(budget.seconds_left / 4), known)
        found[prop] = x if len(x) else known
    if not properties:
        network = model.network
    elif moved := _on_logits(model.network, aims, behaviour, settings):
        network, aims, behaviour = moved
    else:
        network = _ordering_network(model.network, properties, {p: x for p, x in found.items() if p in aims})
    rounding = Rounding.of(network, settings.arithmetic if options.proof else "real")
    nothing = np.zeros((0, network.inputs))
    targets = tuple(
        _target(network, region, found.get(prop, nothing), len(prop.regions) ** -0.5, rounding, rng, budget)
        for prop in properties
        for region in aims[prop].regions
    )
    setbacks = {prop: before[prop] for prop in witnesses if prop.relation}
    goal = Goal(targets, properties, aims=aims, relations=relations, setbacks=setbacks)
    task = Task(network, goal, behaviour, options, samples, rng, budget, settings.device, settings.arithmetic, standing)
    outcome, boxes = _attempt(loop, task)
    narrowly = outcome.drift and all(figure.used < NARROW_MISS for figure in outcome.drift.figures)
    if outcome.failure and narrowly and not isinstance(behaviour.domain, Points):  # rows would be held out no longer
        again, more = _attempt(loop, replace(task, goal=replace(outcome.goal, setbacks=setbacks)))
        if again.model:
            outcome, boxes = replace(again, rounds=outcome.rounds + again.rounds), more
    return Repair(outcome, before, found, boxes, undecided=not outcome.model and budget.spent)


def require_safe_points(model: Model, violated: Iterable[Property], options: Options, rng: np.random.Generator) -> None:
    for prop in violated:
        if not (options.rewrite_region or prop.relation) and always_violated(model, prop, rng):
            cause = f"{prop.name}: {ALWAYS_BROKEN}" if prop.rule else ALWAYS_VIOLATED
            raise InputError(f"{prop.path}: {cause} If it is meant, pass --rewrite-region.")


def _attempt(loop: Loop, task: Task) -> tuple[Outcome, int]:
    """One run of the loop, and the number of boxes that its proofs took."""
    method, examiner = _method(task, loop.original), Examiner(task, loop.settings)
    outcome = loop.run(task.goal, method, task.network, examiner if task.options.proof else None, task)
    if outcome.model:
        return outcome, examiner.boxes
    spent = task.budget.spent
    cause = "time ran out" if spent else "no provable repair was found"
    advice, state = "a longer --timeout" if spent else "another --method or --layer", examiner.state
    if task.goal.relations and not spent:
        advice = "it without --layer" if task.options.layer else "the rules one by one, since they may conflict"
    for prop, decision in outcome.goal.setbacks.items() if outcome.rounds or not task.goal.targets else ():
        state = f"{prop.title} was {'still violated' if decision.witness else 'not proved'}"
        if (relation := task.goal.relations[prop]).other and not spent:  # no other graph can take its weights
            advice = "`outputs match ... within`" if relation.decision else "a wider `within`"
    if outcome.rounds and task.options.proof:
        advice += ", or --no-proof for an unproved repair"
    failure = f"{cause} in round {max(outcome.rounds, 1)}: {state}. Try {advice}."
    if not spent and (task.behaviour.limits_decisions or task.behaviour.limits_values):
        failure = f"{failure} The limits on behaviour may be in the way. {ways_on(task.behaviour)}".strip()
    return replace(outcome, failure=failure), examiner.boxes


def _method(task: Task, model: Model) -> Method:
    if task.options.method == "vere":
        from vere_spec.repairer.vere.method import Vere

        return Vere(task)
    if task.options.method == "lp":
        from vere_spec.repairer.lp import LinearProgram

        return LinearProgram(task)
    from vere_spec.repairer.auto.method import Auto, problem_of
    from vere_spec.repairer.tied.method import Tied

    return Tied(task, model) if task.goal.relations else Auto(problem_of(task))


def _on_logits(
    network: Network, aims: dict[Property, Property], behaviour: Behaviour, settings: Settings
) -> tuple[Network, dict[Property, Property], Behaviour] | None:
    """The same task in front of the last operator, if all aims can move there and no value must be kept.

    A binary classifier is taken back to its one logit, whose sign decides.
    """
    moved = {region: on_logits(network, region, settings.arithmetic) for aim in aims.values() for region in aim.regions}
    if behaviour.limits_values or any(logits is network for logits, _ in moved.values()):
        return None
    logits, reading = network.split_activation()[0], replace(behaviour.reading, threshold=0.0)
    regions = {region: there for region, (_, there) in moved.items()}
    if isinstance(network.last, TwoClasses):
        copies = logits.nodes[logits.nodes[-1].inputs[0]]
        logits, reading = logits.head(copies.inputs[0]), replace(reading, rules=SIGN if reading.rules else ())
        for region, there in regions.items():
            rows = np.diff(there.condition.on_outputs)
            regions[region] = replace(there, condition=replace(there.condition, on_outputs=rows))
    aims = {prop: replace(aim, regions=tuple(regions[each] for each in aim.regions)) for prop, aim in aims.items()}
    return logits, aims, replace(behaviour, reading=reading)


def _ordering_network(network: Network, properties: Sequence[Property], found: dict[Property, np.ndarray]) -> Network:
    """Leave off an activation that keeps the outputs' order, if the conditions only ask for that order.

    It stays if the counterexamples `found` are ties that the activation itself makes by saturating.
    """
    compares = all(region.condition.comparisons.all() for prop in properties for region in prop.regions)
    if not (compares and network.last.keeps_order):
        return network
    head, _ = network.split_activation()
    return head if all((prop.margin(x, evaluate(head, x)) <= 0).mean() > 0.5 for prop, x in found.items()) else network


def _target(
    network: Network,
    region: Region,
    counterexamples: np.ndarray,
    effort: float,
    rounding: Rounding,
    rng: np.random.Generator,
    budget: Budget,
) -> Target:
    """A wider margin is easier to prove but changes more, so it is kept below what most safe points already have."""
    falsifier = Falsifier(network, region, rng, budget, -np.inf)
    x = sample(region, affordable(network, int(2000 * effort) + 32), rng)
    margins = falsifier.margins(x)
    attacked, reached = falsifier.attack(effort)
    margins, lowest = margins[np.isfinite(margins)], min(reached.min(), margins.min())
    counterexamples = counterexamples[region.contains(counterexamples)].astype(np.float64)
    if len(counterexamples):  # they may lie in a narrow spike that this attack misses
        lowest = min(lowest, falsifier.margins(counterexamples[:256]).min())
    violated = bool(len(counterexamples)) or lowest <= 0

    safe = margins[margins > 0]
    margin = MARGIN_SHARE * (np.quantile(margins, 0.9) - lowest + max(0, -np.quantile(margins, 0.9)))
    if not violated:
        margin = min(margin, lowest)
    elif 2 * len(safe) > len(margins):
        margin = min(margin, 0.5 * np.quantile(safe, 0.1))
    noise = 32 * np.finfo(network.precision).eps * np.abs(evaluate(network, x) @ region.condition.on_outputs.T).max()
    weak = attacked[np.argsort(reached)[:32]]
    if violated:
        noise = max(noise, ROUNDING_ROOM * _rounding_error(network, region.condition, weak[:4], rounding))
    no_boxes = np.zeros((0, 2, network.inputs))
    least = float(max(noise, NARROWEST * margin, 1e-30))
    return Target(region, violated, float(max(margin, least)), counterexamples, weak, no_boxes, least)


@np.errstate(all="ignore")
def _rounding_error(network: Network, condition: Condition, x: np.ndarray, rounding: Rounding) -> float:
    """What a proof must allow for on the margin at these points, to first order."""
    values = network.trace(x)
    clauses = condition.clause_margins(x, values[-1]).argmin(axis=0)
    atoms = condition.deciding_atoms(x, values[-1])[clauses, np.arange(len(x))]
    parts = zip(network.gradients(values, condition.on_outputs[atoms]), rounding.errors(network, values), strict=True)
    total = np.sum([(np.abs(gradient) * error).sum(axis=1) for gradient, error in parts], axis=0)
    return float(np.nan_to_num(total, posinf=0).max())
