"""A network cut in front of the layers that may change, so that the fixed part runs once for each point."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.auto.metric import Freed

MOST_ENTRIES = 2**25
"""Of the freed layers' inputs in one batch. A convolution has a copy of its window for each position."""


class Cut:
    def __init__(self, body: Network, freed: Freed) -> None:
        self.body = body
        self.node = next(i for i in range(min(freed) - 1, -1, -1) if body.tail(i))
        self.top = body.tail(self.node) or body
        self.freed = {node - self.node: neurons for node, neurons in freed.items()}
        """Numbered as in `top`."""

    @property
    def largest_batch(self) -> int:
        layers = ((self.top.nodes[node].size, self.top.weighted(node)) for node in self.freed)
        return max(64, MOST_ENTRIES // sum(size // len(layer.bias) * layer.weight[0].size for size, layer in layers))

    def features(self, x: np.ndarray) -> np.ndarray:
        return self.body(x, self.node)

    def damage(self, damage: Damage) -> Damage:
        return replace(damage, x=self.features(damage.x))

    def joined(self, top: Network, network: Network | None = None) -> Network:
        """The body, or a `network` that starts with it, with the parameters of `top`."""
        return (network or self.body).with_parameters({i + self.node: top.parameters(i) for i in self.freed})
