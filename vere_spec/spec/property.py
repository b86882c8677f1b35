"""A safety property: the inputs and outputs that must never occur together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from vere_spec.spec.declaration import Declaration, Monomial
from vere_spec.spec.formula import Formula, Point
from vere_spec.spec.index import RegionIndex
from vere_spec.spec.query import Query
from vere_spec.spec.region import Region
from vere_spec.spec.relation import Relation
from vere_spec.spec.rules.names import Rule
from vere_spec.spec.witness import WrittenRegion

FEW_REGIONS = 8


@dataclass(frozen=True, eq=False)
class Property:
    path: Path
    name: str
    inputs: int
    outputs: int
    regions: tuple[Region, ...] = field(repr=False)
    formula: Formula = field(repr=False)
    """The asserts with their exact numbers, not multiplied out."""
    notices: tuple[str, ...] = ()
    declared: Declaration | None = None
    """What a VNN-LIB 2.0 file declares; None for 1.0."""
    query: Query | None = field(default=None, repr=False)
    """Kept where a proof may need other regions than these: see `covering.py`."""
    relation: Relation | None = None
    """For a rule over two runs. Then `regions` and `formula` only give the inputs, and name no output."""
    rule: Rule | None = None
    """None for VNN-LIB. The rules of one file share its `path`, and differ in `name`."""

    @property
    def key(self) -> tuple[Path, str]:
        return self.path, self.name

    @property
    def title(self) -> str:
        return f"the rule {self.name!r}" if self.rule else self.path.name

    @property
    def element_type(self) -> str | None:
        """The first type other than `real` that a VNN-LIB 2.0 file declares, or else `real`."""
        if self.declared is None:
            return None
        return next((t.element_type for t in self.declared.tensors if t.element_type != "real"), "real")

    @property
    def monomials(self) -> tuple[Monomial, ...]:
        return self.declared.monomials if self.declared else ()

    @cached_property
    def _index(self) -> RegionIndex:
        return RegionIndex(self.regions)

    def members(self, x: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
        """Each region that contains some rows of `x` [points, inputs], with their indices."""
        if len(self.regions) > FEW_REGIONS and len(x):
            found = ((region, rows[region.contains(x[rows])]) for region, rows in self._index.candidates(x))
        else:
            found = ((region, np.flatnonzero(region.contains(x))) for region in self.regions)
        found = ((region, rows[~(x[np.ix_(rows, region.whole)] % 1).any(axis=1)]) for region, rows in found)
        return ((region, rows) for region, rows in found if len(rows))

    def contains(self, x: np.ndarray) -> np.ndarray:
        """[points]: whether some region contains each row of `x` [points, inputs]."""
        inside = np.zeros(len(x), bool)
        for _, rows in self.members(x):
            inside[rows] = True
        return inside

    def margin(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[points]: at most zero where the point violates, and infinite outside every region."""
        margins = np.full(len(x), np.inf)
        for region, rows in self.members(x):
            margins[rows] = np.minimum(margins[rows], region.condition.margin(x[rows], y[rows]))
        return margins

    def is_witness(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Whether the file's formula is exactly true of one input, in the model's own type, and its output.

        Where the region contains no number of that type, `x` may stand for a real point that rounds to it, unless the
        file declares that same type.
        """
        x, y = x.reshape(self.inputs), y.reshape(self.outputs).astype(np.float64)
        whole = self.regions[0].whole
        if not (np.isfinite(x).all() and np.isfinite(y).all()) or (x[whole] % 1).any():
            return False
        if self.declared and (self.declared.in_own_types(x) != x).any():
            return False
        if self._holds(Point(x.astype(np.float64), y)):
            return True
        types = {tensor.element_type for tensor in self.declared.inputs} if self.declared else set()
        if x.dtype.name in types or len(types) > 1:
            return False
        real_points = (region.real_point(x, y) for region in self.regions if isinstance(region, WrittenRegion))
        points = (point for point in real_points if point and all(point.input(i) == x.item(i) for i in whole.tolist()))
        return any(map(self._holds, points))

    def _holds(self, point: Point) -> bool:
        return self.formula.holds(replace(point, monomials=self.monomials))
