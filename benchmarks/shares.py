"""Runs `vere-spec verify` on the fairness rules of ../shared/rules, and judges its shares by sampling."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from processes import VERE_SPEC, measure, pin, read_csv
from rules import domain, session_of

SAMPLES = 1_000_000
FAIRQUANT = {"AC-1": 91.65, "AC-3": 36.34, "AC-5": 21.00, "AC-7": 32.15}
"""The percentages that FairQuant certifies as fair."""


def sampled(model: Path, rules: Path) -> tuple[float, float]:
    """The percentage of the grid that is unfair, and five standard errors of it."""
    session, text = session_of(model), rules.read_text()
    (port,) = session.get_inputs()
    names, lower, upper, _ = domain(rules.parent, text, port.shape[-1])
    ignored = names.index(re.search(r"decision ignores (\S+)", text)[1])
    x = np.random.default_rng(0).integers(lower, upper + 1, (SAMPLES, len(names))).astype(np.float32)
    decisions = []
    for value in np.arange(lower[ignored], upper[ignored] + 1):
        x[:, ignored] = value
        parts = np.array_split(x, SAMPLES if port.shape[0] == 1 else 100)
        decisions.append(np.concatenate([session.run(None, {port.name: part})[0] for part in parts]).ravel() > 0)
    share = (np.min(decisions, axis=0) != np.max(decisions, axis=0)).mean()
    return 100 * share, 500 * np.sqrt(share * (1 - share) / SAMPLES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "rules")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--only", default="", help="a pattern for the models' names")
    parser.add_argument("--timeouts", nargs="+", default=["default", "2", "60"])
    arguments = parser.parse_args()
    pin(arguments.cores)
    rows = read_csv(arguments.folder / "expected.csv")
    tasks = [
        (arguments.folder / row["onnx"], arguments.folder / row["rules"])
        for row in rows
        if row["rules"].endswith("_fair.rules")
        and "violated" in row.values()
        and re.search(arguments.only, row["onnx"])
    ]
    measure([*VERE_SPEC, "verify", *tasks[0], "--shares", 0.1])  # the first run's compile belongs to no measurement
    print("model  --timeout  seconds   fair  unfair  undecided  sampled unfair  FairQuant")
    for model, rules in tasks:
        unfair, error = sampled(model, rules)
        for timeout in arguments.timeouts:
            done = measure(
                [*VERE_SPEC, "verify", model, rules, "--json", *["--timeout", timeout] * (timeout != "default")]
            )
            shares = json.loads(done.stdout)["properties"][0]["shares"] or {"fair": 0, "unfair": 0, "undecided": 100}
            is_sound = shares["unfair"] - error <= unfair <= 100 - shares["fair"] + error
            figures = "{fair:6.2f} {unfair:7.2f} {undecided:10.2f}".format(**shares)
            known = f"{unfair:15.2f} {FAIRQUANT.get(model.stem, ''):>10}{'' if is_sound else '  CONTRADICTED'}"
            print(f"{model.stem:6} {timeout:>9} {done.seconds:8.1f} {figures} {known}", flush=True)


if __name__ == "__main__":
    main()
