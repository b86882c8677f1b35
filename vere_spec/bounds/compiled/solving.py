"""Solving one subproblem of neuron splitting, and having the Lagrangian bound check that it is empty."""

from __future__ import annotations

import math

from vere_spec.bounds.compiled.crown import net_in
from vere_spec.bounds.compiled.lagrangian import NO_NEURON, lagrangian_bound, note_lagrangian
from vere_spec.bounds.compiled.lanes import kernel
from vere_spec.bounds.compiled.log import NO_TARGET
from vere_spec.bounds.compiled.neurons import bound_network
from vere_spec.bounds.compiled.record import RECORDING
from vere_spec.bounds.compiled.simplex import NONE, OBJECTIVE, dual_simplex, excess
from vere_spec.bounds.compiled.state import CHAIN, OVERFLOW, TOO_LARGE, Floats, Program, State, Tableau
from vere_spec.bounds.compiled.triangle import build, lay_out, read_multipliers

REFUTED, OPEN = -1, -2
RETRIES = 8


@kernel
def refutation(p: Program, t: Tableau, row: int, bounds: Floats) -> float:
    """The Lagrangian bound from a row whose variable cannot reach its range. If it is positive, no point is left."""
    read_multipliers(p, t, row, -1.0 if excess(t, t.basic[row]) < 0 else 1.0)
    bound = lagrangian_bound(p, bounds, NO_NEURON, 0.0)
    if RECORDING and bound > 0:
        note_lagrangian(p, bounds, NO_TARGET)
    return bound


@kernel
def is_refuted(p: Program, t: Tableau, bounds: Floats) -> bool:
    """The linear program knows nothing of rounding. Where that spoils its proof, it is loosened and solved on."""
    t.high[OBJECTIVE] = 0.0
    for _ in range(RETRIES):
        row = dual_simplex(t)
        if row == NONE:
            return t.value[OBJECTIVE] > 0 and refutation(p, t, OBJECTIVE, bounds) > 0
        bound, distance = refutation(p, t, row, bounds), excess(t, t.basic[row])
        if bound > 0:
            return True
        (t.low if distance < 0 else t.high)[t.basic[row]] += 2 * (distance - math.copysign(1.0, distance) * bound)
    return False


@kernel
def solve_afresh(s: State, p: Program, bounds: Floats) -> int:
    """Bound the neurons by CROWN and build their program, which is solved if the goal is a clause.

    Returns REFUTED, OPEN, or what is in the way.
    """
    if not bound_network(s, net_in(s, CHAIN), bounds):
        return OVERFLOW
    for n in range(p.start[p.layers]):
        if bounds[n] > bounds[p.neurons + n]:
            return REFUTED
    if lay_out(p, bounds) < 3:
        return TOO_LARGE
    t = build(p, bounds)
    return REFUTED if p.goal[0] == p.layers and is_refuted(p, t, bounds) else OPEN
