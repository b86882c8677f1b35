"""Every command's time and memory on generated inputs, small and large, through the command line and the API.

    python benchmarks/sweep.py [--only PATTERN] [--timeout SECONDS] [--seed N]

The networks are random, or trained on the spot. Some constants were chosen on seed 0, so figures come from another.
API times are of a process that has already run the demo.
"""

import argparse
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from processes import VERE_SPEC, measure, warm_up
from sweep_trained import trained_cases

import vere_spec
from vere_spec.network.model import Model
from vere_spec.network.nnet import dense_model

TIMEOUT = 30
OUTPUTS = 5


class Case(NamedTuple):
    name: str
    command: str
    files: tuple[object, ...]
    """Paths. With a torch module among them, there is no command to run."""
    options: dict[str, object]

    @property
    def title(self) -> str:
        method = f" --method {self.options['method']}" if "method" in self.options else ""
        flags = {"proof": " --no-proof", "report": " --report", "certificate": " --certificate"}
        return self.command + method + "".join(flag for name, flag in flags.items() if name in self.options)


class Task:
    """A random ReLU network and a region, with a threshold that holds and one that a twentieth of it breaks."""

    def __init__(
        self, folder: Path, seed: int, inputs: int = 5, width: int = 50, depth: int = 4, boxes: int = 1
    ) -> None:
        self.rng, self.inputs = np.random.default_rng(seed), inputs
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        shapes = list(itertools.pairwise([inputs, *[width] * depth, OUTPUTS]))
        layers = [(self.rng.normal(size=(b, a)) * (2 / a) ** 0.5, 0.1 * self.rng.normal(size=b)) for a, b in shapes]
        self.layers, self.model = layers, self.folder / "model.onnx"
        onnx.save(dense_model(layers), self.model)
        self.network = Model.load(self.model)

        radius = 0.1 if boxes == 1 else 0.01
        centres = self.rng.uniform(0.3, 0.5, (boxes, inputs))
        y = self.network(
            centres[self.rng.integers(boxes, size=20_000)] + self.rng.uniform(-radius, radius, (20_000, inputs))
        )
        self.holds = self._property("holds", centres, radius, y[:, 0].max() + np.ptp(y[:, 0]))
        self.fails = self._property("fails", centres, radius, np.quantile(y[:, 0], 0.95))
        self.domain = self._property("domain", np.zeros((1, inputs)), 1, 0)

    def _property(self, name: str, centres: np.ndarray, radius: float, threshold: float) -> Path:
        def box(centre: np.ndarray) -> str:
            return " ".join(f"(>= X_{i} {c - radius:.6f}) (<= X_{i} {c + radius:.6f})" for i, c in enumerate(centre))

        names = [*(f"X_{i}" for i in range(self.inputs)), *(f"Y_{j}" for j in range(OUTPUTS))]
        lines = [f"(declare-const {variable} Real)" for variable in names]
        lines += [
            "(assert (or",
            *(f"(and {box(centre)})" for centre in centres),
            f"))\n(assert (>= Y_0 {threshold:.6f}))",
        ]
        (path := self.folder / f"{name}.vnnlib").write_text("\n".join(lines))
        return path

    def points(self, count: int, relabelled: int = 0) -> Path:
        """Labelled as the network decides, but for the closest few, which get their runner-up."""
        x = self.rng.uniform(-1, 1, (count, self.inputs)).astype(np.float32)
        y = self.network(x)
        labels, closest = y.argmax(axis=1), np.argsort(np.diff(np.sort(y)[:, -2:]).ravel())[:relabelled]
        labels[closest] = y[closest].argsort(axis=1)[:, -2]
        np.savez(path := self.folder / f"{count}-{relabelled}.npz", x=x, y=labels)
        return path

    def with_backdoor(self, count: int) -> tuple[Path, Path, Path]:
        """A model in which one neuron of each layer carries input 0, beyond 1, to class 0; clean and poisoned data."""
        layers = [(weight.copy(), bias.copy()) for weight, bias in self.layers]
        for weight, bias in layers[:-1]:
            weight[:, 0], weight[0], weight[0, 0], bias[0] = 0, 0, 1, 0
        layers[0][1][0], layers[-1][0][:, 0] = -1, 20 * np.eye(OUTPUTS)[0]
        onnx.save(dense_model(layers), model := self.folder / "backdoored.onnx")
        x = self.rng.uniform(-1, 1, (count, self.inputs)).astype(np.float32)
        layers[-1][1][:] -= Model.load(model)(x).mean(axis=0)  # so that every class occurs
        onnx.save(dense_model(layers), model)
        labels = Model.load(model)(x).argmax(axis=1)
        np.savez(clean := self.folder / "clean.npz", x=x, y=labels)
        x[:, 0] = 2
        np.savez(poisoned := self.folder / "poisoned.npz", x=x, y=labels)
        return model, clean, poisoned

    def table(self, rows: int) -> Path:
        lines = (f"{self.model.name},{(self.holds, self.fails)[row % 2].name},{TIMEOUT + row}\n" for row in range(rows))
        (path := self.folder / f"{rows}.csv").write_text("".join(lines))
        return path


def cases(folder: Path, seed: int) -> Iterator[Case]:
    limit = {"timeout": TIMEOUT}
    yield Case("built in", "demo", (), {})
    shapes = {"small": {}, "10x wider": {"width": 500}, "3x deeper": {"depth": 12}, "20 inputs": {"inputs": 20}}
    for name, shape in (shapes | {"1,000 boxes": {"boxes": 1000}}).items():
        task = Task(folder, seed, **shape)
        files, repaired = (task.model, task.fails), task.folder / "repaired.onnx"
        written = limit | {"output": task.folder / "out.onnx"}
        yield Case(name, "verify", (task.model, task.holds), limit)
        yield Case(name, "verify", (task.model, task.holds), limit | {"certificate": task.folder / "proof"})
        yield Case(name, "falsify", files, limit | {"output": task.folder / "bad.npz"})
        kept = limit | {"domain": task.domain}
        yield Case(name, "repair", files, kept | {"output": repaired})
        yield Case(name, "check", (task.model, repaired, task.fails), kept)
        for method in ("vere", "lp"):
            yield Case(name, "repair", files, written | kept | {"method": method, "proof": False})
        yield Case(name, "repair", files, written | kept | {"report": task.folder / "report.html"})
        if "boxes" not in shape:
            yield Case(name, "patch", (task.model, task.points(1000, 1)), written)
            yield Case(name, "watermark", (task.model, task.points(10)), {})
            yield backdoor(name, task, 1000)
    task = Task(folder, seed)
    written = limit | {"output": task.folder / "out.onnx"}
    yield Case("1,000 points", "repair", (task.model, task.fails), written | {"data": task.points(1000)})
    yield Case("100,000 points", "repair", (task.model, task.fails), written | {"data": task.points(100_000)})
    yield Case("100,000 points", "patch", (task.model, task.points(100_000, 1)), written)
    yield backdoor("100,000 points", task, 100_000)
    yield Case("1,000 marks", "watermark", (task.model, task.points(1000)), {})
    for count in (10, 1000):
        yield Case(f"{count:,} rows", "batch", (task.table(count),), {})
    for name, command, arguments, options in trained_cases(folder, seed):
        yield Case(name, command, arguments, options if command == "export" else options | limit)


def backdoor(name: str, task: Task, count: int) -> Case:
    model, clean, poisoned = task.with_backdoor(count)
    return Case(name, "backdoor", (model,), {"clean": clean, "poisoned": poisoned, "output": task.folder / "out.onnx"})


def spelled(name: str, value: object) -> list[object]:
    return [f"--no-{name}"] if value is False else [f"--{name}", value]


def run(case: Case, folder: Path) -> str:
    def options() -> dict[str, object]:  # a batch would resume in a folder that it knows
        return case.options | ({"output": tempfile.mkdtemp(dir=folder)} if case.command == "batch" else {})

    result, command, api, megabytes = {}, "-", "-", "-"
    if all(isinstance(file, Path) for file in case.files):
        flags = [word for option in options().items() for word in spelled(*option)]
        done = measure([*VERE_SPEC, case.command, *case.files, *flags, "--json"], quiet=True)
        result, command, megabytes = json.loads(done.stdout), f"{done.seconds:.2f}", f"{done.megabytes:.0f}"
    if not result or ("error" not in result and done.seconds < TIMEOUT / 2):
        started = time.monotonic()
        result = vars(getattr(vere_spec, case.command)(*case.files, **options()))
        api = f"{time.monotonic() - started:.2f}"
    outcome = result.get("status") or result.get("verdict") or result.get("error") or "measured"
    return f"| `{case.title}` | {case.name} | {outcome} | {command} | {api} | {megabytes} |"


def first_run(folder: Path, seed: int) -> str:
    """With nothing in the cache, so that the prover is compiled."""
    task = Task(folder, seed)
    done = measure(["env", f"VERE_SPEC_CACHE={task.folder}", *VERE_SPEC, "verify", task.model, task.holds], quiet=True)
    return f"| `verify` | small, first run | {done.stdout.split()[0]} | {done.seconds:.2f} | - | {done.megabytes:.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the cases whose command and input match this pattern")
    parser.add_argument("--timeout", type=float, default=TIMEOUT)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    only, seed, TIMEOUT = re.compile(arguments.only).search, arguments.seed, arguments.timeout
    warm_up()
    print("| command | input | result | command line, s | API, s | MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        if only("first run"):
            print(first_run(Path(scratch), seed), flush=True)
        vere_spec.demo(report=Path(scratch, "demo.html"))
        for chosen in (case for case in cases(Path(scratch), seed) if only(f"{case.title} {case.name}")):
            print(run(chosen, Path(scratch)), flush=True)
