"""Graphs beyond our operators: input splitting over auto_LiRPA's bounds, where the `lirpa` extra is installed."""

from __future__ import annotations

import time
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.importer import NoNetwork
from vere_spec.network.model import Model
from vere_spec.operators import Unsupported
from vere_spec.search.branch_and_bound import BranchAndBound, Round
from vere_spec.search.proof import Obligation
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import sample

if TYPE_CHECKING:
    from vere_spec.search.conversion import Conversion
    from vere_spec.search.lirpa import Bounder

LIRPA = "git+https://github.com/Verified-Intelligence/auto_LiRPA@a050a3d61f4cb68b108fa7f07dcb3e4d7ef304df"
INSTALL = {
    "onnx2torch": 'pip install ".[lirpa]" in a checkout of vere-spec',
    "auto_LiRPA": f"pip install --no-deps {LIRPA}",
}
SLACK = 1e-6
"""A bound must exceed this share of its terms' size, since auto_LiRPA does not round outwards."""
MAX_FAILURES = 12
"""auto_LiRPA fails on a box that is too wide for some operators. After this many failures in a row we give up."""
MAX_ENTRIES = 2**25
"""The open boxes may hold this many numbers."""


def _require(library: str) -> None:
    if not find_spec(library):
        commands = ", then ".join(command for name, command in INSTALL.items() if not find_spec(name))
        raise Unsupported(f"a real-valued proof needs the lirpa extra: run {commands}")


def convert(model: Model, prop: Property, seed: int, budget: Budget) -> Conversion:
    """The model in torch, compared with onnxruntime on the property's regions. Raises `Unsupported`."""
    if isinstance(model.graph, NoNetwork):
        raise Unsupported("such a model can be falsified, but neither proved nor repaired")
    if not model.runtime.is_plain:
        raise Unsupported("the lirpa extra takes only one floating-point input and one output")
    _require("onnx2torch")
    budget.report("Converting the model with onnx2torch")
    from vere_spec.search.conversion import Conversion

    rng, count = np.random.default_rng(seed), 1 + 15 // len(prop.regions)
    x = np.concatenate([sample(region, count, rng, faces=True) for region in prop.regions[:64]])
    return Conversion(model, x, budget.threads)


def bounder(conversion: Conversion, budget: Budget) -> Bounder:
    _require("auto_LiRPA")
    from vere_spec.search.lirpa import Bounder

    return Bounder(conversion, budget)


class Atoms:
    """A region's bad case, with its input constraints as further atoms of every clause."""

    def __init__(self, region: Region) -> None:
        self.rows = region.condition.on_outputs
        _, self.on_inputs, self.offset, self.clauses = region.bad_case_on_box()

    @np.errstate(all="ignore")
    def weakest(self, slopes: np.ndarray, intercepts: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each box's lowest bound on a clause, positive only if all are refuted, and that bound's slopes."""
        extra = len(self.offset) - len(self.rows)
        slopes, intercepts = np.pad(slopes, ((0, 0), (0, extra), (0, 0))), np.pad(intercepts, ((0, 0), (0, extra)))
        reach = np.abs(boxes).max(axis=1)[:, :, None]
        slack = SLACK * ((np.abs(slopes) @ reach)[..., 0] + np.abs(intercepts))
        slack += 1e-12 * ((np.abs(self.on_inputs) @ reach)[..., 0] + np.abs(self.offset))
        slopes, intercepts = slopes + self.on_inputs, intercepts + self.offset - slack
        lowest, direction = np.full(len(boxes), np.inf), np.zeros_like(boxes[:, 0])
        for atoms in self.clauses:
            bound, slope = _mixed_bound(slopes[:, atoms], intercepts[:, atoms], boxes)
            direction, lowest = np.where((bound < lowest)[:, None], slope, direction), np.minimum(bound, lowest)
        return lowest, direction


def _corners(slopes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """[boxes, inputs]: where each linear function is lowest on its box [2, inputs]."""
    return np.where(slopes > 0, boxes[:, 0], boxes[:, 1])


def _mixed_bound(slopes: np.ndarray, intercepts: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A lower bound on the highest of a clause's atoms, or -inf, and its slopes. Any mixture of atoms gives one."""
    alone = np.minimum(slopes * boxes[:, :1], slopes * boxes[:, 1:]).sum(axis=2) + intercepts
    alone = np.where(np.isfinite(alone), alone, -np.inf)
    best, direction = alone.max(axis=1), np.nan_to_num(slopes[np.arange(len(boxes)), alone.argmax(axis=1)])
    weights = np.ones_like(intercepts)
    for step in range(30 if slopes.shape[1] > 1 else 0):
        weights /= weights.sum(axis=1, keepdims=True)
        mixed = np.einsum("ba,bai->bi", weights, slopes)
        values = np.einsum("bai,bi->ba", slopes, _corners(mixed, boxes)) + intercepts
        bound = (weights * values).sum(axis=1)
        better = np.isfinite(bound) & (bound > best)
        best, direction = np.where(better, bound, best), np.where(better[:, None], mixed, direction)
        weights *= np.exp(values / np.abs(values).max(axis=1, keepdims=True) / (1 + step) ** 0.5)
    return best, direction


def _halves(boxes: np.ndarray, slopes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Cut the input that moves the bound most. Width counts too, since a slope of zero may hide much slack."""
    sides = boxes[:, 1] - boxes[:, 0]
    with np.errstate(all="ignore"):
        effect = np.nan_to_num(np.abs(slopes) * sides / (np.abs(slopes) * sides).max(axis=1, keepdims=True))
    relative = sides / widths
    at = np.arange(len(boxes)), (effect + 1.5 * relative / relative.max(axis=1, keepdims=True)).argmax(axis=1)
    left, right = boxes.copy(), boxes.copy()
    left[:, 1][at] = right[:, 0][at] = boxes[:, 0][at] / 2 + boxes[:, 1][at] / 2
    return np.stack([left, right], axis=1).reshape(-1, *boxes.shape[1:])


class LirpaSplitting(BranchAndBound):
    """Over the real numbers. Raises `Unsupported` if auto_LiRPA keeps failing, or gives a bound that is wrong."""

    def __init__(self, bounder: Bounder, obligation: Obligation) -> None:
        super().__init__(obligation)
        region = obligation.region
        self._bounder, self._atoms, self._rng = bounder, Atoms(region), np.random.default_rng(0)
        self._open, self._failures = np.stack([region.lower, region.upper])[None], 0
        self._widths = np.maximum(region.upper - region.lower, 1e-300)
        self._batch = int(np.clip(2**25 // (bounder.size * (min(bounder.size, 256) + len(self._atoms.rows))), 1, 512))

    def __len__(self) -> int:
        return len(self._open)

    @property
    def share(self) -> float:
        return 1 - float(self._sides(self._open).prod(axis=1).sum())

    def _sides(self, boxes: np.ndarray) -> np.ndarray:
        """[boxes, free inputs], as shares of the region's."""
        return ((boxes[:, 1] - boxes[:, 0]) / self._widths)[:, self.obligation.region.free]

    def _linear_bounds(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            linear, self._failures = self._bounder(self._atoms.rows, boxes[:, 0], boxes[:, 1]), 0
        except Unsupported:
            self._failures += 1
            if self._failures == MAX_FAILURES:
                raise
            unknown = np.full((len(boxes), len(self._atoms.rows)), np.nan)
            return np.zeros((*unknown.shape, len(self._widths))), unknown
        return linear

    def _bound_and_branch(self) -> Round:
        started, boxes = time.monotonic(), self._open[-self._batch :]
        linear = self._linear_bounds(boxes)
        lowest, slopes = self._atoms.weakest(*linear, boxes)
        corners = _corners(slopes, boxes)
        for x in (corners, self._rng.uniform(boxes[:, 0], boxes[:, 1])):
            if self._bounder.contradicted(self._atoms.rows, *linear, x):
                raise Unsupported("auto_LiRPA gives a bound that onnxruntime contradicts")
        worst = np.argsort(lowest)[: np.count_nonzero(~(lowest > 0))]
        halves = _halves(boxes[worst[::-1]], slopes[worst[::-1]], self._widths)
        self._open = np.concatenate([self._open[: -self._batch], halves])
        self._charge(time.monotonic() - started)
        is_stuck = (self._sides(boxes[worst]).max(axis=1, initial=0) < 1e-7).any() or self._open.size > MAX_ENTRIES
        if is_stuck:
            self._give_up("undecided", at_once=True)
        return Round(len(boxes), corners[worst[:64]], bool(is_stuck))
