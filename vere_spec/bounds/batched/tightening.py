"""Tighter intermediate bounds: alpha-CROWN for each hidden neuron, then a few beta-CROWN splits for each.

In a deep network every gain here is multiplied by the layers that follow.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, by_step, certify, joined, optimise
from vere_spec.bounds.batched.branching import choose_neuron
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed

ROOT_STEPS, BRANCH_STEPS = 8, 3
"""Of Adam. A child starts from its parent's duals, and so needs fewer."""
CLOSE_ENOUGH = 0.02
"""A bound is left alone once a real value is this near to it, as a share of the neuron's range."""
MOST_ENTRIES = 2**26
"""How many duals the trees that grow together may hold."""


@dataclass(frozen=True)
class Tightener:
    """A `Bounder` for one box, which splits up to `splits` times for each bound."""

    splits: int
    dtype: torch.dtype
    meter: Meter

    def __call__(self, relaxed: Relaxed, objective: Objective) -> Tensor:
        objective = objective.mapped(lambda tensor: tensor.transpose(0, 1))
        pairs = torch.arange(len(next(iter(objective.terms.values()))), device=relaxed.lower.device).view(2, -1)
        entries = 2 * (self.splits + 1) * sum(part.slope.shape[-1] for part in relaxed.relaxations.values())
        groups = pairs.split(max(1, MOST_ENTRIES // entries), 1)
        bounds = [_Trees(self, relaxed, _rows(objective, group.ravel()), group.numel()).grow() for group in groups]
        return torch.cat([bound.view(2, -1) for bound in bounds], 1).view(1, -1)


def _rows(objective: Objective, rows: Tensor) -> Objective:
    return objective.mapped(lambda tensor: tensor[rows])


class _Trees:
    """One search tree for each row, as tables of its leaves: [rows, leaves, ...]. Each row counts as a box."""

    def __init__(self, tightener: Tightener, root: Relaxed, objective: Objective, count: int) -> None:
        self.tightener, self.root, self.objective = tightener, root, objective
        self.lower, self.upper = joined(root, lambda part: part.lower), joined(root, lambda part: part.upper)
        self.cuts = joined(root, lambda part: part.cut)
        shape, neurons = (count, tightener.splits + 1), self.cuts.shape[-1]
        self.bounds = self.cuts.new_full(shape, torch.inf)
        self.sides = self.cuts.new_empty((*shape, neurons), dtype=torch.int8)
        """1 where a neuron's input is held above its cut, and -1 where below."""
        self.duals = self.cuts.new_empty((*shape, neurons), dtype=tightener.dtype)
        self.choices = self.cuts.new_zeros(shape, dtype=torch.int64)
        """The neuron to split next; -1 if none is left."""
        self.seen = self.cuts.new_full((count,), torch.inf)
        """The lowest value met at a real input."""

    def grow(self) -> Tensor:
        every = torch.arange(len(self.seen), device=self.seen.device)
        self.sides[:, 0], self.duals[:, 0] = 0, joined(self.root, lambda part: part.start)[0]
        self.bounds[:, 0] = -torch.inf
        self._bound(self.root, every, torch.zeros_like(every), ROOT_STEPS)
        for fresh in range(1, self.tightener.splits + 1):
            worst, leaves = self.bounds.min(1)
            opposite, choices = worst.roll(len(worst) // 2), self.choices[every, leaves]
            rough = self.seen - worst > CLOSE_ENOUGH * -(worst + opposite)
            rows = every[(worst < 0) & (opposite < 0) & rough & (choices >= 0)]
            if not len(rows):
                break
            self._split(rows, leaves[rows], choices[rows], fresh)
        return self.bounds.amin(1)

    def _split(self, rows: Tensor, leaves: Tensor, choices: Tensor, fresh: int) -> None:
        self.duals[rows, leaves, choices] = 0
        for table in (self.bounds, self.sides, self.duals):
            table[rows, fresh] = table[rows, leaves]
        self.sides[rows, leaves, choices], self.sides[rows, fresh, choices] = -1, 1
        rows, leaves = rows.repeat(2), torch.cat([leaves, torch.full_like(leaves, fresh)])
        sides = self.sides[rows, leaves][:, None]
        lower = by_step(self.root, torch.where(sides > 0, self.cuts, self.lower))
        upper = by_step(self.root, torch.where(sides < 0, self.cuts, self.upper))
        self._bound(self.root.within({i: (lower[i], upper[i]) for i in lower}), rows, leaves, BRANCH_STEPS)

    def _bound(self, exact: Relaxed, rows: Tensor, leaves: Tensor, steps: int) -> None:
        dtype, meter, objective = self.tightener.dtype, self.tightener.meter, _rows(self.objective, rows)
        rough, rounded = exact.searching(dtype), objective.mapped(lambda tensor: tensor.to(dtype))
        found = optimise(rough, rounded, Duals(self.duals[rows, leaves][:, None]), steps, meter)
        meter(exact.circuit.effort(max(objective.terms), 8 * len(rows)))
        bound = certify(exact, objective, found.best).bound[:, 0]
        self.bounds[rows, leaves] = torch.maximum(self.bounds[rows, leaves], bound)
        if self.tightener.splits:
            self.duals[rows, leaves] = found.last.neurons[:, 0]
            unstable = (joined(rough, lambda part: part.gap) > 0) & (self.sides[rows, leaves][:, None] == 0)
            self.choices[rows, leaves] = torch.where(
                unstable.any(-1)[:, 0], choose_neuron(rough, found.trace, unstable), -1
            )
            values = rough.circuit.values(rough.minimiser(found.trace), max(rounded.terms))
            value = sum(((values[i] * term).sum(-1) for i, term in rounded.terms.items()), bound.new_zeros(1))
            self.seen.scatter_reduce_(0, rows, (value + objective.constant)[:, 0].double(), "amin")
