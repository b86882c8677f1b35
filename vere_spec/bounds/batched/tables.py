"""Lookup tables and linear splines, written as `relu(x + shifts) @ weights`.

Intervals let each ReLU move by itself. But all follow one `x`, so the sum is least and greatest at a knot or an end.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.linear import Convolution, Diagonal, Gather, Matrix, Span
from vere_spec.operators import Relu

if TYPE_CHECKING:
    from vere_spec.bounds.batched.crown import Relaxed

MOST_ENTRIES = 2**24
"""Of the ReLUs' values at all knots."""


def table_span(relaxed: Relaxed, step: int, span: Span) -> Span:
    """The `span` of an affine step before its own rounding, or a narrower one if it sums a table."""
    circuit = relaxed.circuit
    if (weights := _weights(circuit, step, len(relaxed.lower))) is None:
        return span
    (relu,), knots = circuit.steps[step].inputs, weights.shape[1]
    (source,), part = circuit.steps[relu].inputs, relaxed.relaxations[relu]
    bias, own = circuit.linears[source].bias, circuit.rounding.own
    assert bias is not None
    shifts, errors, lower, upper = (
        each.unflatten(-1, (-1, knots)) for each in (bias, relaxed.errors[source], part.lower, part.upper)
    )
    least, most = (lower - shifts - 2 * errors).amax(-1, True), (upper - shifts + 2 * errors).amin(-1, True)
    x = torch.cat([least, most, (-shifts).clamp(least, most)], -1)
    values = (x[..., None] + shifts[:, None]).relu() @ weights.T
    slack = errors * (most + shifts + errors >= 0) + own * (torch.maximum(-least, most) + shifts.abs())
    low, high = values.amin(-2) - slack @ weights.abs().T, values.amax(-2) + slack @ weights.abs().T
    constant = circuit.linears[step].bias
    low, high = (end.mT.flatten(-2) + (0 if constant is None else constant) for end in (low, high))
    return torch.fmax(span[0], low), torch.fmin(span[1], high)


def _weights(circuit: Circuit, step: int, boxes: int) -> Tensor | None:
    """[outputs for each table, knots], if the step sums tables."""
    chain = [circuit.steps[step]]
    for kind in (Relu, Diagonal, Gather):
        if len(chain[-1].inputs) != 1 or type(circuit.steps[chain[-1].inputs[0]].layer) is not kind:
            return None
        chain.append(circuit.steps[chain[-1].inputs[0]])
    layer, relu, shift, copies = (each.layer for each in chain)
    assert isinstance(relu, Relu) and isinstance(shift, Diagonal) and isinstance(copies, Gather)
    if not isinstance(layer, Matrix | Convolution) or relu.leak or chain[3].settles or shift.bias is None:
        return None
    weights = layer.weights[0].flatten(1)
    tables, knots = chain[0].size // len(weights), weights.shape[1]
    if isinstance(layer, Convolution):
        geometry = layer.geometry.input_shape, layer.weights[0].shape[1:], layer.geometry.pads
        if type(layer) is not Convolution or geometry != ((1, tables, knots), (1, 1, knots), (0, 0, 0, 0)):
            return None
    index = copies.index.view(tables, knots)
    fits = boxes * tables * knots * max(knots, len(weights)) <= MOST_ENTRIES
    return weights if fits and (index == index[:, :1]).all() and (shift.weights[0] == 1).all() else None
