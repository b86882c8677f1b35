"""Repairs of business rules, judged by what they do to rows that they never saw."""

import json
import subprocess
import sys

import numpy as np
import pytest
from models import run, save_dense, save_graph
from properties import write_property

import vere_spec


def repaired(shared, tmp_path, name, rule, table, decision, rows=None, **options):
    """The result and, if a model was written, the outside judge's word on it."""
    home, output = shared / "tabular", tmp_path / "out.onnx"
    model, prop = home / "models" / f"{name}.onnx", home / "rules" / f"{name}_{rule}.vnnlib"
    if rows:
        options["data"] = tmp_path / "rows.csv"
        options["data"].write_text(
            "\n".join((home / "data" / f"{table}.train.csv").read_text().splitlines()[: rows + 1])
        )
    result = vere_spec.repair(model, prop, output=output, timeout=120, **options)
    assert output.exists() == (result.exit_code == 0)
    if result.exit_code:
        return result, None
    judge = [shared / "tools" / "real_damage.py", model, output, prop, home / "data" / f"{table}.test.csv", decision]
    return result, json.loads(subprocess.run([sys.executable, "-B", *judge], capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    "task",
    [
        ("alarm", 1, "alarm", "argmax"),
        ("credit", 1, "credit", "sign"),
        ("reactor", 2, "reactor", "none"),
        ("AC-1", 1, "adult", "sign", 10_000),
        ("GC-2", 0, "german", "sign", 850),
        ("diabetes", 2, "diabetes", "none", 265),
    ],
    ids=str,
)
def test_the_model_is_still_its_owners(shared, tmp_path, task):
    result, damage = repaired(shared, tmp_path, *task)
    assert result.status == "repaired", result.message
    assert damage.get("worst_class", 100) > 90 and not damage["harmed"]


@pytest.mark.parametrize("method", ["auto", "vere", "lp"])
@pytest.mark.parametrize(
    ("task", "advice"),
    [(("GC-2", 0, "german", "sign"), "--data"), (("alarm", 1, "alarm", "argmax", 6), "At least 50")],
    ids=["raw units", "six rows"],
)
def test_without_evidence_nothing_is_written(shared, tmp_path, task, advice, method):
    result, _ = repaired(shared, tmp_path, *task, method=method)
    assert (result.status, result.exit_code) == ("failed", 1) and advice in result.message


def test_a_harmful_repair_is_refused(shared, tmp_path):
    task = "credit", 2, "credit", "sign", 3600
    assert "changes too much" in repaired(shared, tmp_path, *task, method="lp", norm="l1")[0].message
    assert repaired(shared, tmp_path, *task, method="lp", norm="l1", min_agreement=0)[1]["harmed"]


@pytest.mark.parametrize(("depth", "last", "scaled"), [(2, None, False), (4, None, True), (2, "Sigmoid", False)])
def test_a_local_correction_leaves_the_class_alone_just_beyond_the_region(depth, last, scaled, tmp_path):
    """The model says yes where x0 > 0. The rule forbids that for x1 >= 1.5, and the rows go on right up to there."""
    rng = np.random.default_rng(0)
    first = np.vstack([[1, 0], [-1, 0], 1e-3 * rng.normal(size=(10, 2))])
    layers = [
        (first, np.zeros(12)),
        *[(np.eye(12), np.zeros(12))] * (depth - 1),
        (np.eye(12)[:1] - np.eye(12)[1:2], [0]),
    ]
    model = save_dense(tmp_path / "m.onnx", layers, last=last)
    if scaled:
        steps = [step for layer in layers for step in (("Gemm", layer, {"transB": 1}), ("Relu", [], {}))][:-1]
        model = save_graph(model, [("Sub", [[0, 7]], {}), ("Div", [[3, 0.1]], {}), *steps], [2])
    half = 0.5 if last else 0
    prop = write_property(tmp_path / "p.vnnlib", [-4, 1.5], [4, 4], 1, f"(>= Y_0 {half})")
    np.save(tmp_path / "rows.npy", rng.normal([0, 1.5], size=(4000, 2)))
    result = vere_spec.repair(model, prop, data=tmp_path / "rows.npy", decision="sign")
    assert result.status == "repaired", result.message
    x0 = rng.uniform(-3, 3, 500)
    beyond, inside = (run(result.output, np.column_stack([x0, np.full(500, x1)]))[:, 0] for x1 in (1.45, 1.5))
    assert ((beyond > half) == (x0 > 0)).mean() > 0.99 and (inside < half).all()
