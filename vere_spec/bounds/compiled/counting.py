"""Depth-first counting below one cell: proved shares of it that are fair, unfair and outside the domain."""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.blocks import Size, add_tents, gather, is_sloped, level_chords
from vere_spec.bounds.compiled.cells import ENCLOSE, GIVEN, MOST_PIECES, REAL, WHOLE, Grid, Tally
from vere_spec.bounds.compiled.crown import net_in
from vere_spec.bounds.compiled.distribution import (
    HOPELESS,
    copy,
    eliminate,
    enclose,
    extremes,
    failure,
    failures,
    lowered,
    merge,
    moments,
    normal_failure,
    root,
    set_constant,
    slack,
)
from vere_spec.bounds.compiled.lanes import kernel, load, skip, store
from vere_spec.bounds.compiled.neurons import bound_network
from vere_spec.bounds.compiled.state import CHAIN, LANES, MAX_DEPTH, Floats, State
from vere_spec.bounds.compiled.trimming import bound_piece

BINS, TRIM_BINS = 384, 96
"""For the convolution of an outcome's plane, and of a trim, which fails only in a short tail."""
TRIMMED_SHARE = 0.06
"""A cell's trims aim to give up this much of the share that its parent left undecided."""
HEIRS = 16
"""A cell gets bounds for its parts to inherit if it is likely to be split into more than so many."""
PIECE_WEIGHT = 0.5
"""Of an ignored variable's branching score. Pieces are never settled apart, so they cost more than halves."""


@kernel
def copy_bounds(s: State, target: Floats, source: Floats) -> None:
    for block in range(2 * s.neurons // LANES):
        store(target, block, load(source, block))


@kernel
def count_pieces(g: Grid, cell: Floats) -> int:
    pieces = 1
    for v in range(g.counted, g.variables):
        pieces *= int(cell[3 * v + 2])
    return pieces


@kernel
def part_start(g: Grid, cell: Floats, v: int, part: int) -> float:
    start, end, parts = cell[3 * v], cell[3 * v + 1], cell[3 * v + 2]
    offset = (end - start) * part / parts
    return end if part == parts else start + (offset if g.kind[v] == REAL else int(offset))


@kernel
def cut_piece(g: Grid, cell: Floats, number: int, piece: Floats) -> None:
    """The first ignored variable changes fastest."""
    copy(piece, cell, 3 * g.variables)
    for v in range(g.counted, g.variables):
        part, number = number % int(cell[3 * v + 2]), number // int(cell[3 * v + 2])
        piece[3 * v], piece[3 * v + 1] = part_start(g, cell, v, part), part_start(g, cell, v, part + 1)


@kernel
def absorb(g: Grid, t: Tally, rows: Floats, is_first: bool) -> None:
    """Take the current piece's rows into each outcome's planes and scores. A cell's only row is just lowered."""
    size, only_sign = g.inputs + 1, not t.has_tolerance
    for outcome in range(t.outcomes):
        plane, score = skip(rows, outcome * t.outcome_rows * (size + g.inputs)), skip(t.score, outcome * g.inputs)
        for r in range(t.outcome_rows):
            row = skip(plane, r * (size + g.inputs))
            lowered(g, row)
            for i in range(g.inputs):
                score[i] = row[size + i] + (0.0 if is_first and not r else score[i])
            if r:
                merge(g, plane, row, t.piece, only_sign, t.merged)
        always, sometimes = skip(t.always, outcome * size), skip(t.sometimes, outcome * size)
        copy(t.merged, plane, size)
        eliminate(g, t.merged, t.piece, True)
        if is_first or is_better(g, t.merged, sometimes, only_sign):
            copy(sometimes, t.merged, size)
        if is_first:
            copy(always, plane, size)
            eliminate(g, always, t.piece, False)
        else:
            eliminate(g, plane, t.piece, False)
            merge(g, always, plane, t.piece, only_sign, t.merged)


@kernel
def is_better(g: Grid, plane: Floats, other: Floats, only_sign: bool) -> bool:
    (mean, deviation), (other_mean, other_deviation) = moments(g, plane), moments(g, other)
    return mean / deviation > other_mean / other_deviation if only_sign else mean > other_mean


@kernel
def bound_cell(s: State, g: Grid, t: Tally, depth: int, is_given: bool) -> None:
    """Find the outcomes' planes and the trims, from the network or from the rows that Python has given."""
    cell, size = skip(t.stack_cell, 3 * g.variables * depth), g.inputs + 1
    each = TRIMMED_SHARE * max(0.0, t.stack_open[depth]) / (t.trims[0] + 2)
    cut = 5.45 - 5.55 * root(root(root(each)))  # about the normal quantile
    t.trims[0], rows = 0, t.row
    for number in range(count_pieces(g, cell)):
        cut_piece(g, cell, number, t.piece)
        if is_given:
            enclose(g, t.piece, t.merged, t.merged)
            rows = skip(t.row, number * t.outcomes * t.outcome_rows * (size + g.inputs))
        else:
            copy_bounds(s, t.bounds, skip(s.stack_bounds, 2 * s.neurons * depth))
            enclose(g, t.piece, t.bounds, skip(t.bounds, s.neurons))
            if not bound_piece(s, g, t, net_in(s, CHAIN), cut):
                for r in range(t.outcomes * t.outcome_rows):
                    set_constant(g, skip(rows, r * (size + g.inputs)), -math.inf)
        absorb(g, t, rows, number == 0)


@kernel
def face_failure(g: Grid, t: Tally, cell: Floats, number: int, sign: float, bins: int) -> float:
    """The share that is not surely inside one face of the domain; or for a negative `sign`, not surely outside."""
    for i in range(g.inputs + 1):
        t.merged[i] = sign * t.face[number * (g.inputs + 1) + i]
    lowered(g, t.merged)
    eliminate(g, t.merged, cell, False)
    return failure(g, t.merged, cell, bins)


@kernel
def spread_failure(g: Grid, t: Tally, planes: Floats, outcome: int, shift: float, cell: Floats, bins: int) -> float:
    """For the sum of `shift` and the planes of an output and of its negative."""
    first, second = skip(planes, outcome * (g.inputs + 1)), skip(planes, (outcome + 1) * (g.inputs + 1))
    for i in range(g.inputs + 1):
        t.merged[i] = first[i] + second[i]
    t.merged[g.inputs] += shift - slack(g, first) - slack(g, second) - 1e-15 * abs(shift)
    return failure(g, t.merged, cell, bins)


@kernel
def likeliest(g: Grid, t: Tally) -> tuple[int, int]:
    """The two outcomes that seem to occur most."""
    first, second, size = 0, 1, g.inputs + 1
    for outcome in range(1, t.outcomes if t.outcomes > 2 else 0):
        if is_better(g, skip(t.sometimes, outcome * size), skip(t.sometimes, first * size), True):
            first, second = outcome, first
        elif is_better(g, skip(t.sometimes, outcome * size), skip(t.sometimes, second * size), True):
            second = outcome
    return first, second


@kernel
def failures_with_tents(
    s: State, g: Grid, t: Tally, cell: Floats, size: Size, row: int, bins: int
) -> tuple[float, float]:
    """Of the plane in `t.row`, which is overwritten, at the worst values that are ignored and at the best."""
    plane, blocks = skip(t.row, row * (2 * g.inputs + 1)), size[0] if is_sloped(g, t, row) else 0
    kinks, deviation = add_tents(s, g, t, cell, size, row, plane) if blocks else (0.0, moments(g, plane)[1])
    relief = 0.0
    for v in range(g.counted, g.variables):
        lowest, highest = extremes(g, plane, cell, v)
        relief += highest - lowest
    eliminate(g, plane, cell, False)
    if normal_failure(moments(g, plane)[0] + kinks + relief, deviation) >= HOPELESS:
        return 1.0, 1.0
    return failures(g, plane, blocks, relief, cell, bins)


@kernel
def shares(s: State, g: Grid, t: Tally, cell: Floats, bins: int) -> tuple[float, float, float]:
    """The shares of a bounded cell that are fair, unfair and outside, by union bounds. With no bins, estimates."""
    lost = outside = fair = unfair = 0.0
    size = g.inputs + 1
    for number in range(t.trims[0]):
        lost += failure(g, skip(t.trim, number * size), cell, min(bins, TRIM_BINS))
    for number in range(t.faces):
        lost += face_failure(g, t, cell, number, 1.0, bins)
        outside = max(outside, 1 - face_failure(g, t, cell, number, -1.0, bins))
    if t.has_tolerance:
        fair = 1 - lost
        for outcome in range(0, t.outcomes, 2):
            fair -= spread_failure(g, t, t.always, outcome, t.tolerance[0], cell, bins)
            unfair = max(unfair, 1 - spread_failure(g, t, t.sometimes, outcome, -t.tolerance[0], cell, bins))
    elif bins and s.layers and t.outcomes == 2 and t.outcome_rows == 1 and count_pieces(g, cell) == 1:
        listed, unfair = gather(g, cell), 1.0
        if listed[0] and (is_sloped(g, t, 0) or is_sloped(g, t, 1)):
            level_chords(s, g, t)
        for outcome in range(2):
            always, sometimes = failures_with_tents(s, g, t, cell, listed, outcome, bins)
            fair, unfair = fair + max(0.0, 1 - lost - always), unfair - sometimes
    else:
        for outcome in range(t.outcomes):
            fair += max(0.0, 1 - lost - failure(g, skip(t.always, outcome * size), cell, bins))
        first, second = likeliest(g, t)
        one, other = skip(t.sometimes, first * size), skip(t.sometimes, second * size)
        if failure(g, one, cell, 0) + failure(g, other, cell, 0) + lost < 1:
            unfair = 1 - failure(g, one, cell, bins) - failure(g, other, cell, bins)
    return max(0.0, fair), max(0.0, unfair - lost), outside


@kernel
def can_split(g: Grid, cell: Floats, v: int, pieces: int) -> bool:
    start, end = cell[3 * v], cell[3 * v + 1]
    if v >= g.counted and 2 * pieces > MOST_PIECES:
        return False
    return start < 0.5 * (start + end) < end if g.kind[v] == REAL else end - start > cell[3 * v + 2]


@kernel
def choose_variable(g: Grid, t: Tally, cell: Floats) -> int:
    """The one that adds most slack to the likeliest outcomes; -1 if none can be split.

    Where faces cut the cell, each input also gets its share of their widths, by how much they leave undecided.
    """
    first, second = likeliest(g, t)
    total, scores, pieces = 1e-300, skip(t.merged, g.inputs + 1), count_pieces(g, cell)
    set_constant(g, scores, 0.0)
    for outcome in range(t.outcomes):
        if t.has_tolerance or (outcome == first) | (outcome == second):
            for i in range(g.inputs):
                scores[i] += t.score[outcome * g.inputs + i]
                total += t.score[outcome * g.inputs + i]
    for number in range(t.faces):
        face, inside = skip(t.face, number * (g.inputs + 1)), 1 - face_failure(g, t, cell, number, 1.0, 0)
        weight = total * min(inside, 1 - inside) / moments(g, face)[1]
        for i in range(g.inputs):
            scores[i] += weight * abs(face[i]) * root(g.variance[i])
    best, chosen = -1.0, -1
    for v in range(g.variables):
        values, score = (cell[3 * v + 1] - cell[3 * v]) / cell[3 * v + 2], 0.0
        for k in range(g.first[v], g.first[v + 1]):
            score += scores[g.member[k]]
        g.worth[v] = score / (total * max(values - 1, 1.0))
        if can_split(g, cell, v, pieces):
            score *= values / (values - 1) if g.kind[v] == WHOLE else 1.0
            score *= PIECE_WEIGHT if v >= g.counted else 1.0
            score += 1e-200 * values
            if score > best or chosen < 0:
                best, chosen = score, v
    return chosen


@kernel
def round_half(values: int) -> int:
    """About half, with small prime factors: their digits pack better into blocks."""
    unit = 1
    while 8 * unit <= values:
        unit *= 2
    return (values + unit) // (2 * unit) * unit


@kernel
def split(s: State, g: Grid, t: Tally, depth: int, v: int, undecided: float) -> int:
    """Halve the cell at `depth`, or double its pieces. Returns how the stack grows."""
    below, above = skip(t.stack_cell, 3 * g.variables * depth), skip(t.stack_cell, 3 * g.variables * (depth + 1))
    start, end = below[3 * v], below[3 * v + 1]
    t.stack_open[depth] = t.stack_open[depth + 1] = undecided
    if v >= g.counted:
        below[3 * v + 2] = 2 * below[3 * v + 2] if g.kind[v] == REAL else min(2 * below[3 * v + 2], end - start)
        return 0
    copy(above, below, 3 * g.variables)
    middle = 0.5 * (start + end) if g.kind[v] == REAL else start + round_half(int(end - start))
    below[3 * v + 1] = above[3 * v] = middle
    t.stack_volume[depth + 1] = t.stack_volume[depth] * (end - middle) / (end - start)
    t.stack_volume[depth] *= (middle - start) / (end - start)
    copy_bounds(s, skip(s.stack_bounds, 2 * s.neurons * (depth + 1)), skip(s.stack_bounds, 2 * s.neurons * depth))
    return 1


@kernel
def visit(s: State, g: Grid, t: Tally, depth: int, is_given: bool, grain: float) -> int:
    """Count the cell at `depth`, or split it. Returns how the stack grows."""
    cell, volume = skip(t.stack_cell, 3 * g.variables * depth), t.stack_volume[depth]
    grains = volume / (grain * count_pieces(g, cell))
    if grains * t.stack_open[depth] > HEIRS:  # untrimmed bounds on the whole cell, for its parts to inherit
        bounds = skip(s.stack_bounds, 2 * s.neurons * depth)
        enclose(g, cell, bounds, skip(bounds, s.neurons))
        bound_network(s, net_in(s, CHAIN), bounds)
    bound_cell(s, g, t, depth, is_given)
    chosen = choose_variable(g, t, cell)
    if depth == MAX_DEPTH - 2:
        chosen = -1
    if chosen >= 0:
        fair, unfair, outside = shares(s, g, t, cell, 0)
        if (1 - fair - unfair - outside) * grains > 1:
            return split(s, g, t, depth, chosen, 1 - fair - unfair - outside)
    fair, unfair, outside = shares(s, g, t, cell, BINS)
    if chosen >= 0 and (1 - fair - unfair - outside) * grains > 4:  # the estimate was far off
        return split(s, g, t, depth, chosen, 1 - fair - unfair - outside)
    t.result[0] += volume * fair
    t.result[1] += volume * unfair
    t.result[2] += volume * outside
    if grain == math.inf and chosen >= 0:
        t.result[3] = 1 + split(s, g, t, depth, chosen, 1 - fair - unfair - outside)
    return -1


@kernel
def count(s: State, g: Grid, t: Tally, task: int, grain: float) -> None:
    """Split the stack's first cell until what each part leaves undecided is about `grain` of it, for each piece.

    With an infinite `grain` the cell is counted whole, and its parts are left on the stack. Only then can rows be
    given. If it is stopped, the result covers the cells that it has counted.
    """
    for k in range(5):
        t.result[k] = 0.0
    depth, t.stack_volume[0] = 0, 1.0
    if task == ENCLOSE:
        for number in range(count_pieces(g, t.stack_cell)):
            cut_piece(g, t.stack_cell, number, t.piece)
            enclose(g, t.piece, skip(t.row, 2 * g.inputs * number), skip(t.row, g.inputs * (2 * number + 1)))
        return
    while depth >= 0 and not s.stop[0]:
        depth += visit(s, g, t, depth, task == GIVEN, grain)
        t.result[4] += 1
