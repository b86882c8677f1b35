"""How far a matrix product strays from its tangent plane, where a zonotope holds its operands.

McCormick's planes let every term of a sum take its worst corner at once. But the entries of a row move together, so
the row lies in an ellipsoid that is far smaller than its box, and two ellipsoids bound the inner product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vere_spec.operators import Product
from vere_spec.operators.base import DOUBLE_UNIT

MOST_WORK = 2**30
"""Of multiplying the ellipsoids' matrices, for all outputs together."""
_TINY = 1e-150


@dataclass(frozen=True, eq=False, kw_only=True)
class Anchored(Product):
    """Throughout one region, it lies within `remainder` [outputs] of its tangent plane at `centre` [operands]."""

    centre: Tensor
    remainder: Tensor


def anchored(
    product: Product, centre: Tensor, blocks: Sequence[Tensor], radius: Tensor, reach: Tensor, own: float
) -> Product:
    """For operands that stray from `centre` by at most `reach`: by the generators in `blocks`, and within `radius`."""
    if product.terms == 1 or product.outputs * product.terms**3 > MOST_WORK:
        return product
    (left, first), (right, second) = (
        _ellipsoids([product.operands(block)[side] for block in blocks], product.operands(radius)[side])
        for side in (0, 1)
    )
    square = torch.linalg.matrix_power(left[:, :, None] @ right[:, None], 2)
    error = 32 * DOUBLE_UNIT * (sum(map(len, blocks)) + product.terms**2 + 16)
    # For shapes P and Q, the inner product's square is at most the largest eigenvalue of PQ, and none is negative.
    largest = ((square * square.mT).sum((-1, -2)) + error) ** (1 / 8) * first[:, :, None] * second[:, None]
    remainder = torch.fmin(largest.ravel(), product(reach)) * (1 + error) + own * product(centre.abs() + reach)
    shape = product.batch, product.rows, product.columns, product.terms
    return Anchored(*shape, product.gain, centre=centre, remainder=remainder)


def _ellipsoids(blocks: Sequence[Tensor], radius: Tensor) -> tuple[Tensor, Tensor]:
    """Shapes [batch, rows, terms, terms] of trace one, and scales [batch, rows], from [factors, batch, rows, terms].

    By Cauchy and Schwarz, `(Σ |x·g|)² <= Σ w * Σ (x·g)² / w` for any positive weights. Each is its generator's length.
    """
    shapes, total = torch.diag_embed(radius), radius.sum(-1)
    for block in blocks:
        generators = block.permute(1, 2, 0, 3).contiguous()
        weights = torch.linalg.vector_norm(generators, dim=-1, keepdim=True) + _TINY
        shapes += (generators / weights).mT @ generators
        total += weights.sum((-1, -2))
    traces = shapes.diagonal(dim1=-2, dim2=-1).sum(-1) + _TINY
    return shapes / traces[..., None, None], traces.sqrt() * total.sqrt()
