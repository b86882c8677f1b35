"""Planes below the rows on most of one piece: CROWN with the neurons' bounds trimmed.

In many dimensions a neuron is near its extreme values on only a sliver of a box. So an unstable neuron's bound is
moved in to a few standard deviations, and the plane that cuts off the sliver is kept as a *trim*. All later bounds hold
where every trim is positive, and the count gives up the rest. The normal approximation only chooses where to cut.
"""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.cells import MOST_TRIMS, Grid, Tally
from vere_spec.bounds.compiled.crown import forward, pick_rows, score_inputs, substitute
from vere_spec.bounds.compiled.distribution import eliminate, failure, lowered, set_constant
from vere_spec.bounds.compiled.lanes import (
    Lanes,
    absolute,
    if_less,
    kernel,
    lane,
    least,
    load,
    most,
    multiply_add,
    skip,
    splat,
    square_root,
    store,
)
from vere_spec.bounds.compiled.neurons import bound_by_intervals, list_unstable, note_influence, relax
from vere_spec.bounds.compiled.state import LANES, Floats, Net, State

LEAST_GAIN = 0.3
"""In standard deviations: a trim that moves a bound by less is not worth its convolution."""
NEARLY_STABLE = 0.3
"""In standard deviations: a trim that ends so near to zero goes on to it."""
LARGEST_TRIM = 0.1
"""As a share of the cell."""
TUNING_STEP = 0.8
"""How far a lower slope moves towards the one that is exact where the bound matters."""


@kernel
def row_moments(s: State, g: Grid, constant: Lanes) -> tuple[Lanes, Lanes]:
    """About the mean and standard deviation of the planes in layer 0, at the worst values that are ignored."""
    mean, variance = constant, splat(1e-300)
    for i in range(s.inputs):
        slope = load(s.coefficient, i)
        mean = mean + multiply_add(slope, splat(g.mean[i]), absolute(slope) * splat(-g.radius[i]))
        variance = multiply_add(slope * slope, splat(g.variance[i]), variance)
    return mean, square_root(variance)


@kernel
def tune_slopes(s: State, g: Grid, net: Net, top: int, stride: Lanes) -> None:
    """Move the lower slopes towards those that are exact at the point `stride` down each row's plane."""
    for i in range(s.inputs):
        point = splat(g.mean[i]) - stride * load(s.coefficient, i) * splat(g.variance[i])
        store(s.activated, i, least(most(point, splat(s.low[i])), splat(s.high[i])))
    forward(s, net, top - 1, s.plain_slope, True)
    for layer in range(top):
        leak, one = splat(s.leak[layer]), splat(1.0)
        for k in range(s.alive_start[layer], s.alive_start[layer + 1]):
            n = s.alive[k]
            exact, slope = if_less(splat(0.0), load(s.value, n), one, leak), load(s.plain_slope, n)
            moved = least(most(multiply_add(splat(TUNING_STEP), exact - slope, slope), leak), one)
            store(s.tuned_slope, n, moved if s.intercept[n] > 0 else slope)


@kernel
def keep(best: Floats, i: int, new: Lanes, gain: Lanes) -> None:
    store(best, i, if_less(splat(0.0), gain, new, load(best, i)))


@kernel
def find_planes(s: State, g: Grid, t: Tally, net: Net, top: int, cut: float, best: Floats) -> Lanes:
    """Leave in `best` planes below the picked rows, and return the rows' bounds on the whole piece.

    Of the planes with plain and with tuned slopes, each row keeps the one that is higher `cut` standard deviations
    below its mean; or for no `cut`, near its zero. The last rows leave those slopes in `s.plain_slope`.
    But for rows with a tolerance, a plane holds only where its row is not positive.
    """
    bound, plain, depth = splat(-math.inf), splat(0.0), splat(cut)
    only_sign = top < s.layers or not t.has_tolerance
    for is_tuned in range(2 if s.unstable_start[top] else 1):
        constant, _, interval = substitute(s, net, top, s.tuned_slope if is_tuned else s.plain_slope, only_sign)
        mean, deviation = row_moments(s, g, constant)
        if not (is_tuned or cut):
            depth = least(most(mean / deviation, splat(-2.0)), splat(2.0))
        bound, height = most(interval, bound), mean - depth * deviation
        gain, plain = height - plain if is_tuned else splat(1.0), height
        for i in range(s.inputs):
            keep(best, i, load(s.coefficient, i), gain)
        keep(best, s.inputs, constant, gain)
        keep(best, s.inputs + 1, mean, gain)
        keep(best, s.inputs + 2, deviation, gain)
        for k in range(s.unstable_start[top] if is_tuned and top == s.layers else 0):
            keep(s.plain_slope, s.unstable[k], load(s.tuned_slope, s.unstable[k]), gain)
        if s.unstable_start[top] and not is_tuned:
            tune_slopes(s, g, net, top, depth / deviation)
    score_inputs(s, top, 0.3 if cut else 1e-3)
    return bound


@kernel
def take_plane(t: Tally, inputs: int, place: int, plane: Floats) -> None:
    for i in range(inputs + 1):
        plane[i] = t.best[place + LANES * i]


@kernel
def add_trim(g: Grid, t: Tally, place: int, bound: float) -> bool:
    """Give up where a plane in `t.best` is not above `bound`, for any value that is ignored in the piece.

    False, and no trim, if that is no sliver: the plane may be level but for rounding.
    """
    plane = skip(t.trim, t.trims[0] * (g.inputs + 1))
    take_plane(t, g.inputs, place, plane)
    lowered(g, plane)
    plane[g.inputs] -= bound
    eliminate(g, plane, t.piece, False)
    is_sliver = failure(g, plane, t.piece, 0) < LARGEST_TRIM
    t.trims[0] += is_sliver
    return is_sliver


@kernel
def trim_neurons(s: State, g: Grid, t: Tally, net: Net, layer: int, first: int, cut: float) -> None:
    """Bound the next LANES / 2 unstable neurons from both sides, and trim each on the side that is nearer to zero."""
    neurons, count = skip(s.unstable, first), min(LANES // 2, s.unstable_start[layer + 1] - first)
    at = (1 + neurons[0]) * LANES * (s.inputs + 3)
    pick_rows(s, layer, neurons, count, True)
    found = find_planes(s, g, t, net, layer, cut, skip(t.best, at))
    means, deviations = skip(t.best, at + LANES * (s.inputs + 1)), skip(t.best, at + LANES * (s.inputs + 2))
    for k in range(count):
        n, near = neurons[k], 2 * k + (means[2 * k + 1] > means[2 * k])
        low, negated = max(t.bounds[n], lane(found, 2 * k)), max(-t.bounds[s.neurons + n], lane(found, 2 * k + 1))
        known, trimmed = negated if near & 1 else low, means[near] - cut * deviations[near]
        if max(low, negated) < 0 and trimmed > known + LEAST_GAIN * deviations[near] and t.trims[0] < MOST_TRIMS:
            trimmed = 0.0 if trimmed > -NEARLY_STABLE * deviations[near] else trimmed
            if add_trim(g, t, at + near, trimmed):
                low, negated = (low, trimmed) if near & 1 else (trimmed, negated)
        t.bounds[n], t.bounds[s.neurons + n], t.place[n] = low, -negated, at + 2 * k
        if max(low, negated) < 0:
            note_influence(s, n, 2 * k)


@kernel
def plane_moments(s: State, t: Tally, n: int) -> tuple[Floats, Floats]:
    """The means and standard deviations of the planes below an unstable neuron and below its negative."""
    means = skip(t.best, t.place[n] + LANES * (s.inputs + 1))
    return means, skip(means, LANES)


@kernel
def choose_slopes(s: State, t: Tally, layer: int) -> None:
    """Start from the lower slopes that are exact on most of the piece, which lopsided bounds do not tell."""
    for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
        means, deviations = plane_moments(s, t, s.unstable[k])
        slope = 0.5 + 2 * (means[0] - means[1]) / (deviations[0] + deviations[1])
        store(s.plain_slope, s.unstable[k], least(most(splat(slope), splat(s.leak[layer])), splat(1.0)))


@kernel
def bound_piece(s: State, g: Grid, t: Tally, net: Net, cut: float) -> bool:
    """Fill `t.row` for the box in `t.bounds`, and tighten the rest of that. False on overflow, or if stopped."""
    for layer in range(s.layers + 1):
        if layer and not bound_by_intervals(s, net, layer, t.bounds):
            return False
        if layer < s.layers:
            list_unstable(s, net, layer, t.bounds)
            for first in range(s.unstable_start[layer], s.unstable_start[layer + 1], LANES // 2):
                if s.stop[0]:
                    return False
                trim_neurons(s, g, t, net, layer, first, cut)
            relax(s, net, layer, t.bounds)
            choose_slopes(s, t, layer)
    rows, members = t.outcomes * t.outcome_rows, skip(net.member, net.member_start[s.layers])
    for first in range(0, rows, LANES):
        pick_rows(s, s.layers, skip(members, first), min(LANES, rows - first), False)
        found = find_planes(s, g, t, net, s.layers, 0.0, t.best)
        for k in range(min(LANES, rows - first)):
            row = skip(t.row, (first + k) * (2 * s.inputs + 1))
            take_plane(t, s.inputs, k, row)
            is_settled = not t.has_tolerance and max(lane(found, k), t.bounds[members[first + k]]) > 0
            if is_settled:
                set_constant(g, row, 1.0)
            for i in range(s.inputs):
                row[s.inputs + 1 + i] = 0.0 if is_settled else s.lane_score[LANES * i + k]
    return True
