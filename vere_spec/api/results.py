"""What the public functions return. `--json` prints these fields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vere_spec.metrics.confidence import Share
from vere_spec.metrics.reading import decide
from vere_spec.search.proof import Witness
from vere_spec.search.shares.census import Shares
from vere_spec.search.verification import Decision, Verdict
from vere_spec.spec.property import Property

if TYPE_CHECKING:
    from torch.nn import Module

    from vere_spec.metrics.conflicts import RowsInRegion
    from vere_spec.metrics.drift import Drift, Safety
    from vere_spec.repairer.standing import Best
    from vere_spec.repairer.task import Neuron

OUT_OF_TIME = "time ran out; try a longer --timeout"
POINTS_LISTED = 12
EXIT_CODES = {"holds": 0, "violated": 1, "error": 2, "unknown": 3, "fault": 4}


def worst_exit_code(codes: Iterable[int]) -> int:
    """Mixed results exit with the first of 4, 2, 1, 3 that occurred."""
    return min(codes, key=(4, 2, 1, 3, 0).index, default=0)


@dataclass(frozen=True)
class Counterexample:
    """An input of the region and the output that onnxruntime gave for it, both flat."""

    x: list[float]
    y: list[float]
    second: Counterexample | None = None
    """The other run, for a rule over two: at the changed input, or of the other model."""
    inputs: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, float] = field(default_factory=dict)
    decision: str = ""
    """With `inputs` and `outputs`, the same by a rule file's names. Inputs that it does not name are only in `x`."""

    @classmethod
    def of(cls, prop: Property, run: Witness) -> Counterexample:
        x, y = run.x[prop.declared.sources if prop.declared else slice(None)].tolist(), run.y.tolist()
        plain = cls(x, y, cls.of(prop, run.second) if run.second else None)
        if not prop.rule:
            return plain
        names = prop.rule.names
        decision = names.classes[decide(run.y[None], names.decision, names.threshold)[0]] if names.decision else ""
        inputs = dict(zip(names.inputs, x, strict=True)) if names.names_inputs else {}
        return replace(plain, inputs=inputs, outputs=dict(zip(names.outputs, y, strict=True)), decision=decision)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Counterexample:
        return replace(cls(**fields), second=cls.from_json(second) if (second := fields.get("second")) else None)


@dataclass(frozen=True)
class PointResult:
    """One point of a `steady` rule. `point` counts the rows of its file from 0."""

    point: int
    decision: str
    """The one to keep there."""
    verdict: Verdict
    counterexample: Counterexample | None = None


@dataclass(frozen=True)
class PropertyResult:
    path: Path
    verdict: Verdict
    counterexample: Counterexample | None = None
    reason: str = ""
    """Why the verdict is unknown and what to try, or a remark on a violation."""
    timed_out: bool = False
    kept: bool = False
    branches: int = 0
    seconds: float = 0.0
    notices: tuple[str, ...] = ()
    name: str = ""
    rule: str = ""
    """A rule's name and its words. Both are empty for VNN-LIB."""
    points: tuple[PointResult, ...] = ()
    certified: Share | None = None
    """For a `steady` rule: each point's verdict, and the share of them that is proved."""
    shares: Shares | None = None
    """From `verify`, for a violated `ignores` rule."""

    @property
    def title(self) -> str:
        return f"{self.name} in {self.path.name}" if self.name else self.path.name

    @classmethod
    def of(cls, prop: Property, decision: Decision, kept: bool = False) -> PropertyResult:
        witness = Counterexample.of(prop, decision.witness) if decision.witness else None
        details = decision.reason, decision.timed_out, kept, decision.branches, decision.seconds
        result = cls(prop.path, decision.verdict, witness, *details, prop.notices)
        if not (rule := prop.rule):
            return result
        result, rows = replace(result, name=prop.name, rule=rule.text), dict.fromkeys(r.point for r in prop.regions)
        if not rule.decisions or (len(rows) > 1 and decision.verdict != "holds"):
            return result
        kept_at = (rule.names.classes[rule.decisions[row]] for row in rows)
        return result._with_points(map(PointResult, rows, kept_at, repeat(decision.verdict), repeat(witness)))

    def _with_points(self, results: Iterable[PointResult]) -> PropertyResult:
        points = tuple(results)
        proved = sum(point.verdict == "holds" for point in points)
        return replace(self, points=points, certified=Share(100 * proved / len(points), len(points)))

    @property
    def remarks(self) -> list[str]:
        """All that there is to say beside the verdict and the counterexample."""
        shares = _shares_summary(self.shares) if self.shares else ""
        return [*_point_summary(self.points), *filter(None, (shares, self.reason, *self.notices))]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> PropertyResult:
        """As far as reports need it. A batch keeps its rows' results as JSON."""

        def witness(holder: dict[str, Any]) -> Counterexample | None:
            return Counterexample.from_json(found) if (found := holder["counterexample"]) else None

        points = (replace(PointResult(**each), counterexample=witness(each)) for each in fields.get("points", ()))
        plain: dict[str, Any] = {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
        found = replace(cls(**plain), counterexample=witness(fields), notices=tuple(fields.get("notices", ())))
        shares = Shares(**fields["shares"]) if fields.get("shares") else None
        return replace(found, path=Path(fields["path"]), points=tuple(points), shares=shares)

    @classmethod
    def so_far(
        cls,
        paths: Iterable[Path],
        read: Sequence[Property],
        decisions: dict[Property, Decision],
        seconds: float,
        shares: dict[Property, Shares] | None = None,
    ) -> tuple[PropertyResult, ...]:
        """A result for each property, or for each path if none is `read` yet. The points of a rule are joined again.

        Properties with no decision are reported as timed out after `seconds`.
        """
        if not read:
            return tuple(cls(path, "unknown", reason=OUT_OF_TIME, timed_out=True, seconds=seconds) for path in paths)
        late, results = Decision("unknown", reason=OUT_OF_TIME, timed_out=True, seconds=seconds), []
        for _, same in groupby(read, lambda prop: prop.key):
            parts = [replace(cls.of(p, decisions.get(p, late)), shares=(shares or {}).get(p)) for p in same]
            worst = min(parts, key=lambda part: ("violated", "unknown", "holds").index(part.verdict))
            if worst.points:
                reason = next((part.reason for part in parts if part.verdict == "unknown"), "")
                worst = replace(worst, reason=reason, branches=sum(part.branches for part in parts))
                worst = replace(worst, seconds=min(seconds, sum(part.seconds for part in parts)))
                worst = worst._with_points(point for part in parts for point in part.points)
            results.append(worst)
        return tuple(results)


def _point_summary(points: Sequence[PointResult]) -> Iterator[str]:
    if not points:
        return
    for first in [point for point in points if point.counterexample][:1]:
        yield f"the counterexample is near x[{first.point}], where the decision is {first.decision}"
    proved = sum(point.verdict == "holds" for point in points)
    yield f"certified at {proved:,} of {len(points):,} points ({1000 * proved // len(points) / 10:g}%)"
    for verdict in ("violated", "unknown"):
        if rows := [f"x[{point.point}]" for point in points if point.verdict == verdict]:
            more = f" and {len(rows) - POINTS_LISTED:,} more" * (len(rows) > POINTS_LISTED)
            yield f"{verdict} at {', '.join(rows[:POINTS_LISTED])}{more}"


def _shares_summary(shares: Shares) -> str:
    """What is proved is rounded down."""
    fair, unfair = int(100 * shares.fair), int(100 * shares.unfair)
    proved = f"{fair / 100:.2f}% is proved fair, {unfair / 100:.2f}% proved unfair"
    return f"of the rule's domain, {proved} and {(10_000 - fair - unfair) / 100:.2f}% undecided"


def joint_verdict(results: Iterable[PropertyResult]) -> Verdict:
    verdicts = {result.verdict for result in results}
    return "violated" if "violated" in verdicts else "holds" if verdicts == {"holds"} else "unknown"


@dataclass(frozen=True)
class VerifyResult:
    verdict: Verdict
    model: Path
    arithmetic: str
    properties: tuple[PropertyResult, ...]
    seconds: float
    certificate: Path | None = None
    """The file that was written, if one was asked for and every property holds."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def counterexample(self) -> Counterexample | None:
        """That of the first violated property."""
        return next((result.counterexample for result in self.properties if result.counterexample), None)


@dataclass(frozen=True)
class FalsifyResult:
    verdict: Verdict
    model: Path
    property_file: Path
    output: Path | None
    """None if no counterexample was found, so that nothing was written."""
    found: int
    asked: int
    message: str
    seconds: float
    rules: dict[str, int] = field(default_factory=dict)
    """How many of them break each rule of a rule file."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


@dataclass(frozen=True)
class Change:
    """How one layer differs from the original's. `layer` counts from 1, as `--layer` does."""

    layer: int
    name: str
    neurons: int
    parameters: int
    largest: float
    total: float
    """The sum of the changes' absolute values."""


Status = Literal["repaired", "unchanged", "unproved", "failed", "timeout", "passed", "missed"]


@dataclass(frozen=True)
class RepairResult:
    """The result of `repair` and of `check`. The headline figures are percentages, or None without a sample."""

    verdict: Verdict
    """The repaired model's verdict, or the original's if a repair gave no model."""
    status: Status
    """For `repair`: repaired, unchanged, unproved, failed or timeout. For `check`: passed or missed."""
    message: str
    exit_code: int
    model: Path
    output: Path | None
    """The model that was written or checked."""
    arithmetic: str
    seconds: float
    properties: tuple[PropertyResult, ...] = ()
    rsr: float | None = None
    generalization: float | None = None
    drawdown: float | None = None
    agreement: float | None = None
    safety: Safety | None = None
    drift: Drift | None = None
    """`safety` and `drift` have every metric with its sample count."""
    changes: tuple[Change, ...] = ()
    neurons: tuple[Neuron, ...] = ()
    method: str | None = None
    rounds: int = 0
    boxes: int = 0
    before: tuple[PropertyResult, ...] = ()
    """The violations that were found in the original."""
    rows_in_regions: tuple[RowsInRegion, ...] = ()
    """With data: for each property, the rows that lie in its region, and those whose labels it forbids."""
    best: Best | None = None
    """The best candidate of a repair that ended without a proved one."""
    module: Module | None = field(default=None, repr=False, compare=False, metadata={"json": False})
    """For a torch module, the repaired copy, in evaluation mode. The verdict is that of its export."""
    certificate: Path | None = None
    """As for `verify`. It is of the model in `output`."""
