"""RSR, generalization, drawdown and agreement, each with its sample count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vere_spec.budget import Budget
from vere_spec.checker.behaviour import Behaviour, Rule, decide
from vere_spec.network.model import Model
from vere_spec.spec.property import Property
from vere_spec.spec.sampling import sample_regions
from vere_spec.verifier.collect import collect, fingerprints
from vere_spec.verifier.falsifier import affordable

DOMAIN_SAMPLES = 50_000
DRAWDOWN_SAMPLES = 5_000


@dataclass(frozen=True)
class Share:
    percent: float | None
    """None where there is no sample."""
    samples: int

    @classmethod
    def of(cls, hits: np.ndarray) -> Share:
        return cls(100 * float(hits.mean()) if len(hits) else None, len(hits))


@dataclass(frozen=True)
class Agreement:
    """How many decisions are unchanged."""

    rule: Rule
    overall: Share
    minority: Share
    """Where the original's decision is not its commonest one."""
    outside: Share
    """Outside the repaired regions. If they cover the domain: where the original was safe."""
    inside: Share


@dataclass(frozen=True)
class Drift:
    """What a repair changed on the domain."""

    domain: str
    agreements: tuple[Agreement, ...]
    deviation: float | None
    """The root mean square of the outputs' change over that of the outputs, on the same points as `outside`."""
    deviation_samples: int
    accuracy_before: Share | None = None
    accuracy_after: Share | None = None

    @property
    def best(self) -> Agreement | None:
        return max(self.agreements, key=lambda agreement: agreement.overall.percent or 0, default=None)

    def shortfall(self, behaviour: Behaviour) -> str:
        """Which limit is missed; empty if none."""
        kept = [a.outside.percent for a in self.agreements if a.outside.percent is not None]
        if kept and max(kept) < behaviour.min_agreement:
            limit = behaviour.min_agreement
            return f"agreement outside the repaired regions is {max(kept):.2f}%, under --min-agreement {limit:g}"
        if self.deviation is not None and not self.deviation <= behaviour.deviation_limit:
            limit = behaviour.deviation_limit
            return f"outputs deviate by {self.deviation:.3g} outside the regions, over --max-deviation {limit:g}"
        return ""


@dataclass(frozen=True)
class Safety:
    """What a repair changed inside the properties' regions."""

    rsr: Share
    generalization: Share
    drawdown: Share


def measure_drift(
    original: Model, repaired: Model, properties: Sequence[Property], behaviour: Behaviour, rng: np.random.Generator
) -> Drift:
    """`properties` are the repaired ones."""
    count = affordable(original.function, DOMAIN_SAMPLES, least=1000)
    x, labels = behaviour.domain.held_out(count, rng)
    inner = sample_regions([region for prop in properties for region in prop.regions], count // 10, rng)
    before, after, inner_before, inner_after = original(x), repaired(x), original(inner), repaired(inner)
    margins = np.min([prop.margin(x, before) for prop in properties], axis=0)
    outside = np.isposinf(margins) if np.isposinf(margins).mean() >= 0.01 else margins > 0

    agreements = []
    for rule in behaviour.rules:
        decisions = decide(before, rule)
        kept = (decisions == decide(after, rule)) & np.isfinite(after).all(axis=1)
        minority = decisions != np.bincount(decisions).argmax()
        inside = decide(inner_before, rule) == decide(inner_after, rule)
        agreements.append(Agreement(rule, *map(Share.of, (kept, kept[minority], kept[outside], inside))))
    outside &= np.isfinite(before).all(axis=1)
    change, size = (float(np.linalg.norm(y[outside].astype(float))) for y in (after - before, before))
    deviation = change / (size or before[outside].size ** 0.5) if outside.any() else None
    accuracies = _accuracies(before, after, labels, behaviour.rules)
    return Drift(behaviour.domain.description, tuple(agreements), deviation, int(outside.sum()), *accuracies)


def _accuracies(
    before: np.ndarray, after: np.ndarray, labels: np.ndarray | None, rules: tuple[Rule, ...]
) -> tuple[Share, ...]:
    if labels is None or not rules or labels.size != len(before):
        return ()
    rule = max(rules, key=lambda rule: (decide(before, rule) == labels.ravel()).sum())
    return tuple(Share.of(decide(y, rule) == labels.ravel()) for y in (before, after))


def measure_safety(
    original: Model,
    repaired: Model,
    properties: Sequence[Property],
    counterexamples: dict[Property, np.ndarray],
    count: int,
    rng: np.random.Generator,
    budget: Budget,
    witnesses: dict[Property, np.ndarray] | None = None,
) -> Safety:
    """`counterexamples` are the repair's own; `witnesses` only seed the search for fresh ones."""
    fixed, generalized, broken = [np.zeros(0, bool)], [np.zeros(0, bool)], []
    for prop, own in counterexamples.items():
        fixed.append(prop.margin(own, repaired(own)) > 0)
    for prop, known in {**(witnesses or {}), **counterexamples}.items():
        fresh = collect(original, prop, count, rng, budget, known[:64])
        fresh = fresh[~np.isin(fingerprints(fresh), fingerprints(counterexamples.get(prop, known[:0])))]
        generalized.append(prop.margin(fresh, repaired(fresh)) > 0)
    for prop in properties:
        x = sample_regions(prop.regions, affordable(original.function, DRAWDOWN_SAMPLES, least=200), rng)
        x = x[prop.margin(x, original(x)) > 0]
        broken.append(Share.of(~(prop.margin(x, repaired(x)) > 0)))
    percents = [share.percent for share in broken if share.percent is not None]
    drawdown = Share(float(np.mean(percents)) if percents else None, sum(share.samples for share in broken))
    return Safety(Share.of(np.concatenate(fixed)), Share.of(np.concatenate(generalized)), drawdown)
