"""The linear program of a domain that has nothing left to split. The solver only proposes: `certify` decides."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Triangle
from vere_spec.bounds.batched.ascent import Duals, certify, joined
from vere_spec.bounds.batched.crown import Objective, Relaxed


def solve_leaf(relaxed: Relaxed, allowed: Tensor, seconds: float) -> tuple[bool, Tensor | None]:
    """Whether one domain is proved empty, and the point that is deepest inside it: [1, inputs].

    The program minimises the largest of the clause's constraints and the neurons' sign conditions. It is always
    feasible, and where the signs contradict each other its duals are the certificate of that.
    """
    from scipy.optimize import linprog

    sides = joined(relaxed, lambda part: part.side if isinstance(part, Triangle) else torch.zeros_like(part.slope))
    matrix, offsets = _conditions(relaxed, sides.ravel(), allowed.ravel())
    lower, upper = (end.ravel().numpy(force=True) for end in (relaxed.lower, relaxed.upper))
    centre, radius = (lower + upper) / 2, (upper - lower) / 2
    matrix, offsets = matrix * radius, offsets + matrix @ centre
    spread = np.abs(matrix).sum(axis=1)
    scale = np.maximum(np.maximum(spread, np.abs(offsets)), 1e-100)
    matters = offsets + spread > 0
    if not matters.any() or not np.isfinite(scale).all():
        return False, relaxed.lower.new_tensor(centre)[None]
    result = linprog(
        np.append(np.zeros_like(centre), 1),
        np.column_stack([matrix / scale[:, None], -np.ones_like(scale)])[matters],
        (-offsets / scale)[matters],
        bounds=[*[(-1, 1)] * len(centre), (None, None)],
        options={"time_limit": seconds, "primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    if not result.success:
        return False, None
    multipliers = np.zeros_like(scale)
    multipliers[matters] = -result.ineqlin.marginals / scale[matters]
    neurons, weights = sides.new_tensor(multipliers)[None, None].split([sides.shape[-1], allowed.shape[-1]], -1)
    duals = Duals(neurons * sides.abs() + joined(relaxed, lambda part: part.start), weights * allowed)
    proved = bool(certify(relaxed, Objective({}), duals).bound > 0)
    return proved, sides.new_tensor(centre + radius * result.x[:-1])[None]


def _conditions(relaxed: Relaxed, sides: Tensor, allowed: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`matrix @ x + offsets <= 0` for each neuron and then each constraint. Rows that say nothing are zero."""
    circuit, signs = relaxed.circuit, torch.cat([sides, allowed.to(sides.dtype)])
    matrix, offsets = signs.new_zeros(len(signs), relaxed.lower.shape[-1]), torch.zeros_like(signs)
    start = 0
    for step in [*(circuit.steps[i].inputs[0] for i in relaxed.relaxations), circuit.last]:
        for sign in (1, -1):
            index = (signs[start : start + circuit.steps[step].size] == sign).nonzero()[:, 0]
            for chunk in index.split(circuit.capacity(step)) if len(index) else ():
                trace = relaxed.backward(relaxed.neurons(step, chunk, (sign,)))
                matrix[start + chunk] = trace.coefficients[0][0]
                offsets[start + chunk] = (trace.constant - trace.slack)[0]
        start += circuit.steps[step].size
    return matrix.numpy(force=True), offsets.numpy(force=True)
