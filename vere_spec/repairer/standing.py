"""A repair's best candidate so far, for its progress and for a run that ends without a model. It steers nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.metrics.baseline import Baseline
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.search.falsifier import affordable

if TYPE_CHECKING:
    from vere_spec.repairer.task import Task

POINTS, FEWEST_POINTS = 2000, 64
COST_DIVISOR = 16
"""Every candidate is measured, so a large network gets this many times fewer points than other samples have."""


@dataclass(frozen=True)
class Best:
    """Its figures are estimates, on safe points that the method may have seen."""

    round: int
    proved: float | None
    """The percentage of the regions that its proof covered; None if no proof was begun."""
    agreement: float | None
    """The percentage of decisions kept; None if none are protected."""
    deviation: float | None
    """Of the worst output; None if the values are not protected."""
    samples: int

    def __str__(self) -> str:
        parts = ["unproved" if self.proved is None else f"{_floored(self.proved)} proved"]
        parts += [] if self.agreement is None else [f"{_floored(self.agreement)} of decisions kept"]
        parts += [] if self.deviation is None else [f"deviation {self.deviation:.2g}"]
        return ", ".join(parts)


class Standing:
    """The candidate that is proved furthest is the best, and of equal ones the latest."""

    def __init__(self) -> None:
        self.round = 0
        self.best: Best | None = None
        self._sample: tuple[np.ndarray, Baseline] | None = None

    def offer(self, task: Task, network: Network, proved: float | None = None) -> None:
        """`network` is a changed copy of the task's, and `proved` a percentage."""
        if self.best and self.best.proved is not None and (proved is None or proved < self.best.proved):
            return
        x, baseline = self._sample = self._sample or _drawn(task)
        losses = zip(baseline.groups, baseline.losses(evaluate(network, x)), strict=True)
        figures = [
            (group.rule, group.figure(float(each.mean())))
            for group, each in losses
            if not (group.rule and group.index is not None)
        ]
        agreement = min((100 - 100 * figure for rule, figure in figures if rule), default=None)
        deviation = max((figure for rule, figure in figures if not rule), default=None)
        self.best = Best(max(1, self.round), proved, agreement, deviation, len(x))
        task.budget.set_best(str(self.best))


def _drawn(task: Task) -> tuple[np.ndarray, Baseline]:
    """With a random stream of its own, so that the repair is the same with and without it."""
    count = affordable(task.network, COST_DIVISOR * POINTS, COST_DIVISOR * FEWEST_POINTS) // COST_DIVISOR
    x = np.concatenate([part.x for part in task.behaviour.domain.for_repair(count, np.random.default_rng(0))])
    y = evaluate(task.network, x)
    was_safe = task.was_safe(x, y)
    return x[was_safe], Baseline(task.behaviour, y[was_safe], np.zeros(was_safe.sum(), int))


def _floored(percent: float) -> str:
    return f"{math.floor(10 * percent) / 10:g}%"
