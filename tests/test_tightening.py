import numpy as np
import pytest
import torch
from batched_networks import BUILDERS
from models import Graph

from vere_spec.bounds.batched.circuit import Assembly, Circuit
from vere_spec.bounds.batched.crown import crown, propagate
from vere_spec.bounds.batched.sensitivity import worths
from vere_spec.bounds.batched.sparse_crown import SparseCrown, suits_sparse
from vere_spec.bounds.batched.tightening import Tightener
from vere_spec.budget import Budget
from vere_spec.network.rounding import Rounding

both_ways = pytest.mark.parametrize("is_compiled", [False, True])


def unmetered(effort):
    pass


def root_over(network, lower, upper):
    assembly = Assembly(network, Rounding.of(network, "float"), "cpu")
    return propagate(assembly.circuit(), {0: assembly.box(lower, upper)}, crown).relaxed


def tightened(root, is_compiled, rng, most=500):
    """With trees of many sizes."""
    circuit, kernel = root.circuit, SparseCrown(root, Budget()) if is_compiled else None
    efforts = {i: circuit.costs[i] * most * rng.random((2, circuit.neurons(i))) ** 3 for i in root.relaxations}
    tightener = Tightener({i: torch.tensor(part) for i, part in efforts.items()}, torch.float32, unmetered, kernel)
    return propagate(circuit, root.spans, crown, refiner=tightener).relaxed


def deep(tmp_path, seed, inputs, width):
    g, x = Graph([1, inputs], seed), "x"
    for size in (inputs, width, width):
        x = g("Relu", g.dense(x, size, width))
    g.dense(x, width, 1)
    return g.load(tmp_path).network


def extremes(root, x):
    values = root.circuit.values(torch.tensor(x), root.circuit.last)
    return {i: values[root.circuit.steps[i].inputs[0]].aminmax(dim=0) for i in root.relaxations}


@pytest.mark.parametrize("name", BUILDERS)
def test_tightened_bounds_contain_sampled_runs(name, tmp_path):
    network, rng = BUILDERS[name](4).load(tmp_path).network, np.random.default_rng(4)
    centre = rng.uniform(-1, 1, network.inputs)
    root = root_over(network, centre - 0.5, centre + 0.5)
    seen = extremes(root, centre + rng.uniform(-2, 2, (500, network.inputs)).clip(-0.5, 0.5))
    for is_compiled in {False, suits_sparse(root)}:
        for i, part in tightened(root, is_compiled, rng).relaxations.items():
            assert (part.lower <= seen[i].min).all() and (seen[i].max <= part.upper).all()


@both_ways
@pytest.mark.parametrize("seed", range(3))
def test_trees_close_in_on_the_true_range_and_never_pass_it(is_compiled, seed, tmp_path):
    root = root_over(deep(tmp_path, seed, 2, 12), -np.ones(2), np.ones(2))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 301)] * 2), -1).reshape(-1, 2)
    seen, narrow = extremes(root, grid), tightened(root, is_compiled, np.random.default_rng(seed), 3000)

    def excess(relaxed):
        parts = relaxed.relaxations.items()
        return torch.cat([end for i, part in parts for end in (seen[i].min - part.lower, part.upper - seen[i].max)])

    assert (excess(narrow) >= 0).all() and (excess(narrow) <= excess(root)).all()
    assert excess(narrow).sum() < 0.7 * excess(root).sum()


@both_ways
def test_a_neuron_that_nothing_reads_gets_no_other_neurons_bound(is_compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(Circuit, "is_slow", lambda *_: True)
    g, rng = Graph([1, 4], 0), np.random.default_rng(0)
    hidden = g("Relu", g.dense(g("Relu", g.dense("x", 4, 12)), 12, 12))
    g("MatMul", hidden, [[-1.0], [0.0]] * 6)
    root = root_over(g.load(tmp_path).network, -np.ones(4), np.ones(4))
    assert root.circuit.unread
    seen = extremes(root, rng.uniform(-2, 2, (2000, 4)).clip(-1, 1))
    for i, part in tightened(root, is_compiled, rng).relaxations.items():
        assert (part.lower <= seen[i].min).all() and (seen[i].max <= part.upper).all()


def test_worths_on_a_network_solved_by_hand(tmp_path):
    # y = -relu(z1) + 0 relu(z2), with z = 1 - relu(x) in [-3, 1]. The chord's intercept is -l u / (u - l), which
    # changes by 1/16 with l and by 9/16 with u.
    g = Graph([1, 2])
    hidden = g("Relu", g("Add", g("MatMul", g("Relu", "x"), (-np.eye(2)).tolist()), [1.0, 1.0]))
    g("MatMul", hidden, [[-1.0], [0.0]])
    root = root_over(g.load(tmp_path).network, np.full(2, -4.0), np.full(2, 4.0))
    (worth,) = worths(root, torch.ones(1, 1), 1, torch.float32, unmetered).values()
    assert (worth / worth.sum()).numpy() == pytest.approx(np.array([[0.1, 0], [0.9, 0]]), abs=0.01) and worth.all()
