"""A result as a list of test cases, which is what a CI gate sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vere_spec.api.results import Counterexample, VerifyResult
from vere_spec.suites.jobs import BatchResult, Row


@dataclass(frozen=True)
class Case:
    """It passes only if its verdict is `holds`."""

    model: str
    name: str
    verdict: str
    seconds: float = 0.0
    message: str = ""
    x: Sequence[float] = ()
    y: Sequence[float] = ()
    """With `x`: the counterexample, if there is one."""
    metrics: Sequence[float | None] = ()


_NONE = Counterexample([], [])

Outcome = VerifyResult | BatchResult | Exception
"""A result, or the error that came in its place."""


def cases_of(outcome: Outcome) -> list[Case]:
    if isinstance(outcome, Exception):
        return [Case("vere-spec", "run", "error", message=str(outcome))]
    if isinstance(outcome, BatchResult):
        stopped = [Case("vere-spec", "run", "error", message=outcome.stopped)] if outcome.stopped else []
        return [_row_case(row, outcome.command == "repair") for row in outcome.rows] + stopped
    return [
        Case(str(outcome.model), str(p.path), p.verdict, p.seconds, p.reason, **vars(p.counterexample or _NONE))
        for p in outcome.properties
    ]


def _row_case(row: Row, repairs: bool) -> Case:
    found = (prop["counterexample"] for prop in (row.result or {}).get("properties", ()))
    witness = next(filter(None, found), vars(_NONE))
    metrics = row.metrics if repairs else ()
    return Case(row.onnx, row.vnnlib, row.verdict, row.seconds, row.message, metrics=metrics, **witness)
