"""Any result as one JSON object."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from typing import Any


def to_json(result: Any) -> str:
    """The result's fields and its exit code. A number that is not finite becomes null."""
    return json.dumps({**_plain(result), "exit_code": result.exit_code}, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
