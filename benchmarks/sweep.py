"""Every command's time and memory on generated inputs, small and large, through the command line and the API.

    python benchmarks/sweep.py [--only TEXT]

The networks are random and seeded, so nothing was tuned on them. API times are of a warm process.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from processes import VERE_SPEC, measure, warm_up

import vere_spec
from vere_spec.network.model import Model
from vere_spec.network.nnet import dense_model

TIMEOUT = 30
OUTPUTS = 5


class Case(NamedTuple):
    name: str
    command: str
    files: tuple[Path, ...]
    options: dict[str, object]


class Task:
    """A random ReLU network and a region, with a threshold that holds and one that a twentieth of it breaks."""

    def __init__(self, folder: Path, inputs: int = 5, width: int = 50, depth: int = 4, boxes: int = 1) -> None:
        self.rng, self.inputs = np.random.default_rng(0), inputs
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        shapes = list(itertools.pairwise([inputs, *[width] * depth, OUTPUTS]))
        layers = [(self.rng.normal(size=(b, a)) * (2 / a) ** 0.5, 0.1 * self.rng.normal(size=b)) for a, b in shapes]
        self.model = self.folder / "model.onnx"
        onnx.save(dense_model(layers), self.model)
        self.network = Model.load(self.model)

        radius = 0.1 if boxes == 1 else 0.01
        centres = self.rng.uniform(0.3, 0.5, (boxes, inputs))
        y = self.network(
            centres[self.rng.integers(boxes, size=20_000)] + self.rng.uniform(-radius, radius, (20_000, inputs))
        )
        self.holds = self._property("holds", centres, radius, y[:, 0].max() + np.ptp(y[:, 0]))
        self.fails = self._property("fails", centres, radius, np.quantile(y[:, 0], 0.95))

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

    def table(self, rows: int) -> Path:
        lines = (f"{self.model.name},{(self.holds, self.fails)[row % 2].name},{TIMEOUT + row}\n" for row in range(rows))
        (path := self.folder / f"{rows}.csv").write_text("".join(lines))
        return path


def cases(folder: Path) -> Iterator[Case]:
    limit = {"timeout": TIMEOUT}
    shapes = {"small": {}, "10x wider": {"width": 500}, "3x deeper": {"depth": 12}, "20 inputs": {"inputs": 20}}
    for name, shape in (shapes | {"1,000 boxes": {"boxes": 1000}}).items():
        task = Task(folder, **shape)
        repaired = task.folder / "repaired.onnx"
        yield Case(name, "verify", (task.model, task.holds), limit)
        yield Case(name, "falsify", (task.model, task.fails), limit | {"output": task.folder / "bad.npz"})
        yield Case(name, "repair", (task.model, task.fails), limit | {"output": repaired})
        yield Case(name, "check", (task.model, repaired, task.fails), limit)
    task = Task(folder)
    written = limit | {"output": task.folder / "out.onnx"}
    for count in (1000, 100_000):
        yield Case(f"{count:,} points", "repair", (task.model, task.fails), written | {"data": task.points(count)})
        yield Case(f"{count:,} points", "patch", (task.model, task.points(count, 1)), written)
    for count in (10, 1000):
        yield Case(f"{count:,} marks", "watermark", (task.model, task.points(count)), {})
        yield Case(f"{count:,} rows", "batch", (task.table(count),), {})


def run(case: Case, folder: Path) -> str:
    def options() -> dict[str, object]:  # a batch would resume in a folder that it knows
        return case.options | ({"output": tempfile.mkdtemp(dir=folder)} if case.command == "batch" else {})

    flags = [word for name, value in options().items() for word in (f"--{name}", value)]
    done = measure([*VERE_SPEC, case.command, *case.files, *flags, "--json", "--quiet"], quiet=True)
    result = json.loads(done.stdout)
    outcome = result.get("status") or result.get("verdict") or f"exit {result['exit_code']}"
    api = "-"
    if "error" not in result and done.seconds < TIMEOUT:
        started = time.monotonic()
        getattr(vere_spec, case.command)(*case.files, **options())
        api = f"{time.monotonic() - started:.2f}"
    return f"| `{case.command}` | {case.name} | {outcome} | {done.seconds:.2f} | {api} | {done.megabytes:.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the cases whose name holds this text")
    only = parser.parse_args().only
    warm_up()
    print("| command | input | result | command line, s | API, s | MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        vere_spec.demo(Path(scratch))
        for chosen in (case for case in cases(Path(scratch)) if only in case.name):
            print(run(chosen, Path(scratch)), flush=True)
