"""Written-out activations, step functions and saturating outputs, from the file to the verdict."""

import numpy as np
import onnx
import pytest
from campaign import curves
from campaign.builder import Graph as RandomGraph
from models import Graph
from properties import write_property

import vere_spec
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.operators import Curve, Relu, Scale, Tanh, Unsupported
from vere_spec.operators.elu import Elu
from vere_spec.operators.gated import ERF_GELU, TANH_GELU, HardSwish, Mish, Silu, TanhGelu
from vere_spec.operators.lookup import Indicator
from vere_spec.operators.power import Power
from vere_spec.operators.sigmoid import Erf, Softsign
from vere_spec.operators.sine import Cos, Sin
from vere_spec.operators.softplus import Softplus
from vere_spec.search.decide import decide
from vere_spec.search.proof import Settings
from vere_spec.spec.vnnlib import read_property

CURVES = [
    *(ERF_GELU, TANH_GELU, Silu(1.702), Mish(1), HardSwish(1 / 6), Softplus(), Sin(), Cos(), Erf(), Softsign(), Elu(2)),
    *(TanhGelu(0.8, share * TANH_GELU.cubic) for share in (0.88, 1.12)),
]


def verdict(g, folder, bad, arithmetic="float", lower=-1, upper=1):
    """The prover's alone."""
    model = g.load(folder)
    inputs, outputs = model.runtime.inputs, model.runtime.outputs
    prop = read_property(write_property(folder / "bad.vnnlib", [lower] * inputs, [upper] * inputs, outputs, bad))
    return decide(model, prop, Settings(arithmetic, attack=False), Budget.of(20, 1)).verdict


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: type(curve).__name__)
def test_lines_enclose_a_curve_and_close_in_quadratically(curve):
    rng, curve = np.random.default_rng(0), curve.as_computed(0, 1e-14)
    centre, radius = rng.uniform(-8, 8, 2000), 10 ** rng.uniform(-5, 2, 2000)
    lines = curve.lines(centre - radius, centre + radius)
    x = centre + radius * np.linspace(-1, 1, 201)[:, None]
    below, above = lines.lower_slope * x + lines.lower_offset, lines.upper_slope * x + lines.upper_offset
    assert ((below <= curve(x)) & (curve(x) <= above)).all()
    is_smooth = (np.abs(centre[:, None] - [-3, 0, 3]) > radius[:, None]).all(axis=1)
    assert ((above - below)[100] <= 1.1 * radius**2 + 1e-12)[is_smooth].all()


@pytest.mark.parametrize("curve", [*CURVES, Tanh(), Relu(0.1), Indicator(), Power(3)], ids=lambda f: type(f).__name__)
def test_every_chord_has_a_slope_in_the_stated_range(curve):
    rng = np.random.default_rng(0)
    centre, radius = rng.uniform(-8, 8, 2000), 10 ** rng.uniform(-3, 1, 2000)
    x = centre + radius * np.linspace(-1, 1, 201)[:, None]
    chords, (least, most) = np.diff(curve(x), axis=0) / np.diff(x, axis=0), curve.slope_range(x[0], x[-1])
    assert ((least - 1e-6 <= chords) & (chords <= most + 1e-6)).all() and np.isfinite([least, most]).all()


@pytest.mark.parametrize("name", curves.WRITTEN_OUT)
def test_a_written_out_activation_is_one_curve(name):
    for seed in range(12):
        g = RandomGraph(np.random.default_rng(seed), (1, 3))
        operators = [node.operator for node in g.model(curves.WRITTEN_OUT[name](g, g.input)).network.nodes[1:]]
        (curve,) = (operator for operator in operators if not isinstance(operator, Scale))
        assert isinstance(curve, Curve)


def gelu(g, root=2**0.5, one=1.0, half=0.5):
    return g("Mul", g("Mul", "x", g("Add", g("Erf", g("Div", "x", root)), one)), half)


@pytest.mark.parametrize("constants", [{"root": 1.4142}, {"root": 1.414224}, {"half": 0.500004}])
def test_bounds_cover_the_constants_that_onnxruntime_corrects(constants, tmp_path):
    g = Graph((1, 50))
    gelu(g, **constants)
    model, x = g.load(tmp_path), np.linspace(-4, 4, 50, dtype=np.float32).astype(float)
    lower, upper = output_bounds(model.network, x, x)
    assert ((lower <= model.runtime(x[None])) & (model.runtime(x[None]) <= upper)).all()


def test_a_gelu_that_is_slightly_off_is_refused(tmp_path):
    g = Graph((1, 2))
    gelu(g, one=1.000005)
    assert isinstance(graph := g.load(tmp_path).graph, Unsupported) and "slightly off" in str(graph)


def test_a_choice_between_integers_is_refused(tmp_path):
    g = Graph((1, 2))
    number(g, g("Div", g("Where", g("Greater", "x", 20.0), 3, 0), 2))
    assert "Where of integers" in str(g.load(tmp_path).graph)


def test_a_cube_that_overflows_inside_a_gelu_is_not_proved():
    g = RandomGraph(np.random.default_rng(0), (1,))
    network, x = g.model(curves.tanh_gelu(g, g.input)).network, np.array([1e20])
    assert np.isinf(output_bounds(network, x, x)).all() and np.isfinite(output_bounds(network, x, x, "real")).all()


def number(g, truths):
    return g("Cast", truths, to=onnx.TensorProto.FLOAT)


def opposite_signs(g):
    g("MatMul", g("Sign", g("Gemm", "x", [[1.0, -1, 0], [0, 0, 1]], [-0.5, -0.5, 0])), np.ones((3, 1)))


def fraction(g):
    g("ReduceSum", g("Sub", g("Mul", "x", 3.0), g("Floor", g("Mul", "x", 3.0))))


def off_a_half(g):
    """Zero wherever the truth values are 0 or 1, and positive between them."""
    g("ReduceSum", g("Sub", 0.5, g("Abs", g("Sub", number(g, g("Greater", g.dense("x", 2, 6), 0.0)), 0.5))))


def in_a_cell(g):
    g("ReduceSum", g("Where", g("Equal", g("Round", g("Mul", "x", 3.0)), 1.0), "x", 0.0))


@pytest.mark.parametrize(("build", "highest"), [(opposite_signs, 1), (fraction, 2), (off_a_half, 0), (in_a_cell, 1)])
def test_splitting_at_jumps_is_exact(build, highest, tmp_path):
    build(g := Graph((1, 2)))
    assert verdict(g, tmp_path, f"(>= Y_0 {highest + 0.01})") == "holds"
    assert verdict(g, tmp_path, f"(>= Y_0 {highest - 0.01})") == "violated"


@pytest.mark.parametrize("arithmetic", ["float", "real"])
@pytest.mark.parametrize(
    ("build", "lower", "upper", "bad"),
    [
        (lambda g: g("Sign", "x"), 0, 1, "(<= Y_0 0.5)"),
        (lambda g: g("Abs", g("Sign", "x")), -1, 1, "(<= Y_0 0.5)"),
        (lambda g: g("Floor", "x"), 0.5, 1, "(>= Y_0 0.5)"),
        (lambda g: g("Ceil", "x"), 1, 1.5, "(<= Y_0 1.5)"),
        (lambda g: number(g, g("LessOrEqual", "x", 0.25)), 0.25, 1, "(>= Y_0 0.5)"),
        (lambda g: number(g, g("Equal", "x", 0.25)), -1, 1, "(>= Y_0 0.5)"),
    ],
)
def test_a_violation_at_a_jump_alone_is_never_proved(build, lower, upper, bad, arithmetic, tmp_path):
    build(g := Graph((1, 1)))
    assert verdict(g, tmp_path, bad, arithmetic, lower, upper) != "holds"


def test_an_input_that_rounds_across_a_jump_is_covered(tmp_path):
    g = Graph((1, 1))
    g("Floor", g("Add", "x", 1000.0))
    assert verdict(g, tmp_path, "(>= Y_0 1000.5)", "real", 0, 0.99999) == "holds"
    assert verdict(g, tmp_path, "(>= Y_0 1000.5)", "float", 0, 0.99999) == "violated"
    assert verdict(g, tmp_path, "(>= Y_0 1000.5)", "float", 0, 0.99) == "holds"


def clipped(g):
    return g("Clip", g("Mul", "x", 3.0), -1.0, 1.0)


SATURATING = {
    "one less a Relu": (lambda g: g("Sub", 1.0, g("Relu", "x")), 1, [1, 1]),
    "a scaled Relu, shifted": (lambda g: g("Add", g("Div", g("Relu", "x"), 0.3), 0.25), -1, [-0.25, -0.25]),
    "Relu of one less a Relu": (lambda g: g("Relu", g("Sub", 1.0, g("Relu", "x"))), 1, [1, 1]),
    "each its own": (lambda g: g("Min", "x", [0.25, 0.5]), 1, [0.25, 0.5]),
    "a scaled Clip": (lambda g: g("Mul", clipped(g), [3.0, -5.0]), 1, [3, 5]),
    "a shifted Clip, halved": (lambda g: g("Div", g("Add", clipped(g), 1.0), 2.0), 1, [1, 1]),
    "joined": (lambda g: g("Concat", g("Neg", g("Abs", "x")), clipped(g), axis=0), 1, [0, 0, 1, 1]),
    "transposed": (lambda g: g("Transpose", g("Concat", g("Sign", "x"), "x", axis=0)), 1, [1, np.inf, 1, np.inf]),
    "two roundings": (lambda g: g("Mul", g("Add", clipped(g), 0.1), 0.3), 1, [np.inf, np.inf]),
    "a quotient": (lambda g: g("Div", clipped(g), 3.0), 1, [np.inf, np.inf]),
}


@pytest.mark.parametrize("name", SATURATING)
def test_a_saturated_output_proves_its_strict_bound(name, tmp_path):
    (build, sign, limits), g = SATURATING[name], Graph((1, 2))
    build(g)
    model = g.load(tmp_path)
    assert [model.output_limit(j, sign) for j in range(len(limits))] == limits
    if np.isfinite(limits[0]):
        more = ">" if sign > 0 else "<"
        assert verdict(g, tmp_path, f"({more} Y_0 {sign * limits[0]})") == "holds"
        assert verdict(g, tmp_path, f"({more}= Y_0 {sign * limits[0]})") == "violated"


def test_a_constant_mask_may_hide_logits(tmp_path):
    g = Graph((1, 3))
    g("Softmax", g("Where", [False, False, True], -np.inf, "x"))
    assert verdict(g, tmp_path, "(or (>= Y_2 0.001) (>= Y_0 0.89))") == "holds"


def test_repair_leaves_a_saturated_bound_alone(tmp_path):
    g = Graph((1, 2))
    g("Clip", g("Gemm", "x", [[3.0, 0], [0, 0.5]], [0.0, 0]), -1.0, 1.0)
    model, output = g.save(tmp_path / "model.onnx"), tmp_path / "out.onnx"
    bounded, lower = (
        write_property(tmp_path / f"{i}.vnnlib", [-1, -1], [1, 1], 2, bad)
        for i, bad in enumerate(["(or (> Y_0 1) (< Y_0 -1))", "(>= Y_1 0.48)"])
    )
    x = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    np.save(tmp_path / "x.npy", x)
    for properties, status in (([bounded], "unchanged"), ([bounded, lower], "repaired")):
        result = vere_spec.repair(model, properties, output=output, data=tmp_path / "x.npy", timeout=20, threads=1)
        assert result.status == status
        assert Model.load(output)(np.array([[-0.35, 0], [0.35, 0]]))[:, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_bounds_cover_the_resize_kernel_that_follows_a_convolution(coordinates, tmp_path):
    g = Graph((1, 16, 12, 12))
    x = g("Conv", "x", np.eye(16)[..., None, None])
    g("Resize", x, "", [1.0, 1, 3, 3], mode="linear", coordinate_transformation_mode=coordinates)
    model = g.load(tmp_path)
    x = (g.rng.random(model.runtime.inputs) < 0.2).astype(float)
    exact, rounding = model.network(x[None]), model.network.roundings[-1] * 2.0**-24
    assert (np.abs(model.runtime(x[None]) - exact) <= rounding * exact / 2).all()
