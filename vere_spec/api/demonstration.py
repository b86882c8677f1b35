"""`demo`, which repairs a network that ships in the package."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from vere_spec.api.inputs import PathLike
from vere_spec.api.repairing import repair
from vere_spec.api.results import RepairResult
from vere_spec.budget import Progress
from vere_spec.errors import InputError
from vere_spec.files.reading import read_bytes
from vere_spec.files.shipped import SPECS
from vere_spec.files.writing import write_atomically

MODEL, PROPERTY, DOMAIN = "avoid.onnx", "head_on.vnnlib", "airspace.vnnlib"


def demo(folder: PathLike | None = None, *, progress: Progress | None = None) -> RepairResult:
    """Repair and prove the small collision-avoidance network that ships in the package.

    Its files are copied to `folder`, by default a new temporary one, and stay there for experiments.
    """
    place = Path(tempfile.mkdtemp(prefix="vere-spec-demo-") if folder is None else folder)
    copies = {place / name: demo_file(name) for name in (MODEL, PROPERTY, DOMAIN)}
    for path, content in copies.items():
        if os.path.exists(path) and read_bytes(path) != content:
            raise InputError(f"{path}: exists and is not the demo's file; choose another folder")
    for path, content in copies.items():
        write_atomically(path, content)
    return repair(place / MODEL, place / PROPERTY, progress=progress, **demo_options(place))


def demo_options(folder: Path) -> dict[str, Any]:
    return {"domain": folder / DOMAIN, "decision": "argmax"}


def demo_file(name: str) -> bytes:
    return (SPECS / "demo" / name).read_bytes()
