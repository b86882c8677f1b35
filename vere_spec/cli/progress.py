"""Progress on stderr: one line that is redrawn in a terminal, and a line now and then in a pipe."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vere_spec import watchdog
from vere_spec.budget import BEST, Progress
from vere_spec.reports.text import printable

REDRAW_SECONDS = 0.2
LINE_SECONDS, MOST_LINE_SECONDS = 5.0, 60.0
"""Between lines in a pipe. The time grows by half with each line."""
PIPE_WIDTH = 80
BAR = 10


class ProgressLine:
    """A `Progress` callback. It counts down the time `limit`, or without one estimates the time left from the pace."""

    def __init__(self, limit: float | None, redraws: bool) -> None:
        self._limit, self._redraws = math.inf if limit is None else limit, redraws
        self._started, self._deadline = watchdog.now(), math.inf
        self._state: tuple[str, float | None] = "Reading the files", None
        self._first_share = self._started, 0.0
        self._drawn = False
        self.best = ""

    def __call__(self, step: str, share: float | None) -> None:
        now, last = watchdog.now(), self._state[1]
        if share is not None and (last is None or share < last):
            self._first_share = now, share
        step, _, self.best = step.partition(BEST)
        self._state = step, share
        if step.startswith("Compiling"):  # shown at once, even in a pipe
            self.draw()
        elif self._deadline == math.inf:
            self._deadline = now + self._limit

    def text(self, width: int) -> str:
        step, share = self._state
        parts = []
        if share is not None:
            share = min(max(share, 0), 1) if math.isfinite(share) else 0
            parts += [f"[{'#' * int(BAR * share):.<{BAR}}]"] * self._redraws + [f"{math.floor(1000 * share) / 10:.1f}%"]
        ending = "  " + " ".join([*parts, self._time(share)])
        step, room = printable(step[:1].upper() + step[1:]), max(4, width - len(ending))
        return ((step if len(step) <= room else step[: room - 3] + "...") + ending)[:width]

    def _time(self, share: float | None) -> str:
        now, (since, first) = watchdog.now(), self._first_share
        if now < self._deadline < math.inf:
            return f"(at most {_clock(self._deadline - now)} left)"
        if share is not None and share > first:
            return f"(about {_clock((now - since) * (1 - share) / (share - first))} left)"
        return f"({_clock(now - self._started)} so far)"

    def draw(self) -> None:
        with suppress(OSError):
            best = f"  Best so far: {printable(self.best)}" * bool(self.best)
            if self._redraws:
                width = (os.get_terminal_size(sys.stderr.fileno()).columns or PIPE_WIDTH) - 1
                below = f"\n{best[:width]}\x1b[A" * bool(best)  # the cursor goes back up
                print(f"\r\x1b[J{self.text(width)}{below}", end="", file=sys.stderr, flush=True)
                self._drawn = True
            else:
                print(self.text(PIPE_WIDTH) + best, file=sys.stderr, flush=True)

    def clear(self) -> None:
        """Erase the line, including a ^C that the terminal has echoed."""
        if self._drawn:
            with suppress(OSError):
                print("\r\x1b[J", end="", file=sys.stderr, flush=True)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


@contextmanager
def showing_progress(limit: float | None) -> Iterator[Progress]:
    """Draw a `ProgressLine` from a thread. Work that ends before the first interval prints nothing."""
    redraws = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    display, done = ProgressLine(limit, redraws), threading.Event()

    def tick() -> None:
        seconds = LINE_SECONDS
        while not done.wait(REDRAW_SECONDS if redraws else seconds):
            display.draw()
            seconds = min(1.5 * seconds, MOST_LINE_SECONDS)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield display
    finally:
        done.set()
        thread.join()
        display.clear()
