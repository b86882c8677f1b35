"""Bounds on hidden neurons under some splits: in torch for any circuit, and by the compiled kernel for one of ReLUs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, by_step, certify, joined, optimise
from vere_spec.bounds.batched.branching import choose_neuron
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed
from vere_spec.bounds.batched.sparse_crown import CERTIFYING, PREPARING, Problems, SparseCrown

BATCH = 256
"""The most subproblems that torch bounds at once."""
STEP_PASSES, CERTIFYING_PASSES = 3, 5
"""What torch takes for a step of Adam and for a pass in float64, in units of `Circuit.costs`."""


class Subproblems(NamedTuple):
    rows: Tensor
    """[subproblems]: the target of each."""
    sides: Tensor
    """[subproblems, neurons]: 1 where a neuron's input is held above its cut, and -1 where below."""
    duals: Tensor


class Estimates(NamedTuple):
    bounds: Tensor
    duals: Tensor
    choices: Tensor
    """The neuron to split next; -1 if none is left."""


class TorchTargets:
    """Neurons of the activation `step`, at `places` as in `Relaxed.ends`. `root` has relaxed the steps before it."""

    def __init__(self, root: Relaxed, step: int, places: Tensor, dtype: torch.dtype, meter: Meter) -> None:
        objective, recorder = root.ends(root.circuit.steps[step].inputs[0], places), root.circuit.recorder
        self._root, self._rough, self._meter = root, root.searching(dtype), meter
        self._objective, self._step = objective.mapped(lambda tensor: tensor.transpose(0, 1)), max(objective.terms)
        self.start = joined(self._rough, lambda part: part.start).ravel()
        """[neurons]: the duals of plain CROWN."""
        self.batch = min(BATCH, root.circuit.capacity(self._step))
        self.record = recorder.under(root) if recorder else None
        self.names = recorder.targets(step)[places.tolist()] if recorder else np.zeros(0, int)
        """Of the bounds, in the record for a certificate."""

    def leaf_effort(self, nodes: int, steps: int) -> float:
        """Of optimising so many `nodes` for so many `steps`, and one pass in float64."""
        return (nodes * STEP_PASSES * (1 + steps) + CERTIFYING_PASSES) * self._root.circuit.costs[self._step]

    def optimise(self, problems: Subproblems, steps: int, pace: float) -> Estimates:
        rough, objective, duals = self._posed(self._rough, problems)
        self._meter(rough.circuit.effort(self._step, STEP_PASSES * len(problems.rows)))
        found = optimise(rough, objective, duals, steps, self._meter, pace=pace)
        unstable = (joined(rough, lambda part: part.gap) > 0) & (problems.sides[:, None] == 0)
        choices = torch.where(unstable.any(-1)[:, 0], choose_neuron(rough, found.trace, unstable), -1)
        return Estimates(found.bound[:, 0], found.best.neurons[:, 0], choices)

    def certify(self, problems: Subproblems, nodes: Tensor) -> Tensor:
        """Sound bounds. `nodes` are the subproblems' names in the record, if there is one."""
        self._meter(self._root.circuit.effort(self._step, CERTIFYING_PASSES * len(problems.rows)))
        posed = self._posed(self._root, problems)
        trace = (
            self.record.certify(*posed, nodes, self.names[problems.rows.tolist()]) if self.record else certify(*posed)
        )
        return trace.bound[:, 0]

    def _posed(self, root: Relaxed, problems: Subproblems) -> tuple[Relaxed, Objective, Duals]:
        """With a box for each subproblem, in the type of `root`."""
        sides, cuts = problems.sides[:, None], joined(root, lambda part: part.cut)
        if sides.any():
            lower = by_step(root, torch.where(sides > 0, cuts, joined(root, lambda part: part.lower)))
            upper = by_step(root, torch.where(sides < 0, cuts, joined(root, lambda part: part.upper)))
            root = root.within({i: (lower[i], upper[i]) for i in lower})
        objective = self._objective.mapped(lambda tensor: tensor[problems.rows].to(cuts.dtype))
        return root, objective, Duals(problems.duals[:, None])


def columns(root: Relaxed, step: int, kernel: SparseCrown) -> Tensor:
    """[neurons]: the kernel's number for each neuron of the activation `step`; -1 if it is stable or unread there."""
    first = sum(map(root.circuit.neurons, root.relaxations))
    return (kernel.unstable.cumsum(0) * kernel.unstable - 1)[first : first + root.circuit.neurons(step)]


class CompiledTargets:
    """As `TorchTargets`, with only those neurons that are unstable for `kernel`, which the targets must be too."""

    def __init__(self, root: Relaxed, step: int, places: Tensor, kernel: SparseCrown, meter: Meter) -> None:
        parts = (lambda part: part.lower, lambda part: part.upper, lambda part: part.start)
        lower, upper, start = (joined(root, part).ravel() for part in parts)
        kept, size, recorder = kernel.unstable[: len(start)], root.circuit.neurons(step), root.circuit.recorder
        self._lower, self._upper, self.start = lower[kept], upper[kept], start[kept].float()
        self._targets = columns(root, step, kernel)[places % size]
        if (self._targets < 0).any():
            raise ValueError("the kernel cannot bound a neuron that it has folded")
        self._signs, self._kernel, self._meter = 1.0 - 2 * (places // size), kernel, meter
        self.batch, self.record = 4 * kernel.capacity, recorder.under(root, kept) if recorder else None
        self.names = recorder.targets(step)[places.tolist()] if recorder else np.zeros(0, int)

    def leaf_effort(self, nodes: int, steps: int) -> float:
        return self._kernel.effort(int(self._targets[0]), nodes * (PREPARING + 1 + steps) + CERTIFYING)

    def optimise(self, problems: Subproblems, steps: int, pace: float) -> Estimates:
        found = self._kernel.optimise(self._posed(problems), steps, self._meter, pace)
        return Estimates(found.bound.float(), found.duals, found.choice)

    def certify(self, problems: Subproblems, nodes: Tensor) -> Tensor:
        posed = self._posed(problems)._replace(nodes=nodes)
        bounds, sound = self._kernel.sound_pass(posed, posed.domain, self._meter)
        if self.record:
            self.record.compiled(posed, sound, self.names[problems.rows.numpy()])
        return bounds

    def _posed(self, problems: Subproblems) -> Problems:
        rows, sides, duals = problems
        every, nothing = torch.arange(len(rows)), rows.new_zeros(len(rows), 0)
        lower, upper = torch.where(sides > 0, 0, self._lower), torch.where(sides < 0, 0, self._upper)
        return Problems(lower, upper, duals, every, nothing, nothing.float(), self._targets[rows], self._signs[rows])


Targets = TorchTargets | CompiledTargets
