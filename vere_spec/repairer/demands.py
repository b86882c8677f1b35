"""What a network's outputs must be at given points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from vere_spec.metrics.reading import Rule
from vere_spec.network.graph import Network
from vere_spec.network.model import Model, evaluate
from vere_spec.spec.region import Condition


@dataclass(frozen=True, eq=False)
class Demands:
    """An `and` of clauses, each an `or` of atoms `rows @ y.ravel() + offset >= margin` on one point's outputs.

    Atoms are ordered by point, and within a point by clause.
    """

    x: np.ndarray  # [points, inputs]
    rows: sparse.csr_array  # [atoms, points * outputs]
    offset: np.ndarray  # [atoms]
    margin: np.ndarray  # [atoms]
    point: np.ndarray  # [atoms]
    starts: np.ndarray  # [clauses]: the first atom of each
    ties: np.ndarray  # [atoms]: whether a value of exactly zero will do, at a margin of zero

    @classmethod
    def _uniform(
        cls, x: np.ndarray, rows: sparse.csr_array, offset: np.ndarray, margin: float, sizes: Sequence[int], ties: bool
    ) -> Demands:
        """Every point has clauses of these `sizes`."""
        point, clauses = np.arange(len(x)).repeat(sum(sizes)), np.tile(sizes, len(x))
        margins = np.full(len(point), float(margin))
        return cls(x, rows, offset, margins, point, np.cumsum(clauses) - clauses, np.full(len(point), ties))

    @classmethod
    def avoiding(cls, condition: Condition, x: np.ndarray, margin: float, ties: bool = False) -> Demands:
        """That the condition is false at every point."""
        atoms = np.concatenate(condition.clauses)
        rows = sparse.kron(sparse.eye_array(len(x)), sparse.csr_array(condition.on_outputs[atoms]), format="csr")
        offset = condition.atom_values(x, np.zeros((len(x), condition.on_outputs.shape[1])))[atoms].T.ravel()
        return cls._uniform(x, rows, offset, margin, [len(clause) for clause in condition.clauses], ties)

    @classmethod
    def deciding(
        cls, labels: np.ndarray, rule: Rule, x: np.ndarray, outputs: int, margin: float, threshold: float = 0.0
    ) -> Demands:
        """That `rule` gives each point its label. Of equal outputs, the first wins. `sign` changes at `threshold`."""
        if rule == "sign":
            signs = 2.0 * labels - 1
            return cls._uniform(x, sparse.diags_array(signs, format="csr"), -signs * threshold, margin, [1], False)
        point, other = np.nonzero(np.arange(outputs) != labels[:, None])
        atoms, sign = len(point), 1.0 if rule == "argmax" else -1.0
        places = np.tile(np.arange(atoms), 2), np.concatenate([labels[point], other]) + np.tile(point * outputs, 2)
        rows = sparse.csr_array((np.repeat([sign, -sign], atoms), places), shape=(atoms, len(x) * outputs))
        demands = cls._uniform(x, rows, np.zeros(atoms), margin, [1] * (outputs - 1), False)
        return replace(demands, ties=labels[point] < other)

    @classmethod
    def near(cls, x: np.ndarray, y: np.ndarray, tolerance: float, margin: float) -> Demands:
        """That each output is within `tolerance` of `y`."""
        rows = sparse.kron(sparse.eye_array(y.size), [[1.0], [-1.0]], format="csr")
        offset = tolerance - rows @ y.ravel().astype(float)
        return cls._uniform(x, rows, offset, margin, [1] * (len(offset) // len(x)), True)

    @classmethod
    def join(cls, parts: Sequence[Demands]) -> Demands:
        first_points = np.cumsum([0, *(len(part.x) for part in parts[:-1])])
        first_atoms = np.cumsum([0, *(len(part.point) for part in parts[:-1])])
        return cls(
            np.concatenate([part.x for part in parts]),
            sparse.block_diag([part.rows for part in parts], format="csr"),
            np.concatenate([part.offset for part in parts]),
            np.concatenate([part.margin for part in parts]),
            np.concatenate([part.point + first for part, first in zip(parts, first_points, strict=True)]),
            np.concatenate([part.starts + first for part, first in zip(parts, first_atoms, strict=True)]),
            np.concatenate([part.ties for part in parts]),
        )

    def at(self, points: np.ndarray) -> Demands:
        """The demands at these points alone, which must be in ascending order."""
        atoms, outputs = np.flatnonzero(np.isin(self.point, points)), self.rows.shape[1] // len(self.x)
        rows = self.rows[atoms][:, (points[:, None] * outputs + np.arange(outputs)).ravel()]
        point, starts = np.searchsorted(points, self.point[atoms]), np.flatnonzero(np.isin(atoms, self.starts))
        return Demands(self.x[points], rows, self.offset[atoms], self.margin[atoms], point, starts, self.ties[atoms])

    @property
    def has_choices(self) -> bool:
        return len(self.starts) < len(self.point)

    @property
    def clause(self) -> np.ndarray:
        """[atoms]"""
        return np.searchsorted(self.starts, np.arange(len(self.point)), side="right") - 1

    @property
    def comparisons(self) -> np.ndarray:
        """[atoms]: which only say that one output exceeds another."""
        return (np.diff(self.rows.indptr) == 2) & (self.rows.sum(axis=1) == 0) & (self.offset == 0)

    def slack(self, y: np.ndarray) -> np.ndarray:
        """[atoms]: negative where an atom is missed."""
        return self.rows @ y.ravel().astype(float) + self.offset - self.margin

    def by_clause(self, values: np.ndarray) -> np.ndarray:
        """[clauses]: the highest of each one's `values` [atoms]."""
        return np.maximum.reduceat(values, self.starts) if self.has_choices else values

    def scores(self, y: np.ndarray) -> np.ndarray:
        """[points]: the margin that each reaches in its worst clause, if every point has the same number of them."""
        return self.by_clause(self.slack(y) + self.margin).reshape(len(y), -1).min(axis=1)

    def best_atoms(self, values: np.ndarray) -> np.ndarray:
        """[clauses]: each one's atom with the highest of `values` [atoms]."""
        return np.lexsort((-values, self.clause))[self.starts] if self.has_choices else self.starts

    def before_activation(self, network: Network) -> tuple[Network, Demands]:
        """The network without its last activation, and the same demands on that, if they are linear there.

        A threshold moves through the activation with its margin. A comparison keeps its margin as a number.
        """
        body, rest = network.split_activation()
        terms = np.diff(self.rows.indptr)
        thresholds = (terms == 1) & network.last.is_increasing
        if rest is None or not ((self.comparisons & network.last.keeps_order) | thresholds | (terms == 0)).all():
            return network, self
        factor, offset = self.rows.sum(axis=1)[thresholds], self.offset.copy()
        if thresholds.any():
            offset[thresholds] = -factor * network.last.inverse((self.margin - self.offset)[thresholds] / factor)
        return body, replace(self, offset=offset, margin=np.where(thresholds, 0.0, self.margin))

    def missed_by(self, model: Model) -> np.ndarray:
        """The points that miss a demand in onnxruntime.

        A margin that applies in front of a last activation is checked on our own reading of the file.
        """
        y = model.runtime.replay(self.x)
        body, inner = self.before_activation(model.network)
        slack = self.slack(y)
        value = slack + np.maximum(self.margin, 0)
        wins = (value > 0) | ((value == 0) & self.ties)
        if inner is not self:
            slack = np.where(self.comparisons, inner.slack(evaluate(body, self.x)), slack)
        met = wins & (slack >= 0) & np.isfinite(y).all(axis=1)[self.point]
        return np.unique(self.point[self.starts][~self.by_clause(met)])
