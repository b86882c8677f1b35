"""Converts a formula to disjunctive normal form: input regions, each with its output condition."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from vere_spec.errors import InputError
from vere_spec.spec.constraints import dense, narrow
from vere_spec.spec.discrete import without_choices
from vere_spec.spec.formula import Atom, Bounds, Formula, Junction, Terms, restricts_inputs
from vere_spec.spec.limits import MAX_BRANCHES, MAX_NUMBERS, MAX_STEPS
from vere_spec.spec.narrowing import whole_regions
from vere_spec.spec.query import Query
from vere_spec.spec.region import Condition, EmptyRegion, Region, UnboundedRegion
from vere_spec.spec.witness import WrittenRegion

Branch = tuple[Formula, ...]
"""An `and` of boxes, atoms over inputs, and whole formulas over outputs."""
Clause = tuple[int, ...]
"""An `and` of output atoms, by their numbers."""

_ALWAYS = Atom((), (), Fraction(0), False)
_NOTICES_SHOWN = 5
_STEPS_PER_COEFFICIENT = 10


class _Cell(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    bounds: tuple[Bounds, ...]
    atoms: tuple[Atom, ...]
    key: tuple[bytes, frozenset[Atom]]  # equal for branches that may share a region
    alternatives: list[Branch]  # the output formulas of each branch with these inputs


class NormalForm:
    def __init__(self, query: Query, formula: Formula | None = None) -> None:
        """`formula` takes the place of the query's own."""
        self.query = query
        self._formula, self._whole = without_choices(formula or query.formula)
        self._skipped: list[tuple[int | None, str]] = []
        self._steps = self._numbers = 0
        self._atom_numbers: dict[tuple[int, Fraction, bool], int] = {}
        self._directions: dict[tuple[Terms, Terms], int] = {}
        self._atoms: list[tuple[int, Atom]] = []
        self._clauses_of: dict[int, list[Clause]] = {}
        self._conditions: dict[frozenset[frozenset[int]], Condition] = {}
        self._conditions_by_identity: dict[tuple[tuple[int, ...], ...], Condition | None] = {}

    def regions(self) -> tuple[Region, ...]:
        groups = self._groups()
        self._allocate(len(groups) * 2 * self.query.inputs)
        cells: dict[object, _Cell] = {}
        for inputs, alternatives in groups:
            if cell := self._cell(inputs):
                cells.setdefault(cell.key, cell).alternatives.extend(alternatives)
        if self._skipped and not cells:
            place, cause = self._skipped[0]
            raise self.query.source.error(place, f"the input region is empty: {cause}.", EmptyRegion)
        regions = tuple(filter(None, map(self._region, cells.values())))
        if not regions:
            raise self._never_true()
        return whole_regions(regions, self._whole, self.query.source.path) if len(self._whole) else regions

    def condition(self) -> Condition:
        """The one output condition that all branches share."""
        conditions = {self._condition(alternatives) for _, alternatives in self._groups()} - {None}
        if len(conditions) > 1:
            raise self.query.source.error(None, "its input regions have different output conditions. Give just one.")
        if not conditions or (condition := conditions.pop()) is None:
            raise self._never_true()
        return condition

    def notices(self) -> tuple[str, ...]:
        source, more = self.query.source, len(self._skipped) - _NOTICES_SHOWN
        notices = [
            str(source.error(place, f"skipped an empty branch: {cause}."))
            for place, cause in self._skipped[:_NOTICES_SHOWN]
        ]
        return (*notices, f"{source.path}: skipped {more} more empty branches.") if more > 0 else tuple(notices)

    def _never_true(self) -> InputError:
        cause = "the asserts are false whatever the network does, so they test nothing."
        return self.query.source.error(None, cause, EmptyRegion)

    def _groups(self) -> list[tuple[Branch, list[Branch]]]:
        """Each branch's input parts, with the output parts that go with them."""
        groups: dict[tuple[int, ...], tuple[Branch, list[Branch]]] = {}
        for branch in self._branches(self._formula):
            inputs = tuple(part for part in branch if restricts_inputs(part))
            outputs = tuple(part for part in branch if not restricts_inputs(part))
            groups.setdefault(tuple(map(id, inputs)), (inputs, []))[1].append(outputs)
        return list(groups.values())

    def _branches(self, formula: Formula) -> list[Branch]:
        if not isinstance(formula, Junction) or not formula.restricts_inputs:
            return [(formula,)]
        choices = list(map(self._branches, formula.parts))
        if not formula.is_and:
            self._spend(sum(map(len, choices)), 1)
            return list(chain.from_iterable(choices))
        self._spend(math.prod(map(len, choices)), _length(choices))
        return [tuple(chain.from_iterable(choice)) for choice in product(*choices)]

    def _spend(self, branches: int, length: int) -> None:
        self._steps += branches * length
        if branches > MAX_BRANCHES or self._steps > MAX_STEPS:
            raise self.query.source.error(
                None,
                f"multiplying out its `or`s gives more than the limit of {MAX_BRANCHES:,} branches or "
                f"{MAX_STEPS:,} atoms. Split it into several files.",
            )

    def _allocate(self, numbers: int) -> None:
        self._numbers += numbers
        if self._numbers > MAX_NUMBERS:
            raise self.query.source.error(
                None, f"its boxes and atoms need more than the limit of {MAX_NUMBERS:,} numbers. Split it up."
            )

    def _cell(self, parts: Branch) -> _Cell | None:
        """The input set of a branch; None if it is empty."""
        boxes = tuple(part for part in parts if isinstance(part, Bounds))
        atoms = tuple(dict.fromkeys(part for part in parts if isinstance(part, Atom)))
        bounds = Bounds.joined(boxes)
        self._allocate(max(0, len(bounds.index) - 4 * self.query.inputs))
        self._spend(1, _STEPS_PER_COEFFICIENT * sum(len(atom.inputs) for atom in atoms))
        lower, upper = bounds.box(self.query.inputs)
        place = int(boxes[-1].place[0]) if len(boxes) > 1 else None
        if (index := bounds.contradiction(lower, upper)) is not None:
            for box in () if self.query.skips_empty_boxes else boxes:
                if (own := box.contradiction(*box.box(self.query.inputs))) is not None:
                    where, cause = self._clash(box, own)
                    raise self.query.source.error(where, f"the box is empty: {cause}. Are the bounds swapped?")
            self._skipped.append(self._clash(bounds, index))
            return None
        self._allocate(len(atoms) * self.query.inputs)
        if atoms and not narrow(bounds, atoms, lower, upper):
            named = sorted({index for atom in atoms for index, _ in atom.inputs})
            names = ", ".join(map(self.query.variables.input_name, named[:5])) + "..." * (len(named) > 5)
            self._skipped.append((place, f"no point meets the bounds and linear constraints on {names}"))
            return None
        for side, ends in (("lower", lower), ("upper", upper)):
            if not np.isfinite(ends).all():
                name = self.query.variables.input_name(int(np.isfinite(ends).argmin()))
                cause = f"{name} has no {side} bound. Every input needs both bounds."
                raise self.query.source.error(place, cause, UnboundedRegion)
        return _Cell(lower, upper, boxes, atoms, (_digest(bounds, lower, upper), frozenset(atoms)), [])

    def _clash(self, bounds: Bounds, index: int) -> tuple[int, str]:
        interval = bounds.intervals(np.arange(self.query.inputs) == index)[index]
        above = f"{'above' if interval.open_lower else 'at least'} {float(interval.lower)}"
        below = f"{'below' if interval.open_upper else 'at most'} {float(interval.upper)}"
        place = int(bounds.place[bounds.index == index][-1])
        return place, f"{self.query.variables.input_name(index)} must be {above} and {below}"

    def _region(self, cell: _Cell) -> WrittenRegion | None:
        condition = self._condition(cell.alternatives)
        if condition is None:
            return None
        normals = dense([atom.inputs for atom in cell.atoms], self.query.inputs)
        limits = np.array([float(-atom.offset) for atom in cell.atoms])
        return WrittenRegion(cell.lower, cell.upper, normals, limits, condition, cell.bounds, cell.atoms)

    def _condition(self, alternatives: list[Branch]) -> Condition | None:
        """The `or` of the alternatives; None if it is plainly false."""
        identity = tuple(tuple(map(id, parts)) for parts in alternatives)
        if identity not in self._conditions_by_identity:
            clauses = self._any(map(self._all, alternatives))
            if () in clauses:
                clauses = self._clauses(_ALWAYS)
            content = frozenset(map(frozenset, clauses))
            if clauses and content not in self._conditions:
                self._conditions[content] = self._arrays(clauses)
            self._conditions_by_identity[identity] = self._conditions.get(content)
        return self._conditions_by_identity[identity]

    def _clauses(self, formula: Formula) -> list[Clause]:
        if id(formula) not in self._clauses_of:
            if isinstance(formula, Junction):
                clauses = self._all(formula.parts) if formula.is_and else self._any(map(self._clauses, formula.parts))
            else:
                assert isinstance(formula, Atom)
                clauses = [(self._number(formula),)]
            self._clauses_of[id(formula)] = clauses
        return self._clauses_of[id(formula)]

    def _number(self, atom: Atom) -> int:
        direction = self._directions.setdefault((atom.inputs, atom.outputs), len(self._directions))
        number = self._atom_numbers.setdefault((direction, atom.offset, atom.strict), len(self._atoms))
        if number == len(self._atoms):
            self._atoms.append((direction, atom))
        return number

    def _any(self, choices: Iterable[list[Clause]]) -> list[Clause]:
        distinct: dict[frozenset[int], Clause] = {}
        for clauses in choices:
            self._spend(len(clauses), 1)
            for clause in clauses:
                distinct.setdefault(frozenset(clause), clause)
        self._spend(len(distinct), 0)
        return list(distinct.values())

    def _all(self, parts: Branch) -> list[Clause]:
        choices = list(map(self._clauses, parts))
        self._spend(1, _length(choices))
        clauses = [self._tightest(chain.from_iterable(choice[0] for choice in choices if len(choice) == 1))]
        for choice in choices:
            if len(choice) != 1:
                self._spend(len(clauses) * len(choice), _length([clauses, choice]))
                clauses = self._any([[self._tightest(left + right) for left in clauses for right in choice]])
        return clauses

    def _tightest(self, numbers: Iterable[int]) -> Clause:
        """Of atoms that differ only in their offset, the one that implies the others."""
        kept: dict[int, int] = {}
        for number in numbers:
            direction, atom = self._atoms[number]
            if direction not in kept or atom.offset > self._atoms[kept[direction]][1].offset:
                kept[direction] = number
        return tuple(kept.values())

    def _arrays(self, clauses: list[Clause]) -> Condition:
        rows = {number: row for row, number in enumerate(dict.fromkeys(chain.from_iterable(clauses)))}
        atoms = [self._atoms[number][1] for number in rows]
        names_inputs = any(atom.inputs for atom in atoms)
        self._allocate(len(atoms) * (self.query.outputs + names_inputs * self.query.inputs))
        return Condition(
            dense([atom.outputs for atom in atoms], self.query.outputs),
            dense([atom.inputs for atom in atoms], self.query.inputs) if names_inputs else None,
            np.array([float(atom.offset) for atom in atoms]),
            tuple(np.array([rows[number] for number in clause]) for clause in clauses),
            written=tuple(atoms),
        )


def _length(choices: Sequence[Sequence[tuple[object, ...]]]) -> int:
    """The greatest total length of one pick from each choice."""
    return sum(max(map(len, choice), default=0) for choice in choices)


def _digest(bounds: Bounds, lower: np.ndarray, upper: np.ndarray) -> bytes:
    """A hash of a box and its open faces, which saves keeping a second copy of the box as a key."""
    ends = np.stack([lower, upper])
    open_faces = np.zeros(ends.shape, bool)
    if bounds.strict.any():
        faces = np.stack([bounds.is_upper, bounds.index])
        open_faces[tuple(faces[:, bounds.strict & (ends[tuple(faces)] == bounds.nearest)])] = True
    return hashlib.sha256(ends.tobytes() + open_faces.tobytes()).digest()
