"""Branch and bound with the batched engine, over neurons as in beta-CROWN (Wang et al., NeurIPS 2021)."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import dot
from vere_spec.bounds.batched.alpha_beta import (
    Duals,
    Optimised,
    SoundPass,
    certify,
    coefficients,
    evaluate,
    joined,
    optimise,
)
from vere_spec.bounds.batched.branching import choose_neuron
from vere_spec.bounds.batched.condense import Condensed
from vere_spec.bounds.batched.crown import Crown, Objective, Propagated, Relaxed, Trace, propagate, tighten
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.batched.sparse_crown import SparseCrown, suits_sparse
from vere_spec.search.batched.domains import Domains, Stack, end_to_end
from vere_spec.search.batched.goal import Clauses, Goal
from vere_spec.search.batched.leaves import NEARLY_LINEAR, solve_leaf
from vere_spec.search.batched.meter import Meter
from vere_spec.search.batched.sparse_rounds import SparseRounds
from vere_spec.search.branch_and_bound import BranchAndBound, Round
from vere_spec.search.proof import Obligation

if TYPE_CHECKING:
    from vere_spec.bounds.evidence import Evidence

STEPS = 12
"""Of Adam on the duals, in each round."""
LARGE_CIRCUIT, LONG_SEARCH = 2**18, 0.25
"""The cost of a pass, or the work on a region, that repays loading the compiled kernel, or compiling it."""
ATTACKED, REVIEWED = 16, 4
"""How many minimisers are handed to the attack: of a round in torch, and of a compiled one."""


def _next_pace(domains: Domains, found: Optimised) -> Tensor:
    """Shorten the steps where the bound oscillates by as much as it falls short. From very short ones, start again."""
    best = found.bound[:, 0]
    jitter = torch.maximum(best, domains.bound) - found.trace.bound[:, 0]
    pace = (domains.pace * torch.where(jitter > best.abs() / 2, 0.3, 2.0)).clamp(max=1)
    return torch.where(pace < 0.01, 1, pace)


class NeuronSplitting(BranchAndBound):
    """A domain inherits its parent's bounds and duals."""

    def __init__(self, goal: Goal, condensed: Condensed, clauses: Clauses, obligation: Obligation) -> None:
        super().__init__(obligation)
        self.goal, self.condensed, self.clauses = goal, condensed, clauses.restarted(goal.circuit)
        self.root, self.columns, self.circuit = condensed.relaxed, condensed.origins[0][1], condensed.relaxed.circuit
        self._record = self.circuit.recorder.under(self.root) if self.circuit.recorder else None
        self.obstacle_is_final = False  # until it is shown to be the network's own, and not the condensed circuit's
        self._depth, self._rounds = 0.0, 0
        """After an obstacle, only domains whose bound is `_depth` below zero are searched for a plain violation."""
        roots, unstable = self._roots(), self._changing()
        self._stack = Stack(roots, torch.cat([unstable.new_ones(roots.lower.shape[-1] - len(unstable)), unstable]))

    def __len__(self) -> int:
        return len(self._stack)

    def evidence(self) -> Evidence | None:
        return self.clauses.proof(self.circuit).evidence

    @property
    def meter(self) -> Meter:
        """Not stored, since a reference cycle would keep a finished search's tensors alive."""
        return Meter(self._charge)

    @property
    def share(self) -> float:
        return 0.0 if self.obstacle else 1 - self._stack.share

    @property
    def worst(self) -> float:
        """The lowest estimate of any open domain."""
        return self._stack.worst

    @property
    def open_clauses(self) -> Clauses:
        """Only meaningful before the search is finished, and with no obstacle."""
        return replace(self.clauses, open=self._stack.clauses)

    def with_bounds(self, condensed: Condensed, clauses: Clauses) -> NeuronSplitting:
        """A search with tighter bounds on the neurons, which takes over this one's open domains.

        After an obstacle it starts from the root, because domains have been dropped without being refuted.
        """
        search = NeuronSplitting(self.goal, condensed, clauses, self.obligation)
        if self.obstacle:
            return search
        search.clauses = clauses
        source, duals = condensed.source, search._roots().neurons[:1]
        lowest, highest = end_to_end(source.spans, list(source.relaxations))
        old, new = self.condensed.source_neurons, condensed.source_neurons

        def tightened(domains: Domains) -> Domains:
            domains = domains.take(torch.isin(domains.clause, clauses.open))
            lower, upper = lowest.repeat(domains.size, 1, 1), highest.repeat(domains.size, 1, 1)
            lower[..., old] = torch.maximum(lower[..., old], domains.lower)
            upper[..., old] = torch.minimum(upper[..., old], domains.upper)
            neurons = duals.expand(domains.size, -1, -1)
            domains = domains._replace(lower=lower[..., new], upper=upper[..., new], neurons=neurons)
            domains = domains._replace(split=torch.full_like(domains.split, -1), forecast=0 * domains.forecast)
            return domains.take(~(lower > upper).any(-1)[:, 0])

        search._stack.replace_with(map(tightened, self._stack.drain(self._batch())))
        self._give_up("undecided")  # it is empty now, but has proved nothing
        return search

    @property
    def _steps(self) -> list[int]:
        """Those whose bounds a domain holds."""
        return list(self.circuit.activations)

    def _changing(self) -> Tensor:
        """[neurons]: flags those whose bounds may differ from the root's."""
        return joined(self.root, lambda part: part.gap).ravel() > 0

    def _batch(self) -> int:
        return min(256, max(2, self.circuit.capacity(self.circuit.last) // 4))

    def _relax(self, domains: Domains) -> tuple[Domains, Relaxed]:
        return domains, self.root.within(domains.spans(self.circuit, self._steps))

    def _roots(self) -> Domains:
        clause, count = self.clauses.open, len(self.clauses.open)
        start = joined(self.root, lambda part: part.start).to(self.goal.dtype)
        lower, upper, start = (
            part.expand(count, -1, -1) for part in (*end_to_end(self.root.spans, self._steps), start)
        )
        weights = (self.clauses.members == self.clauses.best[:, None])[clause, None].to(start.dtype)
        share = lower.new_full((count,), 1 / len(self.clauses.members))
        one, unsplit, node = start.new_ones(count), torch.full_like(clause, -1), self.clauses.nodes[clause]
        return Domains(clause, share, -math.inf * one, one, lower, upper, start, weights, unsplit, 0 * one, node)

    def _certifier(self, nodes: Tensor) -> SoundPass:
        return partial(self._record.certify, nodes=nodes) if self._record else certify

    def _bounds(self, known: dict[int, Span], bounder: Crown | None, nodes: Tensor) -> Propagated:
        bounds = propagate(self.circuit, known, bounder)
        if self.circuit.recorder:
            self.circuit.recorder.follow(bounds.relaxed, known, nodes)
        return bounds

    def _on_constraints(self, domains: Domains, values: Tensor) -> Tensor:
        """[domains, 1, constraints] from [domains, 1, members]."""
        zeros = values.new_zeros(domains.size, 1, self.circuit.steps[-1].size)
        return zeros.scatter_(2, self.clauses.members[domains.clause][:, None], values)

    def _allowed(self, domains: Domains) -> Tensor:
        return self._on_constraints(domains, torch.ones_like(domains.weights))

    def _bound_and_branch(self) -> Round:
        self._rounds += 1
        if is_review := math.isqrt(self._rounds) ** 2 == self._rounds:
            self._stack.sort()
        if self.kernel() and self._sparse:
            return self._sparse_round(self._sparse, is_review)
        return self._torch_round(self._stack.pop(self._batch()))

    def kernel(self, work: float = 0.0) -> SparseCrown | None:
        """The compiled bounds for the root, if they apply and will repay their loading after so much more `work`."""
        repays = self.circuit.costs[-1] >= LARGE_CIRCUIT or self.obligation.work + work >= LONG_SEARCH
        return self._sparse.crown if repays and self._sparse else None

    @cached_property
    def _sparse(self) -> SparseRounds | None:
        if 0 in self._steps or self.goal.dtype != torch.float32 or not suits_sparse(self.root):
            return None
        return SparseRounds(SparseCrown(self.root, self.obligation.budget), self.clauses.members)

    def _sparse_round(self, rounds: SparseRounds, is_review: bool) -> Round:
        """The domains that are nearly linear go on to a round in torch. A review looks at the worst of the others."""
        batch = self._stack.pop_packed(rounds.crown.capacity)
        parents, children, linear = rounds.run(batch, -self._depth if self.obstacle else math.inf, self.meter)
        if children.size:
            self._stack.push_packed(children)
        if linear.size:
            self._stack.push_packed(linear)
            found = self._torch_round(self._stack.pop(min(linear.size, self._batch())))
            return found._replace(branches=batch.size)
        if not (is_review and parents.size):
            return self._without_points(batch.size)
        worst, exact = self._relax(self._stack.unpacked(parents.take(slice(-REVIEWED, None))))
        self.meter(self.circuit.effort(self.circuit.last, 8 * worst.size))
        rough = exact.searching(self.goal.dtype)
        trace = evaluate(rough, Objective({}), Duals(worst.neurons, self._on_constraints(worst, worst.weights)))
        points, is_suspicious = self._worst_points(rough, trace, self._allowed(worst)[:, 0], worst.share > 0)
        return Round(batch.size, self._inputs(points), is_suspicious)

    def _without_points(self, branches: int) -> Round:
        return Round(branches, np.zeros((0, len(self.goal.free))), False)

    def _torch_round(self, batch: Domains) -> Round:
        domains, exact = self._relax(batch)
        if not domains.size:
            return self._without_points(1)
        rough, allowed = exact.searching(self.goal.dtype), self._allowed(domains)
        start = Duals(domains.neurons, self._on_constraints(domains, domains.weights))
        found = optimise(rough, Objective({}), start, STEPS, self.meter, allowed, domains.pace[:, None, None])
        bound = found.bound[:, 0]
        assert found.best.weights is not None and found.last.weights is not None

        closed = (domains.lower > domains.upper).any(-1)[:, 0]
        if len(likely := (bound > 0).nonzero()[:, 0]):
            duals = Duals(found.best.neurons[likely], (found.best.weights * allowed)[likely])
            sound = self._certifier(domains.node[likely])
            closed[likely] |= sound(exact.boxes(likely), Objective({}), duals).bound[:, 0] > 0
        if closed.all():
            return self._without_points(domains.size)
        points, is_suspicious = self._worst_points(rough, found.trace, allowed[:, 0], ~closed)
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
        leaves = self._branch(domains, exact, rough, found.trace, order[~closed[order]])
        x = np.vstack([self._inputs(part) for part in (points, *leaves)])
        return Round(domains.size, x, is_suspicious or bool(leaves))

    def _inputs(self, points: Tensor) -> np.ndarray:
        """Whole inputs of the region, from the inputs of the condensed circuit."""
        region = self.obligation.region
        x = np.tile(region.lower, (len(points), 1))
        x[:, self.columns.numpy(force=True)] = points.numpy(force=True)
        return np.clip(np.nan_to_num(x), region.lower, region.upper)

    def _branch(self, domains: Domains, exact: Relaxed, rough: Relaxed, trace: Trace, order: Tensor) -> list[Tensor]:
        """Push the children of the domains `order`, so that the last one's come off the stack first.

        A domain that is nearly linear gets a linear program first. Returns the minimisers of those that did not prove.
        """
        unstable = (joined(exact, lambda part: part.gap) > 0).expand(domains.size, 1, -1)
        parts = rough.relaxations
        slack = sum(dot(rows.abs(), parts[i].output_gap) for i, rows in coefficients(rough, trace).items())
        nearly_linear = (slack < -NEARLY_LINEAR * domains.bound[:, None])[:, 0] | ~unstable[:, 0].any(-1)
        done, points = torch.zeros_like(nearly_linear), list[Tensor]()
        for leaf in order[nearly_linear[order], None].flip(0):
            done[leaf] = self._solve(domains.take(leaf), not unstable[leaf].any(), points)
        if len(order := order[~done[order]]):
            index, cuts = self._choose(exact, rough, trace, unstable)
            parents, index = domains.take(order), index[order]
            neuron = index - (domains.lower.shape[-1] - domains.neurons.shape[-1])
            parents.neurons.scatter_(2, neuron.clamp(min=0)[:, None, None], 0.0)
            self._stack.push(parents.halves(index, cuts[order, 0, index], self._record))
        return points

    def _choose(self, exact: Relaxed, rough: Relaxed, trace: Trace, unstable: Tensor) -> tuple[Tensor, Tensor]:
        """An index into each domain's bounds, and where each entry of them would be cut."""
        return choose_neuron(rough, trace, unstable), joined(exact, lambda part: part.cut)

    def _worst_points(self, rough: Relaxed, trace: Trace, allowed: Tensor, is_open: Tensor) -> tuple[Tensor, bool]:
        """The bounds' minimisers with the lowest margins, and whether the first of them may violate."""
        points, allowed = rough.minimiser(trace)[is_open, 0], allowed[is_open]
        margins = rough.circuit(points).masked_fill(allowed == 0, -torch.inf).amax(-1)
        worst = margins.argsort(stable=True)[:ATTACKED]
        is_close = margins[worst[0]] <= 2 * torch.as_tensor(trace.slack).max() + 1e-6
        is_obstacle = is_close and self._is_obstacle(points[worst[0]], allowed[worst[0]])
        return points[worst], bool(is_obstacle or margins[worst[0]] <= 0)

    def _is_obstacle(self, point: Tensor, allowed: Tensor) -> bool:
        """Gives up if the clause cannot be refuted even at this one point."""
        point, source = point.double().nan_to_num().clamp(self.root.lower, self.root.upper), self.condensed.source
        if self._at_point(self.root, (point, point), allowed)[0] > 0:
            return False
        lower, upper = (end.index_copy(2, self.columns, point) for end in source.spans[0])
        lowest, highest = self._at_point(source, (lower, upper), allowed)
        self.obstacle_is_final |= lowest <= 0
        self._depth = max(self._depth, highest - 3 * lowest, 1e-6)
        self._give_up("undecided" if highest < 0 else "rounding")
        return True

    def _at_point(self, root: Relaxed, box: Span, allowed: Tensor) -> tuple[float, float]:
        """Bounds on the largest of the allowed constraints."""
        relaxed, span, _ = propagate(root.circuit, {0: box}, self.meter.crown)
        wanted = allowed.view(1, 1, -1) > 0
        lower, upper = tighten(relaxed, root.circuit.last, span, wanted, self.meter.crown)
        return float(lower[wanted].max()), float(upper[wanted].max())

    def _solve(self, leaf: Domains, is_linear: bool, points: list[Tensor]) -> bool:
        """Whether a linear program leaves no need to split a neuron. Unless it proves, `points` gets its minimiser."""
        self.meter(100 * self.circuit.effort(self.circuit.last, 1))
        spans, allowed = self.root.spans | leaf.spans(self.circuit, self._steps), self._allowed(leaf)
        relaxed = self._bounds(spans, None, leaf.node).relaxed
        seconds = self.obligation.budget.seconds_left
        proved, point = solve_leaf(relaxed, allowed, self.meter, seconds, self._certifier(leaf.node))
        if proved:
            return True
        points.append(point)
        if self._is_obstacle(point[0], allowed):
            return True
        if is_linear:
            self._unsolved(leaf)
        return is_linear

    def _unsolved(self, leaf: Domains) -> None:
        """The rounding error over the whole leaf hides a margin that its worst point does have."""
        self._depth = max(self._depth, 1e-6)
        self._give_up("rounding")
