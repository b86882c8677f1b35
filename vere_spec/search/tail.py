"""Proves a graph that tests its own outputs, from its last nodes alone and for any values that reach them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.importer import Guarded
from vere_spec.network.model import Model
from vere_spec.network.rounding import Arithmetic
from vere_spec.network.runtime import Runtime
from vere_spec.network.tail import Entries, Tail
from vere_spec.search.hypotheses import EXACT, Part
from vere_spec.search.scheduler import charged_by_clock, pause
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample
from vere_spec.spec.witness import WrittenRegion

MOST_BOXES, NARROWEST = 512, 2**-10
"""A region with linear terms on inputs is halved along those: into so many boxes, of this share of its widths."""

_tails: WeakKeyDictionary[Runtime, Tail | None] = WeakKeyDictionary()


class Rest(NamedTuple):
    """The regions that a tail does not prove."""

    regions: tuple[Region, ...]
    front: Model | None = None
    """If given, only its outputs can be bad there: it ends where the tail starts."""


def left_by_tail(model: Model, prop: Property, arithmetic: Arithmetic, budget: Budget) -> Rest:
    runtime, is_exact = model.runtime, not (prop.query and prop.query.rounds_arithmetic)
    if type(runtime) is Runtime and runtime not in _tails:  # joined runs are no one file
        _tails[runtime] = Tail.of(model.stored.proto, runtime, sample(prop.regions[0], 1, np.random.default_rng(0))[0])
    if not (is_exact and (tail := _tails.get(runtime))):
        return Rest(prop.regions)
    left = {region: ends for region in prop.regions if (ends := _unproved_ends(tail, region, arithmetic, budget)) != []}
    if any(ends is None for ends in left.values()):
        return Rest(tuple(left))
    ends = [tail.origin(end) or end for each in left.values() for end in each or ()]
    names = {end.tensor if np.array_equal(end.places, tail.whole(end.tensor).places) else "" for end in ends}
    if len(names) != 1 or not isinstance(model.graph, Guarded) or not (name := names.pop()):
        return Rest(tuple(left))
    front = model.ending_at(name)
    return Rest(tuple(left), front if isinstance(front.graph, Network) else None)


def _unproved_ends(tail: Tail, region: Region, arithmetic: Arithmetic, budget: Budget) -> list[Entries] | None:
    """The tensors that may reach the outputs untested: none if the region is proved. None if it cannot tell."""
    atoms, constraints = region.condition.exact_atoms, region.atoms if isinstance(region, WrittenRegion) else ()
    start = tail.origin(*map(tail.whole, tail.outputs))
    if atoms is None or start is None or tail.examples[start.tensor].dtype not in EXACT:
        return None
    named = np.unique([index for atom in (*atoms, *constraints) for index, _ in atom.inputs]).astype(int)
    widths = np.maximum((region.upper - region.lower)[named], 1e-300)
    parts, first = [region], None
    for _ in range(MOST_BOXES):
        pause()
        if budget.spent:
            return None
        with charged_by_clock():
            ends = Part(tail, part := parts.pop(), arithmetic, atoms, constraints, start).unproved_ends()
        first = ends if first is None else first
        if ends:
            shares = (part.upper - part.lower)[named] / widths
            if shares.max(initial=0) < NARROWEST or not all(end.tensor in tail.of_inputs for end in ends):
                break
            parts += _halves(part, named[shares.argmax()])
        if not parts:
            return []
    return first


def _halves(region: Region, index: int) -> list[Region]:
    lower, upper = region.lower.copy(), region.upper.copy()
    lower[index] = upper[index] = lower[index] / 2 + upper[index] / 2
    return [replace(region, lower=lower), replace(region, upper=upper)]
