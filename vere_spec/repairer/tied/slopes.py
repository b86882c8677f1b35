"""How far each node can rise and fall when an input rises, whatever the other inputs are.

These are interval bounds on the derivative. They only guide a repair: the prover has bounds of its own.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vere_spec.operators import Activation, Affine, Operator, Weighted

REACH, STEEPEST = 20.0, 1e3
"""An activation's slopes are taken this far from zero, and an unbounded one counts as the second."""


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
        least, most = np.clip(operator.slope_range(np.array([-REACH]), np.array([REACH])), -STEEPEST, STEEPEST)
        return np.asarray(np.maximum(most, 0) * slopes[0] - np.minimum(least, 0) * slopes[0][::-1])
    if operator.keeps_order:  # a Softmax rises with its own logit, and falls with the others
        return np.asarray(slopes[0] + (slopes[0] @ (1 - np.eye(size)))[::-1])
    return np.full((2, size), sum(each.sum() for each in slopes))
