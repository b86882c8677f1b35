"""The engine on a backdoored classifier: triggered samples go back to their classes, and clean ones stay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.budget import Budget
from vere_spec.repairer.vere.engine import PRICE, Demand, Engine, Keep, Repaired, closeness
from vere_spec.repairer.vere.intervals import GoalRule
from vere_spec.repairer.vere.score import Lead
from vere_spec.repairer.vere.site import Site

ROUNDS = 20
MARGIN = 0.1
"""How far a triggered sample's class should be ahead of the others, as a share of a typical clean sample's lead."""
HEAD_START = 1.25
"""How much further it should be ahead of the target class. This is what carries the repair over to new samples."""
CARE = 300.0
"""What a change at a clean sample costs, beside a miss at a triggered one."""


@dataclass(frozen=True, eq=False)
class Samples:
    x: np.ndarray  # [points, inputs]
    labels: np.ndarray  # [points]: the true classes

    def __getitem__(self, rows: np.ndarray) -> Samples:
        return Samples(self.x[rows], self.labels[rows])


def remove_backdoor(
    site: Site,
    clean: Samples,
    triggered: Samples,
    target: int,
    losable: float,
    rule: GoalRule,
    intervals: int,
    rng: np.random.Generator,
    budget: Budget,
) -> Repaired:
    """`losable` is the share of the clean samples that may lose their class. Some must have it to begin with."""
    lead = Lead(clean.labels)
    leads = lead(site.network(clean.x))
    typical = float(np.median(leads[leads > 0]))
    margin = MARGIN * typical

    def damage(y: np.ndarray) -> float:
        """A sample counts as lost by degrees, as its lead falls from `margin` to `-margin`."""
        before, after = (np.clip(values / margin, -1, 1) for values in (leads, lead(y)))
        return float(np.maximum(before - after, 0).mean() / 2 / max(losable, 1e-9))

    engine = Engine(site, Keep(clean.x, CARE * closeness(leads), damage), rule, intervals, rng)
    head_start = HEAD_START * typical * (np.arange(site.network.outputs) == target).astype(site.network.working_type)
    engine.add([Demand(triggered.x, Lead(triggered.labels, head_start), margin, suspect=True)])
    return engine.run(ROUNDS, budget, PRICE)
