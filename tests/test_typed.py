"""VNN-LIB 2.0 files whose numbers and arithmetic have a floating-point type."""

from fractions import Fraction

import numpy as np
import pytest
from campaign import formulas
from hypothesis import given
from hypothesis import strategies as st
from models import Graph

import vere_spec
from vere_spec.spec.typed import nearest
from vere_spec.spec.vnnlib import read_property

BOX = "(<= 0.25 x[0] 0.75) (<= 0.25 x[1] 0.75)"


def query(folder, body, kind="float32"):
    path = folder / "query.vnnlib"
    network = f"(declare-network net (declare-input x {kind} [2]) (declare-output y {kind} [2]))"
    path.write_text(f"(vnnlib-version <2.0>) {network} {body if 'assert' in body else f'(assert (and {body}))'}")
    return path


def verdict(folder, body, kind="float32", last=("Relu",)):
    g = Graph([2], dtype=kind.replace("real", "float32"))
    g(last[0], "x", *last[1:])
    return vere_spec.verify(g.save(folder / "model.onnx"), query(folder, body, kind), timeout=30, threads=1).verdict


@given(st.sampled_from([16, 32]), st.data(), st.sampled_from([-1, 0, 1]))
def test_a_constant_is_rounded_once(bits, data, side):
    kind = np.dtype(f"float{bits}")
    low = kind.type(data.draw(st.floats(-60000, 60000, width=bits)))
    high = np.nextafter(low, kind.type(np.inf))
    number = (Fraction(float(low)) + Fraction(float(high))) / 2 + Fraction(side, 2**400)
    expected = (low, kind.type(float(number)), high)[side + 1]
    assert nearest(number, kind) == nearest(formulas.number(number), kind) == expected


def test_a_constant_at_the_end_of_its_type():
    assert [nearest(text, np.dtype("float16")) for text in ("65519", "-65519", "65520")] == [65504, -65504, 65520]


@pytest.mark.parametrize(
    ("body", "typed", "real"),
    [
        ("(<= 0 x[0] 0.7) (<= 0 x[1] 1) (>= y[0] 0.70000001)", "violated", "holds or unknown"),
        ("(<= 0 x[0] 0.1) (<= 0 x[1] 1) (>= (* 2.0 y[0]) 0.200000001)", "violated", "holds or unknown"),
        (f"{BOX} (<= (- (+ y[0] 16777216.0) 16777216.0) 0.0)", "violated", "holds"),
        (f"{BOX} (<= (+ y[0] 16777216.0 -16777216.0) 0.0)", "violated", "holds"),
        (f"{BOX} (<= (+ y[0] (+ 16777216.0 -16777216.0)) 0.0)", "holds or unknown", "holds"),
        (f"{BOX} (<= (* y[0] 1e-30 1e-30 1e30 1e30) 0.0)", "violated", "holds"),
        (f"{BOX} (>= (* y[0] 1e30 1e30 1e-30 1e-30) 2.0)", "violated", "holds"),
        (f"{BOX} (or (>= y[0] 2.0) (and (>= y[0] 0.0) (<= (+ x[0] 16777216.0) 16777216.0)))", "violated", "holds"),
        (f"{BOX} (or (>= y[0] 2.0) (and (>= y[0] 0.0) (<= (+ 16777216.0 x[0] x[1]) 16777216.0)))", "violated", "holds"),
        (f"{BOX} (or (>= y[0] 2.0) (<= (- (+ y[0] 16777216.0) y[0]) 16777215.0))", "violated", "holds"),
        (f"{BOX} (> (+ y[0] 16777216.0) 16777216.0)", "holds or unknown", "violated"),
        (f"{BOX} (>= (+ y[0] y[1]) 1.501)", "holds", "holds"),
        (f"{BOX} (<= (+ x[0] x[1]) 1.0) (>= (+ y[0] y[1]) 1.001)", "holds", "holds"),
        (f"{BOX} (<= (+ x[0] x[1]) 1.0) (>= (+ y[0] y[1]) 0.999)", "violated", "violated"),
        (f"{BOX} (== (+ x[0] x[1]) 1.1) (>= y[0] 0.7)", "violated", "violated"),
        ("(<= -1 (+ x[0] x[1]) 1) (<= -1 (- x[0] x[1]) 1) (>= y[0] 1.001)", "holds", "holds"),
        (f"(define-fun c () Real (+ y[0] 16777216.0)) (assert (and {BOX} (<= c 16777216.0)))", "violated", "holds"),
    ],
)
def test_arithmetic_rounds_unless_the_type_is_real(tmp_path, body, typed, real):
    assert verdict(tmp_path, body) in typed.split(" or ")
    assert verdict(tmp_path, body, "real") in real.split(" or ")


@pytest.mark.parametrize(("kind", "large"), [("float16", 2**11), ("float64", 2**53)])
def test_each_type_has_its_own_precision(tmp_path, kind, large):
    assert verdict(tmp_path, f"{BOX} (<= (+ y[0] {large}) {large})", kind) == "violated"
    assert verdict(tmp_path, f"{BOX} (<= (+ y[0] 4.0) 4.0)", kind) == "holds"


def test_a_region_that_only_rounding_fills_is_searched(tmp_path):
    assert verdict(tmp_path, f"{BOX} (<= (+ x[0] 16777216.0) 16777216.0) (>= y[1] 0.5)") == "violated"


def test_an_output_far_beyond_the_sampled_ones_is_covered(tmp_path):
    """y0 is 0 but in a spike, where it is so large that adding 1 to it changes nothing."""
    g = Graph([2])
    g("Mul", g("Relu", g("Sub", 1e-4, g("Abs", g("Sub", "x", 0.4)))), 1e12)
    prop = query(tmp_path, f"{BOX} (>= y[0] 0.0) (<= (+ y[0] 1.0) y[0])")
    assert vere_spec.verify(g.save(tmp_path / "model.onnx"), prop, timeout=5, attack=False).verdict != "holds"


def test_no_real_point_stands_in_for_a_typed_input(tmp_path):
    body = "(< 1.0 x[0] 1.0000001) (<= 0 x[1] 1) (>= y[0] 0.0)"
    x = np.ones(2, np.float32)
    assert not read_property(query(tmp_path, body)).is_witness(x, x)
    assert read_property(query(tmp_path, body, "real")).is_witness(x, x)


@pytest.mark.parametrize(
    ("last", "bad", "expected"),
    [
        (("Min", 0.3), "(> y[0] 0.3)", "holds"),
        (("Min", 0.3), "(>= y[0] 0.3)", "violated"),
        (("Min", 0.3), "(> y[0] 0.29999998)", "violated"),
        (("Clip", 0.3, 0.6), "(or (< y[0] 0.3) (> y[1] 0.6))", "holds"),
        (("Clip", 0.3, 0.6), "(or (< y[0] 0.3) (> y[1] 0.5))", "violated"),
        (("Max", [0.3, 0.4]), "(< y[0] 0.4)", "violated"),
    ],
)
def test_a_final_limit_is_never_passed(tmp_path, last, bad, expected):
    assert verdict(tmp_path, f"{BOX} {bad}", last=last) == expected


def test_a_deeply_nested_sum_keeps_its_order(tmp_path):
    total = "(+ 1.0 " * 5000 + "(+ y[0] 16777216.0)" + ")" * 5000
    prop = read_property(query(tmp_path, f"{BOX} (<= {total} 16777216.0)"))
    assert prop.is_witness(np.full(2, 0.5, np.float32), np.full(2, 0.5))
