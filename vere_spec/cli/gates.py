"""Running a command that also writes report files."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import typer

import vere_spec
from vere_spec.budget import Progress
from vere_spec.cli.console import run
from vere_spec.errors import InputError


def run_gate(
    call: Callable[[Progress | None], Any],
    render: Callable[[Any], Iterable[Any]],
    reports: dict[str, Path | None],
    inputs: Callable[[], Iterable[Path]],
    as_json: bool,
    quiet: bool,
) -> None:
    """As `run`. `reports` are the files for `write_reports`, none of which may replace one of the `inputs`.

    They are checked before the work. An error is written to them too, so that no earlier pass is left standing.
    One that fails to be written turns the exit code to 2, but the result is printed all the same.
    """
    paths = {name: path for name, path in reports.items() if path}
    failures: list[InputError] = []

    def write(outcome: Any) -> None:
        try:
            vere_spec.write_reports(outcome, **paths)
        except InputError as error:
            failures.append(error)

    def reported(progress: Progress | None) -> Any:
        _check(list(paths.values()), list(inputs()))
        try:
            result = call(progress)
        except Exception as error:
            write(error)
            raise
        write(result)
        return result

    try:
        run(reported if paths else call, render, as_json, quiet)
    except typer.Exit as end:
        from vere_spec.reports.text import printable

        for failure in failures:
            print(f"error: {printable(failure)}", file=sys.stderr)
        raise typer.Exit(2 if failures and end.exit_code != 4 else end.exit_code) from None


def _check(paths: list[Path], inputs: list[Path]) -> None:
    from vere_spec.suites.sources import check_outputs

    check_outputs(paths, inputs)
    for number, path in enumerate(paths):
        if os.path.realpath(path) in map(os.path.realpath, paths[:number]) and not path.is_char_device():
            raise InputError(f"{path}: is named for two reports. Give each a file of its own.")
