"""Einsum of two tensors."""

from __future__ import annotations

import math

import numpy as np

from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import sum_of_products
from vere_spec.operators.table import Call, Variable, imports

_DOTS = "0123456789"
"""Names for the axes that an ellipsis stands for, from the last one backwards."""


@imports("Einsum")
def einsum(builder: Builder, call: Call) -> Variable:
    operands = [builder.variable(value) for value in call.arguments if value is not None]
    written, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        raise call.unsupported("without two operands and a stated result")
    terms = list(zip(written.split(","), operands, strict=True))
    dots = [len(x.shape) + 3 - len(term) if "..." in term else 0 for term, x in terms]
    names = [_spelled(term, count) for (term, _), count in zip(terms, dots, strict=True)]
    result = _spelled(result, max(dots))
    inner = sorted(set(names[0] + names[1]) - set(result))
    if any(len(set(axes)) < len(axes) or not set(inner) <= set(axes) for axes in names):
        raise call.unsupported("that takes a diagonal, or sums over one operand alone")
    left, right = (_aligned(x, axes, result, inner) for x, axes in zip(operands, names, strict=True))
    if left.shape[-1] != right.shape[-1]:
        raise call.unsupported("that broadcasts an axis which it sums over")
    return sum_of_products(builder, operands[0], operands[1], left, right)


def _spelled(term: str, dots: int) -> str:
    return term.replace("...", _DOTS[:dots][::-1])


def _aligned(x: Variable, axes: str, result: str, inner: list[str]) -> np.ndarray:
    """The entries of `x` with one axis for each of the result's, and a last one for all that are summed over."""
    sizes = dict(zip(axes, x.shape, strict=True))
    index = x.entries.transpose([axes.index(name) for name in (*result, *inner) if name in sizes])
    return index.reshape(*(sizes.get(name, 1) for name in result), math.prod(sizes[name] for name in inner))
