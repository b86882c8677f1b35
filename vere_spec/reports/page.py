"""A call and its outcome as one self-contained HTML page."""

from __future__ import annotations

import base64
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

import vere_spec
from vere_spec import watchdog
from vere_spec.api.comparison import weight_changes
from vere_spec.api.results import RepairResult, VerifyResult
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.reading import resolve
from vere_spec.files.writing import check_outputs, write_atomically
from vere_spec.network.model import Model
from vere_spec.reports import suite, terminal, witnesses
from vere_spec.reports.calls import Call, Files, digests
from vere_spec.reports.text import NO_PICTURES, colour, counted, percent, printable
from vere_spec.suites.jobs import BatchResult

LIBRARIES = ("onnxruntime", "onnx", "numpy", "scipy", "numba", "torch")

_SUMMARIES = {
    "holds": "Every property is proved.",
    "violated": "The model violates a property.",
    "unknown": "No violation was found, but not every property is proved.",
    "repaired": "The repaired model was loaded again, and every property is proved of it.",
    "unchanged": "The model is written with its weights as they were.",
    "unproved": "A model was written, but it is not proved.",
    "failed": "No model was written.",
    "timeout": "The run ended undecided. No model was written.",
    "passed": "Every property is proved of the repaired model, and it keeps the limits on behaviour.",
    "missed": "The repaired model does not pass the check.",
}


def write_page(path: Path, call: Call, outcome: Any, before: dict[Path, str]) -> None:
    """`outcome` is a result or an exception. `before` has the inputs' digests from before the work."""
    failed = isinstance(outcome, Exception)
    if call.name == "demo" and not failed:
        call = call.as_repair_in(outcome.model.parent)
    inputs, outputs = _used(call, outcome), {} if failed else call.outputs(outcome)
    check_outputs([path], [*inputs, *outputs])
    now = digests(inputs | outputs)
    changed = [file for file in inputs if file in before and before[file] != now.get(file)]
    template, context = _template(call, outcome)
    sections, no_pictures = ([], "") if failed else _pictures(call, outcome, bool(changed))
    files = [*_listing("in", inputs, now | before), *_listing("out", outputs, now)]
    context |= {"call": call, "result": outcome, "sections": sections, "no_pictures": no_pictures}
    page = _environment().get_template(template).render(context, files=files, changed=changed, versions=_versions())
    watchdog.on_timeout(None)
    write_atomically(path, page)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vere_spec.reports", "templates"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda content: Markup(base64.b64encode(content).decode()),
        "colour": colour,
        "counted": counted,
        "evidence": terminal.evidence,
        "percent": percent,
        "thousands": "{:,}".format,
        "named_rows": witnesses.named_rows,
        "unnamed_values": witnesses.unnamed_values,
        "file_name": lambda path: Path(path).name,
    }
    return environment


def _used(call: Call, outcome: Any) -> Files:
    """The ACAS Xu suite may have run only some of the networks in its folder."""
    inputs = call.inputs()
    if call.name != "acasxu" or isinstance(outcome, Exception):
        return inputs
    names = {row.onnx for row in outcome.rows}
    return {path: role for path, role in inputs.items() if role != "model" or path.name.removesuffix(".gz") in names}


def _listing(direction: str, files: Files, known: dict[Path, str]) -> Iterator[tuple[str, Path, str | None]]:
    for path, role in files.items():
        stored = path
        with suppress(InputError):
            stored = resolve(path)
        yield f"{direction}: {role}", stored, known.get(path)


def _template(call: Call, outcome: Any) -> tuple[str, dict[str, Any]]:
    """The template for this outcome, and the variables that it needs besides the call and the result."""
    if isinstance(outcome, OutOfTime):
        return "page.html", _verdict("timeout", _SUMMARIES["timeout"], str(outcome))
    if isinstance(outcome, Exception):
        cause = str(outcome) if isinstance(outcome, InputError) else f"This is a fault in vere-spec: {outcome!r}"
        return "page.html", _verdict("error", "The run gave no result.", cause)
    if isinstance(outcome, BatchResult):
        word = "stopped" if outcome.stopped else outcome.verdict
        word = next((worse for worse in ("fault", "error") if worse in outcome.counts), word)
        summary = f"{counted(len(outcome.rows), 'row')}: {suite.tally(outcome.counts)}."
        summary += " A row's verdict is its repaired model's, if one was written." * (outcome.command == "repair")
        figures: dict[str, Any] = {"titles": suite.METRIC_TITLES, "summaries": suite.summaries(outcome.rows)}
        return "suite.html", _verdict(word, summary, outcome.stopped) | figures
    if isinstance(outcome, VerifyResult):
        return "properties.html", _verdict(outcome.verdict, _SUMMARIES[outcome.verdict], "") | _listed(call, outcome)
    if isinstance(outcome, RepairResult):
        verdict = _verdict(outcome.status, _SUMMARIES[outcome.status], outcome.message)
        if outcome.status in ("unchanged", "unproved"):  # only a proof is shown in green
            verdict["tone"] = colour(outcome.verdict)
        return "properties.html", verdict | _listed(call, outcome) | {"metrics": list(terminal.metric_rows(outcome))}
    summary = terminal.UNPROVED if outcome.output else _SUMMARIES["failed"]
    changes = weight_changes(*map(Model.load, (*call.paths("model"), outcome.output))) if outcome.output else ()
    figures = {"metrics": terminal.backdoor_rows(outcome), "changes": changes}
    return "backdoor.html", _verdict(outcome.status, summary, outcome.message) | figures


def _listed(call: Call, result: VerifyResult | RepairResult) -> dict[str, Any]:
    """Each property's file and, for a rule, its name and words. A failed repair knows only the violated rules."""
    found = (*result.properties, *getattr(result, "before", ()))
    rows: list[tuple[Path, str, str]] = []
    for path in call.paths("properties", "keep"):
        rows += dict.fromkeys((path, p.name, p.rule) for p in found if p.name and p.path == path) or [(path, "", "")]
    return {"listed": rows}


def _verdict(word: str, summary: str, message: str) -> dict[str, Any]:
    return {"word": word, "tone": colour(word), "summary": summary, "message": message}


def _pictures(call: Call, result: Any, changed: bool) -> tuple[list[Any], str]:
    """The sections of pictures, or else the reason why there are none."""
    if watchdog.is_overdue():
        return [], "The report has no pictures, because time ran out."
    if changed:
        return [], "The report has no pictures, because an input changed."
    if not find_spec("matplotlib"):
        return [], NO_PICTURES
    try:
        from vere_spec.reports.pictures import sections

        return sections(call, result), ""
    except Exception as error:
        return [], f"The pictures could not be drawn: {error}"


def _versions() -> Iterator[str]:
    yield f"vere-spec {vere_spec.__version__}"
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
