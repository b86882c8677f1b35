"""Running a model in onnxruntime, which confirms witnesses and our reading of the graph."""

from __future__ import annotations

import math
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from vere_spec.errors import InputError
from vere_spec.network.sizes import check_tensor_sizes

_VARIADIC = ("Concat", "Max", "Mean", "Min", "Sum")


def open_session(model: bytes, optimise: bool = True, save_to: str = "") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = save_to
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        # onnxruntime's own fallback would print to stdout, and try the same again.
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception:
        if not optimise:
            raise
    return open_session(model, False, save_to)  # its optimiser fails on some valid graphs: a float64 Relu and Clip


def optimised_graph(model: bytes) -> onnx.GraphProto:
    """The graph that onnxruntime runs in the model's place."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        open_session(model, save_to=str(path))
        return onnx.load_from_string(path.read_bytes()).graph


class Runtime:
    """A model as a function from rows of flat inputs to rows of flat outputs. Open dimensions are taken as 1."""

    def __init__(
        self, model: onnx.ModelProto, label: str, shape: tuple[int, ...] | None = None, content: bytes | None = None
    ) -> None:
        """`content` is `model` serialised, if that is at hand."""
        port = _only_input(model.graph, label)
        for node in model.graph.node:
            if node.op_type in _VARIADIC and not all(node.input):  # onnxruntime would crash the process
                raise InputError(f"{label}: a {node.op_type} node has an input with no name; the file is damaged")
        declared = tuple(max(0, dim.dim_value) for dim in port.type.tensor_type.shape.dim)
        self.input_name: str = port.name
        self.input_type = _element_type(port, label)
        self.input_shape = tuple(size or 1 for size in declared)
        if shape and len(shape) == len(declared):
            self.input_shape = tuple(size or wanted for size, wanted in zip(declared, shape, strict=True))
        self.working_type = np.promote_types(self.input_type, np.float32)
        self.inputs = math.prod(self.input_shape)
        if self.inputs > 2**26:
            raise InputError(f"{label}: the input has {self.inputs:,} entries; the limit is {2**26:,}")
        check_tensor_sizes(model, port, self.input_shape, label)
        self._has_open_batch = declared[:1] == (0,) and self.input_shape[0] == 1
        try:
            self._session = open_session(content or model.SerializeToString())
            output = self._run(np.zeros(self.input_shape, self.input_type))
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise InputError(f"{label}: onnxruntime cannot run this model: {' '.join(str(error).split())}") from error
        _element_type(model.graph.output[0], label)
        self.output_shape: tuple[int, ...] = output.shape
        self.output_type: np.dtype = output.dtype
        self.outputs = output.size

    def _run(self, tensor: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self.input_name: tensor})[0]

    def replay(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], one run for each point: exactly what a user of the file would get."""
        rows = x.astype(self.input_type).reshape(len(x), *self.input_shape)
        results = [self._run(rows[i, ...]) for i in range(len(x))]
        return np.array(results, self.output_type).reshape(len(x), self.outputs)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], in batches where the graph allows them, so the last bits may differ from `replay`."""
        if len(x) < 2 or not self._takes_batches:
            return self.replay(x)
        return np.concatenate([self._batch(x[i : i + 256]) for i in range(0, len(x), 256)])

    def _batch(self, x: np.ndarray) -> np.ndarray:
        rows = x.astype(self.input_type).reshape(len(x), *self.input_shape[1:])
        return self._run(rows).reshape(len(x), self.outputs)

    @cached_property
    def _takes_batches(self) -> bool:
        if not self._has_open_batch:
            return False
        x = np.random.default_rng(0).uniform(-1, 1, (3, self.inputs))
        try:
            return np.allclose(self._batch(x), self.replay(x), rtol=1e-3, atol=1e-6)
        except Exception:  # a Reshape that hard-codes the batch size
            return False


def _only_input(graph: onnx.GraphProto, label: str) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in weights]
    for kind, ports in (("input", inputs), ("output", list(graph.output))):
        if len(ports) != 1:
            names = ", ".join(repr(port.name) for port in ports) or "none"
            raise InputError(f"{label}: the model has {len(ports)} {kind}s ({names}); export it with a single {kind}")
    return inputs[0]


def _element_type(port: onnx.ValueInfoProto, label: str) -> np.dtype:
    kind = port.type.tensor_type.elem_type
    if kind not in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        raise InputError(f"{label}: {port.name!r} is not a tensor of float16, float32 or float64")
    return onnx.helper.tensor_dtype_to_np_dtype(kind)
