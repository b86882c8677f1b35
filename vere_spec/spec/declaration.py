"""What a VNN-LIB 2.0 file declares, and where each tensor lies among a property's inputs and outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from vere_spec.span import Span

FLOAT_TYPES = {name: np.dtype(name) for name in ("float16", "float32", "float64")}
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ELEMENT_TYPES = ("real", *FLOAT_TYPES, *INTEGER_TYPES)

Monomial = tuple[int, ...]
"""A product of variables, in rising order: `i` for input i, and `~j` for output j."""


@dataclass(frozen=True)
class Tensor(Span):
    name: str
    element_type: str
    shape: tuple[int, ...]
    start: int = 0
    """Its place among all declared inputs, or among all hidden and output tensors."""
    onnx_name: str = ""
    """Of a hidden tensor."""

    def element(self, index: int) -> str:
        """How the file writes the element at this row-major index."""
        indices = [index // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape)]
        return f"{self.name}[{','.join(map(str, indices))}]" if indices else self.name


@dataclass(frozen=True)
class DeclaredNetwork:
    """A `declare-network`."""

    name: str
    inputs: tuple[Tensor, ...]
    hidden: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    equal_to: str = ""
    isomorphic_to: str = ""

    @property
    def computed(self) -> tuple[Tensor, ...]:
        return (*self.hidden, *self.outputs)


@dataclass(frozen=True, eq=False)
class Declaration:
    networks: tuple[DeclaredNetwork, ...]
    sources: np.ndarray
    """[declared inputs]: the property's input that each stands for. Those that are asserted equal share one."""
    monomials: tuple[Monomial, ...]
    """The property's last outputs. With them, a polynomial is a linear term."""

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for network in self.networks for tensor in network.inputs]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for network in self.networks for tensor in (*network.inputs, *network.computed)]

    @property
    def beyond_one_run(self) -> str:
        """What it has besides the inputs and floating-point outputs of one network, if anything."""
        first = self.networks[0]
        found = {
            "several networks": len(self.networks) > 1,
            "hidden tensors": bool(first.hidden),
            "integer outputs": any(tensor.element_type in INTEGER_TYPES for tensor in first.outputs),
            "products of variables": bool(self.monomials),
        }
        return " and ".join(name for name, is_there in found.items() if is_there)

    def in_own_types(self, x: np.ndarray) -> np.ndarray:
        """Inputs [..., inputs] of several floating-point types are held in the finest. This rounds each to its own."""
        if len({tensor.element_type for tensor in self.inputs}) > 1:
            x = x.copy()
            for tensor in (tensor for tensor in self.inputs if tensor.element_type in FLOAT_TYPES):
                index = self.sources[tensor.indices]
                x[..., index] = x[..., index].astype(tensor.element_type)
        return x
