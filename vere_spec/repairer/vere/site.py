"""A dense hidden layer as VeRe sees it: what feeds its neurons, and what follows them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Dense, Operator, Relu, Scale, Sigmoid, Tanh, Weighted

ACTIVATIONS = (Relu, Sigmoid, Tanh)

Stages = list[tuple[Dense, Operator | None]]


class Patch(NamedTuple):
    """A neuron's new in-weights and bias, and the map `alpha * value + beta` that follows it."""

    neuron: int
    weight: np.ndarray
    bias: float
    alpha: float
    beta: float


class Response(NamedTuple):
    """Some patched neurons at some points. All but `sums` are [neurons, 1]."""

    sums: np.ndarray  # [neurons, points]: what enters the activation
    gain: np.ndarray  # the Scale in front of the activation, already applied to `sums`
    activation: Operator
    out_gain: np.ndarray
    out_shift: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.out_gain * self.activation.forward(self.sums) + self.out_shift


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

    @property
    def layer(self) -> Weighted:
        return self.network.weighted(self.node)

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """[points, inputs of the layer]."""
        return self.network(x.astype(self.network.working_type), self.network.nodes[self.node].inputs[0])

    def values(self, x: np.ndarray) -> np.ndarray:
        """[points, neurons]."""
        return self.network(x.astype(self.network.working_type), self.reader - 1)

    def unpatched(self, neuron: int) -> Patch:
        return Patch(neuron, self.layer.weight[neuron], float(self.layer.bias[neuron]), 1.0, 0.0)

    def response(self, patches: Sequence[Patch], inputs: np.ndarray) -> Response:
        neurons, weights, biases, alpha, beta = map(np.array, zip(*patches, strict=True))
        between = [node.operator for node in self.network.nodes[self.node + 1 : self.reader]]
        middle = next(i for i, operator in enumerate(between) if not isinstance(operator, Scale))
        (gain, shift), (out_gain, out_shift) = _line(between[:middle], neurons), _line(between[middle + 1 :], neurons)
        parts = gain * biases + shift, gain, alpha * out_gain, alpha * out_shift + beta
        offset, gain, out_gain, out_shift = (part[:, None].astype(inputs.dtype) for part in parts)
        sums = gain * (weights.astype(inputs.dtype) @ inputs.T) + offset
        return Response(sums, gain, between[middle], out_gain, out_shift)

    def patched(self, patches: Iterable[Patch]) -> Network:
        """Alpha scales a neuron's out-weights, and beta moves the next layer's biases."""
        reader = self.network.weighted(self.reader)
        weight, bias, out_weight, out_bias = map(
            np.copy, (self.layer.weight, self.layer.bias, reader.weight, reader.bias)
        )
        for patch in patches:
            weight[patch.neuron], bias[patch.neuron] = patch.weight, patch.bias
            out_weight[:, patch.neuron] *= patch.alpha
            out_bias += patch.beta * reader.weight[:, patch.neuron]
        return self.network.with_parameters({self.node: (weight, bias), self.reader: (out_weight, out_bias)})

    @cached_property
    def stages(self) -> Stages:
        """What follows the neurons, as affine maps that each end in an activation, but for the last."""
        stages: Stages = []
        affine: Dense | None = None
        for node in self.network.nodes[self.reader :]:
            if isinstance(node.operator, Dense | Scale):
                affine = _after(affine, node.operator)
            else:
                stages.append((affine or _identity(node.size), node.operator))
                affine = None
        stages.append((affine or _identity(self.network.outputs), None))
        return [(dense.astype(self.network.working_type), activation) for dense, activation in stages]


def _line(scales: list[Operator], neurons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gain and shift that these Scales apply to each neuron."""
    gain, shift = np.ones(len(neurons)), np.zeros(len(neurons))
    for scale in scales:
        assert isinstance(scale, Scale)
        gain, shift = gain * scale.weight[neurons], shift * scale.weight[neurons] + scale.bias[neurons]
    return gain, shift


def _identity(size: int) -> Dense:
    return Dense(np.eye(size), np.zeros(size))


def _after(first: Dense | None, second: Dense | Scale) -> Dense:
    """The one map that applies both."""
    if first is None:
        return second if isinstance(second, Dense) else Dense(np.diag(second.weight), second.bias)
    weight = second.weight @ first.weight if isinstance(second, Dense) else second.weight[:, None] * first.weight
    return Dense(weight, second.forward(first.bias[None])[0])
