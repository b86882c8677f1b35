"""The commands as a user meets them: help, progress, failures, pipes and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import command

import vere_spec
from vere_spec.budget import Budget
from vere_spec.cli import progress, solver
from vere_spec.cli.main import app

COMMANDS = ("demo", "verify", "falsify", "repair", "check", "batch", "patch", "watermark", "backdoor")
PAGES = [(app, words) for words in ("", *COMMANDS, "compile", "acasxu", "acasxu verify", "acasxu repair")]
PAGES += [(solver.app, words) for words in ("", "verify", "supports")]

pytestmark = pytest.mark.usefixtures("toys")


def start(*words, setup="", **streams):
    """The real program, after the statements `setup`."""
    script = f"import vere_spec, vere_spec.cli.main\n{setup}\nvere_spec.cli.main.main()"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, "-c", script, *words], text=True, **streams)


@pytest.mark.parametrize(("program", "words"), PAGES)
def test_each_help_has_an_example_and_fits(program, words):
    text = command(*words.split(), "--help", app=program).stdout
    assert words in text.split("Example", 1)[1].splitlines()[1]
    assert max(map(len, text.splitlines())) <= 80 and "list[" not in text


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("repair --help", "numpy rich onnx"),
        ("verify toy.onnx safe.vnnlib", "torch scipy numba matplotlib jinja2 dask pooch vere_spec.suites"),
    ],
)
def test_a_command_imports_only_what_it_needs(words, unwanted):
    vere_spec.verify("toy.onnx", "safe.vnnlib")  # the first run compiles
    process = start(*words.split(), setup="import atexit, sys; atexit.register(lambda: print(*sys.modules))")
    loaded = set(process.communicate()[0].splitlines()[-1].split())
    assert process.returncode == 0 and "click" in loaded and not loaded & set(unwanted.split())


@pytest.mark.parametrize(
    "words",
    ["verify toy.onnx", "verify toy.onnx gone.vnnlib", "verify a b --seed x", "nonsense", "batch a -o b --layer 1"],
)
def test_a_failure_is_one_json_object(words):
    ran = command(*words.split(), "--json")
    printed = json.loads(ran.stdout)
    assert ran.exit_code == printed["exit_code"] == 2 and printed["error"] in ran.stderr


def test_a_library_cannot_print_into_the_json():
    setup = (
        "import os; real = vere_spec.verify\nvere_spec.verify = lambda *a, **k: os.write(1, b'noise') and real(*a, **k)"
    )
    out, err = start("verify", "toy.onnx", "safe.vnnlib", "--json", setup=setup).communicate()
    assert json.loads(out)["verdict"] == "holds" and "noise" in err


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_report_on_stdout_does_not_replace_the_log(toys, mode):
    with (toys / "log").open(mode) as log:
        print("earlier", file=log, flush=True)
        start("verify", "toy.onnx", "safe.vnnlib", "--result", "/dev/stdout", stdout=log).communicate()
    assert (toys / "log").read_text().split()[:3] == ["earlier", "unsat", "holds"]


def test_a_closed_pipe_keeps_the_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    process = start("verify", "toy.onnx", "safe.vnnlib", "--quiet", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 0)


@pytest.mark.parametrize("reaction", ["raise", "raise ImportError", "time.sleep(600)"])
def test_ctrl_c_ends_the_work_whatever_a_library_makes_of_it(reaction):
    setup = f"""
import sys, time
def work(*_, **__):
    try:
        print("working", file=sys.stderr, flush=True)
        time.sleep(600)
    except KeyboardInterrupt:
        {reaction}
vere_spec.verify = work
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
"""
    process = start("verify", "a", "b", "--json", "--quiet", setup=setup)
    assert process.stderr.readline() == "working\n"
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=120)
    assert (process.returncode, json.loads(out)["exit_code"], err) == (130, 130, "error: interrupted\n")


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch])
def test_the_demo_leaves_a_folder_with_a_clash_alone(toys, make):
    make(toys / "airspace.vnnlib")
    assert command("demo", "-o", toys).exit_code == 2 and not (toys / "avoid.onnx").exists()


def test_every_step_of_a_round_names_it():
    steps = []
    vere_spec.demo("demo", progress=lambda step, share: steps.append((step, share)))
    first = next(number for number, (step, _) in enumerate(steps) if step.startswith("Round 1: "))
    assert all(step.startswith("Round ") for step, _ in steps[first:-1]) and steps[-1][0] == "Measuring"
    assert any("proving" in step and share == 1 for step, share in steps[first:])


def test_the_progress_line(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.watchdog, "now", lambda: now[0])
    limited, free = progress.ProgressLine(600, redraws=True), progress.ProgressLine(None, redraws=False)
    budget = Budget(progress=limited)
    budget.report("Changing weights", stage="Round 12")
    free("10 of 50 rows", 0.2)
    now[0] = 19
    budget.capped(5).report("Proving, 12,345,678 boxes", 0.99999)
    free("20 of 50 rows", 0.4)
    assert limited.text(79) == "Round 12: proving, 12,345,678 boxes  [#########.] 99.9% (at most 9:41 left)"
    assert free.text(79) == "20 of 50 rows  40.0% (about 0:57 left)"
    limited("\x1b[2J" * 50, 0.5)
    assert len(limited.text(79)) == 79 and limited.text(79).isprintable() and limited.text(79).endswith("left)")
