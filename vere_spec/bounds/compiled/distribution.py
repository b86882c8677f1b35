"""Planes over a cell: their range, a plane below two others, and the share of the cell where one is not positive.

Every plane that enters is `lowered`, which pays for the rounding of the sums here.
"""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.cells import GROUP, MOST_BINS, OWN_ERROR, REAL, TABLE, WHOLE, Grid
from vere_spec.bounds.compiled.lanes import (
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
from vere_spec.bounds.compiled.state import LANES, Floats

REAL_STEPS = 2**16
"""A real variable counts as the lowest value of one of so many equal steps."""
SPARE_BINS = 4
"""Room for the shifts that are rounded up."""
HOPELESS = 0.995
"""A plane that is estimated to fail on more of a cell is not worth a convolution."""


@kernel
def root(number: float) -> float:
    """`math.sqrt` would need the C library."""
    return lane(square_root(splat(number)), 0)


@kernel
def copy(target: Floats, source: Floats, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@kernel
def enclose(g: Grid, cell: Floats, lower: Floats, upper: Floats) -> None:
    """Write a box that holds the cell's inputs as the model sees them, and note their moments."""
    for v in range(g.variables):
        start, end = cell[3 * v], cell[3 * v + 1]
        for k in range(g.first[v], g.first[v + 1]):
            i, low, high = g.member[k], start, end - (g.kind[v] == WHOLE)
            mean, variance = 0.5 * (low + high), (high - low) * (end - low + (g.kind[v] == WHOLE)) / 12
            if g.kind[v] == GROUP:
                high = 1.0 if start <= k - g.first[v] < end else 0.0
                low, mean = high * (end - start == 1), high / (end - start)
                variance = mean * (1 - mean)
            lower[i], upper[i], g.mean[i] = low - g.blur[i], high + g.blur[i], mean
            g.variance[i], g.radius[i] = (variance, 0.0) if v < g.counted else (0.0, 0.5 * (high - low))


@kernel
def extremes(g: Grid, plane: Floats, cell: Floats, v: int) -> tuple[float, float]:
    """The least and the most that one variable adds to a plane."""
    start, end, members = cell[3 * v], cell[3 * v + 1], skip(g.member, g.first[v])
    if g.kind[v] == GROUP:
        lowest, highest = math.inf, -math.inf
        for k in range(int(start), int(end)):
            lowest, highest = min(lowest, plane[members[k]]), max(highest, plane[members[k]])
        return lowest, highest
    first, last = plane[members[0]] * start, plane[members[0]] * (end - (g.kind[v] == WHOLE))
    return min(first, last), max(first, last)


@kernel
def plane_range(g: Grid, plane: Floats, cell: Floats) -> tuple[float, float]:
    low = high = plane[g.inputs]
    for v in range(g.variables):
        lowest, highest = extremes(g, plane, cell, v)
        low, high = low + lowest, high + highest
    return low, high


@kernel
def slack(g: Grid, plane: Floats) -> float:
    total = OWN_ERROR * abs(plane[g.inputs]) + 1e-200
    for i in range(g.inputs):
        total += abs(plane[i]) * g.blur[i]
    return total


@kernel
def set_constant(g: Grid, plane: Floats, value: float) -> None:
    for i in range(g.inputs):
        plane[i] = 0.0
    plane[g.inputs] = value


@kernel
def lowered(g: Grid, plane: Floats) -> None:
    """Make a plane over the inputs that the model sees one over the exact inputs. One that overflowed says nothing."""
    room = slack(g, plane)
    if room < 1e200:
        plane[g.inputs] -= room
    else:
        set_constant(g, plane, -1e300)


@kernel
def eliminate(g: Grid, plane: Floats, piece: Floats, is_best: bool) -> None:
    """Fix the ignored variables at their worst values in a piece, or at their best."""
    for v in range(g.counted, g.variables):
        lowest, highest = extremes(g, plane, piece, v)
        plane[g.inputs] += highest if is_best else lowest
        for k in range(g.first[v], g.first[v + 1]):
            plane[g.member[k]] = 0.0


@kernel
def merge(g: Grid, plane: Floats, other: Floats, cell: Floats, only_sign: bool, difference: Floats) -> None:
    """Replace `plane` by one below both: by the chord of `plane - relu(plane - other)`.

    If only the sign matters, a plane that is positive throughout is dropped.
    """
    for i in range(g.inputs + 1):
        difference[i] = plane[i] - other[i]
    low, high = plane_range(g, difference, cell)
    room = slack(g, plane) + slack(g, other)
    if high <= -room or (only_sign and plane_range(g, other, cell)[0] > 0):
        return
    if low >= room or (only_sign and plane_range(g, plane, cell)[0] > 0):
        copy(plane, other, g.inputs + 1)
        return
    low, high = min(low, 0.0) - room, max(high, 0.0) + room
    chord = high / (high - low)
    for i in range(g.inputs + 1):
        plane[i] -= chord * difference[i]
    plane[g.inputs] += chord * low - room


@kernel
def moments(g: Grid, plane: Floats) -> tuple[float, float]:
    """About a plane's mean and standard deviation."""
    mean, variance = plane[g.inputs], 1e-300
    for i in range(g.inputs):
        mean += plane[i] * g.mean[i]
        variance += plane[i] * plane[i] * g.variance[i]
    return mean, root(variance)


@kernel
def normal_failure(mean: float, deviation: float) -> float:
    """About the chance that a Gaussian is not positive (Abramowitz and Stegun, 26.2.18). No proof rests on this."""
    x = min(abs(mean) / deviation, 1e9)
    base = 1 + x * (0.196854 + x * (0.115194 + x * (0.000344 + x * 0.019527)))
    tail = 0.5 / (base * base * base * base)
    return tail if mean > 0 else 1 - tail


@kernel
def mix(g: Grid, slots: tuple[int, int], shifts: tuple[int, int], share: float, window: tuple[int, int]) -> int:
    """Mix three distribution functions into a free slot, and return that slot.

    `share` is of the second slot's, moved by the second shift. Half of the rest is the first's, moved by the first
    shift, and the other half is the first's as it is.
    """
    free = (slots[0] + 1) % 3 if slots[0] == slots[1] else 3 - slots[0] - slots[1]
    target, plain = skip(g.functions, (2 * free + 1) * MOST_BINS), skip(g.functions, (2 * slots[0] + 1) * MOST_BINS)
    moved = skip(plain, -min(shifts[0], window[1]))
    added = skip(g.functions, (2 * slots[1] + 1) * MOST_BINS - min(shifts[1], window[1]))
    half = splat(0.5 * (1 - share))
    for block in range(window[0] // LANES, window[1] // LANES):
        both = half * (load(plain, block) + load(moved, block))
        store(target, block, multiply_add(splat(share), load(added, block), both) if share else both)
    return free


@kernel
def add_steps(g: Grid, base: int, count: int, step: float, room: float, window: tuple[int, int]) -> tuple[int, float]:
    """Add a uniform choice of `count` values, `step` bins apart, to the distribution in slot `base`, by doubling.

    Returns the new slot, and by how many bins a value may have been overstated. That is less than `room`.
    """
    slot, excess, bits = base, 0.0, 0
    while ((count >> bits) - 1) * step >= 0.5:
        bits += 1
    for bit in range(bits - 1, -1, -1):
        values, distance = count >> bit, (count >> (bit + 1)) * step
        shift = int(distance)
        if distance - shift > 0.5 and excess + 0.5 < room:
            shift += 1
            excess += shift - distance
        slot = mix(g, (slot, base), (shift, int(2 * distance + excess)), (values & 1) / values, window)
    return slot, excess


@kernel
def table_range(g: Grid, block: int) -> tuple[float, float]:
    table = skip(g.tables, block * TABLE)
    store(skip(table, g.points[block]), 0, splat(table[0]))
    lows = highs = load(table, 0)
    for k in range(1, (g.points[block] + LANES - 1) // LANES):
        lows, highs = least(lows, load(table, k)), most(highs, load(table, k))
    low, high = math.inf, -math.inf
    for k in range(LANES):
        low, high = min(low, lane(lows, k)), max(high, lane(highs, k))
    return low, high


@kernel
def add_table(g: Grid, slot: int, block: int, low: float, scale: float, window: tuple[int, int]) -> int:
    """Add a uniform choice of a table's entries, less `low`, to the distribution in a slot. Returns the new slot."""
    table, bins, used, weight = skip(g.tables, block * TABLE), window[1], 0, 1 / g.points[block]
    source, target = skip(g.functions, (2 * slot + 1) * MOST_BINS), skip(g.functions, (3 - 2 * slot) * MOST_BINS)
    for k in range(g.points[block]):
        shift = int(min((table[k] - low) * scale, bins))
        g.histogram[shift] += weight
        used = max(used, min(shift + 1, bins))
    if not block:  # nothing is added yet
        total = 0.0
        for shift in range(bins):
            target[shift] = total = total + g.histogram[shift]
    for k in range(window[0] // LANES, bins // LANES if block else 0, 4):
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for shift in range(min(used, LANES * (k + 4))):
            mass, moved = splat(g.histogram[shift]), skip(source, LANES * k - shift)
            sum0, sum1 = multiply_add(mass, load(moved, 0), sum0), multiply_add(mass, load(moved, 1), sum1)
            sum2, sum3 = multiply_add(mass, load(moved, 2), sum2), multiply_add(mass, load(moved, 3), sum3)
        store(target, k, sum0)
        store(target, k + 1, sum1)
        store(target, k + 2, sum2)
        store(target, k + 3, sum3)
    for k in range(bins // LANES + 1):
        store(g.histogram, k, splat(0.0))
    return 1 - slot


@kernel
def failures(g: Grid, plane: Floats, blocks: int, relief: float, cell: Floats, bins: int) -> tuple[float, float]:
    """At least the share of the cell where a plane over the counted variables, plus so many tables, is not positive;
    and the same with `relief` added.

    Its excess over its least value is a sum of independent terms. Their distributions are convolved on `bins` bins
    that span the failing values. A term is rounded down, or else the limit is raised as far as it is rounded up.
    """
    low, high = plane_range(g, plane, cell)
    for block in range(blocks):
        g.spread[2 * block], g.spread[2 * block + 1] = table_range(g, block)
        low, high = low + g.spread[2 * block], high + g.spread[2 * block + 1]
    if low > 0 or not (high + relief > 0 and high - low < 1e250):
        return (0.0, 0.0) if low > 0 else (1.0, 1.0)
    scale = (bins - SPARE_BINS) / max(-low, 1e-9 * (high - low), 1e-290)
    limit, to_come, slot = -low * scale, (high - low) * scale, 0
    nearer = relief * scale if low + relief <= 0 else 0.0
    for block in range(blocks):
        to_come -= (g.spread[2 * block + 1] - g.spread[2 * block]) * scale
        window = max(0, int(limit - nearer - to_come) - 2), bins  # no lower bin can still reach the limit
        slot = add_table(g, slot, block, g.spread[2 * block], scale, window)
    for k in range(0 if blocks else bins // LANES):
        store(skip(g.functions, MOST_BINS), k, splat(1.0))
    for v in range(g.counted):
        lowest, highest = extremes(g, plane, cell, v)
        if lowest == highest:
            continue
        start, end, members = cell[3 * v], cell[3 * v + 1], skip(g.member, g.first[v])
        window = max(0, int(limit - nearer - to_come) - 2), bins
        to_come -= (highest - lowest) * scale
        if g.kind[v] == GROUP:
            base = slot
            for k in range(int(end - start)):
                shift = int((plane[members[int(start) + k]] - lowest) * scale)
                slot = mix(g, (slot, base), (0, shift), 1 / (k + 1), window)
        else:
            count = REAL_STEPS if g.kind[v] == REAL else int(end - start)
            step = abs(plane[members[0]]) * scale * ((end - start) / count)
            slot, excess = add_steps(g, slot, count, step, bins - 0.1 - limit, window)
            limit += excess
    function = skip(g.functions, (2 * slot + 1) * MOST_BINS)
    relieved = function[int(max(0.0, limit - nearer))] if low + relief <= 0 else 0.0
    return function[int(limit)] * (1 + OWN_ERROR), relieved * (1 + OWN_ERROR)


@kernel
def failure(g: Grid, plane: Floats, cell: Floats, bins: int) -> float:
    """For a plane alone. With no bins, an estimate."""
    mean, deviation = moments(g, plane)
    estimate = normal_failure(mean, deviation)
    return estimate if not bins else failures(g, plane, 0, 0.0, cell, bins)[0] if estimate < HOPELESS else 1.0
