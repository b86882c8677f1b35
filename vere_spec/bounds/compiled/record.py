"""Writing a search's steps into its `Log`, in the terms of docs/certificates.md.

Every call stands behind `if RECORDING`, so a search that is compiled without it has none of this code.
"""

from __future__ import annotations

import math
import os

from vere_spec.bounds.compiled.lanes import Lanes, as_floats, if_less, kernel, lane, load, most, skip, splat, store
from vere_spec.bounds.compiled.log import (
    BEST,
    CASE_ROWS,
    CASES,
    COARSE,
    COLUMNS,
    CUTS,
    ENTRIES,
    FIRST_CASE,
    FIRST_CHORD,
    FIRST_COLUMN,
    HEADER,
    INTERVALS,
    IS_FULL,
    MARK,
    NO_TARGET,
    NODE,
    NODES,
    PASS,
    PASSES,
    PLAIN,
    REFUTING,
    RETURNED,
    ROOM,
    SLOPES,
    SPLIT,
    SPLITS,
    STACK,
    STEPS,
    VALUES,
)
from vere_spec.bounds.compiled.native import RECORDING_FLAG
from vere_spec.bounds.compiled.state import LANES, Floats, Integers, State

RECORDING = bool(os.environ.get(RECORDING_FLAG))


@kernel
def append(log: Integers, table: int, count: int) -> Integers:
    """Room for so many numbers. A table that runs over starts again, and Python repeats the search with more room."""
    if log[table] + count > log[ROOM]:
        log[table], log[IS_FULL] = 0, 1
    log[table] += count
    return last(log, table, count)


@kernel
def last(log: Integers, table: int, count: int) -> Integers:
    return skip(log, HEADER + table * log[ROOM] + log[table] - count)


@kernel
def enter(log: Integers, depth: int) -> None:
    """The next steps are those of the stack's node at `depth`."""
    log[NODE] = log[STACK + depth]


@kernel
def share_node(log: Integers, depth: int) -> None:
    """The stack's next place stands for the same node as this one."""
    log[STACK + depth + 1] = log[STACK + depth]


@kernel
def copy_mark(target: Integers, source: Integers) -> None:
    """From the log, to note a point in it; or into the log, to forget all that came after that point."""
    for k in range(MARK):
        target[k] = source[k]


@kernel
def note_returned(log: Integers) -> None:
    append(log, RETURNED, 1)[0] = log[NODE]


@kernel
def note_step(log: Integers, kind: int, count: int, width: int) -> None:
    """Its passes have slopes for the first `width` neurons that `note_chords` listed."""
    step, log[REFUTING] = append(log, STEPS, 6), 0
    step[0], step[1], step[2] = log[NODE], kind, count
    step[3], step[4], step[5] = log[FIRST_COLUMN], width, log[FIRST_CHORD]


@kernel
def note_pass(log: Integers, target: int, stop: int, slopes: int) -> None:
    """One more row of the last step. The target is a place in a subproblem's bounds."""
    row = append(log, PASSES, 4)
    row[0], row[1], row[2], row[3] = target, stop, slopes, 0
    last(log, STEPS, 6)[2] += 1


@kernel
def note_entry(log: Integers, n: int, slope: float, multiplier: float) -> None:
    """Of the last pass."""
    append(log, ENTRIES, 1)[0], values = n, as_floats(append(log, VALUES, 2))
    values[0], values[1] = slope, multiplier
    last(log, PASSES, 4)[3] += 1


@kernel
def note_split(log: Integers, depth: int, n: int, cut: float, is_lower_on_top: bool) -> None:
    """The node at `depth` is replaced by its halves."""
    enter(log, depth)
    note_step(log, SPLIT, 1, 0)
    row, as_floats(append(log, CUTS, 1))[0] = append(log, SPLITS, 3), cut
    row[0], row[1], row[2] = n, log[NODES], log[NODES] + 1
    log[STACK + depth + is_lower_on_top], log[STACK + depth + 1 - is_lower_on_top] = row[1], row[2]
    log[NODES] += 2


@kernel
def note_intervals(s: State, layer: int) -> None:
    if layer < s.layers:
        note_step(s.log, INTERVALS, layer, 0)


@kernel
def note_chords(s: State, layer: int) -> None:
    """List a layer's unstable neurons, once it is relaxed, behind those of the layers before."""
    if not layer:
        s.log[FIRST_COLUMN], s.log[FIRST_CHORD] = s.log[COLUMNS], s.log[SLOPES]
    first, count = s.unstable_start[layer], s.unstable_start[layer + 1] - s.unstable_start[layer]
    columns, chords = append(s.log, COLUMNS, count), as_floats(append(s.log, SLOPES, count))
    for k in range(count):
        columns[k], chords[k] = s.unstable[first + k], s.chord[s.unstable[first + k]]


@kernel
def forget_stops(log: Integers) -> None:
    store(as_floats(skip(log, BEST)), 0, splat(-math.inf))


@kernel
def note_stop(log: Integers, layer: int, bound: Lanes) -> None:
    """The rows have this `bound` if they end on a layer's intervals."""
    best = as_floats(skip(log, BEST))
    store(best, 1, if_less(load(best, 0), bound, splat(float(layer)), load(best, 1)))
    store(best, 0, most(bound, load(best, 0)))


@kernel
def best_stop(log: Integers, k: int) -> int:
    return int(as_floats(log)[BEST + LANES + k])


@kernel
def note_coarse(s: State, width: int, slopes: Floats) -> int:
    """One lane of slopes that are 0 or 1. Returns their offset."""
    coarse = append(s.log, COARSE, width)
    for k in range(width):
        coarse[k] = 255 * (slopes[LANES * s.unstable[k]] > 0)
    return int(~(s.log[COARSE] - width))


@kernel
def note_tightening(s: State, layer: int) -> None:
    """Begin the step for a layer's bounds. Its rows share one copy of the plain slopes."""
    if s.unstable_start[layer] < s.unstable_start[layer + 1]:
        note_step(s.log, PASS, 0, s.unstable_start[layer])
        s.log[PLAIN] = note_coarse(s, s.unstable_start[layer], s.plain_slope)


@kernel
def note_bounds(s: State, layer: int, neurons: Integers, count: int, bounds: Floats, plain: Lanes, best: Lanes) -> None:
    """Each lane that narrows a bound, with the slopes that did best."""
    for k in range(2 * count):
        side = neurons[k // 2] + k % 2 * s.neurons
        if lane(best, k) > (-bounds[side] if k % 2 else bounds[side]):
            slopes = s.log[PLAIN]
            if lane(best, k) > lane(plain, k):
                slopes = note_coarse(s, s.unstable_start[layer], skip(s.tuned_slope, k))
            note_pass(s.log, side, best_stop(s.log, k), slopes)


@kernel
def note_cases(s: State, is_open: Integers) -> None:
    """Give each open clause a node, unless there is only one clause."""
    log = s.log
    log[FIRST_CASE], log[REFUTING] = log[NODE], 0
    if s.clauses > 1:
        note_step(log, CASES, 0, 0)
        log[FIRST_CASE], log[NODES] = log[NODES], log[NODES] + s.clauses
        for clause in range(s.clauses):
            if is_open[clause]:
                row = append(log, CASE_ROWS, 2)
                row[0], row[1] = clause, log[FIRST_CASE] + clause
                last(log, STEPS, 6)[2] += 1


@kernel
def note_refutation(s: State, k: int, stop: int) -> None:
    """Lane `k` has closed its clause or shrunk its box."""
    log, width, node = s.log, s.unstable_start[s.layers], s.log[NODE]
    log[NODE] = log[FIRST_CASE] + s.lane_clause[k]
    if not (log[REFUTING] and last(log, STEPS, 6)[0] == log[NODE]):
        note_step(log, PASS, 0, width)
    slopes, log[NODE], log[REFUTING] = as_floats(append(log, SLOPES, width)), node, 1
    for j in range(width):
        slopes[j] = s.tuned_slope[LANES * s.unstable[j] + k]
    note_pass(log, NO_TARGET, stop, log[SLOPES] - width)
    for j in range(s.alive_start[s.layers], s.alive_start[s.layers + 1]):
        if s.coefficient[LANES * s.alive[j] + k] > 0:
            note_entry(log, s.alive[j], 0.0, s.coefficient[LANES * s.alive[j] + k])
