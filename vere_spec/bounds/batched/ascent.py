"""Raising a CROWN bound by Adam on its slopes and multipliers.

The gradient needs no autograd: it is read off a forward walk of the relaxed circuit from the bound's minimiser.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Relaxation
from vere_spec.bounds.batched.crown import Objective, Relaxed, Trace

P: dict = {"A": 0.25, "B": 0.1, "W": 0.1, "END": 0.2, "M": 0.7}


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
    sizes = [relaxed.circuit.steps[i].size for i in relaxed.relaxations]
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


def _limits(relaxed: Relaxed) -> tuple[Tensor, Tensor]:
    return joined(relaxed, lambda part: part.limits[0]), joined(relaxed, lambda part: part.limits[1])


def walk(relaxed: Relaxed, trace: Trace, duals: Duals, until: int) -> tuple[dict[int, Tensor], Tensor]:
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
    def __init__(self, value: Tensor, rate: Tensor | float) -> None:
        self.value, self.rate = value.clone(), rate
        self.mean, self.square, self.count = torch.zeros_like(value), torch.zeros_like(value), 0

    def climb(self, gradient: Tensor, pace: float) -> Tensor:
        self.count += 1
        self.mean.lerp_(gradient, 1 - P["M"])
        self.square.addcmul_(gradient, gradient)
        pace *= math.sqrt(self.count) / (1 - P["M"] ** self.count)
        return self.value.addcmul_((self.square + 1e-30).rsqrt_().mul_(self.rate), self.mean, value=pace)


def _rates(relaxed: Relaxed, trace: Trace) -> Tensor:
    """A slope has no unit. A multiplier is measured against its layer's coefficients."""
    rates = [
        torch.lerp(P["B"] * rows.square().mean(-1, keepdim=True).sqrt(), rows.new_full((), P["A"]), part.is_slope)
        for part, rows in zip(relaxed.relaxations.values(), coefficients(relaxed, trace).values(), strict=True)
    ]
    return torch.cat(rates, -1) if rates else trace.bound[..., None]


class Ascent(NamedTuple):
    bound: Tensor
    """[boxes, rows]: an estimate, until `certify` confirms it."""
    duals: Duals
    values: dict[int, Tensor]
    """A running mean of the walks, which tends to the optimum of the relaxed problem."""


def ascend(
    relaxed: Relaxed,
    objective: Objective,
    start: Duals,
    steps: int,
    check: Callable[[], None],
    allowed: Tensor | None = None,
    pace: float = 1.0,
) -> Ascent:
    """The best duals met in `steps` steps. `check` is called before each.

    `allowed` is one for each weight that may move. With an empty objective the weights sum to one, so that a positive
    bound shows that the constraints cannot all hold.
    """
    trace = evaluate(relaxed, objective, start)
    shape, limits = trace.bound.shape, _limits(relaxed)
    best = start.mapped(lambda tensor: tensor.expand(*shape, -1).clone())
    neurons = _Adam(best.neurons, _rates(relaxed, trace))
    weights = None if best.weights is None else _Adam(best.weights, P["W"])
    duals, bound = Duals(neurons.value, weights.value if weights else None), trace.bound
    until = relaxed.circuit.last if weights else max(objective.terms)
    mean: dict[int, Tensor] = {}
    for step in range(steps):
        check()
        values, gradient = walk(relaxed, trace, duals, until)
        if not objective.terms:
            mean = {
                i: mean[i].lerp_(v, P.get("AV", 2) / (step + P.get("AV", 2))) if step else v.clone()
                for i, v in values.items()
            }
        speed = pace * P["END"] ** (step / steps)
        neurons.climb(gradient, speed).clamp_(*limits)
        if weights and allowed is not None:
            _climb_weights(weights, values[until], allowed, speed, not objective.terms)
        trace = evaluate(relaxed, objective, duals)
        better = (trace.bound > bound).nonzero(as_tuple=True)
        for kept, new in zip(best, duals, strict=True):
            if kept is not None and new is not None:
                kept[better] = new[better]
        bound = torch.maximum(bound, trace.bound)
        if not objective.terms and (bound > 0).all():
            break
    return Ascent(bound, best, mean)


def _climb_weights(weights: _Adam, constraints: Tensor, allowed: Tensor, pace: float, normalise: bool) -> None:
    if normalise:
        constraints = constraints - (constraints * weights.value).sum(-1, keepdim=True)
    value = weights.climb(constraints * allowed, pace).clamp_(min=0)
    if normalise:
        value.add_(allowed, alpha=1e-12).div_(value.sum(-1, keepdim=True))


def optimised(steps: int, dtype: torch.dtype, check: Callable[[], None]) -> Callable[[Relaxed, Objective], Tensor]:
    """A bounder that gives every row its own slopes."""

    def bound(relaxed: Relaxed, objective: Objective) -> Tensor:
        check()
        search = relaxed.searching(dtype)
        rough = Objective({i: rows.to(dtype) for i, rows in objective.terms.items()})
        found = ascend(search, rough, Duals(joined(search, lambda part: part.start)), steps, check, pace=P.get("IP", 2))
        return certify(relaxed, objective, found.duals).bound

    return bound
