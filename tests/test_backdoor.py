"""`backdoor`, on a public BadNets model and on small classifiers whose backdoor is built in."""

import json

import numpy as np
import pytest
from commands import command
from models import (
    backdoor_samples,
    differences,
    random_layers,
    run,
    save_backdoored,
    save_dense,
    save_graph,
    save_points,
)

import vere_spec


@pytest.fixture
def files(tmp_path):
    return {
        "model": save_backdoored(tmp_path / "model.onnx"),
        "clean": save_points(tmp_path / "clean.npz", *backdoor_samples(0, False)),
        "poisoned": save_points(tmp_path / "poisoned.npz", *backdoor_samples(1, True)),
        "output": tmp_path / "out.onnx",
    }


@pytest.mark.parametrize(
    ("activation", "last", "dtype"),
    [("Relu", "LogSoftmax", np.float32), ("Sigmoid", "Softmax", np.float32), ("Tanh", "Identity", np.float16)],
)
def test_a_backdoor_is_removed_behind_any_front(files, activation, last, dtype):
    save_backdoored(files["model"], activation, last, dtype)
    result = vere_spec.backdoor(**files)
    assert (result.status, result.exit_code, result.target, result.layer) == ("removed", 0, 2, 1)
    assert (result.clean_samples, result.poisoned_samples, result.accuracy_samples) == (230, 240, 70)
    assert (result.attack_success_before, result.attack_success_after, result.accuracy_after) == (100, 0, 100)
    (x, labels), (marked, true) = backdoor_samples(2, False), backdoor_samples(3, True)
    assert (run(files["output"], x, dtype).argmax(axis=1) == labels).mean() > 0.99
    assert (run(files["output"], marked[true != 2], dtype).argmax(axis=1) == 2).mean() < 0.01


@pytest.mark.parametrize(("count", "limit"), [(1000, 0.17), (50, 1.0)])
def test_the_papers_mnist_figures(shared, tmp_path, count, limit):
    data, model = np.load(shared / "backdoor" / "mnist_test.npz"), shared / "backdoor" / "badnets_mnist.onnx"
    x, y = (data["x"] / 127.5 - 1).astype(np.float32), data["y"]
    marked = x.copy()
    marked[..., -5:, -5:] = 1
    parts = {"clean": (x, slice(1000)), "poisoned": (marked, slice(count))}
    parts |= {"test_clean": (x, slice(5000, None)), "test_poisoned": (marked, slice(5000, None))}
    paths = {
        name: save_points(tmp_path / f"{name}.npz", images[rows], y[rows]) for name, (images, rows) in parts.items()
    }
    result = vere_spec.backdoor(model, output=tmp_path / "out.onnx", **paths)
    assert (result.target, result.layer, result.poisoned_samples) == (1, 3, count)
    assert result.attack_success_before > 99 and result.attack_success_after <= limit
    assert result.accuracy_before - result.accuracy_after <= 0.43
    assert set(differences(model, result.output)) == {"7.weight", "7.bias", "9.weight", "9.bias"}
    replayed = 100 * (run(result.output, x[5000:]).argmax(axis=1) == y[5000:]).mean()
    assert result.accuracy_after == pytest.approx(replayed, abs=0.03)


def test_a_model_that_ignores_the_trigger_is_written_unchanged(files):
    save_points(files["poisoned"], *backdoor_samples(1, False))
    assert vere_spec.backdoor(**files, target=2).status == "unchanged"
    assert not differences(files["model"], files["output"])


def test_a_repair_that_fails_on_held_out_samples_writes_nothing(files, tmp_path):
    x, labels = backdoor_samples(4, False)
    result = vere_spec.backdoor(**files, test_poisoned=save_points(tmp_path / "other.npz", x, (labels + 1) % 3))
    assert (result.status, result.exit_code, result.output) == ("failed", 1, None)
    assert "--max-attack-success" in result.message and not files["output"].exists()


def test_an_overflow_does_not_pass_for_a_repelled_attack(files, tmp_path):
    first = np.vstack([4 * np.eye(4)] * 4), np.full(16, -1)
    save_dense(files["model"], [first, (np.hstack([np.column_stack([np.eye(3), [0, 0, 2]])] * 4), np.zeros(3))])
    x, labels = backdoor_samples(4, True)
    result = vere_spec.backdoor(**files, test_poisoned=save_points(tmp_path / "huge.npz", 2e38 * x, labels))
    assert (result.status, result.attack_success_after, result.output) == ("failed", 100, None)


def test_a_timeout_writes_nothing(files):
    assert vere_spec.backdoor(**files, timeout=0).exit_code == 3
    assert not files["output"].exists()


X, LABELS = backdoor_samples(1, True)


@pytest.mark.parametrize(
    ("name", "x", "y", "message"),
    [
        ("poisoned", X, None, "holds no labels"),
        ("poisoned", X, LABELS + 1, "classes are 0 to 2"),
        ("poisoned", X, np.full(300, 2), "true classes"),
        ("poisoned", X[:, :3], LABELS, "takes 4 inputs"),
        ("poisoned", X[:0], LABELS[:0], "no points"),
        ("poisoned", X[:1], LABELS[:1], "no sample to measure on"),
        ("clean", X, LABELS, "swapped"),
        ("clean", X * 1e300, LABELS, "too large"),
    ],
)
def test_bad_data(files, name, x, y, message):
    save_points(files[name], x, y)
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.backdoor(**files)
    assert not files["output"].exists()


@pytest.mark.parametrize(("option", "value"), [("target", 3), ("layer", 2), ("intervals", 0), ("rule", "best")])
def test_bad_options(files, option, value):
    with pytest.raises(vere_spec.InputError, match=f"--{option}"):
        vere_spec.backdoor(**files, **{option: value})


def test_inputs_are_neither_overwritten_nor_measured_on(files):
    with pytest.raises(vere_spec.InputError, match="would overwrite"):
        vere_spec.backdoor(**{**files, "output": files["clean"]})
    with pytest.raises(vere_spec.InputError, match="no sample to measure on"):
        vere_spec.backdoor(**files, test_clean=files["clean"])


def test_a_model_without_a_hidden_layer(files):
    save_graph(files["model"], [("Gemm", [np.eye(4, 3)], {})], [4])
    with pytest.raises(vere_spec.InputError, match="has none"):
        vere_spec.backdoor(**files)


def test_the_command(files):
    model, *others = files.items()
    arguments = ["backdoor", str(model[1]), *(f"--{name}={path}" for name, path in others)]
    plain, as_json = (command(*arguments, flag) for flag in ("--quiet", "--json"))
    assert plain.exit_code == as_json.exit_code == 0
    assert "Measured, not proved" in plain.stdout
    assert json.loads(as_json.stdout)["attack_success_after"] == 0


def test_triggered_samples_of_the_target_class_do_not_keep_the_backdoor_alive(tmp_path):
    """One neuron of each layer carries input 0, beyond 1, to class 0. The other inputs decide the true class."""
    rng = np.random.default_rng(0)
    layers = [(weight / weight.shape[1] ** 0.5, bias / 3) for weight, bias in random_layers(rng, 5, 300, 300, 4)]
    for weight, bias in layers[:-1]:
        weight[:, 0], weight[0], weight[0, 0], bias[0] = 0, 0, 1, 0
    layers[0][1][0], layers[-1][0][:, 0] = -1, [20, 0, 0, 0]
    x = rng.uniform(-1, 1, (1000, 5)).astype(np.float32)
    layers[-1][1][:] -= run(save_dense(tmp_path / "model.onnx", layers), x).mean(axis=0)
    labels = run(model := save_dense(tmp_path / "model.onnx", layers), x).argmax(axis=1)
    clean = save_points(tmp_path / "clean.npz", x, labels)
    poisoned = save_points(tmp_path / "poisoned.npz", np.where(np.arange(5) == 0, 2, x), labels)
    result = vere_spec.backdoor(model, clean, poisoned, tmp_path / "out.onnx")
    assert (result.attack_success_before, result.attack_success_after) == (100, 0) and result.accuracy_after >= 98


def test_a_few_triggered_samples_cannot_show_that_the_attack_is_gone(files):
    save_points(files["poisoned"], *backdoor_samples(1, True, 25))
    result = vere_spec.backdoor(**files)
    assert (result.attack_success_after, result.exit_code) == (0, 1) and "It takes 25" in result.message
    assert not files["output"].exists()
    assert vere_spec.backdoor(**files, min_agreement=0).status == "removed"


def test_a_rare_class_is_not_given_up_to_remove_a_backdoor(files, tmp_path):
    """Clean samples of class 2 look like the triggered ones, and the repair sees none of them."""
    (x, labels), (marked, _) = backdoor_samples(4, False, 1000), backdoor_samples(5, True, 20)
    test = save_points(tmp_path / "test.npz", np.vstack([x, marked]), np.append(labels, [2] * 20))
    result = vere_spec.backdoor(**files, test_clean=test, min_class_agreement=99)
    assert result.accuracy_after > 95 and result.exit_code == 1 and "class 2" in result.message
