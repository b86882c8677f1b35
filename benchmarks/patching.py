"""Costs and times of `patch` and `watermark`: 10,000 points, the paper's marks, and 3M-DNN against one layer.

Usage: python benchmarks/patching.py [SHARED]   (the folder with minimal/, backdoor/ and benchmarks/acasxu)
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import vere_spec
from vere_spec.network.model import Model

SEARCH_SECONDS = 5
BAD_CASE = "(or " + " ".join(f"(<= Y_{j} Y_{i})" for i in (0, 1) for j in (2, 3, 4)) + ")"


def row(name: str, call: Callable, *fields: str) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    values = ", ".join(f"{field} {getattr(result, field) or 0:.6g}" for field in fields)
    failure = getattr(result, "message", "") if result.exit_code else ""
    print(
        f"{name} | {failure or values} | {time.perf_counter() - wall:.2f} | {time.process_time() - cpu:.2f}", flush=True
    )


def main(shared: Path, folder: Path) -> None:
    patch = partial(vere_spec.patch, output=folder / "patched.onnx")
    mnist, digits = shared / "minimal/watermarked_mnist.onnx", shared / "backdoor/mnist_test.npz"
    acas = {name: shared / f"benchmarks/acasxu/onnx/ACASXU_run2a_{name}_batch_2000.onnx" for name in ("2_1", "2_9")}
    prop = shared / "benchmarks/acasxu/vnnlib/prop_2.vnnlib"
    vere_spec.falsify(acas["2_1"], prop, output=folder / "violations.npz", count=10_000)

    print("case | result | wall seconds | CPU seconds")
    for norm in ("linf", "l1"):
        many = partial(patch, norm=norm)
        row(
            f"10,000 ACAS Xu violations, {norm}",
            partial(many, acas["2_1"], folder / "violations.npz", prop),
            "cost",
            "lower_bound",
        )
        row(f"10,000 MNIST digits, {norm}", partial(many, mnist, digits), "cost", "lower_bound")
        marks = partial(vere_spec.watermark, mnist, shared / "minimal/watermarks.npz", norm=norm)
        row(f"100 marks, {norm}", marks, "mean_cost")
        row(f"100 marks, together and with accuracy, {norm}", partial(marks, together=100, data=digits), "mean_cost")

    data = np.load(digits)
    wrong = np.flatnonzero(Model.load(mnist)(data["x"].reshape(-1, 784)).argmax(axis=1) != data["y"])[:1]
    np.savez(folder / "digit.npz", x=data["x"][wrong], y=data["y"][wrong])
    np.save(folder / "two.npy", np.loadtxt(shared / "minimal/acasxu_2_9_points.csv", delimiter=",")[:2])
    declared = "".join(f"(declare-const Y_{i} Real)" for i in range(5))
    (folder / "bad.vnnlib").write_text(f"{declared}(assert {BAD_CASE})")
    cases = {
        "one MNIST digit": (partial(patch, mnist, folder / "digit.npz"), [1]),
        "two points of 2_9": (
            partial(patch, acas["2_9"], folder / "two.npy", folder / "bad.vnnlib", margin=0.01),
            [2, 4],
        ),
    }
    for name, (fix, cuts) in cases.items():
        row(f"{name}, last layer", fix, "cost")
        row(f"{name}, --layer {cuts[-1]}", partial(fix, layer=cuts[-1], timeout=SEARCH_SECONDS), "cost", "lower_bound")
        for strategy in ("greedy", "random", "mcts"):
            search = partial(fix, split=cuts, strategy=strategy, timeout=SEARCH_SECONDS)
            row(f"{name}, --split {cuts}, {strategy}", search, "cost", "grid_points")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared", Path(scratch))
