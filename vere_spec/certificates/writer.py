"""The certificate that one command is asked for: refusing it before the work, and writing it afterwards."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from vere_spec import watchdog
from vere_spec.audit.certificate import MOST_ARRAYS, MOST_BYTES, VERSION
from vere_spec.certificates.scope import audited_model, require_all, require_covered, require_onnx_file, require_plain
from vere_spec.certificates.tables import proof_tables
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output, is_stream, write_atomically, writing
from vere_spec.network.model import Model
from vere_spec.search.verification import Decision
from vere_spec.spec.property import Property
from vere_spec.spec.rules.properties import by_point

_FIRST_NAME, _NAME_AT = b"version.npy", 30
"""The archive's first member, and where a zip file has that name."""


class Writer:
    def __init__(self, path: Path) -> None:
        """An earlier certificate is removed at once, so that it cannot pass for this run's. Any other file is kept."""
        self.path, self._is_written = path, False
        check_output(path, ())
        with writing(path):
            if path.is_file() and not is_stream(path):
                with path.open("rb") as file:
                    start = file.read(_NAME_AT + len(_FIRST_NAME))
                if start and start[_NAME_AT:] != _FIRST_NAME:
                    raise InputError(f"--certificate {path}: would overwrite a file that is no certificate.")
                os.unlink(os.path.realpath(path))

    def admit(self, model: Model, properties: Sequence[Property], written: Path | None = None) -> None:
        """Raise an error that names what cannot be certified. `written` is the file that a repair is to write."""
        if written and os.path.realpath(written) == os.path.realpath(self.path):
            raise InputError(f"{self.path}: is named for both the model and its certificate.")
        checks: list[Callable[[], object]] = [partial(require_onnx_file, model, written), partial(audited_model, model)]
        require_all([*checks, *(partial(require_plain, prop) for prop in properties)])
        audited = audited_model(model)
        require_all([partial(require_covered, prop, audited) for prop in by_point(properties)])

    def write(self, model: Model, decisions: Mapping[Property, Decision]) -> Path:
        """For decisions that all hold. A second call only returns the path."""
        if not self._is_written:
            watchdog.on_timeout(None)
            write_atomically(self.path, self._content(model, decisions))
            self._is_written = True
        return self.path

    def _content(self, model: Model, decisions: Mapping[Property, Decision]) -> bytes:
        for prop, decision in decisions.items():
            if len(decision.proofs) < len(prop.regions):
                raise RuntimeError(f"a proof of {prop.title} left no evidence")
        proofs = [proved for decision in decisions.values() for proved in decision.proofs]
        audited = audited_model(model)
        with ZipFile(content := io.BytesIO(), "w", compresslevel=1) as archive:
            _add(archive, "", {"version": VERSION, "arithmetic": proofs[0].arithmetic})
            for number, proved in enumerate(proofs):
                archive.compression = ZIP_DEFLATED if proved.evidence and proved.evidence.deflates else ZIP_STORED
                _add(archive, f"{number}/", proof_tables(proved, model, audited))
        members = archive.infolist()
        if len(members) > MOST_ARRAYS or sum(member.file_size for member in members) > MOST_BYTES:
            raise InputError(f"{self.path}: every property holds, but the proofs are too large for one certificate.")
        return content.getvalue()


def _add(archive: ZipFile, prefix: str, arrays: Mapping[str, Any]) -> None:
    """As `np.savez` does, which has no quick level of compression."""
    for name, array in arrays.items():
        with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
