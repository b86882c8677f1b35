"""Where to split: each rule gives an index into a domain's bounds for every domain of a batch."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import dot
from vere_spec.bounds.batched.ascent import P, coefficients
from vere_spec.bounds.batched.crown import Relaxed, Trace


def input_scores(relaxed: Relaxed, trace: Trace) -> Tensor:
    """[domains, inputs]: each neuron's loss, spread over the inputs in proportion to how much they widen it."""
    radius, rows = (relaxed.upper - relaxed.lower) / 2, coefficients(relaxed, trace)
    spreads, scores = [torch.diag_embed(radius[:, 0])], 1e-9 * radius
    for i, step in enumerate(relaxed.circuit.steps[1:-1], 1):
        if relaxation := relaxed.relaxations.get(i):
            spread = spreads[step.inputs[0]]
            blame = relaxation.loss(rows[i]) / (spread.abs().sum(1, keepdim=True) + 1e-30)
            scores = scores + dot(spread.abs(), blame)[:, None]
            spreads.append(spread * relaxation.slope)
        else:
            spreads.append(relaxed.circuit.linears[i].apply(*(spreads[j] for j in step.inputs)))
    return scores[:, 0]


def neuron_scores(relaxed: Relaxed, trace: Trace, values: dict[int, Tensor]) -> Tensor:
    """[domains, neurons]"""
    scores = []
    for i, rows in coefficients(relaxed, trace).items():
        part, act = relaxed.relaxations[i], relaxed.circuit.activations[i]
        z = values[relaxed.circuit.steps[i].inputs[0]].clamp(part.lower, part.upper)
        rule = P.get("R", 0)
        icpt = (-rows).clamp(min=0) * part.gap
        prim = (-rows).clamp(min=0) * (part.slope * z + part.intercept - act(z)).clamp(min=0)
        if rule == 0:
            s = icpt + 0.01 * part.loss(rows)
        if rule == 1:
            s = part.loss(rows)
        if rule == 2:
            s = prim + 0.01 * part.loss(rows)
        if rule == 3:
            s = prim + icpt * P.get("K", 0.5) + 0.01 * part.loss(rows)
        scores.append(s + 1e-9 * part.gap)
    return torch.cat(scores, -1)[:, 0]
