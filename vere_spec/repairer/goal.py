"""What the outputs of a repaired network must be. A goal never changes: whoever learns more makes a new one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.network.model import Model
from vere_spec.repairer.triggers import Trigger
from vere_spec.search.verification import Decision
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.relation import Relation

if TYPE_CHECKING:  # it loads SciPy
    from vere_spec.repairer.demands import Demands


@dataclass(frozen=True, eq=False)
class Target:
    """One region of a repaired or kept property, with the evidence gathered there.

    Its `region` and its place in `Goal.targets` stay the same from round to round, so either can serve as a key.
    """

    region: Region
    violated: bool
    """Whether the original network violates it."""
    margin: float
    """What a proposal should reach at every point. The loop hands back points that have under half of it."""
    counterexamples: np.ndarray
    """[points, inputs]: violations of the original network, well spread."""
    weak_points: np.ndarray
    """[points, inputs]: where earlier proposals fell short, the newest last."""
    stubborn_boxes: np.ndarray
    """[boxes, 2, inputs]: where input splitting has just stalled."""
    least_margin: float = 0.0
    """The narrowest margin that is worth trying to prove."""
    needs_bound: bool = False
    """Set for one round when points have failed to pin the region down: its bound itself must reach the margin."""

    @property
    def points(self) -> np.ndarray:
        return np.concatenate([self.counterexamples, self.weak_points])


@dataclass(frozen=True, eq=False)
class Goal:
    targets: tuple[Target, ...] = ()
    properties: tuple[Property, ...] = ()
    """What must hold. The targets are their regions."""
    points: Demands | None = None
    trigger: Trigger | None = None
    """If given, the points are triggered samples to learn from, and only the held-out ones decide."""
    aims: Mapping[Property, Property] = field(default_factory=dict)
    """A property's targets may be the regions of an equivalent one."""
    relations: Mapping[Property, Relation] = field(default_factory=dict)
    """The rules over two runs that must hold too. They have no targets."""
    setbacks: Mapping[Property, Decision] = field(default_factory=dict)
    """Those of them on which the last proposal failed; at first, those that the original violates."""

    @property
    def regions(self) -> list[Region]:
        return [target.region for target in self.targets] + [each for prop in self.relations for each in prop.regions]

    def misses_points(self, model: Model) -> bool:
        return self.points is not None and self.trigger is None and len(self.points.missed_by(model)) > 0

    def targets_of(self, prop: Property) -> list[Target]:
        regions = set(self.aims.get(prop, prop).regions)
        return [target for target in self.targets if target.region in regions]

    def updated(self, targets: Iterable[Target]) -> Goal:
        """With each of `targets` in place of the one that has its region."""
        newer = {target.region: target for target in targets}
        return replace(self, targets=tuple(newer.get(target.region, target) for target in self.targets))

    def with_margins(self, margins: Mapping[Region, float]) -> Goal:
        return self.updated(
            replace(each, margin=margins[each.region]) for each in self.targets if each.region in margins
        )
