"""Running a model in onnxruntime, which confirms witnesses and our reading of the graph."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from vere_spec.errors import InputError
from vere_spec.network.ports import Port, end_to_end, flat_type, input_ports, map_keys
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
    """A model as a function from rows of flat inputs to rows of flat outputs. Open dimensions are taken as 1.

    The outputs are the floating-point tensors and maps. Those of integers or strings are `labels`.
    """

    def __init__(
        self, model: onnx.ModelProto, label: str, shape: tuple[int, ...] | None = None, content: bytes | None = None
    ) -> None:
        """`content` is `model` serialised, if that is at hand."""
        self.input_ports = ports = input_ports(model.graph, label, shape)
        for node in model.graph.node:
            if node.op_type in _VARIADIC and not all(node.input):  # onnxruntime would crash the process
                raise InputError(f"{label}: a {node.op_type} node has an input with no name; the file is damaged")
        self.input_shape, self.input_type = ports[0].shape, flat_type(ports)
        """The shape is that of the first input."""
        self.working_type = np.promote_types(self.input_type, np.float32)
        self.inputs = sum(port.size for port in ports)
        if self.inputs > 2**26:
            raise InputError(f"{label}: the input has {self.inputs:,} entries; the limit is {2**26:,}")
        check_tensor_sizes(model, ports, label)
        self.integer_inputs = np.concatenate([np.zeros(0, int), *(port.indices for port in ports if port.is_integer)])
        firsts = {value.name: value.type.tensor_type.shape.dim[:1] for value in model.graph.input}
        self._has_open_batch = all(port.shape[:1] == (1,) and firsts[port.name][0].dim_value < 1 for port in ports)
        self._keys = {value.name: map_keys(model.graph, value.name) for value in model.graph.output}
        try:
            self._session = open_session(content or model.SerializeToString())
            found = self._at_zero(model)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise InputError(f"{label}: onnxruntime cannot run this model: {' '.join(str(error).split())}") from error
        self.labels = tuple(name for name, value in found.items() if value.dtype.kind != "f")
        floats = {name: value for name, value in found.items() if name not in self.labels}
        if not floats:
            raise InputError(f"{label}: the model has no floating-point output. Export its scores too.")
        self._complete: Runtime | None = None
        self._give([Port(name, value.shape, kind=value.dtype) for name, value in floats.items()])

    def _at_zero(self, model: onnx.ModelProto) -> dict[str, np.ndarray]:
        """Every output. An encoder may refuse the category zero, so a copy whose encoders refuse none stands in."""
        session, names = self._session, list(self._keys)
        if any(node.op_type == "OneHotEncoder" for node in model.graph.node):
            lenient = copy.deepcopy(model)
            for attribute in (part for node in lenient.graph.node for part in node.attribute if part.name == "zeros"):
                attribute.i = 1
            session = open_session(lenient.SerializeToString())
        return dict(
            zip(names, map(self._tensor, names, session.run(names, self.feed(np.zeros(self.inputs)))), strict=True)
        )

    def _give(self, ports: Sequence[Port]) -> None:
        self.output_ports, self.output_names = end_to_end(ports), [port.name for port in ports]
        self.output_type, self.outputs = flat_type(ports), sum(port.size for port in ports)
        vars(self).pop("_takes_batches", None)

    @property
    def complete(self) -> Runtime:
        """The runtime with every output, of which this one may give `only` some."""
        return self._complete or self

    def only(self, names: Sequence[str]) -> Runtime:
        """The same session, with just these outputs."""
        part = copy.copy(self.complete)
        part._complete = self.complete
        part._give([port for port in self.complete.output_ports if port.name in names])
        return part

    def names_like(self, other: Runtime) -> list[str]:
        """This file's names for the outputs that `other` gives, of a file with the same outputs in the same order."""
        pairs = zip(self.complete.output_names, other.complete.output_names, strict=True)
        return [name for name, theirs in pairs if theirs in other.output_names]

    @property
    def is_plain(self) -> bool:
        """Whether the file has just one input and one output, both floating-point tensors."""
        return len(self.input_ports) == len(self._keys) == 1 and not (
            len(self.integer_inputs) or any(self._keys.values())
        )

    def feed(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The tensors for one point [inputs], or for a batch [points, inputs]."""
        tensors = {}
        for port in self.input_ports:
            part = x[..., port.start : port.start + port.size]
            shape = port.shape if x.ndim == 1 else (len(x), *port.shape[1:])
            tensors[port.name] = (np.rint(part) if port.is_integer else part).astype(port.kind).reshape(shape)
        return tensors

    def _tensor(self, name: str, value: Any) -> np.ndarray:
        if keys := self._keys[name]:
            return np.array([[row[key] for key in keys] for row in value], np.float32)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"the output {name!r} is neither a tensor nor a ZipMap")
        return value

    def _run(self, x: np.ndarray) -> np.ndarray:
        tensors = map(self._tensor, self.output_names, self._session.run(self.output_names, self.feed(x)))
        return np.concatenate([tensor.reshape(*x.shape[:-1], -1) for tensor in tensors], axis=-1)

    def replay(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], one run for each point: exactly what a user of the file would get.

        NaN where the run fails, as at an index beyond a table.
        """
        y = np.full((len(x), self.outputs), np.nan, self.output_type)
        for i, point in enumerate(x.reshape(len(x), self.inputs)):
            with suppress(Exception):  # onnxruntime's errors share no narrower base class
                y[i] = self._run(point)
        return y

    def label(self, name: str, point: np.ndarray) -> tuple[int | str, ...]:
        """The entries of one of `labels`; none where the run fails."""
        with suppress(Exception):
            return tuple(self._session.run([name], self.feed(point))[0].ravel().tolist())
        return ()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], in batches where the graph allows them, so the last bits may differ from `replay`."""
        if len(x) > 1 and self._takes_batches:
            with suppress(Exception):
                return np.concatenate([self._run(x[i : i + 256]) for i in range(0, len(x), 256)])
        return self.replay(x)

    @cached_property
    def _takes_batches(self) -> bool:
        if not self._has_open_batch:
            return False
        x = np.random.default_rng(0).uniform(-1, 1, (3, self.inputs))
        x[:, self.integer_inputs] = x[:, self.integer_inputs] > 0
        try:
            return np.allclose(self._run(x), self.replay(x), rtol=1e-3, atol=1e-6)
        except Exception:  # a Reshape that hard-codes the batch size
            return False
