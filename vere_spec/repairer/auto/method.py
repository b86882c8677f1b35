"""The default method: solve for the output layer, and run further stages while that changes too much behaviour."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from vere_spec import watchdog
from vere_spec.errors import InputError
from vere_spec.repairer.auto.bounded import Bounded, clamp, is_beyond_search, is_final, meet_bounds
from vere_spec.repairer.auto.dominance import MAX_COST, cheap_dominances
from vere_spec.repairer.auto.local import correct_locally
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import ACCEPTABLE, Candidate, Problem, Solver, Stage
from vere_spec.repairer.auto.reference import draw_reference
from vere_spec.repairer.auto.rescaling import rescale
from vere_spec.repairer.auto.training import fine_tune
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.task import Proposal, Task
from vere_spec.search.falsifier import FEW_INPUTS, LARGE, operations
from vere_spec.spec.region import Region

STAGES: tuple[Stage, ...] = meet_bounds, correct_locally, clamp, fine_tune
NEGLIGIBLE = 0.1
"""Up to this cost, the output layer alone will do. In a large network, a deviation counts by its square."""
GROWTH = 1.2
"""The stages run again once new weak points have raised the cost of their result by this factor."""
WIDENING = 3
"""The factor on a margin whose proof keeps stalling."""
FIRST_SHARE, SHARE_GROWTH = 1 / 64, 3
"""The share of the bound in a margin once a proof has stalled, and its factor for each further stall."""
NARROW_MARGINS = 1 / 32
"""A two-sided property may leave room for a repair, but only for this share of the margins."""


class Auto:
    """Between rounds it keeps the best candidate's problem and solver, and refits that to the new goal first."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._solver: Solver = Bounded() if is_beyond_search(problem) else OutputLayer(problem.original)
        self._tolerated = self._problem.negligible
        self._stalls: Counter[Region] = Counter()
        self._is_patient = False
        self._certified: Candidate | None = None
        """The last that was made for bounds alone to prove."""

    def propose(self, goal: Goal) -> Proposal | None:
        started, best = watchdog.now(), self._solver.solve(replace(self._problem, goal=goal))
        for owner, target in enumerate(goal.targets):
            if len(target.stubborn_boxes):
                best = self._easier_to_prove(best, owner)
        if not self._is_patient and (regions := [target.region for target in goal.targets if target.needs_bound]):
            best = self._with_more_bound(best, regions)
            self._tolerated = max(ACCEPTABLE, GROWTH * best.cost)
        if best.cost > self._tolerated or best.cost == np.inf:
            best = _search(best)
            if best.cost == np.inf:
                best = _with_margins(best, best.problem.goal.targets, NARROW_MARGINS)
            self._tolerated = max(ACCEPTABLE, GROWTH * best.cost)
        if best.cost == np.inf:
            return None
        self._problem, self._solver = best.problem, best.solver
        margins = {target.region: target.margin for target in best.problem.goal.targets}
        doubtful = best.cost > best.problem.task.behaviour.slack
        seconds = watchdog.now() - started if isinstance(best.solver, Bounded) else 0.0
        return Proposal(best.problem.whole(best.body), doubtful=doubtful, margins=margins, bounding_seconds=seconds)

    def _with_more_bound(self, best: Candidate, regions: list[Region]) -> Candidate:
        """What bounds alone prove, if that is acceptable. If not, and after a longer proof, a share of them."""

        def searched(shares: dict[Region, float]) -> Candidate:
            problem = replace(best.problem, certified={**best.problem.certified, **shares})
            return _search(replace(best, problem=problem, cost=np.inf))

        old, slack = best.problem.certified, best.problem.task.behaviour.slack
        shares = {region: SHARE_GROWTH * old[region] if region in old else FIRST_SHARE for region in regions}
        is_last = any(share >= 1 or len(region.free) > FEW_INPUTS for region, share in shares.items())
        tried = self._certified.problem.certified if self._certified else {}
        if self._certified is None or any(region not in tried or old.get(region) == 1 for region in regions):
            self._certified = found = searched(dict.fromkeys(regions, 1.0))
            return found if found.cost <= ACCEPTABLE * slack or is_last else best
        found = self._certified if is_last else min(self._certified, searched(shares), key=lambda each: each.cost)
        self._is_patient = found.cost > slack > best.cost  # the gate would refuse it, so the prover must take longer
        return best if self._is_patient else found

    def _easier_to_prove(self, best: Candidate, owner: int) -> Candidate:
        """After a target's proof has stalled: a dominance. If there is none twice, a wider margin that costs little."""
        problem, target = best.problem, best.problem.goal.targets[owner]
        if problem.layers[-1] == len(best.body.nodes) - 1:
            found = tuple(cheap_dominances(best.body, owner, target, problem.reference, problem.dominances))
            if found:
                return best.solver.solve(replace(problem, dominances=problem.dominances + found))
        self._stalls[target.region] += 1
        if (stalls := self._stalls[target.region]) < 2:
            return best
        wider = _with_margins(best, (target,), WIDENING)
        return wider if wider.cost <= min(ACCEPTABLE, 2 * best.cost + stalls * MAX_COST) else best


def problem_of(task: Task) -> Problem:
    network = task.network
    body, activation = network.split_activation(after=network.layers[-1])
    allowed = network.layers if task.options.layer is None else [network.layers[task.options.layer - 1]]
    layers = [node for node in allowed if network.weighted(node).has_patches]
    if not layers:
        raise InputError("only dense layers and convolutions without groups can be repaired; try another --layer")
    negligible = NEGLIGIBLE if task.behaviour.rules or operations(body) < LARGE else NEGLIGIBLE**0.5
    return Problem(task, task.goal, body, layers, draw_reference(task, body, activation), negligible)


def _search(start: Candidate) -> Candidate:
    """Take the stages' attempts in order, until one is acceptable."""
    best = rescale(start)
    for stage in STAGES:
        if best.problem.task.budget.spent or is_final(best):
            break
        for found in stage(min(best, start, key=lambda each: each.problem.reference.cost(each.body))):
            best = found if found.cost < best.cost or best.cost == np.inf else best
            if best.cost < np.inf:
                best.problem.task.offer(best.problem.whole(best.body))
            if best.cost <= ACCEPTABLE or best.problem.task.budget.spent:
                return best
    return best


def _with_margins(best: Candidate, targets: tuple[Target, ...], factor: float) -> Candidate:
    goal = best.problem.goal.with_margins({target.region: factor * target.margin for target in targets})
    return best.solver.solve(replace(best.problem, goal=goal))
