"""The entry that an ArgMax chooses, as in a policy's log-probability of its own action. That is the largest entry."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.operators.base import Operator
from vere_spec.operators.builder import Builder
from vere_spec.operators.layout import Select
from vere_spec.operators.lookup import Guard
from vere_spec.operators.pooling import largest
from vere_spec.operators.softmax import Softmax
from vere_spec.operators.table import Call, Variable, imports


class ArgMax(Operator):
    """It has no bounds, so it may not be left in a network."""


@dataclass(frozen=True, eq=False)
class _NearTie(Guard):
    """The identity, with an allowance for choosing a logit whose probability is only within rounding of the highest."""

    allowance: float = 0.0  # type: ignore[assignment]


@imports("ArgMax")
def arg_max(builder: Builder, call: Call) -> Variable:
    x = call.variable()
    if x.shape[call.attribute("axis", 0)] != x.size:
        raise call.unsupported("over several rows")
    shape = (1,) * (len(x.shape) - (not call.attribute("keepdims", 1)))
    return replace(builder.add(ArgMax(), x, shape=shape), integer=np.dtype(np.int64))


@imports("GatherElements")
def gather_elements(builder: Builder, call: Call) -> Variable:
    """Behind a Softmax of `k` classes and error `e`, the chosen logit is at most `-log(1 - 2ek) <= 4ek` too low."""
    x, index = call.variable(0), call.variable(1)
    choice = builder.nodes[index.node]
    while isinstance(choice.operator, Select) and len(choice.inputs) == 1 and (choice.operator.index >= 0).all():
        choice = builder.nodes[choice.inputs[0]]
    if isinstance(choice.operator, ArgMax) and index.size == 1 and x.shape[call.attribute("axis", 0)] == x.size:
        scores, top = (
            builder.nodes[choice.inputs[0]],
            largest(builder, x, np.arange(x.size), 1.0).reshaped(*index.shape),
        )
        top = builder.add(Select(np.zeros(1, int), roundings=4), top)  # the choice may have seen more digits
        if choice.inputs == (x.node,):
            return top
        unit = float(builder.format.eps) / 2
        gap = 4 * x.size * Softmax.error(x.size, unit)
        if (
            isinstance(scores.operator, Softmax)
            and scores.operator.rows == 1
            and scores.inputs == (x.node,)
            and gap < 1
        ):
            return builder.add(_NearTie((), gap / unit), top)
    raise call.unsupported("other than of a row's own ArgMax")
