"""`write_reports`: the files that a CI system or the competition reads."""

from __future__ import annotations

from pathlib import Path

from vere_spec.api.inputs import PathLike
from vere_spec.api.results import VerifyResult
from vere_spec.errors import InputError
from vere_spec.files.writing import write_atomically
from vere_spec.reports.cases import Outcome, cases_of
from vere_spec.reports.competition import to_result_file
from vere_spec.reports.junit import to_junit
from vere_spec.reports.markdown import to_markdown
from vere_spec.suites.jobs import BatchResult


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
    cases, failures = cases_of(outcome), []
    for path, render in (
        (result, lambda: to_result_file(outcome) if isinstance(outcome, VerifyResult) else "error\n"),
        (junit, lambda: to_junit(cases)),
        (summary, lambda: to_markdown(cases)),
    ):
        try:
            if path is not None:
                write_atomically(Path(path), render())
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError(" ".join(failures))
