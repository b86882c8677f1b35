"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vere_spec.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}.") from None


@contextmanager
def _scratch_file(folder: Path) -> Iterator[Path]:
    scratch = folder / f".vere-spec-{os.urandom(8).hex()}.tmp"
    try:
        yield scratch
    finally:
        with suppress(OSError):
            scratch.unlink()


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path`, or the file it links to, in one step. A pipe or a device is written to, never replaced."""
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with writing(path):
        if _is_stream(path):
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_file(target.parent) as scratch:
            with scratch.open("xb") as file:
                with suppress(OSError):  # nothing to replace, or a file system without modes
                    shutil.copymode(target, scratch)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, target)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    with writing(path):
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise InputError(f"{path}: is a folder. Give the name of the file to write.")
        for source in inputs:
            stored = source if source.exists() else Path(f"{source}.gz")
            if target == Path(os.path.realpath(source)) or (
                target.exists() and stored.exists() and target.samefile(stored)
            ):
                raise InputError(f"{path}: would overwrite the input {source}. Choose another output.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: cannot be written: the file is read-only.")
        if not _is_stream(path):
            with _scratch_file(next(folder for folder in target.parents if folder.exists())) as scratch:
                scratch.write_bytes(b"\0")
