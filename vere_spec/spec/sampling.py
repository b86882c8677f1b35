"""Drawing points from regions, and bringing points back into them."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from vere_spec.spec.polytope import Polytope, project
from vere_spec.spec.region import Region
from vere_spec.spec.witness import WrittenRegion

_REJECTION_ROUNDS = 16
_polytopes: WeakKeyDictionary[Region, Polytope] = WeakKeyDictionary()


def _polytope(region: Region) -> Polytope:
    if region not in _polytopes:
        _polytopes[region] = Polytope(region)
    return _polytopes[region]


def sample(region: Region, count: int, rng: np.random.Generator, faces: bool = False) -> np.ndarray:
    """[count, inputs], uniform. With `faces`, about half of the points lie on faces, edges and corners instead."""
    x = _in_box(region, count, rng)
    if len(region.limits) and count:
        x = _in_polytope(region, x, rng)
    if not faces:
        return _discrete(region, x)
    # The share of its inputs that a point has at a bound: none for half of them, all for an eighth.
    shares = rng.uniform(-4 / 3, 4 / 3, (count, 1))
    draws = rng.random(x.shape, dtype=np.float32)
    corners = np.where(draws < np.minimum(shares, 1) / 2, region.lower, region.upper)
    return pull_inside(region, np.where(draws < shares, corners, x))


def made_whole(x: np.ndarray, whole: np.ndarray, groups: Sequence[np.ndarray] = ()) -> np.ndarray:
    """`x` [..., inputs], changed in place: with whole values, and with the largest flag of each one-hot group set.

    Rounding may take a point just outside a linear constraint.
    """
    for group in groups:
        x[..., group] = np.eye(len(group))[x[..., group].argmax(axis=-1)]
    x[..., whole] = np.rint(x[..., whole]) + 0.0
    return x


def _discrete(region: Region, x: np.ndarray) -> np.ndarray:
    """As `made_whole`, where a flag that the region rules out is never the one to be set."""
    for group in region.one_hot_groups:
        x[..., group] += region.upper[group]
    return made_whole(x, region.whole, region.one_hot_groups)


def sample_regions(regions: Sequence[Region], count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, inputs] in random order, with an equal share from each region."""
    if len(regions) == 1 or not count:
        return sample(regions[0], count, rng)
    shares = count // len(regions) + (rng.permutation(len(regions)) < count % len(regions))
    parts = [sample(region, share, rng) for region, share in zip(regions, shares.tolist(), strict=True) if share]
    return rng.permutation(np.concatenate(parts))


def _in_box(region: Region, count: int, rng: np.random.Generator) -> np.ndarray:
    x = rng.uniform(-1.0, 1.0, (count, len(region.lower)))
    x *= region.upper / 2 - region.lower / 2
    x += region.upper / 2 + region.lower / 2
    return np.clip(x, region.lower, region.upper, out=x)


def _in_polytope(region: Region, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move points of the box into the polytope: by rejection sampling if enough are inside, else by a random walk."""
    outside = np.flatnonzero(~region.contains(x))
    for _ in range(_REJECTION_ROUNDS if len(outside) < 0.9 * len(x) else 0):
        x[outside] = _in_box(region, len(outside), rng)
        outside = outside[~region.contains(x[outside])]
    if len(outside) and len((polytope := _polytope(region)).columns):
        walked = polytope.walk(polytope.scaled(project(region, x[outside], region.limits)), rng)
        x[outside] = pull_inside(region, polytope.placed(x[outside], walked))
    return x


def pull_inside(region: Region, x: np.ndarray) -> np.ndarray:
    """[points, inputs]: each point of `x` if it is inside, or else one nearby that is."""
    x = np.clip(x, region.lower, region.upper)
    return _discrete(region, _pulled(region, x) if len(region.limits) else x)


def _pulled(region: Region, x: np.ndarray) -> np.ndarray:
    x = project(region, x, region.limits)
    outside = ~region.contains(x)
    if outside.any():
        polytope = _polytope(region)
        retracted = polytope.placed(x[outside], polytope.retracted(polytope.scaled(x[outside])))
        x[outside] = project(region, np.clip(retracted, region.lower, region.upper), region.limits)
    return x


def round_inside(region: Region, x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`x` [points, inputs] in that type, inside the region as written wherever the type has a number there."""
    lower, upper = _typed_box(region, np.dtype(dtype))
    x = _discrete(region, np.clip(x, region.lower, region.upper))
    with np.errstate(over="ignore"):
        rounded = np.clip(x.astype(dtype), lower, upper)
    if not len(region.limits):
        return rounded
    points, x = rounded.reshape(-1, len(lower)), x.reshape(-1, len(lower))
    outside = np.flatnonzero(~_surely_inside(region, points).all(axis=1))
    if len(outside):
        points[outside] = np.clip(_with_room_to_round(region, x[outside], lower, upper).astype(dtype), lower, upper)
    return _discrete(region, points).reshape(rounded.shape)


def _with_room_to_round(region: Region, x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Nearby points of the typed box that lie a few rounding steps inside each constraint, or on its equality."""
    ends = np.clip(np.stack([lower, upper]), region.lower, region.upper)
    typed = Region(ends[0], ends[1], region.normals, region.limits, region.condition)
    polytope = _polytope(region)
    centre = polytope.placed(region.lower[None], polytope.centre[None])
    room = region.limits - centre @ region.normals.T
    room[room < 1e-14 * np.abs(region.normals) @ np.abs(ends).max(axis=0)] = 0.0
    rounding = 4 * np.finfo(lower.dtype).eps * (np.abs(x) @ np.abs(region.normals).T + 1e-3 * room)
    start = np.clip(pull_inside(region, x), typed.lower, typed.upper)
    x = project(typed, start, region.limits - np.minimum(rounding, room))
    if lower.dtype == np.float64 and isinstance(region, WrittenRegion) and not room.all():
        return np.stack([region.on_equalities(point) for point in x])
    return x


def _typed_box(region: Region, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The type's outermost numbers inside the box, or its nearest where an interval holds none."""
    inner_lower, inner_upper = region.inner_box if isinstance(region, WrittenRegion) else (region.lower, region.upper)
    with np.errstate(over="ignore"):
        lower, upper = inner_lower.astype(dtype), inner_upper.astype(dtype)
        lower = np.where(lower < inner_lower, np.nextafter(lower, dtype.type(np.inf)), lower)
        upper = np.where(upper > inner_upper, np.nextafter(upper, dtype.type(-np.inf)), upper)
        nearest = (region.lower / 2 + region.upper / 2).astype(dtype)
    return np.where(lower > upper, nearest, lower), np.where(lower > upper, nearest, upper)


def _surely_inside(region: Region, x: np.ndarray) -> np.ndarray:
    """[points, constraints]: met by more than float64's rounding error, or exactly and on a closed boundary."""
    slack = region.limits - x @ region.normals.T
    doubt = 2 * np.finfo(np.float64).eps * (np.abs(x) @ np.abs(region.normals).T)
    closed = [not atom.strict for atom in region.atoms] if isinstance(region, WrittenRegion) else True
    return (slack > doubt) | ((slack == 0) & closed & (x.astype(np.float32) == x).all(axis=1, keepdims=True))
