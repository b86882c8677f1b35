"""Loading the compiled search. The object file is cached, because importing numba takes longer than most proofs."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from vere_spec import watchdog
from vere_spec.budget import Budget, available_cores
from vere_spec.errors import InputError
from vere_spec.files.cache import cache_folder
from vere_spec.files.writing import write_atomically

Search = Callable[[int, int, int, float], None]
"""An entry of `build.py`, taking the address of the state. It releases the GIL."""

RECORDED, RECORDING_FLAG = "recorded_", "VERE_SPEC_RECORDING"
"""In front of a kind, it names the variant that writes a certificate. That is compiled with the flag set."""
KINDS = ("inputs", "neurons", "cells", "sparse", "patches", RECORDED + "inputs", RECORDED + "neurons")
SYMBOL = "vere_spec_split_{}"
_loaded: dict[str, tuple[Search, llvm.ExecutionEngine]] = {}
_lock = threading.Lock()


def load_search(budget: Budget, kind: str = "inputs", *others: str) -> Search:
    """The entry `kind`. If it has to be compiled, the `others` that will be needed are compiled beside it."""
    with _lock:
        if kinds := [name for name in (kind, *others) if name not in _loaded]:
            _loaded.update(_link(budget, kinds))
    return _loaded[kind][0]


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def this_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(*_processor(), opt=3, jit=True)


def _link(budget: Budget, kinds: list[str]) -> dict[str, tuple[Search, llvm.ExecutionEngine]]:
    machine = this_machine()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((machine.triple, _processor(), llvmlite.__version__, [*map(len, sources)])).encode())
    key.update(b"".join(sources))
    paths = {kind: cache_folder() / f"{kind}-{key.hexdigest()[:16]}.bin" for kind in kinds}

    cached = {kind: code for kind, path in paths.items() if (code := _read_cached(path))}
    if missing := [kind for kind in kinds if kind not in cached]:
        budget.report("Compiling the prover for this processor (first run only)")
        with watchdog.paused(), ThreadPoolExecutor(available_cores()) as executor:
            for kind, code in zip(missing, executor.map(_object_file, missing), strict=True):
                cached[kind] = code
                with contextlib.suppress(InputError):  # without a writable cache, every run compiles
                    write_atomically(paths[kind], hashlib.sha256(code).digest() + code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    for code in cached.values():
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_double)
    return {kind: (prototype(engine.get_function_address(SYMBOL.format(kind))), engine) for kind in kinds}


def _object_file(kind: str) -> bytes:
    """In another process, because numba's settings are global. Its own optimiser would only repeat ours."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment[RECORDING_FLAG] = "1" * kind.startswith(RECORDED)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", f"{__package__}.build", kind, "search.o"]
        done = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"the prover did not compile: {done.stderr.decode(errors='replace')[-2000:]}")
        return Path(folder, "search.o").read_bytes()


def _read_cached(path: Path) -> bytes | None:
    """The code after its checksum; None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            return content[32:]
    return None
