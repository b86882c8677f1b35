"""The original's behaviour at some points, as the groups of them that each have a limit of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.confidence import lower_bound
from vere_spec.metrics.guess import Guess
from vere_spec.metrics.reading import Rule

LEAST_CLASS, COMMON_CLASS = 10, 100
"""Of points that are drawn, a class with fewer than the first is not measured. One with fewer than the second is too
rare to be shown to keep its limit, and fails if it is shown to miss it."""
FLAT = 1e-5
"""The least spread of an output, as a share of the outputs' size, so that rounding is not taken for a change."""

GroupKey = tuple[int, Rule | None, int | None]


@dataclass(frozen=True, eq=False)
class Group:
    """In one part of the domain: all decisions of a rule, those of one class, or with no rule one output's values."""

    part: int
    rule: Rule | None
    index: int | None
    """The class or the output."""
    points: np.ndarray
    allowed: float
    """The share of its decisions that may change, or the deviation."""
    variance: float = 1.0

    @property
    def key(self) -> GroupKey:
        return self.part, self.rule, self.index

    @property
    def is_rare(self) -> bool:
        return bool(self.rule) and self.index is not None and len(self.points) < COMMON_CLASS

    def figure(self, mean_loss: float) -> float:
        """In the unit of `allowed`."""
        return mean_loss if self.rule else mean_loss**0.5


class Baseline:
    """`y` is the original's [points, outputs], and `parts` [points] their parts, or -1 for points that may change."""

    def __init__(self, behaviour: Behaviour, y: np.ndarray, parts: np.ndarray, least: int = LEAST_CLASS) -> None:
        self.behaviour, self.y = behaviour, y
        self._decisions = {rule: behaviour.decide(y, rule) for rule in behaviour.rules}
        parts = np.where(np.isfinite(y).all(axis=1), parts, -1)
        members = {part: np.flatnonzero(parts == part) for part in np.unique(parts[parts >= 0]).tolist()}
        self.groups = [group for part, points in members.items() for group in self._groups(part, points, least)]

    def _groups(self, part: int, points: np.ndarray, least: int) -> Iterator[Group]:
        limits, domain = self.behaviour.limits, self.behaviour.domain
        least = len(points) + 1 if isinstance(domain, Guess) and not domain.has_classes(part) else least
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
        """For each group, at each of its points: whether the decision changed, or the squared change in variances."""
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
