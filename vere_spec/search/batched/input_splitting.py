"""Branch and bound over inputs and then neurons, with CROWN on every domain. It finishes what boxes alone cannot."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import (
    joined,
)
from vere_spec.bounds.batched.branching import choose_input, losses
from vere_spec.bounds.batched.crown import Propagated, Relaxed, Trace, propagate
from vere_spec.search.batched.domains import Domains, end_to_end
from vere_spec.search.batched.splitting import NeuronSplitting

FEW_NEURONS = 4
"""With no more unstable ReLUs than this, splitting them beats splitting inputs."""
NARROWEST = 1e-9
"""A box that may be out of range is given up at this share of the region's width."""


class InputSplitting(NeuronSplitting):
    """Splits inputs while many neurons are unstable, and bounds the neurons again for every domain."""

    @property
    def _steps(self) -> list[int]:
        return [0, *self.circuit.activations]

    @property
    def _free(self) -> Tensor:
        return self.goal.free[self.columns].nonzero()[:, 0]

    def _batch(self) -> int:
        return min(128, max(2, self.circuit.capacity(self.circuit.last) // max(16, len(self._free))))

    def _relax(self, domains: Domains) -> tuple[Domains, Relaxed]:
        return self._bounded(domains, self._propagate(domains).relaxed)

    def _propagate(self, domains: Domains) -> Propagated:
        return self._bounds(domains.spans(self.circuit, self._steps), self.meter.crown, domains.node)

    def _bounded(self, domains: Domains, exact: Relaxed) -> tuple[Domains, Relaxed]:
        lower, upper = end_to_end(exact.spans, self._steps)
        start = joined(exact, lambda part: part.start).to(self.goal.dtype)
        return domains._replace(lower=lower, upper=upper, neurons=start), exact

    def _choose(self, exact: Relaxed, rough: Relaxed, trace: Trace, unstable: Tensor) -> tuple[Tensor, Tensor]:
        neuron, cuts = super()._choose(exact, rough, trace, unstable)
        smooth = not all(activation.is_piecewise_linear for activation in self.circuit.activations.values())
        many = unstable[:, 0].sum(-1) > (0 if smooth else FEW_NEURONS)
        index = torch.where(
            many, choose_input(rough, losses(rough, trace), self._free), exact.centre.shape[-1] + neuron
        )
        return index, torch.cat([exact.centre, cuts], -1)

    def _unsolved(self, leaf: Domains) -> None:
        """A smaller box has a smaller error."""
        if float(leaf.share) < 1e-15 / len(self.clauses.members):
            super()._unsolved(leaf)
            return
        index = self._free[(leaf.upper - leaf.lower)[:, 0, self._free].argmax(-1)]
        self._stack.push(leaf.halves(index, (leaf.lower + leaf.upper)[0, 0, index] / 2, self._record))


class RangeSplitting(InputSplitting):
    """For a region whose bounds allow an overflow, or a function outside its domain. Smaller boxes may rule that out.

    The circuit must not be condensed, since the bounds of the whole region mean nothing.
    """

    def _changing(self) -> Tensor:
        return torch.ones_like(super()._changing())

    def _roots(self) -> Domains:
        return self._unbounded(super()._roots())

    def _unbounded(self, domains: Domains) -> Domains:
        """With their boxes, and no bounds on neurons."""
        is_neuron = torch.arange(domains.lower.shape[-1], device=domains.lower.device) >= len(self.columns)
        lower, upper = domains.lower.masked_fill(is_neuron, -math.inf), domains.upper.masked_fill(is_neuron, math.inf)
        return domains._replace(lower=lower, upper=upper)

    def _relax(self, domains: Domains) -> tuple[Domains, Relaxed]:
        exact, _, in_range = self._propagate(domains)
        if not in_range.all():
            self._halve(self._unbounded(domains.take(~in_range)))
        return self._bounded(domains.take(in_range), exact.boxes(in_range))

    def _halve(self, domains: Domains) -> None:
        """Split each box's widest input, unless it lies outside the region or its centre is out of range too."""
        domains = domains.take(~self.goal.excludes(*domains.spans(self.circuit, self._steps)[0]))
        if not domains.size:
            return
        lower, upper = domains.spans(self.circuit, self._steps)[0]
        centre = (lower + upper) / 2
        suspects = centre[~self.goal.excludes(centre, centre)]
        for bounder in (None, self.meter.crown):
            if len(suspects):
                suspects = suspects[~propagate(self.circuit, {0: (suspects, suspects)}, bounder).in_range][:1]
        widths, index = ((upper - lower) / self.root.radius).nan_to_num(0)[:, 0, self._free].max(-1)
        if len(suspects) or widths.min() < NARROWEST:
            self.obstacle_is_final = True
            self._give_up("overflow", at_once=True)
            return
        index = self._free[index]
        self._stack.push(domains.halves(index, centre[:, 0].gather(1, index[:, None])[:, 0]))
