"""A network cut in front of the layers that may change, so that the fixed part runs once for each point."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.auto.metric import Freed


class Cut:
    def __init__(self, body: Network, freed: Freed) -> None:
        self.body = body
        self.node = next(i for i in range(min(freed) - 1, -1, -1) if body.tail(i))
        self.top = body.tail(self.node) or body
        self.freed = {node - self.node: neurons for node, neurons in freed.items()}
        """Numbered as in `top`."""

    def features(self, x: np.ndarray) -> np.ndarray:
        return self.body(x, self.node)

    def damage(self, damage: Damage) -> Damage:
        return replace(damage, x=self.features(damage.x))

    def joined(self, top: Network, network: Network | None = None) -> Network:
        """The body, or a `network` that starts with it, with the parameters of `top`."""
        return (network or self.body).with_parameters({i + self.node: top.parameters(i) for i in self.freed})
