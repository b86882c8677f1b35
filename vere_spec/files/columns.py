"""Which columns of a table are the model's inputs, and which are labels."""

from __future__ import annotations

import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from vere_spec.errors import InputError

_LABEL = re.compile(r"(?:target|y)[_ .]?(\d{0,9})|labels?|class")
_X = re.compile(r"x[_ .]?\d*")
_COLUMN_NUMBER = re.compile(r"[1-9]\d{0,8}")
_FEW_CLASSES = 10
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Columns:
    """The user's choice. A column is a name in the header, or a number from 1.

    A file need not have every column, since one command may read several files.
    """

    labels: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    """The model's own names for its inputs if each is one number, or a rule file's."""
    classes: tuple[str, ...] = ()
    """Names that a label may be written as, by class number."""
    in_rule_file: bool = False
    """Whether columns are left out with `except`, and not with an option."""


@cache
def folded(name: str) -> str:
    """A name without what differs between two people's spellings of it: case, and what joins its words."""
    return re.sub(r"[\s_.-]+", "_", unicodedata.normalize("NFKC", name).casefold())


def find_name(names: Sequence[str], name: str) -> int | None:
    """The position of the one entry that is this name, exactly or else when `folded`."""
    found = [index for index, each in enumerate(names) if each == name]
    found = found or [index for index, each in enumerate(map(folded, names)) if each == folded(name)]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Header:
    path: Path
    names: list[str]
    """One for each column; empty where it has none."""
    unused: frozenset[int]
    """The empty columns, and those that number the rows."""
    columns: Columns

    def find(self, column: str) -> int | None:
        """The position, from 0, of the column that a user means."""
        column = column.strip()
        found = {index for index, name in enumerate(self.names) if name == column}
        found = found or {index for index, name in enumerate(self.names) if folded(name) == folded(column)}
        if _COLUMN_NUMBER.fullmatch(column) and int(column) <= len(self.names):
            found.add(int(column) - 1)
        if len(found) > 1:
            numbers = " or ".join(str(index + 1) for index in sorted(found)[:_NAMES_SHOWN])
            raise InputError(
                f"{self.path}: {column!r} could mean column {numbers}. Give that column a name of its own."
            )
        return next(iter(found), None)

    def option(self, index: int) -> str:
        """The column as it is given on the command line."""
        name = self.names[index]
        usable = name and self.names.count(name) == 1 and not _COLUMN_NUMBER.fullmatch(name)
        return shlex.quote(name) if usable else str(index + 1)

    def how_to_skip(self, index: int) -> str:
        if self.columns.in_rule_file:
            return f"list {self.listed([index])} after `except`"
        return f"pass --skip-column {self.option(index)}"

    def listed(self, indices: Sequence[int]) -> str:
        def shown(part: Sequence[int]) -> str:
            return ", ".join(repr(self.names[i][:40]) if self.names[i] else f"column {i + 1}" for i in part)

        half = _NAMES_SHOWN // 2
        return (
            shown(indices) if len(indices) <= _NAMES_SHOWN else f"{shown(indices[:half])} ... {shown(indices[-half:])}"
        )


@dataclass(frozen=True)
class Layout:
    inputs: list[int]
    labels: list[int]
    skipped: list[int]
    assumed: bool = False
    """Whether the last column is only assumed to hold labels. `check_assumption` must then check the values."""


def is_known_name(name: str, columns: Columns) -> bool:
    """Whether a cell names labels or a chosen column, which makes its row the header."""
    chosen = (column.strip().lower() for column in (*columns.labels, *columns.skipped))
    return bool(_LABEL.fullmatch(name.lower())) or (name.lower() in chosen and not name.isdigit())


def choose(header: Header, inputs: int, columns: Columns) -> Layout:
    """Inputs come in the file's order, unless they are headed `X_0`, `X_1`... or by the model's names for them."""
    found = {column: header.find(column) for column in (*columns.labels, *columns.skipped)}
    labels, skipped = (
        list(dict.fromkeys(index for column in chosen if (index := found[column]) is not None))
        for chosen in (columns.labels, columns.skipped)
    )
    if both := sorted(set(labels) & set(skipped)):
        raise InputError(f"{header.path}: both --label-column and --skip-column name {header.listed(both)}.")
    rest = sorted(set(range(len(header.names))) - header.unused - {*labels, *skipped})
    named = _named_inputs(header, columns.inputs)
    if len(set(named)) == inputs and set(named) <= set(rest):
        extra = sorted(set(rest) - set(named))
        labels = labels or _named_labels(header, extra, 0)
        if labels or len(extra) != 1:
            return Layout(named, labels, skipped + sorted(set(extra) - set(labels)))
        if rest != [*named, *extra]:
            return Layout(named, [], skipped + extra)
    labels = labels or _named_labels(header, rest, inputs)
    rest = sorted(set(rest) - set(labels))

    positions = {header.names[index].lower(): index for index in rest}
    numbered = [positions[f"x_{index}"] for index in range(inputs) if f"x_{index}" in positions]
    if len(numbered) == inputs and f"x_{inputs}" not in positions:
        extra = sorted(set(rest) - set(numbered))
        if labels or not extra:
            return Layout(numbered, labels, skipped + extra)
        if len(extra) == 1 and extra[0] != rest[0]:
            return Layout(numbered, extra, skipped)
    if len(rest) == inputs:
        return Layout(rest, labels, skipped)
    missing = [column for column, index in found.items() if index is None]
    if len(rest) == inputs + 1 and not labels and not missing:
        *others, last = (re.sub(r"\d+", "", header.names[index]) for index in rest)
        if len(set(others)) == 1 and (inputs > 1 or last == others[0]):  # no names, or ones like f1, f2, f3
            return Layout(rest[:-1], rest[-1:], skipped, assumed=last == others[0])
    raise _mismatch(header, inputs, rest, labels, skipped, missing)


def _named_inputs(header: Header, names: Sequence[str]) -> list[int]:
    """Their columns, up to the first that is missing."""
    found = (find_name(header.names, name) for name in names)
    return [index for index in takewhile(lambda index: index is not None, found) if index is not None]


def _named_labels(header: Header, candidates: list[int], inputs: int) -> list[int]:
    names = {index: header.names[index].lower() for index in candidates}
    matches = {index: match for index, name in names.items() if (match := _LABEL.fullmatch(name))}
    ys = {index: matches.pop(index) for index in list(matches) if names[index].startswith("y")}
    coordinates = 0 < sum(bool(_X.fullmatch(name)) for name in names.values()) < inputs
    if not matches and not coordinates and len(candidates) - len(ys) >= inputs:
        matches = ys
    order = {int(match[1]): index for index, match in matches.items() if match[1]}
    if len(order) < len(matches) > 1:
        raise InputError(
            f"{header.path}: the labels could be any of {header.listed(list(matches))}. "
            "Choose with --label-column COLUMN, and leave out what is no input with --skip-column COLUMN."
        )
    return [order[number] for number in sorted(order)] or list(matches)


def _mismatch(
    header: Header, inputs: int, rest: list[int], labels: list[int], skipped: list[int], missing: list[str]
) -> InputError:
    beside = f" beside {header.listed(labels + skipped)}" if labels or skipped else ""
    text = f"{header.path}: has {len(rest)} column(s){beside}, but the model takes {inputs} inputs."
    if any(header.names[index] for index in rest):
        text += f" They are {header.listed(rest)}."
    if missing:
        text += f" It has no column {', '.join(map(repr, missing))}."
    if len(rest) > inputs:
        example = f"--skip-column {header.option(rest[0])}"
        example += "" if labels else f" or --label-column {header.option(rest[-1])}"
        text += (
            f" Say which {len(rest) - inputs} to take out: --label-column COLUMN for labels, --skip-column COLUMN for "
            f"anything else, such as {example}."
        )
    elif named := [index for index in labels if _LABEL.fullmatch(header.names[index].lower())]:
        text += f" If {header.listed(named)} is an input, rename it or name the labels with --label-column."
    return InputError(text)


def check_assumption(header: Header, layout: Layout, first: np.ndarray, last: np.ndarray) -> None:
    """Refuse to assume that the last column holds labels if the first could equally hold labels or ids."""
    last_is_classes = is_whole(last) and 1 < len(np.unique(last)) <= _FEW_CLASSES
    if is_whole(first):
        values = np.unique(first)
        blank = len(values) == 1 and values[0] <= 0  # the corner of an image
        ids = len(values) == len(first) or bool((np.diff(first) >= 0).all())
        classes = len(values) <= _FEW_CLASSES or (values[0] in (0, 1) and bool((np.diff(values) == 1).all()))
        doubtful = not last_is_classes or (not blank and (ids or classes))
    else:
        times = len(layout.inputs) > 1 and len(first) > _FEW_CLASSES and bool((np.diff(first) > 0).all())
        doubtful = times and not last_is_classes
    if not doubtful:
        return
    start, end = layout.inputs[0], layout.labels[0]
    raise InputError(
        f"{header.path}: has one column more than the model has inputs, and {header.listed([start])} "
        f"could hold labels or ids. Pass --label-column {header.option(end)} if the labels come last, "
        f"--label-column {header.option(start)} if they come first, or --skip-column {header.option(start)} for ids."
    )


def is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())
