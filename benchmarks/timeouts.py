"""How far past its --timeout each command ends, on each benchmark. The time is the whole process's, or a batch row's.

    python benchmarks/timeouts.py ../shared --sample
    python benchmarks/timeouts.py ../shared --timeout 40 --instances 3 --commands verify repair --only oval21 vit

Provers get the instances that took the competition longest, and repairs the violated ones. `--busy N` adds load.
Exits with 1 if a command ends over 2 s late, ends in a fault, or writes a model and says that it did not.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from backdoor import square
from processes import VERE_SPEC, measure, pin, read_csv, warm_up

from vere_spec.files.reading import read_text
from vere_spec.network.model import Model

ALLOWED_SECONDS = 2.0
ON_INSTANCES = ("verify", "falsify", "check", "repair", "solver", "vere", "batch", "lp", "no-proof", "report")
ON_DATA = ("patch", "watermark", "backdoor")
REPAIRS = {"repair": [], "vere": ["--method", "vere"], "lp": ["--method", "lp"], "no-proof": ["--no-proof"]}
SAMPLED = 4
"""With --sample, how many commands run on each benchmark."""

Words = list[object]


def hardest(folder: Path, count: int, violated: bool) -> list[tuple[Path, Path]]:
    def weight(row: dict[str, str]) -> tuple[bool, float]:
        return violated and row["verdict"] == "sat", float(row["best_seconds"] or "inf")

    rows = sorted(read_csv(folder / "expected.csv"), key=weight, reverse=True)
    return [(folder / row["onnx"], folder / row["vnnlib"]) for row in rows[:count]]


def as_query(model: Path, prop: Path) -> str:
    """The property in VNN-LIB 2.0."""
    runtime = Model.load(model).runtime
    shapes = {"X": runtime.input_shape, "Y": runtime.output_ports[0].shape}

    def element(match: re.Match[str]) -> str:
        return f"{match[1]}[{','.join(map(str, np.unravel_index(int(match[2]), shapes[match[1]])))}]"

    body = re.sub(r"\b([XY])_(\d+)", element, re.sub(r"\(declare-const [^)]*\)", "", read_text(prop)))
    ports = f"(declare-input X real {list(shapes['X'])}) (declare-output Y real {list(shapes['Y'])})"
    return f"(vnnlib-version <2.0>)\n(declare-network net {ports})\n{body}"


def on_instance(command: str, model: Path, prop: Path, scratch: Path) -> Words:
    if command == "solver":
        (query := scratch / "query.vnnlib").write_text(as_query(model, prop))
        return [sys.executable, "-m", "vere_spec.cli.solver", "verify", query, "--network", f"net={model}"]
    with (scratch / "instances.csv").open("w", newline="") as file:
        csv.writer(file).writerow([model, prop])
    words: dict[str, Words] = {
        "verify": ["verify", model, prop],
        "report": ["verify", model, prop, "--report", scratch / "report.html"],
        "falsify": ["falsify", model, prop, "-o", scratch / "out.npz"],
        "check": ["check", model, model, prop],
        "batch": ["batch", scratch / "instances.csv", "-o", scratch / "batch"],
    }
    repair: Words = ["repair", model, prop, "-o", scratch / "out.onnx", "--min-agreement", 0, "--max-deviation", "inf"]
    return [*VERE_SPEC, *(words.get(command) or repair + REPAIRS[command]), "--json"]


def on_data(command: str, shared: Path, scratch: Path) -> Iterator[tuple[str, Words]]:
    test, marks = np.load(shared / "backdoor/mnist_test.npz"), shared / "minimal/watermarks.npz"
    marked, badnets = shared / "minimal/watermarked_mnist.onnx", shared / "backdoor/badnets_mnist.onnx"
    x, y = test["x"][:2000], test["y"][:2000]
    scaled = (x / 127.5 - 1).astype(np.float32)
    files = {"raw": (x, y), "clean": (scaled, y), "poisoned": (square(scaled), y), "few": (square(scaled[:40]), y[:40])}
    for name, (points, labels) in (files | {"wrong": (x[:40], (y[:40] + 1) % 10)}).items():
        np.savez(scratch / name, x=points, y=labels)
    raw, clean, poisoned, few, wrong = (scratch / f"{name}.npz" for name in (*files, "wrong"))
    output = ["-o", scratch / "out.onnx"]
    runs: dict[str, list[tuple[str, Words]]] = {
        "patch": [
            ("minimal", [marked, wrong, "--layer", 1, *output]),
            ("minimal", [marked, wrong, "--split", 1, "--keep-points", raw, *output]),
            ("backdoor", [badnets, few, "--layer", -2, "--norm", "l1", *output]),
        ],
        "watermark": [("minimal", [marked, marks, raw, "--together", 100, "--data", raw])],
        "backdoor": [("backdoor", [badnets, "--clean", clean, "--poisoned", poisoned, *output])],
    }
    for benchmark, words in runs[command]:
        yield benchmark, [*VERE_SPEC, command, *words, "--json"]


def runs(arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str, Words]]:
    commands = [command for command in ON_INSTANCES if command in arguments.commands]
    folders = sorted((arguments.shared.resolve() / "benchmarks").iterdir())
    for number, folder in enumerate(f for f in folders if not arguments.only or f.name in arguments.only):
        sample = [command for i, command in enumerate(commands) if (i + number * 3) % len(commands) < SAMPLED]
        for command in sample if arguments.sample else commands:
            for model, prop in hardest(folder, arguments.instances, command == "falsify" or command in REPAIRS):
                yield folder.name, command, on_instance(command, model, prop, scratch)
    for command in ON_DATA:
        for benchmark, words in on_data(command, arguments.shared, scratch) if command in arguments.commands else ():
            yield benchmark, command, words


def overrun(words: Words, timeout: float, scratch: Path) -> tuple[float, str]:
    """The seconds past the limit, and the outcome: in capitals if it is wrong."""
    run = measure([*words, "--timeout", f"{timeout:g}"], 2 * timeout + 60, quiet=True)
    if "--json" not in words or run.stopped:
        return run.seconds - timeout, next(iter(run.stdout.split()), "NOTHING")
    result = json.loads(run.stdout)
    seconds = result["rows"][0]["seconds"] if "rows" in result else run.seconds
    outcome = result.get("status") or result.get("verdict") or f"exit {result['exit_code']}"
    if (scratch / "out.onnx").exists() and not result.get("output"):
        outcome = "UNREPORTED FILE"
    for name in ("out.onnx", "batch/results.csv", "batch/state.jsonl"):
        (scratch / name).unlink(missing_ok=True)
    return seconds - timeout, "FAULT" if result["exit_code"] == 4 else outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path, help="the folder with benchmarks/, minimal/ and backdoor/")
    parser.add_argument("--timeout", type=float, default=5.0)
    parser.add_argument("--instances", type=int, default=1, help="for each command and benchmark")
    parser.add_argument("--sample", action="store_true", help=f"{SAMPLED} commands on each benchmark, in rotation")
    parser.add_argument("--commands", nargs="+", choices=ON_INSTANCES + ON_DATA, default=ON_INSTANCES + ON_DATA)
    parser.add_argument("--only", nargs="+", metavar="BENCHMARK")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--busy", type=int, default=0, help="processes that spin on the same cores")
    arguments = parser.parse_args()
    pin(arguments.cores)
    warm_up()
    worst: dict[str, dict[str, float]] = {}
    failed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(arguments.busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        for benchmark, command, words in runs(arguments, scratch):
            seconds, outcome = overrun(words, arguments.timeout, scratch)
            print(f"{benchmark} {command}: {seconds:+.2f} s, {outcome}", file=sys.stderr, flush=True)
            row = worst.setdefault(benchmark, {})
            row[command] = max(row.get(command, seconds), seconds)
            failed |= seconds > ALLOWED_SECONDS or outcome.isupper()
    print(f"| seconds past --timeout {arguments.timeout:g} | {' | '.join(arguments.commands)} |")
    print("|---" * (1 + len(arguments.commands)) + "|")
    worst["worst"] = {c: max(s) for c in arguments.commands if (s := [row[c] for row in worst.values() if c in row])}
    for benchmark, row in worst.items():
        print(f"| {benchmark} | {' | '.join(f'{row[c]:+.1f}' if c in row else '' for c in arguments.commands)} |")
    sys.exit(failed)


if __name__ == "__main__":
    main()
