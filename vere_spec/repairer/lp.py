"""`--method lp`: the smallest change to the output layer's weights (Goldberger et al., LPAR 2020)."""

from __future__ import annotations

import numpy as np

from vere_spec.errors import InputError
from vere_spec.metrics.baseline import Baseline
from vere_spec.metrics.reading import lead
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.layer import Layer, rounded
from vere_spec.repairer.minimal import Infeasible, Unsolved, smallest_change
from vere_spec.repairer.task import Proposal, Task
from vere_spec.search.falsifier import affordable

DOMAIN_SAMPLES = 8000
HEADROOM = 0.6
"""The share of the allowed disagreement that may be used on the sample, since the floor is measured on other points."""
ANCHORS_AT_ONCE, MOST_BATCHES = 16, 250


class LinearProgram:
    """Where the smallest change would miss the agreement floor, some domain points must keep their decision too."""

    def __init__(self, task: Task) -> None:
        self.task, layers = task, task.network.layers
        if task.options.layer not in (None, len(layers)):
            raise InputError(
                f"--method lp changes only the output layer, which is layer {len(layers)}, not {task.options.layer}. "
                "Leave --layer out, or use --method vere."
            )
        self.node = layers[-1]
        self._problem([Demands.avoiding(t.region.condition, t.region.lower[None], t.margin) for t in task.goal.targets])
        x, parts = task.sample_classes(affordable(task.network, DOMAIN_SAMPLES, least=100))
        self.on_domain = Layer.of(task.network, self.node, x) if len(x) else None
        self.usage = self.on_domain.usage if self.on_domain else None
        y = self.on_domain.outputs(self.on_domain.unchanged) if self.on_domain else task.network(x)
        self.x, self.baseline = x, Baseline(task.behaviour, y, parts)
        self.anchors: list[Demands] = []
        self.change: np.ndarray | None = None

    def propose(self, goal: Goal) -> Proposal | None:
        parts = [Demands.avoiding(t.region.condition, t.points, t.margin) for t in goal.targets if len(t.points)]
        change = self._solve(parts + self.anchors) if parts else None
        if change is None and self.anchors:
            self.anchors, self.on_domain = [], None
            change = self._solve(parts)
        count = ANCHORS_AT_ONCE
        while change is not None and count and (anchors := self._wanted_anchors(change, count)):
            if (anchored := self._solve(parts + self.anchors + anchors)) is None:
                count //= 4
            else:
                change, self.anchors = anchored, self.anchors + anchors
        if change is None or (self.change is not None and np.array_equal(change, self.change)):
            return None
        self.change = change
        return Proposal(rounded(self.task.network, {self.node: change}))

    def _solve(self, parts: list[Demands]) -> np.ndarray | None:
        """Each clause is met through the atom that is nearest to false in the latest proposal."""
        layer, demands = self._problem(parts)
        constraints = layer.constraints(demands, layer.unchanged)
        latest = constraints if self.change is None else constraints.beyond(self.change)
        chosen = constraints.take(demands.best_atoms(-latest.need))
        try:
            return smallest_change(chosen, self.task.options.norm, self.task.budget, self.usage)
        except (Infeasible, Unsolved):
            return None

    def _wanted_anchors(self, change: np.ndarray, count: int) -> list[Demands]:
        """The clearest decisions that `change` overturns in the group that loses most, if it loses too many."""
        network, behaviour, x, baseline = self.task.network, self.task.behaviour, self.x, self.baseline
        if not self.on_domain or not baseline.groups or len(self.anchors) > MOST_BATCHES:
            return []
        after = self.on_domain.outputs(change)
        used = baseline.used(after) * [bool(group.rule) for group in baseline.groups]
        group, threshold = baseline.groups[used.argmax()], behaviour.reading.threshold
        if not group.rule or not used.max() > HEADROOM or not behaviour.limits_decisions:
            return []
        decisions = behaviour.decide(baseline.y, group.rule)
        lost = group.points[(decisions != behaviour.decide(after, group.rule))[group.points]]
        leads = lead(baseline.y, group.rule, threshold)
        clearest = lost[np.argsort(-leads[lost])[:count]]
        margin = 1e-3 * leads[clearest].min()
        if group.rule == "sign":
            return [Demands.on_side(x[clearest], decisions[clearest], threshold, margin)]
        return [Demands.deciding(decisions[clearest], group.rule, x[clearest], network.outputs, margin)]

    def _problem(self, parts: list[Demands]) -> tuple[Layer, Demands]:
        network, demands = without_last_activation(self.task.network, Demands.join(parts))
        layer = Layer.of(network, self.node, demands.x)
        if not layer.is_linear:
            raise InputError(
                "--method lp: the property is not linear in the last layer's weights, because of the "
                f"{type(network.nodes[-1].operator).__name__} behind that layer. Use --method auto."
            )
        return layer, demands
