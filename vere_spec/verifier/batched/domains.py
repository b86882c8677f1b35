"""Subproblems of a search, in batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.linear import Span


class Domains(NamedTuple):
    """Each is one clause over a part of the region."""

    clause: Tensor
    """[domains]"""
    share: Tensor
    """[domains]: how much of the whole problem each stands for."""
    bound: Tensor
    """[domains]: the parent's estimate of how far the clause is from holding."""
    lower: Tensor
    """[domains, 1, size]: bounds on the input of every activation, laid end to end after the box if that is split."""
    upper: Tensor
    neurons: Tensor
    """[domains, 1, neurons]: duals to start from."""
    weights: Tensor
    """[domains, 1, members]: likewise, for the clause's constraints."""

    @classmethod
    def joined(cls, parts: Sequence[Domains]) -> Domains:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.share)

    def take(self, index: Tensor | slice) -> Domains:
        return Domains(*(part[index] for part in self))

    def spans(self, circuit: Circuit, steps: Sequence[int]) -> dict[int, Span]:
        sizes = [circuit.steps[i].size for i in steps]
        parts = zip(self.lower.split(sizes, -1), self.upper.split(sizes, -1), strict=True)
        return dict(zip(steps, parts, strict=True)) if steps else {}

    def halves(self, index: Tensor, cut: Tensor) -> Domains:
        """Each domain twice: with entry `index` at most `cut`, and at least `cut`. Both are [domains]."""
        rows = torch.arange(self.size, device=index.device)
        both = self.take(rows.repeat_interleave(2))
        both.upper[2 * rows, 0, index] = cut
        both.lower[2 * rows + 1, 0, index] = cut
        return both._replace(share=both.share / 2)


def end_to_end(spans: Mapping[int, Span], steps: Sequence[int]) -> Span:
    lower, upper = (torch.cat([spans[0][0][..., :0], *(spans[i][end] for i in steps)], -1) for end in (0, 1))
    return lower, upper


class Stack:
    """Depth first, so that memory grows with the depth of the search and not with its width."""

    def __init__(self) -> None:
        self.parts: list[Domains] = []

    def push(self, domains: Domains) -> None:
        if domains.size:
            self.parts.append(domains)

    def sort(self) -> None:
        """Bring the worst domains to the top, if memory allows. Depth first alone creeps along the bad set's edge."""
        if self.parts and sum(tensor.nbytes for part in self.parts for tensor in part) < 2**27:
            domains = Domains.joined(self.parts)
            self.parts = [domains.take(domains.bound.argsort(descending=True, stable=True))]

    def pop(self, count: int) -> Domains:
        taken: list[Domains] = []
        while self.parts and count:
            top = self.parts.pop()
            self.push(top.take(slice(-count)))
            taken.append(top.take(slice(-count, None)))
            count -= taken[-1].size
        return Domains.joined(taken)
