"""Writes a rule's bad case as VNN-LIB: 1.0 for one run, and 2.0 for two.

It keeps to the shapes that other tools read: plain bounds, and each `or` as one of `and`s, with exact decimal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from vere_spec.spec.declaration import INTEGER_TYPES, DeclaredNetwork, Tensor
from vere_spec.spec.discrete import sums_to_one
from vere_spec.spec.formula import Atom, Bounds, Formula, Junction, join
from vere_spec.spec.limits import MAX_BRANCHES
from vere_spec.spec.pairing import paired, second_inputs
from vere_spec.spec.property import Property

MOST_VALUES = 1000
"""VNN-LIB has no whole numbers in a tensor of reals, so each of an input's values is listed, up to this many."""


class Unstatable(Exception):
    """The standard has no way to say it."""


class Variable(NamedTuple):
    text: str
    is_integer: bool = False


@dataclass(frozen=True)
class Written:
    text: str
    relaxed: tuple[str, ...]
    """The whole inputs that have too many values to list, and are real in the text."""


def of_one_run(prop: Property, integers: np.ndarray) -> Written:
    """`integers` are the inputs that the model itself takes as such."""
    assert prop.rule
    names = prop.rule.names
    x, y = (
        [Variable(f"{letter}_{i}") for i in range(size)] for letter, size in (("X", prop.inputs), ("Y", prop.outputs))
    )
    lines = [
        f"(declare-const {variable.text} Real)" + f"  ; {name}" * (name != variable.text)
        for variable, name in zip(x + y, names.inputs + names.outputs, strict=True)
    ]
    return _Writer(x, y).written(prop, prop, lines, names.groups, names.inputs, set(integers.tolist()))


def of_two_runs(prop: Property, networks: Sequence[DeclaredNetwork], thresholds: Sequence[float]) -> Written:
    """`thresholds` says where each network's `sign` changes."""
    assert prop.rule and prop.relation
    names, varied, places = prop.rule.names, prop.relation.varied, second_inputs(prop.relation, prop.inputs)
    first, second, *outputs = (_elements(getattr(each, side)) for side in ("inputs", "outputs") for each in networks)
    x = [*first, *(second[index] for index in varied)]
    lines = ["(vnnlib-version <2.0>)", *chain.from_iterable(map(_declaration, networks))]
    for variables, called in ((first, names.inputs * names.names_inputs), (outputs[0], names.outputs)):
        lines += (f"; {variable.text} is {name}" for variable, name in zip(variables, called, strict=False))
    lines += (f"(assert (== {first[i].text} {second[i].text}))" for i in range(prop.inputs) if i not in varied)
    if any(one.is_integer != other.is_integer for one, other in zip(first, second, strict=True)):
        raise Unstatable("it equates an integer input of one model with a real one of the other")
    groups = [*names.groups, *(places[group] for group in names.groups if group[0] in varied)]
    called, integers = (*names.inputs, *(names.inputs[i] for i in varied)), {i for i, v in enumerate(x) if v.is_integer}
    writer = _Writer(x, [*outputs[0], *outputs[1]])
    return writer.written(prop, paired(prop, thresholds, 0.0), lines, groups, called, integers)


def _elements(tensors: Sequence[Tensor]) -> list[Variable]:
    return [Variable(t.element(i), t.element_type in INTEGER_TYPES) for t in tensors for i in range(t.size)]


def _declaration(network: DeclaredNetwork) -> Iterator[str]:
    yield f"(declare-network {network.name}" + f" (equal-to {network.equal_to})" * bool(network.equal_to)
    for role, tensors in (("input", network.inputs), ("output", network.outputs)):
        for tensor in tensors:
            yield f"  (declare-{role} {tensor.name} {tensor.element_type} [{','.join(map(str, tensor.shape))}])"
    yield ")"


@dataclass(frozen=True)
class _Writer:
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]

    def written(
        self,
        origin: Property,
        prop: Property,
        declarations: list[str],
        groups: Sequence[np.ndarray],
        names: Sequence[str],
        integers: set[int],
    ) -> Written:
        """`prop` is the plain property that the rule `origin` comes to."""
        assert origin.rule
        lines = [f"; The bad case of the rule {origin.name}: {origin.rule.text}", "", *declarations, ""]
        formula, sums = join(True, [prop.formula]), {atom for group in groups for atom in sums_to_one(group.tolist())}
        for part in dict.fromkeys(formula.parts if isinstance(formula, Junction) and formula.is_and else [formula]):
            lines += () if part in sums else self._asserts(part)

        lower = np.min([region.lower for region in prop.regions], axis=0)
        upper = np.max([region.upper for region in prop.regions], axis=0)
        choices, relaxed = [], []
        for group in groups:
            patterns = (each for each in np.eye(len(group)) if ((lower[group] <= each) & (each <= upper[group])).all())
            choices.append([dict(zip(group.tolist(), each.tolist(), strict=True)) for each in patterns])
        for index in sorted({*prop.regions[0].whole.tolist()} - {flag for group in groups for flag in group.tolist()}):
            if upper[index] - lower[index] < MOST_VALUES:
                choices.append([{index: value} for value in np.arange(lower[index], upper[index] + 1).tolist()])
            elif index not in integers:
                relaxed.append(names[index])
        for points in choices:
            lines += ["", f"; The values of {', '.join(names[index] for index in points[0])}"]
            lines += self._either([self._point(point) for point in points])
        return Written("\n".join(lines) + "\n", tuple(dict.fromkeys(relaxed)))

    def _asserts(self, formula: Formula) -> list[str]:
        branches = (join(True, parts) for parts in _branches(formula))
        return self._either([found for branch in branches if (found := self._comparisons(branch)) is not None])

    def _either(self, branches: list[list[str]]) -> list[str]:
        if len(branches) == 1 or not all(branches):
            return [f"(assert {comparison})" for comparison in min(branches, key=len)]
        return ["(assert (or", *(f"  (and {' '.join(branch)})" for branch in branches), "))"]

    def _point(self, values: dict[int, float]) -> list[str]:
        return [self._bound(i, side, Fraction(value), False) for i, value in values.items() for side in (False, True)]

    def _comparisons(self, branch: Formula) -> list[str] | None:
        """Those of an `and`, with only the tightest bounds; None if the bounds leave no point."""
        found = []
        for part in branch.parts if isinstance(branch, Junction) else [branch]:
            if not isinstance(part, Bounds):
                assert isinstance(part, Atom)
                found.append(self._atom(part))
                continue
            for index, interval in part.intervals(np.isin(np.arange(len(self.inputs)), part.index)).items():
                if interval.empty:
                    return None
                ends = (False, interval.lower, interval.open_lower), (True, interval.upper, interval.open_upper)
                found += (
                    self._bound(index, up, Fraction(end), strict) for up, end, strict in ends if math.isfinite(end)
                )
        return found

    def _bound(self, index: int, is_upper: bool, limit: Fraction, strict: bool) -> str:
        sign = Fraction(1 if is_upper else -1)
        return self._atom(Atom(((index, sign),), (), -sign * limit, strict))

    def _atom(self, atom: Atom) -> str:
        """With positive factors on both sides, scaled so that each number has a last decimal digit."""
        terms = [(self.inputs[i], a) for i, a in atom.inputs] + [(self.outputs[j], a) for j, a in atom.outputs]
        if len(kinds := {variable.is_integer for variable, _ in terms}) > 1:
            raise Unstatable("it compares an integer input with a real number, and VNN-LIB 2.0 has no cast")
        is_integer, scale = kinds.pop(), math.lcm(atom.offset.denominator, *(a.denominator for _, a in terms))
        scale //= 1 if is_integer else math.gcd(scale, 10 ** scale.bit_length())
        sign = 1 if any(factor > 0 for _, factor in terms) else -1
        left, right = (
            [_times(side * sign * scale * a, variable) for variable, a in terms if side * sign * a > 0]
            for side in (1, -1)
        )
        if atom.offset or not right:
            right.append(_decimal(-sign * scale * atom.offset, is_integer))
        sides = (parts[0] if len(parts) == 1 else f"(+ {' '.join(parts)})" for parts in (left, right))
        return f"({'<' if sign > 0 else '>'}{'' if atom.strict else '='} {' '.join(sides)})"


def _branches(formula: Formula) -> list[tuple[Formula, ...]]:
    """The disjunctive normal form."""
    if not isinstance(formula, Junction):
        return [(formula,)]
    choices = list(map(_branches, formula.parts))
    if not formula.is_and:
        return list(chain.from_iterable(choices))
    if math.prod(map(len, choices)) > MAX_BRANCHES:
        raise Unstatable(f"multiplied out, it has more than {MAX_BRANCHES:,} branches")
    return [tuple(chain.from_iterable(choice)) for choice in product(*choices)]


def _times(factor: Fraction, variable: Variable) -> str:
    return variable.text if factor == 1 else f"(* {_decimal(factor, variable.is_integer)} {variable.text})"


def _decimal(number: Fraction, is_integer: bool) -> str:
    """Exactly, for a denominator of twos and fives. VNN-LIB 2.0 allows no exponent, and wants a point in a real."""
    places = number.denominator.bit_length()
    whole, rest = divmod(abs(number.numerator) * 10**places // number.denominator, 10**places)
    return f"{'-' * (number < 0)}{whole}" + ("" if is_integer else f".{str(rest).zfill(places).rstrip('0') or 0}")
