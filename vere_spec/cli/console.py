"""Runs a public function for the command line: progress on stderr, the result on stdout, and the exit code."""

from __future__ import annotations

import json
import os
import shlex
import sys
import textwrap
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NoReturn

from click.exceptions import Exit

import vere_spec
from vere_spec import watchdog
from vere_spec.errors import InputError, OutOfTime

REPORTS = ("result", "junit", "summary", "report")
PICTURE_SHARE, PICTURE_SECONDS = 0.1, 20.0
"""With `--report`, this share of the time limit, up to so many seconds, is reserved for drawing pictures."""


def run(name: str, *args: Any, as_json: bool, quiet: bool | None = None, **settings: Any) -> NoReturn:
    """Call the public function `name`, and print its result as JSON or with `NAME_lines` from `reports`.

    `settings` are the function's keyword arguments and any of `REPORTS`. If a report cannot be written, the result is
    still printed and the exit code is 2. A function that shows no progress has no `quiet`.
    """
    from vere_spec.cli.progress import showing_progress
    from vere_spec.files.json_values import json_value
    from vere_spec.reports.recording import call_with_reports
    from vere_spec.reports.text import line

    function, is_batch = getattr(vere_spec, name), "jobs" in settings
    render = getattr(import_module(f"vere_spec.reports.{'suite' if is_batch else 'terminal'}"), f"{name}_lines")
    reports = {kind: path for kind in REPORTS if (path := settings.pop(kind, None))}
    limit = None if is_batch else settings.get("timeout")  # a batch's limit applies to each row
    failures: list[str] = []
    display = ExitStack()

    def conclude(result: Any) -> int:
        display.close()
        if isinstance(result, OutOfTime):
            report_error(str(result), 3, as_json)
            return 2 if failures else 3
        code = 2 if failures else result.exit_code
        if as_json:
            error = {"error": " ".join(failures)} if failures else {}
            write_json(json_value(result) | error | {"exit_code": code})
        elif "report" in reports and not failures:
            show([*render(result), line(f"The report is in {reports['report']}", "dim")])
        else:
            show(render(result))
        return code

    def report_failed(failure: str) -> None:
        failures.append(failure)
        say(f"error: {failure}")

    reserved = min(PICTURE_SHARE * (limit or 0), PICTURE_SECONDS) if "report" in reports else 0.0
    with display, watchdog.limit(limit, conclude, reserved):
        if quiet is not None:
            settings["progress"] = None if quiet else display.enter_context(showing_progress(limit))
        if reports:
            command = shlex.join(["vere-spec", *sys.argv[1:]])
            result = call_with_reports(function, args, settings, reports, command, say, report_failed)
        else:
            result = function(*args, **settings)
    raise Exit(conclude(result))


def report_error(message: str, code: int, as_json: bool) -> None:
    say(f"error: {message}")
    if as_json:
        write_json({"error": message, "exit_code": code})


def write_json(fields: dict[str, Any]) -> None:
    write(json.dumps(fields, allow_nan=False) + "\n")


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
    """Print on stderr, replacing any progress line."""
    from vere_spec.reports.text import printable

    text = printable(message)
    if sys.stderr.isatty():
        text = "\r\x1b[J" + _wrapped(text, os.get_terminal_size(sys.stderr.fileno()).columns or 80)
    print(text, file=sys.stderr, flush=True)


def _wrapped(text: str, width: int) -> str:
    """Break lines between words only, so that a path can be copied."""
    indent = " " * (len(text) - len(text.lstrip()) or 2)
    return textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def write(text: str) -> None:
    """Print on stdout. A closed pipe, as after `| head`, does not change the exit code."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"the result cannot be printed: {error.strerror}.") from None
