"""The worker process: one job for each line of JSON on stdin, one row for each line on stdout."""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
import time
import traceback
from dataclasses import replace
from importlib import import_module
from typing import Any, TextIO

import vere_spec
from vere_spec import watchdog
from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget
from vere_spec.errors import InputError, OutOfTime
from vere_spec.files.plain import plain
from vere_spec.suites.jobs import Job, Row
from vere_spec.suites.workers import LEAVING, PRELOAD


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    load_search(Budget())
    for module in ("vere_spec.api.verification", *["vere_spec.search.branching"] * (PRELOAD in sys.argv)):
        import_module(module)
    print("ready", file=replies, flush=True)
    while True:
        _answer(Job.from_json(requests.get()), replies)


def _answer(job: Job, replies: TextIO) -> None:
    started = time.monotonic()

    def leave(result: Any) -> int:
        row = Row.without_result(job, "unknown", str(result)) if isinstance(result, OutOfTime) else _row(job, result)
        reply = json.dumps(vars(replace(row, seconds=time.monotonic() - started)))
        print(LEAVING, reply, sep="", file=replies, flush=True)
        return 0

    watchdog.start(started)
    with watchdog.limit(job.options["timeout"], leave):
        row = _run(job)
    print(json.dumps(vars(row)), file=replies, flush=True)


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the parent dies, however it dies, and this process goes with it."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def _run(job: Job) -> Row:
    started = time.monotonic()
    try:
        row = _call(job)
    except InputError as error:
        row = Row.without_result(job, "error", str(error))
    except Exception as error:
        traceback.print_exc()
        row = Row.without_result(job, "fault", f"this is a fault in vere-spec, not in your files: {error!r}")
    return replace(row, seconds=time.monotonic() - started)


def _call(job: Job) -> Row:
    arguments: dict[str, Any] = {
        name: paths if name in ("properties", "keep") else paths[0] for name, paths in job.files.items()
    }
    files, arguments = (arguments.pop("model"), arguments.pop("properties")), arguments | job.options
    result = (
        vere_spec.repair(*files, output=job.output, **arguments)
        if job.output
        else vere_spec.verify(*files, **arguments)
    )
    return _row(job, result)


def _row(job: Job, result: Any) -> Row:
    message = getattr(result, "message", "") or "; ".join(prop.reason for prop in result.properties if prop.reason)
    details = plain(result) | {"exit_code": result.exit_code}
    return Row(job.onnx, job.vnnlib, result.verdict, result.exit_code, message=message, result=details)


if __name__ == "__main__":
    serve()
