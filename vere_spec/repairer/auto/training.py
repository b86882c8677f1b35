"""The stage that fine-tunes all layers: against an adversary, or against CROWN's bound where points do not suffice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vere_spec.operators import Dense
from vere_spec.repairer.auto.adversarial import train_adversarially
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import ACCEPTABLE, Candidate
from vere_spec.search.falsifier import FEW_INPUTS

ATTEMPTS = (80, 0.01), (200, 0.03), (500, 0.03), (500, 0.05)
"""The steps of each attempt, and their length as a share of how far the output layer alone moves the network."""
OUT_OF_REACH = 8
"""After two attempts, a cost this many times over the user's limits is not worth a third."""


def fine_tune(best: Candidate) -> Iterator[Candidate]:
    """Each attempt goes on from the earlier ones, and has half the time that is left: the proof needs the rest."""
    problem, task = best.problem, best.problem.task
    if best.cost < 1 and not isinstance(best.solver, OutputLayer):  # training does not beat such a local correction
        return
    solver = best.solver if isinstance(best.solver, OutputLayer) else OutputLayer(problem.original)
    start, loss = solver.solve(problem), problem.reference.loss
    distance = float(np.nan_to_num(2 * loss(start.body(loss.x))[0], nan=1.0, posinf=1.0)) ** 0.5
    wide = [target for target in problem.goal.targets if target.violated and len(target.region.free) > FEW_INPUTS]
    bounded, reference, slack = problem.certified_targets or wide, problem.reference, task.behaviour.slack
    start = replace(start, cost=np.inf) if problem.certified else start
    for attempt, (steps, stride) in enumerate(ATTEMPTS):
        budget = task.budget.capped(task.budget.seconds_left / 2)
        reference = reference.reweighted(start.body)
        weighted = replace(problem, reference=reference)
        if bounded:
            from vere_spec.repairer.auto.certified import train_certified  # it loads torch

            trained = OutputLayer(train_certified(weighted, solver.base, bounded, 2 * steps, budget))
        else:
            if attempt == 0:  # the layers behind the last convolution are far cheaper to train
                others = [node for node in problem.layers if not isinstance(task.network.weighted(node), Dense)]
                dense = [node for node in problem.layers if node > max(others, default=0)]
                weighted = replace(weighted, layers=dense or problem.layers)
            trained = train_adversarially(weighted, solver.base, steps, stride * distance, budget)
        yield (found := trained.solve(problem))
        if found.cost <= start.cost:
            solver, start = trained, found
        promising = ACCEPTABLE * slack < start.cost < min(OUT_OF_REACH * slack, 2 * best.cost) or start.cost == np.inf
        if budget.spent or (attempt > 0 and not promising):
            return
