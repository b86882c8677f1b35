"""Calling a public function with report files: they are checked before the work, and written after it."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, overload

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
    return _reporting(function)


@cache
def _reporting(function: Callable[..., Any]) -> Any:
    @wraps(function)
    def reported(*args: Any, report: PathLike | None = None, **kwargs: Any) -> Any:
        if report is None:
            return function(*args, **kwargs)
        args, kwargs = tuple(map(_lasting, args)), {name: _lasting(value) for name, value in kwargs.items()}
        named = (f"{name}={_spelled(value)}" for name, value in kwargs.items() if name != "progress")
        command = f"vere_spec.{function.__name__}({', '.join([*map(_spelled, args), *named])})"
        return call_with_reports(function, args, kwargs, {"report": Path(report)}, command, _warn, _warn)

    added = inspect.Parameter("report", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="PathLike | None")
    signature = inspect.signature(function)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    reported.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    reported.__doc__ = f"{inspect.getdoc(function)}\n\n`report` names an HTML page to write about the run."
    reported.__module__ = "vere_spec"
    return reported


def _lasting(value: Any) -> Any:
    """What `Path.glob` gives can be read only once."""
    return list(value) if isinstance(value, Iterator) else value


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def call_with_reports(
    function: Callable[..., Result],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reports: Mapping[str, Path],
    command: str,
    remark: Callable[[str], None],
    complain: Callable[[str], None],
) -> Result:
    """`reports` are the files of `write_reports` and the page `report`. None may replace another file of the call.

    An error is written to them too, so that no earlier pass is left standing. One that cannot be written after all
    costs no result: `complain` is told.
    """
    from vere_spec.reports.calls import Call, digests
    from vere_spec.reports.gates import write_reports
    from vere_spec.reports.text import NO_PICTURES

    call, page = Call.of(inspect.unwrap(function), args, kwargs, command), reports.get("report")
    gates, inputs = {name: path for name, path in reports.items() if name != "report"}, call.inputs()
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {page}: the name must end in .html, as in --report report.html")
    _check(list(reports.values()), [*inputs, *call.planned_outputs()])
    if page and not find_spec("matplotlib"):
        remark(NO_PICTURES)
    read = digests(inputs) if page else {}
    if page:  # now, since no time may be left after the work
        from vere_spec.reports.page import write_page

    def write_gates(outcome: Any) -> None:
        watchdog.on_timeout(None)
        write_reports(outcome, **gates)

    def write_html(outcome: Any) -> None:
        Budget(progress=kwargs.get("progress")).report("Writing the report")
        write_page(reports["report"], call, outcome, read)

    def write(outcome: Any) -> None:
        for writer in [write_html] * bool(page) + [write_gates] * bool(gates):
            try:
                writer(outcome)
            except InputError as error:
                complain(str(error))
            except Exception as error:
                complain(f"a fault in vere-spec kept a report from being written: {error!r}")

    with watchdog.before_concluding(write):
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            watchdog.on_timeout(None)
            write(error)
            raise
        watchdog.on_timeout(lambda: result)  # the pictures can be given up
        write(result)
        watchdog.on_timeout(None)
    return result


def _check(paths: list[Path], taken: list[Path]) -> None:
    check_outputs(paths, taken)
    for number, path in enumerate(paths):
        refuse_to_replace(path, "model", ".onnx", ".nnet")
        if os.path.realpath(path) in map(os.path.realpath, paths[:number]) and not path.is_char_device():
            raise InputError(f"{path}: is named for two reports. Give each a file of its own.")
