"""The two rules that say where a neuron's value should lie for a faulty sample (the paper's Algorithm 3)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from vere_spec.repairer.vere.bounds import Bounds

IntervalRule = Callable[[Bounds, np.ndarray, np.ndarray, float], np.ndarray]
"""From bounds, the intervals' edges [neurons, intervals + 1], present values [points, neurons] and a wanted score,
to the lower and upper ends [2, neurons, points] of where each value should lie."""


def highest(bounds: Bounds, edges: np.ndarray, values: np.ndarray, margin: float) -> np.ndarray:
    """The end of an interval where the bound is highest. Among equals, the nearest."""
    heights = np.concatenate(list(bounds.ends), axis=2)
    places = np.concatenate([edges[:, :-1], edges[:, 1:]], axis=1)
    is_top = heights >= heights.max(axis=2, keepdims=True)
    chosen = np.where(is_top, np.abs(places - values[..., None]), np.inf).argmin(axis=2)
    top = np.take_along_axis(places, chosen.T, axis=1)
    return np.stack([top, top])


def ideal(bounds: Bounds, edges: np.ndarray, values: np.ndarray, margin: float) -> np.ndarray:
    """The nearest interval where the bound stays above `margin`, joined with like neighbours; else `highest`."""
    good, starts, stops = bounds.least > margin, edges[:, :-1], edges[:, 1:]
    distances = np.maximum(starts - values[..., None], values[..., None] - stops)
    nearest = np.where(good, distances, np.inf).argmin(axis=2, keepdims=True)
    stretches = np.cumsum(~good, axis=2)
    joined = good & (stretches == np.take_along_axis(stretches, nearest, axis=2))
    lower, upper = np.where(joined, starts, np.inf).min(axis=2), np.where(joined, stops, -np.inf).max(axis=2)
    return np.where(good.any(axis=2).T, [lower.T, upper.T], highest(bounds, edges, values, margin))


RULES: dict[str, IntervalRule] = {"ideal": ideal, "highest": highest}
