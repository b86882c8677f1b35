"""The distillation loss: a smooth measure of how far a network has moved from the original, weighted as the gate is."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.metrics.reading import Rule, decide, lead
from vere_spec.repairer.layer import Layer

POINTS = 8192


@dataclass(frozen=True)
class Distillation:
    """A pseudo-Huber loss on the change in each output's log-scaled gap to the chosen one, which is steep near a
    decision boundary, plus each output's squared change."""

    x: np.ndarray  # [points, inputs]
    outputs: np.ndarray  # [points, outputs] of the original's body
    on_values: np.ndarray  # [points, outputs]: weights
    on_gaps: np.ndarray  # [points, rules]: weights
    rules: tuple[Rule, ...]
    scales: tuple[float, ...]
    """For each rule, the gap below which all gaps count alike."""

    def __getitem__(self, chosen: np.ndarray | slice) -> Distillation:
        arrays = self.x[chosen], self.outputs[chosen], self.on_values[chosen], self.on_gaps[chosen]
        return Distillation(*arrays, self.rules, self.scales)

    def batch(self, count: int, rng: np.random.Generator) -> Distillation:
        return self[rng.permutation(len(self.x))[:count]]

    def at_cut(self, layer: Layer) -> Distillation:
        """The same loss for `layer.top.network`."""
        return replace(self, x=layer.at_cut(self.x))

    def thinned(self, rng: np.random.Generator, y: np.ndarray | None = None) -> Distillation:
        """An importance sample of about `POINTS`: mostly those that weigh much or lie near a decision boundary.

        Given a changed network's outputs `y`, half are chosen by the size of their gradient.
        """
        if len(self.x) <= POINTS:
            return self.batch(POINTS, rng)
        chance = self.on_values @ variances(self.outputs)
        chance /= chance.sum() or 1
        for rule, weight, scale in zip(self.rules, self.on_gaps.T, self.scales, strict=True):
            closeness = weight / (lead(self.outputs, rule) + scale)
            chance += 2 * closeness / (closeness.sum() or 1) / len(self.rules)
        if y is not None:
            sizes = np.nan_to_num(np.abs(self(y)[1]) @ np.sqrt(variances(self.outputs)), posinf=0)
            chance += sizes * chance.sum() / (sizes.sum() or 1)
        chance = np.minimum(1, chance * POINTS / chance.sum())
        chosen = rng.permutation(np.flatnonzero(rng.random(len(chance)) < chance))
        kept, factors = self[chosen], (len(chosen) / len(chance) / chance[chosen, None]).astype(self.outputs.dtype)
        return replace(kept, on_values=factors * kept.on_values, on_gaps=factors * kept.on_gaps)

    def __call__(self, y: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss when the outputs become `y`, and its gradient."""
        gradient = self.on_values * (y - self.outputs)
        total = 0.5 * float(np.vdot(gradient, y - self.outputs))
        for rule, weight, scale in zip(self.rules, self.on_gaps.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            old, new = (_gaps(values, chosen, rule) / scale for values in (self.outputs, y))
            change = np.arcsinh(new) - np.arcsinh(old)
            weights = weight[:, None] * np.where(change > 0, 1 / (1 + old), 1)  # a wide gap may grow at little cost
            knee = np.sqrt(1 + change * change)
            total += float(np.vdot(weights, knee - 1))
            gradient += _from_gaps(weights * change / (knee * scale * np.sqrt(1 + new * new)), chosen, rule)
        return total / len(y), gradient / len(y)

    def probes(self, rng: np.random.Generator) -> np.ndarray:
        """[points, outputs]: random vectors whose outer products sum, on average, to the loss's curvature."""

        def signs() -> np.ndarray:
            return rng.choice(np.array([-1, 1], self.outputs.dtype), self.outputs.shape)

        probes = np.sqrt(self.on_values) * signs()
        for rule, weight, scale in zip(self.rules, self.on_gaps.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            gaps = _gaps(self.outputs, chosen, rule) / scale
            curvature = weight[:, None] / (1 + gaps * gaps)
            probes += _from_gaps(np.sqrt(curvature) / scale * signs(), chosen, rule)
        return probes / len(probes) ** 0.5

    def cost_along(self, push: np.ndarray) -> np.ndarray:
        """[points]: about what it costs, by the square of its length, to move the outputs in this direction."""
        costs = self.on_values @ (push * push)
        for rule, weight, scale in zip(self.rules, self.on_gaps.T, self.scales, strict=True):
            chosen = decide(self.outputs, rule)
            closing = np.maximum(-_gaps(np.broadcast_to(push, self.outputs.shape), chosen, rule), 0)
            costs += weight * np.square(closing / (_gaps(self.outputs, chosen, rule) + 10 * scale)).sum(axis=1)
        return costs


def variances(y: np.ndarray) -> np.ndarray:
    """[outputs]. One that hardly varies counts by its size, and one that is always zero as 1."""
    found = y.var(axis=0, dtype=float) + 1e-8 * np.square(y, dtype=float).mean(axis=0)
    return np.where(found > 0, found, 1.0)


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
