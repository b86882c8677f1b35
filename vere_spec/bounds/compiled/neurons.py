"""Bounding and relaxing every neuron on one box. `bounds` is one entry of `State.stack_bounds`."""

from __future__ import annotations

from vere_spec.bounds.compiled.crown import blame_inputs, substitute, walk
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
from vere_spec.bounds.compiled.state import LANES, Floats, Integers, State


@kernel
def bound_by_intervals(s: State, layer: int, bounds: Floats) -> bool:
    """Tighten a layer's bounds from those of the layer before, and find its rounding error. False on overflow."""
    first, below = s.start[layer], s.start[layer - 1]
    blocks, sources = (s.start[layer + 1] - first) // LANES, skip(s.alive, below)
    weight, weight_error = skip(s.weight, s.weight_start[layer]), skip(s.weight_error, s.weight_start[layer])
    if not s.ceiling[layer] > 0:
        return False
    for k in range(s.alive_count[layer - 1]):
        if not (-s.low[below + sources[k]] < s.ceiling[layer] and s.high[below + sources[k]] < s.ceiling[layer]):
            return False
    for block in range(blocks):
        here = first // LANES + block
        centre, radius, error = load(s.bias, here), splat(0.0), load(s.bias_error, here)
        for k in range(s.alive_count[layer - 1]):
            low, high, at = s.low[below + sources[k]], s.high[below + sources[k]], sources[k] * blocks + block
            centre = multiply_add(load(weight, at), splat(0.5 * (high + low)), centre)
            radius = multiply_add(absolute(load(weight, at)), splat(0.5 * (high - low)), radius)
            error = multiply_add(load(weight_error, at), splat(max(high, -low)), error)
        store(s.error, here, error)
        store(bounds, here, most(centre - radius - error, load(bounds, here)))
        upper = skip(bounds, s.neurons)
        store(upper, here, least(centre + radius + error, load(upper, here)))
    return True


@kernel
def list_unstable(s: State, layer: int, bounds: Floats) -> None:
    first, count = s.start[layer], 0
    if s.leak[layer] < 1:
        for j in range(s.size[layer]):
            s.unstable[first + count] = j
            count += (bounds[first + j] < 0) & (bounds[s.neurons + first + j] > 0)
    s.unstable_count[layer] = count


@kernel
def follow_minimisers(s: State, top: int) -> None:
    """Set each row's lower slopes to the ones that are exact where its last bound was attained."""
    for i in range(s.inputs):
        store(s.activated, i, if_less(load(s.outer, i), splat(0.0), splat(s.high[i]), splat(s.low[i])))
    walk(s, top - 1, s.plain_slope, True)
    for layer in range(top):
        for k in range(s.alive_count[layer]):
            n = s.start[layer] + s.alive[s.start[layer] + k]
            exact = if_less(splat(0.0), load(s.value, n), splat(1.0), splat(s.leak[layer]))
            store(s.tuned_slope, n, exact if s.intercept[n] > 0 else load(s.plain_slope, n))


@kernel
def tighten(s: State, layer: int, rows: Integers, count: int, bounds: Floats) -> None:
    """Bound up to LANES / 2 neurons from both sides, and note which inputs widen them."""
    first, still_unstable = s.start[layer], False
    for k in range(count):
        store(s.coefficient, first + rows[k], splat(0.0))
        s.coefficient[LANES * (first + rows[k]) + 2 * k] = 1.0
        s.coefficient[LANES * (first + rows[k]) + 2 * k + 1] = -1.0
    best = substitute(s, layer, rows, count, s.plain_slope)[2]
    for k in range(count):
        still_unstable |= lane(best, 2 * k) < 0 and lane(best, 2 * k + 1) < 0
    if still_unstable and layer > 1:
        follow_minimisers(s, layer)
        best = most(substitute(s, layer, rows, count, s.tuned_slope)[2], best)
    blame_inputs(s, layer, 0.5)
    for k in range(count):
        n, total = first + rows[k], 1e-300
        bounds[n] = max(bounds[n], lane(best, 2 * k))
        bounds[s.neurons + n] = min(bounds[s.neurons + n], -lane(best, 2 * k + 1))
        influence = skip(s.influence, n * s.inputs)
        for i in range(s.inputs):
            influence[i] = s.lane_blame[LANES * i + 2 * k] + s.lane_blame[LANES * i + 2 * k + 1]
            total += influence[i]
        for i in range(s.inputs):
            influence[i] /= total


@kernel
def relax(s: State, layer: int, bounds: Floats) -> None:
    """Set each neuron's bounds after activation and its two lines, and list those that are alive."""
    first, leak, count = s.start[layer], s.leak[layer], 0
    for j in range(s.size[layer]):
        n = first + j
        lower, upper = bounds[n], bounds[s.neurons + n]
        if upper <= 0 and leak == 0:
            continue
        s.alive[first + count] = j
        count += 1
        s.low[n], s.high[n] = max(lower, leak * lower), max(upper, leak * upper)
        chord = slope = leak if upper <= 0 else 1.0
        s.intercept[n] = 0.0
        if lower < 0 < upper and leak < 1:
            chord, slope = (upper - leak * lower) / (upper - lower), 1.0 if upper > -lower else leak
            s.intercept[n] = (leak - chord) * lower
        s.chord[n] = chord
        store(s.plain_slope, n, splat(slope))
    s.alive_count[layer] = count


@kernel
def bound_network(s: State, bounds: Floats) -> bool:
    """Bound and relax every layer before the atoms. Only unstable neurons are substituted back. False on overflow."""
    relax(s, 0, bounds)
    for layer in range(1, s.layers):
        if not bound_by_intervals(s, layer, bounds):
            return False
        list_unstable(s, layer, bounds)
        for k in range(0, s.unstable_count[layer], LANES // 2):
            if not s.stop[0]:
                count = min(LANES // 2, s.unstable_count[layer] - k)
                tighten(s, layer, skip(s.unstable, s.start[layer] + k), count, bounds)
        list_unstable(s, layer, bounds)
        relax(s, layer, bounds)
    return bound_by_intervals(s, s.layers, bounds)
