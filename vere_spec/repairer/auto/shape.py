"""Reshaping hidden neurons, so that the output layer has little left to do.

This is sequential quadratic programming in the metric's coordinates. Each step goes down the damage's gradient, and is
then projected onto the demands of the points that are weakest at the time.
"""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.damage import Damage, P
from vere_spec.repairer.auto.demands import Demands, Points, lowest
from vere_spec.repairer.auto.metric import Freed, Metric, least_distance
from vere_spec.repairer.task import Task
from vere_spec.spec.sampling import sample
from vere_spec.verifier.falsifier import Falsifier, affordable

BATCH = int(P("BATCH", 1024))
ROWS = int(P("ROWS", 96))
MOMENTUM = P("MOM", 0.7)
RAMP = P("RAMP", 0.3)
"""The share of the steps over which the demands rise from what the network has to what it needs."""


def _dot(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    return sum(float(np.vdot(a, b)) for a, b in zip(first, second, strict=True))


def with_body(network: Network, body: Network) -> Network:
    return network.with_parameters({i: (body.weighted(i).weight, body.weighted(i).bias) for i in body.layers})


class Shaper:
    def __init__(self, task: Task, demands: Demands, damage: Damage, freed: Freed) -> None:
        self._task, self._demands, self._damage, self._freed = task, demands, damage, freed
        self.found = Points.of([np.zeros((0, task.network.inputs))], task.network.working_type)
        """Points that were weak at some step."""

    def run(self, body: Network, steps: int) -> Network:
        task, rng, count = self._task, self._task.rng, len(self._damage.x)
        known = Points.of([target.points for target in task.targets], body.working_type)
        rate, momentum, active = 0.3 / len(self._freed), None, self.found
        for step in range(steps):
            if task.budget.spent:
                break
            if step % int(P("REMET", 25)) == 0:
                few = rng.permutation(count)[: affordable(body, 4096, least=512)]
                metric, momentum = Metric(body, self._freed, self._damage[few], rng), None
            if step % int(P("REF", 3)) == 0:
                watched = self._watch(body, known, active)
            batch = self._damage[rng.permutation(count)[: affordable(body, BATCH, least=128)]]
            values = body.trace(batch.x)
            loss, at_end = batch.loss(values[-1])
            gradient = metric.gradient(body, values, at_end)
            cooling = min(1.0, 0.05 + P("COOL", 2.5) * (1 - step / steps))
            descent = [-rate * cooling * part for part in gradient]
            if momentum:
                descent = [a + MOMENTUM * b for a, b in zip(descent, momentum, strict=True)]
            move, active = self._project(body, metric, watched, descent, 1 / max(1.0, RAMP * steps - step))
            body, momentum = metric.moved(body, move), move if step >= RAMP * steps else None
            curvature = 2 * (batch.loss(body(batch.x))[0] - loss - _dot(gradient, move)) / (_dot(move, move) + 1e-30)
            rate = min(1.3 * rate, P("RATE", 1.0) / max(curvature, 0.1))
            if P("V", 0):
                print(
                    step,
                    f"{loss:.5f} {rate:.4f}",
                    len(active),
                    len(watched),
                    self._demands.reached(watched, body(watched.x)).min(),
                    batch.lost(values[-1]),
                )
        return body

    def _project(
        self, body: Network, metric: Metric, watched: Points, descent: list[np.ndarray], share: float
    ) -> tuple[list[np.ndarray], Points]:
        """The step nearest to `descent` that makes up `share` of each shortfall, and the points that bind it."""
        clauses, rows = lowest(self._demands.reached(watched, body(watched.x)), 2 * ROWS, np.inf)
        values = body.trace(watched.x[rows])
        direction, shortfall = self._demands.linearise(watched[rows], clauses, values[-1])
        jacobian = metric.jacobian(body, values, direction)
        needed = np.minimum(shortfall, share * shortfall) - jacobian.times(descent)
        multipliers = least_distance(jacobian.gram(), needed, P("SOFT", 1e-2))
        move = [a + b for a, b in zip(descent, jacobian.combine(multipliers), strict=True)]
        return move, watched[np.unique(rows[multipliers > 0])]

    def _watch(self, body: Network, known: Points, active: Points) -> Points:
        """The points that bound the last step, and the weakest that sampling and a short attack find now."""
        task, rng = self._task, self._task.rng
        count = affordable(body, 1024)
        shares = np.array([4.0 if target.violated else 1.0 for target in task.targets])
        counts = rng.multinomial(count, shares / shares.sum())
        fresh = [sample(t.region, n, rng, faces=True) for t, n in zip(task.targets, counts, strict=True)]
        old = known + self.found
        pool = old[rng.permutation(len(old))[:count]] + Points.of(fresh, body.working_type)
        reached = self._demands.reached(pool, body(pool.x)).min(axis=0)
        order = np.argsort(reached)
        short = rng.permutation(order[ROWS // 3 : max(2 * ROWS // 3, int((reached < 1).sum()))])
        weakest = pool[np.concatenate([order[: ROWS // 3], short[: ROWS // 3]])]

        starts, network = weakest + active, with_body(task.network, body)
        attacked = [starts.x[:0]] * len(task.targets)
        for owner in np.argsort(-np.bincount(starts.owners))[:3]:
            x = rng.permutation(starts.x[starts.owners == owner])[: ROWS // 2]
            if len(x):
                falsifier = Falsifier(network, task.targets[owner].region, rng, task.budget, -np.inf)
                attacked[owner] = falsifier.refine(x.astype(float), int(P("AST", 5)), 0.03)[0]
        found = Points.of(attacked, body.working_type)
        self.found += found
        return found + starts
