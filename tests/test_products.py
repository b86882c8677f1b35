"""Products, powers, and the layers that are built from them, beyond what the table in test_operators.py checks."""

import numpy as np
import pytest
import torch
from campaign import products
from campaign.builder import TYPES, Graph
from engines import batched, obligation
from properties import region

from vere_spec.bounds.batched.activations import relax
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import crown, propagate
from vere_spec.bounds.batched.outputs import forward, lower_bounds, output_bounds
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Product, Softmax, Unsupported
from vere_spec.operators.power import Exp, Log, Power
from vere_spec.operators.recurrent import KERNEL_ALLOWANCE
from vere_spec.search.batched.goal import Goal
from vere_spec.search.proof import Settings

CURVES = [Exp(), Log(), *map(Power, (2, 3, 4, -1, -2, 0.5, 1.5, -0.5))]


def model_of(build, shape=(1, 2), dtype=np.float32, opset=17):
    g = Graph(np.random.default_rng(0), shape, dtype, opset)
    return g.model(build(g, g.input))


def status(model, lower, upper, limit, **more):
    """Of the claim that the first output stays below `limit`."""
    bad = region(lower, upper, -np.eye(1, model.network.outputs), [limit], **more)
    return batched(model.network, obligation(bad, model)).status


def entry(g, x, index):
    return g.node("Gather", x, g.index([index]), axis=1)


@pytest.mark.parametrize("curve", CURVES, ids=repr)
def test_a_growing_curve_lies_between_its_lines_or_has_no_bounds(curve):
    ends = torch.tensor([-40, -3, -0.5, -1e-9, 1e-20, 1e-7, 0.2, 0.2001, 0.2001 + 1e-9, 2, 25], dtype=torch.float64)
    lower, upper = torch.combinations(ends, with_replacement=True).T
    x = torch.lerp(lower, upper, torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None])
    x[1] = torch.zeros_like(lower).clamp(lower, upper)
    curve, is_defined = curve.as_computed(0, 1e-14), curve(x).isfinite().all(0)
    assert (curve.interval(lower, upper)[1].isfinite() == is_defined).all()
    for convert in (torch.clone, torch.Tensor.numpy):
        points, *span = (convert(part[..., is_defined]) for part in (x, lower, upper))
        y, (low, high) = curve(points), curve.interval(*span)
        assert ((low <= y) & (y <= high)).all()
        for lines in (curve.lines(*span), curve.parallel_lines(*span)):
            assert (lines.lower_slope * points + lines.lower_offset <= y).all()
            assert (lines.upper_slope * points + lines.upper_offset >= y).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", ["Exp", "Log", "Reciprocal", "Sqrt", 2, 3, -2, 0.5, 1.7, -0.5])
def test_onnxruntime_stays_within_half_of_the_relative_allowance(kind, dtype):
    def build(g, x):
        return g.node(kind, x) if isinstance(kind, str) else g.node("Pow", x, g.constant(kind))

    model, rng, limits = model_of(build, (1, 1001), dtype), np.random.default_rng(0), np.finfo(dtype)
    logs = rng.uniform(np.log(float(limits.tiny)), np.log(float(limits.max) / 2), (20, 1001))
    x = np.concatenate([logs, np.exp(logs), 1 + logs * float(limits.eps), rng.normal(size=logs.shape)]).astype(dtype)
    rounding = Rounding.of(model.network, "float")
    curve = model.network.last.as_computed(rounding.unit, 0)
    with np.errstate(all="ignore"):
        exact = curve(x.astype(np.longdouble))
        errors, in_range = np.abs(model.runtime.replay(x) - exact), np.abs(exact) < rounding.ceiling
    assert (errors <= curve.error(exact) / 2 + rounding.unit * rounding.floor)[in_range].all()


@pytest.mark.parametrize("shape", [(5, 1, 1, 1), (2, 3, 1, 1), (2, 3, 2, 4)])
def test_a_product_lies_between_its_planes(shape):
    product, generator = Product(*shape), torch.Generator().manual_seed(0)
    size = product.batch * (product.rows + product.columns) * product.terms
    lower, upper = torch.randn(2, 1, 1, size, generator=generator, dtype=torch.float64).sort(0).values
    shares = (3 * torch.rand(500, size, generator=generator, dtype=torch.float64) - 1).clamp(0, 1)
    x, (low, high) = torch.lerp(lower, upper, shares)[0], product.interval(lower, upper)
    assert ((low - 1e-12 <= product(x)) & (product(x) <= high + 1e-12)).all()
    rows = torch.randn(1, 30, product.outputs, generator=generator, dtype=torch.float64)
    for duals in (None, torch.randn(1, 30, size, generator=generator, dtype=torch.float64)):
        slopes, constants = relax(product, lower, upper).backward(rows, duals)
        assert (x @ slopes[0].T + constants <= product(x) @ rows[0].T + 1e-12).all()


def test_bounds_converge_quadratically():
    def build(g, x):
        return g.node("Div", g.node("Mul", g.node("Exp", entry(g, x, 0)), entry(g, x, 1)), g.node("Sqrt", x))

    network, centre, excess = model_of(build).network, np.array([0.7, 1.3]), []
    for radius in (1e-2, 1e-3):
        corners = centre + radius * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
        excess.append(output_bounds(network, centre - radius, centre + radius, "real")[1] - network(corners).max(0))
    assert (excess[1] > 0).all() and (excess[1] < excess[0] / 80).all()


@pytest.mark.parametrize("inputs", [2, 30])
def test_the_search_branches_on_a_product(inputs):
    """With 30 inputs only neurons are split."""

    def build(g, x):
        mean = g.node("ReduceMean", x, axes=[1])
        return g.node("Mul", mean, g.node("Sub", g.constant(1), mean))

    model, box = model_of(build, (1, inputs)), (np.zeros(inputs), np.full(inputs, 0.9))
    assert status(model, *box, 0.251) == "proved"
    assert status(model, *box, 0.249) != "proved"


@pytest.mark.parametrize(
    ("kind", "lower", "upper", "expected"),
    [
        ("Sqrt", 1e-30, 1e6, "proved"),
        ("Sqrt", -1e-6, 1, "overflow"),
        ("Log", 1e-20, 1e6, "proved"),
        ("Log", 0, 1, "overflow"),
        ("Reciprocal", -3, -1e-3, "proved"),
        ("Reciprocal", -1, 2, "overflow"),
        ("Exp", -200, 20, "proved"),
        ("Exp", 0, 89, "overflow"),
    ],
)
def test_a_function_outside_its_domain_is_never_proved(kind, lower, upper, expected):
    """Not even where the property ignores it."""
    model = model_of(lambda g, x: entry(g, g.node(kind, x), 0))
    assert status(model, [1, lower], [1, upper], 10) == expected


def test_splitting_shows_that_a_function_stays_inside_its_domain():
    def build(g, x):
        return g.node("Log", g.node("Sub", g.node("Exp", x), g.node("Add", x, g.constant(0.9))))

    model = model_of(build, (1, 1))
    assert np.isinf(output_bounds(model.network, np.array([-1.0]), np.array([3.0]))).all()
    assert [status(model, [-1], [3], limit) for limit in (2.8, 2.7)] == ["proved", "violated"]


def test_only_the_region_need_lie_inside_the_domain():
    model = model_of(lambda g, x: g.node("Log", g.node("Sub", entry(g, x, 0), entry(g, x, 1))))
    found = [status(model, [0, 0], [1, 1], 0.1, normals=[[-1, 1]], limits=[-gap]) for gap in (0.2, -0.01)]
    assert found == ["proved", "overflow"]


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.node("Sqrt", g.node("ReduceMean", g.node("Mul", x, x))),
        lambda g, x: g.node("Log", g.node("Add", g.node("Exp", x), g.constant(1))),
        lambda g, x: g.node("Log", g.node("Clip", x, g.constant(1e-7), g.constant(1))),
    ],
)
def test_rounding_does_not_make_a_positive_sum_negative(build):
    assert np.isfinite(output_bounds(model_of(build).network, np.full(2, -40.0), np.full(2, 40.0))).all()


def test_a_product_may_overflow_before_its_operands_are_scaled():
    """onnxruntime moves the factors behind the MatMul."""

    def build(g, x):
        sides = x, g.node("Transpose", g.node("Abs", x))
        return g.node("MatMul", *(g.node("Mul", side, g.constant(1e-15)) for side in sides))

    model, x = model_of(build), np.full(2, 1e25)
    assert np.isinf(model.runtime.replay(x[None])).all()
    assert np.isinf(output_bounds(model.network, x, x)).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax", "ReduceLogSumExp"])
@pytest.mark.parametrize("classes", [2, 300])
def test_onnxruntime_stays_within_half_of_the_allowance_for_rows(kind, dtype, classes):
    attributes, rng = {"axes": [0]} if kind.startswith("Reduce") else {"axis": 0}, np.random.default_rng(0)
    model = model_of(lambda g, x: g.node(kind, x, **attributes), (classes, 20), dtype)
    sizes = np.geomspace(1e-3, 100, 10)[:, None]
    x = (rng.normal(size=(10, classes * 20)) * sizes + rng.permutation(sizes)).astype(dtype)
    logits = x.astype(np.longdouble).reshape(10, classes, 20)
    total, unit = np.logaddexp.reduce(logits, axis=1, keepdims=True), Rounding.of(model.network, "float").unit
    exact = {"Softmax": np.exp(logits - total), "LogSoftmax": logits - total}.get(kind, total).reshape(10, -1)
    allowed = Softmax.error(classes, unit) + 8 * unit * np.abs(exact) * (kind != "Softmax")
    assert (np.abs(model.runtime.replay(x) - exact) <= allowed / 2).all()


@pytest.mark.parametrize(("kind", "gate"), [("GRU", 0), ("GRU", 2), ("RNN", 0), ("LSTM", 0), ("LSTM", 3)])
def test_the_recurrent_kernels_activations_stay_within_half_of_the_allowance(kind, gate):
    """One gate reads the input. The others are so far open or shut that the last state is that gate's activation."""
    bias = {"GRU": [-99, 0, 0] if gate else [0, 0, 99], "RNN": [0], "LSTM": [99, 0, 0, 0] if gate else [0, 0, 0, 99]}

    def build(g, x):
        count = products.GATES[kind]
        arrays = np.eye(count)[None, :, [gate]], np.zeros((1, count, 1)), [bias[kind] + [0] * count]
        return g.node(kind, x, *map(g.constant, arrays), hidden_size=1, outputs=2 + (kind == "LSTM"))[-1]

    model, x = model_of(build, (1, 20001, 1)), np.linspace(-12, 12, 20001, dtype=np.float32)[None]
    assert np.abs(model.runtime.replay(x) - model.network(x.astype(float))).max() <= KERNEL_ALLOWANCE / 2 * 2.0**-24


def test_a_comparison_of_log_probabilities_is_one_of_their_logits():
    """One pass of CROWN proves it, although the log-sum-exp is far from linear in this box."""
    model = model_of(lambda g, x: g.node("LogSoftmax", x), (1, 30))
    bad = region([10.001] + [-10] * 29, [20] + [10] * 29, [np.eye(30)[0] - np.eye(30)[1]], [0])
    task = obligation(bad, model)
    assert (batched(model.network, task).status, task.branches) == ("proved", 1)


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_mask_costs_no_precision(low):
    model = model_of(lambda g, x: g.node("Softmax", g.node("Add", x, g.constant([[0, low, 0], [0, 0, 0]]))), (2, 3))
    lower, upper = output_bounds(model.network, np.zeros(6), np.zeros(6))
    assert np.array([lower, upper]) == pytest.approx(np.array([[0.5, 0, 0.5, *[1 / 3] * 3]] * 2), abs=1e-5)


def test_a_large_logit_gets_past_a_finite_mask():
    model = model_of(lambda g, x: g.node("Softmax", g.node("Add", x, g.constant([-1e4, 0]))))
    assert [status(model, [0, 0], [top, 0], 0.5) for top in (9e3, 11e3)] == ["proved", "violated"]


@pytest.mark.parametrize("is_written_out", [False, True])
def test_a_variance_allows_for_the_mean_of_squares_less_the_squared_mean(is_written_out):
    def build(g, x):
        return products.written_out(g, x) if is_written_out else g.node("LayerNormalization", x, g.weights(8))

    model, rng = model_of(build, (1, 8)), np.random.default_rng(0)
    x = (rng.normal(size=(30, 8)) + np.geomspace(1, 3000, 30)[:, None]).astype(np.float32)
    centred = x - x.mean(axis=1, keepdims=True)
    variance = (x * x).mean(axis=1, keepdims=True) - x.mean(axis=1, keepdims=True) ** 2
    weight, bias = model.network.nodes[-1 - is_written_out].operator.weight, model.network.last.bias
    with np.errstate(invalid="ignore"):
        naive = centred / np.sqrt(variance + (1e-3 if is_written_out else 1e-5)) * weight + bias
    for point, *runs in zip(x.astype(float), naive, model.runtime.replay(x), strict=True):
        lower, upper = output_bounds(model.network, point, point)
        assert np.isinf(lower).all() or all(((lower <= y) & (y <= upper)).all() for y in runs)
        assert point.mean() > 30 or (upper - lower).max() < 0.1


@pytest.mark.parametrize("name", products.STEPS)
def test_torch_differentiates_outputs_and_bounds(name):
    """As repairs do."""
    network = model_of(products.STEPS[name], (1, 4), opset=23).network
    x, row = np.array([[0.3, -1, 0.8, 0.1]]), np.sin(np.arange(network.outputs) + 1.0)[None]
    point = torch.tensor(x, requires_grad=True)
    (forward(network, point) * torch.tensor(row)).sum().backward()
    assert point.grad.numpy() == pytest.approx(network.gradients(network.trace(x), row)[0], abs=1e-9)
    if weights := {
        i: tuple(torch.tensor(p, requires_grad=True) for p in network.parameters(i)) for i in network.layers
    }:
        leaves, box = [weight for weight, _ in weights.values()], (point - 1e-6, point + 1e-6)
        sums = (
            lower_bounds(network, *box, torch.tensor(row), weights),
            forward(network, point, weights) @ torch.tensor(row).T,
        )
        found = (torch.autograd.grad(total.sum(), leaves, materialize_grads=True) for total in sums)
        for of_bound, of_output in zip(*found, strict=True):
            assert of_bound.numpy() == pytest.approx(of_output.numpy(), abs=1e-2)


def test_a_recurrent_layers_input_weights_can_be_changed_in_the_file():
    def build(g, x):
        return g.node("GRU", x, g.weights(2, 9, 2), g.weights(2, 9, 3), hidden_size=3, direction="bidirectional")

    model = model_of(build, (2, 1, 2))
    (layer,), x = model.network.layers, np.array([[0.5, -1, 0.2, 0.7]])
    weight, bias = model.network.parameters(layer)
    changed = model.network.with_parameters({layer: (weight[::-1], bias)})
    assert model.with_network(changed).runtime.replay(x) == pytest.approx(changed(x), abs=1e-5)
    assert np.abs(changed(x) - model(x)).max() > 0.1


def recurrent(g, x, *more, **attributes):
    return g.node("LSTM", x, g.weights(1, 4, 4), g.weights(1, 4, 1), *more, hidden_size=1, **attributes)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda g, x: products.written_out(g, x, 4), "a mean of powers other than squares"),
        (lambda g, x: g.node("Einsum", x, x, equation="abc,abd->ad"), "sums over one operand alone"),
        (lambda g, x: recurrent(g, x, clip=1.0), "LSTM with clip"),
        (lambda g, x: recurrent(g, x, None, g.constant([1], np.int32)), "LSTM with padded sequences"),
        (lambda g, x: recurrent(g, x, activations=["Elu", "Tanh", "Tanh"]), "LSTM with the activation Elu"),
        (lambda g, x: g.node("Attention", x, x, x, q_num_heads=1, kv_num_heads=1, softcap=2.0), "with softcap"),
    ],
)
def test_a_form_that_is_not_bounded_is_named(build, named):
    graph = model_of(build, (2, 1, 4), opset=23).graph
    assert isinstance(graph, Unsupported) and named in str(graph)


def test_terms_that_are_exactly_zero_cost_no_roundings():
    """Two of 200 terms count: most ReLUs are off, and some weights are zero. The other output has a longer sum."""

    def build(g, x):
        hidden = g.node("Relu", g.node("MatMul", x, g.constant(np.where(np.arange(200) < 100, 1.0, -1.0)[None])))
        weights = np.ones((200, 2))
        weights[2:100, 0] = 0
        return g.node("MatMul", hidden, g.constant(weights))

    network = model_of(build, (1, 1)).network
    assert network.entry_roundings({2: np.arange(200) >= 100})[-1].tolist() == [4, 102]
    lower, upper = output_bounds(network, np.ones(1), np.ones(1))
    assert (upper - lower) / 2 / [2, 100] / 2**-24 == pytest.approx([7, 105], abs=0.1)


def test_a_sum_that_cancels_is_covered_in_its_worst_order():
    """In float16, each small positive term is lost in the large one before it, and the negative ones are exact."""
    weights = np.array([1, *[0.999 * 2.0**-11] * 30, -1], np.float16)
    network = model_of(lambda g, x: g.node("MatMul", x, g.constant(weights[:, None])), (1, 32), np.float16).network
    (lower,), (upper,) = output_bounds(network, np.ones(32), np.ones(32))
    assert lower <= np.add.accumulate(weights)[-1] == 0 and upper - lower < 2 * 44 * 2.0**-11


def test_a_running_mean_is_rounded_even_at_entries_of_zero():
    """Welford's, over one ReLU that is on and many that are off."""
    x, count = np.linspace(1, 2, 1025, dtype=np.float32), 4096

    def build(g, x):
        return g.node("ReduceMean", g.node("Relu", g.node("MatMul", x, g.constant(2 * np.eye(1, count) - 1))), axes=[1])

    means = x.copy()
    for seen in range(2, count + 1):
        means -= means / seen
    worst = np.argmax(abs(means * count / x - 1))
    lower, upper = output_bounds(model_of(build, (1, 1)).network, x[[worst]], x[[worst]])
    assert lower <= means[worst] <= upper


def test_remainders_are_not_kept_from_a_box_that_is_out_of_range():
    """Smaller boxes are bounded with the circuit that it gives."""
    network = model_of(lambda g, x: g.node("MatMul", g.node("Reciprocal", x), g.reshape(x, 2, 1))).network
    for lower in (1, -1):
        goal = Goal.of(network, region([lower] * 2, [2] * 2, [[1]], [0]), Settings(), crown)
        root, _, in_range = propagate(goal.circuit, {0: goal.box}, crown, anchors=True)
        assert (root.circuit is not goal.circuit) == bool(in_range) == (lower > 0)


def test_only_the_products_that_an_open_clause_reads_stay():
    def build(g, x):
        return g.node("Mul", g.node("Sin", x), g.node("Cos", x))

    bad = region(np.zeros(30), np.ones(30), -np.eye(30), [0.55, *[9] * 29], clauses=[[i] for i in range(30)])
    network = model_of(build, (1, 30)).network
    goal = Goal.of(network, bad, Settings(), crown)
    clauses = goal.clauses.screened(propagate(goal.circuit, {0: goal.box}, crown), crown)
    root = propagate(clauses.read_from(goal.circuit), {0: goal.box}, crown).relaxed
    small = condense(root, goal.free, 1, crown.meter).relaxed.circuit
    assert [small.steps[i].size for i in small.activations] == [1, 1, 1]
    assert batched(network, obligation(bad)).status == "proved"


@pytest.mark.parametrize("tables", [1, 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_lookup_table_has_its_exact_interval(tables, dtype):
    rng = np.random.default_rng(0)

    def build(g, x):
        shifted = g.node("Sub", x, g.constant(np.linspace(-2, 2, 9)))
        return g.node("MatMul", g.node("Relu", shifted), g.constant(rng.normal(size=(9, 2))))

    model, (lower, upper) = (
        model_of(build, (1, tables, 1), dtype),
        np.array([[-3, -1, 0.25], [3, 0.5, 2.5]])[:, :tables],
    )
    y = model.runtime.replay(np.linspace(lower, upper, 1297).astype(dtype))
    low, high = output_bounds(model.network, lower, upper, bounder=lambda _, rows: rows.slack - np.inf)
    assert (low <= y).all() and (y <= high).all()
    assert [*low, *high] == pytest.approx([*y.min(0), *y.max(0)], abs=2000 * float(np.finfo(dtype).eps) + 1e-9)
