"""The batched engine's strategy: IBP, then CROWN, then branch and bound in turn with tightening the hidden bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from vere_spec.bounds.batched.condense import condense, relus_alone
from vere_spec.bounds.batched.crown import Relaxed, propagate
from vere_spec.bounds.batched.tightening import Tightener
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.search.batched.goal import Clauses, Goal
from vere_spec.search.batched.meter import Meter
from vere_spec.search.batched.splitting import InputSplitting, NeuronSplitting, RangeSplitting
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, Proof
from vere_spec.search.scheduler import T, Task, take_turns

SPLITS = (0, 8, 32, 128, 512)
"""How often the bound of each hidden neuron may branch, in successive tightenings."""
FIRST_SEARCH = 0.036
"""The least work that the search before the first tightening is measured by. Each later one gets twice as much."""
HEAD_START = 0.29
"""With few inputs, splitting them usually wins, so splitting neurons counts as having done this much work."""
RELU_WEIGHT = 8.0
"""The time for splitting ReLUs with products and curves folded, for each unit of that for splitting all."""
GAIN = 1.2
"""A circuit is condensed if that makes it this many times cheaper."""


def batched_task(network: Network, obligation: Obligation, splits_inputs: bool = True) -> Task[Proof]:
    """`splits_inputs` is false where the compiled engine does that, several times faster.

    For a network with twins it bounds their differences, and gives up at once where that does not pay.
    """
    return torch_task(partial(_prove, network, obligation, splits_inputs), obligation.budget)


def torch_task(function: Callable[[], T], budget: Budget) -> Task[T]:
    return Task(function, context=partial(torch_settings, budget.threads))


@contextmanager
def torch_settings(threads: int) -> Iterator[None]:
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


def _prove(network: Network, obligation: Obligation, splits_inputs: bool) -> Proof:
    meter = Meter()
    goal = Goal.of(network, obligation.region, obligation.settings, meter.crown)
    clauses = goal.clauses
    obligation.branches += 1
    for bounder in (None, meter.crown):
        bounds = propagate(goal.circuit, {0: goal.box}, bounder, anchors=True)
        if bounds.in_range.all():
            clauses = clauses.screened(bounds, meter.crown)
            if not len(clauses.open):
                return Proof("proved")
    if network.has_twins and not (bounds.in_range.all() and _are_close(bounds.relaxed)):
        return Proof("undecided", is_final=False)
    if not bounds.in_range.all():
        if not splits_inputs or not goal.free.any():
            return Proof("overflow", is_final=False)  # smaller boxes have smaller bounds
        return RangeSplitting(goal, condense(bounds.relaxed, goal.free, math.inf, meter), clauses, obligation).run()
    neurons = partial(_split_neurons, goal, bounds.relaxed, clauses, obligation, meter)
    free = len(obligation.region.free)
    if not splits_inputs or not 0 < free <= MAX_SPLIT_INPUTS:
        if not (goal.circuit.has_products and (relus := relus_alone(bounds.relaxed, meter))):
            return neurons()
        first = Task(partial(_split_relus, goal, relus, clauses, obligation), weight=RELU_WEIGHT)
        return take_turns([first, Task(neurons)], lambda proof: proof.is_final)
    inputs = partial(_split_inputs, goal, bounds.relaxed, clauses, obligation)
    tasks = Task(inputs, weight=MAX_SPLIT_INPUTS / free), Task(neurons, work=HEAD_START)
    return take_turns(tasks, lambda proof: proof.is_final)


def _are_close(root: Relaxed) -> bool:
    """Whether linking joined runs pays: for most unstable neurons, the difference is bounded better than they are."""
    links = {i: root.relaxations[root.circuit.steps[i].beside[1]].gap > 0 for i in root.circuit.residuals}
    return bool(sum((2 * root.relaxations[i].slope - 1)[unstable].sum() for i, unstable in links.items()) > 0)


def _split_inputs(goal: Goal, root: Relaxed, clauses: Clauses, obligation: Obligation) -> Proof:
    """A condensed circuit keeps the rounding errors of the whole region. If they are in the way, do without it."""
    for gain in (GAIN, math.inf):
        small = condense(root, goal.free, gain, Meter())
        proof = InputSplitting(goal, small, clauses, obligation).run()
        if proof.is_final or small.relaxed is root:
            break
    return proof


def _split_relus(goal: Goal, relus: Relaxed, clauses: Clauses, obligation: Obligation) -> Proof:
    """What the folded products and curves lose may stop this search, and not one that splits them too."""
    proof = _split_neurons(goal, relus, clauses, obligation, Meter())
    return replace(proof, is_final=proof.status in ("proved", "violated", "timeout"))


def _split_neurons(goal: Goal, root: Relaxed, clauses: Clauses, obligation: Obligation, meter: Meter) -> Proof:
    """Search, tighten the hidden bounds, and search on with those, each time for longer."""
    work = max(FIRST_SEARCH, meter.work)
    search = NeuronSplitting(goal, condense(root, goal.free, GAIN, meter), clauses, obligation)
    for splits in SPLITS:
        proof = _search_for_a_while(search, work)
        if (proof.is_final and proof.status != "timeout") or len(search.root.relaxations) < 2:
            break
        obligation.budget.report("Tightening the neurons' bounds", obligation.share)
        before, small = meter.work, search.condensed
        refined = propagate(small.relaxed.circuit, small.relaxed.spans, Tightener(splits, goal.dtype, meter)).relaxed
        bounds = propagate(root.circuit, small.source_spans(refined.spans), None)
        # A search that has met an obstacle drops subproblems without refuting them.
        clauses = (clauses if search.obstacle else search.open_clauses).screened(bounds, meter.crown)
        if not len(clauses.open):
            return Proof("proved")
        work, small = max(2 * work, meter.work - before), condense(bounds.relaxed, goal.free, GAIN, meter)
        search = search.with_bounds(small, clauses)
    return search.run()


def _search_for_a_while(search: NeuronSplitting, work: float) -> Proof:
    """For a quarter of `work`, and for all of it again if that proves over half of what was open."""
    share, end = search.share, search.work + work / 4

    def is_over() -> bool:
        return search.work >= end and not search.obstacle

    search.run(is_over)
    end += work if search.share - share > (1 - share) / 2 else 0
    return search.run(is_over)
