"""Reading a file, and refusing one."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Refusal(Exception):
    """The input is damaged, too large, or beyond what the auditor understands."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Whatever goes wrong inside, here or in a library, becomes a refusal that names the place."""
    try:
        yield
    except Exception as error:
        raise Refusal(f"{place}: {' '.join(str(error).split())[:400] or type(error).__name__}") from error


def content_of(name: object, limit: int) -> bytes:
    """Unpacked if it is gzipped. In place of a missing file, that with `.gz` added is read."""
    path, packed = Path(str(name)), Path(f"{name}.gz")
    with open(packed if packed.exists() and not path.exists() else path, "rb") as file:
        content = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(limit + 1)
    require(len(content) <= limit, f"it is larger than the limit of {limit:,} bytes")
    return content
