"""What a network's outputs must be at given points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import logit

from vere_spec.metrics.reading import Ranking
from vere_spec.network.graph import Network
from vere_spec.operators import Operator, Relu, Sigmoid, Softmax, Tanh
from vere_spec.spec.region import Condition


@dataclass(frozen=True, eq=False)
class Demands:
    """An `and` of clauses, each an `or` of atoms `rows @ y.ravel() + offset >= margin` on one point's outputs."""

    x: np.ndarray  # [points, inputs]
    rows: sparse.csr_array  # [atoms, points * outputs]
    offset: np.ndarray  # [atoms]
    margin: np.ndarray  # [atoms]
    point: np.ndarray  # [atoms]
    starts: np.ndarray  # [clauses]: the first atom of each; a clause's atoms are adjacent
    ties: np.ndarray  # [atoms]: whether a value of exactly zero will do, at a margin of zero

    @classmethod
    def avoiding(cls, condition: Condition, x: np.ndarray, margin: float, ties: bool = False) -> Demands:
        """That the condition is false at every point."""
        atoms = np.concatenate(condition.clauses)
        rows = sparse.kron(sparse.eye_array(len(x)), sparse.csr_array(condition.on_outputs[atoms]), format="csr")
        offset = condition.atom_values(x, np.zeros((len(x), condition.on_outputs.shape[1])))[atoms].T.ravel()
        sizes = np.tile([len(clause) for clause in condition.clauses], len(x))
        point = np.arange(len(x)).repeat(len(atoms))
        return cls(
            x,
            rows,
            offset,
            np.full(len(point), float(margin)),
            point,
            np.cumsum(sizes) - sizes,
            np.full(len(point), ties),
        )

    @classmethod
    def deciding(cls, labels: np.ndarray, rule: Ranking, x: np.ndarray, outputs: int, margin: float) -> Demands:
        """That each point's label wins against every other output. Of equal outputs, the first wins."""
        point, other = np.nonzero(np.arange(outputs) != labels[:, None])
        atoms, sign = np.arange(len(point)), 1.0 if rule == "argmax" else -1.0
        places = np.tile(atoms, 2), np.concatenate([labels[point], other]) + np.tile(point * outputs, 2)
        rows = sparse.csr_array((np.repeat([sign, -sign], len(atoms)), places), shape=(len(atoms), len(x) * outputs))
        return cls(
            x, rows, np.zeros(len(atoms)), np.full(len(atoms), float(margin)), point, atoms, labels[point] < other
        )

    @classmethod
    def on_side(cls, x: np.ndarray, labels: np.ndarray, threshold: float, margin: float) -> Demands:
        """That a lone output is above `threshold` for class 1, and below it for class 0."""
        signs, points = 2.0 * labels - 1, np.arange(len(x))
        rows = sparse.diags_array(signs, format="csr")
        return cls(x, rows, -signs * threshold, np.full(len(x), margin), points, points, points < 0)

    @classmethod
    def join(cls, parts: Sequence[Demands]) -> Demands:
        points, atoms = (
            np.cumsum([0, *counts]) for counts in zip(*((len(p.x), len(p.point)) for p in parts), strict=True)
        )
        return cls(
            np.concatenate([part.x for part in parts]),
            sparse.block_diag([part.rows for part in parts], format="csr"),
            np.concatenate([part.offset for part in parts]),
            np.concatenate([part.margin for part in parts]),
            np.concatenate([part.point + first for part, first in zip(parts, points, strict=False)]),
            np.concatenate([part.starts + first for part, first in zip(parts, atoms, strict=False)]),
            np.concatenate([part.ties for part in parts]),
        )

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

    def clause_slack(self, y: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(self.slack(y), self.starts)

    def best_atoms(self, scores: np.ndarray) -> np.ndarray:
        """[clauses]: each one's atom with the highest of `scores` [atoms]."""
        return np.lexsort((-scores, self.clause))[self.starts] if self.has_choices else self.starts

    def before(self, activation: Operator) -> Demands | None:
        """The same demands on a last activation's input, if they are linear there.

        A threshold moves through the activation with its margin. A comparison keeps its margin as a number.
        """
        terms = np.diff(self.rows.indptr)
        keeps_order = isinstance(activation, Sigmoid | Tanh | Softmax) or (
            isinstance(activation, Relu) and activation.leak > 0
        )
        thresholds = (terms == 1) & isinstance(activation, Sigmoid | Tanh | Relu)
        if not ((self.comparisons & keeps_order) | thresholds | (terms == 0)).all():
            return None
        factor, offset = self.rows.sum(axis=1)[thresholds], self.offset.copy()
        offset[thresholds] = -factor * _inverse(activation, (self.margin - self.offset)[thresholds] / factor)
        return replace(self, offset=offset, margin=np.where(thresholds, 0.0, self.margin))


def without_last_activation(network: Network, demands: Demands) -> tuple[Network, Demands]:
    """Both unchanged, unless the network ends in an activation that the demands can be moved in front of."""
    last = network.nodes[-1]
    moved = demands.before(last.operator) if isinstance(last.operator, Relu | Sigmoid | Tanh | Softmax) else None
    return (network, demands) if moved is None else (network.head(last.inputs[0]), moved)


def _inverse(activation: Operator, y: np.ndarray) -> np.ndarray:
    """Infinite beyond the activation's range."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if isinstance(activation, Relu):
            return np.where(y >= 0, y, y / activation.leak)
        return logit(np.clip(y, 0, 1)) if isinstance(activation, Sigmoid) else np.arctanh(np.clip(y, -1, 1))
