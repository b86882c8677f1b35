"""From a user's data files to demands."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from vere_spec.errors import InputError
from vere_spec.files.columns import Columns
from vere_spec.files.data import Data, class_labels, read_data
from vere_spec.files.reading import read_text
from vere_spec.metrics.reading import Rule, decide, sign_threshold
from vere_spec.network.model import Model
from vere_spec.repairer.demands import Demands
from vere_spec.search.collect import fingerprints
from vere_spec.spec.formula import Atom, Formula, Junction
from vere_spec.spec.query import Query
from vere_spec.spec.syntax import Source
from vere_spec.spec.vnnlib import read_condition


def read_points(path: Path, model: Model, columns: Columns) -> Data:
    """In float64, but as the model sees them: rounded to its input type."""
    data = read_data(path, model.runtime.inputs, columns)
    with np.errstate(over="ignore"):
        x = data.x.astype(model.runtime.input_type).astype(float)
    finite = np.isfinite(x).all(axis=1) & np.isfinite(model(x)).all(axis=1)
    if not finite.all():
        raise InputError(f"{path}: the model overflows at x[{finite.argmin()}].")
    return Data(x, data.y)


def labelled(model: Model, path: Path, data: Data, rule: Rule | None, margin: float) -> Demands:
    outputs = model.runtime.outputs
    if rule == "sign":
        return Demands.on_side(data.x, _consistent_labels(path, data, 2), sign_threshold(model), margin)
    if rule is None:
        raise InputError(
            f"{path}: the model has one output and no classes. Pass --tolerance to take y as the wanted outputs, "
            "--decision sign if its sign is the class, or give a property."
        )
    return Demands.deciding(_consistent_labels(path, data, outputs), rule, data.x, outputs, margin)


def _consistent_labels(path: Path, data: Data, classes: int) -> np.ndarray:
    assert data.y is not None
    labels = class_labels(path, data.y, classes)
    _, firsts, groups = np.unique(fingerprints(data.x), return_index=True, return_inverse=True)
    for second in np.flatnonzero(labels != labels[firsts[groups]]):
        if np.array_equal(data.x[first := firsts[groups[second]]], data.x[second]):
            raise InputError(f"{path}: x[{first}] and x[{second}] are the same point, but have different labels.")
    return labels


def near(model: Model, path: Path, x: np.ndarray, y: np.ndarray, tolerance: float, margin: float) -> Demands:
    """That each output is within `tolerance` of `y`."""
    outputs = model.runtime.outputs
    if y.size != len(x) * outputs:
        raise InputError(f"{path}: y has shape {list(y.shape)}, but --tolerance needs {outputs} outputs per point.")
    rows = sparse.kron(sparse.eye_array(y.size), [[1.0], [-1.0]], format="csr")
    atoms = np.arange(2 * y.size)
    offset = tolerance - rows @ y.ravel().astype(float)
    return Demands(x, rows, offset, np.full(len(atoms), margin), atoms // (2 * outputs), atoms, atoms >= 0)


def avoiding(model: Model, path: Path, x: np.ndarray, margin: float) -> Demands:
    """That the output condition of the property at `path` is false."""
    condition = read_condition(path)
    outputs, runtime = condition.on_outputs.shape[1], model.runtime
    if outputs != runtime.outputs:
        raise InputError(f"{path}: declares {outputs} outputs, but {model.path} has {runtime.outputs}.")
    if condition.on_inputs is not None and condition.on_inputs.shape[1] != runtime.inputs:
        raise InputError(
            f"{path}: declares {condition.on_inputs.shape[1]} inputs, but {model.path} has {runtime.inputs}."
        )
    return Demands.avoiding(condition, x, margin, _is_strict(Query(Source(path, read_text(path))).formula))


def _is_strict(formula: Formula) -> bool:
    """Whether every atom on outputs is `<` or `>`, so that a tie is never the bad case."""
    if isinstance(formula, Junction):
        return all(map(_is_strict, formula.parts))
    return not isinstance(formula, Atom) or not formula.outputs or formula.strict


def keeping(model: Model, path: Path, x: np.ndarray, rules: tuple[Rule, ...], tolerance: float | None) -> list[Demands]:
    """That the points keep their decisions or, given a tolerance, their outputs. A present tie may go either way."""
    y, threshold = model.runtime.replay(x), sign_threshold(model)
    if tolerance is not None:
        return [near(model, path, x, y, tolerance, 0.0)]
    if not rules:
        raise InputError(f"{path}: the model makes no decision to keep. Pass --tolerance to keep its outputs instead.")
    parts = [
        Demands.on_side(x, decide(y, rule, threshold), threshold, 0.0)
        if rule == "sign"
        else Demands.deciding(decide(y, rule), rule, x, y.shape[1], 0.0)
        for rule in rules
    ]
    return [replace(part, margin=np.where(part.slack(y) > 0, 0.0, -np.inf)) for part in parts]
