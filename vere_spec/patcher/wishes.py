"""From a user's data files to demands."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from vere_spec.checker.reading import Ranking, decide
from vere_spec.errors import InputError
from vere_spec.files.data import Data, class_labels, read_data
from vere_spec.files.reading import read_text
from vere_spec.network.model import Model
from vere_spec.network.operators import Sigmoid
from vere_spec.repairer.demands import Demands
from vere_spec.spec.formula import Atom, Formula, Junction
from vere_spec.spec.meaning import Query
from vere_spec.spec.syntax import Source
from vere_spec.spec.vnnlib import read_condition
from vere_spec.verifier.collect import fingerprints


def read_points(path: Path, model: Model) -> Data:
    """In float64, but as the model sees them: rounded to its input type."""
    data = read_data(path, model.runtime.inputs)
    with np.errstate(over="ignore"):
        x = data.x.astype(model.runtime.input_type).astype(float)
    finite = np.isfinite(x).all(axis=1) & np.isfinite(model(x)).all(axis=1)
    if not finite.all():
        raise InputError(f"{path}: the model overflows at x[{finite.argmin()}].")
    return Data(x, data.y)


def labelled(model: Model, path: Path, data: Data, rule: Ranking, margin: float) -> Demands:
    outputs = model.runtime.outputs
    if outputs > 1:
        return Demands.deciding(_consistent_labels(path, data, outputs), rule, data.x, outputs, margin)
    if not _is_binary(model):
        raise InputError(
            f"{path}: the model has one output and no classes. Pass --tolerance to take y as the wanted outputs, "
            "or give a property."
        )
    return Demands.on_side(data.x, _consistent_labels(path, data, 2), 0.5, margin)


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


def keeping(model: Model, path: Path, rules: tuple[Ranking, ...], tolerance: float | None) -> list[Demands]:
    """That the points keep their decisions or, given a tolerance, their outputs. A present tie may go either way."""
    x = read_points(path, model).x
    y = model.runtime.replay(x)
    if tolerance is not None:
        return [near(model, path, x, y, tolerance, 0.0)]
    if model.runtime.outputs > 1:
        parts = [Demands.deciding(decide(y, rule), rule, x, y.shape[1], 0.0) for rule in rules]
    elif _is_binary(model):
        parts = [Demands.on_side(x, y[:, 0] > 0.5, 0.5, 0.0)]
    else:
        raise InputError(f"{path}: the model makes no decision to keep. Pass --tolerance to keep its outputs instead.")
    return [replace(part, margin=np.where(part.slack(y) > 0, 0.0, -np.inf)) for part in parts]


def _is_binary(model: Model) -> bool:
    return isinstance(model.network.nodes[-1].operator, Sigmoid)
