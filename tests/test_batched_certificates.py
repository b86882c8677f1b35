"""The auditor replays what the batched engine records, along each way that it has to a proof."""

from dataclasses import replace

import numpy as np
import pytest
from batched_networks import BUILDERS, chain
from engines import batched, obligation
from models import Graph
from properties import region
from test_branching import absolute_sum, cube, exact_minimum, searched_minimum

from vere_spec.audit.certificate import INTERVALS, PASS, SPLIT, Proof
from vere_spec.audit.model import read_model
from vere_spec.audit.replay import Replay
from vere_spec.bounds.batched import ledger
from vere_spec.bounds.batched.crown import crown, propagate
from vere_spec.errors import InputError
from vere_spec.search.batched import sparse_rounds, splitting, strategy
from vere_spec.search.batched.goal import Goal
from vere_spec.search.proof import Settings


def recorded(model, bad, arithmetic="float"):
    task = obligation(bad, arithmetic=arithmetic)
    task.settings = replace(task.settings, certify=True)
    proof = batched(model.network, task)
    assert proof.status == "proved"
    return proof.evidence.tables()


def failure(model, bad, tables, arithmetic="float"):
    on_outputs, on_inputs, offsets, clauses = bad.bad_case_on_box()
    stated = {"box": np.array([bad.lower, bad.upper]), "atoms": np.column_stack([on_inputs, on_outputs, offsets])}
    stated["clauses"] = np.array([np.isin(np.arange(len(offsets)), clause) for clause in clauses])
    return Replay(read_model(model.path), Proof(stated | tables), arithmetic).failure()


def audited(model, bad, arithmetic="float"):
    tables = recorded(model, bad, arithmetic)
    assert failure(model, bad, tables, arithmetic) is None
    return tables


def deep(inputs, seed, folder):
    g = Graph([1, inputs], seed)
    x = g("Relu", g.dense("x", inputs, 6))
    for _ in range(3):
        x = g("Relu", g.dense(x, 6, 6))
    g.dense(x, 6, 1)
    return g.load(folder)


@pytest.fixture(params=[0, np.inf], ids=["condensed", "whole"])
def gain(request, monkeypatch):
    monkeypatch.setattr(strategy, "GAIN", request.param)


@pytest.mark.parametrize("name", ["affine", "many inputs", "final relu", "convolution", "residual"])
def test_each_kind_of_network(name, gain, tmp_path):
    model, row = BUILDERS[name](7).load(tmp_path), np.array([1.0, 0, -0.5])
    lowest = searched_minimum(model.network, row)
    tables = audited(model, cube(model, [row, row, row], np.array([0.01, 0.5, 50]) - lowest, [[0], [1], [2]]))
    violated = cube(model, [row, row, row], np.array([-0.001, 0.5, 50]) - lowest, [[0], [1], [2]])
    assert "not refuted" in failure(model, violated, tables)


@pytest.mark.parametrize("arithmetic", ["float", "real"])
@pytest.mark.parametrize("seed", range(2))
def test_a_margin_that_takes_linear_programs(seed, arithmetic, gain, tmp_path):
    model, row = chain("Relu", inputs=30)(seed).load(tmp_path), np.array([1.0, -1, 0])
    margin = 1e-6 if arithmetic == "real" else 2e-4
    tables = audited(model, cube(model, [row], [margin - exact_minimum(model.network, row)]), arithmetic)
    assert (tables["splits"][:, 0] >= 30).all()


@pytest.mark.parametrize("seed", range(2))
def test_split_inputs(seed, gain, tmp_path, monkeypatch):
    monkeypatch.setattr(strategy, "HEAD_START", np.inf)
    model = deep(4, seed, tmp_path)
    tables = audited(model, cube(model, [[1]], [1e-3 - exact_minimum(model.network, np.ones(1))]))
    node, kind = tables["steps"][:, :2].T
    assert (tables["splits"][:, 0] < 4).any() and np.isin(kind[node > 0], [INTERVALS, PASS]).any()


@pytest.mark.parametrize("inputs", [2, 30])
def test_input_constraints_and_conjunctions(inputs, tmp_path):
    model, (a, b) = absolute_sum(inputs, tmp_path), np.eye(2, inputs)  # y = |a| + |b|
    audited(model, cube(model, [[1]], [-0.49], normals=[-a - b], limits=[-0.5]))
    audited(model, cube(model, [[1]], [0.01], on_inputs=[b - a]))
    audited(model, cube(model, [[1], [-1]], [-0.99, 1]))


def test_a_proof_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FIRST_PRUNING", 0)
    monkeypatch.setattr(ledger, "MOST_BYTES", 100)
    model = deep(30, 0, tmp_path)
    with pytest.raises(InputError, match="too large for a certificate"):
        recorded(model, cube(model, [[1]], [0.1 - exact_minimum(model.network, np.ones(1))]))


@pytest.mark.parametrize("large", [0, np.inf], ids=["compiled", "torch"])
@pytest.mark.parametrize("seed", range(2))
def test_tightened_bounds(seed, large, gain, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "LARGE_CIRCUIT", large)
    monkeypatch.setattr(strategy, "FIRST_SWEEP", 0)
    monkeypatch.setattr(ledger, "FIRST_PRUNING", 0)
    model = deep(30, seed, tmp_path)
    tables = audited(model, cube(model, [[1]], [1e-3 - exact_minimum(model.network, np.ones(1))]))
    node, kind = tables["steps"][:, :2].T
    assert (kind[node == 0] == SPLIT).any()


@pytest.mark.parametrize("arithmetic", ["float", "real"])
@pytest.mark.parametrize("seed", range(2))
def test_the_compiled_rounds_and_their_narrowing(seed, arithmetic, gain, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "LARGE_CIRCUIT", 0)
    monkeypatch.setattr(sparse_rounds, "FAR", 0)
    model = deep(30, seed, tmp_path)
    tables = audited(model, cube(model, [[1]], [1e-3 - exact_minimum(model.network, np.ones(1))]), arithmetic)
    has_atom = np.repeat(tables["passes"][:, 0], tables["passes"][:, 3])[tables["entries"] > 30 + 4 * 6]
    assert (has_atom >= 0).any()


def test_the_least_margin_that_is_proved_covers_the_auditors_rounding(tmp_path):
    """At one point, nothing but the rounding errors of long sums takes from the margin."""
    g = Graph([1, 200])
    g.dense(g("Relu", g.dense("x", 200, 200)), 200, 1)
    model, x = g.load(tmp_path), np.random.default_rng(0).normal(size=200).astype(np.float32).astype(float)
    y, margins = model.network(x[None])[0, 0], np.geomspace(1e-4, 0.1, 70)
    bad = region(x, x, np.ones((len(margins), 1)), margins - y, np.arange(len(margins))[:, None].tolist())
    goal = Goal.of(model.network, bad, Settings(certify=True), crown)
    goal = goal.counted(propagate(goal.circuit, {0: goal.box}, None).relaxed)
    unproved = len(goal.clauses.screened(propagate(goal.circuit, {0: goal.box}, crown), crown).open)
    assert 0 < unproved < len(margins)
    audited(model, region(x, x, [[1]], [margins[unproved] - y]))
