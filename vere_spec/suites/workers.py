"""Long-lived worker processes. If one crashes or hangs, only its current row fails, and it is replaced."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import IO

import vere_spec
from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget, Progress
from vere_spec.suites.jobs import Job, Row

Finished = Generator[tuple[int, Row], None, None]
"""Each job's position and its row, in the order in which they end."""

COMMAND = (sys.executable, "-P", "-m", "vere_spec.suites.serve")
START_SECONDS = 600.0
GRACE_SECONDS = 1.8
"""How long past the row's time limit a worker is killed, if its own watchdog has not ended it."""
EXITING = "exiting "
"""The prefix of a worker's last reply, when its watchdog is ending it."""
PAUSED = "paused"
"""A worker's line before and after it compiles a part of the prover. The time between them counts towards no limit."""
PRELOAD, PRELOAD_SECONDS = "--preload", 5.0
"""Once a row with a limit under this has timed out, its worker restarts with torch imported. Otherwise every later
row might spend its whole limit on that import."""

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Worker:
    """A process that starts with its first job. It is a new interpreter that does not import the caller's script."""

    def __init__(self, threads: int) -> None:
        self._threads, self._closed = threads, False
        self._preloads = False
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def run(self, job: Job) -> Row:
        if (self._process is None or self._process.poll() is not None) and not self._start():
            return Row.without_result(job, "fault", f"the worker process did not start ({self._stop()})")
        assert self._process and self._process.stdin
        started, limit = time.monotonic(), job.options["timeout"] + GRACE_SECONDS
        with suppress(OSError):  # a dead worker shows as an empty reply
            self._process.stdin.write(job.to_json().encode() + b"\n")
            self._process.stdin.flush()
        while (reply := self._reply(max(0.0, started + limit - time.monotonic()))) == f"{PAUSED}\n".encode():
            since = time.monotonic()
            if not (reply := self._reply(START_SECONDS)):
                break
            started += time.monotonic() - since
        timed_out = reply is None or reply.startswith(EXITING.encode())
        self._preloads |= timed_out and job.options["timeout"] < PRELOAD_SECONDS
        seconds = time.monotonic() - started
        if timed_out:
            self._stop()
        if reply is None:
            return Row.without_result(job, "unknown", "time ran out, and the worker had to be stopped", seconds)
        if not reply.endswith(b"\n"):
            message = f"the worker process died ({self._stop()}); it may have run out of memory"
            return Row.without_result(job, "fault", message, seconds)
        return Row(**json.loads(reply.removeprefix(EXITING.encode())))

    def close(self) -> None:
        """May be called from another thread while a job runs."""
        self._closed = True
        self._stop()

    def _start(self) -> bool:
        self._stop()
        environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(self._threads))
        home = str(Path(vere_spec.__file__).parents[1])
        if home in map(os.path.abspath, sys.path):  # the caller may have added the package to sys.path
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [*COMMAND, *[PRELOAD] * self._preloads]
        # With a new session, Ctrl-C reaches only the parent.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
        while not self._closed and (reply := self._reply(START_SECONDS)):
            if reply.strip() == b"ready":
                return True
        return False

    def _reply(self, seconds: float) -> bytes | None:
        """None if time ran out; empty if the process ended."""
        try:
            return self._replies.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            return None

    def _stop(self) -> str:
        """Kill the process if it still runs, and say how it ended."""
        if self._process is None or self._process.stdin is None:
            return ""
        self._process.kill()
        code = self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        return f"signal {-code}" if code < 0 else f"exit code {code}"


def _forward(stream: IO[bytes], replies: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put(b"")


def run_locally(jobs: Sequence[Job], count: int, progress: Progress | None) -> Finished:
    load_search(Budget(progress=progress))  # compiled once, here; the workers find it in the cache
    Budget(progress=progress).report(f"Running the first of {len(jobs):,} rows")
    workers = [Worker(jobs[0].options["threads"]) for _ in range(min(count, len(jobs)))]
    idle = list(workers)

    def run(job: Job) -> Row:
        worker = idle.pop()
        try:
            return worker.run(job)
        finally:
            idle.append(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            positions = {pool.submit(run, job): position for position, job in enumerate(jobs)}
            for future in as_completed(positions):
                yield positions[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.close()
