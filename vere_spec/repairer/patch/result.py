"""What `patch` returns. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vere_spec.metrics.drift import Drift
from vere_spec.repairer.minimal import Norm


@dataclass(frozen=True)
class LayerChange:
    layer: int
    """Counted from 1."""
    cost: float
    weights: int
    """How many differ."""


@dataclass(frozen=True)
class PatchResult:
    status: Literal["patched", "unchanged", "impossible", "unknown"]
    norm: Norm
    points: int
    kept_points: int
    failed_before: int
    """How many points the original missed in onnxruntime."""
    cost: float | None = None
    """At the margin asked for, before rounding. Without a margin, it is `written_cost`."""
    lower_bound: float | None = None
    """No smaller change of that layer will do. None for several layers, and where no change will."""
    upper_bound: float | None = None
    minimal: bool = False
    """Whether the bounds meet. Otherwise `cost` is only an upper bound."""
    written_cost: float | None = None
    """The distance between the two files' weights."""
    layers: tuple[LayerChange, ...] = ()
    last_layer_cost: float | None = None
    """With `split`: the cost of changing the last layer alone."""
    grid_points: int = 0
    drift: Drift | None = None
    """What changed on `data`. It is reported, and fails no patch."""
    output: Path | None = None
    message: str = ""
    seconds: float = 0.0

    @property
    def exit_code(self) -> int:
        return {"impossible": 1, "unknown": 3}.get(self.status, 0)
