"""The files that a batch reads, each looked at once however many rows share it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vere_spec.errors import InputError
from vere_spec.files.plain import plain
from vere_spec.files.reading import resolve, sha256
from vere_spec.network.storage import model_files
from vere_spec.suites.jobs import Job

TRUSTED_SINCE = "0.1.0"
"""The oldest release whose saved rows are used again. One that corrects a verdict must put its own number here."""


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(InputError, OSError):
        status = resolve(path).stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
    return None


class Sources:
    def __init__(self) -> None:
        self.model_files = cache(model_files)
        self._first_stamp = cache(_stamp)
        self._digest = cache(sha256)

    def of(self, job: Job) -> Iterator[Path]:
        yield from self.model_files(job.files["model"][0])[1:]
        for paths in job.files.values():
            yield from paths

    def key(self, job: Job, repeat: int) -> str:
        """Changes with anything that could change the row's result. Raises `InputError` for an unreadable file.

        `repeat` counts the earlier rows with the same names.
        """
        for path in self.of(job):
            self._first_stamp(path)
        roles = {name: len(paths) for name, paths in job.files.items()}
        names = job.onnx, job.vnnlib, repeat, job.output and job.output.name
        facts = TRUSTED_SINCE, names, job.options, roles, [self._digest(path) for path in self.of(job)]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=plain).encode()).hexdigest()

    def unchanged(self, job: Job) -> bool:
        """Whether the files are still those that `key` saw."""
        return all(_stamp(path) == self._first_stamp(path) for path in self.of(job))
