"""What it costs to remove watermarks by changing the last layer's weights (Goldberger et al., LPAR 2020).

A mark is removed once another class ties with its label.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.reading import Ranking
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Constraints, Infeasible, Norm, smallest_change


@dataclass(frozen=True, eq=False)
class Removal:
    cost: float
    """Zero for a mark that the model does not carry, and infinite for one that no change removes."""
    rival: int
    """The class that takes over."""
    atom: int


class Marks:
    def __init__(self, layer: Layer, labels: np.ndarray, rule: Ranking, norm: Norm, budget: Budget) -> None:
        self.layer, self.labels, self.norm, self.budget = layer, labels, norm, budget
        self.rivals = layer.network.outputs - 1
        opposite: Ranking = "argmin" if rule == "argmax" else "argmax"
        overtaken = Demands.deciding(labels, opposite, layer.x, layer.network.outputs, 0.0)
        self.constraints: Constraints = layer.constraints(overtaken, layer.unchanged)
        """For each mark and each other class: that this class reaches the label."""

    def removals(self) -> list[Removal]:
        """One row alone needs no solver: its cost is its need over the dual norm of its coefficients."""
        costs = np.zeros(len(self.constraints.need))
        for atoms in np.array_split(np.arange(len(costs)), 1 + len(costs) // 256):
            matrix = abs(self.constraints.matrix(atoms))
            duals = matrix.sum(axis=1) if self.norm == "linf" else matrix.max(axis=1).toarray().ravel()
            with np.errstate(divide="ignore", invalid="ignore"):
                costs[atoms] = np.where(self.constraints.need[atoms] > 0, self.constraints.need[atoms] / duals, 0)
        order = np.lexsort((self.constraints.need.reshape(-1, self.rivals), costs.reshape(-1, self.rivals)))
        return [
            Removal(float(costs[atom]), int(other + (other >= label)), int(atom))
            for other, label, atom in zip(
                order[:, 0], self.labels, order[:, 0] + self.rivals * np.arange(len(order)), strict=True
            )
        ]

    def change(self, removals: list[Removal]) -> np.ndarray | None:
        """The smallest change that hands each of these marks to its rival; None if there is none."""
        chosen = self.constraints.take(np.array([removal.atom for removal in removals]))
        try:
            return smallest_change(chosen, self.norm, self.budget)
        except Infeasible:
            return None
