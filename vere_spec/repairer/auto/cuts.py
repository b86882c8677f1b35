"""The affine map that is least on a sample of features, and large enough throughout a region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from vere_spec.repairer.auto.kfac import FULL_FACTOR_LIMIT, MAX_BATCH, least_distance


class Cuts:
    """Kelley's cutting planes (J. SIAM, 1960): the region enters by the points at which its bounds are attained."""

    def __init__(self, features: np.ndarray, outputs: int, shrinkage: float, moves_mean: bool) -> None:
        """Unless it `moves_mean`, the map is zero at the mean of the `features` [points, inputs].

        A sample lacks some directions, so `shrinkage` times the features' mean variance is added to their covariance.
        """
        self._mean, self._moves_mean = features.mean(axis=0, dtype=float), moves_mean
        self._whiten = _inverse_covariance(features - self._mean.astype(features.dtype), shrinkage)
        self._rows, self._needed = np.zeros((0, outputs)), np.zeros(0)
        self._points, self._whitened = np.zeros((2, 0, len(self._mean)))

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: np.ndarray, points: np.ndarray, needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight and bias of the least map `f` with `rows[i] @ f(points[i]) >= needed[i]`, now and earlier."""
        self._rows, self._needed = np.vstack([self._rows, rows]), np.append(self._needed, needed)
        self._points = np.vstack([self._points, points - self._mean])
        self._whitened = np.vstack([self._whitened, self._whiten(points - self._mean)])
        gram = (self._rows @ self._rows.T) * (self._points @ self._whitened.T + self._moves_mean)
        pushes = self._rows.T * least_distance(gram, self._needed, softness=1e-9)
        weight = pushes @ self._whitened
        return weight, self._moves_mean * pushes.sum(axis=1) - weight @ self._mean


def _inverse_covariance(centred: np.ndarray, shrinkage: float) -> Callable[[np.ndarray], np.ndarray]:
    """The product of rows with it. With many features it comes from a few points, by Woodbury's identity."""
    from scipy.linalg import cho_factor, cho_solve

    is_wide = centred.shape[1] > FULL_FACTOR_LIMIT
    rows = centred[: FULL_FACTOR_LIMIT if is_wide else MAX_BATCH].astype(float)
    rows /= len(rows) ** 0.5
    ridge = shrinkage * np.vdot(rows, rows) / rows.shape[1] + 1e-30
    gram = rows @ rows.T if is_wide else rows.T @ rows
    solve = partial(cho_solve, cho_factor(gram + ridge * np.eye(len(gram)), check_finite=False), check_finite=False)
    return lambda x: (x - solve(rows @ x.T).T @ rows) / ridge if is_wide else solve(x.T).T
