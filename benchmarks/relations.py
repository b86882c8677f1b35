"""Repairs of fairness and monotonicity rules by the bare command, judged with onnxruntime alone.

    python benchmarks/relations.py ../shared/rules
    python benchmarks/relations.py FOLDER            # tasks from draw_relations.py

The judge searches each written model for a pair of inputs that breaks a rule, and compares it with the original on the
test rows that lie beside the rule file's training rows. `fine` keeps 95% of their decisions, and loses at most 1.5
points of accuracy; a regressor's outputs move by at most 0.12 of their spread. Exits with 1 if a written model breaks a
rule. Options that this script does not know are passed on to vere-spec.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from processes import VERE_SPEC, measure, pin, read_csv, refusal, tally, warm_up

RULE = re.compile(
    r"^rule \w+: (?:if (?P<conditions>.+) then )?(?P<subject>\w+) (?P<verb>ignores|rises|falls|is not|is)(?: with)? "
    r"(?P<object>`.+`|\w+)(?: within (?P<tolerance>\S+))?$",
    re.MULTILINE,
)
PAIRS, CLIMBERS, ROUNDS = 50_000, 1000, 30
ROUNDING = 1e-4
"""How far an output may go the wrong way, as a share of its largest size."""


class Runner:
    def __init__(self, path: Path) -> None:
        proto = onnx.load(path)
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        self.threshold = 0.5 if proto.graph.node[-1].op_type == "Sigmoid" else 0.0
        self.graph = [node.op_type for node in proto.graph.node]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.session.run(None, {self.session.get_inputs()[0].name: x.astype(np.float32)})[-1].reshape(len(x), -1)

    def scores(self, x: np.ndarray) -> np.ndarray:
        y = self(x)
        return y if y.shape[1] > 1 else np.column_stack([np.full(len(y), self.threshold), y])


def is_broken(model: Runner, rule: re.Match[str], columns: list[str], outputs: list[str], rows: np.ndarray) -> bool:
    """Whether sampling, from the rows and from their box, and then hill climbing find a pair that breaks the rule."""
    rng, lower, upper, whole = np.random.default_rng(0), rows.min(axis=0), rows.max(axis=0), ~(rows % 1).any(axis=0)
    for name, comparison, limit in re.findall(r"(`.+?`|\w+) ([<>]=) (\S+)", rule["conditions"] or ""):
        (lower if comparison == ">=" else upper)[columns.index(name.strip("`"))] = float(limit)
    is_ordinary, tolerance = rule["verb"].startswith("is"), float(rule["tolerance"] or 0)
    varied = np.array([not is_ordinary and name == rule["object"].strip("`") for name in columns])

    def inside(pairs: np.ndarray) -> np.ndarray:
        pairs = np.where(whole, np.rint(pairs), pairs).clip(lower, upper)
        return np.sort(np.where(varied, pairs, pairs[0]), axis=0)

    def harm(pairs: np.ndarray) -> np.ndarray:
        """Positive where the rule is broken."""
        if rule["subject"] != "decision":
            first, second = (model(x)[:, outputs.index(rule["subject"])] for x in pairs)
            wrong = {"rises": first - second, "falls": second - first}.get(rule["verb"], np.abs(first - second))
            return wrong - (tolerance or ROUNDING * np.abs(first).max())
        first, second = map(model.scores, pairs)
        classes = outputs if len(outputs) > 1 else ["negative", "positive"]
        chosen = np.arange(len(classes)) == (classes.index(rule["object"]) if is_ordinary else first.argmax(1)[:, None])
        behind = np.where(chosen, -np.inf, second).max(axis=1) - np.where(chosen, second, -np.inf).max(axis=1)
        return -behind if rule["verb"] == "is not" else behind

    pairs = rng.uniform(lower, upper, (2, PAIRS, len(lower)))
    pairs[0, : len(rows)] = rows[:PAIRS]
    pairs = inside(pairs)
    pairs = pairs[:, np.argsort(-harm(pairs))[:CLIMBERS]]
    for reach in np.geomspace(0.5, 0.005, ROUNDS):
        steps = reach * (upper - lower) * rng.normal(size=pairs.shape) * (rng.random(pairs.shape) < 0.3)
        moved = inside(pairs + steps)
        pairs = np.where((harm(moved) > harm(pairs))[:, None], moved, pairs)
    return bool(harm(pairs).max() > 0)


def judge(original: Path, repaired: Path, rules: Path) -> tuple[str, str]:
    old, new, text = Runner(original), Runner(repaired), rules.read_text()
    train = rules.parent / re.findall(r'inputs from "(.+)"', text)[0]
    columns, outputs = list(read_csv(train)[0])[:-1], re.findall(r"^outputs (.+)", text, re.MULTILINE)[0].split(", ")
    rows, test = (
        np.loadtxt(str(train).replace(".train.", part), delimiter=",", skiprows=1) for part in (".train.", ".test.")
    )
    for rule in RULE.finditer(text):
        if old.graph != new.graph or is_broken(new, rule, columns, outputs, rows[:, :-1]):
            return "wrong", rule[0]
    x, labels = test[:, :-1], test[:, -1]
    if labels.max() >= max(2, len(outputs)):
        deviation = np.sqrt(np.square(new(x) - old(x)).mean()) / old(x).std()
        return "fine" if deviation <= 0.12 else "harmed", f"deviation {deviation:.3f}"
    before, after = (model.scores(x).argmax(axis=1) for model in (old, new))
    kept, lost = 100 * (before == after).mean(), 100 * ((before == labels).mean() - (after == labels).mean())
    return "fine" if kept >= 95 and lost <= 1.5 else "harmed", f"{kept:.2f}% kept, {lost:.2f} points of accuracy lost"


def run(model: Path, rules: Path, options: list[str]) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "repaired.onnx")
        done = measure([*VERE_SPEC, "repair", model, rules, "-o", output, "--json", "-q", *options])
        result = json.loads(done.stdout)
        if result.get("exit_code") == 0 and result["verdict"] == "holds":
            outcome, detail = judge(model, output, rules)
        else:
            outcome, detail = refusal(result)
    print(f"{rules.stem:26}{outcome:9}{done.seconds:5.1f} s  {detail[:130]}", flush=True)
    return outcome, done.seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="holds expected.csv")
    parser.add_argument("--only", default="", help="a regular expression for the rules' file names")
    parser.add_argument("--cores", type=int, help="pin everything to this many")
    arguments, options = parser.parse_known_args()
    rows = [row for row in read_csv(arguments.folder / "expected.csv") if re.search(arguments.only, row["rules"])]
    tasks = [
        (arguments.folder / row["onnx"], arguments.folder / row["rules"])
        for row in rows
        if _is_task(row, arguments.folder)
    ]
    pin(arguments.cores)
    warm_up()
    results = [run(*task, options) for task in tasks or sys.exit("no task was selected")]
    counts = tally(results, "fine", "harmed", "wrong")
    return int(bool(counts["wrong"] or counts["error"]))


def _is_task(row: dict[str, str], folder: Path) -> bool:
    """A trained model that may break a rule over two runs. The others in the folder are made by hand."""
    has_pairs = re.search("ignores|rises|falls", (folder / row["rules"]).read_text())
    return bool(has_pairs) and Path(row["onnx"]).parent.name == "models"


if __name__ == "__main__":
    sys.exit(main())
