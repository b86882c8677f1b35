"""What the benchmarks of whole commands share: timing a process tree, pinning it, and asking a peer for its verdict."""

import csv
import gzip
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

VERE_SPEC = (sys.executable, "-m", "vere_spec")
GRACE_SECONDS = 20
WORDS = {"sat": "violated", "unsat": "holds", "violated": "violated", "holds": "holds", "error": "error"}
PEER_HELP = "a shell command with {onnx} {vnnlib} {timeout} {result}, which writes a VNN-COMP result file"


class Run(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory of the process and its descendants together, sampled 20 times a second."""
    stdout: str
    stopped: bool


def pin(cores: int | None) -> None:
    """This process and all that it starts."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def measure(command: Sequence[object], limit: float = float("inf"), quiet: bool = False) -> Run:
    with tempfile.TemporaryFile("w+") as stdout:
        started, peak, looked = time.monotonic(), 0, 0.0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=subprocess.DEVNULL if quiet else None)
        while process.poll() is None and time.monotonic() - started < limit:
            if time.monotonic() > looked + 0.05:
                with suppress(psutil.Error):
                    peak = max(peak, sum(member.memory_info().rss for member in _tree(process)))
                looked = time.monotonic()
            time.sleep(0.005)
        seconds, stopped = time.monotonic() - started, process.poll() is None
        for member in _tree(process) if stopped else ():
            with suppress(psutil.Error):
                member.kill()
        process.wait()
        stdout.seek(0)
        return Run(seconds, peak / 2**20, stdout.read(), stopped)


def _tree(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def warm_up() -> None:
    """The first run's compile belongs to no measurement."""
    subprocess.run([*VERE_SPEC, "compile"], check=True)


def ask(template: str, onnx: Path, vnnlib: Path, timeout: float, unpack: bool = True) -> tuple[str, Run]:
    """One process's verdict. Gzipped files are unpacked before the clock starts."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.txt")
        files = {"onnx": onnx, "vnnlib": vnnlib}
        values = {name: _unpacked(path, Path(scratch)) if unpack else path for name, path in files.items()}
        for name, value in (values | {"timeout": f"{timeout:g}", "result": result}).items():
            template = template.replace(f"{{{name}}}", shlex.quote(str(value)))
        run = measure(["sh", "-c", template], timeout + GRACE_SECONDS, quiet=True)
        words = result.read_text().lower().split() if result.exists() else []
    return WORDS.get(words[0], "unknown") if words else "unknown" if run.stopped else "error", run


def _unpacked(path: Path, folder: Path) -> Path:
    path = path if path.exists() else Path(f"{path}.gz")
    if path.suffix != ".gz":
        return path.resolve()
    (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder / path.stem


def refusal(result: dict[str, str]) -> tuple[str, str]:
    """The outcome and the message of a repair that wrote nothing, from its JSON."""
    status = result.get("status", "error")
    return "refused" if status == "failed" else status, result.get("message") or result["error"]


def tally(results: Sequence[tuple[str, float]], *shown: str) -> Counter[str]:
    """Print how many repairs had each outcome, the `shown` ones even if none did, and how long the fine ones took."""
    counts = Counter(dict.fromkeys(shown, 0))
    counts.update(outcome for outcome, _ in results)
    print(f"{len(results)} tasks:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    if times := [seconds for outcome, seconds in results if outcome == "fine"]:
        print(f"The fine ones took a median of {statistics.median(times):.1f} s, and at most {max(times):.1f} s")
    return counts


def read_csv(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def append_csv(path: Path, row: dict[str, object]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row))
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)
