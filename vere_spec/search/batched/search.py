"""Branch and bound: bound a batch of domains, close those that are proved empty, and halve the rest."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import dot
from vere_spec.bounds.batched.ascent import Ascent, Duals, ascend, certify, coefficients, joined
from vere_spec.bounds.batched.choice import choose_input, choose_neuron
from vere_spec.bounds.batched.condense import Condensed
from vere_spec.bounds.batched.crown import Objective, Relaxed, Trace, sweep, tighten
from vere_spec.bounds.batched.linear import Span
from vere_spec.search.batched.domains import Domains, Stack, end_to_end
from vere_spec.search.batched.goal import Clauses
from vere_spec.search.batched.leaves import solve_leaf
from vere_spec.search.batched.work import Work

Obstacle = Literal["rounding", "undecided"]
"""`undecided`: we hold a point that is plainly bad, and the referee does not confirm it."""

STEPS = 12
NEARLY_LINEAR = 0.01
"""A domain gets a linear program once its relaxations explain less than this share of its bound's shortfall."""
FEW_NEURONS = 4
"""With no more unstable ReLUs than this, splitting them beats splitting inputs."""


def _next_pace(domains: Domains, found: Ascent) -> Tensor:
    """Shorten the steps where their jitter rivals the bound's shortfall. From very short ones, start again."""
    best = found.bound[:, 0]
    jitter = torch.maximum(best, domains.bound) - found.trace.bound[:, 0]
    pace = (domains.pace * torch.where(jitter > best.abs() / 2, 0.3, 2.0)).clamp(max=1)
    return torch.where(pace < 0.01, 1, pace)


class Search:
    """Splits neurons. A domain inherits its parent's bounds and duals."""

    def __init__(self, root: Condensed, clauses: Clauses, work: Work) -> None:
        self.root, self.columns, self.circuit = root.relaxed, root.origins[0][1], root.relaxed.circuit
        self.source, self.clauses, self.work = root.source, clauses, work
        self.share, self.rounds = 1 - len(clauses.members) * clauses.share, 0
        self.obstacle: Obstacle | None = None
        """Why no proof is possible, once that is known. The search then looks briefly for a plainer violation."""
        self.hopeless = False
        """The obstacle is the network's own, and would not go with tighter bounds or without condensing."""
        self._depth, self._last_round = 0.0, math.inf
        roots, unstable = self._roots(), joined(self.root, lambda part: part.gap).ravel() > 0
        self._stack = Stack(roots, torch.cat([unstable.new_ones(roots.lower.shape[-1] - len(unstable)), unstable]))

    @property
    def finished(self) -> bool:
        return not self._stack or self.rounds >= self._last_round

    @property
    def open_clauses(self) -> Clauses:
        """Only meaningful before the search is finished, and with no obstacle."""
        return self.clauses.take(self._stack.clauses)

    @property
    def decisive(self) -> bool:
        return self.finished and (self.hopeless or not self.obstacle)

    def run(self, effort: float) -> None:
        end = self.work.effort + effort
        while not self.finished and (self.work.effort < end or self.obstacle):
            self.rounds += 1
            if math.isqrt(self.rounds) ** 2 == self.rounds:
                self._stack.sort()
            self._round(self._stack.pop(self._batch()))
            self.work.report(f"branch and bound: {self.work.branches:,} branches", self.share)

    @property
    def _steps(self) -> list[int]:
        """Those whose bounds a domain holds."""
        return list(self.circuit.activations)

    def _batch(self) -> int:
        return min(256, max(2, self.circuit.capacity(self.circuit.last) // 4))

    def _relax(self, domains: Domains) -> tuple[Domains, Relaxed]:
        return domains, self.root.within(domains.spans(self.circuit, self._steps))

    def _roots(self) -> Domains:
        count = len(self.clauses.members)
        start = joined(self.root, lambda part: part.start).to(self.work.dtype)
        lower, upper, start = (
            part.expand(count, -1, -1) for part in (*end_to_end(self.root.spans, self._steps), start)
        )
        weights = (self.clauses.members == self.clauses.best[:, None])[:, None].to(start.dtype)
        clause, share = torch.arange(count, device=start.device), lower.new_full((count,), self.clauses.share)
        return Domains(
            clause, share, start.new_full((count,), -math.inf), start.new_ones(count), lower, upper, start, weights
        )

    def _on_constraints(self, domains: Domains, values: Tensor) -> Tensor:
        """[domains, 1, constraints] from [domains, 1, members]."""
        zeros = values.new_zeros(domains.size, 1, self.circuit.steps[-1].size)
        return zeros.scatter_(2, self.clauses.members[domains.clause][:, None], values)

    def _allowed(self, domains: Domains) -> Tensor:
        return self._on_constraints(domains, torch.ones_like(domains.weights))

    def _round(self, domains: Domains) -> None:
        self.work.branches += domains.size
        domains, exact = self._relax(domains)
        rough, allowed = exact.searching(self.work.dtype), self._allowed(domains)
        start = Duals(domains.neurons, self._on_constraints(domains, domains.weights))
        found = ascend(rough, Objective({}), start, STEPS, self.work.meter, allowed, domains.pace[:, None, None])
        bound = found.bound[:, 0]
        assert found.best.weights is not None and found.last.weights is not None

        closed = (domains.lower > domains.upper).any(-1)[:, 0]
        if len(likely := (bound > 0).nonzero()[:, 0]):
            duals = Duals(found.best.neurons[likely], (found.best.weights * allowed)[likely])
            closed[likely] |= certify(exact.boxes(likely), Objective({}), duals).bound[:, 0] > 0
        self.share += float(domains.share[closed].sum())
        if closed.all():
            return
        self._inspect(rough, found.trace, allowed[:, 0], ~closed)
        if self.obstacle:
            closed |= bound > -self._depth
        weights = found.last.weights.gather(2, self.clauses.members[domains.clause][:, None])
        order = bound.argsort(descending=True, stable=True)
        domains = domains._replace(
            bound=bound,
            pace=_next_pace(domains, found),
            neurons=found.last.neurons.nan_to_num(0),
            weights=weights.nan_to_num(1),
        )
        self._branch(domains, exact, rough, found.trace, order[~closed[order]])

    def _branch(self, domains: Domains, exact: Relaxed, rough: Relaxed, trace: Trace, order: Tensor) -> None:
        """Push the children of the domains `order`, so that the last one's come off the stack first."""
        unstable = (joined(exact, lambda part: part.gap) > 0).expand(domains.size, 1, -1)
        slack = sum(dot(rows.abs(), rough.relaxations[i].gap) for i, rows in coefficients(rough, trace).items())
        nearly_linear = (slack < -NEARLY_LINEAR * domains.bound[:, None])[:, 0] | ~unstable[:, 0].any(-1)
        done = torch.zeros_like(nearly_linear)
        for leaf in order[nearly_linear[order], None].flip(0):
            done[leaf] = self._solve(domains.take(leaf), not unstable[leaf].any())
        if len(order := order[~done[order]]):
            index, cuts = self._choose(exact, rough, trace, unstable)
            parents, index = domains.take(order), index[order]
            neuron = index - (domains.lower.shape[-1] - domains.neurons.shape[-1])
            parents.neurons.scatter_(2, neuron.clamp(min=0)[:, None, None], 0.0)
            self._stack.push(parents.halves(index, cuts[order, 0, index]))

    def _choose(self, exact: Relaxed, rough: Relaxed, trace: Trace, unstable: Tensor) -> tuple[Tensor, Tensor]:
        """An index into each domain's bounds, and where each entry of them would be cut."""
        return choose_neuron(rough, trace, unstable), joined(exact, lambda part: part.cut)

    def _inspect(self, rough: Relaxed, trace: Trace, allowed: Tensor, open_: Tensor) -> None:
        """Run the bounds' minimisers. The referee sees the best when one may be bad, and now and then anyway."""
        points, allowed = rough.minimiser(trace)[open_, 0], allowed[open_]
        margins = rough.circuit(points).masked_fill(allowed == 0, -torch.inf).amax(-1)
        best = margins.argsort(stable=True)[:16]
        close = margins[best[0]] <= 2 * torch.as_tensor(trace.slack).max() + 1e-6
        if margins[best[0]] <= 0 or self.rounds.bit_count() == 1 or self.rounds % 64 == 0:
            self.work.suspect(points[best], self.columns)
        if close:
            self._test(points[best[0]], allowed[best[0]])

    def _test(self, point: Tensor, allowed: Tensor) -> bool:
        """Whether the clause cannot be refuted even at this one point. That is an obstacle."""
        point = point.double().nan_to_num().clamp(self.root.lower, self.root.upper)
        if self._at_point(self.root, (point, point), allowed)[0] > 0:
            return False
        lower, upper = (end.index_copy(2, self.columns, point) for end in self.source.spans[0])
        lowest, highest = self._at_point(self.source, (lower, upper), allowed)
        self.hopeless |= lowest <= 0
        self._give_up("undecided" if highest < 0 else "rounding", highest - 3 * lowest)
        return True

    def _at_point(self, root: Relaxed, box: Span, allowed: Tensor) -> tuple[float, float]:
        """Bounds on the largest of the allowed constraints."""
        relaxed, span, _ = sweep(root.circuit, {0: box}, self.work.crown)
        wanted = allowed.view(1, 1, -1) > 0
        lower, upper = tighten(relaxed, root.circuit.last, span, wanted, self.work.crown)
        return float(lower[wanted].max()), float(upper[wanted].max())

    def _give_up(self, obstacle: Obstacle, depth: float) -> None:
        self.obstacle = "undecided" if self.obstacle == "undecided" else obstacle
        self._depth, self._last_round = max(self._depth, depth, 1e-6), min(self._last_round, 2 * self.rounds + 16)

    def _solve(self, leaf: Domains, linear: bool) -> bool:
        """Whether a linear program leaves no need to split a neuron."""
        self.work.meter(100 * self.circuit.effort(self.circuit.last, 1))
        spans, allowed = self.root.spans | leaf.spans(self.circuit, self._steps), self._allowed(leaf)
        proved, point = solve_leaf(sweep(self.circuit, spans, None).relaxed, allowed, self.work)
        if proved:
            self.share += float(leaf.share)
            return True
        self.work.suspect(point, self.columns)
        if self._test(point[0], allowed):
            return True
        if linear:
            self._unsolved(leaf)
        return linear

    def _unsolved(self, leaf: Domains) -> None:
        """The error over the whole leaf hides a margin that its worst point does have."""
        self._give_up("rounding", 0.0)


class InputSearch(Search):
    """Splits inputs while many neurons bend, and bounds the neurons again for every domain."""

    @property
    def _steps(self) -> list[int]:
        return [0, *self.circuit.activations]

    @property
    def _free(self) -> Tensor:
        region = self.work.region
        return torch.from_numpy(region.lower < region.upper).to(self.columns.device)[self.columns].nonzero()[:, 0]

    def _batch(self) -> int:
        return min(128, max(2, self.circuit.capacity(self.circuit.last) // max(16, len(self._free))))

    def _relax(self, domains: Domains) -> tuple[Domains, Relaxed]:
        exact = sweep(self.circuit, domains.spans(self.circuit, self._steps), self.work.crown).relaxed
        lower, upper = end_to_end(exact.spans, self._steps)
        start = joined(exact, lambda part: part.start).to(self.work.dtype)
        return domains._replace(lower=lower, upper=upper, neurons=start), exact

    def _choose(self, exact: Relaxed, rough: Relaxed, trace: Trace, unstable: Tensor) -> tuple[Tensor, Tensor]:
        neuron, cuts = super()._choose(exact, rough, trace, unstable)
        smooth = not all(activation.is_piecewise_linear for activation in self.circuit.activations.values())
        many = unstable[:, 0].sum(-1) > (0 if smooth else FEW_NEURONS)
        index = torch.where(many, choose_input(rough, trace, self._free), exact.centre.shape[-1] + neuron)
        return index, torch.cat([exact.centre, cuts], -1)

    def _unsolved(self, leaf: Domains) -> None:
        """A smaller box has a smaller error."""
        if float(leaf.share) < 1e-15 * self.clauses.share:
            super()._unsolved(leaf)
            return
        index = self._free[(leaf.upper - leaf.lower)[:, 0, self._free].argmax(-1)]
        self._stack.push(leaf.halves(index, (leaf.lower + leaf.upper)[0, 0, index] / 2))
