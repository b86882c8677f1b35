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
from vere_spec.bounds.batched.threads import torch_threads
from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.search.batched.goal import Clauses, Goal
from vere_spec.search.batched.input_splitting import InputSplitting, RangeSplitting
from vere_spec.search.batched.meter import Meter
from vere_spec.search.batched.splitting import NeuronSplitting
from vere_spec.search.batched.sweeps import Outlook, sweep
from vere_spec.search.proof import MAX_SPLIT_INPUTS, Obligation, Proof
from vere_spec.search.scheduler import T, Task, take_turns

FIRST_SWEEP = 0.02
"""The least work of the first sweep over the hidden bounds. It gets at least twice that of CROWN."""
GROWTH = 2.0
"""Each sweep gets this many times the work of the last."""
FIRST_SEARCH, LEAST_SEARCH, MOST_SEARCH = 1 / 2, 1 / 16, 8.0
"""The search's work before a sweep, for each unit of the sweep's: at first, and its range later."""
PROGRESS = 0.5
"""A search gets another turn before the next sweep while each cuts its worst shortfall to under this share."""
ATTEMPTS = 5
"""An obstacle that tighter bounds may overcome is reported after this many sweeps."""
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
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with torch_threads(threads), torch.inference_mode():
            yield
    finally:
        torch.backends.cudnn.enabled = before


def _prove(network: Network, obligation: Obligation, splits_inputs: bool) -> Proof:
    meter = Meter()
    goal = Goal.of(network, obligation.region, obligation.settings, meter.crown)
    clauses = goal.clauses
    obligation.branches += 1
    for bounder in (None, meter.crown):
        bounds = propagate(clauses.read_from(goal.circuit), {0: goal.box}, bounder, anchors=True)
        if bounds.in_range.all():
            clauses = clauses.screened(bounds, meter.crown)
            if not len(clauses.open):
                return clauses.proof(goal.circuit)
            if not bounder and goal.circuit.rounding.unit:
                goal = goal.counted(bounds.relaxed)
    bounds = bounds._replace(relaxed=replace(bounds.relaxed, circuit=clauses.read_from(bounds.relaxed.circuit)))
    if network.has_twins and not (bounds.in_range.all() and _are_close(bounds.relaxed)):
        return Proof("undecided", is_final=False)
    if not bounds.in_range.all():
        if not splits_inputs or not goal.free.any() or goal.circuit.recorder:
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
    """Search and sweep in turn. The two share the work in proportion to what more of each would gain."""
    search = NeuronSplitting(goal, condense(root, goal.free, GAIN, meter), clauses, obligation)
    work, sweeps = max(FIRST_SWEEP, 2 * meter.work), 0
    allowed, searched, worst = FIRST_SEARCH * work, 0.0, -math.inf
    while len(search.root.relaxations) > 1 and not obligation.budget.spent:
        proof = _search_for_a_while(search, allowed)
        if proof.status != "timeout" and (proof.is_final or sweeps >= ATTEMPTS):
            break
        obligation.budget.report("Tightening the neurons' bounds", obligation.share)
        # A search that has met an obstacle drops subproblems without refuting them.
        clauses = clauses if search.obstacle else search.open_clauses
        before = Outlook.of(goal, search.root, clauses, meter)
        if not search.obstacle and PROGRESS * max(before.bound, worst) < (worst := search.worst) < 0:
            allowed = search.work + min(work, 2 * search.work)
            continue
        refined = sweep(goal, search.root, before.outputs, work, search.kernel(work), meter)
        ratio = _search_ratio(before, Outlook.of(goal, refined, clauses, meter))
        bounds = propagate(root.circuit, search.condensed.source_spans(refined.spans), None)
        clauses = clauses.screened(bounds, meter.crown)
        if not len(clauses.open):
            return clauses.proof(goal.circuit)
        work, sweeps, searched, worst = GROWTH * work, sweeps + 1, searched + search.work, -math.inf
        allowed, small = ratio * work + min(0, allowed - search.work), condense(bounds.relaxed, goal.free, GAIN, meter)
        if searched < work:  # splits that were chosen under looser bounds are only worth keeping if they took long
            search, searched = NeuronSplitting(goal, small, clauses, obligation), 0.0
        else:
            search = search.with_bounds(small, clauses)
    return search.run()


def _search_for_a_while(search: NeuronSplitting, work: float) -> Proof:
    return search.run(lambda: search.work >= work and not search.obstacle)


def _search_ratio(before: Outlook, after: Outlook) -> float:
    """The next sweep is expected to take the same share off the shortfall as the last one did."""
    gain = after.bound * (after.bound / before.bound - 1) if before.bound < after.bound < 0 else 0.0
    return max(LEAST_SEARCH, after.split / gain) if gain * MOST_SEARCH > after.split else MOST_SEARCH
