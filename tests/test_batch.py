import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from commands import command, read_results, write_table
from markdown_it import MarkdownIt
from models import save_toy, save_toy_with_side_file
from properties import write_threshold

import vere_spec
from vere_spec.audit.command import audit
from vere_spec.suites import checkpoint, running, workers
from vere_spec.suites.jobs import Row

MISBEHAVING = """
import os, time
from vere_spec.suites import serve
call = serve._call
def misbehave(job):
    print("noise on stdout", flush=True)
    if "crash" in job.vnnlib: os.kill(os.getpid(), 9)
    if "hang" in job.vnnlib: time.sleep(600)
    if "compile" in job.vnnlib:
        with serve.watchdog.paused(): time.sleep(2.5)
    if "raise" in job.vnnlib: raise KeyError("ours")
    return call(job)
serve._call = misbehave
serve.serve()
"""


@pytest.fixture
def ran(monkeypatch):
    """Runs rows in this process, and lists them."""
    from vere_spec.suites.serve import _run

    names = []

    def run_here(jobs, count, progress):
        for position, job in enumerate(jobs):
            names.append(job.vnnlib)
            yield position, Row(**json.loads(json.dumps(vars(_run(job)))))

    monkeypatch.setattr(running, "run_locally", run_here)
    return names


def verdicts(result):
    return [row.verdict for row in result.rows]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def saved_rows(folder):
    return len(read_results(folder)) if (folder / "results.csv").exists() else 0


@contextmanager
def started(*words, **options):
    with subprocess.Popen([sys.executable, *map(str, words)], stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_worker_that_compiles_is_given_the_time(toys, monkeypatch):
    monkeypatch.setattr(workers, "COMMAND", (sys.executable, "-c", MISBEHAVING))
    write_threshold(toys / "compile.vnnlib", 2)
    assert verdicts(vere_spec.batch(write_table(toys, "toy.onnx compile.vnnlib 0.6"), "out")) == ["holds"]


def test_a_crash_a_hang_or_a_bad_file_costs_one_row(toys, monkeypatch):
    monkeypatch.setattr(workers, "COMMAND", (sys.executable, "-c", MISBEHAVING))
    for name in ("crash", "hang", "raise"):
        write_threshold(toys / f"{name}.vnnlib", 2)
    (toys / "cut.onnx").write_bytes((toys / "toy.onnx").read_bytes()[:40])
    rows = [f"toy.onnx {name}.vnnlib 60" for name in ("crash", "safe", "raise", "missing", "unsafe")]
    table = write_table(toys, *rows, "toy.onnx hang.vnnlib 0.1", "cut.onnx safe.vnnlib 0.05")
    result = vere_spec.batch(table, "out", jobs=2)
    assert verdicts(result) == ["fault", "holds", "fault", "error", "violated", "unknown", "error"]
    assert [row["verdict"] for row in read_results(toys / "out")] == verdicts(result)
    assert result.exit_code == 4 and "signal 9" in result.rows[0].message
    assert result.rows[4].result["properties"][0]["counterexample"]["y"][0] >= 0.99


def test_it_resumes_and_redoes_what_changed(toys, ran):
    save_toy_with_side_file(toys / "split.onnx")
    write_threshold(toys / "other.vnnlib", 2)
    table = write_table(toys, "toy.onnx unsafe.vnnlib", "toy.onnx other.vnnlib", "split.onnx safe.vnnlib")

    def again(**options):
        ran.clear()
        return verdicts(vere_spec.batch(table, "out", **options)), ran

    assert again() == (["violated", "holds", "holds"], ["unsafe.vnnlib", "other.vnnlib", "safe.vnnlib"])
    assert again(jobs=2, seed=0) == again(seed=np.int64(0)) == (["violated", "holds", "holds"], [])
    write_threshold(toys / "other.vnnlib", 0.5)
    assert again() == (["violated", "violated", "holds"], ["other.vnnlib"])
    before = (toys / "split.onnx").read_bytes()
    assert save_toy_with_side_file(toys / "split.onnx", 3).read_bytes() == before
    assert again() == (["violated"] * 3, ["safe.vnnlib"])
    assert len(again(arithmetic="real")[1]) == len(again(timeout=30)[1]) == 3
    state = toys / "out" / checkpoint.STATE
    state.write_bytes(state.read_bytes()[:-20])
    assert len(again(timeout=30)[1]) == 1 and not again(timeout=30)[1]


def test_it_resumes_what_the_first_release_saved(tmp_path, in_tmp_path, ran):
    here = Path(__file__).parent
    shutil.copytree(here.parent / "specs" / "demo", tmp_path, dirs_exist_ok=True)
    (tmp_path / "out").mkdir()
    shutil.copy(here / "stored" / "state-0.1.0.jsonl", tmp_path / "out" / checkpoint.STATE)
    write_table(tmp_path, "avoid.onnx head_on.vnnlib 60")
    [row] = json.loads(command("batch", "instances.csv", "-o", "out", "--json").stdout)["rows"]
    assert not ran and row["verdict"] == "violated" and row["result"]["properties"][0]["counterexample"]["x"][2] == -12


def test_it_judges_again_only_what_release_0_2_may_have_got_wrong(tmp_path, in_tmp_path, ran):
    shutil.copytree(Path(__file__).parent / "stored" / "batch-0.2.0", tmp_path, dirs_exist_ok=True)
    result = vere_spec.batch("instances.csv", "out")
    assert sorted(ran) == ["dropped.vnnlib", "padded.vnnlib", "typed_sum.vnnlib"] and result.resumed == 4
    assert verdicts(result) == ["holds", "violated", "holds", "violated", "violated", "violated", "holds"]
    assert vere_spec.batch("instances.csv", "out").resumed == 7
    repairs = [vere_spec.batch("repairs.csv", "out", repair=True, min_agreement=0) for _ in range(2)]
    assert [repair.resumed for repair in repairs] == [0, 1]


def test_a_file_that_changes_during_the_run_is_not_remembered(toys, ran):
    write_threshold(toys / "other.vnnlib", 0.5)
    table = write_table(toys, "toy.onnx safe.vnnlib", "toy.onnx other.vnnlib")
    swapped = vere_spec.batch(table, "out", progress=lambda *_: write_threshold(toys / "other.vnnlib", 2))
    write_threshold(toys / "other.vnnlib", 0.5)
    assert (swapped.verdict, vere_spec.batch(table, "out").verdict) == ("holds", "violated")


def test_repairs_of_one_model_are_kept_apart_and_do_not_depend_on_the_workers(toys):
    (toys / "sub").mkdir()
    write_threshold(toys / "sub" / "unsafe.vnnlib", 0.97)
    table = write_table(toys, "toy.onnx unsafe.vnnlib", "toy.onnx sub/unsafe.vnnlib", "toy.onnx unsafe.vnnlib")
    one, two = (vere_spec.batch(table, f"out{jobs}", repair=True, jobs=jobs) for jobs in (1, 2))
    assert one.exit_code == 0 and len({row.repaired for row in one.rows}) == 3
    for row in read_results(two.folder):
        assert (one.folder / row["repaired"]).read_bytes() == (two.folder / row["repaired"]).read_bytes()
        assert vere_spec.verify(two.folder / row["repaired"], row["vnnlib"]).verdict == row["verdict"] == "holds"


def test_a_repaired_file_that_was_changed_is_made_again(toys, ran):
    table = write_table(toys, "toy.onnx unsafe.vnnlib")
    written = toys / "out" / vere_spec.batch(table, "out", repair=True).rows[0].repaired
    assert vere_spec.batch(table, "out", repair=True).resumed == 1
    save_toy(written)
    assert vere_spec.batch(table, "out", repair=True).resumed == 0
    assert vere_spec.verify(written, "unsafe.vnnlib").verdict == "holds"


def test_each_row_that_holds_gets_a_certificate_and_keeps_it_only_while_it_does(toys, ran):
    write_table(toys, "toy.onnx safe.vnnlib", "toy.onnx unsafe.vnnlib")
    assert vere_spec.batch("instances.csv", "out").rows[0].certificate == ""
    done = command("batch", "instances.csv", "-o", "out", "--certificates", "--summary", "s.md", "--report", "r.html")
    name, none = (row["certificate"] for row in read_results(toys / "out"))
    assert audit("toy.onnx", ["safe.vnnlib"], toys / "out" / name) == [] and not none and len(ran) == 4
    assert "1 certificate in" in done.stdout and name in Path("s.md").read_text() and name in Path("r.html").read_text()
    again = vere_spec.batch("instances.csv", "out", certificates=True)
    assert again.resumed == 2 and again.rows[0].certificate == name
    (toys / "out" / name).write_bytes(b"damaged")
    assert vere_spec.batch("instances.csv", "out", certificates=True).resumed == 1
    assert audit("toy.onnx", ["safe.vnnlib"], toys / "out" / name) == []
    Path("safe.vnnlib").unlink()
    assert verdicts(vere_spec.batch("instances.csv", "out", certificates=True)) == ["error", "violated"]
    assert not list((toys / "out" / "certificates").iterdir())


def test_a_killed_script_takes_its_workers_along_and_loses_no_row(toys, ran):
    write_threshold(toys / "hang.vnnlib", 2)
    table = write_table(toys, "toy.onnx safe.vnnlib", "toy.onnx unsafe.vnnlib", "toy.onnx hang.vnnlib")
    (toys / "unguarded.py").write_text(
        "import sys, vere_spec, vere_spec.suites.workers as w\n"
        f"w.COMMAND = sys.executable, '-c', {MISBEHAVING!r}\nvere_spec.batch('instances.csv', 'out', jobs=1)"
    )
    with started("unguarded.py") as script:
        wait_for(lambda: saved_rows(toys / "out") == 2)
        (worker,) = psutil.Process(script.pid).children()
        with pytest.raises(vere_spec.InputError, match="another batch"):
            vere_spec.batch(table, "out")
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert vere_spec.batch(table, "out").resumed == 2 and ran == ["hang.vnnlib"]


def test_a_full_disk_stops_the_batch_and_keeps_what_is_finished(toys, ran):
    table = write_table(toys, *["toy.onnx safe.vnnlib"] * 10)
    vere_spec.verify("toy.onnx", "safe.vnnlib")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        result = vere_spec.batch(table, "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    saved = saved_rows(toys / "out")
    assert result.exit_code == 2 and result.verdict == "unknown" and "cannot be written" in result.stopped
    assert 0 < saved == result.counts["holds"] - 1
    resumed = vere_spec.batch(table, "out")
    assert (resumed.resumed, resumed.counts) == (saved, {"holds": 10})


def test_names_stay_text(toys, ran):
    name = "=1+1;[red]<b>|*_a_*`@x\x1b[2J.vnnlib"
    write_threshold(toys / name, 0.5)
    table = write_table(toys, ["toy.onnx", name], *["toy.onnx safe.vnnlib"] * 2)
    done = command("batch", table, "-o", "out", "--junit", "j.xml", "--summary", "s.md")
    shown = name.replace("\x1b", r"\x1b")
    assert done.exit_code == 1 and shown in done.stdout and "\x1b" not in done.stdout
    assert f'"\'{name}"' in (toys / "out" / "results.csv").read_text()
    assert ElementTree.parse("j.xml").find(".//testcase").get("name") == shown
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render((toys / 's.md').read_text())}</p>")
    assert [(part.tag, part.text) for part in page.find(".//tbody/tr/td[3]")] == [("code", shown)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "toy.onnx"], "is a file"),
        (["-o", "toy.onnx/out"], "cannot be written"),
        (["-o", "out", "--junit", "safe.vnnlib"], "would overwrite"),
        (["-o", "out", "--summary", "out/results.csv"], "would overwrite"),
        (["-o", "out", "--no-proof"], "needs --repair"),
        (["-o", "out", "--jobs", "0"], "--jobs"),
        (["-o", "out", "--repair", "--keep", "missing.vnnlib"], "no such file"),
        (["-o", "future"], "version 1"),
    ],
)
def test_bad_usage_is_refused_before_any_work(toys, ran, words, message):
    (toys / "future").mkdir()
    (toys / "future" / checkpoint.STATE).write_text(json.dumps(checkpoint.HEADER | {"version": 2}) + "\n")
    done = command("batch", write_table(toys, "toy.onnx safe.vnnlib"), *words)
    assert done.exit_code == 2 and message in done.stderr and not ran


def test_the_table_is_not_replaced_by_the_results(toys):
    table = write_table(toys, "toy.onnx safe.vnnlib").rename("results.csv")
    with pytest.raises(vere_spec.InputError, match="would overwrite"):
        vere_spec.batch(table, ".")


def test_a_cluster_with_other_files_loses_a_worker_but_no_row(toys, tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, elsewhere = f"tcp://127.0.0.1:{port}", tmp_path_factory.mktemp("elsewhere")
    save_toy_with_side_file(toys / "split.onnx")
    names = [write_threshold(toys / f"p{i}.vnnlib", 0.5 + i % 2).name for i in range(40)]
    write_table(toys, *(f"split.onnx {name}" for name in names), "safe.vnnlib safe.vnnlib")
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with ExitStack() as stack:

        def dask(*words):
            environment = os.environ | {"TMPDIR": str(elsewhere)}
            return stack.enter_context(started("-m", "dask", *words, *local, cwd=elsewhere, env=environment))

        dask("scheduler", "--port", port)
        pair = [dask("worker", address, "--nthreads", 1, "--no-nanny") for _ in range(2)]
        with distributed.Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)

        def kill_one(step, share):
            if share and share > 0.1 and pair[0].poll() is None:
                assert psutil.Process(pair[0].pid).children()
                pair[0].kill()
                pair[0].wait()

        result = vere_spec.batch("instances.csv", "out", scheduler=address, progress=kill_one)
        write_table(toys, "split.onnx unsafe.vnnlib")
        (repaired,) = vere_spec.batch("instances.csv", "fixed", repair=True, certificates=True, scheduler=address).rows
        assert pair[0].returncode == -9
    assert verdicts(result) == ["violated", "holds"] * 20 + ["error"]
    assert result.rows[0].result["model"] == "split.onnx" and result.rows[-1].message.startswith("safe.vnnlib: ")
    assert [row["vnnlib"] for row in read_results(toys / "out")] == [*names, "safe.vnnlib"]
    assert len((toys / "out" / checkpoint.STATE).read_text().splitlines()) == 1 + len(names)
    assert audit(toys / "fixed" / repaired.repaired, ["unsafe.vnnlib"], repaired.result["certificate"]) == []
