"""A smooth stand-in for the gate's figures, on sample points that crowd round the decision boundaries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.checker.baseline import LEAST_CLASS, Baseline, GroupKey
from vere_spec.checker.behaviour import default_limits
from vere_spec.checker.reading import Rule, decide, lead
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.task import Task
from vere_spec.spec.sampling import sample_regions
from vere_spec.verifier.falsifier import affordable

ANCHORS = 8192
INSIDE_WEIGHT = 0.01
"""The weight of the regions' safe points, beside 1 for the domain."""
CLASS_WEIGHT = 0.25
"""What a class weighs at first, beside 1 for the overall agreement: most classes are far from their limit."""
Emphasis = Mapping[GroupKey, float]
"""A factor on the weight of each of the gate's groups."""


@dataclass(frozen=True)
class Damage:
    """The loss is the change in each output's log-scaled gap to the chosen one, so it is steep where gaps are small.

    To that comes each output's squared change. A point weighs by the groups that it is in, and by their limits.
    """

    x: np.ndarray  # [anchors, inputs]
    outputs: np.ndarray  # [anchors, outputs] of the original's body
    stiffness: np.ndarray  # [anchors, outputs]
    weights: np.ndarray  # [anchors, rules]
    rules: tuple[Rule, ...]
    scales: tuple[float, ...]
    """For each rule, the gap below which all gaps count alike."""
    baseline: Baseline
    """Of all the anchors, even in a selection of them."""
    tail: Network | None

    def __getitem__(self, chosen: np.ndarray) -> Damage:
        arrays = self.x, self.outputs, self.stiffness, self.weights
        return Damage(*(array[chosen] for array in arrays), self.rules, self.scales, self.baseline, self.tail)

    def loss(self, y: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss when the outputs become `y`, and its gradient."""
        gradient = self.stiffness * (y - self.outputs)
        total = 0.5 * float(np.vdot(gradient, y - self.outputs))
        for rule, weight, scale in zip(self.rules, self.weights.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            old, new = (_gaps(values, chosen, rule) / scale for values in (self.outputs, y))
            change = np.arcsinh(new) - np.arcsinh(old)
            weights = weight[:, None] * _importance(old, change > 0)
            knee = np.sqrt(1 + change * change)
            total += float(np.vdot(weights, knee - 1))
            gradient += _from_gaps(weights * change / (knee * scale * np.sqrt(1 + new * new)), chosen, rule)
        return total / len(y), gradient / len(y)

    def probes(self, rng: np.random.Generator) -> np.ndarray:
        """[anchors, outputs]: random vectors whose outer products sum, on average, to the loss's curvature."""

        def signs() -> np.ndarray:
            return rng.choice(np.array([-1, 1], self.outputs.dtype), self.outputs.shape)

        probes = np.sqrt(self.stiffness) * signs()
        for rule, weight, scale in zip(self.rules, self.weights.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            gaps = _gaps(self.outputs, chosen, rule) / scale
            curvature = weight[:, None] / (1 + gaps * gaps)
            probes += _from_gaps(np.sqrt(curvature) / scale * signs(), chosen, rule)
        return probes / len(probes) ** 0.5

    def used(self, y: np.ndarray) -> np.ndarray:
        """[groups]: the share of its allowance that each of the gate's groups has used."""
        return self.baseline.used(self.tail(y) if self.tail else y)

    def emphasised(self, emphasis: Emphasis, y: np.ndarray) -> Emphasis:
        """With less weight on the groups that `y` leaves further from their limits than the worst."""
        used = np.nan_to_num(self.used(y))
        factors = np.clip(used / (used.max(initial=0) or 1), 0.2, 1).tolist()
        return {g.key: emphasis.get(g.key, 1.0) * f for g, f in zip(self.baseline.groups, factors, strict=True)}


def _importance(gaps: np.ndarray, widened: np.ndarray) -> np.ndarray:
    """A wide gap that grows wider costs next to nothing."""
    return np.where(widened, 1 / (1 + gaps), 1)


def _gaps(y: np.ndarray, chosen: np.ndarray, rule: Rule) -> np.ndarray:
    if rule == "sign":
        return np.where(chosen[:, None], y, -y)
    gaps = y - y[np.arange(len(y)), chosen][:, None]
    return gaps if rule == "argmin" else -gaps


def _from_gaps(gradient: np.ndarray, chosen: np.ndarray, rule: Rule) -> np.ndarray:
    if rule == "sign":
        return _gaps(gradient, chosen, rule)
    gradient[np.arange(len(chosen)), chosen] -= gradient.sum(axis=1)
    return gradient if rule == "argmin" else -gradient


def sample_damage(task: Task, body: Network, tail: Network | None, share: float, emphasis: Emphasis) -> Damage:
    """Draw many points, and keep mostly those that weigh much or lie near a boundary, weighted to keep the means.

    It aims for the default limits even where the user allows more.
    """
    rng, count, behaviour = task.rng, affordable(body, 8 * ANCHORS, least=2048), task.behaviour
    behaviour = replace(behaviour, limits=behaviour.limits.at_least(default_limits(behaviour.domain)))
    domain, parts = task.sample_domain(count)
    inside = sample_regions([target.region for target in task.targets], count // 32, rng)
    x = np.concatenate([domain, inside]).astype(body.working_type)
    y = evaluate(body, x)
    final = tail(y) if tail else y
    finite, safe = np.isfinite(y).all(axis=1), task.was_safe(x, final)
    parts = np.where(safe, np.append(parts, np.full(len(inside), -1)), -1)
    floor = np.repeat([0.01 / max(1, len(domain)), INSIDE_WEIGHT / len(inside)], [len(domain), len(inside)])
    floor[len(domain) :] *= np.where(safe[len(domain) :], 1, 0.01)
    x, y, final, parts, floor = (array[finite] for array in (x, y, final, parts, floor))

    baseline = Baseline(behaviour, final, parts, LEAST_CLASS // 2)
    weights, stiffness = _weights(baseline, behaviour.rules, emphasis, floor)
    if tail and behaviour.reading.values:
        stiffness = _through(tail, y, stiffness, rng)
    size, on_values = float(np.sqrt(np.median((y * y).mean(axis=1)))) or 1.0, stiffness @ y.var(axis=0)
    chance = on_values / (on_values.sum() or 1) + floor
    if behaviour.rules:
        stiffness += weights.mean(axis=1, keepdims=True) / (size**2 + (y * y).mean(axis=1, keepdims=True))

    leads = [lead(y, rule) for rule in behaviour.rules]
    scales = tuple(max(float(np.quantile(g[g > 0], share)) if g.any() else size, 1e-5 * size) for g in leads)
    for weight, gap, scale in zip(weights.T, leads, scales, strict=True):
        closeness = weight / (gap + scale)
        chance += (weight + 2 * closeness / closeness.sum() * weight.sum()) / weights.sum()
    chance = np.minimum(1, chance * ANCHORS / chance.sum()) if len(x) > ANCHORS else np.ones(len(x))
    kept = rng.permutation(np.flatnonzero(rng.random(len(x)) < chance))
    factors = len(kept) / chance[kept, None] / (weights.sum() + on_values.sum() or 1)
    stiffness, weights = ((factors * array[kept]).astype(y.dtype) for array in (stiffness, weights))
    baseline = Baseline(behaviour, final[kept], parts[kept], LEAST_CLASS // 2, 1 / chance[kept])
    return Damage(x[kept], y[kept], stiffness, weights, behaviour.rules, scales, baseline, tail)


def _weights(
    baseline: Baseline, rules: tuple[Rule, ...], emphasis: Emphasis, floor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On each point's decisions [points, rules], and on its squared changes [points, outputs]."""
    on_decisions, on_values = np.zeros((len(floor), len(rules))), np.zeros(baseline.y.shape)
    flat = 1e-4 * baseline.y.var(axis=0, dtype=float)  # a part where an output is constant must not outweigh all else
    for group in baseline.groups:
        weight = emphasis.get(group.key, 1.0) / len(group.points)
        if group.rule:
            weight *= 1 if group.index is None else CLASS_WEIGHT
            on_decisions[group.points, rules.index(group.rule)] += weight / max(group.allowed, 1e-4)
        else:
            on_values[group.points, group.index] += weight / max(group.allowed, 1e-4) ** 2 / max(group.variance, flat[group.index])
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
