"""The names that a VNN-LIB file declares, in either version."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from vere_spec.spec.limits import MAX_VARIABLES
from vere_spec.spec.syntax import Form, Run, Source, Term, Word

_SCALAR = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_INDEXED = re.compile(r"([^\[]*)(?:\[\s*((?:[0-9]{1,9}\s*,\s*)*[0-9]{1,9})?\s*\])?")
_ELEMENT_TYPES = ("real", "float16", "float32", "float64")
_UNSUPPORTED = {
    "declare-hidden": "hidden tensors (declare-hidden) are not supported.",
    "equal-to": "equal-to is not supported: a query may hold one network.",
    "isomorphic-to": "isomorphic-to is not supported: a query may hold one network.",
}


@dataclass(frozen=True)
class Tensor:
    name: str
    element_type: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def element(self, index: int) -> str:
        """How the file writes the element at this row-major index."""
        indices = [index // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape)]
        return f"{self.name}[{','.join(map(str, indices))}]" if indices else self.name


@dataclass(frozen=True)
class DeclaredNetwork:
    """A VNN-LIB 2.0 `declare-network`."""

    name: str
    input: Tensor
    output: Tensor


class Variables:
    """Maps a name to its variable: `i` for input i, and `~j` for output j."""

    def __init__(self, source: Source, outputs_need_declaring: bool) -> None:
        self.source = source
        self.outputs_need_declaring = outputs_need_declaring
        self.known: dict[str, int] = {}
        self.network: DeclaredNetwork | None = None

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
        if self.network:
            raise self.source.error(place, "declare-const belongs to VNN-LIB 1.0 and cannot follow declare-network.")
        if variable is None:
            raise self.source.error(place, f"{name!r} is no input (X_0, X_1...) and no output (Y_0, Y_1...).")
        if max(variable, ~variable) >= MAX_VARIABLES:
            raise self.source.error(place, f"{name} is past the limit of {MAX_VARIABLES:,} inputs or outputs.")
        self.known[name] = variable

    def declare_network(self, form: Form) -> None:
        if self.network:
            raise self.source.error(form.place, "several networks in one query are not supported.")
        if self.known:
            raise self.source.error(
                form.place, "declare-network belongs to VNN-LIB 2.0 and cannot follow declare-const."
            )
        if len(form.terms) < 2 or not isinstance(form.terms[1], Word):
            raise self.source.error(form.place, "declare-network needs a name.")
        tensors: dict[str, Tensor] = {}
        for term in form.terms[2:]:
            kind, tensor = self._tensor(term)
            if kind in tensors:
                advice = "Use VNN-LIB 1.0, whose X_i and Y_j count through them all."
                raise self.source.error(term.place, f"several {kind}s are not supported in VNN-LIB 2.0. {advice}")
            tensors[kind] = tensor
        if not self.outputs_need_declaring:
            tensors.setdefault("output", Tensor("", "real", ()))
        if len(tensors) < 2 or tensors["input"].name == tensors["output"].name:
            raise self.source.error(form.place, "a network needs a declare-input and a declare-output, named apart.")
        self.network = DeclaredNetwork(form.terms[1].text, tensors["input"], tensors["output"])

    def _tensor(self, term: Term) -> tuple[str, Tensor]:
        match term:
            case Form([Word(head), *_]) if head in _UNSUPPORTED:
                raise self.source.error(term.place, _UNSUPPORTED[head])
            case Form([Word("declare-input" | "declare-output" as head), Word(name), Word(kind), Word(size)]):
                if kind.lower() not in _ELEMENT_TYPES:
                    raise self.source.error(term.place, f"the element type {kind!r} is not supported.")
                prefix, shape = _indexed(size)
                if prefix == "" and 0 < math.prod(shape) <= MAX_VARIABLES:
                    return head.removeprefix("declare-"), Tensor(name, kind.lower(), shape)
                raise self.source.error(term.place, f"the shape must list sizes, for 1 to {MAX_VARIABLES:,} elements.")
        raise self.source.error(term.place, "expected a tensor, such as (declare-input x float32 [1,5]).")

    def find(self, name: str, place: int) -> int | None:
        if name in self.known:
            return self.known[name]
        if self.network is None:
            undeclared_output = not self.outputs_need_declaring and name.startswith("Y_")
            return _scalar(name) if undeclared_output else None
        tensor_name, indices = _indexed(name)
        for tensor in (self.network.input, self.network.output):
            if tensor.name == tensor_name:
                index = self._flat_index(tensor, indices, place)
                self.known[name] = index if tensor is self.network.input else ~index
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
        if self.network is None:
            return "real"
        return (self.network.input if variable >= 0 else self.network.output).element_type

    def input_name(self, index: int) -> str:
        return self.network.input.element(index) if self.network else f"X_{index}"

    def counts(self) -> tuple[int, int]:
        """How many inputs and outputs are declared."""
        if self.network:
            return self.network.input.size, self.network.output.size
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
