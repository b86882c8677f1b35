"""Reshaping hidden neurons, so that the output layer has little left to do.

This is sequential quadratic programming in the metric's coordinates. Each step goes down the damage's gradient, and is
then projected onto the demands of the points that are weakest at the time.
"""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.cut import Cut
from vere_spec.repairer.auto.damage import Damage
from vere_spec.repairer.auto.margins import Margins, Points, lowest
from vere_spec.repairer.auto.metric import Freed, Metric, Step, least_distance, length
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.spec.sampling import sample

BATCH = 1024
ROWS = 96
MOMENTUM = 0.7
MAX_RATE = 0.3
STRIDE = 0.01
"""The longest step of descent, as a share of the whole distance."""
RAMP = 0.3
"""The share of the steps over which the demands rise from what the network has to what it needs."""
METRIC_PERIOD, WATCH_PERIOD = 25, 3


class Shaper:
    def __init__(self, task: Task, body: Network, freed: Freed, margins: Margins, damage: Damage) -> None:
        self._task, self._margins = task, margins
        self._cut = Cut(body, freed)
        self._whole = task.network.with_layers_of(body, body.layers)
        self._damage = self._cut.damage(damage)
        self._known = Points.of([target.points for target in task.goal.targets], body.working_type)
        self._active = self._watched = self.found = self._known[np.arange(0)]
        """`found` gathers the points that were weak at some step."""
        self._features = self._cut.features(self._watched.x)

    def run(self, steps: int, distance: float) -> Network:
        """`distance` is about how far the weights have to go, in the metric."""
        task, top = self._task, self._cut.top
        for step in range(steps):
            if task.budget.spent:
                break
            task.budget.report("Reshaping hidden neurons", step / steps)
            if step % METRIC_PERIOD == 0:
                metric = Metric(top, self._cut.freed, self._batch(top, 4 * BATCH), task.rng)
                move: Step = [np.zeros((), np.float32)] * len(self._cut.freed)
            batch = self._batch(top, BATCH)
            values = top.trace(batch.x)
            gradient = metric.gradient(top, values, batch.loss(values[-1])[1])
            radius = STRIDE * distance * min(1.0, 0.03 + 1.5 * (1 - step / steps))
            rate = min(MAX_RATE, radius / length(gradient))
            move = [MOMENTUM * last - rate * part for last, part in zip(move, gradient, strict=True)]

            if step % WATCH_PERIOD == 0:
                self._watch(top)
            move = self._project(top, metric, move, 1 / max(1.0, RAMP * steps - step))
            move = [min(1.0, 4 * radius / length(move)) * part for part in move]
            if not np.isfinite(length(move)):
                break
            top = metric.moved(top, move)
        return self._cut.joined(top)

    def _batch(self, top: Network, wanted: int) -> Damage:
        count = min(affordable(top, wanted, wanted // 8), self._cut.largest_batch)
        return self._damage[self._task.rng.permutation(len(self._damage.x))[:count]]

    def _project(self, top: Network, metric: Metric, move: Step, share: float) -> Step:
        """The step nearest to `move` that makes up `share` of each watched point's shortfall."""
        clauses, rows = lowest(self._margins.reached(self._watched, top(self._features)), 2 * ROWS, np.inf)
        if not len(rows):
            return move
        values = top.trace(self._features[rows])
        direction, shortfall = self._margins.linearise(self._watched[rows], clauses, values[-1])
        jacobian = metric.jacobian(top, values, direction)
        needed = np.minimum(shortfall, share * shortfall) - jacobian.times(move)
        multipliers = least_distance(jacobian.gram(), needed, 1e-2)
        self._active = self._watched[np.unique(rows[multipliers > 0])]
        return [a + b for a, b in zip(move, jacobian.combine(multipliers), strict=True)]

    def _watch(self, top: Network) -> None:
        """Watch the points that bound the last step, and the weakest that sampling and a short attack find now."""
        task, rng, body = self._task, self._task.rng, self._cut.joined(top)
        count = affordable(body, 16 * BATCH, 16 * 64) // 16
        shares = np.array([4.0 if target.violated else 1.0 for target in task.goal.targets])
        counts = rng.multinomial(count, shares / shares.sum())
        fresh = [sample(target.region, n, rng, faces=True) for target, n in zip(task.goal.targets, counts, strict=True)]
        old = self._known + self.found
        pool = old[rng.permutation(len(old))[:count]] + Points.of(fresh, body.working_type)
        reached = self._margins.reached(pool, body(pool.x)).min(axis=0)
        order, third = np.argsort(reached), ROWS // 3
        short = rng.permutation(order[third : max(2 * third, int((reached < 1).sum()))])
        starts = pool[np.concatenate([order[:third], short[:third]])] + self._active

        attacked, network = [starts.x[:0]] * len(task.goal.targets), self._cut.joined(top, self._whole)
        for owner in np.argsort(-np.bincount(starts.owners))[:3]:
            x = rng.permutation(starts.x[starts.owners == owner])[: min(ROWS // 2, count // 8)]
            if len(x):
                falsifier = Falsifier(network, task.goal.targets[owner].region, rng, task.budget, -np.inf)
                attacked[owner] = falsifier.refine(x.astype(float), 5, 0.03)[0]
        found = Points.of(attacked, body.working_type)
        self.found, self._watched = self.found + found, found + starts
        self._features = self._cut.features(self._watched.x)
