"""Matches the networks that a VNN-LIB 2.0 file declares with ONNX files, tensor by tensor."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.network.ports import Port
from vere_spec.network.runs import JoinedRuntime, join_models
from vere_spec.network.storage import Stored, read_model
from vere_spec.spec.declaration import INTEGER_TYPES, Declaration, DeclaredNetwork, Tensor
from vere_spec.spec.narrowing import named_outputs, on_outputs
from vere_spec.spec.property import Property

_WHOLE = {helper.np_dtype_to_tensor_dtype(np.dtype(name)): np.dtype(name) for name in ("bool", *INTEGER_TYPES)}


@dataclass(frozen=True, eq=False)
class Binding:
    declared: Declaration
    models: tuple[Model, ...]
    """For each network, a model whose outputs are its hidden and output tensors."""

    @classmethod
    def of(
        cls, path: Path, declared: Declaration, files: Mapping[str, str | PathLike[str]], is_strict: bool
    ) -> Binding:
        """`is_strict` asks for the very types and shapes of the models, where otherwise their sizes will do."""
        names = [network.name for network in declared.networks if not network.equal_to]
        if sorted(files) != sorted(names):
            raise InputError(
                f"{path}: declares the network{'s' * (len(names) > 1)} {', '.join(map(repr, names))}, but models are "
                f"given for {', '.join(map(repr, files))}. Give one for each network that is not equal-to another."
            )
        stored = {name: read_model(file) for name, file in files.items()}
        loaded: dict[object, tuple[Model, list[Port]]] = {}
        models = []
        for network in declared.networks:
            own = stored.setdefault(network.name, stored[network.equal_to or network.name])
            if (other := stored.get(network.isomorphic_to)) and _structure(own) != _structure(other):
                raise InputError(f"{path}: {own.path} is not isomorphic to {other.path}: their graphs differ.")
            key = own.path, len(network.outputs), *((t.shape, t.onnx_name) for t in (*network.inputs, *network.hidden))
            if key not in loaded:
                loaded[key] = _as_declared(path, network, own)
            model, ports = loaded[key]
            check_tensors(path, model, network.inputs, model.runtime.input_ports, is_strict)
            check_tensors(path, model, network.computed, ports, is_strict)
            for tensor, port in zip(network.inputs, model.runtime.input_ports, strict=True):
                if len(declared.networks) > 1 and port.is_integer and tensor.element_type != port.kind.name:
                    raise InputError(f"{path}: with several networks, {tensor.name} must be declared {port.kind}.")
            models.append(model)
        return cls(declared, tuple(models))

    def joined(self, prop: Property) -> tuple[Model, Property]:
        """One model for all networks, with only the tensors that the property names, and the property over those."""
        named, parts, runs, kept = list(named_outputs(prop)), dict[object, Model](), [], []
        for network, model in zip(self.declared.networks, self.models, strict=True):
            tensors = dict(zip(model.runtime.output_names, network.computed, strict=True))
            names = [name for name, tensor in tensors.items() if np.isin(tensor.indices, named).any()] or [*tensors][:1]
            if (key := (model, *names)) not in parts:
                parts[key] = model.part(names)
            runs.append(parts[key])
            kept += [tensors[name].indices for name in names]
        prop = on_outputs(prop, np.concatenate([*kept, np.arange(prop.outputs - len(prop.monomials), prop.outputs)]))
        reported = JoinedRuntime([model.runtime for model in self.models], self.declared.sources)
        return join_models(runs, self.declared.sources, prop.monomials, reported), prop


def check_tensors(path: Path, model: Model, tensors: Sequence[Tensor], ports: Sequence[Port], is_strict: bool) -> None:
    if len(tensors) != len(ports):
        declared, actual = (", ".join(repr(each.name) for each in side) for side in (tensors, ports))
        raise InputError(f"{path}: declares {declared}, but {model.path} has {actual}. Declare each, in that order.")
    for tensor, port in zip(tensors, ports, strict=True):
        kind = port.kind.name
        if tensor.element_type not in ("real", kind) and (is_strict or tensor.element_type in INTEGER_TYPES):
            raise InputError(
                f"{path}: declares {tensor.name} as {tensor.element_type}, but it is {kind} in {model.path}. "
                f"Declare {kind}, or real."
            )
        if tensor.size != port.size or (is_strict and tensor.shape != port.shape):
            given, found = list(tensor.shape), list(port.shape)
            raise InputError(f"{path}: gives {tensor.name} the shape {given}, but it is {found} in {model.path}")


def _structure(stored: Stored) -> list[object]:
    """The graph without its names and its weights' values."""
    graph = stored.proto.graph
    meanings: dict[str, object] = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    meanings |= {value.name: i for i, value in enumerate(v for v in graph.input if v.name not in meanings)}
    nodes: list[object] = []
    for node in graph.node:
        nodes.append((node.op_type, [meanings.get(name) for name in node.input]))
        meanings |= {name: f"{len(nodes)}.{i}" for i, name in enumerate(node.output)}
    return nodes


def _as_declared(path: Path, network: DeclaredNetwork, stored: Stored) -> tuple[Model, list[Port]]:
    """The model with the hidden tensors as its first outputs, integers as float64, and sizes for open dimensions.

    Also its outputs' ports, with the types that they have in the file.
    """
    proto = copy.deepcopy(stored.proto)
    graph, weights = proto.graph, {tensor.name for tensor in proto.graph.initializer}
    for value, tensor in zip((v for v in graph.input if v.name not in weights), network.inputs, strict=False):
        if len(dims := value.type.tensor_type.shape.dim) == len(tensor.shape):
            for dim, size in zip(dims, tensor.shape, strict=True):
                if dim.dim_value < 1 and size > 1:
                    dim.dim_value = size
    known = {name for node in graph.node for name in node.output} | {value.name for value in graph.input} | weights
    for tensor in (tensor for tensor in network.hidden if tensor.onnx_name not in known):
        raise InputError(f"{path}: {stored.path} has no tensor {tensor.onnx_name!r} for {tensor.name} to stand for.")
    inferred = onnx.shape_inference.infer_shapes(proto).graph.value_info if network.hidden else ()
    types = {value.name: value.type.tensor_type.elem_type for value in (*inferred, *graph.input, *graph.output)}
    outputs = [value.name for value in graph.output]
    if len(outputs) != len(network.outputs):  # labels may be left undeclared
        outputs = [name for name in outputs if types[name] not in (*_WHOLE, TensorProto.STRING)] or outputs
    wanted, prefix = [*(tensor.onnx_name for tensor in network.hidden), *outputs], "_" * max(map(len, known))
    originals, shown = {value.name: copy.deepcopy(value) for value in graph.output}, []
    for i, name in enumerate(wanted):
        if i < len(network.hidden) or types[name] in _WHOLE:
            shown.append(helper.make_empty_tensor_value_info(f"{prefix}{i}"))
            if types.get(name) in _WHOLE:
                graph.node.append(helper.make_node("Cast", [name], [shown[-1].name], to=TensorProto.DOUBLE))
            else:
                graph.node.append(helper.make_node("Identity", [name], [shown[-1].name]))
        else:
            shown.append(originals.pop(name))
    del graph.output[:]
    graph.output.extend([*shown, *originals.values()])
    model = Model.of(stored if proto == stored.proto else replace(stored, proto=proto, content=None))
    given = {port.name: port for port in model.runtime.output_ports}
    ports, at_zero = [], model.runtime.replay(np.zeros((1, model.runtime.inputs)))[0]
    for name, value in zip(wanted, shown, strict=True):
        if (port := given.get(value.name)) is None:
            raise InputError(
                f"{path}: {name!r} in {stored.path} holds strings, or integers of a type it does not state."
            )
        if types.get(name) in _WHOLE and (np.abs(at_zero[port.indices]) >= 2**31).any():  # a term could wrap round
            raise InputError(f"{path}: {name!r} in {stored.path} holds integers of 2^31 or more, which is too large.")
        ports.append(replace(port, name=name, kind=_WHOLE.get(types.get(name, 0), port.kind)))
    return model.part([value.name for value in shown]), ports
