"""`write_reports`: the files that a CI system or the competition reads."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from vere_spec.api.inputs import PathLike
from vere_spec.api.results import EXIT_CODES, PropertyResult, VerifyResult
from vere_spec.errors import InputError
from vere_spec.files.json_values import json_value
from vere_spec.files.writing import write_atomically
from vere_spec.reports.competition import to_result_file
from vere_spec.reports.junit import to_junit
from vere_spec.reports.markdown import to_markdown
from vere_spec.suites.jobs import BatchResult, Row

Outcome = VerifyResult | BatchResult | Exception


def write_reports(
    outcome: Outcome, *, result: PathLike | None = None, junit: PathLike | None = None, summary: PathLike | None = None
) -> None:
    """Write what `verify`, `batch` or `acasxu` returned as a VNN-COMP result file, JUnit XML or Markdown.

    An exception in place of a result is reported as an error. A file that cannot be written does not stop the others.
    """
    if not isinstance(outcome, Outcome):
        raise InputError(f"these reports are for `verify`, `batch` and `acasxu`, not for a {type(outcome).__name__}")
    if result is not None and isinstance(outcome, BatchResult):
        raise InputError("a VNN-COMP result file is for one `verify`; a batch has its results.csv")
    rows, failures = _rows(outcome), []
    repairs = isinstance(outcome, BatchResult) and outcome.command == "repair"
    for path, render in (
        (result, lambda: to_result_file(outcome) if isinstance(outcome, VerifyResult) else "error\n"),
        (junit, lambda: to_junit(rows)),
        (summary, lambda: to_markdown(rows, repairs)),
    ):
        try:
            if path is not None:
                write_atomically(Path(path), render())
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError(" ".join(failures))


def _rows(outcome: Outcome) -> list[Row]:
    """Any outcome as the rows of a batch, each of which is a test case. An error of the whole run is one more row."""
    if isinstance(outcome, VerifyResult):
        rows = [_property_row(str(outcome.model), str(prop.path), prop) for prop in outcome.properties]
        return [replace(row, certificate=str(outcome.certificate or "")) for row in rows]
    if isinstance(outcome, Exception):
        return [Row("vere-spec", "run", "error", EXIT_CODES["error"], message=str(outcome))]
    rows = [replace(part, certificate=row.certificate) for row in outcome.rows for part in _by_rule(row)]
    return [*rows, *_rows(InputError(outcome.stopped))] if outcome.stopped else rows


def _by_rule(row: Row) -> list[Row]:
    """A batch's row for a rule file is a test case for each rule. Those of a repair share its figures."""
    if not (properties := row.properties) or not properties[0].name:
        return [row]
    files = (row.vnnlib if not prop.kept else str(prop.path) for prop in properties)
    return [_property_row(row.onnx, file, prop, row.result) for file, prop in zip(files, properties, strict=True)]


def _property_row(model: str, file: str, prop: PropertyResult, result: dict[str, Any] | None = None) -> Row:
    code, details = EXIT_CODES[prop.verdict], (result or {}) | {"properties": [json_value(prop)]}
    message = "; ".join(prop.remarks) if prop.name else prop.reason
    return Row(model, file, prop.verdict, code, prop.seconds, message, result=details)
