"""How a model's outputs are used: which decision is taken from them, or whether the values themselves matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.data import is_one_hot
from vere_spec.metrics.domain import Domain, Points
from vere_spec.metrics.guess import Guess
from vere_spec.network.model import Model
from vere_spec.network.ports import deciding_node
from vere_spec.search.falsifier import affordable
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition

Ranking = Literal["argmin", "argmax"]
Rule = Literal["argmin", "argmax", "sign", "label"]
"""With `label`, the one output is the class's number."""
RANKINGS: tuple[Ranking, ...] = ("argmin", "argmax")
SIGN: tuple[Rule, ...] = ("sign",)
LABELS_READ = 2000


@dataclass(frozen=True)
class Reading:
    rules: tuple[Rule, ...]
    """The decisions to protect."""
    values: bool = False
    """Whether the outputs themselves are protected."""
    source: str = "--decision"
    """The evidence: --decision, the rule file, the labels, the model's own label, the last operator or the property."""
    threshold: float = 0.0
    """Where `sign` changes."""


def scores(y: np.ndarray, rule: Rule, threshold: float = 0.0) -> np.ndarray:
    """[points, classes]: the highest wins, and of equal ones the first."""
    if rule == "sign":
        return np.column_stack([np.zeros_like(y), y - threshold])
    return -y if rule == "argmin" else y


def decide(y: np.ndarray, rule: Rule, threshold: float = 0.0) -> np.ndarray:
    return np.nan_to_num(y[:, 0]).astype(int) if rule == "label" else scores(y, rule, threshold).argmax(axis=1)


def lead(y: np.ndarray, rule: Rule, threshold: float = 0.0) -> np.ndarray:
    """[points]: how far the chosen class is ahead of the next."""
    ordered = np.sort(scores(y, rule, threshold), axis=1)
    return ordered[:, -1] - ordered[:, -2]


def label_margins(y: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[points]: how far the labelled output is above the highest of the others."""
    others = np.where(np.arange(y.shape[1]) == labels[:, None], -np.inf, y)
    return y[np.arange(len(y)), labels] - others.max(axis=1)


def class_numbers(labels: np.ndarray | None, outputs: int) -> np.ndarray | None:
    """[points], or None if the labels are no classes. Other numbers than 0, 1, 2... count in ascending order."""
    if labels is None:
        return None
    rows, classes = labels.reshape(len(labels), -1), max(2, outputs)
    if rows.shape[1] > 1:
        return rows.argmax(axis=1) if is_one_hot(rows, classes) else None
    distinct, ranks = np.unique(rows[:, 0], return_inverse=True)
    if np.isin(distinct, np.arange(classes)).all():
        return rows[:, 0].astype(int)
    return ranks if len(distinct) == classes else None


def read_decision(
    model: Model,
    properties: Sequence[Property],
    stated: str | None,
    domain: Domain,
    limits_decisions: bool,
    limits_values: bool,
) -> Reading:
    """From the best evidence that there is. Where none tells, every plausible reading.

    The flags say which kinds of limit the user gave, which is the weakest evidence.
    """
    outputs, head, threshold = model.runtime.outputs, model.last_operator, model.sign_threshold
    if stated == "none":
        return Reading((), True, threshold=threshold)
    if stated:
        return Reading(_stated_rule(model, stated), threshold=threshold)
    if isinstance(domain, Points) and (labels := domain.labels) is not None:
        y, classes = model(domain.x[:LABELS_READ]), class_numbers(labels, outputs)
        rule, predicted = _rule_of_labels(y, classes, threshold), _are_values(y, labels)
        if classes is not None and outputs == 1:  # a regressor may have been fitted to 0 and 1
            regressor = predicted and head != "Sigmoid"
            return Reading(SIGN * bool(rule or not regressor), regressor, "the labels", threshold)
        if rule or predicted or (classes is None and labels[0].size == outputs > 1):
            return Reading((rule,) if rule else (), not rule, "the labels", threshold)

    conditions = list(dict.fromkeys(region.condition for prop in properties for region in prop.regions))
    compares = any(condition.comparisons.any() for condition in conditions)
    bounds = any((~condition.comparisons & condition.on_outputs.any(axis=1)).any() for condition in conditions)
    at_threshold = [found for condition in conditions for found in _bounds_at(condition, threshold)]
    if own_labels(model):
        return Reading(("argmax",), False, "the model's own label")
    if len(model.runtime.output_ports) > 1:
        return Reading(RANKINGS if compares or limits_decisions else (), True, "the property")
    if head in ("Softmax", "LogSoftmax") and outputs > 1:
        return Reading(("argmax",), False, f"the last {head}")
    if head == "Sigmoid" and outputs == 1:  # a bound elsewhere than at a half may be on a value, such as a throttle
        return Reading(SIGN, not all(at_threshold), "the last Sigmoid", threshold)
    if outputs == 1:  # an output that changes sign may be a logit, even if the property bounds it elsewhere
        decides = any(at_threshold) or ((limits_decisions or not limits_values) and _changes_sign(model, domain))
        return Reading(SIGN if decides else (), True, "the property")
    decides = compares or not conditions or limits_decisions
    return Reading(RANKINGS if decides else (), bounds or not compares, "the property")


def rules_at_points(model: Model, stated: Rule | None, labelled: bool) -> tuple[Rule, ...]:
    """For `patch`: the decision that labels name, or without labels every decision that a kept point must keep."""
    if stated == "sign" or (stated and model.runtime.outputs > 1):
        return _stated_rule(model, stated)
    if model.runtime.outputs == 1:
        return SIGN if model.sign_threshold else ()
    return ("argmax",) if labelled else RANKINGS


def _possible_rules(outputs: int) -> tuple[Rule, ...]:
    return RANKINGS if outputs > 1 else SIGN


def _stated_rule(model: Model, stated: str) -> tuple[Rule, ...]:
    if rules := tuple(rule for rule in _possible_rules(model.runtime.outputs) if rule == stated):
        return rules
    needs = "one output" if stated == "sign" else "at least two outputs"
    raise InputError(f"--decision {stated} needs {needs}, and {model.path} has {model.runtime.outputs}")


def own_labels(model: Model) -> list[str]:
    """The integer and string outputs that name the highest of the model's outputs, which are one row of scores."""
    port, *others = model.runtime.output_ports
    is_row = not others and port.size > 1 and port.size == port.shape[-1]
    return [
        name for name in model.runtime.labels if is_row and deciding_node(model.stored.proto.graph, name, port.name)
    ]


def predicts(model: Model, x: np.ndarray, labels: np.ndarray | None) -> bool:
    """Whether the rows' labels are those of this model's outputs."""
    if labels is None:
        return False
    y, classes = model(x[:LABELS_READ]), class_numbers(labels, model.runtime.outputs)
    return bool(_rule_of_labels(y, classes, model.sign_threshold)) or _are_values(y, labels)


def _rule_of_labels(y: np.ndarray, classes: np.ndarray | None, threshold: float) -> Rule | None:
    """The rule that agrees with the labels beyond chance, by three standard errors of Cohen's kappa."""
    if classes is None:
        return None
    classes, count = classes[: len(y)], max(2, y.shape[1])
    for rule in _possible_rules(y.shape[1]):
        decisions = decide(y, rule, threshold)
        chance = np.bincount(decisions, minlength=count) @ np.bincount(classes, minlength=count) / len(y) ** 2
        gain = (decisions == classes).mean() - chance
        if gain > max(3 * np.sqrt(chance * (1 - chance) / len(y)), (1 - chance) / 5):
            return rule
    return None


def _are_values(y: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the labels are what the outputs predict: nearer to them than to their own mean."""
    wanted = labels[: len(y)].reshape(len(y), -1).astype(float)
    return wanted.shape == y.shape and bool((np.square(y - wanted).mean(axis=0) < wanted.var(axis=0)).all())


def _changes_sign(model: Model, domain: Domain) -> bool:
    """On a guessed domain, each sign must be seen at more than 1% of the points."""
    count, rng = affordable(model.function, 10_000, least=500), np.random.default_rng(0)
    parts = domain.held_out(count, rng)
    if isinstance(domain, Guess) and domain.own:
        parts = parts[: len(domain.own)]
    positive = model(np.concatenate([part.x for part in parts])[:count]) > 0
    return bool(min(positive.mean(), 1 - positive.mean()) > (0.01 if domain.is_guess else 0))


def _bounds_at(condition: Condition, threshold: float) -> np.ndarray:
    """For each atom on the outputs, whether it bounds the first of them at `threshold`."""
    factors = condition.on_outputs[:, 0]
    plain = True if condition.on_inputs is None else ~condition.on_inputs.any(axis=1)
    return np.asarray(((factors * threshold + condition.offset == 0) & plain)[factors != 0])
