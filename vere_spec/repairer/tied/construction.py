"""Bounds on the weights under which a rule over two runs is true, whatever the other weights are.

Each neuron gets a role: it rises with the input, falls with it, is blind to it, or is free because the rule's outputs
do not read it. The roles at a weight's two ends fix its sign.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.tied.slopes import slopes_behind
from vere_spec.repairer.weight_bounds import WeightBounds, bounds_of, parameters
from vere_spec.spec.property import Property
from vere_spec.spec.relation import Relation

ROOM = 0.9
"""The share of a tolerance that the weights may use. The rest is for rounding."""
LEAST_SLOPE = 1e-3
"""For a Relu that is off, so that its outgoing weights still tell which role suits it."""

Roles = dict[int, np.ndarray]
"""For each layer that may change, [2, neurons]: whether each may rise with the input, and whether it may fall."""


@dataclass(frozen=True, eq=False)
class Construction:
    """For one rule with `ignores`, `rises` or `falls`."""

    prop: Property
    relation: Relation
    layers: list[int]
    """The nodes that may change."""
    gates: tuple[int, ...] = ()
    """Neurons of the first layer that are off throughout the rule's regions, and stay so."""

    def signs(self, network: Network, x: np.ndarray, share: float) -> WeightBounds | None:
        """None if no roles make the rule true, as when the input has a path round all layers that may change.

        About `share` of a hidden layer's neurons carry the input: those that carry most of its effect at `x`. Where
        the weights make the rule true as they are, they keep their roles.
        """
        present = self._present_roles(network)
        if self._excess(network) <= 1:
            return self._sign_bounds(network, present)
        blind = {node: np.zeros_like(roles) for node, roles in present.items()}
        roles = self._chosen_roles(network, x, share) if share and self.has_carriers else blind
        for node in self.layers:  # another rule's gates cannot change
            roles[node] = np.where(np.equal(*bounds_of(network.weighted(node))).all(axis=1), present[node], roles[node])
        excess = self._excess(network, blind if self._is_scaled else roles)  # `sizes` does the rest
        return self._sign_bounds(network, roles) if excess <= 1 else None

    def sizes(self, network: Network) -> WeightBounds:
        """For `ignores ... within`: no weight on the input's paths grows, and the first shrink as far as is needed."""
        if not self._is_scaled:
            return {}
        present, bounds = self._present_roles(network), {}
        blind = {node: np.zeros_like(roles) for node, roles in present.items()}
        first, factor = self._sign_bounds(network, blind), 1 / max(1.0, self._excess(network))
        for node, read in self._read(network).items():
            weight = parameters(network.weighted(node))
            if node in first:
                weight = np.where(np.isfinite(first[node][0]), factor * weight, weight)
            ends = np.stack([np.minimum(weight, 0), np.maximum(weight, 0)])
            bounds[node] = np.where(read.any(axis=0), ends, np.reshape([-np.inf, np.inf], (2, 1, 1)))
        return bounds

    @property
    def has_carriers(self) -> bool:
        """Whether any neuron may read the input. A one-hot group's order is no matter of single weights' signs."""
        return self._is_scaled or (self.relation.is_monotone and len(self.relation.varied) == 1)

    @property
    def _is_scaled(self) -> bool:
        return self.relation.kind == "ignores" and self.relation.tolerance > 0

    @cached_property
    def box(self) -> np.ndarray:
        """[2, inputs]: round the rule's regions."""
        corners = np.array([corner for region in self.prop.regions for corner in (region.lower, region.upper)])
        return np.stack([corners.min(axis=0), corners.max(axis=0)])

    @property
    def _range(self) -> float:
        """How far the input can move."""
        return float(np.ptp(self.box[:, self.relation.varied], axis=0).max())

    def _slopes(self, network: Network, roles: Roles | None = None) -> list[np.ndarray]:
        """Those of each node. A layer with `roles` passes on these in place of its own, if the input reaches it."""
        found = [np.zeros((2, network.inputs))]
        found[0][: 1 + (len(self.relation.varied) > 1), list(self.relation.varied)] = 1
        for i, node in enumerate(network.nodes[1:], 1):
            given = [found[j] for j in node.inputs]
            if roles and i in roles and given[0].any():
                found.append(roles[i].repeat(node.size // roles[i].shape[1], axis=1).astype(float))
            else:
                found.append(slopes_behind(node.operator, node.size, *given))
            if i == self.layers[0]:
                found[i][:, self.gates] = 0
        return found

    def _excess(self, network: Network, roles: Roles | None = None) -> float:
        """The most that an output can move in a way that the rule forbids, over what it tolerates."""
        relation = self.relation
        slopes = self._slopes(network, roles)[-1][:, list(relation.outputs) or slice(None)]
        wrong = slopes[{"rises": 1, "falls": 0}.get(relation.kind, slice(None))].max()
        if wrong and self._is_scaled:
            return float(wrong * self._range / (ROOM * relation.tolerance))
        return np.inf if wrong else 0.0

    def _read(self, network: Network, roles: Roles | None = None) -> dict[int, np.ndarray]:
        """For each layer that the input reaches, [2, parameters]: whether what they read rises, or falls."""
        slopes = self._slopes(network, roles)
        seen = {node: slopes[network.nodes[node].inputs[0]] for node in self.layers}
        read = {node: network.weighted(node).patches(each).any(axis=1) for node, each in seen.items() if each.any()}
        return {node: np.pad(each, [(0, 0), (0, 1)]) for node, each in read.items()}

    def _sign_bounds(self, network: Network, roles: Roles) -> WeightBounds:
        bounds = {}
        for node, read in self._read(network, roles).items():
            not_negative, not_positive = ~roles[node].T @ read[::-1], ~roles[node].T @ read
            if not_negative.any() or not_positive.any():
                bounds[node] = np.stack([np.where(not_negative, 0, -np.inf), np.where(not_positive, 0, np.inf)])
        return bounds

    def _present_roles(self, network: Network) -> Roles:
        slopes = self._slopes(network)
        by_neuron = {node: slopes[node].reshape(2, len(network.weighted(node).bias), -1) for node in self.layers}
        return {node: each.max(axis=2) > 0 for node, each in by_neuron.items()}

    def _chosen_roles(self, network: Network, x: np.ndarray, share: float) -> Roles:
        """A neuron's direction is the one that suits the outputs on average."""
        relation, varied, x = self.relation, list(self.relation.varied), x.astype(float)
        if len(varied) > 1 or len(relation.outputs) > 1:
            return {node: np.ones_like(roles) for node, roles in self._present_roles(network).items()}
        higher = x.copy()
        higher[:, varied] += 1 if varied[0] in self.prop.regions[0].whole else 0.01 * self._range
        values, later = network.trace(x), network.trace(higher)
        falls = (later[-1] - values[-1])[:, relation.outputs].mean() < 0
        at_end = np.zeros(values[-1].shape)
        at_end[:, relation.outputs] = -1 if (relation.kind == "falls" if relation.is_monotone else falls) else 1
        nodes = tuple(replace(node, operator=node.operator.with_least_slope(LEAST_SLOPE)) for node in network.nodes)
        gradients, roles = replace(network, nodes=nodes).gradients(values, at_end), {}
        for node in self.layers:
            shape = len(x), len(network.weighted(node).bias), -1
            effects = gradients[node].reshape(shape).sum(axis=(0, 2))
            carried = (gradients[node] * (later[node] - values[node])).reshape(shape).sum(axis=(0, 2))
            # In the last two layers, a neuron's outgoing weights fit its role as they are.
            count = len(effects) if node in network.layers[-2:] else np.ceil(share * len(effects))
            carries = np.argsort(np.argsort(-carried)) < count
            roles[node] = (carries & np.stack([effects > 0, effects < 0])) | (effects == 0)
        return roles
