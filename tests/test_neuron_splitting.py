"""The compiled engine's neuron splitting, by itself and beside the other searches."""

import csv
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from campaign import milp
from campaign.formulas import Atom, Formula
from engines import neurons, neurons_after_lemmas, obligation, with_lemmas
from models import random_layers, save_dense
from properties import at_most, region

from vere_spec.bounds.compiled import searcher
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search import compiled, engines
from vere_spec.search.compiled import CompiledNeuronSplitting, NeuronMarginSearch

INPUTS = 10
CUBE = -np.ones(INPUTS), np.ones(INPUTS)


@pytest.fixture
def dense(tmp_path):
    def make(seed, *sizes):
        layers = random_layers(np.random.default_rng(seed), *sizes)
        return Model.load(save_dense(tmp_path / f"{seed}.onnx", layers))

    return make


def lowest_output(model):
    return model(np.random.default_rng(0).choice([-1.0, 1.0], (4000, INPUTS))).min()


@pytest.mark.parametrize("search", [neurons, neurons_after_lemmas])
@pytest.mark.parametrize("seed", range(2))
def test_the_verdict_turns_at_the_optimum_of_clauses_with_input_terms_and_constraints(search, seed, dense):
    model, rng = dense(seed, INPUTS, 7, 6, 3), np.random.default_rng(seed)
    rows, on_inputs, normal = rng.normal(size=(3, 3)), rng.normal(size=(3, INPUTS)) / 20, rng.normal(size=INPUTS)
    atoms = [Atom(row, terms, Fraction(0)) for row, terms in zip(rows, on_inputs, strict=True)]
    formula = Formula([CUBE], [Atom(np.zeros(3), normal, Fraction(1))], [atoms[:2], atoms[1:]])
    least = milp.least_margin(model.network, formula)[0]
    for gap, expected in ((1e-3, "proved"), (-1e-3, "rounding")):
        bad = region(*CUBE, rows, np.full(3, gap - least), [[0, 1], [1, 2]], on_inputs, [normal], [-1])
        assert search(model.network, obligation(bad)).status == expected


@pytest.mark.parametrize("seed", range(3))
def test_whole_inputs_and_one_hot_groups_are_exact(seed, dense):
    model, group = dense(seed, 7, 12, 12, 1), np.repeat([1.0, 0.0], [4, 3])
    x = np.array([np.append(flags, rest) for flags in np.eye(4) for rest in product(range(-2, 3), repeat=3)])
    for gap, expected in ((1e-3, "proved"), (-1e-3, "violated")):
        box = x.min(axis=0), x.max(axis=0)
        bad = region(*box, [[1]], [gap - model(x).min()], normals=[group, -group], limits=[1, -1])
        proof = neurons(model.network, obligation(replace(bad, whole=np.arange(7)), model))
        assert proof.status == expected and (not proof.witness or (x == proof.witness.x).all(axis=1).any())


def test_lemmas_reach_the_true_ranges_of_a_deep_layer(tmp_path):
    layers = random_layers(np.random.default_rng(0), 2, 12, 12, 12, 1)
    model = Model.load(save_dense(tmp_path / "m.onnx", layers))
    search = CompiledNeuronSplitting(model.network, obligation(at_most([1], 0, [-3, -3], [3, 3])))
    values = np.array(list(product(np.linspace(-3, 3, 301), repeat=2)))
    for weight, bias in layers[:3]:
        before, values = values @ weight.T + bias, np.maximum(values @ weight.T + bias, 0)
    problem = search._pool.problem
    third = slice(problem.start[3], problem.start[3] + 12)
    lower, upper = with_lemmas(search, 1.0)._bounds[:, third]
    assert (lower <= before.min(axis=0)).all() and (before.max(axis=0) <= upper).all()
    tightened = (problem.importance[third] > 0) & (lower < 0) & (upper > 0)
    assert tightened.any() and (upper - lower < 1.05 * np.ptp(before, axis=0))[tightened].all()


def test_a_proof_with_lemmas_takes_the_same_course_on_any_number_of_threads(dense, monkeypatch):
    monkeypatch.setattr(compiled, "FIRST_REVIEW", 1e-3)
    model, courses = dense(0, INPUTS, 20, 20, 20, 1), set()
    bad = at_most([1], 1.5 * lowest_output(model) - 0.5 * model(np.zeros((1, INPUTS))).item(), *CUBE)
    for threads in (1, 3):
        search = CompiledNeuronSplitting(model.network, obligation(bad, budget=Budget.of(60, threads)))
        assert search.run().status == "proved" and np.isfinite(search._bounds).any()
        courses.add((search.obligation.branches, search._bounds.tobytes()))
    assert len(courses) == 1


def test_a_margin_search_finds_many_weak_points(dense):
    model = dense(0, INPUTS, 24, 12, 1)
    least = lowest_output(model)
    margin = (model(np.zeros((1, INPUTS))).item() - least) / 2
    search = NeuronMarginSearch(model.network, obligation(at_most([1], least + margin, *CUBE)), margin)
    assert search.run().status == "rounding" and search.proved_region is None and search.share < 1
    x = np.unique(search.inputs(search.failed.points), axis=0)
    assert len(x) > 20 and (model(x) <= least + 2 * margin + 1e-4).all()


def test_too_many_unstable_neurons_are_left_to_the_other_searches(dense, monkeypatch):
    monkeypatch.setattr(searcher, "MOST_COLUMNS", 16)
    model = dense(1, INPUTS, 12, 1)
    bad = at_most([1], lowest_output(model) - 1, *CUBE)
    proof = neurons(model.network, obligation(bad))
    assert (proof.status, proof.is_final) == ("undecided", False)
    assert engines.prove(model.network, obligation(bad)).status == "proved"


def test_tabular_networks_are_decided_without_torch(shared):
    folder = shared / "tabular" / "proofs"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    program = (
        "import sys, vere_spec\n"
        "for files in zip(sys.argv[1::2], sys.argv[2::2]): print(vere_spec.verify(*files, timeout=60).verdict)\n"
        "print('torch' in sys.modules)"
    )
    files = [folder / row[kind] for row in rows for kind in ("onnx", "vnnlib")]
    done = subprocess.run([sys.executable, "-c", program, *files], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [*(row["expected"] for row in rows), "False"]
