"""Identities that tell a prover what is known of each row of a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vere_spec.operators.activation import Activation, Array, library
from vere_spec.operators.base import Assembler


@dataclass(frozen=True, eq=False)
class Rowwise(Activation):
    """Passes on rows of `width` entries. Its own lines are the identity's, and use nothing else."""

    width: int
    is_piecewise_linear = is_lipschitz = True

    def __call__(self, x: Array) -> Array:
        return x

    def by_row(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.width, self.width)

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return lower, upper

    def chord_slope(self, lower: Array, upper: Array) -> Array:
        return library(lower).ones_like(lower)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return (self.chord_slope(lower, upper),) * 2

    slope_range = slopes

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return library(lower).isnan(lower)

    def offsets(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """For the slope one."""
        return (library(lower).zeros_like(lower),) * 2


class Simplex(Rowwise):
    """Each row has exact probabilities, which sum to one."""


@dataclass(frozen=True, eq=False)
class Ball(Rowwise):
    """Each row is `deviations * scale`, where `scale` is `(mean(deviations²) + roundoff + epsilon) ** -0.5`.

    Its length is thus about `sqrt(width)` at most. The node's further inputs are `deviations`, `scale` and, if there
    is one, `roundoff`.
    """

    epsilon: float
    roundings: int
    """Of the sum under the root."""
    radius: Array = field(default=math.inf, compare=False)
    """[boxes, 1, entries]: the greatest length of each entry's row, once that is known."""
    is_lipschitz = False  # two runs' rows need no link

    def backward(self, gradient: np.ndarray, y: np.ndarray, *x: np.ndarray) -> tuple[np.ndarray, ...]:
        return gradient, *map(np.zeros_like, x[1:])

    def assemble(self, into: Assembler, *sources: int) -> int:
        return into.confine(self, *sources)

    def within(self, relative: float, floor: float, errors: Array, scale: Array, roundoff: Array) -> Self:
        """With its `radius`, given the errors of the deviations and the most that `scale` and `-roundoff` can be.

        `relative` is the error of the sum under the root. The deviations may be rounded differently for that sum.
        """
        slack = 16 * relative * (1 + self.width * floor)  # which also covers the squares, the root and the product
        if not (slack < 0.1 and self.epsilon >= 0):
            return self
        xp, shortfall = library(scale), (1 + slack) * roundoff - (1 - slack) * self.epsilon
        squares = self.width * (1 + scale**2 * (shortfall + self.width * slack * floor).clip(min=0))
        length = xp.sqrt(squares) + 2 * scale * xp.sqrt((self.by_row(errors + floor) ** 2).sum(-1))
        return replace(self, radius=(1 + slack) ** 2 * length.repeat_interleave(self.width, -1))

    def interval(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return lower.clip(-self.radius, self.radius), upper.clip(-self.radius, self.radius)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        """Where the interval is wider than a typical entry of a row of the greatest length."""
        return (upper - lower) * math.sqrt(self.width) > 2 * self.radius
