"""Compiling one search to a self-contained object file. A first run starts this as a program."""

from __future__ import annotations

import gc
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, types

from vere_spec.bounds.compiled import counting, neuron_search, patches, search, sparse
from vere_spec.bounds.compiled.cells import Grid, Tally
from vere_spec.bounds.compiled.lanes import BARE
from vere_spec.bounds.compiled.native import RECORDED, SYMBOL, this_machine
from vere_spec.bounds.compiled.sparse_state import CERTIFY, RECORD, Graph, Rows
from vere_spec.bounds.compiled.state import Program, State, field_types
from vere_spec.bounds.compiled.stencils import Stencils

_TYPES = {"int": types.int64, "Floats": types.CPointer(types.float64), "Integers": types.CPointer(types.int64)}
_TYPES["Singles"] = types.CPointer(types.float32)


def _record(part: type, reals: str = "Floats") -> Any:
    return types.NamedTuple([_TYPES[reals if t == "Reals" else t] for t in field_types(part).values()], part)


def _split_inputs(memory: Any, quota: int, work: int, weak: float) -> None:
    search.search(memory[0][0], quota, work, weak)


def _split_neurons(memory: Any, quota: int, work: int, weak: float) -> None:
    neuron_search.search(memory[0][0], memory[0][1], work, weak)


def _split_cells(memory: Any, task: int, _: int, grain: float) -> None:
    counting.count(memory[0][0], memory[0][1], memory[0][2], task, grain)


def _bound_patches(memory: Any, step: int, rows: int, work: float) -> None:
    patches.bound(memory[0][0], step, rows, int(work))


def _bound_sparse(memory: Any, steps: int, _: int, pace: float) -> None:
    if steps <= CERTIFY:
        sparse.certify(memory[0][1], memory[0][2], steps == RECORD)
    else:
        sparse.optimise(memory[0][0], memory[0][2], steps, pace)


_ENTRIES: dict[str, tuple[Any, list[Any]]] = {
    "inputs": (_split_inputs, [_record(State)]),
    "neurons": (_split_neurons, [_record(State), _record(Program)]),
    "cells": (_split_cells, [_record(State), _record(Grid), _record(Tally)]),
    "sparse": (_bound_sparse, [_record(Graph, "Singles"), _record(Graph), _record(Rows)]),
    "patches": (_bound_patches, [_record(Stencils)]),
}


def compile_search(kind: str, machine: llvm.TargetMachine) -> bytes:
    entry, parts = _ENTRIES[kind.removeprefix(RECORDED)]
    signature = types.void(types.CPointer(types.Tuple(parts)), types.int64, types.int64, types.float64)
    compiled = cfunc(signature, **BARE)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    # With all but the entry private, LLVM sees that nothing raises, and drops numba's calls into Python.
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = SYMBOL.format(kind)
        elif not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    if needed := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"the compiled search is not self-contained: it needs {', '.join(needed)}")
    return machine.emit_object(module)


if __name__ == "__main__":
    gc.disable()  # numba makes millions of objects, and the process is short-lived
    Path(sys.argv[2]).write_bytes(compile_search(sys.argv[1], this_machine()))
