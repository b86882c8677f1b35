"""What a repair tells its user: where the rule contradicts the data, its best candidate, and the ways on."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import command
from models import Graph, save_dense, save_points, save_toy
from properties import write_property, write_threshold

import vere_spec
from vere_spec.budget import Budget
from vere_spec.cli import progress
from vere_spec.errors import InputError
from vere_spec.repairer.examiner import Examiner

pytestmark = pytest.mark.usefixtures("in_tmp_path")

X = np.random.default_rng(0).uniform(-1, 1, (400, 2)).round(1)
INSIDE = X[:, 0] > 0.5
SCORES = np.column_stack([X, -X.sum(axis=1)])
TO_SCORES = [([[1, 0], [0, 1], [-1, -1]], [0, 0, 0])]


def write_rule(outputs, bad):
    return write_property(Path("rule.vnnlib"), [-1, -1], [1, 1], outputs, bad, "(assert (> X_0 0.5))")


@pytest.mark.parametrize(
    ("layers", "head", "labels", "bad", "is_forbidden"),
    [
        (TO_SCORES, None, SCORES.argmax(1), "(and (>= Y_1 Y_0) (>= Y_1 Y_2))", SCORES.argmax(1) == 1),
        (TO_SCORES, None, SCORES.argmin(1), "(or (<= Y_0 Y_2) (<= Y_1 Y_2))", SCORES.argmin(1) != 2),
        (TO_SCORES, None, SCORES.argmax(1), "(or (>= Y_1 -30) (>= (- Y_0 Y_2) 0.1))", False),
        (TO_SCORES, "Softmax", SCORES.argmax(1), "(>= Y_1 0.3)", SCORES.argmax(1) == 1),
        (TO_SCORES, "Softmax", SCORES.argmax(1), "(>= Y_1 0.4)", False),
        ([([[0, 1]], [0])], None, 1 * (X[:, 1] > 0), "(>= Y_0 0)", X[:, 1] > 0),
        ([([[0, 4]], [0])], "Sigmoid", 1 * (X[:, 1] > 0), "(<= Y_0 0.6)", X[:, 1] <= 0),
        ([([[0, 1]], [0])], None, X[:, 1], "(> Y_0 0.3)", X[:, 1] > 0.3),
        (TO_SCORES, None, SCORES, "(>= Y_1 (+ X_0 0.05))", X[:, 1] > X[:, 0]),
    ],
)
def test_the_rows_whose_labels_a_rule_forbids_are_counted(layers, head, labels, bad, is_forbidden):
    model, data = save_dense("model.onnx", layers, last=head), save_points("rows.npz", X, labels)
    options = {"data": data, "method": "guard", "rewrite_region": True}
    (rows,) = vere_spec.repair(model, write_rule(len(layers[0][1]), bad), **options).rows_in_regions
    assert (rows.rows, rows.inside, rows.forbidden) == (400, INSIDE.sum(), (INSIDE & is_forbidden).sum())
    assert bool(rows.message) == bool(rows.forbidden)


@pytest.mark.parametrize(("limit", "code"), [(100, 0), (0, 1)])
def test_a_contradiction_with_the_data_is_shown_on_success_and_on_refusal(limit, code):
    files = save_dense("model.onnx", TO_SCORES), write_rule(3, "(and (>= Y_1 Y_0) (>= Y_1 Y_2))")
    data = save_points("rows.npz", X, SCORES.argmax(axis=1))
    words = "repair", *files, "--data", data, "--min-agreement", 0, "--max-accuracy-loss", limit
    forbidden = (INSIDE & (SCORES.argmax(axis=1) == 1)).sum()
    said = f"{INSIDE.sum()} of its 400 rows lie in the region, and the label of {forbidden} of those is forbidden"
    done = command(*words, "--report", "page.html")
    assert done.exit_code == code and said in done.stdout and said in Path("page.html").read_text()
    assert "--method guard" not in done.stdout
    assert json.loads(command(*words, "--json").stdout)["rows_in_regions"][0]["forbidden"] == forbidden
    with pytest.raises(InputError, match=r"wrong way round.* rows\.npz contradicts rule\.vnnlib"):
        vere_spec.repair(files[0], write_rule(3, "(>= Y_0 Y_2)"), data=data)


def test_a_few_forbidden_labels_do_not_hide_the_guard():
    x = np.vstack([X[X[:, 1] < 0.9], [[0.9, 0.9]]])
    model, data = save_dense("model.onnx", [([[0, 1]], [0.05])]), save_points("rows.npz", x, 1 * (x[:, 1] >= 0))
    corner = write_property(Path("rule.vnnlib"), [-1, 0.88], [1, 1], 1, "(>= Y_0 0)")
    refused = vere_spec.repair(model, corner, data=data, rewrite_region=True)
    assert "loss of accuracy" in refused.message and "--method guard" in refused.message
    assert refused.rows_in_regions[0].forbidden == 1
    assert vere_spec.repair(model, corner, data=data, rewrite_region=True, method="guard").status == "repaired"


def test_refusals_name_the_guard():
    model, rule = save_toy("toy.onnx"), write_threshold(Path("rule.vnnlib"), 0.5)
    refused = vere_spec.repair(model, rule, data=save_points("rows.npz", X[:3]))
    assert refused.status == "failed" and refused.message.count("--method guard") == 1
    assert refused.rows_in_regions[0].forbidden is None
    g = Graph([1, 2])
    g("Hardmax", "x")
    with pytest.raises(InputError, match="--method guard"):
        vere_spec.repair(g.save("other.onnx"), rule)
    assert vere_spec.repair("other.onnx", rule, method="guard").verdict == "holds"


def test_a_repair_that_runs_out_of_time_says_what_its_best_was(monkeypatch):
    shares, steps = [0.25, 0.75, 0.5], []

    def prove(self, repaired, properties, goal, *_):
        self.shares = {goal.targets[0].region: shares.pop(0)}
        return {}, goal

    monkeypatch.setattr(Examiner, "prove", prove)
    monkeypatch.setattr(Budget, "spent", property(lambda _: not shares))
    files = save_dense("model.onnx", TO_SCORES), write_rule(3, "(>= Y_1 0.99)")
    options = {
        "data": save_points("rows.npz", X, SCORES.argmax(axis=1)),
        "progress": lambda step, _: steps.append(step),
    }
    result = vere_spec.repair(*files, **options)
    assert result.status == "timeout" and result.best.proved == 75 and 95 < result.best.agreement <= 100
    assert f"The best candidate, from round {result.best.round}: 75% proved, " in result.message
    assert steps[-1].startswith(f"Round {result.rounds}: ") and f"best so far: {result.best}" in steps[-1]


def test_a_log_gets_the_best_result_on_the_same_line(capsys):
    budget = Budget(progress=(display := progress.ProgressLine(None, redraws=False)))
    budget.set_best("50% proved")
    budget.report("Training", stage="Round 2")
    display.draw()
    (printed,) = capsys.readouterr().err.splitlines()
    assert printed.startswith("Round 2: training  (") and printed.endswith("so far)  Best so far: 50% proved")
