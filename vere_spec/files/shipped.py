"""The data that comes with vere-spec.

An installed package holds it. In a checkout it lies beside the package, and Python started there imports that package
even if another is installed.
"""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "grammars").is_dir()

GRAMMARS = _PACKAGE / "grammars" if _INSTALLED else _PACKAGE.parent / "grammars"
SPECS = _PACKAGE / "specs" if _INSTALLED else _PACKAGE.parent / "specs"
ACASXU = _PACKAGE / "acasxu_data" if _INSTALLED else _PACKAGE.parent / "acasxu"
