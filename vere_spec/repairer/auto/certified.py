"""Certified training with CROWN (Zhang et al., NeurIPS 2018). With many free inputs, points cannot pin a region down.

The bound has a kink wherever a weight or a neuron changes sign, so it is followed with Adam's small, even steps
rather than with the projections that suit points.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Overrides
from vere_spec.bounds.batched.outputs import forward, lower_bounds
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.repairer.adam import Adam
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.goal import Target
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import affordable

RATE = 0.01
"""Adam's step, relative to the size of a layer's weights."""
BATCH, WARM_UP_STEPS = 512, 10


def train_certified(problem: Problem, body: Network, targets: Sequence[Target], steps: int, budget: Budget) -> Network:
    """The last network whose bounds reach the margins, or the nearest. Takes up to three times `steps` to find one."""
    task, whole, best, least = problem.task, problem.whole(body), body, np.inf
    parameters: dict[int, tuple[Tensor, Tensor]] = {}
    leaves: list[Tensor] = []
    sizes: list[float] = []
    for node in problem.layers:
        weight, bias = (torch.tensor(part, device=task.device, requires_grad=True) for part in body.parameters(node))
        parameters[node] = weight, bias
        leaves += [weight, bias] if body.weighted(node).bias_slot else [weight]
        sizes += [float(weight.detach().square().mean().sqrt()) or 1.0] * (len(leaves) - len(sizes))

    def direction(term: Tensor) -> np.ndarray:
        """The gradient at length 1, so that the two terms' units do not matter."""
        parts = zip(sizes, torch.autograd.grad(term, leaves, materialize_grads=True), strict=True)
        gradient = torch.cat([size * part.ravel() for size, part in parts])
        return (gradient / (gradient.norm() + 1e-30)).numpy(force=True)

    counts = [leaf.numel() for leaf in leaves]
    adam = Adam(np.zeros(sum(counts)))
    for step in range(3 * steps):
        if budget.spent or (step >= steps and least == 0):
            break
        budget.report("Certified training", min(0.99, step / steps))
        shortfall = torch.cat([bound_shortfalls(task, whole, target, parameters) for target in targets]).norm()
        if not torch.isfinite(shortfall):
            break
        if shortfall <= least:
            arrays = {node: (w.numpy(force=True), b.numpy(force=True)) for node, (w, b) in parameters.items()}
            best, least = body.with_parameters(arrays), shortfall.item()

        batch = problem.reference.loss.batch(affordable(body, 8 * BATCH, BATCH) // 8, task.rng)
        y = forward(body, torch.as_tensor(batch.x, device=task.device), parameters)
        linearised_loss = (y * y.new_tensor(batch(y.numpy(force=True))[1])).sum()
        gradient = direction(linearised_loss) * min(1.0, 0.1 ** (step / steps - 0.5))  # later the bound comes first
        if shortfall > 0:
            gradient += direction(shortfall)
        decay = max(0.1, 1.5 * (1 - step / steps)) if least == 0 else 1.0
        move = adam.step(gradient, RATE * min(1.0, (step + 1) / WARM_UP_STEPS, decay))
        for leaf, size, part in zip(leaves, sizes, leaves[0].new_tensor(move).split(counts), strict=True):
            leaf.data -= size * part.view_as(leaf)
    return best


def bound_shortfalls(task: Task, network: Network, target: Target, overrides: Overrides | None = None) -> Tensor:
    """[clauses]: how far CROWN's bound on the target's whole box is from its margin."""
    region, condition = target.region, target.region.condition
    rest = condition.offset
    if condition.on_inputs is not None:
        rest = rest + np.minimum(condition.on_inputs * region.lower, condition.on_inputs * region.upper).sum(axis=1)
    arrays = region.lower[None], region.upper[None], condition.on_outputs, rest
    lower, upper, rows, offsets = (torch.tensor(array, dtype=torch.float64, device=task.device) for array in arrays)
    atoms = lower_bounds(network, lower, upper, rows, overrides, task.arithmetic)[0] + offsets
    return torch.stack([(target.margin - atoms[clause].max()).relu() for clause in condition.clauses])
