"""A property as it applies to one model: over the outputs that it names, and with whole values for integer inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vere_spec.spec.discrete import MOST_CASES
from vere_spec.spec.formula import Atom, Formula, Junction
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, EmptyRegion, Region
from vere_spec.spec.typed import RoundedAtom, computed_outputs
from vere_spec.spec.witness import WrittenRegion


def named_outputs(prop: Property) -> set[int]:
    @cache
    def named(part: Formula) -> frozenset[int]:
        if isinstance(part, Junction):
            return frozenset().union(*map(named, part.parts))
        return frozenset([*dict(part.outputs), *computed_outputs(part)] if isinstance(part, Atom) else ())

    if relation := prop.relation:
        return set(relation.outputs if relation.outputs and not relation.other else range(prop.outputs))
    return {*named(prop.formula), *(~i for monomial in prop.monomials for i in monomial if i < 0)}


def on_outputs(prop: Property, kept: np.ndarray) -> Property:
    """With the outputs `kept`, which ascend and include all that it names, numbered from zero."""
    numbers = {index: number for number, index in enumerate(kept.tolist())}

    def moved(items: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(~numbers[~item] if isinstance(item, int) and item < 0 else item for item in items)

    @cache
    def renumbered(part: Formula) -> Formula:
        if isinstance(part, Junction):
            return Junction(part.is_and, tuple(map(renumbered, part.parts)))
        if isinstance(part, RoundedAtom):
            part = replace(part, smaller=moved(part.smaller), larger=moved(part.larger))
        if isinstance(part, Atom):
            return replace(part, outputs=tuple((numbers[index], factor) for index, factor in part.outputs))
        return part

    @cache
    def narrowed(condition: Condition) -> Condition:
        written = (replace(a, outputs=tuple((numbers[j], f) for j, f in a.outputs)) for a in condition.written)
        return replace(condition, on_outputs=condition.on_outputs[:, kept], written=tuple(written))

    formula, query = renumbered(prop.formula), copy.copy(prop.query)
    if query:
        query.written, query.formula, query.outputs = formula, renumbered(query.formula), len(kept)
    declared = prop.declared and replace(prop.declared, monomials=tuple(map(moved, prop.monomials)))
    regions = tuple(replace(region, condition=narrowed(region.condition)) for region in prop.regions)
    if relation := prop.relation:
        prop = replace(prop, relation=replace(relation, outputs=tuple(numbers[j] for j in relation.outputs)))
    return replace(prop, outputs=len(kept), regions=regions, formula=formula, declared=declared, query=query)


def whole_box(region: Region, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[whole inputs]: the least and the greatest whole number within the bounds as written."""
    lower, upper = region.inner_box if isinstance(region, WrittenRegion) else (region.lower, region.upper)
    return np.ceil(lower[whole]) + 0.0, np.floor(upper[whole]) + 0.0


def with_whole_inputs(prop: Property, whole: np.ndarray) -> Property:
    """The same property for a model whose inputs with these indices take only whole values."""
    if not len(whole) or all(np.isin(whole, region.whole).all() for region in prop.regions):
        return prop
    regions = whole_regions(prop.regions, whole, prop.path)
    return replace(
        prop, regions=tuple(case for region in regions for case in _cases(region, MOST_CASES // len(regions)))
    )


def whole_regions(regions: Sequence[Region], whole: np.ndarray, path: Path) -> tuple[Region, ...]:
    """With the bounds of these inputs rounded inwards, and without the regions that this leaves empty."""
    found = []
    for region in regions:
        lower, upper = region.lower.copy(), region.upper.copy()
        lower[whole], upper[whole] = whole_box(region, whole)
        if (lower <= upper).all():
            found.append(replace(region, lower=lower, upper=upper, whole=np.union1d(region.whole, whole)))
    if not found:
        raise EmptyRegion(f"{path}: X_{(lower > upper).argmax()} is an integer, and its bounds hold no whole number.")
    return tuple(found)


def _cases(region: Region, most: int) -> Iterator[Region]:
    """An input in a linear constraint is left to the prover, since one of its values may leave no point."""
    free = np.setdiff1d(np.intersect1d(region.free, region.whole), np.flatnonzero(region.normals.any(axis=0)))
    counts = (region.upper - region.lower)[free] + 1
    if counts.min(initial=np.inf) > most:
        yield region
        return
    index, count = free[counts.argmin()], int(counts.min())
    for value in region.lower[index] + np.arange(count):
        yield from _cases(_between(region, index, value, value), most // count)


def few_valued(region: Region) -> np.ndarray:
    """Indices of the whole inputs that are free, but have so few values that each could get a proof."""
    widths = (region.upper - region.lower)[region.whole]
    return np.asarray(region.whole[(widths > 0) & (widths < MOST_CASES)])


def halves(region: Region, x: np.ndarray, margins: Callable[[np.ndarray], np.ndarray]) -> list[Region]:
    """The two sides of one whole input, or none if all are fixed. Their constraints may leave them empty.

    It is the input whose rounding raises the margin most, by the product score of Achterberg (2007): at the point `x`
    if that is fractional, or else at the centre. If all have many values, it is the widest.
    """
    widths = (region.upper - region.lower)[region.whole]
    if not widths.any():
        return []
    index, candidates = region.whole[widths.argmax()], region.fractional(x)
    if not len(candidates):
        x, candidates = region.lower / 2 + region.upper / 2, few_valued(region)
    if len(candidates):
        moved, below = np.tile(x, (2, len(candidates), 1)), np.floor(x[candidates])
        moved[:, np.arange(len(candidates)), candidates] = below, below + 1
        reached = np.nan_to_num(margins(np.vstack([x, *moved])), posinf=0, neginf=0)
        gains = (reached[1:] - reached[0]).reshape(2, -1)
        index = candidates[np.maximum(gains, 1e-6 * np.abs(gains).max()).prod(axis=0).argmax()]
    return [
        _between(region, index, np.floor(x[index]) + 1, region.upper[index]),
        _between(region, index, region.lower[index], np.floor(x[index])),
    ]


def _between(region: Region, index: int, least: float, greatest: float) -> Region:
    lower, upper = region.lower.copy(), region.upper.copy()
    lower[index], upper[index] = least, greatest
    for group in (group for group in region.one_hot_groups if index in group):
        chosen = group[lower[group] == 1] if lower[group].any() else group[upper[group] == 1]
        if len(chosen) == 1:
            lower[group] = upper[group] = group == chosen[0]
    return replace(region, lower=lower, upper=upper)
