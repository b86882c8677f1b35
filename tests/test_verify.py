import json
import subprocess
import sys

import numpy as np
import pytest
from commands import command, read_rows
from models import Graph, run, save_dense
from properties import write_property

import vere_spec
from vere_spec.network.model import Model
from vere_spec.spec.vnnlib import read_property


def test_every_hand_solved_case_gets_its_answer(shared):
    answers, folder = {0: "holds", 1: "violated", 2: "error", 3: "unknown"}, shared / "cases"
    cases = read_rows(folder / "expected.csv")
    assert cases
    for case in cases:
        done = command("verify", folder / case["onnx"], folder / case["vnnlib"], "--json")
        assert answers.get(done.exit_code) in case["expected"].split("|"), (case, done.output)
        assert json.loads(done.stdout)["exit_code"] == done.exit_code and "Traceback" not in done.output


@pytest.mark.parametrize(("benchmark", "step"), [("test", 1), ("acasxu", 1), ("rl_benchmarks", 4)])
def test_competition_instances_get_the_expected_verdict(benchmark, step, shared):
    folder = shared / "benchmarks" / benchmark
    instances = read_rows(folder / "expected.csv")[::step]
    verdicts = [vere_spec.verify(folder / row["onnx"], folder / row["vnnlib"]).verdict for row in instances]
    assert verdicts == [{"sat": "violated", "unsat": "holds"}[row["verdict"]] for row in instances]


def test_the_prover_alone_never_proves_a_violated_instance(shared):
    folder = shared / "benchmarks" / "acasxu"
    violated = [row for row in read_rows(folder / "expected.csv") if row["verdict"] == "sat"]
    results = [
        vere_spec.verify(folder / row["onnx"], folder / row["vnnlib"], attack=False, timeout=3) for row in violated
    ]
    assert len(results) == 47 and "holds" not in {result.verdict for result in results}


@pytest.mark.parametrize(("network", "number"), [("1_9", 7), ("5_3", 2)])
def test_rare_violations_are_collected_by_the_thousand(network, number, shared, tmp_path):
    folder = shared / "benchmarks" / "acasxu"
    model, prop = folder / f"onnx/ACASXU_run2a_{network}_batch_2000.onnx", folder / f"vnnlib/prop_{number}.vnnlib"
    result = vere_spec.falsify(model, prop, tmp_path / "bad.npz", count=3000)
    x = np.load(result.output)["x"]
    assert result.found == len(np.unique(x, axis=0)) == 3000
    assert (read_property(prop).margin(x, Model.load(model).runtime.replay(x)) <= 0).all()


@pytest.fixture
def total(tmp_path):
    """y = x_0 + x_1"""
    return save_dense(tmp_path / "sum.onnx", [(np.ones((1, 2)), np.zeros(1))])


def test_counterexamples_fill_a_corner_that_sampling_misses(total, tmp_path):
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 1, "(>= Y_0 1.998)")
    x = np.load(vere_spec.falsify(total, prop, tmp_path / "bad.npz", count=2000).output)["x"]
    assert len(x) == 2000 and (run(total, x) >= 1.998).all()
    # Uniform on the triangle: the mean lies a third of the way along each side.
    assert (1 - x).mean(axis=0) == pytest.approx([0.002 / 3] * 2, rel=0.2)


def test_falsify_says_when_it_found_fewer(total, tmp_path):
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 1, "(>= Y_0 2)")
    result = vere_spec.falsify(total, prop, tmp_path / "bad.npz", count=100)
    assert 1 <= result.found < 100 and "found only" in result.message


def test_falsify_writes_nothing_for_a_property_that_holds(total, tmp_path):
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 1, "(>= Y_0 3)")
    result = vere_spec.falsify(total, prop, tmp_path / "bad.npz")
    assert (result.verdict, result.exit_code, result.output) == ("holds", 0, None)
    assert not (tmp_path / "bad.npz").exists()


def test_a_margin_inside_the_rounding_error_is_unknown_unless_arithmetic_is_real(total, tmp_path):
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 1, "(>= Y_0 2.00000001)")
    result = vere_spec.verify(total, prop)
    assert (result.verdict, result.exit_code) == ("unknown", 3)
    assert "--arithmetic real" in result.properties[0].reason
    assert vere_spec.verify(total, prop, arithmetic="real").verdict == "holds"


def test_a_small_dense_network_needs_no_heavy_library(total, tmp_path):
    prop = write_property(tmp_path / "p.vnnlib", [0, 0], [1, 1], 1, "(>= Y_0 3)")
    assert vere_spec.verify(total, prop).verdict == "holds"  # fills the cache
    program = "import sys, vere_spec; vere_spec.verify(*sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program, total, prop], capture_output=True, text=True, check=True)
    assert "llvmlite" in loaded.stdout.split()
    assert not {"torch", "numba", "scipy", "matplotlib", "dask"} & set(loaded.stdout.split())


def test_a_skip_connection_that_joins_two_widths_is_decided(tmp_path):
    g = Graph([1, 2])
    hidden = g("Relu", g.dense("x", 2, 5))
    g.dense(g("Concat", g.dense(hidden, 5, 3), hidden, axis=1), 8, 1)
    model = g.load(tmp_path)
    highest = model(np.mgrid[-1:1:201j, -1:1:201j].reshape(2, -1).T).max()
    for step, verdict in ((0.05, "holds"), (-0.05, "violated")):
        prop = write_property(tmp_path / "p.vnnlib", [-1, -1], [1, 1], 1, f"(>= Y_0 {highest + step})")
        assert vere_spec.verify(model.path, prop, attack=False).verdict == verdict
