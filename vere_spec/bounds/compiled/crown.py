"""CROWN (Zhang et al., NeurIPS 2018) for LANES rows at a time: back to the inputs, and forward from their minimisers.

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
from vere_spec.bounds.compiled.record import RECORDING, note_stop
from vere_spec.bounds.compiled.state import CHAIN, LANES, Floats, Integers, Net, State

NEURON_WORK = 12
"""What passing a neuron costs beside its products."""
POSITIVE = 1e-300
"""A row whose sign alone matters need only be bounded where it is at most this."""

Side = tuple[Floats, int, int]
"""One side of a product: lanes for each neuron, and the first and last layer whose alive neurons count."""


@kernel
def net_in(s: State, slot: int) -> Net:
    at, folded = slot * s.neurons, slot != CHAIN
    tables = skip(s.rows, at), skip(s.columns, at), skip(s.biases, at), skip(s.errors, at), skip(s.members, at)
    return Net(folded, s.fold_weight if folded else s.weight, *tables, skip(s.member_starts, slot * (s.layers + 2)))


@kernel
def multiply(s: State, net: Net, target: Side, source: Side) -> None:
    """`target[j] = sum_k weight[j, k] * source[k]`, six targets at a time to keep the multipliers busy."""
    results, first, last = target[0], s.alive_start[target[1]], s.alive_start[target[2] + 1] - 1
    values, start, end = source[0], s.alive_start[source[1]], s.alive_start[source[2] + 1]
    s.counts[2] += (last + 1 - first) * (end - start + NEURON_WORK)
    for j in range(first, last + 1, 6):
        j0, j1, j2 = s.alive[j], s.alive[min(j + 1, last)], s.alive[min(j + 2, last)]
        j3, j4, j5 = s.alive[min(j + 3, last)], s.alive[min(j + 4, last)], s.alive[min(j + 5, last)]
        row0, row1, row2 = skip(net.weight, net.row[j0]), skip(net.weight, net.row[j1]), skip(net.weight, net.row[j2])
        row3, row4, row5 = skip(net.weight, net.row[j3]), skip(net.weight, net.row[j4]), skip(net.weight, net.row[j5])
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0.0)
        for k in range(start, end):
            value, column = load(values, s.alive[k]), net.column[s.alive[k]]
            sum0 = multiply_add(value, splat(row0[column]), sum0)
            sum1 = multiply_add(value, splat(row1[column]), sum1)
            sum2 = multiply_add(value, splat(row2[column]), sum2)
            sum3 = multiply_add(value, splat(row3[column]), sum3)
            sum4 = multiply_add(value, splat(row4[column]), sum4)
            sum5 = multiply_add(value, splat(row5[column]), sum5)
        store(results, j0, sum0)
        store(results, j1, sum1)
        store(results, j2, sum2)
        store(results, j3, sum3)
        store(results, j4, sum4)
        store(results, j5, sum5)


@kernel
def if_finite(bound: Lanes) -> Lanes:
    """A bound that overflowed says nothing."""
    return if_less(absolute(bound), splat(1e300), bound, splat(-math.inf))


@kernel
def pick_rows(s: State, layer: int, neurons: Integers, count: int, both_signs: bool) -> None:
    """Make the rows the values of some neurons of a layer: one lane each, or two for the value and its negative."""
    first = s.alive_start[layer]
    for k in range(count):
        s.alive[first + k] = neurons[k]
        store(s.coefficient, neurons[k], splat(0.0))
        lanes = skip(s.coefficient, LANES * neurons[k])
        if both_signs:
            lanes[2 * k], lanes[2 * k + 1] = 1.0, -1.0
        else:
            lanes[k] = 1.0
    s.alive_start[layer + 1] = first + count


@kernel
def switch_on(s: State, layer: int, least_value: Lanes, constant: Lanes, cap: Lanes) -> tuple[Lanes, Lanes]:
    """A neuron that would make a row positive by being off is on wherever the row is not. Take its chord back.

    Returns the rows' new constants, and the caps below which their planes hold.
    """
    level, zero = splat(POSITIVE), splat(0.0)
    for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
        n = s.unstable[k]
        outer = load(s.outer, n)
        if_off = if_less(outer, zero, least_value - outer * splat(s.high[n]), zero)
        constant = constant - if_less(level, if_off, outer * splat(s.intercept[n]), zero)
        cap = if_less(level, if_off, level, cap)
        store(s.coefficient, n, if_less(level, if_off, outer, load(s.coefficient, n)))
        store(s.outer, n, if_less(level, if_off, zero, outer))
    return constant, cap


@kernel
def substitute(s: State, net: Net, top: int, slopes: Floats, only_sign: bool = False) -> tuple[Lanes, Lanes, Lanes]:
    """Carry the rows in `s.coefficient`, on the alive neurons of layer `top`, back to the inputs.

    Returns their constants less the rounding error, that error, and the best plain interval bound met on the way.
    With `only_sign`, a plane may be above its row where the row is positive.
    """
    constant, error, interval, cap = splat(0.0), splat(0.0), splat(-math.inf), splat(math.inf)
    for layer in range(top, 0, -1):
        for k in range(s.alive_start[layer], s.alive_start[layer + 1]):
            coefficient = load(s.coefficient, s.alive[k])
            constant = multiply_add(coefficient, splat(net.bias[s.alive[k]]), constant)
            error = multiply_add(absolute(coefficient), splat(net.error[s.alive[k]]), error)
        multiply(s, net, (s.outer, layer - 1, layer - 1), (s.coefficient, layer, top if net.folded else layer))
        total = constant - error
        for k in range(s.alive_start[layer - 1], s.alive_start[layer]):
            n = s.alive[k]
            outer, zero = load(s.outer, n), splat(0.0)
            total = multiply_add(outer, if_less(outer, zero, splat(s.high[n]), splat(s.low[n])), total)
            constant = multiply_add(least(zero, outer), splat(s.intercept[n]), constant)
            store(s.coefficient, n, outer * if_less(outer, zero, splat(s.chord[n]), load(slopes, n)))
        if layer == 1 or not net.folded:  # in a fold, the rows still have terms on the layers below
            interval = most(least(if_finite(total), cap), interval)
            if RECORDING:
                note_stop(s.log, layer - 1, interval)
        if only_sign:
            constant, cap = switch_on(s, layer - 1, if_finite(total), constant, cap)
    return constant - error, error, interval


@kernel
def forward(s: State, net: Net, top: int, slopes: Floats, relaxed: bool) -> None:
    """Run the points in layer 0 of `s.activated` up to layer `top`, through the network or the rows' relaxation."""
    for layer in range(1, top + 1):
        multiply(s, net, (s.value, layer, layer), (s.activated, 0 if net.folded else layer - 1, layer - 1))
        leak = splat(s.leak[layer])
        for k in range(s.alive_start[layer], s.alive_start[layer + 1]):
            n = s.alive[k]
            value = load(s.value, n) + splat(net.bias[n])
            store(s.value, n, value)
            if relaxed:
                above = multiply_add(value, splat(s.chord[n]), splat(s.intercept[n]))
                store(s.activated, n, if_less(load(s.outer, n), splat(0.0), above, value * load(slopes, n)))
            else:
                store(s.activated, n, most(value, leak * value))


@kernel
def score_inputs(s: State, top: int, direct_share: float) -> None:
    """Branching scores: share what each unstable neuron below `top` costs the rows among the inputs that widen it.

    Each input also gets `direct_share` of the width that it adds to the rows itself.
    """
    for i in range(s.inputs):
        store(s.lane_score, i, absolute(load(s.coefficient, i)) * splat(direct_share * (s.high[i] - s.low[i])))
    for k in range(s.unstable_start[top]):
        n = s.unstable[k]
        slack = most(load(s.outer, n) * splat(-s.intercept[n]), splat(0.0))
        for i in range(s.inputs):
            store(s.lane_score, i, multiply_add(slack, splat(s.influence[n * s.inputs + i]), load(s.lane_score, i)))
    s.counts[2] += s.unstable_start[top] * s.inputs
