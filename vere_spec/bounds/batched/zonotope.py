"""Bounds on all neurons from one forward pass, as in DeepZ (Singh et al., NeurIPS 2018).

CROWN takes two backward passes for each neuron. Where few inputs are free and the layers are large, or where every
operand of a product needs bounds, this is far cheaper.

Every value is `centre + factors @ generators + error`, with shared factors in [-1, 1] and an error of at most
`radius` in each entry. A radius grows as an interval's does, so the largest become generators, as far as that is cheap.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import STEP_COST, Meter
from vere_spec.bounds.batched.linear import Convolution, Span
from vere_spec.bounds.batched.remainders import anchored
from vere_spec.operators import Activation, Product

if TYPE_CHECKING:
    from vere_spec.bounds.batched.crown import Relaxed

SLOW, FEW_FREE = 2**38, 32
"""The least multiplications of CROWN on all neurons, and the most free inputs."""
INFLATED = 2
"""A neuron that reaches so many times further than the inputs alone move it is left to CROWN."""
NEGLIGIBLE = 0.05
"""A radius stays one while it is under this share of how far a step's entries reach on average."""
WORK, ENTRIES = 2**32, 2**22
"""The new generators of one step may cost so many multiplications, and add so many numbers to a later step."""
CHUNK = 64
"""Generators pass a layer in such groups, since a convolution copies each input many times."""
CHAIN = 32
"""They pass at most so many steps before they are stored."""
MOST_ENTRIES = 2**25
"""With products, the generators of one step may have so many numbers, and those of the inputs half as many."""
CHEAP = 2**29
"""With products, CROWN also takes a step's curves and operands if that costs no more multiplications than this."""


def suits_zonotope(relaxed: Relaxed) -> bool:
    """With one box, few free inputs and no products, where CROWN may take minutes. It gives no gradients."""
    circuit = relaxed.circuit
    if len(relaxed.lower) > 1 or sum(2 * circuit.neurons(i) * circuit.costs[i] for i in circuit.activations) < SLOW:
        return False
    return (
        not circuit.is_trained
        and not circuit.has_products
        and not circuit.residuals
        and int(relaxed.radius.count_nonzero()) <= FEW_FREE
    )


def suits_products(relaxed: Relaxed) -> bool:
    """Whether there are products, and the one box has few enough free inputs for a zonotope to be carried through."""
    circuit, free = relaxed.circuit, int(relaxed.radius.count_nonzero())
    fits = 2 * free * max(step.size for step in circuit.steps) <= MOST_ENTRIES
    return fits and circuit.has_products and not circuit.residuals


@dataclass(frozen=True, eq=False)
class _Form:
    centre: Tensor  # [size]
    blocks: Mapping[int, Callable[[], Tensor]]
    """Each gives generators [factors, size], from the factor whose number is its key. All others are zero."""
    radius: Tensor  # [size]
    magnitude: Tensor  # [size]; at least `abs(centre) + reach`, up to our own rounding

    def spread(self, until: float = math.inf) -> Tensor:
        """How far the factors before `until` move each entry."""
        parts = (block().abs().sum(0) for first, block in self.blocks.items() if first < until)
        return sum(parts, torch.zeros_like(self.radius))

    @cached_property
    def reach(self) -> Tensor:
        return self.spread() + self.radius

    def stored(self) -> _Form:
        """With its blocks computed now. Until then, each passes a chain of steps without leaving the cache."""
        return replace(self, blocks={first: _giving(block()) for first, block in self.blocks.items()})


def _giving(generators: Tensor) -> Callable[[], Tensor]:
    return lambda: generators


def _mapped(change: Callable[..., Tensor], forms: Sequence[_Form]) -> dict[int, Callable[[], Tensor]]:
    def block(first: int) -> Tensor:
        parts = {form: form.blocks[first]() for form in forms if first in form.blocks}
        count = len(next(iter(parts.values())))
        return change(*(parts[x] if x in parts else x.centre.new_zeros(count, len(x.centre)) for x in forms))

    return {first: partial(block, first) for form in forms for first in form.blocks}


class Zonotope:
    """Over the one box of `relaxed`. It follows while `relaxed` gains relaxations and errors."""

    def __init__(self, relaxed: Relaxed, meter: Meter) -> None:
        self._relaxed, self._circuit, self._meter, self._factors = relaxed, relaxed.circuit, meter, 0
        self._readers = Counter(j for step in self._circuit.steps for j in step.inputs)
        centre, radius = relaxed.centre.ravel(), relaxed.radius.ravel()
        magnitude = centre.abs() + radius
        start = _Form(centre, {}, radius + self._circuit.rounding.own * magnitude, magnitude)
        self._forms = {0: self._promoted(start, radius.nonzero()[:, 0])}

    def narrowed(self, step: int, span: Span) -> Span:
        """The `span` of a step that settles, and that is not in front of one that was asked for earlier."""
        steps, costs = self._circuit.steps, self._circuit.costs
        for i in range(max(self._forms) + 1, step + 1):
            self._meter(self._factors * (costs[i] - costs[i - 1]) + STEP_COST)
            inputs = [self._forms[j] for j in steps[i].inputs]
            form = (
                self._through_linear(i, inputs) if i in self._circuit.linears else self._through_activation(i, *inputs)
            )
            read = {j for later in steps[i + 1 :] for j in later.inputs}
            self._forms = {j: kept for j, kept in self._forms.items() if j in read}
            if not steps[i].settles and self._mixes(i):
                form = form.stored()
                form = self._promoted(form, self._worthwhile(i, form))
            self._forms[i] = form.stored() if steps[i].settles or self._readers[i] > 1 or not i % CHAIN else form
        form = self._forms[step]
        reach = form.reach + self._circuit.rounding.own * (form.centre.abs() + form.reach)
        reach = torch.where(reach.isfinite(), reach, torch.nan)  # which the next line ignores
        return torch.fmax(span[0], form.centre - reach), torch.fmin(span[1], form.centre + reach)

    def anchored(self, step: int, product: Product) -> Product:
        """The product of the entries of `step`, which were just narrowed."""
        form = self._forms[step]
        blocks = [block() for block in form.blocks.values()]
        return anchored(product, form.centre, blocks, form.radius, form.reach, self._circuit.rounding.own)

    def doubtful(self, step: int, wanted: Tensor, activation: Activation | Product) -> Tensor:
        """Of the entries `wanted`, which were just narrowed, those that CROWN is likely to bound far better."""
        if self._circuit.has_products:
            is_cheap = 2 * int(wanted.sum()) * self._circuit.costs[step] <= CHEAP
            return wanted & (bool(self._relaxed.relaxations) and (is_cheap or activation.is_piecewise_linear))
        form, free = self._forms[step], int(self._relaxed.radius.count_nonzero())
        return wanted & (form.reach > INFLATED * form.spread(free))

    def _through_linear(self, step: int, inputs: list[_Form]) -> _Form:
        layer, absolute, own = self._circuit.linears[step], self._circuit.absolutes[step], self._circuit.rounding.own
        magnitude = absolute(*(form.magnitude for form in inputs)) + self._circuit.rounding.floor
        error = own * magnitude + (self._relaxed.errors[step].ravel() if step in self._relaxed.errors else 0)
        radius = absolute.apply(*(form.radius for form in inputs)) + error
        return _Form(layer(*(form.centre for form in inputs)), _mapped(layer.apply, inputs), radius, magnitude + error)

    def _through_activation(self, step: int, form: _Form) -> _Form:
        part, rounding = self._relaxed.relaxations[step].mapped(Tensor.ravel), self._circuit.rounding
        low, high = part.offsets(self._circuit.activations[step])
        magnitude = part.stretch(form.centre.abs() + form.reach) + low.abs() + high.abs() + rounding.floor
        radius = part.stretch(form.radius) + (high - low) / 2 + rounding.own * magnitude
        return _Form(part.tangent(form.centre) + (low + high) / 2, _mapped(part.tangent, [form]), radius, magnitude)

    def _mixes(self, step: int) -> bool:
        """Whether radii may become generators here: behind an activation, or in front of a run's next weights."""
        circuit = self._circuit
        if step in circuit.activations:
            return True
        return not circuit.has_products and circuit.linears[step].products > 2 * circuit.steps[step].size

    def _worthwhile(self, step: int, form: _Form) -> Tensor:
        """The entries with the largest radii."""
        circuit, largest = self._circuit, max(later.size for later in self._circuit.steps[step:])
        count, negligible = min(WORK // (circuit.costs[-1] - circuit.costs[step] + 1), ENTRIES // largest), NEGLIGIBLE
        if circuit.has_products:  # which square what is lost
            count, negligible = min(count, max(0, MOST_ENTRIES // largest - self._factors)), NEGLIGIBLE**2
        elif self._relaxed.lower.is_cpu and any(isinstance(each, Convolution) for each in circuit.linears.values()):
            count = 0  # the patches bound what this leaves unstable for less than more generators would cost
        return form.radius.topk(min(count, int((form.radius > negligible * form.reach.mean()).sum()))).indices

    def _promoted(self, form: _Form, index: Tensor) -> _Form:
        """With a new factor in place of the error of each of these entries."""
        blocks = dict(form.blocks)
        for chunk in filter(len, index.split(CHUNK)):
            generators = form.radius.new_zeros(len(chunk), len(form.radius))
            blocks[self._factors] = _giving(generators.scatter_(1, chunk[:, None], form.radius[chunk, None]))
            self._factors += len(chunk)
        return replace(form, blocks=blocks, radius=form.radius.index_fill(0, index, 0))
