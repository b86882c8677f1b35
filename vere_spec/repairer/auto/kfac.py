"""K-FAC (Martens and Grosse, ICML 2015): coordinates for weight changes in which squared length approximates the loss.

The loss's Gauss-Newton matrix is taken as one Kronecker product for each layer: of the second moments of its inputs,
and of the gradients at its neurons. Whitening both turns least loss into least distance.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.distillation import Distillation
from vere_spec.repairer.layer import Changes, rounded
from vere_spec.repairer.weight_bounds import BoundedSlot, Projection

HIDDEN_DAMPING = 0.5, 1e-3
"""What is added to the neurons' and the inputs' factor, relative to their unweighted diagonals.

A hidden neuron that is off has no gradient, yet a large step would switch it on; hence so much."""
LAST_DAMPING = 1e-4, 1e-4
FULL_FACTOR_LIMIT = 1100
"""A wider factor is approximated by its diagonal."""
MAX_BATCH, MAX_ENTRIES = 4096, 2**25
"""The most points in a batch, and inputs of its layers. A convolution has a copy of its window for each position."""

Step = list[np.ndarray]
"""One whitened [neurons, inputs + 1] matrix for each layer."""


def length(step: Step) -> float:
    return sum(float(np.vdot(part, part)) for part in step) ** 0.5 + 1e-30


def batch_limit(network: Network, layers: list[int]) -> int:
    operators = ((network.nodes[node].size, network.weighted(node)) for node in layers)
    entries = sum(size // len(layer.bias) * layer.weight[0].size for size, layer in operators)
    return min(MAX_BATCH, max(64, MAX_ENTRIES // entries))


def _whitener(rows: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """`W` such that `W @ W.T` inverts the damped `rows.T @ rows`. A vector stands for a diagonal matrix."""
    diagonal = np.einsum("ij,ij->j", rows, rows).astype(np.float64)
    damping = damping + 1e-5 * diagonal + 0.01 * damping.mean() + 1e-30
    if rows.shape[1] > FULL_FACTOR_LIMIT:
        return (1 / np.sqrt(diagonal + damping)).astype(rows.dtype)
    precise = rows.astype(np.float64)
    return np.linalg.inv(np.linalg.cholesky(precise.T @ precise + np.diag(damping))).T.astype(rows.dtype)


def _inverse(whitener: np.ndarray) -> np.ndarray:
    """Of the factor that it whitens."""
    precise = whitener.astype(float)
    return np.diag(precise**2) if whitener.ndim == 1 else precise @ precise.T


def _times(rows: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    return rows * whitener if whitener.ndim == 1 else rows @ whitener


@dataclass(frozen=True)
class Jacobian:
    """Rows of derivatives in whitened coordinates. A dense layer's rows are outer products, and are kept as such."""

    factors: list[tuple[np.ndarray, np.ndarray]]
    """For each layer, [rows, positions, neurons] and [rows, positions, inputs]."""

    def gram(self) -> np.ndarray:
        total = np.zeros((len(self.factors[0][0]),) * 2)
        for left, right in self.factors:
            if left.shape[1] == 1:
                total += (left[:, 0] @ left[:, 0].T) * (right[:, 0] @ right[:, 0].T)
            else:
                rows = (left.transpose(0, 2, 1) @ right).reshape(len(left), -1)
                total += rows @ rows.T
        return total

    def times(self, step: Step) -> np.ndarray:
        """[rows]"""
        parts = zip(self.factors, step, strict=True)
        products = (((_flat(left) @ part) * _flat(right)).reshape(len(left), -1) for (left, right), part in parts)
        return np.sum([product.sum(axis=1) for product in products], axis=0)

    def combine(self, multipliers: np.ndarray) -> Step:
        """The sum of the rows with these weights."""
        return [
            _flat(left * multipliers.astype(left.dtype)[:, None, None]).T @ _flat(right) for left, right in self.factors
        ]


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


class Kfac:
    def __init__(self, network: Network, layers: list[int], loss: Distillation, rng: np.random.Generator) -> None:
        self._layers, self._whiteners, self._projections = layers, [], {}
        values = network.trace(loss.x)
        gradients = network.gradients(values, loss.probes(rng), until=layers[0])
        for node in layers:
            left, right = _factors(network, node, values, gradients)
            hidden = node != network.layers[-1]
            of_neurons, of_inputs = HIDDEN_DAMPING if hidden else LAST_DAMPING
            activation = node + hidden if gradients[node + hidden].shape == gradients[node].shape else node
            outer = gradients[activation].reshape(len(left), left.shape[2], -1)
            sensitivity = np.linalg.norm(left, axis=2, keepdims=True)
            sensitivity += 0.1 * sensitivity.mean() + 1e-20
            weighted = _flat(right * (sensitivity / np.linalg.norm(sensitivity.astype(float)).astype(left.dtype)))
            on_neurons = _whitener(_flat(left), of_neurons * (outer * outer).sum(axis=(0, 2)))
            on_inputs = _whitener(weighted, of_inputs * (_flat(right) ** 2).mean(axis=0))
            self._whiteners.append((on_neurons, on_inputs))
            if isinstance((layer := network.weighted(node)).weight_slot, BoundedSlot):
                self._projections[node] = Projection(layer, _inverse(on_neurons), _inverse(on_inputs))

    def jacobian(self, network: Network, values: list[np.ndarray], at_end: np.ndarray) -> Jacobian:
        """One row for each point of a trace: the derivative of `at_end[point] @ output`."""
        gradients = network.gradients(values, at_end, until=self._layers[0])
        pairs = zip((_factors(network, node, values, gradients) for node in self._layers), self._whiteners, strict=True)
        return Jacobian([(_whiten(left, g), _whiten(right, a)) for (left, right), (g, a) in pairs])

    def gradient(self, network: Network, values: list[np.ndarray], at_end: np.ndarray) -> Step:
        """The sum of the rows that `jacobian` would give."""
        pairs = zip(layer_gradients(network, self._layers, values, at_end).values(), self._whiteners, strict=True)
        return [_times(_times(part, a).T, g).T for part, (g, a) in pairs]

    def moved(self, network: Network, step: Step) -> Network:
        parts = zip(self._layers, self._whiteners, step, strict=True)
        changes = {node: _times(_times(part, a.T).T, g.T).T for node, (g, a), part in parts}
        for node, projection in self._projections.items():
            changes[node] = projection(network.weighted(node), changes[node])
        return rounded(network, changes)


def layer_gradients(network: Network, layers: list[int], values: list[np.ndarray], at_end: np.ndarray) -> Changes:
    """Of the sum of `at_end * outputs` over a trace, in each layer's weights and bias."""
    gradients = network.gradients(values, at_end, until=layers[0])
    pairs = {node: _factors(network, node, values, gradients) for node in layers}
    return {node: _flat(left).T @ _flat(right) for node, (left, right) in pairs.items()}


def _factors(
    network: Network, node: int, values: list[np.ndarray], gradients: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients at a layer's neurons [points, positions, neurons], and its inputs [points, positions, inputs]."""
    layer = network.weighted(node)
    seen = layer.patches(values[network.nodes[node].inputs[0]])
    constant = np.full((*seen.shape[:2], 1), layer.bias_slot is not None, seen.dtype)
    left = gradients[node].reshape(len(seen), len(layer.bias), -1).transpose(0, 2, 1)
    return left, np.concatenate([seen, constant], axis=2)


def _whiten(factor: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    return _times(_flat(factor), whitener).reshape(factor.shape)


def least_distance(gram: np.ndarray, needed: np.ndarray, softness: float) -> np.ndarray:
    """The multipliers of the shortest step `d` with `J @ d >= needed`, given `gram = J @ J.T`.

    `softness` lets each row fall short in proportion to its multiplier, so that rows in conflict still get an answer.
    """
    from scipy.linalg import solve_triangular
    from scipy.optimize import nnls

    if not (np.isfinite(gram).all() and np.isfinite(needed).all()):  # earlier steps have diverged
        return np.zeros(len(gram))
    lengths = np.sqrt(np.diag(gram)) + 1e-300
    lengths = np.maximum(lengths, 1e-6 * lengths.max())
    factor = np.linalg.cholesky(gram / lengths / lengths[:, None] + softness * np.eye(len(gram)))
    goal = solve_triangular(factor, needed / lengths, lower=True, check_finite=False)
    scale = np.abs(goal).max() + 1e-300
    return nnls(factor.T, goal / scale, maxiter=50 * len(gram))[0] * scale / lengths
