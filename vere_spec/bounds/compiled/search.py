"""Depth-first input splitting below one box, for a limited number of boxes."""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.crown import net_in
from vere_spec.bounds.compiled.fold import fold_if_it_pays
from vere_spec.bounds.compiled.lanes import kernel, skip
from vere_spec.bounds.compiled.neurons import bound_network
from vere_spec.bounds.compiled.record import RECORDING, enter, note_returned, note_split
from vere_spec.bounds.compiled.refute import refute
from vere_spec.bounds.compiled.state import (
    CHAIN,
    MAX_DEPTH,
    OVERFLOW,
    ROUNDING,
    UNVISITED,
    WEAK,
    Floats,
    Integers,
    State,
)


@kernel
def hand_back(s: State, bounds: Floats, reason: int, margin: float) -> None:
    row = skip(s.returned, s.counts[1] * (2 + 3 * s.inputs))
    row[0], row[1] = reason, margin
    for i in range(s.inputs):
        row[2 + i], row[2 + s.inputs + i], row[2 + 2 * s.inputs + i] = s.point[2 + i], bounds[i], bounds[s.neurons + i]
    for n in range(2 * s.neurons):
        s.returned_bounds[2 * s.neurons * s.counts[1] + n] = bounds[n]
    s.counts[1] += 1
    if RECORDING:
        note_returned(s.log)


@kernel
def shrink(s: State, bounds: Floats, is_open: Integers) -> float:
    """Shrink the box to the hull of what the open clauses have left. Returns their worst bound; +inf if none."""
    worst = math.inf
    for clause in range(s.clauses):
        if is_open[clause]:
            box, is_first = skip(s.clause_box, 2 * s.inputs * clause), worst == math.inf
            for i in range(s.inputs):
                bounds[i] = box[i] if is_first else min(bounds[i], box[i])
                high = box[s.inputs + i]
                bounds[s.neurons + i] = high if is_first else max(bounds[s.neurons + i], high)
            worst = min(worst, min(0.0, s.clause_bound[clause]))
    return worst


@kernel
def choose_input(s: State, bounds: Floats, is_open: Integers) -> int:
    """The input with the highest branching score, in the box as shrunk; -1 if none can be halved."""
    best, chosen = -1.0, -1
    for i in range(s.inputs):
        lower, upper = bounds[i], bounds[s.neurons + i]
        if lower < 0.5 * (lower + upper) < upper:
            score = 1e-200 * (upper - lower)
            for clause in range(s.clauses):
                if is_open[clause]:
                    score += s.clause_score[clause * s.inputs + i] * (upper - lower) / (s.high[i] - s.low[i])
            if score > best or chosen < 0:
                best, chosen = score, i
    return chosen


@kernel
def split(s: State, depth: int, chosen: int, margin: float) -> None:
    """Replace the box at `depth` by its halves. The half with the lowest margin goes on top."""
    below, above = skip(s.stack_bounds, 2 * s.neurons * depth), skip(s.stack_bounds, 2 * s.neurons * (depth + 1))
    for n in range(2 * s.neurons):
        above[n] = below[n]
    for clause in range(s.clauses):
        s.stack_open[s.clauses * (depth + 1) + clause] = s.stack_open[s.clauses * depth + clause]
    middle = 0.5 * (below[chosen] + below[s.neurons + chosen])
    if RECORDING:
        note_split(s.log, depth, chosen, middle, s.point[2 + chosen] < middle)
    if s.point[2 + chosen] < middle:
        below[chosen] = above[s.neurons + chosen] = middle
    else:
        above[chosen] = below[s.neurons + chosen] = middle
    s.stack_margin[depth] = s.stack_margin[depth + 1] = margin
    s.stack_slot[depth + 1] = s.stack_slot[depth]


@kernel
def boxes_to_come(margin: float, bound: float) -> float:
    """A guess. A bound's slack shrinks with the square of the box's width, and must come down to the margin."""
    slack = 1 - bound / margin
    return min(2 * slack * slack, 64.0)


@kernel
def visit(s: State, depth: int, weak: float) -> int:
    """Bound the box at `depth`. Returns how the stack grows: by 1 if split, -1 if settled, 0 to try again."""
    bounds, is_open = skip(s.stack_bounds, 2 * s.neurons * depth), skip(s.stack_open, s.clauses * depth)
    net = net_in(s, s.stack_slot[depth])
    if RECORDING:
        enter(s.log, depth)
    if not bound_network(s, net, bounds):
        for i in range(s.inputs):
            s.point[2 + i] = bounds[i]
        hand_back(s, bounds, OVERFLOW, 0.0)
        return -1
    refute(s, net, is_open)
    bound = shrink(s, bounds, is_open)
    if bound == math.inf:
        return -1
    margin, error = s.point[0], s.point[1]
    if margin < s.worst[0]:
        for i in range(2 + s.inputs):
            s.worst[i] = s.point[i]
    chosen = choose_input(s, bounds, is_open)
    stuck = (margin <= error and bound > -2 * error) or chosen < 0
    if margin <= 0 or (stuck and not net.folded):
        hand_back(s, bounds, ROUNDING, margin)
    elif margin < weak:
        hand_back(s, bounds, WEAK, margin)
    elif stuck:  # a fold's errors are larger than the chain's
        s.stack_slot[depth] = CHAIN
        return 0
    else:
        fold_if_it_pays(s, depth, boxes_to_come(max(margin - error, 0.1 * margin), bound))
        split(s, depth, chosen, margin)
        return 1
    return -1


@kernel
def search(s: State, quota: int, work: int, weak: float) -> None:
    """Try to refute every clause on the stack's first box, and hand back each part of it that is not proved.

    A part with a point whose margin is below `weak` is not split further. The search returns after `quota` boxes, or
    after `work` beyond what repays its first fold, but never before it has split or settled a box.
    """
    for clause in range(s.clauses):
        s.stack_open[clause] = 1
    for i in range(s.inputs):
        s.point[2 + i] = s.stack_bounds[i]
    s.counts[0], s.counts[1], s.counts[2], s.worst[0] = 0, 0, 0, math.inf
    depth, s.stack_slot[0], s.stack_margin[0] = 0, CHAIN, 0.0
    fold_if_it_pays(s, 0, 2.0)
    work += 4 * s.counts[2]
    while 0 <= depth < MAX_DEPTH - 1 and not s.stop[0]:
        growth = visit(s, depth, weak)
        depth += growth
        s.counts[0] += 1
        if growth and (s.counts[0] >= quota or s.counts[2] >= work):
            break
    for left in range(depth + 1):
        if RECORDING:
            enter(s.log, left)
        hand_back(s, skip(s.stack_bounds, 2 * s.neurons * left), UNVISITED, s.stack_margin[left])
