"""Rounds of neuron splitting by the compiled kernel, on packed domains: they hold the root's unstable neurons only."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.sparse_crown import Found, Problems, SparseCrown
from vere_spec.search.batched.domains import Domains
from vere_spec.search.batched.leaves import NEARLY_LINEAR

FIRST_STEPS, STEPS, NARROWING_STEPS = 20, 4, 8
"""Of Adam. A half starts from its parent's duals, and so needs few."""
PRIOR = 2
"""A neuron's pseudo-costs start from those of all neurons, which count for as much as so many splits of its own."""
NARROWED = 16
"""How many neurons of a domain are narrowed at once."""
FAR, SPACING = 8.0, 3
"""A domain is narrowed if its bound falls short by so many times the gain of a split, once in so many splits."""
SCALE = 10.0
"""The first weight of a neuron that is narrowed, against its clause: in shortfalls for each width of its bounds."""
ROUND_COST, ENTRY_COST = 12_000_000, 100
"""The work in torch, in the unit of `Circuit.effort`: for a round, and for each neuron of each domain."""


class PseudoCosts:
    """What the splits of each neuron have gained, for each unit that was forecast (Benichou et al., 1971)."""

    def __init__(self, neurons: int) -> None:
        self._sums, self._count = torch.zeros(2, 2 * neurons), 0

    def learn(self, domains: Domains, bound: Tensor) -> None:
        gain = bound.float() - domains.bound
        known = (domains.forecast > 0) & (gain + domains.forecast).isfinite()
        self._sums.index_add_(1, domains.split[known], torch.stack([gain.clamp(min=0), domains.forecast])[:, known])
        self._count += int(known.sum())

    @property
    def trust(self) -> Tensor:
        """[neurons, 2]"""
        gained, forecast = self._sums + PRIOR * self._sums.sum(1, keepdim=True) / max(1, self._count) + 1e-30
        return (gained / forecast).view(-1, 2)


class SparseRounds:
    def __init__(self, crown: SparseCrown, members: Tensor) -> None:
        """`members` are those of `Clauses`."""
        self.crown, self._members, self._costs = crown, members, PseudoCosts(len(crown.leaks))

    def run(self, domains: Domains, enough: float, meter: Meter) -> tuple[Domains, Domains, Domains]:
        """The domains that are split, their halves, and those that are nearly linear. The worst come last in each.

        The rest are refuted, or are dropped because their bound is above `enough`.
        """
        meter(ROUND_COST + ENTRY_COST * domains.neurons.numel())
        found, is_open = self._bound(domains, FIRST_STEPS if (domains.split < 0).any() else STEPS, meter)
        self._costs.learn(domains, found.bound)
        domains = domains._replace(
            bound=found.bound.float(), neurons=found.duals[:, None], weights=found.weights[:, None]
        )
        gain = (found.gains * self._costs.trust[found.choice]).prod(-1).sqrt() if len(self.crown.leaks) else 0
        is_due = (domains.share * len(self._members)).log2().round() % SPACING == 0
        if len(far := (is_open & is_due & (found.choice >= 0) & (found.bound < -FAR * gain)).nonzero()[:, 0]):
            self._narrow(domains, found, far, meter)
            again, is_open[far] = self._bound(domains.take(far), 2 * STEPS, meter)
            for table, part in zip(found, again, strict=True):
                table[far] = part
            domains = domains._replace(bound=found.bound.float())
        order = found.bound.argsort(descending=True, stable=True)
        order = order[(is_open & ~(found.bound > enough))[order]]
        is_linear = ((found.slack < -NEARLY_LINEAR * found.bound) | (found.choice < 0))[order]
        rows = order[~is_linear]
        parents = domains.take(rows)
        return parents, self._halves(parents, found, rows), domains.take(order[is_linear])

    def _problems(self, domains: Domains, rows: Tensor) -> Problems:
        tables = domains.lower[:, 0], domains.upper[:, 0], domains.neurons[:, 0]
        return Problems(
            *tables, rows, self._members[domains.clause[rows]], domains.weights[rows, 0], nodes=domains.node
        )

    def _bound(self, domains: Domains, steps: int, meter: Meter) -> tuple[Found, Tensor]:
        """With flags for the domains that stay open. This is the one place where any is refuted."""
        problems = self._problems(domains, torch.arange(domains.size))
        found = self.crown.optimise(problems, steps, meter, trust=self._costs.trust)
        closed = (problems.lower > problems.upper).any(-1)
        likely = (found.bound > 0).nonzero()[:, 0]
        closed[likely] |= self.crown.certify(problems, found, likely, meter) > 0
        return found, ~closed

    def _chord(self, lower: Tensor, upper: Tensor, neurons: Tensor | slice) -> Tensor:
        """Its slope, which a slope's dual is added to."""
        share, leak = upper / (upper - lower), self.crown.leaks[neurons]
        return share + leak * (1 - share)

    def _halves(self, parents: Domains, found: Found, rows: Tensor) -> Domains:
        """Their multipliers start so that a lower line's coefficient stays as it was."""
        choice, every = found.choice[rows], torch.arange(len(rows))
        lower, upper, dual = (table[every, 0, choice] for table in (parents.lower, parents.upper, parents.neurons))
        slope, outer = self._chord(lower, upper, choice) + dual, found.outer[rows, choice].clamp(min=0)
        halves = parents.halves(choice, torch.zeros_like(lower), self.crown.record)
        multipliers = torch.column_stack([slope - self.crown.leaks[choice], 1 - slope]) * outer[:, None]
        halves.neurons[torch.arange(halves.size), 0, halves.split // 2] = multipliers.ravel().float()
        return halves._replace(forecast=found.gains[rows].ravel())

    def _narrow(self, domains: Domains, found: Found, far: Tensor, meter: Meter) -> None:
        """In place: bound the neurons that cost most again, where the clause holds. Each bound is certified."""
        lower, upper = domains.lower[far, 0], domains.upper[far, 0]
        intercepts = upper.clamp(min=0) * -lower.clamp(max=0) / (upper - lower + 1e-300)
        outer = found.outer[far]
        losses = (
            torch.maximum(-outer, outer / 10) * intercepts * (self.crown.depths == self.crown.depths.max())
        ).nan_to_num(0)
        losses, neurons = losses.topk(min(NARROWED, losses.shape[1]))
        rows, neurons = far[:, None].expand_as(neurons)[losses > 0], neurons[losses > 0]
        for some, targets in zip(rows.split(self.crown.capacity), neurons.split(self.crown.capacity), strict=True):
            lower, upper = domains.lower[some, 0, targets], domains.upper[some, 0, targets]
            scale = SCALE * -found.bound[some] / (upper - lower)
            problems = self._problems(domains, some.repeat(2))
            problems = problems._replace(target=targets.repeat(2), scale=torch.cat([scale, -scale]))
            estimates = self.crown.optimise(problems, NARROWING_STEPS, meter)
            both = torch.cat([lower, -upper])
            better = (estimates.bound > both).nonzero()[:, 0]
            both[better] = torch.maximum(both[better], self.crown.certify(problems, estimates, better, meter))
            low, high = both[: len(some)], -both[len(some) :]
            moved = (
                domains.neurons[some, 0, targets] + self._chord(lower, upper, targets) - self._chord(low, high, targets)
            )
            domains.neurons[some, 0, targets] = torch.where((low < 0) & (high > 0), moved, 0).float()
            domains.lower[some, 0, targets], domains.upper[some, 0, targets] = low, high
