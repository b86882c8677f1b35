"""Certificates: what they add to a proof's time, their size, and their audit. And the trials that an audit must reject.

    python benchmarks/certificates.py folders ../shared/benchmarks/{acasxu,rl_benchmarks} ../shared/tabular/proofs
    python benchmarks/certificates.py folders ../shared/benchmarks/oval21 --sample 5 --timeout 30 -o runs
    python benchmarks/certificates.py repairs ../shared/benchmarks/acasxu
    python benchmarks/certificates.py trials --cases 10000

Proofs run as two batches on one core, without certificates and with them, and their times leave out start-up. Each
audit is a process of its own, start-up included. With -o, the same command goes on where it stopped.
Exits with 1 if the auditor rejects a true certificate, or accepts a false one.
"""

import argparse
import csv
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from processes import WORDS, append_csv, read_csv

import vere_spec
from vere_spec.files.reading import sha256
from vere_spec.suites.acasxu import entries, spec
from vere_spec.suites.jobs import BatchResult, Row

T = TypeVar("T")
AUDITOR = (sys.executable, "-c", "from vere_spec.audit.command import main; raise SystemExit(main())")
HEADER = (
    "| benchmark | proved | certified | pass the audit | proofs, s | with certificates, s | added "
    "| median size, kB | largest, kB | audits, s | slowest, s |\n" + "|---" * 11 + "|"
)


def sampled(items: Sequence[T], options: argparse.Namespace) -> list[T]:
    count = min(options.sample or len(items), len(items))
    return [items[place] for place in sorted(random.Random(options.seed).sample(range(len(items)), count))]


def of_folder(home: Path, folder: Path, options: argparse.Namespace) -> bool:
    """The instances that are not known to be violated. Only those that are proved run again with a certificate."""
    listed = read_csv(home / "expected.csv") or sys.exit(f"{home} has no expected.csv")
    listed = [row for row in listed if WORDS.get(row.get("verdict") or row["expected"]) != "violated"]
    rows = [(home / row["onnx"], home / row["vnnlib"], options.timeout) for row in sampled(listed, options)]

    def batch(name: str, rows: list[tuple[Path, Path, float]]) -> BatchResult:
        with (table := folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        certify = name == "certified"
        return vere_spec.batch(table, folder / name, jobs=1, certificates=certify, arithmetic=options.arithmetic)

    proved = [(row, done) for row, done in zip(rows, batch("plain", rows).rows, strict=True) if done.verdict == "holds"]
    if not proved:
        print(f"| {home.name} | 0 of {len(rows)} |" + " |" * 9)
        return True
    certified, plain = batch("certified", [row for row, _ in proved]), [done for _, done in proved]
    return report(home.name, len(rows), plain, certified, lambda row: [Path(row.onnx), Path(row.vnnlib)], options)


def of_repairs(home: Path, folder: Path, options: argparse.Namespace) -> bool:
    """Each repaired network is audited for all the properties that apply to it."""
    chosen = {entry.file_name: entry for entry in sampled([entry for entry in entries() if entry.violated], options)}
    run = partial(vere_spec.acasxu, "repair", networks=home, only=[entry.name for entry in chosen.values()], jobs=1)
    plain = run(folder / "plain", timeout=options.timeout, arithmetic=options.arithmetic)
    certified = run(folder / "certified", timeout=options.timeout, arithmetic=options.arithmetic, certificates=True)

    def files(row: Row) -> list[Path]:
        return [certified.folder / row.repaired, *map(spec, chosen[row.onnx].applicable)]

    return report("repaired ACAS Xu", len(chosen), plain.rows, certified, files, options)


def report(
    name: str,
    count: int,
    plain: Sequence[Row],
    certified: BatchResult,
    files: Callable[[Row], list[Path]],
    options: argparse.Namespace,
) -> bool:
    """Audit each certificate and print the table's row. Returns whether all passed."""
    pairs = [(before, row) for before, row in zip(plain, certified.rows, strict=True) if row.certificate]
    saved = certified.folder / "audits.csv"
    known = {(record["certificate"], record["sha256"]): record for record in read_csv(saved)}
    audits, sizes = [], [(certified.folder / row.certificate).stat().st_size / 1000 for _, row in pairs] or [0.0]
    for _, row in pairs:
        key = row.certificate, sha256(path := certified.folder / row.certificate)
        if key not in known:
            started, command = time.monotonic(), [*AUDITOR, *files(row), path, "--arithmetic", options.arithmetic]
            done = subprocess.run(command, capture_output=True, text=True)
            failure = " ".join((done.stdout + done.stderr).split()) or f"exit code {done.returncode}"
            known[key] = {"certificate": key[0], "sha256": key[1], "seconds": f"{time.monotonic() - started:.3f}"}
            known[key]["failure"] = failure * bool(done.returncode)
            append_csv(saved, dict(known[key]))
        audits.append(known[key])
    failures, seconds = [record["failure"] for record in audits], [float(record["seconds"]) for record in audits]
    without, with_them = (sum(pair[side].seconds for pair in pairs) for side in (0, 1))
    print(
        f"| {name} | {sum(row.verdict == 'holds' for row in plain)} of {count} | {len(pairs)} | {failures.count('')} "
        f"| {without:.1f} | {with_them:.1f} | {with_them / without - 1 if pairs else 0:.0%} "
        f"| {statistics.median(sizes):,.0f} | {max(sizes):,.0f} | {sum(seconds):.1f} | {max(seconds, default=0):.1f} |",
        flush=True,
    )
    missing = (f"{row.vnnlib}: {row.verdict}: {row.message}" for row in certified.rows if not row.certificate)
    for remark in filter(None, (*failures, *missing)):
        print(remark, file=sys.stderr)
    return not any(failures)


def trials(options: argparse.Namespace) -> int:
    import soundness
    from campaign.forgeries import Forgeries

    return soundness.campaign(Forgeries, options)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, count, text in (("folders", "+", "each has an expected.csv"), ("repairs", 1, "has the networks")):
        command = commands.add_parser(name)
        command.add_argument("homes", type=Path, nargs=count, metavar="DIR", help=text)
        command.add_argument("--output", "-o", type=Path, metavar="DIR", help="keep the batches here, to resume")
        command.add_argument("--sample", type=int, help="run this many instances or networks of each folder")
        command.add_argument("--seed", type=int, default=0, help="of the sample")
        command.add_argument("--timeout", type=float, default=60, help="for each proof or repair")
        command.add_argument("--arithmetic", choices=("float", "real"), default="float")
    command = commands.add_parser("trials")
    command.add_argument("--cases", type=int, default=10_000, help="stop after the network that reaches this many")
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--jobs", type=int, default=1)
    command.add_argument("--graph", type=int, help="run only this network, as a fault names it")
    return parser.parse_args()


def main() -> int:
    options, passed = parse(), True
    if options.command == "trials":
        return trials(options)
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        for home in map(Path.resolve, options.homes):
            (folder := Path(options.output or scratch, options.command, home.name)).mkdir(parents=True, exist_ok=True)
            passed &= (of_folder if options.command == "folders" else of_repairs)(home, folder, options)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
