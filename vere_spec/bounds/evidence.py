"""The record of one region's proof: the tables of a certificate, which all searches fill.

It counts in the prover's own terms. The variables are the network's inputs, the entries of each Relu node in the
nodes' order, and the outputs. The atoms of `Region.bad_case_on_box` follow them. Node 0 is the root.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.operators import Relu

Tables = Mapping[str, np.ndarray]
"""By their names in the certificate's format. One that is absent is empty."""

_WITH_NODES = {"steps": slice(0, 1), "splits": slice(1, 3), "cases": slice(1, 2)}
_WITH_OFFSETS = (*_WITH_NODES, "passes")


def layers_of(network: Network) -> dict[int, int]:
    """For the input and each Relu node, in the order of the certificate's layers: its first variable."""
    nodes = [i for i, node in enumerate(network.nodes) if not i or isinstance(node.operator, Relu)]
    return dict(zip(nodes, np.cumsum([0, *(network.nodes[i].size for i in nodes)]).tolist(), strict=False))


def first_atom(network: Network) -> int:
    """Also the number of variables."""
    return sum(network.nodes[i].size for i in layers_of(network)) + network.outputs


class Evidence:
    def __init__(self, deflates: bool = False) -> None:
        self.deflates = deflates
        """Whether its tables were made slowly enough to repay compressing them."""
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._rows: Counter[str] = Counter()
        self._nodes = 1

    def new_nodes(self, count: int) -> int:
        """The first of so many."""
        self._nodes += count
        return self._nodes - count

    def store(self, name: str, rows: np.ndarray) -> int:
        """Append to one table. Returns the offset that stands for the first of these rows."""
        first = self._rows[name]
        if len(rows):
            self._parts[name].append(rows)
            self._rows[name] += len(rows)
        return ~first if name == "coarse" else first

    def step(
        self, node: int, kind: int, count: int, shared: tuple[int, int, int] = (0, 0, 0), **rows: np.ndarray
    ) -> None:
        """Append one step, with its `rows` of other tables. `shared` has its first column, width and upper slopes."""
        for name, part in {"steps": np.array([[node, kind, count, *shared]]), **rows}.items():
            self.store(name, part)

    def add(self, fragment: Tables, nodes: np.ndarray) -> None:
        """Append tables that count their nodes and offsets from zero. Their node `k` is `nodes[k]` here."""
        moved = {name: rows.astype(np.int32) if name in _WITH_OFFSETS else rows for name, rows in fragment.items()}
        for name, columns in _WITH_NODES.items():
            if name in moved:
                moved[name][:, columns] = nodes[moved[name][:, columns]]
        for name, column in (("steps", 5), ("passes", 2)):
            if name in moved:
                offsets = moved[name][:, column]
                offsets += np.where(offsets < 0, -self._rows["coarse"], self._rows["slopes"])
        if "steps" in moved:
            moved["steps"][:, 3] += self._rows["columns"]
        for name, rows in moved.items():
            self.store(name, rows)

    def tables(self) -> dict[str, np.ndarray]:
        """New arrays, which the caller may change."""
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}
