"""From properties to targets: finding the original's violations, and choosing each region's margin."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import evaluate
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Sigmoid, Softmax, Tanh
from vere_spec.repairer.goal import Target
from vere_spec.search.falsifier import Falsifier, affordable
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.sampling import sample

MARGIN_SHARE = 0.02
"""The margin to aim for, as a share of how much the margin varies over the region."""
ROUNDING_ROOM = 2.5
"""The least margin, in rounding errors. Points count as weak under half of it."""


def ordering_network(network: Network, properties: Sequence[Property], found: dict[Property, np.ndarray]) -> Network:
    """Leave off an activation that keeps the outputs' order, if the conditions only ask for that order.

    It stays if the counterexamples `found` are ties that the activation itself makes by saturating.
    """
    ordered = isinstance(network.nodes[-1].operator, Softmax | Sigmoid | Tanh)
    if not ordered or not all(region.condition.comparisons.all() for prop in properties for region in prop.regions):
        return network
    head = network.head(network.nodes[-1].inputs[0])
    return head if all((prop.margin(x, evaluate(head, x)) <= 0).mean() > 0.5 for prop, x in found.items()) else network


def make_target(
    network: Network,
    region: Region,
    counterexamples: np.ndarray,
    effort: float,
    rounding: Rounding,
    rng: np.random.Generator,
    budget: Budget,
) -> Target:
    """A wider margin is easier to prove and costs more behaviour. One above most safe points' would move them all."""
    falsifier = Falsifier(network, region, rng, budget, -np.inf)
    x = sample(region, affordable(network, int(2000 * effort) + 32), rng)
    margins = falsifier.margins(x)
    attacked, reached = falsifier.attack(effort)
    margins, lowest = margins[np.isfinite(margins)], min(reached.min(), margins.min())
    counterexamples = counterexamples[region.contains(counterexamples)].astype(np.float64)
    if len(counterexamples):  # they may lie in a needle that this attack misses
        lowest = min(lowest, falsifier.margins(counterexamples[:256]).min())
    violated = bool(len(counterexamples)) or lowest <= 0

    safe = margins[margins > 0]
    margin = MARGIN_SHARE * (np.quantile(margins, 0.9) - lowest + max(0, -np.quantile(margins, 0.9)))
    if not violated:
        margin = min(margin, lowest)
    elif 2 * len(safe) > len(margins):
        margin = min(margin, 0.5 * np.quantile(safe, 0.1))
    noise = 32 * np.finfo(network.precision).eps * np.abs(evaluate(network, x) @ region.condition.on_outputs.T).max()
    weak = attacked[np.argsort(reached)[:32]]
    if violated:
        noise = max(noise, ROUNDING_ROOM * _rounding_error(network, region.condition, weak[:4], rounding))
    return Target(
        region, violated, float(max(margin, noise, 1e-30)), counterexamples, weak, np.zeros((0, 2, network.inputs))
    )


@np.errstate(all="ignore")
def _rounding_error(network: Network, condition: Condition, x: np.ndarray, rounding: Rounding) -> float:
    """What a proof must allow for on the margin at these points, to first order."""
    values = network.trace(x)
    clauses = condition.clause_margins(x, values[-1]).argmin(axis=0)
    atoms = condition.deciding_atoms(x, values[-1])[clauses, np.arange(len(x))]
    parts = zip(network.gradients(values, condition.on_outputs[atoms]), rounding.errors(network, values), strict=True)
    total = np.sum([(np.abs(gradient) * error).sum(axis=1) for gradient, error in parts], axis=0)
    return float(np.nan_to_num(total, posinf=0).max())
