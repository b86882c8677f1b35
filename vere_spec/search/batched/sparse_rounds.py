"""Rounds of neuron splitting by the compiled kernel, on packed domains: they hold the root's unstable neurons only."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from vere_spec.bounds.batched.branching import PseudoCosts
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.sparse_crown import Found, Problems, SparseCrown
from vere_spec.bounds.compiled.sparse_state import LOWER_LINE_LOSS
from vere_spec.search.batched.domains import Domains
from vere_spec.search.batched.leaves import NEARLY_LINEAR

FIRST_STEPS, STEPS, NARROWING_STEPS = 20, 4, 5
"""Of Adam. A half starts from its parent's duals, and so needs few."""
SETTLING_STEPS = 60
"""For a bound that falls short by more than the relaxations explain, so that the duals may be to blame."""
PACE = 0.4
"""The length of a half's steps, as a share of a root's."""
FAR, SPACING = 2.5, 2
"""A domain is narrowed if its bound falls short by so many times the gain of a split, once in so many splits."""
NARROWED, GROWTH, MOST_NARROWED = 16, 1.5, 128
"""How many of its bounds are then found again, and the factor on that for each further gain that it falls short by."""
REPEAT = 2.0
"""A narrowing is repeated while it gains this many times what a split would."""
LEAST_GAIN = 0.01
"""A bound is left alone if it promises less than this share of the gain of a split."""
SCALE = 20.0
"""The first weight of a neuron that is narrowed, against its clause: in shortfalls for each width of its bounds."""
LEAST_STEP = 0.002
"""A bound that would move by less than this share of the width is not worth its float64 pass."""
ROUND_COST, ENTRY_COST = 25_000_000, 100
"""The work in torch, in the unit of `Circuit.effort`: for a round, and for each neuron of each domain."""


class SparseRounds:
    def __init__(self, crown: SparseCrown, members: Tensor) -> None:
        """`members` are those of `Clauses`."""
        self.crown, self._members = crown, members
        self._splits, self._narrowings = PseudoCosts(crown.depths), PseudoCosts(crown.depths)

    def run(self, domains: Domains, enough: float, meter: Meter) -> tuple[Domains, Domains, Domains]:
        """The domains that are split, their halves, and those that are nearly linear. The worst come last in each.

        The rest are refuted, or are dropped because their bound is above `enough`.
        """
        meter(ROUND_COST + ENTRY_COST * domains.neurons.numel())
        steps, pace = (FIRST_STEPS, 1.0) if (domains.split < 0).any() else (STEPS, PACE)
        found, is_open = self._bound(domains, steps, pace, meter)
        self._splits.learn(domains.split, domains.forecast, found.bound - domains.bound)
        domains = domains._replace(neurons=found.duals[:, None], weights=found.weights[:, None])

        def go_on(rows: Tensor, steps: int) -> Tensor:
            """What more steps gain. The domains share their duals and weights with `found`."""
            before = found.bound[rows]
            again, is_open[rows] = self._bound(domains.take(rows), steps, PACE, meter)
            for table, part in zip(found, again, strict=True):
                table[rows] = part
            return again.bound - before

        if len(unsettled := (is_open & (found.bound < -found.slack)).nonzero()[:, 0]):
            go_on(unsettled, SETTLING_STEPS)
        is_due = (domains.share * len(self._members)).log2().round() % SPACING == 0
        far, gains = self._far(found, (is_open & is_due).nonzero()[:, 0])
        while len(far):
            self._narrow(domains, found, far, gains, meter)
            gained = go_on(far, 2 * STEPS)
            far, gains = self._far(found, far[is_open[far] & (gained > REPEAT * gains)])
        domains, order = domains._replace(bound=found.bound.float()), found.bound.argsort(descending=True, stable=True)
        order = order[(is_open & ~(found.bound > enough))[order]]
        is_linear = ((found.slack < -NEARLY_LINEAR * found.bound) | (found.choice < 0))[order]
        rows = order[~is_linear]
        parents = domains.take(rows)
        return parents, self._halves(parents, found, rows), domains.take(order[is_linear])

    def _problems(self, domains: Domains, rows: Tensor) -> Problems:
        tables = domains.lower[:, 0], domains.upper[:, 0], domains.neurons[:, 0]
        members, weights = self._members[domains.clause[rows]], domains.weights[rows, 0]
        return Problems(*tables, rows, members, weights, nodes=domains.node)

    def _bound(self, domains: Domains, steps: int, pace: float, meter: Meter) -> tuple[Found, Tensor]:
        """With flags for the domains that stay open. This is the one place where any is refuted."""
        problems = self._problems(domains, torch.arange(domains.size))
        found = self.crown.optimise(problems, steps, meter, pace, self._splits.trust)
        closed = (problems.lower > problems.upper).any(-1)
        likely = (found.bound > 0).nonzero()[:, 0]
        closed[likely] |= self.crown.certify(problems, found, likely, meter) > 0
        return found, ~closed

    def _chord(self, lower: Tensor, upper: Tensor, neurons: Tensor | slice = slice(None)) -> Tensor:
        """Its slope, which a slope's dual is added to. NaN for a stable neuron."""
        share = (upper / (upper - lower)).masked_fill((lower >= 0) | (upper <= 0), torch.nan)
        return share + self.crown.leaks[neurons] * (1 - share)

    def _halves(self, parents: Domains, found: Found, rows: Tensor) -> Domains:
        """Their multipliers start so that a lower line's coefficient stays as it was."""
        choice, every = found.choice[rows], torch.arange(len(rows))
        lower, upper, dual = (table[every, 0, choice] for table in (parents.lower, parents.upper, parents.neurons))
        slope, outer = self._chord(lower, upper, choice) + dual, found.outer[rows, choice].clamp(min=0)
        halves = parents.halves(choice, torch.zeros_like(lower), self.crown.record)
        multipliers = torch.column_stack([slope - self.crown.leaks[choice], 1 - slope]) * outer[:, None]
        halves.neurons[torch.arange(halves.size), 0, halves.split // 2] = multipliers.ravel().float()
        return halves._replace(forecast=found.gains[rows].ravel())

    def _far(self, found: Found, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `rows` whose subtrees look large enough to repay narrowing, and what a split would gain in each."""
        rows = rows[found.choice[rows] >= 0]
        gains = (found.gains[rows] * self._splits.trust[found.choice[rows]]).sqrt().prod(-1)
        is_far = found.bound[rows] < -FAR * gains
        return rows[is_far], gains[is_far]

    def _narrow(self, domains: Domains, found: Found, far: Tensor, gains: Tensor, meter: Meter) -> None:
        """In place: find some bounds again, where the clause holds. Each new bound is certified."""
        meter(ROUND_COST + 4 * ENTRY_COST * len(far) * domains.neurons.shape[-1])
        lower, upper, duals = domains.lower[:, 0], domains.upper[:, 0], domains.neurons[:, 0]
        before = self._chord(lower[far], upper[far])
        for rows, bounds, worth in self._worthiest(domains, found, far, gains):
            neurons, is_upper = bounds // 2, bounds % 2 == 1
            low, high = lower[rows, neurons], upper[rows, neurons]
            old, width = torch.where(is_upper, -high, low), high - low
            scale = torch.where(is_upper, -SCALE, SCALE) * (found.bound[rows] / width).abs()
            problems = self._problems(domains, rows)._replace(target=neurons, scale=scale)
            estimates, new = self.crown.optimise(problems, NARROWING_STEPS, meter), old.clone()
            better = (estimates.bound > old + LEAST_STEP * width).nonzero()[:, 0]
            new[better] = torch.maximum(old[better], self.crown.certify(problems, estimates, better, meter))
            self._narrowings.learn(bounds, worth, worth * ((new - old) / width).clamp(max=1))
            lower[rows[~is_upper], neurons[~is_upper]] = new[~is_upper]
            upper[rows[is_upper], neurons[is_upper]] = -new[is_upper]
        after = self._chord(lower[far], upper[far])
        duals[far] = torch.where(after.isnan(), duals[far] * before.isnan(), duals[far] + before - after).float()

    def _worthiest(self, domains: Domains, found: Found, far: Tensor, gains: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """In batches: domains, the numbers of their bounds, and what each would gain by moving a whole width.

        The best bounds of all domains come first, so that the later ones build on them.
        """
        negative, positive = domains.lower[far, 0].float().clamp(max=0), domains.upper[far, 0].float().clamp(min=0)
        outer = found.outer[far]
        size = torch.maximum(-outer, outer / LOWER_LINE_LOSS) * (negative * positive < 0) / (positive - negative)
        worth = (size[..., None] * torch.stack([positive, negative], -1).square()).flatten(1).nan_to_num(0)
        scores, bounds = (worth * self._narrowings.trust.ravel()).topk(min(MOST_NARROWED, worth.shape[1]))
        counts = NARROWED * GROWTH ** (-found.bound[far] / gains - FAR)
        wanted = (scores > LEAST_GAIN * gains[:, None]) & (torch.arange(scores.shape[1]) < counts[:, None])
        tables = far[:, None].expand_as(bounds), bounds, worth.gather(1, bounds)
        return zip(*(table.T[wanted.T].split(self.crown.capacity) for table in tables), strict=True)
