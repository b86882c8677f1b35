"""Small tabular networks with 10 to 30 free inputs: the command line, beside a plain big-M MILP in HiGHS.

    python benchmarks/proofs.py ../shared/tabular/proofs [--timeout 60] [--no-milp]

The MILP has LP-tightened bounds, works over the real numbers, and is timed without start-up or loading.
A counterexample is replayed in onnxruntime. Exits with 1 unless vere-spec gives every verdict of expected.csv.
"""

import argparse
import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import onnxruntime
from campaign import milp
from processes import VERE_SPEC, measure, read_csv, warm_up
from scipy import optimize

from vere_spec.network.model import Model
from vere_spec.operators import Relu
from vere_spec.spec.region import Region
from vere_spec.spec.vnnlib import read_property


class TightenedProgram(milp.Program):
    def solve(self, objective: np.ndarray, rows: list[np.ndarray], **arguments: object) -> optimize.OptimizeResult:
        constraints = optimize.LinearConstraint(np.array([*self.not_positive, *rows]), ub=0)
        return optimize.milp(objective, constraints=constraints, bounds=(self.lower, self.upper), **arguments)

    def span(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = super().span(rows)
        if rows.ndim > 1 or not low < 0 < high or not self.not_positive:
            return low, high
        return self.solve(rows, []).fun, -self.solve(-rows, []).fun


def milp_verdict(model: Model, region: Region, timeout: float) -> str:
    neurons = sum(node.size for node in model.network.nodes[1:] if isinstance(node.operator, Relu))
    milp.WIDTH = 1 + len(region.lower) + 2 * neurons
    program = TightenedProgram(model.network, region.lower, region.upper)
    on_outputs, on_inputs, offset, clauses = region.bad_case_on_box()
    atoms = on_outputs @ program.y + on_inputs @ program.x + np.outer(offset, program.one)
    options = {"time_limit": timeout, "mip_rel_gap": np.inf}  # any violation will do
    results = [
        program.solve(atoms[clause[0]], list(atoms[clause]), integrality=program.integral, options=options)
        for clause in clauses
    ]
    if any(result.x is not None for result in results):
        return "violated"
    return "holds" if all(result.status == 2 for result in results) else "unknown"


def our_verdict(model: Path, prop: Path, region: Region, timeout: float) -> tuple[str, float]:
    run = measure([*VERE_SPEC, "verify", model, prop, "--timeout", timeout, "--json", "--quiet"], quiet=True)
    [result] = json.loads(run.stdout)["properties"]
    if result["verdict"] == "violated":
        session, x = onnxruntime.InferenceSession(model), np.array([result["counterexample"]["x"]], np.float32)
        y = session.run(None, {session.get_inputs()[0].name: x})[0].reshape(1, -1)
        if not (region.contains(x) & (region.condition.margin(x, y) <= 0)).all():
            return "false counterexample", run.seconds
    return result["verdict"], run.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--no-milp", action="store_true")
    options = parser.parse_args()
    rows, totals, right = read_csv(options.folder / "expected.csv"), np.zeros(2), 0
    warm_up()
    print("| model | expected | vere-spec | s | HiGHS | s |\n|---|---|---|---|---|---|")
    for row in rows:
        model, prop = options.folder / row["onnx"], options.folder / row["vnnlib"]
        [region], loaded = read_property(prop).regions, Model.load(model)
        ours, seconds = our_verdict(model, prop, region, options.timeout)
        started = time.monotonic()
        theirs = "-" if options.no_milp else milp_verdict(loaded, region, options.timeout)
        times = seconds, time.monotonic() - started
        totals, right = totals + times, right + (ours == row["expected"])
        print(f"| {model.stem} | {row['expected']} | {ours} | {times[0]:.2f} | {theirs} | {times[1]:.2f} |", flush=True)
    print(f"| all | | {right} of {len(rows)} | {totals[0]:.2f} | | {totals[1]:.2f} |")
    return int(right < len(rows))


if __name__ == "__main__":
    sys.exit(main())
