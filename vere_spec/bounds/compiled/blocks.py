"""On a grid, winning back most of what a plane has lost to the ReLUs' chords.

A neuron's chord lies above it by a tent, the lesser of two planes. Write each whole variable in prime digits, which are
independent, and gather the digits into a few *blocks* whose points can be listed. A minimum of sums is at least the sum
of the minima, so a tent is at least a sum of one table for each block. The plane with its tents is then still a sum of
independent terms, which is all that a convolution needs.
"""

from __future__ import annotations

from vere_spec.bounds.compiled.cells import BLOCK_POINTS, TABLE, WHOLE, Grid, Tally
from vere_spec.bounds.compiled.crown import net_in, substitute
from vere_spec.bounds.compiled.distribution import extremes, lowered, moments, root
from vere_spec.bounds.compiled.lanes import kernel, lane, least, load, skip, splat, store
from vere_spec.bounds.compiled.state import CHAIN, LANES, Floats, State
from vere_spec.bounds.compiled.trimming import plane_moments, take_plane

LOWEST_TENT = 0.02
"""In the plane's standard deviations: a lower tent is not worth its tables."""
Size = tuple[int, int]
"""How many blocks and digits there are."""


@kernel
def is_listed(g: Grid, cell: Floats, v: int) -> bool:
    return v < g.counted and g.kind[v] == WHOLE and cell[3 * v + 1] - cell[3 * v] <= BLOCK_POINTS


@kernel
def next_digit(g: Grid, v: int, values: int) -> None:
    """Note the leading digit of so many values, and its rank: about the variance that it takes for each bit."""
    base = 2
    while values % base and base * base < values:
        base += 1
    g.left[v], g.leading[v] = values, values if values % base else base
    rank = g.worth[v] * g.worth[v] * (values * values) / root(g.leading[v])
    g.rank[v] = -1.0 if values == 1 else rank if rank > 0 else 0.0  # a NaN must not leave a digit out


@kernel
def gather(g: Grid, cell: Floats) -> Size:
    """Put the digits by rank in the first block with room."""
    blocks = digits = 0
    for v in range(g.counted):
        next_digit(g, v, int(cell[3 * v + 1] - cell[3 * v]) if is_listed(g, cell, v) else 1)
    while True:
        v, rank = -1, -1.0
        for other in range(g.counted):
            if g.rank[other] > rank:
                v, rank = other, g.rank[other]
        if v < 0:
            return blocks, digits
        block, base, digit, g.points[blocks] = 0, g.leading[v], skip(g.digit, 5 * digits), 1
        while g.points[block] * base > BLOCK_POINTS:
            block += 1
        next_digit(g, v, g.left[v] // base)
        digit[0], digit[1], digit[2], digit[3], digit[4] = g.member[g.first[v]], base, g.left[v], block, g.points[block]
        g.points[block] *= base
        blocks, digits = max(blocks, block + 1), digits + 1


@kernel
def tabulate(g: Grid, plane: Floats, blocks: int, digits: int, tables: Floats) -> None:
    """Write what each block's points add to a plane, beside its value at the block's means."""
    for block in range(blocks):
        store(skip(tables, block * TABLE), 0, splat(0.0))
    for number in range(digits):
        digit = skip(g.digit, 5 * number)
        tables[digit[3] * TABLE] -= 0.5 * (digit[1] - 1) * digit[2] * plane[digit[0]]
    for number in range(digits):
        digit = skip(g.digit, 5 * number)
        table, step, stride = skip(tables, digit[3] * TABLE), digit[2] * plane[digit[0]], digit[4]
        for value in range(1, digit[1]):  # each copy overwrites the end of the one before
            for k in range((stride + LANES - 1) // LANES):
                store(skip(table, value * stride), k, load(table, k) + splat(value * step))


@kernel
def level_chords(s: State, g: Grid, t: Tally) -> None:
    """Find the two planes in `t.row` again, with the chords of later layers parallel to their neurons' likelier sides.

    Such a line is far too high, but its tent is level on that side. So the slack in the neuron's own planes, from which
    the tent is built, costs only where the neuron is on its other side.
    """
    for layer in range(2, s.layers):
        for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
            n, leak = s.unstable[k], s.leak[layer]
            means, deviations = plane_moments(s, t, n)
            is_off = int(means[1] > means[0])
            if means[is_off] > -0.5 * deviations[is_off]:
                s.chord[n] = leak if is_off else 1.0
                s.intercept[n] = (1 - leak) * (t.bounds[s.neurons + n] if is_off else -t.bounds[n])
    constant = substitute(s, net_in(s, CHAIN), s.layers, s.plain_slope, True)[0]
    for row in range(2):
        if is_sloped(g, t, row):
            plane = skip(t.row, row * (2 * g.inputs + 1))
            for i in range(g.inputs):
                plane[i] = s.coefficient[LANES * i + row]
            plane[g.inputs] = lane(constant, row)
            lowered(g, plane)


@kernel
def is_sloped(g: Grid, t: Tally, row: int) -> bool:
    """Only such a plane in `t.row` is surely the row's own, and has tents."""
    return bool(moments(g, skip(t.row, row * (2 * g.inputs + 1)))[1] > 1e-100)


@kernel
def tent_side(g: Grid, t: Tally, place: int, factor: float, height: float, plane: Floats) -> float:
    """Write `height + factor *` a neuron's plane, and return its mean."""
    take_plane(t, g.inputs, place, plane)
    for i in range(g.inputs + 1):
        plane[i] *= factor
    plane[g.inputs] += height * (1 - 1e-15)
    lowered(g, plane)
    return float(moments(g, plane)[0])


@kernel
def add_tent(
    s: State, g: Grid, t: Tally, cell: Floats, size: Size, n: int, leak: float, weight: float, plane: Floats
) -> float:
    """Add `weight` times a bound on neuron `n`'s tent, if that gains on average. Returns about its kink's mean.

    It is `side + min(0, other - side)`, for the side that is lower on average. That goes to `plane`, and the kink to
    the tables. The gap between the sides is shared among the blocks by how far each moves them apart.
    """
    side, apart, height = t.merged, skip(t.merged, g.inputs + 1), weight * s.intercept[n]
    rising = tent_side(g, t, t.place[n], weight * (s.chord[n] - leak), height, side)
    falling = tent_side(g, t, t.place[n] + 1, weight * (1 - s.chord[n]), height, apart)
    if falling < rising:
        side, apart = apart, side
    for i in range(g.inputs + 1):
        apart[i] -= side[i]
    gap = apart[g.inputs]
    for v in range(g.variables):
        i = g.member[g.first[v]]
        gap += apart[i] * g.mean[i] if is_listed(g, cell, v) else extremes(g, apart, cell, v)[0]
    total = 0.0
    for block in range(size[0]):
        g.spread[block] = 1e-300
    for number in range(size[1]):
        digit = skip(g.digit, 5 * number)
        step = digit[2] * apart[digit[0]]
        g.spread[digit[3]] += step * step * (digit[1] * digit[1] - 1) * (1 / 12)
    for block in range(size[0]):
        g.spread[block] = root(g.spread[block])
        total += g.spread[block]
    nearness = max(0.0, 1 - abs(gap) / (2.6 * total))
    kink = min(0.0, gap) - 0.4 * total * nearness * nearness * nearness  # as if each block were Gaussian
    if not (min(rising, falling) + kink > 0 and total + abs(gap) < 1e100):
        return 0.0
    for i in range(g.inputs + 1):
        plane[i] += side[i]
    tabulate(g, apart, size[0], size[1], g.sides)
    for block in range(size[0]):
        at, part = block * TABLE // LANES, splat(gap * (g.spread[block] / total))
        for k in range(at, at + (g.points[block] + LANES - 1) // LANES):
            store(g.tables, k, load(g.tables, k) + least(splat(0.0), load(g.sides, k) + part))
    return kink


@kernel
def add_tents(s: State, g: Grid, t: Tally, cell: Floats, size: Size, row: int, plane: Floats) -> tuple[float, float]:
    """Add to the plane of `row` the tents of the chords that it took in `level_chords`, and move its listed variables
    into the tables. Returns about the tables' mean, and the standard deviation of it all."""
    kinks, lowest = 0.0, LOWEST_TENT * moments(g, plane)[1]
    for block in range(size[0]):
        for k in range((g.points[block] + LANES - 1) // LANES):
            store(skip(g.tables, block * TABLE), k, splat(0.0))
    for layer in range(1, s.layers):
        for k in range(s.unstable_start[layer], s.unstable_start[layer + 1]):
            n = s.unstable[k]
            weight = -s.outer[LANES * n + row]
            if weight * s.intercept[n] > lowest:
                kinks += add_tent(s, g, t, cell, size, n, s.leak[layer], weight, plane)
    deviation = moments(g, plane)[1]
    tabulate(g, plane, size[0], size[1], g.sides)
    for block in range(size[0]):
        at = block * TABLE // LANES
        for k in range(at, at + (g.points[block] + LANES - 1) // LANES):
            store(g.tables, k, load(g.tables, k) + load(g.sides, k))
    for v in range(g.counted):
        if is_listed(g, cell, v):
            i = g.member[g.first[v]]
            plane[g.inputs] += plane[i] * g.mean[i]
            plane[i] = 0.0
    return kinks, deviation
