"""VeRe (Ma et al., ICSE 2024; Algorithms 1 and 3): in each round, localise the fault and repair one neuron."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.operators import Activation
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.task import Neuron, Proposal
from vere_spec.repairer.vere.bounds import bound
from vere_spec.repairer.vere.hidden import HiddenLayer, MiniNetwork
from vere_spec.repairer.vere.intervals import IntervalRule
from vere_spec.repairer.vere.localise import cut_ranges, localise
from vere_spec.repairer.vere.mini import Whitening, train

INTERVALS = 8
"""The default number of intervals that a neuron's range is cut into."""
BATCH = 16
"""Faulty points that one round localises on."""
CANDIDATES = 6
"""The most significant neurons, which each get a mini-network. The round keeps the one that does best."""
FINER = 8
"""For those few neurons, each interval is cut into this many before one is chosen."""
TRAINING_POINTS = 384
"""A mini-network trains on up to this many faulty points, as many repaired ones, and four times as many others."""
WORK = 6e8
"""Multiply-adds for one batch of bounds. Batches shrink where the layers behind the neurons are large."""
RELAXATION_WORK = 100
"""Relaxing one neuron takes about as long as this many multiply-adds."""
FAULTY = 0.75
"""The share of its margin under which a point counts as faulty."""
GROWTH = 1.5
"""What a point's weight in the loss is multiplied by for each round that it stays faulty."""
DAMAGE_PRICE = 0.5
"""Doing all the damage allowed costs as much as leaving this share of the faulty points faulty."""
STRETCH = 4
"""The ranges are doubled, up to this factor, after a round with little progress that wanted values beyond them."""
LEAST_SHARE = 0.1
"""However few points are still faulty, they weigh as much as this share of all that ever were."""


@dataclass(frozen=True, eq=False)
class KeptPoints:
    """Points where the model should behave as before."""

    x: np.ndarray
    weights: np.ndarray
    """[points]: what a change at each costs, beside 1 at a demanded point."""
    damage: Callable[[np.ndarray], float]
    """From the outputs at `x`: 0 if nothing is lost, and 1 at the most that may be lost."""


def closeness(gaps: np.ndarray) -> np.ndarray:
    """[points], 1 on average: larger where a decision is won by a smaller gap."""
    inverse = 1 / (np.abs(gaps) + np.quantile(np.abs(gaps), 0.2) + 1e-3 * np.abs(gaps).mean() + 1e-30)
    return inverse / inverse.mean()


class State(NamedTuple):
    minis: dict[int, MiniNetwork]
    sums: np.ndarray  # [points, size of the next layer]
    faulty: np.ndarray  # the rows that are well short of their margin
    wrong: int  # how many have no positive score
    deficit: float  # the sum of what the faulty rows lack, in margins
    damage: float

    def left_of(self, earlier: State) -> float:
        """The share of the earlier faults that is left, by number and by size alike."""
        return (len(self.faulty) / len(earlier.faulty) + self.deficit / (earlier.deficit + 1e-30)) / 2


class Engine:
    """Its rows are the kept points, then the demands' points. The layers in front run once for each.

    Alpha and beta count as part of a neuron's value until the end, so the layers behind never change meanwhile.
    """

    def __init__(
        self, layer: HiddenLayer, kept: KeptPoints, rule: IntervalRule, intervals: int, rng: np.random.Generator
    ) -> None:
        self._layer, self._kept, self._rule, self._intervals, self._rng = layer, kept, rule, intervals, rng
        self._demands: list[Demands] = []
        self._starts = [len(kept.x)]
        self._inputs, self._values = layer.inputs(kept.x), layer.values(kept.x)
        self._original_sums = layer.next_layer.forward(self._values)
        self._weights = np.zeros(len(kept.x))  # in the loss; zero if a point was never faulty or suspect
        self._priority = np.ones(self._values.shape[1])  # under 1 for neurons that have lately been of little use
        self._significance: dict[int, float] = {}
        self._stretch = 1.0
        self._basis: Whitening | None = None
        self.state = State({}, self._original_sums, np.zeros(0, int), 0, 0.0, 0.0)

    def add(self, demands: Sequence[Demands], suspect: bool = False) -> None:
        """Each has one margin. `suspect` points may be right for a wrong reason, so they are moved even if right."""
        layer, x = self._layer, np.concatenate([demand.x for demand in demands])
        inputs, values = layer.inputs(x), layer.values(x)
        self._original_sums = np.vstack([self._original_sums, layer.next_layer.forward(values)])
        if minis := self.state.minis:
            values[:, list(minis)] = layer.response(list(minis.values()), inputs).values.T
        self._inputs, self._values = np.vstack([self._inputs, inputs]), np.vstack([self._values, values])
        self._weights = np.concatenate([self._weights, np.full(len(x), float(suspect))])
        self._demands += demands
        self._starts += (self._starts[-1] + np.cumsum([len(demand.x) for demand in demands])).tolist()
        self.state = self._judge(minis, np.vstack([self.state.sums, layer.next_layer.forward(values)]))

    def run(self, rounds: int, budget: Budget, price: float = 0.0) -> Proposal:
        """The best model of these rounds, which end once no point is faulty. None exceeds the damage allowed.

        The best has the smallest share of its faulty points left wrong, plus `price` times its damage.
        """
        best, start = self.state, len(self.state.faulty)
        for _ in range(rounds):
            if not len(self.state.faulty) or budget.spent:
                break
            left = len(self.state.faulty)
            budget.report(f"Repairing neurons: {left:,} samples left", max(0, 1 - left / start))
            with np.errstate(all="ignore"):
                self._round()
            best = min(best, self.state, key=lambda state: (state.wrong / start + price * state.damage, state.deficit))
        neurons = tuple(Neuron(self._layer.number, neuron, self._significance[neuron]) for neuron in best.minis)
        return Proposal(self._layer.folded(best.minis.values()), neurons)

    def _round(self) -> None:
        old, faulty, sizes = self.state, self._rng.permutation(self.state.faulty), self._sizes()
        significance = self._localise(faulty, sizes)
        ranked = np.argsort(-(significance + 1e-3) * self._priority, kind="stable")
        neurons = ranked[sizes[ranked] > 0][:CANDIDATES]
        if not len(neurons):
            return
        weights = self._weights.copy()
        weights[faulty] = np.maximum(1, GROWTH * weights[faulty])
        minis, at_edge = self._synthesise(neurons, sizes[neurons], faulty, weights)
        values = self._layer.response(minis, self._inputs).values
        trials = [self._try(mini, own) for mini, own in zip(minis, values, strict=True)]
        costs = [(not trial.damage <= 1, trial.left_of(old) + DAMAGE_PRICE * trial.damage) for trial in trials]
        chosen = costs.index(min(costs))
        new = trials[chosen]
        self._priority **= 0.9
        if at_edge and new.deficit > 0.9 * old.deficit and len(new.faulty) > 0.9 * len(faulty):
            self._stretch = min(2 * self._stretch, STRETCH)
        if not new.damage <= 1 or new.left_of(old) > 0.7:
            self._priority[neurons] /= 2
        if new.damage <= 1:
            neuron = minis[chosen].neuron
            self.state, self._weights, self._values[:, neuron] = new, weights, values[chosen]
            self._significance.setdefault(neuron, float(significance[neuron]))

    def _sizes(self) -> np.ndarray:
        """[neurons]: each one's largest size at the demanded points; if all are dead there, at the kept ones."""
        sizes = np.abs(self._values[self._starts[0] :]).max(axis=0)
        return sizes if sizes.any() else np.abs(self._values).max(axis=0)

    def _judge(self, minis: dict[int, MiniNetwork], sums: np.ndarray) -> State:
        kept, *parts = np.split(self._layer.outputs(sums), self._starts[:-1])
        shares = np.concatenate([d.scores(y) / d.margin[0] for d, y in zip(self._demands, parts, strict=True)])
        faulty, wrong = self._starts[0] + np.flatnonzero(~(shares > FAULTY)), int((~(shares > 0)).sum())
        deficit = float(np.maximum(FAULTY - shares, 0).sum())
        return State(minis, sums, faulty, wrong, deficit, self._kept.damage(kept) if len(kept) else 0.0)

    def _try(self, mini: MiniNetwork, values: np.ndarray) -> State:
        moves = np.outer(values - self._values[:, mini.neuron], self._layer.next_layer.weight[:, mini.neuron])
        return self._judge({**self.state.minis, mini.neuron: mini}, self.state.sums + moves)

    def _by_demand(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Demands]]:
        """The neurons' values and the demands at sorted `rows`, in the groups that they were added in."""
        groups = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        for demand, start, own in zip(self._demands, self._starts, groups, strict=False):
            if len(own):
                yield self._values[own], demand.at(own - start)

    def _affordable(self, wanted: int, least: int, intervals: int) -> int:
        """How many points to bound, with this many intervals each."""
        nodes = self._layer.network.nodes[self._layer.next_node + 1 :]
        neurons = sum(node.size for node in nodes if isinstance(node.operator, Activation))
        work = 1 + sum(node.operator.cost(node.size) for node in nodes) + RELAXATION_WORK * neurons
        return int(np.clip(WORK / (work * intervals), least, wanted))

    def _localise(self, faulty: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        edges = cut_ranges(sizes, self._intervals)
        rows = np.sort(faulty[: self._affordable(BATCH, 2, edges.size)])
        parts = [len(v) * localise(self._layer, v, own, edges) for v, own in self._by_demand(rows)]
        return np.sum(parts, axis=0) / len(rows)

    def _synthesise(
        self, neurons: np.ndarray, sizes: np.ndarray, faulty: np.ndarray, weights: np.ndarray
    ) -> tuple[list[MiniNetwork], bool]:
        """Points that are or were faulty go to their target intervals (L_m), and the others stay as they were (L_c).

        Also says whether most of those intervals lie at the very end of a neuron's range.
        """
        edges = cut_ranges(self._stretch * sizes, FINER * self._intervals)
        count = self._affordable(TRAINING_POINTS, TRAINING_POINTS // 6, 2 * edges.size)
        repaired = self._rng.permutation(np.setdiff1d(np.flatnonzero(weights), faulty, assume_unique=True))
        right = self._rng.permutation(np.flatnonzero(weights == 0))[: 4 * TRAINING_POINTS]
        shares = np.zeros(len(weights))
        for group in (faulty, repaired):
            shares[group[:count]] = weights[group[:count]] * max(1, len(group) / count) / (len(faulty) + len(repaired))
        shares[faulty] *= max(1, LEAST_SHARE * (len(faulty) + len(repaired)) / len(faulty))
        moved = np.flatnonzero(shares)
        staying = np.append(self._kept.weights, np.ones(len(weights) - self._starts[0]))
        shares[right] = staying[right] / max(1, len(right))
        wanted = [
            self._rule(bound(self._layer, values, own, neurons, edges), edges, values[:, neurons], float(own.margin[0]))
            for values, own in self._by_demand(moved)
        ]
        stay, rows = self._restoring_values(right, neurons), np.append(moved, right)
        intervals = np.concatenate([*wanted, (stay, stay)], axis=2)
        self._basis = self._basis or Whitening.of(self._inputs, self._layer.operator.bias_slot is not None, self._rng)
        starts = [self.state.minis.get(neuron) or self._layer.original(neuron) for neuron in neurons.tolist()]
        at_edge = bool((np.abs(intervals[0, :, : len(moved)]) >= edges[:, -1:]).mean() > 0.5)
        return train(self._layer, starts, sizes, self._inputs[rows], intervals, shares[rows], self._basis), at_edge

    def _restoring_values(self, rows: np.ndarray, neurons: np.ndarray) -> np.ndarray:
        """[neurons, rows]: the value of each that brings the next layer nearest to what it was in the original."""
        columns = self._layer.next_layer.weight[:, neurons]
        lost = (self._original_sums[rows] - self.state.sums[rows]) @ columns
        return (self._values[np.ix_(rows, neurons)] + lost / (np.square(columns).sum(axis=0) + 1e-30)).T
