"""The nodes that tell whether an input lies in a region and an output in its bad case. The proof reads just these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from vere_spec.network.ports import Port, flat_type
from vere_spec.repairer.guard.cases import Cases
from vere_spec.repairer.guard.writer import Writer
from vere_spec.search.hypotheses import seen_box, value_range

_UNDERFLOW = 1e-35
"""Far more than underflow can take from a term, for each unit of its factor."""


class Tester:
    def __init__(self, g: Writer, cases: Cases, ports: Sequence[Port]) -> None:
        self.g, self.cases, self._ports = g, cases, ports
        self.input_type = np.promote_types(flat_type(ports), np.float32)
        flat = (g("Reshape", port.name, [-1, 1, port.size]) for port in ports)
        self._x = g.joined(
            [x if p.kind == self.input_type else g.cast(x, self.input_type) for p, x in zip(ports, flat, strict=True)]
        )
        self.boxes = tuple(np.array([seen_box(case.region, ports) for case in cases.cases]).transpose(1, 0, 2))
        """The lower and the upper ends [cases, inputs] of the regions, as the graph sees them."""
        self.inside = self._inside()
        """[rows, 1, cases]"""
        owners = defaultdict(list)
        for number, case in enumerate(cases.cases):
            for clause in case.clauses:
                owners[clause].append(number)
        groups = [*(owners[clause] for clause in range(len(cases.clauses))), range(len(cases.cases))]
        self.active = g.grouped("Max", self.inside, groups)
        """[rows, 1, clauses + 1]: whether each applies. The last is for outputs that are not finite."""

    def _inputs(self, index: np.ndarray) -> str:
        x = self.g.take(self._x, index)
        return x if self.input_type == self.g.kind else self.g.cast(x)

    @cached_property
    def named_inputs(self) -> str:
        """[rows, 1, inputs that atoms name]"""
        return self._inputs(self.cases.named)

    def _inside(self) -> str:
        g, regions, kind = self.g, [case.region for case in self.cases.cases], self.input_type
        lower, upper = self.boxes
        below, above = g.constant(-_beyond(-lower, kind), kind), g.constant(_beyond(upper, kind), kind)
        within = g.cast(g("And", g("Greater", self._x, below), g("Less", self._x, above)))
        in_boxes = g("Reshape", g.reduce("Min", within), [-1, 1, len(regions)])
        normals, limits = (
            np.concatenate([getattr(region, name) for region in regions]) for name in ("normals", "limits")
        )
        if not len(limits):
            return in_boxes
        named = np.flatnonzero(normals.any(axis=0))
        met = g.cast(self._may_be_true(self._inputs(named), normals[:, named], -limits))
        counts = [len(region.limits) for region in regions]
        own = np.split(len(regions) + np.arange(len(limits)), np.cumsum(counts)[:-1])
        return g.grouped("Min", g.joined([in_boxes, met]), [[i, *rows] for i, rows in enumerate(own)])

    def fails(self, y: str, count: int = 1) -> str:
        """[rows, count, 1]: flags the outputs `y` [rows, count, outputs] that must be replaced."""
        g, cases = self.g, self.cases
        total = g("MatMul", g("Abs", y), np.ones((cases.outputs, 1)))
        truths, order = [g("Not", g("Less", total, value_range(g.kind) / 4))], [len(cases.atoms)]
        for (operator, negated, is_bound), members in self._comparisons.items():
            numbers, left, right = map(list, zip(*members, strict=True))
            truth = g(operator, g.take(y, left), right if is_bound else g.take(y, right))
            truths.append(g("Not", truth) if negated else truth)
            order += numbers
        if len(sums := np.flatnonzero(cases.is_sum)):
            terms = g.joined([y, g.take(self.named_inputs, np.zeros(count, int), 1)]) if len(cases.named) else y
            rows = np.hstack([cases.on_outputs[sums], cases.on_inputs[sums]])
            truths.append(self._may_be_true(terms, rows, cases.offset[sums]))
            order += sums.tolist()
        places = np.argsort(order)
        clauses = [*(places[list(clause)] for clause in cases.clauses), places[-1:]]
        true_clauses = g.grouped("Min", g.joined([g.cast(truth) for truth in truths]), clauses)
        return g.reduce("Max", g("Min", true_clauses, self.active))

    @cached_property
    def _comparisons(self) -> dict[tuple[str, bool, bool], list[tuple[int, int, Any]]]:
        """The atoms that one comparison decides exactly, by its operator, its negation and its kind of right side."""
        found, cases = defaultdict(list), self.cases
        for number in np.flatnonzero(~cases.is_sum).tolist():
            atom, is_bound = cases.atoms[number], bool(cases.is_bound[number])
            (left, factor), is_strict = atom.outputs[0], atom.strict
            if is_bound:
                right = _rounded(limit := -atom.offset / factor, self.g.kind, factor > 0)
                is_strict = is_strict or Fraction(right) != limit
            operator = "Less" if (factor > 0) == is_strict else "Greater"
            found[operator, not is_strict, is_bound].append((number, left, right if is_bound else atom.outputs[1][0]))
        return found

    def band(self, terms: np.ndarray) -> np.ndarray:
        """About twice what a proof allows for rounding in a sum of so many terms, as a share of their sizes."""
        kinds = (self.g.kind, *(port.kind for port in self._ports if not port.is_integer))
        return 2 * (terms + 4) * max(float(np.finfo(kind).eps) for kind in kinds)

    def _may_be_true(self, z: str, rows: np.ndarray, offset: np.ndarray) -> str:
        """Whether `rows @ z + offset <= 0`, for all that rounding lets us tell."""
        g, band = self.g, self.band(np.count_nonzero(rows, axis=1))
        weights = np.hstack([rows, -band[:, None] * np.abs(rows) - _UNDERFLOW * (rows != 0)])
        room = band * np.abs(offset) + _UNDERFLOW * (1 + np.abs(rows).sum(axis=1) + np.count_nonzero(rows, axis=1) ** 2)
        return g("Not", g("Greater", g("MatMul", g.joined([z, g("Abs", z)]), weights.T), room - offset))


def _rounded(number: Fraction, kind: np.dtype, upwards: bool) -> float:
    """The nearest number of the type on that side, among those that are zero or normal."""
    limits, sign = np.finfo(kind), 1 if upwards else -1
    near = kind.type(min(max(float(number), float(limits.min)), float(limits.max)))
    if sign * (number - Fraction(float(near))) > 0:
        near = np.nextafter(near, sign * limits.max)
    return float(near) if abs(near) >= limits.tiny else sign * float(limits.tiny) * bool(sign * near > 0)


@np.errstate(over="ignore")
def _beyond(ends: np.ndarray, kind: np.dtype) -> np.ndarray:
    """The next higher number of the type, among those that are zero or normal."""
    limits = np.finfo(kind)
    higher = np.nextafter(ends.astype(kind), limits.max)
    return np.where(np.abs(higher) < limits.tiny, limits.tiny * (ends >= 0), higher)
