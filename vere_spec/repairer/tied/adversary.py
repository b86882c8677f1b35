"""The pairs of runs at which a rule is nearest to false, and the least step that gives them their margin."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.auto.kfac import Jacobian, Kfac, Step, least_distance, length
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.search.pair_attacks import PairFalsifier
from vere_spec.search.pairs import Pair
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.relation import Relation
from vere_spec.spec.sampling import sample, sample_regions

MARGIN, WIDENING, MAX_MARGIN = 0.1, 2.5, 0.8
"""As a share of the tolerance: at first, its factor after a proof has stalled, and at most."""
FRESH, STARTS, KEPT, CONSTRAINTS = 1024, 32, 256, 48
"""How many pairs an attack draws and descends from, how many are kept, and how many constrain a step."""
ATTACK_STEPS, ATTACK_STRIDE = 5, 0.05
"""The attack is short, because it goes on from the pairs of the last one."""
RADIUS = 0.1
"""The longest step, in K-FAC's coordinates."""


def has_margin(relation: Relation) -> bool:
    """Whether a network can meet the rule with room to spare. Two decisions' boundaries have to coincide exactly."""
    return relation.is_monotone or relation.tolerance > 0


class Adversary:
    """For a rule that `has_margin`.

    Runs that are close have close outputs, so under `rises` and `falls` the margin grows with their distance. Over the
    input's whole range it is a share of the output's standard deviation.
    """

    def __init__(self, pair: Pair, task: Task) -> None:
        self._pair, self._task, self._share = pair, task, MARGIN
        self._pairs = sample_regions(pair.prop.regions, affordable(pair.first.network, 4 * FRESH) // 4, task.rng)
        self._witnesses = self._pairs[:0]
        self._spread = float(
            self._compared(pair.first.network)(self._pairs[:, : pair.inputs])[:, pair.relation.outputs].std()
        )
        self._condition = self._with_margin()

    def learn(self, witness: np.ndarray | None) -> None:
        """From a network that violates the rule at this pair, or whose proof has stalled."""
        if witness is not None:
            self._witnesses = np.vstack([self._witnesses, witness])
        else:
            self._share = min(MAX_MARGIN, WIDENING * self._share)
            self._condition = self._with_margin()

    def attack(self, body: Network) -> None:
        """A short one on the margin, in one of the regions."""
        rng, regions, joined = self._task.rng, self._pair.prop.regions, self._pair.joined(self._compared(body))
        region: Region = replace(regions[rng.integers(len(regions))], condition=self._condition)
        falsifier, old = Falsifier(joined, region, rng, self._task.budget, -np.inf), self._pairs
        fresh = sample(region, affordable(joined, 16 * FRESH, FRESH) // 16, rng, faces=True)
        starts = [x[np.argsort(falsifier.margins(x))[: STARTS // 2]] for x in (fresh, old[region.contains(old)])]
        found = falsifier.refine(np.vstack([*starts, self._witnesses[-STARTS:]]), ATTACK_STEPS, ATTACK_STRIDE)[0]
        self._keep(joined, np.vstack([found, starts[0]]))

    def violations(self, body: Network) -> int:
        """How many the falsifier finds in all regions."""
        pair, joined = self._pair, self._pair.joined(self._compared(body))
        attacks = (
            PairFalsifier(joined, each, self._task.rng, self._task.budget, -np.inf, pair=pair).attack()
            for each in pair.prop.regions
        )
        found = np.vstack([x[margins < 0] for x, margins in attacks])
        self._keep(joined, found)
        return len(found)

    def _keep(self, joined: Network, found: np.ndarray) -> None:
        """The worst of the old pairs and these."""
        pairs = np.unique(np.vstack([self._pairs, found]), axis=0)
        self._pairs = pairs[np.argsort(self._condition.margin(pairs, evaluate(joined, pairs)))[:KEPT]]

    def correction(self, body: Network, kfac: Kfac) -> Step | None:
        """The least step that gives the worst pairs their margin, to first order. None if they all have it."""
        pair, network = self._pair, self._compared(body)
        x = np.vstack([self._pairs, self._witnesses]).astype(body.working_type)
        second = pair.second.network if pair.relation.other else network
        y = np.hstack([run(inputs) for run, inputs in zip((network, second), pair.runs(x), strict=True)])
        atoms = self._condition.atom_values(x, y)
        worst = np.argsort(atoms.min(axis=0))[:CONSTRAINTS]
        needed, directions = -atoms.min(axis=0)[worst], self._condition.on_outputs[atoms.argmin(axis=0)[worst]]
        if not needed[0] > 0:
            return None
        runs = list(zip(pair.runs(x[worst]), np.hsplit(directions, 2), strict=True))[: 1 if pair.relation.other else 2]
        jacobian = _summed([kfac.jacobian(network, network.trace(inputs), at_end) for inputs, at_end in runs])
        gram = jacobian.gram()
        step = jacobian.combine(
            least_distance(gram, np.minimum(needed, RADIUS * np.sqrt(gram.diagonal().clip(0))), 1e-2)
        )
        return [min(1.0, RADIUS / length(step)) * part for part in step]

    def _compared(self, body: Network) -> Network:
        """The whole network with the body's weights, but for a last rising curve where only order counts."""
        whole, relation = self._pair.first.network.with_layers_of(body, body.layers), self._pair.relation
        return whole.split_activation()[0] if whole.last.is_increasing and not relation.tolerance else whole

    def _with_margin(self) -> Condition:
        pair, condition = self._pair, self._pair.prop.regions[0].condition
        if pair.relation.tolerance:
            return replace(condition, offset=condition.offset - self._share * float(pair.relation.tolerance))
        ranks = np.arange(1, len(pair.relation.varied) + 1)
        first, second = (
            np.eye(pair.prop.inputs)[places[list(pair.relation.varied)]]
            for places in pair.runs(np.arange(pair.prop.inputs))
        )
        distance = ranks @ (second - first)
        slope = self._share * self._spread / (np.abs(self._pairs @ distance).max() or 1)
        return replace(condition, on_inputs=np.tile(-slope * distance, (len(condition.offset), 1)))


def _summed(jacobians: list[Jacobian]) -> Jacobian:
    """Tied weights act in each run, as those of a convolution do at each position."""
    layers = zip(*(jacobian.factors for jacobian in jacobians), strict=True)
    return Jacobian(
        [(np.hstack([left for left, _ in runs]), np.hstack([right for _, right in runs])) for runs in layers]
    )
