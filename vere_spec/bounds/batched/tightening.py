"""Tighter hidden bounds, each by a small beta-CROWN tree of its own.

In a deep network every gain here is multiplied by the layers that follow.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, by_step, certify, joined, optimise
from vere_spec.bounds.batched.branching import choose_neuron
from vere_spec.bounds.batched.circuit import Circuit, Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed
from vere_spec.bounds.batched.linear import Span

ROOT_STEPS, BRANCH_STEPS = 6, 1
"""Of Adam. A child starts from its parent's duals, and so needs fewer."""
BRANCH_PACE = 0.3
"""The length of a child's steps, as a share of the root's."""
SPREAD = 0.3
"""The share of a tree's leaves, the worst ones, that are split at once."""
MOST_ENTRIES = 2**25
"""About how many duals the trees that grow together may hold."""
BATCH = 256
"""The most leaves that are bounded at once."""


def leaf_effort(circuit: Circuit, step: int) -> int:
    """For each leaf of a tree on a neuron of the activation `step`: two subproblems, and one pass in float64."""
    return (6 * (1 + BRANCH_STEPS) + 5) * circuit.costs[circuit.steps[step].inputs[0] - 1]


@dataclass(frozen=True)
class Tightener:
    """A `Refiner` for one box."""

    leaves: dict[int, Tensor]
    """For some activations, [2, neurons]: how many leaves the tree of each lower and each upper bound may have."""
    dtype: torch.dtype
    meter: Meter

    def __call__(self, relaxed: Relaxed, step: int, span: Span) -> Span:
        if step not in self.leaves or not relaxed.relaxations:
            return span
        most = max(1, MOST_ENTRIES // sum(2 * part.slope.shape[-1] for part in relaxed.relaxations.values()))
        leaves = (self.leaves[step].clamp(max=most) * relaxed.activation(step).is_unstable(*span)[0]).ravel()
        source, ends = relaxed.circuit.steps[step].inputs[0], torch.cat([span[0], -span[1]]).ravel()
        wanted = leaves.nonzero()[:, 0]
        groups, recorder = leaves[wanted].cumsum(0) // most, relaxed.circuit.recorder
        for group in groups.unique():
            places = wanted[groups == group]
            trees = Trees(relaxed, relaxed.ends(source, places), leaves[places], self.dtype, self.meter)
            found = trees.grow(recorder.targets(step)[places.tolist()] if recorder else None)
            ends[places] = torch.maximum(ends[places], found)
        lower, negated = ends.view(2, 1, 1, -1)
        return lower, -negated


class Trees:
    """One search tree for each row of an objective, with at most `most` leaves. A leaf above zero is not split.

    The nodes of all trees lie in the first `size` rows of the tables, the roots first.
    """

    def __init__(self, root: Relaxed, objective: Objective, most: Tensor, dtype: torch.dtype, meter: Meter) -> None:
        self.root, self.rough, self.most, self.meter = root, root.searching(dtype), most, meter
        self.objective = objective.mapped(lambda tensor: tensor.transpose(0, 1))
        self.size = count = len(most)
        start, room = joined(self.rough, lambda part: part.start)[0], 2 * int(most.sum())
        self.rows, self.parents = torch.arange(room, device=most.device).repeat(2, 1)
        """Each node's tree and parent. A root is its own."""
        self.choices = torch.empty_like(self.rows)
        """The neuron at which a node is split, or would be; -1 if none is left."""
        self.is_split = torch.zeros_like(self.rows, dtype=torch.bool)
        self.estimates = start.new_full((room,), -torch.inf)
        """The highest bound on a node or on one above it."""
        self.duals = start.new_empty(room, start.shape[-1])
        self.sides = torch.empty_like(self.duals, dtype=torch.int8)
        """1 where a neuron's input is held above its cut, and -1 where below."""
        self.duals[:count], self.sides[:count] = start, 0

    def grow(self, targets: np.ndarray | None = None) -> Tensor:
        """[rows]: sound lower bounds. With `targets`, the circuit's recorder gets the trees as lemmas for those."""
        self._optimise(self.rows[: self.size], ROOT_STEPS, 1.0)
        while len(leaves := self._worst()):
            self._optimise(self._split(leaves), BRANCH_STEPS, BRANCH_PACE)
        return self._certified(self._frontier(), targets)

    def _leaves(self) -> Tensor:
        return (~self.is_split[: self.size]).nonzero()[:, 0]

    def _worst(self) -> Tensor:
        """The leaves to split next. A tree whose worst leaf cannot be split is finished."""
        leaves = self._leaves()
        leaves = leaves[self.estimates[leaves].argsort(stable=True)]
        rows, places = self.rows[leaves].sort(stable=True)
        leaves, sizes = leaves[places], rows.bincount()
        first = sizes.cumsum(0) - sizes
        wanted = torch.minimum(self.most - sizes, (SPREAD * sizes).ceil().long()) * (self.choices[leaves[first]] >= 0)
        leaves = leaves[torch.arange(len(leaves), device=rows.device) < (first + wanted)[rows]]
        return leaves[(self.estimates[leaves] < 0) & (self.choices[leaves] >= 0)]

    def _split(self, leaves: Tensor) -> Tensor:
        """Returns the children: each leaf's below its cut, and then that above."""
        parents = leaves.repeat_interleave(2)
        children, choices = self.size + torch.arange(len(parents), device=leaves.device), self.choices[parents]
        self.size, self.is_split[leaves], self.parents[children] = self.size + len(parents), True, parents
        for table in (self.rows, self.estimates, self.sides, self.duals):
            table[children] = table[parents]
        self.duals[children, choices] = 0
        self.sides[children[::2], choices[::2]], self.sides[children[1::2], choices[1::2]] = -1, 1
        return children

    def _lowest(self, nodes: Tensor, values: Tensor) -> Tensor:
        """[rows]: in each tree."""
        return values.new_full(self.most.shape, torch.inf).scatter_reduce_(0, self.rows[nodes], values, "amin")

    def _frontier(self) -> Tensor:
        """The first node on each path that is as high as its tree's worst leaf. Together they cover the box."""
        leaves, used = self._leaves(), slice(self.size)
        worst = self._lowest(leaves, self.estimates[leaves])[self.rows[used]]
        is_inner = self.is_split[used] & (self.estimates[used] < worst)
        is_reached = is_inner[self.parents[used]]
        is_reached[: len(self.most)] = True
        return (is_reached & ~is_inner).nonzero()[:, 0]

    def _batches(self, nodes: Tensor) -> tuple[Tensor, ...]:
        return nodes.split(min(BATCH, self.root.circuit.capacity(max(self.objective.terms))))

    def _subproblems(self, root: Relaxed, nodes: Tensor) -> tuple[Relaxed, Objective, Duals]:
        """With a box for each node, in the type of `root`."""
        sides, cuts = self.sides[nodes][:, None], joined(root, lambda part: part.cut)
        if self.size > len(self.most):
            lower = by_step(root, torch.where(sides > 0, cuts, joined(root, lambda part: part.lower)))
            upper = by_step(root, torch.where(sides < 0, cuts, joined(root, lambda part: part.upper)))
            root = root.within({i: (lower[i], upper[i]) for i in lower})
        objective = self.objective.mapped(lambda tensor: tensor[self.rows[nodes]].to(cuts.dtype))
        return root, objective, Duals(self.duals[nodes][:, None])

    def _optimise(self, nodes: Tensor, steps: int, pace: float) -> None:
        for batch in self._batches(nodes):
            rough, objective, duals = self._subproblems(self.rough, batch)
            self.meter(rough.circuit.effort(max(objective.terms), 3 * len(batch)))
            found = optimise(rough, objective, duals, steps, self.meter, pace=pace)
            self.estimates[batch] = torch.maximum(self.estimates[batch], found.bound[:, 0])
            self.duals[batch] = found.best.neurons[:, 0]
            unstable = (joined(rough, lambda part: part.gap) > 0) & (self.sides[batch][:, None] == 0)
            self.choices[batch] = torch.where(unstable.any(-1)[:, 0], choose_neuron(rough, found.trace, unstable), -1)

    def _certified(self, nodes: Tensor, targets: np.ndarray | None) -> Tensor:
        """The one place where a bound is accepted: a pass in float64 for each node, and the least of each tree's."""
        bounds, recorder = [], self.root.circuit.recorder
        record = recorder.under(self.root) if recorder and targets is not None else None
        names = record.trees(self.parents[: self.size], self.choices, nodes) if record else self.rows
        for batch in self._batches(nodes):
            self.meter(self.root.circuit.effort(max(self.objective.terms), 5 * len(batch)))
            problems = self._subproblems(self.root, batch)
            if record and targets is not None:
                bounds.append(record.certify(*problems, names[batch], targets[self.rows[batch].tolist()]).bound[:, 0])
            else:
                bounds.append(certify(*problems).bound[:, 0])
        lowest = self._lowest(nodes, torch.cat(bounds))
        if record and targets is not None:
            record.offer(names[: len(lowest)], targets, lowest)
        return lowest
