"""A bound on one output that is true by construction, for every input.

Behind a ReLU, an output whose weights all have one sign cannot pass its bias. The last few layers are fitted to the
clipped output under that constraint. This suits a region that is the whole domain, where nothing local can be done.
"""

from __future__ import annotations

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.distillation import variances
from vere_spec.repairer.auto.dominance import Dominance
from vere_spec.repairer.auto.kfac import layer_gradients
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.goal import Target
from vere_spec.repairer.layer import Changes, Layer, changed, rounded
from vere_spec.spec.sampling import sample

MOST_WEIGHTS = 2048
"""The last layers are fitted, as far back as they have this many weights together."""
POINTS, STEPS = 1024, 400


def clamped(problem: Problem, target: Target) -> Network | None:
    """None unless the target is one bound on one output, behind small layers."""
    body, condition = problem.original, target.region.condition
    sizes = np.cumsum([body.weighted(node).weight.size for node in reversed(problem.layers)])
    layers = problem.layers[len(sizes) - np.count_nonzero(sizes <= MOST_WEIGHTS) :]
    is_bound = len(condition.offset) == np.count_nonzero(condition.on_outputs) == 1
    if not is_bound or len(layers) < 2 or not body.ends_behind_relu:
        return None
    first, output = Layer(body, layers[0]), int(np.abs(condition.on_outputs).argmax())
    dominance, nodes = Dominance(0, 0, 0, output), [node - first.cut for node in layers]
    x = first.at_cut(sample(target.region, POINTS, problem.task.rng).astype(body.working_type))
    x = np.vstack([x, problem.reference.loss_at(body, first.cut, POINTS // 4).x]).astype(float)
    factor, y = condition.on_outputs[0, output], first.top.network(x)
    limit = (target.margin - condition.offset[0]) / factor
    y[:, output] = (np.maximum if factor > 0 else np.minimum)(y[:, output], limit)

    start = dominance.apply(first.top.network, target)
    weight, bias = start.parameters(nodes[-1])
    ends = {
        node: np.full((len(w), w[0].size + 1), -factor * np.inf) for node in nodes for w in start.parameters(node)[:1]
    }
    ends[nodes[-1]][output] = np.append(-weight[output], limit - bias[output])
    top = dominance.apply(rounded(start, _fit(start, x, y, ends, factor > 0)), target)
    return body.with_parameters({node + first.cut: top.parameters(node) for node in nodes})


def _fit(network: Network, x: np.ndarray, y: np.ndarray, ends: Changes, are_lower: bool) -> Changes:
    """The changes with the least squared error, by L-BFGS-B. Each is limited on one side by `ends`."""
    from scipy.optimize import Bounds, minimize

    limits, weights = np.concatenate([end.ravel() for end in ends.values()]), 1 / variances(network(x)) / len(x)
    places = np.cumsum([end.size for end in ends.values()])[:-1]

    def changes(flat: np.ndarray) -> Changes:
        return {node: part.reshape(ends[node].shape) for node, part in zip(ends, np.split(flat, places), strict=True)}

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        values = (moved := changed(network, changes(flat))).trace(x)
        gradients = layer_gradients(moved, list(ends), values, at_end := weights * (values[-1] - y))
        return float(np.vdot(at_end, values[-1] - y)) / 2, np.concatenate([part.ravel() for part in gradients.values()])

    bounds = Bounds(limits, np.inf) if are_lower else Bounds(-np.inf, limits)
    return changes(minimize(objective, np.zeros(len(limits)), jac=True, bounds=bounds, options={"maxfun": STEPS}).x)
