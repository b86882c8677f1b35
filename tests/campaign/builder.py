"""Building an ONNX graph node by node, with random constants."""

import contextlib
import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vere_spec.network.model import Model
from vere_spec.network.runtime import open_session
from vere_spec.network.storage import Stored

TYPES = (np.float16, np.float32, np.float64)


class Refused(Exception):
    """onnxruntime does not run this form, in this opset or type."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple

    @property
    def size(self):
        return math.prod(self.shape)


class Graph:
    """A graph under construction. Shapes come from onnxruntime, so none is worked out the way the importer does it."""

    def __init__(self, rng, shape, dtype=np.float32, opset=17, decades=0):
        """Each constant is scaled by up to `decades` powers of ten, either way."""
        self.rng, self.dtype, self.opset, self.decades = rng, np.dtype(dtype), opset, decades
        self.nodes, self.tensors, self.input = [], [], Tensor("x", tuple(shape))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def integers(self, low, high, count):
        """With both ends included."""
        return self.rng.integers(low, high + 1, count).tolist()

    def constant(self, values, dtype=None):
        self.tensors.append(numpy_helper.from_array(np.array(values, dtype or self.dtype), f"c{len(self.tensors)}"))
        return Tensor(self.tensors[-1].name, np.shape(values))

    def index(self, values):
        return self.constant(values, np.int64)

    def values(self, *shape):
        scale = 10.0 ** self.rng.uniform(-self.decades, self.decades, self.pick((), shape))
        return self.rng.standard_normal(shape) * scale

    def weights(self, *shape):
        return self.constant(self.values(*shape))

    def like(self, x):
        """A shape that broadcasts to that of `x`."""
        return self.pick((), x.shape, x.shape[-1:], tuple(self.pick(1, n) for n in x.shape))

    def node(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes))
        try:
            session = open_session(self.proto(*names).SerializeToString(), optimise=False)
            found = session.run(None, {"x": np.zeros(self.input.shape, self.dtype)})
        except Exception as error:
            raise Refused(error) from error
        if not all(value.size for value in found):
            raise Refused("an empty result")
        results = [Tensor(name, value.shape) for name, value in zip(names, found, strict=True)]
        return results if outputs > 1 else results[0]

    def since(self, opset, kind, x, **settings):
        """A node whose settings were attributes until `opset`, and are inputs from then on."""
        if self.opset < opset:
            return self.node(kind, x, **{name: value for name, value in settings.items() if value is not None})
        stored = (
            v if v is None else self.index(v) if isinstance(v, list) else self.constant(v) for v in settings.values()
        )
        return self.node(kind, x, *stored)

    def reshape(self, x, *shape):
        return x if x.shape == shape else self.node("Reshape", x, self.index(shape))

    def proto(self, *outputs, typed=False):
        element, opsets = helper.np_dtype_to_tensor_dtype(self.dtype), [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        ports = [helper.make_tensor_value_info("x", element, self.input.shape)]
        if version < 4:
            ports += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.tensors]
        ends = [
            helper.make_tensor_value_info(y.name, element, y.shape) if typed else helper.make_empty_tensor_value_info(y)
            for y in outputs
        ]
        graph = helper.make_graph(self.nodes, "random", ports, ends, self.tensors)
        return helper.make_model(graph, ir_version=version, opset_imports=opsets)

    def model(self, output):
        return Model.of(Stored(Path("random.onnx"), self.proto(output, typed=True)))


@functools.cache
def opsets():
    """From 8 to the newest that onnxruntime runs."""
    for newest in range(onnx.defs.onnx_opset_version(), 8, -1):
        graph = Graph(None, (1,), opset=newest)
        with contextlib.suppress(Refused, ValueError):
            graph.node("Relu", graph.input)
            return range(8, newest + 1)
    raise AssertionError("onnxruntime runs nothing")
