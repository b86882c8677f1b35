"""Repairs that need no search to prove.

Behind a ReLU, an atom whose coefficients on the last hidden layer are all non-negative is at least its constant for
every input. Moving one output's weights that far, so that another dominates it, is free if it is never chosen.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.repairer.auto.reference import Reference
from vere_spec.repairer.goal import Target

MAX_COST = 0.02
"""What an easier proof may add to the cost."""
MAX_CLAUSES, MAX_CHOICES = 16, 32
"""Each choice for each clause is tried on the whole reference sample, so their numbers are limited."""


@dataclass(frozen=True)
class Dominance:
    """Makes one atom of one clause of the target `owner` false everywhere, by changing only the weights of `output`."""

    owner: int
    clause: int
    atom: int
    output: int

    def apply(self, network: Network, target: Target) -> Network:
        last, condition = len(network.nodes) - 1, target.region.condition
        weight, bias = map(np.copy, network.parameters(last))
        on_outputs = condition.on_outputs[self.atom]
        rounding = 4 * np.finfo(network.precision).eps * np.abs(on_outputs) @ np.abs(weight)
        weight[self.output] += np.maximum(0, rounding - on_outputs @ weight) / on_outputs[self.output]
        constant = on_outputs @ bias + condition.offset[self.atom]
        bias[self.output] += max(0, target.margin - constant) / on_outputs[self.output]
        return network.with_parameters({last: (weight, bias)})


def cheap_dominances(
    network: Network, owner: int, target: Target, reference: Reference, known: Sequence[Dominance]
) -> Iterator[Dominance]:
    """For each clause that is nearest to true where a proof stalled, the cheap choice that leaves most margin there."""
    condition = target.region.condition
    if not network.ends_behind_relu or condition.on_inputs is not None:
        return
    centres, affordable = target.stubborn_boxes.mean(axis=1), reference.cost(network) + MAX_COST
    margins = np.median(condition.clause_margins(centres, evaluate(network, centres)), axis=1)
    margins[[each.clause for each in known if each.owner == owner]] = np.nan
    for clause in np.flatnonzero(margins <= 2 * np.nanmin([np.inf, *margins]))[:MAX_CLAUSES]:
        atoms, left = condition.clauses[clause], {}
        for row, output in np.argwhere(condition.on_outputs[atoms])[:MAX_CHOICES]:
            choice = Dominance(owner, clause, atoms[row], output)
            changed = choice.apply(network, target)
            if reference.cost(changed) <= affordable:
                left[choice] = condition.atom_values(centres, evaluate(changed, centres))[choice.atom].min()
        if left:
            yield max(left, key=left.__getitem__)
