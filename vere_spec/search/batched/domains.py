"""Subproblems of a search, in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.linear import Span

if TYPE_CHECKING:
    from vere_spec.bounds.batched.record import SearchRecorder

STACK_BYTES = 2**29
"""How many bytes a stack may hold before its batches shrink."""


class Domains(NamedTuple):
    """Each is one clause over a part of the region."""

    clause: Tensor
    """[domains]"""
    share: Tensor
    """[domains]: how much of the whole problem each stands for."""
    bound: Tensor
    """[domains]: the parent's estimate of how far the clause is from holding."""
    pace: Tensor
    """[domains]: the length of Adam's steps, as a share of the usual one."""
    lower: Tensor
    """[domains, 1, size]: bounds on the input of every activation, laid end to end after the box if that is split."""
    upper: Tensor
    neurons: Tensor
    """[domains, 1, neurons]: duals to start from."""
    weights: Tensor
    """[domains, 1, members]: likewise, for the clause's constraints."""
    split: Tensor
    """[domains]: twice the index that was split last, plus one for the upper half. -1 before any split."""
    forecast: Tensor
    """[domains]: how much that split was expected to add to the bound, or zero."""
    node: Tensor
    """[domains]: its name in the record for a certificate."""

    @classmethod
    def joined(cls, parts: Sequence[Domains]) -> Domains:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.share)

    def take(self, index: Tensor | slice) -> Domains:
        return Domains(*(part[index] for part in self))

    def spans(self, circuit: Circuit, steps: Sequence[int]) -> dict[int, Span]:
        sizes = [circuit.neurons(i) for i in steps]
        parts = zip(self.lower.split(sizes, -1), self.upper.split(sizes, -1), strict=True)
        return dict(zip(steps, parts, strict=True)) if steps else {}

    def halves(self, index: Tensor, cut: Tensor, record: SearchRecorder | None = None) -> Domains:
        """Each domain twice: with entry `index` at most `cut`, and at least `cut`. Both are [domains]."""
        rows = torch.arange(self.size, device=index.device)
        both = self.take(rows.repeat_interleave(2))
        both.upper[2 * rows, 0, index] = cut
        both.lower[2 * rows + 1, 0, index] = cut
        if record:
            both.node[:] = record.split(self.node, index - self.lower.shape[-1] + self.neurons.shape[-1], cut).ravel()
        split = torch.column_stack([2 * index, 2 * index + 1]).ravel()
        return both._replace(share=both.share / 2, split=split, forecast=torch.zeros_like(both.forecast))


def end_to_end(spans: Mapping[int, Span], steps: Sequence[int]) -> Span:
    lower, upper = (torch.cat([spans[0][0][..., :0], *(spans[i][end] for i in steps)], -1) for end in (0, 1))
    return lower, upper


class Stack:
    """Depth first, so that memory grows with the depth of the search and not with its width.

    It stores only the bounds that `changing` flags, and their duals. The rest stay as they are in all `roots`.
    Domains that hold only those are *packed*.
    """

    def __init__(self, roots: Domains, changing: Tensor) -> None:
        self._root, self._bounds = roots.take(slice(1)), changing.nonzero()[:, 0]
        self._neurons = changing[len(changing) - roots.neurons.shape[-1] :].nonzero()[:, 0]
        packed = self._packed(self._root)
        self._each = sum(tensor.nbytes for tensor in packed)
        shared = {name: getattr(packed, name).expand(roots.size, -1, -1) for name in ("lower", "upper", "neurons")}
        self._parts = [roots._replace(**shared)]

    def __len__(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def share(self) -> float:
        return sum(float(part.share.sum()) for part in self._parts)

    @property
    def worst(self) -> float:
        return min((float(part.bound.min()) for part in self._parts if part.size), default=0.0)

    @property
    def clauses(self) -> Tensor:
        return torch.cat([part.clause for part in self._parts]).unique()

    def _packed(self, domains: Domains) -> Domains:
        lower, upper = domains.lower[..., self._bounds], domains.upper[..., self._bounds]
        return domains._replace(lower=lower, upper=upper, neurons=domains.neurons[..., self._neurons])

    def push(self, domains: Domains) -> None:
        self.push_packed(self._packed(domains))

    def push_packed(self, domains: Domains) -> None:
        self._parts.append(domains)

    def drain(self, count: int) -> Iterator[Domains]:
        while self._parts:
            yield self.pop(count)

    def replace_with(self, parts: Iterable[Domains]) -> None:
        """`parts` run from the top of the stack to its bottom."""
        self._parts = [self._packed(part) for part in parts if part.size][::-1]

    def sort(self) -> None:
        """Bring the worst domains to the top, if memory allows. Plain depth-first search finds violations late."""
        if len(self) * self._each < STACK_BYTES / 4:
            domains = Domains.joined(self._parts)
            self._parts = [domains.take(domains.bound.argsort(descending=True, stable=True))]

    def pop(self, count: int) -> Domains:
        return self.unpacked(self.pop_packed(count))

    def pop_packed(self, count: int) -> Domains:
        """At most `count` domains: fewer once the stack is large, since it grows by as many as are taken."""
        count = max(1, count >> (2 * len(self) * self._each // STACK_BYTES))
        taken: list[Domains] = []
        while self._parts and count:
            top = self._parts.pop()
            if top.size > count:
                rest = top.take(slice(-count))
                self._parts.append(Domains(*map(Tensor.clone, rest)) if rest.size <= 2 * count else rest)
            taken.append(top.take(slice(-count, None)))
            count -= taken[-1].size
        return Domains.joined(taken)

    def unpacked(self, domains: Domains) -> Domains:
        root = self._root

        def filled(base: Tensor, index: Tensor, part: Tensor) -> Tensor:
            return base.repeat(domains.size, 1, 1).index_copy_(2, index, part)

        return domains._replace(
            lower=filled(root.lower, self._bounds, domains.lower),
            upper=filled(root.upper, self._bounds, domains.upper),
            neurons=filled(root.neurons, self._neurons, domains.neurons),
        )
