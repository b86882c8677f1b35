"""Freeing neurons by Optimal Brain Surgeon (Hassibi and Stork, NeurIPS 1992): the others take over their work."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Dense, Relu, Scale
from vere_spec.repairer.auto.distillation import Distillation
from vere_spec.repairer.auto.kfac import FULL_FACTOR_LIMIT

MAX_PRUNED = 1 / 3
"""The largest share of a layer that is taken."""
RIDGE = 1e-7
PROBES = 3
"""How many random vectors estimate the loss's curvature."""
SHORTLIST = 4, 16
"""So many of the least salient neurons are tried for real: in most layers, and in the last, where a trial is cheap."""


def relu_tail(body: Network) -> list[int]:
    """The dense layers with biases that the body ends with, if there are several with a Relu between each two.

    Entrywise scalings may stand between them too.
    """
    layers, relus = list[int](), 1
    for i, node in reversed(list(enumerate(body.nodes))):
        layer = node.operator
        if node.inputs != (i - 1,) or node.size > FULL_FACTOR_LIMIT or not body.tail(i - 1):
            break
        if isinstance(layer, Dense) and layer.weight_slot and layer.bias_slot and relus == 1:
            layers, relus = [i, *layers], 0
        elif isinstance(layer, Relu) and not layer.leak and layers:
            relus += 1
        elif not (isinstance(layer, Scale) and layer.weight.all() and layers):
            break
    return layers if len(layers) > 1 else []


def relu_chain(body: Network) -> list[int]:
    """The `relu_tail`, if it is the whole body but for a scaling in front."""
    layers = relu_tail(body) if body.is_sequential and body.inputs <= FULL_FACTOR_LIMIT else []
    if not layers or layers != list(range(layers[0], len(body.nodes), 2)):
        return []
    front = body.nodes[1 : layers[0]]
    return layers if all(isinstance(node.operator, Affine) and node.size == body.inputs for node in front) else []


class _Layer:
    """One hidden layer's neurons in the order in which pruning them costs least. The bias is the last neuron."""

    def __init__(self, top: Network, loss: Distillation, gradients: np.ndarray) -> None:
        """`top` starts at its values, which are `loss.x`. `gradients` are [probes, points, next layer's sums]."""
        self._top, self._loss, self._gradients = top, loss, gradients
        rows = np.column_stack([loss.x, np.ones(len(loss.x))])
        sizes = np.sqrt(np.square(rows).mean(axis=0))
        self._sizes = np.maximum(sizes, 1e-3 * sizes[:-1].mean() + 1e-30)
        self._rows = rows / self._sizes
        self._moment = self._weighted_moment(np.linalg.norm(gradients, axis=(0, 2)))
        self._outgoing = [np.column_stack(top.parameters(1)) * self._sizes]
        flat = gradients.reshape(-1, gradients.shape[2])
        self._curvature = flat.T @ flat
        self._pruned: list[int] = []

    def without(self, count: int) -> tuple[list[int], np.ndarray, np.ndarray]:
        """So many neurons, and the next layer's weight and bias once the others stand in for them."""
        while len(self._pruned) < count:
            trials = {neuron: self._replaced(neuron) for neuron in self._shortlist()}
            self._pruned.append(min(trials, key=lambda neuron: self._trial(trials[neuron])))
            self._outgoing.append(trials[self._pruned[-1]])
        outgoing = self._outgoing[count] / self._sizes
        return self._pruned[:count], outgoing[:, :-1], outgoing[:, -1]

    def _weighted_moment(self, sensitivity: np.ndarray) -> np.ndarray:
        weights = sensitivity.astype(float) + 0.1 * float(sensitivity.mean()) + 1e-30
        rows = self._rows * (weights / np.linalg.norm(weights))[:, None]
        return rows.T @ rows + RIDGE * np.eye(rows.shape[1])

    def _shortlist(self) -> list[int]:
        left, outgoing = np.delete(np.arange(len(self._sizes)), self._pruned), self._outgoing[-1]
        effects = np.einsum("ij,ij->j", outgoing[:, left], self._curvature @ outgoing[:, left])
        saliencies = effects / np.diag(np.linalg.inv(self._moment[np.ix_(left, left)]))
        order = np.argsort(saliencies[:-1])[: SHORTLIST[len(self._top.layers) == 1]]
        return left[order[saliencies[order] <= 1000 * saliencies[order[0]]]].tolist()

    def _replaced(self, neuron: int) -> np.ndarray:
        """The outgoing weights, with the neuron's regression on the others in its place."""
        outgoing, others = self._outgoing[-1].copy(), np.delete(np.arange(len(self._sizes)), [*self._pruned, neuron])
        effects = self._gradients @ outgoing[:, neuron].astype(self._gradients.dtype)
        moment = self._weighted_moment(np.linalg.norm(effects, axis=0))  # where this neuron matters
        shares = np.linalg.solve(moment[np.ix_(others, others)], moment[others, neuron])
        outgoing[:, others] += np.outer(outgoing[:, neuron], shares)
        outgoing[:, neuron] = 0
        return outgoing

    def _trial(self, outgoing: np.ndarray) -> float:
        weights = outgoing / self._sizes
        top = self._top.with_parameters({1: (weights[:, :-1], weights[:, -1])})
        return float(np.nan_to_num(self._loss(top(self._loss.x))[0], nan=np.inf))


class Pruner:
    """The neurons that each hidden layer of a `relu_chain` can do without."""

    def __init__(self, body: Network, chain: list[int], loss: Distillation, rng: np.random.Generator) -> None:
        self._body, self._chain, self._loss, self._values = body, chain, loss, body.trace(loss.x)
        self._probes = [loss.probes(rng) for _ in range(PROBES)]
        self._layers: dict[int, _Layer] = {}

    def _layer(self, following: int) -> _Layer:
        """The hidden layer in front of that node."""
        if following not in self._layers:
            body, values, top = self._body, self._values, self._body.tail(following - 1)
            assert top
            gradients = np.array([body.gradients(values, probe, until=following)[following] for probe in self._probes])
            self._layers[following] = _Layer(top, replace(self._loss, x=values[following - 1]), gradients)
        return self._layers[following]

    def free(self, counts: list[int]) -> tuple[dict[int, tuple[np.ndarray, np.ndarray]], list[list[int]]]:
        """Every layer's parameters with so many neurons of each hidden layer cut off on both sides, and those."""
        (weight, bias), freed = map(np.copy, self._body.parameters(self._chain[0])), []
        parameters = {self._chain[0]: (weight, bias)}
        for node, count in zip(self._chain[1:], counts, strict=True):
            neurons, *following = self._layer(node).without(count) if count else ([], *self._body.parameters(node))
            weight[neurons], bias[neurons] = 0, 0
            weight, bias = parameters[node] = np.copy(following[0]), np.copy(following[1])
            freed.append(neurons)
        return parameters, freed
