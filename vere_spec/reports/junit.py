"""JUnit XML with a test case for each row. An unknown verdict is a failure, never a skipped test."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vere_spec.reports.text import printable, table
from vere_spec.reports.witnesses import named_rows, unnamed_values
from vere_spec.suites.jobs import Row

_ERRORS = ("error", "fault")


def to_junit(rows: Sequence[Row]) -> bytes:
    errors = sum(row.verdict in _ERRORS for row in rows)
    totals = {
        "name": "vere-spec",
        "tests": str(len(rows)),
        "failures": str(sum(row.verdict != "holds" for row in rows) - errors),
        "errors": str(errors),
        "time": f"{sum(row.seconds for row in rows):.3f}",
    }
    root = Element("testsuites", totals)
    SubElement(root, "testsuite", totals, skipped="0").extend(map(_element, rows))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _element(row: Row) -> Element:
    """XML cannot hold control characters even when they are escaped, so they are written as in Python."""
    rule = row.rule
    group, name = (f"{row.onnx} {row.vnnlib}", rule.name) if rule else (row.onnx, row.vnnlib)
    element = Element("testcase", classname=printable(group), name=printable(name))
    element.set("time", f"{row.seconds:.3f}")
    if row.verdict != "holds":
        message = printable(": ".join(filter(None, (row.verdict, rule.rule if rule else "", row.message))))
        kind = "error" if row.verdict in _ERRORS else "failure"
        lines = [message]
        if found := row.counterexample:
            lines += (f"{letter} = {values}" for letter, values in unnamed_values(found))
            lines += map(str, table(named_rows(found), right=(1, 2)))
        SubElement(element, kind, type=row.verdict, message=message).text = "\n".join(lines)
    return element
