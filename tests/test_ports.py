"""Models with several inputs and outputs, integer inputs, and outputs that a property does not name."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from commands import command, read_results, write_table
from models import Graph
from onnx import TensorProto, helper
from properties import write_property, write_query

import vere_spec
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.search.heads import on_logits
from vere_spec.search.narrowing import narrowed
from vere_spec.spec.sampling import sample
from vere_spec.spec.vnnlib import read_property

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FLOAT, DOUBLE, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
ML = {"domain": "ai.onnx.ml"}


def save(g, inputs, outputs, name="m.onnx"):
    """`inputs` gives each name's type and width."""
    ports = [helper.make_tensor_value_info(key, kind, ["n", width]) for key, (kind, width) in inputs.items()]
    graph = helper.make_graph(
        g.nodes, "ports", ports, list(map(helper.make_empty_tensor_value_info, outputs)), g.constants
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), name)
    return name


@pytest.fixture
def verify(tmp_path):
    def verify(lower, upper, outputs, bad, extra="", **options):
        prop = write_property(tmp_path / "p.vnnlib", lower, upper, outputs, bad, extra)
        return vere_spec.verify("m.onnx", prop, timeout=20, **options)

    return verify


def test_integers_are_compared_and_choose_between_activations(verify):
    g = Graph(None)
    kept = g("Where", g("And", g("Not", g("Equal", "n", 0)), "flag"), "x", -1.0)
    count = g("Cast", g("Cast", g("GreaterOrEqual", "n", 2), to=INT64), to=FLOAT)
    inputs = {"n": (INT64, 1), "flag": (TensorProto.BOOL, 1), "x": (FLOAT, 1)}
    save(g, inputs, [g("Sub", kept, count)])
    assert verify([0, 0, 0], [0, 1, 1], 1, "(>= Y_0 -0.99)").verdict == "holds"
    assert verify([2, 0, 0], [5, 1, 1], 1, "(>= Y_0 0.01)").verdict == "holds"
    assert verify([0, 0, 0], [5, 1, 1], 1, "(>= Y_0 0.99)").counterexample.x[:2] == pytest.approx([1, 1])


def save_policy():
    """Y_0 is x + z, Y_1 and Y_2 cannot be bounded, and Y_3 overflows. The action is no part of Y."""
    g = Graph(None)
    both = g("Concat", "x", g("Cast", "z", to=FLOAT), axis=1)
    total = g("Gemm", both, np.ones((2, 1)), np.zeros(1))
    outputs = [g("ArgMax", both, axis=1), total, g("Atan", both), g("Mul", g("Mul", total, 1e30), 1e30)]
    return save(g, {"x": (FLOAT, 1), "z": (DOUBLE, 1)}, outputs)


def test_only_the_named_outputs_need_bounds_and_a_counterexample_has_them_all(verify):
    save_policy()
    assert verify([0, 2], [1, 3], 4, "(> Y_0 4.001)").verdict == "holds"
    found = verify([0, 2], [1, 3], 4, "(>= Y_0 3.9)").counterexample
    assert found.y == pytest.approx([sum(found.x), *np.arctan(found.x), np.inf])
    assert "Atan" in verify([0, 2], [1, 3], 4, "(>= Y_1 2)", attack=False).properties[0].reason
    assert verify([0, 2], [1, 3], 4, "(<= Y_3 0)").verdict == "unknown"
    with pytest.raises(InputError, match=r"declares 5 outputs, but m\.onnx has 4: 1 in 't2', 2 in"):
        verify([0, 2], [1, 3], 5, "(>= Y_0 5)")


def test_vnnlib_2_must_declare_every_port(tmp_path):
    with pytest.raises(InputError, match=r"declares \d+ |Declare each"):
        vere_spec.verify(save_policy(), write_query(tmp_path / "q.vnnlib", 1))


def test_every_command_takes_several_ports(tmp_path):
    save_policy()
    write_property(tmp_path / "p.vnnlib", [0, 2], [1, 3], 4, "(>= Y_0 3.99)")
    rows = np.random.default_rng(0).uniform(-3, 3, (300, 3))
    np.savetxt("rows.csv", rows, delimiter=",", header="z,id,x", comments="")
    assert command("verify", "m.onnx", "p.vnnlib", "--result", "r.txt", "--report", "v.html").exit_code == 1
    assert "(Y_3 inf)" in (tmp_path / "r.txt").read_text()
    assert np.load(vere_spec.falsify("m.onnx", "p.vnnlib", "c.npz", count=5).output)["outputs"].shape == (5, 4)
    done = command("repair", "m.onnx", "p.vnnlib", "--data", "rows.csv", "-o", "new.onnx", "--report", "r.html")
    assert done.exit_code == 0 and "Output 't3'" in done.stdout
    assert "<img" in (tmp_path / "r.html").read_text() and "<img" in (tmp_path / "v.html").read_text()
    checked = json.loads(command("check", "m.onnx", "new.onnx", "p.vnnlib", "--data", "rows.csv", "--json").stdout)
    assert checked["status"] == "passed"
    command("batch", write_table(tmp_path, "m.onnx p.vnnlib 20", "new.onnx p.vnnlib 20"), "-o", "out", "--jobs", 1)
    assert [row["verdict"] for row in read_results(tmp_path / "out")] == ["violated", "holds"]


@pytest.mark.parametrize("spoiled", ["Atan", "ArgMax"])
def test_the_gate_measures_outputs_that_cannot_be_read(spoiled, tmp_path):
    for name, sign in (("m.onnx", 1), ("new.onnx", -1)):
        g = Graph(None)
        hidden = g("MatMul", "x", np.diag([1.0, sign]))
        other = g(spoiled, hidden, **({"axis": 1} if spoiled == "ArgMax" else {}))
        save(g, {"x": (FLOAT, 2)}, [other, g("MatMul", hidden, np.array([[1.0], [0]]))], name)
    outputs = 3 if spoiled == "Atan" else 1
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], outputs, f"(>= Y_{outputs - 1} 2)")
    np.save("rows.npy", np.random.default_rng(0).normal(size=(300, 2)))
    result = vere_spec.check("m.onnx", "new.onnx", prop, data="rows.npy")
    assert (result.verdict, result.status, result.drift.deviation) == ("holds", "missed", 0)
    assert {figure.output for figure in result.drift.figures if not figure.met} == {"t1"}


def save_embedding(cast=False, rows=(0.0, 5, -5, 1)):
    """Y_0 = |table[X_0]| - X_1. Between two rows of opposite signs, a blend would pass through zero."""
    g = Graph(None)
    index = g("Cast", "i", to=INT64) if cast else "i"
    found = g("Abs", g("Flatten", g("Gather", np.array(rows)[:, None], index)))
    return save(g, {"i": (FLOAT if cast else INT64, 1), "x": (FLOAT, 1)}, [g("Sub", found, "x")])


@pytest.mark.parametrize("cast", [False, True])
def test_a_lookup_is_exact_at_whole_indices(cast, verify):
    save_embedding(cast)
    assert verify([1, 0], [2, 1], 1, "(<= Y_0 3.99)").verdict == "holds"
    for attack in (True, False):
        assert verify([1, 0], [3, 1], 1, "(<= Y_0 0.5)", attack=attack).counterexample.x[0] == 3


def test_an_index_with_many_values_is_branched_on(verify):
    save_embedding(rows=[5.0, -5.0] * 20)
    assert verify([0, 0], [39, 1], 1, "(<= Y_0 3.9)").verdict == "holds"


@pytest.mark.parametrize(("lower", "upper"), [(1, 4), (4, 4), (-1, 1), (0, 100)])
def test_an_index_that_may_leave_the_table_is_not_proved(lower, upper, verify):
    save_embedding()
    result = verify([lower, 0], [upper, 1], 1, "(>= Y_0 100)")
    assert result.verdict == "unknown" and not result.properties[0].timed_out


def test_a_truncated_input_with_a_fractional_bound_is_only_attacked(verify):
    save_embedding(cast=True)
    assert verify([0.5, 0], [2, 1], 1, "(<= Y_0 3)").counterexample.x[0] < 1
    assert "fractional" in verify([1.5, 0], [2, 1], 1, "(<= Y_0 3)", attack=False).properties[0].reason


def test_an_input_that_is_truncated_and_also_read_is_not_taken_as_whole(verify):
    g = Graph(None)
    save(g, {"x": (FLOAT, 1)}, [g("Sub", "x", g("Cast", g("Cast", "x", to=INT64), to=FLOAT))])
    assert verify([0], [2], 1, "(>= Y_0 0.5)", attack=False).verdict != "holds"


def test_integer_inputs_take_whole_values(verify, tmp_path):
    g = Graph(None)
    save(g, {"i": (INT64, 2)}, [g("Abs", g("Sub", g("Cast", "i", to=FLOAT), 20.5))])
    assert verify([0, 0], [99, 0], 2, "(<= Y_0 0.4)").verdict == "holds"
    assert verify([0, 0], [99, 0], 2, "(<= Y_0 0.5)").counterexample.x[0] in (20, 21)
    assert verify([0, 0], [21, 0], 2, "(<= Y_0 1.4)", "(assert (< X_0 20))").verdict == "holds"
    assert verify([0, 0], [9, 9], 2, "(<= Y_0 17)", "(assert (= X_0 (* 2 X_1)))").counterexample.x[0] % 2 == 0
    assert verify([0, 0], [9, 9], 2, "(<= Y_0 12)", "(assert (= X_0 (* 2 X_1)))").verdict == "holds"
    prop = read_property(write_property(tmp_path / "p.vnnlib", [0.5, 0], [99.5, 50], 2, "(<= Y_0 0)"))
    x = sample(narrowed(Model.load(tmp_path / "m.onnx"), [prop])[1][0].regions[0], 500, np.random.default_rng(0), True)
    assert not (x % 1).any() and (x[:, 0].min(), x[:, 0].max()) == (1, 99)
    with pytest.raises(InputError, match="X_0 is an integer, and its bounds hold no whole number"):
        verify([0.2, 0], [0.8, 0], 2, "(<= Y_0 0)")
    with pytest.raises(InputError, match="X_1 is in the int64 input 'i'"):
        verify([0, 0], [0, 2**24 + 1], 2, "(<= Y_0 0)")
    (tmp_path / "rows.csv").write_text("1,2\n3,4.5\n")
    (tmp_path / "r.rules").write_text("input rooms, floor in 0..9\nrule r: Y_0 < 0\n")
    with pytest.raises(InputError, match="floor is an integer"):
        vere_spec.repair("m.onnx", "r.rules", data="rows.csv")
    with pytest.raises(InputError, match=r"X_1 is an integer, but x\[1\] has 4.5"):
        vere_spec.repair(
            "m.onnx", write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 2, "(<= Y_0 0)"), data="rows.csv"
        )


def test_a_division_of_integers_is_not_read_as_one_of_reals(tmp_path):
    g = Graph(None)
    save(g, {"i": (INT64, 1)}, [g("Cast", g("Div", "i", 100), to=FLOAT)])
    assert str(Model.load(tmp_path / "m.onnx").graph) == "Div of integers"


def test_encoders_equal_onnxruntime_and_an_unknown_category_is_not_proved(verify, tmp_path):
    g = Graph(None)
    hot = g("Flatten", g("OneHotEncoder", "i", cats_int64s=[4, 1, 2], zeros=0, **ML))
    number = g("LabelEncoder", "i", keys_int64s=[1, 4], values_int64s=[7, 3], default_int64=-2, **ML)
    save(g, {"i": (INT64, 1)}, [g("Concat", hot, g("Cast", number, to=FLOAT), axis=1)])
    x = np.array([[1], [2], [4]])
    theirs = onnxruntime.InferenceSession("m.onnx").run(None, {"i": x})[0]
    assert np.array_equal(Model.load(tmp_path / "m.onnx").network(x), theirs)
    assert verify([1], [2], 4, "(>= Y_0 0.01)").verdict == "holds"
    assert verify([1], [4], 4, "(>= Y_0 2)").verdict == "unknown"


def test_a_maps_values_count_in_the_order_of_its_classes(verify):
    g = Graph(None)
    save(g, {"x": (FLOAT, 2)}, [g("ZipMap", "x", classlabels_strings=["b", "a"], **ML)])
    assert verify([0, 5], [1, 6], 2, "(>= Y_0 2)").verdict == "holds"
    found = verify([0, 5], [1, 6], 2, "(>= Y_1 2)").counterexample
    assert found.y == found.x


def test_softmax_zero_is_proved_only_away_from_zero_scores(verify):
    g = Graph(None)
    y = g(
        "LinearRegressor",
        "x",
        coefficients=[1.0, 0],
        intercepts=[0.0, 1],
        targets=2,
        post_transform="SOFTMAX_ZERO",
        **ML,
    )
    save(g, {"x": (FLOAT, 1)}, [y])
    assert verify([0.1], [1], 2, "(>= Y_1 0.9)").verdict == "holds"
    assert verify([-0.3], [1], 2, "(>= Y_1 0.9)", attack=False).verdict != "holds"


@pytest.mark.parametrize(
    "bad", ["(>= Y_1 0.999)", "(<= Y_0 0.3)", "(<= (* 3 Y_1) 0.001)", "(<= Y_0 Y_1)", "(<= Y_1 Y_0)"]
)
@pytest.mark.parametrize("head", ["Sigmoid", "Softmax"])
def test_a_condition_on_logits_includes_every_violation_and_little_more(bad, head, tmp_path):
    g = Graph(None)
    chance = g(head, "x" if head == "Sigmoid" else g("Mul", "x", np.array([-0.25, 0.75])))
    save(g, {"x": (FLOAT, 1)}, [g("Concat", g("Sub", 1.0, chance), chance, axis=1) if head == "Sigmoid" else chance])
    model = Model.load(tmp_path / "m.onnx")
    (region,) = read_property(write_property(tmp_path / "p.vnnlib", [-9], [9], 2, bad)).regions
    logits, moved = on_logits(model.network, region, "float")
    assert logits.is_sequential and all(node.operator.is_piecewise_linear for node in logits.nodes[1:])
    edge = -moved.condition.offset[0] / (moved.condition.on_outputs[0] @ logits(np.ones((1, 1)))[0])
    x = (edge + np.geomspace(1e-8, 1, 2000) * np.array([[-1], [1]])).astype(np.float32).reshape(-1, 1)
    violates, margins = region.condition.margin(x, model.runtime(x)) <= 0, moved.condition.margin(x, logits(x))
    assert (margins[violates] <= 0).all() and violates[margins < -0.01].all() and violates.any()


def test_the_logit_behind_a_tie_of_probabilities_may_be_the_lower_one(verify):
    g = Graph(None)
    save(g, {"x": (FLOAT, 2)}, [g("GatherElements", "x", g("ArgMax", g("Softmax", "x"), axis=1), axis=1)])
    assert verify([-1, 1e-9], [0, 1e-9], 1, "(<= Y_0 -1e-4)").verdict == "holds"
    assert verify([-1e-9, 1e-9], [-1e-9, 1e-9], 1, "(<= Y_0 0)", attack=False).verdict == "violated"


@pytest.mark.parametrize(("transform", "classes"), [("LOGISTIC", 2), ("SOFTMAX", 3), ("SOFTMAX", 40)])
def test_normalised_probabilities_stay_within_half_of_their_allowance(transform, classes, tmp_path):
    g, signs = Graph(None), np.resize([-1.0, 1, 0.5], classes)
    linear = {"coefficients": signs.tolist(), "intercepts": [0.0] * classes, "classlabels_ints": range(classes)}
    scores = g("LinearClassifier", "x", post_transform=transform, **linear, **ML)
    g.nodes[-1].output.insert(0, "label")
    save(g, {"x": (FLOAT, 1)}, [g("Normalizer", scores, norm="L1", **ML)])
    model, unit = Model.load(tmp_path / "m.onnx"), 2.0**-24
    x, last = np.linspace(-20, 20, 100_001, dtype=np.float32)[:, None], model.network.last
    allowed = last.allowance * unit if classes == 2 else last.error(classes, unit)
    assert np.abs(model.runtime(x) - model.network(x.astype(float))).max() <= allowed / 2
