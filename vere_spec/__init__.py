"""Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vere_spec.errors import InputError

if TYPE_CHECKING:
    from vere_spec.api import backdoors, comparison, demonstration, repairing, verification
    from vere_spec.api.patching import patch
    from vere_spec.api.verification import falsify
    from vere_spec.api.watermarks import watermark
    from vere_spec.reports.gates import write_reports
    from vere_spec.reports.recording import reporting
    from vere_spec.suites import collision, instances

    acasxu = reporting(collision.acasxu)
    backdoor = reporting(backdoors.backdoor)
    batch = reporting(instances.batch)
    check = reporting(comparison.check)
    demo = reporting(demonstration.demo)
    repair = reporting(repairing.repair)
    verify = reporting(verification.verify)

__version__ = "0.2.0"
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
_REPORTING = ("acasxu", "backdoor", "batch", "check", "demo", "repair", "verify")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vere_spec' has no attribute {name!r}")
    function = getattr(import_module(f"vere_spec.{_MODULES[name]}"), name)
    return import_module("vere_spec.reports.recording").reporting(function) if name in _REPORTING else function
