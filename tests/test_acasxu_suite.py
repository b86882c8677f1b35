import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import command, read_results, read_rows

import vere_spec
from vere_spec.files.reading import sha256
from vere_spec.suites import acasxu


@pytest.fixture
def home(shared):
    return shared / "benchmarks" / "acasxu"


@pytest.fixture
def expected(home):
    rows = read_rows(home / "expected.csv")
    words = {"sat": "violated", "unsat": "holds"}
    return {(row["onnx"].split("/")[1], row["vnnlib"].split("/")[1]): words[row["verdict"]] for row in rows}


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A loopback server for the folder `served`, in place of the public address. Yields the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("VERE_SPEC_ACASXU_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(acasxu, "cache_folder", lambda: tmp_path / "cache")
        yield asked
        server.shutdown()


def test_the_task_list_is_the_competitions(home, expected):
    entries = acasxu.entries()
    assert {(e.file_name, f"prop_{n}.vnnlib") for e in entries for n in e.benchmarked} == expected.keys()
    for entry in entries:
        assert sha256(home / "onnx" / entry.file_name) == entry.sha256
        violated = [n for n in entry.applicable if expected[entry.file_name, f"prop_{n}.vnnlib"] == "violated"]
        assert violated == list(entry.violated)
    assert sum(len(e.violated) for e in entries) == 36 and sum(bool(e.violated) for e in entries) == 35


def test_verify_downloads_once_and_checks_the_digest(home, expected, tmp_path, mirror):
    name = "ACASXU_run2a_1_7_batch_2000.onnx"
    words = "acasxu", "verify", "-o", tmp_path / "out", "--only", "1_7", "--jobs", 1
    assert "--networks" in command(*words).stderr
    (tmp_path / "served" / name).write_bytes(b"something else")
    refused = command(*words)
    assert refused.exit_code == 2 and "SHA256" in refused.stderr and not list((tmp_path / "cache").rglob("*.onnx"))

    (tmp_path / "served" / name).write_bytes((home / "onnx" / name).read_bytes())
    mirror.clear()
    assert [command(*words).exit_code for _ in range(2)] == [1, 1] and mirror == [f"/{name}"]
    found = {(row["onnx"], row["vnnlib"]): row["verdict"] for row in read_results(tmp_path / "out")}
    assert len(found) == 4 and found.items() <= expected.items()


def test_repair_proves_every_applicable_property(home, tmp_path):
    done = command("acasxu", "repair", "-o", tmp_path, "--networks", home, "--only", "2_1, 1_7", "--jobs", 1)
    assert done.exit_code == 0 and all(text in done.stdout for text in ("mean of 1", "2 of 2", "15.26%", "Table 2"))
    sound, faulty = read_results(tmp_path)
    assert (sound["status"], faulty["status"]) == ("unchanged", "repaired")
    assert faulty["repaired"] == "repaired/ACASXU_run2a_2_1_batch_2000.onnx" and float(faulty["agreement"]) > 99
    properties = [home / "vnnlib" / f"prop_{n}.vnnlib" for n in (1, 2, 3, 4)]
    assert vere_spec.verify(tmp_path / faulty["repaired"], properties).verdict == "holds"


@pytest.mark.parametrize(
    ("options", "message"), [({"only": "6_1"}, "1_1 to 5_9"), ({"only": ""}, "--only"), ({}, "holds no")]
)
def test_bad_choices_are_named(tmp_path, options, message):
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.acasxu("verify", tmp_path / "out", networks=tmp_path, **options)
