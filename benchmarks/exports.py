"""Models as their exporters wrote them: verify each property, repair the violated ones, and judge that from outside.

    python benchmarks/exports.py ../shared/exports
    python benchmarks/exports.py ../shared/exports --only sklearn --no-repair

A repair gets the model's CSV file as `--data`. The judge uses onnxruntime alone. It samples the property's box for
violations, and on the file's rows compares each output with the original's. Exits with 1 after a wrong verdict, or a
repair that is still violated.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
from processes import VERE_SPEC, measure, pin, read_csv, warm_up

SAMPLES = 5000
TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}


def run(model: Path, x: np.ndarray) -> tuple[np.ndarray, list[tuple]]:
    """[points, Y], and each point's integer and string outputs."""
    session = onnxruntime.InferenceSession(model)
    ports = session.get_inputs()
    shapes = [[size if isinstance(size, int) else 1 for size in port.shape] for port in ports]
    values, labels = [], []
    for point in x:
        parts = zip(ports, shapes, np.split(point, np.cumsum([np.prod(shape) for shape in shapes])[:-1]), strict=True)
        results = session.run(None, {port.name: part.astype(TYPES[port.type]).reshape(s) for port, s, part in parts})
        results = [np.ravel(list(each[0].values()) if isinstance(each, list) else each) for each in results]
        values.append(np.concatenate([each for each in results if each.dtype.kind == "f"]))
        labels.append(tuple(entry for each in results if each.dtype.kind != "f" for entry in each))
    return np.array(values, float), labels


def judge(original: Path, repaired: Path, prop: Path, rows: Path) -> tuple[bool, str]:
    """Whether the repair withstands sampling, and what it changed. The property is a box and one `Y_j >= limit`."""
    text = prop.read_text()
    lower, upper = (np.array(re.findall(rf"\({sign} X_\d+ (\S+?)\)", text), float) for sign in (">=", "<="))
    ((output, limit),) = re.findall(r"\(>= Y_(\d+) (\S+?)\)", text)
    shares = np.random.default_rng(0).uniform(-0.1, 1.1, (SAMPLES, len(lower))).clip(0, 1)
    is_safe = bool((run(repaired, lower + shares * (upper - lower))[0][:, int(output)] < float(limit)).all())
    x = np.loadtxt(rows, delimiter=",", skiprows=1)[:, : len(lower)]
    (before, was), (after, now) = run(original, x), run(repaired, x)
    deviation = np.sqrt(np.square(after - before).mean(axis=0)) / np.maximum(before.std(axis=0), 1e-6)
    kept = f", labels kept {np.mean([a == b for a, b in zip(was, now, strict=True)]):.1%}" * bool(was[0])
    return is_safe, f"deviation {deviation.max():.3f}{kept}"


def try_row(folder: Path, row: dict[str, str], arguments: argparse.Namespace) -> list[str]:
    model, prop = folder / row["onnx"], folder / row["vnnlib"]
    done = measure([*VERE_SPEC, "verify", model, prop, "--json", "-q", "--timeout", arguments.timeout])
    verdict = json.loads(done.stdout).get("verdict", "error")
    outcomes = ["right" if verdict == row["expected"] else "wrong" if verdict in ("holds", "violated") else "undecided"]
    line = f"{prop.stem:40}{outcomes[0]:10}{done.seconds:5.1f} s"
    if row["expected"] == "violated" and not arguments.no_repair:
        with tempfile.TemporaryDirectory() as scratch:
            output, rows = Path(scratch, "repaired.onnx"), model.with_suffix(".csv")
            options = ["--data", rows, "-o", output, "--timeout", arguments.repair_timeout, "--json", "-q"]
            options += ["--method", arguments.method]
            done = measure([*VERE_SPEC, "repair", model, prop, *options])
            if (result := json.loads(done.stdout)).get("exit_code") == 0:
                is_safe, detail = judge(model, output, prop, rows)
                outcomes.append("repaired" if is_safe else "still violated")
            else:
                outcomes.append("not repaired")
                detail = result.get("message") or result["error"]
        line += f"  {outcomes[1]:15}{done.seconds:5.1f} s  {detail[:110]}"
    print(line, flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds expected.csv")
    parser.add_argument("--only", default="", help="a regular expression for the properties' file names")
    parser.add_argument("--no-repair", action="store_true")
    parser.add_argument("--method", default="auto", help="of the repairs")
    parser.add_argument("--timeout", type=float, default=20, help="for each verdict")
    parser.add_argument("--repair-timeout", type=float, default=120)
    parser.add_argument("--cores", type=int, help="pin everything to this many")
    arguments = parser.parse_args()
    rows = [row for row in read_csv(arguments.folder / "expected.csv") if re.search(arguments.only, row["vnnlib"])]
    pin(arguments.cores)
    warm_up()
    counts = Counter(outcome for row in rows for outcome in try_row(arguments.folder, row, arguments))
    print(f"{len(rows)} properties:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(bool(counts["wrong"] or counts["still violated"]))


if __name__ == "__main__":
    sys.exit(main())
