"""Every operator, checked from one table. To cover a new one, add its row to `STEPS` in campaign/graphs.py.

A row builds a random form of its operator. It is compared with onnxruntime in each opset and type, and its gradient,
bounds and rounding are checked. So are the facts that each activation in it states. The campaign uses the same rows.
"""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from campaign import products
from campaign.builder import TYPES, Graph, Refused, opsets
from campaign.graphs import STEPS, random_model, softmax

from vere_spec.bounds.batched.activations import relax
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.crown import propagate
from vere_spec.bounds.batched.outputs import lower_bounds
from vere_spec.network.rounding import Rounding
from vere_spec.operators import RULES, Curve, Softmax, Unsupported
from vere_spec.operators.rowwise import Rowwise
from vere_spec.operators.sine import Sin
from vere_spec.operators.stairs import Staircase

FORMS = STEPS | {"Softmax": softmax}
every_form = pytest.mark.parametrize("name", FORMS)
IN_TEST_PORTS = {"LabelEncoder", "OneHotEncoder", "ZipMap"}
"""These take integers or give maps, so they cannot be a step of a random graph."""
TOLERANCE = {np.float16: 1e-2, np.float32: 1e-5, np.float64: 1e-12}
RECENT = ("Celu", "Gelu", "Gelu, approximate", "Swish")
"""onnxruntime runs these in few opsets or types."""
SHAPES = [(1, 6), (4,), (2, 3), (1, 2, 7), (1, 2, 5, 4)]


def assert_same(model, rng, tolerance):
    x = rng.uniform(-2, 2, (8, model.runtime.inputs)).astype(model.runtime.input_type).astype(float)
    theirs = model.runtime.replay(x).astype(float)
    ours = min((version.network(x) for version in model.versions), key=lambda y: np.abs(y - theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(1, np.abs(theirs).max()))


def examples(name, seed=0):
    """Each opset once, with the types in turn, in the forms that onnxruntime runs."""
    for opset in opsets():
        rng, dtype = np.random.default_rng([seed, opset]), TYPES[(opset + seed) % 3]
        g = Graph(rng, SHAPES[rng.integers(len(SHAPES))], dtype, opset)
        try:
            output = FORMS[name](g, g.input)
        except Refused:
            continue
        yield g, g.model(output)


@functools.cache
def one_of_each_type(name):
    found = {}
    for g, model in examples(name, 1):
        found.setdefault(g.dtype.type, model)
        if len(found) == len(TYPES):
            break
    return found


@every_form
def test_each_form_equals_onnxruntime(name):
    has_many_forms = "Conv" in name or "Pool" in name or name in ("Gemm", "MatMul", "Pad")
    found = [example for seed in range(3 if has_many_forms else 1) for example in examples(name, seed)]
    assert len(found) >= (1 if name in RECENT else 6)
    assert name in RECENT or {g.dtype.type for g, _ in found} >= {np.float16, np.float32}
    for g, model in found:
        assert_same(model, g.rng, TOLERANCE[model.network.precision.type])


def test_every_operator_has_a_row():
    firsts = [next(examples(name))[0] for name in FORMS] + [g for g, _ in examples("Resize")]
    assert {node.op_type for g in firsts for node in g.nodes} == set(RULES) - IN_TEST_PORTS


@every_form
def test_gradients_match_finite_differences(name):
    g, model = next(examples(name, 2))
    network, step = model.network, 1e-6
    x, row = g.rng.uniform(-2, 2, (3, network.inputs)), g.rng.standard_normal((3, network.outputs))
    slopes = [((network(x + move) - network(x - move)) * row).sum(axis=1) for move in step * np.eye(network.inputs)]
    gradient = network.gradients(network.trace(x), row)[0]
    np.testing.assert_allclose(gradient, np.transpose(slopes) / (2 * step), atol=1e-6 * max(1, np.abs(gradient).max()))


def bounds(network, lower, upper, arithmetic):
    """[2, 2, outputs]: the lower and upper bounds by intervals, and those by CROWN."""
    assembly = Assembly(network, Rounding.of(network, arithmetic), "cpu")
    box = tuple(assembly.tensor(end)[None, None] for end in assembly.rounding.box(lower, upper))
    _, span, in_range = propagate(assembly.circuit(), {0: box}, None)
    if not in_range.all():
        assert network.precision == np.float16
        return np.array([[[-np.inf], [np.inf]]])
    units = torch.eye(network.outputs)
    crown = lower_bounds(
        network, torch.tensor(lower[None]), torch.tensor(upper[None]), torch.cat([units, -units]), None, arithmetic
    )
    return np.array([torch.cat(span).numpy()[:, 0], crown.numpy().reshape(2, -1) * [[1], [-1]]])


def contains(found, y):
    return bool(((found[:, :1] <= y) & (y <= found[:, 1:])).all())


@every_form
@pytest.mark.parametrize("radius", [1e-7, 0.05, 1, 300])
def test_intervals_and_crown_contain_samples(name, radius):
    model, rng = one_of_each_type(name)[np.float32], np.random.default_rng(0)
    centre = rng.uniform(-2, 2, model.network.inputs)
    x = centre + radius * np.clip(rng.uniform(-2, 2, (60, len(centre))), -1, 1)
    box = centre - radius, centre + radius
    assert contains(bounds(model.network, *box, "real"), model.network(x))
    theirs = model.runtime.replay(x)
    assert any(contains(bounds(version.network, *box, "float"), theirs) for version in model.versions)


@every_form
def test_the_bounds_at_a_point_allow_for_onnxruntimes_rounding_and_little_more(name):
    rng = np.random.default_rng(0)
    for dtype, model in one_of_each_type(name).items():
        for size in (1e-3, 1, 30):
            x = rng.uniform(-size, size, model.network.inputs).astype(dtype).astype(float)
            theirs = model.runtime.replay(x[None])
            found = [bounds(version.network, x, x, "float") for version in model.versions]
            assert any(contains(ends, theirs) for ends in found)
            if dtype == np.float32:
                assert np.ptp(found[0], axis=1).max() < 1e-3 * (1 + size)


def activations_of(name):
    """Those of the row's circuits, which include the steps that Max and Softmax are bounded with."""
    networks = [model.network for model in one_of_each_type(name).values()]
    circuits = [Assembly(network, Rounding.of(network, "real"), "cpu").circuit() for network in networks]
    layers = (layer for circuit in circuits for layer in circuit.activations.values())
    found = [layer.as_computed(0, 1e-14) for layer in layers if not layer.may_fail]  # test_products.py has the rest
    return list({repr(activation): activation for activation in found}.values())


def check_activation(activation):
    ends = torch.tensor([-800, -40, -3, -0.5, -1e-9, 0, 1e-7, 0.2, 0.2001, 2, 25, 900], dtype=torch.float64)
    lower, upper = torch.combinations(ends, with_replacement=True).T
    x = torch.lerp(lower, upper, torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None])
    if isinstance(activation, Staircase):  # its intervals are open at a jump
        lower, upper = lower - 1e-10, upper + 1e-10
    for convert in (torch.clone, torch.Tensor.numpy):
        span, points = (convert(lower), convert(upper)), convert(x)
        y, (low, high) = activation(points), activation.interval(*span)
        assert ((low <= y) & (y <= high)).all()
        for lines in (activation.lines(*span), parallel := activation.parallel_lines(*span)):
            assert (lines.lower_slope * points + lines.lower_offset <= y + 1e-12).all()
            assert (lines.upper_slope * points + lines.upper_offset >= y - 1e-12).all()
        assert (parallel.lower_slope == parallel.upper_slope).all()

    if isinstance(activation, Rowwise):  # its relaxation holds only for certain rows
        return
    span = [end[None, None].requires_grad_() for end in (lower, upper)]
    rows = torch.cat([torch.eye(len(lower)), -torch.eye(len(lower))]).double()
    slopes, constants = relax(activation, *span).backward(rows[None], None)
    assert (x @ slopes[0].T + constants <= activation(x) @ rows.T + 1e-12).all()
    assert all(part.isfinite().all() for part in torch.autograd.grad(constants.sum(), span))

    x = np.linspace(-5, 5, 101)
    y = activation(x)
    assert activation(torch.tensor(x)).numpy() == pytest.approx(y, abs=1e-15)
    assert not activation.is_increasing or (np.diff(y) >= 0).all()
    assert not activation.keeps_order or (np.diff(y) > 0).all()


@every_form
@pytest.mark.filterwarnings("error")
def test_each_activation_lies_between_its_lines_and_is_what_it_says(name):
    for activation in activations_of(name):
        check_activation(activation)
    for node in one_of_each_type(name)[np.float32].network.nodes:
        if node.operator.is_increasing:
            y = node.operator(np.linspace(-5, 5, 101))
            assert node.operator(node.operator.inverse(y)) == pytest.approx(y)


def test_a_curve_need_not_be_monotone():
    lower, upper = np.array([0.0, 2]), np.array([np.pi, 3])
    assert np.array(Sin().interval(lower, upper)) == pytest.approx(np.array([[0, np.sin(3)], [1, np.sin(2)]]))
    assert Sin().as_computed(2**-24, 0).is_unstable(lower, upper).all()


def test_a_missing_fact_fails_by_name():
    with pytest.raises(NotImplementedError, match="Sin defines no inverse"):
        Sin().inverse(np.zeros(1))


@every_form
def test_onnxruntime_stays_within_half_of_each_allowance(name):
    for dtype, example in one_of_each_type(name).items():
        if not isinstance(example.network.last, Curve | Softmax) or name in products.STEPS:  # see test_products.py
            continue
        for seed in range(4):
            g = Graph(np.random.default_rng(seed), (1, 500), dtype, example.stored.proto.opset_import[0].version)
            model = g.model(FORMS[name](g, g.input))
            if len(model.network.nodes) > 2 or not isinstance(model.network.last, Curve | Softmax):
                continue
            x = (g.rng.uniform(-20, 20, (100, 500)) * np.geomspace(1e-3, 10, 100)[:, None]).astype(dtype)
            last, unit = model.network.last, Rounding.of(model.network, "float").unit
            exact = last(x.astype(np.longdouble))
            if isinstance(last, Curve):
                allowed = last.as_computed(unit, 0).error_within(exact, *[x.astype(float)] * 2)
            else:
                allowed = Softmax.error(500, unit)
            assert (np.abs(model.runtime.replay(x) - exact) <= allowed / 2).all()


def test_the_operators_import_neither_torch_nor_scipy():
    code = "import sys, vere_spec.operators; sys.exit('torch' in sys.modules or 'scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_random_graphs_import():
    for seed in range(40):
        assert random_model(np.random.default_rng(seed), chain=False)[0].network.outputs


def test_a_graph_that_the_optimiser_fails_on_is_loaded_in_silence(capfd):
    g = Graph(np.random.default_rng(0), (1, 3), np.float64)
    assert_same(g.model(g.node("Clip", g.node("Relu", g.input), g.constant(0.1), g.constant(1))), g.rng, 1e-15)
    assert capfd.readouterr() == ("", "")


def dilated_pool(g, x):
    return g.node("MaxPool", g.reshape(x, 1, 1, 4), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda g, x: g.node("Atan", x), "Atan"),
        (lambda g, x: g.node("Pow", x, x), "Pow whose input 1 depends on the network's input"),
        (lambda g, x: g.node("Pow", x, g.constant([2, 3])), "Pow whose exponent is not one number"),
        (lambda g, x: g.node("Add", x, g.node("RandomNormal", shape=[2])), "RandomNormal"),
        (lambda g, x: g.node("Dropout", x, g.constant(0.5), g.constant(True, bool)), "Dropout in training mode"),
        (lambda g, x: g.node("Cast", g.node("Cast", g.node("Neg", x), to=7), to=1), "Cast to int64"),
        (dilated_pool, "MaxPool with both dilation and SAME padding"),
    ],
)
def test_what_cannot_be_bounded_is_named_and_still_runs(build, named):
    g = Graph(np.random.default_rng(0), (2, 2))
    model = g.model(build(g, g.input))
    assert isinstance(model.graph, Unsupported) and named in str(model.graph)
    assert model(np.ones((3, 4))).shape == (3, model.runtime.outputs)
