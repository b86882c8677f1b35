"""One-sided confidence bounds on a mean over points that may come in clusters."""

from __future__ import annotations

import math

import numpy as np

Z, WEAK_Z = 1.645, 0.842
"""For 95%, and for 80%."""


def wilson_upper(share: float, count: float, z: float = Z) -> float:
    """The upper end of Wilson's score interval."""
    room = z * z / count
    return min(1.0, (share + room / 2 + math.sqrt(room * share * (1 - share) + room * room / 4)) / (1 + room))


def needed_for(allowed: float) -> int:
    """How many independent points, none of them lost, show that at most this share is."""
    return math.ceil(Z * Z * (1 - allowed) / allowed)


def upper_bound(losses: np.ndarray, clusters: np.ndarray | None = None, z: float = Z) -> float:
    """On the mean of `losses`. For booleans it is Wilson's, at the effective sample size (Korn and Graubard)."""
    mean = float(losses.mean())
    if not math.isfinite(mean):
        return math.inf
    residuals = losses - mean if clusters is None else np.bincount(clusters, losses - mean)
    variance = float(residuals @ residuals) / len(losses) ** 2
    if losses.dtype != bool:
        return mean + z * math.sqrt(variance)
    return wilson_upper(mean, min(len(losses), mean * (1 - mean) / variance if variance else math.inf), z)


def lower_bound(lost: np.ndarray) -> float:
    """On the share of independent points that is lost."""
    return max(0.0, 1 - wilson_upper(1 - float(lost.mean()), len(lost)))
