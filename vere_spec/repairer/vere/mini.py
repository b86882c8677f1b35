"""The mini-network `alpha * neuron(inputs) + beta` that stands in for one neuron, and its training by Adam."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vere_spec.repairer.adam import Adam
from vere_spec.repairer.vere.hidden import HiddenLayer, MiniNetwork

WIDTH = 768
"""How many of a neuron's in-weights may change: those whose inputs vary most."""
DIRECTIONS = 64
"""How many of the inputs' principal directions are whitened."""
FLOOR = 0.15
"""Directions with less than this share of the widest one's spread are not stretched further: they are mostly noise."""
STEPS = 100
RATE = 0.2
SATURATION = 4
"""Beyond about this input, an activation that saturates is flat."""


@dataclass(frozen=True, eq=False)
class Whitening:
    """Centres the layer's inputs and whitens their principal directions, so that one step size suits any model."""

    columns: np.ndarray  # the inputs that are used
    centre: np.ndarray  # [columns]
    axes: np.ndarray  # [columns, directions], orthonormal
    shrink: np.ndarray  # [directions]
    scale: float

    @classmethod
    def of(cls, inputs: np.ndarray, centred: bool, rng: np.random.Generator) -> Whitening:
        inputs = inputs[rng.permutation(len(inputs))[:4096]]
        columns = np.sort(np.argsort(-inputs.var(axis=0), kind="stable")[:WIDTH])
        inputs = inputs[:, columns]
        centre = inputs.mean(axis=0) * centred
        spread = (inputs - centre) / len(inputs) ** 0.5
        sketch = np.linalg.qr(spread.T @ (spread @ rng.standard_normal((len(centre), DIRECTIONS), np.float32))).Q
        _, sizes, turn = np.linalg.svd(spread @ sketch, full_matrices=False)
        floor = max(float(sizes[-1]), FLOOR * float(sizes[0])) or 1.0
        shrink = 1 - floor / np.maximum(sizes, floor)
        return cls(columns, centre, sketch @ turn.T, shrink, 1 / (floor * len(centre) ** 0.5))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """A symmetric map: it takes centred inputs to coordinates, and a step in coordinates to one in weights."""
        return (rows - (rows @ self.axes * self.shrink) @ self.axes.T) * self.scale


def train(
    layer: HiddenLayer,
    minis: Sequence[MiniNetwork],
    sizes: np.ndarray,
    inputs: np.ndarray,
    wanted: np.ndarray,
    weights: np.ndarray,
    basis: Whitening,
) -> list[MiniNetwork]:
    """Improve each mini-network on its own, all in one batch. `sizes` [minis] are the scales of the neurons' values.

    The loss is the squared distance from the `wanted` intervals [2, minis, points] at the layer's `inputs`, times
    `weights` [points]. A bias that the file lacks stays zero, and so does a beta that it has no place for.
    """
    kind, response = inputs.dtype, layer.response(minis, inputs)
    activation, sizes, weights = response.activation, sizes[:, None].astype(kind), weights.astype(kind)
    out_gain, out_shift = response.out_gain / sizes, response.out_shift / sizes
    lower, upper = wanted.astype(kind) / sizes
    reach = np.full_like(sizes, SATURATION) if activation.saturates else 1 / np.maximum(np.abs(out_gain), 1e-12)
    reach *= response.gain != 0
    ones = np.full(len(inputs), layer.operator.bias_slot is not None, kind)
    features = np.column_stack([basis.apply(inputs[:, basis.columns] - basis.centre), ones])
    has_beta = layer.next_layer.bias_slot is not None

    # A row holds the change in the in-weights and bias in units of `reach`, then alpha - 1, then beta / size.
    now = np.zeros((len(minis), features.shape[1] + 2), kind)
    adam, best, lowest = Adam(now), now.copy(), np.full(len(now), np.inf)
    for rate in np.linspace(RATE, RATE / 20, STEPS).tolist():
        sums = response.sums + (reach * now[:, :-2]) @ features.T
        active = activation.forward(sums)
        value, alpha = out_gain * active + out_shift, 1 + now[:, -2:-1]
        output = alpha * value + now[:, -1:]
        error = output - np.minimum(np.maximum(output, lower), upper)
        pull = error * weights
        loss = np.vecdot(error, pull)
        best[loss < lowest], lowest = now[loss < lowest], np.fmin(loss, lowest)
        inner = activation.backward(pull * (alpha * out_gain * reach), active, sums)[0]
        gradient = np.column_stack([inner @ features, np.vecdot(pull, value), has_beta * pull.sum(axis=1)])
        now = now - adam.step(gradient, rate)

    changes = reach * best[:, :-2] / np.where(response.gain, response.gain, 1)
    steps, in_weights = basis.apply(changes[:, :-1]), np.array([mini.weight for mini in minis])
    in_weights[:, basis.columns] += steps
    scalars = np.column_stack([changes[:, -1] - steps @ basis.centre, 1 + best[:, -2], sizes[:, 0] * best[:, -1]])
    return [
        MiniNetwork(old.neuron, weight, old.bias + bias, alpha * old.alpha, alpha * old.beta + beta)
        for old, weight, (bias, alpha, beta) in zip(minis, in_weights, scalars.tolist(), strict=True)
    ]
