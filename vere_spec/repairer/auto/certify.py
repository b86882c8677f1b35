"""Training the bound itself. With many free inputs, no number of points pins a region down.

CROWN's bound has a kink wherever a weight or a neuron changes sign, so it is followed with Adam's small, even steps
rather than with the projections that suit points.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Overrides
from vere_spec.bounds.batched.outputs import forward, lower_bounds
from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.goal import Target
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import affordable

RATE = 0.01
"""Adam's step, relative to the size of a layer's weights."""
BATCH = 512


class Certifier:
    """Lowers the damage while the bounds on the targets' whole boxes reach their margins, and raises them if not."""

    def __init__(self, task: Task, body: Network, layers: list[int], targets: Sequence[Target], damage: Damage) -> None:
        self._task, self._body, self._targets, self._damage = task, body, targets, damage
        self._parameters = {
            node: (self._tensor(weight).requires_grad_(), self._tensor(bias).requires_grad_())
            for node in layers
            for weight, bias in [body.parameters(node)]
        }
        self._whole = task.network.with_layers_of(body, body.layers)
        self._leaves: list[Tensor] = []
        self._sizes: list[float] = []
        for node, (weight, bias) in self._parameters.items():
            size = float(weight.detach().square().mean().sqrt()) or 1.0
            self._leaves += [weight, bias] if body.weighted(node).bias_slot else [weight]
            self._sizes += [size] * (len(self._leaves) - len(self._sizes))

    def run(self, steps: int) -> Network:
        """The last network whose bounds were met. Takes up to three times `steps` to find one."""
        means, squares = ([torch.zeros_like(leaf) for leaf in self._leaves] for _ in range(2))
        certified, least = self._body, np.inf
        for step in range(3 * steps):
            if self._task.budget.spent or (step >= steps and not least):
                break
            self._task.budget.report("Tightening the bound", min(0.99, step / steps))
            shortfall = self._shortfall()
            if not torch.isfinite(shortfall):
                break
            if shortfall <= least:
                certified, least = self._network(), shortfall.item()
            care = min(1.0, 0.1 ** (step / steps - 0.5))
            gradients = self._direction(self._damage_term(), care)
            if shortfall > 0:
                gradients = [a + b for a, b in zip(gradients, self._direction(shortfall, 1.0), strict=True)]
            rate = RATE * min(1.0, (step + 1) / 10, max(0.1, 1.5 * (1 - step / steps)) if not least else 1.0)
            with torch.no_grad():
                for leaf, size, gradient, mean, square in zip(
                    self._leaves, self._sizes, gradients, means, squares, strict=True
                ):
                    mean.lerp_(gradient, max(0.15, 1 / (step + 1)))
                    square.lerp_(gradient**2, max(0.02, 1 / (step + 1)))
                    leaf -= rate * size * mean / (square.sqrt() + 0.01 * square.mean().sqrt() + 1e-30)
        return certified

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self._task.device)

    def _network(self) -> Network:
        arrays = {i: (w.numpy(force=True), b.numpy(force=True)) for i, (w, b) in self._parameters.items()}
        return self._body.with_parameters(arrays)

    def _direction(self, term: Tensor, weight: float) -> list[Tensor]:
        """The gradient at this length, so that the two terms' units do not matter."""
        gradients = torch.autograd.grad(term, self._leaves, materialize_grads=True)
        length = sum((size * part).square().sum() for size, part in zip(self._sizes, gradients, strict=True)) ** 0.5
        return [part * (weight / (length + 1e-30)) for part in gradients]

    def _damage_term(self) -> Tensor:
        """Something with the damage's gradient."""
        count = affordable(self._body, 8 * BATCH, 8 * 64) // 8
        batch = self._damage[self._task.rng.permutation(len(self._damage.x))[:count]]
        y = forward(self._body, torch.as_tensor(batch.x, device=self._task.device), self._parameters)
        return (y * self._tensor(batch.loss(y.numpy(force=True))[1])).sum()

    def _shortfall(self) -> Tensor:
        """How far the clauses' bounds are from their margins, as one Euclidean length."""
        task = self._task
        parts = [bound_shortfalls(task, self._whole, target, self._parameters) for target in self._targets]
        return torch.linalg.vector_norm(torch.cat(parts))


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
