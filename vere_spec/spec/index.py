"""Finding the regions that may contain given points, without trying every pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from vere_spec.spec.region import Region


class RegionIndex:
    """The regions' hull, and their intervals along the input that separates them best."""

    @np.errstate(all="ignore")
    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        lowers, uppers = [region.lower for region in regions], [region.upper for region in regions]
        self._least, self._most = reduce(np.minimum, lowers), reduce(np.maximum, uppers)  # a stack could take gigabytes
        overlap = sum(map(np.subtract, uppers, lowers)) / (self._most - self._least)
        self._axis = np.nan_to_num(overlap, nan=np.inf).argmin()
        self._lower = np.array([lower[self._axis] for lower in lowers])
        self._upper = np.array([upper[self._axis] for upper in uppers])

    def candidates(self, x: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
        """Regions with the rows that they may contain. Bounds are cast to `x`'s type, as in `Region.contains`."""
        rows = np.flatnonzero(((x >= self._least.astype(x.dtype)) & (x <= self._most.astype(x.dtype))).all(axis=1))
        rows = rows[np.argsort(x[rows, self._axis])]
        starts = np.searchsorted(x[rows, self._axis], self._lower.astype(x.dtype))
        ends = np.searchsorted(x[rows, self._axis], self._upper.astype(x.dtype), "right")
        return ((self._regions[i], rows[starts[i] : ends[i]]) for i in np.flatnonzero(starts < ends).tolist())
