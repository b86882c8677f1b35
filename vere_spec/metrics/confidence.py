"""Measured shares, and one-sided confidence bounds on a mean over points that may come in clusters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

Z, WEAK_Z = 1.645, 0.842
"""The standard normal quantiles for one-sided confidence of 95% and of 80%."""


@dataclass(frozen=True)
class Share:
    percent: float | None
    """None where there is no sample."""
    samples: int

    @classmethod
    def of(cls, hits: np.ndarray) -> Share:
        return cls(100 * float(hits.mean()) if len(hits) else None, len(hits))


def wilson_upper(share: float, count: float, z: float = Z) -> float:
    """The upper end of Wilson's score interval."""
    room = z * z / count
    return min(1.0, (share + room / 2 + math.sqrt(room * share * (1 - share) + room * room / 4)) / (1 + room))


def needed_for(allowed: float) -> int:
    """How many independent points with no loss are needed to show that at most the share `allowed` is lost."""
    return math.ceil(Z * Z * (1 - allowed) / allowed)


def upper_bound(losses: np.ndarray, clusters: np.ndarray | None = None, z: float = Z) -> float:
    """A bound on the mean of `losses`. For booleans it is Wilson's, at Korn and Graubard's effective sample size."""
    mean = float(losses.mean())
    if not math.isfinite(mean):
        return math.inf
    residuals = losses - mean if clusters is None else np.bincount(clusters, losses - mean)
    variance = float(residuals @ residuals) / len(losses) ** 2
    if losses.dtype != bool:
        return mean + z * math.sqrt(variance)
    return wilson_upper(mean, min(len(losses), mean * (1 - mean) / variance if variance else math.inf), z)


def lower_bound(lost: np.ndarray) -> float:
    """Wilson's lower bound on the share of independent points that is lost."""
    return max(0.0, 1 - wilson_upper(1 - float(lost.mean()), len(lost)))
