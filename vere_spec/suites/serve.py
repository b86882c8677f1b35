"""The worker process. It reads jobs from stdin and writes their rows to stdout, each as one line of JSON."""

from __future__ import annotations

import gc
import json
import os
import queue
import sys
import threading
import traceback
from dataclasses import replace
from importlib import import_module
from typing import Any, TextIO

import vere_spec
from vere_spec import watchdog
from vere_spec.api.verification import SHARES_SECONDS
from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.files.json_values import json_value
from vere_spec.suites.jobs import Job, Row
from vere_spec.suites.workers import EXITING, PAUSED, PRELOAD

COLLECTING_SECONDS = 0.5
"""A longer row may leave a large model in reference cycles, which Python would only collect many rows later."""


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    load_search(Budget())
    import_module("vere_spec.api.verification")
    if PRELOAD in sys.argv:
        import_module("vere_spec.search.batched.strategy")
    print("ready", file=replies, flush=True)
    while True:
        _answer(Job.from_json(requests.get()), replies)


def _answer(job: Job, replies: TextIO) -> None:
    started = watchdog.now()

    def reply(row: Row, prefix: str = "") -> int:
        row = replace(row, seconds=watchdog.now() - started)
        print(prefix + json.dumps(vars(row)), file=replies, flush=True)
        return 0

    watchdog.start(started, lambda _: print(PAUSED, file=replies, flush=True))
    with watchdog.limit(job.options["timeout"], lambda result: reply(_row(job, result), EXITING)):
        row = _run(job)
    if watchdog.now() - started > COLLECTING_SECONDS:
        gc.collect()
    reply(row)


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """Queue the requests. The pipe closes when the parent ends, even by a kill, and this process then exits."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def _run(job: Job) -> Row:
    try:
        return _row(job, _call(job))
    except InputError as error:
        return Row.without_result(job, "error", str(error))
    except Exception as error:
        traceback.print_exc()
        return Row.without_result(job, "fault", f"this is a fault in vere-spec, not in your files: {error!r}")


def _call(job: Job) -> Any:
    files: dict[str, Any] = dict(job.files)
    [model], properties = files.pop("model"), files.pop("properties")
    options = job.options | {name: paths if name == "keep" else paths[0] for name, paths in files.items()}
    options |= {"certificate": job.certificate}
    if job.output:
        return vere_spec.repair(model, properties, output=job.output, **options)
    return vere_spec.verify(model, properties, shares=SHARES_SECONDS, **options)


def _row(job: Job, result: Any) -> Row:
    remarks = (f"{p.name}: {p.verdict}" * (p.verdict != "holds") if p.name else p.reason for p in result.properties)
    message = getattr(result, "message", "") or "; ".join(filter(None, remarks))
    details = json_value(result) | {"exit_code": result.exit_code}
    return Row(job.onnx, job.vnnlib, result.verdict, result.exit_code, message=message, result=details)


if __name__ == "__main__":
    serve()
