"""The temporary file of an atomic write, and clearing those that killed runs left behind.

A run locks its file while it needs it. The system releases the lock however the run ends, so an unlocked one is stale.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_NAME = re.compile(r"\.vere-spec-[0-9a-f]{16}\.tmp")


def lock(file: IO[bytes]) -> bool:
    """Lock the file until it is closed. False where there are no locks; `BlockingIOError` if another has it."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextmanager
def scratch_file(folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """A new file in `folder`, open for writing. It is removed afterwards unless it has been renamed."""
    _clear_abandoned(folder)
    while True:
        path = folder / f".vere-spec-{os.urandom(8).hex()}.tmp"
        try:
            with path.open("xb") as file:
                try:
                    locked = lock(file)
                except BlockingIOError:
                    continue
                if locked and not path.exists():  # another run removed it before we locked it
                    continue
                yield path, file
                return
        finally:
            with suppress(OSError):
                path.unlink()


def _clear_abandoned(folder: Path) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), open(entry, "r+b") as file:
                    if lock(file):
                        os.unlink(entry)
