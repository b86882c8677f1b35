"""Which hidden bounds are worth tightening. It only proposes."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import relax
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed, Trace

NARROWING = 0.01
"""The share of a neuron's range over which a bound's effect is measured."""
DEPTH = 8
"""A split is taken to gain the mean cost of so many of a bound's costliest relaxations."""
FOLLOWED = 32
"""So many of a layer's bounds, those worth most, stand for all in what the layer asks of earlier ones."""
FLOOR = 0.01
"""The share of a layer's worth that is spread evenly, so that no bound is passed over for ever."""


def split_gains(relaxed: Relaxed, trace: Trace) -> Tensor:
    """[rows]: about how far each bound on one box rises whenever its tree doubles."""
    costs = [relaxed.relaxations[i].loss(rows)[0] for i, rows in trace.coefficients.items() if i]
    return torch.cat([trace.bound.new_zeros(trace.bound.shape[1], DEPTH), *costs], -1).topk(DEPTH).values.mean(-1)


def worths(relaxed: Relaxed, outputs: Tensor, start: int, dtype: torch.dtype, meter: Meter) -> dict[int, Tensor]:
    """For activations from the step `start` on, [2, neurons]: what splitting for each lower and upper bound is worth.

    That is the rate at which the summed bounds on the rows `outputs` of the last step rise as it narrows, times how
    far a split narrows it. A bound also acts through the later ones that rest on it, so the layers are taken backwards.
    """
    rough, circuit = relaxed.searching(dtype), relaxed.circuit
    demands: dict[int, Tensor] = {}
    """[1, 2, outputs]: the sums of the positive and of the negative coefficients on each activation."""

    def follow(objective: Objective, weights: Tensor) -> Tensor:
        """Adds the rows to the demands. Returns what a split would gain for their weighted sum."""
        meter(circuit.effort(max(objective.terms), 3 * len(weights)))
        trace, weights = rough.backward(objective.mapped(lambda tensor: tensor.to(dtype))), weights.to(dtype)
        for i, rows in trace.coefficients.items():
            if i >= start:
                parts = [weights @ part for part in (rows.clamp(min=0), rows.clamp(max=0))]
                demands[i] = demands.get(i, 0) + torch.stack(parts, 1).double()
        return weights @ split_gains(rough, trace)

    follow(Objective({circuit.last: outputs[None]}), outputs.new_ones(len(outputs)))
    found = {}
    for i, part in reversed(relaxed.relaxations.items()):
        if i in demands and (worth := _worth(relaxed, i, demands[i])).any():
            source = circuit.steps[i].inputs[0]
            best, places = worth.ravel().topk(min(FOLLOWED, circuit.capacity(source), int(worth.count_nonzero())))
            ranges = (part.upper - part.lower).ravel().repeat(2)[places]
            gain = follow(relaxed.ends(source, places), best / ranges * (worth.sum() / best.sum()))
            if 0 < gain < torch.inf:
                found[i] = gain * worth / worth.sum()
    return dict(reversed(found.items()))


def _worth(relaxed: Relaxed, step: int, demand: Tensor) -> Tensor:
    part, activation = relaxed.relaxations[step], relaxed.activation(step)
    move, unstable = NARROWING * (part.upper - part.lower), activation.is_unstable(part.lower, part.upper)[0]
    unstable = unstable & ~relaxed.circuit.unread[step] if step in relaxed.circuit.unread else unstable
    narrower = (part.lower + move, part.upper), (part.lower, part.upper - move)
    savings = torch.cat([(part.loss(demand) - relax(activation, *span).loss(demand)).sum(1) for span in narrower])
    worth = (savings / NARROWING).nan_to_num(0, 0, 0).clamp(min=0) * unstable
    return torch.where(unstable & (move[0] > 0), worth + FLOOR * worth.sum() / (2 * unstable.sum()), 0)
