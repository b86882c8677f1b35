"""The geometry of a box cut by linear constraints: its analytic centre, projection, and hit-and-run sampling."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from vere_spec.spec.region import Region

_FLAT = 1e-7
"""In units of the box's sides: a polytope thinner than this across some plane is taken to lie in it."""
_PROJECTION_ROUNDS = 20
_NEWTON_STEPS = 30
_WALKERS = 1024
_THINNING = 4


def project(region: Region, x: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Step points of the box, [points, inputs], towards `normals @ x <= limits`: worst constraint first."""
    x, limits = x.copy(), np.broadcast_to(limits, (len(x), len(region.limits)))
    steps = region.normals * (region.upper - region.lower) ** 2
    lengths = np.sqrt((steps * region.normals).sum(axis=1))
    active = np.arange(len(x))
    for _ in range(_PROJECTION_ROUNDS):
        excess = x[active] @ region.normals.T - limits[active]
        broken = (excess > 0).any(axis=1)
        active, excess = active[broken], excess[broken]
        if not len(active):
            break
        worst = (excess / np.where(lengths > 0, lengths, np.inf)).argmax(axis=1)
        points = x[active]
        step = steps[worst] * np.where(steps[worst] > 0, points > region.lower, points < region.upper)
        gain = (step * region.normals[worst]).sum(axis=1)
        distance = excess[np.arange(len(active)), worst] / np.where(gain > 0, gain, np.inf)
        x[active] = np.clip(points - distance[:, None] * step, region.lower, region.upper)
    return x


class Polytope:
    """The free inputs that a region's constraints name, scaled to `0 <= z <= 1` with `rows @ z <= limits`.

    Its faces are numbered: the rows, then `z <= 1`, then `z >= 0`. The flat ones hold with equality throughout.
    """

    def __init__(self, region: Region) -> None:
        self.columns = np.flatnonzero(region.normals.any(axis=0) & (region.lower < region.upper))
        self.origin = region.lower[self.columns]
        self.sides = region.upper[self.columns] - self.origin
        rows = region.normals[:, self.columns] * self.sides
        norms = np.linalg.norm(rows, axis=1)
        self.rows = rows[norms > 0] / norms[norms > 0, None]
        self.limits = (region.limits - region.normals @ region.lower)[norms > 0] / norms[norms > 0]
        self.flat = np.zeros(len(self.rows) + 2 * len(self.columns), bool)
        self.flat_rows = np.zeros((0, len(self.columns)))
        self.centre = np.full(len(self.columns), 0.5)
        if len(self.columns):
            self._find_interior()
            self._move_to_analytic_centre()
        self.across = _row_basis(self.flat_rows)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        return (x[:, self.columns] - self.origin) / self.sides

    def placed(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """`x` with the polytope's inputs taken from `z`."""
        x = x.copy()
        x[:, self.columns] = self.origin + z * self.sides
        return x

    def _rates(self, directions: np.ndarray) -> np.ndarray:
        """[..., faces]: how fast each direction nears each face."""
        return np.concatenate([directions @ self.rows.T, directions, -directions], axis=-1)

    def _slacks(self, z: np.ndarray) -> np.ndarray:
        return np.concatenate([self.limits - z @ self.rows.T, 1 - z, z], axis=-1)

    def _find_interior(self) -> None:
        """Maximise the least slack. While that is zero, mark the faces that block it as flat, and repeat."""
        from scipy import sparse
        from scipy.optimize import linprog

        size = len(self.columns)
        faces = sparse.vstack([sparse.csr_array(self.rows), sparse.eye_array(size), -sparse.eye_array(size)]).tocsr()
        limits = self._slacks(np.zeros(size))
        while not self.flat.all():
            others = np.flatnonzero(~self.flat)
            basis = _row_basis(self.flat_rows)
            result = linprog(
                np.append(np.zeros(size), -1.0),
                sparse.hstack([faces[others], np.ones((len(others), 1))]),
                limits[others],
                np.pad(basis, ((0, 0), (0, 1))),
                basis @ self.centre,
                bounds=(None, None),
            )
            if result.status != 0:
                return
            self.centre = result.x[:-1]
            if self._slacks(self.centre)[others].min() > _FLAT:
                return
            duals = -result.ineqlin.marginals
            self.flat[others[duals >= 1e-6 * duals.max()]] = True
            self.flat_rows = faces[np.flatnonzero(self.flat)].toarray()
            self.centre += np.linalg.lstsq(self.flat_rows, self._slacks(self.centre)[self.flat], rcond=1e-10)[0]

    def _ellipsoid(self) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray, np.ndarray]:
        """Dikin's ellipsoid at the centre, as `scale * squeeze(ball)`; and the barrier's gradient there."""
        pull = np.where(self.flat, 0.0, 1 / np.maximum(self._slacks(self.centre), 1e-12))
        on_rows, on_upper, on_lower = np.split(pull, [len(self.rows), len(self.rows) + len(self.columns)])
        scale = 1 / np.sqrt(on_upper**2 + on_lower**2 + 1e-2)
        across = _row_basis(self.flat_rows * scale)
        rows = on_rows[:, None] * self.rows * scale
        _, stiffness, axes = np.linalg.svd(rows - rows @ across.T @ across, full_matrices=False)

        def squeeze(ball: np.ndarray) -> np.ndarray:
            ball = ball - (ball @ axes.T * (1 - 1 / np.sqrt(1 + stiffness**2))) @ axes
            return ball - ball @ across.T @ across

        return squeeze, scale, on_rows @ self.rows + on_upper - on_lower

    def _move_to_analytic_centre(self) -> None:
        for _ in range(_NEWTON_STEPS):
            squeeze, scale, gradient = self._ellipsoid()
            half = squeeze(gradient * scale)
            decrement = np.linalg.norm(half)
            if decrement < 0.1:
                return
            self.centre = self.centre - scale * squeeze(half) / (1 + decrement)

    def _reach(self, z: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[points, 1] each: how many times its direction each point can move backwards and forwards."""
        speeds = self._rates(directions) / np.maximum(self._slacks(z), 1e-15) * ~self.flat
        backwards, forwards = (np.max(sign * speeds, axis=-1, keepdims=True, initial=1e-15) for sign in (-1, 1))
        return 1 / backwards, 1 / forwards

    def retracted(self, z: np.ndarray) -> np.ndarray:
        """Each point moved onto the flat faces, and then towards the centre until it is inside."""
        offsets = z - self.centre
        offsets -= offsets @ self.across.T @ self.across
        return self.centre + np.minimum(1.0, self._reach(self.centre, offsets)[1]) * offsets

    def walk(self, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As many points as `starts`, by hit-and-run along directions that follow the polytope's own shape."""
        squeeze, scale, _ = self._ellipsoid()
        z = self.centre + 0.9 * (self.retracted(starts[:_WALKERS]) - self.centre)
        burn_in = min(20 + 10 * len(self.columns), 100)
        rounds = -(-len(starts) // len(z))
        taken = []
        for step in range(1 - burn_in, (rounds - 1) * _THINNING + 1):
            directions = scale * squeeze(rng.standard_normal(z.shape))
            if len(self.across) < len(self.columns):
                backwards, forwards = self._reach(z, directions)
                z = z + rng.uniform(-backwards, forwards) * directions
            if step >= 0 and step % _THINNING == 0:
                taken.append(z)
        return np.concatenate(taken)[: len(starts)]


def _row_basis(rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows with the same span."""
    if not rows.size:
        return rows
    _, sizes, basis = np.linalg.svd(rows, full_matrices=False)
    return basis[sizes > 1e-10 * sizes[0]]
