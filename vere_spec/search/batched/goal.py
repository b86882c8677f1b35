"""A region's bad case as one circuit, whose outputs are constraints: a clause holds where all of its own are <= 0."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Assembly, Circuit, Step
from vere_spec.bounds.batched.crown import Bounder, Propagated, Relaxed, finite_or_lowest, tighten
from vere_spec.bounds.batched.linear import Matrix, Span
from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Softmax
from vere_spec.search.heads import comparing_logits
from vere_spec.search.proof import Proof, Settings
from vere_spec.spec.region import Region


@dataclass(frozen=True, eq=False)
class Clauses:
    members: Tensor
    """[clauses, most constraints]: indices of the circuit's outputs. A short clause repeats some."""
    best: Tensor
    """[clauses]: the member that is nearest to being refuted."""
    open: Tensor
    """The numbers of the clauses that are still to be refuted."""
    nodes: Tensor
    """[clauses]: for a recorder, the node at which each is refuted, or at which its tree starts."""

    def restarted(self, circuit: Circuit) -> Clauses:
        """With a new tree for each that is open."""
        if not circuit.recorder:
            return self
        return replace(self, nodes=self.nodes.index_copy(0, self.open, circuit.recorder.new_nodes(len(self.open))))

    def proof(self, circuit: Circuit) -> Proof:
        """Once all are refuted."""
        return Proof("proved", evidence=circuit.recorder.evidence(self.nodes) if circuit.recorder else None)

    def screened(self, bounds: Propagated, bounder: Bounder) -> Clauses:
        """Without those that one constraint refutes, by its interval or else by `bounder`. The worst come last."""
        relaxed, span, _ = bounds
        wanted, members = torch.zeros_like(span[0], dtype=torch.bool), self.members[self.open]
        wanted[0, 0, members[~(span[0].ravel()[members] > 0).any(-1)]] = True
        lower = tighten(relaxed, relaxed.circuit.last, span, wanted, bounder)[0].ravel()
        highest, place = finite_or_lowest(lower)[self.members].max(-1, keepdim=True)
        order = self.open[highest[self.open, 0].argsort(descending=True, stable=True)]
        best, nodes, closed = self.members.gather(1, place)[:, 0], self.nodes, order[highest[order, 0] > 0]
        if recorder := relaxed.circuit.recorder:
            by_interval = span[0].ravel()[best[closed]] > 0
            nodes = nodes.index_copy(0, closed, recorder.refute(relaxed, best[closed], by_interval))
        return Clauses(self.members, best, order[highest[order, 0] <= 0], nodes)

    def read_from(self, circuit: Circuit) -> Circuit:
        """With a constant zero for each constraint that no open clause has, so that what only those read is dropped."""
        layer = circuit.linears[circuit.last]
        assert layer.bias is not None
        is_read = torch.zeros_like(layer.bias).index_fill_(0, self.members[self.open].ravel(), 1)
        if is_read.all() or not circuit.has_products:
            return circuit
        weights = tuple(weight * is_read[:, None] for weight in layer.weights)
        return circuit.with_layers({circuit.last: replace(layer, weights=weights, bias=layer.bias * is_read)})


@dataclass(frozen=True, eq=False)
class Goal:
    circuit: Circuit
    box: Span
    clauses: Clauses
    free: Tensor
    """[inputs]: flags those that are not fixed."""
    dtype: torch.dtype
    """The type that the duals are optimised in."""
    faces: Tensor
    """[constraints, inputs + 1]: `faces @ (x, 1) <= 0` in the region, even after the input's cast."""
    assembly: Assembly

    def counted(self, bounds: Relaxed) -> Goal:
        """With only the roundings that each entry can meet, given bounds over the whole box."""
        return replace(self, circuit=self.assembly.counted(bounds.spans, self.circuit.recorder))

    def excludes(self, lower: Tensor, upper: Tensor) -> Tensor:
        """[boxes]: whether one of the region's constraints fails in all of a box."""
        normals, offsets = self.faces[:, :-1], self.faces[:, -1]
        return (torch.minimum(normals * lower, normals * upper).sum(-1) + offsets > 0).any(-1)

    @classmethod
    def of(cls, network: Network, region: Region, settings: Settings, bounder: Bounder) -> Goal:
        rounding, condition = Rounding.of(network, settings.arithmetic), region.condition
        has_softmax = isinstance(network.last, Softmax) and network.last.keeps_order
        body = network.split_activation()[0] if has_softmax else network
        assembly = Assembly(body, rounding, settings.device, links_twins=True)
        blocks, ties = {assembly.output: condition.on_outputs}, np.zeros_like(condition.offset)
        if has_softmax:
            least = cache(lambda: _least_probabilities(network, region, bounder))
            condition, ties = comparing_logits(condition, least, rounding)
            on_probabilities, on_logits = np.split(condition.on_outputs, 2, axis=1)
            blocks = {assembly.output: on_logits}
            if len(named := np.flatnonzero(on_probabilities.any(axis=0))):
                blocks[Softmax().assemble(assembly, assembly.output, classes=named)] = on_probabilities[:, named]

        atoms, limits = len(condition.offset), len(region.limits)
        blocks = {i: np.pad(block, [(0, limits), (0, 0)]) for i, block in blocks.items()}
        error = np.pad(ties, (0, limits))
        if condition.on_inputs is not None or limits:
            on_inputs = np.zeros((atoms, network.inputs)) if condition.on_inputs is None else condition.on_inputs
            blocks[0] = np.concatenate([on_inputs, region.normals])
            error += rounding.input_slack(blocks[0], region.lower, region.upper)
        bias = assembly.tensor(np.concatenate([condition.offset, -region.limits]))
        layer = Matrix(weights=tuple(map(assembly.tensor, blocks.values())), bias=bias)
        assembly.add(Step(layer, tuple(blocks), atoms + limits, settles=True, error=assembly.tensor(error)))

        longest = max(map(len, condition.clauses))
        members = [np.append(np.resize(clause, longest), atoms + np.arange(limits)) for clause in condition.clauses]
        lower, upper = assembly.box(*rounding.box(region.lower, region.upper))
        table = assembly.tensor(np.array(members)).long()
        clauses = Clauses(table, table[:, 0], torch.arange(len(table), device=table.device), 0 * table[:, 0])
        dtype = torch.float64 if network.working_type == np.float64 else torch.float32
        free = assembly.tensor(region.lower < region.upper) > 0
        faces = assembly.tensor(np.column_stack([region.normals, -region.limits - error[atoms:]]))
        circuit = assembly.circuit()
        if settings.certify:
            from vere_spec.bounds.batched.record import Recorder

            circuit = replace(circuit, recorder=Recorder.of(network, circuit, (lower, upper)))
        return cls(circuit, (lower, upper), clauses, free, dtype, faces, assembly)


def _least_probabilities(network: Network, region: Region, bounder: Bounder) -> np.ndarray:
    """[outputs]: lower bounds on the exact Softmax of the computed logits. Halving covers our own rounding."""
    logits = network.split_activation()[0]
    lower, upper = output_bounds(logits, region.lower, region.upper, "float", bounder)
    return np.exp(lower - np.logaddexp.reduce(upper)) / 2
