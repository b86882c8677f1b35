"""Answers a VNN-LIB 2.0 query as the standard defines it, with none of the errors that protect a safety property."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vere_spec.api.binding import Binding
from vere_spec.api.inputs import start_clock
from vere_spec.api.results import PropertyResult
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.operators.lookup import LARGEST_INTEGER
from vere_spec.search.decide import decide
from vere_spec.search.narrowing import narrowed
from vere_spec.search.proof import Settings
from vere_spec.search.verification import Decision, of_empty_region
from vere_spec.spec.covering import written_sizes
from vere_spec.spec.declaration import FLOAT_TYPES, INTEGER_TYPES, Declaration
from vere_spec.spec.formula import BoundRow, Bounds, join
from vere_spec.spec.property import Property
from vere_spec.spec.query import Query
from vere_spec.spec.region import EmptyRegion, UnboundedRegion
from vere_spec.spec.vnnlib import as_property, read_query

REACHES = (2.0, 2.0**10, 2.0**20, 2.0**60)
"""An unbounded region is searched within these multiples of the largest bound that the file has."""
UNBOUNDED = "no violation was found, but only a bounded part of the region can be searched"


def read_declared(path: Path) -> tuple[Query, Declaration]:
    query = read_query(path)
    if (declared := query.variables.declaration) is None or not query.variables.is_version_2:
        raise InputError(f"{path}: not a VNN-LIB 2.0 query. For a 1.0 file, use `vere-spec verify MODEL PROP`.")
    return query, declared


def solve(query: Query, declared: Declaration, models: Mapping[str, Path], timeout: float | None) -> PropertyResult:
    """`models` has a file for each network's name. The proof covers rounding unless the query's types are `real`."""
    solver = _Solver(Binding.of(query.source.path, declared, models, True), timeout)
    query = _within(query, declared, np.inf)
    try:
        return solver.answer(query)
    except UnboundedRegion:
        largest = max(1.0, float(written_sizes(query).max()))
    for reach in REACHES:
        try:
            result = solver.answer(_within(query, declared, min(reach * largest, 1e300)))
        except UnboundedRegion:
            break
        if result.verdict == "violated" or result.timed_out:
            return result
    return PropertyResult(query.source.path, "unknown", reason=UNBOUNDED)


class _Solver:
    def __init__(self, binding: Binding, timeout: float | None) -> None:
        self._binding, self._timeout = binding, timeout
        self._budget: Budget | None = None

    def answer(self, query: Query) -> PropertyResult:
        prop = None
        try:
            model, prop = self._binding.models[0], as_property(query)
            if self._binding.declared.beyond_one_run or _casts_fractions(model, prop):
                model, prop = self._binding.joined(prop)
            self._budget = self._budget or start_clock(self._timeout, None, None)
            settings = Settings("real" if prop.element_type == "real" else "float")
            return PropertyResult.of(prop, decide(model, prop, settings, self._budget))
        except EmptyRegion as error:
            is_certain = prop is None or not query.rounds_arithmetic  # or else only the exact regions were looked at
            decision = of_empty_region(str(error)) if is_certain else Decision("unknown", reason=str(error))
            return PropertyResult(query.source.path, decision.verdict, reason=decision.reason)


def _casts_fractions(model: Model, prop: Property) -> bool:
    """Whether the model casts inputs to integers that the property does not let us take for whole numbers."""
    return bool(len(model.whole_inputs)) and not isinstance(narrowed(model, [prop])[0].graph, Network)


def _within(query: Query, declared: Declaration, reach: float) -> Query:
    """The query with each input in the range of its type, where a proof can reach that far, and within `reach`."""
    rows: list[BoundRow] = []
    for tensor in declared.inputs:
        for is_upper, end in zip((False, True), _range(tensor.element_type, reach), strict=True):
            indices = declared.sources[tensor.indices].tolist() if np.isfinite(end) else []
            rows += [(index, is_upper, False, end, 0, end) for index in indices]
    query, box = copy.copy(query), [Bounds.of(rows)] if rows else []
    query.written, query.formula = (join(True, [formula, *box]) for formula in (query.written, query.formula))
    query.skips_empty_boxes = True
    return query


def _range(element_type: str, reach: float) -> tuple[float, float]:
    if element_type in INTEGER_TYPES:
        far, limits = reach if np.isinf(reach) else min(reach, LARGEST_INTEGER), np.iinfo(element_type)
        lower, upper = (end if abs(end) <= LARGEST_INTEGER else math.inf * end for end in (limits.min, limits.max))
        return float(max(lower, -far)), float(min(upper, far))
    if element_type in FLOAT_TYPES and np.isfinite(reach):
        reach = min(reach, float(np.finfo(FLOAT_TYPES[element_type]).max))
    return -reach, reach
