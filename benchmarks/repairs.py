"""`batch --repair --rewrite-region` on the violated instances of VNN-COMP folders: how many are proved, at what cost.

    python benchmarks/repairs.py ../shared/benchmarks/rl_benchmarks ../shared/benchmarks/collins_rul_cnn
    python benchmarks/repairs.py ../shared/benchmarks/mnist_fc --only 256x2 --mnist ../shared/backdoor/mnist_test.npz

Options that this script does not know are passed on to vere-spec. Exits with 1 if a repair fails.
"""

import argparse
import csv
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from processes import VERE_SPEC, measure, read_csv, warm_up


def mnist_options(source: Path, scratch: Path) -> list[object]:
    """The test images as the competition's networks take them. A repair sees one half and is measured on the other."""
    with np.load(source) as images:
        np.savez(scratch / "mnist.npz", x=(images["x"] / 255).astype(np.float32), y=images["y"])
    return ["--data", scratch / "mnist.npz", "--decision", "argmax"]


def damage(drifts: list[dict]) -> str:
    agreements = [min(a["outside"]["percent"] for a in drift["agreements"]) for drift in drifts if drift["agreements"]]
    lost = [d["accuracy_before"]["percent"] - d["accuracy_after"]["percent"] for d in drifts if d["accuracy_before"]]
    if not agreements:
        return f"deviation at most {max((drift['deviation'] for drift in drifts), default=0):.3f}"
    text = f"agreement outside the region {statistics.mean(agreements):.2f}%, worst {min(agreements):.2f}%"
    return text + (f"; accuracy lost {statistics.mean(lost):.2f} points, worst {max(lost):.2f}" if lost else "")


def run(folder: Path, arguments: argparse.Namespace, options: list[str]) -> bool:
    rows = [row for row in read_csv(folder / "expected.csv") if row["verdict"] == "sat"]
    rows = [row for row in rows if arguments.only in row["onnx"] + row["vnnlib"]]
    with tempfile.TemporaryDirectory() as scratch:
        table, home = Path(scratch, "instances.csv"), folder.resolve()
        with table.open("w", newline="") as file:
            csv.writer(file).writerows((home / row["onnx"], home / row["vnnlib"], arguments.timeout) for row in rows)
        data = mnist_options(arguments.mnist, Path(scratch)) if arguments.mnist else []
        done = measure(
            [*VERE_SPEC, "batch", table, "-o", scratch, "--repair", "--rewrite-region", "--json", *data, *options]
        )
    results = json.loads(done.stdout)["rows"]
    proved = [row for row in results if row["verdict"] == "holds"]
    print(
        f"{home.name}: {len(proved)} of {len(rows)} proved; {damage([row['result']['drift'] for row in proved])}; "
        f"median {statistics.median(row['seconds'] for row in results):.1f} s, {done.seconds:.0f} s in all; "
        f"peak {done.megabytes:.0f} MB"
    )
    for row in results:
        if row not in proved:
            print(f"  {Path(row['onnx']).name} {Path(row['vnnlib']).name}: {(row['result'] or row).get('message')}")
    return len(proved) == len(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="BENCHMARK_DIR")
    parser.add_argument("--only", default="", help="only the rows whose file names hold this text")
    parser.add_argument("--mnist", type=Path, help="keep behaviour on the MNIST test images in this file")
    parser.add_argument("--timeout", type=float, default=120, help="for each instance")
    known, unknown = parser.parse_known_args()
    warm_up()
    sys.exit([run(folder, known, unknown) for folder in known.folders].count(False) > 0)
