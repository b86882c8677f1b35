"""The regions that a proof must refute, where they differ from the regions that an attack searches.

An atom that is computed in floating point can be true where its exact value is false, so it is loosened by its rounding
error. That error grows with the magnitudes of its variables. The file bounds the inputs' magnitudes. The outputs' are
guessed, and the proof confirms the guess: an output beyond its guessed magnitude is added as one more bad case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from vere_spec.errors import InputError
from vere_spec.spec.discrete import without_choices
from vere_spec.spec.formula import TRUE, Atom, Bounds, Formula, Junction, join
from vere_spec.spec.narrowing import with_whole_inputs
from vere_spec.spec.normal_form import NormalForm
from vere_spec.spec.property import Property
from vere_spec.spec.query import Query
from vere_spec.spec.region import EmptyRegion, Region, UnboundedRegion
from vere_spec.spec.typed import RoundedAtom, computed_outputs

Limit = Callable[[int, int], float]
"""Given an output's index and a sign, what their product cannot exceed."""


def searched_regions(query: Query) -> tuple[tuple[Region, ...], tuple[str, ...]]:
    """The regions in exact arithmetic, with their notices. If only rounding makes them valid, the loosened ones."""
    form = NormalForm(query)
    try:
        return form.regions(), form.notices()
    except InputError:
        if not query.rounds_arithmetic:
            raise
    return _regions(query, lambda sizes: query.with_atoms(lambda atom: _loosened(query, atom, sizes, {}))), ()


def covering(prop: Property, outputs: np.ndarray, limit: Limit) -> Property:
    """The property with regions whose refutation proves it. That is `prop` itself where its own regions do.

    `outputs` [points, outputs] is a sample of the model's.
    """
    if (query := prop.query) is None:
        return prop
    atoms = [part for part in _leaves(query.written) if isinstance(part, Atom)]
    rounded = [atom for atom in atoms if isinstance(atom, RoundedAtom)]
    if not rounded and all(_within(atom, limit) is atom for atom in atoms):
        return prop
    degree = max(map(len, prop.monomials), default=1)
    output_sizes = _guessed_sizes(rounded, outputs[:, : prop.outputs - len(prop.monomials)], degree)
    too_large = (
        Atom((), ((j, Fraction(sign)),), Fraction(size), False) for j, size in output_sizes.items() for sign in (1, -1)
    )
    beyond = join(False, too_large)

    def formula(sizes: np.ndarray) -> Formula:
        def loosened(atom: Atom) -> Formula:
            return _loosened(query, _within(atom, limit), sizes, output_sizes)

        if not output_sizes:
            return query.with_atoms(loosened)
        inputs = query.with_atoms(lambda atom: TRUE if atom.outputs or computed_outputs(atom) else loosened(atom))
        return join(False, [query.with_atoms(loosened), join(True, [inputs, beyond])])

    whole = np.setdiff1d(prop.regions[0].whole, without_choices(query.formula)[1])  # a loosened choice is no point
    return with_whole_inputs(replace(prop, regions=_regions(query, formula), query=None), whole)


def reachable(prop: Property, limit: Limit) -> Property:
    """For a repair to aim at: outputs that sit at their limits are as far from a strict atom there as they can be."""
    query = prop.query
    return prop if query is None or query.rounds_arithmetic else covering(prop, np.zeros((0, prop.outputs)), limit)


def _within(atom: Atom, limit: Limit) -> Atom:
    """If no output within its limits meets a strict atom, move the atom well beyond them so that bounds refute it.

    Provers read `<` as `<=` and allow for rounding, so they could not refute it unmoved.
    """
    if not atom.strict or atom.inputs or isinstance(atom, RoundedAtom):
        return atom
    ends = [(abs(factor), limit(index, 1 if factor < 0 else -1)) for index, factor in atom.outputs]
    if not all(np.isfinite(end) for _, end in ends) or atom.offset < sum(a * Fraction(end) for a, end in ends):
        return atom
    return replace(atom, offset=atom.offset + sum(a * (1 + abs(Fraction(end))) for a, end in ends))


def _loosened(query: Query, atom: Atom, input_sizes: np.ndarray, output_sizes: dict[int, float]) -> Formula:
    """The atom loosened by its rounding error. An output with no size counts as 0, or as unbounded if all cancel."""
    if not isinstance(atom, RoundedAtom):
        return atom
    unknown = 0.0 if atom.outputs else np.inf
    error = atom.error(lambda i: input_sizes.item(i) if i >= 0 else output_sizes.get(~i, unknown))
    return TRUE if error is None else query.linear_atom(atom, error)


def _guessed_sizes(atoms: list[RoundedAtom], outputs: np.ndarray, degree: int) -> dict[int, float]:
    """For each output in a rounded atom, well above the sample's largest: 7, 64 or 10,000 times, by its type.

    The factor is the fourth root of 1 / u, so that the size is easy to prove and its error still small.
    The variables of a product share it.
    """
    seen = float(np.abs(outputs[np.isfinite(outputs)]).max(initial=0)) or 1.0
    return {
        index: min(seen * (float(np.finfo(atom.kind).eps) / 2) ** (-0.25 / degree), float(np.finfo(atom.kind).max))
        for atom in atoms
        for index in computed_outputs(atom)
    }


def _regions(query: Query, formula: Callable[[np.ndarray], Formula]) -> tuple[Region, ...]:
    """The regions of `formula(sizes)`, for sizes [inputs] that no input of those regions exceeds.

    The sizes are those that hold without the help of any rounded atom. Where only such atoms bound an input, its size
    doubles until they fit inside. Then no branch may be empty, since the errors at larger inputs could fill it.
    """
    sizes = written_sizes(query)
    with suppress(UnboundedRegion):
        if query.rounds_arithmetic:
            exact = query.with_atoms(lambda atom: TRUE if isinstance(atom, RoundedAtom) else atom)
            sizes = _sizes(NormalForm(query, exact).regions())
        return NormalForm(query, formula(sizes)).regions()
    rounded = (atom for atom in _leaves(query.written) if isinstance(atom, RoundedAtom))
    cancels = any(not atom.inputs and not atom.outputs for atom in rounded)
    with suppress(EmptyRegion):
        while True:
            regions = (form := NormalForm(query, formula(sizes))).regions()
            if cancels or form.notices():
                break
            if (sizes >= (reached := _sizes(regions))).all():
                return regions
            sizes = np.where(reached > sizes, 2 * reached, sizes)
    cause = "rounding may let distant inputs meet a branch that is otherwise empty. Give every input both bounds."
    raise query.source.error(None, cause, UnboundedRegion)


def written_sizes(query: Query) -> np.ndarray:
    """[inputs]: the largest magnitude of a bound on each."""
    sizes = np.zeros(query.inputs)
    for bounds in (part for part in _leaves(query.written) if isinstance(part, Bounds)):
        np.maximum.at(sizes, bounds.index, np.abs(bounds.nearest))
    return sizes


def _sizes(regions: tuple[Region, ...]) -> np.ndarray:
    return np.asarray(np.max([np.maximum(-region.lower, region.upper) for region in regions], axis=0))


def _leaves(formula: Formula) -> Iterator[Atom | Bounds]:
    if isinstance(formula, Junction):
        for part in formula.parts:
            yield from _leaves(part)
    else:
        yield formula
