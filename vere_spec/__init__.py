"""Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vere_spec.errors import InputError

if TYPE_CHECKING:
    from vere_spec.api.comparison import check
    from vere_spec.api.demonstration import demo
    from vere_spec.api.repairing import repair
    from vere_spec.api.verification import falsify, verify

__version__ = "0.1.0"
__all__ = ["InputError", "check", "demo", "falsify", "repair", "verify"]

# Each function is imported on first use, so that a command pays only for its own libraries.
_MODULES = {
    "check": "api.comparison",
    "demo": "api.demonstration",
    "falsify": "api.verification",
    "repair": "api.repairing",
    "verify": "api.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vere_spec' has no attribute {name!r}")
    return getattr(import_module(f"vere_spec.{_MODULES[name]}"), name)
