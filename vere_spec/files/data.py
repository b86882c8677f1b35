"""Points and their labels, from `.npz`, `.npy` and CSV files."""

from __future__ import annotations

import io
import math
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.arrays import Arrays
from vere_spec.files.columns import Columns
from vere_spec.files.csv_data import read_csv
from vere_spec.files.reading import MAX_BYTES, check_size, read_bytes

MAX_DATA_BYTES = MAX_BYTES * 3 // 4
_DAMAGED = (ValueError, OSError, EOFError, RuntimeError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Data:
    x: np.ndarray  # [points, inputs]; float64, or the floating-point type it was stored in
    y: np.ndarray | None  # [points, ...], as stored


def read_data(source: str | os.PathLike[str], inputs: int, columns: Columns = Columns()) -> Data:
    """The points in a file or in `Arrays`, for a model with this many inputs. Only a table has `columns`."""
    path = Path(source)
    if isinstance(source, Arrays):
        x, y = source.split(inputs, columns)
    else:
        x, y = read_arrays(path) if holds_arrays(path) else read_csv(path, inputs, columns)
    x = _as_points(path, x, inputs)
    if y is not None:
        y = np.atleast_1d(y)
        if len(y) != len(x):
            raise InputError(f"{path}: x holds {len(x)} points, but y holds {len(y)} labels.")
        _check_numbers(path, "y", y)
    return Data(x, y)


def holds_arrays(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".npz", ".npy"))


def is_one_hot(rows: np.ndarray, classes: int) -> bool:
    return rows.shape[1] == classes and bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all())


def class_labels(path: Path, y: np.ndarray, classes: int) -> np.ndarray:
    """[points], from class numbers or one-hot rows."""
    rows = y.reshape(len(y), -1)
    if is_one_hot(rows, classes):
        return rows.argmax(axis=1)
    if rows.shape[1] != 1:
        raise InputError(
            f"{path}: y has shape {list(y.shape)}, but one class number or one-hot row per point is needed."
        )
    valid = np.isin(rows[:, 0], np.arange(classes))
    if not valid.all():
        first = valid.argmin()
        raise InputError(f"{path}: y[{first}] is {rows[first, 0]}, but the model's classes are 0 to {classes - 1}.")
    return rows[:, 0].astype(int)


def _as_points(path: Path, x: np.ndarray, inputs: int) -> np.ndarray:
    if not x.size:
        raise InputError(f"{path}: holds no points.")
    if math.prod(x.shape[1:]) != inputs and x.size != inputs:
        raise InputError(f"{path}: x has shape {list(x.shape)}, but the model takes {inputs} inputs per point.")
    x = np.ascontiguousarray(x).reshape(-1, inputs)
    _check_numbers(path, "x", x)
    if x.dtype.kind == "f":
        return x.astype(x.dtype.newbyteorder("="), copy=False)
    check_size(path, 8 * x.size, MAX_DATA_BYTES, " as floating-point numbers")
    return x.astype(np.float64)


def _check_numbers(path: Path, name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path}: {name} holds {values.dtype} values, but real numbers are needed.")
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        raise InputError(f"{path}: {name}[{finite.argmin()}] holds a NaN or an infinity.")


def read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    content = read_bytes(path, MAX_DATA_BYTES)
    try:
        stored = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored, None
        check_size(
            path, sum(entry.file_size for entry in stored.zip.infolist()), MAX_DATA_BYTES, " after decompression"
        )
        if "x" not in stored:
            raise InputError(f"{path}: has no array named x, only {stored.files}. Save it with np.savez(file, x=...).")
        return np.asarray(stored["x"]), np.asarray(stored["y"]) if "y" in stored else None
    except InputError:
        raise
    except _DAMAGED as error:
        cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{path}: not a NumPy file of plain numbers: {cause}.") from None
