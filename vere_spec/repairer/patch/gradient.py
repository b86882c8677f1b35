"""A start for the local search of a hidden layer, by projected gradient steps. It needs no feasible tangent."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.operators import Relu
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer, changed
from vere_spec.repairer.minimal import Norm, size

STEPS = 400


def climb(layer: Layer, demands: Demands, radius: float, leak: float, norm: Norm, budget: Budget) -> np.ndarray | None:
    """The smallest change seen that meets the demands. The radius shrinks while they are met, and grows while not.

    Gradients find the slope `leak` in a neuron that is off, so that they can switch it on.
    """
    leaky, best = _leaky(layer.network, leak), None
    change, momentum, energy = layer.unchanged, layer.unchanged, layer.unchanged
    for step in range(STEPS):
        if budget.spent:
            break
        values = changed(layer.network, {layer.node: change}).trace(layer.x)
        slack = demands.slack(values[-1])
        atoms = demands.best_atoms(slack)
        met = bool((slack[atoms] >= 0).all())
        if met and (best is None or size(change, norm) < size(best, norm)):
            best = change
        pace = 1.0 if best is None else 1.02 - step / STEPS
        radius *= 1 - 0.05 * pace if met else 1 + 0.05 * pace
        weights = np.maximum(-slack[atoms], 0) if not met else slack[atoms] == slack[atoms].min()
        at_end = (weights @ demands.rows[atoms]).reshape(values[-1].shape)
        at_layer = leaky.gradients(values, at_end, layer.node)[layer.node]
        gradient = np.tensordot(at_layer.reshape(len(layer.x), len(change), -1), layer.features, ((0, 2), (0, 1)))
        gradient /= np.linalg.norm(gradient) or 1
        momentum, energy = 0.8 * momentum + 0.2 * gradient, 0.95 * energy + 0.05 * gradient**2
        move = momentum / np.sqrt(energy + 1e-30) if norm == "linf" else momentum
        change = _project(change + 0.1 * pace * radius * move, radius, norm)
    return best


def _leaky(network: Network, leak: float) -> Network:
    def relaxed(operator: Relu) -> Relu:
        return Relu(max(operator.leak, leak))

    nodes = (replace(n, operator=relaxed(n.operator)) if isinstance(n.operator, Relu) else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))


def _project(change: np.ndarray, radius: float, norm: Norm) -> np.ndarray:
    """The nearest change of at most this size."""
    if norm == "linf":
        return change.clip(-radius, radius)
    largest = np.sort(np.abs(change), axis=None)[::-1]
    threshold = ((np.cumsum(largest) - radius) / np.arange(1, change.size + 1)).max(initial=0)
    return change - change.clip(-threshold, threshold)
