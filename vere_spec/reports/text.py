"""Building blocks of terminal output. They yield rich `Text`, so that no file name is read as markup."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

Lines = Iterator[Text]

NO_PICTURES = "The report has no pictures: install vere-spec with its `report` extra."

_GOOD = ("holds", "repaired", "patched", "unchanged", "passed", "removed", "written")
_OPEN = ("unknown", "unproved", "timeout", "relaxed")


def printable(value: object) -> str:
    """Escape control characters, so that a file name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def line(value: object = "", style: str = "") -> Text:
    return Text(printable(value), style)


def paragraph(text: str) -> Lines:
    """A footnote, indented and broken to fit 80 columns."""
    return (line(f"  {part}", "dim") for part in textwrap.wrap(text, 77))


def headline(word: str, subject: object, message: str = "", width: int = 0) -> Lines:
    """A verdict or status in its colour, followed by its subject, with any message below."""
    yield Text.assemble((word.ljust(width), f"bold {colour(word)}"), "  ", printable(subject))
    if message:
        yield line(f"  {message}")


def colour(word: str) -> str:
    return "green" if word in _GOOD else "yellow" if word in _OPEN else "red"


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = (), header: bool = False) -> Lines:
    """Indented columns, of which those in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = (c.rjust(w) if i in right else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        yield Text(("  " + "  ".join(padded)).rstrip(), "bold" if header and not number else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(value: float | None) -> str:
    """Never rounds up to 100% or down to 0%."""
    if value is None:
        return "n/a"
    return f"{value if value in (0, 100) else min(max(value, 0.01), 99.99):.2f}%"
