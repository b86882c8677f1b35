"""Bounds on single weights, such as zeros and signs. A layer carries them, so every change to it keeps within them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Slot, Weighted

WeightBounds = Mapping[int, np.ndarray]
"""For each bounded layer, [2, neurons, weights of each + 1]: the least and the greatest `parameters`."""

ITERATIONS = 12
"""Of ADMM for each projection. It goes on from the last one's multipliers, so a few suffice."""


@dataclass(frozen=True)
class BoundedSlot(Slot):
    bounds: np.ndarray = field(kw_only=True, compare=False)

    def rounded(self, parameter: np.ndarray) -> np.ndarray:
        return super().rounded(parameter.clip(*self.bounds.reshape(2, *parameter.shape)))


def parameters(layer: Weighted) -> np.ndarray:
    """[neurons, weights of each + 1], with the bias last."""
    return np.column_stack([layer.weight.reshape(len(layer.bias), -1), layer.bias])


def bounds_of(layer: Weighted) -> np.ndarray:
    """[2, neurons, weights of each + 1]"""
    bounds = np.stack([np.full((len(layer.bias), layer.weight[0].size + 1), end) for end in (-np.inf, np.inf)])
    for slot, columns in (layer.weight_slot, slice(-1)), (layer.bias_slot, -1):
        if isinstance(slot, BoundedSlot):
            bounds[:, :, columns] = slot.bounds
    return bounds


def is_within_bounds(network: Network) -> bool:
    layers = map(network.weighted, network.layers)
    return all((parameters(layer).clip(*bounds_of(layer)) == parameters(layer)).all() for layer in layers)


def bounded(network: Network, bounds: WeightBounds) -> Network:
    """The same weights, of which any changed copy lies within these bounds and any earlier ones."""

    def within(slot: Slot | None, ends: np.ndarray) -> Slot | None:
        return slot and BoundedSlot(*(getattr(slot, each.name) for each in fields(Slot)), bounds=ends)

    nodes = list(network.nodes)
    for node, ends in bounds.items():
        layer = network.weighted(node)
        ends = ends.clip(*bounds_of(layer))
        weight_slot, bias_slot = within(layer.weight_slot, ends[:, :, :-1]), within(layer.bias_slot, ends[:, :, -1])
        nodes[node] = replace(nodes[node], operator=replace(layer, weight_slot=weight_slot, bias_slot=bias_slot))
    return replace(network, nodes=tuple(nodes))


class Projection:
    """Onto one layer's bounds, in a metric that is a Kronecker product. It uses ADMM (Boyd et al., 2011).

    Weights without bounds make up for the others by least squares, so the bias takes over a zeroed input's mean.
    """

    def __init__(self, layer: Weighted, of_neurons: np.ndarray, of_inputs: np.ndarray) -> None:
        """The two factors are those of the metric's inverse. The last input is the bias's."""
        bounds = bounds_of(layer)
        self._columns = columns = np.flatnonzero(np.isfinite(bounds).any(axis=(0, 1)))
        own = of_inputs[np.ix_(columns, columns)]
        self._regression = np.linalg.solve(own, of_inputs[columns])
        spreads = [np.sqrt(np.diag(factor)) for factor in (of_neurons, own)]
        (first, self._left), (second, self._right) = (
            np.linalg.eigh(factor / np.outer(spread, spread))
            for factor, spread in zip((of_neurons, own), spreads, strict=True)
        )
        variances, self._scale = np.outer(first, second), np.outer(*spreads)
        self._shrinkage, self._bounds = variances / (1 + variances), bounds[:, :, columns] / self._scale
        self._multipliers = np.zeros(self._scale.shape)

    def __call__(self, layer: Weighted, change: np.ndarray) -> np.ndarray:
        """The nearest change to the layer's `parameters` that leaves them within the bounds."""
        present = parameters(layer)[:, self._columns] / self._scale
        inside, wanted = present.clip(*self._bounds), present + change[:, self._columns] / self._scale
        for _ in range(ITERATIONS):
            pull = self._left.T @ (inside - self._multipliers - wanted) @ self._right
            near = wanted + self._left @ (self._shrinkage * pull) @ self._right.T + self._multipliers
            inside = near.clip(*self._bounds)
            self._multipliers = near - inside
        return np.asarray(change + ((inside - wanted) * self._scale) @ self._regression)
