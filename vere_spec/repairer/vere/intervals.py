"""The two rules that say where a neuron's value should lie for a faulty sample (the paper's Algorithm 3)."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vere_spec.repairer.vere.bounds import Bounds


class Intervals(NamedTuple):
    """For each neuron and point, where the neuron's value should lie."""

    lower: np.ndarray  # [neurons, points]
    upper: np.ndarray


IntervalRule = Callable[[Bounds, np.ndarray, np.ndarray, float], Intervals]
"""From bounds, the intervals' edges [neurons, intervals + 1], present values [points, neurons] and a wanted score."""


def highest(bounds: Bounds, edges: np.ndarray, values: np.ndarray, margin: float) -> Intervals:
    """The end of an interval where the bound is highest. Among equals, the nearest."""
    heights = np.concatenate(list(bounds.ends), axis=2)
    places = np.concatenate([edges[:, :-1], edges[:, 1:]], axis=1)
    is_top = heights >= heights.max(axis=2, keepdims=True)
    chosen = np.where(is_top, np.abs(places - values[..., None]), np.inf).argmin(axis=2)
    top = np.take_along_axis(places, chosen.T, axis=1)
    return Intervals(top, top)


def ideal(bounds: Bounds, edges: np.ndarray, values: np.ndarray, margin: float) -> Intervals:
    """The nearest interval where the bound stays above `margin`, joined with like neighbours; else `highest`."""
    good, starts, stops = bounds.least > margin, edges[:, :-1], edges[:, 1:]
    distances = np.maximum(starts - values[..., None], values[..., None] - stops)
    nearest = np.where(good, distances, np.inf).argmin(axis=2, keepdims=True)
    stretches = np.cumsum(~good, axis=2)
    joined = good & (stretches == np.take_along_axis(stretches, nearest, axis=2))
    lower, upper = np.where(joined, starts, np.inf).min(axis=2), np.where(joined, stops, -np.inf).max(axis=2)
    found, top = good.any(axis=2).T, highest(bounds, edges, values, margin).lower
    return Intervals(np.where(found, lower.T, top), np.where(found, upper.T, top))


RULES: dict[str, IntervalRule] = {"ideal": ideal, "highest": highest}
