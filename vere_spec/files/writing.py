"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vere_spec.errors import InputError
from vere_spec.files.scratch import scratch_file


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}.") from None


def _standard_stream(path: Path) -> int | None:
    """The descriptor of stdout or stderr, if it leads to `path`: `/dev/stdout` may be a log that `>>` appends to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo() or _standard_stream(path) is not None


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path`, or the file it links to, in one step. A pipe, a device or stdout is only written to."""
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with writing(path):
        if is_stream(path):
            descriptor = _standard_stream(path)
            with open(descriptor or path, "wb", closefd=not descriptor) as stream:
                stream.write(content)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_file(target.parent) as (scratch, file):
            with suppress(OSError):  # nothing to replace, or a file system without modes
                shutil.copymode(target, scratch)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file; elsewhere we keep the lock
                file.close()
            os.replace(scratch, target)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    check_outputs([path], inputs)


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], may_replace_properties: bool = False) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    taken = {identity: source for source in set(inputs) for identity in _input_identities(source)}
    tried: set[Path] = set()
    for path in outputs:
        with writing(path):
            target = Path(os.path.realpath(path))
            if target.is_dir():
                raise InputError(f"{path}: is a folder. Give the name of the file to write.")
            for identity in taken.keys() & _identities(target):
                raise InputError(f"{path}: would overwrite the input {taken[identity]}. Choose another output.")
            if not may_replace_properties:
                refuse_to_replace(path, "property", ".vnnlib", ".rules")
            if path.exists() and not os.access(path, os.W_OK):
                raise InputError(f"{path}: cannot be written: the file is read-only.")
            folder = next(folder for folder in target.parents if folder.exists())
            if not is_stream(path) and folder not in tried:
                tried.add(folder)
                with scratch_file(folder) as (_, file):
                    file.write(b"\0")


def refuse_to_replace(path: Path, kind: str, *suffixes: str) -> None:
    """Guard against an option whose value was forgotten, and which took an input's name as its value."""
    if path.name.lower().removesuffix(".gz").endswith(suffixes) and os.path.isfile(path):
        raise InputError(f"{path}: would overwrite a {kind}. Is the output's name missing in front of it?")


def _identities(path: Path) -> Iterator[Hashable]:
    """Two paths that share one of these are the same file."""
    yield os.path.realpath(path)
    with suppress(OSError):
        status = path.stat()
        yield status.st_dev, status.st_ino


def _input_identities(path: Path) -> Iterator[Hashable]:
    yield from _identities(path)
    if not os.path.exists(path):
        yield from _identities(Path(f"{path}.gz"))
