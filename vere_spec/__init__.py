"""Check an ONNX network or a torch module against VNN-LIB properties, repair its weights, and prove the repair."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vere_spec.errors import InputError

if TYPE_CHECKING:
    from vere_spec.api import backdoors, comparison, demonstration, exporting, repairing, verification
    from vere_spec.api.heads import logits
    from vere_spec.api.modules import to_module
    from vere_spec.api.objects import taking_objects
    from vere_spec.api.patching import patch
    from vere_spec.api.watermarks import watermark
    from vere_spec.reports.ci import write_reports
    from vere_spec.reports.recording import reporting
    from vere_spec.suites import acasxu as acasxu_suite
    from vere_spec.suites import batch as batch_suite

    acasxu = reporting(acasxu_suite.acasxu)
    backdoor = reporting(backdoors.backdoor)
    batch = reporting(batch_suite.batch)
    check = taking_objects(comparison.check)
    demo = reporting(demonstration.demo)
    export = taking_objects(exporting.export)
    falsify = taking_objects(verification.falsify)
    repair = taking_objects(repairing.repair)
    verify = taking_objects(verification.verify)

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "acasxu",
    "backdoor",
    "batch",
    "check",
    "demo",
    "export",
    "falsify",
    "logits",
    "patch",
    "repair",
    "to_module",
    "verify",
    "watermark",
    "write_reports",
]

# Each function is imported on first use, so that a command loads only the libraries that it needs.
_MODULES = {
    "acasxu": "suites.acasxu",
    "batch": "suites.batch",
    "backdoor": "api.backdoors",
    "check": "api.comparison",
    "demo": "api.demonstration",
    "export": "api.exporting",
    "falsify": "api.verification",
    "logits": "api.heads",
    "patch": "api.patching",
    "repair": "api.repairing",
    "to_module": "api.modules",
    "verify": "api.verification",
    "watermark": "api.watermarks",
    "write_reports": "reports.ci",
}
_REPORTING = ("acasxu", "backdoor", "batch", "check", "demo", "repair", "verify")
_TAKING_OBJECTS = ("check", "export", "falsify", "repair", "verify")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vere_spec' has no attribute {name!r}")
    function = getattr(import_module(f"vere_spec.{_MODULES[name]}"), name)
    if name in _REPORTING:
        function = import_module("vere_spec.reports.recording").reporting(function)
    if name in _TAKING_OBJECTS:
        function = import_module("vere_spec.api.objects").taking_objects(function)
    return globals().setdefault(name, function)
