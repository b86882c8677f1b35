"""Repairs that need no search to prove.

After a Relu, an atom whose coefficients on the last hidden layer are all non-negative is at least its constant,
whatever the input. Moving one output's weights that far is often free: that output may never be the one chosen.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.operators import Dense, Relu
from vere_spec.repairer.auto.gauge import Gauge
from vere_spec.repairer.goal import Target
from vere_spec.spec.region import Region

ALLOWANCE = 0.02
"""The share of a limit that one lift may use up."""


@dataclass(frozen=True)
class Lift:
    """Makes one atom of one clause false everywhere, by changing only the weights of `output`."""

    region: Region
    clause: int
    atom: int
    output: int

    def apply(self, network: Network, margin: float) -> Network:
        last, condition = len(network.nodes) - 1, self.region.condition
        layer, on_outputs = network.weighted(last), condition.on_outputs[self.atom]
        weight, bias, spare = layer.weight.copy(), layer.bias.copy(), 4 * np.finfo(network.precision).eps
        wanted = spare * np.abs(on_outputs) @ np.abs(weight)
        weight[self.output] += np.maximum(0, wanted - on_outputs @ weight) / on_outputs[self.output]
        constant = on_outputs @ bias + condition.offset[self.atom]
        bias[self.output] += max(0, margin - constant) / on_outputs[self.output]
        return network.with_parameters({last: (weight, bias)})


def cheap_lifts(network: Network, target: Target, gauge: Gauge, done: list[Lift]) -> Iterator[Lift]:
    """The best lift, if it is cheap, of each clause that is not yet lifted and is nearest to true in the boxes."""
    last, condition = network.nodes[-1], target.region.condition
    before = network.nodes[last.inputs[0]].operator
    plain = isinstance(last.operator, Dense) and isinstance(before, Relu) and not before.leak
    if not plain or network.layers[-1] != len(network.nodes) - 1 or condition.on_inputs is not None:
        return
    centres, used = target.stubborn_boxes.mean(axis=1), gauge.used(network)

    def clearance(lift: Lift) -> float:
        y = evaluate(lift.apply(network, target.margin), centres)
        return float(condition.atom_values(centres, y)[lift.atom].min())

    margins = np.median(condition.clause_margins(centres, evaluate(network, centres)), axis=1)
    margins[[lift.clause for lift in done if lift.region is target.region]] = np.nan
    for clause in np.flatnonzero(margins <= 2 * np.nanmin([np.inf, *margins]))[:16]:
        atoms = condition.clauses[clause]
        lifts = [
            Lift(target.region, clause, a, k) for a in atoms for k in np.flatnonzero(condition.on_outputs[a]).tolist()
        ]
        if cheap := [lift for lift in lifts[:32] if gauge.used(lift.apply(network, target.margin)) <= used + ALLOWANCE]:
            yield max(cheap, key=clearance)
