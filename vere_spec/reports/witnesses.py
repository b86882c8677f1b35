"""Counterexamples as text: by a rule file's names where there are any, and a pair of runs side by side."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from vere_spec.api.results import Counterexample
from vere_spec.reports.text import Lines, line, table

SHOWN_VALUES = 12
SHOWN_NAMES = 40
"""Of inputs, and of outputs. Those that differ between two runs are shown first."""


def counterexample_lines(found: Counterexample) -> Lines:
    for name, values in unnamed_values(found):
        more = f" ... ({len(values):,} values; --json has all)" if len(values) > SHOWN_VALUES else ""
        yield line(f"  {name} = " + " ".join(f"{value:.9g}" for value in values[:SHOWN_VALUES]) + more)
    if rows := named_rows(found):
        yield from table([("", *row) for row in rows], right=(2, 3))


def unnamed_values(found: Counterexample) -> Iterator[tuple[str, list[float]]]:
    """What `named_rows` leaves out."""
    if not found.inputs:
        yield "X", found.x
        if found.second and found.second.x != found.x:
            yield "X'", found.second.x
    if not found.outputs:
        yield "Y", found.y


def named_rows(found: Counterexample) -> list[tuple[str, ...]]:
    """A name, its value in each run, and a mark on what a pair's rule is about."""
    runs, rows = [found, found.second] if found.second else [found], list[tuple[str, ...]]()
    for side in ("inputs", "outputs"):
        values = {name: [getattr(run, side)[name] for run in runs] for name in getattr(found, side)}
        changed = {name for name, each in values.items() if each[0] != each[-1]}
        shown = set(sorted(values, key=lambda name: name not in changed)[:SHOWN_NAMES])
        for name in (name for name in values if name in shown):
            cells = [name, *map(_number, values[name])]
            rows.append((*cells, "<-" * (side == "inputs" and name in changed)) if found.second else tuple(cells))
        if more := len(values) - len(shown):
            rows.append((f"({more:,} more {side}; --json has all)", *[""] * (len(rows[0]) - 1)))
    if found.decision:
        rows.append(("decision", *(run.decision for run in runs), *[""] * (len(runs) - 1)))
    if found.second and rows:
        titles = ("this model", "the other") if found.second.x == found.x else ("first", "second")
        rows.insert(0, ("", *titles, ""))
    return rows


def in_one_line(found: Counterexample, most: int) -> str:
    """The inputs, for a table's cell."""
    if not found.inputs:
        return "X = " + " ".join(f"{value:.9g}" for value in found.x[:most])
    second = (found.second or found).inputs
    values = {name: dict.fromkeys(map(_number, (value, second[name]))) for name, value in found.inputs.items()}
    names = sorted(values, key=lambda name: len(values[name]) == 1)[:most]
    return ", ".join(f"{name} = {' or '.join(values[name])}" for name in names)


@np.errstate(over="ignore")
def _number(value: float) -> str:
    """With the fewest digits that give the model this very number."""
    single = np.float32(value)
    return f"{int(value)}" if value % 1 == 0 and abs(value) < 1e15 else str(single if float(single) == value else value)
