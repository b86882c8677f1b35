"""CROWN on a relaxed network, for LANES rows at a time: back to the inputs, and forward from their minimisers.

Bounds are on the values that the model computes in floating point: each neuron's rounding error is charged wherever a
row passes through it.
"""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.lanes import (
    Lanes,
    absolute,
    if_less,
    kernel,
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
def walk(s: State, top: int, slopes: Floats, relaxed: bool) -> None:
    """Run the points in layer 0 of `s.activated` up to layer `top`, through the network or the rows' relaxation."""
    for layer in range(1, top + 1):
        first, step, leak = s.start[layer], s.start[layer + 1] - s.start[layer], splat(s.leak[layer])
        source = side(s, s.activated, layer - 1, step)
        multiply(skip(s.weight, s.weight_start[layer]), side(s, s.value, layer, 1), source)
        for k in range(s.alive_count[layer]):
            n = first + s.alive[first + k]
            value = load(s.value, n) + splat(s.bias[n])
            store(s.value, n, value)
            if relaxed:
                above = multiply_add(value, splat(s.chord[n]), splat(s.intercept[n]))
                store(s.activated, n, if_less(load(s.outer, n), splat(0.0), above, value * load(slopes, n)))
            else:
                store(s.activated, n, most(value, leak * value))


@kernel
def blame_inputs(s: State, top: int, direct_share: float) -> None:
    """Spread the slack that unstable neurons below `top` cost the rows over the inputs that widen those neurons.

    Each input also gets `direct_share` of the width that it adds to the rows itself.
    """
    for i in range(s.inputs):
        store(s.lane_blame, i, absolute(load(s.coefficient, i)) * splat(direct_share * (s.high[i] - s.low[i])))
    for layer in range(1, top):
        for k in range(s.unstable_count[layer]):
            n = s.start[layer] + s.unstable[s.start[layer] + k]
            slack = most(load(s.outer, n) * splat(-s.intercept[n]), splat(0.0))
            for i in range(s.inputs):
                blame = multiply_add(slack, splat(s.influence[n * s.inputs + i]), load(s.lane_blame, i))
                store(s.lane_blame, i, blame)
