"""The prover for any network: ever dearer bounds on the whole region, then branch and bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.ascent import P, joined, optimised
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Sweep, sweep, tighten
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.spec.region import Region
from vere_spec.verifier.batched.domains import Domains, flat_bounds
from vere_spec.verifier.batched.goal import Goal
from vere_spec.verifier.batched.search import Search, Stop, Work
from vere_spec.verifier.proof import Proof, Referee, Settings

FEW_INPUTS = 20


def prove(network: Network, region: Region, referee: Referee, settings: Settings, budget: Budget) -> Proof:
    work = Work(budget, torch.float64 if network.working_type == np.float64 else torch.float32)
    try:
        with _torch_settings(budget.threads):
            status = _prove(Goal.of(network, region, settings), region, referee, work)
    except Stop as stop:
        return Proof("violated" if stop.witness else "timeout", stop.witness, work.branches, min(1.0, work.share))
    return Proof(status, None, work.branches, 1.0 if status == "proved" else min(1.0, work.share))


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """cuDNN is left out: its TF32, FFT and Winograd convolutions do not round as plain sums do."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        torch.set_num_threads(before)


def _open(swept: Sweep, members: Tensor, work: Work) -> tuple[Tensor, Tensor]:
    relaxed, span, _ = swept
    if (span[0].ravel()[members] <= 0).all(-1).any():
        span = tighten(relaxed, relaxed.circuit.last, span, span[0] <= 0, work.crown)
    best = span[0].ravel()[members].max(-1)
    return members[~(best.values > 0)], best.indices[~(best.values > 0)]


def _prove(goal: Goal, region: Region, referee: Referee, work: Work) -> str:
    members, work.branches = goal.members, 1
    for bounder in (None, work.crown):
        swept = sweep(goal.circuit, {0: goal.box}, bounder)
        if swept.in_range.all():
            members, best = _open(swept, members, work)
            if not len(members):
                return "proved"
    if not swept.in_range.all():
        return "overflow"
    free = torch.from_numpy(region.lower < region.upper).to(members.device)
    splits_inputs = 0 < len(region.free) <= FEW_INPUTS
    root, columns = swept.relaxed, torch.arange(len(free), device=free.device)
    if condensed := condense(root, free, 1.2, work.check):
        root, columns = sweep(condensed[0].circuit, condensed[0].spans, None).relaxed, condensed[1]
    if not splits_inputs and P.get("T", 10):
        swept = sweep(root.circuit, root.spans, optimised(P.get("T", 10), work.dtype, work.check))
        root = swept.relaxed
        members, best = _open(swept, members, work)
        if not len(members):
            return "proved"
        if condensed := condense(root, torch.ones_like(columns, dtype=torch.bool), 1.1, work.check):
            root = sweep(condensed[0].circuit, condensed[0].spans, None).relaxed
    if P.get("V"):
        print(
            [(s.size, s.inputs) for s in root.circuit.steps],
            [int((r.gap > 0).sum()) for r in root.relaxations.values()],
            len(members),
        )

    def suspect(points: Tensor) -> None:
        x = np.tile(region.lower, (len(points), 1))
        x[:, columns.numpy(force=True)] = points.numpy(force=True)
        if witness := referee(np.clip(np.nan_to_num(x), region.lower, region.upper)):
            raise Stop(witness)

    count = len(members)
    work.share = 1 - count / len(goal.members)
    lower, upper = (end.expand(count, -1, -1) for end in flat_bounds(root))
    zeros = lower.new_zeros(count, root.circuit.steps[-1].size, dtype=work.dtype)
    weights, allowed = (zeros.scatter(1, index, 1.0)[:, None] for index in (members.gather(1, best[:, None]), members))
    neurons = joined(root, lambda part: part.start).to(work.dtype).expand(count, -1, -1)
    search = Search(root, work, suspect, splits_inputs)
    search.stack.push(Domains(lower, upper, neurons, weights, allowed, lower.new_full((count,), 1 / len(goal.members))))
    search.run(math.inf)
    return search.obstacle or "proved"
