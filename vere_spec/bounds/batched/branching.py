"""Branching heuristics. Traces have one row for each box."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import dot
from vere_spec.bounds.batched.alpha_beta import coefficients
from vere_spec.bounds.batched.crown import Relaxed, Trace


def losses(relaxed: Relaxed, trace: Trace) -> dict[int, Tensor]:
    """What each neuron's relaxation costs the bound. That of a difference counts for the two runs' neurons too."""
    found = {i: relaxed.relaxations[i].loss(rows) for i, rows in coefficients(relaxed, trace).items()}
    for i in relaxed.relaxations:
        for j in relaxed.circuit.steps[i].beside[:2]:
            found[j] = found[j] + found[i]
    return found


def choose_input(relaxed: Relaxed, costs: dict[int, Tensor], free: Tensor) -> Tensor:
    """[boxes]: the input with the highest score."""
    return free[input_scores(relaxed, costs, free).nan_to_num(0).argmax(-1)]


def input_scores(relaxed: Relaxed, costs: dict[int, Tensor], free: Tensor) -> Tensor:
    """[boxes, free inputs]: each neuron's cost is shared among the inputs that widen it."""
    radii = relaxed.radius[..., free]
    spreads = [torch.nn.functional.one_hot(free, relaxed.radius.shape[-1]) * relaxed.radius]
    scores = 1e-9 * radii[:, 0]
    for i, step in enumerate(relaxed.circuit.steps[1:-1], 1):
        if relaxation := relaxed.relaxations.get(i):
            spread = spreads[step.inputs[0]]
            loss = costs[i] / (spread.abs().sum(1, keepdim=True) + 1e-30)
            scores = scores + dot(spread.abs(), loss)
            spreads.append(relaxation.tangent(spread))
        else:
            spreads.append(relaxed.circuit.linears[i].apply(*(spreads[j] for j in step.inputs)))
    return scores


def choose_neuron(relaxed: Relaxed, trace: Trace, unstable: Tensor) -> Tensor:
    """[boxes]: of the `unstable` neurons, laid end to end, the one whose relaxation costs the bound most.

    For a ReLU this is the intercept term of BaBSR (Bunel et al., JMLR 2020).
    """
    return torch.where(unstable, torch.cat([*losses(relaxed, trace).values()], -1).nan_to_num(0), -1).argmax(-1)[:, 0]
