"""Minimal modification of one layer (Goldberger et al., LPAR 2020), for `patch`, `watermark` and `--method lp`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.repairer.demands import Demands
from vere_spec.repairer.layer import Layer
from vere_spec.repairer.minimal import Constraints, Norm, size, smallest_change, typical_sizes


@dataclass(frozen=True, eq=False)
class Problem(Layer):
    """Find the smallest change [neurons, features] that meets the demands. With `biases`, the last feature is 1."""

    demands: Demands
    norm: Norm
    biases: bool

    @classmethod
    def of(cls, network: Network, node: int, demands: Demands, norm: Norm, biases: bool = False) -> Problem:
        """Its network and its points start at the layer's cut."""
        layer = Layer(network, node)
        if not layer.operator.has_patches:
            raise InputError(
                f"layer {network.layers.index(node) + 1} is neither dense nor an ungrouped convolution, "
                "so its smallest change cannot be found. Choose another layer or method."
            )
        demands = replace(demands, x=layer.at_cut(demands.x.astype(float)))
        return cls(layer.top.network, layer.top.node, demands, norm, biases and layer.operator.bias_slot is not None)

    @cached_property
    def features(self) -> np.ndarray:
        """[points, positions, features]: what the weights multiply."""
        patches = self.operator.patches(self.inputs(self.demands.x))
        return np.pad(patches, [(0, 0), (0, 0), (0, 1)], constant_values=1) if self.biases else patches

    @property
    def unchanged(self) -> np.ndarray:
        return np.zeros((len(self.operator.weight), self.features.shape[2]))

    def cost(self, change: np.ndarray) -> float:
        return size(change, self.norm)

    def reach(self, point: int, cap: float) -> np.ndarray:
        """[values]: how far a change of size `cap` can move each of the layer's values at one point."""
        dual = np.linalg.norm(self.features[point], 1 if self.norm == "linf" else np.inf, axis=1)
        return cap * np.tile(dual, len(self.unchanged))

    def outputs(self, change: np.ndarray) -> np.ndarray:
        return self.changed(change)(self.demands.x)

    def unmet(self, change: np.ndarray) -> np.ndarray:
        """[clauses]: which are missed by more than a solver's tolerance."""
        y, demands = self.outputs(change), self.demands
        tolerance = 1e-10 * (abs(demands.rows) @ np.abs(y).max(axis=1).repeat(y.shape[1]))
        return ~(demands.by_clause(demands.slack(y) + tolerance) >= 0)

    def constraints(self, change: np.ndarray) -> Constraints:
        """One row for each atom, on the network's tangent at `change`."""
        network = self.changed(change)
        values, rows = network.trace(self.demands.x), self.demands.rows
        if self.later:
            ends = (np.broadcast_to(unit, values[-1].shape) for unit in np.eye(network.outputs))
            slopes = np.stack([network.gradients(values, end, self.node)[self.node] for end in ends], axis=1)
            jacobian = sparse.bsr_array((slopes, np.arange(len(slopes)), np.arange(len(slopes) + 1)))
            rows = sparse.csr_array(rows @ jacobian)
            rows.eliminate_zeros()
        return Constraints(self.features, rows, -self.demands.slack(values[-1])).beyond(-change)

    def tangent(self, change: np.ndarray, start: np.ndarray | None = None) -> Constraints:
        """Of `constraints`, each clause's atom that is cheapest to meet from `start`, by default from `change`."""
        constraints = self.constraints(change)
        if not self.demands.has_choices:
            return constraints
        with np.errstate(all="ignore"):
            slack = constraints.gains(change if start is None else start) - constraints.need
            room = slack / np.maximum(constraints.leverage(self.norm), 1e-300)
        return constraints.take(self.demands.best_atoms(room))

    def first_order_costs(self) -> np.ndarray:
        """[clauses]: what each would cost alone, if the network were its tangent."""
        return self.tangent(self.unchanged).least_costs(self.norm)

    def solve(self, constraints: Constraints, budget: Budget) -> np.ndarray:
        return smallest_change(constraints, self.norm, budget, typical_sizes(self.features))
