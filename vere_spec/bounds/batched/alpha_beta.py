"""alpha-CROWN (Xu et al., ICLR 2021) and beta-CROWN (Wang et al., NeurIPS 2021): a CROWN bound, optimised by Adam.

The variables are the relaxations' slopes (alpha) and the multipliers of split constraints (beta), together called
duals. The gradient needs no autograd: it is read off a forward pass of the relaxed circuit from the bound's minimiser.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Relaxation
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed, Trace
from vere_spec.bounds.batched.linear import Span

NEURON_RATE, WEIGHT_RATE = 0.25, 0.1
"""Adam's learning rates, for the duals of neurons and for the multipliers of a clause's constraints."""
MOMENTUM = 0.7
"""Lower than usual, because a run has only about ten steps."""
FINAL_PACE = 0.6
"""The last step's length, as a share of the first's."""


class Duals(NamedTuple):
    neurons: Tensor
    """[boxes, rows, neurons]: those of every relaxation, laid end to end."""
    weights: Tensor | None = None
    """[boxes, rows, constraints]: multipliers of the circuit's outputs, each of which is known to be at most zero."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Duals:
        return Duals(change(self.neurons), None if self.weights is None else change(self.weights))


def joined(relaxed: Relaxed, part: Callable[[Relaxation], Tensor]) -> Tensor:
    """One tensor of each relaxation, laid end to end."""
    parts = [part(relaxation) for relaxation in relaxed.relaxations.values()]
    return torch.cat(parts, -1) if parts else relaxed.lower[..., :0]


def by_step(relaxed: Relaxed, neurons: Tensor) -> dict[int, Tensor]:
    sizes = [part.lower.shape[-1] for part in relaxed.relaxations.values()]
    return dict(zip(relaxed.relaxations, neurons.split(sizes, -1) if sizes else (), strict=True))


def evaluate(relaxed: Relaxed, objective: Objective, duals: Duals) -> Trace:
    if duals.weights is not None:
        objective = objective._replace(terms=objective.terms | {relaxed.circuit.last: duals.weights})
    return relaxed.backward(objective, by_step(relaxed, duals.neurons))


def certify(relaxed: Relaxed, objective: Objective, duals: Duals) -> Trace:
    """A sound bound from any duals at all. `relaxed` must be in float64."""
    duals = duals.mapped(Tensor.double)
    neurons = duals.neurons.clamp(*_limits(relaxed))
    return evaluate(relaxed, objective, Duals(neurons, None if duals.weights is None else duals.weights.clamp(min=0)))


SoundPass = Callable[[Relaxed, Objective, Duals], Trace]
"""`certify`, or one that also records its pass."""


def _limits(relaxed: Relaxed) -> Span:
    return joined(relaxed, lambda part: part.limits[0]), joined(relaxed, lambda part: part.limits[1])


def relaxed_forward(relaxed: Relaxed, trace: Trace, duals: Duals, until: int) -> tuple[dict[int, Tensor], Tensor]:
    """The relaxed circuit's values at the bound's minimiser, and the bound's gradient in the neurons' duals."""
    values, gradient = {0: relaxed.minimiser(trace)}, torch.zeros_like(duals.neurons)
    own, gradients = by_step(relaxed, duals.neurons), by_step(relaxed, gradient)
    for i, step in enumerate(relaxed.circuit.steps[1 : until + 1], 1):
        if not all(j in values for j in step.inputs):
            continue
        if i not in relaxed.relaxations:
            values[i] = step.layer(*(values[j] for j in step.inputs))
        elif i in trace.coefficients:
            values[i], part = relaxed.relaxations[i].forward(values[step.inputs[0]], trace.coefficients[i], own[i])
            gradients[i].copy_(part)
    return values, gradient


def coefficients(relaxed: Relaxed, trace: Trace) -> dict[int, Tensor]:
    """On each activation's output: zero where the objective does not depend on it."""
    shape, steps = trace.bound.shape, relaxed.circuit.steps
    zero = trace.bound.new_zeros(1)
    return {i: trace.coefficients.get(i, zero).expand(*shape, steps[i].size) for i in relaxed.relaxations}


class _Adam:
    """In place and with a rate for each entry. torch.optim's overhead would exceed a step on a small network."""

    def __init__(self, value: Tensor, rate: Tensor | float) -> None:
        self.value, self.rate = value.clone(), rate
        self.mean, self.square, self.count = torch.zeros_like(value), torch.full_like(value, 1e-30), 0

    def ascend(self, gradient: Tensor, pace: float) -> Tensor:
        self.count += 1
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.addcmul_(gradient, gradient)
        pace *= math.sqrt(self.count) / (1 - MOMENTUM**self.count)
        return self.value.addcmul_(self.square.rsqrt().mul_(self.rate), self.mean, value=pace)


def _rates(relaxed: Relaxed, trace: Trace) -> Tensor:
    units = [relaxed.relaxations[i].units(rows) for i, rows in coefficients(relaxed, trace).items()]
    return NEURON_RATE * torch.cat(units, -1) if units else trace.bound[..., None]


def _short_of_zero(limits: Span, duals: Tensor, gradient: Tensor) -> Span:
    """A dual of either sign has a kink at zero. It must stop there, and leave only if the gradient says so."""
    side, signed = torch.where(duals == 0, gradient, duals), limits[0].isinf()
    return limits[0].masked_fill(signed & (side >= 0), 0), limits[1].masked_fill(signed & (side <= 0), 0)


class Optimised(NamedTuple):
    bound: Tensor
    """[boxes, rows]: an estimate, until `certify` confirms it."""
    best: Duals
    last: Duals
    """Where a later run should go on. From the best duals it would repeat the steps that failed to improve them."""
    trace: Trace
    """Of the last duals."""


def optimise(
    relaxed: Relaxed,
    objective: Objective,
    start: Duals,
    steps: int,
    meter: Meter,
    allowed: Tensor | None = None,
    pace: Tensor | float = 1.0,
) -> Optimised:
    """Take `steps` steps from `start`, of a length that `pace` scales for each box.

    With weights, `allowed` is one for each that may be used. They sum to one, so that a positive bound on an empty
    objective shows that those constraints cannot all hold. It ends as soon as that is shown in every box.
    """
    trace = evaluate(relaxed, objective, start)
    bound, limits = trace.bound, _limits(relaxed)
    best = start.mapped(lambda tensor: tensor.expand(*bound.shape, -1).clone())
    neurons = _Adam(best.neurons, _rates(relaxed, trace) * pace)
    weights = None if best.weights is None else _Adam(best.weights, WEIGHT_RATE * pace)
    duals = Duals(neurons.value, weights.value if weights else None)
    until = relaxed.circuit.last if weights else max(objective.terms)
    signed = limits[0].isinf().any()
    for step in range(steps):
        meter(relaxed.circuit.effort(until, 3 * bound.numel()))
        if weights and (bound > 0).all():
            break
        values, gradient = relaxed_forward(relaxed, trace, duals, until)
        decay = FINAL_PACE ** (step / steps)
        reach = _short_of_zero(limits, neurons.value, gradient) if signed else limits
        neurons.ascend(gradient, decay).clamp_(*reach)
        if weights and allowed is not None:
            excess = values[until] - (values[until] * weights.value).sum(-1, keepdim=True)
            weights.ascend(excess * allowed, decay).clamp_(min=0).add_(allowed, alpha=1e-12)
            weights.value.div_(weights.value.sum(-1, keepdim=True))
        trace = evaluate(relaxed, objective, duals)
        better = (trace.bound > bound).nonzero(as_tuple=True)
        for kept, new in zip(best, duals, strict=True):
            if kept is not None and new is not None:
                kept[better] = new[better]
        bound = torch.maximum(bound, trace.bound)
    return Optimised(bound, best, duals, trace)
