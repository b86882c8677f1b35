"""Any result as one JSON object."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import Any


def to_json(result: Any, errors: Sequence[str] = ()) -> str:
    """The result's fields, any `errors` that came after it, and the exit code. A number that is not finite is null."""
    ending = {"error": " ".join(errors), "exit_code": 2} if errors else {"exit_code": result.exit_code}
    return json.dumps(plain(result) | ending, allow_nan=False)


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
