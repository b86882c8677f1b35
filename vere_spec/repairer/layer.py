"""One layer of a network at fixed points, with the change to its weights as the unknown."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Conv, Dense
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.minimal import Constraints, Norm


@dataclass(frozen=True, eq=False)
class Layer:
    """A change is [neurons, features]; with `biases`, its last column is the bias."""

    network: Network
    """From the last node in front of the layer that every path passes."""
    node: int
    x: np.ndarray
    """[points, inputs of `network`]"""
    biases: bool

    @classmethod
    def of(cls, network: Network, node: int, x: np.ndarray, biases: bool = False) -> Layer:
        operator = network.weighted(node)
        if not isinstance(operator, Dense | Conv) or (isinstance(operator, Conv) and operator.groups > 1):
            raise InputError(
                f"layer {network.layers.index(node) + 1} is neither dense nor an ungrouped convolution, "
                "so its smallest change cannot be found. Choose another layer or method."
            )
        first, rest = next((i, rest) for i in reversed(range(node)) if (rest := network.tail(i)))
        return cls(rest, node - first, network(x.astype(float), first), biases and operator.bias_slot is not None)

    @cached_property
    def features(self) -> np.ndarray:
        """[points, positions, features]: what the weights multiply."""
        operator = self.network.weighted(self.node)
        assert isinstance(operator, Dense | Conv)
        patches = operator.patches(self.network(self.x, self.network.nodes[self.node].inputs[0]))
        return np.pad(patches, [(0, 0), (0, 0), (0, 1)], constant_values=1) if self.biases else patches

    @cached_property
    def usage(self) -> np.ndarray:
        """[features]: the root mean square of each."""
        return np.sqrt(np.square(self.features).mean(axis=(0, 1)))

    @property
    def unchanged(self) -> np.ndarray:
        return np.zeros((len(self.network.weighted(self.node).weight), self.features.shape[2]))

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are linear in the change."""
        return all(isinstance(node.operator, Affine) for node in self.network.nodes[self.node :])

    def reach(self, point: int, cap: float, norm: Norm) -> np.ndarray:
        """[values]: how far a change of size `cap` can move each of the layer's values at one point."""
        dual = np.linalg.norm(self.features[point], 1 if norm == "linf" else np.inf, axis=1)
        return cap * np.tile(dual, len(self.unchanged))

    def outputs(self, change: np.ndarray) -> np.ndarray:
        return changed(self.network, {self.node: change})(self.x)

    def constraints(self, demands: Demands, change: np.ndarray) -> Constraints:
        """One row for each atom, on the network's tangent at `change`."""
        network = changed(self.network, {self.node: change})
        values, rows = network.trace(self.x), demands.rows
        if self.node < len(values) - 1:
            ends = (np.broadcast_to(unit, values[-1].shape) for unit in np.eye(network.outputs))
            slopes = np.stack([network.gradients(values, end, self.node)[self.node] for end in ends], axis=1)
            rows = sparse.csr_array(
                rows @ sparse.bsr_array((slopes, np.arange(len(slopes)), np.arange(len(slopes) + 1)))
            )
            rows.eliminate_zeros()
        return Constraints(self.features, rows, -demands.slack(values[-1])).beyond(-change)


def changed(network: Network, changes: dict[int, np.ndarray]) -> Network:
    """The network with a change added at each of these nodes, and nothing rounded."""
    nodes = list(network.nodes)
    for node, change in changes.items():
        old = network.weighted(node)
        width = old.weight[0].size
        weight = old.weight + change[:, :width].reshape(old.weight.shape)
        new = replace(old, weight=weight, bias=old.bias + change[:, width:].sum(axis=1))
        nodes[node] = replace(nodes[node], operator=new)
    return replace(network, nodes=tuple(nodes))


def rounded(network: Network, changes: dict[int, np.ndarray]) -> Network:
    """As `changed`, with the parameters that the model's file can hold."""
    exact = changed(network, changes)
    return network.with_layers_of(exact, changes)
