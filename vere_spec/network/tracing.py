"""A torch module as an ONNX graph whose initializers are the entries of its `state_dict`.

This is torch's TorchScript exporter, which takes milliseconds and needs no other package. It records one run, so a
module whose Python code reads the values that it computes is refused.
"""

from __future__ import annotations

import copy
import inspect
import io
import sys
import threading
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from vere_spec.errors import InputError

_READING_VALUES = {
    *("__int__", "__index__", "__float__", "__complex__", "__contains__", "__array__", "__dlpack__"),
    *("item", "tolist", "numpy", "data", "equal", "allclose", "is_nonzero", "tensor"),
}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "arange"}
_ONE_AT_A_TIME = threading.RLock()
"""The exporter keeps its state in globals."""


def copied(module: nn.Module) -> nn.Module:
    """A deep copy in evaluation mode, also of one that holds computed tensors, as `weight_norm` and `prune` leave."""
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        result = copy.deepcopy(module, {id(tensor): tensor.clone() for tensor in _held(module) if not tensor.is_leaf})
        for new, old in zip(result.parameters(), module.parameters(), strict=True):
            new.requires_grad_(old.requires_grad)  # a TorchScript module's copy forgets it
    return result.eval()


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(inner) if (inner := module._modules.get("_orig_mod") if _is_eager(module) else None) else module


def run(module: nn.Module, points: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """The output tensors for each tuple of arguments. Raises `InputError` if a trace would not stand for the module."""
    with _exporting():
        plain, outputs = _plain(module), []
        watch = _Watch(plain)
        for arguments in points:
            arguments = [argument.clone() for argument in arguments]
            with watch:
                result = plain(*arguments)
            watch.views.check(_tensors(result))
            outputs.append([tensor.detach() for tensor in _tensors(result)])
    return outputs


def traced(module: nn.Module, example: Sequence[Tensor], outputs: int) -> onnx.ModelProto:
    """Constant folding and the merging of equal tensors are off: both lose the weights' names."""
    inputs, file = _argument_names(module, len(example)), io.BytesIO()
    with _exporting():
        torch.onnx.export(
            _plain(module),
            tuple(argument.clone() for argument in example),
            file,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=_numbered("output", outputs),
            dynamo=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    proto = onnx.load_from_string(file.getvalue())
    del proto.graph.input[:]  # it lists the weights too, and lacks the arguments that are not used
    for name, argument in zip(inputs, example, strict=True):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(str(argument.dtype).removeprefix("torch.")))
        proto.graph.input.append(helper.make_tensor_value_info(name, kind, list(argument.shape)))
    return proto


def _is_eager(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _plain(module: nn.Module) -> nn.Module:
    """A copy to run once: on the CPU, with nothing compiled, and with no default argument to be taken for an input.

    Parametrisations other than `weight_norm` become constants. The exporter lacks operators for most of them.
    """
    plain = unwrapped(copied(module)).cpu()
    for part in plain.modules():
        if (inner := unwrapped(part)) is not part:
            vars(part)["forward"] = inner.__call__
        elif isinstance(part, ParametrizationList) and any(type(step).__name__ != "_WeightNorm" for step in part):
            vars(part)["forward"] = lambda value=part().detach(): value  # noqa: B008
    if _is_eager(plain):
        forward = plain.forward
        vars(plain)["forward"] = lambda *arguments: forward(*arguments)
    return plain


@contextmanager
def _exporting() -> Iterator[None]:
    """No warnings, no dump of the graph after a failure, and none of the caller's or torch's shortcuts."""
    with (
        _ONE_AT_A_TIME,
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True),
        patch.object(torch.backends.mha, "_is_fastpath_enabled", False, create=True),
        patch.object(torch.distributions.Distribution, "_validate_args", False),
        patch.object(torch._C, "_is_tracing", _for_torch_alone(torch._C._is_tracing, 2)),
        patch.object(torch.onnx, "is_in_onnx_export", _for_torch_alone(torch.onnx.is_in_onnx_export, 1)),
    ):
        yield


def _for_torch_alone(question: Callable[[], bool], depth: int) -> Callable[[], bool]:
    """Other code that asks, `depth` calls up, is told that this is a plain run. It then takes a plain run's path."""
    return lambda: sys._getframe(depth).f_globals.get("__name__", "").startswith("torch.") and question()


def _argument_names(module: nn.Module, count: int) -> list[str]:
    inner = unwrapped(module)
    parameters = inspect.signature(inner.forward).parameters.values() if _is_eager(inner) else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:count]
    is_usable = len(names) == count and not any(name.startswith("output") or hasattr(inner, name) for name in names)
    return names if is_usable else _numbered("input", count)


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{i}" for i in range(count)]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _held(module: nn.Module) -> Iterator[Tensor]:
    return _tensors([list(vars(part).values()) for part in module.modules()])


class _Watch(TorchFunctionMode):
    """Follows the runs of `module`, and hands Python no value but those made from the module's own tensors.

    The tracer's own warnings cannot tell another value from a tensor's size, which is the same in every run.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.constants = {_storage(tensor): tensor for tensor in _held(module)}
        """Each tensor is kept, so that its memory is not used again."""
        self.own, self.views = set(map(id, module.parameters())), _Views()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = list(_tensors([args, kwargs]))
        if any(isinstance(tensor, nn.Parameter) and id(tensor) not in self.own for tensor in read):
            raise _refusal("reads a parameter that is not registered, as through a plain list or a closure")
        name = getattr(func, "__self__", func).__name__ if func.__name__ == "__get__" else func.__name__
        call = partial(self.views.following, name, read, args, partial(func, *args, **kwargs or {}))
        if not self._varying(read):
            result = call()
            self.constants.update((_storage(tensor), tensor) for tensor in _tensors(result))
            return result
        if self._leaves_the_trace(name, args):
            raise _refusal(f"lets Python see a value or a size that depends on the input ({name})")
        result = call()
        for written in _tensors(args[0] if name == "__setitem__" else result):
            self.constants.pop(_storage(written), None)
        return result

    def _varying(self, value: Any) -> list[Tensor]:
        return [tensor for tensor in _tensors(value) if _storage(tensor) not in self.constants]

    def _leaves_the_trace(self, name: str, args: Sequence[Any]) -> bool:
        later = self._varying(args[1:])
        match name:
            case "__bool__":  # an assertion changes no output
                return not (_caller().line or "").startswith("assert ")
            case "__getitem__":
                return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in later)
            case "new_tensor" | "repeat_interleave":
                return bool(later)
            case "as_tensor" | "asarray":
                return not (args and isinstance(args[0], Tensor))
            case "where":
                return len(args) == 1
        return name in _READING_VALUES or name in _SIZED_BY_VALUES


class _Views:
    """The exporter takes a write in place to the tensor that is written, but not to others that share its memory."""

    def __init__(self) -> None:
        self._sharing = defaultdict[int, dict[int, Tensor]](dict)
        """The tensors of each storage, by their ids."""
        self._missed = defaultdict[int, dict[int, InputError]](dict)
        """By a tensor's id: the writes to it that went through another."""

    def check(self, tensors: Iterable[Tensor]) -> None:
        for error in (error for tensor in tensors for error in self._missed[id(tensor)].values()):
            raise error

    def following(self, name: str, read: list[Tensor], args: Sequence[Any], call: Callable[[], Any]) -> Any:
        versions, result = {id(tensor): tensor._version for tensor in read}, call()
        made = parts = list(_tensors(args[0] if name == "__setitem__" else result))
        if name == "__setitem__" and _storage(part := args[0][args[1]]) == _storage(args[0]):
            parts = [part]
            if isinstance(args[2], Tensor) and part.is_set_to(args[2]):  # `x[0] += 1` writes its view back
                self._missed[id(args[0])].pop(id(args[2]), None)
        self.check(read if made else ())
        for tensor in (*read, *made):
            self._sharing[_storage(tensor)][id(tensor)] = tensor
        for tensor, part in zip(made, parts, strict=True):
            is_written = versions.get(id(tensor), tensor._version) != tensor._version
            for key, other in self._sharing[_storage(tensor)].items() if is_written else ():
                if other is not tensor and torch.isin(_places(other), _places(part)).any():
                    self._missed[key][id(tensor)] = _refusal("writes in place to what it then reads by another view")
        return result


def _places(tensor: Tensor) -> Tensor:
    """Of its entries in its storage."""
    every = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return every.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _storage(tensor: Tensor) -> int:
    """Views share it."""
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def _caller() -> traceback.FrameSummary:
    """The innermost line of the user's code."""
    ours = Path(torch.__file__).parent, Path(__file__)
    frames = reversed(traceback.extract_stack())
    return next(frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, ours)))


def _refusal(what: str) -> InputError:
    frame = _caller()
    return InputError(f"{frame.filename}:{frame.lineno}: {what}, so no exported graph would stand for the module.")
