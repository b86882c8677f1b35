"""The linear program of a domain that has nothing left to split. The solver only proposes: `certify` decides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, SoundPass, certify, joined
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Objective, Relaxed

NEARLY_LINEAR = 0.01
"""A domain gets a linear program once its relaxations explain less than this share of its bound's shortfall."""


class _Conditions(NamedTuple):
    """`matrix @ v + offsets <= 0` over the box scaled to [-1, 1]. Each row is multiplied by `duals` at `places`."""

    matrix: Tensor
    offsets: Tensor
    places: Tensor
    duals: Tensor


def solve_leaf(
    relaxed: Relaxed, allowed: Tensor, meter: Meter, seconds: float, sound: SoundPass = certify
) -> tuple[bool, Tensor]:
    """Whether one domain is proved empty, and the point that is deepest inside it: [1, inputs].

    The program minimises the largest of the clause's constraints and the conditions on the neurons. It is always
    feasible, and where the conditions contradict each other its duals are the certificate of that.
    """
    from scipy.optimize import linprog

    rows = _Conditions(*map(torch.cat, zip(*_conditions(relaxed, allowed, meter), strict=True)))
    rows = _Conditions(*(part[rows.offsets + rows.matrix.abs().sum(1) > 0] for part in rows))
    scale = torch.maximum(rows.matrix.abs().sum(1), rows.offsets.abs())
    if not len(scale) or not scale.isfinite().all():
        return False, relaxed.centre[0]
    inputs = rows.matrix.shape[1]
    result = linprog(
        np.append(np.zeros(inputs), 1),
        torch.column_stack([rows.matrix / scale[:, None], -torch.ones_like(scale)]).numpy(force=True),
        (-rows.offsets / scale).numpy(force=True),
        bounds=[*[(-1, 1)] * inputs, (None, None)],
        options={"time_limit": seconds, "dual_feasibility_tolerance": 1e-10},
    )
    if not result.success:
        return False, relaxed.centre[0]
    start, multipliers = joined(relaxed, lambda part: part.start), -scale.new_tensor(result.ineqlin.marginals) / scale
    duals = torch.cat([start, torch.zeros_like(allowed)], -1)
    duals[0, 0].index_add_(0, rows.places, rows.duals * multipliers)
    trace = sound(relaxed, Objective({}), Duals(*duals.split([start.shape[-1], allowed.shape[-1]], -1)))
    return bool(trace.bound > 0), (relaxed.centre + relaxed.radius * scale.new_tensor(result.x[:-1]))[0]


def _conditions(relaxed: Relaxed, allowed: Tensor, meter: Meter) -> Iterator[_Conditions]:
    circuit, start = relaxed.circuit, 0
    constraints = [
        (circuit.steps[i].inputs[0], [part.split_constraint(1), part.split_constraint(-1)])
        for i, part in relaxed.relaxations.items()
    ]
    constraints.append((circuit.last, [(allowed.double(), torch.zeros_like(allowed))]))
    for step, sides in constraints:
        for sign, (duals, position) in zip((1, -1), sides, strict=False):
            for index in filter(len, duals.ravel().nonzero()[:, 0].split(circuit.capacity(step))):
                meter(circuit.effort(step, 2 * len(index)))
                trace = relaxed.backward(relaxed.neurons(step, index, (sign,)))
                matrix = trace.coefficients[0][0] * relaxed.radius[0]
                offsets = trace.bound[0] + matrix.abs().sum(1) - sign * position[0, 0, index]
                yield _Conditions(matrix, offsets, start + index, duals[0, 0, index])
        start += circuit.steps[step].size
