"""Graphs that resemble a usual form but compute something else, and constants at the edge of their type."""

import numpy as np
import pytest
import torch
from engines import obligation
from models import Graph
from properties import at_most

from vere_spec.bounds.batched.outputs import forward, output_bounds
from vere_spec.operators import Unsupported
from vere_spec.search.engines import prove

WEIGHTS = np.arange(1.0, 5)


def normalised(g, x, sub=1, div=1, keepdims=(1, 1), exponent=2.0):
    centred = g("Sub", *[x, g("Identity", g("ReduceMean", x, axes=[-1], keepdims=keepdims[0]))][::sub])
    variance = g("ReduceMean", g("Identity", g("Pow", centred, exponent)), axes=[-1], keepdims=keepdims[1])
    y = g("Div", *[centred, g("Sqrt", g("Add", variance, 1e-3))][::div])
    return g("Add", g("Mul", y, WEIGHTS), WEIGHTS)


def behind_an_add(g, x, axis):
    return g("LayerNormalization", g("Add", x, g("Tanh", x)), WEIGHTS, WEIGHTS, axis=axis)


def hidden(build, folder):
    """The Relu is off where the model is compared with onnxruntime on loading."""
    g = Graph((1, 4, 4))
    g("Mul", build(g, "x"), g("Relu", g("Sub", "x", 50.0)))
    return g.load(folder)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda g, x: normalised(g, x, sub=-1), "a Sub with a mean"),
        (lambda g, x: normalised(g, x, keepdims=(0, 1)), "a Sub with a mean"),
        (lambda g, x: normalised(g, x, keepdims=(1, 0)), "without keepdims"),
        (lambda g, x: normalised(g, x, div=-1), "a Div of a root"),
        (lambda g, x: normalised(g, x, exponent=4.0), "other than squares"),
        (lambda g, x: behind_an_add(g, x, 1), "over several axes"),
    ],
)
def test_what_onnxruntime_mistakes_for_a_layer_normalisation_is_refused(build, named, tmp_path):
    graph = hidden(build, tmp_path).graph
    assert isinstance(graph, Unsupported) and named in str(graph)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g("ReduceMean", normalised(g, x), axes=[1], keepdims=0),
        lambda g, x: behind_an_add(g, x, -1),
        lambda g, x: g("Sub", normalised(g, x), g("ReduceMean", x, axes=[-1])),
        lambda g, x: g("LayerNormalization", x, WEIGHTS, WEIGHTS, axis=1),
    ],
)
def test_a_layer_normalisation_that_onnxruntime_computes_as_written_is_read(build, tmp_path):
    model, x = hidden(build, tmp_path), 50.0 + np.arange(16)[None] ** 2
    assert model.network(x) == pytest.approx(model.runtime.replay(x), rel=1e-3, abs=1e-2)


@pytest.mark.parametrize(("sides", "dtype"), [((1.0, -(2.0**60)), np.float32), ((0.1, 1.1), np.float64)])
def test_the_limits_of_a_choice_of_constants_include_both(sides, dtype, tmp_path):
    g = Graph((1, 1), dtype=dtype)
    g("Where", g("Greater", "x", 0.0), *sides)
    model = g.load(tmp_path)
    assert -model.output_limit(0, -1) <= min(sides) and max(sides) <= model.output_limit(0, 1)
    assert model.network(np.array([[1.0], [-1.0]])).ravel().tolist() == list(sides)


def test_over_the_reals_a_logit_may_make_up_for_the_lowest_number(tmp_path):
    g = Graph((1, 2), dtype=np.float16)
    g("Softmax", g("Add", g("Mul", "x", 1000.0), [-65504.0, 0.0]))
    network = g.load(tmp_path).network
    tops = [output_bounds(network, np.zeros(2), np.array([top, 0.0]), "real")[1][0] for top in (10, 100)]
    assert tops[0] < 1e-9 and tops[1] >= 1


def test_a_scale_that_may_overflow_inside_a_normalisation_is_refused(tmp_path):
    g = Graph((1, 1, 2))
    g("InstanceNormalization", "x", [1e37], [0.0])
    model = g.load(tmp_path)
    assert not np.isfinite(model.runtime.replay(np.array([[100.0, 102.0]]))).any()
    assert isinstance(model.graph, Unsupported) and "with a scale above" in str(model.graph)


def test_the_bounds_cover_a_scale_that_underflows_inside_a_normalisation(tmp_path):
    g, x = Graph((1, 1, 2)), np.array([1e16, -1e16])
    g("InstanceNormalization", "x", [1e-30], [0.0])
    model = g.load(tmp_path)
    assert not model.runtime.replay(x[None]).any()  # over the reals it is 1e-30 and -1e-30
    assert prove(model.network, obligation(at_most([1, 0], 5e-31, x, x))).status != "proved"


def test_a_norm_has_a_gradient_at_zero(tmp_path):
    g, x = Graph((1, 2)), torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=torch.float64, requires_grad=True)
    g("ReduceL2", "x")
    forward(g.load(tmp_path).network, x).sum().backward()
    assert x.grad.numpy() == pytest.approx(np.array([[0, 0], [0.6, 0.8]]))
