"""Guessing where a model's inputs lie, when the user gives neither rows nor a domain.

The first layer's weights suggest the centre and scale of standardised inputs. A property's region suggests the range
of each input that the property does not narrow. Neither is certain, so the guess has several distributions, and a
repair must meet the limits on each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vere_spec.metrics.domain import Domain, Part
from vere_spec.network.graph import Network
from vere_spec.operators import Affine, Conv, Dense
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import made_whole

SCALES = 0.5, 1.0, 2.0
RANGE = 6
"""An input's whole range, in standard deviations."""
FAR = 30
"""If a region lies this many scales from the first layer's centre, the model was trained on unstandardised inputs."""
MOST_INPUTS = 32
"""With more inputs, as in images, real data lies on a thin set that none of these distributions resembles."""
THIN = 0.1
"""A region's side under this share of the scale is taken for a single value that is common, as that of a flag."""
PROBES = 64
"""Random projections that estimate a wide layer's column norms, and also the most iterations of least squares."""


@dataclass(frozen=True, eq=False)
class Distribution:
    """Independent inputs that spread `below` and `above` their centres, for each region. Arrays: [regions, inputs]."""

    name: str
    centres: np.ndarray
    below: np.ndarray
    above: np.ndarray
    atoms: np.ndarray
    """A value that half of the points have exactly, or NaN."""
    power: int | None = None
    """A step is this power of a uniform number; with None it is Gaussian."""
    heaped: bool = False
    """Whether all steps of a point shrink by one random factor, as in data whose ranges come from a few outliers."""
    jumps: np.ndarray | None = None
    """One input of each point moves up or down by this much, where it is not zero."""

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen, shape = rng.integers(len(self.centres), size=count), (count, self.centres.shape[1])
        arrays = self.centres, self.below, self.above, self.atoms
        centres, below, above, atoms = (each[chosen if len(each) > 1 else 0] for each in arrays)
        steps = rng.random(shape) ** self.power if self.power else np.abs(rng.standard_normal(shape))
        steps *= rng.random((count, 1)) ** 2 if self.heaped else 1
        x = centres + steps * np.where(rng.random(shape) * (below + above) < below, -below, above)
        if self.jumps is not None:
            moved = (rng.random(shape) * (self.jumps[chosen] > 0)).argmax(axis=1)
            x[np.arange(count), moved] += rng.choice([-1, 1], count) * self.jumps[chosen, moved]
        return x if np.isnan(atoms).all() else np.where(np.isnan(atoms) | (rng.random(shape) < 0.5), x, atoms)


@dataclass(frozen=True)
class Guess(Domain):
    own: tuple[Distribution, ...]
    """Estimated from the first layer alone; empty if that is not possible."""
    fitted: tuple[Distribution, ...]
    """Fitted to the regions' ranges."""
    doubt: str = ""
    """Why the guess cannot show that behaviour is kept. A method may still fit its points."""
    whole: np.ndarray = field(default_factory=lambda: np.zeros(0, int), compare=False)
    """Indices of the inputs that take whole values."""
    groups: tuple[np.ndarray, ...] = field(default=(), compare=False)
    """Indices of each one-hot group's flags."""
    box: np.ndarray | None = field(default=None, compare=False)
    """[2, inputs]: a rule file's ranges. A whole input, such as a flag, takes no value outside its own."""
    description = "a guess at the inputs, from the model's first layer and the property's region"
    is_guess = True

    def for_repair(self, count: int, rng: np.random.Generator) -> list[Part]:
        parts = self.own + self.fitted
        samples = [made_whole(part.sample(count // len(parts), rng), self.whole, self.groups) for part in parts]
        if self.box is not None:
            lower, upper = self.box[:, self.whole]
            for x in samples:
                x[:, self.whole] = np.clip(x[:, self.whole], np.ceil(lower), np.floor(upper))
        return [Part(samples[i], part.name, i) for i, part in enumerate(parts)]

    def has_classes(self, part: int) -> bool:
        """Most faces of a region are the ends of the data, so the classes that appear across them are not real ones."""
        return (self.own + self.fitted)[part].jumps is None


def guess_domain(network: Network | None, regions: Sequence[Region]) -> Guess:
    lower, upper = np.array([region.lower for region in regions]), np.array([region.upper for region in regions])
    middles, widths = lower / 2 + upper / 2, upper - lower
    around = Distribution("round the region", middles, widths, widths, np.full(lower.shape, np.nan))
    unknown = Guess((), (around,), "the model's first layer does not show where its inputs lie")
    if not network or not (found := _standardisation(network)):
        return unknown
    centre, scale = (np.broadcast_to(each, lower.shape) for each in found)
    with np.errstate(all="ignore"):
        sizes, shifts = (np.where(scale > 0, each / scale, 0) for each in (widths / RANGE, middles - centre))
    if (np.abs(shifts) + sizes).max() > FAR:
        return unknown
    thin = RANGE * sizes < THIN
    atoms = np.where(thin & ~thin.all(axis=1, keepdims=True), middles, np.nan)

    def gaussian(name: str, centres: np.ndarray, spreads: np.ndarray) -> Distribution:
        return Distribution(name, centres, spreads, spreads, atoms)

    # The widest sides are assumed to span their inputs' whole ranges. They correct the estimate for all inputs.
    size = np.quantile(sizes, 0.75, axis=1, keepdims=True)
    whole = np.minimum(sizes / (size + 1e-300), 1) ** 2
    shift = (whole * shifts).sum(axis=1, keepdims=True) / (whole.sum(axis=1, keepdims=True) + 1)
    spreads = np.maximum(widths / RANGE, np.maximum(size, SCALES[0] / 2) * scale)
    reach = RANGE / 2 * spreads
    fitted = middles + np.clip((1 - whole) * (centre + shift * scale - middles), -reach, reach)

    own = tuple(gaussian(f"{times:g} times the first layer's scale", centre, times * scale) for times in SCALES)
    others = (
        gaussian("amid the ranges", fitted, spreads),
        gaussian("off the middle", fitted + np.clip(centre - fitted, -reach, reach) / 2, 0.6 * spreads),
        *_bounded(lower, upper, centre, scale, whole > 0.5, atoms),
    )
    doubt = f"the model has {lower.shape[1]:,} inputs" if lower.shape[1] > MOST_INPUTS else ""
    return Guess(own, others, doubt or unknown.doubt * _contradicts(shifts, RANGE * sizes / 2))


def _bounded(
    lower: np.ndarray, upper: np.ndarray, centre: np.ndarray, scale: np.ndarray, whole: np.ndarray, atoms: np.ndarray
) -> Iterator[Distribution]:
    """A side that excludes the centre is assumed to be one end of a range that is symmetric about the centre."""
    widths, narrowed = upper - lower, (centre < lower) | (centre > upper)
    low = np.where(narrowed, np.minimum(lower, 2 * centre - upper), lower)
    high = np.where(narrowed, np.maximum(upper, 2 * centre - lower), upper)
    yield Distribution("even over the ranges", low, 0 * low, high - low, atoms, 1)
    if (wide := widths > scale).any():  # if the centre is wrong, any side may be the narrowed one
        low, high = np.where(wide, lower, low), np.where(wide, upper, high)
        yield Distribution("across one face", low, 0 * low, high - low, atoms, 1, jumps=wide * widths)
    mode = np.where(whole, np.clip(centre, lower, upper), centre)
    yield Distribution("skewed in the ranges", mode, np.maximum(mode - lower, 0), np.maximum(upper - mode, 0), atoms, 2)
    if lower.min() == 0:  # counts, amounts, or inputs scaled to [0, 1]
        span = np.maximum(widths, RANGE / 2 * scale)
        yield Distribution(
            "heaped at the lower ends", np.where(lower < span / 2, 0, lower), 0 * span, span, atoms, 2, True
        )


def _contradicts(shifts: np.ndarray, radii: np.ndarray) -> bool:
    """Whether some region's wide sides show that the first layer's centre is not the data's.

    `shifts` and `radii` are the regions' middles and half-widths, in the first layer's scale.

    The centre of standardised inputs lies well inside every side but the few that a property narrows. That of inputs
    scaled to [0, 1] lies at their ends, and that of raw ones outside them.
    """
    depths = radii - np.abs(shifts)
    inside = (depths >= 0.75).sum(axis=1)
    outside = ((depths < 0.75) & (radii > np.where(np.abs(depths) < 0.5, 0.6, 1.25))).sum(axis=1)
    return bool((outside > np.where(inside, 2 + inside / 4, 0)).any())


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
