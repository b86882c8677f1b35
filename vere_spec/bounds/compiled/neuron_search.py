"""Depth-first neuron splitting below one subproblem: a clause, and bounds on the inputs and on every neuron.

The bounds hold only where the clause does. They are tightened first, each by a linear program. Then the search splits
with those triangles, for as long as that is cheaper than tightening again.
"""

from __future__ import annotations

import math

import numpy as np

from vere_spec.bounds.compiled.branching import choose_neuron, most_fractional, split
from vere_spec.bounds.compiled.lanes import add_scaled, kernel, skip
from vere_spec.bounds.compiled.record import RECORDING, enter
from vere_spec.bounds.compiled.search import hand_back
from vere_spec.bounds.compiled.simplex import NONE
from vere_spec.bounds.compiled.solving import OPEN, REFUTED, is_refuted, solve_afresh
from vere_spec.bounds.compiled.state import LANES, MAX_DEPTH, ROUNDING, UNVISITED, WEAK, Floats, Program, State, Tableau
from vere_spec.bounds.compiled.tightening import tighten_by_splitting, tighten_layer
from vere_spec.bounds.compiled.triangle import lay_out, tableau_at, value_of

PATIENCE = 3
"""Once one half of a split has taken this many times the work of a tightening, the other half is tightened first."""
WEAK_SHARE = 2.0**-8
"""Given a margin, the search goes on splitting round a weak point down to this share, so that it finds many."""
MOST_RETURNED = 16
"""The search returns once it has handed back so many subproblems."""


@kernel
def margin_at_optimum(p: Program, t: Tableau, bounds: Floats, point: Floats) -> float:
    """Run the network on the tableau's inputs, which go to `point`. They are taken to meet the input constraints."""
    for n in range(p.neurons):
        p.outer[n] = p.bias[n]
    for i in range(p.inputs):
        value = min(max(value_of(p, t, i), bounds[i]), bounds[p.neurons + i])
        nearest = np.floor(value + 0.5)
        point[i] = p.outer[i] = nearest if p.whole[i] and abs(value - nearest) < 1e-6 else value
    for layer in range(p.layers):
        first, blocks = p.start[layer + 1], (p.start[layer + 2] - p.start[layer + 1]) // LANES
        for n in range(p.start[layer], p.start[layer] + p.size[layer]):
            value = max(p.outer[n], p.leak[layer] * p.outer[n])
            if value:
                add_scaled(skip(p.outer, first), skip(p.weight, p.row[n] + first), value, blocks)
        p.work[0] += p.size[layer] * (blocks + 12)
    margin = -math.inf
    for k in range(p.atoms[0]):
        atom = p.atoms[1 + k]
        value = p.outer[p.start[p.layers] + atom]
        for i in range(p.inputs):
            value += p.atom_inputs[atom * p.inputs + i] * point[i]
        if atom < p.first_constraint:
            margin = max(margin, value)
    return margin


@kernel
def give_back(s: State, p: Program, depth: int, reason: int, margin: float, patience: int) -> None:
    p.returned_share[s.counts[1]], p.returned_patience[s.counts[1]] = p.stack_share[depth], patience
    if RECORDING:
        enter(p.log, depth)
    hand_back(s, skip(s.stack_bounds, 2 * s.neurons * depth), reason, margin)


@kernel
def visit(s: State, p: Program, depth: int, weak: float, has_room: bool, patience: int) -> int:
    """Solve the subproblem at `depth`. Returns how the stack grows: by 1 if it is split, and by -1 if not."""
    t, bounds, point = tableau_at(p, depth), skip(s.stack_bounds, 2 * s.neurons * depth), skip(s.point, 2)
    if RECORDING:
        enter(p.log, depth)
    if is_refuted(p, t, bounds):
        return -1
    s.point[0] = margin = margin_at_optimum(p, t, bounds, point)
    if margin < s.worst[0]:
        for i in range(2 + s.inputs):
            s.worst[i] = s.point[i]
    chosen, fractional, is_weak = choose_neuron(p, t, bounds), most_fractional(p, point), margin <= weak
    if fractional != NONE and (is_weak or chosen == NONE):
        chosen, is_weak = fractional, False
    if is_weak and (chosen == NONE or not weak or p.stack_share[depth] <= WEAK_SHARE):
        give_back(s, p, depth, WEAK if margin > 0 else ROUNDING, margin, 0)
    elif chosen == NONE:  # tighter bounds have smaller rounding errors
        give_back(s, p, depth, UNVISITED if s.counts[0] > 1 or p.patience[0] else ROUNDING, margin, 0)
    elif not has_room:
        give_back(s, p, depth, UNVISITED, margin, patience)
    else:
        split(p, depth, s.stack_bounds, chosen)
        p.stack_share[depth] = p.stack_share[depth + 1] = 0.5 * p.stack_share[depth]
        s.stack_margin[depth] = s.stack_margin[depth + 1] = margin
        p.stack_work[depth] = p.stack_work[depth + 1] = p.work[0]
        return 1
    return -1


@kernel
def deepest(s: State, p: Program) -> int:
    """The last depth that the stack has room for."""
    return min(lay_out(p, s.stack_bounds), MAX_DEPTH) - 1


@kernel
def descend(s: State, p: Program, work: int, weak: float) -> None:
    """Split until what is left would repay another tightening, or for so much `work`, and hand back the rest."""
    depth, last, patience = 0, deepest(s, p), p.patience[0] or PATIENCE * p.work[0]
    work, p.stack_work[0] = work + p.work[0], p.work[0]
    while depth >= 0 and p.work[0] <= work and s.counts[1] < MOST_RETURNED and not s.stop[0]:
        growth = visit(s, p, depth, weak, depth < last, patience)
        depth += growth
        s.counts[0] += 1
        if growth < 0 <= depth and p.work[0] - p.stack_work[depth] > patience:
            break
    for left in range(depth + 1):
        is_large = p.work[0] - p.stack_work[left] > patience
        give_back(s, p, left, UNVISITED, s.stack_margin[left], 0 if is_large else patience)


@kernel
def search(s: State, p: Program, work: int, weak: float) -> None:
    """Try to refute the stack's first subproblem, and hand back each part of it that is not proved.

    If the goal is a neuron's bound instead, tighten that, and hand back the whole.
    """
    for i in range(s.inputs):
        s.point[2 + i] = s.stack_bounds[i]
    s.counts[0], s.counts[1], s.counts[2], s.worst[0], s.stack_margin[0] = 1, 0, 0, math.inf, 0.0
    outcome = solve_afresh(s, p, s.stack_bounds)
    if p.goal[0] < p.layers:
        if outcome == OPEN:
            tighten_by_splitting(p, s.stack_bounds, deepest(s, p), work)
        give_back(s, p, 0, UNVISITED, 0.0, 0)
        return
    for layer in range(p.layers):
        if outcome == OPEN and p.layer_matters[layer] and not p.patience[0]:
            tighten_layer(p, tableau_at(p, 0), s.stack_bounds, layer)
            outcome = solve_afresh(s, p, s.stack_bounds)
    if outcome == OPEN:
        descend(s, p, work, weak)
    elif outcome != REFUTED:
        give_back(s, p, 0, outcome, 0.0, 0)
