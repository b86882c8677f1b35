"""Attacks: sampling, PGD (Madry et al., ICLR 2018) with momentum, and random local search, all on the margin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vere_spec.budget import Budget
from vere_spec.network.graph import Network
from vere_spec.network.model import Model, evaluate
from vere_spec.network.runtime import Runtime
from vere_spec.search.proof import Witness
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.sampling import pull_inside, round_inside, sample

FEW_INPUTS = 32
"""Up to this many free inputs, sampling and random steps are worth as much as gradients."""
LARGE = 1e5
"""With so many `operations`, training a network takes seconds."""
RUNTIME_POINTS = 64
"""How many points onnxruntime gets between looks at the clock, since we cannot tell what its graph costs."""

Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From points [points, inputs] and a gradient at their outputs [points, outputs] to the gradient at the points."""


def operations(function: Network | Runtime) -> float:
    """Roughly what one point costs, in multiply-adds."""
    if not isinstance(function, Network):
        return 1e6
    return sum(node.operator.cost(node.size) + 20 * node.size for node in function.nodes)


def affordable(function: Network | Runtime, wanted: int, least: int = 16) -> int:
    """`wanted` points, or fewer where the model is so large that they would take long or fill the memory."""
    return int(min(wanted, max(least, min(4e9 / operations(function), 2**23 / function.inputs))))


@dataclass(frozen=True)
class Falsifier:
    """Attacks on one region. Each returns points and their margins, and stops early at a margin below `goal`."""

    function: Network | Runtime
    region: Region
    rng: np.random.Generator
    budget: Budget
    goal: float = 0.0
    gradient: Gradient | None = None
    """For a function that is not a `Network`."""

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], in parts; NaN for those after the first that there is no time for."""
        size = affordable(self.function, len(x)) if isinstance(self.function, Network) else RUNTIME_POINTS
        parts = [evaluate(self.function, x[:size])]
        for start in range(size, len(x), size or 1):
            if self.budget.spent:
                parts.append(np.full((len(x) - start, parts[0].shape[1]), np.nan, parts[0].dtype))
                break
            parts.append(evaluate(self.function, x[start : start + size]))
        return np.concatenate(parts)

    def margins(self, x: np.ndarray) -> np.ndarray:
        """[points]; +inf where the model's output is not a number, or time ran out."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.region.condition.margin(x, self._outputs(x)), nan=np.inf, posinf=np.inf)

    def attack(self, effort: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Sample the region with its faces and corners, and descend from the best points of each clause."""
        few, cost = len(self.region.free) <= FEW_INPUTS, operations(self.function)
        count = int(np.clip(effort * min(2048 if few else 64, 1e9 / cost), 16, 2**24 // len(self.region.lower)))
        x = sample(self.region, count, self.rng, faces=True)
        with np.errstate(invalid="ignore"):
            by_clause = np.nan_to_num(self.region.condition.clause_margins(x, self._outputs(x)), nan=np.inf)
        margins = by_clause.min(axis=0)
        if margins.min() < self.goal or effort < 0.1:  # one of hundreds of regions: leave the rest to the prover
            return x, margins
        starts = int(np.clip(effort * min(48, 2e7 / cost), 4, count))
        clauses = np.argsort(by_clause.min(axis=1), kind="stable")[:starts]
        best = np.argsort(by_clause[clauses], axis=1)[:, : max(1, starts // len(clauses))]
        found, reached = self.descend(x[best.ravel()], clauses.repeat(best.shape[1]), 16 if few else 30, 0.25)
        return np.vstack([found, x]), np.concatenate([reached, margins])

    @np.errstate(all="ignore")
    def refine(self, x: np.ndarray, steps: int = 12, reach: float = 0.05) -> tuple[np.ndarray, np.ndarray]:
        """Descend from points that are already promising."""
        x = pull_inside(self.region, x)
        clauses = self.region.condition.clause_margins(x, self._outputs(x)).argmin(axis=0)
        return self.descend(x, clauses, steps, reach)

    def descend(self, x: np.ndarray, clauses: np.ndarray, steps: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """Lower each point's own clause, with steps that shrink from `reach` times the region's width."""
        margins = self.margins(x)
        if isinstance(self.function, Network) or self.gradient:
            x, margins = self._follow_gradient(x, margins, clauses, steps, reach)
            if len(self.region.free) > FEW_INPUTS:
                return x, margins
            steps, reach = steps // 3, reach / 4
        return self._search_nearby(x, margins, steps, reach)

    def _done(self, margins: np.ndarray) -> bool:
        return bool(margins.min() < self.goal) or self.budget.spent

    def _linearise(self, x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The outputs, and the map that takes a gradient from them back to `x`."""
        function, gradient = self.function, self.gradient
        if isinstance(function, Network):
            values = function.trace(x.astype(function.working_type))
            return values[-1], lambda at_end: function.gradients(values, at_end)[0]
        assert gradient is not None
        return evaluate(function, x), lambda at_end: gradient(x, at_end)

    @np.errstate(all="ignore")
    def _follow_gradient(
        self, x: np.ndarray, margins: np.ndarray, clauses: np.ndarray, steps: int, reach: float
    ) -> tuple[np.ndarray, np.ndarray]:
        condition, width = self.region.condition, self.region.upper - self.region.lower
        best, momentum, size = x.copy(), np.zeros_like(x), np.full_like(x, 1e-300)
        for step in reach * np.geomspace(1, 0.02, steps):
            y, backward = self._linearise(x)
            with np.errstate(invalid="ignore"):
                reached = condition.margin(x, y)
                atoms = condition.deciding_atoms(x, y)[clauses, np.arange(len(x))]
            better = reached < margins
            best[better], margins = x[better], np.where(better, reached, margins)
            if self._done(margins):
                break
            gradient = backward(condition.on_outputs[atoms])
            gradient = np.nan_to_num(gradient if condition.on_inputs is None else gradient + condition.on_inputs[atoms])
            momentum, size = 0.6 * momentum + gradient, 0.6 * size + np.abs(gradient)
            x = pull_inside(self.region, x - step * width * np.nan_to_num(momentum / size))
        return best, margins

    def _search_nearby(
        self, x: np.ndarray, margins: np.ndarray, steps: int, reach: float
    ) -> tuple[np.ndarray, np.ndarray]:
        width, tries, rows = self.region.upper - self.region.lower, 6, np.arange(len(x))
        for step in reach * np.geomspace(1, 0.01, steps):
            if self._done(margins):
                break
            moves = step * width * self.rng.standard_normal((tries, *x.shape))
            near = pull_inside(self.region, (x + moves).reshape(-1, x.shape[1]))
            reached = self.margins(near).reshape(tries, -1)
            chosen = reached.argmin(axis=0)
            better = reached[chosen, rows] < margins
            x = np.where(better[:, None], near.reshape(moves.shape)[chosen, rows], x)
            margins = np.minimum(margins, reached[chosen, rows])
        return x, margins


def confirm(model: Model, prop: Property, region: Region, x: np.ndarray, margins: np.ndarray) -> Witness | None:
    """Replay the points with the lowest margins in onnxruntime, and judge them by the formula as written.

    Positive margins are replayed too, because the runtime's rounding is not ours.
    """
    points = round_inside(region, x[np.argsort(margins)[:16]], model.runtime.input_type)
    points = prop.declared.in_own_types(points) if prop.declared else points
    outputs = model.runtime.replay(points)
    with np.errstate(invalid="ignore"):
        replayed = region.condition.margin(points.astype(float), outputs.astype(float))
    near = 1e-9 * np.abs(region.condition.offset).max()
    for i in np.argsort(replayed):
        if replayed[i] <= near and prop.is_witness(points[i], outputs[i]):
            return Witness(points[i], model.all_outputs(points[i], outputs[i]))
    return None
