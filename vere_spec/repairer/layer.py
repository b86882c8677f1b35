"""One layer whose weights a repair changes, and its place in the network."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Operator, Weighted

Changes = dict[int, np.ndarray]
"""What is added at each changed node: [neurons, weights of each], and the bias as a further column if it changes."""


@dataclass(frozen=True, eq=False)
class Layer:
    network: Network
    node: int

    @property
    def operator(self) -> Weighted:
        return self.network.weighted(self.node)

    @property
    def later(self) -> list[Operator]:
        return [node.operator for node in self.network.nodes[self.node + 1 :]]

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are linear in the layer's weights."""
        return all(isinstance(operator, Affine) for operator in self.later)

    @cached_property
    def cut(self) -> int:
        """The last node in front of the layer that every path passes. What lies before it runs once for each point."""
        return next(node for node in reversed(range(self.node)) if self.network.tail(node))

    @cached_property
    def top(self) -> Layer:
        """The same layer, in the network that starts at the cut."""
        return Layer(self.network.tail(self.cut) or self.network, self.node - self.cut)

    def at_cut(self, x: np.ndarray) -> np.ndarray:
        """[points, inputs of `top.network`]"""
        return self.network(x, self.cut)

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """[points, inputs of the layer]"""
        return self.network(x, self.network.nodes[self.node].inputs[0])

    def changed(self, change: np.ndarray) -> Network:
        return changed(self.network, {self.node: change})


def changed(network: Network, changes: Changes) -> Network:
    """The network with the changes added, and nothing rounded."""
    nodes = list(network.nodes)
    for node, change in changes.items():
        old = network.weighted(node)
        width = old.weight[0].size
        weight = old.weight + change[:, :width].reshape(old.weight.shape)
        new = replace(old, weight=weight, bias=old.bias + change[:, width:].sum(axis=1))
        nodes[node] = replace(nodes[node], operator=new)
    return replace(network, nodes=tuple(nodes))


def rounded(network: Network, changes: Changes) -> Network:
    """As `changed`, with the parameters that the model's file can hold."""
    return network.with_layers_of(changed(network, changes), changes)
