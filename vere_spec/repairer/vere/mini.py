"""The mini-network `alpha * neuron(inputs) + beta` that stands in for one neuron, and its training by Adam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vere_spec.operators import Relu
from vere_spec.repairer.vere.site import Patch, Site

WIDTH = 768
"""How many of a neuron's in-weights may change: those whose inputs vary most."""
DIRECTIONS = 64
"""How many of the inputs' main directions are evened out."""
FLOOR = 0.15
"""Directions with less than this share of the widest one's spread are not stretched further: they are mostly noise."""
STEPS = 100
RATE = 0.2
DECAYS = 0.8, 0.95
"""Of Adam's two averages: shorter than usual, because the gradients are exact and the run is short."""


class Goal(NamedTuple):
    """For each neuron and point, the interval that the mini-network's value should lie in."""

    lower: np.ndarray  # [neurons, points]
    upper: np.ndarray


class Lesson(NamedTuple):
    inputs: np.ndarray  # [points, inputs of the layer]
    goal: Goal
    shares: np.ndarray  # [points]: their weights in the loss


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The layer's inputs, centred and with their main directions evened out, so that one step size suits any model."""

    columns: np.ndarray  # the inputs that are used
    centre: np.ndarray  # [columns]
    axes: np.ndarray  # [columns, directions], orthonormal
    shrink: np.ndarray  # [directions]
    scale: float

    @classmethod
    def of(cls, inputs: np.ndarray, centred: bool, rng: np.random.Generator) -> Coordinates:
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

    def even(self, rows: np.ndarray) -> np.ndarray:
        """A symmetric map: it takes centred inputs to coordinates, and a step in coordinates to one in weights."""
        return (rows - (rows @ self.axes * self.shrink) @ self.axes.T) * self.scale


def train(site: Site, patches: Sequence[Patch], sizes: np.ndarray, lesson: Lesson, basis: Coordinates) -> list[Patch]:
    """Improve each patch on its own, all in one batch. `sizes` [patches] are the scales of the neurons' values.

    The loss is the weighted squared distance from the goal. A bias that the file lacks stays zero, and so does a beta
    that it has no place for.
    """
    kind, response = lesson.inputs.dtype, site.response(patches, lesson.inputs)
    sizes = sizes[:, None].astype(kind)
    out_gain, out_shift = response.out_gain / sizes, response.out_shift / sizes
    lower, upper = (end.astype(kind) / sizes for end in lesson.goal)
    reach = 1 / np.maximum(np.abs(out_gain), 1e-12) if isinstance(response.activation, Relu) else np.full_like(sizes, 4)
    reach *= response.gain != 0
    ones = np.full(len(lesson.inputs), site.layer.bias_slot is not None, kind)
    features = np.column_stack([basis.even(lesson.inputs[:, basis.columns] - basis.centre), ones])
    shares = lesson.shares.astype(kind)
    has_beta = site.network.weighted(site.reader).bias_slot is not None

    def loss_and_gradient(now: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row holds the change in the in-weights and bias in units of `reach`, alpha - 1, and beta / size."""
        active = response.activation.forward(response.sums + (reach * now[:, :-2]) @ features.T)
        value, alpha = out_gain * active + out_shift, 1 + now[:, -2:-1]
        output = alpha * value + now[:, -1:]
        error = output - np.minimum(np.maximum(output, lower), upper)
        pull = error * shares
        inner = response.activation.backward(pull * (alpha * out_gain * reach), active)[0]
        gradient = np.column_stack([inner @ features, np.vecdot(pull, value), has_beta * pull.sum(axis=1)])
        return np.vecdot(error, pull), gradient

    best = _adam(loss_and_gradient, np.zeros((len(patches), features.shape[1] + 2), kind))
    changes = reach * best[:, :-2] / np.where(response.gain, response.gain, 1)
    steps, weights = basis.even(changes[:, :-1]), np.array([patch.weight for patch in patches])
    weights[:, basis.columns] += steps
    biases, alphas, betas = changes[:, -1] - steps @ basis.centre, 1 + best[:, -2], sizes[:, 0] * best[:, -1]
    return [
        Patch(old.neuron, weight, old.bias + bias, alpha * old.alpha, alpha * old.beta + beta)
        for old, weight, bias, alpha, beta in zip(
            patches, weights, *np.array([biases, alphas, betas]).tolist(), strict=True
        )
    ]


def _adam(loss_and_gradient: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], now: np.ndarray) -> np.ndarray:
    """For each row of `now`, the lowest point on its own path."""
    best, lowest, mean, square = now.copy(), np.full(len(now), np.inf), np.zeros_like(now), np.zeros_like(now)
    first, second = DECAYS
    for step, rate in enumerate(np.linspace(RATE, RATE / 20, STEPS).tolist(), 1):
        loss, gradient = loss_and_gradient(now)
        best[loss < lowest], lowest = now[loss < lowest], np.fmin(loss, lowest)
        mean += (1 - first) * (gradient - mean)
        square += (1 - second) * (gradient**2 - square)
        now = now - rate / (1 - first**step) * mean / (np.sqrt(square / (1 - second**step)) + 1e-12)
    return best
