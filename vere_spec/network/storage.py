"""Model files on disk: ONNX with or without side files, gzipped ONNX, and `.nnet`."""

from __future__ import annotations

import gzip
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.files.reading import MAX_BYTES, check_size, read_bytes, read_text, resolve
from vere_spec.files.writing import write_atomically
from vere_spec.network import nnet
from vere_spec.network.graph import Network

if TYPE_CHECKING:
    from vere_spec.network.modules import Export

TORCH_SUFFIXES = (".pt", ".pth")
_PICKLE_SUFFIXES = (*TORCH_SUFFIXES, ".pkl", ".pickle", ".ckpt", ".h5", ".keras", ".safetensors")
_POINTER_BYTES = 1024
_PAIR = r"""[(\[]\s*['"]([^'"]+)['"]\s*,\s*['"]([^'"]+)['"]\s*[)\]]"""


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    proto: onnx.ModelProto
    """With every weight inside it."""
    side_files: tuple[Path, ...] = ()
    external: frozenset[str] = frozenset()
    """The names of the tensors that the side files hold."""
    content: bytes | None = None
    """The bytes that `proto` was parsed from, if they hold all of it. Serialising a large model stalls every thread."""
    export: Export | None = None
    """For a torch module, whose `path` is only a label."""

    def __post_init__(self) -> None:
        if self.export and self.proto is not self.export.proto:  # a changed graph is no longer the module's
            object.__setattr__(self, "export", None)

    def __fspath__(self) -> str:
        """It stands wherever a model's path does, and `read_model` hands it back."""
        return str(self.path)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *self.side_files)


def format_of(path: Path) -> str:
    """The suffix that is left without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_format(stored: Stored, path: Path) -> None:
    """Before the work: the name of a module's output must not promise a format that is not written."""
    if stored.export and format_of(path) in set(_PICKLE_SUFFIXES) - set(TORCH_SUFFIXES):
        raise InputError(f"{path}: a module is written as .pt, .pth, .onnx or .nnet. Or save the result's `module`.")


def read_model(source: str | os.PathLike[str]) -> Stored:
    if isinstance(source, Stored):
        return source
    path = resolve(Path(source))
    if format_of(path) == ".nnet":
        return Stored(path, nnet.parse(read_text(path), str(path)))
    if format_of(path) in _PICKLE_SUFFIXES:
        raise InputError(f"{path}: only ONNX and .nnet models are read; export this one to ONNX first")
    proto = _parse(content := read_bytes(path), path)
    side_files, external, size = [], set(), 0
    for tensor in _tensors(proto):
        if external_data_helper.uses_external_data(tensor):
            side_files.append(_load_side_file(tensor, path))
            external.add(tensor.name)
            check_size(path, size := size + len(tensor.raw_data), MAX_BYTES, " with its side files")
        _check_values(tensor, path)
    return Stored(path, proto, tuple(dict.fromkeys(side_files)), frozenset(external), None if external else content)


def named_models(path: Path) -> dict[str, Path]:
    """The files of VNN-COMP's `[('f', 'a.onnx'), ('g', 'b.onnx')]`, which may follow a folder. Empty for any other."""
    match = re.fullmatch(rf"(.*?)\[\s*((?:{_PAIR}\s*,?\s*)+)\]", str(path))
    return {name: Path(match[1], file) for name, file in re.findall(_PAIR, match[2])} if match else {}


def model_files(path: Path) -> tuple[Path, ...]:
    """The model and its side files. What is wrong with a model is for whoever runs it to say."""
    if named := named_models(path):
        return tuple(dict.fromkeys(file for model in named.values() for file in model_files(model)))
    with suppress(Exception):
        if b"location" in read_bytes(path):  # the key that names a side file; parsing a large model takes seconds
            return read_model(path).files
    return (path,)


def _parse(data: bytes, path: Path) -> onnx.ModelProto:
    if re.search(rb"^\s*\((declare-|assert|vnnlib-version)", data[:65536], re.MULTILINE):
        raise InputError(f"{path}: this is a VNN-LIB property, not a model; the model comes first")
    try:
        proto = onnx.load_from_string(data)
    except DecodeError as error:
        raise InputError(f"{path}: not an ONNX model, or cut short after {len(data):,} bytes") from error
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path}: the file holds no complete ONNX graph; it is empty or cut short")
    return proto


def _tensors(part: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, also those of subgraphs and functions: onnxruntime would follow their side-file paths too."""
    for field, value in part.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for child in [value] if isinstance(value, Message) else value:
                yield from [child] if isinstance(child, onnx.TensorProto) else _tensors(child)


def _location(tensor: onnx.TensorProto) -> str:
    return str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _load_side_file(tensor: onnx.TensorProto, model: Path) -> Path:
    location, folder = _location(tensor), model.parent.resolve()
    try:
        side_file = (folder / location).resolve()
        if not side_file.is_relative_to(folder):
            raise InputError(f"{model}: the weights of {tensor.name!r} are in {location!r}, outside the model's folder")
        if not side_file.is_file():
            raise InputError(f"{model}: the side file {location!r} is missing; copy it beside the model")
        if (size := side_file.stat().st_size) < _POINTER_BYTES:
            read_bytes(side_file)  # names a Git LFS pointer as such
        check_size(side_file, size, MAX_BYTES)
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{model}: cannot read {tensor.name!r} from the side file {location!r}: {error}") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return side_file


def _check_values(tensor: onnx.TensorProto, path: Path) -> None:
    try:
        values = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: the tensor {tensor.name!r} is damaged or cut short: {error}") from error
    # A lone infinity is how exporters write an open end of Clip. Attention's masks hold 0 and minus infinity.
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    if not np.isin(values, (0, -np.inf) if values.ndim else (-np.inf, np.inf)).all():
        raise InputError(f"{path}: the tensor {tensor.name!r} holds NaN or infinity")


def write_model(stored: Stored, network: Network | None, path: Path) -> None:
    """Write in the format that `path` names. Weights that came from a side file go to a new one."""
    compressed, doubtful = path.suffix.lower() == ".gz", _own_side_files(path)
    if format_of(path) == ".nnet":
        data = nnet.render(stored.proto, network, str(path)).encode()
    elif stored.export and format_of(path) in TORCH_SUFFIXES:
        data = stored.export.state_file()
    elif stored.external and not compressed:
        data, side_file = _write_side_file(stored, path)
        doubtful.add(side_file)
    else:
        data = stored.proto.SerializeToString()
    try:
        write_atomically(path, gzip.compress(data, mtime=0) if compressed else data)
    finally:
        for side_file in doubtful - _own_side_files(path):
            if side_file.resolve() not in stored.side_files:
                _remove_if_unused(side_file)


def _own_side_files(path: Path) -> set[Path]:
    """The side files that an earlier `write_model` made for the model that is now at `path`."""
    with suppress(OSError, DecodeError):
        if path.is_file():
            names = {_location(tensor) for tensor in _tensors(onnx.load_from_string(path.read_bytes()))}
            ours = re.escape(path.name) + r"\.[0-9a-f]{12}\.data"
            return {path.with_name(name) for name in names if re.fullmatch(ours, name)}
    return set()


def _remove_if_unused(side_file: Path) -> None:
    """It stays if a model beside it names it, such as a copy of the one that was replaced."""
    with suppress(OSError):
        others = (other for other in side_file.parent.iterdir() if other.is_file() and other.suffix != ".data")
        models = (other for other in others if ".onnx" in other.name.lower())
        if not any(os.fsencode(side_file.name) in model.read_bytes() for model in models):
            side_file.unlink()


def _write_side_file(stored: Stored, path: Path) -> tuple[bytes, Path]:
    """Returns the model that refers to it, and its path.

    The side file is named after its content, so whenever the process dies, the model at `path` has its own weights.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(stored.proto)
    tensors = [tensor for tensor in _tensors(proto) if tensor.name in stored.external and tensor.raw_data]
    content = b"".join(tensor.raw_data for tensor in tensors)
    side_file = path.with_name(f"{path.name}.{hashlib.sha256(content).hexdigest()[:12]}.data")
    offset = 0
    for tensor in tensors:
        length = len(tensor.raw_data)
        external_data_helper.set_external_data(tensor, side_file.name, offset, length)
        tensor.ClearField("raw_data")
        offset += length
    write_atomically(side_file, content)
    return proto.SerializeToString(), side_file
