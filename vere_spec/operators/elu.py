"""Elu (Clevert et al., ICLR 2016): `x` above zero, and `alpha * (exp(x) - 1)` below. Selu and Celu scale it."""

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
    bends = (0.0, 1e-300)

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


@imports("Elu")
def elu(builder: Builder, call: Call) -> Variable:
    alpha = call.attribute("alpha", 1.0)
    if not np.isfinite(alpha):
        raise call.unsupported(f"with alpha {alpha}")
    return builder.add(Elu(alpha) if alpha else Relu(), call.variable())


@imports("Selu")
def selu(builder: Builder, call: Call) -> Variable:
    """The defaults are float32 numbers."""
    curve = builder.add(Elu(_positive_alpha(call, 1.67326319217681884765625)), call.variable())
    return builder.scale(curve, call.attribute("gamma", 1.05070102214813232421875))


@imports("Celu")
def celu(builder: Builder, call: Call) -> Variable:
    alpha = _positive_alpha(call, 1.0)
    return builder.scale(builder.add(Elu(1.0), builder.scale(call.variable(), 1 / alpha, roundings=2)), alpha)


def _positive_alpha(call: Call, default: float) -> float:
    alpha = call.attribute("alpha", default)
    if not 0 < alpha < np.inf:
        raise call.unsupported(f"with alpha {alpha}")
    return float(alpha)
