"""Every operator and form imports, in each opset and type, and computes what onnxruntime does."""

import numpy as np
import pytest
from campaign.graphs import STEPS, TYPES, Graph, Refused, opsets, random_model, softmax

from vere_spec.network.builder import Unsupported
from vere_spec.network.importer import OPERATORS

FORMS = STEPS | {"Softmax": softmax}
TOLERANCE = {np.float16: 1e-2, np.float32: 1e-5, np.float64: 1e-12}
SHAPES = [(1, 6), (4,), (2, 3), (1, 2, 7), (1, 2, 5, 4)]


def assert_same(model, rng, tolerance):
    x = rng.uniform(-2, 2, (8, model.runtime.inputs)).astype(model.runtime.input_type).astype(float)
    theirs = model.runtime.replay(x).astype(float)
    ours = min((version.network(x) for version in model.versions), key=lambda y: np.abs(y - theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(1, np.abs(theirs).max()))


def examples(name, seed=0):
    """Each opset once, with the types in turn, in the forms that onnxruntime runs."""
    for opset in opsets():
        rng, dtype = np.random.default_rng([seed, opset]), TYPES[(opset + seed) % 3]
        g = Graph(rng, SHAPES[rng.integers(len(SHAPES))], dtype, opset)
        try:
            output = FORMS[name](g, g.input)
        except Refused:
            continue
        yield g, g.model(output)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_equals_onnxruntime(name):
    has_many_forms = "Conv" in name or "Pool" in name or name in ("Gemm", "MatMul", "Pad")
    found = [example for seed in range(3 if has_many_forms else 1) for example in examples(name, seed)]
    assert len(found) >= 6
    assert {g.dtype.type for g, _ in found} >= {np.float16, np.float32}
    for g, model in found:
        assert_same(model, g.rng, TOLERANCE[g.dtype.type])


def test_the_forms_use_every_supported_operator():
    firsts = (next(examples(name))[0] for name in FORMS)
    assert {node.op_type for g in firsts for node in g.nodes} == set(OPERATORS)


@pytest.mark.parametrize("name", FORMS)
def test_gradients_match_finite_differences(name):
    g, model = next(examples(name, 2))
    network, step = model.network, 1e-6
    x, row = g.rng.uniform(-2, 2, (3, network.inputs)), g.rng.standard_normal((3, network.outputs))
    slopes = [((network(x + move) - network(x - move)) * row).sum(axis=1) for move in step * np.eye(network.inputs)]
    gradient = network.gradients(network.trace(x), row)[0]
    np.testing.assert_allclose(gradient, np.transpose(slopes) / (2 * step), atol=1e-6 * max(1, np.abs(gradient).max()))


def test_random_graphs_import():
    for seed in range(40):
        assert random_model(np.random.default_rng(seed), chain=False)[0].network.outputs


def test_a_graph_that_the_optimiser_fails_on_is_loaded_in_silence(capfd):
    g = Graph(np.random.default_rng(0), (1, 3), np.float64)
    assert_same(g.model(g.node("Clip", g.node("Relu", g.input), g.constant(0.1), g.constant(1))), g.rng, 1e-15)
    assert capfd.readouterr() == ("", "")


def dilated_pool(g, x):
    return g.node("MaxPool", g.reshape(x, 1, 1, 4), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda g, x: g.node("Sin", x), "Sin"),
        (lambda g, x: g.node("Mul", x, x), "Mul whose input 1 depends on the network's input"),
        (lambda g, x: g.node("Div", g.weights(2), x), "Div whose input 1 depends"),
        (lambda g, x: g.node("Relu", softmax(g, x)), "Softmax before the last layer"),
        (lambda g, x: g.node("Softmax", x, axis=0), "Softmax over part of a tensor"),
        (lambda g, x: g.node("Add", x, g.node("RandomNormal", shape=[2])), "RandomNormal"),
        (lambda g, x: g.node("Dropout", x, g.constant(0.5), g.constant(True, bool)), "Dropout in training mode"),
        (lambda g, x: g.node("Cast", g.node("Cast", x, to=7), to=1), "Cast to int64"),
        (dilated_pool, "MaxPool with both dilation and SAME padding"),
        (lambda g, x: g.node("Neg", g.weights(2)), "does not depend on the input"),
    ],
)
def test_what_cannot_be_bounded_is_named_and_still_runs(build, named):
    g = Graph(np.random.default_rng(0), (2, 2))
    model = g.model(build(g, g.input))
    assert isinstance(model.graph, Unsupported) and named in str(model.graph)
    assert model(np.ones((3, 4))).shape == (3, model.runtime.outputs)
