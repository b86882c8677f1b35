"""Train fresh tabular models, and draw a rule for each that its training rows all but respect and the model breaks.

    python benchmarks/draw_tabular.py FOLDER --tasks 30 --seed 1

The folder gets a `tasks.csv` for `tabular.py`. The data is scikit-learn's or synthetic, and always in raw units.
"""

import argparse
import csv
import warnings
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor

Layers = list[tuple[np.ndarray, np.ndarray]]
HIDDEN = (32, 16), (16, 8), (64, 32), (100,), (24, 24, 24), (32,)


class Table(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    decision: str


def synthetic(name: str, rng: np.random.Generator, decision: str, shares: tuple[float, ...] = ()) -> Table:
    """Correlated inputs in unlike units, some skewed and some flags. `shares` are the classes' cumulative ones."""
    inputs, outputs = int(rng.integers(3, 10)), 1 if shares else int(rng.integers(1, 4))
    latent = rng.normal(size=(6000, inputs)) @ (np.eye(inputs) + 0.3 * rng.normal(size=(inputs, inputs)))
    latent /= latent.std(axis=0)
    shapes = rng.choice(4, inputs, p=(0.5, 0.2, 0.15, 0.15))
    x = np.choose(shapes, (latent, np.exp(latent / 2), np.tanh(latent), latent > 0))
    x = np.where(shapes == 3, x, (x + rng.uniform(0, 8, inputs)) * 10 ** rng.uniform(-1, 3, inputs))
    hidden = np.tanh(latent @ rng.normal(size=(inputs, 6)) / inputs**0.5 + rng.normal(size=6) / 2)
    y = hidden @ rng.normal(size=(6, outputs)) + latent @ rng.normal(size=(inputs, outputs)) / inputs**0.5
    y = y / y.std(axis=0) + rng.uniform(0.05, 0.4) * rng.normal(size=y.shape)
    if shares:
        return Table(name, x, np.digitize(y[:, 0], np.quantile(y, shares)), decision)
    return Table(name, x, (y + rng.uniform(0, 20, outputs)) * 10 ** rng.uniform(-2, 3, outputs), decision)


def draw_table(number: int, rng: np.random.Generator) -> Table:
    diabetes, target = datasets.load_diabetes(return_X_y=True, scaled=False)
    return (
        lambda: synthetic("grades", rng, "argmax", (0.45, 0.85)),
        lambda: Table("wine", *datasets.load_wine(return_X_y=True), "argmax"),
        lambda: synthetic("approval", rng, "sign", (rng.uniform(0.4, 0.9),)),
        lambda: synthetic("plant", rng, "none"),
        lambda: Table("cancer", *datasets.load_breast_cancer(return_X_y=True), "sign"),
        lambda: synthetic("rare", rng, "argmax", (0.5, rng.uniform(0.95, 0.98))),
        lambda: Table("diabetes", diabetes, target[:, None], "none"),
        lambda: synthetic("fraud", rng, "argmax", (rng.uniform(0.8, 0.97),)),
        lambda: Table("iris", *datasets.load_iris(return_X_y=True), "argmax"),
    )[number % 9]()


def train_in_sklearn(x: np.ndarray, y: np.ndarray, decision: str, hidden: tuple[int, ...], seed: int) -> Layers:
    kind, epochs = MLPRegressor if decision == "none" else MLPClassifier, 60 + 60_000 // len(x)
    with warnings.catch_warnings(action="ignore"):
        model = kind(hidden_layer_sizes=hidden, max_iter=epochs, learning_rate_init=3e-3, random_state=seed).fit(x, y)
    layers = [(weight.T, bias) for weight, bias in zip(model.coefs_, model.intercepts_, strict=True)]
    if decision == "argmax" and len(layers[-1][1]) == 1:  # two classes get one logit
        layers[-1] = tuple(np.concatenate([-part / 2, part / 2]) for part in layers[-1])
    return layers


def train_in_torch(x: np.ndarray, y: np.ndarray, decision: str, hidden: tuple[int, ...], seed: int) -> Layers:
    torch.manual_seed(seed)
    outputs = y.max() + 1 if decision == "argmax" else y[0].size
    linear = [torch.nn.Linear(a, b) for a, b in pairwise((x.shape[1], *hidden, outputs))]
    model = torch.nn.Sequential(*(part for layer in linear for part in (torch.nn.ReLU(), layer)))[1:]
    losses = {"argmax": torch.nn.CrossEntropyLoss, "sign": torch.nn.BCEWithLogitsLoss, "none": torch.nn.MSELoss}
    inputs, optimiser = torch.tensor(x).float(), torch.optim.Adam(model.parameters(), 5e-3)
    wanted = torch.tensor(y) if decision == "argmax" else torch.tensor(y).float().reshape(len(y), -1)
    for _ in range(800):
        batch = torch.randint(len(x), (128,))
        optimiser.zero_grad()
        losses[decision]()(model(inputs[batch]), wanted[batch]).backward()
        optimiser.step()
    return [(layer.weight.numpy(force=True), layer.bias.numpy(force=True)) for layer in linear]


def train(table: Table, rng: np.random.Generator) -> Layers:
    """On standardised inputs or, less often, on ones in [0, 1] or in small raw units. The scaling is folded in."""
    x, y = table.x, table.y
    mean, spread, inputs = x.mean(axis=0), x.std(axis=0), x.shape[1]
    raw = mean - rng.uniform(1, 5, inputs) * spread, rng.uniform(0.6, 2, inputs) * spread
    scalings = (mean, spread), (x.min(axis=0), np.ptp(x, axis=0)), raw
    centre, scale = scalings[rng.choice(3, p=(0.7, 0.15, 0.15))]
    offset, size = (y.mean(axis=0), y.std(axis=0)) if table.decision == "none" else (0, 1)
    trainer, hidden = (train_in_sklearn, train_in_torch)[rng.integers(2)], HIDDEN[rng.integers(len(HIDDEN))]
    wanted = (y - offset) / size if table.decision == "none" else y
    layers = trainer((x - centre) / scale, wanted, table.decision, hidden, int(rng.integers(2**31)))
    layers[0] = layers[0][0] / scale, layers[0][1] - layers[0][0] @ (centre / scale)
    layers[-1] = (layers[-1][0].T * size).T, layers[-1][1] * size + offset
    return layers


def run(layers: Layers, x: np.ndarray) -> np.ndarray:
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight.T + bias, 0)
    return x @ layers[-1][0].T + layers[-1][1]


def save_model(layers: Layers, path: Path) -> None:
    nodes, tensors = [], []
    for i, (weight, bias) in enumerate(layers):
        tensors += [numpy_helper.from_array(a.astype(np.float32), f"{n}{i}") for n, a in (("w", weight), ("b", bias))]
        nodes.append(helper.make_node("Gemm", [f"h{i}", f"w{i}", f"b{i}"], [f"z{i}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"z{i}"], [f"h{i + 1}"]))
    source = helper.make_tensor_value_info("h0", onnx.TensorProto.FLOAT, [1, layers[0][0].shape[1]])
    result = helper.make_tensor_value_info(nodes[-2].output[0], onnx.TensorProto.FLOAT, [1, len(layers[-1][1])])
    graph = helper.make_graph(nodes[:-1], path.stem, [source], [result], tensors)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def draw_rule(layers: Layers, table: Table, rng: np.random.Generator) -> str | None:
    """VNN-LIB that narrows two inputs to a tail of their rows, and forbids a class or a high value there."""
    x, outputs = table.x, len(layers[-1][1])
    for _ in range(400):
        lower, upper = x.min(axis=0), x.max(axis=0)
        for i in rng.choice(x.shape[1], 2, replace=False):
            share = rng.uniform(0.1, 0.4)
            if rng.random() < 0.5:
                upper[i] = np.quantile(x[:, i], share)
            else:
                lower[i] = np.quantile(x[:, i], 1 - share)
        inside = x[((lower <= x) & (x <= upper)).all(axis=1)]
        if len(inside) < max(5, len(x) / 100):
            continue
        rows, box, j = run(layers, inside), run(layers, rng.uniform(lower, upper, (4000, len(lower)))), rng.integers(9)
        if table.decision == "none":
            j %= outputs
            cap = rows[:, j].max() + 0.1 * table.y[:, j].std()
            bad, broken = f"(>= Y_{j} {cap:.6f})", [y[:, j] >= cap for y in (rows, box)]
        elif table.decision == "sign":
            bad, broken = f"({'<>'[j % 2]}= Y_0 0.0)", [(y[:, 0] > 0) == j % 2 for y in (rows, box)]
        else:
            j %= outputs
            bad = "(and " + " ".join(f"(>= Y_{j} Y_{k})" for k in range(outputs) if k != j) + ")"
            broken = [y.argmax(axis=1) == j for y in (rows, box)]
        if broken[0].mean() <= 0.02 and 0.002 <= broken[1].mean() <= 0.3:
            names = [*(f"X_{i}" for i in range(len(lower))), *(f"Y_{k}" for k in range(outputs))]
            lines = [f"(declare-const {name} Real)" for name in names]
            for i, (low, high) in enumerate(zip(lower, upper, strict=True)):
                lines += [f"(assert (>= X_{i} {low:.8f}))", f"(assert (<= X_{i} {high:.8f}))"]
            return "\n".join([*lines, f"(assert {bad})\n"])
    return None


def save_rows(x: np.ndarray, y: np.ndarray, path: Path) -> None:
    targets = ["target"] if y[0].size == 1 else [f"target_{j}" for j in range(y.shape[1])]
    header = ",".join([*(f"input {i}" for i in range(x.shape[1])), *targets])
    np.savetxt(path, np.column_stack([x, y]), "%.7g", ",", header=header, comments="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    arguments, tasks = parser.parse_args(), []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for number in count():
        if len(tasks) == arguments.tasks:
            break
        rng = np.random.default_rng([arguments.seed, number])
        table = draw_table(number, rng)
        x, test_x, y, test_y = train_test_split(table.x, table.y, test_size=0.4, random_state=int(rng.integers(2**31)))
        table = table._replace(x=x, y=y)
        layers = train(table, rng)
        if rule := draw_rule(layers, table, rng):
            files = [f"{table.name}{number}.{end}" for end in ("onnx", "vnnlib", "train.csv", "test.csv")]
            save_model(layers, arguments.folder / files[0])
            (arguments.folder / files[1]).write_text(rule)
            save_rows(x, y, arguments.folder / files[2])
            save_rows(test_x, test_y, arguments.folder / files[3])
            tasks.append([*files, table.decision])
    with (arguments.folder / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["onnx", "vnnlib", "train", "test", "decision"], *tasks])


if __name__ == "__main__":
    main()
