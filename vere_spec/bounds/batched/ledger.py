"""The steps that the batched engine has taken on one region, less those that its proof does not need.

Tighter bounds never spoil a step of a certificate. So of all *lemmas*, which bound one neuron in the whole region, only
the best for each bound is kept. They are written layer by layer, in front of every clause's tree.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vere_spec.audit.certificate import CASES, INTERVALS, PASS, SPLIT
from vere_spec.bounds.evidence import Evidence, first_atom, layers_of
from vere_spec.errors import InputError
from vere_spec.network.graph import Network

ROOT = 0
FIRST_PRUNING, MOST_BYTES = 2**25, 2**30
"""Unneeded steps are dropped at the first size, and whenever it has doubled. Above the second, recording stops."""


class Intervals(NamedTuple):
    node: np.ndarray
    layer: int

    def take(self, rows: np.ndarray) -> Intervals:
        return self._replace(node=self.node[rows])

    def write(self, evidence: Evidence) -> None:
        evidence.store("steps", _steps(self.node, INTERVALS, self.layer))


class Splits(NamedTuple):
    node: np.ndarray
    variable: np.ndarray
    cut: np.ndarray
    children: np.ndarray
    """[rows, 2]: below the cut, and above it."""

    def take(self, rows: np.ndarray) -> Splits:
        return Splits(*(part[rows] for part in self))

    def write(self, evidence: Evidence) -> None:
        first, counts = _runs(self.node)
        evidence.store("steps", _steps(self.node[first], SPLIT, counts))
        evidence.store("splits", np.column_stack([self.variable, self.children]))
        evidence.store("cuts", self.cut)


class Passes(NamedTuple):
    """Neighbouring rows of one node start from the same bounds, and have the same chords."""

    node: np.ndarray
    target: np.ndarray
    line: np.ndarray
    """For each row, its row of `slopes`, and of `chords` unless they have only one."""
    columns: np.ndarray
    slopes: np.ndarray
    """[lines, columns]: the lower slopes, in 255ths."""
    chords: np.ndarray
    owner: np.ndarray = np.zeros(0, int)
    """[entries]: the row of each, in rising order."""
    entries: np.ndarray = np.zeros(0, int)
    values: np.ndarray = np.zeros((0, 2))
    stop: int = 0

    def take(self, rows: np.ndarray) -> Passes:
        (used, line), kept = np.unique(self.line[rows], return_inverse=True), rows[self.owner]
        lines = self.columns, self.slopes[used], self.chords if len(self.chords) == 1 else self.chords[used]
        entries = (rows.cumsum(dtype=np.int32) - 1)[self.owner[kept]], self.entries[kept], self.values[kept]
        return Passes(self.node[rows], self.target[rows], line, *lines, *entries, self.stop)

    def write(self, evidence: Evidence) -> None:
        (first, counts), width = _runs(self.node), len(self.columns)
        lower = evidence.store("coarse", self.slopes.ravel()) - width * self.line
        upper = evidence.store("slopes", self.chords.ravel()) + width * self.line[first] * (len(self.chords) > 1)
        columns, entries = evidence.store("columns", self.columns), np.bincount(self.owner, minlength=len(self.node))
        evidence.store("steps", _steps(self.node[first], PASS, counts, columns, width, upper))
        evidence.store("passes", np.column_stack(np.broadcast_arrays(self.target, self.stop, lower, entries)))
        evidence.store("entries", self.entries)
        evidence.store("values", self.values)


Batch = Intervals | Splits | Passes


class Ledger:
    """Variables and targets are numbered as in `Evidence`. Steps are added in the order in which they were taken."""

    def __init__(self, network: Network) -> None:
        self.starts, self.variables = list(layers_of(network).values()), first_atom(network)
        self.bounds = np.full(2 * self.variables, -np.inf)
        """For each target, what holds in the whole region: a lower bound, or the negative of an upper one."""
        self._lemmas = np.full(2 * self.variables, ROOT)
        """The node of the steps that show it. They become steps of the root."""
        self._offered: list[np.ndarray] = []
        self._batches: list[Batch] = []
        self._nodes, self._bytes, self._next_pruning, self._is_full = ROOT + 1, 0, FIRST_PRUNING, False

    def new_nodes(self, count: int) -> np.ndarray:
        self._nodes += count
        return np.arange(self._nodes - count, self._nodes)

    def add(self, batch: Batch) -> None:
        if self._is_full or not len(batch.node):
            return
        self._batches.append(batch)
        self._bytes += _size(batch)
        if self._bytes > self._next_pruning:
            self._prune()

    def offer(self, nodes: np.ndarray, targets: np.ndarray, bounds: np.ndarray) -> None:
        """The steps of each node show a bound in the whole region, from the layers before its target."""
        order = bounds.argsort()
        better = order[bounds[order] > self.bounds[targets[order]]]
        self.bounds[targets[better]], self._lemmas[targets[better]] = bounds[better], nodes[better]
        self._offered.append(nodes)

    def evidence(self, trees: np.ndarray) -> Evidence:
        """From the node that refutes each clause."""
        if self._is_full:
            raise InputError(f"the proof is too large for a certificate: it takes over {MOST_BYTES >> 20} MB")
        evidence, layer_of = Evidence(deflates=True), np.zeros(self._nodes, int)
        evidence.new_nodes(self._nodes - 1)
        layer_of[self._lemmas] = np.tile(np.searchsorted(self.starts, np.arange(self.variables), "right") - 1, 2)
        layer_of[ROOT] = 0
        batches = list(self._reached(np.concatenate([trees, self._lemmas]), True))
        lemmas = list(_rows(batches, layer_of > 0))
        for layer in range(1, len(self.starts) + 1):
            evidence.step(ROOT, INTERVALS, layer)
            for batch in _rows(lemmas, layer_of == layer):
                batch._replace(node=np.full_like(batch.node, ROOT)).write(evidence)
        evidence.step(ROOT, CASES, len(trees), cases=np.column_stack([np.arange(len(trees)), trees]))
        for batch in _rows(batches, layer_of == 0):
            batch.write(evidence)
        return evidence

    def _prune(self) -> None:
        beaten = np.setdiff1d(np.concatenate([self._lemmas, *self._offered]), self._lemmas)
        self._batches, self._offered = list(self._reached(beaten, False)), [self._lemmas.copy()]
        self._bytes = sum(map(_size, self._batches))
        self._next_pruning = max(FIRST_PRUNING, min(2 * self._bytes, self._bytes + MOST_BYTES // 4))
        if self._bytes > MOST_BYTES:
            self._batches, self._is_full = [], True

    def _reached(self, nodes: np.ndarray, is_reached: bool) -> Iterator[Batch]:
        """The steps of these nodes and of their descendants, or else all others."""
        flags = np.zeros(self._nodes, bool)
        flags[nodes] = True
        for batch in self._batches:
            while isinstance(batch, Splits) and (flags[batch.node] > flags[batch.children[:, 0]]).any():
                flags[batch.children] = flags[batch.node, None]
        return _rows(self._batches, flags == is_reached)


def _rows(batches: Iterable[Batch], flags: np.ndarray) -> Iterator[Batch]:
    """The steps of the flagged nodes."""
    for batch in batches:
        if (rows := flags[batch.node]).any():
            yield batch if rows.all() else batch.take(rows)


def _size(batch: Batch) -> int:
    return sum(part.nbytes for part in batch if isinstance(part, np.ndarray))


def _runs(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each run of one node."""
    first = np.flatnonzero(np.diff(nodes, prepend=-1))
    return first, np.diff(first, append=len(nodes))


def _steps(nodes: np.ndarray, *fields: np.ndarray | int) -> np.ndarray:
    return np.column_stack(np.broadcast_arrays(nodes, *fields, *[0] * (5 - len(fields))))
