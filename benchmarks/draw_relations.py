"""Further tasks for `relations.py`: other columns and kinds of rule, and new scikit-learn and PyTorch models.

    python benchmarks/draw_relations.py ../shared/tabular FOLDER --seed 1

The folder gets the models, the rule files and an `expected.csv` that pairs them.
"""

import argparse
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from skl2onnx import to_onnx
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

MIXED = (
    "decision ignores sex; {y} rises with income; {y} falls with debt; "
    "if income <= 28000 and `years employed` <= 4 then decision is {no}"
)
ADULT = "decision ignores race; {y} rises with `education-num`; {y} rises with `capital-gain`"
TASKS = {
    "AC-1": ("adult", "score", ["decision ignores race", "score ignores sex within 0.5", ADULT]),
    "AC-3": ("adult", "score", ["score rises with `education-num`", "if age <= 45 then score rises with age"]),
    "AC-5": ("adult", "score", ["score ignores age within 2", "if age >= 60 then decision ignores age"]),
    "AC-7": ("adult", "score", ["score rises with `hours-per-week`", f"{ADULT}; if age <= 19 then decision is {{no}}"]),
    "BM-1": ("bank", "score", ["decision ignores marital", "score falls with campaign"]),
    "BM-8": ("bank", "score", ["score rises with duration"]),
    "GC-2": ("german", "score", ["decision ignores foreign_worker", "score falls with month"]),
    "credit": ("credit", "score", [MIXED, "score ignores sex within 0.5"]),
    "triage": ("triage", "home, ward, urgent", ["urgent falls with oxygen"]),
    "diabetes": ("diabetes", "progress", ["progress rises with bmi"]),
    "sklearn_relu": ("adult", "no, yes", ["decision ignores sex", ADULT, "yes ignores sex within 0.1"]),
    "sklearn_tanh": ("credit", "no, yes", ["decision ignores sex", "yes rises with income", MIXED]),
    "sklearn_classes": ("triage", "home, ward, urgent", ["urgent falls with oxygen", "home rises with oxygen"]),
    "sklearn_regressor": ("diabetes", "progress", ["progress rises with bmi; progress rises with bp"]),
    "torch_batchnorm": ("credit", "score", ["decision ignores sex", "score falls with debt", MIXED]),
    "torch_deep": ("adult", "score", [ADULT, "if age <= 45 then score rises with age"]),
    "torch_gelu": ("credit", "score", ["decision ignores sex", "score rises with income"]),
}
"""For each model, its data, its outputs, and rule files with `;` between the rules."""


class Standardise(nn.Module):
    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.mean, self.spread = x.mean(0), x.std(0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) / self.spread


def fit_sklearn(kind: type, hidden: tuple[int, ...], activation: str, path: Path, rows: np.ndarray) -> None:
    x, y = rows[:, :-1], rows[:, -1].astype(int if kind is MLPClassifier else float)
    network = kind(hidden_layer_sizes=hidden, activation=activation, max_iter=60 if len(x) > 1000 else 2000)
    model = make_pipeline(StandardScaler(), network).fit(x, y)
    path.write_bytes(
        to_onnx(model, x[:1], options={"zipmap": False} if kind is MLPClassifier else None).SerializeToString()
    )


def fit_torch(hidden: tuple[int, ...], activation: type, normalises: bool, path: Path, rows: np.ndarray) -> None:
    x, y = torch.tensor(rows[:, :-1]), torch.tensor(rows[:, -1:])
    model = nn.Sequential(Standardise(x))
    for inputs, outputs in zip((x.shape[1], *hidden), hidden, strict=False):
        model.extend([nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * normalises, activation()])
    model.extend([nn.Linear(hidden[-1], 1), nn.Sigmoid()])
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(len(x), (1000, 128)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
    torch.onnx.export(model.eval(), (x[:1],), path, dynamo=False)


FITS = {
    "sklearn_relu": partial(fit_sklearn, MLPClassifier, (100,), "relu"),
    "sklearn_tanh": partial(fit_sklearn, MLPClassifier, (32, 16), "tanh"),
    "sklearn_classes": partial(fit_sklearn, MLPClassifier, (32, 16), "relu"),
    "sklearn_regressor": partial(fit_sklearn, MLPRegressor, (32, 16), "relu"),
    "torch_batchnorm": partial(fit_torch, (32, 32), nn.ReLU, True),
    "torch_deep": partial(fit_torch, (64, 64, 32), nn.ReLU, False),
    "torch_gelu": partial(fit_torch, (32, 16), nn.GELU, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tabular", type=Path, help="holds data/ and models/")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    np.random.seed(arguments.seed)  # scikit-learn draws from it
    torch.manual_seed(arguments.seed)
    (arguments.folder / "models").mkdir(parents=True, exist_ok=True)
    table = ["onnx,rules"]
    for name, (data, outputs, files) in TASKS.items():
        model, train = arguments.folder / "models" / f"{name}.onnx", arguments.tabular / "data" / f"{data}.train.csv"
        if name in FITS:
            FITS[name](model, np.loadtxt(train, np.float32, delimiter=",", skiprows=1))
        else:
            shutil.copyfile(arguments.tabular / "models" / model.name, model)
        words = {"y": "score", "no": "negative"} if outputs == "score" else {"y": "yes", "no": "no"}
        for number, rules in enumerate(files):
            lines = [f"rule r{i}: {rule}" for i, rule in enumerate(rules.format(**words).split("; "))]
            head = [f'inputs from "{train.resolve()}" except target', f"outputs {outputs}"]
            (arguments.folder / f"{name}_{number}.rules").write_text("\n".join([*head, *lines, ""]))
            table.append(f"models/{model.name},{name}_{number}.rules")
    (arguments.folder / "expected.csv").write_text("\n".join([*table, ""]))


if __name__ == "__main__":
    main()
