"""Work that never looks at the clock is ended all the same, with what is known and no half-done file."""

import json
import subprocess
import sys

import numpy as np
import pytest
from commands import write_table
from properties import write_query

import vere_spec
from vere_spec.suites import workers

pytestmark = pytest.mark.usefixtures("toys")

STALL = """
import time
from importlib import import_module
from vere_spec import watchdog
module = import_module("vere_spec.{module}")
real = module.{name}
def stall(*args, **kwargs):
    if {when}:
        with watchdog._changed:  # the limit passes at this moment, however slow the machine is
            watchdog._state.deadline = 0.0
            watchdog._changed.notify()
        time.sleep({seconds})
    return real(*args, **kwargs)
module.{name} = stall
"""


def stalling(function, when="True", seconds=600):
    module, name = function.rsplit(".", 1)
    return STALL.format(module=module, name=name, when=when, seconds=seconds)


def run(setup, words, program="main"):
    script = f"{setup}\nfrom vere_spec.cli.{program} import main; main()"
    command = [sys.executable, "-c", script, *words.split(), "--timeout", "500"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_verdicts_that_were_reached_are_kept_and_reported(toys):
    setup = stalling("search.decide.Verification", "args[1].path.name == 'unsafe.vnnlib'")
    done = run(setup, "verify toy.onnx safe.vnnlib unsafe.vnnlib --json --result r --junit j.xml --report r.html")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (3, "unknown")
    assert [(p["verdict"], p["timed_out"]) for p in result["properties"]] == [("holds", False), ("unknown", True)]
    assert (toys / "r").read_text() == "timeout\n" and 'failures="1"' in (toys / "j.xml").read_text()
    assert "no pictures, because time ran out" in (toys / "r.html").read_text()


def test_slow_pictures_cost_no_verdict(toys):
    done = run(
        stalling("reports.pictures.sections"), "verify toy.onnx unsafe.vnnlib --result /dev/stdout --report r.html"
    )
    assert done.returncode == 1 and done.stdout.split().count("sat") == 1
    assert "no pictures, because time ran out" in (toys / "r.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "verify toy.onnx safe.vnnlib",
        "falsify toy.onnx unsafe.vnnlib -o out.npz",
        "repair toy.onnx unsafe.vnnlib",
        "check toy.onnx toy.onnx safe.vnnlib",
        "patch toy.onnx points.npz -o out.onnx",
        "backdoor toy.onnx --clean a.npz --poisoned b.npz -o out.onnx",
        "watermark toy.onnx marks.npz",
    ],
)
def test_the_limit_covers_loading(toys, words):
    before = set(toys.iterdir())
    done = run(stalling("network.storage._parse"), f"{words} --json")
    assert done.returncode == json.loads(done.stdout)["exit_code"] == 3 and "time ran out" in done.stdout
    assert set(toys.iterdir()) == before


UNGATED = "repair toy.onnx unsafe.vnnlib -o out.onnx --min-agreement 0 --max-deviation inf --json --report r.html"


def test_a_repair_that_is_not_measured_is_not_written(toys):
    done = run(stalling("repairer.loop.measure_drift"), UNGATED)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (3, "timeout") and not (toys / "out.onnx").exists()


def test_a_proved_and_gated_repair_is_not_lost_to_further_metrics():
    result = json.loads(run(stalling("api.comparison.measure_safety"), UNGATED).stdout)
    assert (result["exit_code"], result["status"], result["safety"]) == (0, "repaired", None) and result["drift"]
    assert vere_spec.verify("out.onnx", "unsafe.vnnlib").verdict == "holds"


@pytest.mark.parametrize(("step", "code"), [("measure_drift", 3), ("measure_safety", 0)])
def test_a_check_passes_only_once_it_has_measured(step, code):
    done = run(stalling(f"api.comparison.{step}"), "check toy.onnx toy.onnx safe.vnnlib --report r.html")
    assert done.returncode == code and done.stdout.split()[0] == ("missed" if code else "passed")


def test_falsify_keeps_its_first_counterexample():
    done = run(stalling("api.verification.counterexamples"), "falsify toy.onnx unsafe.vnnlib -o out.npz --json")
    assert (done.returncode, json.loads(done.stdout)["found"]) == (1, 1) and np.load("out.npz")["outputs"][0, 0] >= 0.99


def test_a_write_is_never_cut_short():
    setup = stalling("api.verification.write_atomically", seconds=0.5)
    done = run(setup, "falsify toy.onnx unsafe.vnnlib -o out.npz -n 20 --json")
    assert json.loads(done.stdout)["found"] == len(np.load("out.npz")["x"]) == 20


def test_the_solver_answers_timed_out(toys):
    write_query(toys / "query.vnnlib", 2.0)
    done = run(stalling("api.queries.decide"), "verify query.vnnlib --network net=toy.onnx", "solver")
    assert (done.returncode, done.stdout) == (0, "timed-out\n")


def test_a_stalled_row_has_a_result_and_the_next_a_new_worker(toys, monkeypatch):
    setup = stalling("search.decide.Verification", "args[1].path.name == 'unsafe.vnnlib'")
    monkeypatch.setattr(
        workers, "COMMAND", (sys.executable, "-c", f"{setup}\nimport_module('vere_spec.suites.serve').serve()")
    )
    stalled, other = vere_spec.batch(
        write_table(toys, "toy.onnx unsafe.vnnlib 500", "toy.onnx safe.vnnlib 400"), "out", jobs=1
    ).rows
    assert (stalled.verdict, other.verdict) == ("unknown", "holds") and stalled.result["properties"][0]["timed_out"]
