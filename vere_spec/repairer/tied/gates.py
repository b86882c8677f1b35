"""Neurons through which an input can still act outside the region of a rule with a condition.

They are in the first layer, are off throughout the region, and never change. Each face that cuts off some of the
domain gets one that measures how far beyond it a point lies, and one that adds the rule's input to that.
"""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Dense, Relu, Scale
from vere_spec.repairer.weight_bounds import bounded, bounds_of, parameters

MAX_SHARE = 1 / 4
"""The largest share of the layer that one rule takes."""
LEAST_CUT = 0.01
"""The share of the domain that a face must cut off."""
KNOTS = 0.5, 0.25, 0.75
"""Beyond a face of the rule's own input, further gates start at these quantiles, so that its effect can bend."""
RAMP, CLEARANCE = 1.0, 1e-3
"""How far beyond a face the input gets its whole effect, and how far it gets none, in standard deviations."""


def with_gates(
    network: Network, varied: tuple[int, ...], box: np.ndarray, x: np.ndarray
) -> tuple[Network, tuple[int, ...]]:
    """The network with gates in place of its least salient neurons at `x`, and those; none where they do not fit."""
    node, x = network.layers[0], x.astype(float)
    layer, end = network.weighted(node), _end(network)
    rows = _rows(varied, box, x)[: int(MAX_SHARE * len(layer.bias))]
    if not (end and len(rows)):
        return network, ()
    values, ends, changed = network.trace(x), bounds_of(layer), parameters(layer)
    probes = np.broadcast_to(np.arange(1, network.outputs + 1), values[-1].shape)  # a Softmax's outputs sum to 1
    saliencies = np.abs(network.gradients(values, probes)[end] * (values[end] - values[end].mean(axis=0))).mean(axis=0)
    neurons = np.argsort(np.where(np.equal(*ends).all(axis=1), np.inf, saliencies))[: len(rows)]
    rows *= np.median(values[end].std(axis=0)) / (x @ rows[:, :-1].T).std(axis=0)[:, None]
    for scale in map(network.weighted, range(end, node, -1)):
        rows[:, -1] -= scale.bias[neurons]
        rows /= scale.weight[neurons, None]
    images = network(np.vstack([np.zeros(network.inputs), np.eye(network.inputs)]), network.nodes[node].inputs[0])
    weight = np.linalg.lstsq(images[1:] - images[0], rows[:, :-1].T)[0].T
    weight[np.abs(weight) < 1e-9 * np.abs(weight).max(axis=1, keepdims=True)] = 0
    changed[neurons] = np.column_stack([weight, rows[:, -1] - weight @ images[0]])
    network = network.with_parameters({node: (changed[:, :-1], changed[:, -1])})
    ends[:, neurons] = parameters(network.weighted(node))[neurons]
    return bounded(network, {node: ends}), tuple(neurons.tolist())


def _rows(varied: tuple[int, ...], box: np.ndarray, x: np.ndarray) -> np.ndarray:
    """[gates, inputs + 1]: affine functions of the inputs that are negative throughout the box, the best first."""
    unit, spreads, first, further = np.eye(x.shape[1] + 1), x.std(axis=0), [], []
    for sign, limits in zip((-1, 1), box, strict=True):
        distances = sign * (x - limits) / np.where(spreads, spreads, np.inf) - CLEARANCE
        for i in np.flatnonzero((distances > 0).mean(axis=0) > LEAST_CUT):
            first.append(beyond := sign * (unit[i] - limits[i] * unit[-1]) / spreads[i] - CLEARANCE * unit[-1])
            if i in varied:
                further += [beyond - knot * unit[-1] for knot in np.quantile(distances[distances[:, i] > 0, i], KNOTS)]
            moving = (j for j in varied if j != i and box[0, j] < box[1, j])
            first += [beyond + RAMP * (unit[j] - box[1, j] * unit[-1]) / np.ptp(box[:, j]) for j in moving]
    return np.reshape(first + further, (-1, len(unit)))


def _end(network: Network) -> int | None:
    """The node that a plain Relu reads, if only scaling lies between that and a dense first layer with a bias."""
    end = first = network.layers[0]
    nodes, layer = network.nodes, network.weighted(first)
    while end + 1 < len(nodes) and isinstance(scale := nodes[end + 1].operator, Scale) and scale.weight.all():
        end += 1
    chained = all([i for i, node in enumerate(nodes) if j in node.inputs] == [j + 1] for j in range(first, end + 1))
    plain = chained and isinstance(relu := nodes[end + 1].operator, Relu) and not relu.leak
    affine = all(isinstance(node.operator, Affine) for node in nodes[1:first])
    return end if plain and affine and isinstance(layer, Dense) and layer.bias_slot else None
