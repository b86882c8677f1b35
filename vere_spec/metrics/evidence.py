"""Checks that a domain is good enough to show that a repair keeps a model's behaviour."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vere_spec.metrics.baseline import COMMON_CLASS
from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.domain import LEAST_ROWS, Points
from vere_spec.metrics.gate import GIVE_DATA, NEAR_POINTS, joint_margins
from vere_spec.metrics.guess import Guess
from vere_spec.metrics.reading import class_numbers
from vere_spec.network.model import Model
from vere_spec.search.falsifier import affordable
from vere_spec.spec.property import Property

UNITS = "Check that the inputs are in the model's own order and units"


def lack_of_evidence(model: Model, properties: Sequence[Property], behaviour: Behaviour) -> str:
    """Why the domain is not good enough and which option would help; empty if it is."""
    domain, rng = behaviour.domain, np.random.default_rng(0)
    if not (behaviour.limits_decisions or behaviour.limits_values):
        return ""
    count = affordable(model.function, NEAR_POINTS, least=1000)
    if isinstance(domain, Guess):
        return _of_guess(model, domain, behaviour, count, rng)
    if isinstance(domain, Points) and (lack := _of_rows(model, domain, behaviour, count)):
        return lack
    x = domain.held_out(count, rng)[0].x[:count]
    y = model(x)
    if ((joint_margins(model, properties, x, y) > 0) & np.isfinite(y).all(axis=1)).sum() < min(LEAST_ROWS, len(x)):
        return (
            f"the original is safe at fewer than {LEAST_ROWS} points of {domain.description}, too few to show that "
            "its behaviour is kept. Pass --data or --domain with inputs that need not change."
        )
    return ""


def _of_guess(model: Model, guess: Guess, behaviour: Behaviour, count: int, rng: np.random.Generator) -> str:
    if guess.doubt:
        return f"{guess.doubt}, so a guess is no evidence that its behaviour is kept. {GIVE_DATA}."
    y = np.concatenate([model(part.sample(count // len(guess.own), rng)) for part in guess.own])
    for rule in behaviour.rules if behaviour.limits_decisions else ():
        if (np.bincount(behaviour.decide(y, rule)) >= COMMON_CLASS).sum() < 2:
            other = "" if behaviour.reading.source == "--decision" else "; or --decision, if it is not used so"
            return (
                f"the model always gives one answer by {rule} on the guess at its inputs, so the guess is no "
                f"evidence that a repair keeps its decisions. {GIVE_DATA}{other}."
            )
    return ""


def _of_rows(model: Model, rows: Points, behaviour: Behaviour, count: int) -> str:
    if rows.distinct < rows.needed:
        return (
            f"{rows.name} has {rows.distinct} distinct {'row' if rows.distinct == 1 else 'rows'}, too few to show "
            f"that the model's behaviour is kept. At least {rows.needed} are needed, and hundreds are better."
        )
    if not behaviour.limits_decisions:
        return ""
    y = model(rows.x[:count])
    decisions = [behaviour.decide(y, rule) for rule in behaviour.rules]
    if not behaviour.limits_values and all((each == each[0]).all() for each in decisions):
        return (
            f"the model gives one answer on the rows of {rows.name}, so they are no evidence that a repair keeps its "
            f"decisions. {UNITS}, and add rows of the other classes."
        )
    if (classes := class_numbers(rows.labels, y.shape[1])) is not None:
        classes = classes[:count]
        accuracy, chance = max((each == classes).mean() for each in decisions), np.bincount(classes).max() / len(y)
        if accuracy < 0.75 * chance and (chance - accuracy) ** 2 * len(y) > 4:  # by several standard errors
            return (
                f"the model gets only {accuracy:.0%} of the labels of {rows.name} right, so the rows may not be what "
                f"it is used on. {UNITS}. If the labels mean something else, pass --skip-column."
            )
    return ""
