"""An assertion for test suites."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vere_spec.api.inputs import PathLike, Paths
from vere_spec.api.objects import taking_objects
from vere_spec.api.results import VerifyResult
from vere_spec.api.verification import verify
from vere_spec.reports.terminal import verify_lines

if TYPE_CHECKING:
    from torch.nn import Module


def assert_holds(model: PathLike | Module, *properties: Paths, **options: Any) -> VerifyResult:
    """Fail unless every property is proved, with the counterexample or the reason. `options` are those of `verify`."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    result = taking_objects(verify)(model, *properties, **options)
    if result.verdict != "holds":
        raise AssertionError("\n".join([f"{result.model}: {result.verdict}", *map(str, verify_lines(result))]))
    return result
