"""Fitting one Relu: as low as it can be at some points, and at least so high at others."""

from __future__ import annotations

import numpy as np

PENALTIES = 1.0, 100.0
"""The weight of each point that must be reached, beside 1 for all those that should stay at zero."""
RIDGE = 1e-5
NEWTON_STEPS = 20
WATCHED = 1000
"""How many points a fit starts from, and how many it takes in at once."""


class HingeFitter:
    """Fits on a working set of the points, to which it adds those where a fit turns out to do harm."""

    def __init__(self, points: int, rng: np.random.Generator) -> None:
        self._watched = rng.random(points) < 2 * WATCHED / points

    def fit(
        self, quiet: np.ndarray, costs: np.ndarray, loud: np.ndarray, heights: np.ndarray, unused: list[int]
    ) -> tuple[np.ndarray, float]:
        """`a` and `b` with `loud @ a + b >= heights`, for which `costs @ relu(quiet @ a + b) ** 2` is about least.

        `a` is zero in the `unused` columns.
        """
        for _ in range(3):
            rows = np.flatnonzero(self._watched & (costs > 0))
            a = _slopes(quiet[rows], costs[rows], loud, heights)
            a[unused] = 0
            b = float((heights - loud @ a).max())
            harms = costs * np.maximum(quiet @ a.astype(quiet.dtype) + b, 0) ** 2
            if harms[~self._watched].sum() <= 0.2 * harms.sum():
                break
            missed = np.flatnonzero(~self._watched & (harms > 0))
            self._watched[missed[np.argsort(-harms[missed])[:WATCHED]]] = True
        return a, b


def _slopes(quiet: np.ndarray, weights: np.ndarray, loud: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """With the demands as penalties this is a squared-hinge SVM, which Newton's method solves in a few steps."""
    rows = np.concatenate([quiet, loud]).astype(float)
    centre, spread, unit = rows.mean(axis=0), rows.std(axis=0), heights.max()
    scale = np.where(spread > 1e-6 * np.abs(centre), 1 / np.maximum(spread, 1e-2 * spread.mean() + 1e-30), 0)
    signs = np.repeat([1.0, -1.0], [len(quiet), len(loud)])
    rows = np.column_stack([(rows - centre) * scale, np.ones(len(rows))]) * signs[:, None]
    offsets, solution = np.append(np.zeros(len(quiet)), heights / unit), np.zeros(rows.shape[1])
    solution[-1] = 0.5
    for penalty in PENALTIES:
        costs = np.append(weights / weights.sum(), np.full(len(loud), penalty / len(loud) ** 0.5))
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
