"""Lets the public functions take a program's own objects, torch modules and arrays, where they take files."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast, overload

from vere_spec.api.inputs import PathLike, as_paths
from vere_spec.errors import InputError
from vere_spec.files.arrays import Arrays

if TYPE_CHECKING:
    from torch.nn import Module

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

_MODELS = ("model", "original", "repaired")
_ARRAYS = ("data", "counterexamples", "example")


class TakingObjects(Protocol[Parameters, Result]):
    @overload
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...
    @overload
    def __call__(self, model: Module, *args: Any, **kwargs: Any) -> Result: ...
    @overload
    def __call__(self, *args: Any, data: Any, **kwargs: Any) -> Result: ...
    @overload
    def __call__(self, *args: Any, report: PathLike | None, **kwargs: Any) -> Result: ...


def taking_objects(function: Callable[Parameters, Result]) -> TakingObjects[Parameters, Result]:
    """`function` with the keyword arguments `example` and `data`, which give a module's inputs their shape."""
    signature = inspect.signature(function)
    added = [name for name in ("data", "example") if name not in signature.parameters]
    keywords = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in added)
    signature = signature.replace(parameters=[*signature.parameters.values(), *keywords])

    @wraps(function)
    def converting(*args: Any, **kwargs: Any) -> Any:
        given = (bound := signature.bind(*args, **kwargs)).arguments
        for name in _ARRAYS:
            if not isinstance(given.get(name), str | os.PathLike | None):
                given[name] = Arrays.of(name, given[name])
        for name in _MODELS:
            if name in given and not isinstance(given[name], str | os.PathLike):
                given[name] = _exported(given[name], given)
        return function(*bound.args, **{name: value for name, value in bound.kwargs.items() if name not in added})

    converting.__signature__ = signature  # type: ignore[attr-defined]
    converting.__doc__ = (
        f"{inspect.getdoc(function)}\n\nA model may be a `torch.nn.Module`, whose inputs have the shape of `example`, "
        "or else of a row of `data`.\nData may be an array, a tensor or an `(x, y)` pair."
    )
    converting.__module__ = "vere_spec"
    return cast(Any, converting)


def _exported(module: Any, given: dict[str, Any]) -> PathLike:
    require_module(module, "a model is the path of an ONNX file, or a torch.nn.Module")
    if given.get("method") == "guard":
        raise InputError("--method guard adds nodes, for which a module has no place. Use it on an ONNX export.")
    from vere_spec.api.modules import exported

    if "properties" in given:  # an iterator, as from `Path.glob`, is read here and again later
        given["properties"] = tuple(list(item) if isinstance(item, Iterator) else item for item in given["properties"])
    properties = as_paths(given.get("prop"), given.get("rules"), *given.get("properties", ()))
    return exported(module, properties, given.get("example"), given.get("data"))


def require_module(value: Any, wanted: str) -> None:
    """A program that has a module has imported torch, so we need not."""
    if "torch" not in sys.modules or not isinstance(value, sys.modules["torch"].nn.Module):
        raise InputError(f"{wanted}, not a {type(value).__name__}")
