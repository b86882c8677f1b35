"""Bounds on all neurons from one forward pass, as in DeepZ (Singh et al., NeurIPS 2018).

CROWN takes two backward passes for each neuron. Where few inputs are free and the layers are large, this is far
cheaper. Every value is `centre + factors @ generators + error`, with shared factors in [-1, 1] and an error of at most
`radius` in each entry. A radius grows as an interval's does, so the largest become generators, as far as that is cheap.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from vere_spec.bounds.batched.linear import Span
from vere_spec.operators import Activation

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
CHUNK = 32
"""Generators pass a layer in such groups, since a convolution copies each input many times."""


def suits_zonotope(relaxed: Relaxed) -> bool:
    """With one box, few free inputs and no products, where CROWN may take minutes. It gives no gradients."""
    circuit = relaxed.circuit
    if len(relaxed.lower) > 1 or sum(2 * circuit.neurons(i) * circuit.costs[i] for i in circuit.activations) < SLOW:
        return False
    has_products = not all(isinstance(activation, Activation) for activation in circuit.activations.values())
    return (
        not circuit.is_trained
        and not has_products
        and not circuit.residuals
        and int(relaxed.radius.count_nonzero()) <= FEW_FREE
    )


@dataclass(frozen=True, eq=False)
class _Form:
    centre: Tensor  # [size]
    generators: Tensor  # [factors, size]; those of later factors are zero
    radius: Tensor  # [size]

    @cached_property
    def reach(self) -> Tensor:
        return sum((part.abs().sum(0) for part in self.generators.split(CHUNK)), self.radius)


class Zonotope:
    """Over the one box of `relaxed`, which has no products. It follows while `relaxed` gains relaxations and errors."""

    def __init__(self, relaxed: Relaxed) -> None:
        self._relaxed, self._circuit, self._factors = relaxed, relaxed.circuit, 0
        centre, radius = relaxed.centre.ravel(), relaxed.radius.ravel()
        start = _Form(centre, centre[None][:0], radius + self._circuit.rounding.own * (centre.abs() + radius))
        self._forms = {0: self._promoted(start, radius.nonzero()[:, 0])}

    def narrowed(self, step: int, span: Span) -> Span:
        """The `span` of a step that settles, and that is not in front of one that was asked for earlier."""
        steps = self._circuit.steps
        for i in range(max(self._forms) + 1, step + 1):
            inputs = [self._forms[j] for j in steps[i].inputs]
            form = (
                self._through_linear(i, inputs) if i in self._circuit.linears else self._through_activation(i, *inputs)
            )
            read = {j for later in steps[i + 1 :] for j in later.inputs}
            self._forms = {j: kept for j, kept in self._forms.items() if j in read}
            self._forms[i] = form if steps[i].settles else self._promoted(form, self._worthwhile(i, form))
        form = self._forms[step]
        reach = form.reach + self._circuit.rounding.own * (form.centre.abs() + form.reach)
        reach = torch.where(reach.isfinite(), reach, torch.nan)  # which the next line ignores
        return torch.fmax(span[0], form.centre - reach), torch.fmin(span[1], form.centre + reach)

    def doubtful(self, step: int, wanted: Tensor) -> Tensor:
        """Of the entries `wanted`, which were just narrowed, those that CROWN is likely to bound far better."""
        form, free = self._forms[step], int(self._relaxed.radius.count_nonzero())
        return wanted & (form.reach > INFLATED * form.generators[:free].abs().sum(0))

    def _through_linear(self, step: int, inputs: list[_Form]) -> _Form:
        layer, absolute, own = self._circuit.linears[step], self._circuit.absolutes[step], self._circuit.rounding.own
        count = max(len(form.generators) for form in inputs)
        padded = [_padded(form.generators, count) for form in inputs]
        generators = inputs[0].centre.new_empty(count, self._circuit.steps[step].size)
        for start in range(0, count, CHUNK):
            generators[start : start + CHUNK] = layer.apply(*(part[start : start + CHUNK] for part in padded))
        magnitude = absolute(*(form.centre.abs() + form.reach for form in inputs)) + self._circuit.rounding.floor
        radius = absolute.apply(*(form.radius for form in inputs)) + own * magnitude
        if step in self._relaxed.errors:
            radius = radius + self._relaxed.errors[step].ravel()
        return _Form(layer(*(form.centre for form in inputs)), generators, radius)

    def _through_activation(self, step: int, form: _Form) -> _Form:
        activation, part = self._circuit.activations[step], self._relaxed.relaxations[step]
        assert isinstance(activation, Activation)
        low, high = (end.ravel() for end in activation.offsets(part.slope, part.lower, part.upper))
        slope = part.slope.ravel()
        magnitude = slope.abs() * (form.centre.abs() + form.reach) + low.abs() + high.abs()
        radius = slope.abs() * form.radius + (high - low) / 2 + self._circuit.rounding.own * magnitude
        return _Form(slope * form.centre + (low + high) / 2, slope * form.generators, radius)

    def _worthwhile(self, step: int, form: _Form) -> Tensor:
        """The entries with the largest radii, behind an activation or in front of a run's next layer of weights."""
        circuit, later = self._circuit, self._circuit.steps[step:]
        mixes = step in circuit.activations or circuit.linears[step].products > 2 * circuit.steps[step].size
        count = min(WORK // (circuit.costs[-1] - circuit.costs[step] + 1), ENTRIES // max(each.size for each in later))
        large = int((form.radius > NEGLIGIBLE * form.reach.mean()).sum()) if mixes else 0
        return form.radius.topk(min(count, large)).indices

    def _promoted(self, form: _Form, index: Tensor) -> _Form:
        """With a new factor in place of the error of each of these entries."""
        if not len(index):
            return form
        new = torch.arange(self._factors, self._factors + len(index), device=index.device)
        self._factors += len(index)
        generators = _padded(form.generators, self._factors)
        generators[new, index] = form.radius[index]
        return _Form(form.centre, generators, form.radius.index_fill(0, index, 0))


def _padded(generators: Tensor, count: int) -> Tensor:
    return pad(generators, (0, 0, 0, count - len(generators))) if len(generators) < count else generators
