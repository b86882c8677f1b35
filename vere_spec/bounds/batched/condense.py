"""A smaller circuit that behaves the same over one box: fixed inputs and linear neurons are folded into matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Relaxation, dot
from vere_spec.bounds.batched.circuit import NEURON_COST, Circuit, Step
from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import Linear, Matrix, Span

MOST_ENTRIES = 2**24
"""A condensed circuit is dense, so a larger one is not built."""

Kept = dict[int, Tensor]
"""For the input and each activation, which entries stay: [size] flags."""


@dataclass(frozen=True, eq=False)
class _Folded(Relaxation):
    """`slope * x + intercept`, give or take `gap`. All three are zero for a neuron that stays."""

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        return rows * self.slope, dot(rows, self.intercept)


def condense(relaxed: Relaxed, free: Tensor, gain: float, check: Callable[[], None]) -> tuple[Relaxed, Tensor] | None:
    """The condensed circuit over its box, and the inputs that it keeps. None unless it is `gain` times cheaper.

    Only neurons that bend need stay. Keeping the active ones too is cheaper where it spares the later layers a
    matrix for each earlier one.
    """
    circuit = relaxed.circuit
    bending = {i: _bending(relaxed, i) for i in relaxed.relaxations}
    live = {i: bending[i] | (part.slope.ravel() != 0) for i, part in relaxed.relaxations.items()}
    plans = [{0: free} | bending, {0: free} | live]
    costs = [_cost(relaxed, plan) for plan in plans]
    if not free.any() or min(costs) * gain > circuit.cost(circuit.last) or min(costs) > MOST_ENTRIES:
        return None
    return _build(relaxed, plans[costs.index(min(costs))], check), free.nonzero()[:, 0]


def _bending(relaxed: Relaxed, step: int) -> Tensor:
    error = relaxed.errors[relaxed.circuit.steps[step].inputs[0]]
    return (relaxed.relaxations[step].gap > error).ravel()


def _cost(relaxed: Relaxed, kept: Kept) -> int:
    circuit, counts = relaxed.circuit, {i: int(flags.sum()) for i, flags in kept.items()}
    sources: list[set[int]] = [{0}]
    total = 0
    for i, step in enumerate(circuit.steps[1:], 1):
        reached = set().union(*(sources[j] for j in step.inputs))
        if i in kept or i == circuit.last:
            total += counts.get(i, step.size) * (sum(counts[j] for j in reached) + NEURON_COST)
        if i in kept:
            passes = relaxed.relaxations[i].slope.ravel()[~kept[i]].any()
            reached = {i} | reached if passes else {i}
        sources.append(reached)
    return total + counts[0] * NEURON_COST // 2


def _build(relaxed: Relaxed, kept: Kept, check: Callable[[], None]) -> Relaxed:
    circuit, folded = relaxed.circuit, _folded(relaxed, kept)
    steps, places = [Step(Linear(), (), int(kept[0].sum()))], {0: 0}
    relaxations = {}
    for i, activation in circuit.activations.items():
        if len(index := kept[i].nonzero()[:, 0]):
            steps.append(_run(folded, circuit.steps[i].inputs[0], index, kept, places, check))
            steps.append(Step(activation, (len(steps) - 1,), len(index)))
            places[i] = len(steps) - 1
            relaxations[places[i]] = activation.relax(*_entries(relaxed.spans[i], index))
    everything = torch.arange(circuit.steps[-1].size, device=relaxed.lower.device)
    steps.append(_run(folded, circuit.last, everything, kept, places, check))
    return Relaxed(Circuit(tuple(steps), circuit.rounding), *_entries(relaxed.spans[0], kept[0]), relaxations)


def _entries(span: Span, index: Tensor) -> Span:
    return span[0][..., index], span[1][..., index]


def _folded(relaxed: Relaxed, kept: Kept) -> Relaxed:
    relaxations: dict[int, Relaxation] = {}
    for i, part in relaxed.relaxations.items():
        low, high = relaxed.circuit.activations[i].offsets(part.slope, part.lower, part.upper)
        lines = (line * ~kept[i] for line in (part.slope, (low + high) / 2, (high - low) / 2))
        relaxations[i] = _Folded(part.lower, part.upper, *lines)
    return replace(relaxed, lower=relaxed.lower * ~kept[0], upper=relaxed.upper * ~kept[0], relaxations=relaxations)


def _run(
    folded: Relaxed, step: int, index: Tensor, kept: Kept, places: dict[int, int], check: Callable[[], None]
) -> Step:
    """The entries `index` of `step` as an affine function of what stays, with the error of all that does not."""
    blocks: dict[int, list[Tensor]] = {}
    biases, errors = [], []
    for chunk in index.split(folded.circuit.capacity(step)):
        check()
        trace = folded.backward(folded.neurons(step, chunk, (1,)))
        bias = trace.constant + dot(trace.coefficients[0], (folded.lower + folded.upper) / 2)
        error = trace.slack + dot(trace.coefficients[0].abs(), (folded.upper - folded.lower) / 2)
        for i, rows in trace.coefficients.items():
            error = error + dot(rows.abs(), folded.relaxations[i].gap) if i else error
            blocks.setdefault(i, []).append(rows[0][:, kept[i]])
        biases.append(bias[0])
        errors.append(error[0] * (1 + folded.circuit.rounding.own))
    matrices = {i: torch.cat(parts) for i, parts in blocks.items()}
    matrices = {places[i]: matrix for i, matrix in matrices.items() if matrix.any()} or {0: matrices[0]}
    layer = Matrix(weights=tuple(matrices.values()), bias=torch.cat(biases))
    return Step(layer, tuple(matrices), len(index), settles=True, error=torch.cat(errors))
