"""The float64 pass that checks what a linear program proposes: beta-CROWN (Wang et al., NeurIPS 2021) in its Lagrangian
form (Dvijotham et al., UAI 2018).

The model computes each neuron as `z = weight @ h + bias + e`. So for any coefficients `c`, the sum of
`c * (weight @ h + bias + e - z)` is zero. Sorted by neuron, each term depends on one `z` alone, and is least at an end
of its bounds or at zero. A neuron's coefficient is its slope times the coefficient on its `h`, plus its multiplier.
Any slopes and multipliers give a valid bound, so they and the neurons' bounds are all that a leaf's proof needs.
"""

from __future__ import annotations

from vere_spec.bounds.compiled.lanes import add_scaled, kernel, skip
from vere_spec.bounds.compiled.log import PASS
from vere_spec.bounds.compiled.record import note_entry, note_pass, note_step
from vere_spec.bounds.compiled.simplex import NONE
from vere_spec.bounds.compiled.state import LANES, Floats, Program

NO_NEURON = -1


@kernel
def pass_back(p: Program, layer: int, n: int, coefficient: float) -> tuple[float, float]:
    """Carry one neuron's term to the layer before. Returns the least that its bias and error add, and their size."""
    first, blocks = p.start[layer - 1], (p.start[layer] - p.start[layer - 1]) // LANES
    add_scaled(skip(p.outer, first), skip(p.weight, p.row[n] + first), coefficient, blocks)
    p.work[0] += 2 * blocks + 16
    error = abs(coefficient) * p.error[n]
    return coefficient * p.bias[n] - error, abs(coefficient * p.bias[n]) + error


@kernel
def lagrangian_bound(p: Program, bounds: Floats, target: int, sign: float) -> float:
    """A lower bound on `sign` times the neuron `target`, wherever all neurons are within `bounds` and the clause holds.

    With NO_NEURON it bounds zero, so that a positive result refutes the clause. On overflow it is NaN or -inf.
    """
    total = size = 0.0
    for n in range(p.neurons):
        p.outer[n] = 0.0
    for k in range(p.atoms[0]):  # each is at most zero, so any multiple that is not negative may be added
        atom = p.atoms[1 + k]
        coefficient = p.multiplier[p.start[p.layers] + atom]
        if coefficient > 0:
            term, magnitude = pass_back(p, p.layers, p.start[p.layers] + atom, coefficient)
            total, size = total + term, size + magnitude
            for i in range(p.inputs):
                p.outer[i] += coefficient * p.atom_inputs[atom * p.inputs + i]
    for layer in range(p.layers - 1, -1, -1):
        leak = p.leak[layer]
        for n in range(p.start[layer], p.start[layer] + p.size[layer]):
            outer, lower, upper, own = p.outer[n], bounds[n], bounds[p.neurons + n], sign * (n == target)
            coefficient = p.slope[n] * outer + p.multiplier[n] + own if layer else 0.0
            low, high = max(lower, leak * lower), max(upper, leak * upper)
            least = min(outer * low + (own - coefficient) * lower, outer * high + (own - coefficient) * upper)
            total += min(least, 0.0) if lower < 0 < upper else least
            size += abs(outer) * max(-low, high) + (abs(own) + abs(coefficient)) * max(-lower, upper)
            if coefficient:
                term, magnitude = pass_back(p, layer, n, coefficient)
                total, size = total + term, size + magnitude
    p.work[0] += 16 * p.neurons
    return total - p.own_error[0] * size - 1e-150


@kernel
def note_lagrangian(p: Program, bounds: Floats, target: int) -> None:
    """Record the last bound. A neuron needs no entry if it has no multiplier, and its sign gives its slope."""
    note_step(p.log, PASS, 0, 0)
    note_pass(p.log, target, 0, 0)
    for n in range(p.start[1], p.start[p.goal[0]]):
        if p.multiplier[n] or (p.variable[n] != NONE and bounds[p.neurons + n] > 0):
            note_entry(p.log, n, p.slope[n], p.multiplier[n])
    for k in range(p.atoms[0]):
        n = p.start[p.layers] + p.atoms[1 + k]
        if p.multiplier[n] > 0:
            note_entry(p.log, n, 0.0, p.multiplier[n])
