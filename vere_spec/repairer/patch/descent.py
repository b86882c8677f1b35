"""Upper bounds for one layer: linear programs on the network's tangents, until the demands are really met."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Constraints, Infeasible, Norm, Unsolved, size, smallest_change

MAX_TANGENTS = 40
MAX_RESTARTS = 12
APPROACH_STEPS = 20


def unmet(demands: Demands, y: np.ndarray) -> np.ndarray:
    """[clauses]: which are missed by more than a solver's tolerance."""
    tolerance = 1e-10 * (abs(demands.rows) @ np.abs(y).max(axis=1).repeat(y.shape[1]))
    return ~(np.maximum.reduceat(demands.slack(y) + tolerance, demands.starts) >= 0)


def approach(layer: Layer, demands: Demands, norm: Norm, budget: Budget) -> np.ndarray:
    """A start for `descend`: the running average of the tangents' optima, which follows the network's bends."""
    change = layer.unchanged
    with suppress(Infeasible, Unsolved):
        for _ in range(APPROACH_STEPS):
            tangent = _tangent(layer, demands, change, norm)
            movable = tangent.take(np.flatnonzero(tangent.leverage(norm) > 0))
            change += 3 / APPROACH_STEPS * (smallest_change(movable, norm, budget, layer.usage) - change)
    return change


def restore(layer: Layer, demands: Demands, change: np.ndarray, norm: Norm, budget: Budget) -> np.ndarray | None:
    """A change near this one that meets the demands, by Newton steps that overshoot a little. Quick, not minimal."""
    with suppress(Infeasible, Unsolved):
        for _ in range(MAX_TANGENTS):
            if not unmet(demands, layer.outputs(change)).any():
                return change
            tangent = _tangent(layer, demands, change, norm).beyond(change)
            change = change + 1.05 * smallest_change(tangent, norm, budget, layer.usage)
    return None


def descend(layer: Layer, demands: Demands, start: np.ndarray, norm: Norm, budget: Budget) -> np.ndarray | None:
    """A change that meets the demands and is locally the smallest; None if none was found from `start`."""
    best = None
    with suppress(Infeasible, Unsolved):
        for _ in range(1 if layer.is_linear and not demands.has_choices else MAX_RESTARTS):
            start = pursue(layer, demands, start, layer.unchanged, norm, budget)
            if best is not None and size(start, norm) >= (1 - 1e-7) * size(best, norm):
                break
            best = start
    return best


def pursue(
    layer: Layer, demands: Demands, start: np.ndarray, origin: np.ndarray, norm: Norm, budget: Budget
) -> np.ndarray:
    """A change near `origin` that meets the demands. Earlier tangents stay in force, so that it cannot cycle."""
    constraints = _tangent(layer, demands, start, norm)
    for _ in range(MAX_TANGENTS):
        change = origin + smallest_change(constraints.beyond(origin), norm, budget, layer.usage)
        missed = unmet(demands, layer.outputs(change))
        if layer.is_linear or not missed.any():
            return change
        new = _tangent(layer, demands, change, norm).take(np.flatnonzero(missed))
        rows = sparse.vstack([constraints.rows, new.rows], format="csr")
        constraints = Constraints(constraints.features, rows, np.concatenate([constraints.need, new.need]))
    raise Unsolved


def first_order_cost(layer: Layer, demands: Demands, norm: Norm) -> np.ndarray:
    """[clauses]: what each would cost alone, if the network were its tangent."""
    return _tangent(layer, demands, layer.unchanged, norm).least_costs(norm)


def _tangent(layer: Layer, demands: Demands, change: np.ndarray, norm: Norm) -> Constraints:
    """One row for each clause: the atom that is cheapest to meet from `change`."""
    constraints = layer.constraints(demands, change)
    if not demands.has_choices:
        return constraints
    with np.errstate(all="ignore"):
        room = (constraints.gains(change) - constraints.need) / np.maximum(constraints.leverage(norm), 1e-300)
    return constraints.take(demands.best_atoms(room))
