"""The method of `backdoor`: VeRe gives triggered samples their true classes back, and leaves clean ones alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.reading import label_margins
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.task import Proposal
from vere_spec.repairer.triggers import Samples
from vere_spec.repairer.vere.engine import DAMAGE_PRICE, Engine, KeptPoints, closeness
from vere_spec.repairer.vere.hidden import HiddenLayer
from vere_spec.repairer.vere.intervals import IntervalRule

ROUNDS = 20
MARGIN = 0.1
"""How far a triggered sample's class should be ahead of the others, as a share of a clean sample's median margin."""
TARGET_MARGIN = 1.25
"""How much further it should be ahead of the target class. This is what carries the repair over to new samples."""
CLEAN_WEIGHT = 300.0
"""What a change at a clean sample costs, beside a miss at a triggered one."""


@dataclass(frozen=True, eq=False)
class BackdoorRemoval:
    """The clean samples, like the goal's points, are inputs of the layer's network. Some must be classified right."""

    layer: HiddenLayer
    clean: Samples
    losable: float
    """The share of the clean samples that may lose their class."""
    rule: IntervalRule
    intervals: int
    rng: np.random.Generator
    budget: Budget

    def propose(self, goal: Goal) -> Proposal:
        assert goal.points and goal.trigger
        network, clean, points = self.layer.network, self.clean, goal.points
        margins = label_margins(network(clean.x), clean.labels)
        typical = float(np.median(margins[margins > 0]))
        margin = MARGIN * typical

        def damage(y: np.ndarray) -> float:
            """A sample counts as lost by degrees, as its margin falls from `margin` to `-margin`."""
            before, after = (np.clip(each / margin, -1, 1) for each in (margins, label_margins(y, clean.labels)))
            return float(np.maximum(before - after, 0).mean() / 2 / max(self.losable, 1e-9))

        kept = KeptPoints(clean.x, CLEAN_WEIGHT * closeness(margins), damage)
        engine = Engine(self.layer, kept, self.rule, self.intervals, self.rng)
        raised = np.zeros((len(points.x), network.outputs))
        raised[:, goal.trigger.target] = TARGET_MARGIN * typical  # the true class must win even against this
        engine.add([replace(points, offset=points.rows @ raised.ravel(), margin=points.margin + margin)], suspect=True)
        return engine.run(ROUNDS, self.budget, DAMAGE_PRICE)
