"""Planes below a clause's constraints, and the part of a box that they leave for the clause."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Planes
from vere_spec.bounds.batched.crown import Objective, Relaxed, finite_or_lowest
from vere_spec.bounds.batched.forms import Forms
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.batched.quadratic import quadratic_correction

COMBINING_STEPS = 12


class Cuts(NamedTuple):
    """Planes that are at most zero wherever the clause holds. In them, the box is `-1 <= e <= 1`."""

    bound: Tensor
    """[boxes, rows]: the plane's least value in the box."""
    slopes: Tensor
    """[boxes, rows, free inputs], in `e`."""
    scores: Tensor
    """[boxes, rows, free inputs]: about what each input's width costs the bound."""
    slack: Tensor
    """[boxes, rows]: what rounding costs it."""

    def only_where(self, in_range: Tensor) -> Cuts:
        """With cuts that say nothing in the other boxes."""
        others = ~in_range[:, None]
        bound, slack = self.bound.masked_fill(others, -math.inf), self.slack.masked_fill(others, math.inf)
        return Cuts(bound, self.slopes, self.scores.masked_fill(others[..., None], 0), slack)

    def clipped(self, lower: Tensor, upper: Tensor, own: float) -> Span:
        """From its lowest corner, a plane can go only so far along each input before it passes zero."""
        room = -self.bound[..., None] / self.slopes.abs() * ((upper - lower) / 2)
        room = (room + own * (room + lower.abs() + upper.abs()) + 1e-150).nan_to_num(math.inf, math.inf, math.inf)
        highest = torch.where(self.slopes > 0, lower + room, upper).amin(1, keepdim=True)
        lowest = torch.where(self.slopes < 0, upper - room, lower).amax(1, keepdim=True)
        return torch.maximum(lower, lowest), torch.minimum(upper, highest)

    def best_weights(self) -> Tensor:
        """[boxes, 1, rows]: about the combination of the planes with the highest bound, by exponentiated gradients."""
        reach = self.slopes.abs().sum(-1)[:, None]
        scale = 1 / (reach + self.bound.abs()[:, None] / 100 + 1e-150)
        centres, slopes = (self.bound[:, None] + reach) * scale, self.slopes * scale.mT
        logits = torch.zeros_like(centres)
        best, highest = logits, torch.full_like(centres[..., :1], -math.inf)
        for step in range(COMBINING_STEPS):
            weights = logits.softmax(-1)
            values = (centres - (weights @ slopes).sign() @ slopes.mT).nan_to_num(-1e9, -1e9, -1e9)
            bound = (weights * values).sum(-1, keepdim=True)
            best, highest = torch.where(bound > highest, weights, best), torch.maximum(bound, highest)
            logits = logits + 2 * 0.85**step * values
        weights = (best * scale).nan_to_num(0, 0, 0)
        return weights / (weights.sum(-1, keepdim=True) + 1e-150)


def clause_cuts(relaxed: Relaxed, forms: Forms, members: Tensor) -> Cuts:
    """One for each of the outputs `members` [boxes, constraints], and a last one for their best combination."""
    rows = torch.nn.functional.one_hot(members, relaxed.circuit.steps[-1].size).to(relaxed.lower.dtype)
    cuts = weighted_cuts(relaxed, forms, rows)
    if members.shape[1] == 1:
        return cuts
    combined = weighted_cuts(relaxed, forms, cuts.best_weights() @ rows)
    return Cuts(*(torch.cat(parts, 1) for parts in zip(cuts, combined, strict=True)))


def weighted_cuts(relaxed: Relaxed, forms: Forms, weights: Tensor) -> Cuts:
    """For each row of `weights` [boxes, rows, constraints], of which none is negative."""
    circuit, free = relaxed.circuit, forms.free
    trace = relaxed.backward(Objective({circuit.last: weights}))
    bound, slopes = trace.bound, (trace.coefficients[0] * relaxed.radius)[..., free]
    scores = {False: torch.zeros_like(slopes), True: torch.zeros_like(slopes)}  # by whether they are of products
    for step, rows in trace.coefficients.items():
        if part := relaxed.relaxations.get(step):
            moves = forms.on_inputs(circuit.steps[step].inputs[0]).abs()
            scores[isinstance(part, Planes)] += part.loss(rows) / (moves.sum(1, keepdim=True) + 1e-150) @ moves.mT
    if correction := quadratic_correction(relaxed, forms, trace, slopes):
        tilted, before = slopes + correction.slopes, slopes.abs().sum(-1)
        after = tilted.abs().sum(-1)
        own = circuit.rounding.own * (bound.abs() + before + after)
        corrected = finite_or_lowest(bound + before + correction.constant - after - own)
        is_better = (corrected > bound)[..., None]
        bound, slopes = torch.maximum(bound, corrected), torch.where(is_better, tilted, slopes)
        left = scores[True] * correction.unexplained[..., None] / 2 + correction.losses
        scores[True] = torch.where(is_better, left, scores[True])
    return Cuts(bound, slopes, scores[False] + scores[True], torch.zeros_like(bound) + trace.slack)
