"""How far a floating-point run of a network can stray from exact arithmetic.

A runtime may reorder or fuse any run of affine operators. Whatever it does, each result is a sum of products in which
a term meets at most `n = Network.roundings[node]` roundings. So it is within `((1 + u)^n - 1) * m` of the exact value,
where `u` is the unit roundoff and the magnitude `m` is the same run with all parameters and inputs made non-negative.
Provers add that error once per run: where it feeds a non-linear operator or the output.

Where a term is multiplied by `k > 1` constants, a runtime may form products that the graph as written never does. Each
is at most `Network.gain` times a magnitude or one, so the ceiling is lowered by that gain. And each has at most `k`
factors, so with the `k`-th root of the underflow threshold added to every factor, its relative error covers underflow.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Curve
from vere_spec.operators.base import DOUBLE_UNIT

Arithmetic = Literal["float", "real"]

NONLINEAR_ERROR = 16
"""About how far a non-linear operator errs, in unit roundoffs. Proofs use each operator's own allowance instead."""


@dataclass(frozen=True)
class Rounding:
    unit: float
    """The model's unit roundoff; zero in real arithmetic."""
    own: float
    """The relative error of a prover's own float64 sums, which have at most one term per neuron."""
    floor: float
    """Added to every magnitude and absolute parameter, so that the relative error covers underflow too."""
    ceiling: float
    """A magnitude above this may overflow, and nothing is proved."""
    input_type: np.dtype | None

    @classmethod
    def of(cls, network: Network, arithmetic: Arithmetic) -> Rounding:
        own = 4 * DOUBLE_UNIT * (sum(node.size for node in network.nodes) + sum(network.roundings) + 64)
        if arithmetic == "real":
            ceilings = (node.operator.ceiling for node in network.nodes if isinstance(node.operator, Affine))
            return cls(0.0, own, 1e-150, min([1e150, *ceilings]), None)
        limits = np.finfo(network.precision)
        unit = float(limits.eps) / 2
        # Hardware may flush float32 and float64 subnormals to zero. It keeps those of float16.
        smallest = float(limits.smallest_subnormal if network.precision == np.float16 else limits.tiny)
        gain = network.gain if network.products > 1 else 1.0
        ceiling = float(limits.max) / _growth(unit, max(network.roundings)) / gain
        if not ceiling > 1:  # a product of constants may overflow by itself
            return cls(unit, own, 1.0, 0.0, network.input_type)
        underflow = smallest / unit * gain
        floor = max(1e-150, underflow, underflow ** (1 / max(1, network.products)))
        return cls(unit, own, floor, min(1e150, ceiling), network.input_type)

    def relative(self, roundings: int) -> float:
        """The error of an affine run, as a share of its magnitude."""
        return math.expm1(min(700, roundings * math.log1p(self.unit))) * (1 + self.own) + self.own

    def errors(self, network: Network, values: list[np.ndarray]) -> list[np.ndarray]:
        """About how far each node of a `trace` may err by itself; NaN if it may overflow. No proof rests on this."""
        errors, magnitudes = [np.zeros(())], [np.abs(values[0])]
        for node, value in zip(network.nodes[1:], values[1:], strict=True):
            if isinstance(node.operator, Affine):
                magnitude = node.operator.absolute(self.floor).forward(*(magnitudes[i] for i in node.inputs))
                error = np.where(magnitude < self.ceiling, self.relative(node.operator.roundings) * magnitude, np.nan)
            else:
                magnitude, error = np.abs(value), np.array(NONLINEAR_ERROR * (self.unit + DOUBLE_UNIT))
                grows = isinstance(node.operator, Curve) and node.operator.grows
                error = error * magnitude if node.operator.may_fail and not grows else error
            errors.append(error)
            magnitudes.append(magnitude)
        return errors

    def box(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A box that holds every input of a region as the network sees it: after the cast to its input type.

        Bounds are the float64 nearest to the exact ones. In real arithmetic `own` covers that difference.
        """
        return (lower, upper) if self.input_type is None else cast_box(lower, upper, self.input_type)

    def input_slack(self, coefficients: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """[rows]: how far the input's cast, and our own sum, can move `coefficients @ x` within a box."""
        cast = 0.0 if self.input_type is None else float(np.finfo(self.input_type).eps)
        tiny = 0.0 if self.input_type is None else float(np.finfo(self.input_type).tiny)
        return np.abs(coefficients) @ (np.maximum(-lower, upper) + tiny) * (cast + self.own)


@np.errstate(over="ignore")
def cast_box(lower: np.ndarray, upper: np.ndarray, kind: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    if kind == np.float64:
        return lower, upper
    outer = np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf)
    return outer[0].astype(kind).astype(float), outer[1].astype(kind).astype(float)


def _growth(unit: float, roundings: int) -> float:
    return 2 * math.exp(min(700, roundings * unit))
