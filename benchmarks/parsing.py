"""CPU time and peak memory of reading properties and data, and of refusing files past a limit.

Each case is read in a fresh process that may map 2 GB. The time includes importing the reader, but not NumPy.
Usage: python benchmarks/parsing.py [WORD...]   (only the cases whose name has one of the words)
"""

import gzip
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

MEASURE = """
import os, resource, sys, time
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import numpy
from pathlib import Path
from vere_spec.errors import InputError
path, start = Path(sys.argv[1]), time.process_time()
try:
    if path.suffix == ".csv":
        from vere_spec.files.data import read_data
        outcome = f"{len(read_data(path, 5).x):,} points"
    else:
        from vere_spec.spec.vnnlib import read_property
        outcome = f"{len(read_property(path).regions):,} region(s)"
except InputError:
    outcome = "refused"
seconds = time.process_time() - start
print(f"{seconds:.3f} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} | {outcome}")
"""
ACASXU = Path(__file__).resolve().parents[1] / "specs" / "acasxu" / "prop_6.vnnlib"
MISCLASSIFIED = "(assert (or " + " ".join(f"(and (>= Y_{other} Y_0))" for other in range(1, 10)) + "))\n"


def declarations(inputs: int) -> Iterator[str]:
    yield from (f"(declare-const X_{index} Real)\n" for index in range(inputs))
    yield from (f"(declare-const Y_{index} Real)\n" for index in range(10))


def bounds(inputs: int) -> Iterator[str]:
    for index in range(inputs):
        centre = random.random()
        yield f"(>= X_{index} {centre - 0.01})"
        yield f"(<= X_{index} {centre + 0.01})"


def image(inputs: int) -> Iterator[str]:
    yield from declarations(inputs)
    yield from (f"(assert {bound})\n" for bound in bounds(inputs))
    yield MISCLASSIFIED


def boxes(count: int, inputs: int) -> Iterator[str]:
    yield from declarations(inputs)
    yield "(assert (or\n"
    yield from (f"(and {' '.join(bounds(inputs))} (>= Y_0 {random.random()}))\n" for _ in range(count))
    yield "))\n"


def slices(count: int, inputs: int) -> Iterator[str]:
    yield from declarations(inputs)
    yield from (f"(assert (>= X_{index} 0)) (assert (<= X_{index} 1))\n" for index in range(inputs))
    yield "(assert (or " + " ".join(f"(<= X_{index} 0.5)" for index in range(count)) + "))\n"
    yield MISCLASSIFIED


def many_branches() -> Iterator[str]:
    yield from image(40)
    yield from (f"(assert (or (<= X_{index} 0.4) (>= X_{index} 0.6)))\n" for index in range(40))


def points(count: int) -> Iterator[str]:
    return (",".join(str(random.random()) for _ in range(5)) + "\n" for _ in range(count))


CASES: dict[str, tuple[str, Callable[[], Iterable[str]]]] = {
    "ACAS Xu property 6": (".vnnlib", lambda: [ACASXU.read_text()]),
    **{f"{inputs:,} inputs": (".vnnlib", partial(image, inputs)) for inputs in (3072, 12_000, 120_000)},
    **{f"{count:,} boxes of 300 inputs": (".vnnlib", partial(boxes, count, 300)) for count in (550, 5500)},
    **{f"{count:,} boxes of 2 inputs": (".vnnlib", partial(boxes, count, 2)) for count in (5000, 50_000)},
    **{f"{count:,} slices of 12,000 inputs": (".vnnlib", partial(slices, count, 12_000)) for count in (400, 4000)},
    **{f"{count:,} CSV points": (".csv", partial(points, count)) for count in (100_000, 1_000_000)},
    "55 million CSV cells": (".csv", lambda: ["0,0,0,0,0\n" * 10**6] * 11),
    "2^40 branches": (".vnnlib", many_branches),
    "a million levels": (".vnnlib", lambda: ["(not " * 10**6]),
    "20 million tokens": (".vnnlib", lambda: ["(assert (<= (+ ", *["Y_0 " * 10**6] * 20, ") 0))"]),
    "300 MB once decompressed": (".vnnlib.gz", lambda: [" " * 10**6] * 300),
}


def main(words: list[str]) -> None:
    print("| file | MB on disk | CPU seconds | peak MB | outcome |\n|---|---|---|---|---|")
    for name, (suffix, lines) in CASES.items():
        if words and not any(word in name for word in words):
            continue
        random.seed(0)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"case{suffix}"
            with gzip.open(path, "wt") if suffix.endswith(".gz") else path.open("w") as file:
                file.writelines(lines())
            result = subprocess.check_output([sys.executable, "-c", MEASURE, path], text=True).strip()
            print(f"| {name} | {path.stat().st_size / 1e6:.1f} | {result} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
