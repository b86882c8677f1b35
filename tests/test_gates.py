import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from commands import command
from models import save_toy_with_side_file
from properties import write_query

import vere_spec
from vere_spec.bounds.compiled import build, native
from vere_spec.budget import Budget
from vere_spec.cli import solver
from vere_spec.testing import assert_holds

REPORTS = "--result", "result.txt", "--junit", "junit.xml", "--summary", "summary.md"
SCRIPTS = Path(__file__).resolve().parents[1] / "vnncomp"

pytestmark = pytest.mark.usefixtures("toys")


def solve(*words, model="net=toy.onnx"):
    return command("verify", "query.vnnlib", "--network", model, *words, app=solver.app)


@pytest.mark.parametrize(
    ("words", "code", "answer", "marks"),
    [
        (["safe.vnnlib"], 0, "unsat", []),
        (["safe.vnnlib", "unsafe.vnnlib"], 1, "sat", [("failure", "violated")]),
        (["safe.vnnlib", "--timeout", 0], 3, "timeout", [("failure", "unknown")]),
        (["missing.vnnlib"], 2, "error", [("error", "error")]),
    ],
)
def test_only_holds_passes_a_gate(words, code, answer, marks):
    command("verify", "toy.onnx", "safe.vnnlib", *REPORTS)
    assert command("verify", "toy.onnx", *words, *REPORTS).exit_code == code
    assert Path("result.txt").read_text().splitlines()[0] == answer
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert [(mark.tag, mark.get("type")) for mark in suite.findall("testcase/*")] == marks
    assert int(suite.get("failures")) + int(suite.get("errors")) == len(marks)
    assert ("passed" in Path("summary.md").read_text()) == (code == 0)


def test_the_witness_reads_back_exactly():
    result = vere_spec.verify("toy.onnx", "unsafe.vnnlib")
    vere_spec.write_reports(result, result="result.txt")
    text = Path("result.txt").read_text()
    assert re.fullmatch(r"sat\n\(\(X_0 \S+\)\n \(X_1 \S+\)\n \(Y_0 \S+\)\n \(Y_1 \S+\)\)\n", text)
    assert list(map(float, re.findall(r"_\d ([-.\d]+)\)", text))) == result.counterexample.x + result.counterexample.y


@pytest.mark.parametrize("target", ["split.onnx", "split.onnx.data", "safe.vnnlib", "safe.vnnlib/x", ".", "junit.xml"])
def test_a_bad_output_is_refused_before_the_work(target):
    save_toy_with_side_file(Path("split.onnx"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = command("verify", "split.onnx", "safe.vnnlib", "--junit", "junit.xml", "--result", target)
    assert (done.exit_code, done.stdout) == (2, "")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_does_not_hide_the_verdict():
    done = command("verify", "toy.onnx", "safe.vnnlib", "--result", "/dev/full", "--junit", "junit.xml")
    assert done.exit_code == 2 and "holds" in done.stdout and "No space" in done.stderr and Path("junit.xml").exists()


def test_the_assertion_fails_unless_proved():
    assert assert_holds("toy.onnx", "safe.vnnlib").verdict == "holds"
    with pytest.raises(AssertionError, match=r"(?s)violated +unsafe.vnnlib.*X = "):
        assert_holds("toy.onnx", "safe.vnnlib", "unsafe.vnnlib")
    with pytest.raises(AssertionError, match="unknown"):
        assert_holds("toy.onnx", "safe.vnnlib", timeout=0)


@pytest.mark.parametrize(("prop", "answer"), [("unsafe.vnnlib", "sat"), ("missing.vnnlib", "error")])
def test_the_competitions_script_exits_with_0(prop, answer, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run([SCRIPTS / "run_instance.sh", "v1", "toy", "toy.onnx", prop, "my result", "60"], check=True)
    assert Path("my result").read_text().splitlines()[0] == answer


def test_preparing_an_instance_compiles_every_part(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run([SCRIPTS / "prepare_instance.sh", "v1", "toy", "none", "none"], check=True)
    monkeypatch.setattr(native, "_object_file", pytest.fail)
    kinds = [*build._ENTRIES, native.RECORDED + "inputs", native.RECORDED + "neurons"]
    assert native._link(Budget(), kinds).keys() == set(native.KINDS)


def test_the_solver_lists_or_serialises_an_assignment():
    write_query(Path("query.vnnlib"), 0.99)
    done = solve()
    answer, x, x0, x1, y, y0, y1 = done.stdout.splitlines()
    assert (done.exit_code, answer, x, y) == (0, "sat", "x float32 [1,2]", "y float32 [1,2]")
    assert 0.99 <= float(x0) == float(y0) <= 1 and max(float(x1), 0) == float(y1)
    assert solve("--serialise-assignments", "tensors").stdout == "sat\n"
    stored = onnx.numpy_helper.to_array(onnx.load_tensor("tensors/x.pb"))
    np.testing.assert_array_equal(stored, np.array([[x0, x1]], np.float32), strict=True)
    command("verify", "toy.onnx", "query.vnnlib", "--result", "result.txt")
    assert Path("result.txt").read_text() == done.stdout


@pytest.mark.parametrize(
    ("kind", "threshold", "words", "answer"),
    [
        ("float32", "1.5", [], "unsat"),
        ("float32", "1.5", ["--timeout", 0], "timed-out"),
        ("real", "1.0000002", [], "unsat"),
        ("float32", "1.0000002", ["--timeout", 20], "unknown"),
    ],
)
def test_the_querys_type_chooses_the_arithmetic(kind, threshold, words, answer):
    write_query(Path("query.vnnlib"), threshold, kind)
    done = solve(*words)
    assert (done.exit_code, done.stdout) == (0, f"{answer}\n")


@pytest.mark.parametrize(
    ("query", "model", "words", "message"),
    [
        ({"kind": "float64"}, "net=toy.onnx", [], "but it is float32"),
        ({"shape": "2"}, "net=toy.onnx", [], "shape [2]"),
        ({}, "other=toy.onnx", [], "declares the network 'net'"),
        ({}, "toy.onnx", [], "NAME=MODEL"),
        ({}, "net=toy.onnx", ["--network", "second=toy.onnx"], "one for each network"),
        (None, "net=toy.onnx", [], "not a VNN-LIB 2.0"),
    ],
)
def test_the_solver_refuses_a_mismatch(query, model, words, message):
    Path("safe.vnnlib").rename("query.vnnlib")
    if query is not None:
        write_query(Path("query.vnnlib"), 1.5, **query)
    done = solve(*words, model=model)
    assert (done.exit_code, done.stdout) == (2, "") and message in done.stderr


def test_the_solver_takes_a_time_limit_with_a_fraction(toys):
    write_query(toys / "query.vnnlib", 2.0)
    assert solve("--timeout", "20.0").stdout == "unsat\n" and solve("--timeout", "nan").exit_code == 2


def test_the_solver_describes_itself():
    def ask(*words):
        return command(*words, app=solver.app).stdout.splitlines()

    assert ask("--name") == ["vere-spec"] and ask("--version") == [vere_spec.__version__]
    assert len(solver.CAPABILITIES) == 11 and all(ask("supports", flag) for flag in solver.CAPABILITIES)
    lowest, highest = map(int, ask("supports", "--onnx-opset-versions"))
    assert lowest <= 8 and 21 <= highest <= onnx.defs.onnx_opset_version()
    assert all(map(onnx.defs.has, ask("supports", "--onnx-operators")))
    assert command("supports", "--colours", app=solver.app).exit_code == 2


def test_a_repair_is_not_reported_as_a_pass():
    failed = vere_spec.repair("toy.onnx", "unsafe.vnnlib", max_deviation=0)
    assert failed.status == "failed"
    with pytest.raises(vere_spec.InputError, match="RepairResult"):
        vere_spec.write_reports(failed, summary="summary.md", junit="junit.xml")
    assert not Path("summary.md").exists() and not Path("junit.xml").exists()


@pytest.mark.parametrize(
    "words",
    [
        "verify toy.onnx --junit unsafe.vnnlib safe.vnnlib",
        "verify --summary toy.onnx unsafe.vnnlib safe.vnnlib",
        "repair toy.onnx -o unsafe.vnnlib safe.vnnlib",
    ],
)
def test_an_option_without_its_value_swallows_no_input(words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = command(*words.split())
    assert done.exit_code == 2 and "would overwrite a" in done.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
