"""Attacks that know where two runs disagree: at the decision boundary, or a short step apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.search.pairs import Pair
from vere_spec.spec.sampling import pull_inside, sample

STEPS = (1, 1 / 4, 1 / 32, 1 / 512)
"""The distances between the runs at which `rises` and `falls` are attacked, as shares of the input's range."""
HALVINGS = 30
"""Of a line across the decision boundary. That leaves neighbouring float32 numbers."""


@dataclass(frozen=True)
class PairFalsifier(Falsifier):
    pair: Pair = field(kw_only=True)

    def attack(self, effort: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        found = []
        for x, margins in self._attacks(effort):
            found.append((x, margins))
            if self._done(margins):
                break
        return np.vstack([x for x, _ in found]), np.concatenate([margins for _, margins in found])

    def _attacks(self, effort: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        relation = self.pair.relation
        if relation.is_monotone and len(relation.varied) == 1 and isinstance(self.function, Network):
            for distance in self.pair.distances(self.region, np.array(STEPS)):
                network, region = self.pair.stepping(self.function, self.region, distance)
                x, margins = Falsifier(network, region, self.rng, self.budget, self.goal).attack(effort / 2)
                x = pull_inside(self.region, self.pair.at_distance(x[np.argsort(margins)[:64]], distance))
                yield x, self.margins(x)
        yield super().attack(effort)
        if relation.decision and len(x := self._at_boundary(effort)):
            yield x, self.margins(x)

    def _decisions(self, x: np.ndarray) -> np.ndarray:
        """[points]: the first run's."""
        y, rule = np.split(self._outputs(x), 2, axis=1)[0], self.pair.relation.decision
        if rule == "sign":
            return np.asarray(y[:, 0] > self.pair.first.sign_threshold)
        return y.argmax(axis=1) if rule == "argmax" else y.argmin(axis=1)

    def _at_boundary(self, effort: float) -> np.ndarray:
        """Points on both sides of the first run's boundary. The second run can agree with it on one side at most.

        Whole inputs leave a gap between the sides, which a second bisection closes with the finest inputs alone.
        """
        count, region = affordable(self.function, int(256 * effort) + 16), self.region
        x = sample(region, 8 * count, self.rng, faces=True)
        x = np.vstack([x, self.descend(x[:16], np.arange(16) % len(region.condition.clauses), 16, 0.25)[0]])
        sides = self._bisected(x, x[self.rng.integers(len(x), size=len(x))], count)
        if not len(region.whole) or not len(sides):
            return sides
        values = np.where(np.isin(np.arange(x.shape[1]), region.whole), region.upper - region.lower, np.inf)
        values[np.setdiff1d(np.arange(x.shape[1]), region.free)] = 0
        far = np.where(values >= values.max() / 2, x[self.rng.integers(len(x), size=len(sides))], sides)
        return np.vstack([sides, self._bisected(sides, pull_inside(region, far), count)])

    def _bisected(self, near: np.ndarray, far: np.ndarray, count: int) -> np.ndarray:
        """Both ends of up to `count` of these lines, each shrunk round a change of decision."""
        decisions = self._decisions(near)
        crossing = np.flatnonzero(decisions != self._decisions(far))[:count]
        near, far, decisions = near[crossing], far[crossing], decisions[crossing]
        for _ in range(HALVINGS if len(crossing) else 0):
            if self.budget.spent:
                break
            middle = pull_inside(self.region, near + self.rng.uniform(0.45, 0.55, near.shape) * (far - near))
            is_near = (self._decisions(middle) == decisions)[:, None]
            near, far = np.where(is_near, middle, near), np.where(is_near, far, middle)
        return np.vstack([near, far])
