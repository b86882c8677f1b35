import errno
import gzip
import hashlib
import os

import numpy as np
import pytest

from vere_spec.errors import InputError
from vere_spec.files.data import read_data
from vere_spec.files.reading import MEGABYTE, read_bytes, read_text, resolve, sha256
from vere_spec.files.tables import read_instances, text_cell
from vere_spec.files.writing import check_output, write_atomically


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="file.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved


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


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0.5,-1\n2,0.25", None),
        ("# from savetxt\n5e-01  -1.0\n2.0 0.25 \n", None),
        ("Points\na;b;class\n0,5;-1;3\n;;\n2;0,25;4\n", [3, 4]),
        ("label,a,b\n3,0.5,-1\n4,2,0.25\n", [3, 4]),
        ("X_1,kind,X_0\n-1,3,0.5\n0.25,4,2\n", [3, 4]),
        (",a,b\n0,0.5,-1\n1,2,0.25\n", None),
        (",0,1\n0,0.5,-1\n1,2,0.25\n", None),
    ],
)
def test_points_as_people_save_them(saved, text, labels):
    data = read_data(saved(text), 2)
    assert data.x.tolist() == [[0.5, -1], [2, 0.25]] and (None if data.y is None else data.y.tolist()) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no points"),
        ("1,2,3,4\n", "takes 2 inputs"),
        ("0.5 1.5\n3,4\n", ":1: the row has 1"),
        ("0.5;1.5\n3,4\n5,6\n", ":1: the row has 1"),
        ("1,2\n3\n", ":2: the row has 1"),
        ("1,x\n3,4\n", ":1: column 2"),
        ("1,2\n3,nan\n", ":2: column 2"),
        ("#DIV/0!,2\n3,4\n", ":1: column 1"),
        ("a,label\n3,4\n", "beside 'label'"),
        ("1.234;0,5\n", "thousands"),
        ("1,234;2\n", "thousands"),
        ("0,1,2\n3,4,5\n", "header or a point"),
        (",2,3\n4,5,6\n", ":2: column 1"),
    ],
)
def test_bad_points(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_data(saved(text), 2)


def test_arrays_are_flattened_and_keep_their_type(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones((3, 1, 2, 2), np.uint8), y=[1, 2, 3])
    np.save(tmp_path / "b.npy", np.ones(4, np.float32))
    many, one = read_data(tmp_path / "a.npz", 4), read_data(tmp_path / "b.npy", 4)
    assert (many.x.shape, many.x.dtype, many.y.tolist()) == ((3, 4), np.float64, [1, 2, 3])
    assert (one.x.shape, one.x.dtype, one.y) == ((1, 4), np.float32, None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 3))}, "shape"),
        ({"x": np.ones((0, 2))}, "no points"),
        ({"x": [[1, np.inf]]}, "infinity"),
        ({"x": np.ones((3, 2)), "y": [1]}, "1 labels"),
        ({"x": np.array([[{}, {}]])}, "pickled"),
        ({"x": [["a", "b"]]}, "real numbers"),
        ({"points": np.ones((3, 2))}, "no array named x"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_data(tmp_path / "a.npz", 2)
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-9])
    with pytest.raises(InputError, match="not a NumPy file"):
        read_data(tmp_path / "a.npz", 2)
