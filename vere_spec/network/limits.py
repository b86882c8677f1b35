"""Limits that an output cannot pass whatever the rounding, such as 1 for `1 - relu(x)`.

A Relu, Clip, Min or Max only picks among its arguments. Behind it, moving entries and scaling by a power of two are
exact. One other product or sum is still monotone, so it stays within the limit rounded outwards. After a second one
nothing is known, since a runtime may reorder the two.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Relu, Scale, Select
from vere_spec.operators.stairs import Staircase


class _Limit(NamedTuple):
    value: float = math.inf
    is_picked: bool = True
    """Nothing has been rounded since the entry was picked."""


def output_limit(network: Network, output: int, sign: int) -> float:
    """What `sign * y[output]` never exceeds, in either arithmetic. Infinite if nothing is known."""
    return _limit(network, len(network.nodes) - 1, output, sign).value


def _limit(network: Network, index: int, entry: int, sign: int) -> _Limit:
    node = network.nodes[index]
    operator, stated = node.operator, sign * np.broadcast_to(node.limits[sign > 0], node.size).item(entry)
    if math.isfinite(stated):
        return _Limit(_rounded_up(Fraction(stated), network.precision))
    if isinstance(operator, Relu) and not operator.leak:
        return _Limit(max(0.0, _limit(network, node.inputs[0], entry, sign).value) if sign > 0 else 0.0)
    if isinstance(operator, Staircase):
        return _Limit(sign * operator.limits[sign > 0])
    if isinstance(operator, Select):
        place = int(operator.index[entry])
        for source in node.inputs:
            if 0 <= place < network.nodes[source].size:
                return _limit(network, source, place, sign)
            place -= network.nodes[source].size
        return _Limit(0.0)
    if isinstance(operator, Scale) and not operator.weight_slot and not operator.bias_slot:
        weight, bias = sign * operator.weight.item(entry), sign * operator.bias.item(entry)
        before = _limit(network, node.inputs[0], entry, 1 if weight > 0 else -1)
        if all(map(math.isfinite, (weight, bias, before.value))):
            return _scaled(before, operator, abs(weight), bias, network.precision)
    return _Limit()


def _scaled(limit: _Limit, operator: Scale, weight: float, bias: float, precision: np.dtype) -> _Limit:
    """A quotient or a BatchNormalization counts as several roundings, as its weight is itself rounded."""
    is_zero = limit.is_picked and not limit.value
    is_exact = is_zero or (math.frexp(weight)[0] == 0.5 and bool(np.all(operator.factor == 1)))
    roundings = (0 if is_exact else max(1, operator.roundings)) + bool(bias)
    if roundings > limit.is_picked:
        return _Limit()
    value = _rounded_up(Fraction(weight) * Fraction(limit.value) + Fraction(bias), precision)
    return _Limit(value, limit.is_picked and not roundings)


def _rounded_up(exact: Fraction, precision: np.dtype) -> float:
    """Infinite outside the type's normal range, where a value may overflow or be flushed to zero."""
    kind = np.finfo(precision)
    if exact and not float(kind.tiny) <= abs(exact) <= float(kind.max):
        return math.inf
    nearest = precision.type(float(exact))
    return float(nearest if Fraction(float(nearest)) >= exact else np.nextafter(nearest, kind.max))
