"""Ends a command at its time limit, whatever it is doing.

Work checks its `Budget` and stops by itself. Loading, importing and calls into native code cannot do that, so a thread
also watches the clock. If the work is overdue, the thread reports the result that was last registered with
`on_timeout`, and ends the process. Only our commands and workers call `start`; in a user's program this does nothing.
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
"""How far past the limit a budget may end. This makes up for Python's start-up time."""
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
    clock: tuple[float, float] = math.inf, 0.0
    """When it stopped, if it stands still, and how long it has stood still before."""
    on_pause: Callable[[bool], object] = lambda _: None


_state = _State()
_changed = threading.Condition()
"""Once the watchdog fires it holds this lock, so the work blocks at its next call of `on_timeout`."""


def now() -> float:
    """The clock of all time limits, in seconds. It stands still while the prover is compiled."""
    stopped, lost = _state.clock
    return min(time.monotonic(), stopped) - lost


def start(started: float, on_pause: Callable[[bool], object] = lambda _: None) -> None:
    """The next `limit` counts from this reading of `now`. `on_pause` is told when the clock stops and goes on."""
    _state.started, _state.on_pause = started, on_pause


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
            _state.ended_late = now() > _state.deadline
            _state.deadline, _state.result = math.inf, None
            _changed.notify()
        thread.join()


def on_timeout(result: Callable[[], Any] | None) -> None:
    """Register the function that gives the result if the work is abandoned. With no result, it gives an `OutOfTime`.

    With None the work is not abandoned. Call that before every write, so that no file is left incomplete or unreported.
    """
    with _changed:
        if _state.deadline < math.inf:
            _state.result = result
            _changed.notify()


@contextmanager
def before_concluding(step: Callable[[Any], object]) -> Iterator[None]:
    """If the work is abandoned inside this block, `step` is called with the result before it is reported."""
    _state.steps.append(step)
    try:
        yield
    finally:
        with _changed:
            _state.steps.remove(step)


@contextmanager
def paused() -> Iterator[None]:
    """Stops the clock of `now`, so that the time spent inside this block counts towards no limit."""
    _state.clock = since, lost = time.monotonic(), _state.clock[1]
    _state.on_pause(True)
    try:
        yield
    finally:
        _state.clock = math.inf, lost + time.monotonic() - since
        _state.on_pause(False)


def latest_deadline() -> float:
    return _state.deadline + WORK_SECONDS - _state.reserved


def is_overdue() -> bool:
    return now() >= _state.deadline + STOP_SECONDS


def ended_late() -> bool:
    """Whether the last work ran past its limit, even a little."""
    return _state.ended_late


def _watch(conclude: Callable[[Any], int]) -> None:
    with _changed:
        while not is_overdue() or _state.result is None:
            if (left := _state.deadline + STOP_SECONDS - now()) == math.inf:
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
