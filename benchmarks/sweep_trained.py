"""The sweep's cases on freshly trained models, as an engineer brings them: exports, tables, rule files and modules."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import skl2onnx
import torch
from sklearn import datasets, neural_network, pipeline, preprocessing
from torch import nn

Case = tuple[str, str, tuple[object, ...], dict[str, object]]
"""The input's name, the command, its arguments and its options."""

RULES = {
    "if-then, true": "if a0 >= 9 and a1 <= 1 and a2 >= 9 and a3 <= 1 then decision is yes",
    "if-then, broken": "if a0 <= 2 and a1 >= 8 then decision is no",
    "rises": "yes rises with a0",
    "ignores": "decision ignores flag",
}
"""The original is then compared with the last one's repair."""


class Table:
    """Features from 0 to 10, a flag and a one-hot group. The label rises with even features and falls with odd ones."""

    def __init__(self, folder: Path, seed: int, features: int, colours: int, rows: int) -> None:
        rng, self.folder = np.random.default_rng(seed), Path(tempfile.mkdtemp(dir=folder))
        numbers, flag = rng.uniform(0, 10, (rows, features)).round(3), rng.integers(2, size=rows)
        colour, weights = rng.integers(colours, size=rows), (-0.7) ** np.arange(features)
        score = (numbers - 5) @ weights + np.sin(numbers[:, 2]) + 0.3 * flag + 0.3 * np.cos(colour)
        self.x = np.column_stack([numbers, flag, np.eye(colours)[colour]]).astype(np.float32)
        self.y = (score + rng.normal(0, 0.5, rows) > 0).astype(int)
        self.group = [f"c{i}" for i in range(colours)]
        header = ",".join([*(f"a{i}" for i in range(features)), "flag", *self.group, "label"])
        np.savetxt(self.folder / "rows.csv", np.column_stack([self.x, self.y]), "%.6g", ",", header=header, comments="")

    def rules(self, rule: str) -> Path:
        lines = ['inputs from "rows.csv" except label', f"one of {', '.join(self.group)}", "outputs no, yes"]
        path = Path(tempfile.mkstemp(".rules", dir=self.folder)[1])
        path.write_text("\n".join([*lines, f"rule wanted: {rule}\n"]))
        return path

    def scikit(self, widths: tuple[int, ...], seed: int) -> Path:
        network = neural_network.MLPClassifier(widths, learning_rate_init=0.003, max_iter=40, random_state=seed)
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), network).fit(self.x[:5000], self.y[:5000])
        (path := self.folder / "model.onnx").write_bytes(skl2onnx.to_onnx(model, self.x[:1]).SerializeToString())
        return path


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(x.unflatten(1, (-1, 2)) / 10)[0][:, -1])


def layered(inputs: int, *after: Callable[[], nn.Module]) -> nn.Module:
    hidden = [[nn.Linear(a, b), *(make() for make in after)] for a, b in itertools.pairwise([inputs, 32, 32])]
    return nn.Sequential(nn.BatchNorm1d(inputs), *itertools.chain(*hidden), nn.Linear(32, 2))


def trained(module: nn.Module, x: np.ndarray, y: np.ndarray, path: Path) -> nn.Module:
    optimiser, (rows, labels) = torch.optim.Adam(module.parameters(), 0.01), map(torch.from_numpy, (x, y))
    for batch in torch.randint(len(x), (400, 128)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(rows[batch]), labels[batch]).backward()
        optimiser.step()
    torch.onnx.export(module.eval(), (rows[:1],), path, dynamo=False)
    return module


def _scikit(folder: Path, seed: int) -> Iterator[Case]:
    sizes = {"scikit-learn": ((5, 2, 2000), (32, 16)), "scikit-learn, large": ((20, 12, 100_000), (128, 64))}
    for name, (shape, widths) in sizes.items():
        table = Table(folder, seed, *shape)
        model, written = table.scikit(widths, seed), {"output": table.folder / "out.onnx"}
        rules = {kind: table.rules(rule) for kind, rule in RULES.items()}
        for kind, path in rules.items():
            yield f"{name}: {kind}", "verify", (model, path), {}
            if "true" not in kind:
                yield f"{name}: {kind}", "repair", (model, path), written
        yield f"{name}: matches", "verify", (model, table.rules('outputs match "out.onnx" within 0.5')), {}
        broken = f"{name}: if-then, broken", rules["if-then, broken"]
        yield broken[0], "repair", (model, broken[1]), written | {"method": "guard"}
        yield broken[0], "export", (broken[1], model), {"output": table.folder / "exported"}


def _torch(folder: Path, seed: int) -> Iterator[Case]:
    table = Table(folder, seed, 5, 2, 2000)
    modules = {
        "BatchNorm": layered(8, lambda: nn.BatchNorm1d(32), nn.ReLU),
        "GELU": layered(8, nn.GELU),
        "LayerNorm": layered(8, lambda: nn.LayerNorm(32), nn.ReLU),
        "GRU": Recurrent(),
    }
    for name, module in modules.items():
        trained(module, table.x, table.y, model := table.folder / f"{name}.onnx")
        true, broken = (table.rules(RULES[kind]) for kind in ("if-then, true", "if-then, broken"))
        yield f"{name}: if-then, true", "verify", (model, true), {}
        yield f"{name}: if-then, broken", "repair", (model, broken), {"output": table.folder / "out.onnx"}
        if name == "BatchNorm":
            yield f"{name} as a module", "verify", (module, true), {"example": table.x[:1]}
            yield f"{name} as a module", "repair", (module, broken), {"example": table.x[:1]}


def _images(folder: Path, seed: int) -> Iterator[Case]:
    pixels, labels = datasets.load_digits(return_X_y=True)
    x, folder = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8), Path(tempfile.mkdtemp(dir=folder))
    convolutions = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    trained(nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 10)), x, labels, model := folder / "model.onnx")
    np.savez(data := folder / "rows.npz", x=x, y=labels)
    for count in (20, 500):
        np.savez(folder / f"{count}.npz", x=np.random.default_rng(seed).permutation(x)[:count])
        rules = folder / f"{count}.rules"
        rules.write_text(f'inputs in 0..1\nrule robust: decision is steady within 0.03 of "{count}.npz"\n')
        yield f"CNN: steady at {count} images", "verify", (model, rules), {}
        yield f"CNN: steady at {count} images", "repair", (model, rules), {"data": data, "output": folder / "out.onnx"}


def trained_cases(folder: Path, seed: int) -> Iterator[Case]:
    warnings.simplefilter("ignore")  # of short training runs, and of torch's older exporter
    torch.manual_seed(seed)
    for kind in (_scikit, _torch, _images):
        yield from kind(folder, seed)
