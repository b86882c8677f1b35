"""CSV files as people and spreadsheets save them."""

from __future__ import annotations

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from vere_spec.errors import InputError
from vere_spec.files.reading import read_text

MAX_LINE_LENGTH = 16_000_000
MAX_HEADINGS = 100
SPARE_COLUMNS = 20_000
"""How many columns a row may have beyond those that are needed: more than a spreadsheet can add."""
MAX_INSTANCES = 100_000
_NO_DATA = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|sep=.\s*$|$)")  # a spreadsheet's #DIV/0! is no comment
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}|[1-9]\.\d\d0")
_FILE_NAMES = re.compile(
    r"\.(onnx|nnet|vnnlib|rules|smt2?)(\.gz)?$|\w\.(onnx|nnet)\b.*\w\.(vnnlib|rules|smt2?)\b", re.IGNORECASE
)
"""A cell that names a file, or that is a whole row with another separator than the rest of the table."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    width: int
    """The number of cells, including empty ones at the end."""


@dataclass(frozen=True)
class Instance:
    """A row of a VNN-COMP `instances.csv`. The paths are as written, relative to the table's folder."""

    onnx: str
    vnnlib: str
    timeout: float | None
    line: int


def split_rows(path: Path, text: str, needed: int) -> Iterator[Row]:
    """The rows that hold anything, without `#` comment lines, spaces around a cell, or empty cells at the end."""
    delimiter = _delimiter(text)
    lines = (line.strip() if delimiter == " " else line for line in _lines(path, text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            if len(raw) > needed + SPARE_COLUMNS:
                raise InputError(
                    f"{path}:{reader.line_num}: the row has {len(raw):,} columns, but {needed:,} are needed."
                )
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells, len(raw))
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: not a CSV row: {error}.") from None


def count_lines(text: str) -> int:
    """An upper bound on the number of rows, found without parsing them."""
    return text.count("\n") - text.count("\n\n") + (not text.endswith("\n"))


def _lines(path: Path, text: str) -> Iterator[str]:
    for number, match in enumerate(re.finditer(r".*\n|.+", text), 1):
        line = match[0]
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path}:{number}: the line is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        yield "\n" if _NO_DATA.match(line) else line


def _delimiter(text: str) -> str:
    """The commonest separator in the last rows. The first rows may be titles, so they do not count."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in text[-100_000:].split("\n") if not _NO_DATA.match(line)]
    votes = Counter(_line_delimiter(line.strip(" ")) for line in reversed(lines[-20:]))
    return max((mark for mark in votes if mark != " "), key=votes.__getitem__, default=" ")


def _line_delimiter(line: str) -> str:
    line = re.sub(r"\s*,\s*", ",", line.strip())  # a tab beside a comma is only padding
    return next((mark for mark in ";\t|," if mark in line), " ")


def number(cell: str) -> float | None:
    """The cell's value, written with a decimal point or a decimal comma; None if it holds no number."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def read_instances(path: Path) -> list[Instance]:
    """The rows `model,property[,timeout]`, below any title or header."""
    text = read_text(path)
    if count_lines(text) > MAX_INSTANCES:
        raise InputError(f"{path}: has over {MAX_INSTANCES:,} lines. Split it into several batches.")
    rows = split_rows(path, text, 3)
    first = next((row for row in islice(rows, MAX_HEADINGS) if not _is_heading(path, row)), None)
    instances = [_instance(path, row) for row in chain([first], rows)] if first else []
    if not instances:
        raise InputError(f"{path}: lists no instance. Each row should read `model.onnx,property.vnnlib,seconds`.")
    return instances


def _is_heading(path: Path, row: Row) -> bool:
    if any(map(_FILE_NAMES.search, row.cells)) or (len(row.cells) == 3 and number(row.cells[2]) is not None):
        return False
    return len(row.cells) == 1 or not any(os.path.isfile(path.parent / cell) for cell in row.cells)


def _instance(path: Path, row: Row) -> Instance:
    cells = list(dropwhile(lambda cell: not cell, row.cells))
    if any("\n" in cell for cell in cells):
        raise InputError(f"{path}:{row.line}: a quote opened on an earlier line is not closed there.")
    if len(cells) not in (2, 3) or not cells[1]:
        raise InputError(
            f"{path}:{row.line}: expected `model.onnx,property.vnnlib,seconds`, but the row has {len(cells)} "
            f"cell(s): {','.join(cells)[:200]!r}."
        )
    if len(cells) == 2:
        return Instance(cells[0], cells[1], None, row.line)
    timeout = number(cells[2])
    if timeout is None or not 0 < timeout < math.inf or _GROUPED.fullmatch(cells[2]):
        raise InputError(
            f"{path}:{row.line}: the timeout {cells[2]!r} is not a plain positive number of seconds, such as 1200."
        )
    return Instance(cells[0], cells[1], timeout, row.line)


def text_cell(text: str) -> str:
    """`text` as a CSV cell that a spreadsheet shows and never evaluates."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
