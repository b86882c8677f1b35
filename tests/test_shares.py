"""The proved shares of a fairness rule's domain, against onnxruntime on every point of small grids."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from commands import command
from models import random_layers, save_dense

import vere_spec
from vere_spec import InputError
from vere_spec.api.inputs import load
from vere_spec.bounds.compiled.cells import GROUP
from vere_spec.budget import Budget
from vere_spec.search.shares import counter
from vere_spec.search.shares.census import Census
from vere_spec.search.shares.counter import Cell
from vere_spec.search.shares.domain import Domain
from vere_spec.search.shares.outcomes import Outcomes

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RANGES = {"a": (0, 6), "b": (-2, 2), "c": (1, 4), "d": (0, 2), "e": (3, 8), "f": (0, 3), "sex": (0, 1), "age": (0, 8)}
FLAGS = ("red", "green", "blue")
NAMES = (*RANGES, *FLAGS)
VALUES = [np.arange(low, high + 1) for low, high in RANGES.values()]
GRID = np.array([[*point, *flags] for *point, flags in itertools.product(*VALUES, np.eye(3).tolist())])
"""[points, inputs]"""
SHAPE = (*map(len, VALUES), 3)
AXES = {"sex": (6,), "age": (7,), "red": (8,), "sex, age": (6, 7)}


def save_model(seed, outputs=1, hidden="Relu", last=None, dtype=np.float32, widths=(12, 8)):
    """It reads the ignored inputs less than the others, and each decision is common."""
    layers = random_layers(np.random.default_rng(seed), len(NAMES), *widths, outputs)
    weight = layers[0][0] / GRID.std(axis=0) * np.where(np.arange(len(NAMES)) < 6, 0.4, 0.1)
    layers[0] = weight, layers[0][1] - weight @ GRID.mean(axis=0)
    save_dense(Path("m.onnx"), layers, hidden)
    layers[-1] = layers[-1][0], layers[-1][1] - np.median(run(GRID[::37]), axis=0)
    return save_dense(Path("m.onnx"), layers, hidden, last, dtype)


def run(x):
    session = onnxruntime.InferenceSession("m.onnx")
    (port,) = session.get_inputs()
    return session.run(None, {port.name: x.astype(np.float16 if "16" in port.type else np.float32)})[0].astype(float)


def save_rule(rule, outputs=1, more=""):
    lines = [f"input {name} in {low}..{high} whole" for name, (low, high) in RANGES.items()]
    lines += ["one of red, green, blue", f"outputs {', '.join(f'y{j}' for j in range(outputs))}", more]
    Path("r.rules").write_text("\n".join([*lines, f"rule fair: {rule}\n"]))
    return Path("r.rules")


def truth(values, ignored, tolerance=0.0, where="a == a"):
    """[points]: which are in the domain, and which of those are unfair. Each individual is one point for each value."""
    inside = eval(where, dict(zip(NAMES, GRID.T, strict=True))).reshape(SHAPE)[..., None]
    values, axes = values.reshape(*SHAPE, -1), AXES[ignored]
    highest = np.where(inside, values, -np.inf).max(axes, keepdims=True)
    lowest = np.where(inside, values, np.inf).min(axes, keepdims=True)
    found = inside.any(axes, keepdims=True)[..., 0], (highest - lowest > tolerance).any(-1)
    return [np.broadcast_to(flags, SHAPE).ravel() for flags in found]


def decisions(threshold=0.0, sign=1):
    y = run(GRID)
    return (sign * y).argmax(axis=1) if y.shape[1] > 1 else y[:, 0] > threshold


def worst_excess(unfair, change=lambda outcomes: outcomes, arithmetic="float"):
    """The most by which a cell's proved share exceeds the true one, on random paths down from the root."""
    model, (prop,) = load("m.onnx", [Path("r.rules")], True)
    domain, rng = Domain.of(prop), np.random.default_rng(0)
    census = Census(domain, change(Outcomes.of(model, prop, domain, arithmetic)), Budget(threads=1))
    places = [GRID[:, v.inputs].argmax(axis=1) if v.kind == GROUP else GRID[:, v.inputs[0]] for v in domain.variables]
    cells, excess, proved = [(Cell.of(domain.roots[0]), np.arange(len(GRID)))], [], np.zeros(2)
    while cells:
        parts = []
        for tile, (cell, points) in zip(census.count([cell for cell, _ in cells]), cells, strict=True):
            for place, (start, end, _) in zip(places, cell.ranges, strict=True):
                points = points[(start <= place[points]) & (place[points] < end)]
            assert cell.volume == pytest.approx(len(points) / len(GRID))
            share = unfair[points].mean()
            excess.append((tile.proved[:2] / cell.volume - [1 - share, share]).max())
            proved += tile.proved[:2]
            parts += [(part, points) for part in tile.parts if tile.undecided > 1e-6 * cell.volume]
        cells = [parts[k] for k in rng.permutation(len(parts))[:24]]
    assert proved[0] and (proved[1] or model.network.precision == np.float16)  # whose rounding hides the unfair
    return max(excess)


MODELS = {
    "one layer": {"widths": (16,)},
    "deep": {"widths": (10, 8, 6, 6)},
    "leaky": {"hidden": "LeakyRelu"},
    "funnel": {"widths": (12, 6, 3, 2)},
    "leaky funnel": {"widths": (10, 4, 2), "hidden": "LeakyRelu"},
    "sigmoid head": {"last": "Sigmoid"},
    "two classes": {"outputs": 2, "last": "Softmax"},
    "four classes": {"outputs": 4, "last": "Softmax"},
    "float16": {"dtype": np.float16},
    "tanh": {"hidden": "Tanh", "outputs": 3},
}


@pytest.mark.parametrize("ignored", ["sex", "age", "red"])
@pytest.mark.parametrize("name", MODELS)
def test_no_cell_is_proved_fairer_or_more_unfair_than_it_is(name, ignored):
    options = MODELS[name]
    save_model(len(name) + len(ignored), **options)
    save_rule(f"decision ignores {ignored}", options.get("outputs", 1))
    _, unfair = truth(decisions(0.5 * (options.get("last") == "Sigmoid")), ignored)
    assert worst_excess(unfair) < 1e-12


@pytest.mark.parametrize("options", [{}, {"last": "Sigmoid"}], ids=["compiled", "batched"])
def test_cells_are_sound_for_a_tolerance(options):
    save_model(1, 2, **options)
    y = run(GRID)
    tolerance = round(np.percentile(np.ptp(y.reshape(*SHAPE, 2), axis=7).max(-1), 70), 3)
    save_rule(f"outputs ignore age within {tolerance}", 2)
    assert worst_excess(truth(y, "age", tolerance)[1]) < 1e-12


def test_a_plateau_near_the_threshold_is_counted_in_one_cell():
    """The score is `0.01 - relu(relu(x + y + s / 100 - 1))`: positive on half of the square, where no chord is."""
    save_real_case()
    save_dense(Path("m.onnx"), [([[1, 1, 0.01]], [-1]), ([[1]], [0]), ([[-1]], [0.01])])
    model, (prop,) = load("m.onnx", [Path("r.rules")], True)
    domain = Domain.of(prop)
    fair, _ = next(Census(domain, Outcomes.of(model, prop, domain, "float"), Budget(threads=1)).run())
    assert 0.95 < fair <= 0.5 + 0.99**2 / 2


def test_the_enumeration_catches_planted_faults(monkeypatch):
    def raised(outcomes):
        condition = outcomes.region.condition
        return replace(
            outcomes, region=replace(outcomes.region, condition=replace(condition, offset=condition.offset + 0.01))
        )

    save_model(2)
    save_rule("decision ignores sex")
    _, unfair = truth(decisions(), "sex")
    assert worst_excess(unfair) < 1e-12 < 1e-3 < worst_excess(unfair, raised)
    with monkeypatch.context() as patch:  # each plane is raised where it should be lowered
        patch.setattr(counter, "OWN_ERROR", -1e-3)
        assert worst_excess(unfair) > 1e-3


@pytest.mark.parametrize("hidden", ["Relu", "Softplus"])
def test_the_shares_cover_rounding(hidden):
    """The score is `a + 0.6 * sex - 2.8`, which is fair. In float32, 2.6 rounds to 3 on the way."""
    Path("r.rules").write_text("input a in 0..99 whole\ninput sex in 0..1 whole\nrule fair: decision ignores sex\n")
    layers = [([[1, 0.6]], [2.0**23]), ([[1]], [100 - 2.0**23]), ([[1]], [-102.8])]
    model = save_dense(Path("m.onnx"), layers, hidden)
    covered, exact = (
        vere_spec.verify(model, "r.rules", arithmetic=arithmetic).properties[0].shares
        for arithmetic in ("float", "real")
    )
    assert 50 < covered.fair <= 99 < exact.fair


@pytest.mark.parametrize(
    ("premise", "where", "ignored", "undecided"),
    [
        ("", "a == a", "sex, age", 1),
        ("a < 2 or (b > 0 and not green)", "(a < 2) | (b > 0) & (green == 0)", "sex", 1),
        ("a + 2 * b < e - 3", "a + 2 * b < e - 3", "sex", 1),
        ("red or blue", "green == 0", "red", 1),
        ("(age < 4 and a < 5) or (age >= 4 and a > 1)", "(age < 4) & (a < 5) | (age >= 4) & (a > 1)", "age", 1),
        ("age < 2 or age > 6", "(age < 2) | (age > 6)", "age", 40),
        ("a + b > 3 or c + d > 4", "(a + b > 3) | (c + d > 4)", "sex", 80),
        ("age + a < 12", "age + a < 12", "age", 60),
    ],
)
def test_shares_are_of_the_individuals_that_meet_the_premise(premise, where, ignored, undecided):
    model = save_model(3)
    rules = save_rule(f"if {premise} then " * bool(premise) + f"decision ignores {ignored}")
    inside, unfair = truth(decisions(), ignored, where=where)
    shares = vere_spec.verify(model, rules, shares=10 if undecided == 1 else 0.2).properties[0].shares
    assert shares.unfair <= 100 * unfair[inside].mean() <= 100 - shares.fair
    assert shares.undecided <= undecided and shares.fair + shares.unfair + shares.undecided == pytest.approx(100)


def test_the_lowest_output_can_decide():
    model, rules = save_model(4, 3), save_rule("decision ignores sex", 3, "decision lowest")
    shares = vere_spec.verify(model, rules, shares=10).properties[0].shares
    assert shares.unfair <= 100 * truth(decisions(sign=-1), "sex")[1].mean() <= 100 - shares.fair <= shares.unfair + 1


def save_real_case():
    """The score is `x + y + s / 2 - 1.25`, so the unfair have `0.75 < x + y <= 1.25`: 7/16 of the square."""
    Path("r.rules").write_text("input x in 0..1\ninput y in 0..1\ninput s in 0..1\nrule fair: decision ignores s\n")
    return save_dense(Path("m.onnx"), [(np.eye(3), np.zeros(3)), (np.array([[1, 1, 0.5]]), np.array([-1.25]))])


def test_real_inputs_count_by_volume():
    shares = vere_spec.verify(save_real_case(), "r.rules", shares=10).properties[0].shares
    assert 42.75 <= shares.unfair <= 43.75 and 55.25 <= shares.fair <= 56.25


def test_ties_stay_undecided_and_end_the_count():
    """The score is `relu(a + sex - 5)`: exactly zero, and so negative, for half of all. One in ten is unfair."""
    Path("r.rules").write_text("input a in 0..9 whole\ninput sex in 0..1 whole\nrule fair: decision ignores sex\n")
    model = save_dense(Path("m.onnx"), [([[1, 1]], [-5])], last="Relu")
    shares = vere_spec.verify(model, "r.rules", timeout=None, shares=float("inf")).properties[0].shares
    assert 39.9 < shares.fair <= 90 and shares.unfair <= 10


def test_the_shares_reach_each_report_and_can_be_switched_off():
    model = save_real_case()
    printed = command("verify", model, "r.rules", "--report", "r.html", "--junit", "r.xml")
    assert printed.exit_code == 1
    for text in (printed.output, Path("r.html").read_text(), Path("r.xml").read_text()):
        assert "% is proved fair, 4" in text
    assert json.loads(command("verify", model, "r.rules", "--json").stdout)["properties"][0]["shares"]["unfair"] > 42
    assert vere_spec.verify(model, "r.rules", shares=0).properties[0].shares is None
    with pytest.raises(InputError, match="--shares is -1"):
        vere_spec.verify(model, "r.rules", shares=-1)


def test_other_rules_have_no_shares():
    model = save_real_case()
    with Path("r.rules").open("a") as file:
        file.write("outputs out\nrule loose: out ignores s within 1\nrule wrong: out falls with s\n")
    results = vere_spec.verify(model, "r.rules").properties
    assert [(p.verdict, bool(p.shares)) for p in results] == [("violated", True), ("holds", False), ("violated", False)]
