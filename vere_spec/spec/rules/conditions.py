"""Translates a rule's conditions into exact formulas, with the arithmetic that VNN-LIB files get."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from lark import Token, Tree

from vere_spec.spec.discrete import sums_to_one
from vere_spec.spec.formula import Atom, BoundRow, Bounds, Formula, join
from vere_spec.spec.query import Query
from vere_spec.spec.rules.declarations import Range, Subject, index_of
from vere_spec.spec.rules.names import Names
from vere_spec.spec.rules.syntax import Node, RuleFile, bare, place, spelled, suggestion
from vere_spec.spec.syntax import Form, Source, Term, Word
from vere_spec.spec.variables import Variables

_COMPARISONS = {"\N{LESS-THAN OR EQUAL TO}": "<=", "\N{GREATER-THAN OR EQUAL TO}": ">=", "\N{NOT EQUAL TO}": "!="}
_OPERATORS = {"PLUS": "+", "MINUS": "-", "TIMES": "*", "OVER": "/"}
_ONE = Fraction(1)


class _Side(NamedTuple):
    """Of a comparison."""

    term: Term
    divisor: Term | None = None


class _NamedVariables(Variables):
    def __init__(self, source: Source, names: Names) -> None:
        super().__init__(source, outputs_need_declaring=True)
        self._names = names
        self.known = {f"X_{i}": i for i in range(len(names.inputs))} | {f"Y_{j}": ~j for j in range(len(names.outputs))}

    def input_name(self, index: int) -> str:
        return self._names.inputs[index]

    def product(self, first: int, second: int, place: int) -> int:
        raise self.source.error(
            place, "a product of variables is non-linear, and only linear terms are supported here."
        )


class RuleQuery(Query):
    """The query of a rule file's inputs. `stating` gives that of one rule's bad case."""

    def __init__(self, file: RuleFile, subject: Subject, names: Names, ranges: Sequence[Range]) -> None:
        super().__init__(file.source, variables=_NamedVariables(file.source, names))
        self.file, self.subject, self.names = file, subject, names
        self.skips_empty_boxes, self._whole = True, set(names.whole.tolist())
        rows = [
            self.bound(index, is_upper, end, each.place)
            for index, each in enumerate(ranges)
            for is_upper, end in zip((False, True), each.ends or (), strict=False)
        ]
        sums = [atom for group in names.groups for atom in sums_to_one(group.tolist())]
        self.written = self.formula = join(True, [Bounds.of(rows), *sums])

    def stating(self, *parts: Formula) -> RuleQuery:
        """With these formulas asserted too."""
        query = copy.copy(self)
        query.written = query.formula = join(True, [self.written, *parts])
        return query

    def bound(self, index: int, is_upper: bool, limit: Fraction, at: int) -> BoundRow:
        if index in self._whole:
            limit = Fraction(math.floor(limit) if is_upper else math.ceil(limit))
        return index, is_upper, False, float(limit), at, limit

    def condition(self, node: Node, positive: bool) -> Formula:
        """The condition's formula, or its negation."""
        if isinstance(node, Token):
            at = place(node)
            return self._formula(Form([Word("==", at), self._flag(node), Word(str(int(positive)), at)], at), True)
        match node.data, node.children:
            case ("any" | "all") as kind, parts:
                return join((kind == "all") == positive, [self.condition(part, positive) for part in parts])
            case "negated", [part]:
                return self.condition(part, not positive)
            case "chain", parts:
                pairs = zip(pairwise(map(self._side, parts[::2])), parts[1::2], strict=True)
                return join(positive, [self._compared(left, sign, right, positive) for (left, right), sign in pairs])
            case ("inside" | "outside") as kind, [term, ends]:
                lower, upper = (_Side(Word(str(end), place(ends))) for end in self.file.range(ends))
                limits, is_inside = pairwise([lower, self._side(term), upper]), positive == (kind == "inside")
                return join(is_inside, [self._compared(left, "<=", right, is_inside) for left, right in limits])
            case ("decides" | "avoids") as kind, [_, classes]:
                return self.deciding(map(self._class, classes.children), positive == (kind == "decides"))
        raise self.file.error(node, "this is a number, but a condition is needed. Compare it, as in `a + b <= 4`.")

    def deciding(self, classes: Iterable[int], positive: bool) -> Formula:
        """That the decision is one of these classes, or is not: one of them beats all others, a tie if it is first."""
        names, chosen = self.names, set(classes)
        self.names_an_output = self.has_strict_outputs = True
        winners, losers = (
            [j for j in range(len(names.classes)) if (j in chosen) == side] for side in (positive, not positive)
        )

        def beats(winner: int, loser: int) -> Atom:
            if names.decision == "sign":
                return Atom(
                    (), ((0, (loser - winner) * _ONE),), (winner - loser) * Fraction(names.threshold), winner > 0
                )
            sign = _ONE if names.decision == "argmax" else -_ONE
            return Atom((), tuple(sorted([(loser, sign), (winner, -sign)])), Fraction(0), loser < winner)

        return join(False, [join(True, [beats(winner, loser) for loser in losers]) for winner in winners])

    def variable(self, token: Token) -> int:
        """`i` for input i, and `~j` for output j."""
        name, names = bare(token), self.names
        as_input, as_output = index_of(name, names.inputs, "X"), index_of(name, names.outputs, "Y")
        if as_input is not None and as_output is not None:
            if (name in names.inputs) == (name in names.outputs):
                raise self.file.error(token, f"{name!r} is both an input and an output. Rename the output.")
            return as_input if name in names.inputs else ~as_output
        if as_input is not None:
            return as_input
        if as_output is not None:
            return ~as_output
        advice = suggestion(name, (*names.outputs, *names.inputs))
        if name in names.columns.skipped:
            advice = "It is listed after `except`."
        raise self.file.error(token, f"{name!r} is no input or output. {advice}")

    def _class(self, token: Token) -> int:
        """A class by its name, or by the model's own label for it."""
        name, classes = bare(token), self.names.classes
        labels = (
            self.subject.labels if len(self.subject.labels) == len(classes) else list(map(str, range(len(classes))))
        )
        index = labels.index(name) if name in labels and name not in classes else index_of(name, classes, "Y")
        if index is None or (self.names.decision == "sign" and name.startswith("Y_")):
            advice = suggestion(name, labels if token.type == "NUMBER" else classes)
            if index_of(name, self.names.inputs, "X") is not None:
                advice = f"For the input, write ({spelled(name)})."
            raise self.file.error(token, f"{name!r} is no decision. {advice}")
        return index

    def _flag(self, token: Token) -> Term:
        variable = self.variable(token) if token.type == "NAME" else -1
        if variable in self._whole and self.names.box[0, variable] >= 0 and self.names.box[1, variable] <= 1:
            return self._term(token)
        cause = "is no condition by itself, as a whole input in 0..1 would be"
        raise self.file.error(token, f"{bare(token)!r} {cause}. Compare it with a number.")

    def _compared(self, left: _Side, sign: str, right: _Side, positive: bool) -> Formula:
        at = left.term.place
        terms = (
            Form([Word("*", at), side.term, other.divisor], at) if other.divisor else side.term
            for side, other in ((left, right), (right, left))
        )
        return self._formula(Form([Word(_COMPARISONS.get(sign, str(sign)), at), *terms], at), positive)

    def _side(self, node: Node) -> _Side:
        """A ratio such as `debt / income` is linear once both sides are multiplied by an input that is positive."""
        match getattr(node, "children", None):
            case [*first, Token("OVER"), Token("NAME") as divisor] if (index := self.variable(divisor)) >= 0:
                if not self.names.box[0, index] > 0:
                    raise self.file.error(divisor, f"to divide by {divisor}, its range must lie above 0.")
                dividend = Tree("product", first, node.meta) if len(first) > 1 else first[0]
                return _Side(self._term(dividend), self._term(divisor))
        return _Side(self._term(node))

    def _term(self, node: Node) -> Term:
        at = place(node)
        if isinstance(node, Token):
            if node.type == "NUMBER":
                return Word(str(self.file.number(node)), at)
            return Word(f"X_{variable}" if (variable := self.variable(node)) >= 0 else f"Y_{~variable}", at)
        if node.data == "signed":
            return Form([Word(_OPERATORS[node.children[0].type], at), self._term(node.children[1])], at)
        if node.data not in ("sum", "product"):
            raise self.file.error(node, "this is a condition, but a number is needed.")
        parts = [self._term(node.children[0])]
        for operator, operand in zip(node.children[1::2], node.children[2::2], strict=True):
            neutral = Word("0" if node.data == "sum" else "1", at)
            parts.append(Form([Word(_OPERATORS[operator.type], at), neutral, self._term(operand)], place(operand)))
        return Form([Word("+" if node.data == "sum" else "*", at), *parts], at)

    def _simplest(self, atom: Atom, place: int) -> Formula:
        """An atom over whole inputs is moved to the last whole points that meet it, since provers read `<` as `<=`."""
        if atom.inputs and not atom.outputs and all(index in self._whole for index, _ in atom.inputs):
            factors = [factor for _, factor in atom.inputs]
            step = Fraction(math.gcd(*(a.numerator for a in factors)), math.lcm(*(a.denominator for a in factors)))
            offset = math.floor(atom.offset / step) + 1 if atom.strict else math.ceil(atom.offset / step)
            atom = Atom(tuple((index, factor / step) for index, factor in atom.inputs), (), Fraction(offset), False)
        return super()._simplest(atom, place)
