import numpy as np
import pytest
import torch
from batched_networks import BUILDERS, chain
from commands import read_rows
from engines import batched, obligation, run_rounds
from models import Graph
from properties import region
from scipy.optimize import Bounds, LinearConstraint, milp

from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search.batched import strategy
from vere_spec.search.batched.domains import Domains
from vere_spec.search.batched.splitting import NeuronSplitting
from vere_spec.spec.vnnlib import read_property


def outcome(model, bad, arithmetic="float", confirm=True, budget=None):
    return batched(model.network, obligation(bad, model if confirm else None, arithmetic, budget))


def exact_minimum(network, row, limit=20):
    """Of `row @ y` for a dense ReLU chain over [-1, 1], as a mixed-integer program in x, activations and flags."""
    *hidden, last = (network.weighted(i) for i in network.layers)
    neurons = sum(len(layer.bias) for layer in hidden)
    variables = np.eye(network.inputs + 2 * neurons)
    previous, start, constraints = variables[: network.inputs], network.inputs, []
    for layer in hidden:
        h, flags = (variables[start + shift :][: len(layer.bias)] for shift in (0, neurons))
        excess = h - layer.weight @ previous
        constraints += [
            LinearConstraint(excess, lb=layer.bias),
            LinearConstraint(excess + limit * flags, ub=layer.bias + limit),
            LinearConstraint(h - limit * flags, ub=0),
        ]
        previous, start = h, start + len(layer.bias)
    counts = [network.inputs, neurons, neurons]
    bounds = Bounds(np.repeat([-1, 0, 0], counts), np.repeat([1, limit, 1], counts))
    options = {"constraints": constraints, "integrality": np.repeat([0, 0, 1], counts), "options": {"mip_rel_gap": 0}}
    return milp(row @ last.weight @ previous, bounds=bounds, **options).fun + row @ last.bias


def searched_minimum(network, row):
    rng = np.random.default_rng(0)
    x = np.clip(rng.uniform(-2, 2, (1000, network.inputs)), -1, 1)
    for rate in np.geomspace(0.5, 1e-4, 100):
        values = network.trace(x)
        keep = np.argsort(values[-1] @ row)[: max(50, len(x) * 3 // 4)]
        x = np.clip(x - rate * np.sign(network.gradients(values, np.tile(row, (len(x), 1)))[0]), -1, 1)[keep]
    return (network(x) @ row).min()


def cube(model, *condition, **more):
    return region(-np.ones(model.network.inputs), np.ones(model.network.inputs), *condition, **more)


@pytest.mark.parametrize("inputs", [3, 30])
@pytest.mark.parametrize("seed", range(5))
def test_verdict_flips_at_the_exact_minimum(inputs, seed, tmp_path):
    model, row = chain("Relu", inputs=inputs)(seed).load(tmp_path), np.array([1.0, -1, 0])
    lowest = exact_minimum(model.network, row)
    assert outcome(model, cube(model, [row], [2e-5 - lowest]), "real").status == "proved"
    assert outcome(model, cube(model, [row], [1e-3 - lowest])).status == "proved"
    assert outcome(model, cube(model, [row], [-2e-5 - lowest]), "real").status == "violated"
    assert outcome(model, cube(model, [row], [-2e-5 - lowest]), "real", confirm=False).status != "proved"


@pytest.mark.parametrize("name", BUILDERS)
def test_every_operator_is_decided_on_both_sides(name, tmp_path):
    model, row = BUILDERS[name](7).load(tmp_path), np.array([1.0, 0, -0.5])
    lowest = searched_minimum(model.network, row)
    assert outcome(model, cube(model, [row], [0.01 - lowest])).status == "proved"
    assert outcome(model, cube(model, [row], [-0.001 - lowest])).status == "violated"
    assert outcome(model, cube(model, [row], [-0.001 - lowest]), confirm=False).status == "undecided"


def absolute_sum(inputs, folder):
    g = Graph([1, inputs])
    g("MatMul", g("Relu", g("MatMul", "x", np.kron(np.eye(inputs, 2), [1, -1]))), np.ones((4, 1)))
    return g.load(folder)


@pytest.mark.parametrize("inputs", [2, 30])
@pytest.mark.parametrize(("shift", "status"), [(0.01, "proved"), (-0.01, "violated")])
def test_input_constraints_and_conjunctions(inputs, shift, status, tmp_path):
    model, (a, b) = absolute_sum(inputs, tmp_path), np.eye(2, inputs)  # y = |a| + |b|
    half_space = cube(model, [[1]], [shift - 0.5], normals=[-a - b], limits=[-0.5])
    on_inputs = cube(model, [[1]], [shift], on_inputs=[b - a])
    band = cube(model, [[1], [-1]], [shift - 1, 1])
    either = cube(model, [[1], [-1]], [0.5, 2 + shift], clauses=[[0], [1]])
    assert [outcome(model, bad).status for bad in (half_space, on_inputs, band, either)] == [status] * 4


def test_a_margin_below_float_error_needs_real_arithmetic(tmp_path):
    model = absolute_sum(2, tmp_path)
    bad = cube(model, [[-1]], [2 + 1e-8])
    assert (outcome(model, bad).status, outcome(model, bad, "real").status) == ("rounding", "proved")


@pytest.mark.parametrize("name", ["relu", "sigmoid"])
def test_a_single_point(name, tmp_path):
    model, x = BUILDERS[name](0).load(tmp_path), np.full(4, 0.1)
    y = model.network(x[None])[0, 0]
    statuses = [outcome(model, region(x, x, [[1, 0, 0]], [shift - y])).status for shift in (1e-3, -1e-3)]
    assert statuses == ["proved", "violated"]


def test_overflow_is_never_proved(tmp_path):
    model = absolute_sum(2, tmp_path)
    bad = region([-3e38] * 2, [3e38] * 2, [[1]], [1e36])
    assert (outcome(model, bad).status, outcome(model, bad, "real").status) == ("overflow", "proved")


def softmax_of_inputs(folder):
    g = Graph([1, 3])
    g("Softmax", "x")
    return g.load(folder)


def test_probabilities_that_underflow_tie(tmp_path):
    model, bad = softmax_of_inputs(tmp_path), region([199, 49, -1], [201, 51, 1], [[0, 1, -1]], [0])
    assert outcome(model, bad).status == "violated"
    assert outcome(model, bad, confirm=False).status != "proved"
    assert outcome(model, bad, "real").status == "proved"


@pytest.mark.parametrize(
    ("lower", "upper", "rows", "clauses"),
    [
        ([1e-3, -50, -50], [50, 0, 0], [[1, -1, 0], [1, 0, -1]], [[0], [1]]),  # class 0 stays on top
        ([1e-3, -50, -50], [50, 0, 50], [[1, -1, 0], [0, -1, 1]], [[0, 1]]),  # class 1 is never on top
        ([1e-3, -1, -1], [1, 0, 1], [[1, -1, 0]], [[0]]),
    ],
)
def test_comparing_probabilities_is_as_tight_as_on_logits(lower, upper, rows, clauses, tmp_path):
    task = obligation(region(lower, upper, rows, [0] * len(rows), clauses))
    assert (batched(softmax_of_inputs(tmp_path).network, task).status, task.branches) == ("proved", 1)


def test_budget_threads_and_determinism(tmp_path):
    model, row = chain("Relu", inputs=30)(0).load(tmp_path), np.array([1.0, -1, 0])
    bad, threads, shares = cube(model, [row], [1e-3 - exact_minimum(model.network, row)]), torch.get_num_threads(), []
    assert outcome(model, bad, budget=Budget.of(0, threads + 1)).status == "timeout"
    assert torch.get_num_threads() == threads
    first, second = obligation(bad, budget=Budget.of(20, 1, lambda step, share: shares.append(share))), obligation(bad)
    assert batched(model.network, first) == batched(model.network, second) and first.branches == second.branches > 1
    assert torch.get_num_threads() == threads
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_refined_bounds_keep_a_deep_network_sound(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(strategy, "FIRST_SEARCH", 0)  # so that the first search gives way to a sweep
    monkeypatch.setattr(strategy, "GAIN", 0)  # and every circuit is condensed
    g = Graph([1, 30], seed)
    x = g("Relu", g.dense("x", 30, 6))
    for _ in range(3):
        x = g("Relu", g.dense(x, 6, 6))
    g.dense(x, 6, 1)
    model, steps = g.load(tmp_path), []
    lowest = exact_minimum(model.network, np.ones(1))
    budget = Budget.of(20, 1, lambda step, share: steps.append(step))
    assert outcome(model, cube(model, [[1]], [1e-3 - lowest]), budget=budget).status == "proved"
    assert "Tightening the neurons' bounds" in steps
    assert outcome(model, cube(model, [[1]], [-1e-4 - lowest]), "real").status == "violated"


@pytest.mark.parametrize("gain", [0, np.inf])
@pytest.mark.parametrize("seed", range(3))
def test_the_domains_that_are_taken_over_cover_every_violation(seed, gain, tmp_path, monkeypatch):
    """Every point of the region violates, so each must lie in an open domain after each tightening."""
    g = Graph([1, 30], seed)
    g.dense(g("Relu", g.dense(g("Relu", g.dense(g("Relu", g.dense("x", 30, 8)), 8, 8)), 8, 8)), 8, 1)
    model, with_bounds, sizes = g.load(tmp_path), NeuronSplitting.with_bounds, []
    x = np.random.default_rng(0).uniform(-0.3, 0.3, (200, 30))

    def checked(*call):
        search = with_bounds(*call)
        domains = Domains.joined(list(search._stack.drain(99)))
        search._stack.push(domains)
        values = search.circuit.values(torch.from_numpy(x), search.circuit.last)
        neurons = torch.cat([values[search.circuit.steps[i].inputs[0]] for i in search.circuit.activations], -1)
        assert ((domains.lower <= neurons + 1e-9) & (neurons - 1e-9 <= domains.upper)).all(-1).any(0).all()
        sizes.append(domains.size)
        if len(sizes) == 2:
            search._give_up("undecided", at_once=True)
        return search

    monkeypatch.setattr(NeuronSplitting, "with_bounds", checked)
    monkeypatch.setattr(NeuronSplitting, "_is_obstacle", lambda *_: False)
    monkeypatch.setattr(strategy, "_search_for_a_while", lambda search, work: run_rounds(search, 2))
    monkeypatch.setattr(strategy, "FIRST_SWEEP", 1e-3)
    monkeypatch.setattr(strategy, "ATTEMPTS", 2)
    monkeypatch.setattr(strategy, "GAIN", gain)
    assert outcome(model, region([-0.3] * 30, [0.3] * 30, [[1]], [-100]), "real", confirm=False).status != "proved"
    assert len(sizes) == 2 and min(sizes) > 1


def test_shared_cases(shared):
    """The prover alone, with its suspicious points replayed but not attacked."""
    rows = [row for row in read_rows(shared / "cases" / "expected.csv") if row["expected"] in ("holds", "violated")]
    found = {}
    for row in rows:
        model, regions = (
            Model.load(shared / "cases" / row["onnx"]),
            read_property(shared / "cases" / row["vnnlib"]).regions,
        )
        statuses = {outcome(model, part, budget=Budget(threads=1)).status for part in regions}
        found[row["vnnlib"]] = "holds" if statuses == {"proved"} else "violated" if "violated" in statuses else statuses
    assert found == {row["vnnlib"]: row["expected"] for row in rows}
