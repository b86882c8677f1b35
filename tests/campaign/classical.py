"""Rows for classifiers' heads, and for `ai.onnx.ml`, whose kernels give float32: a float16 graph casts round them."""

import numpy as np
from onnx import TensorProto

DOMAIN = "ai.onnx.ml"


def in_float32(form):
    def step(g, x):
        x = g.reshape(x, 1, x.size)
        if g.dtype == np.float64:
            return g.node("Relu", g.index([1]), domain=DOMAIN)  # which is refused
        if g.dtype == np.float32:
            return form(g, x)
        return g.node("Cast", form(g, g.node("Cast", x, to=TensorProto.FLOAT)), to=TensorProto.FLOAT16)

    return step


def scaler(g, x):
    size = g.pick(1, x.size)
    return g.node("Scaler", x, offset=g.values(size).tolist(), scale=g.values(size).tolist(), domain=DOMAIN)


def linear(g, kind, x, rows, mirrored=False, **attributes):
    weight, bias = g.values(rows, x.size), g.values(rows)
    if mirrored:
        weight[0], bias[0] = -weight[1], -bias[1]
    return g.node(kind, x, coefficients=weight.ravel().tolist(), intercepts=bias.tolist(), domain=DOMAIN, **attributes)


def regressor(g, x):
    rows = g.pick(1, 2, 3)
    transform = g.pick("NONE", "LOGISTIC", "SOFTMAX") if rows > 1 else "NONE"
    return linear(g, "LinearRegressor", x, rows, targets=rows, post_transform=transform)


def classifier(g, x, transforms=("NONE", "LOGISTIC", "SOFTMAX")):
    rows, mirrored = g.pick((1, False), (2, True), (2, False), (5, False))
    attributes = {"classlabels_ints": list(range(max(2, rows))), "post_transform": g.pick(*transforms)}
    return linear(g, "LinearClassifier", x, rows, mirrored, outputs=2, **attributes)[1]


def normalizer(g, x):
    """Of entries that are never all zero."""
    x = g.node("Concat", g.node("Tanh", x), g.constant([[1.5]], np.float32), axis=1)
    return g.node("Normalizer", x, norm=g.pick("L1", "L2", "MAX"), domain=DOMAIN)


def probabilities(g, x):
    x = linear(g, "LinearClassifier", x, 2, True, outputs=2, classlabels_ints=[0, 1], post_transform="LOGISTIC")[1]
    return g.node("Normalizer", g.pick(x, g.node("Softmax", x)), norm="L1", domain=DOMAIN)


def one_minus_p(g, x):
    chance = g.node("Sigmoid", g.node("MatMul", g.reshape(x, 1, x.size), g.weights(x.size, 1)))
    return g.node("Concat", g.node("Sub", g.constant(1), chance), chance, axis=1)


def chosen(g, x):
    x = g.reshape(x, 1, x.size)
    scores = x if g.dtype == np.float16 or x.size > 12 else g.pick(x, g.node("Softmax", x))
    return g.node("GatherElements", x, g.node("ArgMax", scores, axis=1), axis=1)


def monomial(g, x):
    pair = g.node("Tanh", g.node("MatMul", g.reshape(x, 1, x.size), g.weights(x.size, g.pick(1, 2, 2))))
    return g.since(18, "ReduceProd", pair, axes=[1])


def columns(g, x):
    return g.node("ArrayFeatureExtractor", x, g.index(g.integers(0, x.size - 1, 3)), domain=DOMAIN)


def imputer(g, x):
    return g.node("Imputer", x, imputed_value_floats=[1.0], replaced_value_float=np.nan, domain=DOMAIN)


FORMS = {
    "ArrayFeatureExtractor": columns,
    "Imputer": imputer,
    "LinearClassifier": classifier,
    "LinearRegressor": regressor,
    "Normalizer": normalizer,
    "Normalizer of probabilities": probabilities,
    "Scaler": scaler,
}
STEPS = {name: in_float32(form) for name, form in FORMS.items()} | {
    "1 - p beside p": one_minus_p,
    "GatherElements": chosen,
    "ReduceProd": monomial,
}
