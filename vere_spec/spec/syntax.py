"""Parses VNN-LIB text into S-expressions (forms), each with its position in the file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedCharacters

from vere_spec.errors import InputError
from vere_spec.files.cache import cache_folder
from vere_spec.files.shipped import GRAMMARS
from vere_spec.spec.limits import MAX_NESTING, MAX_OPEN_PARENTHESES, MAX_PARENTHESES, MAX_TOKENS

COMPARISON = re.compile(r"\(([<>]=?)\s+(\([^)]*\)|\S+)\s+(\([^)]*\)|[^\s)]+)")
"""Splits each comparison of a run into its operator and two operands."""
_ASSOCIATIVE = ("and", "or", "+")


@dataclass(frozen=True)
class Source:
    path: Path
    text: str

    def error(self, place: int | None, cause: str, kind: type[InputError] = InputError) -> InputError:
        if place is None:
            return kind(f"{self.path}: {cause}")
        line = self.text.count("\n", 0, place) + 1
        column = place - self.text.rfind("\n", 0, place)
        return kind(f"{self.path}:{line}:{column}: {cause}")


class Word(NamedTuple):
    text: str
    place: int  # offset in the file


class Form(NamedTuple):
    terms: list[Term]
    place: int
    depth: int = 1

    @property
    def head(self) -> str:
        return self.terms[0].text if self.terms and isinstance(self.terms[0], Word) else ""

    def continues(self, head: str) -> bool:
        """Whether its arguments count as those of a form with this head around it."""
        return head in _ASSOCIATIVE and self.head == head and len(self.terms) > 1

    def arguments(self) -> Iterator[Term]:
        """The terms after the head, with `(+ a (+ b c))` read as `(+ a b c)`."""
        head, waiting = self.head, self.terms[:0:-1]
        while waiting:
            term = waiting.pop()
            if isinstance(term, Form) and term.continues(head):
                waiting += term.terms[:0:-1]
            else:
                yield term


class Run(NamedTuple):
    """Consecutive simple declarations or bounds, which the lexer matches as one token for speed."""

    kind: str
    text: str
    place: int


Term = Word | Form | Run


class _Forms(Transformer):
    def start(self, children: list[Any]) -> list[Term]:
        return [_term(child) for child in children]

    def form(self, children: list[Any]) -> Form:
        form = Form(self.start(children[1:]), children[0].start_pos)
        depths = [term.depth + (not term.continues(form.head)) for term in form.terms if isinstance(term, Form)]
        return Form(form.terms, form.place, max(depths)) if depths else form


def _term(child: Any) -> Term:
    if not isinstance(child, Token):
        return child
    if child.type == "WORD":
        return Word(child.value.strip("|"), child.start_pos or 0)
    return Run(child.type, child.value, child.start_pos or 0)


@cache
def _parser() -> Lark:
    return lalr_parser("vnnlib", lexer="basic", transformer=_Forms())


def lalr_parser(name: str, **options: Any) -> Lark:
    """Of one of our grammars. Lark keeps its tables in the cache, since building them takes longer than most proofs."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    grammar = (GRAMMARS / f"{name}.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", cache=str(cache_folder() / f"{name}.lalr"), **options)


def parse(source: Source) -> list[Term]:
    if source.text.count("(") > MAX_PARENTHESES:
        raise source.error(None, f"has more than the limit of {MAX_PARENTHESES:,} expressions.")
    parser = _parser().parse_interactive(source.text)
    opened: list[int] = []
    try:
        for count, token in enumerate(parser.iter_parse()):
            if count > MAX_TOKENS:
                raise source.error(token.start_pos, f"past the limit of {MAX_TOKENS:,} tokens besides plain bounds.")
            _follow_nesting(source, token, opened)
    except UnexpectedCharacters as error:
        raise source.error(error.pos_in_stream, f"this {error.char} has no partner.") from None
    if opened:
        raise source.error(opened[0], "this ( is never closed.")
    terms = parser.feed_eof()
    for term in terms:
        if isinstance(term, Form) and term.depth > MAX_NESTING:
            raise source.error(term.place, f"nested deeper than the limit of {MAX_NESTING}.")
    return terms


def _follow_nesting(source: Source, token: Token, opened: list[int]) -> None:
    if token.type == "OPEN":
        opened.append(token.start_pos or 0)
        if len(opened) > MAX_OPEN_PARENTHESES:
            raise source.error(opened[0], f"nested deeper than the limit of {MAX_OPEN_PARENTHESES:,} open brackets.")
    elif token.type == "RPAR":
        if not opened:
            raise source.error(token.start_pos, "this ) closes nothing.")
        opened.pop()


def comparison_form(run: Run, match: re.Match[str]) -> Form:
    """One comparison of a run, as the form that it would have been on its own."""
    terms: list[Term] = []
    for group in (1, 2, 3):
        text, place = match[group], run.place + match.start(group)
        negated = text.startswith("(")
        terms.append(Form([Word("-", place), Word(text[2:-1].strip(), place)], place) if negated else Word(text, place))
    return Form(terms, run.place + match.start())


def one_by_one(terms: Iterable[Term]) -> Iterator[Term]:
    """The terms, with each run of comparisons taken apart."""
    for term in terms:
        if isinstance(term, Run) and term.kind == "BOUNDS":
            yield from (comparison_form(term, match) for match in COMPARISON.finditer(term.text))
        else:
            yield term
