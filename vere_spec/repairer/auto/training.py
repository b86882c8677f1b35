"""The stage that trains all layers, from the least changed network so far."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vere_spec.operators import Dense
from vere_spec.repairer.auto.local import Correction
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import ACCEPTABLE, Candidate, Problem
from vere_spec.repairer.auto.trainer import Trainer
from vere_spec.search.falsifier import FEW_INPUTS

ATTEMPTS = (300, 1.0), (1000, 0.5), (2000, 0.5)
"""The steps of each attempt, and its factor on the margins. A narrower margin changes less, but is harder to prove."""
OUT_OF_REACH = 4, 1.6
"""A cost this many times over the user's limits is not worth a second attempt, or a third."""


def fine_tune(best: Candidate) -> Iterator[Candidate]:
    """Each attempt goes on from the earlier ones, and has half the time that is left: the proof needs the rest."""
    problem, task, trainer = best.problem, best.problem.task, _trainer(best)
    wide = [target for target in problem.goal.targets if target.violated and len(target.region.free) > FEW_INPUTS]
    bounded, least = problem.certified or {target.region: 1.0 for target in wide}, np.inf
    for attempt, (steps, factor) in enumerate(ATTEMPTS):
        budget = task.budget.capped(task.budget.seconds_left / 2)
        margins = {t.region: max(t.least_margin, factor * t.margin) for t in problem.goal.targets if t.violated}
        problem = replace(problem, goal=problem.goal.with_margins(margins))
        layers = problem.layers if attempt or bounded else _behind_convolutions(problem)
        trained = trainer.trained(replace(problem, certified=bounded, layers=layers), steps, budget)
        yield (found := trained.finished(problem))
        if found.cost <= least:
            trainer, least = trained, found.cost
        reach = OUT_OF_REACH[min(attempt, 1)] * task.behaviour.slack
        if budget.spent or not (ACCEPTABLE * task.behaviour.slack < least < reach or least == np.inf):
            return


def _trainer(best: Candidate) -> Trainer:
    if isinstance(best.solver, Trainer):
        return best.solver
    if isinstance(best.solver, Correction):
        return Trainer(best.body, best.solver.switches)
    return Trainer(best.solver.base if isinstance(best.solver, OutputLayer) else best.body)


def _behind_convolutions(problem: Problem) -> list[int]:
    """Those layers are far cheaper to train."""
    others = [node for node in problem.layers if not isinstance(problem.original.weighted(node), Dense)]
    return [node for node in problem.layers if node > max(others, default=0)] or problem.layers
