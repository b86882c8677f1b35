"""Guessing where a model's inputs lie, when the user gives neither rows nor a domain."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vere_spec.checker.domain import Part
from vere_spec.network.graph import Network
from vere_spec.network.operators import Affine, Conv, Dense
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample_regions

SCALES = eval(os.environ.get("SCALES", "0.5, 1.0, 2.0"))
GROWN = eval(os.environ.get("GROWN", "3,"))
PROBES = 64


@dataclass(frozen=True, eq=False)
class Cloud:
    """An equal mixture of Gaussians."""

    name: str
    centres: np.ndarray  # [Gaussians, inputs]
    scales: np.ndarray  # [Gaussians, inputs]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.integers(len(self.centres), size=count) if len(self.centres) > 1 else 0
        return self.centres[chosen] + self.scales[chosen] * rng.standard_normal((count, self.centres.shape[1]))


@dataclass(frozen=True)
class Guess:
    own: tuple[Cloud, ...]
    """From the model alone."""
    around: tuple[Cloud, ...]
    """Round the properties' regions."""
    description = "a guess at the inputs, from the model's first layer and the property's region"
    is_guess = True

    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        clouds = self.own + self.around
        return [Part(cloud.sample(count // len(clouds), rng), cloud.name) for cloud in clouds]

    held_out = for_repair


def guess_domain(network: Network | None, regions: Sequence[Region]) -> Guess:
    own: tuple[Cloud, ...] = ()
    if network and (found := _standardisation(network)):
        centre, scale = found
        own = tuple(Cloud(f"the first layer's scale x{t:g}", centre[None], t * scale[None]) for t in SCALES)
    lower, upper = np.array([region.lower for region in regions]), np.array([region.upper for region in regions])
    centres, radii = lower / 2 + upper / 2, upper / 2 - lower / 2
    around = tuple(Cloud(f"the region's size x{t:g}", centres, t * radii / 3**0.5) for t in GROWN)
    return Guess(own, around)


def _standardisation(network: Network) -> tuple[np.ndarray, np.ndarray] | None:
    """The centre and scale of the inputs that the model was trained on, as far as its first layer shows them."""
    operators = [node.operator for node in network.nodes]
    linear = next((i for i, op in enumerate(operators) if i and not isinstance(op, Affine)), len(operators))
    first = next((i for i in range(linear) if isinstance(operators[i], Dense | Conv)), None)
    if first is None:
        return None
    with np.errstate(all="ignore"):
        scaler = _solve(network.head(network.nodes[first].inputs[0]))
        centre, scale = scaler if scaler[0].any() and (scaler[1] != 1).any() else _solve(network.head(first))
    return (centre, scale) if np.isfinite(centre).all() and np.isfinite(scale).all() else None


def _solve(layer: Network) -> tuple[np.ndarray, np.ndarray]:
    """For an affine map: the least-squares point where it is zero, and one over the norm of each input's column."""

    def transposed(rows: np.ndarray) -> np.ndarray:
        return layer.gradients(layer.trace(np.zeros((len(rows), layer.inputs))), rows)[0]

    probes = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, layer.outputs)) / PROBES**0.5
    norms = np.linalg.norm(transposed(np.eye(layer.outputs) if layer.outputs <= 4 * PROBES else probes), axis=0)
    scale = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)

    # Conjugate gradients on the normal equations (CGLS), in units of `scale`.
    centre = np.zeros(layer.inputs)
    offset = layer(centre[None])[0]
    residual, direction, size = -offset, np.zeros_like(centre), np.inf
    for _ in range(min(2 * layer.inputs, PROBES)):
        gradient = scale * transposed(residual[None])[0]
        if gradient @ gradient <= 1e-20 * (offset @ offset):
            break
        direction, size = gradient + gradient @ gradient / size * direction, gradient @ gradient
        image = layer((scale * direction)[None])[0] - offset
        step = size / (image @ image)
        centre, residual = centre + step * scale * direction, residual - step * image
    return centre, scale
