"""Relaxations of smooth functions for auto_LiRPA. It has none for most of them, and its Sin and Cos cut the curve."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from auto_LiRPA.operators.activation_base import BoundActivation
from torch import Tensor
from torch.nn import functional


class BoundSmooth(BoundActivation):
    """The chord, widened by what the second derivative allows, or else the function's range on the interval."""

    function: Callable[[Tensor], Tensor]
    bend: tuple[float, float]
    """Bounds on the second derivative."""
    span: tuple[float, float]
    """Bounds on the value."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.use_default_ibp = False  # the default takes the function to be monotone

    def forward(self, x: Tensor) -> Tensor:
        return type(self).function(x)

    def _gaps(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """How far the function may lie below and above its chord."""
        gap = (upper - lower) ** 2 / 8
        return self.bend[1] * gap, -self.bend[0] * gap

    def interval_propagate(self, *intervals: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        (below, above), ends = self._gaps(*intervals[0]), [self.forward(end) for end in intervals[0]]
        return (torch.minimum(*ends) - below).clamp(*self.span), (torch.maximum(*ends) + above).clamp(*self.span)

    def bound_relax(self, x: Any, init: bool = False) -> None:
        start, (below, above) = self.forward(x.lower), self._gaps(x.lower, x.upper)
        slope = (self.forward(x.upper) - start) / (x.upper - x.lower).clamp(min=1e-300)
        slope = slope.clamp(-2, 2)  # no function here is as steep, but rounding on a tiny interval may be
        low, high = self.interval_propagate((x.lower, x.upper))
        flat = high - low < below + above
        self.lw = self.uw = torch.where(flat, 0.0, slope)
        self.lb = torch.where(flat, low, start - slope * x.lower - below)
        self.ub = torch.where(flat, high, start - slope * x.lower + above)


class BoundGelu(BoundSmooth):
    bend, span = (-0.12, 0.8), (-0.171, math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate=self.attr.get("approximate", "none"))


def _rule(function: Callable[[Tensor], Tensor], bend: tuple[float, float], span: tuple[float, float]) -> type:
    return type("BoundSmooth", (BoundSmooth,), {"function": function, "bend": bend, "span": span})


RULES = {
    "onnx::Cos": _rule(torch.cos, (-1, 1), (-1, 1)),
    "onnx::Erf": _rule(torch.erf, (-0.97, 0.97), (-1, 1)),
    "onnx::Gelu": BoundGelu,
    "onnx::Sin": _rule(torch.sin, (-1, 1), (-1, 1)),
    "onnx::Softplus": _rule(lambda x: torch.logaddexp(x, torch.zeros_like(x)), (0, 0.25), (0, math.inf)),
}
