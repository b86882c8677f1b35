"""Rules over two runs or two models."""

import csv
import re

import numpy as np
import pytest
from models import Graph, random_layers, run, save_dense

import vere_spec
from vere_spec import InputError
from vere_spec.network.model import Model

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def decide(model, ranges, claim, **options):
    """`ranges` declares the inputs a, b, c and so on, and the model's first output is y."""
    inputs = "".join(f"input {name} in {span}\n" for name, span in zip("abcdefghijklmnop", ranges, strict=False))
    count = Model.load(model).runtime.outputs
    outputs = ", ".join(["y", *(f"y{j}" for j in range(1, count))])
    with open("r.rules", "w") as file:
        file.write(f"{inputs}outputs {outputs}\n{claim if 'rule' in claim else f'rule r: {claim}'}\n")
    return vere_spec.verify(model, "r.rules", timeout=60, threads=1, shares=0, **options).properties[0]


def kinked(slopes, kinks, **options):
    """A function of one input with these slopes from each kink on."""
    layers = [([[1]] * len(kinks), -np.array(kinks)), ([np.diff(slopes, prepend=0)], [0])]
    return save_dense("kinked.onnx", layers, **options)


def with_noise(layers, share):
    rng = np.random.default_rng(1)
    return [(weight * (1 + share * rng.normal(size=weight.shape)), bias) for weight, bias in layers]


def test_the_shared_rules_over_two_runs_get_their_verdicts(shared):
    rows = list(csv.DictReader((shared / "rules" / "expected.csv").read_text().splitlines()))
    rows = [row for row in rows if re.match("plain|bent|shifted|credit|GC-1_credit|AC-1_hours", row["rules"])]
    results = [vere_spec.verify(*(shared / "rules" / row[key] for key in ("onnx", "rules")), shares=0) for row in rows]
    assert len(rows) == 10 and [result.verdict for result in results] == [row["expected"] for row in rows]


@pytest.mark.parametrize("hidden", ["Relu", "Tanh"])
def test_an_input_that_no_weight_reads_is_ignored_even_at_a_tie(hidden):
    g, weight = Graph([1, 3]), np.random.default_rng(0).normal(size=(3, 8)) * [[1], [0], [1]]
    x = g(hidden, g("MatMul", g("Div", g("Sub", "x", [1.0, 2, 3]), [2.0, 3, 4]), weight))
    g("Softmax", g.dense(x, 8, 3))
    result = decide(g.save("m.onnx"), ["-9..9"] * 3, "decision ignores b")
    assert result.verdict == "holds" and "same numbers" in result.reason
    assert decide("m.onnx", ["-9..9"] * 3, "decision ignores b, c").verdict == "violated"


def test_a_zero_weight_does_not_hide_an_overflow():
    g = Graph([1, 2])
    g("MatMul", g("Relu", g("Mul", "x", [1.0, 1e30])), [[1.0], [0.0]])
    assert decide(g.save("m.onnx"), ["-1..1", "0..1"], "decision ignores b").verdict == "holds"
    assert decide("m.onnx", ["-1..1", "0..1e10"], "decision ignores b").verdict == "unknown"


def test_a_neuron_that_is_off_under_the_condition_reads_nothing():
    model = save_dense("m.onnx", [([[1, 0, 0], [0, 1, -1]], [0, 0]), ([[1, 1]], [-0.5])])
    ranges = ["0..1", "0..1 whole", "0..9"]
    assert decide(model, ranges, "if c >= 2 then decision ignores b").verdict == "holds"
    assert decide(model, ranges, "decision ignores b").verdict == "violated"


@pytest.mark.parametrize("kind", ["real", "whole"])
def test_a_slight_influence_is_found_at_the_boundary(kind):
    first = np.array([[1.0, 0.37, -0.61, 1e-3, 0.11]])
    model = save_dense("m.onnx", [(np.vstack([first, -first]), [-300.3, 300.3]), ([[1, -1]], [0])])
    found = decide(model, [f"0..999 {kind}"] * 3 + ["0..1 whole", f"0..9999 {kind}"], "decision ignores d")
    runs = np.array([found.counterexample.x, found.counterexample.second.x])
    assert np.flatnonzero(runs[0] != runs[1]).tolist() == [3] and (run(model, runs) > 0).sum() == 1


def test_a_small_unfair_corner_is_found_beside_a_boundary_that_is_fair():
    corner = [0] + [1] * 9 + [0.2]
    model = save_dense("m.onnx", [([np.eye(11)[0], corner], [0, -9]), ([[1, 0.5]], [-0.5])])
    assert decide(model, ["0..1"] * 10 + ["0..1 whole"], "decision ignores k", attack=False).verdict == "violated"


def test_a_one_hot_group_varies_as_one_and_is_ranked_as_listed():
    model, group = save_dense("m.onnx", [([[1, 3, 2, 1]], [0]), ([[1]], [0])]), "one of a, b, c\nrule r: y "
    claims = {"ignores a within 2.1": "holds", "ignores a within 1.9": "violated"}
    claims |= {"rises with a, c, b": "holds", "falls with b, c, a": "holds", "rises with a, b, c": "violated"}
    assert {claim: decide(model, ["0..1"] * 4, group + claim).verdict for claim in claims} == claims


def test_only_whole_steps_count():
    model = kinked([4, -1, 1], [0, 2.2, 2.6])
    assert decide(model, ["0..99 whole"], "y rises with a").verdict == "holds"
    found = decide(model, ["0..99"], "y rises with a")
    first, second = found.counterexample, found.counterexample.second
    assert first.x < second.x and first.y[0] - second.y[0] > float(re.findall(r"is (\S+)", found.reason)[0]) > 0
    assert decide(model, ["0..99"], "y rises with a within 0.41").verdict == "holds"


@pytest.mark.parametrize(("upper_part", "verdict"), [(3, "holds"), (2.6, "violated")])
def test_both_runs_meet_the_condition_but_the_inputs_between_need_not(upper_part, verdict):
    claim = f"if a <= 2.2 or a >= {upper_part} then y rises with a"
    assert decide(kinked([4, -1, 2], [0, 2.2, 2.6]), ["0..5"], claim).verdict == verdict


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("last", [None, "Sigmoid"])
def test_level_stretches_and_kinks_that_coincide_rise(last, dtype):
    model = kinked([-1, 1, 0, -2, 1], [0, 0, 1, 2, 2], last=last, dtype=dtype)
    result = decide(model, ["0..4"], "y rises with a")
    assert result.verdict == "holds" and float(result.reason.split()[-1]) < 1e-3


def test_the_rounding_of_large_values_hides_no_fall_in_small_ones():
    assert decide(kinked([-1, 1], [-5, 5], last="Exp"), ["-5..50"], "y rises with a").verdict == "violated"
    assert decide(kinked([0, 1], [-5, 5], last="Exp"), ["-5..50"], "y rises with a").verdict == "holds"
    price_and_share = save_dense("m.onnx", [([[1e7], [-0.9]], [1e7, 1])])
    assert decide(price_and_share, ["0..1"], "outputs rise with a").verdict == "violated"


def test_a_narrow_dip_is_found_by_the_prover_alone():
    assert decide(kinked([1, -9, 1], [0, 7, 7.0005]), ["0..10"], "y rises with a", attack=False).verdict == "violated"


@pytest.mark.parametrize("hidden", ["Relu", "Tanh", "Elu", "Softplus"])
def test_paths_of_both_signs_rise_if_their_sum_does(hidden):
    (first, bias), (second, _) = random_layers(np.random.default_rng(2), 3, 6, 1)
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    plain = save_dense("m.onnx", [(first, bias), (second, [0])], hidden)
    steepest = ((run(plain, x) - run(plain, x + np.array([0.01, 0, 0]))) / 0.01).max()
    for share, verdict in ((0.9, "violated"), (1.2, "holds")):
        g = Graph([1, 3])
        y = g("MatMul", g(hidden, g("Gemm", "x", first, bias, transB=1)), second.T)
        g("Add", y, g("MatMul", "x", [[share * steepest], [0], [0]]))
        assert steepest > 0 and decide(g.save("m.onnx"), ["-1..1"] * 3, "y rises with a").verdict == verdict


@pytest.mark.parametrize("head", ["Sigmoid", "Softmax"])
def test_a_narrow_dip_is_found_behind_a_head(head):
    layers = [([[1]] * 3, [0, -7, -7.005]), ([[0, 0, 0], [0, 0, 0], [-1, 10, -10]], [0, 0, 7])]
    model, claim = save_dense("m.onnx", layers, last=head), "y rises" if head == "Softmax" else "y2 falls"
    assert decide(model, ["0..10"], f"{claim} with a", attack=False).verdict == "violated"


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
def test_signs_along_paths_need_no_search(head):
    g = Graph([1, 1, 4, 4])
    x = g("Conv", "x", np.abs(g.random(2, 1, 2, 2)), g.random(2))
    x = g("BatchNormalization", x, [-1.0, -2.0], g.random(2), g.random(2), [1.0, 2.0])
    x = g("Flatten", g("MaxPool", g("Floor", g("Tanh", x)), kernel_shape=[2, 2]))
    g(head, g("MatMul", x, np.abs(g.random(8, 3)) * [-1, 1, 1]))
    result = decide(g.save("m.onnx"), ["-1..1"] * 16, "y rises with f")
    assert result.verdict == "holds" and result.branches == 0


@pytest.mark.parametrize("hidden", ["Relu", "Tanh"])
def test_close_models_match_where_two_copies_are_far_too_loose(hidden):
    layers = [(weight / 4, bias) for weight, bias in random_layers(np.random.default_rng(0), 16, 200, 200, 2)]
    old, new = save_dense("old.onnx", layers, hidden), save_dense("new.onnx", with_noise(layers, 1e-5), hidden)
    assert decide(new, ["-1..1"] * 16, f'outputs match "{old}" within 0.5').verdict == "holds"
    assert decide(new, ["-1..1"] * 16, f'outputs match "{old}" within 0.00001').verdict == "violated"


def test_layers_that_two_models_share_are_bounded_once():
    *body, (weight, bias) = random_layers(np.random.default_rng(0), 12, 40, 40, 40, 3)
    save_dense("old.onnx", [*body, (weight, bias)])
    new, ranges = save_dense("new.onnx", [*body, (weight, bias + np.array([0, 1, 0]))]), ["-1..1"] * 12
    result = decide(new, ranges, 'outputs match "old.onnx" within 1.5')
    assert result.verdict == "holds" and result.branches <= 6
    moved = decide(new, ranges, 'decision matches "old.onnx"').counterexample
    assert moved.x == moved.second.x and np.argmax(moved.y) != np.argmax(moved.second.y)
    assert "same numbers" in decide("old.onnx", ranges, 'decision matches "old.onnx"').reason


def test_equal_weights_in_another_graph_may_round_differently():
    weight, g = np.array([[1.0, -0.3]]), Graph([1, 2])
    g("Add", g("MatMul", "x", weight.T), [0.1])
    old, new = g.save("old.onnx"), save_dense("new.onnx", [(weight, [0.1])])
    assert decide(new, ["-1..1"] * 2, f'decision matches "{old}"').verdict != "holds"
    assert decide(new, ["-1..1"] * 2, f'outputs match "{old}" within 0.00001').verdict == "holds"


def test_each_model_decides_by_its_own_threshold():
    save_dense("old.onnx", layers := [([[1]], [-2.5])], last="Sigmoid")
    assert decide(save_dense("new.onnx", layers), ["0..5 whole"], 'decision matches "old.onnx"').verdict == "holds"


def test_a_model_of_another_size_is_an_error():
    save_dense("old.onnx", [([[1, 1]], [0])])
    with pytest.raises(InputError, match=r"old.onnx has 2 inputs and 1 outputs, but .* has 1 inputs"):
        decide(kinked([1], [0]), ["0..1"], 'decision matches "old.onnx"')


@pytest.mark.parametrize(("share", "verdict"), [(0.9, "violated"), (50, "holds")])
def test_a_query_on_nearby_inputs_bounds_the_difference_too(share, verdict, tmp_path):
    rng = np.random.default_rng(0)
    model, x = save_dense("m.onnx", random_layers(rng, 12, 30, 30, 1), "Tanh"), rng.uniform(-0.9, 0.9, (500, 12))
    largest = (run(model, x + rng.choice([-1e-4, 1e-4], x.shape)) - run(model, x)).max()
    ports = "(declare-input {} real [1,12]) (declare-output {} real [1,1])"
    near = "".join(f"(<= -1.0 x[0,{i}] 1.0) (<= -0.0001 (- u[0,{i}] x[0,{i}]) 0.0001)" for i in range(12))
    (tmp_path / "q.vnnlib").write_text(
        f"(vnnlib-version <2.0>) (declare-network f {ports.format('x', 'y')})"
        f"(declare-network g (equal-to f) {ports.format('u', 'v')})"
        f"(assert (and {near} (>= (- v[0,0] y[0,0]) {share * largest:.9f})))"
    )
    assert vere_spec.verify(model, "q.vnnlib", timeout=20, threads=1, attack=False).verdict == verdict
