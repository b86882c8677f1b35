"""From a user's files of points to demands on the outputs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from vere_spec.api.inputs import as_subject, read_rows
from vere_spec.errors import InputError
from vere_spec.files.columns import Columns
from vere_spec.files.data import Data, class_labels
from vere_spec.files.reading import read_text
from vere_spec.metrics.reading import Rule, decide
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.search.collect import fingerprints
from vere_spec.spec.formula import Atom, Formula, Junction
from vere_spec.spec.query import Query
from vere_spec.spec.rules.properties import read_rules
from vere_spec.spec.rules.syntax import is_rule_file
from vere_spec.spec.syntax import Source
from vere_spec.spec.vnnlib import read_condition


def read_points(path: Path, model: Model, columns: Columns) -> Data:
    """In float64, but as the model sees them: rounded to its input type."""
    data = read_rows(path, model, columns)
    with np.errstate(over="ignore"):
        x = data.x.astype(model.runtime.input_type).astype(float)
    finite = np.isfinite(x).all(axis=1) & np.isfinite(model(x)).all(axis=1)
    if not finite.all():
        raise InputError(f"{path}: the model overflows at x[{finite.argmin()}].")
    return Data(x, data.y)


def wanted(
    model: Model, path: Path, data: Data, rules: tuple[Rule, ...], tolerance: float | None, margin: float
) -> Demands:
    """That the points get their labels or, given a tolerance, the outputs in `y`."""
    outputs = model.runtime.outputs
    if data.y is None:
        raise InputError(f"{path}: holds no wanted labels. Add them as y or as a last column, or give a property.")
    if tolerance is not None:
        if data.y.size != len(data.x) * outputs:
            shape = list(data.y.shape)
            raise InputError(f"{path}: y has shape {shape}, but --tolerance needs {outputs} outputs per point.")
        return Demands.near(data.x, data.y, tolerance, margin)
    if not rules:
        raise InputError(
            f"{path}: the model has one output and no classes. Pass --tolerance to take y as the wanted outputs, "
            "--decision sign if its sign is the class, or give a property."
        )
    labels = class_labels(path, data.y, max(2, outputs))
    _, firsts, groups = np.unique(fingerprints(data.x), return_index=True, return_inverse=True)
    for second in np.flatnonzero(labels != labels[firsts[groups]]):
        if np.array_equal(data.x[first := firsts[groups[second]]], data.x[second]):
            raise InputError(f"{path}: x[{first}] and x[{second}] are the same point, but have different labels.")
    return Demands.deciding(labels, rules[0], data.x, outputs, margin, model.sign_threshold)


def avoiding(model: Model, path: Path, x: np.ndarray, margin: float) -> Demands:
    """That the output condition of the property at `path` is false."""
    if is_rule_file(path):
        return _following_rules(model, path, x, margin)
    condition = read_condition(path)
    outputs, runtime = condition.on_outputs.shape[1], model.runtime
    if outputs != runtime.outputs:
        raise InputError(f"{path}: declares {outputs} outputs, but {model.path} has {runtime.outputs}.")
    if condition.on_inputs is not None and condition.on_inputs.shape[1] != runtime.inputs:
        raise InputError(
            f"{path}: declares {condition.on_inputs.shape[1]} inputs, but {model.path} has {runtime.inputs}."
        )
    return Demands.avoiding(condition, x, margin, _is_strict(Query(Source(path, read_text(path))).formula))


def _following_rules(model: Model, path: Path, x: np.ndarray, margin: float) -> Demands:
    """That each point meets the rules whose ranges and `if` it lies in."""
    parts: list[Demands] = []
    for prop in read_rules(path, as_subject(model)):
        if prop.relation:
            raise InputError(f"{path}: {prop.title} is over two runs, so single points cannot meet it. Use `repair`.")
        inside = ((region, x[region.contains(x.astype(model.runtime.input_type))]) for region in prop.regions)
        ties = _is_strict(prop.formula)
        parts += (Demands.avoiding(region.condition, rows, margin, ties) for region, rows in inside if len(rows))
    if not parts:
        raise InputError(f"{path}: none of the points lies in the inputs' ranges and meets a rule's `if`.")
    return Demands.join(parts)


def _is_strict(formula: Formula) -> bool:
    """Whether every atom on outputs is `<` or `>`, so that a tie is never the bad case."""
    if isinstance(formula, Junction):
        return all(map(_is_strict, formula.parts))
    return not isinstance(formula, Atom) or not formula.outputs or formula.strict


def keeping(model: Model, path: Path, x: np.ndarray, rules: tuple[Rule, ...], tolerance: float | None) -> list[Demands]:
    """That the points keep their decisions or, given a tolerance, their outputs. A present tie may go either way."""
    y, threshold = model.runtime.replay(x), model.sign_threshold
    if tolerance is not None:
        return [Demands.near(x, y, tolerance, 0.0)]
    if not rules:
        raise InputError(f"{path}: the model makes no decision to keep. Pass --tolerance to keep its outputs instead.")
    parts = [Demands.deciding(decide(y, rule, threshold), rule, x, y.shape[1], 0.0, threshold) for rule in rules]
    return [replace(part, margin=np.where(part.slack(y) > 0, 0.0, -np.inf)) for part in parts]
