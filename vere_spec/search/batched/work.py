"""What all the stages of one proof share: the clock, the counts and the referee."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.crown import Objective, Relaxed, crown
from vere_spec.budget import Budget
from vere_spec.search.proof import Referee, Witness
from vere_spec.search.splitting import Prover
from vere_spec.spec.region import Region

WORK_PER_EFFORT = 1 / 7
"""How much of the compiled engine's work takes one core as long as a unit of effort."""
EVEN_INPUTS = 14
"""With this many free inputs, a rival gets as much time as we do. Its share falls with the cube of their number."""


class Stop(Exception):
    """Ends a proof at once: with a witness, or else because time is up or the rival has finished."""

    def __init__(self, witness: Witness | None = None) -> None:
        self.witness = witness


@dataclass
class Work:
    region: Region
    referee: Referee
    budget: Budget
    dtype: torch.dtype
    """The type that searches run in."""
    rival: Prover | None = None
    """A compiled proof of the same region, which takes its turns whenever effort is metered."""
    effort: int = 0
    """Stages are rationed by this and not by the clock, so that a proof takes the same course in every run."""
    branches: int = 0
    share: float = 0.0

    def meter(self, effort: int) -> None:
        self.effort += effort
        if self.rival:
            share = (EVEN_INPUTS / len(self.region.free)) ** 3
            if (due := share * WORK_PER_EFFORT * self.effort) > self.rival.work:
                self.share = max(self.share, self.rival.advance(replace(self.budget, progress=None), due).share)
        if self.budget.spent or (self.rival and self.rival.finished):
            raise Stop

    def crown(self, relaxed: Relaxed, objective: Objective) -> Tensor:
        rows = next(iter(objective.terms.values())).shape[1] * len(relaxed.lower)
        self.meter(relaxed.circuit.effort(max(objective.terms), 2 * rows))
        return crown(relaxed, objective)

    def report(self, step: str, share: float = 0.0) -> None:
        self.share = min(1.0, max(self.share, share))
        self.budget.report(step, self.share)

    def suspect(self, points: Tensor, columns: Tensor) -> None:
        """Show the referee some points, given as values for the inputs `columns`. The other inputs are fixed."""
        x = np.tile(self.region.lower, (len(points), 1))
        x[:, columns.numpy(force=True)] = points.numpy(force=True)
        if witness := self.referee(np.clip(np.nan_to_num(x), self.region.lower, self.region.upper)):
            raise Stop(witness)
