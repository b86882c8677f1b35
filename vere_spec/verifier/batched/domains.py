"""Subproblems of a search, in batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.ascent import Duals
from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import Span


class Domains(NamedTuple):
    """Each is one clause over a part of the region. Its bounds hold at the points there that meet the clause."""

    lower: Tensor
    """[domains, 1, inputs + neurons]: the box, then the input of every activation."""
    upper: Tensor
    neurons: Tensor
    """[domains, 1, neurons]: duals to start from."""
    weights: Tensor
    """[domains, 1, constraints]: likewise."""
    allowed: Tensor
    """[domains, 1, constraints]: one for each constraint of the clause."""
    share: Tensor
    """[domains]: how much of the whole problem each stands for."""

    @classmethod
    def joined(cls, parts: Sequence[Domains]) -> Domains:
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.share)

    @property
    def duals(self) -> Duals:
        return Duals(self.neurons, self.weights)

    def take(self, index: Tensor | slice) -> Domains:
        return Domains(*(part[index] for part in self))

    def spans(self, circuit: Circuit) -> dict[int, Span]:
        steps = [0, *circuit.activations]
        sizes = [circuit.steps[i].size for i in steps]
        return dict(zip(steps, zip(self.lower.split(sizes, -1), self.upper.split(sizes, -1), strict=True), strict=True))

    def relaxed(self, circuit: Circuit, errors: dict[int, Tensor]) -> Relaxed:
        spans = self.spans(circuit)
        relaxations = {i: activation.relax(*spans[i]) for i, activation in circuit.activations.items()}
        return Relaxed(circuit, *spans[0], relaxations, errors)

    def halves(self, index: Tensor, cut: Tensor) -> Domains:
        """Each domain with entry `index` at most `cut`, then each with it at least `cut`. Both are [domains]."""
        both, rows = Domains.joined([self, self]), torch.arange(self.size, device=index.device)
        both.upper[rows, 0, index] = cut
        both.lower[rows + self.size, 0, index] = cut
        return both._replace(share=both.share / 2)


def flat_bounds(relaxed: Relaxed) -> Span:
    lower, upper = zip(*relaxed.spans.values(), strict=True)
    return torch.cat(lower, -1), torch.cat(upper, -1)


class Stack:
    """Depth first, so that memory grows with the depth of the search and not with its width."""

    def __init__(self) -> None:
        self._parts: list[Domains] = []

    def __len__(self) -> int:
        return sum(part.size for part in self._parts)

    def push(self, domains: Domains) -> None:
        if domains.size:
            self._parts.append(domains)

    def pop(self, count: int) -> Domains:
        taken: list[Domains] = []
        while self._parts and count:
            top = self._parts.pop()
            if top.size > count:
                self.push(Domains(*(part.clone() for part in top.take(slice(-count)))))
            taken.append(top.take(slice(-count, None)))
            count -= taken[-1].size
        return Domains.joined(taken)
