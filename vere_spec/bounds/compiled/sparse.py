"""alpha- and beta-CROWN on a sparse graph, with one bound in each SIMD lane. The duals are those of `Triangle`.

`certify` is the sound pass, in float64. `optimise` runs the same pass in float32, and only proposes.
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
    retyped,
    skip,
    splat_for,
    square_root,
    store,
)
from vere_spec.bounds.compiled.sparse_state import (
    BEST,
    BEST_OUTER,
    BLOCK,
    DUAL,
    FIELDS,
    GRID,
    INNER,
    INTERCEPT,
    LOWER_LINE_LOSS,
    MEAN,
    NO_NODE,
    OUTER,
    SIDE,
    SLOPE,
    SQUARE,
    Graph,
    Reals,
    Rows,
)
from vere_spec.bounds.compiled.state import Integers

SLOPE_RATE, MULTIPLIER_RATE, WEIGHT_RATE, SCALE_RATE = 0.25, 0.3, 0.1, 0.5
"""Of Adam. A multiplier's is in units of the coefficients near it, and the scale's is relative."""
MOMENTUM, DECAY = 0.7, 0.96
AT_MINIMISER = 0.75
"""A split's gains are judged this far along the way from zero to the neuron's value at the minimiser."""


@kernel
def _fields(graph: Graph, table: Reals, entry: int) -> Reals:
    return skip(table, entry * FIELDS * graph.lanes)


@kernel
def _end(graph: Graph, rows: Rows, layers: int) -> int:
    """How many neurons of the first `layers` take part."""
    return min(graph.first[layers], rows.width)


@kernel
def _product(start: Integers, index: Integers, weight: Reals, value: Reals, block: int) -> tuple[Lanes, ...]:
    a = b = c = d = splat_for(value, 0.0)
    for k in range(start[block], start[block + 1]):
        x, w = load(value, index[k]), skip(weight, BLOCK * k)
        a, b, c, d = (
            multiply_add(w[0], x, a),
            multiply_add(w[1], x, b),
            multiply_add(w[2], x, c),
            multiply_add(w[3], x, d),
        )
    return a, b, c, d


@kernel
def _limited(own: Reals, leak: float, dual: Lanes) -> Lanes:
    """A slope lies between the ReLU's two, and a multiplier is not negative."""
    slope = load(own, SLOPE)
    return if_less(0.0, absolute(load(own, SIDE)), most(0.0, dual), least(1.0 - slope, most(leak - slope, dual)))


@kernel
def _relax(graph: Graph, rows: Rows, row: int) -> None:
    """Fill the lanes from `row` on. Spare lanes repeat the last row."""
    lanes, terms = graph.lanes, retyped(rows.term, graph.value)
    for k in range(lanes):
        r = min(row + k, rows.size - 1)
        for t in range(rows.terms):
            _fields(graph, terms, t)[DUAL * lanes + k] = rows.weight[r * rows.terms + t]
    for n in range(_end(graph, rows, rows.layers)):
        own, leak = _fields(graph, graph.neuron, n), graph.leak[n]
        for k in range(lanes):
            r = min(row + k, rows.size - 1)
            at, source = rows.domain[r] * rows.width + graph.place[n], rows.source[r] * rows.width + graph.place[n]
            own[SLOPE * lanes + k], own[INTERCEPT * lanes + k] = rows.lower[at], rows.upper[at]
            own[SIDE * lanes + k] = rows.duals[source]
        negative, positive, dual = least(0.0, load(own, SLOPE)), most(0.0, load(own, INTERCEPT)), load(own, SIDE)
        width = positive - negative
        share = positive / if_less(0.0, width, width, 1.0)
        slope = share + leak * (1.0 - share)
        store(own, SLOPE, slope)
        store(own, INTERCEPT, most(positive * (1.0 - slope), negative * (leak - slope)))
        store(own, SIDE, if_less(0.0, positive, if_less(negative, 0.0, 0.0, -1.0), 1.0))
        store(own, DUAL, _limited(own, leak, dual))
    for node in range(graph.start[rows.layers], graph.start[graph.layers]):
        store(graph.value, node, 0.0)


@kernel
def _exchange(graph: Graph, rows: Rows, row: int, layer: int, adds: bool) -> None:
    """For the terms on one layer: add their weights to its coefficients, or else note their values."""
    lanes = graph.lanes
    for t in range(rows.terms):
        own = _fields(graph, retyped(rows.term, graph.value), t)
        for k in range(lanes):
            node = rows.node[min(row + k, rows.size - 1) * rows.terms + t]
            if graph.start[layer] <= node < graph.start[layer + 1]:
                if adds:
                    graph.value[node * lanes + k] += own[DUAL * lanes + k]
                else:
                    own[INNER * lanes + k] = graph.value[node * lanes + k]


@kernel
def _backward(graph: Graph, rows: Rows, row: int) -> Lanes:
    """The bound. Each node's coefficient is left in `value`."""
    value = graph.value
    bound = slack = splat_for(value, 0.0)
    for layer in range(rows.layers - 1, -1, -1):
        for block in range(graph.start[layer] // BLOCK, graph.start[layer + 1] // BLOCK):
            if layer < rows.layers - 1:
                a, b, c, d = _product(graph.reader_start, graph.reader, graph.reader_weight, value, block)
            else:
                a = b = c = d = splat_for(value, 0.0)
            store(value, BLOCK * block, a)
            store(value, BLOCK * block + 1, b)
            store(value, BLOCK * block + 2, c)
            store(value, BLOCK * block + 3, d)
        for n in range(graph.first[layer], _end(graph, rows, layer + 1)):
            own, outer = _fields(graph, graph.neuron, n), load(value, graph.node[n])
            side = load(own, SIDE)
            factor = if_less(0.0, absolute(side), side, most(0.0, outer))
            store(own, OUTER, outer)
            store(value, graph.node[n], multiply_add(factor, load(own, DUAL), outer * load(own, SLOPE)))
            bound = multiply_add(least(0.0, outer), load(own, INTERCEPT), bound)
        _exchange(graph, rows, row, layer, True)
        for node in range(graph.start[layer], graph.start[layer + 1]):
            bound = multiply_add(load(value, node), graph.bias[node], bound)
            slack = multiply_add(absolute(load(value, node)), graph.error[node], slack)
    return bound - slack


@kernel
def _snap(graph: Graph, rows: Rows) -> None:
    """Move each lower slope to the grid. Adding 2^52 rounds to a whole number."""
    for n in range(_end(graph, rows, rows.layers)):
        own = _fields(graph, graph.neuron, n)
        slope, dual = load(own, SLOPE), load(own, DUAL)
        snapped = ((slope + dual) * float(GRID) + 2.0**52 - 2.0**52) / float(GRID) - slope
        store(own, DUAL, _limited(own, graph.leak[n], if_less(0.0, absolute(load(own, SIDE)), dual, snapped)))


@kernel
def certify(graph: Graph, rows: Rows, records: bool) -> None:
    """If it `records`, it reports the duals that it used, and the neurons' coefficients."""
    for group in range(-(-rows.size // graph.lanes)):
        row = group * graph.lanes
        _relax(graph, rows, row)
        if records:
            _snap(graph, rows)
        bound = _backward(graph, rows, row)
        for k in range(min(graph.lanes, rows.size - row)):
            rows.bound[row + k] = lane(bound, k)
            for n in range(_end(graph, rows, rows.layers) if records else 0):
                own, at = skip(_fields(graph, graph.neuron, n), k), (row + k) * rows.width + graph.place[n]
                rows.best[at], rows.outer[at] = own[DUAL * graph.lanes], own[OUTER * graph.lanes]


@kernel
def _at_minimiser(graph: Graph, node: int, total: Lanes) -> None:
    coefficient, error = load(graph.value, node), graph.error[node]
    shift = if_less(coefficient, 0.0, error, if_less(0.0, coefficient, -error, 0.0))
    store(graph.value, node, total + graph.bias[node] + shift)


@kernel
def _blend(own: Reals, field: int, new: Lanes, share: float) -> Lanes:
    store(own, field, multiply_add(new - load(own, field), share, load(own, field)))
    return load(own, field)


@kernel
def _direction(own: Reals, gradient: Lanes, step: int) -> Lanes:
    """Adam's step, of about unit length."""
    mean = _blend(own, MEAN, gradient, max(1 - MOMENTUM, 1 / (step + 1)))
    return mean / (square_root(_blend(own, SQUARE, gradient * gradient, 1 / (step + 1))) + 1e-18)


@kernel
def _ascend(own: Reals, leak: float, inner: Lanes, typical: Lanes, gain: Lanes, pace: float, step: int) -> Lanes:
    """A neuron's value along the line that was chosen. Its dual is kept in lanes with a `gain`, and takes a step."""
    side, outer, dual, intercept = load(own, SIDE), load(own, OUTER), load(own, DUAL), load(own, INTERCEPT)
    is_stable = absolute(side)
    store(own, BEST, if_less(0.0, gain, dual, load(own, BEST)))
    store(own, BEST_OUTER, if_less(0.0, gain, outer, load(own, BEST_OUTER)))
    _blend(own, INNER, inner, max(1 - MOMENTUM, 1 / (step + 1)))
    rate = if_less(0.0, is_stable, MULTIPLIER_RATE * (typical + absolute(outer)), SLOPE_RATE)
    move = pace * rate * _direction(own, if_less(0.0, is_stable, side * inner, inner), step)
    store(own, DUAL, _limited(own, leak, dual + move))
    return inner * load(own, SLOPE) + if_less(0.0, outer * (1.0 - is_stable), dual * inner, intercept)


@kernel
def _forward(graph: Graph, rows: Rows, row: int, gain: Lanes, pace: float, step: int) -> None:
    """Run the relaxed graph from the bound's minimiser, which gives the gradient in each dual."""
    value = graph.value
    for layer in range(rows.layers):
        for block in range(graph.start[layer] // BLOCK, graph.start[layer + 1] // BLOCK):
            a, b, c, d = _product(graph.read_start, graph.read, graph.read_weight, value, block)
            _at_minimiser(graph, BLOCK * block, a)
            _at_minimiser(graph, BLOCK * block + 1, b)
            _at_minimiser(graph, BLOCK * block + 2, c)
            _at_minimiser(graph, BLOCK * block + 3, d)
        _exchange(graph, rows, row, layer, False)
        for n in range(graph.first[layer], _end(graph, rows, layer + 1)):
            own, node, typical = _fields(graph, graph.neuron, n), graph.node[n], load(graph.typical, layer)
            store(value, node, _ascend(own, graph.leak[n], load(value, node), typical, gain, pace, step))


@kernel
def _reweigh(graph: Graph, rows: Rows, bound: Lanes, gain: Lanes, pace: float, step: int) -> None:
    """The constraints' weights sum to one. Against them, the target's grows where they hold at the minimiser."""
    terms = retyped(rows.term, graph.value)
    level = total = splat_for(terms, 0.0)
    for t in range(rows.terms):
        own = _fields(graph, terms, t)
        store(own, BEST, if_less(0.0, gain, load(own, DUAL), load(own, BEST)))
        if t:
            level = multiply_add(load(own, DUAL), load(own, INNER), level)
    for t in range(1, rows.terms):
        own = _fields(graph, terms, t)
        move = WEIGHT_RATE * pace * _direction(own, load(own, INNER) - level, step)
        store(own, DUAL, most(1e-12, load(own, DUAL) + move))
        total = total + load(own, DUAL)
    for t in range(1, rows.terms):
        own = _fields(graph, terms, t)
        store(own, DUAL, load(own, DUAL) / total)
    if rows.terms > 1:
        scale = load(terms, DUAL)
        move = _direction(terms, if_less(scale, 0.0, -1.0, 1.0) * load(terms, INNER) - bound, step)
        store(terms, DUAL, scale * (1.0 + SCALE_RATE * most(move, -1.0)))


@kernel
def _forget(own: Reals) -> None:
    store(own, MEAN, 0.0)
    store(own, SQUARE, 0.0)
    store(own, INNER, 0.0)
    store(own, BEST, load(own, DUAL))
    store(own, BEST_OUTER, load(own, OUTER))


@kernel
def _begin(graph: Graph, rows: Rows) -> None:
    """After the first backward pass."""
    for t in range(rows.terms):
        _forget(_fields(graph, retyped(rows.term, graph.value), t))
    for layer in range(rows.layers):
        total = splat_for(graph.value, 0.0)
        for n in range(graph.first[layer], _end(graph, rows, layer + 1)):
            own = _fields(graph, graph.neuron, n)
            total = multiply_add(load(own, OUTER), load(own, OUTER), total)
            _forget(own)
        store(graph.typical, layer, square_root(total / max(1, graph.first[layer + 1] - graph.first[layer])))


@kernel
def _choose(graph: Graph, rows: Rows, row: int) -> None:
    """The neuron whose two halves promise the largest product of gains.

    A half gains the chord's distance from its piece of the ReLU, times the coefficient. At zero that is BaBSR's
    intercept score (Bunel et al., JMLR 2020). It is taken mostly at the minimiser, and scaled by pseudo-costs.
    """
    slack = below = above = splat_for(graph.value, 0.0)
    best = choice = splat_for(graph.value, NO_NODE)
    for n in range(_end(graph, rows, rows.layers)):
        own, place = _fields(graph, graph.neuron, n), graph.place[n]
        outer, intercept, inner = load(own, BEST_OUTER), load(own, INTERCEPT), AT_MINIMISER * load(own, INNER)
        size, floor = most(0.0 - outer, outer / LOWER_LINE_LOSS), (1 - AT_MINIMISER) * intercept
        off = size * most(intercept + (load(own, SLOPE) - graph.leak[n]) * inner, floor)
        on = size * most(intercept + (load(own, SLOPE) - 1.0) * inner, floor)
        score = square_root(off * rows.trust[2 * place]) * square_root(on * rows.trust[2 * place + 1])
        score = if_less(0.0, absolute(load(own, SIDE)), NO_NODE, most(score, 0.0))
        choice = if_less(best, score, place, choice)
        below, above = if_less(best, score, off, below), if_less(best, score, on, above)
        best, slack = most(score, best), multiply_add(absolute(outer), intercept, slack)
    for k in range(min(graph.lanes, rows.size - row)):
        rows.choice[row + k], rows.slack[row + k] = int(lane(choice, k)), lane(slack, k)
        rows.gains[2 * (row + k)], rows.gains[2 * (row + k) + 1] = lane(below, k), lane(above, k)


@kernel
def _report(graph: Graph, rows: Rows, row: int, bound: Lanes) -> None:
    lanes, neurons, terms = graph.lanes, rows.width, retyped(rows.term, graph.value)
    for k in range(min(lanes, rows.size - row)):
        r = row + k
        rows.bound[r] = lane(bound, k)
        for t in range(rows.terms):
            rows.weight[r * rows.terms + t] = _fields(graph, terms, t)[BEST * lanes + k]
        for n in range(_end(graph, rows, rows.layers)):
            own, at = skip(_fields(graph, graph.neuron, n), k), r * neurons + graph.place[n]
            rows.best[at], rows.outer[at] = own[BEST * lanes], own[BEST_OUTER * lanes]


@kernel
def optimise(graph: Graph, rows: Rows, steps: int, first_pace: float) -> None:
    """A bound with a target is in units of that target. Each group of lanes stops once all its bounds are positive."""
    terms = retyped(rows.term, graph.value)
    for group in range(-(-rows.size // graph.lanes)):
        row, best, pace = group * graph.lanes, splat_for(terms, -math.inf), first_pace
        _relax(graph, rows, row)
        for step in range(steps + 1):
            scale = absolute(load(terms, DUAL))
            bound = _backward(graph, rows, row) / if_less(0.0, scale, scale, 1.0)
            if not step:
                _begin(graph, rows)
            gain, best = bound - best, most(bound, best)
            _forward(graph, rows, row, gain, pace, step)
            _reweigh(graph, rows, bound, gain, pace, step)
            rows.steps[0] += 1
            pace, is_open = pace * DECAY, False
            for k in range(graph.lanes):
                is_open |= not lane(best, k) > 0
            if not is_open:
                break
        _choose(graph, rows, row)
        _report(graph, rows, row, best)
