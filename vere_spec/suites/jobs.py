"""The rows of a batch: a `Job` is what a row asks for, and a `Row` is its result."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vere_spec.api.results import EXIT_CODES, Counterexample, PropertyResult, joint_verdict, worst_exit_code
from vere_spec.files.json_values import json_value
from vere_spec.metrics.confidence import Share

METRICS = ("rsr", "generalization", "drawdown", "agreement", "minority_agreement")
NOT_RUN = "the batch stopped before this row"


@dataclass(frozen=True)
class Job:
    """One call of `verify` or, with an `output`, of `repair`. `onnx` and `vnnlib` name the row in reports."""

    onnx: str
    vnnlib: str
    files: dict[str, list[Path]]
    """The arguments that are files: `model`, `properties`, and any of `keep`, `domain` and `data`."""
    options: dict[str, Any]
    """The other keyword arguments, with `timeout` and `threads` among them."""
    output: Path | None = None
    certificate: Path | None = None

    def to_json(self) -> str:
        return json.dumps(vars(self), default=json_value)

    @classmethod
    def from_json(cls, text: str | bytes) -> Job:
        fields = json.loads(text)
        files = {name: list(map(Path, paths)) for name, paths in fields["files"].items()}
        written = {name: Path(fields[name]) for name in ("output", "certificate") if fields[name]}
        return cls(**fields | {"files": files} | written)


@dataclass(frozen=True)
class Row:
    onnx: str
    vnnlib: str
    verdict: str
    """holds, violated or unknown; `error` for bad input and `fault` for a crash."""
    exit_code: int
    seconds: float = 0.0
    message: str = ""
    repaired: str = ""
    """The model that was written, relative to the batch's folder."""
    result: dict[str, Any] | None = field(default=None, repr=False)
    """What `--json` prints for this row's own command; None if it gave no result."""
    certificate: str = ""
    """The one that was written, relative to the batch's folder."""

    @classmethod
    def without_result(cls, job: Job, verdict: str, message: str, seconds: float = 0.0) -> Row:
        return cls(job.onnx, job.vnnlib, verdict, EXIT_CODES[verdict], seconds, message)

    @property
    def status(self) -> str:
        """A repair's status, or else the verdict."""
        return (self.result or {}).get("status", self.verdict)

    @property
    def properties(self) -> list[PropertyResult]:
        return list(map(PropertyResult.from_json, (self.result or {}).get("properties", ())))

    @property
    def rule(self) -> PropertyResult | None:
        """The one rule that the row is about, if there is such."""
        return found[0] if len(found := self.properties) == 1 and found[0].name else None

    @property
    def counterexample(self) -> Counterexample | None:
        """That of the first violated property."""
        return next((prop.counterexample for prop in self.properties if prop.counterexample), None)

    @property
    def agreement(self) -> dict[str, Any]:
        """The agreement of the decision rule that the repair kept worst; empty if there is none."""
        agreements = ((self.result or {}).get("drift") or {}).get("agreements", ())
        return min(agreements, key=lambda agreement: agreement["overall"]["percent"] or 0, default={})

    @property
    def shares(self) -> list[Share]:
        """The figures that `METRICS` names."""
        safety = (self.result or {}).get("safety") or {}
        found = *map(safety.get, METRICS[:3]), *map(self.agreement.get, ("overall", "minority"))
        return [Share(**share) if share else Share(None, 0) for share in found]

    @property
    def metrics(self) -> list[float | None]:
        return [share.percent for share in self.shares]


@dataclass(frozen=True)
class BatchResult:
    verdict: str
    """`holds` only if every row does."""
    exit_code: int
    command: str
    """verify or repair."""
    folder: Path
    counts: dict[str, int]
    """How many rows have each verdict."""
    resumed: int
    """How many rows an earlier run had finished."""
    seconds: float
    stopped: str
    """Why the batch ended before it had run and saved every row; empty if it did not."""
    rows: tuple[Row, ...] = field(repr=False)

    @classmethod
    def of(cls, rows: list[Row], command: str, folder: Path, resumed: int, seconds: float, stopped: str) -> BatchResult:
        verdicts = [row.verdict for row in rows]
        counts = {verdict: verdicts.count(verdict) for verdict in EXIT_CODES if verdict in verdicts}
        code = worst_exit_code([*(row.exit_code for row in rows), EXIT_CODES["error"] if stopped else 0])
        verdict = joint_verdict(rows)  # type: ignore[arg-type]
        return cls(verdict, code, command, folder, counts, resumed, seconds, stopped, tuple(rows))
