"""How far each node can rise and fall when an input rises, whatever the other inputs are.

These are interval bounds on the derivative. They only guide a repair: the prover has bounds of its own.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.operators import Activation, Affine, Operator, Weighted

GRID = np.linspace(-8, 8, 257)
"""Where an activation's slopes are sampled."""


def slopes_behind(operator: Operator, size: int, *slopes: np.ndarray) -> np.ndarray:
    """[2, size]: the most that each output rises and falls, given the same for the operator's inputs."""
    if isinstance(operator, Weighted):
        along, against = (
            replace(operator, weight=np.maximum(sign * operator.weight, 0), bias=0 * operator.bias) for sign in (1, -1)
        )
        return along.forward(slopes[0]) + against.forward(slopes[0][::-1])
    if isinstance(operator, Affine):
        return operator.forward(*slopes)
    if isinstance(operator, Activation):
        with np.errstate(all="ignore"):
            chords = np.diff(operator(GRID)) / np.diff(GRID)
        chords = chords[np.isfinite(chords)]
        return np.asarray(chords.max(initial=0) * slopes[0] - chords.min(initial=0) * slopes[0][::-1])
    if operator.keeps_order:  # a Softmax rises with its own logit, and falls with the others
        return np.asarray(slopes[0] + (slopes[0] @ (1 - np.eye(size)))[::-1])
    return np.full((2, size), sum(each.sum() for each in slopes))
