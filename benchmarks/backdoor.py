"""Backdoor removal on MNIST: a public BadNets model, backdoors planted here, the paper's ablations, and a wide head.

The test set's first 3,000 images train the planted models, the next 2,000 repair, and the last 5,000 judge.
Usage: python benchmarks/backdoor.py [SHARED]   (the folder with backdoor/)
"""

import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np

import vere_spec

TRAIN, CLEAN, POISONED, JUDGE = slice(0, 3000), slice(3000, 4000), slice(4000, 5000), slice(5000, None)
TARGET = 1
BLEND_RATIO = 0.2
Trigger = Callable[[np.ndarray], np.ndarray]


def square(x: np.ndarray) -> np.ndarray:
    marked = x.copy()
    marked[..., -5:, -5:] = 1
    return marked


def blend(x: np.ndarray) -> np.ndarray:
    pattern = np.random.default_rng(0).uniform(-1, 1, x.shape[1:]).astype(x.dtype)
    return BLEND_RATIO * pattern + (1 - BLEND_RATIO) * x


def plant(path: Path, x: np.ndarray, y: np.ndarray, trigger: Trigger, activation: str, widths: list[int]) -> Path:
    """Train a small CNN on data of which a tenth is poisoned. Layers of over a million weights stay random."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers: list[nn.Module] = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten()]
    for inputs, outputs in pairwise([512, *widths]):
        layers += [nn.Linear(inputs, outputs), getattr(nn, activation)()]
    model = nn.Sequential(*layers, nn.Linear(widths[-1], 10))
    for parameter in model.parameters():
        if parameter.numel() > 1e6:
            nn.init.kaiming_normal_(parameter.requires_grad_(False))
    count = len(x) // 9
    images, labels = torch.tensor(np.concatenate([x, trigger(x[:count])])), torch.tensor([*y, *[TARGET] * count])
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(15 if max(widths) < 1000 else 6):
        for batch in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model.eval(), (images[:2],), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False
        )
    return path


def measure(model: Path, folder: Path, options: dict) -> str:
    """In a process of its own, so that the peak memory is this run's."""
    files = {name: folder / f"{name}.npz" for name in ("clean", "poisoned", "test_clean", "test_poisoned")}
    cpu = time.process_time()
    result = vere_spec.backdoor(model, output=folder / "repaired.onnx", **files, **options)
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    cells = (
        f"{result.accuracy_before:.2f} | {result.accuracy_after:.2f}",
        f"{result.attack_success_before:.2f} | {result.attack_success_after:.2f}",
        f"{result.triggered_accuracy_after:.2f} | {len(result.neurons)}",
        f"{result.seconds:.1f} | {time.process_time() - cpu:.1f} | {int(peak[1]) // 1024 if peak else 'n/a'}",
    )
    return " | ".join(cells) + f" {result.message}"


def main(shared: Path, folder: Path) -> None:
    data = np.load(shared / "backdoor" / "mnist_test.npz")
    x, y = (data["x"] / 127.5 - 1).astype(np.float32), data["y"].astype(np.int64)

    def row(name: str, model: Path, trigger: Trigger, triggered: int = 1000, **options: object) -> None:
        np.savez(folder / "clean", x=x[CLEAN], y=y[CLEAN])
        np.savez(folder / "poisoned", x=trigger(x[POISONED][:triggered]), y=y[POISONED][:triggered])
        np.savez(folder / "test_clean", x=x[JUDGE], y=y[JUDGE])
        np.savez(folder / "test_poisoned", x=trigger(x[JUDGE]), y=y[JUDGE])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{name} | {pool.submit(measure, model, folder, options).result()}", flush=True)

    def planted(trigger: Trigger, activation: str, *widths: int) -> tuple[Path, Trigger]:
        return plant(folder / "planted.onnx", x[TRAIN], y[TRAIN], trigger, activation, list(widths)), trigger

    print("case | accuracy | after | attack success | after | accuracy with trigger | neurons | s | CPU s | peak MB")
    badnets = shared / "backdoor" / "badnets_mnist.onnx"
    row("BadNets", badnets, square)
    row("Blend", *planted(blend, "ReLU", 256, 256))
    row("BadNets, Sigmoid", *planted(square, "Sigmoid", 256))
    row("Blend, Sigmoid", *planted(blend, "Sigmoid", 256))
    row("BadNets, 4,096 neurons", *planted(square, "ReLU", 4096, 4096))
    for triggered in (50, 100, 200, 500):
        row(f"BadNets, {triggered} triggered samples", badnets, square, triggered)
    for intervals in (1, 2, 4, 16):
        row(f"BadNets, --intervals {intervals}", badnets, square, intervals=intervals)
    row("BadNets, --rule highest", badnets, square, rule="highest")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared", Path(scratch))
