"""Repairs of networks that are too large for a search, and the bounds and the guess that they rest on."""

import numpy as np
import pytest
import torch
from batched_networks import BUILDERS
from models import Graph, differences, run
from properties import region, write_property
from scipy.ndimage import gaussian_filter

import vere_spec
from vere_spec.bounds.batched import zonotope
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.crown import propagate
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.metrics.variations import guess_variations
from vere_spec.network.rounding import Rounding
from vere_spec.operators import layers

SIDE = 16
NO_LIMITS = {"rewrite_region": True, "min_agreement": 0, "max_deviation": np.inf}


def images(count, seed):
    noise = np.random.default_rng(seed).normal(size=(count, SIDE, SIDE))
    return np.clip(0.5 + 1.5 * gaussian_filter(noise, (0, 1.5, 1.5)), 0, 1).reshape(count, -1)


def convolutional(path, hidden, outputs, normalised=False):
    g = Graph([1, 1, SIDE, SIDE])
    x = g("Relu", g("Conv", g("Sub", "x", 0.5), 3 * g.random(16, 1, 3, 3), 0.1 * g.random(16), pads=[1] * 4))
    x = g("Relu", g("Conv", x, g.random(8, 16, 4, 4), 0.1 * g.random(8), strides=[4, 4]))
    x, size = g("Flatten", x), 128
    for width in hidden:
        x, size = g("Gemm", x, 2 * g.random(width, size), 0.1 * g.random(width), transB=1), width
        for operator in ("BatchNormalization", "Relu", "BatchNormalization") if normalised else ("Relu",):
            statistics = g.rng.uniform(0.5, 1.5, (4, width)) - [[0], [1], [1], [0]]
            x = g(operator, x, *statistics[: 0 if operator == "Relu" else 4])
    g("Gemm", x, 2 * g.random(outputs, size), 0.1 * g.random(outputs), transB=1)
    return g.save(path)


def inside(centre, radius):
    return centre + radius * np.random.default_rng(2).choice([-1, 1], (100, len(centre)))


@pytest.mark.parametrize(("hidden", "normalised"), [((96,), False), ((96, 96), False), ((96, 96), True), ((), False)])
def test_an_image_gets_another_class_and_other_images_keep_theirs(hidden, normalised, tmp_path):
    model, (centre,), others = convolutional(tmp_path / "m.onnx", hidden, 3, normalised), images(1, 0), images(200, 1)
    wanted = run(model, centre)[0].argsort()[-2]
    bad = "(or " + " ".join(f"(and (>= Y_{j} Y_{wanted}))" for j in range(3) if j != wanted) + ")"
    prop = write_property(tmp_path / "p.vnnlib", centre - 0.004, centre + 0.004, 3, bad)
    result = vere_spec.repair(model, prop, **NO_LIMITS)
    assert (result.verdict, result.rounds, result.boxes) == ("holds", 1, 1)
    assert (run(result.output, inside(centre, 0.004)).argmax(axis=1) == wanted).all()
    kept = run(model, others).argmax(axis=1) == run(result.output, others).argmax(axis=1)
    assert kept.mean() >= (0.97 if hidden else 0.85)


@pytest.mark.parametrize("hidden", [(96,), (96, 96)])
def test_an_output_is_moved_into_a_band_narrower_than_its_range(hidden, tmp_path):
    model, (centre,), others = convolutional(tmp_path / "m.onnx", hidden, 1), images(1, 0), images(200, 1)
    before, y = run(model, others), run(model, inside(centre, 0.001))
    low, high = y.max() + before.std(), y.max() + before.std() + 4 * np.ptp(y)
    bad = f"(or (and (<= Y_0 {low:f})) (and (>= Y_0 {high:f})))"
    result = vere_spec.repair(
        model, write_property(tmp_path / "p.vnnlib", centre - 0.001, centre + 0.001, 1, bad), **NO_LIMITS
    )
    after = run(result.output, inside(centre, 0.001))
    assert result.verdict == "holds" and (low < after).all() and (after < high).all()
    assert np.sqrt(np.mean((run(result.output, others) - before) ** 2)) < 0.1 * before.std()


def test_a_huge_chain_is_clamped_by_its_last_layers_and_proved_without_a_search(tmp_path):
    g = Graph([1, 2])
    x = g("Relu", g.dense("x", 2, 1100))
    x = g("Relu", g("Gemm", x, g.rng.permutation(np.eye(1100)), g.random(1100), transB=1))
    g.dense(g("Relu", g.dense(g("Relu", g.dense(x, 1100, 12)), 12, 8)), 8, 1)
    model, x = g.save(tmp_path / "m.onnx"), np.random.default_rng(0).uniform(-3, 3, (300, 2))
    limit = np.quantile(before := run(model, x), 0.8)
    prop = write_property(tmp_path / "p.vnnlib", [-3, -3], [3, 3], 1, f"(>= Y_0 {limit:f})")
    result = vere_spec.repair(model, prop, **NO_LIMITS)
    after = run(result.output, x)
    assert (result.verdict, result.boxes, len(differences(model, result.output))) == ("holds", 1, 4)
    assert after.max() < limit and np.abs(after - np.minimum(before, limit)).mean() < 0.15 * before.std()


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("entries", [0, 16, zonotope.ENTRIES])
def test_a_zonotope_holds_every_neuron(name, entries, tmp_path, monkeypatch):
    monkeypatch.setattr(zonotope, "SLOW", 0)
    monkeypatch.setattr(zonotope, "ENTRIES", entries)
    network, rng = BUILDERS[name](1).load(tmp_path).network, np.random.default_rng(0)
    assembly, centre = Assembly(network, Rounding.of(network, "float"), "cpu"), rng.uniform(-1, 1, network.inputs)
    box = tuple(assembly.tensor(centre + side)[None, None] for side in (-0.3, 0.3))
    relaxed = propagate(assembly.circuit(), {0: box}, lambda _, rows: torch.full_like(rows.slack, -torch.inf)).relaxed
    x = centre + 0.3 * np.clip(rng.uniform(-2, 2, (300, network.inputs)), -1, 1)
    values = relaxed.circuit.values(assembly.tensor(x), relaxed.circuit.last)
    for step, part in relaxed.relaxations.items():
        seen = values[relaxed.circuit.steps[step].inputs[0]]
        assert (part.lower <= seen).all() and (seen <= part.upper).all()


def test_a_zonotope_keeps_what_intervals_lose(tmp_path, monkeypatch):
    # relu(x + 2) - relu(x + 3) is -1 on [-1, 1], where intervals give [-3, 1].
    monkeypatch.setattr(zonotope, "SLOW", 0)
    g = Graph([1, 1])
    g("Relu", g("MatMul", g("Relu", g("Gemm", "x", [[1.0, 1.0]], [2.0, 3.0])), [[1.0], [-1.0]]))
    bounds = output_bounds(g.load(tmp_path).network, -np.ones(1), np.ones(1), "real", lambda _, rows: rows.slack - 9)
    assert np.ravel(bounds) == pytest.approx([0, 0], abs=1e-9)


def test_a_sparse_layer_has_the_values_gradients_and_bounds_of_a_dense_one(tmp_path, monkeypatch):
    g, x = Graph([1, 60]), np.random.default_rng(0).uniform(-1, 1, (5, 60))
    sparse = g.random(70, 60) * (g.rng.random((70, 60)) < 0.015)
    g.dense(g("Relu", g("Gemm", g("Relu", g.dense("x", 60, 60)), sparse, g.random(70), transB=1)), 70, 2)
    found = []
    for least in (np.inf, 0):
        monkeypatch.setattr(layers, "LARGE_MATRIX", least)
        network = g.load(tmp_path).network
        assert (network.nodes[3].operator.sparse is None) == (least > 0)
        gradient = network.gradients(network.trace(x), np.ones((5, 2)))[0]
        found.append(np.concatenate([network(x), gradient, output_bounds(network, x[0] - 0.1, x[0] + 0.1)], axis=None))
    assert found[0] == pytest.approx(found[1], abs=1e-9)


def test_a_sparse_layer_may_have_no_weight_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "LARGE_MATRIX", 0)
    g = Graph([1, 2])
    g("Sqrt", g("Gemm", "x", np.zeros((2, 1)), [4.0]))
    assert np.ravel(output_bounds(g.load(tmp_path).network, -np.ones(2), np.ones(2))) == pytest.approx([2, 2], abs=1e-4)


def test_only_a_narrow_box_round_a_signal_is_varied():
    def guessed(centre, radius):
        return guess_variations([region(centre - radius, centre + radius, [[1]], [0])])

    (centre,), rng = images(1, 0), np.random.default_rng(0)
    guess = guessed(centre, 0.01)
    x = guess.for_repair(200, rng)[0].x
    assert guess.for_repair(0, rng)[0].x.shape == (0, SIDE**2)
    assert guess.doubt and x.min() >= centre.min() - 1e-6 and x.max() <= centre.max() + 1e-6
    assert np.corrcoef(x[:, 1:].ravel(), x[:, :-1].ravel())[0, 1] > 0.7
    assert not any(
        [
            guessed(centre, 0.5),
            guessed(rng.permutation(centre), 0.01),
            guessed(0 * centre, 0.01),
            guessed(centre[:20], 0.01),
        ]
    )
