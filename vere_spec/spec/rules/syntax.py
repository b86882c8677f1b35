"""Parses a rule file into lark's trees, with errors that give the line and the nearest word that would do."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from vere_spec.errors import InputError
from vere_spec.files.columns import folded
from vere_spec.files.reading import read_text
from vere_spec.spec.formula import LARGEST
from vere_spec.spec.limits import MAX_DIGITS, MAX_NESTING
from vere_spec.spec.syntax import Source, lalr_parser

Node = Any
"""A lark `Tree`, a `Token`, or None for an optional part that is absent."""

NAMES_SHOWN = 12
_PLAIN_NAME = re.compile(r"(?!(?:if|not|decision|outputs)$)[^\W\d]\w*", re.IGNORECASE)
_EXPECTED = {
    "NAME": "a name",
    "RULE_NAME": "the rule's name",
    "NUMBER": "a number",
    "FILE": "a file's name in quotes",
    "COMPARISON": "a comparison",
    "COLON": "':'",
    "COMMA": "','",
    "RPAR": "')'",
    "_DOTS": "'..'",
    "_OUTPUT": "'outputs'",
    "_BREAK": "the end of the line",
}
_UNMENTIONED = {"PLUS", "MINUS", "TIMES", "OVER", "LPAR", "_OR_CLASS", "_DIFFERS", "$END"}
_STATEMENTS = ("rule", "input", "inputs", "outputs", "one", "decision")


def is_rule_file(path: Path) -> bool:
    return bool(re.search(r"\.rules(\.txt)?(\.gz)?$", path.name, re.IGNORECASE))


@dataclass(frozen=True)
class RuleFile:
    source: Source
    tree: Tree

    @classmethod
    def read(cls, path: Path) -> RuleFile:
        source = Source(path, read_text(path))
        return cls(source, _parse(source))

    def statements(self, *kinds: str) -> list[Node]:
        return [statement for statement in self.tree.children if statement.data in kinds]

    def only(self, kind: str) -> Node:
        """The statement of a kind that may occur once, if it does."""
        first, *others = self.statements(kind) or [None]
        if others:
            raise self.error(others[0], f"line {first.meta.line} has said this already. Keep one of the two.")
        return first

    def error(self, node: Node, cause: str, kind: type[InputError] = InputError) -> InputError:
        return self.source.error(None if node is None else place(node), cause, kind)

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Gives an error the place of `node`, unless it has one in this file."""
        try:
            yield
        except InputError as error:
            if re.match(rf"{re.escape(str(self.source.path))}:\d", str(error)):
                raise
            raise self.error(node, str(error).removeprefix(f"{self.source.path}: "), type(error)) from None

    def text(self, first: Node, last: Node) -> str:
        """From one node to another, on one line and without comments."""
        text = self.source.text[place(first) : last.end_pos if isinstance(last, Token) else last.meta.end_pos]
        return " ".join(token for token in re.findall(r"""(?:`.*?`|".*?"|[^\s#])+|#.*""", text) if token[0] != "#")

    def path(self, token: Token) -> Path:
        """A file that it names. Backslashes are taken for the separators of Windows."""
        return self.source.path.parent / token[1:-1].strip().replace("\\", "/")

    def paths(self, *kinds: str) -> Iterator[Path]:
        """The files that these kinds of statement or claim read."""
        for part in (part for part in self.tree.iter_subtrees_topdown() if part.data in kinds):
            yield from (self.path(each) for each in part.children if isinstance(each, Token) and each.type == "FILE")

    def number(self, node: Node) -> Fraction:
        """The exact value of a NUMBER, or of a `number` with its sign."""
        sign, digits = (None, node) if isinstance(node, Token) else node.children
        if len(digits) > MAX_DIGITS or re.search(r"[eE][+-]?0*[1-9]\d{3}", digits) or Fraction(digits) > LARGEST:
            raise self.error(node, "this number lies outside the range of float64.")
        return Fraction(digits) * (-1 if sign and sign.type == "MINUS" else 1)

    def range(self, node: Node) -> tuple[Fraction, Fraction]:
        lower, upper = map(self.number, node.children)
        if lower > upper:
            raise self.error(node, f"the range {self.text(node, node)} is empty. Are its ends swapped?")
        return lower, upper


def named_files(path: Path, kinds: Iterable[str] = ("table", "steady", "matches")) -> list[Path]:
    """The files that a rule file reads. Any other file has none, and a faulty one is reported when it is loaded."""
    with suppress(InputError):
        return list(dict.fromkeys(RuleFile.read(path).paths(*kinds))) if is_rule_file(path) else []
    return []


def place(node: Node) -> int:
    return (node.start_pos if isinstance(node, Token) else node.meta.start_pos) or 0


def bare(token: Token) -> str:
    """A name without its backticks."""
    return token.strip("`").strip()


def spelled(name: str) -> str:
    """A name as a rule file has to write it."""
    return name if _PLAIN_NAME.fullmatch(name) or name.isdigit() else f"`{name}`"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The nearest of the known names, or else a list of them. A name may be one word of a longer one."""
    name, names = folded(name), {folded(each): each for each in known}
    alike = [each for each in names if 0.6 <= len(each) / max(1, len(name)) <= 2]
    longer = [each for each in names if f"_{name}_" in f"_{each}_" or (len(name) > 2 and each.startswith(name))]
    if nearest := difflib.get_close_matches(name, longer or alike, 1, 0 if longer else 0.65):
        return f"Did you mean {spelled(names[nearest[0]])}?"
    shown = [spelled(each) for each in list(names.values())[:NAMES_SHOWN]]
    return f"Choose from {', '.join(shown)}{'...' if len(names) > NAMES_SHOWN else '.'}"


class _KeepBreaks:
    """A line that starts a statement ends the last one even if that is incomplete, which makes the error there."""

    always_accept = ("_BREAK",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def _parser() -> Lark:
    return lalr_parser("rules", propagate_positions=True, postlex=_KeepBreaks())


def _parse(source: Source) -> Tree:
    parser, last = _parser().parse_interactive(source.text), None
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            parser.feed_token(token)
            last = token
            if len(parser.parser_state.state_stack) > MAX_NESTING:
                raise source.error(token.start_pos, "this is nested too deeply.")
        return parser.feed_eof(last)
    except UnexpectedInput:
        raise _unexpected(source, last, parser.accepts()) from None


def _unexpected(source: Source, last: Token | None, accepted: set[str]) -> InputError:
    """The error for whatever follows the last token that was understood."""
    end = (last.end_pos or 0) if last else 0
    following = re.compile(r"((?:\s|#.*)*)([\w.]+|\S|$)").match(source.text, end)
    assert following
    found, start, on_next_line = following[2], following.start(2), "\n" in following[1]
    if last is None or last.type == "_BREAK" or (on_next_line and "_BREAK" in accepted):
        if found.lower() == "decision":
            return source.error(start, "a line of its own reads `decision highest`, `lowest` or `sign`.")
        hint = _nearest_word(found, _STATEMENTS) or "A rule reads `rule NAME: if CONDITION then CONDITION`."
        return source.error(start, f"no statement starts with {found[:40]!r}. {hint}")
    keywords = sorted(name.strip("_").lower() for name in accepted - _UNMENTIONED - _EXPECTED.keys())
    *others, final = [*map(repr, keywords), *(text for name, text in _EXPECTED.items() if name in accepted)]
    expected = f"expected {', '.join(others)}{' or ' * bool(others)}{final}"
    if on_next_line or not found:
        return source.error(end, f"{expected}, but the line ends.")
    hint = _nearest_word(found, keywords) or _usual_mistake(last, found)
    return source.error(start, f"{expected}, but found {found[:40]!r}. {hint}".strip())


def _nearest_word(found: str, keywords: Iterable[str]) -> str:
    return "".join(f"Did you mean {word!r}?" for word in difflib.get_close_matches(found.lower(), keywords, 1, 0.7))


def _usual_mistake(last: Token, found: str) -> str:
    if found in "&|!~":
        return "Join conditions with and, or and not."
    if found == "(" and last.type == "NAME":
        return "There are no functions. For abs(a) <= 1, write -1 <= a <= 1."
    if found in "\"'" and last.type == "COMPARISON":
        return "Inputs are numbers: give the one that this category is encoded as."
    if last.type == "NUMBER":
        return "Write numbers as 50000 or 0.5, with no commas or units, ranges as 1..5, and products as 2 * x."
    if last.type == "NAME" or found in "\"'`":
        misspelled = _nearest_word(last, ("decision", "outputs")) if last.type == "NAME" else ""
        return misspelled or "A name with spaces or other odd characters stands in backticks: `heart rate`."
    return ""
