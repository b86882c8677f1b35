"""Bounding and relaxing every neuron on one box. `bounds` is one entry of `State.stack_bounds`."""

from __future__ import annotations

from vere_spec.bounds.compiled.crown import forward, pick_rows, score_inputs, substitute
from vere_spec.bounds.compiled.lanes import (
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
    store,
)
from vere_spec.bounds.compiled.record import (
    RECORDING,
    forget_stops,
    note_bounds,
    note_chords,
    note_intervals,
    note_tightening,
)
from vere_spec.bounds.compiled.state import LANES, Floats, Integers, Net, State

MANY_UNSTABLE = 64
"""Behind so many unstable neurons, a second bound with tuned slopes costs more than the splits that it saves."""


@kernel
def bound_by_intervals(s: State, chain: Net, layer: int, bounds: Floats) -> bool:
    """Tighten a layer's bounds from those of the layer before, and find its rounding error. False on overflow."""
    first, end = s.start[layer] // LANES, s.start[layer + 1] // LANES
    if not s.ceiling[layer] > 0:
        return False
    for block in range(first, end):
        store(s.centre, block, load(chain.bias, block))
        store(s.radius, block, splat(0.0))
        store(chain.error, block, load(s.bias_error, block))
    for k in range(s.alive_start[layer - 1], s.alive_start[layer]):
        low, high, row = s.low[s.alive[k]], s.high[s.alive[k]], chain.row[s.alive[k]]
        if not (-low < s.ceiling[layer] and high < s.ceiling[layer]):
            return False
        middle, half, size = splat(0.5 * (high + low)), splat(0.5 * (high - low)), splat(max(high, -low))
        for block in range(first, end):
            weight, weight_error = load(skip(s.weight, row), block), load(skip(s.weight_error, row), block)
            store(s.centre, block, multiply_add(weight, middle, load(s.centre, block)))
            store(s.radius, block, multiply_add(absolute(weight), half, load(s.radius, block)))
            store(chain.error, block, multiply_add(weight_error, size, load(chain.error, block)))
        s.counts[2] += 4 * (end - first)
    for block in range(first, end):
        centre, reach = load(s.centre, block), load(s.radius, block) + load(chain.error, block)
        upper = skip(bounds, s.neurons)
        store(bounds, block, most(centre - reach, load(bounds, block)))
        store(upper, block, least(centre + reach, load(upper, block)))
    if RECORDING:
        note_intervals(s, layer)
    return True


@kernel
def list_unstable(s: State, net: Net, layer: int, bounds: Floats) -> None:
    count = s.unstable_start[layer]
    if s.leak[layer] < 1:
        for k in range(net.member_start[layer], net.member_start[layer + 1]):
            s.unstable[count] = n = net.member[k]
            count += (bounds[n] < 0) & (bounds[s.neurons + n] > 0)
    s.unstable_start[layer + 1] = count


@kernel
def follow_minimisers(s: State, net: Net, top: int) -> None:
    """Set each row's lower slopes to the ones that are exact where its last bound was attained."""
    for i in range(s.inputs):
        store(s.activated, i, if_less(load(s.outer, i), splat(0.0), splat(s.high[i]), splat(s.low[i])))
    forward(s, net, top - 1, s.plain_slope, True)
    for layer in range(top):
        for k in range(s.alive_start[layer], s.alive_start[layer + 1]):
            n = s.alive[k]
            exact = if_less(splat(0.0), load(s.value, n), splat(1.0), splat(s.leak[layer]))
            store(s.tuned_slope, n, exact if s.intercept[n] > 0 else load(s.plain_slope, n))


@kernel
def note_influence(s: State, n: int, first: int) -> None:
    """From the scores of the neuron's two lanes."""
    influence, total = skip(s.influence, n * s.inputs), 1e-300
    for i in range(s.inputs):
        influence[i] = s.lane_score[LANES * i + first] + s.lane_score[LANES * i + first + 1]
        total += influence[i]
    for i in range(s.inputs):
        influence[i] /= total


@kernel
def tighten(s: State, net: Net, layer: int, neurons: Integers, count: int, bounds: Floats) -> None:
    """Bound up to LANES / 2 neurons from both sides, and note which inputs widen them."""
    pick_rows(s, layer, neurons, count, True)
    if RECORDING:
        forget_stops(s.log)
    best = plain = substitute(s, net, layer, s.plain_slope)[2]
    still_unstable = False
    for k in range(count):
        still_unstable |= lane(best, 2 * k) < 0 and lane(best, 2 * k + 1) < 0
    if still_unstable and layer > 1 and s.unstable_start[layer] < MANY_UNSTABLE:
        follow_minimisers(s, net, layer)
        best = most(substitute(s, net, layer, s.tuned_slope)[2], best)
    if RECORDING:
        note_bounds(s, layer, neurons, count, bounds, plain, best)
    score_inputs(s, layer, 0.5)
    for k in range(count):
        n = neurons[k]
        bounds[n] = max(bounds[n], lane(best, 2 * k))
        bounds[s.neurons + n] = min(bounds[s.neurons + n], -lane(best, 2 * k + 1))
        note_influence(s, n, 2 * k)


@kernel
def relax(s: State, net: Net, layer: int, bounds: Floats) -> None:
    """Set each neuron's bounds after activation and its two lines, and list those that are alive or unstable."""
    leak, count = s.leak[layer], s.alive_start[layer]
    for k in range(net.member_start[layer], net.member_start[layer + 1]):
        n = net.member[k]
        lower, upper = bounds[n], bounds[s.neurons + n]
        if upper <= 0 and leak == 0:
            continue
        s.alive[count] = n
        count += 1
        s.low[n], s.high[n] = max(lower, leak * lower), max(upper, leak * upper)
        chord = slope = leak if upper <= 0 else 1.0
        s.intercept[n] = 0.0
        if lower < 0 < upper and leak < 1:
            chord, slope = (upper - leak * lower) / (upper - lower), 1.0 if upper > -lower else leak
            s.intercept[n] = (leak - chord) * lower
        s.chord[n] = chord
        store(s.plain_slope, n, splat(slope))
    s.alive_start[layer + 1] = count
    list_unstable(s, net, layer, bounds)


@kernel
def bound_network(s: State, net: Net, bounds: Floats) -> bool:
    """Bound and relax every layer before the atoms. Only unstable neurons are substituted back. False on overflow.

    A fold needs no intervals: its errors were found, and overflow ruled out, on a box that holds this one.
    """
    relax(s, net, 0, bounds)
    if RECORDING:
        note_chords(s, 0)
    for layer in range(1, s.layers):
        if not (net.folded or bound_by_intervals(s, net, layer, bounds)):
            return False
        list_unstable(s, net, layer, bounds)
        if RECORDING:
            note_tightening(s, layer)
        end = s.unstable_start[layer + 1]
        for k in range(s.unstable_start[layer], end, LANES // 2):
            if not s.stop[0]:
                tighten(s, net, layer, skip(s.unstable, k), min(LANES // 2, end - k), bounds)
        relax(s, net, layer, bounds)
        if RECORDING:
            note_chords(s, layer)
    return net.folded or bound_by_intervals(s, net, s.layers, bounds)
