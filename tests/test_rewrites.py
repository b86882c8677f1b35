"""Graphs that onnxruntime does not run as written. A Relu hides each difference from the check on loading."""

import numpy as np
import pytest
from commands import read_rows
from models import Graph, run
from properties import write_property

import vere_spec
from vere_spec.network import model, rewrites

CORRECTED = (
    *("nearly_one", "nearly_zero", "half_constants"),
    *("typed_threshold", "typed_branch", "typed_cap", "typed_sum_absorbs"),
)


def test_no_shared_fault_gets_a_wrong_verdict(shared):
    folder, right = shared / "faults", set()
    for row in read_rows(folder / "expected.csv"):
        try:
            verdict = vere_spec.verify(folder / row["onnx"], folder / row["vnnlib"], timeout=2, threads=1).verdict
        except vere_spec.InputError:
            continue
        assert verdict in ("unknown", *row["expected"].split("|")), row
        if verdict != "unknown":
            right.add(row["vnnlib"].removesuffix(".vnnlib"))
    assert right >= {*CORRECTED, "nearly_one_clear", "half_constants_clear", "pad_pool_zero", "pad_pool_negative"}


def gated(g):
    return g("Relu", g("Sub", "x", 16.0))


def dropped_division(g):
    return g("Sub", g("Div", g("Mul", gated(g), 1e9), 1 - 1e-8), 1e9)


def dropped_computed_factor(g):
    return g("Sub", g("Mul", g("Add", 1.0, 1e-8), g("Mul", gated(g), 1e9)), 1e9)


def dropped_after_fusion(g):
    return g("Sub", g("Mul", g("Mul", gated(g), 1e9), g("Div", 1.0, 1 + 5e-8)), 1e9)


def dropped_before_the_last(g):
    return g("Mul", g("Sub", g("Mul", g("Mul", gated(g), 1e9), 1 + 1e-8), 1e9 - 1), 1 + 1e-8)


def dropped_subtraction(g):
    return g("Relu", g("Sub", g("Mul", g("Sub", g("Mul", "x", 1e-60), 3e-60), 1e60), 13.0))


def dropped_among_constants(g):
    return g("Mul", gated(g), g("Sub", g("Mul", g("Abs", 1e9), 1 + 1e-8), 1e9 - 1))


def half_sum(g):
    return g("Mul", gated(g), g("Sub", g("Add", 2048.0, 1.0), 2046.0))


def half_weights(g):
    return g("MatMul", gated(g), g("Sub", g("Add", [[4096.0]], [[2.0]]), [[4092.0]]))


def half_divisor(g):
    return g("Mul", g("Div", g("Mul", gated(g), 2.0**-14), g("Mul", 2.0**-12, 1.5 * 2.0**-12)), 2.0**-8)


def fused_quotient(g):
    return g("Mul", gated(g), g("Sub", g("Mul", g("Div", 1.0, 41.0), 41.0 * 2**24), 2.0**24 - 4))


def verify(tmp_path, path, bad, **options):
    prop = write_property(tmp_path / "p.vnnlib", [17], [17], 1, bad)
    return vere_spec.verify(path, prop, timeout=30, threads=1, **options).properties[0]


def saved(tmp_path, build, dtype):
    build(g := Graph([1, 1], dtype=dtype))
    return g.save(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("build", "dtype", "written"),
    [
        (dropped_division, np.float64, 10),
        (dropped_computed_factor, np.float64, 10),
        (dropped_after_fusion, np.float64, -50),
        (dropped_before_the_last, np.float64, 11),
        (dropped_subtraction, np.float64, 1),
        (dropped_among_constants, np.float64, 11),
        (half_sum, np.float16, 2),
        (half_weights, np.float16, 4),
        (fused_quotient, np.float32, 3),
    ],
)
def test_a_proof_covers_the_graph_as_written_and_as_run(tmp_path, monkeypatch, build, dtype, written):
    monkeypatch.setattr("vere_spec.search.crosscheck.Replay.refutes", lambda *_: False)
    path = saved(tmp_path, build, dtype)
    ran = float(run(path, [17], dtype).item())
    assert abs(ran - written) > 0.9, "this onnxruntime no longer rewrites the graph"
    assert verify(tmp_path, path, f"(<= {ran - 0.1} Y_0 {ran + 0.1})", attack=False).verdict == "violated"
    as_written = verify(tmp_path, path, f"(<= {written - 0.1} Y_0 {written + 0.1})")
    assert as_written.verdict == "unknown" and "as written" in as_written.reason
    assert verify(tmp_path, path, f"(>= Y_0 {max(ran, written) + 0.5})").verdict == "holds"


def test_a_subnormal_float16_divisor_is_read_with_the_digits_that_onnxruntime_keeps(tmp_path):
    loaded = model.Model.load(saved(tmp_path, half_divisor, np.float16))
    outputs = [version.network(np.array([[17.0]])).item() for version in loaded.versions]
    assert outputs == pytest.approx([2, 8 / 3]) and run(loaded.path, [17], np.float16) == np.float16(8 / 3)


def test_constants_that_onnxruntime_computes_as_written_need_one_proof(tmp_path):
    path = saved(tmp_path, lambda g: g("Mul", "x", g("Sqrt", g("Add", 2.0, 1e-5))), np.float32)
    assert len(model.Model.load(path).versions) == 1


def test_too_many_nodes_that_may_be_dropped_are_refused(tmp_path):
    g, x = Graph([1, 1], dtype=np.float64), "x"
    for _ in range(rewrites.MAX_DROPPABLE + 1):
        x = g("Mul", x, 1 + 1e-9)
    assert "may drop" in str(g.load(tmp_path).graph)


@pytest.mark.parametrize(("weight", "refused"), [([1.0, 0.0], True), ([[1.0], [0.0]], False)])
def test_a_transpose_before_a_product_with_a_vector_is_refused(tmp_path, weight, refused):
    g = Graph([2, 2])
    g("MatMul", g("Transpose", gated(g)), weight)
    assert ("fuses wrongly" in str(g.load(tmp_path).graph)) == refused


@pytest.fixture
def unforeseen(monkeypatch):
    """As if onnxruntime had a rewrite that we know nothing of."""
    monkeypatch.setattr(model, "rewritten_networks", lambda *_: ())


@pytest.mark.parametrize(("bad", "verdict"), [("(<= 2.9 Y_0 3.1)", "violated"), ("(>= Y_0 9)", "unknown")])
def test_a_difference_inside_the_region_overrules_a_proof(tmp_path, unforeseen, bad, verdict):
    assert verify(tmp_path, saved(tmp_path, half_sum, np.float16), bad, attack=False).verdict == verdict


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_repair_is_not_proved_on_the_written_graph_alone(tmp_path, request, foreseen):
    if not foreseen:
        request.getfixturevalue("unforeseen")
    g = Graph([1, 1], dtype=np.float16)
    g("Gemm", g("Mul", gated(g), g("Sub", g("Add", 2048.0, 1.0), 2046.0)), [[1.0]], [0.0])
    prop = write_property(tmp_path / "p.vnnlib", [16], [17], 1, "(>= Y_0 1.9)")
    output, limits = tmp_path / "out.onnx", {"min_agreement": 0, "max_deviation": np.inf}
    result = vere_spec.repair(g.save(tmp_path / "model.onnx"), prop, output=output, timeout=3, threads=1, **limits)
    assert result.verdict != "holds" or run(output, [17], np.float16).item() < 1.9
