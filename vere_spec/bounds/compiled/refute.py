"""Refuting clauses on one relaxed box.

A clause needs all its atoms to be at most zero, so any mixture of them with a positive lower bound refutes it. Each
lane starts from one atom, and optimises its mixture and the lower slopes together by subgradient steps, as alpha-CROWN
does. A bound that falls short still cuts off the part of the box where it is positive.
"""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.crown import forward, if_finite, score_inputs, substitute
from vere_spec.bounds.compiled.lanes import (
    Lanes,
    if_less,
    kernel,
    lane,
    least,
    load,
    most,
    multiply_add,
    skip,
    splat,
    store,
)
from vere_spec.bounds.compiled.record import RECORDING, best_stop, forget_stops, note_cases, note_refutation
from vere_spec.bounds.compiled.state import LANES, Floats, Integers, Net, State

STEPS = 4
OVERSHOOT = 1.5
"""How far past zero a step aims, since the bound rises more slowly than its tangent."""


@kernel
def start_rows(s: State, count: int) -> None:
    """Give each of the first `count` lanes its one atom, and list the atoms of those lanes' clauses as alive."""
    first, end = s.start[s.layers], s.alive_start[s.layers]
    for k in range(count):
        for at in range(s.clause_start[s.lane_clause[k]], s.clause_start[s.lane_clause[k] + 1]):
            n = first + s.clause_atoms[at]
            if not s.listed[n]:
                s.listed[n], s.alive[end] = 1, n
                store(s.coefficient, n, splat(0.0))
                store(s.outer, n, splat(0.0))
                end += 1
            s.outer[LANES * n + k] = 1.0  # the atoms' `outer` marks which of them a lane may mix in
        s.coefficient[LANES * (first + s.lane_atom[k]) + k] = 1.0
    s.alive_start[s.layers + 1] = end
    for k in range(s.alive_start[s.layers], end):
        s.listed[s.alive[k]] = 0
    for k in range(s.alive_start[s.layers]):
        store(s.tuned_slope, s.alive[k], load(s.plain_slope, s.alive[k]))


@kernel
def input_factor(s: State, n: int, i: int) -> Lanes:
    """Of input `i` in the atom that is neuron `n`."""
    return splat(s.atom_inputs[(n - s.start[s.layers]) * s.inputs + i])


@kernel
def bound_rows(s: State, net: Net) -> tuple[Lanes, Lanes, Lanes]:
    """The rows' constants, rounding errors and interval bounds. Layer 0 of `s.coefficient` gets their slopes."""
    if RECORDING:
        forget_stops(s.log)
    constant, error, interval = substitute(s, net, s.layers, s.tuned_slope)
    for i in range(s.inputs):
        direct = splat(0.0)
        for k in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
            direct = multiply_add(load(s.coefficient, s.alive[k]), input_factor(s, s.alive[k], i), direct)
        store(s.coefficient, i, load(s.coefficient, i) + direct)
        interval = interval + least(direct * splat(s.low[i]), direct * splat(s.high[i]))
    return constant, error, if_finite(interval)


@kernel
def cut(s: State, k: int, constant: float, box: Floats) -> float:
    """Lane `k`'s bound over `box`. Leaves the minimiser in `s.activated` and shrinks `box` to where the row is <= 0."""
    bound = constant
    for i in range(s.inputs):
        slope = s.coefficient[LANES * i + k]
        s.activated[LANES * i + k] = box[i] if slope > 0 else box[s.inputs + i]
        bound += slope * s.activated[LANES * i + k]
    if not abs(bound) < 1e300:
        return -math.inf
    is_useful = bound > 0
    if bound <= 0:
        for i in range(s.inputs):
            slope, corner = s.coefficient[LANES * i + k], s.activated[LANES * i + k]
            reach = -bound / abs(slope) * (1 + 1e-12) + 1e-15 * abs(corner) + 1e-300
            if slope > 0 and corner + reach < box[s.inputs + i]:
                box[s.inputs + i], is_useful = corner + reach, True
            if slope < 0 and corner - reach > box[i]:
                box[i], is_useful = corner - reach, True
    if RECORDING and is_useful:
        note_refutation(s, k, 0)
    return bound


@kernel
def forward_to_atoms(s: State, net: Net, relaxed: bool) -> None:
    forward(s, net, s.layers, s.tuned_slope, relaxed)
    for k in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
        value = load(s.value, s.alive[k])
        for i in range(s.inputs):
            value = multiply_add(load(s.activated, i), input_factor(s, s.alive[k], i), value)
        store(s.value, s.alive[k], value)


@kernel
def slope_gradient(s: State, n: int, leak: float) -> Lanes:
    """The rows' gradient in neuron `n`'s lower slope; zero where the slope is at the limit that it points to."""
    zero, slope = splat(0.0), load(s.tuned_slope, n)
    gradient = most(load(s.outer, n), zero) * load(s.value, n)
    return if_less(zero, if_less(gradient, zero, slope - splat(leak), splat(1.0) - slope), gradient, zero)


@kernel
def tune(s: State, bound: Lanes) -> None:
    """One Polyak step towards a bound of zero, once `forward_to_atoms` has run the relaxation from the minimisers."""
    zero = splat(0.0)
    top, mixed = splat(-math.inf), zero
    for k in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
        n = s.alive[k]
        top = most(if_less(zero, load(s.outer, n), load(s.value, n), top), top)
        mixed = multiply_add(load(s.coefficient, n), load(s.value, n), mixed)
    gap = most(top - mixed, zero)
    norm = gap * gap + splat(1e-300)
    for layer in range(1, s.layers):
        for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
            gradient = slope_gradient(s, s.unstable[k], s.leak[layer])
            norm = multiply_add(gradient, gradient, norm)
    step = most(splat(-OVERSHOOT) * bound / norm, zero)
    for layer in range(1, s.layers):
        for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
            n = s.unstable[k]
            slope = multiply_add(step, slope_gradient(s, n, s.leak[layer]), load(s.tuned_slope, n))
            store(s.tuned_slope, n, least(most(slope, splat(s.leak[layer])), splat(1.0)))
    shift = least(most(step * gap, zero), splat(0.5))
    for k in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
        n = s.alive[k]
        gain = if_less(load(s.value, n), top, zero, shift) * load(s.outer, n)
        store(s.coefficient, n, multiply_add(load(s.coefficient, n), splat(1.0) - shift, gain))


@kernel
def try_minimisers(s: State, net: Net, count: int, error: Lanes, is_open: Integers) -> None:
    """Run the network on the open lanes' minimisers, and keep in `s.point` the one with the lowest margin."""
    forward_to_atoms(s, net, False)
    margin = splat(-math.inf)
    for k in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
        value = load(s.value, s.alive[k])
        if s.alive[k] >= s.start[s.layers] + s.first_constraint:
            value = if_less(splat(0.0), value, splat(math.inf), splat(-math.inf))
        margin = most(if_less(splat(0.0), load(s.outer, s.alive[k]), value, margin), margin)
    for k in range(count):
        if is_open[s.lane_clause[k]] and lane(margin, k) < s.point[0]:
            s.point[0], s.point[1] = lane(margin, k), lane(error, k)
            for i in range(s.inputs):
                s.point[2 + i] = s.activated[LANES * i + k]


@kernel
def refute_lanes(s: State, net: Net, count: int, is_open: Integers) -> None:
    start_rows(s, count)
    for step in range(STEPS):
        constant, error, interval = bound_rows(s, net)
        score_inputs(s, s.layers, 1e-3)
        store(s.scratch, 0, splat(0.0))
        for k in range(count):
            clause = s.lane_clause[k]
            if is_open[clause]:
                s.scratch[k] = cut(s, k, lane(constant, k), skip(s.clause_box, 2 * s.inputs * clause))
                is_open[clause] = not (s.scratch[k] > 0 or lane(interval, k) > 0)
                if RECORDING and s.scratch[k] <= 0 < lane(interval, k):
                    note_refutation(s, k, best_stop(s.log, k))
                if s.scratch[k] > s.clause_bound[clause]:
                    s.clause_bound[clause] = s.scratch[k]
                    for i in range(s.inputs):
                        s.clause_score[clause * s.inputs + i] = s.lane_score[LANES * i + k]
        still_open = 0
        for k in range(count):
            still_open += is_open[s.lane_clause[k]]
        if not still_open:
            return
        if step < STEPS - 1:
            forward_to_atoms(s, net, True)
            tune(s, load(s.scratch, 0))
    try_minimisers(s, net, count, error, is_open)


@kernel
def refute(s: State, net: Net, is_open: Integers) -> None:
    """Close the clauses that the relaxation refutes, and find each other one's box, bound and branching scores."""
    s.point[0], count = math.inf, 0
    if RECORDING:
        note_cases(s, is_open)
    for clause in range(s.clauses):
        s.clause_bound[clause] = -math.inf
        for i in range(s.inputs):
            s.clause_box[2 * s.inputs * clause + i] = s.low[i]
            s.clause_box[2 * s.inputs * clause + s.inputs + i] = s.high[i]
            s.clause_score[s.inputs * clause + i] = 0.0
        for at in range(s.clause_start[clause], s.clause_start[clause + 1]):
            if is_open[clause] and not s.stop[0]:
                s.lane_clause[count], s.lane_atom[count] = clause, s.clause_atoms[at]
                count += 1
                if count == LANES:
                    refute_lanes(s, net, count, is_open)
                    count = 0
    if count:
        refute_lanes(s, net, count, is_open)
