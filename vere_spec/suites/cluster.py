"""Runs jobs on a Dask cluster. Files are sent with the tasks, so no shared file system is needed."""

from __future__ import annotations

import json
import logging
import os
import tempfile
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import vere_spec
from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError
from vere_spec.files.reading import resolve
from vere_spec.files.writing import write_atomically
from vere_spec.suites.jobs import Job, Row
from vere_spec.suites.sources import Sources
from vere_spec.suites.workers import Finished, Worker

Parcel = dict[str, bytes]
"""A file and any side files, by their names relative to the folder that holds them all. The file itself comes last."""

CONNECT_SECONDS = 15
_thread = threading.local()


def run_on_cluster(jobs: Sequence[Job], sources: Sources, address: str, progress: Progress | None) -> Finished:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask: install vere-spec with its `cluster` extra.") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: no Dask scheduler answers there: {error}") from None

    @cache
    def send(path: Path, is_model: bool) -> Any:
        """Send the file as a task. Scattered data would be lost with the worker that holds it."""
        with warnings.catch_warnings(action="ignore"):  # Dask advises against large tasks
            side_files = sources.model_files(path)[1:] if is_model else sources.read_by(path)
            return client.submit(dict, _pack(path, side_files), pure=False)

    try:
        if progress:
            progress("Waiting for the cluster's workers", None)
        positions = {}
        for position, job in enumerate(jobs):
            parcels = [send(path, name == "model") for name, paths in job.files.items() for path in paths]
            arguments = vere_spec.__version__, job.to_json(), *parcels
            positions[client.submit(_run_remotely, *arguments, priority=-position, pure=False)] = position
        for future in distributed.as_completed(positions, loop=client.loop):
            position = positions.pop(future)
            yield position, _receive(jobs[position], future, address)
    finally:
        with distributed.utils.silence_logging_cmgr(logging.CRITICAL):  # a lost scheduler would log a traceback
            client.close()


def _pack(path: Path, side_files: Sequence[Path]) -> Parcel:
    files = [file.parent.resolve() / file.name for file in map(resolve, (*side_files, path))]
    root = os.path.commonpath([file.parent for file in files])
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


def _receive(job: Job, future: Any, address: str) -> Row:
    try:
        row, written, certificate = future.result()
    except Exception as error:
        if future.status != "error":
            raise InputError(f"--scheduler {address}: the connection was lost.") from None
        return Row.without_result(job, "fault", f"the cluster could not run this row: {error!r}")
    try:
        if job.output:
            for name, content in written.items():
                write_atomically(job.output.with_name(name), content)
        if job.certificate and certificate:
            write_atomically(job.certificate, certificate)
    except InputError as error:
        return Row.without_result(job, "error", str(error), row.seconds)
    return row


def _run_remotely(version: str, request: str, *parcels: Parcel) -> tuple[Row, Parcel, bytes]:
    """Runs on a Dask worker. Each of its threads has its own `Worker`, so a crash or a hang affects only one row."""
    job = Job.from_json(request)
    if version != vere_spec.__version__:
        message = f"a worker has vere-spec {vere_spec.__version__}; install {version} on every machine"
        return Row.without_result(job, "error", message), {}, b""
    load_search(Budget())
    worker = vars(_thread).setdefault(str(job.options["threads"]), Worker(job.options["threads"]))
    with tempfile.TemporaryDirectory(prefix="vere-spec-") as scratch:
        originals = [path for paths in job.files.values() for path in paths]
        copies = [_unpack(parcel, Path(scratch, f"in{number}")) for number, parcel in enumerate(parcels)]
        homes = {copy: original.with_name(copy.name) for copy, original in zip(copies, originals, strict=True)}
        files = {name: [copies.pop(0) for _ in paths] for name, paths in job.files.items()}
        output = job.output and Path(scratch, "out", job.output.name)
        certificate = job.certificate and Path(scratch, job.certificate.name)
        row = worker.run(replace(job, files=files, output=output, certificate=certificate))
        written, proofs = {}, b""
        if certificate and job.certificate and row.result and row.result["certificate"]:
            homes[certificate], proofs = job.certificate, certificate.read_bytes()
        if output and job.output:
            homes[output] = job.output
            if row.result and row.result["output"]:
                written = _pack(output, list(output.resolve().parent.glob("*.data")))
    return _renamed(row, homes), written, proofs


def _unpack(parcel: Parcel, folder: Path) -> Path:
    for name, content in parcel.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / name


def _renamed(row: Row, homes: dict[Path, Path]) -> Row:
    """The row with the paths of the temporary copies replaced by the user's."""
    text = json.dumps(vars(row))
    for copy, home in homes.items():
        text = text.replace(json.dumps(str(copy))[1:-1], json.dumps(str(home))[1:-1])
    return Row(**json.loads(text))
