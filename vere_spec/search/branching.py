"""The prover for any network: ever dearer bounds on the whole region, in turn with branch and bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Relaxed, sweep
from vere_spec.bounds.batched.refine import Refiner
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.search.batched.goal import Clauses, Goal
from vere_spec.search.batched.search import InputSearch, Obstacle, Search
from vere_spec.search.batched.work import Stop, Work
from vere_spec.search.proof import Proof, Referee, Settings
from vere_spec.search.splitting import Prover
from vere_spec.spec.region import Region

Outcome = Literal["proved", "overflow"] | Obstacle
Strategy = Iterator[Outcome | None]
"""Yields None between turns, and an outcome once it has one. It ends if only its own rounding stops it."""

FEW_INPUTS = 24
"""With at most this many free inputs, a search that splits them takes turns with the one that splits neurons."""
SPLITS = (0, 8, 32, 128, 512)
"""How often each hidden neuron's bound may branch, in successive refinements."""
TURN = 10**9
"""The effort of a short turn: some tens of milliseconds."""
GAIN = 1.2
"""A circuit is condensed if that makes it this many times cheaper."""


def prove(
    network: Network, region: Region, referee: Referee, settings: Settings, budget: Budget, rival: Prover | None = None
) -> Proof:
    """A `rival` does the splitting of inputs, several times faster than we would. The first to finish decides."""
    dtype = torch.float64 if network.working_type == np.float64 else torch.float32
    work = Work(region, referee, budget, dtype, rival)
    try:
        with _torch_settings(budget.threads):
            outcome = _prove(Goal.of(network, region, settings, work.crown), work)
        proof = Proof(outcome, None, work.branches, 1.0 if outcome == "proved" else work.share)
    except Stop as stop:
        proof = Proof("violated" if stop.witness else "timeout", stop.witness, work.branches, work.share)
    if rival is None:
        return proof
    return replace(rival.proof if rival.finished else proof, branches=proof.branches + rival.proof.branches)


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """cuDNN is left out: its TF32, FFT and Winograd convolutions do not round as plain sums do."""
    before = torch.get_num_threads(), torch.backends.cudnn.enabled
    torch.set_num_threads(threads)
    torch.backends.cudnn.enabled = False
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.enabled = before[1]


def _prove(goal: Goal, work: Work) -> Outcome:
    clauses, work.branches = goal.clauses, 1
    for bounder in (None, work.crown):
        swept = sweep(goal.circuit, {0: goal.box}, bounder)
        if swept.in_range.all():
            clauses = clauses.screened(swept, work.crown)
            if not len(clauses.members):
                return "proved"
    if not swept.in_range.all():
        return _leave_to_rival(work) if work.rival else "overflow"
    free = torch.from_numpy(work.region.lower < work.region.upper).to(swept.in_range.device)
    neurons = _split_neurons(swept.relaxed, free, clauses, work)
    if work.rival:
        return next(filter(None, neurons), None) or _leave_to_rival(work)
    strategies = {neurons: 1.0}
    if 0 < (count := int(free.sum())) <= FEW_INPUTS:
        strategies = {_split_inputs(swept.relaxed, free, clauses, work): FEW_INPUTS / count} | strategies
    return _in_turns(strategies, work)


def _in_turns(strategies: dict[Strategy, float], work: Work) -> Outcome:
    """Share the effort among strategies in the given proportions, until one is decisive or all have given up."""
    used = {strategy: place * 8.0 * TURN for place, strategy in enumerate(strategies)}
    while used:
        strategy, before = min(used, key=used.__getitem__), work.effort
        try:
            if outcome := next(strategy):
                return outcome
            used[strategy] += (work.effort - before) / strategies[strategy]
        except StopIteration:
            del used[strategy]
    return "rounding"


def _to_the_end(search: Search) -> Strategy:
    while not search.finished:
        yield None
        search.run(TURN)
    if search.decisive:
        yield search.obstacle or "proved"


def _leave_to_rival(work: Work) -> NoReturn:
    """Its small boxes have smaller bounds and errors than the whole region. The meter stops us once it has finished."""
    while True:
        work.meter(TURN)


def _split_inputs(root: Relaxed, free: Tensor, clauses: Clauses, work: Work) -> Strategy:
    """A condensed circuit keeps the errors of the whole region. If they are in the way, start again without it."""
    small = condense(root, free, GAIN, work.meter)
    yield from _to_the_end(InputSearch(small, clauses, work))
    if small.relaxed is not root:
        yield from _to_the_end(InputSearch(condense(root, free, math.inf, work.meter), clauses, work))


def _split_neurons(root: Relaxed, free: Tensor, clauses: Clauses, work: Work) -> Strategy:
    """Search, refine the hidden bounds, and search afresh, each time for longer."""
    effort = float(max(TURN, work.effort))
    for splits in (*SPLITS, None):
        small = condense(root, free, GAIN, work.meter)
        search = Search(small, clauses, work)
        share = search.share
        search.run(effort / 4)
        if search.share - share > (1 - share) / 2:
            search.run(effort)
        if search.decisive or splits is None or len(small.relaxed.relaxations) < 2:
            yield from _to_the_end(search)
            return
        clauses = clauses if search.obstacle else search.open_clauses
        yield None
        work.report("tightening the neurons' bounds")
        before = work.effort
        refined = sweep(small.relaxed.circuit, small.relaxed.spans, Refiner(splits, work.dtype, work.meter)).relaxed
        swept = sweep(root.circuit, small.source_spans(refined.spans), None)
        root, clauses = swept.relaxed, clauses.screened(swept, work.crown)
        yield None if len(clauses.members) else "proved"
        effort = max(2 * effort, work.effort - before)
