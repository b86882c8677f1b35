"""The domain that is guessed when the user gives none."""

import numpy as np
import pytest
from models import random_layers, save_dense, save_graph
from properties import write_property

import vere_spec
from vere_spec.api.inputs import load
from vere_spec.metrics.guess import guess_domain

CENTRE, SCALE = np.array([500.0, -3.0, 0.02]), np.array([40.0, 1.0, 0.001])


def guess(model, lower, upper):
    loaded, (prop,) = load(model, [write_property(model.with_suffix(".vnnlib"), lower, upper, 2, "(>= Y_0 Y_1)")])
    return guess_domain(loaded.network, prop.regions)


@pytest.fixture
def layers():
    (first, _), last = random_layers(np.random.default_rng(0), 3, 32, 2)
    return first / np.linalg.norm(first, axis=0), last


def test_a_scaler_that_is_folded_into_the_first_layer_is_found(layers, tmp_path):
    first, last = layers
    model = save_dense(tmp_path / "m.onnx", [(first / SCALE, -first @ (CENTRE / SCALE)), last])
    cloud = guess(model, CENTRE + SCALE, CENTRE + 3 * SCALE).own[1]
    assert cloud.centres[0] == pytest.approx(CENTRE, rel=1e-4) and cloud.above[0] == pytest.approx(SCALE, rel=1e-4)


def test_a_scaler_in_the_graph_says_it_outright(layers, tmp_path):
    first, last = layers
    steps = [("Sub", [CENTRE], {}), ("Div", [SCALE], {}), ("Gemm", [7 * first, np.ones(32)], {"transB": 1})]
    model = save_graph(tmp_path / "m.onnx", [*steps, ("Relu", [], {}), ("Gemm", last, {"transB": 1})], [3])
    cloud = guess(model, CENTRE + SCALE, CENTRE + 3 * SCALE).own[1]
    assert cloud.centres[0] == pytest.approx(CENTRE, rel=1e-4) and cloud.above[0] == pytest.approx(SCALE, rel=1e-4)


def test_an_input_that_the_rule_fixes_often_has_just_that_value(layers, tmp_path):
    model = save_dense(tmp_path / "m.onnx", [(layers[0], np.zeros(32)), layers[1]])
    for part in guess(model, [-3, -3, 1], [3, 3, 1]).held_out(5000, np.random.default_rng(0)):
        assert (part.x == 1).mean(axis=0) == pytest.approx([0, 0, 0.5], abs=0.06)


@pytest.mark.parametrize(
    ("lower", "inputs", "bias", "cause"),
    [(-5000, 3, 0, "first layer"), (0, 3, 0, "first layer"), (-4, 40, 0, "40 inputs"), (-20, 3, 15, "one answer")],
    ids=["raw units", "scaled to start at 0", "an image", "one answer"],
)
def test_a_guess_that_is_no_evidence_writes_nothing(lower, inputs, bias, cause, tmp_path):
    """The second output wins where the first input is over `bias`."""
    last = np.zeros((2, inputs))
    last[1, 0] = 1
    model = save_dense(tmp_path / "m.onnx", [(np.eye(inputs), np.zeros(inputs)), (last, [bias + 0.1, 0])])
    prop = write_property(tmp_path / "p.vnnlib", [lower] * inputs, [-lower or 3] * inputs, 2, "(>= Y_1 Y_0)")
    result = vere_spec.repair(model, prop, rewrite_region=True)
    assert (result.status, result.exit_code, result.output) == ("failed", 1, None)
    assert cause in result.message and "no evidence" in result.message and "--data" in result.message
    assert vere_spec.repair(model, prop, rewrite_region=True, min_agreement=0).status == "repaired"
