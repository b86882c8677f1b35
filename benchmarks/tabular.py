"""Repairs of tabular models, judged from outside on test rows that no repair sees. Exits with 1 if one harms a model.

    python benchmarks/tabular.py ../shared/tabular                # the bare command
    python benchmarks/tabular.py ../shared/tabular --rows all     # with the training rows as --data
    python benchmarks/tabular.py FOLDER --rows 60 --method lp     # tasks from draw_tabular.py
    python benchmarks/tabular.py ../shared/tabular --method guard

`fine` is a repair that exits with 0 and that `real_damage.py` does not call harmed. It is `wrong` if `judge.py` finds a
violation, or a changed graph that no `--method guard` asked for. Options that this script does not know
are passed on to vere-spec.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from processes import VERE_SPEC, measure, pin, read_csv, refusal, tally, warm_up


def run(folder: Path, task: dict[str, str], arguments: argparse.Namespace, options: list[str]) -> tuple[str, float]:
    model, rule, train, test = (folder / task[name] for name in ("onnx", "vnnlib", "train", "test"))
    with tempfile.TemporaryDirectory() as scratch:
        output, data = Path(scratch, "repaired.onnx"), []
        if arguments.rows:
            lines = train.read_text().splitlines(keepends=True)
            data = ["--data", Path(scratch, train.name)]
            data[1].write_text("".join(lines if arguments.rows == "all" else lines[: 1 + int(arguments.rows)]))
        stated = ["--decision", task["decision"]] * arguments.state_decision
        done = measure([*VERE_SPEC, "repair", model, rule, "-o", output, "--json", "-q", *data, *stated, *options])
        result = json.loads(done.stdout)
        if result.get("exit_code") == 0:
            judge = [sys.executable, arguments.tools / "real_damage.py", model, output, rule, test, task["decision"]]
            damage = json.loads(measure(judge).stdout)
            outcome = "harmed" if damage.pop("harmed") else "fine"
            search = [sys.executable, arguments.tools / "judge.py", model, output, rule, "--samples", arguments.samples]
            found = json.loads(measure(search).stdout)
            damage["lowest margin"] = min(found["lowest_margin"].values())
            if not damage["lowest margin"] > 0 or not (found["same_graph"] or result["method"] == "guard"):
                outcome = "wrong"
            detail = ", ".join(f"{name} {value:.4g}" for name, value in damage.items())
        else:
            outcome, detail = refusal(result)
    print(f"{rule.stem:14}{outcome:9}{done.seconds:5.1f} s  {detail[:130]}", flush=True)
    return outcome, done.seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="holds tasks.csv")
    parser.add_argument("--rows", help="give the first so many training rows, or all, as --data")
    parser.add_argument("--state-decision", action="store_true", help="give each task's --decision")
    parser.add_argument("--only", default="", help="a regular expression for the rules' file names")
    parser.add_argument("--samples", type=int, default=20_000, help="for judge.py's search")
    parser.add_argument("--cores", type=int, help="pin everything to this many")
    parser.add_argument("--tools", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "tools")
    arguments, options = parser.parse_known_args()
    tasks = [task for task in read_csv(arguments.folder / "tasks.csv") if re.search(arguments.only, task["vnnlib"])]
    pin(arguments.cores)
    warm_up()
    results = [run(arguments.folder, task, arguments, options) for task in tasks or sys.exit("no task was selected")]
    counts = tally(results, "fine", "harmed")
    return int(bool(counts["harmed"] or counts["wrong"] or counts["error"]))


if __name__ == "__main__":
    sys.exit(main())
