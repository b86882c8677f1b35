"""Tighter hidden bounds, each by a small beta-CROWN tree of its own.

In a deep network every gain here is multiplied by the layers that follow.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.batched.sparse_crown import SparseCrown
from vere_spec.bounds.batched.targets import CompiledTargets, Subproblems, Targets, TorchTargets, columns
from vere_spec.operators import Relu

ROOT_STEPS, BRANCH_STEPS = 12, 1
"""Of Adam. A child starts from its parent's duals, and so needs fewer."""
ROOT_PACE, BRANCH_PACE = 2.0, 0.6
"""The lengths of their steps, in units of the usual one."""
SPREAD = 0.2
"""The share of a tree's leaves, the worst ones, that are split at once."""
MOST_ENTRIES, NODE_ENTRIES = 2**25, 32
"""About how many duals the trees that grow together may hold, and what a node counts for beside its duals."""


@dataclass(frozen=True)
class Tightener:
    """A `Refiner` for one box. `kernel` is for the same circuit, under the bounds that are to be narrowed."""

    efforts: dict[int, Tensor]
    """For some activations, [2, neurons]: what to spend on each lower and each upper bound."""
    dtype: torch.dtype
    meter: Meter
    kernel: SparseCrown | None = None

    def __call__(self, relaxed: Relaxed, step: int, span: Span) -> Span:
        if step not in self.efforts or not relaxed.relaxations:
            return span
        activation = relaxed.activation(step)
        efforts = (self.efforts[step] * activation.is_unstable(*span)[0]).ravel()
        if self.kernel:
            efforts = efforts * (columns(relaxed, step, self.kernel) >= 0).repeat(2)
        wanted = efforts.argsort(descending=True, stable=True)[: int((efforts > 0).sum())]
        if not len(wanted):
            return span
        sample, ends = self._targets(relaxed, step, wanted[:1]), torch.cat([span[0], -span[1]]).ravel()
        most = max(1, MOST_ENTRIES // (2 * (len(sample.start) + NODE_ENTRIES)))
        leaf, root = sample.leaf_effort(2, BRANCH_STEPS), sample.leaf_effort(1, ROOT_STEPS)
        leaves = _whole(efforts[wanted] / leaf, root / leaf - 1, most)
        wanted, groups = wanted[: len(leaves)], leaves.cumsum(0) // most
        enough = 0.0 if isinstance(activation, Relu) else torch.inf
        for group in groups.unique():
            places = wanted[groups == group]
            found = Trees(self._targets(relaxed, step, places), leaves[groups == group], enough).grow()
            ends[places] = torch.maximum(ends[places], found)
        lower, negated = ends.view(2, 1, 1, -1)
        return lower, -negated

    def _targets(self, relaxed: Relaxed, step: int, places: Tensor) -> Targets:
        if self.kernel:
            return CompiledTargets(relaxed, step, places, self.kernel, self.meter)
        return TorchTargets(relaxed, step, places, self.dtype, self.meter)


def _whole(leaves: Tensor, extra: float, most: int) -> Tensor:
    """Rounded up, for as many of the first trees as the sum allows. In a wide layer most have less than one leaf.

    A tree's root costs as much as `extra` more leaves.
    """
    sizes = leaves.ceil().clamp(max=most)
    return sizes[(sizes + extra).cumsum(0) - (sizes + extra) < leaves.sum()].long()


class Trees:
    """One search tree for each of the `targets`, with at most `most` leaves. A leaf above `enough` is not split.

    The nodes of all trees lie in the first `size` rows of the tables, the roots first.
    """

    def __init__(self, targets: Targets, most: Tensor, enough: float) -> None:
        self.targets, self.most, self.enough, self.size = targets, most, enough, len(most)
        start, room = targets.start, 2 * int(most.sum())
        self.rows, self.parents = torch.arange(room, device=most.device).repeat(2, 1)
        """Each node's tree and parent. A root is its own."""
        self.choices = torch.empty_like(self.rows)
        """The neuron at which a node is split, or would be; -1 if none is left."""
        self.is_split = torch.zeros_like(self.rows, dtype=torch.bool)
        self.estimates = start.new_full((room,), -torch.inf)
        """The highest bound on a node or on one above it."""
        self.duals = start.new_empty(room, start.shape[-1])
        self.sides = torch.empty_like(self.duals, dtype=torch.int8)
        self.duals[: self.size], self.sides[: self.size] = start, 0

    def grow(self) -> Tensor:
        """[rows]: sound lower bounds."""
        self._optimise(self.rows[: self.size], ROOT_STEPS, ROOT_PACE)
        while len(leaves := self._worst()):
            self._optimise(self._split(leaves), BRANCH_STEPS, BRANCH_PACE)
        return self._certified(self._frontier())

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
        return leaves[(self.estimates[leaves] < self.enough) & (self.choices[leaves] >= 0)]

    def _split(self, leaves: Tensor) -> Tensor:
        """Returns the children: each leaf's below its cut, and then that above."""
        parents = leaves.repeat_interleave(2)
        children, choices = self.size + torch.arange(len(parents), device=leaves.device), self.choices[parents]
        self.size, self.is_split[leaves], self.parents[children] = self.size + len(parents), True, parents
        for table in (self.rows, self.estimates, self.sides, self.duals):
            table[children[0] : self.size] = table.index_select(0, parents)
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

    def _subproblems(self, nodes: Tensor) -> Subproblems:
        return Subproblems(*(table.index_select(0, nodes) for table in (self.rows, self.sides, self.duals)))

    def _optimise(self, nodes: Tensor, steps: int, pace: float) -> None:
        for batch in nodes.split(self.targets.batch):
            found = self.targets.optimise(self._subproblems(batch), steps, pace)
            self.estimates[batch], self.choices[batch] = self.estimates[batch].fmax(found.bounds), found.choices
            self.duals.index_copy_(0, batch, found.duals)

    def _certified(self, nodes: Tensor) -> Tensor:
        """The one place where a bound is accepted: a pass in float64 for each node, and the least of each tree's."""
        targets, record = self.targets, self.targets.record
        names = record.trees(self.parents[: self.size], self.choices, nodes) if record else self.rows
        bounds = [targets.certify(self._subproblems(batch), names[batch]) for batch in nodes.split(targets.batch)]
        lowest = self._lowest(nodes, torch.cat(bounds))
        if record:
            record.offer(names[: len(lowest)], targets.names, lowest)
        return lowest
