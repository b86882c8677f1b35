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
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Neuron, Proposal, Task
from vere_spec.repairer.vere.engine import INTERVALS, Demand, Engine, Keep, closeness
from vere_spec.repairer.vere.intervals import ideal
from vere_spec.repairer.vere.score import Margin
from vere_spec.repairer.vere.site import Site
from vere_spec.search.falsifier import affordable
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample

ROUNDS = 30
"""For one proposal."""
RESTARTS = 3
"""An unlucky first choice of neuron can use up the damage allowed. Then the first proposal starts afresh."""
PATIENCE = 3
"""How many proposals in a row may leave known points violating."""
DOMAIN_SAMPLES = 10_000
CARE = 10.0
"""What a change on the domain costs, beside one inside a region."""
ALLOWANCE = 0.7
"""The share of the damage limits that is used on the repair's own samples. The rest is for fresh ones."""


class Vere:
    def __init__(self, task: Task) -> None:
        self._task, self._site = task, _choose_site(task.network, task.options.layer)
        self._new_engine = partial(Engine, self._site, _keep(task), ideal, INTERVALS, task.rng)
        self._engine = self._new_engine()
        self._seen: dict[Region, int] = {}
        self._alike = Counter(target.violated for target in task.goal.targets)
        self._failures = 0

    def propose(self, goal: Goal) -> Proposal | None:
        task, engine, is_first = self._task, self._engine, not self._seen
        demands = [self._demand(target) for target in goal.targets]
        if demands := [demand for demand in demands if len(demand.x)]:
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
        layer = task.network.layers.index(self._site.node) + 1
        return Proposal(repaired.network, tuple(Neuron(layer, *pair) for pair in repaired.neurons.items()))

    def _demand(self, target: Target) -> Demand:
        """The points that the engine has not seen: at first with the counterexamples and a sample of the region."""
        task, parts = self._task, [target.weak_points[self._seen.get(target.region, 0) :]]
        if target.region not in self._seen:
            count = -(-task.samples // self._alike[target.violated])
            parts += [target.counterexamples, sample(target.region, count, task.rng)]
        self._seen[target.region] = len(target.weak_points)
        x = np.concatenate(parts)
        return Demand(x, Margin(target.region.condition, x), target.margin)


def _choose_site(network: Network, layer: int | None) -> Site:
    """The layer with this number, counted from 1. By default the last hidden one."""
    sites = {i: site for i, node in enumerate(network.layers, 1) if (site := Site.at(network, node))}
    if not sites:
        raise InputError(
            "--method vere needs a dense hidden layer behind which there are only dense layers, Relu, Sigmoid and "
            "Tanh, and this model has none. Use --method auto."
        )
    number = max(sites) if layer is None else layer
    if number not in sites:
        choices = ", ".join(map(str, sites))
        raise InputError(f"--layer {layer} is not a dense hidden layer that VeRe can repair. Choose from: {choices}.")
    return sites[number]


def _keep(task: Task) -> Keep:
    behaviour, (x, parts) = task.behaviour, task.sample_classes(affordable(task.network, DOMAIN_SAMPLES, least=500))
    y = evaluate(task.network, x)
    baseline = Baseline(behaviour, y, parts)

    def damage(new: np.ndarray) -> float:
        return float(baseline.used(new).max(initial=0)) / ALLOWANCE

    cares = [closeness(lead(y, rule, behaviour.reading.threshold)) for rule in behaviour.rules if len(x)]
    return Keep(x, CARE * np.mean(cares + [np.ones(len(x))] * (behaviour.reading.values or not cares), axis=0), damage)
