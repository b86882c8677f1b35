"""Running one call for the command line: progress on stderr, the result on stdout, and the exit code."""

from __future__ import annotations

import json
import os
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NoReturn

from click.exceptions import Exit

from vere_spec import watchdog
from vere_spec.errors import InputError, OutOfTime

REPORTS = ("result", "junit", "summary", "report")
PICTURE_SHARE, PICTURE_SECONDS = 0.1, 20.0
"""What is kept back from the time limit to draw the pictures of a `--report`: this share, up to so long."""


def run(function: Callable[..., Any], render: Callable[[Any], Iterable[Any]], *args: Any, **settings: Any) -> NoReturn:
    """Call a public function, whose result has an `exit_code`; `render` turns that result into lines.

    `settings` are its keyword arguments, with `as_json`, `quiet` and any of `REPORTS`. A report that fails to be
    written turns the exit code to 2, but the result is printed all the same.
    """
    from vere_spec.cli.meter import metered
    from vere_spec.reports.as_json import to_json
    from vere_spec.reports.recording import call_with_reports
    from vere_spec.reports.text import line

    as_json, quiet = settings.pop("as_json"), settings.pop("quiet")
    reports = {name: path for name in REPORTS if (path := settings.pop(name, None))}
    limit = None if "jobs" in settings else settings.get("timeout")  # a suite's is for each row
    failures: list[str] = []
    meter = ExitStack()

    def conclude(result: Any) -> int:
        meter.close()
        if isinstance(result, OutOfTime):
            tell(str(result), 3, as_json)
        elif as_json:
            write(to_json(result, failures) + "\n")
        else:
            page = [line(f"The report is in {reports['report']}", "dim")] if "report" in reports else []
            show([*render(result), *page * (not failures)])
        return 2 if failures else 3 if isinstance(result, OutOfTime) else result.exit_code

    def complain(failure: str) -> None:
        failures.append(failure)
        say(f"error: {failure}")

    reserved = min(PICTURE_SHARE * (limit or 0), PICTURE_SECONDS) if "report" in reports else 0.0
    with meter, watchdog.limit(limit, conclude, reserved):
        settings["progress"] = None if quiet else meter.enter_context(metered(limit))
        if reports:
            command = shlex.join(["vere-spec", *sys.argv[1:]])
            result = call_with_reports(function, args, settings, reports, command, say, complain)
        else:
            result = function(*args, **settings)
    raise Exit(conclude(result))


def tell(message: str, code: int, as_json: bool) -> None:
    """Why there is no result."""
    say(f"error: {message}")
    if as_json:
        write_error(message, code)


def write_error(message: str, code: int) -> None:
    write(json.dumps({"error": message, "exit_code": code}) + "\n")


def show(lines: Iterable[Any]) -> None:
    from rich.console import Console

    console = Console(soft_wrap=True, highlight=False)
    with console.capture() as captured:
        for text in lines:
            if sys.stdout.isatty():
                text.plain = _wrapped(text.plain, console.width)
            console.print(text)
    write(captured.get())


def say(message: str) -> None:
    """On stderr, over any progress line."""
    from vere_spec.reports.text import printable

    text = printable(message)
    if sys.stderr.isatty():
        text = "\r\x1b[K" + _wrapped(text, os.get_terminal_size(sys.stderr.fileno()).columns or 80)
    print(text, file=sys.stderr, flush=True)


def _wrapped(text: str, width: int) -> str:
    """Between words only, so that a path can be copied."""
    indent = " " * (len(text) - len(text.lstrip()) or 2)
    return textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def write(text: str) -> None:
    """A reader that has left, such as `head`, does not change the exit code."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"the result cannot be printed: {error.strerror}.") from None
