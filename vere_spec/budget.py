"""The time and threads that a piece of work may use, and where it reports its progress."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from vere_spec import watchdog

Progress = Callable[[str, float | None], None]
"""Called with a line that describes the current step, and the share of that step done if it is known."""

BEST = "; best so far: "
"""In such a line, it stands before a repair's best result."""

DEFAULT_TIMEOUT = 600.0


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Budget:
    deadline: float = math.inf
    """A reading of `watchdog.now`."""
    threads: int = field(default_factory=available_cores)
    progress: Progress | None = None
    subject: str = ""
    """What is being proved, for the progress line."""
    _stage: list[str] = field(default_factory=lambda: ["", ""], compare=False, repr=False)
    """The stage and its best result, shared with the budgets that are made from this one."""

    @classmethod
    def of(cls, timeout: float | None, threads: int | None = None, progress: Progress | None = None) -> Budget:
        """In a command, the budget ends no later than the command's limit, which counts from the process's start."""
        deadline = math.inf if timeout is None else min(watchdog.now() + timeout, watchdog.latest_deadline())
        return cls(deadline, threads or available_cores(), progress)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - watchdog.now())

    @property
    def spent(self) -> bool:
        return watchdog.now() >= self.deadline

    def capped(self, seconds: float) -> Budget:
        return replace(self, deadline=min(self.deadline, watchdog.now() + seconds))

    def reserving(self, seconds: float) -> Budget:
        """A budget that ends `seconds` earlier, to leave time for later steps, but gives up at most a quarter."""
        return self.capped(max(self.seconds_left - seconds, 0.75 * self.seconds_left))

    def report(self, step: str, share: float | None = None, stage: str | None = None) -> None:
        """A `stage`, such as a round, is shown as a prefix of this step and later ones, until another is given."""
        if stage is not None:
            self._stage[0] = stage
        stage, best = self._stage
        if self.progress:
            self.progress(f"{stage}: {step[:1].lower()}{step[1:]}{best}" if stage else step, share)

    def set_best(self, text: str) -> None:
        """It follows the later steps that have a stage."""
        self._stage[1] = BEST + text
