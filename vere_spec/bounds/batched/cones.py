"""How an activation's output changes when its input changes by `d`: by `d` times one of its slopes on the way.

That bounds the difference between two runs, as ReluDiff (Paulsen et al., ICSE 2020) and NeuroDiff (Paulsen et al., ASE
2020) do, and in the limit it bounds a derivative.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vere_spec.operators import Activation, Product


@dataclass(frozen=True, eq=False)
class Cone(Activation):
    """Any value within `slack` of `slope * d`, for a slope from `least` to `most`. Each is [boxes, 1, neurons]."""

    least: Tensor
    most: Tensor
    slack: Tensor | float = 0.0

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        corners = torch.stack([slope * end for slope in (self.least, self.most) for end in (lower, upper)])
        return corners.amin(0) - self.slack, corners.amax(0) + self.slack

    def is_unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        return self.most > self.least

    def slopes(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The chords. The cone's lower edge is concave, and its upper edge convex."""
        positive = upper.clamp(min=0)
        width = positive - lower.clamp(max=0)
        turn = (self.most - self.least) * positive / (width + (width == 0))
        return self.most - turn, self.least + turn

    def offsets(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return Cone(self.least - slope, self.most - slope, self.slack).interval(lower, upper)


@dataclass(frozen=True, eq=False)
class Secant(Activation):
    """Stands for the `Cone` from the difference of two steps' inputs to that of their outputs."""

    first: Activation
    second: Activation
    """The same function as `first`, perhaps with another allowance."""
    is_piecewise_linear = True

    def __call__(self, x: Tensor) -> Tensor:
        return 0 * x

    def between(self, lower: Tensor, upper: Tensor) -> Cone:
        """Where both inputs lie in this interval."""
        slack = self.first.largest_error(lower, upper) + self.second.largest_error(lower, upper)
        return Cone(*self.first.slope_range(lower, upper), slack)


@dataclass(frozen=True, eq=False)
class Residual(Activation):
    """Its input is zero: a run's value by way of the other run and a `Secant`, less that value itself.

    So any multiple of the input is as good as the output, and a bound may pass through either way or a mixture.
    """

    preferred: Tensor | None = None
    """One where the way through the other run looks tighter, and else zero."""
    is_piecewise_linear = True

    def __call__(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self(lower), self(upper)

    def is_unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.zeros_like(lower, dtype=torch.bool)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductRule(Product):
    """A product's derivative from its operands' derivatives, where the operands are within `radius` of `centre`."""

    centre: Tensor
    radius: Tensor

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        middle = self.tangent((lower + upper) / 2, self.centre)
        reach = self.tangent((upper - lower) / 2, self.centre.abs()) + self.remainder(lower, upper)
        return middle - reach, middle + reach

    def remainder(self, lower: Tensor, upper: Tensor) -> Tensor:
        """How far it lies from its value at `centre`."""
        return self.tangent(torch.maximum(-lower, upper), self.radius)

    def magnitude(self, x: Tensor) -> Tensor:
        return self.tangent(x, self.centre.abs() + self.radius)
