"""Reading an ONNX model as a ReLU network. What is not understood in full is refused."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.audit.files import content_of, reading, require
from vere_spec.audit.network import Filters, Layer, Node, Product, Scale, Select

OPSETS = range(7, 26)
MOST_BYTES, MOST_ENTRIES = 2**31 - 1, 2**26
"""Of a model's file, and of a tensor that depends on the input."""
ONE = np.ones(())


class Tensor(NamedTuple):
    """One that depends on the input: for each entry, its index in a node, or -1 for zero."""

    node: int
    array: np.ndarray


Value = Tensor | np.ndarray


def read_model(path: Path | str) -> "Model":
    with reading(path):
        proto = onnx.load_model_from_string(content_of(Path(path), MOST_BYTES))
        onnx.load_external_data_for_model(proto, str(Path(path).parent))
        return Model(proto)


def array_of(x: Value) -> np.ndarray:
    return x.array if isinstance(x, Tensor) else x


def moved(x: Value, move: Callable[[np.ndarray], np.ndarray]) -> Any:
    return Tensor(x.node, np.asarray(move(x.array))) if isinstance(x, Tensor) else np.asarray(move(x))


class Model:
    """Its variables are the inputs, each Relu's operand, and the outputs. `start` has the first of each such layer.

    A method with an operator's name reads that operator, and its keywords are the attributes that are understood.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        with reading("the model is not valid ONNX"):
            onnx.checker.check_model(proto)
        graph, opsets = proto.graph, [o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")]
        require(len(set(opsets)) == 1 and opsets[0] in OPSETS, f"the opset {opsets} is not one from 7 to {OPSETS[-1]}")
        require(not proto.functions and not graph.sparse_initializer, "functions and sparse weights are not supported")
        self.values: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        ports = {port.name: port.type.tensor_type for port in graph.input if port.name not in self.values}
        kinds = sorted({helper.tensor_dtype_to_np_dtype(port.elem_type).name for port in ports.values()})
        require(kinds in (["float32"], ["float64"]), f"the inputs are {kinds}, and not all float32 or all float64")
        self.kind, self.transposes = np.dtype(kinds[0]), any(node.op_type == "Transpose" for node in graph.node)
        shapes = {name: [max(1, axis.dim_value) for axis in port.shape.dim] for name, port in ports.items()}
        self.nodes, self.layers, self.start = list[Node](), dict[int, Layer](), [0]
        left = self._add(sum(map(math.prod, shapes.values())), layer=0).array
        self.start.append(left.size)
        for name, shape in shapes.items():
            self.values[name], left = Tensor(0, left[: math.prod(shape)].reshape(shape)), left[math.prod(shape) :]
        for node in graph.node:
            with reading(f"{node.op_type} {node.name or node.output[0]!r}"):
                self._read(node)
        self.names = [node.output[0] for node in graph.node if node.op_type == "Relu"]
        self._end_layer(self.Concat(*(moved(self.values[port.name], np.ravel) for port in graph.output), axis=0))
        self.inputs, self.outputs, self.variables = self.start[1], self.start[-1] - self.start[-2], self.start[-1]

    def _read(self, node: onnx.NodeProto) -> None:
        is_standard = node.domain in (("ai.onnx.ml",) if node.op_type == "Scaler" else ("", "ai.onnx"))
        require(is_standard and node.op_type[0].isupper() and hasattr(self, node.op_type), "it is not supported")
        rule, attributes = getattr(self, node.op_type), {a.name: helper.get_attribute_value(a) for a in node.attribute}
        for name in attributes:
            require(name in (rule.__kwdefaults__ or ()), f"its attribute {name} is not supported")
        require(node.output[0] not in self.values, "its output's name is already in use")
        require(len(node.output) == 1 or node.op_type == "Dropout", "several outputs are not supported")
        self.values[node.output[0]] = rule(*(self.values[name] if name else None for name in node.input), **attributes)

    def _add(self, *shape: int, **fields: Any) -> Tensor:
        require(0 < math.prod(shape) <= MOST_ENTRIES, f"a tensor of the shape {shape} is empty or too large")
        self.nodes.append(Node(math.prod(shape), **fields))
        return Tensor(len(self.nodes) - 1, np.arange(math.prod(shape)).reshape(shape))

    def _weights(self, x: Any) -> np.ndarray:
        require(isinstance(x, np.ndarray), "an operand that must be constant depends on the input")
        require(x.dtype == self.kind and np.isfinite(x).all(), f"a constant is not a finite {self.kind}")
        return np.asarray(x, float)

    def _tensor(self, x: Value) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return self._add(*x.shape, constant=self._weights(x).ravel(), gain=float(np.abs(x).max(initial=1)))

    def _node(self, x: Tensor) -> int:
        """The node whose entries are those of `x`, in order."""
        node, index = self.nodes[x.node], x.array.ravel()
        if np.array_equal(index, np.arange(node.size)):
            return x.node
        terms = ((x.node, Select(ONE, index, node.size)),)
        return self._add(index.size, terms=terms, roundings=node.roundings, gain=node.gain).node

    def _map(self, x: Tensor, map_: Scale, shape: tuple[int, ...], roundings: int, terms: int = 1) -> Tensor:
        node = self.nodes[source := self._node(x)]
        gain = node.gain * terms * float(np.abs(map_.weight).max(initial=1))
        return self._add(*shape, terms=((source, map_),), roundings=node.roundings + roundings, gain=gain)

    def _scaled(self, x: Value, factor: Any, roundings: int = 1) -> Tensor:
        x = self._tensor(x)
        index, factor = np.broadcast_arrays(x.array, factor)
        return self._map(Tensor(x.node, index), Scale(factor.ravel()), index.shape, roundings)

    def _sum(self, *parts: Value, overlap: bool = True) -> Tensor:
        """A runtime may start one part's sum from the other's result, so their roundings count together."""
        tensors = list(map(self._tensor, parts))
        indices = np.broadcast_arrays(*(x.array for x in tensors))
        sources = [self._node(Tensor(x.node, index)) for x, index in zip(tensors, indices, strict=True)]
        counts, gain = [self.nodes[i].roundings for i in sources], sum(self.nodes[i].gain for i in sources)
        terms, roundings = tuple((i, Scale(ONE)) for i in sources), sum(counts) + 1 if overlap else max(counts)
        return self._add(*indices[0].shape, terms=terms, roundings=roundings, gain=gain)

    def _operands(self, a: Value, b: Value, neutral: int) -> None:
        """onnxruntime computes constants in its own way, and drops a float64 scalar that is neutral as a float32."""
        require(isinstance(a, Tensor) or isinstance(b, Tensor), "arithmetic on constants alone is not supported")
        for x in (x for x in (a, b) if isinstance(x, np.ndarray) and x.size == 1 and x.dtype == float):
            require(not 0 < abs(x.item() - neutral) < (2e-7 if neutral else 1e-37), f"its scalar is nearly {neutral}")

    def _end_layer(self, x: Value) -> None:
        layer = self.layers[len(self.layers) + 1] = Layer(self.nodes, self._node(self._tensor(x)))
        require(layer.sources, "a layer does not depend on the input")
        self.start.append(self.start[-1] + layer.last.size)

    def Relu(self, x: Value) -> Tensor:
        self._end_layer(x)
        return self._add(*array_of(x).shape, layer=len(self.layers))

    def Add(self, a: Value, b: Value) -> Tensor:
        self._operands(a, b, 0)
        return self._sum(a, b)

    def Sub(self, a: Value, b: Value) -> Tensor:
        return self.Add(a, self.Neg(b))

    def Neg(self, x: Value) -> Value:
        return self._scaled(x, -1.0, 0) if isinstance(x, Tensor) else np.asarray(-x)

    def Mul(self, a: Value, b: Value) -> Tensor:
        self._operands(a, b, 1)
        return self._scaled(a, self._weights(b)) if isinstance(a, Tensor) else self._scaled(b, self._weights(a))

    def Div(self, a: Value, b: Value) -> Tensor:
        self._operands(a, b, 1)
        require((np.abs(self._weights(b)) >= np.finfo(self.kind).tiny).all(), "it may divide by zero")
        return self._scaled(a, 1 / self._weights(b), 2)

    def Scaler(self, x: Tensor, *, offset: Any = None, scale: Any = None) -> Tensor:
        require(self.kind == np.float32 and x.array.ndim <= 2, "only a float32 matrix is supported")
        return self.Mul(self.Sub(x, np.array(offset, np.float32)), np.array(scale, np.float32))

    def MatMul(self, a: Value, b: Value) -> Tensor:
        require(array_of(b).ndim > 1 or not self.transposes, "onnxruntime may fuse a Transpose into it wrongly")
        if not isinstance(a, Tensor):  # a @ b is the transpose of b.T @ a.T
            require(isinstance(b, Tensor) and b.array.ndim <= 2, "it needs a constant and a matrix or a vector")
            return moved(self.MatMul(moved(b, np.transpose), a.T), np.transpose)
        weight = self._weights(b)
        require(weight.ndim <= 2 and a.array.shape[-1] == len(weight), "its shapes are not supported")
        shape = (*a.array.shape[:-1], *weight.shape[1:])
        return self._map(a, Product(weight.reshape(len(weight), -1)), shape, len(weight), len(weight))

    def Gemm(
        self, a: Value, b: Value, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
    ) -> Tensor:
        y = self.MatMul(moved(a, np.transpose) if transA else a, moved(b, np.transpose) if transB else b)
        y = y if alpha == 1 else self._scaled(y, alpha)
        return y if c is None else self._sum(y, c if beta == 1 else self._scaled(c, beta))

    def _convolved(self, x: Tensor, weight: np.ndarray, group: int, strides: Any, pads: Any, dilations: Any) -> Tensor:
        """Each window is laid out as a column, which the filters then multiply."""
        kernel, rank = weight.shape[2:], weight.ndim - 2
        strides, pads, dilations = strides or [1] * rank, pads or [0] * 2 * rank, dilations or [1] * rank
        require(x.array.shape[:-rank] == (1, group * weight.shape[1]), "its shapes are not supported")
        require(min(*strides, *dilations) > 0 and len(strides) == rank, "its strides are not supported")
        index = np.pad(x.array[0], [(0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=-1)
        spans = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
        windows = np.lib.stride_tricks.sliding_window_view(index, (len(index), *spans))[0]
        windows = windows[tuple(slice(None, None, step) for step in (*strides, 1, *dilations))]
        columns = Tensor(x.node, np.moveaxis(windows, range(rank), range(-rank, 0)))
        filters, terms = Filters(weight.reshape(group, len(weight) // group, -1)), weight[0].size
        return self._map(columns, filters, (1, len(weight), *windows.shape[:rank]), terms, terms)

    def Conv(
        self, x: Tensor, weight: Value, bias: Any = None, *, auto_pad: bytes = b"NOTSET", group: int = 1,
        kernel_shape: Any = None, strides: Any = None, pads: Any = None, dilations: Any = None,
    ) -> Tensor:  # fmt: skip
        require(auto_pad == b"NOTSET" or (auto_pad == b"VALID" and not pads), "its auto_pad is not supported")
        require(kernel_shape in (None, list(self._weights(weight).shape[2:])), "its kernel_shape is not its weight's")
        y = self._convolved(x, self._weights(weight), group, strides, pads, dilations)
        return y if bias is None else self._sum(y, bias.reshape(y.array.shape[1], *[1] * (y.array.ndim - 2)))

    def AveragePool(
        self, x: Tensor, *, auto_pad: bytes = b"NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
        kernel_shape: Any = None, strides: Any = None, pads: Any = None,
    ) -> Tensor:  # fmt: skip
        require(auto_pad == b"NOTSET" and not ceil_mode, "auto_pad and ceil_mode are not supported")
        require(count_include_pad or not any(pads or ()), "padding without count_include_pad is not supported")
        total = self._convolved(x, np.ones((x.array.shape[1], 1, *kernel_shape)), x.array.shape[1], strides, pads, None)
        return self._scaled(total, 1 / math.prod(kernel_shape), 2)

    def GlobalAveragePool(self, x: Tensor) -> Tensor:
        return self.AveragePool(x, kernel_shape=x.array.shape[2:])

    def BatchNormalization(
        self, x: Tensor, *parameters: Any, epsilon: float = float(np.float32(1e-5)), momentum: float = 0,
        spatial: int = 1, training_mode: int = 0,
    ) -> Tensor:  # fmt: skip
        gamma, beta, mean, variance = (p.reshape(x.array.shape[1], *[1] * (x.array.ndim - 2)) for p in parameters)
        require(spatial and not training_mode, "its mode is not supported")
        require(epsilon >= 0 and (variance >= 0).all(), "its variance or epsilon is negative")
        spread = self._weights(variance) + epsilon
        require(((spread > 1e-20) & (spread < 1e30)).all(), "its variance is too small or too large")
        normal = self._scaled(self._sum(x, -mean), spread**-0.5, 8)  # for a sum, a root, a reciprocal and a product
        return self._sum(self._scaled(normal, self._weights(gamma)), beta)

    def Constant(self, *, value: Any = None) -> np.ndarray:
        return numpy_helper.to_array(value)

    def Identity(self, x: Value) -> Value:
        return x

    def Dropout(self, x: Value, _: Any = None, training: Any = None, *, ratio: float = 0, seed: int = 0) -> Value:
        require(not training, "training mode is not supported")
        return x

    def Cast(self, x: Value, *, to: int = 0, saturate: int = 1) -> Value:
        kind = self.kind if isinstance(x, Tensor) else x.dtype
        require(helper.tensor_dtype_to_np_dtype(to) == kind, f"a change of type from {kind} is not supported")
        return x

    def Shape(self, x: Value) -> np.ndarray:
        return np.array(array_of(x).shape, np.int64)

    def Flatten(self, x: Value, *, axis: int = 1) -> Value:
        return moved(x, lambda a: a.reshape(math.prod(a.shape[:axis]), -1))

    def Reshape(self, x: Value, shape: np.ndarray, *, allowzero: int = 0) -> Value:
        return moved(x, lambda a: a.reshape([n if n or allowzero else a.shape[i] for i, n in enumerate(shape)]))

    def Unsqueeze(self, x: Value, given: Any = None, *, axes: Any = None) -> Value:
        return moved(x, lambda a: np.expand_dims(a, tuple(axes or given)))

    def Squeeze(self, x: Value, given: Any = None, *, axes: Any = ()) -> Value:
        return moved(x, lambda a: a.squeeze(tuple(axes if given is None else given) or None))

    def Transpose(self, x: Value, *, perm: Any = None) -> Value:
        return moved(x, lambda a: a.transpose(perm))

    def Gather(self, x: Value, indices: np.ndarray, *, axis: int = 0) -> Value:
        require(isinstance(indices, np.ndarray), "its indices depend on the input")
        return moved(x, lambda a: a.take(indices, axis))

    def Pad(self, x: Tensor, given: Any = None, fill: Any = None, *, mode: bytes = b"constant", pads: Any = None,
            value: float = 0) -> Value:  # fmt: skip
        require(isinstance(x, Tensor) and mode == b"constant" and not (fill or value), "only zeros are supported")
        return Tensor(x.node, np.pad(x.array, np.reshape(pads or given, (2, x.array.ndim)).T, constant_values=-1))

    def Concat(self, *parts: Any, axis: int = 0) -> Value:
        if not any(isinstance(x, Tensor) for x in parts):
            return np.concatenate(parts, axis)
        tensors = list(map(self._tensor, parts))
        index = np.concatenate([x.array for x in tensors], axis)
        owner = np.concatenate([np.full(x.array.shape, k) for k, x in enumerate(tensors)], axis)
        return self._sum(
            *(Tensor(x.node, np.where(owner == k, index, -1)) for k, x in enumerate(tensors)), overlap=False
        )
