"""Linear constraints between inputs: the bounds they imply, and whether they leave any point.

An LP only suggests multipliers. Every conclusion is drawn from them in exact arithmetic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from vere_spec.spec.formula import LARGEST, Atom, Bounds, Interval, Point, Terms

Box = dict[int, Interval]
_PROPAGATION_ROUNDS = 3


def dense(rows: Sequence[Terms], width: int) -> np.ndarray:
    """[rows, width]: the nearest float64 of each coefficient."""
    matrix = np.zeros((len(rows), width))
    for row, terms in zip(matrix, rows, strict=True):
        for index, factor in terms:
            row[index] = factor
    return matrix


def narrow(bounds: Bounds, atoms: Sequence[Atom], lower: np.ndarray, upper: np.ndarray) -> bool:
    """Shrink the box in place, rounding outwards. False if the atoms are proved to leave no point of it."""
    named = np.zeros(len(lower), bool)
    named[[index for atom in atoms for index, _ in atom.inputs]] = True
    box = bounds.intervals(named)
    written = dict(box)
    for _ in range(_PROPAGATION_ROUNDS):
        before = dict(box)
        for atom in atoms:
            _propagate(atom, box)
        if box == before:
            break
    if any(interval.empty for interval in box.values()):
        return False
    _bound_the_rest(atoms, box)
    if any(interval.empty for interval in box.values()):
        return False
    if len(atoms) > 1 and not _centre_is_inside(atoms, box, len(lower)) and _refuted(atoms, box):
        return False
    for index, interval in box.items():
        if interval.lower != written[index].lower:
            lower[index] = max(lower[index], -_round_up(-Fraction(interval.lower)))
        if interval.upper != written[index].upper:
            upper[index] = min(upper[index], _round_up(Fraction(interval.upper)))
    return True


def _finite(value: Fraction) -> float:
    return float(max(-LARGEST, min(value, LARGEST)))


def _round_up(value: Fraction) -> float:
    nearest = _finite(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)


def _least(factor: Fraction, interval: Interval) -> tuple[Fraction | None, bool]:
    """The infimum of `factor * x`, None for minus infinity; and whether it is never reached."""
    end, is_open = (interval.lower, interval.open_lower) if factor > 0 else (interval.upper, interval.open_upper)
    return None if isinstance(end, float) else factor * Fraction(end), is_open


def _propagate(atom: Atom, box: Box) -> None:
    """Interval propagation: bound each input of the atom, given the least that its other terms can add."""
    least = [_least(factor, box[index]) for index, factor in atom.inputs]
    total = sum((value for value, _ in least if value is not None), atom.offset)
    unbounded = sum(value is None for value, _ in least)
    open_ends = sum(is_open for _, is_open in least)
    for (index, factor), (own, is_open) in zip(atom.inputs, least, strict=True):
        if unbounded == (own is None):
            limit = ((own or 0) - total) / factor
            if limit.denominator.bit_length() < 4000 and abs(limit) <= LARGEST:
                box[index] = box[index].cut(limit, factor > 0, atom.strict or open_ends > is_open)


def _centre_is_inside(atoms: Sequence[Atom], box: Box, inputs: int) -> bool:
    centre = np.zeros(inputs)
    centre[list(box)] = [float(interval.lower) / 2 + float(interval.upper) / 2 for interval in box.values()]
    return bool(np.isfinite(centre).all()) and all(atom.holds(Point(centre, centre)) for atom in atoms)


def _multipliers(atoms: Sequence[Atom], box: Box, goal: tuple[int, int] | None) -> list[list[Fraction]]:
    """Guesses at the atoms' dual values in an LP over the box: as computed, and as simple fractions.

    The LP maximises `sign * x[index]` for the goal `(index, sign)`, or without one the least slack of an atom.
    """
    from scipy.optimize import linprog

    columns = {index: column for column, index in enumerate(box)}
    scales = [max(abs(factor) for _, factor in atom.inputs) for atom in atoms]
    scaled = list(zip(atoms, scales, strict=True))
    rows = dense([tuple((columns[i], a / scale) for i, a in atom.inputs) for atom, scale in scaled], len(box) + 1)
    rows[:, -1] = goal is None
    limits = [_finite(-atom.offset / scale) for atom, scale in scaled]
    cost = np.zeros(len(box) + 1)
    cost[columns[goal[0]] if goal else -1] = -goal[1] if goal else -1
    ends = [(float(interval.lower), float(interval.upper)) for interval in box.values()]
    result = linprog(cost, rows, limits, bounds=[*ends, (None, 1)])
    if result.status != 0:
        return []
    duals = [Fraction(max(0.0, -dual)) for dual in result.ineqlin.marginals]
    simple = [dual.limit_denominator(10**6) for dual in duals]
    return [[dual / scale for dual, scale in zip(guess, scales, strict=True)] for guess in (simple, duals)]


def _combination(atoms: Iterable[Atom], multipliers: Iterable[Fraction]) -> Atom:
    """A sum of the atoms with multipliers that are not negative: true wherever they all are."""
    terms: dict[int, Fraction] = defaultdict(Fraction)
    offset, strict = Fraction(0), False
    for atom, multiplier in zip(atoms, multipliers, strict=True):
        if multiplier:
            offset, strict = offset + multiplier * atom.offset, strict or atom.strict
            for index, factor in atom.inputs:
                terms[index] += multiplier * factor
    return Atom(tuple(term for term in sorted(terms.items()) if term[1]), (), offset, strict)


def _refuted(atoms: Sequence[Atom], box: Box) -> bool:
    """Whether the LP's duals are a Farkas certificate that no point of the box meets all atoms."""
    for multipliers in _multipliers(atoms, box, None):
        atom = _combination(atoms, multipliers)
        least = [_least(factor, box[index]) for index, factor in atom.inputs]
        if all(value is not None for value, _ in least):
            total = sum((value for value, _ in least if value), atom.offset)
            if total > 0 or (total == 0 and (atom.strict or any(is_open for _, is_open in least))):
                return True
    return False


def _bound_the_rest(atoms: Sequence[Atom], box: Box) -> None:
    """Bound the inputs that no single atom bounds but several together do, as in a rotated square.

    Inexact multipliers give `sign * x[index] <= constant + leak * m`, where m is the largest size of any input.
    With every leak below 1, that bounds m, and then each input.
    """
    found: list[tuple[int, int, Fraction, Fraction]] = []
    for index, interval in box.items():
        for sign, end in ((-1, interval.lower), (1, interval.upper)):
            if isinstance(end, float):
                guesses = _multipliers(atoms, box, (index, sign))
                if not guesses:
                    return
                leak, constant = min(_implied(_combination(atoms, guess), index, sign, box) for guess in guesses)
                found.append((index, sign, constant, leak))
    if not found or (worst_leak := max(leak for *_, leak in found)) >= 1:
        return
    ends = [abs(Fraction(end)) for interval in box.values() for end in interval[:2] if not isinstance(end, float)]
    size = max(ends + [abs(constant) for _, _, constant, _ in found]) / (1 - worst_leak)
    for index, sign, constant, leak in found:
        box[index] = box[index].cut(sign * (constant + leak * size), sign > 0, False)


def _implied(atom: Atom, index: int, sign: int, box: Box) -> tuple[Fraction, Fraction]:
    """The leak and the constant of the bound on `sign * x[index]` that the atom gives."""
    residual = dict(atom.inputs)
    residual[index] = residual.get(index, Fraction(0)) - sign
    leak, constant = Fraction(0), -atom.offset
    for other, factor in residual.items():
        value, _ = _least(factor, box[other])
        leak, constant = (leak + abs(factor), constant) if value is None else (leak, constant - value)
    return leak, constant
