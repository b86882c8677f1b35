"""Runs `vere-spec verify` on each row of ../shared/rules/expected.csv, and replays its counterexamples.

The judge reads these rule files' few forms with its own patterns, and runs the models in onnxruntime alone.
"""

import argparse
import gzip
import json
import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from processes import VERE_SPEC, measure, pin, read_csv, warm_up

LIMIT_SECONDS = 20


@cache
def session_of(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    content = model.read_bytes() if model.exists() else gzip.decompress(Path(f"{model}.gz").read_bytes())
    return onnxruntime.InferenceSession(content, options)


def run(model: Path, x: list[float]) -> np.ndarray:
    session = session_of(model)
    (port,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    return session.run(None, {port.name: np.float32(x).reshape(shape)})[0].ravel().astype(float)


def decision(y: np.ndarray) -> int:
    return int(y.argmax() if len(y) > 1 else y[0] > 0)


def domain(folder: Path, text: str, inputs: int) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """The inputs' names, their ranges in float32, and which are whole."""
    if table := re.search(r'inputs from "(.*)" except target', text):
        names = (folder / table[1]).read_text().partition("\n")[0].split(",")[:-1]
        rows = np.loadtxt(folder / table[1], delimiter=",", skiprows=1, dtype=np.float32)[:, :-1]
        return names, rows.min(axis=0), rows.max(axis=0), (rows % 1 == 0).all(axis=0)
    name, lower, upper, whole = re.search(r"inputs? (?:(\w+) )?in (\d+)\.\.(\d+)( whole)?", text).groups()
    return [name], *(np.full(inputs, value) for value in (float(lower), float(upper), bool(whole)))


def breaks(model: Path, rules: Path, found: dict) -> bool:
    """Whether the counterexample lies in the rule's domain and breaks it."""
    folder, text, second = rules.parent, rules.read_text(), found["second"] or found
    x, x2 = np.array(found["x"]), np.array(second["x"])
    names, lower, upper, whole = domain(folder, text, len(x))
    premise, claim = re.search(r"^rule \w+: (?:if (.*) then )?(.*)", text, re.MULTILINE).groups()
    for point in (x, x2):
        if not ((lower <= point) & (point <= upper)).all() or (point[whole] % 1).any():
            return False
        name, sign, limit = premise.split() if premise else (names[0], "<", "inf")
        if (point[names.index(name)] < float(limit)) != {"<": True, ">=": False}[sign]:
            return False
    y, y2, changed = run(model, x), run(model, x2), [names[i] for i in np.flatnonzero(x != x2)]
    match claim.replace("`", "").replace('"', "").split():
        case ["decision", "ignores", name]:
            return changed == [name] and decision(y) != decision(y2)
        case [_, "rises" | "falls" as way, "with", name]:
            return changed == [name] and np.sign((y2 - y).sum() * (x2 - x).sum()) == (-1 if way == "rises" else 1)
        case ["outputs", "match", other, "within", limit]:
            return np.abs(y - run(folder / other, x)).max() > float(limit)
        case ["decision", "matches", other]:
            return decision(y) != decision(run(folder / other, x))
        case ["decision", "is", "steady", "within", radius, "of", points]:
            centres = np.load(folder / points)["x"].reshape(-1, len(x))
            near = centres[np.abs(centres - x).max(axis=1) <= float(radius)]
            return any(decision(run(model, centre)) != decision(y) for centre in near)
        case ["decision", "is", "not", name]:
            return re.search(r"outputs (.*)", text)[1].split(", ")[decision(y)] == name
        case ["y", "<", limit]:
            return y[0] >= float(limit)
    raise ValueError(f"the judge does not know the rule {claim!r}")


def judged(folder: Path, row: dict[str, str], result: dict) -> str:
    """The verdict of what `--json` printed, or what is wrong with it."""
    if "error" in result:
        return "error" if re.match(rf".*{row['rules']}:\d+:", result["error"]) else "error without a line"
    (rule,) = result["properties"]
    for found in filter(None, (each["counterexample"] for each in (rule, *rule["points"]))):
        if not breaks(folder / row["onnx"], folder / row["rules"], found):
            return "false counterexample"
    return rule["verdict"]


def repair_digits(folder: Path) -> str:
    """With the first half of the MNIST test images as `--data`, and the accuracy on the other half."""
    model, images = (
        folder / "../benchmarks/mnist_fc/onnx/mnist-net_256x2.onnx",
        np.load(folder / "../backdoor/mnist_test.npz"),
    )
    x, y, centres = images["x"] / np.float32(255), images["y"], np.load(folder / "digits.npz")["x"]
    with tempfile.TemporaryDirectory() as scratch:
        data, repaired = Path(scratch, "data.npz"), Path(scratch, "repaired.onnx")
        np.savez(data, x=x[:5000], y=y[:5000])
        done = measure([*VERE_SPEC, "repair", model, folder / "digits.rules", "--data", data, "-o", repaired, "--json"])
        summary = f"digits.rules: {json.loads(done.stdout)['status']} in {done.seconds:.1f} s"
        if not repaired.exists():
            return summary
        before, after = (
            np.array([decision(run(each, row)) for row in (*centres, *x[5000:])]) for each in (model, repaired)
        )
    accuracy = (100 * np.mean(each[len(centres) :] == y[5000:]) for each in (before, after))
    kept = (before == after)[: len(centres)].sum()
    return "{}; {} of {} points keep their decision; accuracy {:.2f}% to {:.2f}%".format(
        summary, kept, len(centres), *accuracy
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "rules")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--repair-digits", action="store_true", help="repair digits.rules instead")
    arguments = parser.parse_args()
    pin(arguments.cores)
    warm_up()
    if arguments.repair_digits:
        print(repair_digits(arguments.folder))
        return
    rows, right, times = read_csv(arguments.folder / "expected.csv"), 0, []
    for row in rows:
        files = arguments.folder / row["onnx"], arguments.folder / row["rules"]
        done = measure([*VERE_SPEC, "verify", *files, "--json", "--timeout", LIMIT_SECONDS], quiet=True)
        verdict = judged(arguments.folder, row, json.loads(done.stdout))
        right += verdict == row["expected"] and done.seconds <= LIMIT_SECONDS
        times.append(done.seconds)
        print(f"{row['rules']:28} {row['expected']:9} {verdict:9} {done.seconds:5.1f} s", flush=True)
    print(f"{right} of {len(rows)} right in time; median {np.median(times):.1f} s, slowest {max(times):.1f} s")


if __name__ == "__main__":
    main()
