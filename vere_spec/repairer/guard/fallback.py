"""The outputs of last resort: constants, or affine in the inputs, that are safe for all regions that hold an input."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.repairer.guard.cases import Case, Cases
from vere_spec.repairer.guard.habits import Habits
from vere_spec.repairer.guard.safe_outputs import Demand, safe_outputs
from vere_spec.repairer.guard.tester import Tester
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample

POINTS = 64
"""Of each region, at which an output that depends on the inputs is fitted."""
FEW_PROGRAMS = 12
"""The effort to find one output for several groups, which only saves a branch."""


class Contradiction(Exception):
    """No output was found that is safe for all these cases. With `x`, none is at that input, which they share."""

    def __init__(self, cases: Sequence[Case], x: np.ndarray | None) -> None:
        self.cases, self.x = cases, x


@dataclass(frozen=True, eq=False)
class _Group:
    """Cases with the same clauses, whose boxes meet the same boxes with other clauses."""

    members: list[int]
    meets: np.ndarray
    """[cases]: whose boxes one of theirs meets."""


class _Branch(NamedTuple):
    group: _Group
    tree: _Tree


class _Tree(NamedTuple):
    branches: list[_Branch]
    """The first whose group holds the input is taken."""
    otherwise: np.ndarray
    """[outputs, 1 + named inputs]: the offsets, and then the weights."""


@dataclass(frozen=True, eq=False)
class Fallback:
    tester: Tester
    habits: Habits
    budget: Budget

    @property
    def _cases(self) -> Cases:
        return self.tester.cases

    def write(self) -> str:
        """[rows, 1, outputs], or [1, 1, outputs]. Raises `Contradiction`."""
        return self._written(self._tree([], self._groups))

    def _written(self, tree: _Tree) -> str:
        g, weights = self.tester.g, tree.otherwise[:, 1:]
        y = g.constant(tree.otherwise[None, None, :, 0])
        if weights.any():
            y = g("Add", g("MatMul", self.tester.named_inputs, weights.T), y)
        for group, inner in reversed(tree.branches):
            y = g.choose(
                g("Greater", g.grouped("Max", self.tester.inside, [group.members]), 0.5), self._written(inner), y
            )
        return y

    @cached_property
    def _groups(self) -> list[_Group]:
        cases = self._cases.cases
        lower, upper = self.tester.boxes
        kinds = np.unique([str(sorted(case.clauses)) for case in cases], return_inverse=True)[1]
        if not kinds.any():
            return [_Group(list(range(len(cases))), np.ones(len(cases), bool))]
        meets = np.array(
            [((low <= upper) & (lower <= high)).all(axis=1) for low, high in zip(lower, upper, strict=True)]
        )
        members = defaultdict(list)
        for number, (kind, case) in enumerate(zip(kinds, cases, strict=True)):
            others = meets[number] & (kinds != kind)
            is_special = bool(others.any() and len(case.region.limits))  # its box may meet more than it does
            members[kind, others.tobytes(), number if is_special else -1].append(number)
        return [_Group(numbers, meets[numbers].max(axis=0)) for numbers in members.values()]

    def _tree(self, inside: list[_Group], undecided: list[_Group]) -> _Tree:
        """For the inputs that lie in all groups `inside`, and otherwise at most in `undecided` ones.

        It branches only on a group that no one output meets together with those before it.
        """
        if (found := self._safe(inside, inside)) is None:
            self._refuse(inside)
            return _Tree([], np.zeros((self._cases.outputs, 1 + len(self._cases.named))))
        branches, joined = [], list[_Group]()
        for place, group in enumerate(undecided, 1):
            common = self._safe([*inside, *joined, group], inside, FEW_PROGRAMS)
            if common is not None and self._sums_to_one(common) >= self._sums_to_one(found):
                found, joined = common, [*joined, group]
            else:
                others = [other for other in (*joined, *undecided[place:]) if group.meets[other.members].any()]
                branches.append(_Branch(group, self._tree([*inside, group], others)))
        return _Tree(branches, found)

    def _sums_to_one(self, outputs: np.ndarray) -> bool:
        own = outputs[self.habits.probabilities]
        return bool(
            np.allclose(own.sum(axis=0), np.eye(1, own.shape[1]), atol=1e-4) and (own[:, 1:].any() or (own >= 0).all())
        )

    def _safe(self, groups: list[_Group], inside: list[_Group], most: float = math.inf) -> np.ndarray | None:
        """Outputs that are safe for the `groups`, at the inputs that lie in all groups `inside`."""
        cases, named = self._cases.cases, self._cases.named
        if not len(named):
            clauses = frozenset().union(*(cases[group.members[0]].clauses for group in groups))
            return self._search([Demand(clauses, np.zeros((1, 0)))], most)
        boxes = [np.array(self.tester.boxes)[:, group.members] for group in inside]
        lower = np.max([box[0].min(axis=0) for box in boxes], axis=0) if boxes else -np.inf
        upper = np.min([box[1].max(axis=0) for box in boxes], axis=0) if boxes else np.inf
        demands = []
        for case in (cases[number] for group in groups for number in group.members):
            x = np.clip(sample(case.region, POINTS, np.random.default_rng(0), faces=True), lower, upper)
            is_inside = case.region.contains(x.astype(self.tester.input_type))
            demands += [Demand(case.clauses, x[is_inside][:, named])] * bool(is_inside.any())
        return self._search(demands, most)

    def _search(self, demands: list[Demand], most: float = math.inf) -> np.ndarray | None:
        return safe_outputs(self._cases, demands, self.habits, self.tester.g.kind, self.budget, most)

    def _refuse(self, groups: list[_Group]) -> None:
        """Raises, for as few of the groups as it takes, unless their linear constraints keep them apart."""
        if self.budget.spent:
            raise Contradiction(self._cases.cases, None)
        for group in list(groups):
            fewer = [other for other in groups if other is not group]
            groups = fewer if self._safe(fewer, groups) is None and not self.budget.spent else groups
        cases = [self._cases.cases[group.members[0]] for group in groups]
        clauses, points = frozenset().union(*(case.clauses for case in cases)), self._shared_points(groups)
        if not len(points):
            return
        for x in points[: POINTS if len(self._cases.named) else 1]:
            demand = Demand(clauses, x[None, self._cases.named])
            if self._search([demand]) is None:
                raise Contradiction(cases, None if self.budget.spent else x)
        raise Contradiction(cases, None)

    def _shared_points(self, groups: list[_Group]) -> np.ndarray:
        """[points, inputs] in the first region of each group; none if there are none."""
        from scipy.optimize import linprog

        firsts = [group.members[0] for group in groups]
        regions = [self._cases.cases[number].region for number in firsts]
        lower, upper = (ends[firsts] for ends in self.tester.boxes)
        normals, limits = (np.concatenate([getattr(each, name) for each in regions]) for name in ("normals", "limits"))
        shared = Region(lower.max(axis=0), upper.min(axis=0), normals, limits, regions[0].condition)
        box = np.column_stack([shared.lower, shared.upper])
        if len(limits) and linprog(np.zeros(len(box)), normals, limits, bounds=box).status == 2:
            return np.zeros((0, len(box)))
        return sample(replace(shared, whole=regions[0].whole), POINTS, np.random.default_rng(0), faces=True)
