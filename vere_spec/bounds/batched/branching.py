"""Branching heuristics. Traces have one row for each box."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import dot
from vere_spec.bounds.batched.alpha_beta import coefficients
from vere_spec.bounds.batched.crown import Relaxed, Trace

PRIOR = 2
"""A neuron's pseudo-costs start from its layer's, and those from all. Each counts for so many trials of its own."""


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


class PseudoCosts:
    """What each side of each neuron has gained so far, for each unit that was forecast."""

    def __init__(self, layers: Tensor) -> None:
        """`layers` is [neurons]. Side `k` of neuron `n` has the number `2 * n + k`."""
        self._layers = torch.column_stack([2 * layers, 2 * layers + 1]).ravel().unique(return_inverse=True)[1]
        self._sums, self._trials = torch.zeros(2, len(self._layers)), 0
        self.trust = torch.ones(len(layers), 2)
        """[neurons, 2]"""

    def learn(self, sides: Tensor, forecast: Tensor, gain: Tensor) -> None:
        trials = torch.stack([gain.float().clamp(min=0), forecast.float()])
        if not (known := (forecast > 0) & trials.isfinite().all(0)).any():
            return
        self._sums.index_add_(1, sides[known], trials[:, known])
        self._trials += int(known.sum())
        mean = self._sums.sum(1, keepdim=True) / self._trials
        layers = torch.zeros_like(self._sums).index_add_(1, self._layers, self._sums)[:, self._layers] + PRIOR * mean
        gained, expected = self._sums + PRIOR * layers * (mean[1] / layers[1])
        self.trust = (gained / expected).nan_to_num(1).clamp(min=1e-6).view(-1, 2)
