"""Answers a VNN-LIB 2.0 query. As the solver interface requires, the model must match what the query declares."""

from __future__ import annotations

from pathlib import Path

from vere_spec.api.inputs import load, start_clock
from vere_spec.api.results import PropertyResult
from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.search.decide import decide
from vere_spec.search.proof import Settings
from vere_spec.spec.variables import DeclaredNetwork


def solve(query: Path, name: str, model: Path, timeout: float | None) -> tuple[PropertyResult, DeclaredNetwork]:
    """`model` stands for the network `name`. The proof covers rounding unless the query's types are `real`."""
    loaded, (prop,) = load(model, [query])
    if prop.network is None:
        raise InputError(f"{query}: not a VNN-LIB 2.0 query. For a 1.0 file, use `vere-spec verify MODEL PROP`.")
    if prop.network.name != name:
        raise InputError(f"--network names {name!r}, but {query} declares the network {prop.network.name!r}")
    _check_tensors(loaded, prop.network, query)
    settings = Settings("real" if prop.element_type == "real" else "float")
    decision = decide(loaded, prop, settings, start_clock(loaded, [prop], timeout, None, None))
    return PropertyResult.of(prop, decision), prop.network


def _check_tensors(model: Model, declared: DeclaredNetwork, query: Path) -> None:
    ports = (*model.runtime.input_ports, *model.runtime.output_ports)
    for tensor, port in zip((declared.input, declared.output), ports, strict=True):
        kind, shape = port.kind.name, port.shape
        if tensor.element_type not in ("real", kind):
            raise InputError(
                f"{query}: declares {tensor.name} as {tensor.element_type}, but it is {kind} in {model.path}. "
                f"Declare {kind}, or real."
            )
        if tensor.shape != shape:
            raise InputError(
                f"{query}: gives {tensor.name} the shape {list(tensor.shape)}, but it is {list(shape)} in {model.path}"
            )
