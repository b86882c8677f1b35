"""`--method lp`: the smallest change to the output layer's weights (Goldberger et al., LPAR 2020)."""

from __future__ import annotations

import numpy as np

from vere_spec.errors import InputError
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer, rounded
from vere_spec.repairer.minimal import Infeasible, Unsolved, smallest_change
from vere_spec.repairer.task import Proposal, Task
from vere_spec.verifier.falsifier import affordable

USAGE_SAMPLES = 2000


class LinearProgram:
    def __init__(self, task: Task) -> None:
        self.task, layers = task, task.network.layers
        if not layers:
            raise InputError("--method lp: the model stores no weights that could be changed.")
        if task.options.layer not in (None, -1, len(layers)):
            raise InputError(
                f"--method lp changes only the output layer, which is layer {len(layers)}, not {task.options.layer}. "
                "Leave --layer out, or use --method vere."
            )
        self.node = layers[-1]
        self._problem([target.region.lower[None] for target in task.targets])
        x = task.behaviour.domain.for_repair(affordable(task.network, USAGE_SAMPLES, least=100), task.rng)
        self.usage = Layer.of(task.network, self.node, x).usage if len(x) else None
        self.change: np.ndarray | None = None

    def propose(self) -> Proposal | None:
        points = [target.points for target in self.task.targets]
        if not any(map(len, points)):
            return None
        layer, demands = self._problem(points)
        last = layer.unchanged if self.change is None else self.change
        constraints = layer.constraints(demands, layer.unchanged)
        chosen = constraints.take(demands.best_atoms(constraints.gains(last) - constraints.need))
        try:
            change = smallest_change(chosen, self.task.options.norm, self.task.budget, self.usage)
        except (Infeasible, Unsolved):
            return None
        if self.change is not None and np.array_equal(change, last):
            return None
        self.change = change
        return Proposal(rounded(self.task.network, {self.node: change}))

    def _problem(self, points: list[np.ndarray]) -> tuple[Layer, Demands]:
        pairs = zip(self.task.targets, points, strict=True)
        parts = [Demands.avoiding(target.region.condition, x, target.margin) for target, x in pairs if len(x)]
        network, demands = without_last_activation(self.task.network, Demands.join(parts))
        layer = Layer.of(network, self.node, demands.x)
        if not layer.is_linear:
            raise InputError(
                "--method lp: the property is not linear in the last layer's weights, because of the "
                f"{type(network.nodes[-1].operator).__name__} behind that layer. Use --method auto."
            )
        return layer, demands
