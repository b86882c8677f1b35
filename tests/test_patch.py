import itertools
import json

import numpy as np
import pytest
from commands import command
from models import SLIDES, differences, random_layers, run, save_dense, save_graph, save_points, with_squares
from properties import write_condition

from vere_spec.api.patching import patch
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import changed
from vere_spec.repairer.minimal import size
from vere_spec.repairer.patch import derived
from vere_spec.repairer.patch.single import solve_layer
from vere_spec.repairer.patch.split import Grid, total
from vere_spec.repairer.patch.strategies import STRATEGIES
from vere_spec.repairer.problem import Problem

NORMS = ["linf", "l1"]
BELOW = "(or " + " ".join(f"(<= Y_{j} Y_{i})" for i in (0, 1) for j in (2, 3, 4)) + ")"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def distance(norm, model="m.onnx"):
    return size(np.concatenate([part.ravel() for part in differences(model, "out.onnx").values()]), norm)


def classifier(seed=0, points=3, sizes=(3, 8, 6, 3), **options):
    """Writes m.onnx, and p.npz with points that should get their second-best class."""
    rng = np.random.default_rng(seed)
    layers = random_layers(rng, *sizes)
    x = rng.normal(size=(points, sizes[0])).astype(np.float16).astype(float)
    labels = np.argsort(run(save_dense("m.onnx", layers, options.get("hidden", "Relu")), x))[:, -2]
    save_dense("m.onnx", layers, **options)
    save_points("p.npz", x, labels)
    return x, labels


@pytest.mark.parametrize(
    ("layer", "norm", "cost"), [(2, "linf", 1), (-1, "l1", 2), (1, "linf", 2 / 7), (-2, "l1", 0.5)]
)
def test_the_slides_example(tmp_path, layer, norm, cost):
    files = (
        save_dense("m.onnx", SLIDES),
        save_points("p.npz", [[3, 4]]),
        write_condition(tmp_path / "q", 2, "(< Y_0 Y_1)"),
    )
    result = patch(*files, output="out.onnx", layer=layer, norm=norm, margin=0)
    assert (result.cost, result.lower_bound) == pytest.approx((cost, cost), rel=1e-5)
    assert result.minimal and result.exit_code == 0
    assert result.written_cost == pytest.approx(distance(norm)) == pytest.approx(cost, rel=1e-5)
    assert len(differences("m.onnx", "out.onnx")) == 1
    assert np.subtract(*run("out.onnx", [3, 4])[0]) >= 0


@pytest.mark.parametrize("margin", [0, None])
def test_a_tie_that_is_the_bad_case_is_never_written(tmp_path, margin):
    """At 2/7 both hidden neurons are off. The first must be switched on, which takes 5/7."""
    bad = write_condition(tmp_path / "q", 2, "(<= Y_0 Y_1)")
    files = save_dense("m.onnx", SLIDES), save_points("p.npz", [[3, 4]]), bad
    result = patch(*files, output="out.onnx", layer=1, margin=margin)
    assert (result.cost, distance("linf")) == pytest.approx((2 / 7 if margin == 0 else 5 / 7, 5 / 7), rel=1e-3)
    assert np.subtract(*run("out.onnx", [3, 4])[0]) > 0


@pytest.mark.parametrize(
    ("count", "linf", "l1"),
    [(1, 0.00032575, 0.0010340), (2, 0.00170644, 0.0028836), (4, 0.00170644, 0.0032990), (8, 0.00240509, 0.0169724)],
)
def test_the_acas_xu_table(shared, tmp_path, count, linf, l1):
    model = shared / "benchmarks/acasxu/onnx/ACASXU_run2a_2_9_batch_2000.onnx"
    x = np.loadtxt(shared / "minimal/acasxu_2_9_points.csv", delimiter=",")[:count]
    files = model, save_points("p.npz", x), write_condition(tmp_path / "q", 5, BELOW)
    for norm, margin, cost, digits in ("linf", 0.01, linf, 8), ("l1", 0.001, l1, 7):
        result = patch(*files, output="out.onnx", norm=norm, margin=margin)
        assert result.cost == pytest.approx(cost, abs=10**-digits)
        y = run("out.onnx", x).astype(float)
        assert (y[:, 2:].min(axis=1) - y[:, :2].max(axis=1) >= margin).all()


@pytest.mark.parametrize("norm", NORMS)
def test_a_choice_of_atoms_is_solved_to_the_true_minimum(tmp_path, norm):
    rng = np.random.default_rng(5)
    network = Model.load(tmp_path / save_dense("m.onnx", random_layers(rng, 2, 6, 3))).network
    x = rng.normal(size=(200, 2)).astype(np.float32)
    x = x[network(x).argmax(axis=1) == 0][:4]
    bad = write_condition(tmp_path / "q", 3, "(and (>= Y_0 Y_1) (>= Y_0 Y_2))")
    result = patch("m.onnx", save_points("p.npz", x), bad, output="out.onnx", norm=norm, margin=0)
    every = Demands.deciding(np.zeros(4, int), "argmin", x, 3, 0)
    costs = []
    for choice in itertools.product((0, 1), repeat=4):
        atoms = 2 * np.arange(4) + choice
        one = Demands(x, every.rows[atoms], np.zeros(4), np.zeros(4), np.arange(4), np.arange(4), every.ties[atoms])
        costs.append(solve_layer(Problem.of(network, 3, one, norm), Budget()).lower)
    assert result.minimal and result.cost == pytest.approx(min(costs), rel=1e-5)
    assert min(costs) < max(costs)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("hidden", ["Relu", "LeakyRelu", "Sigmoid", "Tanh"])
@pytest.mark.parametrize("seed", range(2))
def test_hidden_layer_bounds_enclose_a_brute_force_search(tmp_path, seed, hidden, norm):
    x, labels = classifier(seed, 2, (1, 2, 5, 3), hidden=hidden)
    network = Model.load(tmp_path / "m.onnx").network
    found = solve_layer(Problem.of(network, 1, Demands.deciding(labels, "argmax", x, 3, 0), norm), Budget.of(120))
    steps = np.linspace(-8, 8, 321)
    changes = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    fixed = [
        network.tail(1)(network(p[None], 1) + changes * p).argmax(axis=1) == y for p, y in zip(x, labels, strict=True)
    ]
    brute = np.linalg.norm(changes[np.all(fixed, axis=0)], 1 if norm == "l1" else np.inf, axis=1).min(initial=np.inf)
    assert found.lower <= brute
    if brute < np.inf:
        y = changed(network, {1: found.change})(x)
        assert y[[0, 1], labels] == pytest.approx(y.max(axis=1), abs=1e-8)
        assert size(found.change, norm) <= brute * (1 + 1e-4)
        assert found.lower >= size(found.change, norm) * (0.999 if "Relu" in hidden else 0.1)


def test_an_activation_that_is_not_monotone_gets_valid_bounds(tmp_path):
    """The outputs are w * w / 4 and 1, so the weight w must fall from -1 to -2."""
    network = with_squares(Model.load(tmp_path / save_dense("m.onnx", [([[-1]], [0]), ([[1], [0]], [0, 1])])).network)
    demands = Demands.deciding(np.zeros(1, int), "argmax", np.ones((1, 1)), 2, 0)
    found = solve_layer(Problem.of(network, 1, demands, "linf"), Budget.of(60))
    assert found.change == pytest.approx(-1, abs=1e-6)
    assert 0.5 < found.lower <= 1 + 1e-9


def test_a_network_too_large_for_the_milp_is_bounded_by_the_verifier(monkeypatch):
    classifier(points=1)
    exact = patch("m.onnx", "p.npz", output="out.onnx", layer=1, margin=0)
    monkeypatch.setattr(derived, "MAX_NEURONS", 0)
    bounded = patch("m.onnx", "p.npz", output="out.onnx", layer=1, margin=0)
    assert exact.minimal
    assert 0.2 * exact.cost < bounded.lower_bound <= exact.cost * (1 + 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("last", [None, "Softmax", "Sigmoid", "Tanh", "Relu"])
def test_written_models_give_the_labels(dtype, last):
    x, labels = classifier(1, last=last, dtype=dtype)
    result = patch("m.onnx", "p.npz", output="out.onnx")
    y = run("out.onnx", x, dtype)
    assert ((y >= y[range(3), labels][:, None]).sum(axis=1) == 1).all()
    assert result.cost == pytest.approx(distance("linf"))
    assert result.cost == pytest.approx(result.lower_bound, rel=0.1 if dtype == np.float16 else 1e-3)


@pytest.mark.parametrize("last", ["Softmax", "Sigmoid", "Tanh", "Relu"])
def test_a_threshold_behind_a_last_activation(tmp_path, last):
    x, _ = classifier(1, last=last)
    bad = write_condition(tmp_path / "q", 3, "(or (<= Y_1 0.4) (>= Y_1 0.6))")
    result = patch("m.onnx", "p.npz", bad, output="out.onnx", margin=0.05, timeout=2)
    assert (np.abs(run("out.onnx", x)[:, 1].astype(float) - 0.5) <= 0.05).all()
    assert result.minimal == (last != "Softmax")


@pytest.mark.parametrize("layer", [1, 2])
def test_a_convolution_with_pooling(layer):
    rng = np.random.default_rng(2)
    steps = [
        ("Conv", [rng.normal(size=(2, 1, 2, 2)), [0.1, 0.2]], {}),
        ("Relu", [], {}),
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
        ("Flatten", [], {}),
        ("Gemm", random_layers(rng, 8, 3)[0], {"transB": 1}),
    ]
    x = rng.normal(size=(1, 1, 4, 4))
    label = np.argsort(run(save_graph("m.onnx", steps, [1, 4, 4]), x))[:, -2]
    result = patch("m.onnx", save_points("p.npz", x, label), output="out.onnx", layer=layer)
    assert result.minimal and run("out.onnx", x).argmax() == label
    assert result.lower_bound == pytest.approx(distance("linf"), rel=1e-3)


def test_kept_points_keep_their_decision():
    x, labels = classifier(points=1, sizes=(3, 30, 3))
    others = np.random.default_rng(9).normal(size=(40, 3))
    before = run("m.onnx", others).argmax(axis=1)
    free = patch("m.onnx", "p.npz", output="out.onnx")
    assert (run("out.onnx", others).argmax(axis=1) != before).any()
    kept = patch("m.onnx", "p.npz", output="out.onnx", keep_points=save_points("k.npz", others))
    assert (run("out.onnx", others).argmax(axis=1) == before).all() and run("out.onnx", x).argmax() == labels
    assert kept.cost > free.cost and kept.kept_points == 40


def test_biases_move_only_when_asked():
    files = save_dense("m.onnx", SLIDES), save_points("p.npz", [[3, 4]], [1])
    assert patch(*files, output="out.onnx", decision="argmin", biases=True).cost == pytest.approx(2 / 3, rel=1e-5)
    assert len(differences("m.onnx", "out.onnx")) == 2


def test_wanted_outputs_and_a_binary_classifier():
    layers, x = random_layers(np.random.default_rng(0), 2, 8, 1), [[1, 2], [-1, 0.5]]
    save_points("p.npz", x, [0, 1])
    with pytest.raises(InputError, match="--tolerance"):
        patch(save_dense("m.onnx", layers), "p.npz", output="out.onnx")
    patch("m.onnx", "p.npz", output="out.onnx", tolerance=0.01)
    assert run("out.onnx", x)[:, 0] == pytest.approx([0, 1], abs=0.01)
    patch(save_dense("m.onnx", layers, last="Sigmoid"), "p.npz", output="out.onnx")
    assert list(run("out.onnx", x)[:, 0] > 0.5) == [False, True]


def test_a_correct_model_is_written_unchanged():
    result = patch(save_dense("m.onnx", SLIDES), save_points("p.npz", [[3, 4]], [[0, 1]]), output="out.onnx")
    assert (result.status, result.cost, differences("m.onnx", "out.onnx")) == ("unchanged", 0, {})


@pytest.mark.parametrize("options", [{}, {"margin": 0.1}, {"layer": 1, "margin": 0.1}, {"split": [1], "reach": 1}])
def test_impossible_demands_leave_the_output_alone(tmp_path, options):
    (tmp_path / "out.onnx").write_text("earlier")
    files = save_dense("m.onnx", SLIDES), save_points("p.npz", [[3, 4], [6, 8]], [0, 1])
    result = patch(*files, output="out.onnx", **options)
    assert (result.exit_code, result.cost, result.output) == (1, None, None)
    assert result.message and (tmp_path / "out.onnx").read_text() == "earlier"


def test_no_time_is_unknown(tmp_path):
    classifier()
    assert patch("m.onnx", "p.npz", output="out.onnx", timeout=1e-9).exit_code == 3
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([[1, 2, 3]], [0], {}, "takes 2 inputs"),
        ([[3, 4]], [2], {}, "classes are 0 to 1"),
        ([[3, 4]], [0.5], {}, "classes are 0 to 1"),
        ([[3, 4]], [[0.2, 0.8]], {}, "one-hot"),
        (np.zeros((0, 2)), [], {}, "no points"),
        ([[3, 4], [3, 4]], [0, 1], {}, "same point"),
        ([[3, 4]], None, {}, "no wanted labels"),
        ([[1e39, 4]], [0], {}, "overflows"),
        ([[3, 4]], [0], {"layer": 0}, "no layer 0"),
        ([[3, 4]], [0], {"layer": 3}, "no layer 3"),
        ([[3, 4]], [0], {"split": [2]}, "is the last one"),
        ([[3, 4]], [0], {"split": [1], "layer": 1}, "only one"),
        ([[3, 4]], [0], {"margin": -1}, "--margin"),
        ([[3, 4]], [0], {"norm": "l2"}, "--norm"),
        ([[3, 4]], [0], {"output": "m.onnx"}, "overwrite"),
        ([[3, 4]], None, {"prop": "q"}, "declares 3 outputs"),
    ],
)
def test_bad_input_is_named(tmp_path, x, y, options, message):
    write_condition(tmp_path / "q", 3, "(<= Y_0 Y_2)")
    with pytest.raises(InputError, match=message):
        patch(save_dense("m.onnx", SLIDES), save_points("p.npz", x, y), **{"output": "out.onnx", **options})
    assert not (tmp_path / "out.onnx").exists()


def tiny_grid(folder, norm):
    x, labels = classifier(7, 1, (4, 2, 3))
    network = Model.load(folder / "m.onnx").network
    return Grid(network, Demands.deciding(labels, "argmax", x, 3, 0), [1], norm, Budget.of(30), reach=3)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("strategy", ["greedy", "random", "mcts"])
def test_searches_start_at_one_layer_only_improve_and_never_beat_exhaustion(tmp_path, norm, strategy):
    whole = tiny_grid(tmp_path, norm)
    STRATEGIES["exhaustive"](whole, None)
    grid = tiny_grid(tmp_path, norm)
    STRATEGIES[strategy](grid, np.random.default_rng(0))
    single = patch("m.onnx", "p.npz", output="out.onnx", norm=norm, margin=0).cost
    assert len(whole.costs) == 49
    assert grid.cost(grid.origin) == grid.history[0] == pytest.approx(single)
    assert grid.history == list(np.minimum.accumulate(list(grid.costs.values())))
    assert whole.lowest <= grid.lowest == total(grid.changes, norm) < single


@pytest.mark.parametrize("norm", NORMS)
def test_two_cuts_combine_their_costs(norm):
    x, labels = classifier(points=2, sizes=(3, 4, 4, 3))
    result = patch("m.onnx", "p.npz", output="out.onnx", split=[2, 1], norm=norm, margin=0)
    assert result.cost == pytest.approx(distance(norm), rel=1e-4)
    assert result.cost < result.last_layer_cost and not result.minimal
    assert (run("out.onnx", x).argmax(axis=1) == labels).all()


def test_several_layers_are_cheaper_on_acas_xu(shared, tmp_path):
    model = shared / "benchmarks/acasxu/onnx/ACASXU_run2a_2_9_batch_2000.onnx"
    x = np.loadtxt(shared / "minimal/acasxu_2_9_points.csv", delimiter=",")[:2]
    files = model, save_points("p.npz", x), write_condition(tmp_path / "q", 5, BELOW)
    result = patch(*files, output="out.onnx", margin=0.01, split=[4], timeout=60)
    assert result.last_layer_cost == pytest.approx(0.00170644, abs=1e-8)
    assert distance("linf", model) < 0.95 * result.last_layer_cost
    assert [change.layer for change in result.layers] == [4, 7]


def test_the_command():
    classifier(points=2, sizes=(3, 4, 4, 3))
    words = "patch", "m.onnx", "p.npz", "-o", "out.onnx"
    shown = command(*words, "--layer", "-2", "--margin", "0")
    assert shown.exit_code == 0 and "the minimum" in shown.stdout
    report = json.loads(command(*words, "--split", "1", "2", "--json").stdout)
    assert [change["layer"] for change in report["layers"]] == [1, 2, 3]
    assert report["cost"] == pytest.approx(distance("linf"))
    assert command(*words, "--layer", "9").exit_code == 2


@pytest.mark.parametrize("layer", [1, -1])
def test_a_threshold_beyond_the_last_activations_range_is_impossible(tmp_path, layer):
    classifier(last="Sigmoid")
    bad = write_condition(tmp_path / "q", 3, "(<= Y_0 1.5)")
    assert patch("m.onnx", "p.npz", bad, output="out.onnx", layer=layer).status == "impossible"


def test_with_data_it_reports_what_else_changed(tmp_path):
    model = save_dense(tmp_path / "m.onnx", [([[0], [1]], [0.5, 0])])
    x = np.linspace(0, 1, 201)[:, None]
    points, rows = save_points(tmp_path / "p.npz", x[160:161], [0]), save_points(tmp_path / "d.npz", x, x[:, 0] > 0.5)
    result = patch(model, points, output=tmp_path / "out.onnx", data=rows)
    kept = np.delete(run(model, x).argmax(axis=1) == run(result.output, x).argmax(axis=1), 160)
    assert result.exit_code == 0 and result.drift.worst.overall.percent == pytest.approx(100 * kept.mean())
    assert kept.mean() < 0.75 and result.drift.accuracy_after.percent < 75
    assert "would refuse" in command("patch", model, points, "-o", tmp_path / "out.onnx", "--data", rows).stdout


def test_a_lone_logit_is_patched_by_its_sign(tmp_path):
    model, points = save_dense(tmp_path / "m.onnx", [([[1]], [-0.5])]), save_points(tmp_path / "p.npz", [[0.8]], [0])
    assert run(patch(model, points, output=tmp_path / "out.onnx", decision="sign").output, [[0.8]]) < 0
