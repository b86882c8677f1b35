"""The least damaging change to one layer that gives every known point its margin."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.auto.demands import Demands, Points, lowest
from vere_spec.repairer.auto.lift import Lift
from vere_spec.repairer.auto.metric import Metric, least_distance
from vere_spec.repairer.task import Task

NEW_ROWS = 48
ENOUGH = 0.8
"""The share of its margin at which a point is left alone."""


class Settler:
    """Cutting planes on one layer, as a rule the last. The layers in front of it stay fixed, so they run once for each point."""

    def __init__(self, task: Task, body: Network, layer: int, demands: Demands, damage: Damage) -> None:
        self._task, self.base, self._demands = task, body, demands
        self._last = layer
        cut = body.nodes[self._last].inputs[0]
        self._cut = cut if body.tail(cut) else 0
        self._top = body.tail(self._cut) or body
        freed = {self._last - self._cut: np.arange(len(body.weighted(self._last).bias))}
        few = damage[np.arange(min(len(damage.x), 4096))]
        self._metric = Metric(self._top, freed, replace(few, x=body(few.x, self._cut)), task.rng)
        self._step = [np.zeros((len(n), self._top.weighted(i).weight[0].size + 1)) for i, n in freed.items()]
        self._points = Points.of([np.zeros((0, body.inputs))], np.dtype(float))
        self._features = np.zeros((0, self._top.inputs))
        self._active = np.zeros((2, 0), int)
        self._seen = [0] * len(task.targets)
        self.lifts: list[Lift] = []
        self.satisfied = False
        """Whether the last solution met every demand."""

    def add(self, points: Points) -> None:
        features = self.base(points.x.astype(np.float64), self._cut)
        self._points, self._features = self._points + points, np.concatenate([self._features, features])

    def _current(self) -> Network:
        top = self._metric.moved(self._top, self._step)
        for lift in self.lifts:
            top = lift.apply(top)
        return top

    def solve(self) -> Network:
        """Takes in the points that the targets have gained since the last call."""
        known = [target.points for target in self._task.targets]
        self.add(Points.of([x[seen:] for x, seen in zip(known, self._seen, strict=True)], np.dtype(float)))
        self._seen = [len(x) for x in known]
        top = self._current()
        for _ in range(60):
            shares = self._demands.reached(self._points, top(self._features))
            self.satisfied = shares.min() > 0.5
            if shares.min() >= ENOUGH or self._task.budget.spent:
                break
            shares[*self._active] = np.inf
            clauses, rows = np.concatenate([self._active, lowest(shares, NEW_ROWS, 1.0)], axis=1)
            values = top.trace(self._features[rows])
            direction, shortfall = self._demands.linearise(self._points[rows], clauses, values[-1])
            jacobian = self._metric.jacobian(top, values, direction)
            multipliers = least_distance(jacobian.gram(), shortfall + jacobian.times(self._step), 1e-9)
            self._active, self._step = np.stack([clauses, rows])[:, multipliers > 0], jacobian.combine(multipliers)
            top = self._current()
        layer = top.weighted(self._last - self._cut)
        return self.base.with_parameters({self._last: (layer.weight, layer.bias)})
