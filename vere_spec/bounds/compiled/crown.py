"""CROWN on one box: neuron bounds, their relaxation, and back-substitution of LANES rows at a time.

Bounds are on the values that the model computes in floating point: each neuron's rounding error is charged wherever a
row passes through it. `bounds` is one entry of `State.stack_bounds`.
"""

from __future__ import annotations

import math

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
    store,
)
from vere_spec.bounds.compiled.state import LANES, Floats, Integers, State

Side = tuple[Floats, Integers, int, int]
"""One side of a product: lanes for a layer's neurons, which of them count, how many, and their step in the weights."""


@kernel
def multiply(weight: Floats, target: Side, source: Side) -> None:
    """`target[j] = sum_k weight[j, k] * source[k]`, six targets at a time to keep the multipliers busy."""
    results, targets, target_count, target_step = target
    values, sources, source_count, source_step = source
    last = target_count - 1
    for j in range(0, target_count, 6):
        j0, j1, j2 = targets[j], targets[min(j + 1, last)], targets[min(j + 2, last)]
        j3, j4, j5 = targets[min(j + 3, last)], targets[min(j + 4, last)], targets[min(j + 5, last)]
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0.0)
        for k in range(source_count):
            value, row = load(values, sources[k]), skip(weight, sources[k] * source_step)
            sum0 = multiply_add(value, splat(row[j0 * target_step]), sum0)
            sum1 = multiply_add(value, splat(row[j1 * target_step]), sum1)
            sum2 = multiply_add(value, splat(row[j2 * target_step]), sum2)
            sum3 = multiply_add(value, splat(row[j3 * target_step]), sum3)
            sum4 = multiply_add(value, splat(row[j4 * target_step]), sum4)
            sum5 = multiply_add(value, splat(row[j5 * target_step]), sum5)
        store(results, j0, sum0)
        store(results, j1, sum1)
        store(results, j2, sum2)
        store(results, j3, sum3)
        store(results, j4, sum4)
        store(results, j5, sum5)


@kernel
def side(s: State, array: Floats, layer: int, step: int) -> Side:
    return skip(array, LANES * s.start[layer]), skip(s.alive, s.start[layer]), s.alive_count[layer], step


@kernel
def if_finite(bound: Lanes) -> Lanes:
    """A bound that overflowed says nothing."""
    return if_less(absolute(bound), splat(1e300), bound, splat(-math.inf))


@kernel
def substitute(s: State, top: int, rows: Integers, count: int, slopes: Floats) -> tuple[Lanes, Lanes, Lanes]:
    """Carry the rows in `s.coefficient`, on the neurons `rows` of layer `top`, back to the inputs.

    Returns their constants less the rounding error, that error, and the best plain interval bound met on the way.
    """
    constant, error, interval = splat(0.0), splat(0.0), splat(-math.inf)
    for layer in range(top, 0, -1):
        first, below, step = s.start[layer], s.start[layer - 1], s.start[layer + 1] - s.start[layer]
        for k in range(count):
            coefficient = load(s.coefficient, first + rows[k])
            constant = multiply_add(coefficient, splat(s.bias[first + rows[k]]), constant)
            error = multiply_add(absolute(coefficient), splat(s.error[first + rows[k]]), error)
        source = skip(s.coefficient, LANES * first), rows, count, 1
        multiply(skip(s.weight, s.weight_start[layer]), side(s, s.outer, layer - 1, step), source)
        rows, count, total = skip(s.alive, below), s.alive_count[layer - 1], constant - error
        for k in range(count):
            n = below + rows[k]
            outer, zero = load(s.outer, n), splat(0.0)
            total = multiply_add(outer, if_less(outer, zero, splat(s.high[n]), splat(s.low[n])), total)
            constant = multiply_add(least(zero, outer), splat(s.intercept[n]), constant)
            store(s.coefficient, n, outer * if_less(outer, zero, splat(s.chord[n]), load(slopes, n)))
        interval = most(if_finite(total), interval)
    return constant - error, error, interval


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
def tighten(s: State, layer: int, rows: Integers, count: int, bounds: Floats) -> None:
    """Bound up to LANES / 2 neurons from both sides, and note which inputs widen them."""
    first = s.start[layer]
    for k in range(count):
        store(s.coefficient, first + rows[k], splat(0.0))
        s.coefficient[LANES * (first + rows[k]) + 2 * k] = 1.0
        s.coefficient[LANES * (first + rows[k]) + 2 * k + 1] = -1.0
    _, _, best = substitute(s, layer, rows, count, s.plain_slope)
    for k in range(count):
        n, total = first + rows[k], 1e-300
        bounds[n] = max(bounds[n], lane(best, 2 * k))
        bounds[s.neurons + n] = min(bounds[s.neurons + n], -lane(best, 2 * k + 1))
        influence = skip(s.influence, n * s.inputs)
        for i in range(s.inputs):
            steepness = abs(s.outer[LANES * i + 2 * k]) + abs(s.outer[LANES * i + 2 * k + 1])
            influence[i] = steepness * (s.high[i] - s.low[i])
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
            count = min(LANES // 2, s.unstable_count[layer] - k)
            tighten(s, layer, skip(s.unstable, s.start[layer] + k), count, bounds)
        list_unstable(s, layer, bounds)
        relax(s, layer, bounds)
    return bound_by_intervals(s, s.layers, bounds)


@kernel
def walk(s: State, relaxed: bool) -> None:
    """Run the points in layer 0 of `s.activated` forward, through the network or along the rows' relaxation of it."""
    for layer in range(1, s.layers + 1):
        first, step, leak = s.start[layer], s.start[layer + 1] - s.start[layer], splat(s.leak[layer])
        source = side(s, s.activated, layer - 1, step)
        multiply(skip(s.weight, s.weight_start[layer]), side(s, s.value, layer, 1), source)
        for k in range(s.alive_count[layer]):
            n = first + s.alive[first + k]
            value = load(s.value, n) + splat(s.bias[n])
            store(s.value, n, value)
            if relaxed:
                above = multiply_add(value, splat(s.chord[n]), splat(s.intercept[n]))
                store(s.activated, n, if_less(load(s.outer, n), splat(0.0), above, value * load(s.tuned_slope, n)))
            else:
                store(s.activated, n, most(value, leak * value))
    atoms = s.start[s.layers]
    for k in range(s.alive_count[s.layers]):
        atom = s.alive[atoms + k]
        value = load(s.value, atoms + atom)
        for i in range(s.inputs):
            value = multiply_add(load(s.activated, i), splat(s.atom_inputs[atom * s.inputs + i]), value)
        store(s.value, atoms + atom, value)
