"""Whether onnxruntime computes what our reading of a graph does, up to what rounding can explain."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding


def agrees(networks: Iterable[Network], x: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether one of the networks has onnxruntime's outputs `theirs` at all of `x`. Infinities and NaN are skipped."""
    return any(_agrees(network, x.astype(np.float64), theirs.astype(np.float64)) for network in networks)


@np.errstate(all="ignore")
def _agrees(network: Network, x: np.ndarray, theirs: np.ndarray) -> bool:
    if network.outputs != theirs.shape[1] or not network.outputs:
        return False
    ours = network(x)
    gap = np.where(np.isfinite(theirs), np.abs(ours - theirs), 0)
    close = 64 * np.finfo(network.precision).eps * np.abs(ours).max(axis=1, keepdims=True)
    if (gap <= close).all():
        return True
    errors, rng = Rounding.of(network, "float").errors(network, network.trace(x)), np.random.default_rng(0)
    noise = np.max([np.abs(_with_noise(network, x, errors, rng) - ours) for _ in range(8)], axis=0)
    return not (gap > close + 8 * noise.max(axis=1, keepdims=True)).any()


def _with_noise(network: Network, x: np.ndarray, errors: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """The outputs when each node errs by so much, in a random direction."""
    values = [x]
    for node, error in zip(network.nodes[1:], errors[1:], strict=True):
        value = node.operator.forward(*(values[i] for i in node.inputs))
        values.append(value + error * rng.choice([-1.0, 1.0], value.shape))
    return values[-1]
