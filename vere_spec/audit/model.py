"""Reading an ONNX model as a ReLU network. What is not understood in full is refused."""

import math
import os
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.audit.files import content_of, reading, require
from vere_spec.audit.network import Layer, Node

OPSETS, MOST_BYTES, MOST_ENTRIES = range(7, 26), 2**31 - 1, 2**26
Value: TypeAlias = "Tensor | np.ndarray"
LAYOUT: dict[str, Any] = {
    "Identity": lambda a: a,
    "Dropout": lambda a, given_ratio=None, *, ratio=None, seed=None: a,
    "Flatten": lambda a, *, axis=1: a.reshape(math.prod(a.shape[:axis]), -1),
    "Reshape": lambda a, shape, *, allowzero=0: a.reshape([n or a.shape[i] for i, n in enumerate(shape)]),
    "Squeeze": lambda a, given=(), *, axes=(): a.squeeze((*axes, *given) or None),
    "Unsqueeze": lambda a, given=(), *, axes=(): np.expand_dims(a, (*axes, *given)),
    "Transpose": lambda a, *, perm=None: a.transpose(perm),
    "Gather": lambda a, indices, *, axis=0: a.take(indices, axis),
}


class Tensor(NamedTuple):
    """One that depends on the input: for each entry, its index in a node, or -1 for zero."""

    node: int
    array: np.ndarray


def read_model(path: object) -> "Model":
    with reading(f"{path} is no usable ONNX model"):
        proto = onnx.load_model_from_string(content_of(path, MOST_BYTES))
        onnx.load_external_data_for_model(proto, os.path.dirname(str(path)))
        return Model(proto)


def moved(move: Any, x: Value, *operands: Any, **attributes: Any) -> Any:
    require(not any(isinstance(operand, Tensor) for operand in operands), "its layout depends on the input")
    array = np.asarray(move(x.array if isinstance(x, Tensor) else x, *operands, **attributes))
    return Tensor(x.node, array) if isinstance(x, Tensor) else array


class Model:
    """Its variables are the inputs, each Relu's operand, and the outputs. `start` has the first of each such layer.

    A method with an operator's name reads that operator, and its keywords are the attributes that are understood.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        onnx.checker.check_model(proto)  # among much else: names are unique, and attributes belong to the opset
        graph, opsets = proto.graph, [o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")]
        require(len(set(opsets)) == 1 and opsets[0] in OPSETS, f"the opset {opsets} is not one from 7 to {OPSETS[-1]}")
        require(not proto.functions and not graph.sparse_initializer, "functions and sparse weights are not supported")
        self.values: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        ports = {port.name: port.type.tensor_type for port in graph.input if port.name not in self.values}
        kinds = sorted({helper.tensor_dtype_to_np_dtype(port.elem_type).name for port in ports.values()})
        require(kinds in (["float32"], ["float64"]), f"the inputs are {kinds}, and not all float32 or all float64")
        self.kind, self.transposes = np.dtype(kinds[0]), any(node.op_type == "Transpose" for node in graph.node)
        shapes = {name: [max(1, axis.dim_value) for axis in port.shape.dim] for name, port in ports.items()}
        self.nodes, self.layers = list[Node](), dict[int, Layer]()
        left = self._add(sum(map(math.prod, shapes.values())), layer=0).array
        self.start, self.names = [0, left.size], [node.output[0] for node in graph.node if node.op_type == "Relu"]
        for name, shape in shapes.items():
            self.values[name], left = Tensor(0, left[: math.prod(shape)].reshape(shape)), left[math.prod(shape) :]
        for node in graph.node:
            with reading(f"{node.op_type} {node.name or node.output[0]!r}"):
                self.values[node.output[0]] = self._read(node, *(self.values[x] if x else None for x in node.input))
        operands, sizes = {name for node in graph.node for name in node.input}, dict[str, int]()
        for port in (*graph.input, *graph.value_info, *graph.output):  # onnxruntime's optimiser trusts stated shapes
            if port.name in operands and port.type.tensor_type.HasField("shape"):
                axes, shape = port.type.tensor_type.shape.dim, getattr(x := self.values[port.name], "array", x).shape
                said = [(a, n) for a, n in zip(axes, shape, strict=False) if a.WhichOneof("value") and a.dim_value >= 0]
                fits = all(n == (sizes.setdefault(a.dim_param, n) if a.dim_param else a.dim_value) for a, n in said)
                require(fits and len(axes) == len(shape), f"{port.name!r} has the shape {shape}, not the stated one")
        self.Relu(self.Concat(*(moved(np.ravel, self.values[y.name]) for y in graph.output)))  # only its operand counts
        self.inputs, self.outputs, self.variables = self.start[1], self.start[-1] - self.start[-2], self.start[-1]

    def _read(self, node: onnx.NodeProto, *operands: Any) -> Value:
        kind, attributes = node.op_type, {a.name: helper.get_attribute_value(a) for a in node.attribute}
        rule: Any = LAYOUT.get(kind) or (kind[0].isupper() and getattr(self, kind.removeprefix("Global"), None))
        is_standard = node.domain in (("ai.onnx.ml",) if kind == "Scaler" else ("", "ai.onnx"))
        require(rule and is_standard and (len(node.output) == 1 or kind == "Dropout"), "it is not supported")
        require(not (rest := attributes.keys() - (rule.__kwdefaults__ or ())), f"attributes {rest} are not supported")
        may_be_constant = kind in (*LAYOUT, "Constant", "Cast", "Concat")  # onnxruntime computes others in its own way
        require(may_be_constant or any(isinstance(x, Tensor) for x in operands), "it computes a constant")
        return moved(rule, *operands, **attributes) if kind in LAYOUT else rule(*operands, **attributes)

    def _add(self, *shape: int, **fields: Any) -> Tensor:
        require(0 < math.prod(shape) <= MOST_ENTRIES, f"a tensor of the shape {shape} is empty or too large")
        self.nodes.append(Node(math.prod(shape), **fields))
        return Tensor(len(self.nodes) - 1, np.arange(math.prod(shape)).reshape(shape))

    def _weights(self, x: Any) -> np.ndarray:
        require(isinstance(x, np.ndarray), "an operand that must be constant depends on the input")
        require(x.dtype == self.kind and np.isfinite(x).all(), f"a constant is not a finite {self.kind}")
        may_vanish = x.size == 1 and x.dtype == float and (0 < abs(x.item()) < 1e-37 or 0 < abs(x.item() - 1) < 2e-7)
        require(not may_vanish, "onnxruntime may drop a float64 scalar that is 0 or 1 as a float32")
        return np.asarray(x, float)

    def _tensor(self, x: Any) -> Tensor:
        weights = None if isinstance(x, Tensor) else self._weights(x).ravel()
        return x if weights is None else self._add(*x.shape, constant=weights, gain=float(abs(weights).max(initial=1)))

    def _node(self, x: Tensor) -> int:
        """The node whose entries are those of `x`, in order."""
        node, index = self.nodes[x.node], x.array.ravel()
        if np.array_equal(index, np.arange(node.size)):
            return x.node
        return self._add(index.size, maps=((x.node, index),), roundings=node.roundings, gain=node.gain).node

    def _scaled(self, x: Value, factor: Any, roundings: int = 1) -> Tensor:
        index, factor = np.broadcast_arrays((x := self._tensor(x)).array, np.asarray(factor, float))
        return self._mapped(Tensor(x.node, index), factor.ravel(), index.shape, roundings)

    def _product(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        require(matrix.ndim == 2 and x.array.shape[-1] == len(matrix), "its shapes are not supported")
        return self._mapped(x, matrix, (*x.array.shape[:-1], matrix.shape[1]), len(matrix))

    def _mapped(self, x: Tensor, map_: np.ndarray, shape: tuple[int, ...], roundings: int) -> Tensor:
        node = self.nodes[source := self._node(x)]
        gain = node.gain * (len(map_) if map_.ndim == 2 else 1) * float(np.abs(map_).max(initial=1))
        return self._add(*shape, maps=((source, map_),), roundings=node.roundings + roundings, gain=gain)

    def Add(self, *parts: Value, overlap: bool = True) -> Tensor:
        """A runtime may start one part's sum from the other's result, so their roundings count together."""
        tensors = list(map(self._tensor, parts))
        indices = np.broadcast_arrays(*(x.array for x in tensors))
        sources = [self._node(Tensor(x.node, index)) for x, index in zip(tensors, indices, strict=True)]
        counts, gain = [self.nodes[i].roundings for i in sources], sum(self.nodes[i].gain for i in sources)
        maps, roundings = tuple((i, np.ones(())) for i in sources), sum(counts) + 1 if overlap else max(counts)
        return self._add(*indices[0].shape, maps=maps, roundings=roundings, gain=gain)

    def Relu(self, x: Tensor) -> Tensor:
        self.layers[len(self.layers) + 1] = Layer(self.nodes, self._node(x))
        self.start.append(self.start[-1] + x.array.size)
        return self._add(*x.array.shape, layer=len(self.layers))

    def Sub(self, a: Value, b: Value) -> Tensor:
        return self.Add(a, self._scaled(b, -1, 0) if isinstance(b, Tensor) else np.asarray(-b))

    def Mul(self, a: Value, b: Value) -> Tensor:
        return self._scaled(a, self._weights(b)) if isinstance(a, Tensor) else self._scaled(b, self._weights(a))

    def Div(self, a: Value, b: Value) -> Tensor:
        require((np.abs(self._weights(b)) >= np.finfo(self.kind).tiny).all(), "it may divide by zero")
        return self._scaled(a, 1 / self._weights(b), 2)

    def Scaler(self, x: Tensor, *, offset: Any = None, scale: Any = None) -> Tensor:
        require(self.kind == np.float32 and x.array.ndim <= 2, "only a float32 matrix is supported")
        return self.Mul(self.Sub(x, np.array(offset, np.float32)), np.array(scale, np.float32))

    def MatMul(self, a: Any, b: Any) -> Tensor:
        if isinstance(a, Tensor):
            return self._product(a, self._weights(b))
        require(b.array.ndim == 2 or (b.array.ndim == 1 and not self.transposes), "its shapes are not supported")
        return moved(np.transpose, self._product(moved(np.transpose, b), self._weights(a).T))

    def Gemm(self, a: Value, b: Value, c: Any = None, *, alpha: float = 1, beta: float = 1,
             transA: int = 0, transB: int = 0) -> Tensor:  # fmt: skip
        y = self.MatMul(moved(np.transpose, a) if transA else a, moved(np.transpose, b) if transB else b)
        y = y if alpha == 1 else self._scaled(y, alpha)
        return y if c is None else self.Add(y, c if beta == 1 else self._scaled(c, beta))

    def _windows(self, x: Tensor, kernel: Any, strides: Any, pads: Any, dilations: Any = None) -> Tensor:
        """[1, *positions, channels, entries of the kernel]"""
        rank, shape = len(kernel), x.array.shape
        strides, pads, dilations = strides or [1] * rank, pads or [0] * 2 * rank, dilations or [1] * rank
        require(shape[:-rank] == (1, shape[1]) and min(*strides, *dilations) > 0, "its shapes are not supported")
        index = np.pad(x.array[0], [(0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=-1)
        spans = [(size - 1) * step + 1 for size, step, _ in zip(kernel, dilations, strides, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(index, (len(index), *spans))
        windows = windows[tuple(slice(None, None, step) for step in (1, *strides, 1, *dilations))]
        require(windows.size <= MOST_ENTRIES, "it is too large")
        return Tensor(x.node, windows.reshape(*windows.shape[:-rank], -1))

    def Conv(self, x: Tensor, weight: Any, bias: Any = None, *, auto_pad: bytes = b"NOTSET", group: int = 1,
             kernel_shape: Any = None, strides: Any = None, pads: Any = None,
             dilations: Any = None) -> Tensor:  # fmt: skip
        require(auto_pad == b"NOTSET" and kernel_shape in (None, [*weight.shape[2:]]), "auto_pad is not supported")
        x, terms = self._windows(x, weight.shape[2:], strides, pads, dilations), weight[0].size
        blocks = np.einsum("gft,gh->gthf", self._weights(weight).reshape(group, -1, terms), np.eye(group))
        y = self._product(moved(lambda a: a.reshape(*a.shape[:-2], -1), x), blocks.reshape(-1, len(weight)))
        return moved(np.moveaxis, y if bias is None else self.Add(y, bias), -1, 1)

    def AveragePool(self, x: Tensor, *, auto_pad: bytes = b"NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
                    kernel_shape: Any = None, strides: Any = None, pads: Any = None) -> Tensor:  # fmt: skip
        require(auto_pad == b"NOTSET" and not ceil_mode, "auto_pad and ceil_mode are not supported")
        require(count_include_pad or not any(pads or ()), "padding without count_include_pad is not supported")
        x = self._windows(x, kernel_shape or x.array.shape[2:], strides, pads)  # GlobalAveragePool states no kernel
        y = self._scaled(self._product(x, np.ones((x.array.shape[-1], 1))), 1 / x.array.shape[-1], 2)
        return moved(lambda a: np.moveaxis(a[..., 0], -1, 1), y)

    def ReduceMean(self, x: Tensor, given: Any = (), *, axes: Any = (), keepdims: int = 1,
                   noop_with_empty_axes: int = 0) -> Tensor:  # fmt: skip
        over = (*axes, *given) or tuple(range(0 if noop_with_empty_axes else x.array.ndim))
        shape, count = x.array.sum(over, keepdims=bool(keepdims)).shape, math.prod(x.array.shape[i] for i in over)
        rows = moved(lambda a: np.moveaxis(a, over, range(-len(over), 0)).reshape(-1, count), x)
        total = self._product(rows, np.ones((count, 1)))  # not the last product: a running mean rounds at zeros too
        return self._mapped(total, np.full((1, 1), 1 / count), shape, 2 * count.bit_length())

    def BatchNormalization(self, x: Tensor, *parameters: Any, epsilon: float = float(np.float32(1e-5)),
                           momentum: float = 0, spatial: int = 1, training_mode: int = 0) -> Tensor:  # fmt: skip
        gamma, beta, mean, variance = (p.reshape(x.array.shape[1], *[1] * (x.array.ndim - 2)) for p in parameters)
        spread = self._weights(variance) + epsilon
        require(spatial and not training_mode and epsilon >= 0, "its mode is not supported")
        require(((variance >= 0) & (spread > 1e-20) & (spread < 1e30)).all(), "its variance is too small or too large")
        normal = self._scaled(self.Add(x, -mean), spread**-0.5, 8)  # for a sum, a root, a reciprocal and a product
        return self.Add(self._scaled(normal, self._weights(gamma)), beta)

    def Constant(self, *, value: Any = None) -> np.ndarray:
        return numpy_helper.to_array(value)

    def Cast(self, x: Value, *, to: int = 0, saturate: int = 1) -> Value:
        require(helper.tensor_dtype_to_np_dtype(to) == getattr(x, "dtype", self.kind), "it is a change of type")
        return x

    def Shape(self, x: Tensor) -> np.ndarray:
        return np.array(x.array.shape, np.int64)

    def Pad(self, x: Tensor, given: Any = (), *, pads: Any = (), mode: bytes = b"constant", value: float = 0) -> Tensor:
        require(mode == b"constant" and not value, "only zeros are supported")
        return Tensor(x.node, np.pad(x.array, np.reshape([*pads, *given], (2, x.array.ndim)).T, constant_values=-1))

    def Concat(self, *parts: Any, axis: int = 0) -> Any:
        if not any(isinstance(x, Tensor) for x in parts):
            return np.concatenate(parts, axis)
        parts = tuple(map(self._tensor, parts))
        index = np.concatenate([x.array for x in parts], axis)
        owner = np.concatenate([np.full(x.array.shape, k) for k, x in enumerate(parts)], axis)
        return self.Add(*(Tensor(x.node, np.where(owner == k, index, -1)) for k, x in enumerate(parts)), overlap=False)
