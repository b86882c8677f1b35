"""The auditor by itself: its readers, its rounding model, and certificates that are written by hand or at random."""

import gzip
import io
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from models import Graph
from onnx import helper

from vere_spec import audit
from vere_spec.audit import certificate, vnnlib
from vere_spec.audit.certificate import CASES, INTERVALS, NO_TARGET, PASS, SPLIT, Proof
from vere_spec.audit.command import main
from vere_spec.audit.files import Refusal
from vere_spec.audit.model import read_model
from vere_spec.audit.network import Rounding
from vere_spec.audit.replay import Replay
from vere_spec.audit.vnnlib import branches

STORED = Path(__file__).parent / "stored" / "certificate-1"
SAMPLE = [str(STORED / name) for name in ("model.onnx", "property.vnnlib", "proof.npz")]


def test_it_is_short_and_loads_nothing_of_the_prover():
    assert sum(path.read_text().count("\n") for path in Path(audit.__file__).parent.glob("*.py")) <= 800
    code = f"import sys; from vere_spec.audit.command import main; assert not main({SAMPLE}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    ours = {name for name in loaded if name.startswith("vere_spec.") and not name.startswith("vere_spec.audit")}
    assert ours <= {"vere_spec.errors"} and not {"torch", "scipy", "numba", "onnxruntime"} & set(loaded)


def image(g, channels=2):
    return g("Reshape", "x", [1, channels, -1, 4])


def residual(g):
    x = g("Conv", image(g), g.random(2, 2, 1, 1))
    return g("Add", x, g("Conv", g("Relu", x), g.random(2, 2, 3, 3), pads=[1] * 4))


GRAPHS = {
    "gemm": lambda g: g("Gemm", "x", g.random(3, 24), g.random(3), alpha=0.3, beta=-2.0, transB=1),
    "weights first": lambda g: g("Gemm", g.random(6, 3), g("Reshape", "x", [6, 4]), g.random(1, 4), transA=1),
    "vector": lambda g: g("MatMul", g.random(3, 24), g("Squeeze", "x")),
    "rows": lambda g: g("MatMul", g("Transpose", image(g), perm=[0, 3, 1, 2]), g.random(3, 2)),
    "entrywise": lambda g: g("Div", g("Sub", g.random(2, 1), g("Mul", g.random(24), "x")), g.random(24)),
    "cancelling": lambda g: g("Sub", g("Add", "x", 1e4), g("Identity", g("Add", "x", 1e4))),
    "conv": lambda g: g("Conv", image(g), g.random(3, 2, 2, 3), g.random(3), pads=[1, 0, 2, 1], strides=[2, 1]),
    "dilated": lambda g: g("Conv", g("Reshape", "x", [0, 3, 8]), g.random(2, 3, 3), dilations=[2]),
    "grouped": lambda g: g("Conv", g("Reshape", "x", [1, 4, 6]), g.random(6, 2, 2), group=2),
    "padded": lambda g: g("Pad", image(g), [0, 1, 0, 2, 0, 0, 1, 0]),
    "residual": residual,
    "average": lambda g: g("AveragePool", image(g), kernel_shape=[2, 3], pads=[1, 0, 0, 1], count_include_pad=1),
    "global average": lambda g: g("GlobalAveragePool", image(g)),
    "mean": lambda g: g("ReduceMean", image(g), axes=[-1, 1]),
    "mean, flat": lambda g: g("ReduceMean", g("Relu", image(g)), axes=[2, 3], keepdims=0),
    "mean of all": lambda g: g("ReduceMean", image(g)),
    "normalised": lambda g: g("BatchNormalization", image(g), *g.random(3, 2), [0.5, 1e-3], epsilon=0.01),
    "joined": lambda g: g("Concat", g("Relu", "x"), g.random(1, 2), "x", g("Gather", "x", [-1, 0, 0], axis=1), axis=1),
    "flattened": lambda g: g("Flatten", g("Dropout", g("Unsqueeze", g("Cast", "x", to=1), [0, -1])), axis=-2),
    "by its shape": lambda g: g("Reshape", image(g), g("Shape", "x")),
}


def built(build, folder, inputs=24, dtype=np.float32, change=None):
    g = Graph([1, inputs], dtype=dtype)
    build(g)
    proto = onnx.load(path := g.save(folder / "model.onnx"))
    if change:
        change(proto)
        onnx.save(proto, path)
    return path


def executed(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.array([session.run(None, {"x": row[None]})[0].ravel() for row in x])


@pytest.mark.parametrize("name", GRAPHS)
def test_each_operator_is_read_as_onnxruntime_runs_it(name, tmp_path):
    model, rng = read_model(path := built(GRAPHS[name], tmp_path)), np.random.default_rng(0)
    x = rng.normal(size=(20, 24)).astype(np.float32)
    lower, upper, exact = ({0: x.astype(float)} for _ in range(3))
    for k, layer in model.layers.items():
        ends = ({j: end[j] for j in layer.sources} for end in (lower, upper))
        centre, radius, _ = layer.interval(*ends, Rounding(model.kind, 1000))
        z, rows = layer.forward(exact)[layer.end], rng.normal(size=centre.shape)
        parts, constant = layer.backward(rows)
        assert np.allclose(np.vecdot(rows, z), constant + sum(np.vecdot(parts[j], exact[j]) for j in parts))
        lower[k], upper[k], exact[k] = (np.maximum(value, 0) for value in (centre - radius, centre + radius, z))
    assert (np.abs(executed(path, x) - centre) <= radius).all() and radius.max() < 0.01


def last_node(**fields):
    return lambda proto: proto.graph.node[-1].MergeFrom(onnx.NodeProto(**fields))


def in_another_domain(proto):
    proto.graph.node[-1].domain = "other"
    proto.opset_import.append(helper.make_opsetid("other", 1))


def opset_6(proto):
    proto.opset_import[0].version = 6


@pytest.mark.parametrize(
    ("named", "build", "options"),
    [
        ("Sigmoid", lambda g: g("Sigmoid", "x"), {}),
        ("Relu", lambda g: g("Relu", "x"), {"change": in_another_domain}),
        ("opset", lambda g: g("Relu", "x"), {"change": opset_6}),
        (
            "unique",
            lambda g: g("Add", "x", 1.0),
            {"change": lambda m: m.graph.initializer.append(m.graph.initializer[0])},
        ),
        ("alpha", lambda g: g("Relu", "x"), {"change": last_node(attribute=[helper.make_attribute("alpha", 0.5)])}),
        ("float16", lambda g: g("Relu", "x"), {"dtype": np.float16}),
        ("change of type", lambda g: g("Cast", g("Cast", "x", to=10), to=1), {}),
        ("must be constant", lambda g: g("Mul", "x", "x"), {}),
        ("computes a constant", lambda g: g("Add", "x", g("Mul", 2.0, 3.0)), {}),
        ("finite", lambda g: g("Add", "x", np.nan), {}),
        ("divide by zero", lambda g: g("Div", "x", 1e-40), {}),
        ("may drop", lambda g: g("Mul", "x", 1 + 1e-9), {"dtype": np.float64}),
        ("may drop", lambda g: g("Sub", "x", 1e-50), {"dtype": np.float64}),
        ("auto_pad", lambda g: g("Conv", image(g), g.random(2, 2, 2, 2), auto_pad="SAME_UPPER"), {}),
        ("count_include_pad", lambda g: g("AveragePool", image(g), kernel_shape=[2, 2], pads=[1] * 4), {}),
        ("only zeros", lambda g: g("Pad", "x", [0, 1, 0, 0], mode="edge"), {}),
        ("start", lambda g: g("Reshape", "x", g("Shape", "x", start=1)), {}),
        ("MatMul", lambda g: g("MatMul", g.random(2, 24), g("Squeeze", g("Transpose", "x"))), {}),
    ],
)
def test_what_is_not_understood_is_refused_by_name(named, build, options, tmp_path):
    with pytest.raises(Refusal, match=named):
        read_model(built(build, tmp_path, **options))


@pytest.mark.parametrize(
    ("shape", "is_true"),
    [(true, True) for true in ([2, 3], ["a", -1], None)] + [(lie, False) for lie in ([2, 2], ["n", 3], [2, 0], [2])],
)
def test_a_stated_shape_must_be_the_true_one(shape, is_true, tmp_path):
    """Behind an open dimension, onnxruntime folds a Shape to what the file states."""
    g = Graph(["n", 6])
    halves = g("Reshape", "x", [2, -1])
    g("Transpose", g("Reshape", "x", g("Concat", g("Gather", g("Shape", halves), [1]), [-1], axis=0)), perm=[1, 0])
    g("Reshape", g.nodes[-1].output[0], [6])
    proto = onnx.load(path := g.save(tmp_path / "model.onnx"))
    del proto.graph.value_info[:]
    proto.graph.value_info.append(helper.make_tensor_value_info(halves, onnx.TensorProto.FLOAT, shape))
    onnx.save(proto, path)
    if is_true:
        layer, x = read_model(path).layers[1], np.arange(6, dtype=np.float32)[None]
        assert (layer.forward({0: x})[layer.end] == executed(path, x)).all()
    else:
        with pytest.raises(Refusal, match="not the stated one"):
            read_model(path)


def declared(body, inputs=1):
    return "".join(f"(declare-const X_{i} Real)" for i in range(inputs)) + f"(declare-fun Y_0 () Real)\n{body}"


def absolute(g):
    """y = |x|, by the variables 0 for x, 1 and 2 for x and -x, and 3 for y."""
    g("MatMul", g("Relu", g("MatMul", "x", [[1.0, -1]])), [[1.0], [1]])


@pytest.fixture
def model(tmp_path):
    return read_model(built(absolute, tmp_path, 1))


def test_a_formula_is_multiplied_out_exactly(model):
    body = """(set-logic QF_LRA) ; (assert (<= X_0 0))
        (assert (or (< (- 1) (* X_0 4) 1e0) (= X_0 (/ 1 3)) (and (> X_0 2) (< X_0 1))))
        (assert (or (>= (- Y_0 X_0 0.1 .2) -3/10) (<= (* 2 (+ Y_0 1) 0.5) 0))) (check-sat) (get-model)"""
    found = [(box.ravel().tolist(), atoms.tolist()) for box, atoms in branches(declared(body), model)]
    assert found == [(box, [atom]) for box in ([-0.25, 0.25], [1 / 3, 1 / 3]) for atom in ([1, -1, 0], [0, 1, 1])]


@pytest.mark.parametrize(
    ("named", "body"),
    [
        ("upper bound", "(assert (<= 0 X_0))"),
        ("empty", "(assert (<= 1 X_0 0))"),
        ("not .<=", "(assert (not (<= 0 X_0 1)))"),
        ("X_0 Y_0", "(assert (<= 0 (* X_0 Y_0) 1))"),
        ("Y_1", "(declare-const Y_1 Real)"),
        ("Int", "(declare-const X_0 Int)"),
        ("1e99999", "(assert (<= 0 X_0 1e99999))"),
        ("nan", "(assert (<= 0 X_0 nan))"),
        ("push", "(push 1)"),
        ("follows check-sat", "(assert (<= 0 X_0 1)) (check-sat) (reset-assertions) (assert (<= 0 X_0 2))"),
        ("set-logic", "(set-logic |) (assert (<= 0 X_0 1)) (set-logic |)"),
        ("bracket", "(assert (<= 0 X_0 1)"),
        ("bracket", ")"),
        ("too many", "(assert (or (<= Y_0 0) (<= X_0 0)))" * 40),
    ],
)
def test_a_property_that_is_not_plain_is_refused(named, body, model):
    with pytest.raises(Refusal, match=named):
        branches(declared(body), model)


def test_atoms_count_towards_the_size_of_a_wide_property(tmp_path, monkeypatch):
    monkeypatch.setattr(vnnlib, "MOST_NUMBERS", 2000)
    model = read_model(built(lambda g: g.dense("x", 1, 200), tmp_path, 1))
    assert branches(declared("(assert (<= 0 X_0 1))" + "(assert (<= Y_0 0))" * 30), model)
    with pytest.raises(Refusal, match="too many branches and atoms"):
        branches(declared("(assert (<= 0 X_0 1))" + "(assert (<= Y_0 0))" * 60), model)


def one_pass(box, atoms, weights=(1,), variables=4, **changes):
    """Tables that offer one pass, with these weights on the atoms of one clause."""
    tables = {"box": np.array(box, float).reshape(2, -1), "atoms": np.array(atoms, float)}
    tables |= {"clauses": np.ones((1, len(atoms)), bool), "steps": [[0, PASS, 1, 0, 0, 0]]}
    tables |= {"passes": [[NO_TARGET, 0, 0, len(weights)]], "entries": variables + np.arange(len(weights))}
    tables |= {"values": [[0.0, weight] for weight in weights]}
    return {name: np.array(rows) for name, rows in (tables | changes).items()}


def accepts(model, tables, arithmetic="float"):
    return Replay(model, Proof(tables), arithmetic).failure() is None


def test_both_halves_of_a_split_must_be_refuted(model):
    def split(nodes, limit):
        """That |x| - x stays under `limit` in [-1, 2]. Its greatest value is 2, to the left of the cut."""
        steps = [[0, SPLIT, 1, 0, 0, 0], *([node, kind, 1, 0, 0, 0] for node in nodes for kind in (INTERVALS, PASS))]
        rows = {"passes": [[NO_TARGET, 0, 0, 1]], "entries": [4], "values": [[0.0, 1]]}
        rows = {name: row * len(nodes) for name, row in rows.items()}
        return one_pass([-1, 2], [[1, -1, limit]], steps=steps, splits=[[0, 1, 2]], cuts=[0.0], **rows)

    assert accepts(model, split([1, 2], 2.01))
    assert not any(accepts(model, split(*case)) for case in (([1], 2.01), ([2], 2.01), ([1, 2], 2)))


def test_an_atom_counts_only_with_a_positive_weight_and_in_every_open_clause(model):
    false, true = [0, -1, 5], [0, 1, -5]
    assert accepts(model, one_pass([1, 2], [false, true]))
    assert not accepts(model, one_pass([1, 2], [true], [-1]))
    two = {"clauses": np.eye(2, dtype=bool)}
    assert not accepts(model, one_pass([1, 2], [false, true], **two))
    case = {"steps": [[0, CASES, 1, 0, 0, 0], [1, PASS, 1, 0, 0, 0]], "cases": [[0, 1]]}
    assert "clause 1" in Replay(model, Proof(one_pass([1, 2], [false, true], **two, **case)), "float").failure()


def test_a_proof_covers_only_smaller_boxes_and_stronger_clauses():
    proof, box, atoms = (
        Proof(one_pass([1, 2], [[0, -1, 5], [1, 1, 0]])),
        np.array([[1.0], [2]]),
        np.array([[0, -1, 5.0], [1, 1, 0]]),
    )
    assert proof.covers(box, atoms) and proof.covers(box / 2 + 0.75, np.vstack([atoms[::-1] + np.eye(3)[2], [9, 9, 9]]))
    assert not proof.covers(np.nextafter(box, 0), atoms) and not proof.covers(np.nextafter(box, 3), atoms)
    assert not any(proof.covers(box, other) for other in (atoms[:1], atoms - 1e-9 * np.eye(3)[2], -atoms, atoms[:, 1:]))


@pytest.mark.parametrize(
    ("build", "x", "atom"),
    [
        (lambda g: g("Sub", g("Add", "x", 1e8), 1e8), 1, [0, 1, -0.5]),
        (lambda g: g("Mul", g("Relu", g("Mul", "x", 1e-30)), 1e30), 1e-30, [0, 1, -1e-31]),
        (lambda g: g("Mul", g("Mul", "x", 1e30), 1e-30), 1e10, [0, -1, 1e20]),
        (lambda g: g("Identity", "x"), 0.1, [0, -1, 0.1 + 1e-9]),
        (lambda g: g("Identity", "x"), 0.1, [1, -1, 1e-9]),
    ],
    ids=["absorption", "underflow", "overflow", "cast", "cast in an atom"],
)
def test_what_holds_only_over_the_reals(build, x, atom, tmp_path):
    model = read_model(path := built(build, tmp_path, 1))
    assert np.dot(atom, [x, executed(path, np.float32([[x]])).item(), 1]) <= 0
    tables = one_pass([x, x], [atom], variables=model.variables)
    assert accepts(model, dict(tables), "real") and not accepts(model, tables)


@pytest.mark.parametrize(("weight", "is_proved"), [(0.0, True), (1e-30, False)])
def test_adding_zero_is_no_rounding(weight, is_proved, tmp_path):
    model = read_model(built(lambda g: g("MatMul", "x", np.c_[[1.0, *[weight] * 99]]), tmp_path, 100))
    tables = one_pass(np.ones(200), [[0] * 100 + [-1, 1 + 1e-6]], variables=101)
    assert accepts(model, tables) == is_proved


@pytest.mark.parametrize("arithmetic", ["float", "real"])
def test_a_coefficient_that_overflows_proves_nothing(arithmetic, tmp_path):
    model = read_model(built(lambda g: g("Mul", "x", 1e10), tmp_path, 1, np.float64))
    tables = one_pass([1e-120, 2e-120], [[0, -1, 0]], entries=[1], values=[[0, 1e299]])
    assert not accepts(model, tables, arithmetic)


def random_tables(rng, model, atoms, clauses):
    """A tree with steps of every kind, whose slopes and multipliers are arbitrary but mostly sensible."""
    size, nodes, hidden = model.variables, [0], np.arange(model.inputs, model.start[-2])
    rows = {name: [] for name in ("steps", "passes", "splits", "cuts", "cases", "entries", "values")}
    for node in nodes:
        for kind in rng.choice([INTERVALS, PASS, PASS, SPLIT, CASES][: 5 if len(nodes) < 20 else 3], 5):
            count = rng.integers(1, len(model.layers) + 1)
            rows["steps"].append([node, kind, count, 0, len(hidden), rng.integers(-50, 50)])
            for _ in range(count * (kind != INTERVALS)):
                if kind == PASS:
                    named = [*rng.permutation(size + len(atoms))[: rng.integers(3)], size + rng.integers(3)]
                    target, stop = rng.choice([NO_TARGET, rng.integers(2 * size)]), rng.choice([0, 0, 0, 1, 2, 3])
                    rows["passes"].append([target, stop, rng.integers(-50, 50), len(named)])
                    rows["entries"] += named
                    rows["values"] += rng.normal(0.1, 0.2, (len(named), 2)).tolist()
                elif kind == SPLIT:
                    rows["splits"].append([rng.integers(size), len(nodes), len(nodes) + 1])
                    rows["cuts"].append(rng.choice([0, rng.normal(0, 0.3)]))
                else:
                    rows["cases"].append([rng.integers(len(clauses)), len(nodes)])
                nodes += range(len(nodes), len(nodes) + {PASS: 0, SPLIT: 2, CASES: 1}[kind])
    pools = {"columns": hidden, "slopes": rng.uniform(-0.1, 1.1, 99), "coarse": rng.integers(0, 256, 99, np.uint8)}
    stated = {"box": np.outer([-1.0, 1], np.ones(model.inputs)), "atoms": atoms, "clauses": clauses}
    return stated | pools | {name: np.array(table) for name, table in rows.items() if table}


def test_no_tree_narrows_the_root_past_a_violating_execution(tmp_path):
    class Keeping(Replay):
        def _run(self, bounds, *rest):
            super()._run(bounds, *rest)
            self.root = bounds[0]

    def build(g):
        first = g("Relu", g.dense("x", 2, 3))
        g.dense(g("Add", first, g("Relu", g.dense(first, 3, 3))), 3, 2)

    model, rng, narrowed = read_model(built(build, tmp_path, 2)), np.random.default_rng(0), 0
    x = np.stack(np.meshgrid(*[np.linspace(-1, 1, 65)] * 2), -1).reshape(-1, 2)
    activated, values = {0: x}, [x]
    for k, layer in model.layers.items():
        values.append(layer.forward(activated)[layer.end])
        activated[k] = np.maximum(values[-1], 0)
    clauses = np.array([[1, 0, 1], [0, 1, 1]], bool)
    for _ in range(100):
        atoms = rng.normal(size=(3, 4))
        sums = np.hstack([x, values[-1]]) @ atoms.T
        offsets = -sums[rng.integers(len(x))] - 1e-3
        is_true = ((sums + offsets <= 0)[:, None] | ~clauses).all(axis=2)
        replay = Keeping(model, Proof(random_tables(rng, model, np.column_stack([atoms, offsets]), clauses)), "float")
        assert "not refuted" in replay.failure()
        bad = np.hstack(values)[is_true.any(axis=1)]
        assert (replay.root <= np.concatenate([bad.min(axis=0), -bad.max(axis=0), ~is_true.any(axis=0)])).all()
        narrowed += (replay.root[:2] > -1).any()
    assert narrowed > 20


def test_the_stored_certificate_proves_its_property_and_no_wider_one(tmp_path, capsys):
    model, prop, proof = SAMPLE
    (tmp_path / "packed.vnnlib.gz").write_bytes(gzip.compress(Path(prop).read_bytes()))
    (tmp_path / "wide.vnnlib").write_text(Path(prop).read_text().replace("X_0 1)", "X_0 1.001)"))
    assert main([model, prop, str(tmp_path / "packed.vnnlib"), proof]) == 0
    assert main([model, prop, str(tmp_path / "wide.vnnlib"), proof]) == 1
    assert "not proved in float arithmetic: " + str(tmp_path / "wide.vnnlib") in capsys.readouterr().out
    assert main([str(built(lambda g: g.dense("x", 2, 2), tmp_path, 2)), prop, proof]) == 1
    assert main([model, str(tmp_path / "missing.vnnlib"), proof]) == 2


def changed(name, place, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(type(value))
        arrays[name][place] = value

    return change


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("version", lambda arrays: arrays.update(version=2)),
        ("allow_pickle", lambda arrays: arrays.update(version=np.array([{}]))),
        ("shape or type", lambda arrays: arrays.update({"0/steps": arrays["0/steps"] / 1})),
        ("not those", lambda arrays: arrays.pop("0/cuts")),
        ("not those", lambda arrays: arrays.update({"0/trusted": 1})),
        ("NaN", changed("0/values", 0, np.nan)),
        ("too large", changed("0/steps", (0, 2), 2**62)),
        ("out of range", changed("0/columns", 0, -1)),
        ("no tree", changed("0/splits", (0, 1), 0)),
        ("no clause", changed("0/cases", (0, 0), 99)),
        ("beyond the slopes", changed("0/passes", (slice(None), 2), -(10**6))),
        ("beyond the columns", changed("0/steps", (0, 3), 10**6)),
    ],
)
def test_a_malformed_certificate_is_refused(named, change, tmp_path, capsys):
    change(arrays := dict(np.load(SAMPLE[2])))
    np.savez(tmp_path / "proof.npz", **arrays)
    assert main([*SAMPLE[:2], str(tmp_path / "proof.npz")]) == 2
    assert named in capsys.readouterr().err


def test_a_damaged_or_oversized_file_is_refused(tmp_path, capsys, monkeypatch):
    whole, path = Path(SAMPLE[2]).read_bytes(), tmp_path / "proof.npz"
    with zipfile.ZipFile(lying := io.BytesIO(), "w") as archive, archive.open("0/coarse.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": (2**60,)})
    at = whole.index(np.load(SAMPLE[2])["0/slopes"].tobytes())
    for content in (b"", whole[:-30], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], lying.getvalue()):
        path.write_bytes(content)
        assert main([*SAMPLE[:2], str(path)]) == 2
        assert "is no usable certificate" in capsys.readouterr().err
    monkeypatch.setattr(certificate, "MOST_BYTES", 1000)
    assert main(SAMPLE) == 2
    assert "larger than the limit" in capsys.readouterr().err


def test_a_small_file_cannot_ask_for_much_memory(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "proof.npz", "w", zipfile.ZIP_BZIP2) as archive:  # unpacked without a limit
        archive.writestr("version.npy", b"")
    with pytest.raises(Refusal, match="deflate"):
        certificate.read_certificate(tmp_path / "proof.npz")
    with pytest.raises(Refusal, match="clauses or atoms"):
        Proof({"clauses": np.zeros((2**25, 0), bool)})
    wide = {"steps": [[0, PASS, 1, 0, 1000, 0]], "columns": [1] * 1000, "slopes": np.ones(1000)}
    assert "another shape" in Replay(model, Proof(one_pass([1, 2], [[0, -1, 5]], **wide)), "float").failure()
    count = 2**12
    rows = {"steps": [[0, PASS, count, 0, 0, 0]], "passes": [[NO_TARGET, 0, 0, 1]] * count, "entries": [4] * count}
    tables = one_pass([1, 2], [[0, -1, 5]] * count, [1] * count, **rows)
    tracemalloc.start()
    is_accepted, (_, peak) = accepts(model, tables), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert is_accepted and peak < 2**26


def test_a_tree_that_is_too_deep_is_refused(model):
    steps = [[node, CASES, 1, 0, 0, 0] for node in range(1000)] + [[1000, PASS, 1, 0, 0, 0]]
    with pytest.raises(Refusal, match="deeper"):
        accepts(model, one_pass([1, 2], [[0, -1, 5]], steps=steps, cases=[[0, node + 1] for node in range(1000)]))
