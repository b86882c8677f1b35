"""Choosing a neuron or a whole input at a linear program's optimum, and splitting it."""

from __future__ import annotations

import numpy as np

from vere_spec.bounds.compiled.lanes import kernel, skip
from vere_spec.bounds.compiled.record import RECORDING, note_split
from vere_spec.bounds.compiled.simplex import NONE, TOLERANCE
from vere_spec.bounds.compiled.state import Floats, Program, Tableau
from vere_spec.bounds.compiled.triangle import CHORD, NEGATIVE, copy_upwards, tableau_at, value_of

NEAR_CORNER = 4
"""A neuron scores less once its error at the optimum is this many times below its chord's intercept."""


@kernel
def choose_neuron(p: Program, t: Tableau, bounds: Floats) -> int:
    """By BaBSR's intercept score (Bunel et al., JMLR 2020), with the chords' duals. NONE if the optimum is exact."""
    chosen, best = NONE, 0.0
    for n in range(p.start[1], p.start[p.layers]):
        variable = p.variable[n]
        if variable != NONE and bounds[n] < 0 < bounds[p.neurons + n]:
            error, place = min(t.value[variable], t.value[variable + NEGATIVE]), t.place[variable + CHORD]
            dual = abs(t.entries[~place]) if place < 0 else 0.0
            score = (dual + TOLERANCE) * min(t.high[variable + CHORD], NEAR_CORNER * error)
            if error > TOLERANCE and score > best:
                chosen, best = n, score
    return chosen


@kernel
def most_fractional(p: Program, point: Floats) -> int:
    chosen, best = NONE, 0.0
    for i in range(p.inputs):
        distance = abs(point[i] - np.floor(point[i] + 0.5))
        if p.whole[i] and distance > best:
            chosen, best = i, distance
    return chosen


@kernel
def restrict(p: Program, depth: int, stack: Floats, n: int, is_upper: bool, limit: float) -> None:
    """Give an input this bound, or an unstable neuron the bound zero."""
    t = tableau_at(p, depth)
    skip(stack, 2 * p.neurons * depth)[is_upper * p.neurons + n] = limit
    if n < p.inputs:
        (t.high if is_upper else t.low)[p.variable[n]] = (limit - p.constant[n]) / p.unit[n]
    else:
        t.high[p.variable[n] + (0 if is_upper else NEGATIVE)] = 0.0


@kernel
def split(p: Program, depth: int, stack: Floats, n: int) -> None:
    """Replace the subproblem at `depth` by its halves. The half that is nearer to its optimum goes on top."""
    value = value_of(p, tableau_at(p, depth), n)
    end = np.floor(value) if n < p.inputs else 0.0
    start = end + (n < p.inputs)
    is_lower_nearer = value - end < start - value
    if RECORDING:  # with no whole inputs, the halves meet
        note_split(p.log, depth, n, end, is_lower_nearer)
    copy_upwards(p, depth, stack)
    restrict(p, depth + is_lower_nearer, stack, n, True, end)
    restrict(p, depth + 1 - is_lower_nearer, stack, n, False, start)
