"""Points and their labels, from `.npz`, `.npy` and CSV files."""

from __future__ import annotations

import io
import math
import re
import zipfile
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tokenize import TokenError

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.reading import MAX_BYTES, check_size, read_bytes
from vere_spec.files.tables import Row, number, read_rows

MAX_DATA_BYTES = MAX_BYTES * 3 // 4
MAX_TABLE_NUMBERS = 50_000_000
_LABEL_NAMES = ("label", "labels", "class")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_DAMAGED = (ValueError, OSError, EOFError, RuntimeError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Data:
    x: np.ndarray  # [points, inputs]; float64, or the floating-point type it was stored in
    y: np.ndarray | None  # [points, ...], as stored


def read_data(path: Path, inputs: int) -> Data:
    """The points in `path`, for a model with this many inputs."""
    stored_as_arrays = path.name.lower().removesuffix(".gz").endswith((".npz", ".npy"))
    x, y = _read_arrays(path) if stored_as_arrays else _read_table(path, inputs)
    x = _as_points(path, x, inputs)
    if y is not None:
        y = np.atleast_1d(y)
        if len(y) != len(x):
            raise InputError(f"{path}: x holds {len(x)} points, but y holds {len(y)} labels.")
        _check_numbers(path, "y", y)
    return Data(x, y)


def class_labels(path: Path, y: np.ndarray, classes: int) -> np.ndarray:
    """[points], from class numbers or one-hot rows."""
    rows = y.reshape(len(y), -1)
    if rows.shape[1] == classes and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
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


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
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


def _read_table(path: Path, inputs: int) -> tuple[np.ndarray, np.ndarray | None]:
    rows = read_rows(path)
    header: list[str] = []
    for first in rows:
        if any(map(_holds_numbers, first.cells)) and not _is_numbered_header(path, first):
            break
        header = first.cells
    else:
        raise InputError(f"{path}: holds no points. Each row should hold {inputs} numbers.")
    names = [name.lower() for name in header] if len(header) == len(first.cells) else []
    # An empty margin, or the unnamed column of row numbers that pandas and R write.
    skipped = next(column for column, cell in enumerate(names or first.cells) if cell)
    width = len(first.cells) - skipped
    if width not in (inputs, inputs + 1):
        raise InputError(
            f"{path}:{first.line}: the row has {width} columns, but the model takes {inputs} inputs "
            "(one more column would be labels)."
        )
    table = _numbers(path, chain([first], rows), skipped, width, numbered=bool(names))
    columns, label = _columns(path, names[skipped:] or [""] * width, inputs)
    if label is None:
        return table[:, columns], None
    labels = table[:, label]
    whole = (labels == np.round(labels)).all() and np.abs(labels).max() < 2**53
    return table[:, columns], labels.astype(np.int64) if whole else labels


def _holds_numbers(cell: str) -> bool:
    """One, or a whole point that has another separator than the rest of the table and must not pass for a title."""
    parts = re.split(r"[\s,;|]+", cell.strip(",;|"))
    return number(cell) is not None or None not in map(number, parts)


def _columns(path: Path, names: list[str], inputs: int) -> tuple[list[int], int | None]:
    """The column of each input, and that of the labels: in the file's order, unless the header says otherwise."""
    positions = {name: column for column, name in enumerate(names)}
    label = next((positions[name] for name in _LABEL_NAMES if name in positions), None)
    if len(names) == inputs and label is not None:
        raise InputError(f"{path}: has {inputs - 1} columns beside {names[label]!r}, but the model takes {inputs}.")
    if len(names) > inputs and label is None:
        label = 0 if names[0] == "y" else inputs
    if all(f"x_{index}" in positions for index in range(inputs)):
        columns = [positions[f"x_{index}"] for index in range(inputs)]
        return columns, next(iter(set(range(len(names))) - set(columns)), None)
    return [column for column in range(len(names)) if column != label], label


def _is_numbered_header(path: Path, row: Row) -> bool:
    """Whether the row is pandas' default header above row numbers. Without them it could be a point as well."""
    names = row.cells if row.cells[0] else row.cells[1:]
    if names != [str(column) for column in range(len(names))]:
        return False
    if row.cells[0] and len(names) > 2:
        raise InputError(
            f"{path}:{row.line}: `0,1,2...` could be a header or a point. Remove a header; in a point, write 0.0."
        )
    return not row.cells[0]


def _numbers(path: Path, rows: Iterable[Row], skipped: int, width: int, numbered: bool) -> np.ndarray:
    values = array("d")
    for row in rows:
        cells = row.cells[skipped:]
        if skipped and not numbered and any(row.cells[:skipped]):
            raise InputError(f"{path}:{row.line}: column 1 holds a value here, but is empty in the first point.")
        if len(cells) != width:
            raise InputError(f"{path}:{row.line}: the row has {len(cells)} columns, but the first point has {width}.")
        try:
            point = list(map(float, cells))
        except ValueError:
            point = [math.nan]
        values.extend(point if math.isfinite(sum(point)) else _spelled_numbers(path, row, skipped))
        if len(values) > MAX_TABLE_NUMBERS:
            raise InputError(f"{path}: holds over {MAX_TABLE_NUMBERS:,} numbers. Use a .npz file.")
    return np.frombuffer(values).reshape(-1, width)


def _spelled_numbers(path: Path, row: Row, skipped: int) -> Iterable[float]:
    for column, cell in enumerate(row.cells[skipped:], skipped + 1):
        value = number(cell)
        if value is None or not math.isfinite(value):
            raise InputError(f"{path}:{row.line}: column {column} holds {cell[:40]!r}, which is not a finite number.")
        if (grouped := _GROUPED.fullmatch(cell)) and (grouped[1] == ".") == _shows_decimal_commas(row):
            raise InputError(
                f"{path}:{row.line}: column {column} holds {cell!r}, where the separator could mark decimals or "
                "thousands. Write numbers with a decimal point and no grouping."
            )
        yield value


def _shows_decimal_commas(row: Row) -> bool:
    return any(re.search(r"^-?0,|,(\d{1,2}|\d{4,})$", cell) for cell in row.cells)
