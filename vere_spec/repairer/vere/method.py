"""`--method vere`: the engine on a task's counterexamples, safe points and domain."""

from __future__ import annotations

from collections import Counter
from functools import partial

import numpy as np

from vere_spec.errors import InputError
from vere_spec.metrics.baseline import Baseline
from vere_spec.metrics.reading import lead
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Proposal, Task
from vere_spec.repairer.vere.engine import INTERVALS, Engine, KeptPoints, closeness
from vere_spec.repairer.vere.hidden import NEEDED, HiddenLayer, hidden_layers
from vere_spec.repairer.vere.intervals import ideal
from vere_spec.search.falsifier import affordable
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample

ROUNDS = 30
"""For one proposal."""
RESTARTS = 3
"""A poor first choice of neuron can use up the damage allowed. The first proposal then starts again, this often."""
PATIENCE = 3
"""How many proposals in a row may leave known points violating."""
DOMAIN_SAMPLES = 10_000
DOMAIN_WEIGHT = 10.0
"""What a change on the domain costs, beside one inside a region."""
ALLOWANCE = 0.7
"""The share of each limit that may be used on the repair's own samples, since the gate measures on others."""


class Vere:
    def __init__(self, task: Task) -> None:
        self._task, layer = task, _choose_layer(task.network, task.options.layer)
        self._new_engine = partial(Engine, layer, _kept_points(task), ideal, INTERVALS, task.rng)
        self._engine = self._new_engine()
        self._seen: dict[Region, int] = {}
        self._alike = Counter(target.violated for target in task.goal.targets)
        self._failures = 0

    def propose(self, goal: Goal) -> Proposal | None:
        task, engine, is_first = self._task, self._engine, not self._seen
        demands = [each for target in goal.targets if (each := self._new_demands(target))]
        if demands:
            engine.add(demands)
        repaired = engine.run(ROUNDS, task.budget)
        for _ in range(RESTARTS if is_first else 0):
            if engine.state.wrong and not task.budget.spent:
                other = self._new_engine()
                other.add(demands)
                result = other.run(ROUNDS, task.budget)
                if other.state.wrong < engine.state.wrong:
                    self._engine, engine, repaired = other, other, result
        self._failures = self._failures + 1 if engine.state.wrong else 0
        if self._failures > PATIENCE or (engine.state.wrong and not repaired.neurons):
            return None
        return repaired

    def _new_demands(self, target: Target) -> Demands | None:
        """The points that the engine has not seen: at first with the counterexamples and a sample of the region."""
        task, parts = self._task, [target.weak_points[self._seen.get(target.region, 0) :]]
        if target.region not in self._seen:
            count = -(-task.samples // self._alike[target.violated])
            parts += [target.counterexamples, sample(target.region, count, task.rng)]
        self._seen[target.region] = len(target.weak_points)
        x = np.concatenate(parts)
        return Demands.avoiding(target.region.condition, x, target.margin) if len(x) else None


def _choose_layer(network: Network, number: int | None) -> HiddenLayer:
    """The layer with this number, counted from 1. By default the last hidden one."""
    layers = {layer.number: layer for layer in hidden_layers(network).values()}
    if not layers:
        raise InputError(f"--method vere needs {NEEDED}, and this model has none. Use --method auto.")
    if number not in (None, *layers):
        choices = ", ".join(map(str, layers))
        raise InputError(f"--layer {number} is not a dense hidden layer that VeRe can repair. Choose from: {choices}.")
    return layers[number or max(layers)]


def _kept_points(task: Task) -> KeptPoints:
    behaviour, (x, parts) = task.behaviour, task.sample_classes(affordable(task.network, DOMAIN_SAMPLES, least=500))
    y = evaluate(task.network, x)
    baseline = Baseline(behaviour, y, parts)

    def damage(new: np.ndarray) -> float:
        return float(baseline.used(new).max(initial=0)) / ALLOWANCE

    weights = [closeness(lead(y, rule, behaviour.reading.threshold)) for rule in behaviour.rules if len(x)]
    if behaviour.reading.values or not weights:
        weights.append(np.ones(len(x)))
    return KeptPoints(x, DOMAIN_WEIGHT * np.mean(weights, axis=0), damage)
