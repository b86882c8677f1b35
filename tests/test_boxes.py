"""The search over boxes: its bounds against executions, and what its parts are for."""

from unittest import mock

import numpy as np
import pytest
import torch
from campaign.builder import Graph
from campaign.graphs import STEPS, attempt, dense, lattice, random_model
from engines import boxes, obligation
from properties import at_most, region

from vere_spec.bounds.batched import clipping
from vere_spec.bounds.batched.clipping import clause_cuts
from vere_spec.bounds.batched.crown import crown
from vere_spec.bounds.batched.extremes import find_extremes
from vere_spec.network.graph import Network
from vere_spec.operators import layers
from vere_spec.search import engines
from vere_spec.search.batched.boxes import View
from vere_spec.search.batched.goal import Goal
from vere_spec.search.batched.meter import Meter
from vere_spec.search.proof import Settings


def check_cuts(model, rng, arithmetic):
    """Returns how many boxes were in range. In each, the cuts lie below the constraints and keep every bad point."""
    network, count, kind = model.network, 12, model.runtime.input_type
    inputs, rows = network.inputs, rng.standard_normal((2, network.outputs))
    centre, radius = rng.uniform(-1, 1, (count, 1, inputs)), 10 ** rng.uniform(-4, 0, (count, 1, 1))
    radius[:3] = 0  # where all that is left of a bound is its allowance for rounding
    lower, upper = ((centre + sign * radius * rng.random(centre.shape)).astype(kind).astype(float) for sign in (-1, 1))
    x = np.clip(lower + rng.uniform(-0.4, 1.4, (count, 40, inputs)) * (upper - lower), lower, upper)
    x = x.astype(kind).astype(float)
    run = network if arithmetic == "real" else model.runtime.replay
    values = run(x.reshape(-1, inputs)).astype(float).reshape(count, 40, -1) @ rows.T
    offsets = -np.nan_to_num(np.median(values[radius.argmax()], axis=0), posinf=0, neginf=0)
    goal = Goal.of(network, region([-2] * inputs, [2] * inputs, rows, offsets), Settings(arithmetic), crown)
    view = View.of(goal.circuit, {0: goal.box}, torch.arange(inputs))
    (relaxed, outputs, in_range), forms = view.bounds(torch.tensor(lower), torch.tensor(upper), Meter())
    cuts = clause_cuts(relaxed, forms, goal.clauses.members.expand(count, -1))
    clipped = cuts.clipped(relaxed.lower, relaxed.upper, goal.circuit.rounding.own)
    for box in np.flatnonzero(in_range):
        constraints, slopes = values[box] + offsets, cuts.slopes[box].numpy()
        assert (outputs[0][box].numpy() <= constraints).all() and (constraints <= outputs[1][box].numpy()).all()
        places = 2 * (x[box] - lower[box]) / np.maximum(upper[box] - lower[box], 1e-300) - 1
        planes = cuts.bound[box].numpy() + np.abs(slopes).sum(axis=1) + places @ slopes.T
        assert not (planes[:, :2] > constraints).any()
        assert not (planes[:, 2] > constraints.max(axis=1).clip(min=0)).any()
        bad = x[box][(constraints <= 0).all(axis=1)]
        assert (clipped[0][box].numpy() <= bad).all() and (bad <= clipped[1][box].numpy()).all()
    return int(in_range.sum())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("arithmetic", ["float", "real"])
def test_cuts_lie_below_executions_of_random_graphs(arithmetic):
    rngs = (np.random.default_rng([seed, len(arithmetic)]) for seed in range(40))
    models = ((random_model(rng, False)[0], rng) for rng in rngs)
    plain = ((model, rng) for model, rng in models if isinstance(model.graph, Network) and not model.rewritten)
    assert sum(check_cuts(model, rng, arithmetic) for model, rng in plain) > 200


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["Mul", "Div", "MatMul, activations", "LayerNormalization", "Tanh", "Sin", "lattice"])
@pytest.mark.parametrize(("dtype", "arithmetic"), [(np.float32, "float"), (np.float64, "real")])
def test_cuts_lie_below_executions_of_two_layers(name, dtype, arithmetic):
    checked = 0
    for seed in range(4):
        g = Graph(rng := np.random.default_rng(seed), (1, 3), dtype)
        x = attempt(STEPS[name], g, dense(g, attempt(STEPS[name], g, dense(g, g.input, 4)), 4))
        checked += check_cuts(g.model(dense(g, x, 2)), rng, arithmetic)
    assert checked > 20


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "shift", "mismatch"), [(np.float32, "float", 1e4, 0), (np.float64, "real", 0, 1e-9)]
)
def test_cuts_lie_below_executions_of_a_nearly_exact_absolute_value(dtype, arithmetic, shift, mismatch):
    """Its ReLUs err by far more than their values suggest, or only nearly mirror each other."""
    g = Graph(rng := np.random.default_rng(0), (1, 2), dtype)
    weight = g.constant([[1.1, -1.1], [-1.1, 1.1 + mismatch]])
    hidden = g.node("Relu", g.node("MatMul", g.node("Add", g.input, g.constant(shift)), weight))
    assert check_cuts(g.model(g.node("MatMul", hidden, g.constant([[1.0], [1.0]]))), rng, arithmetic)


def quadratic_model(rng, inputs):
    """A convex quadratic form that is far from diagonal, with its least value 0 inside the box."""
    g = Graph(rng, (1, inputs))
    root, x = rng.standard_normal((inputs, inputs)), g.node("Sub", g.input, g.constant(rng.uniform(-0.5, 0.5, inputs)))
    terms = g.node("Mul", x, g.node("MatMul", x, g.constant(root @ root.T + np.eye(inputs))))
    return g.model(g.node("MatMul", terms, g.constant(np.ones((inputs, 1)))))


def test_a_convex_sum_of_products_needs_no_split():
    model, bad = quadratic_model(np.random.default_rng(0), 4), at_most([1], -0.05, [-1] * 4, [1] * 4)
    together, apart = obligation(bad), obligation(bad)
    assert boxes(model.network, together).status == "proved" and together.branches <= 2
    with mock.patch.object(clipping, "quadratic_correction", lambda *_: None):
        assert boxes(model.network, apart).status == "proved" and apart.branches > 100


def test_a_violation_inside_a_bowl_is_found():
    model = quadratic_model(np.random.default_rng(0), 4)
    assert boxes(model.network, obligation(at_most([1], 1e-3, [-1] * 4, [1] * 4), model)).status == "violated"


def test_two_atoms_are_refuted_together():
    """Each holds on half of the box, and they miss each other by a thin slab."""
    g = Graph(None, (1, 6))
    total = g.node("MatMul", g.node("Tanh", g.node("Mul", g.input, g.constant(0.01))), g.constant(np.ones((6, 1))))
    task = obligation(region([-1] * 6, [1] * 6, [[1], [-3]], [1e-4, 1e-4]))
    assert boxes(g.model(total).network, task).status == "proved" and task.branches <= 2


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_deep_lattice_is_bounded_as_its_minima_and_maxima(is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(layers, "LARGE_MATRIX", 2**12)
    g = Graph(rng := np.random.default_rng(0), (1, 2))
    x = dense(g, g.input, 256)
    for _ in range(8):
        x = lattice(g, x, exact=True)
    model = g.model(x)
    y = model.network(rng.uniform(-1, 1, (20_000, 2)))
    task = obligation(at_most([1], y.min() - 0.1 * np.ptp(y), [-1, -1], [1, 1]))
    assert engines._suits_boxes(model.network, task.region) == is_sparse
    assert (engines.prove if is_sparse else boxes)(model.network, task).status == "proved" and task.branches < 200
    assert len(find_extremes(Goal.of(model.network, task.region, task.settings, crown).circuit)) == 8


def test_a_margin_below_the_rounding_error_of_the_whole_region_is_proved():
    """The values, and so the errors, are large only far from where the margin is small."""
    g = Graph(None, (1, 2))
    square = g.node("Mul", x := g.node("Mul", g.input, g.constant([1e3, 1])), x)
    for _ in range(4):
        square = g.node("Add", g.node("Identity", square), g.constant([0.0, 0.0]))
    network = g.model(g.node("MatMul", square, g.constant(np.ones((2, 1))))).network
    assert boxes(network, obligation(at_most([1], -1e-3, [-1, -1], [2, 2]))).status == "proved"


def test_a_jump_that_no_box_resolves_is_left_to_the_other_searches():
    g = Graph(None, (1, 2))
    total = g.node("MatMul", g.input, g.constant([[1.0], [0.0]]))
    network = g.model(
        g.node("Sub", g.node("Floor", total), g.node("Floor", g.node("Neg", g.node("Neg", total))))
    ).network
    proof = boxes(network, obligation(at_most([1], -0.1, [-0.7, -1], [0.6, 1])))
    assert proof.status in ("undecided", "rounding") and not proof.is_final


def test_boxes_are_split_until_a_root_is_defined():
    """Over the whole box, the bounds on the difference of two equal products reach below zero."""
    g = Graph(None, (1, 1))
    left, right = (g.node("Mul", g.input, g.node("Tanh", g.input)) for _ in range(2))
    network = g.model(g.node("Sqrt", g.node("Add", g.node("Sub", left, right), g.constant(0.1)))).network
    assert boxes(network, obligation(at_most([1], 0.2, [-2], [2]))).status == "proved"
    g = Graph(None, (1, 1))
    proof = boxes(g.model(g.node("Sqrt", g.input)).network, obligation(at_most([1], -1, [-0.001], [2])))
    assert proof.status == "overflow" and not proof.is_final
