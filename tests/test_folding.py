"""Folds, and the bounds that boxes carry from one search to the next, on networks wide enough to use them."""

import numpy as np
import pytest
from engines import margin_search, run_rounds
from models import random_layers, save_dense
from properties import at_most, region

from vere_spec.bounds.compiled import problem, searcher
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.operators import Dense
from vere_spec.search.falsifier import Falsifier

INPUTS, WIDTH = 4, 96
BOX = [0.2] * INPUTS, [0.5] * INPUTS


def wide_network(folder, seed, hidden="Relu"):
    layers = random_layers(np.random.default_rng(seed), INPUTS, WIDTH, WIDTH, WIDTH, 1)
    scaled = [(weight * (2 / weight.shape[1]) ** 0.5, bias / 3) for weight, bias in layers]
    return Model.load(save_dense(folder / f"{seed}.onnx", scaled, hidden)).network


def lowest_point(network):
    x, y = Falsifier(network, at_most([1], 0, *BOX), np.random.default_rng(0), Budget(), -np.inf).attack(4)
    return x[y.argmin()].astype(np.float32), y.min(), np.ptp(y)


def covers(boxes, x):
    return ((boxes.lower <= x) & (x <= boxes.upper)).all(axis=1).any()


def assert_bounds_hold(network, boxes):
    """Neurons are numbered through the layers, after the inputs' eight places."""
    rng, dense = np.random.default_rng(0), [i for i, n in enumerate(network.nodes) if isinstance(n.operator, Dense)]
    assert len(boxes)
    for lower, upper, bounds in zip(boxes.lower, boxes.upper, boxes.bounds, strict=True):
        corners = np.where(rng.random((32, INPUTS)) < 0.5, lower, upper)
        values = network.trace(np.vstack([corners, rng.uniform(lower, upper, (32, INPUTS))]))
        neurons = np.hstack([values[i] for i in dense])[:, : bounds.shape[1] - 8]
        low, high = bounds[:, 8 : 8 + neurons.shape[1]]
        assert (low <= neurons).all() and (neurons <= high).all()


@pytest.mark.parametrize("price", [0, problem.FOLD_PRICE])
@pytest.mark.parametrize(("seed", "hidden"), [(0, "Relu"), (1, "Relu"), (2, "LeakyRelu")])
def test_a_violation_stays_open_and_every_carried_bound_holds(seed, hidden, price, tmp_path, monkeypatch):
    monkeypatch.setattr(problem, "FOLD_PRICE", price)
    network = wide_network(tmp_path, seed, hidden)
    x, least, _ = lowest_point(network)
    search = margin_search(network, at_most([1], least + 1e-6, *BOX), rounds=0)
    for _ in range(4):
        run_rounds(search, 1)
        assert covers(search.failed + search.open, x)
        assert_bounds_hold(network, search.failed + search.open)


def test_folding_proves_the_same_with_less_work(tmp_path, monkeypatch):
    network, work = wide_network(tmp_path, 0), []
    _, least, spread = lowest_point(network)
    for price in (problem.FOLD_PRICE, 1e9):
        monkeypatch.setattr(problem, "FOLD_PRICE", price)
        search = margin_search(network, at_most([1], least - spread / 100, *BOX), rounds=10_000)
        assert search.proved_region
        work.append(search.work)
    assert work[0] < 0.7 * work[1]


@pytest.mark.parametrize("layer", [0, 1, 3])
def test_a_resumed_search_keeps_only_the_bounds_before_a_changed_layer(layer, tmp_path):
    network = wide_network(tmp_path, 0)
    goal = at_most([1], lowest_point(network)[1] - 1e-3, *BOX)
    first = margin_search(network, goal, rounds=1)
    weight, bias = network.parameters(node := network.layers[layer])
    changed = network.with_parameters({node: (weight, bias + 1)})
    second = margin_search(changed, goal, rounds=0, earlier=first)
    assert {bounds.shape[1] for bounds in second.open.bounds} == {8 + layer * WIDTH}
    assert_bounds_hold(changed, second.open)


def test_a_resumed_search_proves_nothing(tmp_path):
    network = wide_network(tmp_path, 0)
    _, least, spread = lowest_point(network)
    goal = at_most([1], least - spread / 100, *BOX)
    second = margin_search(network, goal, rounds=10_000, earlier=margin_search(network, goal, rounds=1))
    assert second.proof.status == "proved" and second.proved_region is None


def test_a_search_gets_on_even_if_one_fold_takes_all_its_work(tmp_path, monkeypatch):
    monkeypatch.setattr(searcher, "MAX_WORK", 0)
    monkeypatch.setattr(problem, "FOLD_PRICE", 0)
    network = wide_network(tmp_path, 0)
    _, least, spread = lowest_point(network)
    assert margin_search(network, at_most([1], least - spread / 10, *BOX), rounds=200).proved_region


def test_nothing_depends_on_what_a_thread_searched_before(tmp_path, monkeypatch):
    """The first two clauses are refuted at once, and true only far outside the box."""
    network = Model.load(save_dense(tmp_path / "m", random_layers(np.random.default_rng(0), INPUTS, 40, 1))).network
    offsets = [50, 49, 50, 49, -lowest_point(network)[1] - 1e-3]
    goal = region(*BOX, [[1], [1], [-1], [-1], [1]], offsets, [[0, 1], [2, 3], [4]])
    run, outcomes = searcher.Searcher.run, set()
    for leftover in (0.35, 1e3, -1e3):

        def dirty(self, *arguments, leftover=leftover):
            for name in ("activated", "value", "outer", "coefficient", "influence", "fold_weight", "stack_margin"):
                getattr(self._state, name)[:] = leftover
            return run(self, *arguments)

        monkeypatch.setattr(searcher.Searcher, "run", dirty)
        search = margin_search(network, goal, rounds=3)
        outcomes.add((search.obligation.branches, search.open.rows.tobytes(), search.failed.rows.tobytes()))
    assert len(outcomes) == 1
