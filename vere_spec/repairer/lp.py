"""`--method lp`: the smallest change to the output layer's weights (Goldberger et al., LPAR 2020)."""

from __future__ import annotations

import numpy as np

from vere_spec.errors import InputError
from vere_spec.metrics.baseline import Baseline
from vere_spec.metrics.reading import lead
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.layer import Layer, rounded
from vere_spec.repairer.minimal import Infeasible, Unsolved, smallest_change, typical_sizes
from vere_spec.repairer.problem import Problem
from vere_spec.repairer.task import Proposal, Task
from vere_spec.search.falsifier import affordable

DOMAIN_SAMPLES = 8000
HEADROOM = 0.6
"""The share of the allowed disagreement that may be used on the sample, since the floor is measured on other points."""
KEPT_AT_ONCE, MOST_BATCHES = 16, 250


class LinearProgram:
    """Where the smallest change would miss the agreement floor, some domain points must keep their decision too."""

    def __init__(self, task: Task) -> None:
        self.task, layers = task, task.network.layers
        if task.options.layer not in (None, len(layers)):
            raise InputError(
                f"--method lp changes only the output layer, which is layer {len(layers)}, not {task.options.layer}. "
                "Leave --layer out, or use --method vere."
            )
        self._layer = layer = Layer(task.network, layers[-1])
        self._problem([Demands.avoiding(t.region.condition, t.region.lower[None], t.margin) for t in task.goal.targets])
        self._x, parts = task.sample_classes(affordable(task.network, DOMAIN_SAMPLES, least=100))
        self._at_cut = layer.at_cut(self._x.astype(float))
        self._usage = typical_sizes(layer.operator.patches(layer.top.inputs(self._at_cut))) if len(self._x) else None
        self._baseline = Baseline(task.behaviour, layer.top.network(self._at_cut), parts)
        self._keeps_decisions = task.behaviour.limits_decisions and bool(self._baseline.groups)
        self._kept: list[Demands] = []
        self._change: np.ndarray | None = None

    def propose(self, goal: Goal) -> Proposal | None:
        parts = [Demands.avoiding(t.region.condition, t.points, t.margin) for t in goal.targets if len(t.points)]
        change = self._solve(parts + self._kept) if parts else None
        if change is None and self._kept:
            self._kept, self._keeps_decisions = [], False
            change = self._solve(parts)
        count = KEPT_AT_ONCE
        while change is not None and count and (more := self._decisions_to_keep(change, count)):
            if (keeping := self._solve([*parts, *self._kept, more])) is None:
                count //= 4
            else:
                change, self._kept = keeping, [*self._kept, more]
        if change is None or (self._change is not None and np.array_equal(change, self._change)):
            return None
        self._change = change
        return Proposal(rounded(self.task.network, {self._layer.node: change}))

    def _solve(self, parts: list[Demands]) -> np.ndarray | None:
        """Each clause is met through the atom that is cheapest to meet from the latest proposal."""
        problem = self._problem(parts)
        constraints = problem.tangent(problem.unchanged, self._change)
        try:
            return smallest_change(constraints, problem.norm, self.task.budget, self._usage)
        except (Infeasible, Unsolved):
            return None

    def _decisions_to_keep(self, change: np.ndarray, count: int) -> Demands | None:
        """The clearest decisions that `change` overturns in the group that loses most, if it loses too many."""
        behaviour, baseline = self.task.behaviour, self._baseline
        if not self._keeps_decisions or len(self._kept) > MOST_BATCHES:
            return None
        after = self._layer.top.changed(change)(self._at_cut)
        used = baseline.used(after) * [bool(group.rule) for group in baseline.groups]
        group, threshold = baseline.groups[used.argmax()], behaviour.reading.threshold
        if not group.rule or not used.max() > HEADROOM:
            return None
        decisions = behaviour.decide(baseline.y, group.rule)
        lost = group.points[(decisions != behaviour.decide(after, group.rule))[group.points]]
        margins = lead(baseline.y, group.rule, threshold)
        clearest = lost[np.argsort(-margins[lost])[:count]]
        margin = 1e-3 * margins[clearest].min()
        return Demands.deciding(decisions[clearest], group.rule, self._x[clearest], after.shape[1], margin, threshold)

    def _problem(self, parts: list[Demands]) -> Problem:
        network, demands = Demands.join(parts).before_activation(self.task.network)
        problem = Problem.of(network, self._layer.node, demands, self.task.options.norm)
        if not problem.is_linear:
            raise InputError(
                "--method lp: the property is not linear in the last layer's weights, because of the "
                f"{type(network.last).__name__} behind that layer. Use --method auto."
            )
        return problem
