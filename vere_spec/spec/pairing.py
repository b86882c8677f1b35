"""A rule over two runs as a plain property of both side by side.

Its inputs are the first run's, followed by those that the second run has of its own. Its outputs are the first run's,
followed by the second's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import permutations, product

import numpy as np

from vere_spec.errors import InputError
from vere_spec.spec.constraints import dense, narrow
from vere_spec.spec.formula import Atom, Bounds, Formula, Junction, join
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, EmptyRegion, Region
from vere_spec.spec.relation import Relation
from vere_spec.spec.witness import WrittenRegion

MOST_CLASSES = 128
"""Two decisions can differ in as many ways as there are pairs of classes, and each is a clause."""

Clauses = list[list[Atom]]


def second_inputs(relation: Relation, inputs: int) -> np.ndarray:
    """[inputs]: where the second run finds each of its inputs."""
    places = np.arange(inputs)
    places[list(relation.varied)] = inputs + np.arange(len(relation.varied))
    return places


def paired(prop: Property, thresholds: Sequence[float], allowance: float) -> Property:
    """`thresholds` says where each run's `sign` changes, and `allowance` is added to the tolerance."""
    relation = prop.relation
    assert relation is not None
    places, order = second_inputs(relation, prop.inputs), _order(relation, prop)
    if relation.decision and prop.outputs > MOST_CLASSES:
        raise InputError(f"{prop.path}: decisions are compared among at most {MOST_CLASSES} classes.")
    clauses = _bad_case(relation, prop.outputs, thresholds, allowance)
    if relation.kind == "ignores" and not order:  # the runs may be swapped, so one of each two directions will do
        clauses = clauses[: len(clauses) // 2]
    condition = _condition(clauses, 2 * prop.outputs)
    choices = product(prop.regions, repeat=2) if relation.varied else zip(prop.regions, prop.regions, strict=True)
    regions = tuple(filter(None, (_both(first, second, places, order, condition) for first, second in choices)))
    if not regions or (relation.varied and not _widths(relation, prop).any()):
        raise EmptyRegion(f"{prop.path}: in {prop.name}, the input that is to vary has one value, so it tests nothing.")
    bad = join(False, (join(True, clause) for clause in clauses))
    formula = join(True, [prop.formula, _moved(prop.formula, places), *order, bad])
    return Property(prop.path, prop.name, len(regions[0].lower), 2 * prop.outputs, regions, formula)


def _widths(relation: Relation, prop: Property) -> np.ndarray:
    ends = [end[list(relation.varied)] for region in prop.regions for end in (region.lower, region.upper)]
    return np.asarray(np.ptp(ends, axis=0))


def _order(relation: Relation, prop: Property) -> tuple[Atom, ...]:
    """That the second run's value is the higher. Where order means nothing, it still fixes both values of a flag."""
    is_whole, widths = bool(np.isin(relation.varied, prop.regions[0].whole).all()), _widths(relation, prop)
    if not (relation.is_monotone or (is_whole and widths.tolist() == [1])):
        return ()
    ranks = [(index, Fraction(rank)) for rank, index in enumerate(relation.varied, 1)]
    terms = (*sorted(ranks), *((prop.inputs + place, -rank) for place, (_, rank) in enumerate(ranks)))
    return (Atom(terms, (), Fraction(is_whole), not is_whole),)


def _bad_case(relation: Relation, outputs: int, thresholds: Sequence[float], allowance: float) -> Clauses:
    """Where both directions are bad, the second half of the clauses is what the first says of the runs swapped."""

    def above(high: int | None, low: int | None, by: Fraction | float = 0, strict: bool = True) -> Atom:
        terms = ((index, Fraction(sign)) for index, sign in ((high, -1), (low, 1)) if index is not None)
        return Atom((), tuple(sorted(terms)), Fraction(by), strict)

    @cache
    def beats(start: int, winner: int, loser: int) -> Atom:
        high, low = (winner, loser) if relation.decision == "argmax" else (loser, winner)
        return above(start + high, start + low, strict=winner > loser)

    if relation.decision == "sign":
        runs = permutations(enumerate(thresholds))
        return [[above(i, None, high), above(None, j, -low, False)] for (i, high), (j, low) in runs]
    if relation.decision:
        changes = sorted(permutations(range(outputs), 2), key=lambda change: change[0] > change[1])
        return [[*(beats(0, i, k) for k in range(outputs) if k != i), beats(outputs, j, i)] for i, j in changes]
    limit, fall, rise = relation.tolerance + Fraction(allowance), (0, outputs), (outputs, 0)
    directions = {"rises": [fall], "falls": [rise]}.get(relation.kind, [fall, rise])
    return [[above(high + j, low + j, limit)] for high, low in directions for j in relation.outputs]


def _condition(clauses: Clauses, outputs: int) -> Condition:
    atoms = {id(atom): atom for clause in clauses for atom in clause}
    rows = {key: row for row, key in enumerate(atoms)}
    members = tuple(np.array([rows[id(atom)] for atom in clause]) for clause in clauses)
    offsets = np.array([float(atom.offset) for atom in atoms.values()])
    return Condition(dense([atom.outputs for atom in atoms.values()], outputs), None, offsets, members)


def _moved(formula: Formula, places: np.ndarray) -> Formula:
    if isinstance(formula, Junction):
        return Junction(formula.is_and, tuple(_moved(part, places) for part in formula.parts))
    return _moved_bounds(formula, places) if isinstance(formula, Bounds) else _moved_atom(formula, places)


def _moved_bounds(bounds: Bounds, places: np.ndarray) -> Bounds:
    return replace(bounds, index=places[bounds.index])


def _moved_atom(atom: Atom, places: np.ndarray) -> Atom:
    return replace(atom, inputs=tuple(sorted((places.item(index), factor) for index, factor in atom.inputs)))


def _both(
    first: Region, second: Region, places: np.ndarray, order: tuple[Atom, ...], condition: Condition
) -> Region | None:
    """The pairs with one run in each region; None if there are none."""
    assert isinstance(first, WrittenRegion) and isinstance(second, WrittenRegion)
    size = max(len(places), places.max() + 1)
    lower, upper = np.full(size, -np.inf), np.full(size, np.inf)
    lower[: len(places)], upper[: len(places)] = first.lower, first.upper
    lower[places], upper[places] = np.maximum(lower[places], second.lower), np.minimum(upper[places], second.upper)
    bounds = (*first.bounds, *(_moved_bounds(box, places) for box in second.bounds))
    atoms = tuple(dict.fromkeys([*first.atoms, *(_moved_atom(atom, places) for atom in second.atoms), *order]))
    written = Bounds.joined(bounds)
    if (lower > upper).any() or written.contradiction(*written.box(size)) is not None:
        return None
    if atoms and not narrow(written, atoms, lower, upper):
        return None
    whole = np.union1d(first.whole, places[second.whole])
    lower[whole], upper[whole] = np.ceil(lower[whole]) + 0.0, np.floor(upper[whole]) + 0.0
    if (lower > upper).any():
        return None
    atoms = tuple(atom for atom in atoms if atom.strict or _highest(atom, lower, upper) > 0)
    normals, limits = dense([atom.inputs for atom in atoms], size), np.array([float(-atom.offset) for atom in atoms])
    return WrittenRegion(lower, upper, normals, limits, condition, bounds, atoms, whole=whole)


def _highest(atom: Atom, lower: np.ndarray, upper: np.ndarray) -> Fraction:
    return atom.offset + sum(a * Fraction((upper if a > 0 else lower).item(i)) for i, a in atom.inputs)
