"""Folding the scalings between dense layers, such as a BatchNormalization, into those layers and out again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Scale


def folded(body: Network, chain: list[int]) -> Network:
    """The same function, in which the scalings behind the first layer of a `relu_tail` do nothing."""
    parameters, nodes = {}, list(body.nodes)
    for node in chain:
        (weight, bias), (before, shift), (after, offset) = body.parameters(node), *_scalings(body, chain, node)
        parameters[node] = after[:, None] * weight * before, after * (weight @ shift + bias) + offset
    for i, each in enumerate(nodes[chain[0] :], chain[0]):
        if isinstance(each.operator, Scale):
            nodes[i] = replace(each, operator=Scale(np.ones(each.size), np.zeros(each.size)))
    return replace(body, nodes=tuple(nodes)).with_parameters(parameters)


def unfolded(body: Network, chain: list[int], changed: Network) -> Network:
    """`body` with the function of `changed`, which was made from its `folded` form."""
    parameters = {}
    for node in chain:
        (weight, bias), (before, shift), (after, offset) = changed.parameters(node), *_scalings(body, chain, node)
        weight = weight / after[:, None] / before
        parameters[node] = weight, (bias - offset) / after - weight @ shift
    return body.with_parameters(parameters)


def _scalings(body: Network, chain: list[int], node: int) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """The factors and shifts between a layer and the Relu in front of it, and the one behind it."""

    def run(nodes: Iterable[int]) -> list[int]:
        return sorted(takewhile(lambda i: isinstance(body.nodes[i].operator, Scale), nodes))

    def composed(nodes: list[int], size: int) -> tuple[np.ndarray, np.ndarray]:
        factor, shift = np.ones(size), np.zeros(size)
        for weight, bias in map(body.parameters, nodes):
            factor, shift = weight * factor, weight * shift + bias
        return factor, shift

    outputs, inputs = body.weighted(node).weight.shape
    before, after = run(range(node - 1, chain[0], -1)), run(range(node + 1, len(body.nodes)))
    return composed(before, inputs), composed(after, outputs)
