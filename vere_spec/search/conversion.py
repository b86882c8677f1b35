"""A graph beyond our operators as a torch module, by way of onnx2torch. Importing this needs the `lirpa` extra."""

from __future__ import annotations

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch
from torch import Tensor, nn

from vere_spec.network.model import Model
from vere_spec.network.runtime import Runtime
from vere_spec.operators import Unsupported

OPSETS = (13, 17)
"""The oldest and the newest opset that onnx2torch reads well."""
_RESHAPES = ("OnnxReshape", "OnnxFlatten", "OnnxSqueezeStaticAxes", "OnnxSqueezeDynamicAxes")


@contextmanager
def contained(library: str, threads: int) -> Iterator[None]:
    """Silence a library, undo the global settings that it makes, and turn its failures into `Unsupported`."""
    before = torch.get_default_dtype(), torch.get_num_threads(), sys.getrecursionlimit(), logging.root.manager.disable
    handler = logging.NullHandler()  # with a handler in place, auto_LiRPA's `basicConfig` does nothing
    logging.root.addHandler(handler)
    logging.disable()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(threads)
    sys.setrecursionlimit(max(before[2], 10_000))
    try:
        with warnings.catch_warnings(record=True), redirect_stdout(io.StringIO()), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            yield
    except (Unsupported, TimeoutError):
        raise
    except Exception as error:  # both libraries fail with assertions and whatever torch raises
        raise Unsupported(f"{library} fails ({type(error).__name__}: {' '.join(str(error).split())[:160]})") from error
    finally:
        torch.set_default_dtype(before[0])
        torch.set_num_threads(before[1])
        sys.setrecursionlimit(before[2])
        logging.disable(before[3])
        logging.root.removeHandler(handler)


def tolerance(y: np.ndarray) -> np.ndarray:
    """[points, 1]: how far onnxruntime's outputs `y` may be from the real-valued ones before we suspect a fault."""
    size = np.abs(np.nan_to_num(y, posinf=0, neginf=0)).max(axis=1, keepdims=True).astype(float)
    return min(0.02, 1000 * float(np.finfo(np.float32 if y.dtype == float else y.dtype).eps)) * (size + size.max())


def agrees(forward: Callable[[Tensor], Tensor], runtime: Runtime, x: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether `forward`, given the points `x` as one tensor of that shape, computes what onnxruntime does."""
    theirs = runtime.replay(x)
    ours = forward(torch.from_numpy(x).reshape(shape)).numpy(force=True).reshape(theirs.shape)
    with np.errstate(invalid="ignore"):
        return bool(((np.abs(ours - theirs) <= tolerance(theirs)) | ~np.isfinite(theirs)).all())


class Conversion:
    """A float64 module that agrees with onnxruntime at the points `x` [points, inputs]. Raises `Unsupported`."""

    def __init__(self, model: Model, x: np.ndarray, threads: int) -> None:
        self.runtime, self.threads = model.runtime, threads
        self.points = x = x.astype(model.runtime.input_type).astype(float)
        shape = model.runtime.input_shape
        self.batch_shape = (-1, *(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape))
        with contained("onnx2torch", threads):
            self.module = _converter()(_readable(model.stored.proto)).double().eval().requires_grad_(False)
            _loosen(self.module, torch.from_numpy(x[0]).reshape(shape))
            if not agrees(self._one_by_one, self.runtime, x, x.shape):
                raise Unsupported("onnx2torch's conversion differs from onnxruntime")
            try:
                self.takes_batches = agrees(self.module, self.runtime, x, self.batch_shape)
            except (RuntimeError, ValueError, IndexError):
                self.takes_batches = False

    def _one_by_one(self, x: Tensor) -> Tensor:
        return torch.stack([self.module(point.reshape(self.runtime.input_shape)).flatten() for point in x])

    def gradient(self, x: np.ndarray, at_end: np.ndarray) -> np.ndarray:
        """[points, inputs], given the gradient at the outputs. Zero where torch has none to give."""
        try:
            with contained("torch", self.threads), torch.enable_grad():
                points = torch.tensor(x, requires_grad=True)
                y = self.module(points.reshape(self.batch_shape)) if self.takes_batches else self._one_by_one(points)
                return torch.autograd.grad(y.reshape(at_end.shape), points, torch.tensor(at_end))[0].numpy()
        except Unsupported:
            return np.zeros_like(x)


@cache
def _converter() -> Callable[[onnx.ModelProto], nn.Module]:
    """onnx2torch, taught the Gelu that torch's exporters write."""
    from onnx2torch import convert
    from onnx2torch.node_converters.registry import add_converter
    from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node

    @add_converter("Gelu", OPSETS[1])
    def gelu(node: Any, graph: Any) -> Any:
        module = nn.GELU(node.attributes.get("approximate", "none"))
        return OperationConverterResult(module, onnx_mapping_from_node(node))

    return convert


def _readable(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in the forms that onnx2torch knows, as far as ONNX's own tools can bring it there."""
    proto = onnx.inliner.inline_local_functions(proto)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "allowzero":  # torch's exporter sets it everywhere; it matters only to empty tensors
                attribute.i = 0
    opset = next(entry for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    if opset.version < OPSETS[0]:
        return onnx.version_converter.convert_version(proto, OPSETS[0])
    if opset.version > OPSETS[1]:
        _axes_as_attributes(proto.graph)
        opset.version = OPSETS[1]  # later opsets mostly add types; the comparison with onnxruntime catches the rest
    return proto


def _axes_as_attributes(graph: onnx.GraphProto) -> None:
    """Reductions took their axes as an attribute before opset 18."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.input) > 1:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(onnx.helper.make_attribute("axes", axes.ravel().tolist()))


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _softmax(axis: int, logarithm: bool, x: Tensor) -> Tensor:
    shifted = x - x.mean(axis, keepdim=True)
    total = shifted.exp().sum(axis, keepdim=True)
    return shifted - total.log() if logarithm else shifted.exp() / total


def _plainer(child: nn.Module, first: Tensor, result: Tensor) -> Callable[..., Tensor] | None:
    """The same function in a form that takes batches, stays in float64, and that auto_LiRPA bounds correctly."""
    kind, shape = type(child).__name__, tuple(result.shape)
    if kind in _RESHAPES and shape[:1] == (1,):
        return lambda x, *_: x.reshape(-1, *shape[1:])
    if kind == "OnnxCast":
        return (lambda x: x) if first.is_floating_point() else Tensor.double
    if kind == "OnnxMinMax":
        extreme = torch.maximum if child._operator is torch.amax else torch.minimum
        return lambda *parts: reduce(extreme, parts)
    if isinstance(child, nn.Softmax | nn.LogSoftmax) and child.dim is not None:
        return partial(_softmax, child.dim % len(shape), isinstance(child, nn.LogSoftmax))
    return None


def _loosen(module: nn.Module, x: Tensor) -> None:
    """Run the module once, to see each step's shape and type, and replace the steps that have a plainer form."""
    names = {child: name for name, child in module.named_children()}

    def replace(child: nn.Module, arguments: tuple[Tensor, ...], result: Any) -> Tensor | None:
        is_real = arguments and isinstance(result, Tensor) and result.is_floating_point()
        if function := is_real and _plainer(child, arguments[0], result):
            module.add_module(names[child], _Function(function))
            return function(*arguments)
        return None

    hooks = [child.register_forward_hook(replace) for child in names]
    module(x)
    for hook in hooks:
        hook.remove()
