"""What it costs to remove watermarks by changing the last layer's weights (Goldberger et al., LPAR 2020)."""

from __future__ import annotations

import numpy as np

from vere_spec.budget import Budget
from vere_spec.metrics.reading import Ranking
from vere_spec.network.graph import Network
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.minimal import Infeasible, Norm, Unsolved, smallest_change
from vere_spec.repairer.problem import Problem


class Marks:
    """A mark is removed once another class ties with its label. Its rival is the class for which that is cheapest."""

    def __init__(self, network: Network, x: np.ndarray, labels: np.ndarray, rule: Ranking, norm: Norm) -> None:
        opposite: Ranking = "argmin" if rule == "argmax" else "argmax"
        overtaken = Demands.deciding(labels, opposite, x, network.outputs, 0.0)
        self.labels, self.problem = labels, Problem.of(network, network.layers[-1], overtaken, norm)
        every = self.problem.constraints(self.problem.unchanged)
        costs = every.exact_costs(norm).reshape(len(x), -1)
        cheapest = np.lexsort((every.need.reshape(costs.shape), costs))[:, 0]
        self._constraints = every.take(cheapest + costs.shape[1] * np.arange(len(x)))
        self.rivals = cheapest + (cheapest >= labels)
        self.costs = costs.min(axis=1)
        """Zero for a mark that the model does not carry, and infinite for one that no change removes."""
        self.timed_out = False

    def removal(self, marks: np.ndarray, budget: Budget) -> np.ndarray | None:
        """The smallest change that gives each of these marks to its rival; None if there is none, or no time."""
        try:
            if not budget.spent:
                return smallest_change(self._constraints.take(marks), self.problem.norm, budget)
        except Infeasible:
            return None
        except Unsolved:
            pass
        self.timed_out = True
        return None
