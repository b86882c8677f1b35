"""Fault localisation (the paper's Algorithm 2): how much repairing each neuron could raise the score."""

from __future__ import annotations

import numpy as np

from vere_spec.repairer.demands import Demands
from vere_spec.repairer.vere.bounds import bound
from vere_spec.repairer.vere.hidden import HiddenLayer
from vere_spec.spec.region import Condition

KAPPA = 2.0
"""A neuron's range is this many times the largest size that it has on the samples, on both sides of zero."""


def significance(
    layer: HiddenLayer, x: np.ndarray, counterexamples: np.ndarray, condition: Condition, intervals: int
) -> np.ndarray:
    """[neurons]: normalised repair significance, averaged over the counterexamples. `x` sets the neurons' ranges."""
    values = layer.values(counterexamples)
    if not len(values):
        return np.zeros(values.shape[1])
    edges = cut_ranges(np.abs(np.vstack([layer.values(x), values])).max(axis=0), intervals)
    return localise(layer, values, Demands.avoiding(condition, counterexamples, 0), edges)


def cut_ranges(sizes: np.ndarray, intervals: int) -> np.ndarray:
    """[neurons, intervals + 1]: the ends of each neuron's intervals, given its largest size."""
    return KAPPA * sizes[:, None] * np.linspace(-1, 1, intervals + 1)


def localise(layer: HiddenLayer, values: np.ndarray, demands: Demands, edges: np.ndarray) -> np.ndarray:
    """[neurons], from 0 to 1, given the neurons' `values` [points, neurons] at the demands' points."""
    live = np.flatnonzero(edges[:, -1] > 0)
    gains = np.zeros(values.shape)
    if len(live):
        best = bound(layer, values, demands, live, edges[live]).ends.max(axis=(0, 3))
        now = demands.scores(layer.outputs(layer.next_layer.forward(values)))
        gains[:, live] = np.fmax(best - now[:, None], 0)
    return (gains / np.maximum(gains.max(axis=1, keepdims=True), 1e-300)).mean(axis=0)
