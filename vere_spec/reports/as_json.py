"""Any result as one JSON object."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from vere_spec.files.plain import plain


def to_json(result: Any, errors: Sequence[str] = ()) -> str:
    """The result's fields, any `errors` that came after it, and the exit code. A number that is not finite is null."""
    ending = {"error": " ".join(errors), "exit_code": 2} if errors else {"exit_code": result.exit_code}
    return json.dumps(plain(result) | ending, allow_nan=False)
