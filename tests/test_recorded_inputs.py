"""The auditor replays what the compiled engine records as it splits inputs."""

from dataclasses import replace

import numpy as np
import pytest
from engines import obligation, run_rounds
from models import Graph
from properties import region
from test_batched_certificates import failure

from vere_spec.bounds.compiled import log, problem
from vere_spec.search.compiled import CompiledSplitting


def bad_case(folder, seed, dtype=np.float32, last=False):
    """With a fixed input, an input constraint, and two clauses that come near to being true."""
    g, x = Graph([1, 3], seed, dtype), "x"
    for inputs in (3, 12, 12):
        x = g("Relu", g.dense(g.dense(x, inputs, 5), 5, 12))
    y = g.dense(x, 12, 2)
    if last:
        g("Relu", g("Add", y, 0.5))
    model = g.load(folder)
    x = np.stack(np.meshgrid(np.linspace(-3, 3, 301), 0.5, np.linspace(-3, 3, 301)), -1).reshape(-1, 3)
    rows = np.array([[1, 0], [1, -1], [0, -1]])
    values = model.network(x[x[:, 0] + x[:, 2] <= 1.01]) @ rows.T
    offsets = 0.01 - np.array([*[values[:, :2].max(axis=1).min()] * 2, values[:, 2].min()])
    return model, region([-3, 0.5, -3], [3, 0.5, 3], rows, offsets, [[0, 1], [2]], normals=[[1, 0, 1]], limits=[1])


def recording(model, bad, arithmetic="float"):
    task = obligation(bad, arithmetic=arithmetic)
    task.settings = replace(task.settings, certify=True)
    return CompiledSplitting(model.network, task)


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize(
    ("seed", "dtype", "last", "arithmetic"),
    [(0, np.float32, False, "float"), (1, np.float64, False, "float"), (2, np.float32, True, "real")],
)
def test_it_takes_the_usual_course_and_every_pass_is_replayed(
    seed, dtype, last, arithmetic, folds, tmp_path, monkeypatch
):
    monkeypatch.setattr(problem, "FOLD_PRICE", 0 if folds else 1e6)
    model, bad = bad_case(tmp_path, seed, dtype, last)
    search, plain = (
        recording(model, bad, arithmetic),
        CompiledSplitting(model.network, obligation(bad, None, arithmetic)),
    )
    tables = search.run().evidence.tables()
    assert plain.run().evidence is None and plain.obligation.branches == search.obligation.branches > 2
    assert failure(model, bad, tables, arithmetic) is None
    assert failure(model, bad, tables | {"values": 0 * tables["values"]}, arithmetic)


def test_a_log_that_runs_over_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log.Log.__init__, "__defaults__", (0,))
    monkeypatch.setattr(log.Log, "clear", lambda self, clear=log.Log.clear: rooms.add(self.room) or clear(self))
    rooms, (model, bad) = set(), bad_case(tmp_path, 0)
    assert failure(model, bad, recording(model, bad).run().evidence.tables()) is None
    assert len(rooms) > 1


def test_boxes_that_python_halves_are_recorded(tmp_path):
    model, bad = bad_case(tmp_path, 0)
    search = recording(model, bad)
    search.margin = np.inf  # the kernel hands back every box that it would split
    run_rounds(search, 3)
    search.margin = 0.0
    assert search._stuck and failure(model, bad, search.run().evidence.tables()) is None
