"""The stage that trains all layers, from the least changed network so far."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from vere_spec.operators import Dense
from vere_spec.repairer.auto.local import Correction
from vere_spec.repairer.auto.output_layer import OutputLayer
from vere_spec.repairer.auto.problem import ACCEPTABLE, Candidate, Problem
from vere_spec.repairer.auto.trainer import Trainer
from vere_spec.search.falsifier import FEW_INPUTS

ATTEMPTS = (300, 0.04, 1.0), (1000, 0.04, 0.5), (2500, 0.02, 0.25)
"""Each attempt's steps, rate, and factor on the margins. A narrower margin changes less, but is harder to prove."""
FACE_SHARES = 0.36, 0.44, 0.5
"""Of the first layer: what a local correction's faces are filled up to, at each further start."""
SAFE_COST = 0.85
"""Training draws its own samples, so the gate hardly ever refuses what it brings under this cost."""
OUT_OF_REACH = 4, 1.4
"""A cost this many times over the user's limits is not worth a second attempt; or a third, or one for bounds alone."""


def fine_tune(best: Candidate) -> Iterator[Candidate]:
    """Training makes up for much of what pruning loses, so a local correction can then afford more faces."""
    problem, solver = best.problem, best.solver
    if not isinstance(solver, Correction):
        start = solver.base if isinstance(solver, OutputLayer) else best.body
        yield from _attempts(problem, solver if isinstance(solver, Trainer) else Trainer(start))
        return
    costs: list[float] = []
    for correction in chain([solver], () if problem.certified else solver.with_more_faces(problem, FACE_SHARES)):
        costs.append(np.inf)
        for found in _attempts(problem, Trainer(correction.solve(problem).body, correction.switches)):
            costs[-1] = min(costs[-1], found.cost)
            yield found
        if costs[-1] < SAFE_COST * problem.task.behaviour.slack or costs[-1] > min(costs):
            return


def _attempts(problem: Problem, trainer: Trainer) -> Iterator[Candidate]:
    """Each goes on from the earlier ones, and has half the time that is left: the proof needs the rest."""
    task, least = problem.task, np.inf
    wide = [target for target in problem.goal.targets if target.violated and len(target.region.free) > FEW_INPUTS]
    bounded = problem.certified or {target.region: 1.0 for target in wide}
    for attempt, (steps, rate, factor) in enumerate(ATTEMPTS):
        budget = task.budget.capped(task.budget.seconds_left / 2)
        margins = {t.region: max(t.least_margin, factor * t.margin) for t in problem.goal.targets if t.violated}
        problem = replace(problem, goal=problem.goal.with_margins(margins))
        layers = problem.layers if attempt or bounded else _behind_convolutions(problem)
        trained = trainer.trained(replace(problem, certified=bounded, layers=layers), steps, rate, budget)
        yield (found := trained.finished(problem))
        if found.cost <= least:
            trainer, least = trained, found.cost
        reach = OUT_OF_REACH[attempt > 0 or 1 in problem.certified.values()] * task.behaviour.slack
        if budget.spent or not (ACCEPTABLE * task.behaviour.slack < least < reach or least == np.inf):
            return


def _behind_convolutions(problem: Problem) -> list[int]:
    """Those layers are far cheaper to train."""
    others = [node for node in problem.layers if not isinstance(problem.original.weighted(node), Dense)]
    return [node for node in problem.layers if node > max(others, default=0)] or problem.layers
