"""The names that a VNN-LIB file declares, in either version."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vere_spec.spec.declaration import ELEMENT_TYPES, Declaration, DeclaredNetwork, Monomial, Tensor
from vere_spec.spec.limits import MAX_DEGREE, MAX_MONOMIALS, MAX_VARIABLES
from vere_spec.spec.syntax import Form, Run, Source, Term, Word

_SCALAR = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_INDEXED = re.compile(r"([^\[\s]*)\s*(?:\[\s*((?:[0-9]{1,9}\s*,\s*)*[0-9]{1,9})?\s*\])?")
_ROLES = ("declare-input", "declare-hidden", "declare-output")


class Variables:
    """Maps a name to its variable: `i` for input i, and `~j` for output j."""

    def __init__(self, source: Source, outputs_need_declaring: bool) -> None:
        self.source = source
        self.outputs_need_declaring = outputs_need_declaring
        self.known: dict[str, int] = {}
        self.networks: list[DeclaredNetwork] = []
        self._tensors: dict[str, tuple[Tensor, bool]] = {}  # and whether it is an input
        self._input_types: list[str] = []
        self._output_types: list[str] = []
        self._sources = np.zeros(0, int)
        self._monomials: list[Monomial] = []
        self._monomial_numbers: dict[Monomial, int] = {}

    @property
    def is_version_2(self) -> bool:
        return any(network.name for network in self.networks)

    @property
    def declaration(self) -> Declaration | None:
        """None for VNN-LIB 1.0 without products."""
        return Declaration(tuple(self.networks), self._sources, tuple(self._monomials)) if self.networks else None

    def declare_run(self, run: Run) -> None:
        for match in re.finditer(r"[XY]_\d+", run.text):
            self._declare(match[0], run.place + match.start())

    def declare_scalar(self, form: Form) -> None:
        match form.terms:
            case [Word("declare-const"), Word() as name, Word() as sort] | [
                Word("declare-fun"),
                Word() as name,
                Form([]),
                Word() as sort,
            ]:
                if sort.text != "Real":
                    raise self.source.error(sort.place, f"the sort {sort.text!r} is not supported, only Real.")
                self._declare(name.text, name.place)
            case _:
                raise self.source.error(form.place, "a declaration should read (declare-const X_0 Real).")

    def _declare(self, name: str, place: int) -> None:
        variable = _scalar(name)
        if self.networks and not self.is_version_2:
            raise self.source.error(place, f"declare {name} in front of the first product of variables.")
        if self.networks:
            raise self.source.error(place, "declare-const belongs to VNN-LIB 1.0 and cannot follow declare-network.")
        if variable is None:
            raise self.source.error(place, f"{name!r} is no input (X_0, X_1...) and no output (Y_0, Y_1...).")
        if max(variable, ~variable) >= MAX_VARIABLES:
            raise self.source.error(place, f"{name} is past the limit of {MAX_VARIABLES:,} inputs or outputs.")
        self.known[name] = variable

    def declare_network(self, form: Form) -> None:
        if self.known:
            earlier = "an assert" if self.networks else "declare-const"
            raise self.source.error(form.place, f"declare-network belongs to VNN-LIB 2.0 and cannot follow {earlier}.")
        if len(form.terms) < 2 or not isinstance(form.terms[1], Word):
            raise self.source.error(form.place, "declare-network needs a name.")
        name, terms, earlier_names = form.terms[1].text, form.terms[2:], [network.name for network in self.networks]
        if name in earlier_names:
            raise self.source.error(form.place, f"the network {name!r} is already declared.")
        relation = {}
        match terms:
            case [Form([Word("equal-to" | "isomorphic-to" as head), Word(other, place)]), *terms]:
                if other not in earlier_names:
                    raise self.source.error(place, f"{head} must name a network that is declared before this one.")
                relation[head.replace("-", "_")] = other
        read = [self._tensor(term) for term in terms]
        inputs, hidden, outputs = (
            tuple(self._placed(tensor, role == _ROLES[0], form.place) for head, tensor in read if head == role)
            for role in _ROLES
        )
        if not inputs or (not outputs and self.outputs_need_declaring):
            raise self.source.error(form.place, "a network needs a declare-input and a declare-output, named apart.")
        self.networks.append(DeclaredNetwork(name, inputs, hidden, outputs, **relation))
        self._sources = np.arange(len(self._input_types))

    def _tensor(self, term: Term) -> tuple[str, Tensor]:
        match term:
            case Form([Word(head), Word(name), Word(typed), *rest]) if (
                head in _ROLES and len(rest) == (head == "declare-hidden") and all(isinstance(w, Word) for w in rest)
            ):
                kind, shape = _indexed(typed)
                if kind is None or not 0 < math.prod(shape) <= MAX_VARIABLES:
                    cause = f"the shape must list sizes, for 1 to {MAX_VARIABLES:,} elements."
                    raise self.source.error(term.place, cause)
                if kind.lower() not in ELEMENT_TYPES:
                    raise self.source.error(term.place, f"the element type {kind!r} is not supported.")
                onnx_name = "".join(word.text.strip('"') for word in rest if isinstance(word, Word))
                if "[" in typed:
                    return head, Tensor(name, kind.lower(), shape, onnx_name=onnx_name)
        raise self.source.error(
            term.place,
            'expected a tensor, such as (declare-input x float32 [1,5]) or (declare-hidden h real [3] "name").',
        )

    def _placed(self, tensor: Tensor, is_input: bool, place: int) -> Tensor:
        types = self._input_types if is_input else self._output_types
        if tensor.name in self._tensors:
            raise self.source.error(place, f"{tensor.name!r} is declared twice. Tensors must be named apart.")
        if len(types) + tensor.size > MAX_VARIABLES:
            raise self.source.error(place, f"{tensor.name} is past the limit of {MAX_VARIABLES:,} inputs or outputs.")
        tensor = replace(tensor, start=len(types))
        types += [tensor.element_type] * tensor.size
        self._tensors[tensor.name] = tensor, is_input
        return tensor

    def identify(self, pairs: Iterable[tuple[Word, Word]]) -> None:
        """Make one variable of each pair that names two inputs of one type. No assert may have been read yet."""
        parents = list(range(len(self._sources)))

        def root(index: int) -> int:
            while parents[index] != index:
                parents[index] = parents[parents[index]]
                index = parents[index]
            return index

        for pair in pairs:
            inputs = [i for word in pair if (i := self.find(*word)) is not None and i >= 0]
            if len(inputs) == 2 and len(set(map(self.element_type, inputs))) == 1:
                first, second = sorted(map(root, inputs))
                parents[second] = first
        kept, self._sources = np.unique([root(index) for index in range(len(parents))], return_inverse=True)
        self._input_types = [self._input_types[index] for index in kept.tolist()]
        self.known.clear()

    def factors(self, variable: int) -> Monomial:
        number = ~variable - len(self._output_types)
        return self._monomials[number] if self.networks and number >= 0 else (variable,)

    def product(self, first: int, second: int, place: int) -> int:
        """The output that stands for a product of two variables. That takes a VNN-LIB 1.0 file for one real network."""
        if not self.networks:
            x, y = (
                self._placed(Tensor(name, "real", (size,)), name == "X", place)
                for name, size in zip("XY", self.counts(), strict=True)
            )
            self.networks, self._sources = [DeclaredNetwork("", (x,), (), (y,))], x.indices
        monomial = tuple(sorted(self.factors(first) + self.factors(second)))
        number = self._monomial_numbers.setdefault(monomial, len(self._monomials))
        if number >= MAX_MONOMIALS or len(monomial) > MAX_DEGREE:
            limit = f"{MAX_MONOMIALS:,} products of variables, with {MAX_DEGREE} factors each"
            raise self.source.error(place, f"multiplied out, the terms go past the limit of {limit}.")
        if number == len(self._monomials):
            self._monomials.append(monomial)
        return ~(len(self._output_types) + number)

    def find(self, name: str, place: int) -> int | None:
        if name in self.known:
            return self.known[name]
        if not self.networks:
            undeclared_output = not self.outputs_need_declaring and name.startswith("Y_")
            return _scalar(name) if undeclared_output else None
        tensor_name, indices = _indexed(name)
        if tensor_name in self._tensors:
            tensor, is_input = self._tensors[tensor_name]
            index = tensor.start + self._flat_index(tensor, indices, place)
            self.known[name] = self._sources.item(index) if is_input else ~index
        return self.known.get(name)

    def _flat_index(self, tensor: Tensor, indices: tuple[int, ...], place: int) -> int:
        if len(indices) != len(tensor.shape) or any(map(int.__ge__, indices, tensor.shape)):
            raise self.source.error(
                place, f"{tensor.name} has shape {list(tensor.shape)}, so it has no element {list(indices)}."
            )
        flat = 0
        for index, size in zip(indices, tensor.shape, strict=True):
            flat = flat * size + index
        return flat

    def element_type(self, variable: int) -> str:
        if not self.networks:
            return "real"
        return self._input_types[variable] if variable >= 0 else self._output_types[~variable]

    def input_name(self, index: int) -> str:
        if not self.is_version_2:
            return f"X_{index}"
        index = int((self._sources == index).argmax())
        tensor = next(t for t, is_input in self._tensors.values() if is_input and index < t.start + t.size)
        return tensor.element(index - tensor.start)

    def counts(self) -> tuple[int, int]:
        """How many inputs and outputs there are."""
        if self.networks:
            return len(self._input_types), len(self._output_types) + len(self._monomials)
        inputs = sum(variable >= 0 for variable in self.known.values())
        outputs = len(self.known) - inputs
        for letter, count in (("X", inputs), ("Y", outputs if self.outputs_need_declaring else 0)):
            for index in range(count):
                if f"{letter}_{index}" not in self.known:
                    raise self.source.error(None, f"{letter}_{index} is not declared. Count from 0, with no gaps.")
        return inputs, outputs


def _scalar(name: str) -> int | None:
    match = _SCALAR.fullmatch(name)
    return None if match is None else int(match[2]) if match[1] == "X" else ~int(match[2])


def _indexed(text: str) -> tuple[str | None, tuple[int, ...]]:
    """`x[0,3]` as its name and its indices; no name if it is malformed."""
    match = _INDEXED.fullmatch(text)
    if match is None:
        return None, ()
    return match[1], tuple(map(int, match[2].split(","))) if match[2] else ()
