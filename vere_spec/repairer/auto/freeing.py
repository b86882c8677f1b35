"""Which neurons a repair may change."""

from __future__ import annotations

import itertools

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Dense
from vere_spec.repairer.auto.metric import Freed
from vere_spec.repairer.task import Neuron, Task
from vere_spec.repairer.vere.hidden import hidden_layers
from vere_spec.repairer.vere.localise import significance

FREED_SHARE = 0.25
LOCALISED_POINTS = 8
INTERVALS = 4


def every_neuron(network: Network, layers: list[int]) -> Freed:
    return {node: np.arange(len(network.weighted(node).bias)) for node in layers}


def dense_layers(network: Network, layers: list[int]) -> list[int]:
    """Those behind the last convolution, which are cheap to reshape; all if the last one is a convolution."""
    dense = itertools.takewhile(lambda node: isinstance(network.nodes[node].operator, Dense), reversed(layers))
    return sorted(dense) or layers


def significant_neurons(task: Task, layers: list[int], x: np.ndarray) -> tuple[Freed, tuple[Neuron, ...]]:
    """In each dense hidden layer, the neurons that VeRe's fault localisation ranks highest; elsewhere, all."""
    network, freed, neurons = task.network, dict(every_neuron(task.network, layers)), []
    target = max(task.goal.targets, key=lambda target: len(target.counterexamples))
    points = task.rng.permutation(target.counterexamples if len(target.counterexamples) else target.weak_points)
    hidden = hidden_layers(network)
    for node in sorted(set(layers) & set(hidden)):
        scores = significance(hidden[node], x[:1024], points[:LOCALISED_POINTS], target.region.condition, INTERVALS)
        freed[node] = np.sort(np.argsort(-scores, kind="stable")[: max(8, int(FREED_SHARE * len(scores)))])
        neurons += [Neuron(network.layers.index(node) + 1, int(i), float(scores[i])) for i in freed[node]]
    return freed, tuple(neurons)
