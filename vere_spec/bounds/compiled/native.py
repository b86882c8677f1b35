"""Loading the compiled search. The object file is cached, because importing numba takes longer than most proofs."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import os
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from vere_spec import watchdog
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.files.writing import write_atomically

Search = Callable[[int, int, int, float], None]
"""An entry of `build.py`, taking the address of the state. It releases the GIL."""

KINDS = ("inputs", "neurons")
"""What each search splits. They are compiled together; any other kind is compiled once it is needed."""
SYMBOL = "vere_spec_split_{}"
_loaded: dict[tuple[str, ...], tuple[dict[str, Search], llvm.ExecutionEngine]] = {}
_lock = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("VERE_SPEC_CACHE") or platformdirs.user_cache_dir("vere-spec"))


def load_search(budget: Budget, kind: str = "inputs") -> Search:
    kinds = KINDS if kind in KINDS else (kind,)
    with _lock:
        if kinds not in _loaded:
            _loaded[kinds] = _link(budget, kinds)
    return _loaded[kinds][0][kind]


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def this_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(*_processor(), opt=3, jit=True)


def _link(budget: Budget, kinds: tuple[str, ...] = KINDS) -> tuple[dict[str, Search], llvm.ExecutionEngine]:
    machine = this_machine()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((kinds, sources, machine.triple, _processor(), llvmlite.__version__)).encode())
    path = cache_folder() / f"search-{key.hexdigest()[:16]}.bin"

    code = _read_cached(path)
    if code is None:
        budget.report("Compiling the prover for this processor (first run only)")
        with watchdog.paused():
            code = _compile(kinds)
            with contextlib.suppress(InputError):  # without a writable cache, every run compiles
                write_atomically(path, hashlib.sha256(code).digest() + code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    with zipfile.ZipFile(io.BytesIO(code)) as archive:
        for kind in kinds:
            engine.add_object_file(llvm.ObjectFileRef.from_data(archive.read(kind)))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_double)
    return {kind: prototype(engine.get_function_address(SYMBOL.format(kind))) for kind in kinds}, engine


def _compile(kinds: tuple[str, ...]) -> bytes:
    """An archive of the searches' object files. They are compiled side by side."""
    content = io.BytesIO()
    with ThreadPoolExecutor(len(kinds)) as executor, zipfile.ZipFile(content, "w") as archive:
        for kind, code in zip(kinds, executor.map(_object_file, kinds), strict=True):
            archive.writestr(zipfile.ZipInfo(kind), code)
    return content.getvalue()


def _object_file(kind: str) -> bytes:
    """In another process, because numba's settings are global. Its own optimiser would only repeat ours."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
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
