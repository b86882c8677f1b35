"""Depth-first neuron splitting below one subproblem: a clause, and bounds on the inputs and on every neuron.

The bounds hold only where the clause does. They are tightened first, each by a linear program. Then the search splits
with those triangles, for as long as that is cheaper than tightening again.
"""

from __future__ import annotations

import math

import numpy as np

from vere_spec.bounds.compiled.crown import net_in
from vere_spec.bounds.compiled.lagrangian import NO_NEURON, lagrangian_bound
from vere_spec.bounds.compiled.lanes import add_scaled, kernel, skip
from vere_spec.bounds.compiled.neurons import bound_network
from vere_spec.bounds.compiled.search import hand_back
from vere_spec.bounds.compiled.simplex import NONE, OBJECTIVE, TOLERANCE, dual_simplex, excess, primal_simplex
from vere_spec.bounds.compiled.state import (
    CHAIN,
    LANES,
    MAX_DEPTH,
    OVERFLOW,
    ROUNDING,
    TOO_LARGE,
    UNVISITED,
    WEAK,
    Floats,
    Program,
    State,
    Tableau,
)
from vere_spec.bounds.compiled.triangle import (
    CHORD,
    LEVEL,
    NEGATIVE,
    aim_at,
    build,
    copy_upwards,
    lay_out,
    read_multipliers,
    tableau_at,
    value_of,
)

REFUTED, OPEN = -1, -2
LEAST_GAIN = 0.02
"""A bound is tightened only if that can take this share off its neuron's range."""
PATIENCE = 3
"""Once one half of a split has taken this many times the work of a tightening, the other half is tightened first."""


@kernel
def is_refuted(p: Program, t: Tableau, bounds: Floats) -> bool:
    """Solve until the Lagrangian bound agrees that no point is left. Where rounding is in its way, ask for more."""
    t.high[OBJECTIVE] = 0.0
    for _ in range(8):
        row = dual_simplex(t, 4 * t.rows + 32)
        if row == NONE and not t.value[OBJECTIVE] > 0:
            break
        variable = t.basic[max(row, OBJECTIVE)]
        distance = excess(t, variable)
        read_multipliers(p, t, max(row, OBJECTIVE), -1.0 if distance < 0 else 1.0)
        bound = lagrangian_bound(p, bounds, NO_NEURON, 0.0)
        if bound > 0 or row == NONE:
            return bound > 0
        (t.low if distance < 0 else t.high)[variable] += 2 * (distance - math.copysign(1.0, distance) * bound)
    return False


@kernel
def next_side(p: Program, t: Tableau, bounds: Floats, layer: int) -> int:
    """The place in `bounds` that the tableau's point is nearest to, of those still worth a linear program."""
    chosen, nearest = NONE, -math.inf
    for n in range(p.start[layer], p.start[layer] + p.size[layer]):
        if p.pending[n] or p.pending[p.neurons + n]:
            value = value_of(p, t, n)
            for half in range(2):
                side = half * p.neurons + n
                reached = 1 - abs(value - bounds[side]) / p.unit[n]
                p.pending[side] &= reached < 1 - LEAST_GAIN
                if p.pending[side] and reached > nearest:
                    chosen, nearest = side, reached
    return chosen


@kernel
def tighten_layer(p: Program, t: Tableau, bounds: Floats, layer: int) -> None:
    """Optimisation-based bound tightening, filtered and ordered as by Gleixner et al. (2017), from a feasible basis."""
    t.high[LEVEL] = max(0.0, t.value[LEVEL])
    for n in range(p.start[layer], p.start[layer] + p.size[layer]):
        p.pending[n] = p.pending[p.neurons + n] = p.variable[n] != NONE if layer else p.whole[n] and p.unit[n] > 0
    while not p.stop[0]:
        side = next_side(p, t, bounds, layer)
        if side == NONE:
            break
        n, sign = (side, 1.0) if side < p.neurons else (side - p.neurons, -1.0)
        p.pending[side], enough = 0, sign * bounds[side] / p.unit[n] + LEAST_GAIN
        aim_at(p, t, n, sign)
        primal_simplex(t, 2 * t.rows + 32, enough)
        if t.value[OBJECTIVE] >= enough:
            read_multipliers(p, t, OBJECTIVE, p.unit[n])
            bound = lagrangian_bound(p, bounds, n, sign)
            if bound > sign * bounds[side]:
                bounds[side] = sign * (min(bound, 0.0) if layer else np.ceil(bound))
                if layer and bound >= 0:
                    p.pending[n] = p.pending[p.neurons + n] = 0


@kernel
def solve_afresh(s: State, p: Program, bounds: Floats) -> int:
    """Bound the neurons by CROWN, and build and solve their program. Returns REFUTED, OPEN, or what is in the way."""
    if not bound_network(s, net_in(s, CHAIN), bounds):
        return OVERFLOW
    for n in range(p.start[p.layers]):
        if bounds[n] > bounds[p.neurons + n]:
            return REFUTED
    if lay_out(p, bounds) < 3:
        return TOO_LARGE
    return REFUTED if is_refuted(p, build(p, bounds), bounds) else OPEN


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
def most_fractional(p: Program, point: Floats) -> int:
    chosen, best = NONE, 0.0
    for i in range(p.inputs):
        distance = abs(point[i] - np.floor(point[i] + 0.5))
        if p.whole[i] and distance > best:
            chosen, best = i, distance
    return chosen


@kernel
def restrict(p: Program, t: Tableau, n: int, is_upper: bool, limit: float) -> None:
    """Give an input this bound, or an unstable neuron the bound zero."""
    if n < p.inputs:
        (t.high if is_upper else t.low)[p.variable[n]] = (limit - p.constant[n]) / p.unit[n]
    else:
        t.high[p.variable[n] + (not is_upper)] = 0.0


@kernel
def choose_neuron(p: Program, t: Tableau, bounds: Floats) -> int:
    """The one whose error at the optimum costs most, by its chord's dual. NONE if the optimum is exact."""
    chosen, best = NONE, 0.0
    for n in range(p.start[1], p.start[p.layers]):
        variable = p.variable[n]
        if variable != NONE and bounds[n] < 0 < bounds[p.neurons + n]:
            error, place = min(t.value[variable], t.value[variable + NEGATIVE]), t.place[variable + CHORD]
            score = (error + t.high[variable + CHORD]) * (TOLERANCE + (abs(t.entries[~place]) if place < 0 else 0.0))
            if error > TOLERANCE and score > best:
                chosen, best = n, score
    return chosen


@kernel
def split(p: Program, depth: int, bounds: Floats, n: int) -> None:
    """Replace the subproblem at `depth` by its halves. The half that is nearer to its optimum goes on top."""
    value, above = value_of(p, tableau_at(p, depth), n), skip(bounds, 2 * p.neurons)
    for k in range(2 * p.neurons):
        above[k] = bounds[k]
    copy_upwards(p, depth)
    end = np.floor(value) if n < p.inputs else 0.0
    start = end + (n < p.inputs)
    lower_half = int(value - end < start - value)
    skip(bounds, 2 * p.neurons * lower_half)[p.neurons + n] = end
    restrict(p, tableau_at(p, depth + lower_half), n, True, end)
    skip(bounds, 2 * p.neurons * (1 - lower_half))[n] = start
    restrict(p, tableau_at(p, depth + 1 - lower_half), n, False, start)
    p.stack_share[depth] = p.stack_share[depth + 1] = 0.5 * p.stack_share[depth]
    p.stack_work[depth] = p.work[0]


@kernel
def give_back(s: State, p: Program, depth: int, reason: int, margin: float) -> None:
    p.returned_share[s.counts[1]] = p.stack_share[depth]
    hand_back(s, skip(s.stack_bounds, 2 * s.neurons * depth), reason, margin)


@kernel
def tighten(s: State, p: Program, bounds: Floats) -> int:
    """Tighten the whole inputs, and then each layer with the new triangles of those before it."""
    outcome = solve_afresh(s, p, bounds)
    for layer in range(p.layers):
        if outcome == OPEN and (p.leak[layer] < 1 if layer else p.whole[p.inputs] > 0):
            tighten_layer(p, tableau_at(p, 0), bounds, layer)
            outcome = solve_afresh(s, p, bounds)
    return outcome


@kernel
def visit(s: State, p: Program, depth: int, weak: float) -> int:
    """Solve the subproblem at `depth`. Returns how the stack grows: by 1 if it is split, and by -1 if not."""
    t, bounds, point = tableau_at(p, depth), skip(s.stack_bounds, 2 * s.neurons * depth), skip(s.point, 2)
    if is_refuted(p, t, bounds):
        return -1
    s.point[0] = margin = margin_at_optimum(p, t, bounds, point)
    fractional = most_fractional(p, point)
    if margin < s.worst[0]:
        for i in range(2 + s.inputs):
            s.worst[i] = s.point[i]
    is_weak = margin <= weak
    chosen = fractional if is_weak and fractional != NONE else choose_neuron(p, t, bounds)
    chosen = fractional if chosen == NONE else chosen
    if is_weak and fractional == NONE and (chosen == NONE or p.stack_share[depth] <= p.weak_share[0]):
        give_back(s, p, depth, WEAK if margin > 0 else ROUNDING, margin)
    elif chosen == NONE:  # tighter bounds have smaller rounding errors
        give_back(s, p, depth, UNVISITED if depth else ROUNDING, margin)
    else:
        split(p, depth, bounds, chosen)
        s.stack_margin[depth] = s.stack_margin[depth + 1] = margin
        return 1
    return -1


@kernel
def search(s: State, p: Program, quota: int, weak: float) -> None:
    """Try to refute the stack's first subproblem, and hand back each part of it that is not proved.

    It returns once what is left would repay another tightening, or once it has handed back `quota` parts.
    """
    for i in range(s.inputs):
        s.point[2 + i] = s.stack_bounds[i]
    s.counts[0], s.counts[1], s.counts[2], s.worst[0], s.stack_margin[0] = 1, 0, 0, math.inf, 0.0
    outcome = tighten(s, p, s.stack_bounds)
    if outcome != OPEN:
        if outcome != REFUTED:
            give_back(s, p, 0, outcome, 0.0)
        return
    depth, deepest, patience = 0, min(lay_out(p, s.stack_bounds), MAX_DEPTH) - 1, PATIENCE * p.work[0]
    while 0 <= depth < deepest and s.counts[1] < quota and not s.stop[0]:
        growth = visit(s, p, depth, weak)
        depth += growth
        s.counts[0] += 1
        if growth < 0 <= depth and p.work[0] - p.stack_work[depth] > patience:
            break
    for left in range(depth + 1):
        give_back(s, p, left, UNVISITED, s.stack_margin[left])
