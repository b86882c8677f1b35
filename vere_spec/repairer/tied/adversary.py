"""The pairs of runs at which a rule is nearest to false, and the force with which they push on the tied weights."""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.auto.kfac import layer_gradients
from vere_spec.repairer.auto.trainer import FIRST_MULTIPLIER, MOST_FORCE, SOFTNESS, WATCHED
from vere_spec.repairer.layer import Changes
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.search.pairs import Pair
from vere_spec.spec.relation import Relation
from vere_spec.spec.sampling import pull_inside, sample

MARGIN, WIDENING, MAX_MARGIN = 0.1, 2.5, 0.8
"""As a share of the tolerance: at first, its factor after a proof has stalled, and at most."""
FRESH, STARTS, KEPT = 512, 32, 128
"""How many pairs an attack draws and descends from, and how many are kept."""
ATTACK_STEPS, ATTACK_STRIDE = 4, 0.1
"""The attack is short, because the next goes on from its pairs."""
NEAREST = 1e-3
"""Two runs count as at least this share of the input's range apart."""


def has_margin(relation: Relation) -> bool:
    """Whether a network can meet the rule with room to spare. Two decisions' boundaries have to coincide exactly."""
    return relation.is_monotone or relation.tolerance > 0


class Adversary:
    """For a rule that `has_margin`. It is one constraint of the kind that `Trainer` has for each target.

    Close runs have close outputs, so without a tolerance the margin is one on the slope between them. Half the output's
    standard deviation over the input's range then stands for the tolerance.
    """

    def __init__(self, pair: Pair, task: Task) -> None:
        self._pair, self._task, self._share, self._multiplier = pair, task, MARGIN, FIRST_MULTIPLIER
        self._region, network = pair.prop.regions[0], self._compared(pair.first.network)
        self._pairs = self._drawn(network)
        self._witnesses = self._pairs[:0]
        self._spread = float(network(self._pairs[:, : pair.inputs])[:, pair.relation.outputs].std()) or 1.0

    def learn(self, witness: np.ndarray | None) -> None:
        """From a network that violates the rule at this pair, or whose proof has stalled."""
        if witness is None:
            self._share = min(MAX_MARGIN, WIDENING * self._share)
        else:
            self._witnesses = np.vstack([self._witnesses, witness])

    def attack(self, body: Network) -> None:
        """In one of the regions. The weakest of the old pairs and the new are kept."""
        rng, regions, joined = self._task.rng, self._pair.prop.regions, self._pair.joined(self._compared(body))
        region, pairs = regions[rng.integers(len(regions))], np.vstack([self._pairs, self._witnesses])
        self._region = region
        starts = [self._weakest(joined, x, STARTS // 2) for x in (self._drawn(joined), pairs[region.contains(pairs)])]
        falsifier = Falsifier(joined, region, rng, self._task.budget, -np.inf)
        found = falsifier.refine(np.vstack(starts), ATTACK_STEPS, ATTACK_STRIDE)[0]
        self._pairs = self._weakest(joined, np.vstack([pairs, found, starts[0]]), KEPT)

    def shortfall(self, body: Network) -> float:
        """How far an attack leaves the weakest pair from its margin, in standard deviations of the outputs."""
        self.attack(body)
        x, joined = self._pairs, self._pair.joined(self._compared(body))
        missing = self._margins(x) - self._region.condition.margin(x, evaluate(joined, x))
        return float(np.nan_to_num(missing).max() / self._spread)

    def gradients(self, body: Network, layers: list[int], growth: float) -> list[Changes]:
        """Of the penalty on the weakest pairs, through each run that has the body's weights. Updates the multiplier."""
        pair, network, condition = self._pair, self._compared(body), self._region.condition
        x, second = self._pairs.astype(body.working_type), pair.second.network if pair.relation.other else network
        y = np.hstack([run(inputs) for run, inputs in zip((network, second), pair.runs(x), strict=True)])
        shares = condition.margin(x, y) / self._margins(x)
        rows = np.argsort(shares)[:WATCHED]
        x, y, shares, missing = x[rows], y[rows], shares[rows], 1 - shares[rows[0]]
        self._multiplier = float(np.clip(self._multiplier * np.exp(growth * np.clip(missing, -1, 1)), 1e-8, 1e4))
        weights = np.exp((shares[0] - shares) / max(SOFTNESS, missing / 4))
        weights *= self._multiplier * np.exp(min(missing, MOST_FORCE)) / weights.sum() / self._margins(x)
        at_ends = -weights[:, None] * condition.on_outputs[condition.atom_values(x, y).argmin(axis=0)]
        runs = list(zip(pair.runs(x), np.hsplit(at_ends, 2), strict=True))[: 1 if pair.relation.other else 2]
        return [layer_gradients(network, layers, network.trace(inputs), at_end) for inputs, at_end in runs]

    def _compared(self, body: Network) -> Network:
        """The whole network with the body's weights, but for a last rising curve where only order counts."""
        whole, relation = self._pair.first.network.with_layers_of(body, body.layers), self._pair.relation
        return whole.split_activation()[0] if whole.last.is_increasing and not relation.tolerance else whole

    def _drawn(self, network: Network) -> np.ndarray:
        """Fresh pairs. Under a margin on the slope, half of them are drawn nearer to each other."""
        pair, rng = self._pair, self._task.rng
        x = sample(self._region, affordable(network, 16 * FRESH, FRESH) // 16, rng, faces=True)
        if not pair.relation.tolerance:
            first, factors = x[::2, pair.relation.varied], NEAREST ** rng.random((len(x[::2]), 1))
            x[::2, pair.inputs :] = first + factors * (x[::2, pair.inputs :] - first)
        return pull_inside(self._region, x)

    def _weakest(self, joined: Network, pairs: np.ndarray, count: int) -> np.ndarray:
        shares = self._region.condition.margin(pairs, evaluate(joined, pairs)) / self._margins(pairs)
        return pairs[np.unique(shares, return_index=True)[1][:count]]  # attacks often end at one corner

    def _margins(self, pairs: np.ndarray) -> np.ndarray:
        """[pairs]: what each should reach. It is NaN for runs that are as good as equal."""
        relation, region = self._pair.relation, self._region
        if relation.tolerance:
            return np.full(len(pairs), self._share * float(relation.tolerance))
        widths = (self._pair.runs(region.upper)[1] - self._pair.runs(region.lower)[0])[list(relation.varied)]
        shares = np.abs(np.subtract(*self._pair.runs(pairs))).max(axis=1) / widths.max()
        return np.where(shares > NEAREST, self._share * self._spread / 2 * shares, np.nan)
