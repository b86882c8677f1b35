"""Model files on disk: ONNX with or without side files, gzipped ONNX, and `.nnet`."""

from __future__ import annotations

import gzip
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from vere_spec.errors import InputError
from vere_spec.files.reading import read_bytes, read_text, resolve
from vere_spec.files.writing import write_atomically
from vere_spec.network import nnet
from vere_spec.network.graph import Network

_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".h5", ".keras", ".safetensors")


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    proto: onnx.ModelProto
    """With every weight inside it."""
    side_files: tuple[Path, ...] = ()
    external: frozenset[str] = frozenset()
    """The names of the tensors that the side files hold."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *self.side_files)


def format_of(path: Path) -> str:
    """The suffix that is left without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_model(path: Path) -> Stored:
    path = resolve(path)
    if format_of(path) == ".nnet":
        return Stored(path, nnet.parse(read_text(path), str(path)))
    if format_of(path) in _PICKLE_SUFFIXES:
        raise InputError(f"{path}: only ONNX and .nnet models are read; export this one to ONNX first")
    proto = _parse(read_bytes(path), path)
    external = [tensor for tensor in _tensors(proto) if external_data_helper.uses_external_data(tensor)]
    side_files = {_load_side_file(tensor, path): None for tensor in external}
    for tensor in _tensors(proto):
        _check_values(tensor, path)
    return Stored(path, proto, tuple(side_files), frozenset(tensor.name for tensor in external))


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


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from proto.graph.initializer
    yield from (attribute.t for node in proto.graph.node for attribute in node.attribute if attribute.HasField("t"))


def _load_side_file(tensor: onnx.TensorProto, model: Path) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    folder = model.parent.resolve()
    side_file = (folder / location).resolve()
    if not side_file.is_relative_to(folder):
        raise InputError(f"{model}: the weights of {tensor.name!r} are in {location!r}, outside the model's folder")
    if not side_file.is_file():
        raise InputError(f"{model}: the side file {location!r} with its weights is missing; copy it beside the model")
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{side_file}: cannot read the weights of {tensor.name!r}: {error}") from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return side_file


def _check_values(tensor: onnx.TensorProto, path: Path) -> None:
    try:
        values = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: the tensor {tensor.name!r} is damaged or cut short: {error}") from error
    # A lone infinity is how exporters write an open end of Clip.
    if values.dtype.kind == "f" and (np.isnan(values).any() or (values.ndim and np.isinf(values).any())):
        raise InputError(f"{path}: the tensor {tensor.name!r} holds NaN or infinity")


def write_model(stored: Stored, network: Network | None, path: Path) -> None:
    """Write in the format that `path` names. Weights that came from a side file go to a new one."""
    if format_of(path) == ".nnet":
        data = nnet.render(stored.proto, network, str(path)).encode()
    elif stored.external and path.suffix != ".gz":
        data = _write_side_file(stored, path)
    else:
        data = stored.proto.SerializeToString()
    write_atomically(path, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def _write_side_file(stored: Stored, path: Path) -> bytes:
    """Returns the model that refers to it.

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
    return proto.SerializeToString()
