"""A batch's folder: `state.jsonl`, which lets it resume, and `results.csv`. Both grow by a line as each row ends.

The state's first line is `HEADER`. Each other line is `{"key": ..., "written": {file: SHA-256}, "row": {...}}`.
"""

from __future__ import annotations

import csv
import io
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from vere_spec.errors import InputError
from vere_spec.files.reading import sha256
from vere_spec.files.scratch import lock
from vere_spec.files.tables import text_cell
from vere_spec.files.writing import write_atomically, writing
from vere_spec.network.storage import model_files
from vere_spec.suites.jobs import METRICS, Row

STATE, RESULTS = "state.jsonl", "results.csv"
HEADER = {"format": "vere-spec batch", "version": 1}
SYNC_SECONDS = 1.0


def _append(file: IO[bytes], content: bytes) -> None:
    """Append all of `content` or, on a full disk, none of it."""
    with writing(Path(file.name)):
        end = file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(end)
            raise


@contextmanager
def open_checkpoint(folder: Path, repairs: bool, certifies: bool) -> Iterator[Checkpoint]:
    with writing(folder / STATE):
        folder.mkdir(parents=True, exist_ok=True)
        state = (folder / STATE).open("a+b", buffering=0)
    with state:
        try:
            lock(state)
        except BlockingIOError:
            raise InputError(f"{folder}: another batch is writing here. Wait, or choose another -o.") from None
        yield Checkpoint(folder, state, repairs, certifies)


class Checkpoint:
    def __init__(self, folder: Path, state: IO[bytes], repairs: bool, certifies: bool) -> None:
        self._folder, self._state, self._repairs, self._certifies = folder, state, repairs, certifies
        self._synced = time.monotonic()
        self._saved: dict[str, tuple[Row, dict[str, str]]] = {}
        state.seek(0)
        content, header = state.read(), _line(HEADER)
        if not header.startswith(content[: len(header)]):
            raise InputError(
                f"{folder / STATE}: not a batch state of version {HEADER['version']}. Delete it, or choose another -o."
            )
        whole = content.rfind(b"\n") + 1
        with writing(folder / STATE):
            state.truncate(whole)  # a kill may have cut the last line short
        if not whole:
            _append(state, header)
        for line in content[len(header) : whole].splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a damaged line's row is run again
                entry = json.loads(line)
                self._saved[entry["key"]] = Row(**entry["row"]), dict(entry["written"])

    def saved_row(self, key: str) -> Row | None:
        """The saved row, if the files that it wrote are still as it wrote them."""
        with suppress(KeyError, InputError):
            row, written = self._saved[key]
            if all(sha256(self._folder / name) == digest for name, digest in written.items()):
                return row
        return None

    def record(self, key: str | None, row: Row) -> None:
        """Without a `key`, the row goes to results.csv only, so it runs again when the batch resumes."""
        if key:
            files = model_files(self._folder / row.repaired) if row.repaired else ()
            written = {Path(row.repaired).with_name(file.name).as_posix(): sha256(file) for file in files}
            written |= {row.certificate: sha256(self._folder / row.certificate)} if row.certificate else {}
            _append(self._state, _line({"key": key, "written": written, "row": vars(row)}))
        with writing(self._folder / RESULTS), (self._folder / RESULTS).open("ab", buffering=0) as results:
            _append(results, _csv([self._cells(row)]))
            if time.monotonic() > self._synced + SYNC_SECONDS:
                os.fsync(self._state.fileno())
                self._synced = time.monotonic()

    def write_results(self, rows: Iterable[Row]) -> None:
        extra = ("repaired", "status", *METRICS) if self._repairs else ()
        header = ["onnx", "vnnlib", "verdict", "seconds", *extra, *["certificate"] * self._certifies, "message"]
        write_atomically(self._folder / RESULTS, _csv([header, *map(self._cells, rows)]))

    def _cells(self, row: Row) -> list[Any]:
        extra = (row.repaired, row.status, *row.metrics) if self._repairs else ()
        cells = (
            row.onnx,
            row.vnnlib,
            row.verdict,
            f"{row.seconds:.3f}",
            *extra,
            *[row.certificate] * self._certifies,
            row.message,
        )
        return [text_cell(cell) if isinstance(cell, str) else cell for cell in cells]


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _csv(rows: list[list[Any]]) -> bytes:
    """A row with a semicolon or tab in it is quoted, because some spreadsheets would start a new cell there."""
    text = io.StringIO()
    for cells in rows:
        risky = any(mark in str(cell) for cell in cells for mark in ";\t\r")
        csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")
