"""Running one call for the command line: progress on stderr, the result on stdout, and the exit code."""

from __future__ import annotations

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import typer

from vere_spec.budget import Progress
from vere_spec.errors import InputError

Result = TypeVar("Result")

LINE_INTERVAL = 2.0
"""The seconds between two progress lines in a pipe."""


def run(
    call: Callable[[Progress | None], Result], render: Callable[[Result], Iterable[Any]], as_json: bool, quiet: bool
) -> NoReturn:
    """`call` gets the progress callback and returns a result with an `exit_code`; `render` turns that into lines."""
    from vere_spec.reports.as_json import to_json

    try:
        with _progress(quiet) as progress:
            result = call(progress)
        if as_json:
            print(to_json(result))
        else:
            show(render(result))
    except InputError as error:
        _fail(str(error), 2, as_json)
    except KeyboardInterrupt:
        _fail("interrupted", 130, as_json)
    except Exception as error:
        traceback.print_exc()
        _fail(f"this is a fault in vere-spec, not in your files: {error!r}", 4, as_json)
    raise typer.Exit(result.exit_code)  # type: ignore[attr-defined]


def show(lines: Iterable[Any]) -> None:
    from rich.console import Console

    console = Console(soft_wrap=True, highlight=False)
    for text in lines:
        console.print(text)


def _fail(message: str, code: int, as_json: bool) -> NoReturn:
    from vere_spec.reports.text import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": code}))
    raise typer.Exit(code)


@contextmanager
def _progress(quiet: bool) -> Iterator[Progress | None]:
    if quiet:
        yield None
    elif sys.stderr.isatty():
        yield from _bar()
    else:
        yield _Lines()


def _bar() -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    from vere_spec.reports.text import printable

    text = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn(), text, bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.tasks[display.add_task("Starting", total=None)]

        def update(step: str, share: float | None) -> None:
            task.total = None if share is None else 1.0
            display.update(task.id, description=printable(step), completed=min(share or 0.0, 0.9999))

        yield update


class _Lines:
    """Quick work prints nothing, but a compile is always announced."""

    def __init__(self) -> None:
        self._next = time.monotonic() + LINE_INTERVAL

    def __call__(self, step: str, share: float | None) -> None:
        from vere_spec.reports.text import printable

        if time.monotonic() >= self._next or step.startswith("Compiling"):
            print(printable(step) + ("" if share is None else f" ({share:.0%})"), file=sys.stderr, flush=True)
            self._next = time.monotonic() + LINE_INTERVAL
