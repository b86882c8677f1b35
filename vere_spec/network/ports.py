"""A graph's named inputs and outputs, and their places among a property's `X_i` and `Y_j`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from vere_spec.errors import InputError
from vere_spec.span import Span

_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "ZipMap")
_ORDER_KEEPING = ("LogSoftmax", "Normalizer", "Sigmoid", "Softmax")
_ONE_SIGNED = ("Exp", "HardSigmoid", "LogSoftmax", "Sigmoid", "Softmax", "Softplus")
_POST_TRANSFORMS = {b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}
_PICKING = ("ArrayFeatureExtractor", "Clip", "Concat", "Gather", "Mean", "ReduceMean", "Slice", "Split", *_RESHAPING)
_MIXING = ("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")

KEEPING_PROBABILITIES = frozenset({"Normalizer", "Sigmoid", "Softmax", *_PICKING})
UNGUARDED = "/unguarded/"
"""A guard takes over a tensor's name, and gives the old tensor that name behind a prefix and this."""


@dataclass(frozen=True)
class Port(Span):
    """A named tensor in a network's flat input or output."""

    name: str
    shape: tuple[int, ...]
    start: int = 0
    kind: np.dtype = field(default=np.dtype(np.float64), compare=False)

    @property
    def is_integer(self) -> bool:
        return self.kind.kind in "biu"


def end_to_end(ports: Iterable[Port]) -> tuple[Port, ...]:
    placed: list[Port] = []
    for port in ports:
        placed.append(replace(port, start=placed[-1].start + placed[-1].size if placed else 0))
    return tuple(placed)


def own_names(ports: Sequence[Port]) -> tuple[str, ...]:
    """Those of several tensors that each hold one number."""
    return tuple(port.name for port in ports) if len(ports) == sum(port.size for port in ports) > 1 else ()


def flat_type(ports: Sequence[Port]) -> np.dtype:
    """The floating-point type that holds the entries of all ports. Integers are held as float32, or finer."""
    return np.result_type(*(np.float32 if port.is_integer else port.kind for port in ports))


def input_ports(graph: onnx.GraphProto, label: str, shape: tuple[int, ...] | None) -> tuple[Port, ...]:
    """Open dimensions are taken as 1, or for a lone input from `shape`."""
    weights, ports = {tensor.name for tensor in graph.initializer}, []
    if not (inputs := [value for value in graph.input if value.name not in weights]):
        raise InputError(f"{label}: the model has no input")
    for value in inputs:
        declared = [max(0, dim.dim_value) for dim in value.type.tensor_type.shape.dim]
        wanted = shape if shape and len(inputs) == 1 and len(shape) == len(declared) else [1] * len(declared)
        sizes = tuple(size or other for size, other in zip(declared, wanted, strict=True))
        ports.append(Port(value.name, sizes, kind=_element_type(value, label)))
    return end_to_end(ports)


def _element_type(value: onnx.ValueInfoProto, label: str) -> np.dtype:
    kind, types = value.type.tensor_type.elem_type, onnx.TensorProto
    if kind == types.STRING:
        raise InputError(f"{label}: the input {value.name!r} holds strings. Number its categories, and export again.")
    if kind not in (*range(types.FLOAT, types.STRING), *range(types.BOOL, types.COMPLEX64)):
        raise InputError(f"{label}: {value.name!r} is not a tensor of float16, float32, float64 or integers")
    return onnx.helper.tensor_dtype_to_np_dtype(kind)


def _producers(graph: onnx.GraphProto, name: str, through: Sequence[str]) -> Iterator[onnx.NodeProto]:
    """The node that makes a tensor, and those before it for as long as they are of the kinds `through`."""
    for node in reversed(graph.node):
        if name in node.output:
            yield node
            if node.op_type not in through:
                return
            name = node.input[node.op_type == "ArrayFeatureExtractor"]  # of a label, which it looks up by number


def _unguarded(graph: onnx.GraphProto, name: str) -> str:
    """The tensor that a guard passes on as this output, or else the output. A guard does not change what it means."""
    taken = tuple(UNGUARDED + made for node in _producers(graph, name, _RESHAPING) for made in node.output)
    return next((made for node in graph.node for made in node.output if made.endswith(taken)), name)


def map_keys(graph: onnx.GraphProto, name: str) -> list[int | str]:
    """The classes of a ZipMap's output, in their order; none for any other output."""
    nodes = (node for node in _producers(graph, name, ("Identity",)) if node.op_type == "ZipMap")
    keys = (key for node in nodes for part in node.attribute for key in (*part.ints, *part.strings))
    return [key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys]


def class_labels(graph: onnx.GraphProto, label: str) -> list[str]:
    """The values that a classifier's `label` output picks from, in the order of its scores, if the graph lists them."""
    tables = {tensor.name: tensor for tensor in graph.initializer}
    for node in _producers(graph, _unguarded(graph, label), _RESHAPING):
        lists = [(*part.ints, *part.strings) for part in node.attribute if part.name.startswith("classlabels")]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in tables:
            lists.append(tuple(onnx.numpy_helper.to_array(tables[node.input[0]]).ravel().tolist()))
        if lists:
            return [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in lists[0]]
    return []


def last_operator(graph: onnx.GraphProto, name: str) -> str:
    """The last that does more than move the entries of an output."""
    nodes = _producers(graph, _unguarded(graph, name), _RESHAPING)
    return next((node.op_type for node in nodes if node.op_type not in _RESHAPING), "")


def one_signed_tail(graph: onnx.GraphProto, name: str) -> frozenset[str]:
    """Where an output is made only of values that have one sign, such as a Sigmoid's: the operators from those on."""
    weights = {tensor.name for tensor in graph.initializer}
    found = {value.name: frozenset[str]() for value in graph.input if value.name not in weights}
    for node in graph.node:
        if (read := [found[each] for each in node.input if each in found]) and node.op_type not in ("Shape", "Size"):
            transforms = (_POST_TRANSFORMS.get(part.s) for part in node.attribute if part.name == "post_transform")
            own = frozenset([next(transforms, None) or node.op_type])
            if own.isdisjoint(_ONE_SIGNED):
                own = own.union(*read) if all(read) and node.op_type not in _MIXING else frozenset()
            found |= dict.fromkeys(filter(None, node.output), own)
    return found.get(_unguarded(graph, name), frozenset())


def map_input(graph: onnx.GraphProto, name: str) -> str:
    """The tensor behind an output: a ZipMap's input, or else the output itself."""
    return next((node.input[0] for node in _producers(graph, name, ("Identity",)) if node.op_type == "ZipMap"), name)


def deciding_node(graph: onnx.GraphProto, label: str, scores: str) -> onnx.NodeProto | None:
    """The node that picks the output `label` by the highest entries of the output `scores`, if there is one."""
    behind = {scores}
    for node in _producers(graph, scores, (*_RESHAPING, *_ORDER_KEEPING)):
        behind.update(node.input[:1] if node.op_type in (*_RESHAPING, *_ORDER_KEEPING) else ())
    for node in _producers(graph, label, (*_RESHAPING, "ArrayFeatureExtractor")):
        if node.op_type in ("LinearClassifier", "TreeEnsembleClassifier"):
            rows = max((len(part.floats) for part in node.attribute if part.name == "intercepts"), default=0)
            return node if (rows > 1 or node.op_type != "LinearClassifier") and node.output[1] in behind else None
        if node.op_type == "ArgMax":
            return node if node.input[0] in behind else None
    return None
