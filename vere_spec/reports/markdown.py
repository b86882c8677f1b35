"""A Markdown summary for a CI job's page."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from vere_spec.reports.suite import METRIC_TITLES, tally
from vere_spec.reports.text import percent, printable
from vere_spec.reports.witnesses import in_one_line
from vere_spec.suites.jobs import Row

MAX_ROWS = 500
MAX_CELL = 300
"""With `MAX_ROWS`, this keeps a summary within GitHub's limit of 1 MB."""

_MARKS = re.compile(r"[\\`*~\[\]|$!]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"://|www\.|[@#]|:\w+:", re.IGNORECASE)


def to_markdown(rows: Sequence[Row], with_metrics: bool) -> str:
    """Rows that do not pass come first."""
    passed = all(row.verdict == "holds" for row in rows)
    titles = METRIC_TITLES if with_metrics else ()
    lines = [
        f"## vere-spec: {'passed' if passed else 'failed'}",
        "",
        tally(Counter(row.verdict for row in rows)) + ".",
        "",
        _table_line(["verdict", "model", "property", "seconds", *titles, "note"]),
        _table_line(["---"] * 3 + ["---:"] * (1 + len(titles)) + ["---"]),
    ]
    for row in sorted(rows, key=lambda row: row.verdict == "holds")[:MAX_ROWS]:
        verdict = row.verdict if row.verdict == "holds" else f"**{row.verdict}**"
        metrics = map(percent, row.metrics if with_metrics else ())
        witness = in_one_line(found, MAX_CELL) if (found := row.counterexample) else ""
        name = f"{rule.name} in {row.vnnlib}" if (rule := row.rule) else row.vnnlib
        certificate = row.certificate and f"certificate: {row.certificate}"
        note = _text("; ".join(filter(None, (row.message, witness, certificate))))
        lines.append(_table_line([verdict, _text(row.onnx), _text(name), f"{row.seconds:.2f}", *metrics, note]))
    if len(rows) > MAX_ROWS:
        lines += ["", f"{len(rows) - MAX_ROWS:,} more rows are not shown."]
    return "\n".join(lines) + "\n"


def _table_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(value: str) -> str:
    """Escape tags, emphasis and cell borders. Text that GitHub would make a link, mention or emoji goes in `code`."""
    text = printable(value if len(value) <= MAX_CELL else value[:MAX_CELL] + "...")
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    linked, text = _LINKED.search(text), _MARKS.sub(lambda mark: "\\" + mark[0], text)
    return "<code>" + re.sub(r"[:.@]", lambda mark: "\\" + mark[0], text) + "</code>" if linked else text
