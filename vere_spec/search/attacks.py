"""Attacks on a whole property: before a proof, beside it, and after it has failed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search.falsifier import Falsifier, Gradient, confirm, operations
from vere_spec.search.pair_attacks import PairFalsifier
from vere_spec.search.pairs import Pair
from vere_spec.search.proof import Proof, Prover, Settings, Way, Witness
from vere_spec.search.scheduler import TIME_SLICE, charge, charged_by_clock, pause
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample

MOST_EFFORT = 32
"""Of one restart beside a proof."""


@dataclass(frozen=True)
class Attacker:
    model: Model
    prop: Property
    settings: Settings
    budget: Budget
    gradient: Gradient | None = None
    pair: Pair | None = None
    """What `model` and `prop` are of, for a rule over two runs."""

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.settings.seed)

    def _falsifier(self, region: Region, rng: np.random.Generator) -> Falsifier:
        if self.pair:
            return PairFalsifier(self.model.function, region, rng, self.budget, pair=self.pair)
        return Falsifier(self.model.function, region, rng, self.budget, gradient=self.gradient)

    def attack(self, *efforts: int) -> Witness | None:
        """Attack every region with each of these efforts in turn, until one succeeds."""
        for effort in efforts:
            if witness := self._attack_regions(effort, np.random.default_rng([self.settings.seed, effort])):
                return witness
        return None

    def _attack_regions(self, effort: int, rng: np.random.Generator) -> Witness | None:
        self.budget.report("Searching for a violation")
        points = len(self.prop.rule.decisions) if self.prop.rule else 0  # those of a `steady` rule share the effort
        for region in self.prop.regions:
            pause()
            if self.budget.spent or not self.settings.attack:
                break
            with charged_by_clock():
                found = self._falsifier(region, rng).attack(effort / max(points, len(self.prop.regions)) ** 0.5)
            if witness := confirm(self.model, self.prop, region, *found):
                return witness
        return None

    def restart_until_found(self) -> Proof:
        """A task to run beside a proof: ever harder attacks from new random points."""
        silent, effort = replace(self, budget=replace(self.budget, progress=None)), 2
        rng = np.random.default_rng([self.settings.seed, 0, 1])  # its own, since the clock decides when it runs
        while not (witness := silent._attack_regions(effort, rng)):
            effort = min(2 * effort, MOST_EFFORT)
            charge(TIME_SLICE)  # it must give way even if the attack did nothing
            pause()
        return Proof("violated", witness)

    def way(self, region: Region, prover: Prover) -> Way:
        return Way(region, prover, partial(self.from_points, region), partial(self.margins, region))

    def margins(self, region: Region, x: np.ndarray) -> np.ndarray:
        return self._falsifier(region, self._rng).margins(x)

    def from_points(self, region: Region, x: np.ndarray) -> Witness | None:
        """Replay a prover's worst points [points, inputs] in onnxruntime, and then descend from the best of them."""
        falsifier = self._falsifier(region, self._rng)
        margins = falsifier.margins(x)
        witness = confirm(self.model, self.prop, region, x, margins)
        if witness or not self.settings.attack:
            return witness
        starts = int(np.clip(2e7 / operations(self.model.function), 4, 64))
        return confirm(self.model, self.prop, region, *falsifier.refine(x[np.argsort(margins)[:starts]]))


def attack(model: Model, prop: Property, settings: Settings, budget: Budget) -> Witness | None:
    if not prop.relation:
        return Attacker(model, prop, settings, budget).attack(1)
    pair = Pair.of(model, prop)
    witness = Attacker(pair.model, pair.prop, settings, budget, pair=pair).attack(1)
    return witness and pair.split(witness)


def always_violated(model: Model, prop: Property, rng: np.random.Generator) -> bool:
    """Whether a sample of the regions holds no safe point."""
    count = int(np.clip(1e9 / operations(model.function), 32, 1000)) // len(prop.regions) + 1
    points = (sample(region, count, rng) for region in prop.regions)
    return all((prop.margin(x, model(x)) <= 0).all() for x in points)
