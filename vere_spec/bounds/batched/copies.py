"""Neurons that need no CROWN pass of their own. In recurrent and normalising layers, most repeat an earlier one."""

from __future__ import annotations

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.linear import Gather, Linear, Span
from vere_spec.operators import Activation


class Copies:
    """During one propagation: the entries whose interval is already as tight as the bounder can make it."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._tight = circuit, dict[int, Tensor]()

    def loose(self, step: int, wanted: Tensor) -> Tensor:
        return wanted & ~self._tight[step] if step in self._tight else wanted

    def follow(self, step: int) -> None:
        """Through an affine step, if it only moves entries."""
        layer, inputs = self._circuit.linears[step], self._circuit.steps[step].inputs
        known = next((self._tight[i] for i in inputs if i in self._tight), None)
        if known is not None and (isinstance(layer, Gather) or self._is_repeat(step)):
            sizes = zip(inputs, self._circuit.input_sizes(step), strict=True)
            self._tight[step] = layer.apply(*(self._tight.get(i, known.new_zeros(size)) for i, size in sizes))

    def record(self, step: int, bounded: Tensor, span: Span, error: Tensor, spans: list[Span]) -> None:
        """The neurons `bounded` of an activation lie in `span`. So, up to `error`, does the shared step they read."""
        (source,), flags = self._circuit.steps[step].inputs, bounded.any(0)[0]
        if isinstance(self._circuit.activations[step], Activation):
            self._tight[step] = flags
        if self._is_repeat(source) and not self._circuit.recorder:
            (shared,) = self._circuit.steps[source].inputs
            lower, upper = spans[shared]
            spans[shared] = torch.maximum(lower, span[0] - error), torch.minimum(upper, span[1] + error)
            self._tight[shared] = flags

    def _is_repeat(self, step: int) -> bool:
        return type(self._circuit.steps[step].layer) is Linear and len(self._circuit.steps[step].inputs) == 1
