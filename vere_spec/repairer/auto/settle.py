"""The least damaging change to one layer that gives every known point its margin."""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.cut import Cut
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.auto.freeing import every_neuron
from vere_spec.repairer.auto.lift import Lift
from vere_spec.repairer.auto.margins import Margins, Points, lowest
from vere_spec.repairer.auto.metric import Metric, least_distance
from vere_spec.repairer.task import Task

NEW_ROWS = 48
MAX_PASSES = 60
MAX_BINDING = 600
"""More demands than this, or than there are weights, bind at once only if they contradict each other."""
ENOUGH = 0.8
"""The share of its margin at which a point is left alone."""


class Settler:
    """Cutting planes on one layer, as a rule the last. There the problem is convex, so the rounds converge."""

    def __init__(self, task: Task, base: Network, layer: int, margins: Margins, damage: Damage) -> None:
        self._task, self._margins, self.base = task, margins, base
        self._cut = cut = Cut(base, every_neuron(base, [layer]))
        anchors = damage[np.arange(min(len(damage.x), 4096, cut.largest_batch))]
        self._metric = Metric(cut.top, cut.freed, cut.damage(anchors), task.rng)
        self._step = [np.zeros((len(n), cut.top.weighted(i).weight[0].size + 1)) for i, n in cut.freed.items()]
        self._points = Points.of([np.zeros((0, base.inputs))], np.dtype(float))
        self._features = np.zeros((0, cut.top.inputs))
        self._active = np.zeros((2, 0), int)
        self._seen = [0] * len(task.goal.targets)
        self.satisfied = False
        """Whether the last solution met every demand."""

    def add(self, points: Points) -> None:
        features = self._cut.features(points.x.astype(self.base.working_type))
        self._points, self._features = self._points + points, np.concatenate([self._features, features])

    def solve(self, lifts: list[Lift]) -> Network:
        """Takes in the points that the targets have gained since the last call."""
        known = [target.points for target in self._margins.goal.targets]
        self.add(Points.of([x[seen:] for x, seen in zip(known, self._seen, strict=True)], np.dtype(float)))
        self._seen = [len(x) for x in known]
        top = self._current(lifts)
        for _ in range(MAX_PASSES):
            shares = self._margins.reached(self._points, top(self._features))
            self.satisfied = bool(shares.min() > 0.5)
            if shares.min() >= ENOUGH or self._task.budget.spent:
                break
            if len(self._active[0]) > min(MAX_BINDING, self._step[0].size + NEW_ROWS):
                break
            shares[*self._active] = np.inf
            clauses, rows = np.concatenate([self._active, lowest(shares, NEW_ROWS, 1.0)], axis=1)
            values = top.trace(self._features[rows])
            direction, shortfall = self._margins.linearise(self._points[rows], clauses, values[-1])
            jacobian = self._metric.jacobian(top, values, direction)
            multipliers = least_distance(jacobian.gram(), shortfall + jacobian.times(self._step), 1e-9)
            self._active, self._step = np.stack([clauses, rows])[:, multipliers > 0], jacobian.combine(multipliers)
            top = self._current(lifts)
        return self._cut.joined(top)

    def _current(self, lifts: list[Lift]) -> Network:
        top = self._metric.moved(self._cut.top, self._step)
        margins = {target.region: target.margin for target in self._margins.goal.targets}
        for lift in lifts:
            top = lift.apply(top, margins[lift.region])
        return top
