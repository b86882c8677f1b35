"""From an exact change, which meets its demands with nothing to spare, to a model file that really meets them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model, evaluate
from vere_spec.network.operators import Weighted
from vere_spec.patcher.descent import pursue
from vere_spec.patcher.split import Changes
from vere_spec.repairer.demands import Demands, without_last_activation
from vere_spec.repairer.layer import Layer, changed, rounded
from vere_spec.repairer.minimal import Infeasible, Norm

ATTEMPTS = 12


def failing_points(model: Model, demands: Demands) -> np.ndarray:
    """The points that miss a demand in onnxruntime. A tie always fails, whatever the margin.

    Margins that apply in front of a last activation are checked on our own reading of the file.
    """
    y = model.runtime.replay(demands.x)
    network, inner = without_last_activation(model.network, demands)
    slack = demands.slack(y)
    wins = np.where(demands.margin > 0, slack + demands.margin, slack) > 0
    if inner is not demands:
        slack = np.where(demands.comparisons, inner.slack(evaluate(network, demands.x)), slack)
    met = wins & (slack >= 0) & np.isfinite(y).all(axis=1)[demands.point]
    return np.unique(demands.point[demands.starts][~np.logical_or.reduceat(met, demands.starts)])


def settle(model: Model, demands: Demands, changes: Changes, norm: Norm, biases: bool, budget: Budget) -> Model:
    """The reloaded model, with the last changed layer moved just far enough to survive rounding.

    Raises `Infeasible` if the demands leave no room for that.
    """
    network, inner = without_last_activation(model.network, demands)
    node = max(changes)
    earlier = {other: change for other, change in changes.items() if other != node}
    layer = Layer.of(rounded(network, earlier), node, demands.x, biases)
    noise = abs(inner.rows) @ _noise(changed(network, changes), demands.x).ravel()
    for attempt in range(ATTEMPTS):
        padded = replace(inner, margin=inner.margin + noise * 4**attempt)
        change = pursue(layer, padded, changes[node], changes[node], norm, budget)
        with np.errstate(over="ignore"):
            result = rounded(model.network, {**earlier, node: change})
        if not np.isfinite(result.weighted(node).weight).all():
            break
        patched = model.with_network(result)
        if not len(failing_points(patched, demands)):
            return patched
    raise Infeasible


def _noise(network: Network, x: np.ndarray) -> np.ndarray:
    """[points, outputs]: about how far one floating-point run may differ from another."""
    y, last = network(x), network.nodes[-1]
    magnitude = np.abs(y)
    if isinstance(last.operator, Weighted):
        magnitude = last.operator.absolute(0).forward(np.abs(network(x, last.inputs[0])))
    largest = magnitude.max(axis=1, keepdims=True)
    seen = np.nan_to_num(np.abs(evaluate(network, x) - y), posinf=0).max(axis=1, keepdims=True)
    return 2 * seen + np.finfo(network.precision).eps * (magnitude + np.where(largest > 0, largest, 1))
