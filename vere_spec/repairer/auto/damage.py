"""A smooth stand-in for the gate's figures, on sample points that crowd round the decision boundaries."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.metrics.reading import Rule, decide, lead

ANCHORS = 8192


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

    def __getitem__(self, chosen: np.ndarray) -> Damage:
        x, outputs, stiffness, weights = (each[chosen] for each in (self.x, self.outputs, self.stiffness, self.weights))
        return Damage(x, outputs, stiffness, weights, self.rules, self.scales)

    def thinned(self, rng: np.random.Generator) -> Damage:
        """About `ANCHORS` of the points: mostly those that weigh much or lie near a boundary, weighted to match."""
        if len(self.x) <= ANCHORS:
            return self[rng.permutation(len(self.x))]
        chance = self.stiffness @ variances(self.outputs)
        chance /= chance.sum() or 1
        for rule, weight, scale in zip(self.rules, self.weights.T, self.scales, strict=True):
            closeness = weight / (lead(self.outputs, rule) + scale)
            chance += 2 * closeness / (closeness.sum() or 1) / len(self.rules)
        chance = np.minimum(1, chance * ANCHORS / chance.sum())
        chosen = rng.permutation(np.flatnonzero(rng.random(len(chance)) < chance))
        kept, factors = self[chosen], (len(chosen) / len(chance) / chance[chosen, None]).astype(self.outputs.dtype)
        return Damage(kept.x, kept.outputs, factors * kept.stiffness, factors * kept.weights, self.rules, self.scales)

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

    def cost_along(self, push: np.ndarray) -> np.ndarray:
        """[anchors]: about what it costs, by the square of its length, to move the outputs in this direction."""
        costs = self.stiffness @ (push * push)
        for rule, weight, scale in zip(self.rules, self.weights.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            closing = np.maximum(-_gaps(np.broadcast_to(push, self.outputs.shape), chosen, rule), 0)
            costs += weight * np.square(closing / (_gaps(self.outputs, chosen, rule) + 10 * scale)).sum(axis=1)
        return costs


def variances(y: np.ndarray) -> np.ndarray:
    """[outputs]. One that hardly varies counts by its size, and one that is always zero as 1."""
    found = y.var(axis=0, dtype=float) + 1e-8 * np.square(y, dtype=float).mean(axis=0)
    return np.where(found > 0, found, 1.0)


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
