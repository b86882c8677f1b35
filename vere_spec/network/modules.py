"""A torch module with its export, and the way from changed weights of the graph back to a module."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.storage import Stored
from vere_spec.network.tracing import copied, run, traced, unwrapped

Arguments = Sequence[np.ndarray]
"""One array for each argument of `forward`."""


@dataclass(frozen=True, eq=False)
class Export:
    module: nn.Module
    """Our own copy, in evaluation mode. It is never run: each run is of a further copy."""
    example: tuple[Tensor, ...]
    proto: onnx.ModelProto

    @classmethod
    def of(cls, module: nn.Module, examples: Sequence[Arguments]) -> Export:
        """With the first of the examples that the module runs on."""
        with _blaming(module, "cannot be copied"):
            module = copied(module)
        example, outputs = _first_that_runs(module, examples)
        if not any(y.is_floating_point() for y in outputs):
            raise InputError(f"{_label(module)}: returns no floating-point tensor, nor a tuple, list or dict with one.")
        with _blaming(module, "cannot be exported to ONNX"):
            return cls(module, example, traced(module, example, len(outputs)))

    @property
    def stored(self) -> Stored:
        return Stored(_label(self.module), self.proto, export=self)

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """By their names in the graph."""
        return dict(unwrapped(self.module).named_parameters())

    @cached_property
    def homes(self) -> dict[str, tuple[str, ...]]:
        """For each tensor of the graph that can be put back, its parameter, or `weight_norm`'s direction and length."""
        makers = {node.output[0]: node for node in self.proto.graph.node}
        found: dict[str, tuple[str, ...]] = {name: (name,) for name in self.parameters}
        for name, product in makers.items():
            if product.op_type == "Mul" and (unit := makers.get(product.input[0])) and unit.op_type == "Div":
                norm = makers.get(unit.input[1])
                if norm and norm.op_type == "ReduceL2" and norm.input[0] == unit.input[0]:
                    found[name] = unit.input[0], product.input[1]
        return {name: home for name, home in found.items() if self.parameters.keys() >= set(home)}

    @cached_property
    def changeable(self) -> frozenset[str]:
        """The tensors that are not frozen. To freeze all, as for inference, is no choice among them."""
        free = {name for name, value in self.parameters.items() if value.requires_grad} or set(self.parameters)
        return frozenset(name for name, home in self.homes.items() if free.issuperset(home))

    def left_alone(self, network: Network) -> list[str]:
        """The weight matrices that no repair of `network`, which was read from this export, changes."""
        slots = (network.weighted(node).weight_slot for node in network.layers)
        reached = {name for slot in slots if slot for name in self.homes[slot.tensor]}
        return [name for name, value in self.parameters.items() if value.ndim > 1 and name not in reached]

    def with_tensors(self, tensors: Mapping[str, np.ndarray]) -> Export:
        """The export of a copy of the module that has these values for tensors of the graph."""
        module = copied(self.module)
        parameters = dict(unwrapped(module).named_parameters())
        with torch.no_grad():
            for name, values in tensors.items():
                first, *lengths = (parameters[key] for key in self.homes[name])
                new = torch.tensor(values).to(first)
                for length in lengths:
                    axes = [i for i in range(new.ndim) if length.numel() == 1 or length.shape[i] == 1]
                    norms = torch.linalg.vector_norm(new, dim=axes, keepdim=True)
                    length.copy_(norms.reshape(length.shape))
                    new = torch.where(norms > 0, new, first)
                first.copy_(new)
        return self.of_copy(module)

    def of_copy(self, module: nn.Module) -> Export:
        return replace(self, module=module, proto=traced(module, self.example, len(self.proto.graph.output)))

    def trial(self) -> tuple[np.ndarray, np.ndarray]:
        """A few flat inputs, and the floating-point outputs that torch gives for them.

        They lie between the example and the unit cube, so that no index is higher than the example's.
        """
        rng = np.random.default_rng(0)

        def moved(x: Tensor) -> Tensor:
            return torch.lerp(x.double(), *torch.tensor(rng.random((2, *x.shape)))).to(x.dtype)

        points = [self.example, *([moved(x) for x in self.example] for _ in range(3))]
        with _blaming(self.module, "fails when it is called again"):
            try:
                results = run(self.module, points)
            except AssertionError:  # its own check of its inputs
                results = run(self.module, points := [self.example] * 2)
        outputs = [[y for y in result if y.is_floating_point()] for result in results]
        x, y = (np.array([torch.cat([t.double().ravel() for t in row]) for row in rows]) for rows in (points, outputs))
        return x, y

    def state_file(self) -> bytes:
        """The `state_dict`, as `torch.save` writes it."""
        torch.save(self.module.state_dict(), file := io.BytesIO())
        return file.getvalue()


def _label(module: nn.Module) -> Path:
    inner = unwrapped(module)
    return Path(f"<{getattr(inner, 'original_name', type(inner).__name__)}>")


def _first_that_runs(module: nn.Module, examples: Sequence[Arguments]) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """The example as tensors, its floats in the module's own type, and the outputs."""
    types = (tensor.dtype for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point())
    if (own := next(types, torch.get_default_dtype())) not in (torch.float16, torch.float32, torch.float64):
        raise InputError(f"{_label(module)}: computes in {own}, which no proof covers. Pass `module.float()`.")
    failures = []
    for arrays in examples:
        with torch.inference_mode(False):
            example = tuple(torch.tensor(x, dtype=own if x.dtype.kind == "f" else None) for x in arrays)
        try:
            return example, run(module, [example])[0]
        except InputError:
            raise
        except Exception as error:  # the user's own code
            failures.append(f"{' and '.join(str(list(x.shape)) for x in arrays)}: {_cause(error)}")
    raise InputError(
        f"{_label(module)}: does not run on an input of shape {failures[0]}. "
        "Pass example=, with a tensor that it takes or a tuple of its arguments."
    )


@contextmanager
def _blaming(module: nn.Module, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's own code and the exporter may raise anything
        raise InputError(f"{_label(module)}: {what}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    """The first sentence. TorchScript puts its traceback in front, and the exporter the whole graph behind."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0].partition(". ")[0].rstrip(". ")
