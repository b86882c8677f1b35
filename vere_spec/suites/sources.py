"""The key under which a batch saves a row. Each input file is read once, however many rows share it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vere_spec.errors import InputError
from vere_spec.files.json_values import json_value
from vere_spec.files.reading import resolve, sha256
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.storage import model_files, named_models, read_model
from vere_spec.spec.rules.syntax import named_files
from vere_spec.spec.vnnlib import depends_on_types
from vere_spec.suites.jobs import Job, Row

KEY_VERSION, OLD_KEY_VERSION = "3", "0.1.0"
"""Part of each row's key. Change it whenever a wrong verdict is fixed. Releases 0.1.0 and 0.2.0 wrote the old one."""
_PRODUCTS = ("Conv", "Gemm", "MatMul")


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(InputError, OSError):
        status = resolve(path).stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
    return None


def _pads_a_max_pool(path: Path) -> bool:
    """onnxruntime before 1.32 fused the two wrongly, and a saved row does not say which release replayed it."""
    nodes, padded = read_model(path).proto.graph.node, set[str]()
    for node in nodes:
        if node.op_type == "Pad" or (padded.intersection(node.input) and node.op_type not in _PRODUCTS):
            padded.update(node.output)
    return any(node.op_type == "MaxPool" and node.input[0] in padded for node in nodes)


def _may_be_rewritten(path: Path) -> bool:
    model = Model.load(path)
    return bool(model.rewritten) or not isinstance(model.graph, Network)


class Sources:
    def __init__(self) -> None:
        self.model_files = cache(model_files)
        self.read_by = cache(self._read_by)
        self._first_stamp = cache(_stamp)
        self._digest = cache(sha256)
        self._depends_on_types = cache(depends_on_types)
        self._pads_a_max_pool = cache(_pads_a_max_pool)
        self._may_be_rewritten = cache(_may_be_rewritten)

    def _read_by(self, path: Path) -> list[Path]:
        """The files that a rule file reads, with the side files of its models."""
        models = named_files(path, ["matches"])
        return [*named_files(path), *(side for model in models for side in self.model_files(model)[1:])]

    def of(self, job: Job) -> Iterator[Path]:
        [model] = job.files["model"]
        yield from self.model_files(model)[0 if named_models(model) else 1 :]
        for paths in job.files.values():
            yield from (path for path in paths if not named_models(path))
        for name in ("properties", "keep", "domain"):
            yield from (file for path in job.files.get(name, ()) for file in self.read_by(path))

    def key(self, job: Job, repeat: int, version: str = KEY_VERSION) -> str:
        """A hash of everything that could change the row's result. Raises `InputError` for an unreadable file.

        `repeat` counts the earlier rows with the same names.
        """
        for path in self.of(job):
            self._first_stamp(path)
        roles = {name: len(paths) for name, paths in job.files.items()}
        names = job.onnx, job.vnnlib, repeat, job.output and job.output.name, *["certified"] * bool(job.certificate)
        facts = version, names, job.options, roles, [self._digest(path) for path in self.of(job)]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=json_value).encode()).hexdigest()

    def still_valid(self, job: Job, row: Row) -> bool:
        """Whether a row saved under `OLD_KEY_VERSION` is unaffected by the faults of those releases.

        They had weaker limits on repairs, read typed VNN-LIB numbers as exact, and ignored onnxruntime's rewrites.
        """
        if job.output:
            return False
        [model] = job.files["model"]
        with suppress(InputError):  # running the row reports a bad file
            if any(map(self._depends_on_types, job.files["properties"])) or self._pads_a_max_pool(model):
                return False
            return row.verdict != "holds" or not self._may_be_rewritten(model)
        return False

    def unchanged(self, job: Job) -> bool:
        """Whether the files are still those that `key` saw."""
        return all(_stamp(path) == self._first_stamp(path) for path in self.of(job))
