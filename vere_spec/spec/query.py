"""Translates a parsed VNN-LIB file into one exact formula in negation normal form."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import pairwise

import numpy as np

from vere_spec.spec.declaration import FLOAT_TYPES, INTEGER_TYPES
from vere_spec.spec.formula import FALSE, LARGEST, SMALLEST, TRUE, Atom, Bounds, Formula, Junction, exact, join
from vere_spec.spec.limits import MAX_BRANCHES, MAX_DIGITS, MAX_TERMS
from vere_spec.spec.syntax import COMPARISON, Form, Run, Source, Term, Word, comparison_form, one_by_one, parse
from vere_spec.spec.typed import NEGATE, Postfix, RoundedAtom, has_arithmetic, nearest
from vere_spec.spec.variables import Variables

Linear = dict[int | None, Fraction]
"""A sum: each variable's coefficient, and the constant under None."""

_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?0*[0-9]{1,3})?|[0-9]+/0*[1-9][0-9]*)")
_MODEST_NUMBER = re.compile(r"[+-]?[0-9]{1,40}+(?:\.[0-9]{0,200}+)?(?:[eE][+-]?[0-9]{1,2})?")
_IGNORED = {"set-logic", "set-info", "set-option", "get-model", "get-value", "get-info", "echo", "exit"}
_COMPARISONS = {"<=", "<", ">=", ">", "=", "==", "!=", "distinct"}
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<="}
_INTEGER_WEIGHT = 2**32
"""Bounded integers stay far below 2^31, so an int64 term whose factors add up to less cannot overflow."""
_ZERO, _ONE = Fraction(0), Fraction(1)


class Query:
    """Reads a file's commands into `formula`. With `inputs_only`, every atom over an output counts as true."""

    def __init__(self, source: Source, inputs_only: bool = False, variables: Variables | None = None) -> None:
        """A source that comes with its `variables` is no VNN-LIB, and is not parsed."""
        self.skips_empty_boxes = False
        """Otherwise an `and` whose own bounds contradict each other is taken for a mistake."""
        self.source = source
        self.inputs_only = inputs_only
        self.variables = variables or Variables(source, outputs_need_declaring=not inputs_only)
        self.names_an_output = False
        self.rounds_constants = self.rounds_arithmetic = False
        """Whether a declared floating-point type changes some constant, and whether it applies to some operation."""
        self.has_strict_outputs = False
        self._definitions: dict[str, Term] = {}
        self._values: dict[tuple[str, int], Linear] = {}  # of definitions, by the bytes of their type; 0 for real
        self._atoms: dict[str, Formula] = {}  # by their text, which branches often repeat
        self._steps = self._typed_steps = 0
        self.written = join(True, self._commands([] if variables else parse(source)))
        """The formula that counterexamples are checked against. `formula` is the same in exact arithmetic."""
        self.formula = self.with_atoms(self.linear_atom) if self.rounds_arithmetic else self.written
        self.inputs, self.outputs = self.variables.counts()

    def with_atoms(self, replace: Callable[[Atom], Formula]) -> Formula:
        """The written formula with each atom replaced. Parts that were shared stay so."""
        done: dict[int, Formula] = {}

        def rebuilt(part: Formula) -> Formula:
            if id(part) not in done:
                if isinstance(part, Junction):
                    done[id(part)] = join(part.is_and, map(rebuilt, part.parts))
                else:
                    done[id(part)] = replace(part) if isinstance(part, Atom) else part
            return done[id(part)]

        return rebuilt(self.written)

    def linear_atom(self, atom: Atom, slack: Fraction = _ZERO) -> Formula:
        """A rounded atom in exact arithmetic, and easier to meet by `slack`. Any other stays as it is."""
        if not isinstance(atom, RoundedAtom):
            return atom
        return self._simplest(Atom(atom.inputs, atom.outputs, atom.offset - slack, atom.strict), atom.place)

    def _commands(self, terms: list[Term]) -> list[Formula]:
        asserted: list[Formula] = []
        asked = False
        networks = [term for term in terms if isinstance(term, Form) and term.head == "declare-network"]
        for term in terms:
            count = len(asserted)
            match term:
                case Run("DECLARATIONS"):
                    self.variables.declare_run(term)
                case Run("ASSERTED_BOUNDS"):
                    asserted += self._conjuncts(term)
                case Form([Word("assert"), *arguments]):
                    asserted.append(self._formula(self._only(term, arguments), True))
                case Form([Word("check-sat")]):
                    asked = True
                case _:
                    self._other_command(term)
                    if len(networks) > 1 and term is networks[-1]:
                        self.variables.identify(_equated(terms, "assert"))
            if asked and len(asserted) > count:
                raise self.source.error(term.place, "an assert after check-sat. Put each query in a file of its own.")
        return asserted

    def _other_command(self, term: Term) -> None:
        match term:
            case Form([Word("declare-const" | "declare-fun"), *_]):
                self.variables.declare_scalar(term)
            case Form([Word("declare-network"), *_]):
                self.variables.declare_network(term)
            case Form([Word("vnnlib-version"), Word(version)]):
                if not re.fullmatch(r"<?[12]\.0(\.\d+)?>?", version):
                    raise self.source.error(term.place, f"VNN-LIB {version} is not supported, only 1.0 and 2.0.")
            case Form([Word("define-fun"), Word(name), Form([]), Word("Real"), value]) | Form(
                [Word("define-const"), Word(name), Word("Real"), value]
            ):
                if name in self._definitions or self.variables.find(name, term.place) is not None:
                    raise self.source.error(term.place, f"{name!r} is already declared.")
                self._values[name, 0] = self._linear(value, None)
                self._definitions[name] = value
            case Form([Word(head), *_]) if head not in _COMPARISONS | {"and", "or", "not"}:
                if head not in _IGNORED:
                    raise self.source.error(term.place, f"the command {head[:40]!r} is not supported in this form.")
            case _:
                raise self.source.error(
                    term.place,
                    "expected a VNN-LIB command, such as (assert ...). A comment starts with a semicolon, "
                    "and a rule file's name ends in .rules.",
                )

    def _only(self, form: Form, arguments: list[Term]) -> Term:
        terms = list(one_by_one(arguments))
        if len(terms) != 1:
            raise self.source.error(form.place, f"{form.head} takes one formula, not {len(terms)}. Check the brackets.")
        return terms[0]

    def _formula(self, term: Term, positive: bool) -> Formula:
        """The term's formula, or its negation."""
        match term:
            case Form([Word("and" | "or" as head), _, *_]):
                return self._junction(term, (head == "and") == positive, positive)
            case Form([Word(head), *operands]) if head in _COMPARISONS:
                return self._comparison(term, operands, positive)
            case Form([Word("not"), *arguments]):
                return self._formula(self._only(term, arguments), not positive)
            case Form([Word("=>"), *arguments]) if len(steps := list(one_by_one(arguments))) > 1:
                premises = [self._formula(premise, not positive) for premise in steps[:-1]]
                return join(not positive, [*premises, self._formula(steps[-1], positive)])
            case Form([Word("!"), named, Word(":named"), Word()]):
                return self._formula(self._only(term, [named]), positive)
            case Word("true" | "false" as value):
                return TRUE if (value == "true") == positive else FALSE
            case Form([Word("and" | "or" | "=>" as head), *_]):
                raise self.source.error(term.place, f"{head} has too few arguments.")
            case Form([Word(head), *_]):
                raise self.source.error(
                    term.place,
                    f"{head[:40]!r} is not supported in a formula. Use and, or, not, => and comparisons, "
                    "with the operator first: (<= X_0 1.0).",
                )
        raise self.source.error(term.place, "expected a formula, such as (<= X_0 1.0).")

    def _junction(self, form: Form, is_and: bool, positive: bool) -> Formula:
        if not is_and and len(form.terms) > MAX_BRANCHES + 1:
            raise self.source.error(form.place, f"this has more than the limit of {MAX_BRANCHES:,} branches.")
        parts: list[Formula] = []
        for term in form.arguments() if is_and and positive else one_by_one(form.arguments()):
            if isinstance(term, Run) and term.kind == "BOUNDS":
                parts += self._conjuncts(term)
            else:
                parts.append(self._formula(term, positive))
        return join(is_and, parts)

    def _conjuncts(self, run: Run) -> list[Formula]:
        """A run of comparisons that all hold. Plain bounds on inputs skip the arithmetic."""
        rows = []
        parts: list[Formula] = []
        for match in COMPARISON.finditer(run.text):
            operator, name, limit = match.groups()
            is_upper, place = operator[0] == "<", run.place + match.start()
            if limit[0].isalpha():
                name, limit, is_upper = limit, name, not is_upper
            if limit[0] == "(":
                limit = "-" + limit[2:-1].strip()
            variable = self.variables.find(name, place)
            if variable is not None and variable >= 0 and _MODEST_NUMBER.fullmatch(limit):
                kind = FLOAT_TYPES.get(self.variables.element_type(variable))
                number = limit if kind is None else self._rounded(limit, kind)
                rows.append((variable, is_upper, len(operator) == 1, float(number), place, number))
            else:
                if match[0] not in self._atoms:
                    self._atoms[match[0]] = self._formula(comparison_form(run, match), True)
                parts.append(self._atoms[match[0]])
        return [Bounds.of(rows), *parts] if rows else parts

    def _comparison(self, form: Form, operands: list[Term], positive: bool) -> Formula:
        operator = form.head
        unequal = operator in ("!=", "distinct")
        if len(operands) < 2 or (unequal and len(operands) > 2):
            raise self.source.error(form.place, f"{operator} takes two operands, not {len(operands)}.")
        is_and = positive != unequal
        relations = [operator] if operator in _OPPOSITE else ["<=", ">="]
        terms = [self._postfix(operand) for operand in operands] if self.variables.networks else []
        types = {self.variables.element_type(item) for term in terms for item in term if isinstance(item, int)}
        is_whole = not types.isdisjoint(INTEGER_TYPES)
        kind = FLOAT_TYPES[max(types)] if types and types <= FLOAT_TYPES.keys() else None  # the finest; None is exact
        values = [self._linear(operand, kind) for operand in operands]
        if is_whole:
            self._check_integers(types, terms, values, form.place)
        terms = [self._in_type(term, kind) for term in terms] if kind is not None else [()] * len(values)
        atoms = [
            self._atom(left, relation if is_and else _OPPOSITE[relation], right, kind, is_whole, form.place)
            for left, right in pairwise(zip(values, terms, strict=True))
            for relation in relations
        ]
        return join(is_and, atoms)

    def _check_integers(self, types: set[str], terms: list[Postfix], values: list[Linear], place: int) -> None:
        """Integer terms are read exactly, so none may wrap round or be divided."""
        if not types <= {*INTEGER_TYPES}:
            raise self.source.error(place, "a comparison cannot mix integers with other types.")
        for term, value in zip(terms, values, strict=True):
            if not any(isinstance(item, int) for item in term) or len(term) == 1:
                continue
            is_linear = all(len(self.variables.factors(variable)) == 1 for variable in value if variable is not None)
            is_whole = "/" not in term and all(factor.denominator == 1 for factor in value.values())
            if types != {"int64"} or not (is_linear and is_whole) or sum(map(abs, value.values())) >= _INTEGER_WEIGHT:
                raise self.source.error(
                    place, "integer arithmetic is supported only for int64: linear, with whole factors under 2^32."
                )

    def _atom(
        self,
        left: tuple[Linear, Postfix],
        relation: str,
        right: tuple[Linear, Postfix],
        kind: np.dtype | None,
        is_whole: bool,
        place: int,
    ) -> Formula:
        smaller, larger = (left, right) if relation[0] == "<" else (right, left)
        strict = len(relation) == 1
        difference = self._sum([smaller[0]], [larger[0]], place)
        offset = difference.pop(None, _ZERO)
        terms = sorted((variable, factor) for variable, factor in difference.items() if variable is not None)
        inputs = tuple(term for term in terms if term[0] >= 0)
        outputs = tuple((~variable, factor) for variable, factor in reversed(terms) if variable < 0)
        if is_whole and strict:  # provers read `<` as `<=`
            offset, strict = Fraction(math.floor(offset) + 1), False
        if outputs:
            self.names_an_output |= any(self.variables.factors(~index)[0] < 0 for index, _ in outputs)
            self.has_strict_outputs |= strict
            if self.inputs_only:
                return TRUE
        if kind is not None and has_arithmetic(smaller[1] + larger[1]):
            self.rounds_arithmetic = True
            return RoundedAtom(inputs, outputs, offset, strict, smaller[1], larger[1], kind, place)
        return self._simplest(Atom(inputs, outputs, offset, strict), place)

    def _simplest(self, atom: Atom, place: int) -> Formula:
        """An atom with no variable is true or false, and one with a single input is a bound."""
        if atom.outputs or len(atom.inputs) > 1:
            return atom
        if not atom.inputs:
            return TRUE if atom.offset < 0 or (atom.offset == 0 and not atom.strict) else FALSE
        [(index, factor)] = atom.inputs
        limit = self._checked({None: -atom.offset / factor}, place).get(None, _ZERO)
        return Bounds.of([(index, factor > 0, atom.strict, float(limit), place, limit)])

    def _rounded(self, number: str | Fraction, kind: np.dtype) -> float:
        rounded = nearest(number, kind)
        self.rounds_constants = self.rounds_constants or rounded != exact(number)
        return rounded

    def _in_type(self, term: Postfix, kind: np.dtype) -> Postfix:
        return tuple(Fraction(nearest(item, kind)) if isinstance(item, Fraction) else item for item in term)

    def _postfix(self, term: Term) -> Postfix:
        """Operations with more than two operands go from left to right. `_linear` reports malformed terms."""
        items: list[int | Fraction | str] = []
        waiting: list[Term | str] = [term]
        while waiting:
            self._typed_steps = self._limited(self._typed_steps + 1, term.place)
            match part := waiting.pop():
                case str():
                    items.append(part)
                case Word(text) if text in self._definitions:
                    waiting.append(self._definitions[text])
                case Form([Word("+" | "-" | "*" | "/" as operator), first, *others]):
                    waiting += [step for other in reversed(others) for step in (operator, other)]
                    waiting += [NEGATE, first] if operator == "-" and not others else [first]
                case Word(text) | Form([Word(text)]) if len(text) <= MAX_DIGITS and _NUMBER.fullmatch(text):
                    items.append(Fraction(text))
                case Word(text, place) if (variable := self.variables.find(text, place)) is not None:
                    items.append(variable)
        return tuple(items)

    def _linear(self, term: Term, kind: np.dtype | None) -> Linear:
        """The term in exact arithmetic, once its constants are rounded to the type `kind`."""
        match term:
            case Word():
                return self._operand(term, kind)
            case Form([Word("+" | "-" | "*" | "/" as operator), _, *others]):
                values = [self._linear(argument, kind) for argument in term.arguments()]
                if operator == "+":
                    return self._sum(values, [], term.place)
                if operator == "-":
                    added, subtracted = (values[:1], values[1:]) if others else ([], values)
                    return self._sum(added, subtracted, term.place)
                if others:
                    return self._product(term, values)
            case Form([Word(text) as word]) if _NUMBER.fullmatch(text):
                return self._operand(word, kind)
            case Form([Word(head), *_]):
                raise self.source.error(term.place, f"{head[:40]!r} is not supported in a term. Use + - * and /.")
        raise self.source.error(term.place, "expected a number, a variable or a sum.")

    def _operand(self, word: Word, kind: np.dtype | None) -> Linear:
        text = word.text
        if len(text) <= MAX_DIGITS and _NUMBER.fullmatch(text):
            value = self._checked({None: Fraction(text)}, word.place)
            if kind is None or not value:
                return value
            rounded = self._rounded(value[None], kind)
            return {None: Fraction(rounded)} if rounded else {}
        variable = self.variables.find(text, word.place)
        if variable is not None:
            return {variable: _ONE}
        if text in self._definitions:
            size = 0 if kind is None else kind.itemsize
            if (text, size) not in self._values:
                for name, term in self._definitions.items():  # in order, so that a long chain needs no recursion
                    if (name, size) not in self._values:
                        self._values[name, size] = self._linear(term, kind)
            return self._values[text, size]
        cause = "is not declared" if text[:1].isalpha() else "is not a number that can be read, such as -0.5 or 1e-3"
        raise self.source.error(word.place, f"{text[:40]!r} {cause}.")

    def _sum(self, added: list[Linear], subtracted: list[Linear], place: int) -> Linear:
        total: Linear = {}
        for values, negate in ((added, False), (subtracted, True)):
            for value in values:
                for variable, factor in value.items():
                    signed = -factor if negate else factor
                    total[variable] = self._bounded(total[variable] + signed, place) if variable in total else signed
        return self._checked(total, place)

    def _product(self, form: Form, values: list[Linear]) -> Linear:
        product = values[0]
        for value in values[1:]:
            if form.head == "*" and product.keys() <= {None}:
                product, value = value, product
            if not value.keys() <= {None}:
                if form.head == "*" and not self.inputs_only:
                    product = self._multiplied_out(product, value, form.place)
                    continue
                kind = "a product of variables" if form.head == "*" else "a division by a variable"
                raise self.source.error(form.place, f"{kind} is non-linear, and only linear terms are supported here.")
            scale = value.get(None, _ZERO)
            if form.head == "/":
                if not scale:
                    raise self.source.error(form.place, "division by zero.")
                scale = 1 / scale
            product = self._checked({variable: factor * scale for variable, factor in product.items()}, form.place)
        return product

    def _multiplied_out(self, left: Linear, right: Linear, place: int) -> Linear:
        def times(first: int | None, second: int | None) -> int | None:
            if first is None or second is None:
                return second if first is None else first
            return self.variables.product(first, second, place)

        self._steps = self._limited(self._steps + len(left) * len(right), place)
        return self._sum([{times(i, j): a * b} for i, a in left.items() for j, b in right.items()], [], place)

    def _checked(self, value: Linear, place: int) -> Linear:
        """The sum without its zero terms, if float64 can stand in for each of its numbers."""
        self._steps = self._limited(self._steps + len(value), place)
        for variable, factor in value.items():
            extreme = abs(factor.numerator.bit_length() - self._bounded(factor, place).denominator.bit_length()) > 1000
            if extreme and (abs(factor) > LARGEST or (variable is not None and abs(factor) < SMALLEST)):
                raise self.source.error(place, "this number lies outside the range of float64.")
        return {variable: factor for variable, factor in value.items() if factor}

    def _limited(self, steps: int, place: int) -> int:
        if steps > MAX_TERMS:
            raise self.source.error(place, f"the arithmetic goes past the limit of {MAX_TERMS:,} terms.")
        return steps

    def _bounded(self, number: Fraction, place: int) -> Fraction:
        if number.denominator.bit_length() > 4 * MAX_DIGITS:
            raise self.source.error(place, f"this number needs more than the limit of {MAX_DIGITS:,} digits.")
        return number


def _equated(terms: Iterable[Term], head: str) -> Iterator[tuple[Word, Word]]:
    """The pairs of words that the forms with this head require to be equal, outside any `or`."""
    for form in (term for term in terms if isinstance(term, Form) and term.head == head):
        arguments = list(form.arguments())
        yield from _equated(arguments, "and")
        for argument in arguments:
            match argument:
                case Form([Word("==" | "="), Word() as first, Word() as second]):
                    yield first, second
