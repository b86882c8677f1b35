"""An activation's enclosing lines, with the slopes and multipliers that alpha- and beta-CROWN optimise.

Those are due to Xu et al. (ICLR 2021) and Wang et al. (NeurIPS 2021).
A relaxation has one free number for each neuron and row, its *dual*. Every dual within `limits` gives a valid bound.
The lines' own rounding is small beside `own` times the magnitudes that the next affine run is charged for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from vere_spec.bounds.batched.cones import Cone, ProductRule, Residual, Secant
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.batched.remainders import Anchored
from vere_spec.bounds.compiled.sparse_state import LOWER_LINE_LOSS
from vere_spec.operators import Activation, Curve, Product, Relu
from vere_spec.operators.activation import Lines
from vere_spec.operators.rowwise import Ball, Simplex
from vere_spec.operators.stairs import Staircase

WIDE_ROW = 1.5
"""A `Ball` stands in for bounds on a row that reach so many times further than it does."""
MULTIPLIER_STEP = 2.4
"""The step in a split's multiplier, in units of the row's typical coefficient. A slope's step is one."""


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
        parts = ((part.name, getattr(self, part.name)) for part in fields(self))
        return replace(self, **{name: change(value) for name, value in parts if isinstance(value, Tensor)})

    @property
    def lines(self) -> Lines | None:
        """Those that `backward` takes without duals, if it treats each neuron by itself."""
        return None

    @property
    def output_gap(self) -> Tensor:
        """As `gap`, for each output."""
        return self.gap

    def tangent(self, moves: Tensor) -> Tensor:
        """About how far the outputs move, if the inputs move by `moves`."""
        return moves * self.slope

    def stretch(self, radii: Tensor) -> Tensor:
        """The most that `tangent` can be, for moves within `radii`."""
        return radii * self.slope.abs()

    def offsets(self, activation: Activation | Product) -> Span:
        """The range of the outputs less `tangent` of the inputs."""
        assert isinstance(activation, Activation)
        return activation.offsets(self.slope, self.lower, self.upper)

    @property
    def start(self) -> Tensor:
        """The duals of plain CROWN."""
        return torch.zeros_like(self.slope)

    @property
    def limits(self) -> Span:
        raise NotImplementedError

    def units(self, rows: Tensor) -> Tensor:
        """The natural size of a step in each dual."""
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
    lower_slope: Tensor

    @property
    def lines(self) -> Lines:
        return Lines(self.lower_slope, 0.0, self.slope, self.intercept)

    @cached_property
    def start(self) -> Tensor:
        return self.lower_slope - self.slope

    @property
    def limits(self) -> Span:
        return (self.leak - self.slope) * self.unstable, torch.where(self.unstable > 0, 1 - self.slope, math.inf)

    def units(self, rows: Tensor) -> Tensor:
        typical = MULTIPLIER_STEP * rows.square().mean(-1, keepdim=True).sqrt()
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
        """A negative coefficient takes the upper line, and loses its whole intercept."""
        return torch.maximum(-rows, rows / LOWER_LINE_LOSS) * self.gap


@dataclass(frozen=True, eq=False)
class Bisected(Relaxation):
    """Its neurons are split at their middle. A positive dual multiplies `x <= upper`, a negative one `lower <= x`."""

    @property
    def limits(self) -> Span:
        return torch.full_like(self.slope, -math.inf), torch.full_like(self.slope, math.inf)

    def split_constraint(self, sign: int) -> tuple[Tensor, Tensor]:
        return torch.full_like(self.slope, sign), self.upper if sign > 0 else self.lower

    @property
    def cut(self) -> Tensor:
        return (self.lower + self.upper) / 2

    def _with_duals(self, moved: Tensor, constant: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        if duals is None:
            return moved, constant
        return moved + duals, constant - dot(duals.clamp(min=0), self.upper) - dot(duals.clamp(max=0), self.lower)

    def _dual_gradient(self, x: Tensor, duals: Tensor) -> Tensor:
        return x - torch.addcmul(x, duals.sign(), 1e6 * (self.upper - self.lower)).clamp_(self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class Band(Bisected):
    """Two fixed lines."""

    lower_slope: Tensor
    lower_intercept: Tensor

    @property
    def lines(self) -> Lines:
        return Lines(self.lower_slope, self.lower_intercept, self.slope, self.intercept)

    def units(self, rows: Tensor) -> Tensor:
        return (rows * (self.slope + self.lower_slope)).square().mean(-1, keepdim=True).sqrt().expand_as(rows)

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        positive, negative = rows.clamp(min=0), rows.clamp(max=0)
        moved = torch.addcmul(positive * self.lower_slope, negative, self.slope)
        constant = dot(positive, self.lower_intercept) + dot(negative, self.intercept)
        return self._with_duals(moved, constant, duals)

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        below = torch.addcmul(self.lower_intercept, self.lower_slope, x)
        above = torch.addcmul(self.intercept, self.slope, x)
        return torch.lerp(above, below, rows.sign().clamp_(min=0)), self._dual_gradient(x, duals)


class Strip(Band):
    """Its lines are parallel."""

    def offsets(self, activation: Activation | Product) -> Span:
        return self.lower_intercept, self.intercept


@dataclass(frozen=True, eq=False)
class Stairs(Band):
    """A step function's band. It is split at a jump, and its lines are mostly level."""

    jump: Tensor

    @property
    def cut(self) -> Tensor:
        return self.jump

    def units(self, rows: Tensor) -> Tensor:
        width = (self.upper - self.lower).mean(-1, keepdim=True).clamp(min=1e-6)
        return (MULTIPLIER_STEP / width * rows.square().mean(-1, keepdim=True).sqrt()).expand_as(rows)


@dataclass(frozen=True, eq=False)
class Planes(Bisected):
    """A product lies within `remainder` of its tangent plane at the centre, `slope`.

    The planes below and above are the means of McCormick's pairs (Math. Programming, 1976), and have half their
    largest gap. `intercept` and `remainder` are [boxes, 1, outputs].
    """

    product: Product
    remainder: Tensor

    @classmethod
    def over(cls, product: Product, lower: Tensor, upper: Tensor) -> Planes:
        centre, radius = (lower + upper) / 2, (upper - lower) / 2
        remainder, wide = product(radius), radius * product.is_unstable(lower, upper)
        gap = 2 * wide * product.gradient(torch.ones_like(remainder), wide)
        if isinstance(product, Anchored):
            anchor = product.centre.to(lower)
            known = torch.fmin(product.remainder.to(lower), product(torch.maximum(upper - anchor, anchor - lower)))
            is_closer = known.sum(-1, keepdim=True) < remainder.sum(-1, keepdim=True)
            centre, remainder = torch.where(is_closer, anchor, centre), torch.where(is_closer, known, remainder)
        return cls(lower, upper, centre, -product(centre), gap, product, remainder)

    @property
    def output_gap(self) -> Tensor:
        return 2 * self.remainder

    def tangent(self, moves: Tensor) -> Tensor:
        return self.product.tangent(moves, self.slope)

    def stretch(self, radii: Tensor) -> Tensor:
        return self.product.tangent(radii, self.slope.abs())

    def offsets(self, activation: Activation | Product) -> Span:
        return self.intercept - self.remainder, self.intercept + self.remainder

    def units(self, rows: Tensor) -> Tensor:
        moved = self.product.gradient(rows, self.slope)
        return 2 * moved.square().mean(-1, keepdim=True).sqrt().expand_as(moved)

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        constant = dot(rows, self.intercept) - dot(rows.abs(), self.remainder)
        return self._with_duals(self.product.gradient(rows, self.slope), constant, duals)

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        return self.tangent(x) + self.intercept - rows.sign() * self.remainder, self._dual_gradient(x, duals)

    def loss(self, rows: Tensor) -> Tensor:
        radius = (self.upper - self.lower) / 2
        return radius * self.product.gradient(rows.abs(), radius)


@dataclass(frozen=True, eq=False)
class Unsplit(Relaxation):
    """Its `gap` is zero, so that its neurons are never split."""

    def units(self, rows: Tensor) -> Tensor:
        return torch.ones_like(rows)

    def split_constraint(self, sign: int) -> tuple[Tensor, Tensor]:
        return self.gap, self.gap

    @property
    def cut(self) -> Tensor:
        return self.gap


@dataclass(frozen=True, eq=False)
class Wedge(Unsplit, Band):
    """A `Cone`'s lines. They come closer where the neurons that give its slopes are split."""

    @property
    def output_gap(self) -> Tensor:
        return (self.slope - self.lower_slope) * (self.lower + self.upper) / 2 + self.intercept - self.lower_intercept

    @property
    def limits(self) -> Span:
        return self.gap, self.gap

    def loss(self, rows: Tensor) -> Tensor:
        return rows.abs() * self.output_gap


@dataclass(frozen=True, eq=False)
class Mixture(Unsplit):
    """Of a `Residual`. Its dual is added to `slope`, the share of the bound that passes through the other run."""

    @property
    def limits(self) -> Span:
        return -self.slope, 1 - self.slope

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        return rows * (self.slope if duals is None else self.slope + duals), rows.new_zeros(())

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        return x * (self.slope + duals), rows * x


@dataclass(frozen=True, eq=False)
class Levelled(Unsplit):
    """Of a `Simplex`: each row of coefficients gives up its mean, weighted by `shares`, as a constant.

    The log-sum-exp that the probabilities have in common then cancels, and their errors meet only the differences.
    """

    simplex: Simplex
    shares: Tensor

    @classmethod
    def over(cls, simplex: Simplex, lower: Tensor, upper: Tensor) -> Levelled:
        middle, zero = simplex.by_row((lower + upper).detach().clamp(min=1e-30)), torch.zeros_like(lower)
        return cls(lower, upper, zero + 1, zero, zero, simplex, (middle / middle.sum(-1, keepdim=True)).flatten(-2))

    @property
    def limits(self) -> Span:
        return self.gap, self.gap

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        level = self.simplex.by_row(rows * self.shares).sum(-1, keepdim=True)
        return (self.simplex.by_row(rows) - level).flatten(-2), level.sum((-2, -1))

    def tangent(self, moves: Tensor) -> Tensor:
        excess = self.simplex.by_row(moves).sum(-1, keepdim=True)
        return moves - (excess * self.simplex.by_row(self.shares)).flatten(-2)

    def stretch(self, radii: Tensor) -> Tensor:
        total = self.simplex.by_row(radii).sum(-1, keepdim=True)
        return radii + (total * self.simplex.by_row(self.shares)).flatten(-2)

    def offsets(self, activation: Activation | Product) -> Span:
        return self.shares, self.shares

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        return self.tangent(x) + self.shares, torch.zeros_like(duals)


@dataclass(frozen=True, eq=False)
class Confined(Mixture):
    """Of a `Ball`. The share of a bound that does not pass through is bounded by the length of each row."""

    ball: Ball
    radius: Tensor

    @classmethod
    def over(cls, ball: Ball, lower: Tensor, upper: Tensor) -> Confined:
        radius, zero = ball.radius.to(lower), torch.zeros_like(lower)
        reach = torch.linalg.vector_norm(ball.by_row(upper - lower).detach(), dim=-1) / 2
        passes = ~(reach.repeat_interleave(ball.width, -1) > WIDE_ROW * radius)
        return cls(lower, upper, passes.to(lower.dtype), zero, zero, ball, radius)

    @property
    def output_gap(self) -> Tensor:
        return 2 * self.radius * (1 - self.slope)

    def offsets(self, activation: Activation | Product) -> Span:
        return -self.output_gap / 2, self.output_gap / 2

    def _rest(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        """The coefficients that do not pass, by row, and their lengths, whose squares may underflow."""
        rest = self.ball.by_row(rows * (1 - self.slope if duals is None else 1 - self.slope - duals))
        return rest, torch.linalg.vector_norm(rest, dim=-1) + torch.finfo(rest.dtype).tiny ** 0.45

    def backward(self, rows: Tensor, duals: Tensor | None) -> tuple[Tensor, Tensor]:
        lengths = self._rest(rows, duals)[1]
        return super().backward(rows, duals)[0], -(lengths * self.radius[..., :: self.ball.width]).sum(-1)

    def forward(self, x: Tensor, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        rest, lengths = self._rest(rows, duals)
        worst = -self.radius * (rest / lengths[..., None]).flatten(-2)
        return torch.addcmul(worst, self.slope + duals, x - worst), rows * (x - worst)


def given(activation: Activation | Product, beside: Sequence[Relaxation]) -> Activation | Product:
    """The activation, with what it takes from the steps that it stands beside."""
    if not beside:
        return activation
    first, second = beside[:2]
    if isinstance(activation, Secant):
        return activation.between(torch.minimum(first.lower, second.lower), torch.maximum(first.upper, second.upper))
    return Residual((beside[2].output_gap < first.gap + second.gap).to(first.gap.dtype))


def relax(activation: Activation | Product, lower: Tensor, upper: Tensor, parallel: bool = False) -> Relaxation:
    """Only a ReLU's lower slope is optimised. Any other activation keeps the lines that it gives.

    With `parallel`, a curve gets a `Strip`. That takes a third of the work, and is as tight over short intervals.
    """
    if isinstance(activation, ProductRule):
        remainder = activation.remainder(lower, upper)
        return Planes(lower, upper, activation.centre, 0 * remainder, 0 * lower, activation, remainder)
    if isinstance(activation, Product):
        return Planes.over(activation, lower, upper)
    if isinstance(activation, Residual) and activation.preferred is not None:
        return Mixture(lower, upper, activation.preferred, *[torch.zeros_like(lower)] * 2)
    if isinstance(activation, Simplex):
        return Levelled.over(activation, lower, upper)
    if isinstance(activation, Ball) and isinstance(activation.radius, Tensor):
        return Confined.over(activation, lower, upper)
    parallel = parallel and isinstance(activation, Curve)
    below, bottom, above, top = (activation.parallel_lines if parallel else activation.lines)(lower, upper)
    if isinstance(activation, Cone):
        return Wedge(lower, upper, above, top, torch.zeros_like(lower), below, bottom)
    if isinstance(activation, Relu):
        unstable = activation.is_unstable(lower, upper).to(lower.dtype)
        side = torch.add(unstable + 1, upper > 0, alpha=-2)
        leak = lower.new_full((1, 1, 1), activation.leak)
        return Triangle(lower, upper, above, top, top, unstable, side, leak, below)
    middle = (lower + upper) / 2
    if isinstance(activation, Staircase):
        gap = (above - below) * middle + top - bottom
        return Stairs(lower, upper, above, top, gap, below, bottom, activation.cut(lower, upper))
    size = (above * middle).abs() + top.abs() if activation.may_fail else 1 + middle.abs()
    gap = (above - below) * middle + top - bottom - 4 * activation.error(size)
    return (Strip if parallel else Band)(lower, upper, above, top, gap.clamp(min=0), below, bottom)
