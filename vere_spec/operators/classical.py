"""What skl2onnx writes, mostly in the domain `ai.onnx.ml`, as onnxruntime's kernels compute it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from vere_spec.operators.arithmetic import times
from vere_spec.operators.base import Slot
from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import Dense, rows_times
from vere_spec.operators.layout import rearrange
from vere_spec.operators.lookup import LARGEST_INTEGER, Guard, one_hot
from vere_spec.operators.pooling import groups, largest
from vere_spec.operators.power import Power
from vere_spec.operators.relu import absolute
from vere_spec.operators.sigmoid import Sigmoid
from vere_spec.operators.softmax import Softmax
from vere_spec.operators.table import Call, Value, Variable, imports

DOMAIN = "ai.onnx.ml"
OTHER_MODELS = {"TreeEnsemble": "a tree ensemble", "SVM": "a support vector machine"}
"""By the start of the operator's name."""

_SINGLE = np.dtype(np.float32)
_LEAST_SQUARES = 1e-20
"""Beside a sum of squares this large, a square that underflows stands for under 2e-9 of the norm."""
_NEARLY_ZERO = 1.1e-7
"""SOFTMAX_ZERO leaves out the scores within 1e-7 of zero."""


class TwoClasses(Sigmoid):
    """Of `-z` and `z`: a binary classifier's probabilities. The allowance also covers `1 - p`, and a Normalizer."""

    allowance = 20


def two_classes(builder: Builder, logit: Variable) -> Variable:
    return builder.add(TwoClasses(), _mirrored(builder, logit))


def _mirrored(builder: Builder, score: Variable) -> Variable:
    return builder.scale(score, np.array([-1.0, 1.0]), roundings=0)


imports("ArrayFeatureExtractor")(rearrange)


@imports("ZipMap")
def zip_map(builder: Builder, call: Call) -> Variable:
    return call.variable()


@imports("Imputer")
def imputer(builder: Builder, call: Call) -> Variable:
    """A proof shows that no value is NaN, so that there is nothing to replace."""
    if not np.isnan(call.attribute("replaced_value_float", 0.0)):
        raise call.unsupported("of another value than NaN")
    return call.variable()


@imports("Scaler")
def scaler(builder: Builder, call: Call) -> Variable:
    x, offset, scale = call.variable(), np.array(call.attribute("offset")), np.array(call.attribute("scale"))
    if len(x.shape) > 2 and len(scale) > 1:
        raise call.unsupported("of more than two dimensions")
    builder.types.add(_SINGLE)
    shifted = builder.scale(x, shift=-offset, roundings=2)
    return builder.scale(shifted, scale, roundings=2)


@imports("Normalizer")
def normalizer(builder: Builder, call: Call) -> Variable:
    """Dividing probabilities by their sum is one more way to compute them, which their allowances cover.

    The kernel passes on a row whose norm is zero. That is never proved.
    """
    x, norm = call.variable(), call.attribute("norm", "MAX")
    if x.size != x.shape[-1]:
        raise call.unsupported("of several rows")
    builder.types.add(_SINGLE)
    before = builder.nodes[x.node].operator
    if norm == "L1" and (isinstance(before, TwoClasses) or (isinstance(before, Softmax) and before.rows == 1)):
        return x
    if norm == "MAX":
        return times(builder, x, builder.add(Power(-1), largest(builder, x, np.arange(x.size), 1.0)))
    terms = absolute(builder, call) if norm == "L1" else builder.add(Power(2), x)
    total = rows_times(builder, terms, np.ones((1, x.size)), None)
    if norm == "L1":
        return times(builder, x, builder.add(Power(-1), total))
    # The kernel takes the root of x^2 / total. Passing through 1 allows for the absolute error where that underflows.
    y = times(builder, x, builder.add(Power(-0.5), builder.add(Guard(((-np.inf, _LEAST_SQUARES),)), total)))
    return builder.scale(builder.scale(y, shift=1.0), shift=-1.0)


@imports("ReduceProd")
def monomials(builder: Builder, call: Call) -> Variable:
    """As PolynomialFeatures writes them. With more factors, their order would decide what overflows."""
    x, index = call.variable(), groups(call)
    if index.shape[-1] > 2:
        raise call.unsupported("of more than two factors")
    return reduce(partial(times, builder), (builder.select(factor, x) for factor in np.moveaxis(index, -1, 0)))


@imports("OneHotEncoder")
def one_hot_encoder(builder: Builder, call: Call) -> Variable:
    builder.types.add(_SINGLE)
    return one_hot(builder, call, 0, call.attribute("cats_int64s"), not call.attribute("zeros", 1))


@imports("LabelEncoder")
def label_encoder(builder: Builder, call: Call) -> Variable:
    keys, values = call.attribute("keys_int64s"), call.attribute("values_int64s")
    default = call.attribute("default_int64", -1)
    if (
        not keys
        or not values
        or call.attribute("default_tensor")
        or max(map(abs, (*values, default))) > LARGEST_INTEGER
    ):
        raise call.unsupported("other than from integers to integers")
    chosen = rows_times(builder, one_hot(builder, call, 0, keys, False), np.array([values]) - float(default), None)
    return replace(builder.scale(chosen, shift=default).reshaped(*call.variable().shape), integer=np.dtype(np.int64))


@imports("LinearRegressor")
def linear_regressor(builder: Builder, call: Call) -> Variable:
    targets, transform = call.attribute("targets", 1), call.attribute("post_transform", "NONE")
    if targets == 1 and transform != "NONE":
        raise call.unsupported(f"of one target with {transform}, where onnxruntime departs from the standard")
    return _transformed(builder, call, _scores(builder, call, *_parameters(call, targets)))


@imports("LinearClassifier")
def linear_classifier(builder: Builder, call: Call) -> list[Value | None]:
    """The label, which is no part of a network, and the scores. A repair keeps two opposite rows opposite."""
    weight, bias = _parameters(call, len(call.attribute("intercepts", ())))
    transform, is_mirrored = call.attribute("post_transform", "NONE"), len(bias) == 2 and bias[0] == -bias[1]
    is_mirrored = is_mirrored and np.array_equal(weight[0], -weight[1])
    if len(bias) > 1 and not is_mirrored:
        return [None, _transformed(builder, call, _scores(builder, call, weight, bias))]
    score = _scores(builder, call, weight[-1:], bias[-1:], is_mirrored)
    if transform == "LOGISTIC":
        return [None, two_classes(builder, score)]
    if is_mirrored or transform == "PROBIT":
        return [None, _transformed(builder, call, _mirrored(builder, score))]
    return [None, builder.scale(score, np.array([-1.0, 1.0]), np.array([1.0, 0.0]))]  # whatever the transform


def _parameters(call: Call, rows: int) -> tuple[np.ndarray, np.ndarray]:
    x, weight = call.variable(), np.array(call.attribute("coefficients"))
    bias = np.array(call.attribute("intercepts", [0.0] * rows))
    if weight.size != rows * x.size or x.size != x.shape[-1] or len(x.shape) > 2 or len(bias) != rows:
        raise call.unsupported("other than over one row, with a coefficient for each entry")
    return weight.reshape(rows, x.size), bias


def _scores(builder: Builder, call: Call, weight: np.ndarray, bias: np.ndarray, mirrored: bool = False) -> Variable:
    def slot(name: str, parameter: np.ndarray) -> Slot | None:
        found = Slot(call.proto.output[-1], (parameter.size,), _SINGLE, attribute=name, mirrored=mirrored)
        return found if call.attribute(name) else None

    builder.types.add(_SINGLE)
    slots = slot("coefficients", weight), slot("intercepts", bias)
    layer = Dense(weight, bias, weight_slot=slots[0], bias_slot=slots[1], roundings=weight.shape[1] + 2)
    return builder.add(layer, call.variable(), shape=(1, len(bias)))


def _transformed(builder: Builder, call: Call, scores: Variable) -> Variable:
    transform = call.attribute("post_transform", "NONE")
    if transform == "SOFTMAX_ZERO":
        scores = builder.add(Guard(((-_NEARLY_ZERO, _NEARLY_ZERO),)), scores)
    if transform == "PROBIT":
        raise call.unsupported("with PROBIT, which onnxruntime only approximates")
    return scores if transform == "NONE" else builder.add(Sigmoid() if transform == "LOGISTIC" else Softmax(), scores)
