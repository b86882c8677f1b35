"""Lower bounds for a derived network that is too large for a MILP: the verifier's bounds on each point's copy."""

from __future__ import annotations

import numpy as np
import torch

from vere_spec.bounds.batched.outputs import lower_bounds
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Norm


def refutes(layer: Layer, demands: Demands, points: np.ndarray, cap: float, norm: Norm) -> bool:
    """Whether some clause at these points is shown to fail under every change of at most `cap`."""
    tail = layer.network.tail(layer.node)
    if tail is None:
        return False
    for point in points:
        atoms = np.flatnonzero(demands.point == point)
        rows = demands.rows[atoms][:, point * tail.outputs : (point + 1) * tail.outputs].toarray()
        centre = layer.network(layer.x[[point]], layer.node)
        reach = layer.reach(point, cap, norm)
        lower, upper = torch.from_numpy(centre - reach), torch.from_numpy(centre + reach)
        highest = -lower_bounds(tail, lower, upper, torch.from_numpy(-rows))[0].numpy()
        possible = ~(highest + (demands.offset - demands.margin)[atoms] < 0)
        if not np.isin(demands.clause[atoms], demands.clause[atoms][possible]).all():
            return True
    return False
