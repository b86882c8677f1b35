"""A network's outputs, and CROWN bounds on them, for callers that need no search."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Assembly, Overrides
from vere_spec.bounds.batched.crown import Bounder, Objective, crown, propagate, tighten
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Arithmetic, Rounding


def forward(network: Network, x: Tensor, overrides: Overrides | None = None) -> Tensor:
    """[points, outputs], differentiable in `x` and `overrides`. In float32 for float32 `x`, else in float64."""
    body = network.split_activation()[0] if network.last.keeps_order else network  # a Softmax's steps cost far more
    circuit = Assembly(body, Rounding.of(network, "real"), x.device, overrides).circuit()
    y = circuit.single(x) if x.dtype == torch.float32 else circuit(x.double())
    return y if body is network else network.last(y)


def lower_bounds(
    network: Network,
    lower: Tensor,
    upper: Tensor,
    rows: Tensor,
    overrides: Overrides | None = None,
    arithmetic: Arithmetic = "real",
) -> Tensor:
    """[boxes, rows]: CROWN's lower bounds on `rows @ y`, in float64 and differentiable in `overrides`.

    The boxes are [boxes, inputs], and `rows` is [rows, outputs] or [boxes, rows, outputs]. Gradients also flow through
    the hidden neurons' bounds. A box in which the model may overflow gets minus infinity.
    """
    assembly = Assembly(network, Rounding.of(network, arithmetic), lower.device, overrides)
    circuit, box = assembly.circuit(), _box(assembly, lower.numpy(force=True), upper.numpy(force=True))
    relaxed, _, in_range = propagate(circuit, {0: box}, crown)
    objective = Objective({circuit.last: assembly.tensor(rows).reshape(-1, *rows.shape[-2:])})
    return torch.where(in_range[:, None], crown(relaxed, objective), -torch.inf)


def output_bounds(
    network: Network, lower: np.ndarray, upper: np.ndarray, arithmetic: Arithmetic = "float", bounder: Bounder = crown
) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on each output over one box: the better of CROWN's and the interval's. Infinite if it may overflow."""
    assembly = Assembly(network, Rounding.of(network, arithmetic), "cpu")
    circuit, box = assembly.circuit(), {0: _box(assembly, lower[None], upper[None])}
    if (intervals := propagate(circuit, box, None)).in_range.all():
        circuit = assembly.counted(intervals.relaxed.spans)
    relaxed, span, in_range = propagate(circuit, box, bounder, anchors=True)
    if not in_range.all():
        return np.full(network.outputs, -np.inf), np.full(network.outputs, np.inf)
    low, high = tighten(relaxed, circuit.last, span, torch.ones_like(span[0], dtype=torch.bool), bounder)
    return low.numpy().ravel(), high.numpy().ravel()


def _box(assembly: Assembly, lower: np.ndarray, upper: np.ndarray) -> tuple[Tensor, Tensor]:
    lower, upper = assembly.rounding.box(lower.astype(np.float64), upper.astype(np.float64))
    return assembly.tensor(lower)[:, None], assembly.tensor(upper)[:, None]
