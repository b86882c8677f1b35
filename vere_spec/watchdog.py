"""Ends a command at its time limit, whatever it is doing.

Work looks at its `Budget` and stops by itself. Loading, importing and single steps in native code cannot, so a thread
watches the clock as well. If the work is overdue, that thread reports the result that the work last left with
`on_timeout`, and ends the process. Only a process of our own calls `start`: in a user's program, nothing here acts.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vere_spec.errors import InputError

WORK_SECONDS = 0.3
"""How far past the limit a budget may reach, which gives back the time that Python takes to start."""
STOP_SECONDS = 1.0
"""How far past the limit the work is abandoned. The rest of the two seconds that we promise is for reporting."""


@dataclass
class _State:
    started: float | None = None
    deadline: float = math.inf
    result: Callable[[], Any] | None = None
    steps: list[Callable[[Any], object]] = field(default_factory=list)
    reserved: float = 0.0
    ended_late: bool = False


_state = _State()
_changed = threading.Condition()
"""The watchdog keeps it once it has fired, so the work gets no further than its next call of `on_timeout`."""


def start(started: float) -> None:
    """The next `limit` counts from this reading of `time.monotonic`."""
    _state.started = started


@contextmanager
def limit(timeout: float | None, conclude: Callable[[Any], int], reserved: float = 0.0) -> Iterator[None]:
    """`conclude` reports overdue work's result and returns the exit code. Budgets end `reserved` seconds early."""
    if _state.started is None or timeout is None or not 0 <= timeout < math.inf:
        yield
        return
    _state.deadline, _state.reserved = _state.started + timeout, reserved
    thread = threading.Thread(target=_watch, args=(conclude,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        with _changed:
            _state.ended_late = time.monotonic() > _state.deadline
            _state.deadline, _state.result = math.inf, None
            _changed.notify()
        thread.join()


def on_timeout(result: Callable[[], Any] | None) -> None:
    """`result` gives what to report if the work is abandoned from now on: an `OutOfTime` if there is nothing.

    With None the work is not abandoned. That comes before every write, so a file is whole and the result names it.
    """
    with _changed:
        if _state.deadline < math.inf:
            _state.result = result
            _changed.notify()


@contextmanager
def before_concluding(step: Callable[[Any], object]) -> Iterator[None]:
    """If the work is abandoned in here, `step` gets the result first."""
    _state.steps.append(step)
    try:
        yield
    finally:
        with _changed:
            _state.steps.remove(step)


@contextmanager
def paused() -> Iterator[None]:
    """The time spent in here does not count."""
    if _state.deadline == math.inf:
        yield
        return
    with _changed:
        since = time.monotonic()
        try:
            yield
        finally:
            _state.deadline += time.monotonic() - since


def latest_deadline() -> float:
    return _state.deadline + WORK_SECONDS - _state.reserved


def is_overdue() -> bool:
    return time.monotonic() >= _state.deadline + STOP_SECONDS


def ended_late() -> bool:
    """Whether the last work ran past its limit, even a little."""
    return _state.ended_late


def _watch(conclude: Callable[[Any], int]) -> None:
    with _changed:
        while not is_overdue() or _state.result is None:
            if (left := _state.deadline + STOP_SECONDS - time.monotonic()) == math.inf:
                return
            _changed.wait(min(left, threading.TIMEOUT_MAX) if _state.result else None)
        code = 4
        sys.setswitchinterval(1e-5)  # the work still runs, and would hold up this thread after every system call
        try:
            result = _state.result()
            for step in reversed(_state.steps):
                step(result)
            code = conclude(result)
        except InputError as error:
            code = 2
            print(f"error: {error}", file=sys.stderr, flush=True)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)
