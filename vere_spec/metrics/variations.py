"""A guess at the inputs of a model that reads images or time series: variations of the regions' own centres."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vere_spec.metrics.domain import Part
from vere_spec.metrics.guess import MOST_INPUTS, Guess
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import made_whole

LIKENESS = 0.5
"""A centre is taken for a signal if it has this correlation with some shifted copy of itself."""
EXTREME = 0.02
"""Inputs that lie far beyond these quantiles of a centre are no part of the signal."""
COPIES = 4
"""The most shifted copies in one point."""


@dataclass(frozen=True, eq=False)
class _Signal:
    """A shift along any axis of a tensor is about a rotation of its flat entries, so no shape has to be known."""

    centre: np.ndarray
    foreign: np.ndarray
    """Flags the inputs that are of another kind, such as the parameters that come with an image."""
    values: np.ndarray
    """The centre with its median in their place."""
    correlations: np.ndarray
    """Of the values with each of their rotations."""

    @classmethod
    def of(cls, region: Region) -> _Signal | None:
        centre = region.lower / 2 + region.upper / 2
        low, middle, high = np.quantile(centre, [EXTREME, 0.5, 1 - EXTREME])
        foreign = (centre < 2 * low - high) | (centre > 2 * high - low)
        values = np.where(foreign, middle, centre)
        if not np.median(region.upper - region.lower) < values.std() < np.inf:
            return None
        correlations = np.fft.irfft(np.abs(np.fft.rfft((values - values.mean()) / values.std())) ** 2, len(values))
        correlations = np.append(0, correlations[1:] / len(values))
        return cls(centre, foreign, values, correlations) if correlations.max() > LIKENESS else None

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sums of shifted and mirrored copies, with another contrast. Small shifts are likelier."""
        size, base, chances = len(self.values), np.median(self.values), np.maximum(self.correlations, 0.01)
        signal = (self.values - base).astype(np.float32)
        rotations = np.lib.stride_tricks.sliding_window_view(np.tile([signal, signal[::-1]], 2), size, axis=1)
        weights = rng.normal(0.5, 1, (count, COPIES)) * (np.arange(COPIES) <= rng.integers(COPIES, size=(count, 1)))
        weights *= rng.uniform(0.5, 1.5, (count, 1)) / np.linalg.norm(weights, axis=1, keepdims=True)
        x = np.full((count, size), base, np.float32)
        for weight in weights.T.astype(np.float32):
            shifts = rng.choice(size, count, p=chances / chances.sum())
            x += weight[:, None] * rotations[rng.integers(2, size=count), shifts]
        np.clip(x, self.values.min(), self.values.max(), out=x)
        x[:, self.foreign] = self.centre[self.foreign] * rng.uniform(0.5, 1.5, (count, self.foreign.sum()))
        return x


@dataclass(frozen=True)
class Variations(Guess):
    """They are far more like real inputs than noise is, which helps a method. They are still no evidence."""

    signals: tuple[_Signal, ...] = field(default=(), compare=False)
    description = "a guess at the inputs, from shifted and mixed copies of the region's centre"

    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        counts = np.bincount(rng.integers(len(self.signals), size=count), minlength=len(self.signals))
        x = np.concatenate([signal.sample(n, rng) for signal, n in zip(self.signals, counts, strict=True)])
        return [Part(made_whole(rng.permutation(x), self.whole, self.groups))]

    def has_classes(self, part: int) -> bool:
        return True


def guess_variations(regions: Sequence[Region]) -> Variations | None:
    """None unless there are many inputs, and the regions are narrow boxes round signals."""
    inputs = len(regions[0].lower)
    with np.errstate(all="ignore"):
        signals = tuple(filter(None, map(_Signal.of, regions))) if inputs > MOST_INPUTS else ()
    return Variations((), (), f"the model has {inputs:,} inputs", signals=signals) if signals else None
