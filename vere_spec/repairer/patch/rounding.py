"""From an exact change, which meets its demands with nothing to spare, to a model file that really meets them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model, evaluate
from vere_spec.operators import Weighted
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer, changed, rounded
from vere_spec.repairer.minimal import Infeasible, Norm, Unsolved
from vere_spec.repairer.patch.descent import pursue
from vere_spec.repairer.patch.split import Changes

ATTEMPTS = 12
CLEAR_MARGIN = 1e-4


def failing_points(model: Model, demands: Demands) -> np.ndarray:
    """The points that miss a demand in onnxruntime.

    Margins that apply in front of a last activation are checked on our own reading of the file.
    """
    y = model.runtime.replay(demands.x)
    network, inner = without_last_activation(model.network, demands)
    slack = demands.slack(y)
    value = slack + np.maximum(demands.margin, 0)
    wins = (value > 0) | ((value == 0) & demands.ties)
    if inner is not demands:
        slack = np.where(demands.comparisons, inner.slack(evaluate(network, demands.x)), slack)
    met = wins & (slack >= 0) & np.isfinite(y).all(axis=1)[demands.point]
    return np.unique(demands.point[demands.starts][~np.logical_or.reduceat(met, demands.starts)])


def settle(model: Model, demands: Demands, changes: Changes, norm: Norm, biases: bool, budget: Budget) -> Model | None:
    """The reloaded model, moved just far enough to survive rounding; None if there is no room near `changes`."""
    stretches = 1 + np.finfo(model.network.precision).eps * 4.0 ** np.arange(5)
    onto_ties = ({node: stretch * change for node, change in changes.items()} for stretch in stretches)
    nudged = _nudged(model.network, demands, changes, norm, biases, budget)
    for candidate in chain(nudged, onto_ties if demands.ties.any() else ()):
        with np.errstate(over="ignore"):
            network = rounded(model.network, candidate)
        if all(np.isfinite(network.weighted(node).weight).all() for node in candidate):
            patched = model.with_network(network)
            if not len(failing_points(patched, demands)):
                return patched
    return None


def _nudged(
    whole: Network, demands: Demands, changes: Changes, norm: Norm, biases: bool, budget: Budget
) -> Iterator[Changes]:
    """The last changed layer is moved to give ever more room."""
    network, inner = without_last_activation(whole, demands)
    node = max(changes)
    earlier = {other: change for other, change in changes.items() if other != node}
    layer = Layer.of(rounded(network, earlier), node, demands.x, biases)
    noise = abs(inner.rows) @ _noise(changed(network, changes), demands.x).ravel()
    with suppress(Infeasible, Unsolved):
        for attempt in range(ATTEMPTS):
            padded = replace(inner, margin=inner.margin + noise * 4**attempt)
            yield {**earlier, node: pursue(layer, padded, changes[node], changes[node], norm, budget)}


def past_ties(network: Network, demands: Demands) -> Demands:
    """With a margin that is small beside the outputs, but too large for a solver to take for zero."""
    share = max(CLEAR_MARGIN, 8 * float(np.finfo(network.precision).eps))
    scale = np.abs(network(demands.x)).max() or 1.0
    return replace(demands, margin=demands.margin + share * scale * abs(demands.rows).sum(axis=1))


def _noise(network: Network, x: np.ndarray) -> np.ndarray:
    """[points, outputs]: about how far one floating-point run may differ from another."""
    y, last = network(x), network.nodes[-1]
    magnitude = np.abs(y)
    if isinstance(last.operator, Weighted):
        magnitude = last.operator.absolute(0).forward(np.abs(network(x, last.inputs[0])))
    largest = magnitude.max(axis=1, keepdims=True)
    seen = np.nan_to_num(np.abs(evaluate(network, x) - y), posinf=0).max(axis=1, keepdims=True)
    return 2 * seen + np.finfo(network.precision).eps * (magnitude + np.where(largest > 0, largest, 1))
