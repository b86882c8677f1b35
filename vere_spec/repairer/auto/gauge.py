"""The method's own sample of the domain: what a network uses of the limits there, and the damage that follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from vere_spec.metrics.baseline import COMMON_CLASS, Baseline, GroupKey
from vere_spec.metrics.behaviour import default_limits
from vere_spec.metrics.reading import Rule, lead
from vere_spec.network.graph import Network, Node
from vere_spec.network.model import evaluate
from vere_spec.repairer.auto.damage import ANCHORS, Damage, variances
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import affordable
from vere_spec.spec.sampling import sample_regions

INSIDE_WEIGHT = 0.01
"""The weight of the regions' safe points, beside 1 for the domain."""
CLASS_WEIGHT = 0.25
"""What a class weighs at first, beside 1 for the overall agreement: most classes are far from their limit."""
MOST_KEPT = 2**23
"""The most numbers of one node that are kept for the next network."""
Emphasis = Mapping[GroupKey, float]
"""A factor on the weight of each of the gate's groups."""


@dataclass(frozen=True)
class Gauge:
    x: np.ndarray  # [points, inputs]
    outputs: np.ndarray  # [points, outputs] of the original's body
    floor: np.ndarray  # [points]: the least weight of each, which is all that a point in no group has
    baseline: Baseline
    tail: Network | None
    _kept: dict[int, tuple[tuple[Node, ...], np.ndarray]] = field(default_factory=dict, repr=False)

    def values(self, body: Network, node: int) -> np.ndarray:
        """One node's values at the points. Successive proposals share most layers, so what these gave is kept."""
        nodes = body.nodes[: node + 1]
        if node in self._kept and self._kept[node][0] == nodes:
            return self._kept[node][1]
        cuts = (body.nodes[layer].inputs[0] for layer in reversed(body.layers[-2:]) if layer <= node)
        cut = next((i for i in cuts if body.nodes[i].size * len(self.x) <= MOST_KEPT and body.tail(i)), 0)
        top = body.tail(cut) if cut else None
        self._kept[node] = nodes, top(self.values(body, cut), node - cut) if top else body(self.x, node)
        return self._kept[node][1]

    def shares(self, body: Network) -> np.ndarray:
        """[groups]: the share of its allowance that each of the gate's groups uses."""
        y = self.values(body, len(body.nodes) - 1)
        return np.nan_to_num(self.baseline.used(self.tail(y) if self.tail else y), nan=np.inf, posinf=np.inf)

    def used(self, body: Network) -> float:
        return float(self.shares(body).max(initial=0))

    def emphasised(self, emphasis: Emphasis, body: Network) -> Emphasis:
        """With less weight on the groups that `body` leaves further from their limits than the worst."""
        shares = np.nan_to_num(self.shares(body))
        factors = np.clip(shares / (shares.max(initial=0) or 1), 0.2, 1).tolist()
        return {g.key: emphasis.get(g.key, 1.0) * f for g, f in zip(self.baseline.groups, factors, strict=True)}

    def damage(self, share: float, emphasis: Emphasis, rng: np.random.Generator) -> Damage:
        """`share` is about how many of the decisions will change."""
        y, behaviour = self.outputs, self.baseline.behaviour
        weights, stiffness = _weights(self.baseline, behaviour.rules, emphasis, self.floor)
        if self.tail and behaviour.reading.values:
            stiffness = _through(self.tail, y, stiffness, rng)
        factor = len(y) / (weights.sum() + stiffness.sum(axis=0) @ variances(y) or 1)
        sizes = (y * y).mean(axis=1, keepdims=True)
        size = float(np.sqrt(np.median(sizes))) or 1.0
        if behaviour.rules:
            stiffness += weights.mean(axis=1, keepdims=True) / (size**2 + sizes)
        leads = (lead(y, rule) for rule in behaviour.rules)
        scales = tuple(max(float(np.quantile(g[g > 0], share)) if g.any() else size, 1e-5 * size) for g in leads)
        stiffness, weights = ((factor * array).astype(y.dtype) for array in (stiffness, weights))
        return Damage(self.x, y, stiffness, weights, behaviour.rules, scales)


def sample_gauge(task: Task, body: Network, tail: Network | None) -> Gauge:
    """On the domain and a few points of the regions. It aims for the default limits where the user allows more."""
    rng, count, behaviour = task.rng, affordable(body, 8 * ANCHORS, least=2048), task.behaviour
    behaviour = replace(behaviour, limits=behaviour.limits.at_least(default_limits(behaviour.domain)))
    domain, parts = task.sample_domain(count)
    inside = sample_regions([target.region for target in task.goal.targets], count // 32, rng)
    x = np.concatenate([domain, inside]).astype(body.working_type)
    y = evaluate(body, x)
    final = tail(y) if tail else y
    finite, safe = np.isfinite(y).all(axis=1), task.was_safe(x, final)
    parts = np.where(safe, np.append(parts, np.full(len(inside), -1)), -1)
    floor = np.repeat([0.01 / max(1, len(domain)), INSIDE_WEIGHT / len(inside)], [len(domain), len(inside)])
    floor[len(domain) :] *= np.where(safe[len(domain) :], 1, 0.01)
    x, y, final, parts, floor = (array[finite] for array in (x, y, final, parts, floor))
    return Gauge(x, y, floor, Baseline(behaviour, final, parts), tail)


def _weights(
    baseline: Baseline, rules: tuple[Rule, ...], emphasis: Emphasis, floor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On each point's decisions [points, rules], and on its squared changes [points, outputs]."""
    on_decisions, on_values = np.zeros((len(floor), len(rules))), np.zeros(baseline.y.shape)
    flat = 1e-4 * variances(baseline.y)  # a part where an output is constant must not outweigh all else
    for group in baseline.groups:
        weight = emphasis.get(group.key, 1.0) / max(len(group.points), COMMON_CLASS)
        if group.rule:
            weight *= 1 if group.index is None else CLASS_WEIGHT
            on_decisions[group.points, rules.index(group.rule)] += weight / max(group.allowed, 1e-4)
        else:
            on_values[group.points, group.index] += (
                weight / max(group.allowed, 1e-4) ** 2 / max(group.variance, flat[group.index])
            )
    if not baseline.groups:
        on_decisions += floor[:, None]
        on_values += floor[:, None] * (not rules)
    return tuple(array + floor[:, None] * array.sum(axis=0) for array in (on_decisions, on_values))


def _through(tail: Network, y: np.ndarray, stiffness: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same stiffness in front of a last activation. Where that is flat, a large change would still show."""
    values = tail.trace(y.astype(float))
    probes = (np.sqrt(stiffness) * rng.choice([-1.0, 1.0], y.shape) for _ in range(4))
    pulled = np.mean([tail.gradients(values, probe)[0] ** 2 for probe in probes], axis=0)
    return pulled + 0.05 * stiffness * (pulled.sum() / stiffness.sum() or 1)
