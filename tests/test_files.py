import errno
import gzip
import hashlib
import os
import subprocess
import sys

import pytest

from vere_spec.errors import InputError
from vere_spec.files.reading import MEGABYTE, read_bytes, read_text, resolve, sha256
from vere_spec.files.scratch import scratch_file
from vere_spec.files.tables import read_instances, text_cell
from vere_spec.files.writing import check_output, write_atomically


def test_a_plain_name_finds_its_gzipped_file(saved, tmp_path):
    path = saved(gzip.compress(b"text"), "a.txt.gz")
    assert resolve(tmp_path / "a.txt") == path and read_text(tmp_path / "a.txt") == "text"
    assert sha256(tmp_path / "a.txt") == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx.gz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.gz", gzip.compress(b"text")[:-6], "not a complete gzip"),
        ("a.gz", b"text", "not a complete gzip"),
        ("a.onnx", b"\x08\x03\x12\x00", "swapped"),
        ("a.vnnlib", "text".encode("utf-16"), "UTF-8"),
    ],
    ids=["pointer", "cut", "not gzip", "model", "utf-16"],
)
def test_unreadable_content(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        read_text(saved(content, name))


def test_missing_and_oversized_files(saved, tmp_path):
    bomb = saved(gzip.compress(bytes(3 * MEGABYTE)), "a.gz")
    large = saved(bytes(2 * MEGABYTE))
    for path, message in [(tmp_path, "folder"), (tmp_path / "b", "no such"), (bomb, "decompression"), (large, "1 MB")]:
        with pytest.raises(InputError, match=message):
            read_bytes(path, MEGABYTE)


def test_writing_makes_folders_and_keeps_modes_and_links(saved, tmp_path):
    path, link = tmp_path / "new" / "out", tmp_path / "link"
    check_output(path, [])
    assert not any(tmp_path.iterdir())
    write_atomically(path, "é")
    assert path.read_bytes() == "é".encode() and path.stat().st_mode == saved("").stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    write_atomically(link, b"second")
    assert link.is_symlink() and path.read_bytes() == b"second" and path.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_leaves_the_old_file_alone(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = saved("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        write_atomically(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("later", [lambda path: check_output(path, []), lambda path: write_atomically(path, "new")])
def test_only_a_killed_run_s_temporary_file_is_cleared(saved, tmp_path, later):
    script = "import os, sys, pathlib; from vere_spec.files.writing import write_atomically as write\n"
    script += "os.fsync = lambda _: os.kill(os.getpid(), 9); write(pathlib.Path(sys.argv[1]), 'lost')"
    kept = {saved("old"), saved("", "notes.tmp"), saved("", ".vere-spec-mine.tmp")}
    (link := tmp_path / f".vere-spec-{'0' * 16}.tmp").symlink_to("notes.tmp")
    with scratch_file(tmp_path) as (live, _):
        subprocess.run([sys.executable, "-c", script, tmp_path / "file.csv"])
        assert len(set(tmp_path.iterdir()) - {*kept, link, live}) == 1
        later(tmp_path / "file.csv")
        assert set(tmp_path.iterdir()) == {*kept, link, live}


def test_outputs_are_checked_before_the_work(saved, tmp_path):
    model = saved("", "m.onnx.gz")
    (tmp_path / "soft").symlink_to(model)
    (tmp_path / "hard").hardlink_to(model)
    for name in ("m.onnx", "m.onnx.gz", "soft", "hard", "new/../m.onnx.gz"):
        with pytest.raises(InputError, match="overwrite"):
            check_output(tmp_path / name, [tmp_path / "m.onnx"])
    for path, message in [(tmp_path, "is a folder"), (model / "out", "cannot be written")]:
        with pytest.raises(InputError, match=message):
            check_output(path, [])


@pytest.mark.parametrize(
    "text",
    [
        "a b.onnx,p.vnnlib,30.5\nc.onnx,q.vnnlib\n",
        '\ufeffMy runs, 2025\r\n\r\nonnx;vnnlib;timeout\r\n"a b.onnx" ; p.vnnlib ;30,5\r\n;;\r\nc.onnx;q.vnnlib;',
        "# old.onnx,old.vnnlib,1\na b.onnx\tp.vnnlib\t30.5\t\nc.onnx\tq.vnnlib\n\n",
        'sep=,\n, "a b.onnx",\tp.vnnlib, 30.5,,\n,c.onnx,\tq.vnnlib',
    ],
)
def test_instances_as_people_save_them(saved, text):
    rows = [(row.onnx, row.vnnlib, row.timeout) for row in read_instances(saved(text))]
    assert rows == [("a b.onnx", "p.vnnlib", 30.5), ("c.onnx", "q.vnnlib", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onnx,vnnlib,timeout\n", "no instance"),
        pytest.param("a.onnx,p.vnnlib\n" * 100_001, "several batches", id="too long"),
        ("\na.onnx\nb.onnx,p.vnnlib,1", ":2: expected"),
        ("a.onnx;p.vnnlib;1\nb.onnx,q.vnnlib,1\nc.onnx,r.vnnlib,1", ":1: expected"),
        ("a.onnx p.vnnlib 1\nb.onnx,q.vnnlib,1", ":1: expected"),
        ("a.onnx,p.vnnlib,soon", ":1: the timeout"),
        ("a.onnx,p.vnnlib,-1", "timeout"),
        ('a.onnx,p.vnnlib,"1,200"', "timeout"),
        ('a.onnx,"p.vnnlib,1\nb.onnx,q.vnnlib,1\n', "quote"),
    ],
)
def test_bad_instances(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_instances(saved(text))


def test_a_first_row_with_unusual_names_is_no_header(saved):
    saved("", "net.pb")
    rows = read_instances(saved("file.csv\nmodel,property\nnet.pb,p.txt\nb.onnx,q.vnnlib\n"))
    assert [row.onnx for row in rows] == ["net.pb", "b.onnx"]


def test_cells_never_start_a_formula():
    assert [text_cell(text) for text in ("=1+1", " @a", "-a", "a=b")] == ["'=1+1", "' @a", "'-a", "a=b"]
