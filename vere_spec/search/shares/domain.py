"""A rule's regions as disjoint cells, in the terms of `bounds/compiled/cells.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from vere_spec.bounds.compiled.cells import GROUP, REAL, WHOLE
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region

MOST_CELLS = 4096
"""Of the regions' own. What lies beyond these is undecided."""


class Variable(NamedTuple):
    kind: int
    inputs: np.ndarray
    """One input, or those flags of a group that some region lets be 1."""


class Part(NamedTuple):
    """A part of a region that is a range of each variable."""

    ranges: np.ndarray  # [variables, 2]
    faces: np.ndarray  # [faces, inputs + 1] planes that are positive inside it


class Root(NamedTuple):
    ranges: np.ndarray
    faces: np.ndarray
    volume: float
    is_exact: bool
    """Otherwise the domain has at least these individuals, and for each at most these values that are ignored."""


@dataclass(frozen=True, eq=False)
class Domain:
    variables: list[Variable]
    counted: int
    """The variables from this one on are ignored."""
    lower: np.ndarray  # [inputs]
    upper: np.ndarray
    roots: list[Root]
    """Their volumes are shares of a set that holds the domain, and add up to at most 1."""

    @classmethod
    def of(cls, prop: Property) -> Domain:
        assert prop.rule and prop.relation
        regions, groups, ignored = prop.regions, prop.rule.names.groups, prop.relation.varied
        lower, upper = np.min([r.lower for r in regions], axis=0), np.max([r.upper for r in regions], axis=0)
        variables = [Variable(GROUP, group[np.any([_flags(r, group) for r in regions], axis=0)]) for group in groups]
        flags = np.concatenate([np.zeros(0, int), *groups])
        upper[np.setdiff1d(flags, [i for variable in variables for i in variable.inputs])] = 0
        for i in np.setdiff1d(np.arange(len(lower)), flags):
            variables.append(Variable(WHOLE if i in regions[0].whole else REAL, np.array([i])))
        variables.sort(key=lambda variable: variable.inputs[0] in ignored)
        counted = sum(variable.inputs[0] not in ignored for variable in variables)
        parts = [part for region in regions for part in _parts(region, variables, groups)]
        return cls(variables, counted, lower, upper, _roots(parts, counted))


def _flags(region: Region, group: np.ndarray) -> np.ndarray:
    """[flags]: which may be the 1."""
    return np.asarray((region.upper[group] >= 1) & (region.lower[group] == region.lower[group].sum()))


def _parts(region: Region, variables: list[Variable], groups: Sequence[np.ndarray]) -> Iterator[Part]:
    """One for each choice of a run of neighbouring flags in each group."""
    choices = []
    for kind, inputs in variables:
        if kind == GROUP:
            choices.append(np.flatnonzero(np.diff(_flags(region, inputs), prepend=0, append=0)).reshape(-1, 2))
        else:
            choices.append(np.array([[region.lower[inputs[0]], region.upper[inputs[0]] + (kind == WHOLE)]]))
    faces = _faces(region, groups)
    return (Part(np.array(ranges, float), faces) for ranges in product(*choices))


def _faces(region: Region, groups: Sequence[np.ndarray]) -> np.ndarray:
    """Without the groups' sums. Rules state a face over whole inputs in whole numbers, and closed, so it is moved out
    by a half and then touches no individual."""
    faces = np.column_stack([-region.normals, region.limits])
    for group in groups:
        total = np.append(-1.0 * np.isin(np.arange(len(region.lower)), group), 1)
        faces = faces[(faces != total).any(axis=1) & (faces != -total).any(axis=1)]
    on_reals = np.delete(faces[:, :-1], region.whole, axis=1).any(axis=1)
    faces[:, -1] += 0.5 * (~on_reals & ~(faces % 1).any(axis=1) & (np.abs(faces) < 2**50).all(axis=1))
    return faces


def _hull(parts: list[Part]) -> np.ndarray:
    ranges = np.array([part.ranges for part in parts])
    return np.column_stack([ranges[..., 0].min(axis=0), ranges[..., 1].max(axis=0)])


def _roots(parts: list[Part], counted: int) -> list[Root]:
    hull = _hull(parts)
    wide = np.flatnonzero(hull[:counted, 0] < hull[:counted, 1])
    cells = list(islice(_partition(hull, parts, wide), MOST_CELLS))
    volumes = [float(np.prod(np.diff(ranges[wide]) / np.diff(hull[wide]))) for ranges, _ in cells]
    found = [(*cell, volume) for cell, volume in zip(cells, volumes, strict=True) if cell[1] and volume]
    total = sum(volume for *_, volume in found) if len(cells) < MOST_CELLS else 1.0
    return [_root(ranges, covering, counted, volume / total) for ranges, covering, volume in found]


def _root(ranges: np.ndarray, covering: list[Part], counted: int, volume: float) -> Root:
    """The parts that cover a cell may differ in their faces, and in the values that they let be ignored."""
    ranges, faces = np.vstack([ranges[:counted], _hull(covering)[counted:]]), min((p.faces for p in covering), key=len)
    alike = [part for part in covering if np.array_equal(part.faces, faces)]
    wide = counted + np.flatnonzero(ranges[counted:, 0] < ranges[counted:, 1])
    has_all_values = all(found for _, found in _partition(ranges, alike, wide))
    return Root(ranges, faces, volume, has_all_values and (not len(faces) or len(alike) == len(covering)))


def _partition(whole: np.ndarray, parts: list[Part], along: np.ndarray) -> Iterator[tuple[np.ndarray, list[Part]]]:
    """Cells that no part cuts `along` these variables, each with the parts that cover it there."""
    waiting = [(whole, parts)]
    while waiting:
        cell, parts = waiting.pop()
        start, end = cell[along].T
        parts = [
            p for p in parts if (np.maximum(p.ranges[along, 0], start) < np.minimum(p.ranges[along, 1], end)).all()
        ]
        cuts = ((v, at) for part in parts for v in along for at in part.ranges[v] if cell[v, 0] < at < cell[v, 1])
        if cut := next(cuts, None):
            below, above = cell.copy(), cell.copy()
            below[cut[0], 1] = above[cut[0], 0] = cut[1]
            waiting += [(below, parts), (above, parts)]
        else:
            yield cell, parts
