"""Local searches for a small change to one layer. Each change that meets the demands is an upper bound."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.repairer.adam import Adam
from vere_spec.repairer.minimal import Constraints, Infeasible, Norm, Unsolved
from vere_spec.repairer.problem import Problem

MAX_TANGENTS = 40
"""A search that has not met the demands after linearising the network this often gives up."""
MAX_RESTARTS = 12
GRADIENT_STEPS = 400


def cutting_planes(problem: Problem, start: np.ndarray, origin: np.ndarray, budget: Budget) -> np.ndarray:
    """A change near `origin` that meets the demands. Tangents are added from `start` on, and all stay in force."""
    constraints = problem.tangent(start)
    for _ in range(MAX_TANGENTS):
        change = origin + problem.solve(constraints.beyond(origin), budget)
        if problem.is_linear or not (missed := problem.unmet(change)).any():
            return change
        new = problem.tangent(change).take(np.flatnonzero(missed))
        rows = sparse.vstack([constraints.rows, new.rows], format="csr")
        constraints = Constraints(constraints.features, rows, np.concatenate([constraints.need, new.need]))
    raise Unsolved


def local_minimum(problem: Problem, start: np.ndarray, budget: Budget) -> np.ndarray | None:
    """Sequential linear programming from `start`. None if it finds no change that meets the demands."""
    best = None
    with suppress(Infeasible, Unsolved):
        for _ in range(1 if problem.is_linear and not problem.demands.has_choices else MAX_RESTARTS):
            start = cutting_planes(problem, start, problem.unchanged, budget)
            if best is not None and problem.cost(start) >= (1 - 1e-7) * problem.cost(best):
                break
            best = start
    return best


def newton(problem: Problem, change: np.ndarray, budget: Budget) -> np.ndarray | None:
    """A change near this one that meets the demands, by Newton steps that overshoot a little. Quick, not minimal."""
    with suppress(Infeasible, Unsolved):
        for _ in range(MAX_TANGENTS):
            if not problem.unmet(change).any():
                return change
            change = change + 1.05 * problem.solve(problem.tangent(change).beyond(change), budget)
    return None


def projected_gradient(problem: Problem, radius: float, leak: float, budget: Budget) -> np.ndarray | None:
    """The smallest change seen that meets the demands. The radius shrinks while they are met, and grows while not.

    It needs no feasible tangent: a neuron that is off gets the slope `leak`, so that a gradient can switch it on.
    """
    nodes = (replace(node, operator=node.operator.with_least_slope(leak)) for node in problem.network.nodes)
    leaky, demands = replace(problem.network, nodes=tuple(nodes)), problem.demands
    change, adam, best = problem.unchanged, Adam(problem.unchanged), None
    for step in range(GRADIENT_STEPS):
        if budget.spent:
            break
        values = problem.changed(change).trace(demands.x)
        slack = demands.slack(values[-1])
        atoms = demands.best_atoms(slack)
        met = bool((slack[atoms] >= 0).all())
        if met and (best is None or problem.cost(change) < problem.cost(best)):
            best = change
        pace = 1.0 if best is None else 1.02 - step / GRADIENT_STEPS
        radius *= 1 - 0.05 * pace if met else 1 + 0.05 * pace
        weights = np.maximum(-slack[atoms], 0) if not met else slack[atoms] == slack[atoms].min()
        at_end = (weights @ demands.rows[atoms]).reshape(values[-1].shape)
        at_layer = leaky.gradients(values, at_end, problem.node)[problem.node].reshape(len(at_end), len(change), -1)
        gradient = np.tensordot(at_layer, problem.features, ((0, 2), (0, 1)))
        rate = 0.1 * pace * radius
        move = adam.step(gradient / (np.linalg.norm(gradient) or 1), rate)
        if problem.norm == "l1":  # Adam would move every weight alike, and a good change moves few
            move = rate * adam.mean
        change = _project(change + move, radius, problem.norm)
    return best


def _project(change: np.ndarray, radius: float, norm: Norm) -> np.ndarray:
    """The nearest change of at most this size."""
    if norm == "linf":
        return change.clip(-radius, radius)
    largest = np.sort(np.abs(change), axis=None)[::-1]
    threshold = ((np.cumsum(largest) - radius) / np.arange(1, change.size + 1)).max(initial=0)
    return change - change.clip(-threshold, threshold)
