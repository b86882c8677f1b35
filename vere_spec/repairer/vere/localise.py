"""Fault localisation (the paper's Algorithm 2): how much repairing each neuron could raise the score."""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.vere.lines import bound, run
from vere_spec.repairer.vere.score import Margin, Score
from vere_spec.repairer.vere.site import Site, Stages
from vere_spec.spec.region import Condition

KAPPA = 2.0
"""A neuron's range is this many times the largest size that it has on the samples, on both sides of zero."""


def hidden_layers(network: Network) -> tuple[int, ...]:
    """The nodes of the dense hidden layers that VeRe can work on."""
    return tuple(node for node in network.layers if Site.at(network, node))


def significance(
    network: Network, node: int, x: np.ndarray, counterexamples: np.ndarray, condition: Condition, intervals: int
) -> np.ndarray:
    """[neurons]: normalised repair significance, averaged over the counterexamples. `x` sets the neurons' ranges."""
    site = Site.at(network, node)
    if site is None:
        raise ValueError(f"node {node} is not one of hidden_layers(network)")
    values = site.values(counterexamples)
    if not len(values):
        return np.zeros(values.shape[1])
    edges = cut_ranges(np.abs(np.vstack([site.values(x), values])).max(axis=0), intervals)
    return localise(site.stages, values, Margin(condition, counterexamples), edges)


def cut_ranges(sizes: np.ndarray, intervals: int) -> np.ndarray:
    """[neurons, intervals + 1]: the ends of each neuron's intervals, given its largest size."""
    return KAPPA * sizes[:, None] * np.linspace(-1, 1, intervals + 1)


def localise(stages: Stages, values: np.ndarray, score: Score, edges: np.ndarray) -> np.ndarray:
    """[neurons], from 0 to 1, given the neurons' `values` [points, neurons] at the score's points."""
    live = np.flatnonzero(edges[:, -1] > 0)
    gains = np.zeros(values.shape)
    if len(live):
        best = bound(stages, values, score, live, edges[live]).ends.max(axis=(0, 3))
        gains[:, live] = np.fmax(best - score(run(stages, stages[0][0].forward(values)))[:, None], 0)
    return (gains / np.maximum(gains.max(axis=1, keepdims=True), 1e-300)).mean(axis=0)
