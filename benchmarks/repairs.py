"""Repairs of the violated instances of VNN-COMP folders, judged from outside with onnxruntime and `judge.py`.

    python benchmarks/repairs.py ../shared/benchmarks/{cgan,oval21} --jobs 2 --min-agreement 0 --max-deviation inf
    python benchmarks/repairs.py ../shared/benchmarks/mnist_fc --only 256x2 --mnist ../shared/backdoor/mnist_test.npz

An instance passes if it is proved within the time and the memory, `judge.py` finds no violation, and a classifier
keeps 95% of its decisions at the centres of the folder's other regions, which the repair never sees. A regressor's
deviation there is reported: its root mean square change, over the outputs' standard deviation. Where all regions have
one centre, points drawn from the region stand in, as far as the original is safe there.

Options that this script does not know are passed on to vere-spec. Exits with 1 if fewer than 95% pass.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import Queue
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from processes import GRACE_SECONDS, VERE_SPEC, measure, read_csv, warm_up

from vere_spec.spec.vnnlib import read_property

SHARE, MEGABYTES = 0.95, 4096
POINTS = 100
"""For each round of the judge's search, and drawn where centres cannot be used."""


class Result(NamedTuple):
    folder: str
    passed: bool
    seconds: float
    megabytes: float
    kept: float | None = None
    deviation: float | None = None


def on_disk(path: Path) -> Path:
    return path if path.exists() else Path(f"{path}.gz")


def centres(folder: Path) -> dict[str, np.ndarray]:
    names = {row["vnnlib"] for row in read_csv(folder / "expected.csv")}
    regions = {name: read_property(on_disk(folder / name)).regions[0] for name in sorted(names)}
    return {name: (region.lower + region.upper) / 2 for name, region in regions.items()}


def judged(
    judge: ModuleType, model: Path, output: Path, rule: Path, others: np.ndarray
) -> tuple[bool, dict[str, float]]:
    """Whether the graph is the same and no violation is found; and the share of decisions kept, or the deviation."""
    old, new, prop, rng = judge.Model(model), judge.Model(output), judge.Property(rule), np.random.default_rng(0)
    is_safe = old.outline() == new.outline() and judge.lowest_margin(new, prop, rng, POINTS) > 0
    x = others if len(np.unique(others, axis=0)) > 1 else rng.uniform(*prop.boxes(old.size)[0], (POINTS, old.size))
    before, after = old(x), new(x)
    if before.shape[1] > 1:
        return is_safe, {"kept": float((before.argmax(axis=1) == after.argmax(axis=1)).mean())}
    changes = (after - before)[prop.margin(x, before) > 0]
    return is_safe, {"deviation": float(np.sqrt(np.mean(changes**2)) / before.std())} if len(changes) else {}


def run(
    folder: Path, row: dict[str, str], others: np.ndarray, arguments: argparse.Namespace, options: list[str]
) -> Result:
    model, rule, figures = on_disk(folder / row["onnx"]), on_disk(folder / row["vnnlib"]), {}
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "repaired.onnx")
        command = [*VERE_SPEC, "repair", model, rule, "-o", output, "--rewrite-region", "--json", "-q"]
        done = measure([*command, "--timeout", arguments.timeout, *options], arguments.timeout + GRACE_SECONDS)
        result = json.loads(done.stdout or '{"error": "no answer"}')
        fault = "" if result.get("verdict") == "holds" else result.get("message") or result["error"]
        if not fault:
            sys.path.append(str(arguments.tools))
            is_safe, figures = judged(importlib.import_module("judge"), model, output, rule, others)
            faults = {
                "THE JUDGE FINDS A VIOLATION OR ANOTHER GRAPH": not is_safe,
                "too many decisions changed": figures.get("kept", 1) < SHARE,
                "too slow": done.seconds > arguments.timeout,
                "too much memory": done.megabytes > MEGABYTES,
            }
            fault = ", ".join(text for text, applies in faults.items() if applies)
    shown = "".join(f"{name} {value:.3f}" for name, value in figures.items())
    names = f"{folder.name} {Path(row['onnx']).stem[-24:]} {Path(row['vnnlib']).stem[-32:]}"
    print(f"{names:75}{done.seconds:5.1f} s {done.megabytes:5.0f} MB  {shown:16}{fault[:100] or 'ok'}", flush=True)
    return Result(folder.name, not fault, done.seconds, done.megabytes, **figures)


def summary(name: str, results: list[Result]) -> str:
    times = [result.seconds for result in results]
    text = f"{name}: {sum(result.passed for result in results)} of {len(results)} pass"
    if kept := [result.kept for result in results if result.kept is not None]:
        text += f"; decisions kept {statistics.mean(kept):.1%}, worst {min(kept):.1%}"
    if deviations := [result.deviation for result in results if result.deviation is not None]:
        text += f"; median deviation {statistics.median(deviations):.3f}, worst {max(deviations):.3f}"
    peak = max(result.megabytes for result in results)
    return f"{text}; median {statistics.median(times):.1f} s, at most {max(times):.1f} s and {peak:.0f} MB"


def take_cores(shares: "Queue[list[int]]") -> None:
    os.sched_setaffinity(0, shares.get())


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folders", type=Path, nargs="+", metavar="BENCHMARK_DIR")
    parser.add_argument("--only", default="", help="a regular expression for the files' names")
    parser.add_argument("--mnist", type=Path, help="give the MNIST test images in this file as --data")
    parser.add_argument("--timeout", type=float, default=45, help="for each instance")
    parser.add_argument("--jobs", type=int, default=1, help="instances at a time; they share out the cores")
    parser.add_argument("--tools", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "tools")
    arguments, options = parser.parse_known_args()
    if arguments.mnist:
        with np.load(arguments.mnist) as images:
            np.savez(scratch / "mnist.npz", x=(images["x"] / 255).astype(np.float32), y=images["y"])
        options += ["--data", str(scratch / "mnist.npz"), "--decision", "argmax"]
    cores, shares = sorted(os.sched_getaffinity(0)), Queue()
    for job in range(arguments.jobs):
        shares.put(cores[job :: arguments.jobs] or cores)
    warm_up()
    with ProcessPoolExecutor(arguments.jobs, initializer=take_cores, initargs=(shares,)) as pool:
        jobs = []
        for folder in arguments.folders:
            known = centres(folder)
            for row in read_csv(folder / "expected.csv"):
                if row["verdict"] == "sat" and re.search(arguments.only, f"{row['onnx']} {row['vnnlib']}"):
                    size = len(known[row["vnnlib"]])
                    others = [x for name, x in known.items() if name != row["vnnlib"] and len(x) == size]
                    jobs.append(pool.submit(run, folder, row, np.array(others), arguments, options))
        results = [job.result() for job in jobs] or sys.exit("no instance was selected")
    for name in dict.fromkeys(result.folder for result in results):
        print(summary(name, [result for result in results if result.folder == name]))
    print(summary("all", results))
    return int(sum(result.passed for result in results) < SHARE * len(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
