"""Converts results to values that JSON can hold."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any


def json_value(value: Any) -> Any:
    """Dataclasses become dictionaries, and a number that is not finite becomes None."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.metadata.get("json", True))
        return {name: json_value(getattr(value, name)) for name in names}
    if hasattr(value, "tolist"):
        return json_value(value.tolist())
    if isinstance(value, dict):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
