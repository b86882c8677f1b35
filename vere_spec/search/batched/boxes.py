"""Splitting few inputs on any graph, in large batches. A subproblem is only a box and a clause.

One forward pass of affine forms bounds the neurons, and one backward pass each of the clause's constraints, and then
their best combination. Every such plane clips the box to the side on which the clause can hold.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.clipping import Cuts, clause_cuts
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Propagated, Relaxed, finite_or_lowest, propagate, propagate_forward
from vere_spec.bounds.batched.extremes import Extremes, find_extremes
from vere_spec.bounds.batched.forms import Forms, Plan, plan_factors
from vere_spec.bounds.batched.linear import Span
from vere_spec.network.graph import Network
from vere_spec.search.batched.goal import Goal
from vere_spec.search.batched.input_splitting import NARROWEST
from vere_spec.search.batched.meter import Meter
from vere_spec.search.batched.splitting import ATTACKED
from vere_spec.search.batched.strategy import GAIN, torch_task
from vere_spec.search.branch_and_bound import BranchAndBound, Round
from vere_spec.search.proof import Obligation, Proof
from vere_spec.search.scheduler import Task

ENTRIES, MOST_BOXES = 2**22, 2048
"""The numbers in the forms of one batch, and its most boxes."""
MOST_OPEN = 2**23
"""The free inputs of all open boxes together. Only a search that gets nowhere goes so deep."""
PASSES = 12
"""The entrywise work on a box beside its forms, in backward passes."""
CROWDING = 4
"""A margin under this many times the rounding error may be an obstacle."""


class _Boxes(NamedTuple):
    lower: Tensor  # [boxes, 1, free inputs]
    upper: Tensor
    clause: Tensor  # [boxes]

    def take(self, index: Tensor | slice) -> _Boxes:
        return _Boxes(*(part[index] for part in self))

    def followed_by(self, other: _Boxes) -> _Boxes:
        return _Boxes(*map(torch.cat, zip(self, other, strict=True)))

    def halves(self, index: Tensor) -> _Boxes:
        """Each box's two halves across its input `index` [boxes, 1, 1], side by side."""
        cut = ((self.lower + self.upper) / 2).gather(2, index)
        lower = torch.stack([self.lower, self.lower.scatter(2, index, cut)], 1).flatten(0, 1)
        upper = torch.stack([self.upper.scatter(2, index, cut), self.upper], 1).flatten(0, 1)
        return _Boxes(lower, upper, self.clause.repeat_interleave(2))


@dataclass(frozen=True, eq=False)
class View:
    """A circuit, with what is known of it throughout the region."""

    circuit: Circuit
    spans: dict[int, Span]
    free: Tensor
    """The places of the free inputs among its own."""
    plans: dict[int, Plan]
    extremes: dict[int, Extremes]

    @classmethod
    def of(cls, circuit: Circuit, spans: dict[int, Span], free: Tensor) -> View:
        return cls(circuit, spans, free, plan_factors(circuit), find_extremes(circuit))

    def inputs(self, free: Tensor, end: int = 0) -> Tensor:
        """[boxes, 1, inputs], where the fixed ones are at this end of their interval."""
        return self.spans[0][end].repeat(len(free), 1, 1).index_copy_(2, self.free, free)

    def bounds(self, lower: Tensor, upper: Tensor, meter: Meter) -> tuple[Propagated, Forms]:
        box = self.inputs(lower), self.inputs(upper, 1)
        forms = Forms(self.circuit, box, self.free, self.plans)

        def narrow(relaxed: Relaxed, step: int, spans: list[Span], span: Span) -> Span:
            span = forms.narrowed(relaxed, step, spans, span)
            return self.extremes[step].narrowed(relaxed, step, spans, span) if step in self.extremes else span

        found = propagate_forward(self.circuit, self.spans | {0: box}, narrow)
        meter(forms.effort + PASSES * self.circuit.effort(self.circuit.last, len(lower)))
        return found, forms

    def condensed(self, flags: Tensor, meter: Meter) -> View:
        """For a region that is in range, and whose free inputs are flagged. Itself, if that is no cheaper."""
        root = propagate(self.circuit, self.spans, None).relaxed
        small = condense(root, flags, GAIN, meter).relaxed
        return (
            self if small is root else View.of(small.circuit, small.spans, torch.arange(len(self.free)).to(self.free))
        )


class BoxSplitting(BranchAndBound):
    """It leaves every obstacle to the searches that split neurons."""

    def __init__(self, goal: Goal, obligation: Obligation) -> None:
        super().__init__(obligation)
        self.obstacle_is_final, self._members = False, goal.clauses.members
        flags = goal.free | ~goal.free.any()  # a single point is a box too
        free, meter, clauses = flags.nonzero()[:, 0], self._meter, goal.clauses
        self._view = self._source = View.of(goal.circuit, {0: goal.box}, free)
        lower, upper = (end[..., free] for end in goal.box)
        self._widths = (upper - lower).clamp(min=1e-300)
        bounds, _ = self._source.bounds(lower, upper, meter)
        if bounds.in_range.all() and len((clauses := clauses.screened(bounds, meter.crown)).open):
            circuit = goal.counted(bounds.relaxed).circuit if goal.circuit.rounding.unit else goal.circuit
            self._view = self._source = replace(self._source, circuit=circuit, spans=bounds.relaxed.spans)
            if not self._source.extremes:
                self._view = self._source.condensed(flags, meter)
        self._open = _Boxes(lower.repeat(count := len(clauses.open), 1, 1), upper.repeat(count, 1, 1), clauses.open)
        obligation.branches += 1

    def __len__(self) -> int:
        return len(self._open.clause)

    @property
    def _meter(self) -> Meter:
        """Not stored, since a reference cycle would keep a finished search's tensors alive."""
        return Meter(self._charge)

    @property
    def share(self) -> float:
        volumes = ((self._open.upper - self._open.lower) / self._widths).nan_to_num(1).prod(-1)
        return 0.0 if self.obstacle else 1 - float(volumes.sum()) / len(self._members)

    def _batch(self) -> int:
        factors, entries, plans = len(self._view.free) + self._members.shape[1] + PASSES, 0, self._view.plans
        for i, step in enumerate(self._view.circuit.steps):
            entries, factors = entries + factors * step.size, factors + (plans[i].most // 2 if i in plans else 0)
        return min(MOST_BOXES, max(2, ENTRIES // entries))

    def _bound_and_branch(self) -> Round:
        batch, region = self._batch(), self.obligation.region
        taken, self._open = self._open.take(slice(-batch, None)), self._open.take(slice(-batch))
        boxes, cut = self._bound(taken)
        if not len(boxes.clause):
            return Round(len(taken.clause), np.zeros((0, len(region.lower))), False)
        points, margins = self._worst_points(boxes, cut.slopes)
        order = margins.nan_to_num(-math.inf).argsort(descending=True, stable=True)
        worst, widths = order[-1:], (boxes.upper - boxes.lower) / self._widths
        scores = torch.where((cut.scores > 0).any(-1, keepdim=True), cut.scores, widths).nan_to_num(0)
        narrowest = widths.gather(2, scores.argmax(-1, keepdim=True)).min()
        is_stuck = not narrowest > NARROWEST or self._open.lower.numel() > MOST_OPEN
        is_close = is_stuck or not margins[worst] > CROWDING * cut.slack[worst]
        if is_close and self._view is not self._source:
            self._view = self._source  # a condensed circuit keeps the rounding errors of the whole region
        elif is_stuck or (is_close and self._stays_open(points[worst], boxes.clause[worst])):
            self._give_up("overflow" if cut.slack.isinf().any() else "undecided" if is_stuck else "rounding", True)
        self._branch(boxes.take(order), scores[order], batch)
        x = self._source.inputs(points[order[-ATTACKED:].flip(0)])[:, 0].numpy(force=True)
        return Round(len(taken.clause), np.nan_to_num(x).clip(region.lower, region.upper), is_close)

    def _bound(self, boxes: _Boxes) -> tuple[_Boxes, Cuts]:
        """What is left of the boxes, and for each the one cut that came nearest to closing it."""
        circuit, members = self._view.circuit, self._members[boxes.clause]
        (relaxed, outputs, in_range), forms = self._view.bounds(boxes.lower, boxes.upper, self._meter)
        self._meter(PASSES // 2 * circuit.effort(circuit.last, members.numel()))
        cuts = clause_cuts(relaxed, forms, members).only_where(in_range)
        left = _Boxes(*cuts.clipped(boxes.lower, boxes.upper, circuit.rounding.own), boxes.clause)
        closed = (cuts.bound > 0).any(1) | (left.lower > left.upper).any(-1)[:, 0]
        closed |= in_range & (finite_or_lowest(outputs[0][:, 0].gather(1, members)) > 0).any(1)
        index = (~closed).nonzero()
        nearest = (cuts.bound / (cuts.scores.sum(-1) + 1e-150)).nan_to_num(-math.inf).argmax(1)
        cuts = cuts._replace(scores=cuts.scores * ((left.upper - left.lower) / (boxes.upper - boxes.lower + 1e-300)))
        return left.take(index[:, 0]), Cuts(*(part[index, nearest[index]] for part in cuts))

    def _worst_points(self, boxes: _Boxes, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Of each box's centre and the corner at which its plane is least, the one with the lower margin, and that."""
        points = torch.cat([(boxes.lower + boxes.upper) / 2, torch.where(slopes > 0, boxes.lower, boxes.upper)], 1)
        values = self._view.circuit(self._view.inputs(points.flatten(0, 1)[:, None])).view(len(points), 2, -1)
        margins, place = values.gather(2, self._members[boxes.clause, None].expand(-1, 2, -1)).amax(-1).min(1)
        return points.take_along_dim(place[:, None, None], 1), margins

    def _stays_open(self, point: Tensor, clause: Tensor) -> bool:
        return len(self._bound(_Boxes(point, point, clause))[0].clause) > 0

    def _branch(self, boxes: _Boxes, scores: Tensor, batch: int) -> None:
        """Halve each box, and again while the next batch would be mostly fixed costs."""
        circuit = self._view.circuit
        few = min(batch, circuit.effort(circuit.last, 0) // circuit.costs[-1] // 4)
        while True:
            index = scores.argmax(-1, keepdim=True)
            boxes = boxes.halves(index)
            scores = scores.scatter(2, index, scores.gather(2, index) / 3).repeat_interleave(2, 0)
            if len(self) + 2 * len(scores) > few:
                break
        self._open = self._open.followed_by(boxes)


def boxes_task(network: Network, obligation: Obligation) -> Task[Proof]:
    def prove() -> Proof:
        return BoxSplitting(Goal.of(network, obligation.region, obligation.settings, Meter().crown), obligation).run()

    return torch_task(prove, obligation.budget)
