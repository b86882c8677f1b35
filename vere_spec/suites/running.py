"""Runs a list of jobs: it skips saved rows, hands the rest to workers, and saves each row as it ends."""

from __future__ import annotations

import inspect
import math
import os
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import vere_spec
from vere_spec.api.inputs import as_paths, make_settings, require_range
from vere_spec.budget import Progress, available_cores
from vere_spec.errors import InputError
from vere_spec.files.reading import MEGABYTE, resolve
from vere_spec.files.writing import check_outputs, writing
from vere_spec.spec.vnnlib import read_property
from vere_spec.suites.checkpoint import RESULTS, STATE, Checkpoint, open_checkpoint
from vere_spec.suites.jobs import NOT_RUN, BatchResult, Job, Row
from vere_spec.suites.sources import OLD_KEY_VERSION, Sources
from vere_spec.suites.workers import Finished, run_locally

REPAIRED, CERTIFICATES = "repaired", "certificates"
"""The folders, inside the batch's, for the files that its rows write."""


def certificate_in(folder: Path, stem: str) -> Path:
    return folder / CERTIFICATES / f"{stem}.cert"


def row_defaults(command: str) -> dict[str, Any]:
    """The keyword arguments of `verify` or `repair` that a batch hands on to each row."""
    parameters = inspect.signature(inspect.unwrap(getattr(vere_spec, command))).parameters.values()
    own = "output", "timeout", "shares", "certificate", "progress"
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in own}


def split_options(command: str, given: dict[str, Any]) -> tuple[dict[str, list[Path]], dict[str, Any]]:
    """Add `command`'s defaults to the given keyword arguments, and split them into files and other options.

    A row has one thread unless `threads` says otherwise, so that no result depends on the number of workers.
    """
    options = row_defaults(command)
    if stray := sorted(given.keys() - options.keys()):
        raise InputError(f"{stray[0]!r} is not an option of a batch that runs {command}")
    options |= given
    make_settings(options["arithmetic"], "cpu" if options["device"] == "cuda" else options["device"], options["seed"])
    require_range("threads", options["threads"], 1)
    require_range("min-agreement", options.get("min_agreement"), 0, 100)
    options["threads"] = options["threads"] or 1
    files = {name: as_paths(options.pop(name, None)) for name in ("keep", "domain", "data")}
    return {name: list(map(resolve, paths)) for name, paths in files.items() if paths}, options


def repeats(names: Iterable[Hashable]) -> Iterator[int]:
    """For each name, how many times it has occurred before."""
    seen: Counter[Hashable] = Counter()
    for name in names:
        yield seen[name]
        seen[name] += 1


def run_jobs(
    jobs: Sequence[Job],
    folder: Path,
    workers: int | None,
    scheduler: str | None,
    progress: Progress | None,
    table: Path | None = None,
) -> BatchResult:
    """`table` is the file that lists the jobs. No output may overwrite it."""
    started, sources, repairs = time.monotonic(), Sources(), jobs[0].output is not None
    require_range("jobs", workers, 1)
    require_range("timeout", jobs[0].options["timeout"], 0)
    if os.path.isfile(folder):
        raise InputError(f"{folder}: is a file, but a batch writes a folder. Choose another -o.")
    outputs = (
        folder / RESULTS,
        folder / STATE,
        *as_paths(*(path for job in jobs for path in (job.output, job.certificate))),
    )
    check_outputs(outputs, [*as_paths(table), *(path for job in jobs for path in sources.of(job))])
    with open_checkpoint(folder, repairs, jobs[0].certificate is not None) as checkpoint:
        keys, rows = _resume(jobs, sources, checkpoint)
        resumed, stopped = sum(position in keys for position in rows), ""
        checkpoint.write_results(rows.values())
        _remove_stale_certificates(jobs, rows)
        order = _longest_first(jobs, [position for position in keys if position not in rows])
        finished = _dispatch([jobs[position] for position in order], sources, workers, scheduler, progress)
        try:
            with closing(finished):
                for number, row in finished:
                    position, job = order[number], jobs[order[number]]
                    if job.output and row.result and row.result["output"]:
                        row = replace(row, repaired=job.output.relative_to(folder).as_posix())
                    if job.certificate and row.result and row.result["certificate"]:
                        row = replace(row, certificate=job.certificate.relative_to(folder).as_posix())
                    rows[position] = row
                    reusable = row.verdict not in ("error", "fault") and sources.unchanged(job)
                    checkpoint.record(keys[position] if reusable else None, row)
                    if progress:
                        progress(f"{len(rows):,} of {len(jobs):,} rows", len(rows) / len(jobs))
            checkpoint.write_results(rows[position] for position in sorted(rows))
        except InputError as error:
            if not any(position in rows for position in keys):
                raise
            stopped = f"{error} Run the same command again to resume."
    ordered = [rows.get(i) or Row.without_result(job, "unknown", NOT_RUN) for i, job in enumerate(jobs)]
    command = "repair" if repairs else "verify"
    return BatchResult.of(ordered, command, folder, resumed, time.monotonic() - started, stopped)


def _resume(jobs: Sequence[Job], sources: Sources, checkpoint: Checkpoint) -> tuple[dict[int, str], dict[int, Row]]:
    """The key of each job whose files can be read, and the rows that need no work, both by position."""
    keys, rows = {}, {}
    for position, repeat in enumerate(repeats((job.onnx, job.vnnlib) for job in jobs)):
        job = jobs[position]
        try:
            keys[position] = sources.key(job, repeat)
        except InputError as error:
            rows[position] = Row.without_result(job, "error", str(error))
            continue
        if row := checkpoint.saved_row(keys[position]):
            rows[position] = row
        elif (old := checkpoint.saved_row(sources.key(job, repeat, OLD_KEY_VERSION))) and sources.still_valid(job, old):
            rows[position] = old
    return keys, rows


def _remove_stale_certificates(jobs: Sequence[Job], rows: dict[int, Row]) -> None:
    """Before any row runs, since some may never be reached."""
    for position, job in enumerate(jobs):
        if job.certificate and not (position in rows and rows[position].certificate):
            with writing(job.certificate):
                job.certificate.unlink(missing_ok=True)


def _longest_first(jobs: Sequence[Job], positions: list[int]) -> list[int]:
    """Sort by time limit, and repairs also by their largest region, so that the slowest row does not start last."""
    extent = cache(_extent)

    def weight(position: int) -> tuple[float, float]:
        job = jobs[position]
        return job.options["timeout"], max(map(extent, job.files["properties"])) if job.output else 0

    return sorted(positions, key=weight, reverse=True)


def _extent(path: Path) -> float:
    """The sum of the widest region's sides. A long file counts as wide without being read."""
    with suppress(Exception):  # the row itself reports a bad file
        if resolve(path).stat().st_size < MEGABYTE // 16:
            return max(float((region.upper - region.lower).sum()) for region in read_property(path).regions)
    return math.inf


def _dispatch(
    jobs: list[Job], sources: Sources, workers: int | None, scheduler: str | None, progress: Progress | None
) -> Finished:
    if jobs and scheduler:
        from vere_spec.suites.cluster import run_on_cluster

        yield from run_on_cluster(jobs, sources, scheduler, progress)
    elif jobs:
        yield from run_locally(jobs, workers or max(1, available_cores() // jobs[0].options["threads"]), progress)
