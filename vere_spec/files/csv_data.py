"""Points and their labels from a CSV file."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import multimode

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.columns import (
    Columns,
    Header,
    Layout,
    check_assumption,
    choose,
    find_name,
    is_known_name,
    is_whole,
)
from vere_spec.files.reading import read_text
from vere_spec.files.tables import MAX_HEADINGS, Row, count_lines, number, split_rows

MAX_CELLS = 50_000_000
_FIRST_ROWS = 100
_TRUTH = {"true": 1.0, "false": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?"}
_ROW_NUMBERS = re.compile(r"|Unnamed: 0(\.\d+)*|\.\.\.1")  # the headers that pandas and R give to row numbers
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_COMMA = re.compile(r"-?0,\d+|-?\d+,(\d{1,2}|\d{4,})")
_SURELY_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+|(?:([\s'])\d{3})+(?:[.,]\d+)?)")
_TOTALS = re.compile(r"(?:grand )?(?:totals?|sum):?", re.IGNORECASE)


def read_csv(path: Path, inputs: int, columns: Columns) -> tuple[np.ndarray, np.ndarray | None]:
    """[points, inputs], and any labels: [points], or [points, k] from k columns."""
    header, width, sample, rows = _start(path, inputs, columns)
    layout = choose(header, inputs, columns)
    if marks := _grouping_marks(sample, layout):
        sample, rows = [_ungrouped(row, marks) for row in sample], (_ungrouped(row, marks) for row in rows)
    commas = any(_shows_decimal_commas(row, layout) for row in sample)
    table = _numbers(header, layout, _without_totals(chain(sample, rows)), width, commas)
    x, y = table[:, :inputs], table[:, inputs:]
    if layout.assumed:
        check_assumption(header, layout, x[:, 0], y[:, 0])
    if not layout.labels:
        return x, None
    y = y.astype(np.int64 if is_whole(y) and np.abs(y).max() < 2**53 else np.float64)
    return x, y[:, 0] if len(layout.labels) == 1 else y


def read_header(path: Path, inputs: int, columns: Columns) -> Header:
    return _start(path, inputs, columns)[0]


def _start(path: Path, inputs: int, columns: Columns) -> tuple[Header, int, list[Row], Iterator[Row]]:
    """The header, the usual number of cells, the first rows of values, and the others."""
    text = read_text(path)
    lines = count_lines(text)
    _check_cells(path, (lines - MAX_HEADINGS) * inputs)
    rows = split_rows(path, text, inputs)
    headings, first = _headings(path, rows, columns)
    if first is None:
        raise InputError(f"{path}: holds no points. Each row should hold {inputs} numbers.")
    sample = [first, *islice(rows, _FIRST_ROWS - 1)]
    usual = max(multimode(row.width for row in sample))
    width = max(len(row.cells) for row in sample if row.width == usual)
    _check_cells(path, (lines - len(headings)) * width)
    header = _header(path, [*_commented_header(text, width, columns), *headings], sample, width, columns)
    return header, width, sample, rows


def _check_cells(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{path}: holds over {MAX_CELLS:,} cells. Use a .npz file.")


def _headings(path: Path, rows: Iterator[Row], columns: Columns) -> tuple[list[list[str]], Row | None]:
    """The titles and headers, and the first point."""
    headings: list[list[str]] = []
    named = False
    for row in islice(rows, MAX_HEADINGS):
        names = any(is_known_name(cell, columns) for cell in row.cells)
        if _holds_values(row) and (named or not names) and not _is_numbered_header(path, row):
            return headings, row
        headings.append(row.cells + [""] * (row.width > len(row.cells) > 1))  # the last column may have no name
        named |= names and len(row.cells) > 1
    return headings, None


def _holds_values(row: Row) -> bool:
    return any(map(_holds_numbers, row.cells)) or all(cell.lower() in {*_TRUTH, *_MISSING} for cell in row.cells)


def _holds_numbers(cell: str) -> bool:
    """Whether the cell is a number, or a whole point with the wrong separator, which must not be taken for a title."""
    parts = re.split(r"[\s,;|]+", cell.strip(",;|"))
    return number(cell) is not None or None not in map(number, parts)


def _is_numbered_header(path: Path, row: Row) -> bool:
    """Whether the row is pandas' default header above row numbers. Without them it could be a point as well."""
    indexed = bool(_ROW_NUMBERS.fullmatch(row.cells[0]))
    names = row.cells[indexed:]
    if names != [str(column) for column in range(len(names))]:
        return False
    if not indexed and len(names) > 2:
        raise InputError(
            f"{path}:{row.line}: `0,1,2...` could be a header or a point. Remove a header; in a point, write 0.0."
        )
    return indexed


def _commented_header(text: str, width: int, columns: Columns) -> Iterator[list[str]]:
    """`numpy.savetxt` writes its header as a comment."""
    if comment := re.match(rf"(?:#(.*)\n){{1,{MAX_HEADINGS}}}", text):
        for separator in (r"[,;\t|]", r"\s+"):
            names = [name.strip() for name in re.split(separator, comment[1].strip(), maxsplit=width)]
            if len(names) == width and any(is_known_name(name, columns) for name in names):
                yield names


def _header(path: Path, headings: list[list[str]], sample: list[Row], width: int, columns: Columns) -> Header:
    fitting = [names for names in headings if len(names) >= width]
    if not fitting and headings and len(headings[-1]) == width - 1 > 1 and _starts_with_row_names(sample):
        fitting = [["", *headings[-1]]]  # R's write.table gives the row names no header
    known = [names for names in fitting if any(is_known_name(name, columns) for name in names)]
    names = (known or fitting or [[""] * width])[-1]  # a row of units may follow the names
    filled = {index for row in sample for index, cell in enumerate(row.cells) if cell}
    unused = {index for index, name in enumerate(names) if index not in filled and (index >= width or not name)}
    if fitting:
        unused.update(range(next(i for i, name in enumerate([*names, "end"]) if not _ROW_NUMBERS.fullmatch(name))))
    return Header(path, names, frozenset(unused), columns)


def _starts_with_row_names(sample: list[Row]) -> bool:
    cells = [row.cells[0] for row in sample]
    return len(set(cells)) == len(cells) and all(cell.isdigit() or number(cell) is None for cell in cells)


def _grouping_marks(sample: list[Row], layout: Layout) -> str:
    """What separates thousands, where a cell such as `1,200.5` leaves no doubt of it."""
    cells = (row.cells[index] for row in sample for index in layout.inputs + layout.labels if index < len(row.cells))
    marks = {"".join(found.groups("")) for cell in cells if (found := _SURELY_GROUPED.fullmatch(cell))}
    return "" if marks >= {",", "."} else "".join(marks)


def _ungrouped(row: Row, marks: str) -> Row:
    grouped = re.compile(rf"-?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+(?:(?![{marks}])[.,]\d+)?")
    return row._replace(cells=[re.sub(f"[{marks}]", "", c) if grouped.fullmatch(c) else c for c in row.cells])


def _without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    """A spreadsheet's last row may add up the others. Its word for that can stand in a column that is not read."""
    last = first = next(rows)
    for row in rows:
        yield last
        last = row
    if last is first or not any(map(_TOTALS.fullmatch, last.cells)):
        yield last


def _numbers(header: Header, layout: Layout, rows: Iterable[Row], width: int, commas: bool) -> np.ndarray:
    """[points, inputs and then labels]"""
    wanted = layout.inputs + layout.labels
    named = any(header.names)
    empty = sorted(index for index in header.unused - {*wanted, *layout.skipped} if index >= width or not named)
    values = array("d")
    for row in rows:
        cells = row.cells
        if row.width < width or len(cells) > len(header.names):
            raise InputError(f"{header.path}:{row.line}: the row has {len(cells)} columns, but others have {width}.")
        cells += [""] * (len(header.names) - len(cells))
        for index in empty:
            if cells[index]:
                raise InputError(
                    f"{header.path}:{row.line}: column {index + 1} holds a value here, but is empty in the first rows. "
                    f"Fill it, or {header.how_to_skip(index)}."
                )
        try:
            point = [math.nan] if commas else [float(cells[index]) for index in wanted]
        except ValueError:
            point = [math.nan]
        values.extend(point if math.isfinite(sum(point)) else _spelled_numbers(header, layout, row, commas))
    return np.frombuffer(values).reshape(-1, len(wanted))


def _spelled_numbers(header: Header, layout: Layout, row: Row, commas: bool) -> Iterator[float]:
    commas = commas or _shows_decimal_commas(row, layout)
    for index in layout.inputs + layout.labels:
        cell = row.cells[index]
        value = _TRUTH.get(cell.lower(), number(cell))
        if value is None and index in layout.labels:
            value = find_name(header.columns.classes, cell)
        if value is None or not math.isfinite(value):
            raise _bad_cell(header, row, index, _why_no_number(header, layout, index, cell))
        if (grouped := _GROUPED.fullmatch(cell)) and (grouped[1] == ".") == commas:
            raise _bad_cell(
                header,
                row,
                index,
                "where the separator could mark decimals or thousands. "
                "Write numbers with a decimal point and no grouping.",
            )
        yield value


def _why_no_number(header: Header, layout: Layout, index: int, cell: str) -> str:
    skip = header.how_to_skip(index)
    if cell.lower() in _MISSING:
        return "but a number is needed. Fill in missing values as for training, or remove their rows."
    if number(cell) is not None:
        return "which is not a finite number."
    if index in layout.labels:
        return (
            "but labels must be numbers. Replace each class by the number that the model gives it, from 0, "
            f"or {skip} to go on without labels."
        )
    return f"which is not a number. Encode it as the model takes it, or {skip} if it is no input."


def _bad_cell(header: Header, row: Row, index: int, why: str) -> InputError:
    name = f" ({header.listed([index])})" if header.names[index] else ""
    return InputError(f"{header.path}:{row.line}: column {index + 1}{name} holds {row.cells[index][:40]!r}, {why}")


def _shows_decimal_commas(row: Row, layout: Layout) -> bool:
    cells = (row.cells[index] for index in layout.inputs + layout.labels if index < len(row.cells))
    return any("," in cell and _DECIMAL_COMMA.fullmatch(cell) for cell in cells)
