"""A smooth stand-in for lost agreement, on sample points that crowd round the decision boundaries."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.checker.behaviour import Rule, decide
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.task import Task
from vere_spec.spec.sampling import sample_regions
from vere_spec.verifier.falsifier import affordable

ANCHORS = 8192
LOCAL_WEIGHT = 0.01
"""With no decision: the weight of the change relative to the point's own outputs, beside 1 for the overall one."""
INSIDE_WEIGHT = 0.01
"""The weight of the regions' safe points, beside 1 for the domain."""


@dataclass(frozen=True)
class Damage:
    """The loss is the change in each output's log-scaled gap to the chosen one, so it is steep where gaps are small."""

    x: np.ndarray  # [anchors, inputs]
    outputs: np.ndarray  # [anchors, outputs] of the original
    weights: np.ndarray  # [anchors] with mean 1
    rules: tuple[Rule, ...]
    rule_weights: tuple[float, ...]
    scales: tuple[float, ...]
    """For each rule, the gap below which all gaps count alike."""
    size: float
    """The outputs' typical size."""
    mean_square: float

    def __getitem__(self, chosen: np.ndarray) -> Damage:
        return replace(self, x=self.x[chosen], outputs=self.outputs[chosen], weights=self.weights[chosen])

    def _stiffness(self) -> np.ndarray:
        """[anchors, 1]: each output's change counts relative to the outputs' size, there and over all."""
        local = 1 / (self.size**2 + (self.outputs**2).mean(axis=1, keepdims=True))
        return local if self.rules else LOCAL_WEIGHT * local + 1 / (self.mean_square * self.outputs.shape[1])

    def only(self, rule: Rule) -> Damage:
        """With next to no weight on the other rule."""
        return replace(self, rule_weights=tuple(1.0 if other == rule else 0.02 for other in self.rules))

    def loss(self, y: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss when the outputs become `y`, and its gradient."""
        gradient = self._stiffness() * (y - self.outputs)
        losses = 0.5 * gradient * (y - self.outputs)
        for rule, weight, scale in zip(self.rules, self.rule_weights, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            old, new = (_gaps(values, chosen, rule) / scale for values in (self.outputs, y))
            change = np.arcsinh(new) - np.arcsinh(old)
            weights = weight * _importance(old, change > 0)
            knee = np.sqrt(1 + change * change)
            losses += weights * (knee - 1)
            gradient += _from_gaps(weights * change / (knee * scale * np.sqrt(1 + new * new)), chosen, rule)
        return float(self.weights @ losses.sum(axis=1)) / len(y), gradient * (self.weights[:, None] / len(y))

    def probes(self, rng: np.random.Generator) -> np.ndarray:
        """[anchors, outputs]: random vectors whose outer products sum, on average, to the loss's curvature."""

        def signs() -> np.ndarray:
            return rng.choice(np.array([-1, 1], self.outputs.dtype), self.outputs.shape)

        probes = np.sqrt(self._stiffness()) * signs()
        for rule, weight, scale in zip(self.rules, self.rule_weights, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            gaps = _gaps(self.outputs, chosen, rule) / scale
            curvature = weight / (1 + gaps * gaps)
            probes += _from_gaps(np.sqrt(curvature) / scale * signs(), chosen, rule)
        return probes * np.sqrt(self.weights[:, None] / len(probes))

    def lost(self, y: np.ndarray) -> float:
        """The share of decisions that `y` changes, by the rule that fares best; with no rule, the relative change."""
        if not self.rules:
            return float(np.sqrt(self.weights @ ((y - self.outputs) ** 2).mean(axis=1) / len(y) / self.mean_square))
        rules = (rule for rule, weight in zip(self.rules, self.rule_weights, strict=True) if weight == 1)
        return min(float(self.weights @ (decide(y, r) != decide(self.outputs, r))) / len(y) for r in rules)


def _importance(gaps: np.ndarray, widened: np.ndarray) -> np.ndarray:
    """A wide gap that grows wider costs next to nothing."""
    return np.where(widened, 1 / (1 + gaps), 1)


def _gaps(y: np.ndarray, chosen: np.ndarray, rule: Rule) -> np.ndarray:
    gaps = y - y[np.arange(len(y)), chosen][:, None]
    return gaps if rule == "argmin" else -gaps


def _from_gaps(gradient: np.ndarray, chosen: np.ndarray, rule: Rule) -> np.ndarray:
    gradient[np.arange(len(chosen)), chosen] -= gradient.sum(axis=1)
    return gradient if rule == "argmin" else -gradient


def _lead(y: np.ndarray, rule: Rule) -> np.ndarray:
    """[points]: the gap from the chosen output to the runner-up."""
    ordered = np.sort(y if rule == "argmin" else -y, axis=1)
    return ordered[:, 1] - ordered[:, 0]


def sample_damage(task: Task, body: Network, share: float) -> Damage:
    """Draw many points, and keep mostly those near a boundary, weighted so that the mean stays the domain's."""
    rng, count = task.rng, affordable(body, 8 * ANCHORS, least=2048)
    domain = task.behaviour.domain.for_repair(count, rng)
    inside = sample_regions([target.region for target in task.targets], count // 32, rng)
    x = np.concatenate([domain, inside]).astype(body.working_type)
    y = evaluate(body, x)
    weights = np.repeat([1 / max(1, len(domain)), INSIDE_WEIGHT / len(inside)], [len(domain), len(inside)])
    final = y if body is task.network else evaluate(task.network, x)
    for target in task.targets:
        if target.violated:
            near = np.flatnonzero(target.region.contains(x))
            weights[near[target.region.condition.margin(x[near], final[near]) <= 0]] *= 0.01
    finite = np.isfinite(y).all(axis=1)
    x, y, weights = x[finite], y[finite], weights[finite] / weights[finite].sum()

    rules, size = task.behaviour.rules, float(np.sqrt(np.median((y * y).mean(axis=1)))) or 1.0
    leads = [_lead(y, rule) for rule in rules]
    scales = tuple(
        max(float(np.quantile(lead[lead > 0], share)) if lead.any() else size, 1e-5 * size) for lead in leads
    )
    chance = weights.copy()
    for lead, scale in zip(leads, scales, strict=True):
        closeness = weights / (lead + scale)
        chance += 2 * closeness / closeness.sum() / len(rules)
    chance = np.minimum(1, chance * ANCHORS / chance.sum()) if len(x) > ANCHORS else np.ones(len(x))
    kept = rng.permutation(np.flatnonzero(rng.random(len(x)) < chance))
    weights = weights[kept] / chance[kept]
    mean_square = float(weights @ (y[kept].astype(float) ** 2).mean(axis=1) / weights.sum()) or 1.0
    return Damage(
        x[kept],
        y[kept],
        (weights / weights.mean()).astype(y.dtype),
        rules,
        (1.0,) * len(rules),
        scales,
        size,
        mean_square,
    )
