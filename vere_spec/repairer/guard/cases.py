"""The bad cases of all properties in one table, with each atom and clause once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from vere_spec.errors import InputError
from vere_spec.spec.constraints import dense
from vere_spec.spec.formula import Atom
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region


@dataclass(frozen=True, eq=False)
class Case:
    prop: Property
    region: Region
    clauses: frozenset[int]


@dataclass(frozen=True, eq=False)
class Cases:
    cases: tuple[Case, ...]
    clauses: tuple[tuple[int, ...], ...]
    atoms: tuple[Atom, ...]

    @classmethod
    def of(cls, properties: Sequence[Property]) -> Cases:
        atoms: dict[Atom, int] = {}
        clauses: dict[tuple[int, ...], int] = {}
        cases = []
        for prop in sorted(properties, key=lambda prop: prop.name):
            if prop.relation:
                raise InputError(
                    f"{prop.path}: {prop.title} compares two runs, and a guard sees only one. Use --method auto, or "
                    "guard for the other rules alone."
                )
            for region in prop.regions:
                written = region.condition.exact_atoms
                if written is None or (prop.query and prop.query.rounds_arithmetic):
                    raise InputError(
                        f"{prop.path}: computes in a floating-point type, which a guard cannot follow. "
                        "Declare its tensors real."
                    )
                numbers = [atoms.setdefault(atom, len(atoms)) for atom in written]
                own = (tuple(sorted(numbers[atom] for atom in clause)) for clause in region.condition.clauses)
                cases.append(Case(prop, region, frozenset(clauses.setdefault(each, len(clauses)) for each in own)))
        return cls(tuple(cases), tuple(clauses), tuple(atoms))

    @property
    def outputs(self) -> int:
        return self.cases[0].prop.outputs

    @cached_property
    def on_outputs(self) -> np.ndarray:
        """[atoms, outputs]"""
        return dense([atom.outputs for atom in self.atoms], self.outputs)

    @cached_property
    def named(self) -> np.ndarray:
        """The inputs that atoms name."""
        return np.unique([index for atom in self.atoms for index, _ in atom.inputs]).astype(int)

    @cached_property
    def on_inputs(self) -> np.ndarray:
        """[atoms, named inputs]"""
        places = {index: place for place, index in enumerate(self.named.tolist())}
        return dense([tuple((places[i], factor) for i, factor in atom.inputs) for atom in self.atoms], len(places))

    @cached_property
    def offset(self) -> np.ndarray:
        return np.array([float(atom.offset) for atom in self.atoms])

    @cached_property
    def is_bound(self) -> np.ndarray:
        """[atoms]: whether it compares one output with a number."""
        return np.array([len(atom.outputs) == 1 and not atom.inputs for atom in self.atoms])

    @cached_property
    def is_comparison(self) -> np.ndarray:
        """[atoms]: whether it compares one output with another."""
        pairs = (
            [factor for _, factor in atom.outputs] if not (atom.inputs or atom.offset) else [] for atom in self.atoms
        )
        return np.array([len(pair) == 2 and not sum(pair) for pair in pairs])

    @cached_property
    def is_sum(self) -> np.ndarray:
        """[atoms]: whether testing it takes arithmetic, which rounds."""
        return np.asarray(~self.is_bound & ~self.is_comparison)

    def pinned(self, probabilities: np.ndarray) -> np.ndarray:
        """[atoms]: strict bounds that may leave just their limit, as another or a probability's range ends there."""
        sides = {
            number: (j, factor > 0, -atom.offset / factor)
            for number, atom in enumerate(self.atoms)
            for j, factor in (atom.outputs if self.is_bound[number] and atom.strict else ())
        }
        ends = ((j, limit == 0, Fraction(limit)) for j in np.flatnonzero(probabilities).tolist() for limit in (0, 1))
        known = {*sides.values(), *ends}
        numbers = [number for number, (j, is_below, limit) in sides.items() if (j, not is_below, limit) in known]
        return np.isin(np.arange(len(self.atoms)), numbers)
