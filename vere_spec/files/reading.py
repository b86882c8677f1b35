"""Bytes and text from users' files, gzipped or not, within a size limit."""

from __future__ import annotations

import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vere_spec.errors import InputError

MEGABYTE = 1 << 20
MAX_BYTES = 1024 * MEGABYTE
MAX_TEXT_BYTES = 200 * MEGABYTE
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a complete gzip file ({error}). Fetch or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from None


def resolve(path: Path) -> Path:
    """The readable file that `path` names: itself, or else the same name with `.gz` added."""
    with _reading(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder, but a file is needed.")
        for candidate in (path, Path(f"{path}.gz")):
            if candidate.is_file():
                candidate.open("rb").close()
                return candidate
        if path.exists():
            raise InputError(f"{path}: is a pipe or a device. Save its content to a file first.")
    raise InputError(f"{path}: no such file.")


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """The file's content, decompressed if its name ends in `.gz`."""
    path = resolve(path)
    with _reading(path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path}: is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        file.seek(0)
        check_size(path, path.stat().st_size, limit)
        if path.suffix.lower() != ".gz":
            return file.read()
        content = io.BytesIO()
        with gzip.GzipFile(fileobj=file) as stream:
            while content.write(stream.read(MEGABYTE)):
                check_size(path, content.tell(), limit, " after decompression")
        return content.getvalue()


def check_size(path: Path, size: int, limit: int, when: str = "") -> None:
    if size > limit:
        raise InputError(f"{path}: is larger than the limit of {limit // MEGABYTE} MB{when}.")


def read_text(path: Path) -> str:
    """The file's UTF-8 text, with every line ending as a line feed."""
    content = read_bytes(path, MAX_TEXT_BYTES)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise _not_text(path, content, error.start) from None
    if "\0" in text:
        raise _not_text(path, content, content.index(0))
    return text


def _not_text(path: Path, content: bytes, offset: int) -> InputError:
    line = content.count(b"\n", 0, offset) + 1
    return InputError(
        f"{path}:{line}: not UTF-8 text. If this is a model, the arguments may be swapped: the model comes first. "
        "Otherwise save the file as UTF-8."
    )


def sha256(path: Path) -> str:
    """The digest of the file as it is on disk."""
    path = resolve(path)
    with _reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
