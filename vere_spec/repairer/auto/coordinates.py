"""Standardised coordinates for weight changes, in which a step means the same whatever the model's units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.layer import Changes, rounded
from vere_spec.repairer.weight_bounds import BoundedSlot, bounds_of, parameters

LEAST_INFLUENCE = 0.1
"""An input counts as moving its layer by at least this share of what the median one does."""


class Coordinates:
    """A unit step in all of a neuron's weights moves it by about its own standard deviation.

    Each weight acts on its input less that input's mean, over its standard deviation. Means and a bias's step come
    from the points to keep, `x`. The spreads for weights also count the `weak` points, at which alone a neuron may be
    on. The `fixed` neurons never move.
    """

    def __init__(
        self, network: Network, layers: list[int], x: np.ndarray, weak: np.ndarray, fixed: Mapping[int, Sequence[int]]
    ) -> None:
        self._layers, self._means, self._steps = layers, [], []
        values, silent = (each.trace(np.vstack([x, weak])) for each in (network, _without(network, fixed)))
        for node in layers:
            layer = network.weighted(node)
            seen, has_bias = layer.patches(values[network.nodes[node].inputs[0]]), layer.bias_slot is not None
            means = seen[: len(x)].mean(axis=(0, 1), dtype=float) * has_bias
            spreads = np.sqrt(np.square(seen - means.astype(seen.dtype)).mean(axis=(0, 1), dtype=float))
            sums = silent[node].reshape(len(seen), len(layer.bias), -1)
            of_neurons, of_biases = (part.std(axis=(0, 2), dtype=float) for part in (sums, sums[: len(x)]))
            shares = layer.weight.reshape(len(of_neurons), -1) / np.where(of_neurons, of_neurons, np.inf)[:, None]
            norms = np.linalg.norm(shares, axis=0)
            influences = spreads * norms
            least = LEAST_INFLUENCE * np.median(influences[influences > 0]) if influences.any() else 1.0
            of_inputs = norms / (influences + least) / len(norms) ** 0.5
            self._means.append(means)
            self._steps.append(np.column_stack([np.outer(of_neurons, of_inputs), of_biases / 2 * has_bias]))
        self.size = sum(steps.size for steps in self._steps)

    def gradient(self, of_parameters: Changes) -> np.ndarray:
        """[size], from the gradient in each layer's weights and bias."""
        parts = []
        for node, means, steps in zip(self._layers, self._means, self._steps, strict=True):
            part = of_parameters[node]
            parts.append(steps * (part - np.outer(part[:, -1], np.append(means, 0))))
        return np.concatenate([part.ravel() for part in parts])

    def moved(self, network: Network, step: np.ndarray) -> Network:
        changes, start = {}, 0
        for node, means, steps in zip(self._layers, self._means, self._steps, strict=True):
            change = changes[node] = steps * step[start : start + steps.size].reshape(steps.shape)
            if isinstance((layer := network.weighted(node)).weight_slot, BoundedSlot):  # before the bias makes up
                change[:] = change.clip(*(bounds_of(layer) - parameters(layer)))
            change[:, -1] -= change[:, :-1] @ means
            start += steps.size
        return rounded(network, changes)


def _without(network: Network, neurons: Mapping[int, Sequence[int]]) -> Network:
    parameters = {node: tuple(map(np.copy, network.parameters(node))) for node in neurons}
    for node, (weight, bias) in parameters.items():
        weight[list(neurons[node])], bias[list(neurons[node])] = 0, 0
    return network.with_parameters({node: (weight, bias) for node, (weight, bias) in parameters.items()})
