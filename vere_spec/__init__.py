"""Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vere_spec.errors import InputError

if TYPE_CHECKING:
    from vere_spec.api.backdoors import backdoor
    from vere_spec.api.comparison import check
    from vere_spec.api.demonstration import demo
    from vere_spec.api.patching import patch
    from vere_spec.api.repairing import repair
    from vere_spec.api.verification import falsify, verify
    from vere_spec.api.watermarks import watermark
    from vere_spec.reports.gates import write_reports
    from vere_spec.suites.collision import acasxu
    from vere_spec.suites.instances import batch

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "acasxu",
    "backdoor",
    "batch",
    "check",
    "demo",
    "falsify",
    "patch",
    "repair",
    "verify",
    "watermark",
    "write_reports",
]

# Each function is imported on first use, so that a command pays only for its own libraries.
_MODULES = {
    "acasxu": "suites.collision",
    "batch": "suites.instances",
    "backdoor": "api.backdoors",
    "check": "api.comparison",
    "demo": "api.demonstration",
    "falsify": "api.verification",
    "patch": "api.patching",
    "repair": "api.repairing",
    "verify": "api.verification",
    "watermark": "api.watermarks",
    "write_reports": "reports.gates",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vere_spec' has no attribute {name!r}")
    return getattr(import_module(f"vere_spec.{_MODULES[name]}"), name)
