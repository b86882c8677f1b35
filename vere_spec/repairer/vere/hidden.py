"""A dense hidden layer as VeRe sees it: what feeds its neurons, and what follows them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Activation, Dense, Operator, Scale, Weighted
from vere_spec.repairer.layer import Layer

NEEDED = "a dense hidden layer with unshared weights and only dense layers, constant scaling and activations behind it"


class MiniNetwork(NamedTuple):
    """`alpha * neuron(inputs) + beta` with new in-weights and bias, which takes the place of one neuron."""

    neuron: int
    weight: np.ndarray
    bias: float
    alpha: float
    beta: float


class Response(NamedTuple):
    """Some mini-networks at some points. All arrays but `sums` are [neurons, 1]."""

    sums: np.ndarray  # [neurons, points]: what enters the activation
    gain: np.ndarray  # the Scale in front of the activation, already applied to `sums`
    activation: Activation
    out_gain: np.ndarray
    out_shift: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.out_gain * self.activation.forward(self.sums) + self.out_shift


@dataclass(frozen=True, eq=False)
class HiddenLayer(Layer):
    """The Dense `node`, an activation, and the Dense `next_node`, with any Scale between them.

    A neuron's value is what the next layer takes in.
    """

    next_node: int
    number: int
    """Counted from 1 along the model's layers."""

    @classmethod
    def at(cls, network: Network, node: int) -> HiddenLayer | None:
        """None unless `node` is such a layer, and all that follows it is a chain that can be bounded."""
        layer, tail = Layer(network, node), network.tail(node)
        if not isinstance(layer.operator, Dense) or tail is None or not tail.is_sequential:
            return None
        if not all(isinstance(step, Dense | Scale | Activation) and not step.may_fail for step in layer.later):
            return None
        steps = [i for i, operator in enumerate(layer.later, node + 1) if not isinstance(operator, Scale)]
        if len(steps) < 2 or steps[1] not in network.layers:
            return None
        is_hidden = isinstance(network.nodes[steps[0]].operator, Activation)
        return cls(network, node, steps[1], network.layers.index(node) + 1) if is_hidden else None

    @cached_property
    def next_layer(self) -> Weighted:
        """In the type that searches run in."""
        return self.network.weighted(self.next_node).astype(self.network.working_type)

    @cached_property
    def behind(self) -> list[Operator]:
        """The operators behind the next layer, in that type too."""
        return [node.operator.astype(self.network.working_type) for node in self.network.nodes[self.next_node + 1 :]]

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return super().inputs(x.astype(self.network.working_type))

    def values(self, x: np.ndarray) -> np.ndarray:
        """[points, neurons]"""
        return self.network(x.astype(self.network.working_type), self.next_node - 1)

    def outputs(self, sums: np.ndarray) -> np.ndarray:
        """The network's outputs, given those of the next layer."""
        for operator in self.behind:
            sums = operator.forward(sums)
        return sums

    def original(self, neuron: int) -> MiniNetwork:
        return MiniNetwork(neuron, self.operator.weight[neuron], float(self.operator.bias[neuron]), 1.0, 0.0)

    def response(self, minis: Sequence[MiniNetwork], inputs: np.ndarray) -> Response:
        neurons, weights, biases, alpha, beta = map(np.array, zip(*minis, strict=True))
        between = self.later[: self.next_node - self.node - 1]
        middle, activation = next((i, each) for i, each in enumerate(between) if isinstance(each, Activation))
        gain, shift = _composed(between[:middle], neurons)
        out_gain, out_shift = _composed(between[middle + 1 :], neurons)
        parts = gain * biases + shift, gain, alpha * out_gain, alpha * out_shift + beta
        offset, gain, out_gain, out_shift = (part[:, None].astype(inputs.dtype) for part in parts)
        sums = gain * (weights.astype(inputs.dtype) @ inputs.T) + offset
        return Response(sums, gain, activation, out_gain, out_shift)

    def folded(self, minis: Iterable[MiniNetwork]) -> Network:
        """The network with these in place: alpha scales a neuron's out-weights, and beta moves the next biases."""
        weight, bias = map(np.copy, self.network.parameters(self.node))
        out_weight, out_bias = map(np.copy, self.network.parameters(self.next_node))
        for mini in minis:
            weight[mini.neuron], bias[mini.neuron] = mini.weight, mini.bias
            out_bias += mini.beta * out_weight[:, mini.neuron]
            out_weight[:, mini.neuron] *= mini.alpha
        return self.network.with_parameters({self.node: (weight, bias), self.next_node: (out_weight, out_bias)})


def hidden_layers(network: Network) -> dict[int, HiddenLayer]:
    """Those that VeRe can work on, by node."""
    return {node: layer for node in network.layers if (layer := HiddenLayer.at(network, node))}


def _composed(scales: list[Operator], neurons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gain and shift that these Scales apply to each neuron."""
    gain, shift = np.ones(len(neurons)), np.zeros(len(neurons))
    for scale in scales:
        assert isinstance(scale, Scale)
        gain, shift = gain * scale.weight[neurons], shift * scale.weight[neurons] + scale.bias[neurons]
    return gain, shift
