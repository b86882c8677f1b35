"""Where a property contradicts the data: the rows in its region whose labels it forbids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vere_spec.metrics.behaviour import Behaviour
from vere_spec.metrics.domain import Points
from vere_spec.metrics.reading import LABELS_READ, Rule, class_numbers, scores
from vere_spec.network.model import Model
from vere_spec.spec.formula import Bounds
from vere_spec.spec.property import Property
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.witness import WrittenRegion

EXAMPLES = 16
"""So many of the model's outputs are changed to give each class."""
LEADS, UNBOUNDED_LEADS = (1e-3, 0.03, 0.3, 1.0), (30.0, 1e4)
"""The factors on that class's lead: for any outputs, and further ones for those that are not probabilities."""


@dataclass(frozen=True)
class RowsInRegion:
    """How the rows of the data stand to one property."""

    path: Path
    title: str
    data: str
    rows: int
    inside: int
    """How many of them lie in the region."""
    forbidden: int | None
    """How many of those have a class or a target that the property forbids. None without such labels."""

    @property
    def message(self) -> str:
        """Empty if the data does not contradict the property."""
        if not self.forbidden:
            return ""
        lie = "lies" if self.inside == 1 else "lie"
        return (
            f"{self.data} contradicts {self.title}: {self.inside:,} of its {self.rows:,} rows {lie} in the region, "
            f"and the label of {self.forbidden:,} of those is forbidden there."
        )


def rows_in_regions(model: Model, properties: Sequence[Property], behaviour: Behaviour) -> tuple[RowsInRegion, ...]:
    """For each property of one run, if the domain is a file. A rule over two runs says nothing of a single label."""
    rows = behaviour.domain
    if not isinstance(rows, Points):
        return ()
    labels, found = _Labels(model, behaviour, rows), []
    for prop in (prop for prop in properties if not prop.relation):
        inside, forbidden = np.zeros((2, len(rows.x)), bool)
        for region, members in prop.members(rows.x):
            members = members[~_on_open_face(region, rows.x[members])]
            inside[members] = True
            forbidden[members] |= labels.forbidden(region.condition, members)
        count = int(forbidden.sum()) if labels.are_known else None
        found.append(RowsInRegion(prop.path, prop.title, rows.name, len(rows.x), int(inside.sum()), count))
    return tuple(found)


class _Labels:
    """Classes if the model decides by them, or else targets if there is one for each output."""

    def __init__(self, model: Model, behaviour: Behaviour, rows: Points) -> None:
        self._x, self._threshold, outputs = rows.x, behaviour.reading.threshold, model.runtime.outputs
        self._classes = class_numbers(rows.labels, outputs) if behaviour.rules else None
        self._targets = None
        if self._classes is not None:
            self._y = model(rows.x[:LABELS_READ]).astype(float)
            hits = {
                rule: (behaviour.decide(self._y, rule) == self._classes[:LABELS_READ]).sum() for rule in behaviour.rules
            }
            self._rule: Rule = max(hits, key=hits.__getitem__)
        elif rows.labels is not None and rows.labels[0].size == outputs:
            self._targets = rows.labels.reshape(-1, outputs).astype(float)
        self.are_known = self._classes is not None or self._targets is not None

    def forbidden(self, condition: Condition, members: np.ndarray) -> np.ndarray:
        """[members]. A class is forbidden if every output that is tried for it violates."""
        x, found = self._x[members], np.full(len(members), self.are_known)
        if self._classes is None:
            return found if self._targets is None else _is_bad(condition, x, self._targets[members])
        for number in np.unique(self._classes[members]).tolist():
            own = np.flatnonzero(self._classes[members] == number)
            tried = own if condition.on_inputs is not None else own[:1]
            for y in self._giving(number):
                found[own] &= _is_bad(condition, x[tried], np.tile(y, (len(tried), 1)))
                if not found[own].any():
                    break
        return found

    def _giving(self, number: int) -> Iterator[np.ndarray]:
        """Outputs whose decision is this class, from a bare lead to a clear one, and for logits at several levels."""
        y = np.nan_to_num(self._y[:EXAMPLES])
        if self._rule == "sign":
            is_bounded, levels = bool(self._threshold), np.full(1, self._threshold)
            leads = np.full((1, 1), (2 * number - 1) * (self._threshold or 1.0))
        else:
            is_bounded = bool((y >= 0).all() and np.allclose(y.sum(axis=1), 1, atol=1e-4))
            alone = (np.arange(y.shape[1]) == number) - 1 / y.shape[1]
            leads, rows, top = (
                y - y.mean(axis=1, keepdims=True),
                np.arange(len(y)),
                scores(y, self._rule).argmax(axis=1),
            )
            leads[rows, top], leads[:, number] = leads[:, number].copy(), leads[rows, top]
            leads = np.vstack([leads, -alone if self._rule == "argmin" else alone])
            levels = y.mean() + np.array([0.0] if is_bounded else [0.0, -1e6, 1e6])
        for factor in LEADS if is_bounded else (*LEADS, *UNBOUNDED_LEADS):
            yield from (level + factor * lead for level in levels for lead in leads)


def _is_bad(condition: Condition, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[points]. Labels often lie on a limit, so a strict atom is read as written."""
    values, is_strict = condition.atom_values(x, y), [[atom.strict] for atom in condition.exact_atoms or ()]
    is_true = np.where(is_strict or False, values < 0, values <= 0)
    return np.asarray(np.any([is_true[clause].all(axis=0) for clause in condition.clauses], axis=0))


def _on_open_face(region: Region, x: np.ndarray) -> np.ndarray:
    """[points]: whether it meets a strict bound with equality. A region holds those, but the rule does not."""
    bounds = Bounds.joined(region.bounds if isinstance(region, WrittenRegion) else ())
    return np.asarray((x[:, bounds.index[bounds.strict]] == bounds.nearest[bounds.strict].astype(x.dtype)).any(axis=1))
