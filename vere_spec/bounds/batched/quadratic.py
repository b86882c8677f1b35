"""The remainders of all products as one quadratic form in the free inputs.

CROWN charges each product the most that it can leave its tangent plane. Their weighted sum is often far smaller, or
convex, as for a Lyapunov function. It is made convex by a diagonal shift, as in alpha-BB (Adjiman et al., 1998), and
then lies above its tangent plane at any point.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Planes, dot
from vere_spec.bounds.batched.crown import Relaxed, Trace
from vere_spec.bounds.batched.forms import Forms

SWEEPS = 3
"""Of coordinate descent, towards the point where the tangent plane gives the highest bound."""


class Correction(NamedTuple):
    """A trace's plane stays a lower bound with `constant + slopes @ e` added, where the box is `-1 <= e <= 1`."""

    constant: Tensor  # [boxes, rows]
    slopes: Tensor  # [boxes, rows, free inputs]
    losses: Tensor
    """[boxes, rows, free inputs]: about what each input's width still costs."""
    unexplained: Tensor
    """[boxes, rows]: the share of the remainders that is not in the quadratic form."""


def quadratic_correction(relaxed: Relaxed, forms: Forms, trace: Trace, slopes: Tensor) -> Correction | None:
    """For a trace without duals, whose plane has these `slopes` in `e`. None if it passed no product."""
    form = slopes.new_zeros(*slopes.shape, slopes.shape[-1])
    charged = rest = whole = slopes.new_zeros(())
    for step, rows in trace.coefficients.items():
        if isinstance(part := relaxed.relaxations.get(step), Planes):
            source, product, sizes = relaxed.circuit.steps[step].inputs[0], part.product, rows.abs()
            moves = forms.on_inputs(source)[:, None]
            form = form + moves @ product.gradient(rows[:, :, None], moves).mT / 2
            reach = moves.abs().sum(2)
            most = product(reach + forms.rest(source, part.slope))
            charged, whole = charged + dot(sizes, part.remainder), whole + dot(sizes, most)
            rest = rest + dot(sizes, most - product(reach))
    if not charged.ndim:
        return None
    root, shift = _convex_part(form.nan_to_num(0, 0, 0))
    convex = root @ root.mT
    gradient = _lowest_point(root, convex, slopes)[..., None, :] @ root
    # For any `root` and `gradient`, `|e @ root - gradient|^2 >= 0`. What `convex` leaves of the form is charged.
    left = form - convex
    loss = left.abs().sum(-1).sum(-1) - left.diagonal(0, -2, -1).clamp(min=0).sum(-1) + gradient.square().sum((-2, -1))
    own = relaxed.circuit.rounding.own * (charged + whole + 4 * root.abs().sum(-2).square().sum(-1))
    tilt = 2 * (gradient * root).sum(-1)
    return Correction(charged - rest - loss - own, tilt, shift + form.abs().sum(-1) / 3, rest / charged)


def _convex_part(form: Tensor) -> tuple[Tensor, Tensor]:
    """A Cholesky factor of `form + diag(shift)`, and the shift, which is shared out by the sizes of the rows."""
    sizes = form.abs().sum(-1) + 1e-150
    scales = sizes.sqrt()
    lowest = torch.linalg.eigvalsh(form / scales[..., None] / scales[..., None, :])[..., :1]
    shift = (1e-9 - lowest).clamp(min=0) * sizes
    return torch.linalg.cholesky_ex(form + shift.diag_embed()).L.tril(), shift


def _lowest_point(root: Tensor, convex: Tensor, slopes: Tensor) -> Tensor:
    """About where `slopes @ e + e @ convex @ e` is least in the box."""
    diagonal = convex.diagonal(0, -2, -1)
    pulls, starts = (convex - diagonal.diag_embed()) / diagonal[..., None], -slopes / (2 * diagonal)
    point = torch.cholesky_solve(slopes[..., None] / -2, root)[..., 0].nan_to_num(0).clamp(-1, 1)
    for i in [*range(point.shape[-1])] * SWEEPS:
        point[..., i] = (starts[..., i] - torch.linalg.vecdot(pulls[..., i, :], point)).clamp_(-1, 1)
    return point
