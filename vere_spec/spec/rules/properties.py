"""Each rule of a file as a property: its bad case is that the `if` is true and the claim is not."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from lark import Token, Tree

from vere_spec.files.reading import resolve
from vere_spec.spec.formula import TRUE, Bounds, Formula, Junction
from vere_spec.spec.narrowing import whole_regions
from vere_spec.spec.normal_form import NormalForm
from vere_spec.spec.property import Property
from vere_spec.spec.region import EmptyRegion, Region
from vere_spec.spec.relation import Relation
from vere_spec.spec.rules.conditions import RuleQuery
from vere_spec.spec.rules.declarations import Subject, declared
from vere_spec.spec.rules.names import Names, Rule
from vere_spec.spec.rules.syntax import Node, RuleFile, bare, place, spelled

MAX_STEADY_BOUNDS = 20_000_000
"""Points times inputs, in the file of a `steady` rule."""
_RELATIONS = ("ignores", "monotone", "matches")


def read_rules(path: Path, subject: Subject) -> list[Property]:
    inputs = _inputs(RuleFile.read(path), subject)
    file, lines = inputs.file, dict[str, int]()
    for statement in file.statements("rule"):
        if (name := bare(statement.children[0])) in lines:
            raise file.error(statement, f"line {lines[name]} has a rule named {name!r} already.")
        lines[name] = statement.meta.line
    if not lines:
        raise file.error(None, "has no rule. One reads `rule NAME: if CONDITION then CONDITION`.")
    properties = []
    for statement in file.statements("rule"):
        with file.blaming(statement):
            properties.append(_property(copy.copy(inputs), statement))
    return [replace(properties[0], notices=(*inputs.names.notices, *properties[0].notices)), *properties[1:]]


def read_ranges(path: Path, subject: Subject) -> tuple[Region, ...]:
    """The inputs that the file declares, whatever its rules."""
    return _regions(_inputs(RuleFile.read(path), subject))


def by_point(properties: Sequence[Property]) -> list[Property]:
    """With a property for each point of a `steady` rule in its place, so that each gets a verdict."""

    def parts(prop: Property) -> Iterator[Property]:
        assert isinstance(prop.formula, Junction)
        groups = groupby(prop.regions, lambda region: region.point)
        for (_, regions), formula in zip(groups, prop.formula.parts, strict=True):
            yield replace(prop, regions=tuple(regions), formula=formula)

    return [part for prop in properties for part in (parts(prop) if prop.rule and prop.rule.decisions else [prop])]


def _inputs(file: RuleFile, subject: Subject) -> RuleQuery:
    return RuleQuery(file, subject, *declared(file, subject))


def _regions(query: RuleQuery) -> tuple[Region, ...]:
    return whole_regions(NormalForm(query).regions(), query.names.whole, query.source.path)


def _property(query: RuleQuery, statement: Node) -> Property:
    file, (title, premise, claim) = query.file, statement.children
    kind, name = "" if isinstance(claim, Token) else claim.data, bare(title)
    text = file.text(title, statement)[len(file.text(title, title)) :].removeprefix(" ")[1:].strip()
    rule = Rule(text, statement.meta.line, query.names)
    where = query.stating(query.condition(premise, True) if premise else TRUE)
    if where.names_an_output and kind in (*_RELATIONS, "steady"):
        raise file.error(premise, "the `if` of this kind of rule can only speak of inputs.")
    prop = Property(file.source.path, name, query.inputs, query.outputs, (), where.written, rule=rule)
    if kind == "steady":
        return _steady(where, claim, prop, rule, premise is not None)
    try:
        form = NormalForm(where)
        regions = whole_regions(form.regions(), query.names.whole, prop.path)
    except EmptyRegion as error:
        raise EmptyRegion(f"{error} No input meets the condition of the rule {name!r}.") from None
    has_branches = isinstance(premise, Tree) and any(premise.find_data("any"))  # and not only those of a `!=`
    prop = replace(prop, notices=form.notices() if has_branches else ())
    if kind in _RELATIONS:
        return replace(prop, regions=regions, relation=_relation(query, claim, regions))
    bad = where.stating(where.condition(claim, False))
    if not bad.names_an_output:
        raise file.error(claim, "this says nothing of the outputs or the decision, so it tests nothing.")
    try:
        return replace(prop, regions=_regions(bad), formula=bad.written, query=bad if bad.has_strict_outputs else None)
    except EmptyRegion:
        raise file.error(claim, "this is true whatever the model does, so it tests nothing.", EmptyRegion) from None


def _relation(query: RuleQuery, claim: Node, regions: Sequence[Region]) -> Relation:
    file, names, (subject, verb, target, within) = query.file, query.names, claim.children
    kind: Any = verb.type.lower()
    tolerance = _distance(file, within) if within else Fraction(0)
    decision, outputs = None, tuple(range(query.outputs))
    if subject.type == "DECISION":
        decision, outputs = names.decision, ()
        if claim.data == "monotone":
            example = f"{spelled(names.outputs[-1])} {kind} with {target.children[0]}"
            raise file.error(subject, f"only an output can rise or fall. Name it, as in: {example}")
        if within:
            raise file.error(within, "two decisions are equal or not. `within` is for outputs.")
    elif subject.type == "NAME":
        if (output := query.variable(subject)) >= 0:
            raise file.error(subject, f"{bare(subject)!r} is an input, but an output or `decision` is needed here.")
        outputs = (~output,)
    if kind == "matches":
        return Relation(kind, (), outputs, decision, tolerance, resolve(file.path(target)))
    varied = _varied(query, target, claim.data == "monotone")
    lower, upper = np.array([(region.lower[varied], region.upper[varied]) for region in regions]).swapaxes(0, 1)
    if (lower.min(axis=0) == upper.max(axis=0)).all():
        raise file.error(target, f"{file.text(target, target)} has only one value here, so the rule tests nothing.")
    return Relation(kind, tuple(varied), outputs, decision, tolerance)


def _varied(query: RuleQuery, target: Node, is_monotone: bool) -> list[int]:
    """A flag cannot change by itself, so it stands for its one-hot group."""
    file, names, inputs = query.file, query.names, []
    for token in target.children:
        if (variable := query.variable(token)) < 0:
            raise file.error(token, f"{bare(token)!r} is an output, but an input is needed here.")
        inputs.append(variable)
    groups = [group.tolist() for group in names.groups if np.isin(inputs, group).any()]
    if is_monotone and groups and sorted(inputs) != sorted(groups[0]):
        flags = ", ".join(spelled(names.inputs[flag]) for flag in groups[0])
        raise file.error(target, f"list all the flags of this one-hot group, from lowest to highest: {flags}")
    if is_monotone and not groups and len(inputs) > 1:
        raise file.error(target, "give each of these inputs a rule of its own.")
    return list(dict.fromkeys([*inputs, *(flag for group in groups for flag in group)]))


def _distance(file: RuleFile, node: Node) -> Fraction:
    if (distance := file.number(node)) < 0:
        raise file.error(node, "a distance cannot be negative.")
    return distance


def _steady(where: RuleQuery, claim: Node, prop: Property, rule: Rule, has_premise: bool) -> Property:
    """One branch for each point: a box round it, where the decision is not the model's own at the point."""
    file, (_, within, target) = where.file, claim.children
    radius, (x, decisions) = _distance(file, within), where.subject.classify(file.path(target), where.names)
    if 0 < radius < 1 and np.isin(np.flatnonzero(np.less(*where.names.box)), where.names.whole).all():
        cause = "no whole input can move by less than 1, and there is no other, so the rule tests nothing."
        raise file.error(within, f"{cause} Declare the inputs `real`, or allow 1.")
    if x.size > MAX_STEADY_BOUNDS:
        raise file.error(target, f"this has more than the limit of {MAX_STEADY_BOUNDS:,} numbers. Split it up.")
    changes, regions, branches = cache(lambda kept: where.deciding([kept], False)), list[Region](), list[Formula]()
    for row, box in enumerate(_boxes(x, radius, where.names, place(claim))):
        _check_reach(where, box, target, row)
        bad = where.stating(box, changes(int(decisions[row])))
        try:
            regions += (replace(region, point=row) for region in _regions(bad))
        except EmptyRegion:
            if has_premise:
                continue
            raise file.error(target, f"no input of the declared kind lies that near x[{row}].", EmptyRegion) from None
        branches.append(bad.written)
    if not regions:
        raise file.error(
            claim, f"no input near these points meets the condition of the rule {prop.name!r}.", EmptyRegion
        )
    rule = replace(rule, decisions=tuple(decisions.tolist()))
    return replace(prop, regions=tuple(regions), formula=Junction(False, tuple(branches)), rule=rule)


def _boxes(x: np.ndarray, radius: Fraction, names: Names, at: int) -> Iterator[Bounds]:
    """The exact bounds round each point. Images have few distinct values, and each is worked out once."""
    values, codes = np.unique(x, return_inverse=True)
    limits = np.array([[Fraction(value) + sign * radius for value in values.tolist()] for sign in (-1, 1)], object)
    nearest, inputs = limits.astype(float), len(names.inputs)
    index, is_upper = np.tile(np.arange(inputs, dtype=np.int32), 2), np.repeat([False, True], inputs)
    strict, places = np.zeros(2 * inputs, bool), np.full(2 * inputs, at, np.int32)
    for row in codes.reshape(x.shape):
        yield Bounds(index, is_upper, strict, nearest[:, row].ravel(), places, limits[:, row].ravel())


def _check_reach(where: RuleQuery, box: Bounds, target: Node, row: int) -> None:
    (lower, upper), (least, most) = box.box(where.inputs), where.names.box
    for index in np.flatnonzero((lower > most) | (upper < least))[:1].tolist():
        name, value = where.names.inputs[index], (lower[index] + upper[index]) / 2
        raise where.file.error(
            target,
            f"x[{row}] has {name} = {value:.7g}, too far outside {least[index]:.7g}..{most[index]:.7g}. "
            "Check the points' units, or widen the range with an `input` line.",
        )
