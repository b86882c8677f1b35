"""Calls a public function and writes its reports. Their paths are checked before the work starts."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from vere_spec import watchdog
from vere_spec.api.inputs import PathLike
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.files.writing import check_outputs, refuse_to_replace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class Reporting(Protocol[Parameters, Result]):
    @overload
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...
    @overload
    def __call__(self, *args: Any, report: PathLike | None, **kwargs: Any) -> Result: ...


def reporting(function: Callable[Parameters, Result]) -> Reporting[Parameters, Result]:
    """`function` with one more keyword argument, `report`."""

    @wraps(function)
    def reported(*args: Any, report: PathLike | None = None, **kwargs: Any) -> Any:
        if report is None:
            return function(*args, **kwargs)
        args, kwargs = tuple(map(_reusable, args)), {name: _reusable(value) for name, value in kwargs.items()}
        named = (f"{name}={_as_code(value)}" for name, value in kwargs.items() if name != "progress")
        command = f"vere_spec.{function.__name__}({', '.join([*map(_as_code, args), *named])})"
        return call_with_reports(function, args, kwargs, {"report": Path(report)}, command, _warn, _warn)

    added = inspect.Parameter("report", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="PathLike | None")
    signature = inspect.signature(function)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    reported.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    reported.__doc__ = f"{inspect.getdoc(function)}\n\n`report` names an HTML page to write about the run."
    reported.__module__ = "vere_spec"
    return cast(Any, reported)


def _reusable(value: Any) -> Any:
    """An iterator, as from `Path.glob`, becomes a list, because the report reads it too."""
    return list(value) if isinstance(value, Iterator) else value


def _as_code(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_code, value))}]"
    return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def call_with_reports(
    function: Callable[..., Result],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reports: Mapping[str, Path],
    command: str,
    notify: Callable[[str], None],
    on_failure: Callable[[str], None],
) -> Result:
    """`reports` maps `report`, the HTML page, and the keywords of `write_reports` to paths.

    If the call raises, the error is written to the reports, so that an earlier pass does not remain there. If a report
    cannot be written, `on_failure` gets the message and the result is still returned.
    """
    from vere_spec.reports.calls import Call, digests
    from vere_spec.reports.ci import write_reports
    from vere_spec.reports.text import NO_PICTURES

    call, page = Call.of(inspect.unwrap(function), args, kwargs, command), reports.get("report")
    ci_files, inputs = {name: path for name, path in reports.items() if name != "report"}, call.inputs()
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {page}: the name must end in .html, as in --report report.html")
    _check(list(reports.values()), [*inputs, *call.planned_outputs()])
    if page:
        from vere_spec.reports.page import write_page  # now, since no time may be left after the work

        if not find_spec("matplotlib"):
            notify(NO_PICTURES)
        digests_before = digests(inputs)

    def write(outcome: Any) -> None:
        if page:
            with _catching(on_failure):
                Budget(progress=kwargs.get("progress")).report("Writing the report")
                write_page(page, call, outcome, digests_before)
        if ci_files:
            with _catching(on_failure):
                watchdog.on_timeout(None)
                write_reports(outcome, **ci_files)

    with watchdog.before_concluding(write):
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            watchdog.on_timeout(None)
            write(error)
            raise
        watchdog.on_timeout(lambda: result)  # if drawing the pictures overruns, the page is written without them
        write(result)
        watchdog.on_timeout(None)
    return result


@contextmanager
def _catching(on_failure: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        on_failure(str(error))
    except Exception as error:
        on_failure(f"a fault in vere-spec kept a report from being written: {error!r}")


def _check(paths: list[Path], taken: list[Path]) -> None:
    check_outputs(paths, taken)
    for number, path in enumerate(paths):
        refuse_to_replace(path, "model", ".onnx", ".nnet")
        if os.path.realpath(path) in map(os.path.realpath, paths[:number]) and not path.is_char_device():
            raise InputError(f"{path}: is named for two reports. Give each a file of its own.")
