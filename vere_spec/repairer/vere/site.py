"""A dense hidden layer as VeRe sees it: what feeds its neurons, and what follows them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.operators import Dense, Operator, Relu, Scale, Sigmoid, Tanh

ACTIVATIONS = (Relu, Sigmoid, Tanh)


@dataclass(frozen=True, eq=False)
class Site:
    """The Dense `node`, an activation, and the Dense `reader`, with any Scale between them.

    A neuron's value is what `reader` takes in.
    """

    network: Network
    node: int
    reader: int

    @classmethod
    def at(cls, network: Network, node: int) -> Site | None:
        """None unless `node` is such a layer, and all that follows it is a chain that can be bounded."""
        tail = network.tail(node)
        if not isinstance(network.nodes[node].operator, Dense) or tail is None or not tail.is_sequential:
            return None
        operators = [later.operator for later in tail.nodes[1:]]
        if not all(isinstance(operator, (Dense, Scale, *ACTIVATIONS)) for operator in operators):
            return None
        steps = [i for i, operator in enumerate(operators, node + 1) if not isinstance(operator, Scale)]
        if len(steps) < 2 or steps[1] not in network.layers:
            return None
        return cls(network, node, steps[1]) if isinstance(network.nodes[steps[0]].operator, ACTIVATIONS) else None

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """[points, inputs of the layer]."""
        return self.network(x.astype(self.network.working_type), self.network.nodes[self.node].inputs[0])

    def values(self, x: np.ndarray) -> np.ndarray:
        """[points, neurons]."""
        return self.network(x.astype(self.network.working_type), self.reader - 1)

    def stages(self) -> list[tuple[Dense, Operator | None]]:
        """What follows the neurons, as affine maps that each end in an activation, but for the last."""
        stages: list[tuple[Dense, Operator | None]] = []
        affine: Dense | None = None
        for node in self.network.nodes[self.reader :]:
            if isinstance(node.operator, Dense | Scale):
                affine = _after(affine, node.operator)
            else:
                stages.append((affine or _identity(node.size), node.operator))
                affine = None
        stages.append((affine or _identity(self.network.outputs), None))
        return [(dense.astype(self.network.working_type), activation) for dense, activation in stages]


def _identity(size: int) -> Dense:
    return Dense(np.eye(size), np.zeros(size))


def _after(first: Dense | None, second: Dense | Scale) -> Dense:
    """The one map that applies both."""
    if first is None:
        return second if isinstance(second, Dense) else Dense(np.diag(second.weight), second.bias)
    weight = second.weight @ first.weight if isinstance(second, Dense) else second.weight[:, None] * first.weight
    return Dense(weight, second.forward(first.bias[None])[0])
