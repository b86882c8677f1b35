"""CROWN's bounds (Zhang et al., NeurIPS 2018) over a partition of a region, and their gradient in the weights."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Overrides
from vere_spec.bounds.batched.outputs import lower_bounds
from vere_spec.bounds.batched.threads import torch_threads
from vere_spec.network.graph import Network
from vere_spec.repairer.goal import Target
from vere_spec.repairer.layer import Changes
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import operations
from vere_spec.search.proof import MAX_SPLIT_INPUTS
from vere_spec.spec.region import Region

MAX_BOXES = 32


class Partition:
    """Boxes that cover a target's region. It starts as one, and is refined where the bound is loosest."""

    def __init__(self, task: Task, target: Target) -> None:
        self._task, self._region = task, target.region
        self._boxes = np.array([[target.region.lower, target.region.upper]])
        neurons = sum(node.size for node in task.network.nodes)
        splits = len(target.region.free) <= MAX_SPLIT_INPUTS  # as the prover will
        self._most = int(min(MAX_BOXES, 1e8 / (neurons * operations(task.network)))) if splits else 1

    def weakest(self, network: Network, layers: list[int], softness: float) -> tuple[float, Changes]:
        """The lowest bound on a margin, and the gradient of a minimum that is smoothed over `softness`."""
        leaf = partial(torch.tensor, device=self._task.device, requires_grad=True)
        leaves = {node: (leaf(network.weighted(node).weight), leaf(network.weighted(node).bias)) for node in layers}
        bounds = _margins(self._task, network, self._region, self._boxes, leaves).ravel()
        smooth = torch.softmax(-bounds.detach() / softness, 0) @ bounds
        with torch_threads(self._task.budget.threads):
            parts = iter(torch.autograd.grad(smooth, sum(leaves.values(), ()), materialize_grads=True))
        gradient = {
            node: torch.column_stack([next(parts).flatten(1), next(parts)]).numpy(force=True) for node in layers
        }
        return bounds.min().item(), gradient

    def refine(self, network: Network) -> None:
        """Halve the box with the lowest bound, across the input that raises it most."""
        if len(self._boxes) >= self._most or not len(free := self._region.free):
            return
        bounds = _margins(self._task, network, self._region, self._boxes).amin(1)
        worst, rows = int(bounds.argmin()), np.arange(len(free))
        halves = np.tile(self._boxes[worst], (len(free), 2, 1, 1))
        halves[rows, 0, 1, free] = halves[rows, 1, 0, free] = self._boxes[worst].mean(axis=0)[free]
        split = _margins(self._task, network, self._region, np.concatenate(list(halves))).amin(1).view(-1, 2).mean(1)
        self._boxes = np.concatenate([np.delete(self._boxes, worst, axis=0), halves[int(split.argmax())]])


def bound_shortfalls(task: Task, network: Network, target: Target) -> Tensor:
    """[clauses]: how far CROWN's bound on the target's whole box is from its margin."""
    box = np.array([[target.region.lower, target.region.upper]])
    return (target.margin - _margins(task, network, target.region, box)[0]).relu()


def _margins(
    task: Task, network: Network, region: Region, boxes: np.ndarray, overrides: Overrides | None = None
) -> Tensor:
    """[boxes, clauses]: lower bounds, for `boxes` [boxes, 2, inputs]."""
    condition = region.condition
    rest = condition.offset[None]
    if condition.on_inputs is not None:
        rest = rest + (boxes[:, :, None] * condition.on_inputs).min(axis=1).sum(axis=2)
    arrays = boxes[:, 0], boxes[:, 1], condition.on_outputs, rest
    lower, upper, rows, offsets = (torch.tensor(array, dtype=torch.float64, device=task.device) for array in arrays)
    with torch_threads(task.budget.threads):
        atoms = lower_bounds(network, lower, upper, rows, overrides, task.arithmetic) + offsets
    return torch.stack([atoms[:, clause].amax(1) for clause in condition.clauses], 1)
