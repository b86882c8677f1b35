"""Tasks that can pause and go on, and the scheduler that shares one thread among them.

A task is a plain function that runs in a greenlet. It calls `charge` for the work that it does, and `pause` wherever it
may be interrupted, however deep in a bound computation that is. A paused task keeps its whole state.

Work is counted in nominal seconds. The engines derive it from operation counts and not from the clock, so a proof takes
the same course in every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from typing import Generic, TypeVar

from greenlet import getcurrent, greenlet

from vere_spec import watchdog
from vere_spec.budget import Budget

T = TypeVar("T")

TIME_SLICE = 0.01
"""The work after which a task gives way at its next `pause`. Switching costs about a hundredth of that."""


class _Coroutine(greenlet):
    work = 0.0
    """Done in the current time slice."""
    deadline = math.inf
    """When the clock ends the current turn, of this task or of one that it runs inside."""


def charge(work: float) -> None:
    """Count work against the running task, if there is one."""
    if isinstance(current := getcurrent(), _Coroutine):
        current.work += work


@contextmanager
def charged_by_clock() -> Iterator[None]:
    """For work that has no operation count."""
    started = watchdog.now()
    yield
    charge(watchdog.now() - started)


def turn_deadline() -> float:
    """The reading of `watchdog.now` by which the running task should reach a `pause`."""
    return current.deadline if isinstance(current := getcurrent(), _Coroutine) else math.inf


def pause() -> None:
    """Let other tasks run, if the running task has used up its time slice or its turn."""
    current = getcurrent()
    if isinstance(current, _Coroutine) and (current.work >= TIME_SLICE or watchdog.now() >= current.deadline):
        assert current.parent is not None
        current.parent.switch(None)


class Task(Generic[T]):
    """`weight` is its share of the work beside other tasks, and `work` what counts as done before it starts.

    `context` is entered for each time slice, so that other tasks do not see the process-wide settings that it makes.
    """

    def __init__(
        self,
        function: Callable[[], T],
        weight: float = 1.0,
        work: float = 0.0,
        context: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self.weight, self.work, self._context = weight, work, context
        self._coroutine = _Coroutine(function)
        self._coroutine.gr_context = copy_context()
        self.result: T | None = None
        """None until the function has returned."""

    def step(self, deadline: float = math.inf) -> None:
        """Run for one time slice. Its work also counts against the task that calls this."""
        coroutine = self._coroutine
        if coroutine.dead:
            raise RuntimeError("the task has ended")
        coroutine.parent, coroutine.work, coroutine.deadline = getcurrent(), 0.0, min(deadline, turn_deadline())
        with self._context():
            self.result = coroutine.switch()
        self.work += coroutine.work
        charge(coroutine.work)

    def run(self, budget: Budget) -> T | None:
        """The result, or None if the task is still paused when the time is up."""
        while self.result is None and not budget.spent:
            self.step(budget.deadline)
        return self.result

    def close(self) -> None:
        """Abandon the task. The garbage collector cannot free a paused one."""
        if self._coroutine:
            self._coroutine.parent = getcurrent()
            self._coroutine.throw()


def take_turns(tasks: Sequence[Task[T]], is_final: Callable[[T], bool] = lambda _: True) -> T:
    """Run the tasks by weighted fair queueing. Returns the first result that `is_final`, or else the last result."""
    waiting = list(tasks)
    try:
        while True:
            task = min(waiting, key=lambda task: task.work / task.weight)
            task.step()
            if task.result is not None:
                waiting.remove(task)
                if is_final(task.result) or not waiting:
                    return task.result
            pause()
    finally:
        for task in waiting:
            task.close()
