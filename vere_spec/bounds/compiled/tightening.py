"""Tightening neurons' bounds: a layer's by linear programs, or a single one by a tree of its own."""

from __future__ import annotations

import math

import numpy as np

from vere_spec.bounds.compiled.branching import choose_neuron, split
from vere_spec.bounds.compiled.lagrangian import lagrangian_bound, note_lagrangian
from vere_spec.bounds.compiled.lanes import kernel, skip
from vere_spec.bounds.compiled.record import RECORDING, copy_mark, enter, share_node
from vere_spec.bounds.compiled.simplex import NONE, OBJECTIVE, dual_simplex, primal_simplex
from vere_spec.bounds.compiled.solving import refutation
from vere_spec.bounds.compiled.state import Floats, Program, Tableau
from vere_spec.bounds.compiled.triangle import (
    LEVEL,
    aim_at,
    copy_upwards,
    neuron_of,
    read_multipliers,
    tableau_at,
    value_of,
)

# As shares of the neuron's range:
LEAST_GAIN = 0.02
"""A linear program is dropped once it cannot gain this much."""
FIRST_STEP = 0.06
"""What the first tree aims to gain."""
OVERSHOOT = 1e-3
"""How far past its aim a leaf is solved, so that rounding errors leave it there."""


@kernel
def objective_bound(p: Program, t: Tableau, bounds: Floats, side: int) -> float:
    """The Lagrangian bound on the signed neuron that is the tableau's objective."""
    n, sign = neuron_of(p, side)
    read_multipliers(p, t, OBJECTIVE, p.unit[n])
    return lagrangian_bound(p, bounds, n, sign)


@kernel
def next_side(p: Program, t: Tableau, bounds: Floats, layer: int) -> int:
    """The place in `bounds` that the tableau's point is nearest to, of those still worth a linear program."""
    chosen, nearest = NONE, math.inf
    for n in range(p.start[layer], p.start[layer] + p.size[layer]):
        for half in range(2):
            side = half * p.neurons + n
            if p.pending[side]:
                distance = abs(value_of(p, t, n) - bounds[side]) / p.unit[n]
                p.pending[side] = distance > LEAST_GAIN
                if LEAST_GAIN < distance < nearest:
                    chosen, nearest = side, distance
    return chosen


@kernel
def tighten_layer(p: Program, t: Tableau, bounds: Floats, layer: int) -> None:
    """Optimisation-based bound tightening, from a feasible basis, and only where the clause may hold.

    A neuron that turns out stable gets the bound zero, as if it were split, and so stays a constraint.
    """
    t.high[LEVEL] = max(0.0, t.value[LEVEL])
    for n in range(p.start[layer], p.start[layer] + p.size[layer]):
        p.pending[n] = p.pending[p.neurons + n] = p.matters[n] and p.variable[n] != NONE and p.unit[n] > 0
    while not p.stop[0]:
        side = next_side(p, t, bounds, layer)
        if side == NONE:
            break
        n, sign = neuron_of(p, side)
        p.pending[side], enough = 0, sign * bounds[side] / p.unit[n] + LEAST_GAIN
        aim_at(p, t, n, sign)
        primal_simplex(t, enough)
        bound = objective_bound(p, t, bounds, side) if t.value[OBJECTIVE] >= enough else -math.inf
        if bound > sign * bounds[side]:
            if RECORDING:
                note_lagrangian(p, bounds, side)
            bounds[side] = sign * (min(bound, 0.0) if layer else np.ceil(bound))
            if layer and bound >= 0:
                p.pending[n] = p.pending[p.neurons + n] = 0


@kernel
def bound_up_to(p: Program, stack: Floats, deepest: int, aim: float, work: int) -> tuple[float, bool]:
    """The goal's least bound over a tree that is split until it reaches `aim`, and whether every leaf does.

    Once the work has passed `work`, the bound is -inf.
    """
    unit, least, depth, is_reached = p.unit[neuron_of(p, p.goal[1])[0]], aim, 1, True
    copy_upwards(p, 0, stack)
    if RECORDING:
        share_node(p.log, 0)
    while depth:
        if RECORDING:
            enter(p.log, depth)
        t, bounds = tableau_at(p, depth), skip(stack, 2 * p.neurons * depth)
        t.high[OBJECTIVE] = least / unit + OVERSHOOT
        row = dual_simplex(t)
        chosen = choose_neuron(p, t, bounds) if row == NONE and depth < deepest else NONE
        if chosen != NONE:
            split(p, depth, stack, chosen)
            depth += 1
            continue
        depth -= 1
        if row <= OBJECTIVE or not refutation(p, t, row, bounds) > 0:
            bound = objective_bound(p, t, bounds, p.goal[1])
            if not bound > -math.inf or p.work[0] > work or p.stop[0]:
                return -math.inf, False
            if RECORDING:
                note_lagrangian(p, bounds, p.goal[1])
            least, is_reached = min(least, bound), is_reached and row != NONE
    return least, is_reached


@kernel
def tighten_by_splitting(p: Program, stack: Floats, deepest: int, work: int) -> None:
    """Tighten the goal's bound, at most to zero, with about so much work.

    This is iterative deepening. The aim rises in steps that make each tree about four times as large as the last.
    """
    side, (n, sign), t = p.goal[1], neuron_of(p, p.goal[1]), tableau_at(p, 0)
    t.high[OBJECTIVE] = math.inf
    dual_simplex(t)
    bound, step = max(t.value[OBJECTIVE] * p.unit[n], sign * stack[side]), FIRST_STEP * p.unit[n]
    work, last, goes_on = work + p.work[0], 0, sign * stack[side] < 0
    while goes_on:
        started, aim = p.work[0], min(bound + step, 0.0)
        if RECORDING:
            copy_mark(p.mark, p.log)
        bound, is_reached = bound_up_to(p, stack, deepest, aim, 3 * work)
        if RECORDING and not bound > sign * stack[side]:
            copy_mark(p.log, p.mark)
        stack[side], taken = sign * max(sign * stack[side], bound), p.work[0] - started
        step *= (6 * last + taken) / (2 * last + 2 * taken) if last else 1.0
        goes_on, last = is_reached and aim < 0 and p.work[0] + 2 * taken < work, taken
