"""Activations that exporters write as several nodes. Read as one curve, they get far tighter bounds than as a product.

A curve takes the file's own constants, so over the reals it is exactly what the nodes compute.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from vere_spec.operators.builder import Builder
from vere_spec.operators.gated import ERF_GELU, SIXTH, TANH_GELU, ErfGelu, Gated, HardSwish, Mish, Silu, TanhGelu
from vere_spec.operators.relu import hard_sigmoid_line
from vere_spec.operators.softplus import Softplus
from vere_spec.operators.table import Call, Value, Variable, recognises

Term = tuple[int, int]
"""The powers of the input and of the gate."""
Polynomial = dict[Term, float]
"""The coefficient of each term. It is empty for a tensor that is no such polynomial."""
ONE, X, CUBE, GATE, GATED = (0, 0), (1, 0), (3, 0), (0, 1), (1, 1)

DEPTH = 5
"""How many arithmetic nodes may follow each other. The curves' allowance covers their roundings."""
LEAST_THRESHOLD = 10.0
"""Softplus counts as one curve if it turns into `x` no earlier than this."""
_ARITHMETIC = ("Add", "Div", "Mul", "Pow")
_NEARLY_GELU = "in a Gelu whose constants are slightly off, which onnxruntime would correct"


@recognises("Mul")
def gated(builder: Builder, call: Call) -> Variable | None:
    """`factor * x * gate(x)`, in any order. Of the products with a constant, only Gelu's last half belongs to it."""
    constants = [value for value in call.arguments if isinstance(value, np.ndarray)]
    if constants and not _is_near(builder, _scalar(constants[0]), 0.5):
        return None
    for gate in dict.fromkeys(each for value in call.variables for each in _sources(builder, value, DEPTH - 1)):
        if not (origin := _origin(builder, gate, "Erf", "HardSigmoid", "Sigmoid", "Tanh")):
            continue
        if origin.proto.op_type == "Tanh":
            origin = _origin(builder, origin.variable(), "Softplus") or origin
        for x in sorted(dict.fromkeys(_sources(builder, origin.variable(), DEPTH)), key=lambda x: -x.node):
            inner = _polynomial(builder, origin.variable(), {x: X})
            outer = _expanded(builder, call, {x: X, gate: GATE}, DEPTH)
            if (found := _curve(builder, origin, inner, outer)) and (not constants or _is_near(builder, found[1], 1)):
                largest = (float(builder.format.max) / (4 * _most(builder))) ** (1 / max(inner)[0])
                y = builder.add(replace(found[0], largest=largest), x, shape=_shape(call))
                return builder.scale(y, found[1])
    return None


def _curve(builder: Builder, gate: Call, inner: Polynomial, outer: Polynomial) -> tuple[Gated, float] | None:
    """The curve and its factor, given the gate's argument and the product."""
    kind, rate = gate.proto.op_type, inner.get(X, 0.0)
    is_signed = kind in ("Erf", "Tanh")
    terms = {X, CUBE} if kind == "Tanh" else {X}, {X, GATED} if is_signed else {GATED}
    if (set(inner), set(outer)) != terms or (is_signed and not _is_near(builder, outer[X], outer[GATED])):
        return None
    curve: Gated
    if kind == "HardSigmoid":
        slope, offset = hard_sigmoid_line(gate)
        if not (1 / _most(builder) < slope <= 1 and 0 <= offset <= 1):
            return None
        curve, usual = HardSwish(slope * rate, offset), [(slope * rate, SIXTH), (offset, 0.5)]
    elif kind == "Tanh":
        if not math.isclose(cubic := inner[CUBE] / rate**3, TANH_GELU.cubic, rel_tol=0.1):
            return None
        curve, usual = TanhGelu(rate, cubic), [(rate, TANH_GELU.rate), (cubic, TANH_GELU.cubic)]
    else:
        curve = {"Erf": ErfGelu, "Sigmoid": Silu, "Softplus": Mish}[kind](rate)
        usual = [(rate, ERF_GELU.rate if is_signed else 1.0)]
    if is_signed and outer[X] != outer[GATED]:
        raise gate.unsupported(_NEARLY_GELU)
    factor = outer[GATED] * (1 + is_signed)
    drift = sum(abs(own / other - 1) for own, other in (*usual, (factor, 1)) if _is_near(builder, own, other))
    return replace(curve, drift=2 * drift), factor


@recognises("Where")
def thresholded_softplus(builder: Builder, call: Call) -> Variable | None:
    """torch's `where(beta * x > threshold, x, softplus(beta * x) / beta)`."""
    condition, x, otherwise = call.arguments
    if not (test := _origin(builder, condition, "Greater")) or not isinstance(x, Variable):
        return None
    scaled, threshold = test.arguments[0], _scalar(test.arguments[1])
    for gate in _sources(builder, otherwise, 1):
        if (origin := _origin(builder, gate, "Softplus")) and origin.variable() == scaled:
            inner, outer = _polynomial(builder, scaled, {x: X}, 1), _polynomial(builder, otherwise, {gate: GATE}, 1)
            fits = inner.keys() == {X} and outer.keys() == {GATE} and abs(inner[X] * outer[GATE] - 1) < 1e-15
            if fits and threshold >= LEAST_THRESHOLD:
                y = builder.add(Softplus(threshold=threshold), origin.variable(), shape=_shape(call))
                return builder.scale(y, outer[GATE], roundings=2)
    return None


def _is_near(builder: Builder, value: float, usual: float) -> bool:
    """onnxruntime fuses a Gelu whose constants are within 1e-5 of the usual ones, and then uses those instead."""
    return math.isclose(value, usual, rel_tol=1e-4 + 8 * float(builder.format.eps))


def _most(builder: Builder) -> float:
    """With every coefficient between this and its inverse, nothing cancels, and an underflow stays below a roundoff."""
    return float(builder.format.max) ** 0.375


def _scalar(value: Value | None) -> float:
    return float(value.item()) if isinstance(value, np.ndarray) and value.size == 1 else math.nan


def _shape(call: Call) -> tuple[int, ...]:
    return np.broadcast_shapes(*(value.shape for value in call.arguments if value is not None))


def _origin(builder: Builder, value: Value | None, *kinds: str) -> Call | None:
    call = builder.origins.get(value) if isinstance(value, Variable) else None
    return call if call and call.proto.op_type in kinds else None


def _sources(builder: Builder, value: Value | None, depth: int) -> Iterator[Variable]:
    """The variable itself, and those that at most `depth` arithmetic nodes turn into it."""
    if isinstance(value, Variable):
        yield value
    if depth and (call := _origin(builder, value, *_ARITHMETIC)):
        for argument in call.variables:
            yield from _sources(builder, argument, depth - 1)


def _polynomial(
    builder: Builder, value: Value | None, terms: Mapping[Variable, Term], depth: int = DEPTH
) -> Polynomial:
    if not isinstance(value, Variable):
        return {ONE: _scalar(value)} if _scalar(value) > 0 else {}
    if value in terms:
        return {terms[value]: 1.0}
    call = _origin(builder, value, *_ARITHMETIC)
    return _expanded(builder, call, terms, depth) if call and depth else {}


def _expanded(builder: Builder, call: Call, terms: Mapping[Variable, Term], depth: int) -> Polynomial:
    left, right = (_polynomial(builder, value, terms, depth - 1) for value in call.arguments)
    kind, number, most = call.proto.op_type, _scalar(call.arguments[1]), _most(builder)
    found: Polynomial = {}
    if kind == "Mul":
        found = _times(left, right)
    elif kind == "Add" and left and right:
        found = {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
    elif kind == "Div" and number:
        found = _times(left, {ONE: 1 / number})
    elif kind == "Pow" and number in (2, 3):
        found = reduce(_times, [left] * int(number))
    elif kind == "Pow" and left and _is_near(builder, number, 3):
        raise call.unsupported(_NEARLY_GELU)
    return found if all(1 / most < coefficient < most for coefficient in found.values()) else {}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    found: Polynomial = defaultdict(float)
    for (first, a), (second, b) in product(left.items(), right.items()):
        found[first[0] + second[0], first[1] + second[1]] += a * b
    return dict(found)
