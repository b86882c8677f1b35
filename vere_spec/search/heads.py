"""Moving a condition in front of a last Sigmoid or Tanh, where it is linear and needs no relaxation of the curve."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic, Rounding
from vere_spec.operators import Sigmoid, Tanh
from vere_spec.operators.classical import TwoClasses
from vere_spec.spec.region import Region


def on_logits(network: Network, region: Region, arithmetic: Arithmetic) -> tuple[Network, Region]:
    """The network without its last curve, and a region whose bad case there includes that of `region`.

    Both stay as they are unless every atom on outputs is a threshold that the curve crosses.
    """
    curve, condition = network.last, region.condition
    if not isinstance(curve, Sigmoid | Tanh):
        return network, region
    rows, offset = condition.on_outputs.copy(), condition.offset.copy()
    if isinstance(curve, TwoClasses):  # rounding is symmetric, so any value of one logit is the negative of the other's
        rows[condition.comparisons] = rows[condition.comparisons] > 0
        offset[condition.comparisons] = -0.5
    terms = np.count_nonzero(rows, axis=1)
    moved = terms == 1
    if (terms > 1).any() or (condition.on_inputs is not None and condition.on_inputs[moved].any()):
        return network, region
    rounding, factors = Rounding.of(network, arithmetic), rows[moved].sum(axis=1)
    error = curve.as_computed(rounding.unit, rounding.own).error(1.0) + rounding.own  # the last is for `inverse`
    with np.errstate(over="ignore"):
        limits = curve.inverse(-offset[moved] / factors + np.sign(factors) * error)
    if not np.isfinite(limits).all():
        return network, region
    rows[moved], offset[moved] = np.sign(rows[moved]), -np.sign(factors) * limits
    logits = network.head(network.nodes[-1].inputs[0])
    return logits, replace(region, condition=replace(condition, on_outputs=rows, offset=offset))
