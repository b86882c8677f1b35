"""The normal form of a property: input regions, each with the outputs that are bad there."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vere_spec.errors import InputError
from vere_spec.spec.constraints import dense
from vere_spec.spec.formula import Atom


class EmptyRegion(InputError):
    """No point can meet the asserts. In a safety property that is a mistake; for a solver it is `unsat`."""


class UnboundedRegion(InputError):
    """The inputs reach further than a proof can."""


@dataclass(frozen=True, eq=False)
class Condition:
    """The bad case, as an `or` of clauses, each an `and` of linear atoms.

    Atom `a` is true where `on_outputs[a] @ y + on_inputs[a] @ x + offset[a] <= 0`. A strict atom is stored closed.
    Each number is the float64 nearest to the exact one. A condition has at least one clause, and no empty clause.
    """

    on_outputs: np.ndarray  # [atoms, outputs]
    on_inputs: np.ndarray | None  # [atoms, inputs]; None if no atom names an input
    offset: np.ndarray  # [atoms]
    clauses: tuple[np.ndarray, ...]  # atom indices
    written: tuple[Atom, ...] = field(default=(), kw_only=True, repr=False)

    @cached_property
    def exact_atoms(self) -> tuple[Atom, ...] | None:
        """The atoms with their exact numbers and strictness; None if the arrays were not made from `written`."""
        rows = dense([atom.outputs for atom in self.written], self.on_outputs.shape[1])
        same = np.array_equal(rows, self.on_outputs) and [float(a.offset) for a in self.written] == self.offset.tolist()
        return self.written if same else None

    @property
    def comparisons(self) -> np.ndarray:
        """[atoms]: which only say that one output is at most another."""
        pairs = (np.count_nonzero(self.on_outputs, axis=1) == 2) & (self.on_outputs.sum(axis=1) == 0)
        return pairs & (self.offset == 0) & (self.on_inputs is None or ~self.on_inputs.any(axis=1))

    def atom_values(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[atoms, points]: at most zero where the atom is true."""
        values = self.on_outputs @ y.T + self.offset[:, None]
        return values if self.on_inputs is None else values + self.on_inputs @ x.T

    def clause_margins(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[clauses, points]: at most zero where the clause is true."""
        values = self.atom_values(x, y)
        return np.stack([values[atoms].max(axis=0) for atoms in self.clauses])

    def margin(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[points]: at most zero where the point violates."""
        return self.clause_margins(x, y).min(axis=0)

    def deciding_atoms(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[clauses, points]: each clause's atom that is nearest to being false, or most false."""
        values = self.atom_values(x, y)
        return np.stack([atoms[values[atoms].argmax(axis=0)] for atoms in self.clauses])


@dataclass(frozen=True, eq=False)
class Region:
    """The inputs with `lower <= x <= upper` and `normals @ x <= limits`, and what is bad there."""

    lower: np.ndarray  # [inputs], finite
    upper: np.ndarray
    normals: np.ndarray  # [constraints, inputs]; no rows for a plain box
    limits: np.ndarray  # [constraints]
    condition: Condition
    whole: np.ndarray = field(default_factory=lambda: np.zeros(0, int), kw_only=True)
    """Indices of the inputs that take only whole values. Their bounds are whole. A prover may ignore this."""
    point: int = field(default=0, kw_only=True)
    """In a `steady` rule, the row of the point that it surrounds."""

    @property
    def free(self) -> np.ndarray:
        """Indices of the inputs that are not fixed."""
        return np.flatnonzero(self.lower < self.upper)

    @property
    def relaxed(self) -> Region:
        """With real values for every input."""
        return replace(self, whole=self.whole[:0])

    @property
    def as_written(self) -> Region:
        """With the box that its bounds state, which its linear constraints have not narrowed."""
        return self

    @cached_property
    def one_hot_groups(self) -> list[np.ndarray]:
        """The indices of each set of flags whose sum is constrained to be 1."""
        is_flag = np.isin(np.arange(len(self.lower)), self.whole) & (self.lower >= 0) & (self.upper <= 1)
        at_most, at_least = (
            {
                tuple(np.flatnonzero(row))
                for row in self.normals[self.limits == sign]
                if (row == sign * (is_flag & (row != 0))).all()
            }
            for sign in (1, -1)
        )
        return [np.array(group) for group in sorted(at_most & at_least)]

    def fractional(self, x: np.ndarray) -> np.ndarray:
        """Indices of the whole inputs that lie clearly between two of their values at the point `x`."""
        values = np.clip(x, self.lower, self.upper)[self.whole]
        return np.asarray(self.whole[np.abs(values - np.rint(values)) > 1e-4])

    def bad_case_on_box(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
        """The condition's four fields, with the input constraints as last atoms that join every clause."""
        own, atoms, extra = self.condition, len(self.condition.offset), len(self.limits)
        on_inputs = np.zeros((atoms, len(self.lower))) if own.on_inputs is None else own.on_inputs
        return (
            np.vstack([own.on_outputs, np.zeros((extra, own.on_outputs.shape[1]))]),
            np.vstack([on_inputs, self.normals]),
            np.concatenate([own.offset, -self.limits]),
            tuple(np.concatenate([clause, atoms + np.arange(extra)]) for clause in own.clauses),
        )

    def contains(self, x: np.ndarray) -> np.ndarray:
        """[points]: membership, where a bound counts as met by the nearest number of `x`'s own type."""
        lower, upper = self.lower.astype(x.dtype), self.upper.astype(x.dtype)
        inside = ((x >= lower) & (x <= upper)).all(axis=1)
        if len(self.limits):
            slack = np.finfo(x.dtype).eps * (np.abs(x) @ np.abs(self.normals).T)
            inside &= (x @ self.normals.T <= self.limits + slack).all(axis=1)
        return np.asarray(inside)
