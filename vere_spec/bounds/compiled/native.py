"""Loading the compiled search. The object file is cached, because importing numba takes longer than most proofs."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.files.writing import write_atomically

Search = Callable[[int, int, float], None]
"""`search.search`, taking the address of the state. It releases the GIL."""

_SYMBOL = "vere_spec_search"
_loaded: list[tuple[Search, llvm.ExecutionEngine]] = []
_lock = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("VERE_SPEC_CACHE") or platformdirs.user_cache_dir("vere-spec"))


def load_search(budget: Budget) -> Search:
    with _lock:
        if not _loaded:
            _loaded.append(_link(budget))
    return _loaded[0][0]


def _link(budget: Budget) -> tuple[Search, llvm.ExecutionEngine]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=3, jit=True)
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((sources, machine.triple, cpu, features, llvmlite.__version__)).encode())
    path = cache_folder() / f"search-{key.hexdigest()[:16]}.o"

    code = _read_cached(path)
    if code is None:
        budget.report("Compiling the prover for this processor (first run only)")
        from vere_spec.bounds.compiled.build import compile_search

        code = compile_search(machine, _SYMBOL)
        with contextlib.suppress(InputError):  # without a writable cache, every run compiles
            write_atomically(path, hashlib.sha256(code).digest() + code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_double)
    return prototype(engine.get_function_address(_SYMBOL)), engine


def _read_cached(path: Path) -> bytes | None:
    """The code after its checksum; None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return content[32:]
    return None
