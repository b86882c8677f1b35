"""CROWN (Zhang et al., NeurIPS 2018): linear lower bounds, taken backwards through a circuit with relaxed activations.

Coefficient rows are [boxes, rows, size] and per-neuron tensors [boxes, 1, size]; one box stands for all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Relaxation, dot, given, relax
from vere_spec.bounds.batched.circuit import Circuit, Meter, Step
from vere_spec.bounds.batched.copies import Copies
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.batched.patches import Patches, suits_patches
from vere_spec.bounds.batched.signs import least_value
from vere_spec.bounds.batched.tables import table_span
from vere_spec.bounds.batched.zonotope import Zonotope, suits_products, suits_zonotope
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Activation, Product, Relu
from vere_spec.operators.rowwise import Ball


class Objective(NamedTuple):
    """Rows to bound from below: coefficients on some steps, plus `constant`, known to within `slack`."""

    terms: dict[int, Tensor]
    constant: Tensor | float = 0.0
    slack: Tensor | float = 0.0

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Objective:
        constant, slack = (change(part) if isinstance(part, Tensor) else part for part in self[1:])
        return Objective({i: change(rows) for i, rows in self.terms.items()}, constant, slack)


class Trace(NamedTuple):
    """One backward pass. The objective is at least `coefficients[0] @ x + constant - slack`."""

    bound: Tensor  # [boxes, rows]
    constant: Tensor
    slack: Tensor | float
    coefficients: dict[int, Tensor]
    """On the input, and on the output of each activation that was reached."""


@dataclass(frozen=True, eq=False)
class Relaxed:
    """A circuit over some boxes. Its bounds are sound only in float64."""

    circuit: Circuit
    lower: Tensor
    upper: Tensor
    relaxations: dict[int, Relaxation] = field(default_factory=dict)
    errors: dict[int, Tensor] = field(default_factory=dict)
    intervals: dict[int, Span] = field(default_factory=dict)
    """With a recorder: each activation's bounds before `propagate` asked its bounder."""

    def searching(self, dtype: torch.dtype) -> Relaxed:
        """A copy to search in. It leaves out errors that are too small to steer a search."""
        errors = {i: error.to(dtype) for i, error in self.errors.items() if self.circuit.rounding.unit}
        circuit = self.circuit.single if dtype == torch.float32 else self.circuit
        relaxations = {i: part.mapped(lambda tensor: tensor.to(dtype)) for i, part in self.relaxations.items()}
        return Relaxed(circuit, self.lower.to(dtype), self.upper.to(dtype), relaxations, errors)

    def boxes(self, index: Tensor | slice) -> Relaxed:
        def take(tensor: Tensor) -> Tensor:
            return tensor if len(tensor) == 1 else tensor[index]

        relaxations = {i: part.mapped(take) for i, part in self.relaxations.items()}
        errors = {i: take(error) for i, error in self.errors.items()}
        return Relaxed(self.circuit, take(self.lower), take(self.upper), relaxations, errors)

    def within(self, spans: Mapping[int, Span]) -> Relaxed:
        """With narrower bounds on the inputs of the first activations, and without the later ones."""
        narrower = Relaxed(self.circuit, self.lower, self.upper, {}, self.errors)
        for i, span in spans.items():
            narrower.relax(i, narrower.activation(i), span)
        return narrower

    def relax(self, step: int, activation: Activation | Product, span: Span, parallel: bool = False) -> None:
        """A ReLU that nothing depends on gets no gap, so that no search splits or stores it."""
        part, unread = relax(activation, *span, parallel), self.circuit.unread
        is_unread = step in unread and isinstance(activation, Relu)
        self.relaxations[step] = replace(part, gap=part.gap.masked_fill(unread[step], 0)) if is_unread else part

    def activation(self, step: int) -> Activation | Product:
        """Once the steps before it are relaxed."""
        activation, own = self.circuit.activations[step], self.circuit.steps[step]
        if not (isinstance(activation, Ball) and own.limited_by):
            return given(activation, [self.relaxations[i] for i in own.beside])
        (deviations, *others), rounding = own.limited_by, self.circuit.rounding
        scale, *roundoff = (
            self.circuit.activations[i].interval(self.relaxations[i].lower, self.relaxations[i].upper)[1].detach()
            for i in others
        )
        errors = self.errors.get(deviations, scale.new_zeros(self.circuit.steps[deviations].size)).detach()
        most = sum(roundoff, torch.zeros_like(scale))
        return activation.within(rounding.relative(activation.roundings), rounding.floor, errors, scale, most)

    @cached_property
    def centre(self) -> Tensor:
        return (self.lower + self.upper) / 2

    @cached_property
    def radius(self) -> Tensor:
        return (self.upper - self.lower) / 2

    @property
    def spans(self) -> dict[int, Span]:
        """Bounds on the input, and on each activation's input."""
        return {0: (self.lower, self.upper)} | {i: (part.lower, part.upper) for i, part in self.relaxations.items()}

    def neurons(self, step: int, index: Tensor, signs: tuple[int, ...] = (1, -1)) -> Objective:
        """The entries `index` of a step that settles, once for each sign."""
        layer, sizes = self.circuit.linears[step], self.circuit.input_sizes(step)

        def signed(rows: Tensor) -> Tensor:
            return torch.cat([sign * rows for sign in signs])[None]

        terms: dict[int, Tensor] = {}
        _accumulate(terms, self.circuit, step, [*map(signed, layer.pick(index, self.circuit.steps[step].size, sizes))])
        constant = 0.0 if layer.bias is None else signed(layer.bias[index])
        return Objective(terms, constant, self.errors[step][:, 0, index].repeat(1, len(signs)))

    def ends(self, step: int, places: Tensor) -> Objective:
        """As `neurons`, for `places` among all entries followed by all their negatives."""
        size = self.circuit.steps[step].size
        rows, signs = self.neurons(step, places % size, (1,)), 1 - 2 * (places // size)
        return Objective(
            {i: part * signs[:, None] for i, part in rows.terms.items()}, rows.constant * signs[None], rows.slack
        )

    def backward(self, objective: Objective, duals: Mapping[int, Tensor] | None = None) -> Trace:
        pending, slack, coefficients = dict(objective.terms), objective.slack, {}
        constant = self.lower.new_zeros(1, 1) + objective.constant
        for i in range(max(pending), 0, -1):
            if (rows := pending.pop(i, None)) is None:
                continue
            if i in self.relaxations:
                coefficients[i] = rows
                moved, offset = self.relaxations[i].backward(rows, duals.get(i) if duals else None)
                parts, constant = [moved], constant + offset
            else:
                layer = self.circuit.linears[i]
                slack = slack + dot(rows.abs(), self.errors[i]) if i in self.errors else slack
                constant = constant if layer.bias is None else constant + dot(rows, layer.bias[None, None])
                parts = layer.transpose(rows, self.circuit.input_sizes(i))
            _accumulate(pending, self.circuit, i, parts)
        rows = coefficients[0] = pending[0]
        lowest = dot(rows, self.centre) - dot(rows.abs(), self.radius)
        return Trace(finite_or_lowest(lowest + constant - slack), constant, slack, coefficients)

    def minimiser(self, trace: Trace) -> Tensor:
        """[boxes, rows, inputs]"""
        return torch.addcmul(self.centre, trace.coefficients[0].sign(), self.radius, value=-1)


def finite_or_lowest(bound: Tensor) -> Tensor:
    return bound.nan_to_num(-math.inf, -math.inf, -math.inf)


def _accumulate(terms: dict[int, Tensor], circuit: Circuit, step: int, parts: list[Tensor]) -> None:
    for source, part in zip(circuit.steps[step].inputs, parts, strict=False):
        terms[source] = terms[source] + part if source in terms else part


Bounder = Callable[[Relaxed, Objective], Tensor]
"""Gives sound lower bounds, [boxes, rows], for some neurons followed by their negatives."""
Refiner = Callable[[Relaxed, int, Span], Span]
"""Narrows the bounds that a `Bounder` gave on the input of an activation, once the steps before it are relaxed."""


@dataclass(frozen=True)
class Crown:
    """The `Bounder` that takes one pass with plain CROWN's lines."""

    meter: Meter = lambda effort: None

    def __call__(self, relaxed: Relaxed, objective: Objective) -> Tensor:
        rows = next(iter(objective.terms.values())).shape[1] * len(relaxed.lower)
        self.meter(relaxed.circuit.effort(max(objective.terms), 2 * rows))
        return relaxed.backward(objective).bound


crown = Crown()


class Propagated(NamedTuple):
    relaxed: Relaxed
    outputs: Span
    """Interval bounds on the last step."""
    in_range: Tensor
    """[boxes]: nothing can overflow or be undefined. The bounds of the other boxes mean nothing."""


Narrower = Callable[[Relaxed, int, list[Span], Span], Span]
"""Gives an affine step's span again, or a narrower one. It is also shown the spans of the steps before."""


def propagate(
    circuit: Circuit,
    known: Mapping[int, Span],
    bounder: Bounder | None,
    start: int = 0,
    anchors: bool = False,
    refiner: Refiner | None = None,
) -> Propagated:
    """Bound every neuron in turn: by interval bound propagation (IBP), and then by `bounder` if it is unstable.

    `known` has the boxes under 0, and may have earlier bounds on activations' inputs. Those in front of the step
    `start` are not tightened. Nor are the neurons of a large circuit that the last step does not depend on, unless
    their intervals then allow an overflow.

    With `anchors`, a zonotope may go through the products of one box. If that is in range, the result's circuit then
    has their remainders, and holds only within that box.
    """
    bounds = _propagate(circuit, known, bounder, start, circuit.unread, anchors, refiner)
    if bounder and circuit.unread and not bounds.in_range.all():
        return _propagate(circuit, known, bounder, start, {}, anchors, refiner)
    return bounds


def propagate_forward(circuit: Circuit, known: Mapping[int, Span], narrow: Narrower) -> Propagated:
    """As `propagate`, with `narrow` in place of any backward pass, and parallel lines round curves."""
    return _propagate(circuit, known, None, 0, {}, False, None, narrow)


def _propagate(
    circuit: Circuit,
    known: Mapping[int, Span],
    bounder: Bounder | None,
    start: int,
    skipped: Mapping[int, Tensor],
    anchors: bool,
    refiner: Refiner | None,
    narrow: Narrower | None = None,
) -> Propagated:
    rounding, relaxed, copies = circuit.rounding, Relaxed(circuit, *known[0]), Copies(circuit)
    spans, magnitudes = [known[0]], [_magnitude(known[0], rounding.floor)]
    in_range = (magnitudes[0] < rounding.ceiling).all(-1)[:, 0]
    plain = bounder if isinstance(bounder, Crown) else crown
    is_forward = bounder and not circuit.recorder and (suits_zonotope(relaxed) or (anchors and suits_products(relaxed)))
    zonotope, products = Zonotope(relaxed, plain.meter) if is_forward else None, dict[int, Product]()
    for i, step in enumerate(circuit.steps[1:], 1):
        if i in circuit.activations:
            activation, source = relaxed.activation(i), step.inputs[0]
            span = least_value(circuit, source, spans) if activation.may_fail else spans[source][0], spans[source][1]
            if i in known:
                span = torch.maximum(span[0], known[i][0]), torch.minimum(span[1], known[i][1])
            if circuit.recorder:
                relaxed.intervals[i] = span
            if zonotope and i >= start:
                span = zonotope.narrowed(source, span)
                if isinstance(activation, Product):
                    products[i] = activation = zonotope.anchored(source, activation)
            if bounder and i >= start and (relaxed.relaxations or activation.may_fail or _mixes_twice(circuit, i)):
                wanted, method = activation.is_unstable(*span), bounder if relaxed.relaxations else plain
                wanted = wanted & ~skipped[i] if i in skipped else wanted
                if i in circuit.contests:  # a pass cannot take a rounding error off a difference with an exact zero
                    wanted = wanted & (torch.minimum(-span[0], span[1]) > 2 * relaxed.errors[source])
                if zonotope and (circuit.has_products or not suits_patches(relaxed, source, 2 * step.size)):
                    wanted = zonotope.doubtful(source, wanted, activation)
                by_sign = isinstance(activation, Relu) and not circuit.recorder
                span = tighten(relaxed, source, span, copies.loose(source, wanted), method, by_sign)
                span = refiner(relaxed, i, span) if refiner else span
                copies.record(i, wanted, span, relaxed.errors[source], spans)
            relaxed.relax(i, activation, span, parallel=bool(narrow))
            before, span = span, activation.interval(*span)
            if isinstance(activation, Product):
                magnitude = activation.magnitude(_magnitude(before, rounding.floor)) + rounding.floor
            else:
                magnitude = _magnitude(span, rounding.floor)
            if activation.may_fail:
                in_range &= (magnitude < rounding.ceiling).all(-1)[:, 0]
        else:
            absolute = circuit.absolutes[i]
            copies.follow(i)
            span = circuit.linears[i].interval(absolute, *(spans[j] for j in step.inputs))
            span = span if circuit.recorder or circuit.is_trained else table_span(relaxed, i, span)
            with torch.no_grad():
                magnitude = absolute(*(magnitudes[j] for j in step.inputs)) + rounding.floor
            in_range &= (magnitude < (rounding.ceiling if step.roundings else math.inf)).all(-1)[:, 0]
            if step.settles:
                error = _run_error(step, rounding, span, magnitude)
                relaxed.errors[i] = error = error if step.error is None else error + step.error
                span = span[0] - error, span[1] + error
            span = narrow(relaxed, i, spans, span) if narrow else span
            magnitude = _magnitude(span, rounding.floor) if step.settles else magnitude
        spans.append(span)
        magnitudes.append(magnitude)
    if products and in_range.all():
        relaxed = replace(relaxed, circuit=circuit.with_layers(products))
    if circuit.recorder and in_range.all():
        circuit.recorder.follow_region(relaxed, known)
    return Propagated(relaxed, spans[-1], in_range)


def _run_error(step: Step, rounding: Rounding, span: Span, magnitude: Tensor) -> Tensor:
    """Of the affine run that ends in `step`, whose exact value is in `span`.

    An addition errs by a share of its result. In any order, that is at most the sum of the positive terms or that of
    the negative ones, and the larger of those is half of the magnitude and the whole sum's size together.
    """
    relative = rounding.relative(step.roundings)
    if step.shares is None:
        return relative * magnitude
    (every, others), partial = step.shares, (magnitude + _magnitude(span, 4 * rounding.floor)) / 2
    counted = torch.fmin(every * magnitude, (others + relative) * magnitude + (every - others) * partial)
    return relative * counted + rounding.own * magnitude


def _mixes_twice(circuit: Circuit, step: int) -> bool:
    """Whether several layers in front of `step` add up entries. Behind only one, intervals are exact."""
    return sum(layer.mixes for i, layer in circuit.linears.items() if i < step) > 1


def _magnitude(span: Span, floor: float) -> Tensor:
    return torch.maximum(span[0].abs(), span[1].abs()).detach() + floor


def tighten(relaxed: Relaxed, step: int, span: Span, wanted: Tensor, bounder: Bounder, by_sign: bool = False) -> Span:
    """`span`, with `bounder`'s bounds on the entries of `step` that are `wanted` in any box.

    With `by_sign`, an entry that is shown to keep its sign may get a looser bound on its far side.
    """
    index = wanted.any(0)[0].nonzero()[:, 0]
    if not len(index):
        return span
    if isinstance(bounder, Crown) and suits_patches(relaxed, step, 2 * len(index)):
        boxes = (Patches(relaxed.boxes(slice(i, i + 1)), step, bounder.meter) for i in range(len(relaxed.lower)))
        flags, middles = (part.expand(len(relaxed.lower), 1, -1)[:, 0] for part in (wanted, span[0] + span[1]))
        bounds = [patches.bounds(flags[i], middles[i] if by_sign else None) for i, patches in enumerate(boxes)]
        found = finite_or_lowest(torch.stack(bounds)[..., index])
    else:
        chunks = index.split(max(1, relaxed.circuit.capacity(step) // (2 * len(relaxed.lower))))
        found = torch.cat([bounder(relaxed, relaxed.neurons(step, part)).unflatten(1, (2, -1)) for part in chunks], -1)
    both = torch.cat([span[0], -span[1]], 1)
    both = both.index_copy(2, index, torch.maximum(both[..., index], found))
    return both[:, :1], -both[:, 1:]
