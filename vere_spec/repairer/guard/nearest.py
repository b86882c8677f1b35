"""The nodes that propose a safe output near a given one. Their result is tested, so no proof rests on them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vere_spec.repairer.guard.habits import Habits
from vere_spec.repairer.guard.tester import Tester

ROOM = 8
"""A replacement aims at a margin of this many times the type's epsilon, relative to the values' size."""
STEPS = 4
"""Rounds of alternating projections, where several clauses may pull against each other."""
SHARES = 2.0 ** -np.arange(16)
"""If those leave a violation, these shares of the way to the fallback are tried."""
MOST_WORK = 2**27
"""In multiply-adds for each row. Beyond it, the only candidate is the output itself."""
RANK_COST = 1e-4
"""What a lower rank adds to a candidate's cost. Distances alone cannot tell classes of tiny probability apart."""
FAR = 1e30


class _Candidates(NamedTuple):
    z: str
    """[rows, size, outputs]"""
    size: int
    ranks: str = ""
    """[rows, size, 1]: where each one's promoted class stood, from 1."""


class Nearest:
    """Clauses that bound one output are met by a clip. Each other one is met by projecting onto an atom's boundary.

    Several candidates start side by side: the output itself, the far side of each atom of an `and`, and each class made
    the highest or the lowest. The nearest that ends safe is taken.
    """

    def __init__(self, tester: Tester, habits: Habits) -> None:
        self._tester, self._g, self._cases, self._habits = tester, tester.g, tester.cases, habits
        cases = self._cases
        is_single = [len(clause) == 1 and len(cases.atoms[clause[0]].outputs) == 1 for clause in cases.clauses]
        self._bounds, self._others = np.flatnonzero(is_single), np.flatnonzero(np.logical_not(is_single))
        self._room = ROOM * float(np.finfo(self._g.kind).eps)
        terms = np.array([len(atom.outputs) + len(atom.inputs) for atom in cases.atoms])
        self._rooms = self._room + np.where(cases.is_sum, 2 * tester.band(terms), 0)
        self._units = np.ones(cases.outputs) if cases.is_comparison.any() else habits.spread / habits.spread.max()
        self._normalises = bool(habits.classes.any() and not cases.is_comparison.all())
        """Whether a step can change the sum of probabilities."""

    def to(self, y: str, fallback: str) -> str:
        """[rows, 1, outputs]"""
        g, habits = self._g, self._habits
        if not len(self._others):
            return self._clipped(y)
        promoted = list(self._promoted(y))
        candidates = [
            *(each._replace(z=self._clipped(each.z)) for each in promoted),
            *self._stepped(y, fallback, promoted),
        ]
        z = candidates[0].z if sum(each.size for each in candidates) == 1 else self._cheapest(y, candidates)
        if habits.is_logarithmic and not self._normalises:
            total = g.reduce("LogSumExp", g.take(z, np.flatnonzero(habits.classes)))
            z = g("Sub", z, g("Mul", total, 1.0 * habits.classes))
        return z

    def _stepped(self, y: str, fallback: str, promoted: list[_Candidates]) -> Iterator[_Candidates]:
        g, cases, starts = self._g, self._cases, [_Candidates(y, 1)]
        clauses = [cases.clauses[number] for number in self._others]
        pushed = sorted(
            {atom for clause in clauses if len(clause) > 1 for atom in clause if not cases.is_comparison[atom]}
        )
        if pushed and self._is_affordable(len(pushed)):
            starts.append(_Candidates(self._pushed(y, pushed), len(pushed)))
        if not all(cases.is_comparison[list(clause)].all() for clause in clauses):
            starts += promoted
        has_one_way = bool(promoted) and cases.is_comparison.all() and len({case.clauses for case in cases.cases}) == 1
        is_simple = has_one_way or (len(cases.clauses) == 1 and not self._normalises)
        z = self._clipped(g.joined([each.z for each in starts], 1))
        for _ in range(1 if is_simple else STEPS):
            z = self._clipped(self._projected(z))
        yield _Candidates(z, sum(each.size for each in starts))
        if not is_simple:
            own = g.take(z, [0], 1)
            yield _Candidates(g("Add", own, g("Mul", g("Sub", fallback, own), SHARES[:, None])), len(SHARES))

    def _is_affordable(self, candidates: int) -> bool:
        return candidates * self._cases.on_outputs.size <= MOST_WORK

    def _cheapest(self, y: str, candidates: list[_Candidates]) -> str:
        """Those with no rank come last, and count as ranking below every class."""
        g, ranks = self._g, [each.ranks for each in candidates if each.ranks]
        z, count = g.joined([each.z for each in candidates], 1), sum(each.size for each in candidates)
        moves = g("Div", g("Sub", z, y), self._units * self._habits.scale)
        costs = g.reduce("Sum", g("Mul", moves, moves))
        if ranks:
            unranked = np.zeros(sum(each.size for each in candidates if not each.ranks), int)
            last = g("Add", g.take(ranks[0], unranked, 1), float(self._cases.outputs))
            costs = g("Mul", costs, g("Add", g("Mul", g.joined([*ranks, last], 1), RANK_COST), 1.0))
        best = g.best("ArgMin", g("Add", costs, g("Mul", self._tester.fails(z, count), FAR)), 1)
        is_best = g.cast(g("Equal", g("Reshape", best, [-1, 1, 1]), np.arange(count)[:, None]))
        return g.reduce("Sum", g("Mul", z, is_best), 1)

    def _promoted(self, y: str) -> Iterator[_Candidates]:
        """Candidates in which one class is the highest, and then the lowest.

        It is the Euclidean projection: the class rises, and those above it fall, to one level. That keeps their sum.
        """
        g, cases = self._g, self._cases
        compared = np.flatnonzero(cases.on_outputs[cases.is_comparison].any(axis=0))
        for sign in (1.0, -1.0):
            classes = np.flatnonzero(self._is_way_out(sign)[compared])
            if not len(classes) or not self._is_affordable(len(classes)):
                continue
            size, row = len(compared), g("Mul", g.take(y, compared), sign)
            column = g("Reshape", row, [-1, size, 1])
            is_above = g.cast(g("Not", g("Less", row, column)))
            ranks, own = g.reduce("Sum", is_above), g.take(column, classes, 1)
            totals, counts = (g("Reshape", x, [-1, 1, size]) for x in (g("MatMul", is_above, column), ranks))
            level = g.reduce("Max", g("Div", g("Add", own, totals), g("Add", counts, 1.0)))
            room = g("Mul", g("Add", g("Add", g("Abs", level), g("Abs", own)), self._habits.scale), self._room)
            moves = g("Sub", g("Min", row, g("Sub", level, room)), row)
            moves = g("Sub", moves, g("Mul", g.reduce("Sum", moves), np.eye(size)[classes]))
            placed = g("MatMul", moves, sign * np.equal.outer(compared, np.arange(cases.outputs)))
            yield _Candidates(g("Add", y, placed), len(classes), g.take(ranks, classes, 1))

    def _is_way_out(self, sign: float) -> np.ndarray:
        """[outputs]: whether making it the highest, or the lowest, meets all comparisons of some region."""
        cases, found = self._cases, np.zeros(self._cases.outputs, bool)
        for clauses in {case.clauses for case in cases.cases}:
            compared = [atoms for number in clauses if cases.is_comparison[atoms := list(cases.clauses[number])].all()]
            if compared:
                found |= np.all([(sign * cases.on_outputs[atoms] > 0).any(axis=0) for atoms in compared], axis=0)
        return found

    def _rest(self, atoms: np.ndarray, divisors: np.ndarray, rooms: np.ndarray) -> Any:
        """[atoms], or [rows, 1, atoms]: the terms that are not on outputs, less the margin, over the `divisors`."""
        g, cases, shares = self._g, self._cases, 2 * rooms * self._rooms[atoms]
        offset, rows = cases.offset[atoms] / divisors, cases.on_inputs[atoms] / divisors[:, None]
        offset = offset - shares * np.abs(offset) - rooms * self._room * self._habits.scale
        if not rows.any():
            return offset
        x, weights = self._tester.named_inputs, np.hstack([rows, -shares[:, None] * np.abs(rows)])
        return g("Add", g("MatMul", g.joined([x, g("Abs", x)]), weights.T), offset)

    @cached_property
    def _norms(self) -> np.ndarray:
        norms = np.linalg.norm(self._cases.on_outputs * self._units, axis=1)
        return np.where(norms > 0, norms, 1.0)

    @cached_property
    def _directions(self) -> np.ndarray:
        """[atoms, outputs]: the step that lowers each atom's distance by one. It keeps the sum of probabilities."""
        rows, mask = self._cases.on_outputs / self._norms[:, None], self._habits.probabilities
        steps = rows * self._units**2
        level = steps - mask * (steps @ mask / max(1, mask.sum()))[:, None]
        steps = np.where((rows * level).sum(axis=1, keepdims=True) > 1e-6, level, steps)
        return steps / np.maximum((rows * steps).sum(axis=1, keepdims=True), 1e-6)

    def _distances(self, z: str) -> str:
        """[rows, candidates, atoms]: how far each atom is from being false by the margin."""
        g, rows = self._g, self._cases.on_outputs / self._norms[:, None]
        weights = np.hstack([-rows, self._rooms[:, None] * np.abs(rows)])
        return g("Sub", g("MatMul", g.joined([z, g("Abs", z)]), weights.T), self._distance_rest)

    @cached_property
    def _distance_rest(self) -> Any:
        return self._rest(np.arange(len(self._norms)), self._norms, np.ones(len(self._norms)))

    def _pushed(self, y: str, atoms: list[int]) -> str:
        g = self._g
        distances = g("Reshape", g("Relu", g.take(self._distances(y), atoms)), [-1, len(atoms), 1])
        return g("Add", y, g("Mul", distances, self._directions[atoms]))

    def _projected(self, z: str) -> str:
        """Onto the nearest atom of the clause that is violated most."""
        g, clauses = self._g, [self._cases.clauses[number] for number in self._others]
        distances = self._distances(z)
        needed = g("Mul", g.grouped("Min", distances, clauses), g.take(self._tester.active, self._others))
        outside = np.array([FAR * ~np.isin(np.arange(len(self._norms)), clause) for clause in clauses])
        atom = g.best("ArgMin", g("Add", distances, g("Gather", outside, g.best("ArgMax", needed))))
        return g("Add", z, g("Mul", g("Relu", g.reduce("Max", needed)), g("Gather", self._directions, atom)))

    @cached_property
    def _limits(self) -> tuple[str, str]:
        """The least and the most that each output may be: [outputs], or [rows, 1, outputs]."""
        g, cases, mask = self._g, self._cases, self._habits.probabilities
        ends = []
        for sign, default in ((-1, np.where(mask, 0.0, FAR)), (1, np.where(mask, 1.0, FAR))):
            numbers = [n for n in self._bounds if sign * cases.atoms[cases.clauses[n][0]].outputs[0][1] < 0]
            if not numbers:
                ends.append(g.constant(sign * default))
                continue
            atoms = np.array([cases.clauses[number][0] for number in numbers])
            factors = np.abs(cases.on_outputs[atoms])
            divisors = factors.sum(axis=1)
            may_tie = factors[:, mask].any(axis=1) & (cases.offset[atoms] % divisors != 0)  # with another class
            limits = self._rest(atoms, divisors, 1.0 * (~cases.pinned(mask)[atoms] | may_tie))
            limits = g("Max", limits, g("Mul", g("Sub", 0.5, g.take(self._tester.active, numbers)), 2 * FAR))
            groups = [np.flatnonzero(column).tolist() for column in factors.T]
            lowest = g.grouped("Min", limits, [group or [0] for group in groups])
            lowest = g("Max", lowest, np.array([-FAR if group else FAR for group in groups]))
            ends.append(g("Mul", g("Min", lowest, default), float(sign)))
        return ends[0], ends[1]

    def _clipped(self, z: str) -> str:
        g, habits = self._g, self._habits
        if not len(self._bounds) and not habits.probabilities.any() and not self._normalises:
            return z
        rounds = STEPS if habits.is_logarithmic else min(STEPS, len(self._bounds) or 1)
        z = g("Min", g("Max", z, self._limits[0]), self._limits[1])
        for _ in range(rounds if self._normalises else 0):
            z = g("Min", g("Max", self._normalised(z), self._limits[0]), self._limits[1])
        return z

    def _normalised(self, z: str) -> str:
        """Scales the probabilities that are not held at a limit, so that all sum to one."""
        g, mask, is_logarithmic = self._g, 1.0 * self._habits.classes, self._habits.is_logarithmic
        p = g("Mul", g("Add", g("Exp", g("Mul", z, mask)) if is_logarithmic else z, 1 / FAR), mask)
        is_short = g("Less", g.reduce("Sum", p), 1.0)
        may_rise = g("And", is_short, g("Less", z, self._limits[1]))
        may_fall = g("And", g("Not", is_short), g("Greater", z, self._limits[0]))
        is_free = g("Mul", g.cast(g("Or", may_rise, may_fall)), mask)
        free = g("Mul", p, is_free)
        left = g("Max", g("Sub", 1.0, g.reduce("Sum", g("Sub", p, free))), 1 / FAR)
        factor = g("Div", left, g("Max", g.reduce("Sum", free), 1 / FAR))
        if is_logarithmic:
            return g("Add", z, g("Mul", is_free, g("Log", factor)))
        return g("Add", g("Mul", z, g("Sub", 1.0, is_free)), g("Mul", free, factor))
