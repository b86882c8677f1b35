"""Flags and one-hot groups, which a file states as `or`s of points, as whole inputs with linear constraints."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from vere_spec.spec.formula import Atom, Bounds, Formula, Junction, exact, join

MOST_CASES = 32
"""Whole inputs get a region for each of their values, those with the fewest first, up to this many regions in all."""


def without_choices(formula: Formula) -> tuple[Formula, np.ndarray]:
    """A formula with fewer `or`s, and the inputs that must be whole for it to mean the same."""
    parts = formula.parts if isinstance(formula, Junction) and formula.is_and else (formula,)
    choices = {part: found for part in parts if isinstance(part, Junction) and (found := _hull(part))}
    if math.prod(len(part.parts) for part in choices) <= MOST_CASES:
        return formula, np.zeros(0, int)
    hulls = (choices[part][0] if isinstance(part, Junction) and part in choices else part for part in parts)
    return join(True, hulls), np.unique(np.concatenate([inputs for _, inputs in choices.values()]))


def _hull(choice: Junction) -> tuple[Formula, np.ndarray] | None:
    """The convex hull and the inputs of an `or` that lists every whole point of an interval, or of a simplex."""
    points = []
    for part in choice.parts:
        if not isinstance(part, Bounds) or (point := _whole_point(part)) is None:
            return None
        points.append(point)
    if not points or any(point.keys() != points[0].keys() for point in points):
        return None
    inputs, first = sorted(points[0]), choice.parts[0]
    table = np.unique([[point[index] for index in inputs] for point in points], axis=0)
    assert isinstance(first, Bounds)
    ends = zip(inputs, table.min(axis=0).tolist(), table.max(axis=0).tolist(), strict=True)
    place = int(first.place[0])
    box = Bounds.of([(i, side == 1, False, pair[side], place, pair[side]) for i, *pair in ends for side in (0, 1)])
    if len(inputs) == 1:
        return (box, np.array(inputs)) if (np.diff(table[:, 0]) == 1).all() else None
    if not np.array_equal(table[::-1], np.eye(len(inputs))):
        return None
    return join(True, [box, *sums_to_one(inputs)]), np.array(inputs)


def sums_to_one(inputs: list[int]) -> list[Atom]:
    return [Atom(tuple((i, Fraction(sign)) for i in sorted(inputs)), (), Fraction(-sign), False) for sign in (1, -1)]


def _whole_point(bounds: Bounds) -> dict[int, float] | None:
    """The value of each input that the bounds name, if they fix them all at whole numbers."""
    if bounds.strict.any() or (bounds.nearest % 1).any() or 2 * len(np.unique(bounds.index)) != len(bounds.index):
        return None
    rows = list(zip(bounds.index.tolist(), bounds.nearest.tolist(), bounds.is_upper.tolist(), strict=True))
    lower, upper = ({i: value for i, value, is_upper in rows if is_upper == side} for side in (False, True))
    is_exact = all(exact(limit) == value for limit, (_, value, _) in zip(bounds.limit, rows, strict=True))
    return lower if lower == upper and is_exact else None
