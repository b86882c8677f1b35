"""A two-dimensional slice through a property's worst point, and the models' outputs on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search.falsifier import Falsifier, affordable, confirm
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import made_whole

SIDE = 240
SEARCHED_REGIONS = 8
SEARCH_SECONDS = 5.0
SURROUND = 0.3
"""How much of the region's width is shown on each side of it."""


@dataclass(frozen=True)
class Point:
    x: np.ndarray
    region: Region
    margin: float
    violates: bool
    """Whether onnxruntime confirmed it."""


@dataclass(frozen=True)
class Slice:
    """A grid over two inputs, or over one if no other is free. All other inputs keep the centre's values."""

    centre: Point
    axes: tuple[int, ...]
    ticks: tuple[np.ndarray, ...]
    inside: np.ndarray  # [*grid]
    outputs: tuple[np.ndarray, ...]  # for each model, [*grid, outputs]
    margins: tuple[np.ndarray, ...]  # for each model, [*grid]: by the centre's condition, also outside the region
    violating: tuple[np.ndarray, ...]  # for each model, [*grid]


def worst_point(model: Model, prop: Property, witness: Sequence[float] | None, rng: np.random.Generator) -> Point:
    """The deepest violation that a short attack finds, or else the point that comes nearest to one."""
    known = np.array([witness] if witness else [], model.runtime.input_type).reshape(-1, prop.inputs)
    budget, points = Budget.of(SEARCH_SECONDS), []
    for region in sorted(prop.regions, key=lambda region: not region.contains(known).any())[:SEARCHED_REGIONS]:
        falsifier, own = Falsifier(model.function, region, rng, budget, -np.inf), known[region.contains(known)]
        x, margins = falsifier.attack()
        found = confirm(model, prop, region, x, margins)
        violations = np.vstack([own, found.x]) if found else own
        for point in violations if len(violations) else x[[margins.argmin()]]:
            margin = region.condition.margin(point[None], model.runtime.replay(point[None]))[0]
            points.append(Point(point.astype(float), region, float(margin), bool(len(violations))))
    return min(points, key=lambda point: (not point.violates, point.margin))


def make_slice(models: Sequence[Model], prop: Property, centre: Point, model: Model, domain: Sequence[Region]) -> Slice:
    """Slice along the inputs that move `model`'s margin most, and not far beyond the `domain` if there is one."""
    axes = _sensitive_axes(model, centre)
    side = min(4 * SIDE, math.floor(affordable(model.function, SIDE**2, least=400) ** (1 / len(axes))))
    ticks = tuple(np.linspace(*_window(centre.region, axis, domain), side) for axis in axes)
    shape = (side,) * len(axes)
    x = np.tile(centre.x.astype(model.runtime.input_type), (math.prod(shape), 1))
    x[:, axes] = np.stack(np.meshgrid(*ticks), axis=-1).reshape(-1, len(axes))
    x = made_whole(x, centre.region.whole)
    lowest, highest = x.min(axis=0), x.max(axis=0)
    met = (r for r in prop.regions if (r.lower.astype(x.dtype) <= highest).all())
    near = replace(prop, regions=tuple(r for r in met if (r.upper.astype(x.dtype) >= lowest).all()))
    outputs = [each(x) for each in models]
    return Slice(
        centre,
        axes,
        ticks,
        near.contains(x).reshape(shape),
        tuple(y.reshape(*shape, -1) for y in outputs),
        tuple(centre.region.condition.margin(x, y).reshape(shape) for y in outputs),
        tuple((near.margin(x, y) <= 0).reshape(shape) for y in outputs),
    )


def _sensitive_axes(model: Model, centre: Point) -> tuple[int, ...]:
    region, steps = centre.region, np.linspace(0, 1, 9)
    flags = np.concatenate([np.zeros(0, int), *region.one_hot_groups])  # one of them cannot move by itself
    free = alone if len(alone := np.setdiff1d(region.free, flags)) else region.free
    free = free[:: 1 + len(free) * len(steps) // affordable(model.function, 10_000, least=100)]
    if len(free) <= 2:
        return tuple(free.tolist()) or (0,)
    x = np.tile(centre.x, (len(free), len(steps), 1))
    x[np.arange(len(free)), :, free] = region.lower[free, None] + (region.upper - region.lower)[free, None] * steps
    x = x.reshape(-1, len(centre.x))
    swings = np.ptp(region.condition.margin(x, model(x)).reshape(len(free), -1), axis=1)
    return tuple(sorted(free[np.argsort(-swings, kind="stable")[:2]].tolist()))


def _window(region: Region, axis: int, domain: Sequence[Region]) -> tuple[float, float]:
    lower, upper = region.lower[axis], region.upper[axis]
    reach = SURROUND * (upper - lower or abs(lower) or 1)
    least = min((box.lower[axis] for box in domain), default=-np.inf)
    most = max((box.upper[axis] for box in domain), default=np.inf)
    rim = reach / 10  # so that the region's outline shows even where it is the domain's
    return np.clip(least, lower - reach, lower - rim), np.clip(most, upper + rim, upper + reach)
