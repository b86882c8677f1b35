"""Test cases as a Markdown summary for a CI job's page."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from vere_spec.reports.cases import Case
from vere_spec.reports.suite import METRIC_TITLES, tally
from vere_spec.reports.text import percent, printable

MAX_ROWS = 500
MAX_CELL = 300
"""With `MAX_ROWS`, this keeps a summary within GitHub's limit of 1 MB."""

_MARKS = re.compile(r"[\\`*~\[\]|$!]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"://|www\.|[@#]|:\w+:", re.IGNORECASE)


def to_markdown(cases: Sequence[Case]) -> str:
    """Cases that do not pass come first."""
    passed = all(case.verdict == "holds" for case in cases)
    titles = METRIC_TITLES if any(case.metrics for case in cases) else ()
    lines = [
        f"## vere-spec: {'passed' if passed else 'failed'}",
        "",
        tally(Counter(case.verdict for case in cases)) + ".",
        "",
        _row(["verdict", "model", "property", "seconds", *titles, "note"]),
        _row(["---"] * 3 + ["---:"] * (1 + len(titles)) + ["---"]),
    ]
    for case in sorted(cases, key=lambda case: case.verdict == "holds")[:MAX_ROWS]:
        verdict = case.verdict if case.verdict == "holds" else f"**{case.verdict}**"
        metrics = map(percent, case.metrics or [None] * len(titles))
        witness = "X = " + " ".join(f"{value:.9g}" for value in case.x[:MAX_CELL]) if case.x else ""
        note = _text("; ".join(filter(None, (case.message, witness))))
        lines.append(_row([verdict, _text(case.model), _text(case.name), f"{case.seconds:.2f}", *metrics, note]))
    if len(cases) > MAX_ROWS:
        lines += ["", f"{len(cases) - MAX_ROWS:,} more rows are not shown."]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(value: str) -> str:
    """Shown as it is: no tag, emphasis or new cell. Only inside `code` does GitHub make no link, mention or emoji."""
    text = printable(value if len(value) <= MAX_CELL else value[:MAX_CELL] + "...")
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    linked, text = _LINKED.search(text), _MARKS.sub(lambda mark: "\\" + mark[0], text)
    return "<code>" + re.sub(r"[:.@]", lambda mark: "\\" + mark[0], text) + "</code>" if linked else text
