"""Test cases as JUnit XML. An unknown verdict is a failure, never a skipped test."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from vere_spec.reports.cases import Case
from vere_spec.reports.text import printable

_ERRORS = ("error", "fault")


def to_junit(cases: Sequence[Case]) -> bytes:
    errors = sum(case.verdict in _ERRORS for case in cases)
    totals = {
        "name": "vere-spec",
        "tests": str(len(cases)),
        "failures": str(sum(case.verdict != "holds" for case in cases) - errors),
        "errors": str(errors),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = Element("testsuites", totals)
    SubElement(root, "testsuite", totals, skipped="0").extend(map(_element, cases))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _element(case: Case) -> Element:
    """XML cannot hold control characters even when they are escaped, so they are spelled out."""
    element = Element("testcase", classname=printable(case.model), name=printable(case.name))
    element.set("time", f"{case.seconds:.3f}")
    if case.verdict != "holds":
        message = printable(": ".join(filter(None, (case.verdict, case.message))))
        kind = "error" if case.verdict in _ERRORS else "failure"
        witness = f"\nX = {case.x}\nY = {case.y}" if case.x else ""
        SubElement(element, kind, type=case.verdict, message=message).text = message + witness
    return element
