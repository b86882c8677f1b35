"""Branch and bound: bound a batch of domains, close those that are proved empty, and halve the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vere_spec.bounds.batched.ascent import P, ascend, certify, evaluate, joined
from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.crown import Objective, Relaxed, crown, sweep
from vere_spec.budget import Budget
from vere_spec.verifier.batched.choice import input_scores, neuron_scores
from vere_spec.verifier.batched.domains import Domains, Stack, flat_bounds
from vere_spec.verifier.batched.leaves import solve_leaf
from vere_spec.verifier.proof import Witness

FEASIBILITY = Objective({})


class Stop(Exception):
    """Ends a proof at once: with a witness, or else because time is up."""

    def __init__(self, witness: Witness | None = None) -> None:
        self.witness = witness


@dataclass
class Work:
    """What all the stages of one proof share."""

    budget: Budget
    dtype: torch.dtype
    """The type that searches run in."""
    branches: int = 0
    share: float = 0.0

    def check(self) -> None:
        if self.budget.spent:
            raise Stop

    def crown(self, relaxed: Relaxed, objective: Objective) -> Tensor:
        self.check()
        return crown(relaxed, objective)


@dataclass
class Search:
    root: Relaxed
    work: Work
    suspect: Callable[[Tensor], None]
    """Takes points [points, inputs] to the referee."""
    splits_inputs: bool
    stack: Stack = field(default_factory=Stack)
    rounds: int = 0
    obstacle: str | None = None
    """Why no proof is possible, once that is known."""

    @property
    def circuit(self) -> Circuit:
        return self.root.circuit

    def run(self, rounds: float) -> None:
        batch = min(P.get("BATCH", 256), self.circuit.capacity(self.circuit.last))
        if self.splits_inputs:
            batch = max(1, batch // 4)
        end = self.rounds + rounds
        while len(self.stack) and self.rounds < end:
            self.work.check()
            self.rounds += 1
            self._round(self.stack.pop(batch))
            self.work.budget.report(f"branch and bound: {self.work.branches:,} branches", self.work.share)
            if self.obstacle:
                end = min(end, 2 * self.rounds + 8)

    def _round(self, domains: Domains) -> None:
        self.work.branches += domains.size
        if self.splits_inputs:
            exact = sweep(self.circuit, domains.spans(self.circuit), self.work.crown).relaxed
            lower, upper = flat_bounds(exact)
            rough = exact.searching(self.work.dtype)
            domains = domains._replace(lower=lower, upper=upper, neurons=joined(rough, lambda part: part.start))
        else:
            exact = domains.relaxed(self.circuit, self.root.errors)
            rough = exact.searching(self.work.dtype)
        steps = P.get("IS", 6) if self.splits_inputs else P.get("S", 10)
        found = ascend(rough, FEASIBILITY, domains.duals, steps, self.work.check, domains.allowed, P.get("BP", 1))
        domains = domains._replace(neurons=found.duals.neurons, weights=found.duals.weights)

        closed = (domains.lower > domains.upper).any(-1)[:, 0]
        if len(likely := (found.bound[:, 0] > 0).nonzero()[:, 0]):
            closed[likely] |= certify(exact.boxes(likely), FEASIBILITY, domains.take(likely).duals).bound[:, 0] > 0
        self.work.share += float(domains.share[closed].sum())
        order = found.bound[:, 0].argsort(descending=True, stable=True)
        if len(order := order[~closed[order]]):
            values = {i: value[order] for i, value in found.values.items()}
            self._branch(domains.take(order), rough.boxes(order), values)

    def _branch(self, domains: Domains, rough: Relaxed, values: dict[int, Tensor]) -> None:
        trace = evaluate(rough, FEASIBILITY, domains.duals)
        self._inspect(torch.cat([values[0], rough.minimiser(trace)])[:, 0], domains.allowed[:, 0].repeat(2, 1))
        inputs = self.circuit.steps[0].size
        bending = joined(rough, lambda part: part.gap)[:, 0] > 0
        leaves = ~bending.any(-1)
        for leaf in leaves.nonzero():
            self._solve(domains.take(leaf))
        if leaves.all():
            return
        index = inputs + torch.where(bending, neuron_scores(rough, trace, values).nan_to_num(0), -1).argmax(-1)
        middle = (domains.lower + domains.upper)[:, 0] / 2
        cuts = torch.cat([middle[:, :inputs], joined(rough, lambda part: part.cut)[:, 0]], -1)
        if self.splits_inputs:
            index = torch.where(bending.sum(-1) > P.get("FEW", 4), input_scores(rough, trace).argmax(-1), index)
        children = domains.halves(index, cuts.gather(1, index[:, None])[:, 0])
        if not self.splits_inputs:
            children.neurons.scatter_(2, (index - inputs).repeat(2)[:, None, None], 0.0)
        parents = (~leaves).nonzero()
        self.stack.push(children.take(torch.cat([parents, parents + domains.size], 1).ravel()))

    def _inspect(self, points: Tensor, allowed: Tensor) -> None:
        circuit = self.circuit.single if points.dtype == torch.float32 else self.circuit
        margins = circuit(points).masked_fill(allowed == 0, -torch.inf).amax(-1)
        best = margins.argsort(stable=True)[:16]
        if margins[best[0]] <= 0 or self.rounds.bit_count() == 1 or self.rounds % 32 == 0:
            self.suspect(points[best])

    def _solve(self, leaf: Domains) -> None:
        self.work.check()
        relaxed = sweep(self.circuit, leaf.spans(self.circuit), None).relaxed
        proved, point = solve_leaf(relaxed, leaf.allowed, self.work.budget.seconds_left)
        if proved:
            self.work.share += float(leaf.share)
            return
        if point is not None:
            self.suspect(point)
        self.obstacle = "rounding"
