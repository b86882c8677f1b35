"""VeRe's rounds (the paper's Algorithms 1 and 3): localise, repair one neuron, and keep the best model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.repairer.vere.intervals import GoalRule
from vere_spec.repairer.vere.lines import bound, run
from vere_spec.repairer.vere.localise import cut_ranges, localise
from vere_spec.repairer.vere.mini import Coordinates, Goal, Lesson, train
from vere_spec.repairer.vere.score import Score
from vere_spec.repairer.vere.site import Patch, Site

INTERVALS = 8
"""The default number of intervals that a neuron's range is cut into."""
BATCH = 16
"""Faulty points that one round localises on."""
CANDIDATES = 6
"""The most significant neurons, which each get a mini-network. The round keeps the one that does best."""
FINER = 8
"""For those few neurons, each interval is cut into this many before one is chosen as the goal."""
LESSON = 384
"""A mini-network trains on up to this many faulty points, as many mended ones, and four times as many others."""
WORK = 6e8
"""Multiply-adds for one batch of bounds. Batches shrink where the layers behind the neurons are large."""
FAULTY = 0.75
"""The share of its margin under which a point counts as faulty."""
GROWTH = 1.5
"""What a point's weight in the loss is multiplied by for each round that it stays faulty."""
PRICE = 0.5
"""Doing all the damage allowed costs as much as leaving this share of the faulty points faulty."""
STRETCH = 4
"""The ranges are doubled, up to this factor, after a round that their ends kept from making headway."""
LEAST_SHARE = 0.1
"""However few points are still faulty, they weigh as much as this share of all that ever were."""


@dataclass(frozen=True, eq=False)
class Demand:
    """Points whose score must be positive, and should reach `margin`."""

    x: np.ndarray
    score: Score
    margin: float
    suspect: bool = False
    """Whether even those that are right may be so for a wrong reason. If not, they are kept as they are."""


@dataclass(frozen=True, eq=False)
class Keep:
    """Points where the model should behave as before."""

    x: np.ndarray
    care: np.ndarray
    """[points]: what a change at each costs, beside 1 at a demanded point."""
    damage: Callable[[np.ndarray], float]
    """From the outputs at `x`: 0 if nothing is lost, and 1 at the most that may be lost."""


def closeness(gaps: np.ndarray) -> np.ndarray:
    """[points], 1 on average: larger where a decision hangs on a smaller gap."""
    inverse = 1 / (np.abs(gaps) + np.quantile(np.abs(gaps), 0.2) + 1e-3 * np.abs(gaps).mean() + 1e-30)
    return inverse / inverse.mean()


class State(NamedTuple):
    patches: dict[int, Patch]
    sums: np.ndarray  # [points, size of the next layer]
    faulty: np.ndarray  # the rows that are well short of their margin
    wrong: int  # how many have no positive score
    deficit: float  # the sum of what the faulty rows lack, in margins
    damage: float

    def left_of(self, earlier: State) -> float:
        """The share of the earlier faults that is left, by number and by size alike."""
        return (len(self.faulty) / len(earlier.faulty) + self.deficit / (earlier.deficit + 1e-30)) / 2


class Repaired(NamedTuple):
    network: Network
    neurons: dict[int, float]
    """Each changed neuron's significance when it was first chosen."""


class Engine:
    """Holds the layer's inputs and values at the kept points, then at each demand's: the layers in front run once.

    Alpha and beta count as part of a neuron's value until the end, so the layers behind never change meanwhile.
    """

    def __init__(self, site: Site, keep: Keep, rule: GoalRule, intervals: int, rng: np.random.Generator) -> None:
        self._site, self._keep, self._rule, self._intervals, self._rng = site, keep, rule, intervals, rng
        self._demands: list[Demand] = []
        self._starts = [len(keep.x)]
        self._inputs, self._values = site.inputs(keep.x), site.values(keep.x)
        self._original_sums = site.stages[0][0].forward(self._values)
        self._urgency = np.zeros(len(keep.x))  # a point's weight in the loss; zero if it was never faulty or suspect
        self._freshness = np.ones(self._values.shape[1])  # under 1 for neurons that have lately been of little use
        self._significance: dict[int, float] = {}
        self._stretch = 1.0
        self._basis: Coordinates | None = None
        self.state = State({}, self._original_sums, np.zeros(0, int), 0, 0.0, 0.0)

    def add(self, demands: Sequence[Demand]) -> None:
        site, x = self._site, np.concatenate([demand.x for demand in demands])
        inputs, values = site.inputs(x), site.values(x)
        self._original_sums = np.vstack([self._original_sums, site.stages[0][0].forward(values)])
        if patches := self.state.patches:
            values[:, list(patches)] = site.response(list(patches.values()), inputs).values.T
        self._inputs, self._values = np.vstack([self._inputs, inputs]), np.vstack([self._values, values])
        self._urgency = np.concatenate([self._urgency, *(np.full(len(d.x), float(d.suspect)) for d in demands)])
        self._demands += demands
        self._starts += (self._starts[-1] + np.cumsum([len(demand.x) for demand in demands])).tolist()
        self.state = self._judge(patches, np.vstack([self.state.sums, site.stages[0][0].forward(values)]))

    def run(self, rounds: int, budget: Budget, price: float = 0.0) -> Repaired:
        """The best model of these rounds, which end once no point is faulty. None exceeds the damage allowed.

        The best has the smallest share of its faulty points left wrong, plus `price` times its damage.
        """
        best, start = self.state, len(self.state.faulty)
        for _ in range(rounds):
            if not len(self.state.faulty) or budget.spent:
                break
            budget.report(
                f"Repairing neurons: {len(self.state.faulty):,} samples left",
                max(0, 1 - len(self.state.faulty) / start),
            )
            with np.errstate(all="ignore"):
                self._round()
            best = min(best, self.state, key=lambda state: (state.wrong / start + price * state.damage, state.deficit))
        neurons = {neuron: self._significance[neuron] for neuron in best.patches}
        return Repaired(self._site.patched(best.patches.values()), neurons)

    def _round(self) -> None:
        old, faulty, sizes = self.state, self._rng.permutation(self.state.faulty), self._sizes()
        significance = self._localise(faulty, sizes)
        ranked = np.argsort(-(significance + 1e-3) * self._freshness, kind="stable")
        neurons = ranked[sizes[ranked] > 0][:CANDIDATES]
        if not len(neurons):
            return
        urgency = self._urgency.copy()
        urgency[faulty] = np.maximum(1, GROWTH * urgency[faulty])
        patches, cramped = self._synthesise(neurons, sizes[neurons], faulty, urgency)
        values = self._site.response(patches, self._inputs).values

        def cost(trial: tuple[State, int]) -> tuple[bool, float]:
            return not trial[0].damage <= 1, trial[0].left_of(old) + PRICE * trial[0].damage

        new, chosen = min(((self._try(patch, values[i]), i) for i, patch in enumerate(patches)), key=cost)
        self._freshness **= 0.9
        if cramped and new.deficit > 0.9 * old.deficit and len(new.faulty) > 0.9 * len(faulty):
            self._stretch = min(2 * self._stretch, STRETCH)
        if not new.damage <= 1 or new.left_of(old) > 0.7:
            self._freshness[neurons] /= 2
        if new.damage <= 1:
            neuron = patches[chosen].neuron
            self.state, self._urgency, self._values[:, neuron] = new, urgency, values[chosen]
            self._significance.setdefault(neuron, float(significance[neuron]))

    def _sizes(self) -> np.ndarray:
        """[neurons]: each one's largest size at the demanded points; if all are dead there, at the kept ones."""
        sizes = np.abs(self._values[self._starts[0] :]).max(axis=0)
        return sizes if sizes.any() else np.abs(self._values).max(axis=0)

    def _judge(self, patches: dict[int, Patch], sums: np.ndarray) -> State:
        kept, *parts = np.split(run(self._site.stages, sums), self._starts[:-1])
        shares = np.concatenate([d.score(y) / d.margin for d, y in zip(self._demands, parts, strict=True)])
        faulty, wrong = self._starts[0] + np.flatnonzero(~(shares > FAULTY)), int((~(shares > 0)).sum())
        deficit = float(np.maximum(FAULTY - shares, 0).sum())
        return State(patches, sums, faulty, wrong, deficit, self._keep.damage(kept) if len(kept) else 0.0)

    def _try(self, patch: Patch, values: np.ndarray) -> State:
        moves = np.outer(values - self._values[:, patch.neuron], self._site.stages[0][0].weight[:, patch.neuron])
        return self._judge({**self.state.patches, patch.neuron: patch}, self.state.sums + moves)

    def _by_demand(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Score, float]]:
        """The values, score and margin of sorted `rows`, one demand at a time."""
        groups = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        for demand, start, own in zip(self._demands, self._starts, groups, strict=False):
            if len(own):
                yield self._values[own], demand.score.take(own - start), demand.margin

    def _affordable(self, wanted: int, least: int, intervals: int) -> int:
        """How many points to bound, with this many intervals each."""
        work = sum(dense.weight.size + 100 * dense.weight.shape[1] for dense, _ in self._site.stages[1:]) + 1
        return int(np.clip(WORK / (work * intervals), least, wanted))

    def _localise(self, faulty: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        edges = cut_ranges(sizes, self._intervals)
        rows = np.sort(faulty[: self._affordable(BATCH, 2, edges.size)])
        parts = [len(v) * localise(self._site.stages, v, score, edges) for v, score, _ in self._by_demand(rows)]
        return np.sum(parts, axis=0) / len(rows)

    def _synthesise(
        self, neurons: np.ndarray, sizes: np.ndarray, faulty: np.ndarray, urgency: np.ndarray
    ) -> tuple[list[Patch], bool]:
        """Points that are or were faulty go to their target intervals (L_m), and the others stay as they were (L_c).

        Also says whether most of those intervals lie at the very end of a neuron's range.
        """
        edges = cut_ranges(self._stretch * sizes, FINER * self._intervals)
        count = self._affordable(LESSON, LESSON // 6, 2 * edges.size)
        mended = self._rng.permutation(np.setdiff1d(np.flatnonzero(urgency), faulty, assume_unique=True))
        right = self._rng.permutation(np.flatnonzero(urgency == 0))[: 4 * LESSON]
        shares = np.zeros(len(urgency))
        for group in (faulty, mended):
            shares[group[:count]] = urgency[group[:count]] * max(1, len(group) / count) / (len(faulty) + len(mended))
        shares[faulty] *= max(1, LEAST_SHARE * (len(faulty) + len(mended)) / len(faulty))
        moved = np.flatnonzero(shares)
        shares[right] = np.append(self._keep.care, np.ones(len(urgency) - self._starts[0]))[right] / max(1, len(right))
        goals = [
            self._rule(bound(self._site.stages, values, score, neurons, edges), edges, values[:, neurons], margin)
            for values, score, margin in self._by_demand(moved)
        ]
        stay, rows = self._restoring_values(right, neurons), np.append(moved, right)
        lesson = Lesson(self._inputs[rows], Goal(*np.concatenate([*goals, (stay, stay)], axis=2)), shares[rows])
        self._basis = self._basis or Coordinates.of(self._inputs, self._site.layer.bias_slot is not None, self._rng)
        starts = [self.state.patches.get(neuron) or self._site.unpatched(neuron) for neuron in neurons.tolist()]
        cramped = (np.abs(lesson.goal.lower[:, : len(moved)]) >= edges[:, -1:]).mean() > 0.5
        return train(self._site, starts, sizes, lesson, self._basis), bool(cramped)

    def _restoring_values(self, rows: np.ndarray, neurons: np.ndarray) -> np.ndarray:
        """[neurons, rows]: the value of each that brings the next layer nearest to what it was in the original."""
        columns = self._site.stages[0][0].weight[:, neurons]
        lost = (self._original_sums[rows] - self.state.sums[rows]) @ columns
        return (self._values[np.ix_(rows, neurons)] + lost / (np.square(columns).sum(axis=0) + 1e-30)).T
