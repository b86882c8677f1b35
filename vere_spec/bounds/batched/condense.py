"""A smaller circuit that behaves the same over one box: fixed inputs and stable neurons are folded into matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Relaxation, dot
from vere_spec.bounds.batched.circuit import NEURON_COST, Circuit, Meter, Step
from vere_spec.bounds.batched.crown import Relaxed, propagate
from vere_spec.bounds.batched.linear import Convolution, Linear, Matrix, Span
from vere_spec.bounds.batched.patches import Patches, suits_patches
from vere_spec.bounds.batched.remainders import Anchored
from vere_spec.bounds.batched.sparse_crown import suits_sparse
from vere_spec.operators import Operator, Product, Relu
from vere_spec.operators.activation import Lines
from vere_spec.operators.rowwise import Ball, Rowwise, Simplex

MOST_ENTRIES = 2**24
"""A condensed circuit is dense, so a larger one is not built."""
SPARSE_GAIN = 5
"""The compiled kernel skips the inactive neurons of convolutions, and so gains this much more on them."""

Kept = dict[int, Tensor]
"""For the input and each activation, which entries stay: [neurons] flags."""


@dataclass(frozen=True, eq=False)
class _Folded(Relaxation):
    """`slope * x + intercept`, give or take `gap`. All three are zero for a neuron that stays."""

    @property
    def lines(self) -> Lines:
        return Lines(self.slope, self.intercept - self.gap, self.slope, self.intercept + self.gap)

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        return rows * self.slope, dot(rows, self.intercept)


@dataclass(frozen=True, eq=False)
class _FoldedMixing(Relaxation):
    """For a step that mixes its entries: `part.tangent(x)` where `slope` is one, and the rest as in `_Folded`."""

    part: Relaxation

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.part.backward(rows * self.slope, None)[0], dot(rows, self.intercept)


@dataclass(frozen=True, eq=False)
class Condensed:
    relaxed: Relaxed
    source: Relaxed
    origins: dict[int, tuple[int, Tensor]]
    """For the input and each activation, the step of `source` and the indices there that it stands for."""

    @property
    def source_neurons(self) -> Tensor:
        """For each neuron that was kept, its place among those of `source` laid end to end."""
        sizes = [self.source.circuit.neurons(i) for i in self.source.relaxations]
        starts = dict(zip(self.source.relaxations, accumulate(sizes, initial=0), strict=False))
        return torch.cat([starts[step] + index if i else index[:0] for i, (step, index) in self.origins.items()])

    def source_spans(self, spans: Mapping[int, Span]) -> dict[int, Span]:
        """The source's bounds, with `spans` in place for what was kept."""
        result = self.source.spans
        for i, (lower, upper) in spans.items():
            step, index = self.origins[i]
            result[step] = result[step][0].index_copy(2, index, lower), result[step][1].index_copy(2, index, upper)
        return result


def condense(relaxed: Relaxed, free: Tensor, gain: float, meter: Meter) -> Condensed:
    """The circuit over its box, with the inputs that are `free`. It stays as it is unless that is `gain` times cheaper.

    Only unstable neurons need stay. Keeping the active ones too is cheaper where it spares the later layers a
    matrix for each earlier one. Linked runs stay as they are.
    """
    unstable = {i: _unstable(relaxed, i) for i in relaxed.relaxations}
    live = {i: unstable[i] | _read(relaxed.circuit, i, part.slope != 0) for i, part in relaxed.relaxations.items()}
    plan = min({0: free} | unstable, {0: free} | live, key=lambda kept: _cost(relaxed, kept))
    cost = _cost(relaxed, plan)
    if suits_sparse(relaxed) and any(isinstance(layer, Convolution) for layer in relaxed.circuit.linears.values()):
        gain *= SPARSE_GAIN
    if (
        free.any()
        and not relaxed.circuit.residuals
        and cost * gain <= relaxed.circuit.costs[-1]
        and cost <= MOST_ENTRIES
    ):
        return _build(relaxed, plan, meter)
    everything = {i: (i, torch.arange(len(flags), device=flags.device)) for i, flags in plan.items()}
    return Condensed(relaxed, relaxed, everything)


def relus_alone(relaxed: Relaxed, meter: Meter) -> Relaxed | None:
    """A looser circuit with the same inputs, in which products and curves are folded too. None if it is no cheaper."""
    activations = relaxed.circuit.activations
    kept = {0: torch.ones_like(relaxed.lower.ravel(), dtype=torch.bool)}
    kept |= {i: _unstable(relaxed, i) & isinstance(activations[i], Relu) for i in activations}
    is_cheaper = _cost(relaxed, kept) <= min(relaxed.circuit.costs[-1], MOST_ENTRIES)
    return _build(relaxed, kept, meter).relaxed if is_cheaper and any(kept[i].any() for i in activations) else None


def _unstable(relaxed: Relaxed, step: int) -> Tensor:
    circuit = relaxed.circuit
    flags = relaxed.relaxations[step].gap > (0 if circuit.recorder else relaxed.errors[circuit.steps[step].inputs[0]])
    if isinstance(circuit.activations[step], Ball):
        flags = relaxed.relaxations[step].slope == 0
    return _read(circuit, step, flags | isinstance(circuit.activations[step], Product))


def _read(circuit: Circuit, step: int, flags: Tensor) -> Tensor:
    """Those of the neurons `flags` that the last step depends on, and any that cannot be parted from them."""
    layer, flags = circuit.activations[step], flags.ravel() & circuit.reached[circuit.steps[step].inputs[0]]
    if isinstance(layer, Rowwise | Anchored):
        return flags | flags.any()
    if not isinstance(layer, Product):
        return flags
    sides = layer.operands(flags)
    batches = (sides[0].any((1, 2)) | sides[1].any((1, 2)))[:, None, None]
    return torch.cat([batches.expand_as(side).ravel() for side in sides])


def _outputs(layer: Linear | Operator, neurons: Tensor) -> Tensor:
    """Flags a step's outputs that stay, given its neurons that do."""
    return layer(neurons.double()) > 0 if isinstance(layer, Product) else neurons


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


def _build(relaxed: Relaxed, kept: Kept, meter: Meter) -> Condensed:
    circuit, folded = relaxed.circuit, _folded(relaxed, kept)
    steps, places = [Step(Linear(), (), int(kept[0].sum()))], {0: 0}
    for i, activation in circuit.activations.items():
        if len(index := kept[i].nonzero()[:, 0]):
            steps.append(_run(folded, circuit.steps[i].inputs[0], index, kept, places, meter))
            size, layer = int(_outputs(activation, kept[i]).sum()), relaxed.activation(i)
            if isinstance(layer, Product):
                layer = replace(layer, batch=size // (layer.rows * layer.columns))
            steps.append(Step(layer, (len(steps) - 1,), size))
            places[i] = len(steps) - 1
    everything = torch.arange(circuit.steps[-1].size, device=relaxed.lower.device)
    steps.append(_run(folded, circuit.last, everything, kept, places, meter))
    spans = {places[i]: (a[..., kept[i]], b[..., kept[i]]) for i, (a, b) in relaxed.spans.items() if i in places}
    origins = {new: (old, kept[old].nonzero()[:, 0]) for old, new in places.items()}
    small = Circuit(tuple(steps), circuit.rounding, circuit.recorder and circuit.recorder.condensed(origins))
    return Condensed(propagate(small, spans, None).relaxed, relaxed, origins)


def _folded(relaxed: Relaxed, kept: Kept) -> Relaxed:
    relaxations: dict[int, Relaxation] = {}
    for i, part in relaxed.relaxations.items():
        activation = relaxed.circuit.activations[i]
        (low, high), goes = part.offsets(activation), ~_outputs(activation, kept[i])
        band = (low + high) / 2 * goes, (high - low) / 2 * goes
        if isinstance(activation, Product | Simplex):
            relaxations[i] = _FoldedMixing(part.lower, part.upper, goes.to(low.dtype), *band, part)
        else:
            relaxations[i] = _Folded(part.lower, part.upper, part.slope * goes, *band)
    return replace(relaxed, lower=relaxed.lower * ~kept[0], upper=relaxed.upper * ~kept[0], relaxations=relaxations)


def _run(folded: Relaxed, step: int, index: Tensor, kept: Kept, places: dict[int, int], meter: Meter) -> Step:
    """The entries `index` of `step` as an affine function of what stays, with the error of all that does not."""
    columns = {i: _outputs(folded.circuit.steps[i].layer, kept[i]) for i in places if i < step}
    passes = _by_patches if suits_patches(folded, step, len(index)) else _by_rows
    matrices, bias, error = passes(folded, step, index, columns, meter)
    matrices = {places[i]: matrix for i, matrix in matrices.items() if matrix.any()} or {0: matrices[0]}
    layer = Matrix(weights=tuple(matrices.values()), bias=bias)
    return Step(layer, tuple(matrices), len(index), settles=True, error=error * (1 + folded.circuit.rounding.own))


_Affine = tuple[dict[int, Tensor], Tensor, Tensor]
"""Matrices on the `columns` of some steps, a bias and an error."""


def _by_patches(folded: Relaxed, step: int, index: Tensor, columns: Kept, meter: Meter) -> _Affine:
    lower, upper, coefficients = Patches(folded, step, meter, columns)(index, index < 0)
    matrices = (part.contiguous() for part in coefficients.split([int(flags.sum()) for flags in columns.values()], 1))
    bias = (lower + upper) / 2
    return dict(zip(columns, matrices, strict=True)), bias, torch.maximum(upper - bias, bias - lower)


def _by_rows(folded: Relaxed, step: int, index: Tensor, columns: Kept, meter: Meter) -> _Affine:
    blocks: dict[int, list[Tensor]] = {}
    biases, errors = [], []
    for chunk in index.split(folded.circuit.capacity(step)):
        meter(folded.circuit.effort(step, len(chunk)))
        trace = folded.backward(folded.neurons(step, chunk, (1,)))
        bias = trace.constant + dot(trace.coefficients[0], folded.centre)
        error = trace.slack + dot(trace.coefficients[0].abs(), folded.radius)
        for i, rows in trace.coefficients.items():
            error = error + dot(rows.abs(), folded.relaxations[i].gap) if i else error
            if i in columns:
                blocks.setdefault(i, []).append(rows[0] if columns[i].all() else rows[0][:, columns[i]])
        biases.append(bias[0])
        errors.append(error[0])
    return {i: torch.cat(parts) for i, parts in blocks.items()}, torch.cat(biases), torch.cat(errors)
