"""What a fairness rule compares, as rows on a network's outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.rounding import Arithmetic, Rounding
from vere_spec.search.heads import on_logits
from vere_spec.search.shares.domain import Domain
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, Region


@dataclass(frozen=True, eq=False)
class Outcomes:
    """As in `Tally`. The rows are the atoms of `region`, one outcome after another, and its box holds the domain."""

    network: Network
    region: Region
    count: int
    tolerance: float | None
    arithmetic: Arithmetic

    @classmethod
    def of(cls, model: Model, prop: Property, domain: Domain, arithmetic: Arithmetic) -> Outcomes:
        relation = prop.relation
        assert relation
        network, outputs = model.network, np.eye(prop.outputs)
        box = Region(domain.lower, domain.upper, np.zeros((0, prop.inputs)), np.zeros(0), prop.regions[0].condition)
        if not relation.decision:
            signed = [_rows(sign * outputs[[j]], 0.0) for j in relation.outputs for sign in (1, -1)]
            return cls(network, _joined(box, signed), len(signed), float(relation.tolerance), arithmetic)
        if relation.decision == "sign":
            wins = [_rows(sign * outputs, -sign * model.sign_threshold) for sign in (1, -1)]
        else:
            sign = 1 if relation.decision == "argmax" else -1
            wins = [_rows(sign * (row - np.delete(outputs, k, axis=0)), 0.0) for k, row in enumerate(outputs)]
        moved = [on_logits(network, replace(box, condition=condition), arithmetic) for condition in wins]
        if all(body is not network for body, _ in moved):
            network, wins = moved[0][0], [region.condition for _, region in moved]
        return cls(network, _joined(box, wins), len(wins), None, arithmetic)

    @property
    def rounding(self) -> Rounding:
        return Rounding.of(self.network, self.arithmetic)

    @property
    def rows(self) -> int:
        return len(self.region.condition.offset)


def _rows(on_outputs: np.ndarray, offset: float) -> Condition:
    """The bad case is that one of them is not positive."""
    return Condition(on_outputs, None, np.full(len(on_outputs), offset), tuple(np.arange(len(on_outputs))[:, None]))


def _joined(box: Region, conditions: list[Condition]) -> Region:
    rows = _rows(np.vstack([condition.on_outputs for condition in conditions]), 0.0)
    return replace(box, condition=replace(rows, offset=np.concatenate([condition.offset for condition in conditions])))
