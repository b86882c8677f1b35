"""Joined runs whose inputs a region keeps close, as by `x2 - x1 <= 0.1`. Bounds over its box would not see that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Add, Curve, Node, Scale, Select
from vere_spec.operators.activation import Array, library
from vere_spec.spec.region import Region


@dataclass(frozen=True, eq=False)
class _Clip(Curve):
    """To [-1, 1]. Over a wide interval its lines are level, which those of two ReLUs are not."""

    allowance = 0
    is_increasing = is_piecewise_linear = True

    def __call__(self, x: Array) -> Array:
        return x.clip(-1, 1)

    def derivative(self, x: Array) -> Array:
        return library(x).where(abs(x) < 1, library(x).ones_like(x), 0)

    def touching(self, slope: Array, lower: Array, upper: Array) -> list[Array]:
        return [library(lower).full_like(lower, kink) for kink in (-1, 1)]

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        (below, above), is_narrow = super().slopes(lower, upper), (lower > -2) | (upper < 2)
        return below * is_narrow, above * is_narrow

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return library(lower).isnan(lower)


def with_nearby_inputs(network: Network, region: Region, rounding: Rounding) -> Network:
    """The same function on the region, where such an input is computed as `x1 + clip(x2 - x1)`."""
    lower, upper = rounding.box(region.lower, region.upper)
    limits = region.limits + rounding.input_slack(region.normals, lower, upper) + rounding.own * np.abs(region.limits)
    size, ranges = network.inputs, dict[tuple[int, int], list[float]]()
    for row, limit in zip(region.normals, limits, strict=True):
        if len(named := np.flatnonzero(row)) == 2 and not row.sum():
            i, j = named.tolist()
            ends = ranges.setdefault((i, j), [upper[i] - lower[j], upper[j] - lower[i]])
            ends[bool(row[j] > 0)] = limit / abs(row[j])
    ranges = {pair: ends for pair, ends in ranges.items() if sum(ends) > 0}
    if not ranges:
        return network
    (first, second), (below, above), count = np.array([*ranges]).T, np.array([*ranges.values()]).T, len(ranges)
    centre, radius, index = (above - below) / 2, (above + below) / 2, np.arange(size)
    index[second] = size + np.arange(count)
    return network.behind(
        network.nodes[0],
        Node(Select(first), (0,), count),
        Node(Select(second), (0,), count),
        Node(Scale(-np.ones(count), -centre), (1,), count),
        Node(Add(), (2, 3), count),
        Node(Scale(1 / radius, np.zeros(count)), (4,), count),
        Node(_Clip(), (5,), count),
        Node(Scale(radius, centre), (6,), count),
        Node(Add(), (1, 7), count),
        Node(Select(index), (0, 8), size),
    )
