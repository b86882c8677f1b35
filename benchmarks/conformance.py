"""Run the public VNN-LIB 2.0 conformance suite, PyPI's vnnlib-satisfactory, against vere-spec-solver.

    python -m venv ../suite && ../suite/bin/pip install vnnlib-satisfactory==1.0.1
    python benchmarks/conformance.py --suite ../suite/bin/vnnlib-satisfactory

Lists each case that does not pass, with the solver's reason. Exits with 1 after a wrong answer, or too few passes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import warm_up


def executable(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(found).absolute()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", type=executable, default="vnnlib-satisfactory")
    parser.add_argument("--solver", type=executable, default=str(Path(sys.executable).with_name("vere-spec-solver")))
    parser.add_argument("--least", type=int, default=170, help="the passes that are needed")
    options = parser.parse_args()
    warm_up()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([options.suite, "run", "--solver", options.solver], cwd=folder, stdout=subprocess.DEVNULL)
        report = json.loads(Path(folder, ".vnnlib-satisfactory", "report.json").read_text())
    for case in report["results"]:
        if case["outcome"] != "pass":
            print(f"{case['test_id']}: {case['outcome']}: {(case['error'] or case['stderr']).strip()}")
    for case in report["skipped"]:
        print(f"{case['test_id']}: skipped, since `supports` does not claim {case['missing_op']}")
    summary = report["summary"]
    print(", ".join(f"{count} {name}" for name, count in summary.items()))
    return int(summary["failed"] > 0 or summary["passed"] < options.least)


if __name__ == "__main__":
    sys.exit(main())
