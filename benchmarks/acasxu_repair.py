"""Repairs of the ACAS Xu networks: how many are proved, what they change, and their time and peak memory.

    bare      `repair MODEL prop_2` with no option on the 34 networks, judged from outside on the whole domain
    vere      the paper's protocol, `--method vere --no-proof`, on its 36 tasks, keeping the applicable properties
    suite     `acasxu repair`
    others    the competition's 11 other violated pairs, by `batch --repair --rewrite-region`
    confirm   a peer's verdicts on a sample of the networks that `suite` left in the same -o

Options that this script does not know are passed on to vere-spec. Exits with 1 if a task fails.
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from processes import PEER_HELP, VERE_SPEC, Run, append_csv, ask, measure, pin, read_csv, warm_up

from vere_spec.suites.acasxu import Entry, entries

Record = dict[str, Any]
METRICS = ("rsr", "generalization", "drawdown", "agreement")


class Bench:
    """Each benchmark yields a record for each task, in which `passed` says whether the task met its aim."""

    def __init__(self, arguments: argparse.Namespace, extra: list[str]) -> None:
        self.arguments, self.extra = arguments, extra
        self.home = arguments.shared.resolve() / "benchmarks" / "acasxu"
        self.folder = arguments.output / arguments.benchmark
        self.entries = [entry for entry in entries() if not arguments.only or entry.name in arguments.only.split(",")]

    def model(self, entry: Entry) -> Path:
        return self.home / "onnx" / entry.file_name

    def prop(self, number: int) -> Path:
        return self.home / "vnnlib" / f"prop_{number}.vnnlib"

    def call(self, *words: object) -> tuple[Record, Run]:
        run = measure([*VERE_SPEC, *words, "--json", "--quiet"])
        result = json.loads(run.stdout or '{"error": "vere-spec printed nothing"}')
        if "error" in result:
            sys.exit(result["error"])
        return result, run

    def repair(self, entry: Entry, number: int, *options: object) -> tuple[Record, Record]:
        output = self.folder / f"{entry.name}.prop_{number}.onnx"
        result, run = self.call("repair", self.model(entry), self.prop(number), "-o", output, *options, *self.extra)
        record = {"task": output.stem, "status": result["status"], "seconds": run.seconds, "megabytes": run.megabytes}
        return result, record | {name: result[name] for name in METRICS}

    def bare(self) -> Iterator[Record]:
        for entry in (entry for entry in self.entries if 2 in entry.violated):
            result, record = self.repair(entry, 2)
            judged, others = {}, {}
            if written := result["output"]:
                judge = [sys.executable, self.arguments.shared / "tools" / "judge.py", self.model(entry), written]
                judged = json.loads(
                    measure([*judge, self.prop(2), "--domain", self.prop(7), "--decision", "argmin"]).stdout
                )
                others = self.call("verify", written, *map(self.prop, (1, 3, 4)))[0]
            yield record | {
                "judged_agreement": judged.get("agreement"),
                "judged_minority": judged.get("minority_agreement"),
                "keeps_1_3_4": others.get("verdict") == "holds",
                "passed": result["verdict"] == "holds" and judged["passed"],
            }

    def vere(self) -> Iterator[Record]:
        """A network's other violated property is a task of its own, so it is not kept."""
        for entry in self.entries:
            kept = [word for n in entry.applicable if n not in entry.violated for word in ("--keep", self.prop(n))]
            behaviour = *kept, "--domain", self.prop(7), "--decision", "argmin"
            for number in entry.violated:
                result, record = self.repair(entry, number, "--method", "vere", "--no-proof", *behaviour)
                yield record | {"seconds_after_start_up": result["seconds"], "passed": bool(result["output"])}

    def suite(self) -> Iterator[Record]:
        only = ["--only", self.arguments.only] if self.arguments.only else []
        return self.batch("acasxu", "repair", "--networks", self.home / "onnx", *only)

    def others(self) -> Iterator[Record]:
        violated = {
            (row["onnx"], row["vnnlib"]) for row in read_csv(self.home / "expected.csv") if row["verdict"] == "sat"
        }
        with (self.folder / "instances.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                (self.model(entry), self.prop(n))
                for entry in self.entries
                for n in entry.benchmarked
                if n not in entry.violated and (f"onnx/{entry.file_name}", f"vnnlib/prop_{n}.vnnlib") in violated
            )
        return self.batch("batch", self.folder / "instances.csv", "--repair", "--rewrite-region")

    def batch(self, *words: object) -> Iterator[Record]:
        _, run = self.call(*words, "-o", self.folder, *self.extra)
        for row in read_csv(self.folder / "results.csv"):
            task = f"{Path(row['onnx']).stem} {Path(row['vnnlib']).name}"
            figures = {
                name: float(row[name]) if row[name] else None for name in ("seconds", *METRICS, "minority_agreement")
            }
            yield {"task": task, "status": row["status"], **figures, "passed": row["verdict"] == "holds"}
        print(f"The whole command: {run.seconds:.1f} s, peak {run.megabytes:.0f} MB in all processes together")

    def confirm(self) -> Iterator[Record]:
        suite = self.arguments.output / "suite"
        proved = {
            row["onnx"]: row["repaired"] for row in read_csv(suite / "results.csv") if row["status"] == "repaired"
        }
        found = [entry for entry in self.entries if entry.file_name in proved]
        if not (found and self.arguments.peer):
            sys.exit("confirm needs --peer, and the -o in which `suite` has repaired a network")
        for entry in random.Random(0).sample(found, min(self.arguments.sample, len(found))):
            for number in entry.violated if self.arguments.repaired_only else entry.applicable:
                model, limit = suite / proved[entry.file_name], self.arguments.peer_timeout
                verdict, run = ask(self.arguments.peer, model, self.prop(number), limit)
                task = f"{entry.name}.prop_{number}"
                yield {"task": task, "status": verdict, "seconds": run.seconds, "passed": verdict == "holds"}


BENCHMARKS: dict[str, Callable[[Bench], Iterator[Record]]] = {
    run.__name__: run for run in (Bench.bare, Bench.vere, Bench.suite, Bench.others, Bench.confirm)
}


def summarise(records: list[Record]) -> None:
    for name in records[0]:
        values = [record[name] for record in records if record[name] is not None]
        if values and isinstance(values[0], bool):
            print(f"{name}: {sum(values)} of {len(records)}")
        elif values and not isinstance(values[0], str):
            middle = f"mean {statistics.fmean(values):.3f}, median {statistics.median(values):.3f}"
            print(f"{name}: {middle}, from {min(values):.3f} to {max(values):.3f}, of {len(values)}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("-o", "--output", type=Path, help="keeps models and tasks.csv in a subfolder, emptied first")
    parser.add_argument("--shared", type=Path, default=Path(__file__).resolve().parents[2] / "shared")
    parser.add_argument("--only", metavar="2_1,2_9")
    parser.add_argument("--cores", type=int, help="pin everything to this many")
    parser.add_argument("--peer", metavar="COMMAND", help=PEER_HELP)
    parser.add_argument("--peer-timeout", type=float, default=300)
    parser.add_argument("--sample", type=int, default=5, help="how many networks the peer confirms")
    parser.add_argument("--repaired-only", action="store_true", help="do not ask the peer about kept properties")
    arguments, extra = parser.parse_known_args()
    arguments.output = arguments.output or Path(tempfile.mkdtemp(prefix="acasxu-repair-"))
    bench, records = Bench(arguments, extra), []
    if (bench.folder / "tasks.csv").exists():  # an earlier run's, which a batch would resume
        shutil.rmtree(bench.folder)
    bench.folder.mkdir(parents=True)
    (bench.folder / "tasks.csv").touch()
    pin(arguments.cores)
    warm_up()
    for record in BENCHMARKS[arguments.benchmark](bench):
        records.append(record)
        append_csv(bench.folder / "tasks.csv", record)
        print(*(f"{k}={v:.3f}" if isinstance(v, float) else f"{k}={v}" for k, v in record.items()), flush=True)
    summarise(records or sys.exit("no task was selected"))
    print(f"The files are in {bench.folder}")
    return int(not all(record["passed"] for record in records))


if __name__ == "__main__":
    sys.exit(main())
