"""Which tensors a graph's last tests may pass on in one box.

Each clause of the bad case is a hypothesis on the tensor that a choice passes on, and so is that some entry is NaN or
out of range. The choice's test is evaluated under each, in three-valued logic. A hypothesis that would make the test
choose the other tensor is refuted. What is left must be refuted further back, or by outputs that depend on the inputs
alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np

from vere_spec.bounds.sums import ONE, TINY, Box, Fact, Form, Sum
from vere_spec.network.ports import Port
from vere_spec.network.rounding import Arithmetic, cast_box
from vere_spec.network.tail import Entries, Tail
from vere_spec.spec.formula import Atom
from vere_spec.spec.region import Region

FALSE, UNKNOWN, TRUE = np.arange(3, dtype=np.int8)
"""So ordered, `and` is the minimum and `or` the maximum."""
MOST_TERMS = 2**16
"""A product with more weights than this is taken to give any value."""

Value = np.ndarray | None
"""What is known of a tensor, by the array's type: truth values (int8, with a last axis for the hypotheses or of
size 1), variables (int64), constants (float64) or `Sum`s (objects). None if nothing is."""

EXACT = (np.dtype(np.float32), np.dtype(np.float64))
"""onnxruntime holds a float16 tensor in float32, so a test could see other digits than the output has."""
_CONNECTIVES = {"And": np.minimum, "Min": np.minimum, "Or": np.maximum, "Max": np.maximum}


def value_range(kind: np.dtype) -> float:
    """Values below this size are in range: sums of them do not overflow."""
    return 2.0 ** (np.finfo(kind).maxexp // 2)


def seen_box(region: Region, ports: Sequence[Port]) -> tuple[np.ndarray, np.ndarray]:
    """A box that holds the region's inputs after the cast to each port's type, also if subnormals are flushed."""
    lower, upper = region.lower.copy(), region.upper.copy()
    for port in (port for port in ports if not port.is_integer):
        at, tiny = port.indices, np.finfo(np.promote_types(port.kind, np.float32)).tiny
        low, high = cast_box(lower[at], upper[at], port.kind)
        lower[at], upper[at] = (
            np.where((low > 0) & (low < tiny), 0, low),
            np.where((-tiny < high) & (high < 0), 0, high),
        )
    return lower, upper


class Part:
    """One box of a region. The variables are the inputs, and after them the entries of the tensor being tested."""

    def __init__(
        self,
        tail: Tail,
        region: Region,
        arithmetic: Arithmetic,
        atoms: Sequence[Atom],
        constraints: Sequence[Atom],
        start: Entries,
    ) -> None:
        self.tail, self.atoms, self.clauses, self._start = tail, atoms, region.condition.clauses, start
        self.is_real, self.inputs = arithmetic == "real", len(region.lower)
        self.lower, self.upper = (region.lower, region.upper) if self.is_real else seen_box(region, tail.inputs)
        self.limit = Fraction(value_range(tail.examples[start.tensor].dtype))
        self.coarsest = min((e.dtype for e in tail.examples.values() if e.dtype in EXACT), key=lambda k: k.itemsize)
        self.box = Box(cache(self._range), Fraction(float(np.finfo(self.coarsest).eps)) / 2)
        self._constraints, self.known = constraints, dict[str, Value]()

    @cached_property
    def constraints(self) -> list[Fact]:
        return [self.fact(atom, ()) for atom in self._constraints]

    def _range(self, variable: int) -> tuple[Fraction, Fraction]:
        if variable >= self.inputs:
            return (Fraction(1), Fraction(1)) if variable == ONE else (-self.limit, self.limit)
        low, high = np.nextafter([self.lower[variable], self.upper[variable]], [-np.inf, np.inf])
        return Fraction(low), Fraction(high)

    def fact(self, atom: Atom, outputs: Sequence[int]) -> Fact:
        """About the inputs as cast, and the variables `outputs` that stand for each `Y_j`."""
        form: Form = defaultdict(Fraction, {ONE: atom.offset, **dict(atom.inputs)})
        for index, factor in atom.outputs:
            form[outputs[index]] += factor
        for index, factor in atom.inputs:
            port = next(port for port in self.tail.inputs if index < port.start + port.size)
            if not port.is_integer:
                eps, tiny = (Fraction(float(limit)) for limit in (np.finfo(port.kind).eps, np.finfo(port.kind).tiny))
                form[~index] -= abs(factor) * eps
                form[ONE] -= abs(factor) * tiny
        return Fact(dict(form), atom.strict)

    def is_negative(self, form: Form, or_zero: bool) -> bool:
        return any(self.box.is_negative(form, or_zero, fact) for fact in (None, *self.constraints))

    def unproved_ends(self) -> list[Entries]:
        if not np.abs([self.lower, self.upper]).max() < float(np.finfo(self.coarsest).max):
            return [self._start]
        if any(self.box.is_negative({key: -f for key, f in fact.form.items()}, False) for fact in self.constraints):
            return []  # the box holds no point of the region
        ends, pending = [], [(self._start, np.ones(len(self.clauses) + 1, bool))]
        while pending:
            entries, is_open = pending.pop()
            origin = self.tail.origin(entries)
            if not origin or not (choice := self.tail.choice(origin)):
                if entries.tensor not in self.tail.of_inputs or (is_open & ~self._refuted_by_value(entries)).any():
                    ends.append(entries)
                continue
            for side, excluded in ((choice.otherwise, TRUE), (choice.chosen, FALSE)):
                refuted = _Evaluation(self, side).refutes(choice.test, excluded)
                # The clauses are evaluated for entries that are in range, so they count only with that hypothesis.
                if (left := is_open & ~(refuted & refuted[-1])).any():
                    pending.append((side, left))
        return ends

    def _refuted_by_value(self, entries: Entries) -> np.ndarray:
        """[hypotheses], for outputs that are sums of inputs."""
        value = _Evaluation(self, entries).computed(entries.tensor)
        if value is None or value.dtype == np.int8:
            return np.zeros(len(self.clauses) + 1, bool)
        outputs = _sums(value.ravel()[entries.places], self.inputs)

        @cache
        def is_false(number: int) -> bool:
            atom = self.atoms[number]
            rest = Sum(tuple(self.fact(replace(atom, outputs=()), ()).form.items()))
            negated = self.box.above([(-1, rest), *((-factor, outputs[j]) for j, factor in atom.outputs)])
            return self.is_negative(negated, atom.strict)

        in_range = all(2 * self.box.magnitude(output) < self.limit for output in outputs)
        return np.array([*(any(map(is_false, clause.tolist())) for clause in self.clauses), in_range])


class _Evaluation:
    """What is known of the tail's tensors in one box, under each hypothesis on the tensor `tested`."""

    def __init__(self, part: Part, tested: Entries) -> None:
        self._part, self._tail, self._box, self._tested = part, part.tail, part.box, tested
        example = part.tail.examples[tested.tensor]
        self._unknowns = part.inputs + np.arange(example.size, dtype=np.int64).reshape(example.shape)
        self._known: dict[str, Value] = {tested.tensor: self._unknowns}
        self._is_absurd = np.zeros(len(part.clauses) + 1, bool)
        self._shared = part.tail.of_inputs - part.tail.readers(tested.tensor)
        """These are the same whichever tensor is tested."""

    @cached_property
    def _facts(self) -> dict[frozenset[int], list[tuple[Fact, list[int]]]]:
        """Each atom with the clauses that have it, by the unknowns that it names."""
        part, facts, owners = self._part, defaultdict(list), defaultdict(list)
        for number, clause in enumerate(part.clauses):
            for atom in clause.tolist():
                owners[atom].append(number)
        outputs = (part.inputs + self._tested.places).tolist()
        for atom, clauses in owners.items():
            fact = part.fact(part.atoms[atom], outputs)
            facts[self._unknowns_in(fact.form)].append((fact, clauses))
        return facts

    def _unknowns_in(self, form: Form) -> frozenset[int]:
        return frozenset(key for key in form if self._part.inputs <= key < ONE)

    def refutes(self, test: str, excluded: np.int8) -> np.ndarray:
        """[hypotheses]: those that give the test the truth value that is `excluded`, or contradict themselves."""
        value = self.of(test)
        return self._is_absurd | (value is not None and value.dtype == np.int8 and value.ravel() == excluded)

    def of(self, name: str) -> Value:
        known = self._part.known if name in self._shared else self._known
        if name not in known:
            example, value = self._tail.examples[name], self.computed(name)
            known[name] = np.full((*example.shape, 1), UNKNOWN) if value is None and example.dtype == bool else value
        return known[name]

    def computed(self, name: str) -> Value:
        tail, example = self._tail, self._tail.examples[name]
        if port := next((port for port in tail.inputs if port.name == name), None):
            return port.indices.reshape(port.shape).astype(np.int64)
        if name in tail.constants:
            is_plain = example.dtype in EXACT and np.isfinite(example).all()
            is_normal = is_plain and not ((example != 0) & (np.abs(example) < np.finfo(example.dtype).tiny)).any()
            return example.astype(np.float64) if is_normal else None
        node = tail.nodes.get(name)
        if not node or node.op_type == "Where" or example.dtype == np.float16:
            return None
        kind, sources = node.op_type, tail.sources(name)
        values: list[Any] = []
        for source in sources or node.input[: 1 if kind.startswith("Reduce") else None]:
            values.append(self.of(source))
            if values[-1] is None:
                return None
        if all(value.dtype == np.int8 for value in values):
            return self._logic(name, values)
        if kind == "Greater" and values[0].dtype == np.int8 and values[1].dtype == np.float64:
            return values[0] if values[1].size == 1 and 0 < values[1].item() < 1 and not values[1].ndim else None
        if any(value.dtype == np.int8 for value in values):
            return None
        if sources:
            alike = len({value.dtype for value in values}) == 1
            return tail.moved(name, values if alike else [_sums(value, self._part.inputs) for value in values])
        if kind in ("Less", "Greater"):
            return self._less(*np.broadcast_arrays(*values[:: 1 if kind == "Less" else -1]))
        if kind == "Abs" and example.dtype in EXACT:  # that of the lowest integer is negative
            sums = _sums(values[0], self._part.inputs)
            is_plain = all(len(value.terms) == 1 and not value.has_factors for value in sums.flat)
            return np.vectorize(_absolute, [object])(sums) if is_plain else None
        return self._arithmetic(name, values) if example.dtype in EXACT else None

    def _logic(self, name: str, values: list[np.ndarray]) -> Value:
        """A truth value that is cast to a number stays one."""
        tail, kind = self._tail, self._tail.nodes[name].op_type
        if tail.sources(name):
            width = max(value.shape[-1] for value in values)
            return tail.moved(name, [np.broadcast_to(value, (*value.shape[:-1], width)) for value in values])
        if kind in _CONNECTIVES:
            return reduce(_CONNECTIVES[kind], values)
        if kind.startswith("Reduce") and (axes := tail.axes(name)) and values[0].size:
            reduced = _CONNECTIVES[kind.removeprefix("Reduce")].reduce(values[0], axes)
            return reduced.reshape(*tail.examples[name].shape, -1)
        return {"Cast": values[0], "Not": TRUE - values[0]}.get(kind)

    def _arithmetic(self, name: str, values: list[np.ndarray]) -> Value:
        """Only one constant multiplies each term, so no reordering can enlarge what underflow has lost."""
        node, inputs = self._tail.nodes[name], self._part.inputs
        if node.op_type == "Cast":
            given, result = (self._tail.examples[tensor].dtype for tensor in (node.input[0], name))
            if values[0].dtype != np.int64 or (values[0] >= inputs).any():
                return None  # casts of computed values may cancel
            if given.kind != "f" or given.itemsize <= result.itemsize:  # integer inputs are at most 2^24
                return values[0]
            sums = np.vectorize(lambda value: replace(value, roundings=1), [object])(_sums(values[0], inputs))
        elif node.op_type == "Add":
            sums = np.vectorize(_added, [object])(*(_sums(value, inputs) for value in values))
        elif node.op_type == "MatMul" and values[1].dtype == np.float64 and values[1].ndim == 2:
            if np.count_nonzero(values[1]) > MOST_TERMS or not values[0].size:
                return None
            rows = _sums(values[0], inputs).reshape(-1, len(values[1]))
            if any(value.has_factors for value in rows.flat):
                return None
            sums = np.array([_products(row, values[1]) for row in rows]).reshape(self._tail.examples[name].shape)
        else:
            return None
        ceiling = Fraction(float(np.finfo(self._tail.examples[name].dtype).max)) / 4
        is_bounded = (2 * s.roundings * self._box.unit < 1 and self._box.magnitude(s) < ceiling for s in sums.flat)
        return sums if all(is_bounded) else None

    def _less(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        part, sides = self._part, (left, right)
        if {side.dtype.kind for side in sides} == {"i", "f"} and all(
            (side < part.inputs).all() for side in sides if side.dtype.kind == "i"
        ):
            (least, most), (low, high) = (
                (part.lower[side], part.upper[side]) if side.dtype.kind == "i" else (side, side) for side in sides
            )
            never = least > high if part.is_real else least >= high  # an exact bound may lie a hair further out
            return np.where(most < low, TRUE, np.where(never, FALSE, UNKNOWN))[..., None]
        pairs = zip(*(_sums(side, part.inputs).flat for side in sides), strict=True)
        return np.array([self._is_less(*pair) for pair in pairs], np.int8).reshape(*left.shape, len(part.clauses) + 1)

    def _is_less(self, left: Sum, right: Sum) -> np.ndarray:
        """[hypotheses]"""
        truth, box = np.full(len(self._part.clauses) + 1, UNKNOWN), self._box
        reads_unknowns = left.reads_unknowns or right.reads_unknowns
        for result, sign in ((TRUE, 1), (FALSE, -1)):
            form, or_zero = box.above([(sign, left), (-sign, right)]), result == FALSE
            if not reads_unknowns and self._part.is_negative(form, bool(or_zero)):
                truth[:] = result
            for fact, clauses in self._facts.get(self._unknowns_in(form), ()) if reads_unknowns else ():
                if box.is_negative(form, bool(or_zero), fact):
                    self._is_absurd[clauses] |= truth[clauses] == TRUE - result
                    truth[clauses] = result
        if (
            self._is_total_size(left)
            and not right.reads_unknowns
            and 2 * box.magnitude(right) + TINY <= self._part.limit
        ):
            truth[-1] = FALSE
        return truth

    def _is_total_size(self, value: Sum) -> bool:
        """Whether it adds up the sizes of all unknowns. Rounding is monotone, so it is NaN or at least each of them."""
        return not value.has_factors and {~key for key, _ in value.terms} == set(self._unknowns.ravel().tolist())


def _sums(values: np.ndarray, inputs: int) -> np.ndarray:
    def as_sum(value: Any) -> Sum:
        if values.dtype == np.int64:
            return Sum(((int(value), Fraction(1)),), reads_unknowns=value >= inputs)
        return Sum(((ONE, Fraction(value)),))

    return values if values.dtype == object else np.vectorize(as_sum, [object])(values)


def _absolute(variable: Sum) -> Sum:
    ((key, factor),) = variable.terms
    return replace(variable, terms=((min(key, ~key), factor),))


def _added(left: Sum, right: Sum) -> Sum:
    roundings = left.roundings + right.roundings + 1
    return Sum(left.terms + right.terms, roundings, left.reads_unknowns or right.reads_unknowns)


def _products(row: np.ndarray, weights: np.ndarray) -> list[Sum]:
    """A zero weight adds an exact zero."""
    reads_unknowns, found = any(value.reads_unknowns for value in row), []
    for column in weights.T:
        used = np.flatnonzero(column)
        terms = tuple((key, Fraction(column[i])) for i in used for key, _ in row[i].terms)
        found.append(Sum(terms, len(used) + sum(row[i].roundings for i in used), reads_unknowns))
    return found
