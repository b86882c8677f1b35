"""VNN-LIB 2.0 beyond one run of one network. The models are small enough to work out each answer by hand."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import command, read_results, write_table
from models import save_dense
from properties import write_property

import vere_spec
from vere_spec.cli import solver
from vere_spec.reports.competition import to_result_file
from vere_spec.spec.formula import Point
from vere_spec.spec.vnnlib import read_property, read_query

GRAPHS = {
    "double": "(float[1] x) => (float[1] y) <float[1] w = {2}> {h = Mul(x, w) y = Relu(h)}",
    "triple": "(float[1] x) => (float[1] y) <float[1] w = {3}> {h = Mul(x, w) y = Relu(h)}",
    "half": "(float16[1] x) => (float16[1] y) {y = Relu(x)}",
    "ports": "(float[1] a, float[1] b) => (float[1] odd, float[1] y) {odd = Atan(a) y = Sub(a, b)}",
    "cast": "(float[1] x) => (int64[1] y) {y = Cast<to = 7>(x)}",
    "shape": "(float[1] x) => (int64[1] y) {y = Shape(x)}",
    "large": "(float[1] x) => (int64[1] y) <int64[1] c = {1099511627776}> {y = Identity(c)}",
    "count": "(uint8[1] x) => (float[1] y) {y = Cast<to = 1>(x)}",
}


def network(name="f", inputs="x", outputs="y", kind="float32", out="", relation="", hidden=""):
    tensors = [f"(declare-input {each} {kind} [1])" for each in inputs.split()]
    tensors += [hidden, *(f"(declare-output {each} {out or kind} [1])" for each in outputs.split())]
    return f"(declare-network {name} {relation} {' '.join(tensors)})"


F, REAL = network(), network(kind="real")
TWICE, OTHER = (F + network("g", "u", "v", relation=f"({word} f)") for word in ("equal-to", "isomorphic-to"))
HIDDEN = network(hidden='(declare-hidden h float32 [1] "h")')
PORTS, MIXED = network(inputs="x u", outputs="odd y"), F + network("g", "u", "v", "float16")
WHOLE, BYTE = network(out="int64"), network(kind="uint8", out="float32")
X, U = "(<= -1.0 x[0] 1.0)", "(<= -1.0 u[0] 1.0)"


@pytest.fixture(autouse=True)
def saved_models(in_tmp_path):
    for name, graph in GRAPHS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}'), f"{name}.onnx")


def write(networks, asserts):
    Path("q.vnnlib").write_text(f"(vnnlib-version <2.0>) {networks} (assert (and {asserts}))")
    return Path("q.vnnlib")


def solve(networks, models, asserts, *words):
    given = (f"--network={name}={model}.onnx" for name, model in zip("fg", models.split(), strict=False))
    return command("verify", write(networks, asserts), *given, "--timeout", 30, *words, app=solver.app)


@pytest.mark.parametrize(
    ("networks", "models", "asserts", "unsat", "sat"),
    [
        (TWICE, "double", f"{X} {U} (<= x[0] u[0]) (>= y[0] (+ v[0] ?))", "0.01", "0.0"),
        (OTHER, "double triple", f"{X} (== x[0] u[0]) (>= (- v[0] y[0]) ?)", "1.01", "0.99"),
        (OTHER, "double triple", f"{X} {U} (or (== x[0] u[0]) (<= x[0] 0.0)) (>= (- v[0] y[0]) ?)", "3.01", "2.9"),
        (MIXED, "double half", f"{X} (<= 0.1 u[0] 0.3) (>= y[0] 1.0) (>= v[0] ?)", "0.31", "0.2"),
        (HIDDEN, "double", f"{X} (<= h[0] ?)", "-2.01", "-1.99"),
        (PORTS, "ports", f"{X} {U} (>= (* 2.0 y[0]) ?)", "4.01", "3.99"),
        (PORTS, "ports", f"{X} {U} (>= (* y[0] y[0]) ?)", "4.01", "3.99"),
        (F, "double", f"{X} (>= (* y[0] (- 1.0 x[0])) ?)", "0.51", "0.49"),
        (REAL, "double", f"{X} (>= (- (* x[0] y[0] y[0]) (* x[0] x[0])) ?)", "3.01", "2.99"),
        (WHOLE, "cast", "(<= 0.5 x[0] 2.9) (> y[0] ?)", "2", "1"),
        (WHOLE, "cast", "(<= -2.9 x[0] 0.5) (< y[0] ?)", "-2", "-1"),
        (WHOLE, "shape", f"{X} (!= y[0] ?)", "1", "2"),
        (BYTE, "count", "(>= y[0] ?)", "255.5", "254.5"),
        (BYTE, "count", "(< 3 x[0] ?)", "4", "5"),
        (F, "double", "(<= ? x[0] 1.0)", "1.5", "0.5"),
        (F, "double", "(or (<= 1.0 x[0] 0.0) (<= 0.0 x[0] 1.0)) (>= y[0] ?)", "2.1", "1.9"),
        (PORTS, "ports", f"{X} {U} (>= (+ x[0] u[0]) ?)", "2.1", "2.0"),
    ],
)
def test_the_answer_changes_at_the_extreme(networks, models, asserts, unsat, sat):
    for limit, answer in ((unsat, "unsat"), (sat, "sat")):
        done = solve(networks, models, asserts.replace("?", limit))
        assert done.stdout.split()[:1] == [answer], done.output


def test_an_unbounded_region_is_searched_but_never_proved():
    assert solve(F, "double", "(>= x[0] 1.0) (>= y[0] 100000.0)").stdout.startswith("sat")
    assert solve(REAL, "double", f"(>= x[0] 1.0) (>= y[0] 1{'0' * 30})").stdout == "unknown\n"


def test_a_region_that_only_rounding_fills_is_not_empty():
    done = solve(F, "double", "(<= 0.25 x[0] 1.0) (<= (+ x[0] 16777216.0) 16777216.0)")
    assert done.stdout.startswith("sat")


@pytest.mark.parametrize("bound", ["", "(<= x[0] u[0] 1e9)"])
@pytest.mark.parametrize("distant", ["(<= (+ x[0] 1.0) x[0])", "(<= (+ x[0] 1.0) u[0] x[0])"])
def test_a_branch_that_only_distant_rounding_fills_is_kept(bound, distant):
    near = "(and (<= x[0] 1.0) (<= u[0] 1.0))"
    asserts = f"(>= x[0] 0.0) (>= u[0] 0.0) {bound} (or {near} {distant}) (>= y[0] 100.0)"
    assert read_query(write(TWICE, asserts)).written.holds(Point(np.full(2, 1e8), np.full(2, 2e8)))
    done = solve(TWICE, "double", asserts, "--timeout", 1)
    assert done.stdout.split()[0] in ("sat", "unknown", "timed-out")


def test_a_rounded_choice_does_not_make_its_input_whole():
    points = " ".join(f"(== x[0] {-i}.0)" for i in range(1, 34))
    asserts = f"(or {points} (== (+ x[0] 16777216.0) 16777216.0)) (<= 0.5 y[0] 1.0)"
    assert solve(F, "double", asserts).stdout.startswith("sat")


def test_rounded_constraints_alone_can_bound_the_inputs():
    asserts = "(>= x[0] 0.0) (>= u[0] 0.0) (<= (+ x[0] u[0]) 1.0) (>= (+ y[0] v[0]) 2.1)"
    assert solve(TWICE, "double", asserts).stdout == "unsat\n"


def test_a_product_is_rounded_in_its_type_and_exact_if_real():
    x = 1 + 2.0**-12  # its square is 1 + 2^-11 + 2^-24, and a float32 drops the last term
    asserts = f"(== x[0] {x}) (<= (* x[0] x[0]) {1 + 2.0**-11})"
    assert solve(F, "double", asserts).stdout.startswith("sat")
    assert solve(REAL, "double", asserts).stdout == "unsat\n"
    x = 1 + 2.0**-30  # and here a float64 drops it
    prop = read_property(write(REAL, f"(<= 1.0 x[0] 2.0) (> (* y[0] y[0]) {2**29 + 1}/{2**29})"))
    assert prop.is_witness(np.ones(1), np.array([x, x * x]))


def test_an_assignment_lists_every_tensor_in_declared_order():
    networks = HIDDEN + network("g", "u", "v", out="int64")
    done = solve(networks, "double cast", "(== x[0] -1.5) (== x[0] u[0]) (<= (* h[0] u[0]) 5.0)")
    tensors = "x float32 -1.5", "h float32 -3.0", "y float32 0.0", "u float32 -1.5", "v int64 -1"
    assert done.stdout.splitlines() == [
        "sat",
        *(x for t in tensors for x in (t.rpartition(" ")[0] + " [1]", t.split()[2])),
    ]
    solve(networks, "double cast", "(== x[0] -1.5) (== x[0] u[0])", "--serialise-assignments", "out")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(onnx.load_tensor("out/v.pb")), np.array([-1]), strict=True)


@pytest.mark.parametrize(
    ("networks", "models", "message"),
    [
        (TWICE, "double triple", "not equal-to another"),
        (OTHER, "double", "one for each network"),
        (OTHER, "double cast", "not isomorphic"),
        (MIXED, "double double", "but it is float32"),
        (HIDDEN.replace('"h"', '"k"'), "double", "no tensor 'k'"),
        (F, "cast", "but it is int64"),
        (F, "ports", "Declare each"),
        (WHOLE, "large", "too large"),
    ],
)
def test_models_must_match_even_an_empty_query(networks, models, message):
    done = solve(networks, models, "(<= 1.0 x[0] 0.0)")
    assert (done.exit_code, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.parametrize(
    ("asserts", "message"),
    [
        ("(>= y[0] 1.0)", "no lower bound"),
        ("(<= 1.0 x[0] 0.0) (>= y[0] 1.0)", "empty"),
        (f"{X} (>= (* x[0] x[0]) 0.5)", "no output condition"),
    ],
)
def test_verify_keeps_its_protective_errors(asserts, message):
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.verify("double.onnx", write(F, asserts))


def test_several_runs_are_verified_but_not_repaired():
    query = write(TWICE, f"{X} {U} (>= y[0] 1.0) (<= v[0] 0.0)")
    found = vere_spec.verify("double.onnx", query).properties[0].counterexample
    assert found.y == [max(0, 2 * x) for x in found.x] and found.y[0] >= 1 and found.y[1] == 0
    with pytest.raises(vere_spec.InputError, match=r"several networks.*not repaired"):
        vere_spec.repair("double.onnx", query)


def test_the_competitions_lists_of_models(tmp_path):
    listed = "[('f', 'double.onnx'), ('g', './triple.onnx')]"
    query = write(OTHER, f"{X} (== x[0] u[0]) (>= (- v[0] y[0]) 1.0)")
    done = command("verify", listed, query, "--result", "result.txt", "--report", "report.html")
    assert done.exit_code == 1, done.output
    assert Path("result.txt").read_text().split()[4::4] == ["1.0", "2.0", "1.0", "3.0"]
    table = write_table(tmp_path, [listed, query, 30])
    vere_spec.batch(table, "out", jobs=1)
    assert read_results(Path("out"))[0]["verdict"] == "violated"
    Path("triple.onnx").write_bytes(Path("double.onnx").read_bytes())
    assert vere_spec.batch(table, "out", jobs=1).rows[0].verdict == "holds"


def test_space_before_a_bracket_is_free():
    assert solve(F.replace(" [1]", "[1]"), "double", "(<= 0.0 x [0] 1.0) (>= y [0] 2.5)").stdout == "unsat\n"


def test_open_dimensions_take_the_declared_sizes_before_the_first_run():
    graph = "(float[1,1,n] x) => (float[1,1,m] y) <float[1,1,2] w = {1, 1}> {y = Conv(x, w)}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}'), "open.onnx")
    declared = "(declare-network f (declare-input x real [1,1,2]) (declare-output y real [1,1,1]))"
    asserts = "(<= 0.0 x[0,0,0] 1.0) (<= 0.0 x[0,0,1] 1.0) (>= y[0,0,0] 2.1)"
    assert solve(declared, "open", asserts).stdout == "unsat\n"
    assert vere_spec.verify("open.onnx", "q.vnnlib").verdict == "holds"


@pytest.mark.parametrize("inputs", [2, 5])
def test_a_vnnlib_1_file_may_state_an_l2_ball(inputs, tmp_path):
    """The output is the sum of |x_i|, which reaches the root of their number on the unit ball."""
    both_signs = np.vstack([np.eye(inputs), -np.eye(inputs)]), np.zeros(2 * inputs)
    model = save_dense(tmp_path / "m.onnx", [both_signs, (np.ones((1, 2 * inputs)), np.zeros(1))])
    ball = f"(assert (<= (+ {' '.join(f'(* X_{i} X_{i})' for i in range(inputs))}) 1))"

    def prop(factor):
        bad = f"(>= Y_0 {factor * inputs**0.5})"
        return write_property(tmp_path / "p.vnnlib", [-1] * inputs, [1] * inputs, 1, bad, ball)

    assert vere_spec.verify(model, prop(1.05), timeout=30).verdict == "holds"
    result = vere_spec.verify(model, prop(0.98), timeout=30)
    x = np.array(result.counterexample.x)
    assert x @ x <= 1 and np.abs(x).sum() >= 0.98 * inputs**0.5
    assert to_result_file(result).startswith("sat\n((X_0 ")
