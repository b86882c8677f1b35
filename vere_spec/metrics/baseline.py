"""The original model's outputs on a sample, split into groups of points that each have their own limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.confidence import lower_bound
from vere_spec.metrics.reading import Rule

LEAST_CLASS, COMMON_CLASS = 10, 100
"""A class with fewer sampled points than the first is not measured. One with fewer than the second is rare: it fails
only if it misses its limit with confidence."""
FLAT = 1e-5
"""A floor on an output's standard deviation, relative to its size, so that rounding does not count as a change."""

GroupKey = tuple[int, Rule | None, int | None]


@dataclass(frozen=True, eq=False)
class Group:
    """Points in one part of the domain, with a limit on all decisions, on one class, or (if no rule) on an output."""

    part: int
    rule: Rule | None
    index: int | None
    """The class or the output."""
    points: np.ndarray
    allowed: float
    """The share of its decisions that may change, or the largest deviation."""
    variance: float = 1.0

    @property
    def key(self) -> GroupKey:
        return self.part, self.rule, self.index

    @property
    def is_rare(self) -> bool:
        return bool(self.rule) and self.index is not None and len(self.points) < COMMON_CLASS

    def figure(self, mean_loss: float) -> float:
        """The mean of `Baseline.losses`, converted to the unit of `allowed`."""
        return mean_loss if self.rule else mean_loss**0.5


class Baseline:
    """`y` [points, outputs] is the original's. `parts` [points] has each point's part, or -1 if it may change."""

    def __init__(self, behaviour: Behaviour, y: np.ndarray, parts: np.ndarray, least: int = LEAST_CLASS) -> None:
        self.behaviour, self.y = behaviour, y
        self._decisions = {rule: behaviour.decide(y, rule) for rule in behaviour.rules}
        parts = np.where(np.isfinite(y).all(axis=1), parts, -1)
        members = {part: np.flatnonzero(parts == part) for part in np.unique(parts[parts >= 0]).tolist()}
        self.groups = [group for part, points in members.items() for group in self._groups(part, points, least)]

    def _groups(self, part: int, points: np.ndarray, least: int) -> Iterator[Group]:
        limits = self.behaviour.limits
        if not self.behaviour.domain.has_classes(part):
            least = len(points) + 1
        for rule, decisions in self._decisions.items():
            yield Group(part, rule, None, points, 1 - limits.agreement / 100)
            for index in np.flatnonzero(np.bincount(decisions[points]) >= least).tolist():
                yield Group(part, rule, index, points[decisions[points] == index], 1 - limits.class_agreement / 100)
        if self.behaviour.reading.values:  # an output that is constant but for a few points counts as constant
            for index, y in enumerate(self.y[points].T.astype(float)):
                usual = y == np.median(y)
                own = usual if len(y) - usual.sum() < min(LEAST_CLASS, len(y) / 100) else np.ones_like(usual)
                variance = max(y[own].var(), (FLAT * np.abs(y[own]).mean() + 1e-15) ** 2)
                yield Group(part, None, index, points[own], limits.deviation, float(variance))

    def losses(self, after: np.ndarray) -> Iterator[np.ndarray]:
        """For each point of each group: whether the decision changed, or the squared change over the variance."""
        broken = ~np.isfinite(after).all(axis=1)
        changed = {rule: (self.behaviour.decide(after, rule) != old) | broken for rule, old in self._decisions.items()}
        for group in self.groups:
            if group.rule:
                yield changed[group.rule][group.points]
            else:
                with np.errstate(all="ignore"):
                    change = after[group.points, group.index].astype(float) - self.y[group.points, group.index]
                    losses = np.where(np.isnan(change), np.inf, change * change / group.variance)
                yield losses

    def used(self, after: np.ndarray) -> np.ndarray:
        """[groups]: the share of its allowance that each has used."""
        used = []
        for group, losses in zip(self.groups, self.losses(after), strict=True):
            figure = lower_bound(losses) if group.is_rare else group.figure(float(losses.mean()))
            used.append(figure / max(group.allowed, 1e-9))
        return np.array(used)
