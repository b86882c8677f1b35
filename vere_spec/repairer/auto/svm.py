"""Fitting one ReLU as a squared-hinge SVM: as low as it can be at some points, and at least so high at others."""

from __future__ import annotations

import numpy as np

PENALTIES = 1.0, 100.0
"""The weight of each point that must be reached, beside 1 for all those that should stay at zero."""
RIDGE = 1e-5
FITS, NEWTON_STEPS = 3, 20
WORKING_SET = 1000
"""How many points a fit takes in at once. It starts from twice as many."""
OVERLOOKED = 0.2
"""The share of the loss that may lie outside the working set."""


class Svm:
    """Fits on a working set of the points, to which it adds those where the neuron fires but should not."""

    def __init__(self, points: int, rng: np.random.Generator) -> None:
        self._working = rng.random(points) < 2 * WORKING_SET / points

    def fit(
        self, low: np.ndarray, costs: np.ndarray, high: np.ndarray, heights: np.ndarray, unused: list[int]
    ) -> tuple[np.ndarray, float]:
        """`a` and `b` with `high @ a + b >= heights`, for which `costs @ relu(low @ a + b) ** 2` is about least.

        `a` is zero in the `unused` columns.
        """
        for _ in range(FITS):
            rows = np.flatnonzero(self._working & (costs > 0))
            a = _slopes(low[rows], costs[rows], high, heights)
            a[unused] = 0
            b = float((heights - high @ a).max())
            losses = costs * np.maximum(low @ a.astype(low.dtype) + b, 0) ** 2
            if losses[~self._working].sum() <= OVERLOOKED * losses.sum():
                break
            missed = np.flatnonzero(~self._working & (losses > 0))
            self._working[missed[np.argsort(-losses[missed])[:WORKING_SET]]] = True
        return a, b


def _slopes(low: np.ndarray, weights: np.ndarray, high: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Newton's method on the primal problem (Keerthi and DeCoste, JMLR 2005), with standardised features."""
    rows = np.concatenate([low, high]).astype(float)
    centre, spread, unit = rows.mean(axis=0), rows.std(axis=0), heights.max()
    scale = np.where(spread > 1e-6 * np.abs(centre), 1 / np.maximum(spread, 1e-2 * spread.mean() + 1e-30), 0)
    signs = np.repeat([1.0, -1.0], [len(low), len(high)])
    rows = np.column_stack([(rows - centre) * scale, np.ones(len(rows))]) * signs[:, None]
    offsets, solution = np.append(np.zeros(len(low)), heights / unit), np.zeros(rows.shape[1])
    solution[-1] = 0.5
    for penalty in PENALTIES:
        costs = np.append(weights / weights.sum(), np.full(len(high), penalty / len(high) ** 0.5))
        solution = _minimise(rows, offsets, costs, solution)
    return unit * solution[:-1] * scale


def _minimise(rows: np.ndarray, offsets: np.ndarray, costs: np.ndarray, solution: np.ndarray) -> np.ndarray:
    def objective(candidate: np.ndarray, sums: np.ndarray) -> float:
        return float(costs @ np.maximum(sums, 0) ** 2 + RIDGE * candidate @ candidate)

    sums = rows @ solution + offsets
    value = objective(solution, sums)
    for _ in range(NEWTON_STEPS):
        active = np.flatnonzero(sums > 0)
        roots = np.sqrt(costs[active])
        weighted = rows[active] * roots[:, None]
        hessian = weighted.T @ weighted + RIDGE * np.eye(len(solution))
        step = np.linalg.solve(hessian, -(roots * offsets[active]) @ weighted) - solution
        moves = rows @ step
        for length in 0.5 ** np.arange(12):
            if (lower := objective(solution + length * step, sums + length * moves)) < value:
                break
        else:
            break
        solution, sums, value, gain = solution + length * step, sums + length * moves, lower, 1 - lower / value
        if length == 1 and gain < 1e-3:
            break
    return solution
