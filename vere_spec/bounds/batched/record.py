"""A circuit's intervals, passes and splits, as steps of a certificate on the model's own neurons.

A pass through a condensed circuit is one through the model, in which each folded neuron is stable. The model's rounding
errors are then charged one by one, which costs no more than the folded ones did.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vere_spec.audit.certificate import NO_TARGET
from vere_spec.bounds.batched.alpha_beta import Duals, certify, coefficients, joined
from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.crown import Objective, Relaxed, Trace
from vere_spec.bounds.batched.ledger import Intervals, Ledger, Passes, Splits
from vere_spec.bounds.batched.linear import Span
from vere_spec.bounds.compiled.sparse_state import GRID
from vere_spec.network.graph import Network

if TYPE_CHECKING:
    from vere_spec.bounds.batched.sparse_crown import Found, Problems
    from vere_spec.bounds.evidence import Evidence


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _signed(span: Span) -> np.ndarray:
    """[boxes, 2 * neurons]: the lower bounds, and then the negatives of the upper ones."""
    return _array(torch.cat([span[0], -span[1]], -1)[:, 0])


@dataclass(frozen=True, eq=False)
class Recorder:
    """For one circuit of ReLUs. A *node* names a subproblem, and collects the steps that are taken on it."""

    ledger: Ledger
    variables: dict[int, np.ndarray]
    """For the input and each activation, the model's variables that its entries stand for."""
    device: torch.device
    is_condensed: bool = False

    @classmethod
    def of(cls, network: Network, circuit: Circuit, box: Span) -> Recorder:
        ledger = Ledger(network)
        starts = zip((0, *circuit.activations), ledger.starts, strict=True)
        recorder = cls(ledger, {i: start + np.arange(circuit.neurons(i)) for i, start in starts}, box[0].device)
        ledger.bounds[recorder.targets(0)] = _signed(box)[0]
        return recorder

    def condensed(self, origins: Mapping[int, tuple[int, Tensor]]) -> Recorder:
        variables = {i: self.variables[step][_array(index)] for i, (step, index) in origins.items()}
        return Recorder(self.ledger, variables, self.device, True)

    def new_nodes(self, count: int) -> Tensor:
        return torch.from_numpy(self.ledger.new_nodes(count)).to(self.device)

    def evidence(self, trees: Tensor) -> Evidence:
        """From the node that refutes each clause."""
        return self.ledger.evidence(_array(trees))

    def follow_region(self, relaxed: Relaxed, known: Mapping[int, Span]) -> None:
        """What `propagate` has made of `known`, if that is known of the whole region."""
        ledger = self.ledger
        if len(relaxed.lower) > 1 or any((_signed(known[i]) > ledger.bounds[self.targets(i)]).any() for i in known):
            return
        for i in relaxed.relaxations:
            for is_crown, span in enumerate((relaxed.intervals[i], relaxed.spans[i])):
                bounds, targets = _signed(span)[0], self.targets(i)
                better = bounds > ledger.bounds[targets]
                nodes = ledger.new_nodes(int(better.sum()))
                ledger.offer(nodes, targets[better], bounds[better])
                if is_crown or self.is_condensed:
                    ledger.add(self._plain(relaxed, i, bool(is_crown), nodes, targets[better], np.zeros_like(nodes)))

    def follow(self, relaxed: Relaxed, known: Mapping[int, Span], nodes: Tensor) -> None:
        """What `propagate` has made of `known` in the box of each node, with no bounder or with plain CROWN."""
        names = _array(nodes)
        for layer, i in enumerate([*relaxed.relaxations, relaxed.circuit.last], 1):
            if not self.is_condensed:
                self.ledger.add(Intervals(names, layer))
            if i in relaxed.relaxations:
                bounds = [_signed(span) for span in (known[i], relaxed.intervals[i], relaxed.spans[i])]
                for is_crown in (False, True) if self.is_condensed else (True,):
                    box, place = np.nonzero(bounds[is_crown + 1] > bounds[is_crown])
                    self.ledger.add(self._plain(relaxed, i, is_crown, names[box], self.targets(i)[place], box))

    def refute(self, relaxed: Relaxed, atoms: Tensor, by_interval: Tensor) -> Tensor:
        """For each of these constraints a node, which its interval or else plain CROWN shows to be empty."""
        nodes = self.ledger.new_nodes(len(atoms))
        for is_crown in (False, True):
            chosen = np.flatnonzero(_array(by_interval) != is_crown)
            rows, entries = np.arange(len(chosen)), self.ledger.variables + _array(atoms)[chosen]
            passes = self._plain(relaxed, relaxed.circuit.last, is_crown, nodes[chosen], 0 * rows + NO_TARGET, 0 * rows)
            self.ledger.add(passes._replace(owner=rows, entries=entries, values=np.tile([0.0, 1.0], (len(rows), 1))))
        return torch.from_numpy(nodes).to(self.device)

    def under(self, root: Relaxed, kept: Tensor | None = None) -> SearchRecorder:
        return SearchRecorder(self, root, slice(None) if kept is None else _array(kept))

    def targets(self, step: int) -> np.ndarray:
        """The lower bounds of the input or of an activation's neurons, and then the upper ones."""
        return np.concatenate([self.variables[step], self.ledger.variables + self.variables[step]])

    def _plain(
        self, relaxed: Relaxed, step: int, is_crown: bool, node: np.ndarray, target: np.ndarray, box: np.ndarray
    ) -> Passes:
        """Passes from `step` by plain CROWN, or to the nearest intervals, with one row for each `node`."""
        earlier = {i: part for i, part in relaxed.relaxations.items() if i < step and (is_crown or self.is_condensed)}
        columns = np.concatenate([np.zeros(0, int), *(self.variables[i] for i in earlier)])
        if not (is_crown and earlier):
            level = np.zeros((len(relaxed.lower), len(columns)), np.uint8)
            stop = 0 if is_crown or self.is_condensed else len(self.variables)
            return Passes(node, target, box, columns, level, np.zeros((1, len(columns))), stop=stop)
        lines = [torch.stack([part.slope, part.start]) for part in earlier.values()]
        chords, duals = _array(torch.cat(lines, -1))[:, :, 0]
        listed = np.flatnonzero(((chords > 0) | (duals > 0)).any(0) & ((chords < 1) | (duals < 0)).any(0))
        return Passes(node, target, box, columns[listed], _coarse((chords + duals)[:, listed]), chords[:, listed])


def _coarse(slopes: np.ndarray) -> np.ndarray:
    return np.rint(GRID * slopes.clip(0, 1)).astype(np.uint8)


class SearchRecorder:
    """For subproblems within the bounds of `root`. Their tables have its neurons end to end, or those `kept`."""

    def __init__(self, recorder: Recorder, root: Relaxed, kept: np.ndarray | slice) -> None:
        self._ledger, self._device = recorder.ledger, recorder.device
        fields = (lambda p: p.lower, lambda p: p.upper, lambda p: p.slope, lambda p: p.gap)
        lower, upper, chords, gap = (_array(joined(root, field)).ravel() for field in fields)
        neurons = np.concatenate([np.zeros(0, int), *(recorder.variables[i] for i in root.relaxations)])[kept]
        self._variables = np.concatenate([neurons, recorder.variables[0]])
        self._lower, self._upper, self._chords, self._unstable = lower[kept], upper[kept], chords[kept], gap[kept] > 0

    def split(self, nodes: Tensor, neurons: Tensor, cuts: Tensor) -> Tensor:
        """[nodes, 2]: the children below and above each cut. Negative neurons are inputs."""
        children = self._ledger.new_nodes(2 * len(nodes)).reshape(-1, 2)
        self._ledger.add(Splits(_array(nodes).copy(), self._variables[_array(neurons)], _array(cuts).copy(), children))
        return torch.tensor(children, device=self._device)

    def trees(self, parents: Tensor, neurons: Tensor, leaves: Tensor) -> Tensor:
        """Nodes for the rows of a table of trees, which are split at `neurons` as far as `leaves`.

        A root is its own parent. The two children of a row are neighbours, and the one below zero comes first.
        """
        nodes, parent = self._ledger.new_nodes(len(parents)), _array(parents)
        is_used, level = np.zeros(len(nodes), bool), _array(leaves)
        while len(level := level[~is_used[level]]):
            is_used[level], level = True, parent[level]
        children = np.flatnonzero(is_used & (parent != np.arange(len(nodes)))).reshape(-1, 2)
        inner = parent[children[:, 0]]
        self._ledger.add(Splits(nodes[inner], self._variables[_array(neurons)[inner]], 0.0 * inner, nodes[children]))
        return torch.from_numpy(nodes).to(self._device)

    def offer(self, nodes: Tensor, targets: np.ndarray, bounds: Tensor) -> None:
        """As `Ledger.offer`."""
        self._ledger.offer(_array(nodes), targets, _array(bounds))

    def certify(
        self, exact: Relaxed, objective: Objective, duals: Duals, nodes: Tensor, targets: np.ndarray | None = None
    ) -> Trace:
        """As `certify`, with slopes on the grid. Without targets, only a positive bound is recorded."""
        chords, unstable = joined(exact, lambda part: part.slope), joined(exact, lambda part: part.gap) > 0
        snapped = (GRID * (chords + duals.neurons)).round().clamp(0, GRID) / GRID - chords
        duals = duals._replace(neurons=torch.where(unstable, snapped, duals.neurons.clamp(min=0)))
        trace = certify(exact, objective, duals)
        outer = torch.cat([chords[..., :0].expand(len(nodes), -1, -1), *coefficients(exact, trace).values()], -1)
        tables = joined(exact, lambda part: part.lower), joined(exact, lambda part: part.upper), duals.neurons, outer
        rows = (trace.bound[:, 0] > (0 if targets is None else -torch.inf)).nonzero()[:, 0]
        weights = chords.new_zeros(len(nodes), 0) if duals.weights is None else duals.weights[:, 0]
        self._passes(
            nodes[rows],
            None if targets is None else targets[_array(rows)],
            [table.expand_as(outer)[rows, 0] for table in tables],
            torch.arange(weights.shape[1]).expand(len(rows), -1),
            weights[rows],
            chords.new_ones(len(rows)),
        )
        return trace

    def compiled(self, problems: Problems, sound: Found, names: np.ndarray | None = None) -> None:
        """The kernel's sound passes. Without targets, only a positive bound is recorded.

        `names` has each row's target, where the tables end in front of it.
        """
        assert problems.nodes is not None
        is_useful = sound.bound > (0 if problems.target is None else -torch.inf)
        if problems.scale is not None:
            is_useful &= problems.scale != 0
        rows = is_useful.nonzero()[:, 0]
        rows = rows[problems.domain[rows].argsort(stable=True)]
        domains, targets, scales = problems.domain[rows], None, torch.ones(len(rows), dtype=torch.float64)
        if problems.target is not None and problems.scale is not None:
            scales, places = problems.scale[rows], _array(problems.target[rows])
            side = self._ledger.variables * _array(scales < 0)
            targets = self._variables[places] + side if names is None else names[_array(rows)]
        tables = [problems.lower[domains], problems.upper[domains], sound.duals[rows], sound.outer[rows]]
        self._passes(problems.nodes[domains], targets, tables, problems.members[rows], sound.weights[rows], scales)

    def _passes(
        self,
        nodes: Tensor,
        targets: np.ndarray | None,
        tables: list[Tensor],
        atoms: Tensor,
        weights: Tensor,
        scales: Tensor,
    ) -> None:
        """Passes whose lower slopes were on the grid. `atoms` and their `weights` are [rows, constraints].

        The `tables` are [rows, neurons] each: lower and upper bounds, duals as `Triangle` has them, and the
        coefficients on the neurons' outputs.
        """
        if not len(nodes):
            return
        lower, upper, duals, outer = map(_array, tables)
        slopes = _coarse(duals + self._chords.astype(duals.dtype))
        row, neuron, on_neurons = self._entries(lower, upper, duals, outer, slopes)
        owner, place = np.nonzero(_array(weights) > 0)
        owners = np.concatenate([row, owner], dtype=np.int32)
        named = self._variables[neuron], self._ledger.variables + _array(atoms)[owner, place]
        values = np.concatenate([on_neurons, np.column_stack([0 * owner, _array(weights)[owner, place]])])
        values[:, 1] /= np.abs(_array(scales))[owners]
        order, listed = owners.argsort(kind="stable"), np.flatnonzero(self._unstable & outer.any(0))
        slopes *= outer > 0  # the others are not used, and zeros compress well
        rows = _array(nodes).copy(), np.full(len(nodes), NO_TARGET) if targets is None else targets
        lines = np.arange(len(nodes)), self._variables[listed], slopes.take(listed, 1), self._chords[None, listed]
        entries = owners[order], np.concatenate(named, dtype=np.int32)[order], values[order]
        self._ledger.add(Passes(*rows, *lines, *entries))

    def _entries(
        self, lower: np.ndarray, upper: np.ndarray, duals: np.ndarray, outer: np.ndarray, slopes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, neuron, slope and multiplier wherever a pass used a multiplier, or a chord that is not the root's.

        The lower `slopes` of the neurons that have such a chord are corrected in place.
        """
        differs = (lower != self._lower) | (upper != self._upper) | (~self._unstable & (duals != 0))
        at = np.flatnonzero(differs)
        positive, negative = upper.take(at).clip(min=0), lower.take(at).clip(max=0)
        dual, sign, unstable = duals.take(at), outer.take(at), (positive > 0) & (negative < 0)
        chord = positive / np.where(positive > 0, positive - negative, 1)
        slopes.put(at, own := _coarse(chord + unstable * dual))
        multiplier = np.where(unstable, 0, np.where(positive > 0, -dual, dual))
        needed = np.flatnonzero((multiplier != 0) | (sign < 0))
        row, neuron = np.divmod(at[needed], lower.shape[1])
        return row, neuron, np.column_stack([np.where(sign > 0, own / GRID, chord)[needed], multiplier[needed]])
