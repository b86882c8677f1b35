"""Verdicts, time and peak memory on VNN-COMP benchmark folders, against each one's expected.csv and beside any peers.

    python benchmarks/verification.py ../shared/benchmarks/acasxu --batch --cores 1
    python benchmarks/verification.py ../shared/benchmarks/* --timeout 60 --sample 20 --csv runs.csv \\
        --peer 'nnenum=python -m nnenum.nnenum {onnx} {vnnlib} {timeout} {result} 1'

Exits with 1 if vere-spec gives a wrong verdict or an error.
"""

import argparse
import csv
import json
import math
import random
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from processes import PEER_HELP, VERE_SPEC, WORDS, append_csv, ask, measure, pin, read_csv, warm_up

DECIDED = ("holds", "violated")
IDENTITY = ("benchmark", "tool", "cores", "onnx", "vnnlib", "timeout", "position")

Record = dict[str, str]


def instances(folder: Path, arguments: argparse.Namespace) -> list[Record]:
    rows = read_csv(folder / "expected.csv") or sys.exit(f"{folder} has no expected.csv")
    count = min(arguments.sample or len(rows), len(rows))
    positions = sorted(random.Random(arguments.seed).sample(range(len(rows)), count))
    return [
        {
            "benchmark": folder.resolve().name,
            "cores": str(arguments.cores or "all"),
            "position": str(position),
            "onnx": rows[position]["onnx"],
            "vnnlib": rows[position]["vnnlib"],
            "timeout": f"{min(float(rows[position]['timeout']), arguments.timeout):g}",
            "expected": WORDS.get(rows[position]["verdict"], "unknown"),
        }
        for position in positions
        if rows[position]["verdict"] in WORDS or not arguments.known
    ]


def outcome(task: Record, verdict: str, seconds: float, megabytes: float) -> Record:
    return task | {"verdict": verdict, "seconds": f"{seconds:.4f}", "megabytes": f"{megabytes:.0f}"}


def run_each(folder: Path, tasks: list[Record], template: str, unpack: bool) -> Iterator[Record]:
    for task in tasks:
        verdict, run = ask(template, folder / task["onnx"], folder / task["vnnlib"], float(task["timeout"]), unpack)
        yield outcome(task, verdict, run.seconds, run.megabytes)


def run_batch(folder: Path, tasks: list[Record], options: list[str]) -> Iterator[Record]:
    """Each row is given its share of the command's wall time, so that their sum is that time, start-up included."""
    with tempfile.TemporaryDirectory() as scratch:
        table, home = Path(scratch, "instances.csv"), folder.resolve()
        with table.open("w", newline="") as file:
            csv.writer(file).writerows((home / t["onnx"], home / t["vnnlib"], t["timeout"]) for t in tasks)
        run = measure([*VERE_SPEC, "batch", table, "-o", scratch, "--json", *options])
    rows = json.loads(run.stdout)["rows"]
    scale = run.seconds / (sum(row["seconds"] for row in rows) or 1)
    for task, row in zip(tasks, rows, strict=True):
        yield outcome(task, row["verdict"], row["seconds"] * scale, run.megabytes)


def is_wrong(record: Record) -> bool:
    return {record["verdict"], record["expected"]} == set(DECIDED)


def is_solved(record: Record) -> bool:
    return record["verdict"] in DECIDED and not is_wrong(record)


def is_error(record: Record) -> bool:
    return record["verdict"] not in (*DECIDED, "unknown")


def summarise(records: list[Record], ours: list[Record]) -> str:
    times = [float(record["seconds"]) for record in records]
    solved = [record for record in records if is_solved(record)]
    holds, known = sum(r["verdict"] == "holds" for r in solved), sum(r["expected"] in DECIDED for r in records)
    text = (
        f"{records[0]['benchmark']}, {records[0]['tool']}: {len(solved)} of {len(records)} solved ({holds} hold, "
        f"{len(solved) - holds} violated; {known} have a known answer), {sum(map(is_wrong, records))} wrong, "
        f"{sum(map(is_error, records))} errors; {sum(times):.1f} s in all, median {statistics.median(times):.2f} s, "
        f"slowest {max(times):.2f} s; peak {max(int(record['megabytes']) for record in records)} MB"
    )
    pairs = (pair for pair in zip(records, ours, strict=True) if all(map(is_solved, pair)))
    if records is not ours and (both := [[float(record["seconds"]) for record in pair] for pair in pairs]):
        (theirs, own), least = map(sum, zip(*both, strict=True)), min(a / max(b, 1e-4) for a, b in both)
        text += f"; both solve {len(both)}, in {theirs:.1f} s against our {own:.1f} s, each at least {least:.2f}x"
    faulty = (record for record in records if is_wrong(record) or is_error(record))
    return text + "".join(f"\n  {r['onnx']} {r['vnnlib']}: {r['verdict']}, not {r['expected']}" for r in faulty)


def plot(records: list[Record], path: Path) -> None:
    """For each benchmark, how many instances each tool has solved within a time."""
    from matplotlib.figure import Figure

    names, tools = (list(dict.fromkeys(record[key] for record in records)) for key in ("benchmark", "tool"))
    figure, rows = Figure((9, 0.6 + 2 * math.ceil(len(names) / 3)), layout="constrained"), math.ceil(len(names) / 3)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, place, title=name, xscale="log", xlabel="seconds", ylabel="solved")
        for tool in tools:
            runs = [record for record in records if (record["benchmark"], record["tool"]) == (name, tool)]
            times = sorted(float(record["seconds"]) for record in runs if is_solved(record))
            end = max([*times, *(float(record["timeout"]) for record in runs)])
            axes.step([0.1, *times, end], [*range(len(times) + 1), len(times)], where="post", label=tool.split()[0])
        axes.set_ylim(-0.04 * len(runs), 1.06 * len(runs))
        axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(tools), frameon=False)
    figure.savefig(path, dpi=90)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="BENCHMARK_DIR")
    parser.add_argument("--timeout", type=float, default=float("inf"), help="cap each instance's own time limit")
    parser.add_argument("--arithmetic", choices=("float", "real"), default="float")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sample", type=int, help="run this many instances of each folder")
    parser.add_argument("--known", action="store_true", help="leave out those with no known answer")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--no-attack", action="store_true", help="switch our falsifier off")
    parser.add_argument("--batch", action="store_true", help="one batch, not a process for each instance")
    parser.add_argument("--cores", type=int, help="pin every tool to this many")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help=PEER_HELP)
    parser.add_argument("--csv", type=Path, help="add each result to this file, and skip those that it has")
    parser.add_argument("--plot", type=Path, help="draw the instances solved against time")
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    pin(arguments.cores)
    warm_up()
    options = ["--arithmetic", arguments.arithmetic, "--device", arguments.device]
    options += ["--no-attack"] * arguments.no_attack
    name = " ".join(["vere-spec", "batch" if arguments.batch else "verify", *options])
    command = shlex.join([*VERE_SPEC, "verify", *options]) + " {onnx} {vnnlib} --timeout {timeout} --result {result}"
    tools = {name: command} | dict(peer.split("=", 1) for peer in arguments.peer)

    def identity(record: Record) -> tuple[str, ...]:
        return tuple(record[column] for column in IDENTITY)

    done, failed = {identity(record): record for record in (read_csv(arguments.csv) if arguments.csv else ())}, False
    drawn: list[Record] = []
    for folder in arguments.folders:
        results: dict[str, list[Record]] = {}
        for tool, template in tools.items():
            tasks = [{"tool": tool} | task for task in instances(folder, arguments)]
            waiting = [task for task in tasks if identity(task) not in done]
            as_batch = waiting and arguments.batch and tool == name
            for record in (
                run_batch(folder, tasks, options) if as_batch else run_each(folder, waiting, template, tool != name)
            ):
                done[identity(record)] = record
                if arguments.csv:
                    append_csv(arguments.csv, dict(record))
            results[tool] = [done[identity(task)] for task in tasks]
            print(summarise(results[tool], results[name]), flush=True)
            drawn += results[tool]
        failed |= any(is_wrong(record) or is_error(record) for record in results[name])
    if arguments.plot:
        plot(drawn, arguments.plot)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
