"""Affine arithmetic (Comba and Stolfi, 1993) over many boxes with few free inputs.

A step's value is `centre + sum(factors @ generators) + error`. The factors are shared by all steps: the free inputs'
distances from the box's centre, and the errors of relaxed neurons. They are kept in blocks, one for each step that adds
some. A block is the same in every box until it passes an activation, and until then costs as one box does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import Linear, Matrix, Span

NEGLIGIBLE = 0.03
"""An error gets no factor while it is under this share of how far a step's entries reach on average."""
WORK = 2**24
"""The multiplications that the factors of one activation may cost in each box."""


@dataclass(frozen=True, eq=False)
class Form:
    centre: Tensor  # [boxes, 1, size]
    generators: dict[int, Tensor]  # [boxes or 1, factors, size] for each block that reaches the step
    error: Tensor
    """The largest in each entry."""
    magnitude: Tensor
    """At least the sum of all terms' absolute values. Our own rounding is a share of it."""


class Plan(NamedTuple):
    """Which errors of one activation may get a factor."""

    shared: Tensor
    """[size]: flags the outputs that reach later neurons on several paths. On just one, an error cannot cancel."""
    most: int


def plan_factors(circuit: Circuit) -> dict[int, Plan]:
    """For each activation that needs any."""
    plans, paths, last = {}, dict[int, Tensor](), max(circuit.activations, default=0)
    like = circuit.linears[circuit.last].weights[0]
    for i in range(last, 0, -1):
        step, counts = circuit.steps[i], paths.pop(i, like.new_zeros(1, circuit.steps[i].size))
        if i in circuit.activations:
            parts = [like.new_ones(1, circuit.neurons(i))]
            if (shared := counts[0] > 1).any():
                plans[i] = Plan(shared, min(int(shared.sum()), WORK // (circuit.costs[last] - circuit.costs[i])))
        else:
            parts = circuit.linears[i].mapped(lambda p: p.sign().abs()).transpose(counts, circuit.input_sizes(i))
        for source, part in zip(step.inputs, parts, strict=False):
            paths[source] = paths.get(source, 0) + part
    return plans


class Forms:
    """It follows one `propagate`, which gives it the relaxations and the rounding errors."""

    def __init__(self, circuit: Circuit, box: Span, free: Tensor, plans: dict[int, Plan]) -> None:
        """`free` has the indices of the inputs that get a factor."""
        self.free, self._circuit, self._plans, self._own = free, circuit, plans, circuit.rounding.own
        centre, radius = (box[0] + box[1]) / 2, (box[1] - box[0]) / 2
        magnitude = centre.abs() + radius + circuit.rounding.floor
        self._forms = {0: Form(centre, {0: _units(free, centre)}, radius.index_fill(2, free, 0), magnitude)}
        self._radii = {0: radius[..., free]}
        """[boxes, 1, factors]: how far each block's factors reach."""
        self._reaches: dict[int, Tensor] = {}
        self.effort = 0
        """In multiplications, as `Circuit.effort`, without the fixed cost of steps."""

    def narrowed(self, relaxed: Relaxed, step: int, spans: list[Span], span: Span) -> Span:
        """The `span` of an affine step. It has to be asked for each in turn."""
        if step > max(self._circuit.activations, default=0):
            return span
        inputs = self._circuit.steps[step].inputs
        self._forms |= {i: self._through_activation(relaxed, i) for i in inputs if i not in self._forms}
        self._forms[step] = form = self._through_linear(step, relaxed.errors.get(step))
        if step not in relaxed.errors:
            return span
        reach = sum((self._radii[i] @ block.abs() for i, block in form.generators.items()), form.error)
        reach = reach + self._own * form.magnitude
        self._forms[step] = Form(form.centre, form.generators, form.error, form.centre.abs() + reach)
        self._reaches[step] = reach = reach.nan_to_num(torch.nan, torch.nan)  # which the next line ignores
        return torch.fmax(span[0], form.centre - reach), torch.fmin(span[1], form.centre + reach)

    def on_inputs(self, step: int) -> Tensor:
        """[boxes, free inputs, size]: how far a step moves with each input, from the box's centre to a face."""
        form = self._forms[step]
        return self._radii[0].mT * form.generators.get(0, torch.zeros_like(form.centre))

    def rest(self, step: int, origin: Tensor) -> Tensor:
        """How far a step that settles can be from `origin` plus its moves `on_inputs`."""
        form, reach = self._forms[step], self._reaches[step]
        others = reach - self.on_inputs(step).abs().sum(1, keepdim=True) + (form.centre - origin).abs()
        return others + self._own * (form.magnitude + origin.abs())

    def _through_linear(self, step: int, rounding: Tensor | None) -> Form:
        circuit, inputs = self._circuit, [self._forms[i] for i in self._circuit.steps[step].inputs]
        layer, absolute, sizes = circuit.linears[step], circuit.absolutes[step], circuit.input_sizes(step)
        blocks = sorted({block for form in inputs for block in form.generators})
        generators = {i: _applied(layer, [form.generators.get(i) for form in inputs], sizes) for i in blocks}
        magnitude = absolute(*(form.magnitude for form in inputs)) + circuit.rounding.floor
        error = absolute.apply(*(form.error for form in inputs)) + self._own * magnitude
        if rounding is not None:
            error, magnitude = error + rounding, magnitude + rounding
        self._count(step, generators)
        return Form(layer(*(form.centre for form in inputs)), generators, error, magnitude)

    def _through_activation(self, relaxed: Relaxed, step: int) -> Form:
        (source,), part = self._circuit.steps[step].inputs, relaxed.relaxations[step]
        form, (low, high) = self._forms[source], part.offsets(self._circuit.activations[step])
        magnitude = part.stretch(form.magnitude) + low.abs() + high.abs() + self._circuit.rounding.floor
        error = part.stretch(form.error) + (high - low) / 2 + self._own * magnitude
        generators = {i: part.tangent(block) for i, block in form.generators.items()}
        self._count(step, generators)
        if len(index := self._worthwhile(step, error, part.stretch(self._reaches[source]) + error)):
            generators[step], self._radii[step] = _units(index, error), error[..., index]
            error = error.index_fill(2, index, 0)
        return Form(part.tangent(form.centre) + (low + high) / 2, generators, error, magnitude)

    def _worthwhile(self, step: int, error: Tensor, reach: Tensor) -> Tensor:
        """The entries whose errors are the largest in any box."""
        if step not in self._plans:
            return self.free[:0]
        shared, most = self._plans[step]
        shares = (error / reach.mean(-1, keepdim=True)).nan_to_num(0).amax((0, 1)) * shared
        return shares.topk(min(most, int((shares > NEGLIGIBLE).sum()))).indices

    def _count(self, step: int, generators: dict[int, Tensor]) -> None:
        rows = sum(block.shape[:2].numel() for block in generators.values())
        self.effort += rows * (self._circuit.costs[step] - self._circuit.costs[step - 1])


def _units(index: Tensor, like: Tensor) -> Tensor:
    """[1, len(index), size]: a generator for each of these entries."""
    return like.new_zeros(len(index), like.shape[-1]).scatter_(1, index[:, None], 1.0)[None]


def _applied(layer: Linear, parts: list[Tensor | None], sizes: list[int]) -> Tensor:
    """`layer.apply`, where None stands for zeros."""
    present = {i: part for i, part in enumerate(parts) if part is not None}
    if isinstance(layer, Matrix):
        return Matrix(weights=tuple(layer.weights[i] for i in present)).apply(*present.values())
    some = max(present.values(), key=len)
    filled = (present.get(i, some.new_zeros(1)).expand(*some.shape[:2], size) for i, size in enumerate(sizes))
    return layer.apply(*filled)
