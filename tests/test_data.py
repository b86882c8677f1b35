import numpy as np
import pytest

from vere_spec.errors import InputError
from vere_spec.files import csv_data
from vere_spec.files.columns import Columns
from vere_spec.files.data import read_data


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
        ("0.5,-1,3\n2,0.25,4", [3, 4]),
        ("f1,f2,kind\n0.5,-1,3\n2,0.25,4", [3, 4]),
        ("a,Target,b\n0.5,3,-1\n2,4,0.25", [3, 4]),
        ("a,y,b\n0.5,3,-1\n2,4,0.25", [3, 4]),
        ("x,y\n0.5,-1\n2,0.25", None),
        ("x,y,label\n0.5,-1,TRUE\n2,0.25,FALSE", [1, 0]),
        ("target_1,a,b,target_0\n1.5,0.5,-1,3\n2.5,2,0.25,4", [[3, 1.5], [4, 2.5]]),
        ("id,X_0,X_1,Y_0,Y_1\nann,0.5,-1,3,5\nbob,2,0.25,4,6", [[3, 5], [4, 6]]),
        ("target,0,1\n3,0.5,-1\n4,2,0.25", [3, 4]),
        (",Unnamed: 0,a,b\n0,7,0.5,-1\n1,9,2,0.25", None),
        ('"a" "b"\n"1" 0.5 -1\n"2" 2 0.25', None),
        ('"class","a","b"\n"ann",3,0.5,-1\n"bob",4,2,0.25', [3, 4]),
        ("# target,a,b\n3.5,0.5,-1\n4.5,2,0.25", [3.5, 4.5]),
        ("label,a,b\n-,m,s\n3,0.5,-1\n4,2,0.25", [3, 4]),
        ("label,a,b,notes\n3,0.5,-1,\n4,2,0.25,", [3, 4]),
    ],
)
def test_points_as_people_save_them(saved, text, labels):
    data = read_data(saved(text), 2)
    assert data.x.tolist() == [[0.5, -1], [2, 0.25]] and (None if data.y is None else data.y.tolist()) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n", "no points"),
        ("1,2,3,4\n", "takes 2 inputs.*which 2"),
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
        (",2,3\n4,5,6\n", ":1: column 1"),
        (",2,3\n" * 100 + "4,5,6\n", ":101: column 1"),
        ("1,2\n3,4,5\n6,7\n", ":2: the row has 3"),
        ("a,b\nNA,NA\n1,2\n", ":2: column 1 .'a'. holds 'NA'.*missing"),
        ("a;b\n0,5;1\n1.234;2\n", ":3: .*thousands"),
        ("id,a,b\n1,0.5,2\n", "'id', 'a', 'b'.*--skip-column id"),
        ("price,area,rooms\n1.5,0.5,2\n", "--label-column COLUMN"),
        ("digit,pixel1,pixel2\n1,0.5,2\n", "'digit'"),
        ("id,X_0,X_1\n1,0.5,2\n", "--skip-column id"),
        ("id,x,y\n1,0.5,2\n", "--skip-column id"),
        ("x,y,kind\n1.5,0.5,2\n", "--label-column kind"),
        ("id,a,b,target\n1,0.5,2,1\n", "beside 'target'.*--skip-column id"),
        ("class,a,target\n1,0.5,2\n", "any of 'class', 'target'"),
        ("a,b,target,target\n1,0.5,2,1\n", "any of"),
        ("a,b,\n1,0.5,0\n2,0.5,1\n", "--label-column 3"),
        ("x1,y1,kind\n1.5,0.5,2\n", "--label-column kind"),
        pytest.param("0," * 30_000, "30,001 columns", id="too wide"),
        ("".join(f"{i / 10},0.5,{i % 3 / 4}\n" for i in range(20)), "labels or ids"),
        ("a,target\n1,0.5\n", "rename it"),
        ("a,b,label\n1,0.5,yes\n", "labels must be numbers.*--skip-column label"),
        ("ann,1,0.5\n", "--skip-column 1"),
        ("1,0.5,0.1\n2,0.5,0.2\n", "--label-column 3.*--label-column 1.*--skip-column 1"),
        ("V1,V2,V3\n1,0.5,0.1\n2,0.5,0.2\n", "--label-column V3"),
        ("7,0.5,0\n2,0.5,0\n7,0.1,0\n", "labels or ids"),
        ("1,0.5,0\n0,0.5,1\n1,0.1,1\n", "labels or ids"),
        ("".join(f"{i * 37 % 101},0.5,{i % 2}\n" for i in range(50)), "labels or ids"),
        ("0,0.5,0\n0,0.5,1\n" * 100 + "1,0.5,1\n", "labels or ids"),
    ],
)
def test_bad_points(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_data(saved(text), 2)


@pytest.mark.parametrize(
    ("text", "columns", "labels"),
    [
        ("kind,a,b\n3,0.5,-1\n4,2,0.25", Columns(labels=("Kind",)), [3, 4]),
        ("3,0.5,-1\n4,2,0.25", Columns(labels=("1",)), [3, 4]),
        ("p,a,b,q\n3,0.5,-1,5\n4,2,0.25,6", Columns(labels=("q", "p")), [[5, 3], [6, 4]]),
        ("a,target,action\n0.5,-1,3\n2,0.25,4", Columns(labels=("action",)), [3, 4]),
        ("ann,0.5,-1,3\nbob,2,0.25,4", Columns(skipped=("1",)), [3, 4]),
        ("a,b,label\n0.5,-1,yes\n2,0.25,no", Columns(skipped=("label",)), None),
        ("day,2019,2020\n2024-01-02,0.5,-1\n2024-01-03,2,0.25", Columns(skipped=("day",)), None),
        ('a,b,notes\n0.5,-1,\n2,0.25,"late, and\nwet"', Columns(skipped=("notes",)), None),
        ("a,b\n0.5,-1\n2,0.25", Columns(("kind", "3"), ("id",)), None),
    ],
)
def test_chosen_columns(saved, text, columns, labels):
    data = read_data(saved(text), 2, columns)
    assert data.x.tolist() == [[0.5, -1], [2, 0.25]] and (None if data.y is None else data.y.tolist()) == labels


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,b,kind\n0.5,1,2", Columns(labels=("knid",)), "no column 'knid'"),
        ("0.5,1,2", Columns(labels=("kind",)), "no column 'kind'"),
        ("a,b,kind\n0.5,1,2", Columns(("kind",), ("3",)), "both"),
        ("0.5,1", Columns(skipped=("1",)), "1 column.s. beside column 1"),
        (",0,1,2\n0,0.5,1,2", Columns(labels=("2",)), "column 2 or 4"),
        ("a,b,age\n0.5,1,2\n0.5,1,2\n1,2", Columns(skipped=("age",)), ":4: the row has 2"),
    ],
)
def test_bad_choices(saved, text, columns, message):
    with pytest.raises(InputError, match=message):
        read_data(saved(text), 2, columns)


@pytest.mark.parametrize("first", [[0] * 60, [18 + i * 7 % 40 for i in range(60)]], ids=["pixel", "age"])
def test_classes_come_last_behind_whole_inputs(saved, first):
    data = read_data(saved("".join(f"{value},0.5,{row % 3}\n" for row, value in enumerate(first))), 2)
    assert data.x[:, 0].tolist() == first and data.y.tolist() == [0, 1, 2] * 20


def test_a_large_table_is_refused_before_its_rows_are_read(saved, monkeypatch):
    monkeypatch.setattr(csv_data, "MAX_CELLS", 400)
    assert len(read_data(saved("a,b\n" + "1,2\n\n" * 200), 2).x) == 200
    with pytest.raises(InputError, match="over 400 cells"):
        read_data(saved("1,oops\n" + "1,2\n" * 200), 2)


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
