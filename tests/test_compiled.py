"""The compiled prover's cache, and stopping it."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from properties import at_most

from vere_spec import watchdog
from vere_spec.bounds.compiled import native
from vere_spec.bounds.compiled.chain import build_chain
from vere_spec.bounds.compiled.problem import Problem
from vere_spec.bounds.compiled.searcher import Searcher
from vere_spec.bounds.compiled.state import UNVISITED
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.network.nnet import dense_model
from vere_spec.network.rounding import Rounding
from vere_spec.network.storage import Stored

BOX = np.array([-1.0]), np.array([1.0])


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    """That |x| <= -1 never happens on [-1, 1]."""
    proto = dense_model([(np.array([[1], [-1]]), np.zeros(2)), (np.ones((1, 2)), np.zeros(1))])
    network = Model.of(Stored(tmp_path_factory.getbasetemp(), proto)).network
    return Problem(build_chain(network, at_most([1], -1, [-1], [1]), Rounding.of(network, "float")))


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and the compiles that follow. Each gives the code of the usual cache, which is much quicker."""
    found, read = [], native._read_cached
    native.load_search(Budget())
    monkeypatch.setattr(native, "_read_cached", lambda path: found.append(read(path)) or found[-1])
    native._link(Budget(), ["inputs"])
    code, calls = found[0], []
    if code is None:
        pytest.skip("the usual cache cannot be written")
    monkeypatch.setattr(native, "_object_file", lambda _: calls.append(1) or code)
    monkeypatch.setenv("VERE_SPEC_CACHE", str(tmp_path / "cache"))
    return calls


def first_run_proves(problem, steps=None):
    budget = Budget(progress=lambda step, _: steps is None or steps.append(step))
    search, _engine = native._link(budget, ["inputs"])["inputs"]
    result = Searcher(search, problem, np.zeros(1, np.int64)).run(*BOX, None, 8, 0.0)
    return result.visited > 0 and not len(result.returned)


def test_the_compile_is_announced_and_cached(problem, compiles):
    steps = []
    assert first_run_proves(problem, steps) and first_run_proves(problem, steps)
    assert len(compiles) == len(steps) == 1 and "first run" in steps[0]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:99] + data[100:]])
def test_a_damaged_cache_is_rebuilt(damage, problem, compiles):
    first_run_proves(problem)
    [path] = native.cache_folder().iterdir()
    good = path.read_bytes()
    path.write_bytes(damage(good))
    assert first_run_proves(problem) and len(compiles) == 2 and path.read_bytes() == good


def test_an_unwritable_cache_only_costs_time(problem, compiles):
    native.cache_folder().write_text("a file in the folder's place")
    assert first_run_proves(problem) and first_run_proves(problem) and len(compiles) == 2


def test_two_first_runs_at_once_leave_one_whole_file(problem, compiles, monkeypatch):
    both, compile_search = Barrier(2, timeout=60), native._object_file
    monkeypatch.setattr(native, "_object_file", lambda kind: (both.wait(), compile_search(kind))[1])
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(first_run_proves, [problem] * 2))
    [content] = (path.read_bytes() for path in native.cache_folder().iterdir())
    assert len(compiles) == 2 and content[:32] == hashlib.sha256(content[32:]).digest()


def test_a_compile_counts_towards_no_limit(problem, compiles, monkeypatch):
    now, compile_search = [time.monotonic()], native._object_file
    monkeypatch.setattr(watchdog, "_state", watchdog._State())
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(native, "_object_file", lambda kind: now.insert(0, now[0] + 100) or compile_search(kind))
    budget = Budget.of(5)
    assert first_run_proves(problem) and len(compiles) == 1
    assert budget.seconds_left == pytest.approx(5)


def test_a_stopped_search_hands_its_box_back(problem):
    searcher = Searcher(native.load_search(Budget()), problem, np.ones(1, np.int64))
    [row] = searcher.run(*BOX, None, 8, 0.0).returned.rows
    assert row[0] == UNVISITED and row[-2:].tolist() == [-1, 1]
