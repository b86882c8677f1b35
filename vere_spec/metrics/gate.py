"""Tests a changed model against the limits on behaviour, with confidence, in the worst class, output and part."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from vere_spec.metrics.baseline import LEAST_CLASS, Baseline, Group
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.confidence import WEAK_Z, Z, lower_bound, upper_bound
from vere_spec.metrics.domain import MANY_ROWS, Part, Points
from vere_spec.metrics.reading import Rule, decide
from vere_spec.network.model import Model
from vere_spec.search.pairs import Pair
from vere_spec.spec.property import Property

NEAR_POINTS = 20_000
SECOND_SAMPLE = 4
"""How many times larger the second sample is, when the first meets a limit but not with confidence."""
ZERO_STANDS_FOR = 0.05
"""No sample can show that nothing changes. A limit of zero asks for no change in the sample, and for this bound."""
GIVE_DATA = "Pass --data with some real rows, or --domain with the inputs' ranges"
OPTIONS = {
    "agreement": "--min-agreement",
    "class": "--min-class-agreement",
    "deviation": "--max-deviation",
    "accuracy": "--max-accuracy-loss",
}


@dataclass(frozen=True)
class Figure:
    """The measurement for one limit: a percentage of decisions kept, a deviation, or the points of accuracy lost."""

    kind: Literal["agreement", "class", "deviation", "accuracy"]
    rule: Rule | None
    index: int | None
    """The class or the output."""
    part: str
    """The part of the domain; empty if it has only one."""
    samples: int
    value: float
    bound: float
    """What is compared with the limit: usually the value's one-sided 95% confidence bound."""
    limit: float
    output: str = ""
    """The name of the output tensor, if it is one that no property names."""
    name: str = ""
    """What a rule file calls the class or the output."""

    @property
    def called(self) -> str:
        return self.name or f"{'Y_' * (self.kind == 'deviation')}{self.index}"

    @property
    def is_floor(self) -> bool:
        return self.kind in ("agreement", "class")

    def meets(self, value: float) -> bool:
        return round(value - self.limit, 9) >= 0 if self.is_floor else value <= self.limit + 1e-12

    @property
    def met(self) -> bool:
        return self.meets(self.bound)

    @property
    def used(self) -> float:
        """The share of its allowance that the bound uses."""
        lost, allowed = (100 - self.bound, 100 - self.limit) if self.is_floor else (self.bound, self.limit)
        return lost / max(allowed, 1e-9)

    @property
    def subject(self) -> str:
        by = f" ({self.rule})" * bool(self.rule) + f" of {self.output!r}" * bool(self.output)
        return {
            "agreement": f"agreement{by}",
            "class": f"agreement{by} on class {self.called}",
            "deviation": f"the deviation of {self.called}",
            "accuracy": "the loss of accuracy",
        }[self.kind]

    def text(self, value: float) -> str:
        return f"{value:.2f}%" if self.is_floor else f"{value:.3g}" + " points" * (self.kind == "accuracy")


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two models' outputs on one part of the domain."""

    part: Part
    before: np.ndarray
    after: np.ndarray
    margins: np.ndarray
    """[points]: the original's margins, at most zero where it violates and infinite outside the regions."""

    @classmethod
    def of(cls, old: Model, new: Model, properties: Sequence[Property], part: Part) -> Comparison:
        before = old(part.x)
        after = before if new is old else new(part.x)
        return cls(part, before, after, joint_margins(old, properties, part.x, before))


def joint_margins(model: Model, properties: Sequence[Property], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[points]: at most zero where the model's outputs `y` have to change, and infinite outside the regions."""
    return np.min([np.full(len(x), np.inf), *(_margins(model, prop, x, y) for prop in properties)], axis=0)


def _margins(model: Model, prop: Property, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of two runs that disagree either may change, so neither has to, unless the other model decides otherwise."""
    if not (relation := prop.relation):
        return prop.margin(x, y)
    is_right = np.ones(len(x), bool)
    if relation.other and (relation.decision or len(relation.outputs) == y.shape[1]):
        other, stated = Pair.of(model, prop).second, relation.decision or (prop.rule and prop.rule.names.decision)
        rule, theirs = stated or ("argmax" if y.shape[1] > 1 else "sign"), other(x)
        is_right = decide(y, rule, model.sign_threshold) == decide(theirs, rule, other.sign_threshold)
        is_right |= np.abs(y - theirs).max(axis=1) < float(relation.tolerance)
    return np.where(prop.contains(x), is_right, np.inf)


class _Estimate(NamedTuple):
    group: Group
    part: str
    value: float
    bound: float
    best: float
    """For a rare class the value's lower confidence bound; otherwise the value."""

    def figure(self) -> Figure:
        group, numbers = self.group, (self.value, self.bound, self.group.allowed)
        place = group.rule, group.index, self.part, len(group.points)
        if not group.rule:
            return Figure("deviation", *place, *numbers)
        value, bound, limit = (100 - 100 * number for number in numbers)
        return Figure("agreement" if group.index is None else "class", *place, value, bound, limit)


Compare = Callable[[Part], Comparison]
_Estimates = dict[tuple[Rule | None, int | None], _Estimate]


def worst_figures(
    behaviour: Behaviour, parts: Sequence[Comparison], compare: Compare, near_points: int, rng: np.random.Generator
) -> tuple[Figure, ...]:
    """The worst agreement and the worst class for each rule, and the worst deviation even if it has no limit.

    If `parts` are too small to decide, `compare` runs both models on more points: `near_points` of them for a file.
    """
    if not behaviour.reading.values:
        unlimited = replace(behaviour.limits, deviation=math.inf)
        behaviour = Behaviour(behaviour.domain, replace(behaviour.reading, values=True), unlimited)
    if isinstance(behaviour.domain, Points):
        estimates = _on_rows(behaviour, parts[0], compare, near_points, rng)
    else:
        estimates = _on_drawn_points(behaviour, parts, compare, rng)
    worst: dict[tuple[str, Rule | None], Figure] = {}
    for estimate in sorted(estimates, key=lambda found: (found.bound > found.group.allowed, found.value)):
        figure = estimate.figure()
        worst[figure.kind, figure.rule] = figure
    return tuple(sorted(worst.values(), key=lambda figure: (not figure.rule, figure.rule, figure.kind)))


def _estimates(behaviour: Behaviour, seen: Comparison, least: int, z: float = Z) -> _Estimates:
    parts, rows = np.where(seen.margins > 0, seen.part.number, -1), seen.part.rows
    baseline = Baseline(behaviour, seen.before, parts, least)
    found = {}
    for group, losses in zip(baseline.groups, baseline.losses(seen.after), strict=True):
        value = group.figure(float(losses.mean()))
        best = lower_bound(losses) if group.is_rare else value
        bound = group.figure(upper_bound(losses, None if rows is None else rows[group.points], z))
        if group.is_rare and rows is None:
            bound = best
        if not group.allowed and bound <= ZERO_STANDS_FOR:
            bound = value
        found[group.rule, group.index] = _Estimate(group, seen.part.name, value, bound, best)
    return found


def _on_drawn_points(
    behaviour: Behaviour, parts: Sequence[Comparison], compare: Compare, rng: np.random.Generator
) -> list[_Estimate]:
    """If every value meets its limit but some confidence bound does not, a larger sample decides."""
    found = [_estimates(behaviour, part, LEAST_CLASS) for part in parts]
    missed = [(i, key, e) for i, each in enumerate(found) for key, e in each.items() if e.bound > e.group.allowed]
    if missed and all(estimate.value <= estimate.group.allowed for *_, estimate in missed):
        larger = behaviour.domain.held_out(SECOND_SAMPLE * sum(len(part.before) for part in parts), rng)
        again = cache(lambda i: _estimates(behaviour, compare(larger[i]), LEAST_CLASS))
        for i, key, estimate in missed:
            found[i][key] = again(i).get(key, estimate)
    return [estimate for each in found for estimate in each.values()]


def _on_rows(
    behaviour: Behaviour, rows: Comparison, compare: Compare, count: int, rng: np.random.Generator
) -> list[_Estimate]:
    """If the rows may meet a limit but are too few for confidence, `count` points sampled near them decide.

    A file often has many classes with few rows each, so rare classes need only 80% confidence. A class with no row is
    measured on points further out. Those are a guess, so their loss counts twice.
    """
    points = behaviour.domain
    assert isinstance(points, Points)

    def on(part: Part, least: int = 1, z: float = Z) -> _Estimates:
        return _estimates(behaviour, compare(part), least, z)

    found = _estimates(behaviour, rows, 1)
    overall = cache(lambda: on(points.near_held_out(rng.permutation(len(rows.before)), count, rng)))
    for key, own in found.items():
        group = own.group
        if own.best <= group.allowed < own.bound:
            if group.rule and group.index is not None:
                z = WEAK_Z if group.is_rare else Z
                near = on(points.near_held_out(group.points, max(200, count // 10), rng), z=z)
            else:
                near = overall()
            if key in near:
                found[key] = own._replace(bound=min(own.bound, max(own.best, near[key].bound)))
    row_count, outputs = rows.before.shape
    possible_groups = len(behaviour.rules) * (1 + max(2, outputs)) + outputs
    if row_count < MANY_ROWS and behaviour.rules and len(found) < possible_groups:
        guessed = on(points.around_all(count, rng), LEAST_CLASS)
        found = {key: each._replace(bound=min(1.0, 2 * each.bound)) for key, each in guessed.items()} | found
    return list(found.values())


def shortfall(figures: Sequence[Figure], behaviour: Behaviour) -> str:
    """A message on the limit that is missed most clearly and on what to try next; empty if none is missed."""
    if not (missed := [figure for figure in figures if not figure.met]):
        return ""
    figure = max(missed, key=lambda each: (not each.meets(each.value), each.kind == "accuracy", each.used))
    domain = behaviour.domain
    where = " on a guess at the inputs" * domain.is_guess + f" ({figure.part})" * bool(figure.part)
    found = f"{figure.subject} is {figure.text(figure.value)}{where}"
    limit = f"{'under' if figure.is_floor else 'over'} {OPTIONS[figure.kind]} {figure.limit:g}"
    if figure.kind == "accuracy":
        return f"{found}, {limit}. The property may contradict the labels; if it is right, loosen the limit."
    if not figure.meets(figure.value):
        return f"{found}, {limit}. {ways_on(behaviour) or 'Loosen the limit if that loss is acceptable.'}"
    doubt = f"{found}, but in a sample of {figure.samples:,} it may be {figure.text(figure.bound)}, {limit}."
    if isinstance(domain, Points):
        times = ((figure.bound - figure.value) / max(abs(figure.limit - figure.value), 1e-9)) ** 2
        doubt += f" About {float(f'{min(times + 0.5, 100) * domain.distinct:.2g}'):,.0f} rows would tell."
    return f"{doubt} {ways_on(behaviour)}".strip()


def ways_on(behaviour: Behaviour) -> str:
    """Advice on the options that would replace a guess, which may be stricter than needed; empty if there is none."""
    reading, ways = behaviour.reading, [f"{GIVE_DATA}."] * behaviour.domain.is_guess
    if len(reading.rules) + reading.values > 1 and reading.source != "--decision":
        kinds = " and ".join([*reading.rules, *["the values"] * reading.values])
        ways.append(f"Say with --decision how the outputs are used; without it, {kinds} must be kept.")
    return " ".join(ways)
