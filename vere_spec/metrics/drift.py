"""RSR, generalization, drawdown and agreement, each with its sample count."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.confidence import Share
from vere_spec.metrics.domain import Part
from vere_spec.metrics.gate import NEAR_POINTS, Comparison, Figure, joint_margins, shortfall, worst_figures
from vere_spec.metrics.reading import Rule, class_numbers
from vere_spec.network.model import Model
from vere_spec.network.runtime import Runtime
from vere_spec.search.collect import collect, fingerprints
from vere_spec.search.falsifier import affordable
from vere_spec.search.pairs import as_plain
from vere_spec.spec.property import Property
from vere_spec.spec.sampling import sample_regions

DOMAIN_SAMPLES = 50_000
DRAWDOWN_SAMPLES = 5_000
TRIAL_DIVISOR = 100
NUMBERED_LABELS = 1000
"""A label below this is its own class's number. Any other gets one from here on."""
MEASURING_PASSES = 8
"""All metrics together take about as long as this many passes of one model over the domain's sample."""


@dataclass(frozen=True)
class Agreement:
    """How many decisions are unchanged."""

    rule: Rule
    overall: Share
    minority: Share
    """Where the original's decision is not its commonest one."""
    outside: Share
    """Outside the repaired regions. If they cover the domain: where the original was safe."""
    inside: Share


@dataclass(frozen=True)
class Drift:
    """What a repair changed on the domain."""

    domain: str
    guessed: bool
    """Whether the domain, and so every figure here, is a guess."""
    decision_from: str
    """The evidence for how the outputs are used."""
    agreements: tuple[Agreement, ...]
    deviation: float | None
    """The worst output's root mean square change over its own standard deviation, where the original was safe."""
    deviation_samples: int
    accuracy_before: Share | None
    accuracy_after: Share | None
    figures: tuple[Figure, ...]
    """The worst figure for each limit."""
    shortfall: str
    """Which limit is missed, or why the domain cannot show that they are met; empty if all are met."""

    @property
    def worst(self) -> Agreement | None:
        return min(self.agreements, key=lambda agreement: agreement.overall.percent or 0, default=None)

    @property
    def best(self) -> Agreement | None:
        return max(self.agreements, key=lambda agreement: agreement.overall.percent or 0, default=None)


@dataclass(frozen=True)
class Safety:
    """What a repair changed inside the properties' regions."""

    rsr: Share
    generalization: Share
    drawdown: Share


def domain_samples(guessed: bool) -> int:
    """How many points the gate draws for a model that is cheap to run. A guess has several parts."""
    return DOMAIN_SAMPLES * (3 if guessed else 1)


def _drift_samples(model: Model, guessed: bool) -> int:
    return affordable(model.function, domain_samples(guessed), least=1000)


def measuring_seconds(model: Model) -> float:
    """Estimate how long it takes to measure a changed model, by timing a small sample under the current load."""
    started = time.monotonic()
    model(np.zeros((_drift_samples(model, guessed=False) // TRIAL_DIVISOR, model.runtime.inputs)))
    return MEASURING_PASSES * TRIAL_DIVISOR * (time.monotonic() - started)


def measure_drift(
    original: Model, repaired: Model, properties: Sequence[Property], behaviour: Behaviour, seed: int, lack: str
) -> Drift:
    """`properties` are the repaired ones, and `lack` is their `lack_of_evidence`. The points are drawn afresh."""
    rng = np.random.default_rng([seed, 2025])
    count = _drift_samples(original, behaviour.domain.is_guess)
    compare = partial(Comparison.of, original, repaired, properties)
    parts = list(map(compare, behaviour.domain.held_out(count, rng)))
    figures = worst_figures(behaviour, parts, compare, affordable(original.function, NEAR_POINTS, least=1000), rng)
    before, after, margins = map(np.concatenate, zip(*((p.before, p.after, p.margins) for p in parts), strict=True))
    regions = [region for prop in properties for region in prop.regions]
    inner = sample_regions(regions, count // 10, rng) if regions else parts[0].part.x[:0]
    inner_outputs = original(inner), repaired(inner)
    outside = np.isposinf(margins) if np.isposinf(margins).mean() >= 0.01 else margins > 0

    agreements = []
    for rule in behaviour.rules:
        decisions = behaviour.decide(before, rule)
        kept = (decisions == behaviour.decide(after, rule)) & np.isfinite(after).all(axis=1)
        minority = decisions != np.bincount(decisions).argmax()
        inside = np.equal(*(behaviour.decide(y, rule) for y in inner_outputs))
        agreements.append(Agreement(rule, *map(Share.of, (kept, kept[minority], kept[outside], inside))))
    figures = tuple(_named(_in_file(figure, original.runtime), properties) for figure in figures)
    deviation = next((figure for figure in figures if figure.kind == "deviation"), None)
    was, now, accuracy = _accuracy(parts[0], behaviour)
    figures += accuracy
    for name, other in behaviour.others:
        figures += tuple(_other_figures(original, repaired, properties, name, other, rng))
    same = original.stored.proto == repaired.stored.proto
    return Drift(
        behaviour.domain.description,
        behaviour.domain.is_guess,
        behaviour.reading.source,
        tuple(agreements),
        deviation.value if deviation else None,
        deviation.samples if deviation else 0,
        was,
        now,
        figures,
        "" if same else lack or shortfall(figures, behaviour),
    )


def _in_file(figure: Figure, runtime: Runtime) -> Figure:
    """With an output's number among all those of the file, of which `runtime` may give only some."""
    numbers = [i for port in runtime.complete.output_ports if port.name in runtime.output_names for i in port.indices]
    return replace(figure, index=int(numbers[figure.index or 0])) if figure.kind == "deviation" else figure


def _named(figure: Figure, properties: Sequence[Property]) -> Figure:
    names = next((prop.rule.names for prop in properties if prop.rule), None)
    if names is None or figure.index is None:
        return figure
    if figure.kind == "deviation":
        return replace(figure, name=names.outputs[figure.index])
    has_all_outputs = properties[0].outputs == len(names.outputs)
    return replace(figure, name=names.classes[figure.index]) if has_all_outputs else figure


def _other_figures(
    original: Model,
    repaired: Model,
    properties: Sequence[Property],
    name: str,
    behaviour: Behaviour,
    rng: np.random.Generator,
) -> Iterator[Figure]:
    """Of one more output of the file, at the points where the original is safe."""
    old, new, is_label = original.runtime, repaired.runtime, name in original.runtime.labels
    functions: list[Callable[[np.ndarray], np.ndarray]]
    if is_label:
        numbers: dict[object, int] = {}
        names = name, new.labels[old.labels.index(name)]
        functions = [partial(_class_numbers, *each, numbers) for each in zip((old, new), names, strict=True)]
    else:
        old = old.only([name])
        functions = [old, new.only(new.names_like(old))]

    def compare(part: Part) -> Comparison:
        before, after = (function(part.x) for function in functions)
        return Comparison(part, before, after, joint_margins(original, properties, part.x, original(part.x)))

    count = affordable(old, NEAR_POINTS, least=1000)
    parts = list(map(compare, behaviour.domain.held_out(count * (3 if behaviour.domain.is_guess else 1), rng)))
    for figure in (*worst_figures(behaviour, parts, compare, count, rng), *_accuracy(parts[0], behaviour)[2]):
        if figure.rule or not is_label:
            yield replace(_in_file(figure, old), output=name)


def _class_numbers(runtime: Runtime, name: str, numbers: dict[object, int], x: np.ndarray) -> np.ndarray:
    """[points, 1]: a label output as one number, or NaN where the run fails. `numbers` has those given so far."""

    def number(label: tuple[int | str, ...]) -> float:
        if len(label) == 1 and label[0] in range(NUMBERED_LABELS):
            return float(label[0])
        return numbers.setdefault(label, NUMBERED_LABELS + len(numbers)) if label else np.nan

    return np.array([number(runtime.label(name, point)) for point in x]).reshape(-1, 1)


def _accuracy(seen: Comparison, behaviour: Behaviour) -> tuple[Share | None, Share | None, tuple[Figure, ...]]:
    """The accuracy before and after, by the rule that fits the labels best. Rows that had to change count too."""
    classes = class_numbers(seen.part.labels, seen.before.shape[1])
    if classes is None or not behaviour.rules:
        return None, None, ()
    rule = max(behaviour.rules, key=lambda rule: (behaviour.decide(seen.before, rule) == classes).sum())
    was, now = ((behaviour.decide(y, rule) == classes) & np.isfinite(y).all(axis=1) for y in (seen.before, seen.after))
    lost = 100 * float(was.mean() - now.mean())
    figure = Figure("accuracy", rule, None, "", len(was), lost, lost, behaviour.limits.accuracy_loss)
    return Share.of(was), Share.of(now), (figure,)


def measure_safety(
    original: Model,
    repaired: Model,
    properties: Sequence[Property],
    counterexamples: dict[Property, np.ndarray],
    count: int,
    rng: np.random.Generator,
    budget: Budget,
    witnesses: dict[Property, np.ndarray],
) -> Safety:
    """`counterexamples` are the repair's own; `witnesses` only seed the search for fresh ones.

    For a rule over two runs, each point is a pair.
    """
    plain = cache(as_plain)

    def is_safe(model: Model, prop: Property, x: np.ndarray) -> np.ndarray:
        model, stated = plain(model, prop)
        margins = stated.margin(x, model(x))
        return margins >= 0 if prop.relation else margins > 0  # two runs may be equal

    fixed, generalized, broken = [np.zeros(0, bool)], [np.zeros(0, bool)], []
    for prop, own in counterexamples.items():
        fixed.append(is_safe(repaired, prop, own))
    for prop, known in (witnesses | counterexamples).items():
        fresh = collect(*plain(original, prop), count, rng, budget, known[:64])
        fresh = fresh[~np.isin(fingerprints(fresh), fingerprints(counterexamples.get(prop, known[:0])))]
        generalized.append(is_safe(repaired, prop, fresh))
    for prop in properties:
        regions = plain(original, prop)[1].regions
        x = sample_regions(regions, affordable(original.function, DRAWDOWN_SAMPLES, least=200), rng)
        broken.append(Share.of(~is_safe(repaired, prop, x[is_safe(original, prop, x)])))
    percents = [share.percent for share in broken if share.percent is not None]
    drawdown = Share(float(np.mean(percents)) if percents else None, sum(share.samples for share in broken))
    return Safety(Share.of(np.concatenate(fixed)), Share.of(np.concatenate(generalized)), drawdown)
