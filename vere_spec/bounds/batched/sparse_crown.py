"""alpha- and beta-CROWN for a circuit of ReLUs, by the compiled kernel. Its tables hold the unstable neurons only."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import joined
from vere_spec.bounds.batched.circuit import Meter
from vere_spec.bounds.batched.crown import Relaxed, finite_or_lowest
from vere_spec.bounds.compiled.native import load_search
from vere_spec.bounds.compiled.problem import aligned
from vere_spec.bounds.compiled.searcher import table_of
from vere_spec.bounds.compiled.sparse_state import BLOCK, CERTIFY, FIELDS, NO_NODE, RECORD, Graph, Rows
from vere_spec.bounds.compiled.state import LANES, SINGLE_LANES
from vere_spec.budget import Budget
from vere_spec.operators import Relu

MOST_PRODUCTS = 2**26
"""A convolution's weights are repeated for each position, so a larger circuit is left to torch."""
NEURON_COST, CALL_COST = 25, 2_000_000
"""In the unit of `Circuit.effort`: one step on one neuron, and the work in Python around a call."""
PREPARING, CERTIFYING = 1.5, 2.5
"""In steps: what a row costs before its first step, and in the float64 pass."""
THREAD_COST = 20_000_000
"""The least effort that repays a thread."""

Tables = tuple[Tensor, ...]


def suits_sparse(root: Relaxed) -> bool:
    circuit = root.circuit
    return (
        root.lower.is_cpu
        and all(isinstance(layer, Relu) for layer in circuit.activations.values())
        and sum(layer.products for layer in circuit.linears.values()) <= MOST_PRODUCTS
    )


class Problems(NamedTuple):
    """Bounds to find: on a weighted mean of constraints, on a target, or on a target where those constraints hold."""

    lower: Tensor
    """[domains, unstable]: within the root's bounds. For targets alone, the tables may end in front of their layer."""
    upper: Tensor
    duals: Tensor
    """[domains, unstable]: to start from, as `Triangle` has them."""
    domain: Tensor
    """[rows]"""
    members: Tensor
    """[rows, constraints]: outputs of the circuit that are at most zero. There may be none."""
    weights: Tensor
    """[rows, constraints]: they sum to one."""
    target: Tensor | None = None
    """[rows]: an unstable neuron."""
    scale: Tensor | None = None
    """[rows]: its weight, which is negative to bound its negative. Without constraints it stays as it is."""
    nodes: Tensor | None = None
    """[domains]: their names in the record for a certificate."""


class Found(NamedTuple):
    bound: Tensor
    """[rows]: an estimate, until `certify` confirms it."""
    duals: Tensor
    """[rows, unstable]: the best ones, as `weights` and `scale` are."""
    outer: Tensor
    """[rows, unstable]: their coefficients on the neurons' outputs."""
    choice: Tensor
    """[rows]: the neuron to split, or -1 if none is left."""
    gains: Tensor
    """[rows, 2]: what its lower and its upper half may add to the bound, before pseudo-costs."""
    slack: Tensor
    """[rows]: at most what the relaxations cost the bound."""
    weights: Tensor
    scale: Tensor


class SparseCrown:
    """For the domains within one box. Layers behind all the terms of a call cost nothing."""

    def __init__(self, root: Relaxed, budget: Budget) -> None:
        from vere_spec.bounds.batched.wiring import Wiring

        self._kernel, wiring = load_search(budget, "sparse"), Wiring(root)
        self.unstable = joined(root, lambda part: part.gap).ravel() > 0
        """[neurons]: flags those that the tables have a column for."""
        self.record = root.circuit.recorder.under(root, self.unstable) if root.circuit.recorder else None
        self.leaks = torch.from_numpy(wiring.leaks)
        self._neurons, self._outputs = torch.from_numpy(wiring.neurons), torch.from_numpy(wiring.outputs)
        self._start, place = np.array(wiring.start), np.argsort(wiring.neurons)
        node = wiring.neurons[place]
        first = np.searchsorted(node, self._start)
        self.depths = torch.from_numpy(np.searchsorted(self._start, wiring.neurons, "right"))
        """[unstable]: the layer of each."""
        blocks = [matrix.tobsr((BLOCK, 1)) for matrix in (wiring.matrix, wiring.matrix.T.tocsr())]
        for part in blocks:
            part.sort_indices()
        read, reader = ((part.indptr.astype(np.int64), part.indices.astype(np.int64)) for part in blocks)

        @np.errstate(over="ignore")  # float32 only proposes
        def graph(kind: type[np.floating], lanes: int) -> Graph:
            parts = wiring.leaks[place], wiring.bias, wiring.error, blocks[0].data, blocks[1].data
            with np.errstate(over="ignore"):  # float32 only proposes
                leak, bias, error, forward, backward = (np.ascontiguousarray(part, kind) for part in parts)
            fields = self._start, first, node, place, leak, bias, error, *read, forward, *reader, backward
            return Graph(lanes, len(first) - 1, *fields)

        self._graphs = graph(np.float32, SINGLE_LANES), graph(np.float64, LANES)
        self._workspaces: list[tuple[list[Graph], np.ndarray]] = []
        self._costs = 2 * read[0][self._start // BLOCK] + NEURON_COST * first + self._start
        self.capacity = SINGLE_LANES * int(np.clip(2**22 // self._costs[-1], 1, 4))
        """How many rows to bound at once."""

    def effort(self, neuron: int, steps: float) -> float:
        """Of so many steps on one row, for a target in the layer of `neuron`."""
        return steps * int(self._costs[self.depths[neuron]])

    def optimise(
        self, problems: Problems, steps: int, meter: Meter, pace: float = 1.0, trust: Tensor | None = None
    ) -> Found:
        """`pace` scales the steps. `trust` is [unstable, 2]: the factors on each neuron's `gains` in the choice."""
        return self._run(problems, problems.domain, steps, meter, pace, trust)

    def certify(self, problems: Problems, found: Found, rows: Tensor, meter: Meter) -> Tensor:
        """Sound bounds for some `rows`, from any duals, weights and scales at all that `found` has."""
        chosen = problems._replace(duals=found.duals, domain=problems.domain[rows])
        chosen = chosen._replace(members=problems.members[rows], weights=found.weights[rows].clamp(min=0))
        if problems.target is not None and problems.scale is not None:
            scale = found.scale[rows].copysign(problems.scale[rows])
            chosen = chosen._replace(target=problems.target[rows], scale=scale)
        bound, sound = self.sound_pass(chosen, rows, meter)
        if self.record:
            self.record.compiled(chosen, sound)
        return bound

    def sound_pass(self, problems: Problems, source: Tensor, meter: Meter) -> tuple[Tensor, Found]:
        """A bound for each row, by the duals in its `source` row, and what a record needs. No weight is negative."""
        sound = self._run(problems, source, RECORD if self.record else CERTIFY, meter)
        bound = finite_or_lowest(sound.bound)
        if problems.scale is not None:
            bound = finite_or_lowest(bound / problems.scale.abs()).nextafter(bound.new_tensor(-torch.inf))
        return bound, sound

    def _run(
        self, problems: Problems, source: Tensor, steps: int, meter: Meter, pace: float = 1, trust: Tensor | None = None
    ) -> Found:
        count, neurons = len(source), problems.lower.shape[1]
        target, scale = torch.full((count,), NO_NODE), torch.zeros(count)
        if problems.target is not None and problems.scale is not None:
            target, scale = self._neurons[problems.target], problems.scale
        nodes = torch.column_stack([target, self._outputs[problems.members]])
        weights = torch.column_stack([scale, problems.weights]).float()
        layers = int(np.searchsorted(self._start, nodes.numpy().max(initial=0), "right"))
        if neurons < len(self.depths) and self.depths[neurons] < layers:
            raise ValueError("the tables lack neurons that the bounds pass")
        trust = torch.ones(neurons, 2) if trust is None else trust
        duals, outer = weights.new_zeros(2, 0 if steps == CERTIFY else count, neurons)
        bound, choice = torch.empty(count, dtype=torch.float64), torch.empty_like(target)
        results = bound, duals, outer, choice, weights.new_empty(count, 2), weights.new_empty(count)
        shared = problems.lower.double(), problems.upper.double(), problems.duals.float(), trust.float()
        self._launch(layers, neurons, shared, (problems.domain, source, nodes, weights, *results), steps, pace, meter)
        return Found(*results, weights[:, 1:], weights[:, 0])

    def _launch(
        self, layers: int, width: int, shared: Tables, by_row: Tables, steps: int, pace: float, meter: Meter
    ) -> None:
        """The tables are those of `Rows`. Threads take whole groups of lanes, so no result depends on their number."""
        common, own = ([table.contiguous().numpy() for table in tables] for tables in (shared, by_row))
        (count, terms), cost = own[2].shape, int(self._costs[layers])
        threads = min(torch.get_num_threads(), max(1, cost * count * (abs(steps) + 2) // THREAD_COST))
        share = SINGLE_LANES * max(1, math.ceil(count / SINGLE_LANES / threads))
        starts = range(0, count, share)
        self._workspaces += [self._workspace() for _ in starts[len(self._workspaces) :]]

        def run(thread: int) -> int:
            tables, taken = [table[starts[thread] :][:share] for table in own], np.zeros(1, np.int64)
            scratch = aligned(terms * FIELDS * SINGLE_LANES)
            rows = Rows(len(tables[0]), terms, layers, width, scratch, taken, *common, *tables)
            table = np.append(self._workspaces[thread][1], table_of(rows))
            self._kernel(table.ctypes.data, steps, 0, pace)
            return int(taken[0])

        with ThreadPoolExecutor(threads) as executor:
            taken = sum((executor.map if len(starts) > 1 else map)(run, range(len(starts))))
        meter(int(cost * (taken * SINGLE_LANES + count * (CERTIFYING if steps < 0 else PREPARING))) + CALL_COST)

    def _workspace(self) -> tuple[list[Graph], np.ndarray]:
        """For one thread: the graphs with scratch memory of their own, and their table."""
        graphs = []
        for graph in self._graphs:
            sizes = {"value": len(graph.bias), "neuron": FIELDS * len(graph.node), "typical": graph.layers}
            scratch: dict[str, Any] = {name: aligned(size * graph.lanes) for name, size in sizes.items()}
            graphs.append(graph._replace(**scratch))
        return graphs, table_of((*graphs[0], *graphs[1]))
