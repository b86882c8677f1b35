"""Transformers: a zonotope through products, their remainders, and what is known of normalised rows."""

import numpy as np
import pytest
import torch
from campaign import builder
from models import Graph

from vere_spec.bounds.batched.activations import relax
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.condense import relus_alone
from vere_spec.bounds.batched.crown import crown, propagate
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.bounds.batched.remainders import Anchored, anchored
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Product
from vere_spec.operators.rowwise import Ball


def unmetered(effort):
    pass


def transformer(tokens, normalises, seed=0, width=8):
    g = Graph([1, tokens, width], seed)

    def linear(x):
        return g("MatMul", x, g.random(width, width) / 2)

    x = "x"
    for _ in range(2):
        normal = g("LayerNormalization", x, 1 + g.random(width) / 4) if normalises else x
        scores = g("MatMul", linear(normal), g("Transpose", linear(normal), perm=[0, 2, 1]))
        x = g("Add", x, g("MatMul", g("Softmax", scores), linear(normal)))
        x = g("Add", x, linear(g("Relu", linear(x))))
    g.dense(g("Flatten", x), tokens * width, 3)
    return g


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 3, 2, 4), (1, 2, 2, 16)])
@pytest.mark.parametrize("factors", [0, 1, 3, 200])
def test_a_remainder_covers_the_worst_factors(shape, factors):
    product, generator = Product(*shape), torch.Generator().manual_seed(0)
    size = product.batch * (product.rows + product.columns) * product.terms
    generators = torch.randn(factors + 1, size, generator=generator, dtype=torch.float64)
    generators, radius = generators[1:], generators[0].abs() / 10
    reach = generators.abs().sum(0) + radius
    remainder = anchored(product, 0 * radius, generators.split(64), radius, reach, 1e-13).remainder
    moves = torch.cat([generators, radius.diag()])
    signs, outputs = torch.ones(product.outputs, len(moves), dtype=torch.float64), torch.eye(product.outputs).double()
    for _ in range(20):  # each output's own ascent
        signs = (product.gradient(outputs, signs @ moves) @ moves.T).sign()
        assert (product(signs @ moves).abs() <= remainder).all()
    if factors == 200 and product.terms == 16:
        assert (remainder < product(reach) / 4).all()


@pytest.mark.parametrize(("tokens", "normalises"), [(3, False), (3, True), (8, False)])
@pytest.mark.parametrize("radius", [0.003, 0.03])
def test_bounds_on_attention_hold_for_the_worst_samples(tokens, normalises, radius, tmp_path):
    model, rng = transformer(tokens, normalises).load(tmp_path), np.random.default_rng(0)
    assembly = Assembly(model.network, Rounding.of(model.network, "float"), "cpu")
    centre = rng.uniform(-1, 1, model.network.inputs)
    box = assembly.box(centre - radius, centre + radius)
    root, _, in_range = propagate(assembly.circuit(), {0: box}, crown, anchors=True)
    circuit, outputs = root.circuit, torch.arange(3)
    assert in_range.all() and any(isinstance(layer, Anchored) for layer in circuit.activations.values())
    trace = root.backward(root.neurons(circuit.last, outputs))
    x = np.vstack([root.minimiser(trace)[0], centre + radius * rng.choice([-1, 1], (200, len(centre)))])
    values = circuit.values(assembly.tensor(x)[None], circuit.last)
    for step, part in root.relaxations.items():
        seen, (low, high) = values[circuit.steps[step].inputs[0]], part.offsets(circuit.activations[step])
        assert (part.lower <= seen).all() and (seen <= part.upper).all()
        assert (abs(values[step] - part.tangent(seen) - (low + high) / 2) <= (high - low) / 2 + 1e-12).all()
    y = model.runtime.replay(x.astype(np.float32))
    for each in filter(None, (root, relus_alone(root, unmetered))):
        bound = crown(each, each.neurons(each.circuit.last, outputs))
        assert (bound.numpy() <= np.hstack([y, -y])).all()


@pytest.mark.parametrize("classes", [3, 20])
def test_probabilities_sum_to_one(classes, tmp_path):
    g = Graph([1, classes])
    g("MatMul", g("Softmax", "x"), np.full((classes, 1), 5.0))
    bounds = output_bounds(g.load(tmp_path).network, -np.ones(classes), np.ones(classes))
    assert np.ravel(bounds) == pytest.approx([5, 5], abs=1e-3)


@pytest.mark.parametrize("kind", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize("arithmetic", ["float", "real"])
def test_normalised_rows_are_short_however_wide_the_box(kind, arithmetic):
    """The extremes lie where a row is parallel to the weights."""
    g, weights = (
        builder.Graph(np.random.default_rng(0), (1, 2, 8), np.float32, 23),
        np.array([3, -3, 1, -1, 2, -2, 0, 0.0]),
    )
    rows = g.node(kind, g.input, g.constant(np.ones(8)))
    model, most = g.model(g.node("MatMul", rows, g.constant(weights[:, None]))), np.sqrt(8) * np.linalg.norm(weights)
    lower, upper = output_bounds(model.network, np.full(16, -1.0), np.full(16, 1.0), arithmetic)
    y = model.runtime.replay(np.outer([-1 / 3, 1 / 3], np.tile(weights, 2)).astype(np.float32))
    assert (lower <= y).all() and (y <= upper).all()
    assert [*-lower, *upper, *abs(y).ravel()] == pytest.approx([most] * 8, rel=0.01)


def test_any_share_of_a_bound_may_pass_a_normalised_row():
    generator, ball = torch.Generator().manual_seed(0), Ball(4, 0.0, 0, torch.full((1, 1, 8), 2.0).double())
    x, rows = torch.randn(2, 1, 300, 8, generator=generator, dtype=torch.float64)
    x = 2 * torch.nn.functional.normalize(ball.by_row(x), dim=-1).flatten(-2)
    upper = torch.tensor([2.0, 0.1], dtype=torch.float64).repeat_interleave(4)[None, None] * 20
    part = relax(ball, -upper, upper)
    slopes, constants = part.backward(rows, torch.rand(rows.shape, generator=generator).double() - part.slope)
    assert (x[0] @ slopes[0].T + constants <= x[0] @ rows[0].T).all()
