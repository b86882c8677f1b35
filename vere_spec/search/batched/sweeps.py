"""A sweep tightens the hidden bounds layer by layer, and spends its work where the open clauses gain most by it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from vere_spec.bounds.batched.alpha_beta import Duals, joined, optimise
from vere_spec.bounds.batched.crown import Objective, Relaxed, propagate
from vere_spec.bounds.batched.sensitivity import split_gains, worths
from vere_spec.bounds.batched.sparse_crown import SparseCrown
from vere_spec.bounds.batched.tightening import Tightener
from vere_spec.search.batched.goal import Clauses, Goal
from vere_spec.search.batched.meter import MULTIPLICATIONS_PER_SECOND, Meter

WATCHED, STEPS = 16, 8
"""How many of the worst clauses steer a sweep, and the steps of Adam on their bounds."""
EVENNESS = 0.8
"""A tree's leaves grow with this power of its bound's worth, which is only an estimate."""
BETWEEN_PLANS = 10
"""A plan is followed for at least this many times the work that it took to make."""


class Outlook(NamedTuple):
    """Estimates for the worst open clauses, without any split."""

    bound: float
    """Of the very worst."""
    split: float
    """What a search gains on that bound whenever it doubles."""
    outputs: Tensor
    """[clauses, constraints]: the multipliers of each clause, scaled by how far it falls short."""

    @classmethod
    def of(cls, goal: Goal, root: Relaxed, clauses: Clauses, meter: Meter) -> Outlook:
        rough, watched = root.searching(goal.dtype), clauses.open[-WATCHED:]
        zeros = rough.lower.new_zeros(len(watched), root.circuit.steps[-1].size)
        weights, allowed = (zeros.scatter(1, part[watched], 1) for part in (clauses.best[:, None], clauses.members))
        start = Duals(joined(rough, lambda part: part.start), weights[None])
        found = optimise(rough, Objective({}), start, STEPS, meter, allowed[None])
        assert found.best.weights is not None
        bound, worst = found.bound[0].min(0)
        split = float(split_gains(rough, found.trace)[worst])
        scales = (found.bound[0] / bound).clamp(min=0).square().nan_to_num(1, 1) if bound < 0 else 1 + zeros[:, 0]
        return cls(float(bound), split, found.best.weights[0] * scales[:, None])


def sweep(goal: Goal, root: Relaxed, outputs: Tensor, work: float, kernel: SparseCrown | None, meter: Meter) -> Relaxed:
    """With tighter bounds, for about `work`. It plans again as it goes, since each layer changes the later ones."""
    end, done = meter.work + work, min(root.relaxations)
    while ahead := [i for i in root.relaxations if i > done]:
        before, efforts = meter.work, {}
        shares = _shares(worths(root, outputs, ahead[0], goal.dtype, meter))
        left, least = max(end - meter.work, work / len(root.relaxations)), BETWEEN_PLANS * (meter.work - before)
        for done, share in shares.items():
            efforts[done] = share * left * MULTIPLICATIONS_PER_SECOND
            if (least := least - left * float(share.sum())) < 0:
                break
        if not efforts:
            break
        tightener = Tightener(efforts, goal.dtype, meter, kernel)
        root = propagate(root.circuit, root.spans, meter.crown, ahead[0], refiner=tightener).relaxed
    return root


def _shares(worth: dict[int, Tensor]) -> dict[int, Tensor]:
    """Of the work. A tree gains about as much with each doubling, so its best size goes with its bound's worth."""
    total = sum(part.sum() for part in worth.values())
    evened = {i: part**EVENNESS for i, part in worth.items()}
    return {i: part / part.sum() * worth[i].sum() / total for i, part in evened.items()}
