"""Repairs of rules over two runs, judged in onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from commands import command
from models import differences, random_layers, save_dense, save_graph, save_points

from vere_spec import check, repair
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.repairer.weight_bounds import Projection, bounded

CENTRES, SPREADS = np.array([5e4, 40, 0.5]), np.array([2e4, 12, 0.5])
HEAD = 'inputs from "rows.csv"\noutputs {}\n'


def rows(count=1500, seed=0):
    """Income, age and sex, in raw units."""
    return (
        (CENTRES + SPREADS * np.random.default_rng(seed).uniform(-1.7, 1.7, (count, 3))).round().clip(0, [1e9, 99, 1])
    )


def outputs(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.astype(np.float32)})[0]


def changes(path, column, step, x=None):
    """Of the outputs, when one input rises by a step that stays in its range."""
    x = rows(4000, 1) if x is None else x
    x = x[x[:, column] + step <= rows()[:, column].max()].clip(rows().min(axis=0), rows().max(axis=0))
    return outputs(path, x + step * np.eye(3)[column]) - outputs(path, x)


def layers(classes=1):
    """It rises with income but for a dip, peaks in middle age, and leans on sex. The other neurons are noise."""
    rng = np.random.default_rng(0)
    first, bias = rng.normal(size=(16, 3)), rng.normal(size=16)
    first[:5], bias[:5] = [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]], [3, -1.5, 3, 0, 2]
    second = 0.02 * rng.normal(size=(8, 16))
    second[:, :5] += rng.uniform(0.5, 1.5, (8, 1)) * [1, -1.3, 0.5, -1.2, 0.06]
    last = np.outer([1] if classes == 1 else [-1, 0, 1], np.full(8, 1 / 8))
    return [(first, bias), (second, np.zeros(8)), (last, [-4] if classes == 1 else [3.5, 0, -4.5])]


def save(path, hidden="Relu", last=None, classes=1, shift=0.0):
    """With a scaler in front, and a normalisation that turns half of the first layer's neurons round."""
    (first, bias), second, (weight, offset) = layers(classes)
    signs = np.resize([1.0, -1.0], 16)
    if hidden == "Tanh":  # round its middle
        second, weight, offset = (second[0] / 4, second[1] - 1), 4 * weight, [0]
    steps = [
        ("Sub", [CENTRES], {}),
        ("Div", [SPREADS], {}),
        ("Gemm", [signs[:, None] * first, signs * bias], {"transB": 1}),
        ("BatchNormalization", [signs, np.zeros(16), np.zeros(16), np.ones(16)], {}),
        ("Relu", [], {}),
        ("Gemm", second, {"transB": 1}),
        (hidden, [], {}),
        ("Gemm", [weight, np.add(offset, shift)], {"transB": 1}),
    ]
    return save_graph(path, steps + [(last, [], {})] * bool(last), [3])


def write(*rules, name="p.rules", names="score"):
    Path(name).write_text(HEAD.format(names) + "".join(f"rule r{i}: {rule}\n" for i, rule in enumerate(rules)))
    return name


@pytest.fixture(autouse=True)
def folder(in_tmp_path):
    np.savetxt("rows.csv", rows(), "%d", ",", header="income,age,sex", comments="")
    save("m.onnx")


def repaired(*rules, names="score", **options):
    result = repair("m.onnx", write(*rules, names=names), output="r.onnx", timeout=60, **options)
    assert (result.status, result.verdict) == ("repaired", "holds"), result.message
    return result


def test_a_blinded_input_changes_nothing_and_check_agrees():
    assert changes("m.onnx", 2, 1).any()
    result = repaired("decision ignores sex")
    assert not changes("r.onnx", 2, 1).any()
    assert (result.rsr, result.generalization, result.drawdown) == (100, 100, 0)
    checked = check("m.onnx", "r.onnx", "p.rules")
    assert (checked.status, checked.generalization) == ("passed", 100)
    kept = (outputs("m.onnx", rows()) > 0) == (outputs("r.onnx", rows()) > 0)
    assert 95 < checked.agreement < 100
    assert checked.drift.figures[0].value == pytest.approx(100 * kept.mean())  # no row is excused


@pytest.mark.parametrize(
    ("hidden", "last", "classes"), [("Relu", None, 1), ("Tanh", "Sigmoid", 1), ("Relu", "Softmax", 3)]
)
def test_an_output_is_made_to_rise(hidden, last, classes):
    save("m.onnx", hidden, last, classes)
    assert changes("m.onnx", 0, 500)[:, -1].min() < -1e-4
    repaired("score rises with income", names="low, middle, score" if classes > 1 else "score", min_agreement=93)
    assert changes("r.onnx", 0, 500)[:, -1].min() > -1e-5


def test_a_tolerance_leaves_some_of_the_effect():
    assert np.abs(changes("m.onnx", 2, 1)).max() > 0.1
    repaired("score ignores sex within 0.1")
    assert 0.03 < np.abs(changes("r.onnx", 2, 1)).max() <= 0.1


def test_a_condition_leaves_the_rest_of_the_range_free():
    """The score peaks at 40, so the rule is false from there to 44, and it would be ruinous beyond."""
    repaired("if age <= 44 then score rises with age", min_agreement=90)
    x = rows(4000, 1)
    assert changes("r.onnx", 1, 1, x[x[:, 1] < 44]).min() > -1e-5
    assert changes("r.onnx", 1, 1, x[x[:, 1] > 46]).mean() < -0.03


def test_rules_of_all_kinds_are_repaired_together():
    poor = rows(4000, 1)
    poor = poor[(poor[:, 0] <= 44_000) & (poor[:, 0] >= rows()[:, 0].min())]
    assert outputs("m.onnx", poor).max() > 0
    rules = "decision ignores sex", "score rises with income", "if income <= 44000 then decision is negative"
    repaired(*rules, min_agreement=90)
    assert not changes("r.onnx", 2, 1).any()
    assert changes("r.onnx", 0, 500).min() > -1e-5
    assert outputs("r.onnx", poor).max() < 0


def test_repairing_an_ordinary_rule_keeps_one_over_two_runs():
    repaired("decision ignores sex")
    Path("r.onnx").replace("m.onnx")
    kept = write("decision ignores sex", name="kept.rules")
    result = repaired("if sex == 1 and income <= 44000 then decision is negative", keep=kept, min_agreement=90)
    assert [each.kept for each in result.properties] == [False, True]
    assert not changes("r.onnx", 2, 1).any()


def test_a_one_hot_group_is_blinded_as_a_whole():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(1000, 2)), np.eye(3)[rng.integers(3, size=1000)]])
    np.savetxt("rows.csv", x, delimiter=",", header="a,b,red,green,blue", comments="")
    first, last = random_layers(rng, 5, 12, 1)
    save_dense("m.onnx", [(first[0] * [1, 1, 0.05, 0.05, 0.05], first[1]), last])
    repaired("score ignores red", names="score\none of red, green, blue")
    old, new = (
        [outputs(m, np.hstack([x[:, :2], np.roll(x[:, 2:], i, 1)])) for i in range(3)] for m in ("m.onnx", "r.onnx")
    )
    assert np.ptp(old, axis=0).any() and not np.ptp(new, axis=0).any()


def test_a_kept_rule_that_no_signs_show_survives():
    """The slopes are 3, 2 and 1.5, so the output rises although two of its three paths fall."""
    save_dense("m.onnx", [(np.ones((3, 1)), [0, -2, -4]), ([[3, -1, -0.5]], [0])])
    np.savetxt("rows.csv", np.linspace(0, 5, 500), header="x", comments="")
    repaired("score <= 11.3", keep=write("score rises with x", name="kept.rules"))
    y = outputs("r.onnx", np.linspace(0, 5, 2000)[:, None])[:, 0]
    assert y.max() <= 11.3 and np.diff(y).min() > -1e-5


def test_outputs_are_moved_no_further_than_a_match_needs():
    save("old.onnx", shift=0.1)
    repaired('outputs match "old.onnx" within 0.07', decision="sign")
    assert 0.03 < np.abs(outputs("r.onnx", rows()) - outputs("old.onnx", rows())).max() <= 0.07


def test_decisions_match_by_taking_the_other_weights():
    """The rows that the other model decides differently had to change, so the limits leave them out."""
    save("old.onnx", shift=0.4)
    result = repaired('decision matches "old.onnx"')
    assert not differences("r.onnx", "old.onnx")
    assert result.agreement < 95
    assert result.drift.figures[0].value == 100


def test_decisions_of_another_graph_cannot_be_matched():
    save_dense("old.onnx", [(np.array([[1e-4, 0, 0]]), [-5])])
    result = repair("m.onnx", write('decision matches "old.onnx"'), output="r.onnx")
    assert (result.status, result.exit_code) == ("failed", 1)
    assert "'r0' was still violated" in result.message


def test_a_rule_that_ruins_the_model_is_refused():
    result = repair("m.onnx", write("decision ignores income"), output="r.onnx")
    assert result.exit_code == 1 and "changes too much" in result.message and not Path("r.onnx").exists()


def test_other_methods_refuse():
    for method in ("vere", "lp"):
        with pytest.raises(InputError, match="only --method auto"):
            repair("m.onnx", write("decision ignores sex"), method=method)
    done = command("patch", "m.onnx", save_points("x.npz", rows(3)), "p.rules", "-o", "r.onnx")
    assert done.exit_code == 2 and "Use `repair`" in done.output


def test_the_report_is_written():
    done = command("repair", "m.onnx", write("decision ignores sex"), "-o", "r.onnx", "--report", "r.html")
    assert done.exit_code == 0 and "every property is proved" in Path("r.html").read_text()


def test_the_projection_is_the_nearest_point_within_the_bounds():
    """At the optimum, the metric's gradient vanishes at free weights and pushes the others against their bounds."""
    rng = np.random.default_rng(0)
    network = Model.load(save_dense(Path("d.onnx"), [(rng.normal(size=(4, 3)), rng.normal(size=4))])).network
    bounds = np.stack([np.full((4, 4), end) for end in (-np.inf, np.inf)])
    bounds[0, :, :2], bounds[1, :, 0] = 0, 0
    layer = bounded(network, {1: bounds}).weighted(1)
    left, right = (np.cov(rng.normal(size=(4, 12))) for _ in range(2))
    projection = Projection(layer, left, right)
    for _ in range(10):
        change = projection(layer, np.zeros((4, 4)))
    weights, push = layer.weight + change[:, :3], np.linalg.inv(left) @ change @ np.linalg.inv(right)
    assert np.abs(weights[:, 0]).max() < 1e-9 and weights[:, 1].min() > -1e-9 and push[:, 1].min() > -1e-3
    assert np.abs(push[:, 2:]).max() < 1e-6 and np.abs(push[:, 1] * weights[:, 1]).max() < 1e-3
