"""Lower bounds that keep a sum of positive terms positive, for functions such as Log and Sqrt that need it.

An affine run is charged the error of its largest values, which may exceed its least value. But rounding is monotone. So
a run with no negative weight is least at the lower ends of its inputs, and errs there only by their magnitude.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.linear import Span


def least_value(circuit: Circuit, end: int, spans: Sequence[Span]) -> Tensor:
    """Of a step that settles, as computed. `spans` are those of all steps up to it."""
    floor, least = circuit.rounding.floor, spans[end][0].clamp(min=circuit.steps[end].least)
    if not (run := circuit.monotone_runs.get(end)):
        return least
    starts = {j: spans[j][0] for i in run for j in circuit.steps[i].inputs if j not in run}
    values, negatives = dict(starts), {j: lower.clamp(max=0) for j, lower in starts.items()}
    magnitudes = {j: lower.abs() + floor for j, lower in starts.items()}
    for i in run:
        layer, inputs = circuit.linears[i], circuit.steps[i].inputs
        values[i] = layer(*(values[j] for j in inputs))
        negatives[i] = layer.apply(*(negatives[j] for j in inputs))
        if layer.bias is not None:
            negatives[i] = negatives[i] + layer.bias.clamp(max=0)
        magnitudes[i] = circuit.absolutes[i](*(magnitudes[j] for j in inputs)) + floor
    lower = values[end] - circuit.rounding.relative(circuit.steps[end].roundings) * magnitudes[end]
    return torch.maximum(least, torch.where(negatives[end] == 0, lower.clamp(min=0), lower))
