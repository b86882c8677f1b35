"""JUnit XML with a test case for each row. An unknown verdict is a failure, never a skipped test."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vere_spec.reports.text import printable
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
    element = Element("testcase", classname=printable(row.onnx), name=printable(row.vnnlib))
    element.set("time", f"{row.seconds:.3f}")
    if row.verdict != "holds":
        message = printable(": ".join(filter(None, (row.verdict, row.message))))
        kind = "error" if row.verdict in _ERRORS else "failure"
        witness = f"\nX = {found.x}\nY = {found.y}" if (found := row.counterexample) else ""
        SubElement(element, kind, type=row.verdict, message=message).text = message + witness
    return element
