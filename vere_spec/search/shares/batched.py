"""Planes for the counting from the batched engine, for networks that are no chain of dense ReLU layers."""

from __future__ import annotations

import numpy as np
import torch

from vere_spec.bounds.batched.branching import input_scores, losses
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.crown import Objective, crown, propagate
from vere_spec.search.batched.strategy import torch_settings
from vere_spec.search.shares.outcomes import Outcomes


class Planes:
    def __init__(self, outcomes: Outcomes, threads: int) -> None:
        self._outcomes, self._threads, rounding = outcomes, threads, outcomes.rounding
        self._assembly = Assembly(outcomes.network, rounding, "cpu")
        self._circuit = circuit = self._assembly.circuit()
        self._box = rounding.box(outcomes.region.lower, outcomes.region.upper)
        rows = max(outcomes.rows, outcomes.network.inputs, *(circuit.neurons(i) for i in circuit.activations))
        self.capacity = max(1, circuit.capacity(circuit.last) // (2 * rows))
        """How many boxes to bound at once."""

    def __call__(self, boxes: np.ndarray) -> np.ndarray:
        """As `Tally.row`, for `boxes` [boxes, 2, inputs]."""
        with torch_settings(self._threads):
            starts = range(0, len(boxes), self.capacity)
            return np.concatenate([self._rows(boxes[at : at + self.capacity]) for at in starts])

    def _rows(self, boxes: np.ndarray) -> np.ndarray:
        tensor, outcomes, condition = self._assembly.tensor, self._outcomes, self._outcomes.region.condition
        lower, upper = tensor(np.clip(boxes, *self._box)).split(1, dim=1)
        relaxed, _, in_range = propagate(self._circuit, {0: (lower, upper)}, crown)
        rows = {self._assembly.output: tensor(condition.on_outputs)[None]}
        trace = relaxed.backward(Objective(rows, tensor(condition.offset)))
        slopes = trace.coefficients[0].expand(len(boxes), -1, -1)
        constants = torch.where(in_range[:, None], trace.constant - trace.slack, -torch.inf).expand(slopes.shape[:2])

        weights = torch.ones_like(constants)
        if outcomes.tolerance is None:  # only the open rows of the two likeliest outcomes
            heights = (constants + (slopes * relaxed.centre).sum(-1)).unflatten(1, (outcomes.count, -1))
            lowest = heights.amin(-1, keepdim=True)
            weights = (lowest >= lowest.topk(2, dim=1).values[:, 1:]).expand_as(heights).flatten(1) & (trace.bound <= 0)
        costs = {i: (weights[..., None] * loss).sum(1, keepdim=True) for i, loss in losses(relaxed, trace).items()}
        scores = input_scores(relaxed, costs, torch.arange(lower.shape[-1]))[:, None]
        scores = scores + 1e-3 * slopes.abs() * relaxed.radius
        return torch.cat([slopes, constants[..., None], scores.nan_to_num(0)], -1).numpy()
