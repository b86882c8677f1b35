"""Finding outputs, constant or affine in the inputs, at which given clauses are false. A proof checks the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vere_spec.budget import Budget
from vere_spec.repairer.guard.cases import Cases
from vere_spec.repairer.guard.habits import Habits

MARGIN = 0.01
"""The margin to reach where there is room, as a share of the outputs' spread."""
MARGIN_WORTH = 1e4
"""What that margin is worth, against staying near the usual outputs."""
ROUNDINGS = 16
"""A sum with a smaller margin than so many roundings may not be proved."""


class Demand(NamedTuple):
    clauses: frozenset[int]
    x: np.ndarray
    """[points, named inputs]: where they must be false."""


def safe_outputs(
    cases: Cases, demands: Sequence[Demand], habits: Habits, kind: np.dtype, budget: Budget, most: float
) -> np.ndarray | None:
    """[outputs, 1 + named inputs]: the offsets and then the weights, as numbers of the type `kind`.

    One of the model's own outputs is taken if it will do. Otherwise a search chooses an atom of each clause, with a
    linear program for each choice and at `most` so many: first among probabilities, if the outputs are such.
    """
    search = _Search(cases, demands, habits, kind, budget)
    found = search.among_samples()
    for is_distribution in (True, False)[not habits.probabilities.any() :]:
        found = search.depth_first(is_distribution, most) if found is None else found
    return found


class _Search:
    def __init__(self, cases: Cases, demands: Sequence[Demand], habits: Habits, kind: np.dtype, budget: Budget) -> None:
        self._cases, self._habits, self._kind, self._budget = cases, habits, kind, budget
        self._is_pinned = cases.pinned(habits.probabilities)
        self._features = [np.column_stack([np.ones(len(demand.x)), demand.x]) for demand in demands]
        self._clauses = [(i, cases.clauses[n]) for i, demand in enumerate(demands) for n in sorted(demand.clauses)]
        self._rests = np.column_stack([cases.offset, cases.on_inputs])
        self._sizes = sizes = np.abs(np.vstack([np.ones(self._rests.shape[1]), *self._features])).max(axis=0)
        spreads = np.linalg.norm(cases.on_outputs * habits.spread, axis=1) + MARGIN * np.abs(self._rests) @ sizes
        self._units = np.where(spreads > 0, spreads, 1.0)
        """[atoms]: what their margins are measured in."""

    def _margins(self, outputs: np.ndarray) -> list[np.ndarray]:
        """For each demand, [atoms]: the least value at its points."""
        rows = (self._cases.on_outputs @ outputs + self._rests) / self._units[:, None]
        return [(rows @ features.T).min(axis=1) for features in self._features]

    def among_samples(self) -> np.ndarray | None:
        """Of those with some margin, the one whose margin is the median."""
        y, margins = self._habits.y, np.full(len(self._habits.y), np.inf)
        rests = self._margins(np.zeros((self._cases.outputs, self._rests.shape[1])))
        values = self._cases.on_outputs @ y.T / self._units[:, None]
        for demand, clause in self._clauses:
            margins = np.minimum(margins, (values[list(clause)] + rests[demand][list(clause), None]).max(axis=0))
        safe = np.flatnonzero(margins > MARGIN)
        if not len(safe):
            return None
        chosen = safe[np.argsort(margins[safe], kind="stable")[len(safe) // 2]]
        return np.pad(y[chosen, :, None], [(0, 0), (0, len(self._cases.named))])

    def depth_first(self, is_distribution: bool, most: float) -> np.ndarray | None:
        pending = [{(demand, clause[0]) for demand, clause in self._clauses if len(clause) == 1}]
        while pending and most > 0 and not self._budget.spent:
            chosen, most = pending.pop(), most - 1
            if (outputs := self._solved(sorted(chosen), is_distribution)) is None:
                continue
            margins = self._margins(outputs)
            sizes = (np.abs(self._cases.on_outputs) @ np.abs(outputs) + np.abs(self._rests)) @ self._sizes
            least = self._cases.is_sum * ROUNDINGS * float(np.finfo(self._kind).eps) * sizes / self._units
            if not all(margins[d][a] > least[a] or (margins[d][a] == 0 and self._is_pinned[a]) for d, a in chosen):
                continue
            broken = (
                (demand, clause)
                for demand, clause in self._clauses
                if not any((demand, atom) in chosen or margins[demand][atom] > MARGIN / 2 for atom in clause)
            )
            demand, clause = next(broken, (0, ()))
            if not clause:
                return outputs
            pending += [chosen | {(demand, atom)} for atom in sorted(clause, key=margins[demand].item)]
        return None

    def _solved(self, chosen: list[tuple[int, int]], is_distribution: bool) -> np.ndarray | None:
        """The outputs with the widest margin on these atoms, up to `MARGIN`, that are nearest to the usual ones."""
        from scipy import sparse
        from scipy.optimize import linprog

        cases, habits, mask = self._cases, self._habits, self._habits.probabilities * is_distribution
        usual = np.pad(habits.y.mean(axis=0)[:, None], [(0, 0), (0, len(cases.named))])
        outputs, features = self._unknowns(is_distribution)
        steps = habits.spread[outputs] / self._sizes[features]

        rows = [
            (d, cases.on_outputs[a] / self._units[a], self._rests[a] / self._units[a], not self._is_pinned[a])
            for d, a in chosen
        ]
        one = np.eye(1, len(self._sizes))[0]
        for demand in range(len(self._features)) if is_distribution else ():
            rows += [(demand, sign * mask, -sign * one, False) for sign in (1.0, -1.0)]
            rows += [(demand, 1.0 * (np.arange(len(mask)) == j), 0 * one, False) for j in np.flatnonzero(mask)]
        if not rows:
            return usual.astype(self._kind).astype(float)
        blocks, limits, weights = [], [], []
        for demand, on_outputs, rest, has_margin in rows:
            points = self._features[demand]
            blocks.append(sparse.csr_array(points[:, features] * (on_outputs[outputs] * steps)))
            limits.append(points @ (on_outputs @ usual + rest))
            weights.append(np.full((len(points), 1), float(has_margin)))
        gains = sparse.vstack(blocks)
        costs, bounds = np.append(np.ones(2 * len(steps)), -MARGIN_WORTH), [(0, None)] * 2 * len(steps) + [(0, MARGIN)]
        result = linprog(
            costs, sparse.hstack([-gains, gains, np.vstack(weights)]), np.concatenate(limits), bounds=bounds
        )
        if result.status != 0:
            return None
        usual[outputs, features] += steps * np.subtract(*result.x[:-1].reshape(2, -1))
        for atom in (atom for _, atom in chosen if self._is_pinned[atom]):
            ((output, factor),) = cases.atoms[atom].outputs
            if abs(self._margins(usual)[0][atom]) < 1e-9:  # the solver's rounding must not cross the limit
                usual[output] = one * float(-cases.atoms[atom].offset / factor)
        return usual.astype(self._kind).astype(float)

    def _unknowns(self, is_distribution: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each output's offset, and its weights on the inputs that a chain of atoms links it with."""
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components

        cases, total = self._cases, self._habits.probabilities * is_distribution
        atoms = np.hstack([cases.on_outputs, cases.on_inputs]) != 0
        links = sparse.csr_array(np.vstack([atoms, np.pad(total, (0, len(cases.named)))]))
        parts = connected_components(links.T @ links)[1]
        is_linked = np.equal.outer(parts[: cases.outputs], parts[cases.outputs :])
        outputs, features = np.nonzero(np.column_stack([np.ones(cases.outputs, bool), is_linked]))
        return outputs, features
