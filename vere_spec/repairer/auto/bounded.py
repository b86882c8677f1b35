"""The stage whose candidates one pass of CROWN proves, for regions in which a search would take too long."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vere_spec.metrics.variations import Variations
from vere_spec.network.graph import Network
from vere_spec.operators import Affine
from vere_spec.repairer.auto.clamp import clamped
from vere_spec.repairer.auto.cuts import Cuts
from vere_spec.repairer.auto.detector import with_detectors
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import ACCEPTABLE, Candidate, Problem
from vere_spec.repairer.auto.pruning import relu_tail
from vere_spec.repairer.auto.rescaling import can_rescale, rescaled
from vere_spec.repairer.goal import Target
from vere_spec.search import compiled
from vere_spec.search.falsifier import FEW_INPUTS, LARGE, operations

if TYPE_CHECKING:  # it loads torch
    from vere_spec.repairer.auto.enclosure import Enclosure

MANY_INPUTS, MANY_NEURONS = 256, 2048
"""With more inputs, branching is slow even in a small network; and with more neurons, even over few inputs."""
PROVED = 0.8
"""The share of its margin that a bound must have."""
PASSES, MAX_CUTS, SHRINKAGE = 100, 600, 0.03
"""For the output layer: the most rounds of cutting planes, the most planes, and the shrinkage of `Cuts`."""
OVERSHOOT = 0.03
"""Cutting planes approach from the wrong side, so they aim further by this share of what was missing at first."""


def is_beyond_search(problem: Problem) -> bool:
    """Whether the network is so large that a proof should need no branching."""
    body = problem.original
    if not problem.task.options.proof or (operations(body) < LARGE and body.inputs <= MANY_INPUTS):
        return False
    if _splits_inputs(problem):
        return compiled.is_huge(body)
    neurons = sum(node.size for node in body.nodes[1:] if not isinstance(node.operator, Affine))
    return body.inputs > FEW_INPUTS or neurons > MANY_NEURONS


def _splits_inputs(problem: Problem) -> bool:
    regions = (target.region for target in problem.goal.targets if target.violated)
    return problem.original.inputs <= FEW_INPUTS and all(compiled.applies(problem.original, each) for each in regions)


def is_final(best: Candidate) -> bool:
    """Whether it is this stage's and will do. Training on a guess would take long, and be no evidence of less harm."""
    behaviour = best.problem.task.behaviour
    is_tabular = best.body.inputs > FEW_INPUTS and not isinstance(behaviour.domain, Variations)
    enough = ACCEPTABLE * (behaviour.slack if behaviour.domain.is_guess and not is_tabular else 1)
    return isinstance(best.solver, Bounded) and best.cost < enough


@dataclass(frozen=True, eq=False)
class Bounded:
    body: Network | None = None
    """Without one, it starts by running the stage."""

    def solve(self, problem: Problem) -> Candidate:
        """The output layer mends the other targets."""
        if self.body:
            return replace(OutputLayer(self.body).solve(problem), solver=self)
        best = Candidate(problem, problem.original, np.inf, self)
        for found in _candidates(best):
            if (best := min(best, found, key=lambda each: each.cost)).cost <= problem.negligible:
                break
        if is_final(best):
            return best
        return min(OutputLayer(problem.original).solve(problem), best, key=lambda each: each.cost)


def meet_bounds(best: Candidate) -> Iterator[Candidate]:
    """Again, once the proof of a further region has stalled."""
    if best.problem.certified and is_beyond_search(best.problem):
        yield from _candidates(best)


def clamp(best: Candidate) -> Iterator[Candidate]:
    """Where one region holds most of the domain."""
    problem = best.problem
    is_global = len(targets := _targets(problem)) == 1 and targets[0].region.contains(problem.reference.x).mean() > 0.5
    if is_global and (body := clamped(problem, targets[0])):
        yield Bounded(body).solve(problem)


def _targets(problem: Problem) -> list[Target]:
    """The violated and the certified ones; none if the last layer does not give their atoms."""
    targets = [target for target in problem.goal.targets if target.violated or target.region in problem.certified]
    on_outputs = all(target.region.condition.on_inputs is None for target in targets)
    return targets if on_outputs and not problem.reference.activation and can_rescale(problem) else []


def _candidates(best: Candidate) -> Iterator[Candidate]:
    """A clamp; or else detectors, and then the output layer alone."""
    if clamps := list(clamp(best)):
        yield from clamps
    elif (targets := _targets(best.problem)) and not _splits_inputs(best.problem):
        with suppress(TimeoutError):
            yield from _against_bounds(best.problem, targets)


def _against_bounds(problem: Problem, targets: list[Target]) -> Iterator[Candidate]:
    from vere_spec.repairer.auto.enclosure import Enclosure

    body, task = problem.original, problem.task
    chain = [node for node in relu_tail(body) if node in problem.layers]
    task.budget.report("Bounding the regions")
    head = body.head(chain[0] - 1 if len(chain) > 1 else body.nodes[-1].inputs[0])
    fronts = {target: Enclosure.of(task, head, target.region) for target in targets}
    task.budget.report("Fitting weights to the bounds")
    for start in filter(None, (with_detectors(problem, chain, fronts) if len(chain) > 1 else None, body)):
        if finished := _with_output_layer(problem, start, fronts):
            yield Bounded(finished).solve(problem)


def _with_output_layer(problem: Problem, body: Network, fronts: Mapping[Target, Enclosure]) -> Network | None:
    """Solved against the bounds on its inputs, and rescaled for what they still lack."""
    last, cut = len(body.nodes) - 1, body.nodes[-1].inputs[0]
    features = {target: front.extended(body.head(cut)) for target, front in fronts.items()}
    best, found = body, _Bounds.of(body, features)
    nearest, (weight, bias) = found, body.parameters(last)
    if 0 < found.missing.max() < np.inf:
        cuts = Cuts(problem.reference.values(body, cut), body.outputs, SHRINKAGE, moves_mean=True)
        change, beyond = (0 * weight, 0 * bias), OVERSHOOT * found.missing.max()
        for _ in range(PASSES):
            rows, lows, points, needed, _ = (part[found.missing > 0] for part in found)
            gained = (rows * (points @ change[0].T + change[1])).sum(axis=1)
            change = cuts.add(rows, points, needed + beyond - lows + gained)
            changed = body.with_parameters({last: (weight + change[0], bias + change[1])})
            found = _Bounds.of(changed, features)
            if found.missing.max() < nearest.missing.max():
                best, nearest = changed, found
            if not 0 < found.missing.max() < np.inf or len(cuts) > MAX_CUTS or problem.task.budget.spent:
                break
    if 0 < nearest.missing.max() < np.inf:
        nearest = _Bounds.of(best := rescaled(problem, best, nearest.rows, nearest.lows, nearest.needed), features)
    return best if nearest.missing.max() <= 0 else None


class _Bounds(NamedTuple):
    """For each clause of each target, on the atom that is nearest to refuted."""

    rows: np.ndarray  # [clauses, outputs]
    lows: np.ndarray
    points: np.ndarray  # [clauses, features]: where the bounds are attained
    needed: np.ndarray
    """What the bounds must be for the full margin."""
    missing: np.ndarray
    """What they lack of `PROVED` times that margin."""

    @classmethod
    def of(cls, body: Network, features: Mapping[Target, Enclosure]) -> _Bounds:
        (weight, bias), parts = body.parameters(len(body.nodes) - 1), []
        for target, enclosure in features.items():
            rows, offset = target.region.condition.on_outputs, target.region.condition.offset
            lows, points = enclosure.lowest(rows @ weight)
            lows = lows + rows @ bias - np.abs(rows) @ enclosure.rounding_error(body)
            atoms = [clause[(lows + offset)[clause].argmax()] for clause in target.region.condition.clauses]
            whole = rows, lows, points, target.margin - offset, PROVED * target.margin - offset - lows
            parts.append([part[atoms] for part in whole])
        return cls(*map(np.concatenate, zip(*parts, strict=True)))
