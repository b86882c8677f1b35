"""From the options that say what a repair must keep, to a `Behaviour`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from vere_spec.api.inputs import PathLike, as_subject, read_rows, require_choice, require_range
from vere_spec.errors import InputError
from vere_spec.files.columns import Columns, is_known_name
from vere_spec.files.data import Data, is_one_hot
from vere_spec.metrics.behaviour import Behaviour, default_limits
from vere_spec.metrics.domain import Boxes, Domain, Points
from vere_spec.metrics.guess import guess_domain
from vere_spec.metrics.reading import Reading, class_numbers, own_labels, predicts, read_decision
from vere_spec.metrics.variations import guess_variations
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.spec.narrowing import whole_regions
from vere_spec.spec.property import Property
from vere_spec.spec.rules.names import Names
from vere_spec.spec.rules.properties import read_ranges
from vere_spec.spec.rules.syntax import is_rule_file
from vere_spec.spec.vnnlib import read_domain

DATA_SHOWN = 0.5
"""The share of `data` that a repair learns from. The rest measures it."""


def make_domain(
    model: Model,
    properties: Sequence[Property],
    domain: PathLike | None,
    data: PathLike | None,
    columns: Columns,
    seed: int,
    shown: float,
    kept: Sequence[Property] = (),
) -> Domain:
    """`shown` is the share of `data` that a repair may see; the rest is held out.

    The first rule file among the properties and those that are `kept` says how rows are read, and may give some.
    """
    if domain is not None and data is not None:
        raise InputError("give either --domain or --data, not both")
    files = [prop.rule.names for prop in (*properties, *kept) if prop.rule]
    names = next((each for each in files if each.table), files[0] if files else None)
    whole, groups = (np.union1d(model.whole_inputs, names.whole), names.groups) if names else (model.whole_inputs, ())
    if names and domain is None and data is None:
        data = names.table
    if data is not None:
        points = _labelled_rows(data, model, columns, names)
        rows = Points.split(points.x, points.y, shown, seed, Path(data).name)
        is_whole = ~(rows.x[:, whole] % 1).any(axis=0)  # a rule may be about fewer inputs than the model is used on
        groups = tuple(group for group in groups if is_one_hot(rows.x[:, group], len(group)))
        return replace(rows, whole=whole[is_whole], groups=groups)
    if domain is None:
        network = model.graph if isinstance(model.graph, Network) else None
        every = [region for prop in properties for region in prop.regions]
        guess = guess_variations(every) or guess_domain(network, every)
        return replace(guess, whole=whole, groups=groups, box=names.box if names else None)
    path = Path(domain)
    regions = read_ranges(path, as_subject(model)) if is_rule_file(path) else read_domain(path)
    if (inputs := len(regions[0].lower)) != model.runtime.inputs:
        raise InputError(f"{domain}: declares {inputs} inputs, but {model.path} has {model.runtime.inputs}")
    return Boxes(whole_regions(regions, model.whole_inputs, path), f"the region of {path.name}")


def _labelled_rows(data: PathLike, model: Model, columns: Columns, names: Names | None) -> Data:
    """Of a rule file's `except` columns, the labels are those that are named like labels or that the model predicts."""
    excepted = tuple(name for name in names.columns.skipped if name not in columns.labels) if names else ()

    def read(labels: tuple[str, ...]) -> Data:
        skipped = (*columns.skipped, *(name for name in excepted if name not in labels))
        return read_rows(data, model, replace(names.columns if names else columns, labels=labels, skipped=skipped))

    candidates = () if columns.labels else tuple(name for name in excepted if name not in columns.skipped)
    named = tuple(name for name in candidates if is_known_name(name, Columns()))
    for labels in filter(None, dict.fromkeys([named, *((name,) for name in candidates), candidates])):
        with suppress(InputError):  # a column of ids or dates need not hold numbers
            rows = read(labels)
            if labels == named or predicts(model, rows.x, rows.y):
                return rows
    rows = read(columns.labels)
    if columns.labels and rows.y is None:
        raise InputError(f"{Path(data)}: has no column {columns.labels[0]!r}, which --label-column names")
    return rows


def _stated_decision(properties: Sequence[Property]) -> str | None:
    stated = {prop.rule.names.decision: prop.path for prop in properties if prop.rule and prop.rule.names.decision}
    if len(stated) > 1:
        first, second, *_ = stated.values()
        raise InputError(f"{first} and {second} take the decision in different ways. Choose one with --decision.")
    return next(iter(stated), None)


def make_behaviour(
    model: Model,
    properties: Sequence[Property],
    domain: Domain,
    decision: str | None,
    min_agreement: float | None = None,
    min_class_agreement: float | None = None,
    max_deviation: float | None = None,
    max_accuracy_loss: float | None = None,
) -> Behaviour:
    """A limit that is given applies even where the evidence would not have called for it."""
    require_choice("decision", decision, ("argmin", "argmax", "sign", "none", None))
    require_range("min-agreement", min_agreement, 0, 100)
    require_range("min-class-agreement", min_class_agreement, 0, 100)
    require_range("max-deviation", max_deviation, 0)
    require_range("max-accuracy-loss", max_accuracy_loss, 0, 100)
    options = min_agreement, min_class_agreement, max_deviation, max_accuracy_loss
    from_rules = None if decision else _stated_decision(properties)
    rest = [name for name in model.runtime.complete.output_names if name not in model.runtime.output_names]
    parts = [model, *(model.black_box([name]) for name in rest)]
    main, *others = (
        _of_part(part, properties if part is model else (), *evidence, *options)
        for part, evidence in zip(parts, _shared_out(parts, domain, decision or from_rules), strict=True)
    )
    if from_rules and main.reading.source == "--decision":
        main = replace(main, reading=replace(main.reading, source="the rule file"))
    if max_accuracy_loss is not None and not any(map(_has_accuracy, parts, (main, *others))):
        raise InputError("--max-accuracy-loss needs --data with class labels, and a decision")
    covered = (own_labels(part) for part, kept in zip(parts, (main, *others), strict=True) if "argmax" in kept.rules)
    labels = sorted(set(model.runtime.labels).difference(*covered))
    of_label = Behaviour(_unlabelled(domain), Reading(("label",)), default_limits(domain).with_options(*options))
    return replace(main, others=(*zip(rest, others, strict=True), *((name, of_label) for name in labels)))


def _shared_out(parts: Sequence[Model], domain: Domain, decision: str | None) -> list[tuple[Domain, str | None]]:
    """Of several outputs, the rows' labels go to those that predict them, and `decision` to the first that it fits."""
    if len(parts[0].runtime.complete.output_ports) == 1:
        return [(domain, decision)]
    fitting = next((part for part in parts if (part.runtime.outputs == 1) == (decision == "sign")), parts[0])
    return [
        (
            domain if isinstance(domain, Points) and predicts(part, domain.x, domain.labels) else _unlabelled(domain),
            decision if part is fitting or decision == "none" else None,
        )
        for part in parts
    ]


def _unlabelled(domain: Domain) -> Domain:
    return replace(domain, labels=None) if isinstance(domain, Points) else domain


def _has_accuracy(model: Model, behaviour: Behaviour) -> bool:
    labels = behaviour.domain.labels if isinstance(behaviour.domain, Points) else None
    return bool(behaviour.rules) and class_numbers(labels, model.runtime.outputs) is not None


def _of_part(
    model: Model,
    properties: Sequence[Property],
    domain: Domain,
    decision: str | None,
    min_agreement: float | None,
    min_class_agreement: float | None,
    max_deviation: float | None,
    max_accuracy_loss: float | None,
) -> Behaviour:
    limits_decisions = bool(min_agreement or min_class_agreement)
    reading = read_decision(model, properties, decision, domain, limits_decisions, max_deviation is not None)
    defaults, outputs = default_limits(domain), model.runtime.outputs
    limits = defaults.with_options(min_agreement, min_class_agreement, max_deviation, max_accuracy_loss)
    if max_deviation is not None and max_deviation < math.inf:
        reading = replace(reading, values=True)
    if reading.source == "the property" and outputs > 1 and min_agreement and max_deviation is None:
        # The user thinks of decisions, and that the values matter too is only a guess.
        limits = replace(limits, deviation=limits.deviation * defaults.loosening(min_agreement))
    return Behaviour(domain, reading, limits)
