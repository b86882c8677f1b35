"""`batch`: the jobs for the rows of a VNN-COMP `instances.csv`."""

from __future__ import annotations

import hashlib
import re
from itertools import chain
from pathlib import Path
from typing import Any

from vere_spec.api.inputs import PathLike
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.errors import InputError
from vere_spec.files.tables import Instance, read_instances
from vere_spec.network.storage import format_of, named_models
from vere_spec.spec.rules.syntax import named_files
from vere_spec.suites.jobs import BatchResult, Job
from vere_spec.suites.running import REPAIRED, certificate_in, repeats, run_jobs, split_options


def batch(
    instances: PathLike,
    output: PathLike,
    *,
    repair: bool = False,
    certificates: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> BatchResult:
    """Verify or repair each row of a VNN-COMP `instances.csv`, saving results in the folder `output` as they come.

    Called again, it runs only the rows that are unfinished or whose files or options changed. `timeout` is for each
    row and overrides the table's. With `certificates`, each row that holds gets one. `options` are those of `verify`
    or `repair`.
    """
    table, folder = Path(instances), Path(output)
    shared, options = split_options("repair" if repair else "verify", options)
    rows, work = read_instances(table), []
    for row in (row for row in rows if scheduler and named_models(Path(row.onnx))):
        raise InputError(f"{table}:{row.line}: a row with a list of models cannot be sent to a --scheduler.")
    for path in [*(table.parent / row.vnnlib for row in rows), *chain(*shared.values())] if scheduler else ():
        for file in (file for file in named_files(path) if not file.is_relative_to(path.parent)):
            raise InputError(f"{path}: to be sent to a --scheduler, it must name {file} by a relative path.")
    for row, repeat in zip(rows, repeats((row.onnx, row.vnnlib) for row in rows), strict=True):
        files = {"model": [table.parent / row.onnx], "properties": [table.parent / row.vnnlib], **shared}
        limit = float(row.timeout or DEFAULT_TIMEOUT if timeout is None else timeout)
        stem, suffix = _stem(row, repeat), ".nnet" if format_of(Path(row.onnx)) == ".nnet" else ".onnx"
        written = folder / REPAIRED / (stem + suffix) if repair else None
        certificate = certificate_in(folder, stem) if certificates else None
        work.append(Job(row.onnx, row.vnnlib, files, options | {"timeout": limit}, written, certificate))
    return run_jobs(work, folder, jobs, scheduler, progress, table)


def _stem(row: Instance, repeat: int) -> str:
    """A file name that is unique to the row, and does not change when other rows are added or removed."""
    stems = (Path(name.removesuffix(".gz")).stem for name in (row.onnx, row.vnnlib))
    model, prop = (re.sub(r"[^A-Za-z0-9_]", "_", stem)[:80] for stem in stems)
    mark = hashlib.sha256(ascii((row.onnx, row.vnnlib, repeat)).encode()).hexdigest()[:10]
    return f"{model}.{prop}.{mark}"
