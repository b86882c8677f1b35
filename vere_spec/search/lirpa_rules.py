"""Our own curves as rules for auto_LiRPA. It has none for most of them, and its Sin and Cos cut the curve."""

from __future__ import annotations

from typing import Any

from auto_LiRPA.operators.activation_base import BoundActivation
from torch import Tensor

from vere_spec.operators import Curve
from vere_spec.operators.gated import ERF_GELU, TANH_GELU
from vere_spec.operators.sigmoid import Erf
from vere_spec.operators.sine import Cos, Sin
from vere_spec.operators.softplus import Softplus


class BoundSmooth(BoundActivation):
    curve: Curve

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.use_default_ibp = False  # the default takes the function to be monotone
        if self.attr.get("approximate") == "tanh":
            self.curve = TANH_GELU

    def forward(self, x: Tensor) -> Tensor:
        return self.curve(x)

    def interval_propagate(self, *intervals: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self.curve.interval(*intervals[0])

    def bound_relax(self, x: Any, init: bool = False) -> None:
        self.lw, self.lb, self.uw, self.ub = self.curve.lines(x.lower, x.upper)


_CURVES = {"Cos": Cos(), "Erf": Erf(), "Gelu": ERF_GELU, "Sin": Sin(), "Softplus": Softplus()}
RULES = {f"onnx::{kind}": type("BoundSmooth", (BoundSmooth,), {"curve": curve}) for kind, curve in _CURVES.items()}
