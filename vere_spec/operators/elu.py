"""Elu (Clevert et al., ICLR 2016): `x` above zero, and `alpha * (exp(x) - 1)` below."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.operators.activation import Array, Curve, library
from vere_spec.operators.builder import Builder
from vere_spec.operators.relu import Relu
from vere_spec.operators.table import Call, Variable, imports


@dataclass(frozen=True, eq=False)
class Elu(Curve):
    alpha: float
    """Not zero."""

    @property
    def is_increasing(self) -> bool:  # type: ignore[override]
        return self.alpha > 0

    @property
    def keeps_order(self) -> bool:
        return self.alpha > 0

    @property
    def allowance(self) -> float:
        """Below zero, `exp(x) - 1` lies in [-1, 0] and `alpha` scales its error. Above zero nothing is rounded."""
        return 16 * max(1.0, abs(self.alpha))

    def __call__(self, x: Array) -> Array:
        return library(x).where(x > 0, x, self.alpha * library(x).expm1(x.clip(max=0)))

    def derivative(self, x: Array) -> Array:
        return library(x).where(x > 0, 1.0, self.alpha * library(x).exp(x.clip(max=0)))

    @np.errstate(divide="ignore")
    def inverse(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > 0, y, np.log1p(np.clip(y / self.alpha, -1, 0)))

    def touching(self, slope: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        return library(slope).log((slope / self.alpha).clip(0, 1)), library(slope).zeros_like(slope)

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return ~(lower >= 0) & super().is_unstable(lower, upper)

    def slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """With `alpha` in (0, 1] it is convex, so the tangent lies below it."""
        chord = self.chord_slope(lower, upper)
        return self.derivative((lower + upper) / 2) if 0 < self.alpha <= 1 else chord, chord


@imports("Elu")
def elu(builder: Builder, call: Call) -> Variable:
    alpha = call.attribute("alpha", 1.0)
    if not np.isfinite(alpha):
        raise call.unsupported(f"with alpha {alpha}")
    return builder.add(Elu(alpha) if alpha else Relu(), call.variable())
