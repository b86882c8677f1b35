"""Non-linear layers, entry by entry, and the lines that enclose each over an interval.

A relaxation has one free number for each neuron and row, its *dual*. Every dual within `limits` gives a valid bound.
The lines' own rounding is small beside `own` times the magnitudes that the next affine run is charged for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from vere_spec.bounds.batched.linear import Span


def dot(rows: Tensor, vectors: Tensor) -> Tensor:
    """[boxes, rows] from [boxes, rows, size] and [boxes, 1, size]; either may have one box."""
    if len(vectors) == 1:
        return (rows.flatten(0, 1) @ vectors[0, 0]).view(rows.shape[:2])
    return torch.linalg.vecdot(rows, vectors) if rows.shape[1] == 1 else (rows @ vectors.mT)[..., 0]


@dataclass(frozen=True, eq=False)
class Relaxation:
    """Tensors are [boxes, 1, neurons]. The layer lies below `slope * x + intercept`."""

    lower: Tensor
    upper: Tensor
    slope: Tensor
    intercept: Tensor
    gap: Tensor
    """How far apart the enclosing lines are, beyond rounding. Zero where the layer is linear."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{part.name: change(getattr(self, part.name)) for part in fields(self)})

    @property
    def start(self) -> Tensor:
        """The duals of plain CROWN."""
        return torch.zeros_like(self.slope)

    @property
    def limits(self) -> Span:
        raise NotImplementedError

    def units(self, rows: Tensor) -> Tensor:
        """The size of a fair step in each dual."""
        raise NotImplementedError

    def split_constraint(self, sign: int) -> tuple[Tensor, Tensor]:
        """A dual and a position for each neuron: that dual multiplies `sign * (x - position) <= 0`. Zero if none."""
        raise NotImplementedError

    @property
    def cut(self) -> Tensor:
        """Where to split each neuron's interval."""
        raise NotImplementedError

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        """Coefficients on the input, and a constant, that bound `rows @ output` from below."""
        raise NotImplementedError

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        """The output along the lines that `backward` chose, and the bound's gradient in the duals."""
        raise NotImplementedError

    def loss(self, rows: Tensor) -> Tensor:
        """About what each neuron's relaxation costs the bound."""
        return rows.abs() * self.gap


@dataclass(frozen=True, eq=False)
class Triangle(Relaxation):
    """An unstable neuron's dual is its lower slope less `slope`. A stable one's multiplies the sign of its input."""

    unstable: Tensor
    side: Tensor
    """-1 for an active neuron, 1 for an inactive one, else 0: `side * x <= 0`."""
    leak: Tensor

    @cached_property
    def start(self) -> Tensor:
        return (torch.where(self.upper > -self.lower, 1.0, self.leak) - self.slope) * self.unstable

    @property
    def limits(self) -> Span:
        return (self.leak - self.slope) * self.unstable, torch.where(self.unstable > 0, 1 - self.slope, math.inf)

    def units(self, rows: Tensor) -> Tensor:
        typical = 2.4 * rows.square().mean(-1, keepdim=True).sqrt()
        return torch.addcmul(typical, 1 - typical, self.unstable)

    def split_constraint(self, sign: int) -> tuple[Tensor, Tensor]:
        return (sign * self.side).clamp(min=0), self.cut

    @property
    def cut(self) -> Tensor:
        return torch.zeros_like(self.slope)

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        positive = rows.clamp(min=0)
        if duals is None:
            moved = torch.addcmul(rows * self.slope, positive, self.start)
        else:
            moved = torch.addcmul(rows * self.slope, torch.addcmul(self.side, positive, self.unstable), duals)
        return moved, dot(rows - positive, self.intercept)

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        positive = rows.clamp(min=0) * self.unstable
        drop = torch.addcmul(self.intercept, duals, x, value=-1)
        output = torch.addcmul(self.intercept, self.slope, x).addcmul_(positive.sign(), drop, value=-1)
        return output, positive.add_(self.side).mul_(x)

    def loss(self, rows: Tensor) -> Tensor:
        """The upper line's intercept is lost outright. With a tuned slope, the lower line costs little."""
        return torch.maximum(-rows, rows / 100) * self.gap


@dataclass(frozen=True, eq=False)
class Band(Relaxation):
    """Two fixed lines. A positive dual multiplies `x <= upper`, a negative one `lower <= x`."""

    lower_slope: Tensor
    lower_intercept: Tensor

    @property
    def limits(self) -> Span:
        return torch.full_like(self.slope, -math.inf), torch.full_like(self.slope, math.inf)

    def units(self, rows: Tensor) -> Tensor:
        return (rows * (self.slope + self.lower_slope)).square().mean(-1, keepdim=True).sqrt().expand_as(rows)

    def split_constraint(self, sign: int) -> tuple[Tensor, Tensor]:
        return torch.full_like(self.slope, sign), self.upper if sign > 0 else self.lower

    @property
    def cut(self) -> Tensor:
        return (self.lower + self.upper) / 2

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        positive, negative = rows.clamp(min=0), rows.clamp(max=0)
        moved = torch.addcmul(positive * self.lower_slope, negative, self.slope)
        constant = dot(positive, self.lower_intercept) + dot(negative, self.intercept)
        if duals is None:
            return moved, constant
        return moved + duals, constant - dot(duals.clamp(min=0), self.upper) - dot(duals.clamp(max=0), self.lower)

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        below = torch.addcmul(self.lower_intercept, self.lower_slope, x)
        above = torch.addcmul(self.intercept, self.slope, x)
        edge = torch.addcmul(x, duals.sign(), 1e6 * (self.upper - self.lower)).clamp_(self.lower, self.upper)
        return torch.lerp(above, below, rows.sign().clamp_(min=0)), x - edge


@dataclass(frozen=True)
class Activation:
    """A rising function."""

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, lower: Tensor, upper: Tensor) -> Span:
        return self(lower), self(upper)

    def is_unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Where tighter bounds would give a tighter relaxation."""
        raise NotImplementedError

    def offsets(self, slope: Tensor, lower: Tensor, upper: Tensor) -> Span:
        """The range of `f(x) - slope * x` over the interval."""
        raise NotImplementedError

    def relax(self, lower: Tensor, upper: Tensor) -> Relaxation:
        raise NotImplementedError


@dataclass(frozen=True)
class Rectifier(Activation):
    leak: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.leaky_relu(x, self.leak) if self.leak else x.relu()

    def is_unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        return ~((lower >= 0) | (upper <= 0))

    def offsets(self, slope: Tensor, lower: Tensor, upper: Tensor) -> Span:
        """For a slope between the two of the function, and equal to the one in force if the neuron is stable."""
        highest = torch.maximum(upper.clamp(min=0) * (1 - slope), lower.clamp(max=0) * (self.leak - slope))
        return torch.zeros_like(highest), highest

    def relax(self, lower: Tensor, upper: Tensor) -> Triangle:
        unstable = self.is_unstable(lower, upper).to(lower.dtype)
        active = (upper > 0).to(lower.dtype) - unstable
        share = torch.addcmul(active, unstable, upper / ((upper - lower) * unstable + (1 - unstable)))
        leak = lower.new_full((1, 1, 1), self.leak)
        slope = torch.lerp(leak, torch.ones_like(leak), share) if self.leak else share
        intercept = self.offsets(slope, lower, upper)[1]
        return Triangle(lower, upper, slope, intercept, intercept, unstable, 1 - unstable - 2 * active, leak)


@dataclass(frozen=True)
class Curve(Activation):
    """A smooth function, computed to within `error`. Slopes are chosen freely, and intercepts then made valid."""

    error: float
    own: float

    def derivative(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def touching(self, slope: Tensor) -> Span:
        """Where `f(x) - slope * x` has its local minimum, and its local maximum."""
        raise NotImplementedError

    def slopes(self, lower: Tensor, upper: Tensor) -> Span:
        """Of the lines below and above that are closest at the interval's middle."""
        raise NotImplementedError

    def _error(self, value: Tensor) -> Tensor:
        return self.error + self.own * value.abs()

    def _secant(self, lower: Tensor, upper: Tensor) -> Tensor:
        wide = upper - lower > 1e-6
        return torch.where(wide, (self(upper) - self(lower)) / (upper - lower).clamp(min=1e-6), self.derivative(lower))

    def interval(self, lower: Tensor, upper: Tensor) -> Span:
        low, high = self(lower), self(upper)
        return low - self._error(low), high + self._error(high)

    def is_unstable(self, lower: Tensor, upper: Tensor) -> Tensor:
        return ~(self(upper) - self(lower) <= self.error)

    def _extreme(self, slope: Tensor, lower: Tensor, upper: Tensor, highest: bool) -> Tensor:
        inner = self.touching(slope.detach())[highest].clamp(lower, upper)
        x = torch.stack([lower, upper, inner])
        value, line = self(x), slope * x
        error = self._error(value) + self.own * line.abs()
        return (value - line + error).amax(0) if highest else (value - line - error).amin(0)

    def offsets(self, slope: Tensor, lower: Tensor, upper: Tensor) -> Span:
        return self._extreme(slope, lower, upper, False), self._extreme(slope, lower, upper, True)

    def relax(self, lower: Tensor, upper: Tensor) -> Band:
        below, above = self.slopes(lower.detach(), upper.detach())
        bottom, top = self._extreme(below, lower, upper, False), self._extreme(above, lower, upper, True)
        middle = (lower + upper) / 2
        gap = (above - below) * middle + top - bottom - 4 * self._error(1 + middle.abs())
        return Band(lower, upper, above, top, gap.clamp(min=0), below, bottom)


@dataclass(frozen=True)
class SCurve(Curve):
    """`scale * tanh(scale * x) + 1 - scale`: Tanh for a scale of 1 and Sigmoid for 1/2."""

    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        return x.tanh() if self.scale == 1 else x.sigmoid()

    def derivative(self, x: Tensor) -> Tensor:
        share = (-2 * self.scale * x.abs()).sigmoid()
        return 4 * self.scale**2 * share * (1 - share)

    def touching(self, slope: Tensor) -> Span:
        ratio = (slope / self.scale**2).clamp(0, 1)
        distance = ((1 + (1 - ratio).sqrt()) / ratio.sqrt()).log() / self.scale
        return -distance, distance

    def slopes(self, lower: Tensor, upper: Tensor) -> Span:
        return self._lower_slope(lower, upper), self._lower_slope(-upper, -lower)

    def _lower_slope(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The convex envelope follows the curve up to `start`, and then runs straight to the upper end."""
        start = lower
        for _ in range(2):
            start = self.touching(self._secant(start, upper))[0].clamp(lower, upper)
        middle = (lower + upper) / 2
        return torch.where(middle < start, self.derivative(middle), self._secant(start, upper))


@dataclass(frozen=True)
class Softplus(Curve):
    def __call__(self, x: Tensor) -> Tensor:
        return torch.logaddexp(x, torch.zeros_like(x))

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def touching(self, slope: Tensor) -> Span:
        point = slope.clamp(0, 1).logit()
        return point, point

    def slopes(self, lower: Tensor, upper: Tensor) -> Span:
        return self.derivative((lower + upper) / 2), self._secant(lower, upper)
