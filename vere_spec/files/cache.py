"""Where the compiled prover, the parsers' tables and downloads are kept between runs."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("VERE_SPEC_CACHE") or platformdirs.user_cache_dir("vere-spec"))
