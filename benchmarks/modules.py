"""Train torch modules, repair each, and judge the copy in torch alone.

    python benchmarks/modules.py
    python benchmarks/modules.py --only batchnorm

The judge loads the copy's `state_dict` into a fresh instance of the class. It measures accuracy on rows that the repair
never saw, attacks the rule with PGD, and compares the copy with the proved file. Exits with 1 if a repair fails or
is still violated. The data is scikit-learn's digits.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

import vere_spec

Rows = tuple[Tensor, Tensor]


class Standardised(nn.Module):
    def __init__(self, x: Tensor, *layers: nn.Module) -> None:
        super().__init__()
        self.register_buffer("mean", x.mean(0))
        self.register_buffer("deviation", x.std(0) + 1)
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) / self.deviation)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + super().forward(x))


def normalised(layer: nn.Linear | nn.Conv2d) -> list[nn.Module]:
    return [layer, (nn.BatchNorm1d if isinstance(layer, nn.Linear) else nn.BatchNorm2d)(len(layer.weight)), nn.ReLU()]


def batchnorm() -> list[nn.Module]:
    second = normalised(nn.Linear(32, 16, bias=False))
    return [nn.Flatten(), *normalised(nn.Linear(64, 32)), nn.Dropout(0.1), *second, nn.Linear(16, 10)]


def convolutional() -> list[nn.Module]:
    block = Residual(*normalised(nn.Conv2d(6, 6, 3, padding=1, bias=False))[:2])
    return [*normalised(nn.Conv2d(1, 6, 3, stride=2, padding=1)), block, nn.Flatten(), nn.Linear(96, 10)]


MODULES: dict[str, Callable[[], list[nn.Module]]] = {
    "batchnorm": batchnorm,
    "convolutional": convolutional,
    "rows": lambda: [nn.Linear(8, 6, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(48, 10)],
    "weight_norm": lambda: [nn.Flatten(), weight_norm(nn.Linear(64, 32)), nn.ReLU(), weight_norm(nn.Linear(32, 10))],
    "frozen": lambda: [nn.Flatten(), nn.Linear(64, 96).requires_grad_(False), nn.ReLU(), nn.Linear(96, 10)],
    "float64": lambda: [nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)],
}


def train(module: nn.Module, x: Tensor, y: Tensor) -> None:
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for rows in torch.randint(len(x), (250, 128)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
        optimiser.step()


def least_margin(module: nn.Module, lower: Tensor, upper: Tensor, label: int) -> float:
    """The least lead of the class `label` that PGD finds in the box."""
    x, least = lower + (upper - lower) * torch.rand(200, *lower.shape), np.inf
    for step in np.geomspace(0.5, 0.01, 30):
        y = module(x.requires_grad_())
        margins = y[:, label] - y[:, torch.arange(10) != label].amax(1)
        least = min(least, margins.min().item())
        (gradient,) = torch.autograd.grad(margins.sum(), x)
        x = (x.detach() - step * (upper - lower) * gradient.sign()).clamp(lower, upper)
    return least


def write_rule(path: Path, lower: Tensor, upper: Tensor, label: int) -> None:
    lines = [f"(declare-const {name}_{i} Real)" for name, count in (("X", 64), ("Y", 10)) for i in range(count)]
    for i, (low, high) in enumerate(zip(lower.ravel().tolist(), upper.ravel().tolist(), strict=True)):
        lines.append(f"(assert (>= X_{i} {low})) (assert (<= X_{i} {high}))")
    others = " ".join(f"(>= Y_{j} Y_{label})" for j in range(10) if j != label)
    path.write_text("\n".join([*lines, f"(assert (or {others}))"]))


def try_module(name: str, seen: Rows, unseen: Rows, folder: Path, timeout: float) -> bool:
    """The rule is that the first unseen digit which a change of one grey level can upset keeps its class."""
    torch.manual_seed(0)
    kind = torch.float64 if name == "float64" else torch.float32
    (x, y), (test_x, test_y) = ((x.to(kind), y) for x, y in (seen, unseen))
    module, fresh = (Standardised(x, *MODULES[name]()).to(kind) for _ in range(2))
    train(module, x, y)
    fresh.eval().load_state_dict(module.state_dict())
    right = fresh(test_x).argmax(1) == test_y
    boxes = (((row - 1).clamp(0), row + 1, int(label)) for row, label in zip(test_x[right], test_y[right], strict=True))
    box = next(box for box in boxes if least_margin(fresh, *box) < 0)
    write_rule(rule := folder / f"{name}.vnnlib", *box)

    started = time.process_time()
    result = vere_spec.repair(module, rule, data=(x, y), output=rule.with_suffix(".onnx"), timeout=timeout)
    line = f"{name:15}{result.status:10}{time.process_time() - started:5.1f} s of processor time"
    if result.module is None:
        print(f"{line}  {result.message}", flush=True)
        return False
    fresh.load_state_dict(result.module.state_dict())
    scores, session = fresh(test_x).detach(), onnxruntime.InferenceSession(result.output)
    gap = np.abs(np.concatenate([session.run(None, {"x": row[None]})[0] for row in test_x.numpy()]) - scores.numpy())
    accuracy = f"accuracy {right.double().mean():.1%} -> {(scores.argmax(1) == test_y).double().mean():.1%}"
    margin = least_margin(fresh, *box)
    print(f"{line}  {accuracy}  least margin {margin:.3g}  gap to the file {gap.max():.1e}", flush=True)
    return margin > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the modules' names")
    parser.add_argument("--timeout", type=float, default=60, help="for each repair")
    arguments = parser.parse_args()
    digits = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = torch.tensor(digits.images[order, None]), torch.tensor(digits.target[order])
    with tempfile.TemporaryDirectory() as folder:
        rows = (x[:1300], y[:1300]), (x[1300:], y[1300:])
        names = (name for name in MODULES if re.search(arguments.only, name))
        return int(not all([try_module(name, *rows, Path(folder), arguments.timeout) for name in names]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
