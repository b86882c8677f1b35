"""`--method guard`, judged in onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from commands import command, read_results, write_table
from models import Graph, run, save_dense
from onnx import TensorProto, helper, numpy_helper
from properties import SPECS, write_property

import vere_spec
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.repairer.guard import method
from vere_spec.repairer.guard.cases import Cases
from vere_spec.search.tail import left_by_tail
from vere_spec.spec.vnnlib import read_property

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LOWER, UPPER = [-4, -4, -4, 0, 0], [4, 4, 4, 1, 1]
NOT_FIRST, NOT_SECOND = "(and (>= Y_0 Y_1) (>= Y_0 Y_2))", "(and (>= Y_1 Y_0) (>= Y_1 Y_2))"
LEFT, RIGHT = "(<= X_3 0.6)", "(>= X_3 0.4)"
RULES = {
    "a bound": ["(>= Y_0 0.3)"],
    "a strict band": ["(or (> Y_0 1) (< (* 3 Y_0) -1))"],
    "an equality": ["(or (> Y_0 0) (< Y_0 0))"],
    "a forbidden band": ["(and (>= Y_0 -1) (<= Y_0 1))", f"(and {LEFT} (>= Y_0 0.5))"],
    "a class": [NOT_FIRST],
    "two classes": [f"(and {LEFT} {NOT_FIRST})", f"(and {RIGHT} {NOT_SECOND})"],
    "robustness": ["(or (> Y_0 Y_2) (>= Y_1 Y_2))"],
    "a clause that is never true": [f"(or (and (< Y_0 Y_2) (>= Y_0 Y_2)) {NOT_SECOND})"],
    "the lowest": ["(or (and (<= Y_0 Y_1) (<= Y_0 Y_2)) (and (<= Y_1 Y_0) (<= Y_1 Y_2)))"],
    "a sum": ["(>= (+ (* 0.1 Y_0) (* -0.7 Y_1)) 0.2)"],
    "a wedge": ["(>= (+ Y_0 Y_1) 1)", "(<= Y_0 0.8)"],
    "near an input": ["(or (>= Y_0 (+ X_3 0.01)) (<= Y_0 (- X_3 0.01)))", "(>= (+ Y_1 Y_2) (* 3 X_4))"],
    "opposite sides": ["(and (<= X_3 0.4) (>= Y_0 -1))", "(and (>= X_3 0.6) (<= Y_0 1))", "(>= Y_0 2)"],
    "half-spaces": ["(and (<= (+ X_3 X_4) 1) (>= Y_0 -1))", "(and (>= X_3 0.6) (>= X_4 0.6) (<= Y_0 1))"],
    "between inputs": ["(and (<= (+ X_3 0.1) X_4) (or (<= Y_0 X_3) (>= Y_0 X_4)))"],
}


def save_model(path="model.onnx", head=None, dtype=np.float32, opset=17, batch="n"):
    """Its outputs are its first three inputs, so that a test can choose them."""
    g = Graph([batch, 5], dtype=dtype)
    y = g("Gather", "x", np.arange(3), axis=1)
    g(head, y, axis=1) if head else y
    proto = onnx.load(g.save(path))
    proto.opset_import[0].version = opset
    onnx.save(proto, path)
    return path


def write_rules(folder, conditions):
    return [write_property(folder / f"rule{i}.vnnlib", LOWER, UPPER, 3, bad) for i, bad in enumerate(conditions)]


def guard(model, *properties, **options):
    result = vere_spec.repair(model, *properties, method="guard", output="guarded.onnx", **options)
    assert (result.status, result.verdict) == ("repaired", "holds"), result.message
    return result.output


def points(count=600, dtype=np.float32):
    """Most lie in the box. A third are on a grid, so that outputs tie and meet their limits."""
    x = np.random.default_rng(0).uniform(np.add(LOWER, -0.1), np.add(UPPER, 0.1), (count, 5))
    x[::3] = (2 * x[::3]).round() / 2
    return x.astype(dtype)


def violations(properties, x, y):
    read = [read_property(path) for path in properties]
    return np.array([any(prop.is_witness(*point) for prop in read) for point in zip(x, y, strict=True)])


@pytest.mark.parametrize("name", RULES)
def test_safe_outputs_keep_their_bits_and_the_others_move_to_a_near_safe_one(tmp_path, name):
    properties, x = write_rules(tmp_path, RULES[name]), points()
    guarded = guard(save_model(), properties, rewrite_region=True)
    before, after = x[:, :3], onnxruntime.InferenceSession(guarded).run(None, {"x": x})[0]
    was_bad = violations(properties, x, before)
    assert was_bad.any() and not violations(properties, x, after).any()
    changed = (before.view(np.int32) != after.view(np.int32)).any(axis=1)
    nearly_bad = np.min([read_property(path).margin(x, before) for path in properties], axis=0) < 1e-4
    has_sums = any(sign in "".join(RULES[name]) for sign in ("(+", "(- "))
    assert not (changed & ~(nearly_bad if has_sums else was_bad)).any()

    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 17) + shift for shift in (0.01, 0.02, 0.03)]), -1).reshape(-1, 3)
    for i in np.flatnonzero(was_bad)[:25]:
        at = np.tile(x[i], (len(grid), 1))
        safe = grid[np.all([read_property(path).margin(at, grid) > 0 for path in properties], axis=0)]
        nearest = np.linalg.norm(safe - before[i], axis=1).min(initial=np.inf)
        assert np.linalg.norm(after[i] - before[i]) <= 1.25 * nearest
    for arithmetic in ("float", "real"):
        assert vere_spec.verify(guarded, properties, arithmetic=arithmetic, timeout=10).verdict == "holds"


@pytest.mark.parametrize(
    ("dtype", "opset", "batch", "written"),
    [
        *((np.float32, opset, "n", max(9, opset)) for opset in (7, 8, 9, 13, 18, 22)),
        *((dtype, 8, 1, 8) for dtype in (np.float32, np.float64)),
        *((np.float64, opset, "n", opset) for opset in (9, 20)),
    ],
)
def test_each_opset_and_type_gets_a_valid_file(tmp_path, dtype, opset, batch, written):
    properties = write_rules(tmp_path, [*RULES["two classes"], "(>= Y_1 0.8)", "(>= (+ Y_0 Y_1) (+ X_4 0.5))"])
    model = Model.load(tmp_path / save_model(head="Softmax", dtype=dtype, opset=opset, batch=batch))
    read = list(map(read_property, properties))
    onnx.save(method.guarded(model, Cases.of(read), Budget())[0], guarded := "guarded.onnx")
    assert vere_spec.verify(guarded, properties).verdict == "holds"
    onnx.checker.check_model(guarded, full_check=True)
    assert [entry.version for entry in onnx.load(guarded).opset_import] == [written]
    x = points(100, dtype)
    y = run(guarded, x, dtype)
    assert not violations(properties, x, y).any()
    if batch == "n":
        session = onnxruntime.InferenceSession(guarded)
        assert all(np.allclose(session.run(None, {"x": x[:n]})[0], y[:n], atol=1e-5) for n in (0, 2, 100))


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("name", ["a class", "two classes", "robustness"])
def test_the_next_best_allowed_class_wins_and_probabilities_sum_to_one(tmp_path, head, name):
    conditions, x = RULES[name], points()[1::3] * np.float32([8, 8, 8, 1, 1])
    properties = [write_property(tmp_path / f"{i}.vnnlib", [-40] * 5, [40] * 5, 3, c) for i, c in enumerate(conditions)]
    y = run(guard(save_model(head=head), properties), x)
    is_allowed = np.array([~violations(properties, x, np.tile(row, (len(x), 1))) for row in np.eye(3)]).T
    assert np.array_equal(y.argmax(axis=1), np.where(is_allowed, x[:, :3], -np.inf).argmax(axis=1))
    p = y if head == "Softmax" else np.exp(y)
    assert (p >= 0).all() and np.allclose(p.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("limit", [0, 0.3])
def test_a_bound_on_a_probability_scales_the_others(tmp_path, limit):
    properties, x = write_rules(tmp_path, [f"(> Y_0 {limit})"]), points()[1::3].clip(LOWER, UPPER).astype(np.float32)
    before, after = run(model := save_model(head="Softmax"), x), run(guard(model, properties, rewrite_region=True), x)
    assert np.allclose(after[:, 0], before[:, 0].clip(max=limit), atol=2e-5 * limit) and np.allclose(
        after.sum(axis=1), 1
    )
    assert np.allclose(after[:, 1] / after[:, 2], before[:, 1] / before[:, 2], rtol=1e-4)


def test_outputs_that_are_not_finite_are_replaced_inside_the_region(tmp_path):
    g = Graph(["n", 5])
    g("Log", g("Gather", "x", np.arange(3), axis=1))
    guarded = guard(g.save("model.onnx"), write_rules(tmp_path, ["(>= Y_0 1)"]))
    inside, outside = run(guarded, [[-1, 0, 1, 0.5, 0.5], [-1, 0, 1, 2, 2]])
    assert np.isfinite(inside).all() and inside[0] < 1
    assert np.array_equal(outside, [np.nan, -np.inf, 0], equal_nan=True)


def test_rules_that_agree_add_no_branches_to_those_that_do_not(tmp_path):
    agreeing = [f"(and (>= X_4 {i / 20}) (>= Y_1 {3 - i / 10}))" for i in range(9)]
    properties = write_rules(tmp_path, [*agreeing[1:], *RULES["opposite sides"][:2]])
    nodes = onnx.load(guard(save_model(), properties)).graph.node
    assert sum(node.op_type == "Where" for node in nodes) == 3


@pytest.mark.parametrize("name", ["guard", "lp"])
def test_contradicting_properties_are_named(tmp_path, name):
    conditions = [f"(and {LEFT} (>= Y_0 -1))", "(>= Y_1 0)", f"(and {RIGHT} (<= Y_0 1))"]
    model = save_dense("model.onnx", [(np.eye(3, 5), np.zeros(3))])
    done = command("repair", model, *write_rules(tmp_path, conditions), "--method", name, "--json")
    message = json.loads(done.stdout)["message"]
    assert done.exit_code == 1 and not (tmp_path / "model.repaired.onnx").exists()
    assert message.startswith("rule0.vnnlib and rule2.vnnlib contradict each other")
    assert 0.4 <= float(message.partition("X = ")[2].split()[3]) <= 0.6 + 1e-7


def test_a_guarded_model_is_guarded_again_checked_and_reported(tmp_path):
    conditions = [f"(and (<= X_3 0.4) {NOT_FIRST})", "(and (>= X_3 0.6) (>= Y_1 1))", "(>= Y_2 2)"]
    first, apart, overlapping = write_rules(tmp_path, conditions)
    once = guard(model := save_model(), first).rename("once.onnx")
    assert vere_spec.repair(once, first, method="guard").status == "unchanged"
    assert vere_spec.verify(once, apart).verdict == "violated"
    assert vere_spec.verify(guard(once, apart), first, apart).verdict == "holds"
    assert vere_spec.verify(guard(once, overlapping, keep=first), first, overlapping).verdict == "holds"

    checked = vere_spec.check(model, once, first)
    assert checked.status == "passed" and "as they were" in checked.message and checked.drift.deviation == 0
    assert "as they were" not in vere_spec.check(model, "guarded.onnx", first).message
    assert command("repair", model, first, "--method", "guard", "--report", "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert "a guard is added" in page and "could not be drawn" not in page
    table = write_table(tmp_path, f"{model} {first.name}")
    assert command("batch", table, "-o", "out", "--repair", "--method", "guard", "-j", 1).exit_code == 0
    assert read_results(tmp_path / "out")[0]["verdict"] == "holds"


def test_another_property_is_proved_of_the_network_where_the_guard_is_idle(tmp_path):
    conditions = [f"(and (<= X_3 0.4) {NOT_FIRST})", "(and (>= X_3 0.6) (>= Y_0 5))", "(>= Y_0 5)"]
    first, apart, overlapping = write_rules(tmp_path, conditions)
    idle, active = vere_spec.verify(guard(save_model(), first), apart, overlapping).properties
    assert idle.verdict == "holds" and active.verdict == "unknown" and "--method guard" in active.reason


def _mutants(proto, rng):
    """Copies with one constant or one node changed."""
    swaps = {"Less": "Greater", "Greater": "Less", "And": "Or", "Min": "Max", "ReduceMin": "ReduceMax"}
    swaps |= {"ReduceMax": "ReduceMin", "Not": "Identity", "Abs": "Neg"}
    for number, tensor in enumerate(proto.graph.initializer):
        if (values := numpy_helper.to_array(tensor).copy()).dtype.kind == "f" or values.ndim == 2:
            for change in (0.3, -0.3):
                mutant = onnx.load_from_string(proto.SerializeToString())
                changed = values + change if values.dtype.kind == "f" else rng.permuted(values)
                mutant.graph.initializer[number].CopyFrom(
                    numpy_helper.from_array(np.array(changed, values.dtype), tensor.name)
                )
                yield mutant
    for number, node in enumerate(proto.graph.node):
        mutant = onnx.load_from_string(proto.SerializeToString())
        if node.op_type == "Where":
            mutant.graph.node[number].input[1:] = node.input[:0:-1]
        mutant.graph.node[number].op_type = swaps.get(node.op_type, node.op_type)
        yield from [mutant] * (mutant != proto)


@pytest.mark.parametrize("name", ["a strict band", "half-spaces", "between inputs"])
def test_a_broken_guard_is_not_proved(tmp_path, name):
    """Without the attack or the comparison with onnxruntime, which would hide a fault."""
    properties, x = write_rules(tmp_path, RULES[name]), points(2000).clip(LOWER, UPPER).astype(np.float32)
    model, read = Model.load(guard(save_model(), properties, rewrite_region=True)), list(map(read_property, properties))
    caught = 0
    for mutant in map(model.with_proto, _mutants(model.stored.proto, np.random.default_rng(0))):
        y = mutant(x)
        for prop in (prop for prop in read if (prop.margin(x, y) < -1e-6).any()):
            assert left_by_tail(mutant, prop, "float", Budget()).regions
            caught += 1
    assert caught >= 5


def test_a_guard_proves_no_bound_that_is_one_number_tighter(tmp_path):
    model = Model.load(guard(save_model(), write_rules(tmp_path, ["(> Y_0 1)"])))
    wider = write_property(tmp_path / "wider.vnnlib", LOWER, np.add(UPPER, [0, 0, 0, 0, 2e-7]), 3, "(> Y_0 1)")
    others = write_rules(tmp_path, ["(>= Y_0 1)", "(> Y_0 0.99999999)", "(> Y_1 1)", "(>= (* 2 Y_0) 2.0000001)"])
    left = [bool(left_by_tail(model, read_property(path), "float", Budget()).regions) for path in (wider, *others)]
    assert left == [True, True, True, True, False]


def test_a_choice_is_not_proved_by_an_absolute_value_that_wraps_round(tmp_path):
    g = Graph([1, 2], dtype=np.int8)
    first, second = (g("Gather", "x", np.array([i]), axis=1) for i in range(2))
    one, zero = (g("Constant", value=numpy_helper.from_array(np.float32([[value]]))) for value in (1, 0))
    g("Where", g("Less", g("Abs", first), second), one, zero)
    proto = onnx.load(g.save("model.onnx"))
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    onnx.save(proto, "model.onnx")
    prop = write_property(tmp_path / "rule.vnnlib", [-128, 0], [-50, 0], 1, "(>= Y_0 0.5)")
    assert onnxruntime.InferenceSession("model.onnx").run(None, {"x": np.int8([[-128, 0]])})[0] == 1
    assert left_by_tail(Model.load("model.onnx"), read_property(prop), "float", Budget()).regions


def test_several_inputs_and_outputs_with_an_integer_and_a_label_from_logits(tmp_path):
    nodes = [
        helper.make_node("Cast", ["count"], ["value"], to=TensorProto.DOUBLE),
        helper.make_node("Cast", ["x"], ["logits"], to=TensorProto.DOUBLE),
        helper.make_node("Softmax", ["logits"], ["p"]),
        helper.make_node("ArgMax", ["logits"], ["label"], axis=1, keepdims=0),
        helper.make_node("ArgMin", ["logits"], ["last"], axis=1, keepdims=0),
    ]
    ports = [("x", 1, ["n", 3]), ("count", 7, ["n", 1]), ("p", 11, ["n", 3]), ("value", 11, ["n", 1])]
    values = [helper.make_tensor_value_info(*port) for port in (*ports, ("label", 7, ["n"]), ("last", 7, ["n"]))]
    graph = helper.make_graph(nodes, "ports", values[:2], values[2:])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)]), "model.onnx")
    bad = f"(or {NOT_FIRST} (>= Y_3 6.5))"
    prop = write_property(tmp_path / "rule.vnnlib", [-4, -4, -4, 2], [4, 4, 4, 9], 4, bad)
    result = vere_spec.repair("model.onnx", prop, method="guard")
    assert result.status == "repaired" and "'last' is not computed from the guarded outputs" in result.message
    feed = {"x": np.float32([[3, 1, 2], [3, 1, 2], [1, 3, 2]]), "count": np.array([[1], [5], [9]])}
    p, value, label, _ = onnxruntime.InferenceSession(result.output).run(None, feed)
    assert label.tolist() == p.argmax(axis=1).tolist() == [0, 2, 1]
    assert np.allclose(p.sum(axis=1), 1) and np.allclose(value.ravel(), [1, 5, 6.5])


@pytest.mark.parametrize("name", ["binary", "logistic", "multiclass", "strings"])
def test_a_label_of_scikit_learn_follows_its_probabilities_through_two_guards(shared, tmp_path, name):
    model = shared / "exports" / f"sklearn_{name}.onnx"
    session = onnxruntime.InferenceSession(model)
    inputs = session.get_inputs()[0].shape[1]
    x = np.loadtxt(model.with_suffix(".csv"), np.float32, delimiter=",", skiprows=1)[:, :inputs]
    labels, maps = session.run(None, {"X": x})
    classes, halves = list(maps[0]), x[:, 0] <= np.median(x[:, 0])
    for number, inside in enumerate((halves, ~halves)):
        bad = "".join(f"(>= Y_{number} Y_{j})" for j in range(len(classes)) if j != number)
        box = x[inside].min(axis=0), x[inside].max(axis=0)
        prop = write_property(tmp_path / "rule.vnnlib", *box, len(classes), f"(and {bad})")
        model = guard(model, prop, rewrite_region=True).rename(f"{number}.onnx")
    new_labels, new_maps = onnxruntime.InferenceSession(model).run(None, {"X": x})
    had_to_change = labels == np.where(halves, classes[0], classes[1])
    assert had_to_change.any() and np.array_equal(new_labels != labels, had_to_change)
    assert [old != new for old, new in zip(maps, new_maps, strict=True)] == had_to_change.tolist()
    assert [max(row, key=row.get) for row in new_maps] == new_labels.tolist()
    assert np.allclose([sum(row.values()) for row in new_maps], 1)


def test_a_rule_file_with_whole_inputs_is_guarded_and_a_rule_over_two_runs_is_refused(tmp_path):
    header = "".join(f"input {name} in -4..4\n" for name in "abc") + "input age in 0..9 whole\ninput e in 0..1\n"
    (rules := tmp_path / "my.rules").write_text(f"{header}outputs p, q, r\nrule young: if age < 5 then decision is r\n")
    y = run(guard(model := save_model(), rules), [[3, 2, 1, 4, 0], [3, 2, 1, 5, 0]])
    assert y.argmax(axis=1).tolist() == [2, 0]
    rules.write_text(rules.read_text() + "rule fair: decision ignores age\n")
    with pytest.raises(InputError, match="the rule 'fair' compares two runs"):
        vere_spec.repair(model, rules, method="guard")
    assert [each.verdict for each in vere_spec.verify("guarded.onnx", rules).properties] == ["holds", "violated"]


def test_an_input_that_the_graph_truncates_is_guarded_between_its_whole_values(tmp_path):
    g = Graph(["n", 1])
    g("Gather", np.arange(4.0), g("Cast", "x", to=TensorProto.INT64))
    prop = write_property(tmp_path / "rule.vnnlib", [0], [3], 1, "(> Y_0 1.5)")
    guarded = guard(g.save("model.onnx"), prop)
    assert np.allclose(run(guarded, [[0.5], [2.5]]).ravel(), [0, 1.5], atol=1e-5)
    assert vere_spec.verify(guarded, prop).verdict == "holds"


def test_acas_xu_is_guarded_for_all_its_properties_at_its_own_opset(shared):
    result = vere_spec.acasxu(
        "repair", "out", networks=shared / "benchmarks/acasxu", only="2_9", method="guard", jobs=1
    )
    (row,) = result.rows
    assert row.status == "repaired" and onnx.load(f"out/{row.repaired}").opset_import[0].version == 8
    assert vere_spec.verify(f"out/{row.repaired}", SPECS / "prop_2.vnnlib", SPECS / "prop_8.vnnlib").verdict == "holds"


@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ({"layer": 1}, {}, "takes no --layer"),
        ({"output": "out.nnet"}, {}, "cannot hold a guard"),
        ({}, {"dtype": np.float16}, "all float32 or all float64"),
    ],
)
def test_what_a_guard_cannot_do_is_refused(tmp_path, options, model, message):
    with pytest.raises(InputError, match=message):
        vere_spec.repair(save_model(**model), write_rules(tmp_path, RULES["a bound"]), method="guard", **options)


def test_a_repair_of_a_guarded_models_weights_says_which_comes_first(tmp_path):
    first, second = write_rules(tmp_path, ["(>= Y_0 0.3)", "(>= Y_1 0.3)"])
    guarded = vere_spec.repair(save_model(), first, method="guard").output
    with pytest.raises(InputError, match=r"has a guard\. To change weights, repair the model from before the guard"):
        vere_spec.repair(guarded, second)
