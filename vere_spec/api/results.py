"""What the public functions return. `--json` prints these fields."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vere_spec.metrics.drift import Drift, Safety
from vere_spec.repairer.task import Neuron
from vere_spec.search.proof import Witness
from vere_spec.search.verification import Decision, Verdict
from vere_spec.spec.property import Property

if TYPE_CHECKING:
    from torch.nn import Module

OUT_OF_TIME = "time ran out; try a longer --timeout"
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

    @classmethod
    def of(cls, prop: Property, decision: Decision, kept: bool = False) -> PropertyResult:
        declared = prop.declared.sources if prop.declared else slice(None)

        def listed(run: Witness | None) -> Counterexample | None:
            return Counterexample(run.x[declared].tolist(), run.y.tolist(), listed(run.second)) if run else None

        details = decision.reason, decision.timed_out, kept, decision.branches, decision.seconds
        return cls(prop.path, decision.verdict, listed(decision.witness), *details, prop.notices)

    @classmethod
    def so_far(
        cls, paths: Iterable[Path], decisions: dict[Property, Decision], seconds: float
    ) -> tuple[PropertyResult, ...]:
        """A result for each path. Properties with no decision are reported as timed out after `seconds`."""
        known = {prop.path: cls.of(prop, decision) for prop, decision in decisions.copy().items()}
        return tuple(
            known.get(path) or cls(path, "unknown", reason=OUT_OF_TIME, timed_out=True, seconds=seconds)
            for path in paths
        )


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
    module: Module | None = field(default=None, repr=False, compare=False, metadata={"json": False})
    """For a torch module, the repaired copy, in evaluation mode. The verdict is that of its export."""
