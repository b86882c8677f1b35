"""Reading plain VNN-LIB, in exact fractions, as an `or` of branches. Strict inequalities are read as closed."""

import math
import re
from fractions import Fraction
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vere_spec.audit.files import content_of, reading, require
from vere_spec.audit.model import Model

MOST_BYTES, MOST_NUMBERS = 2**26, 2**25
"""Of a file, and of its formula once that is multiplied out."""
CONSTANT = -1
NUMBER = re.compile(r"[-+]?(\d+/\d+|(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?)", re.ASCII)
SKIPPED = ("set-logic", "set-info", "set-option", "get-model", "get-value", "get-info")

Term = dict[int, Fraction]
"""Factors of the inputs and then the outputs, by index, and of `CONSTANT`. As an atom, it is at most zero."""


class Branch(NamedTuple):
    """One way to violate. Each number is the float64 nearest to the exact one."""

    box: np.ndarray  # [2, inputs]
    atoms: np.ndarray  # [atoms, inputs + outputs + 1]


def read_property(path: Path | str, model: Model) -> list[Branch]:
    with reading(path):
        return branches(content_of(Path(path), MOST_BYTES).decode("utf-8-sig"), model)


def branches(text: str, model: Model) -> list[Branch]:
    names, asserts, is_over = dict[str, int](), [], False
    for command in _parse(text):
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                first, size = (0, model.inputs) if name[0] == "X" else (model.inputs, model.outputs)
                is_known = re.fullmatch("[XY]_(0|[1-9][0-9]*)", name) and int(name[2:]) < size
                require(is_known, f"{name} is no input or output of the model")
                names[name] = first + int(name[2:])
            case ["assert", formula] if not is_over:
                asserts.append(formula)
            case ["check-sat" | "exit"]:
                is_over = True
            case _:
                require(command and command[0] in SKIPPED, f"the command {_shown(command)} is not supported")
    choices, width = _multiplied_out(["and", *asserts], names), model.inputs + model.outputs + 1
    require(len(choices) * width <= MOST_NUMBERS, "it has too many branches")
    found = [branch for atoms in choices if (branch := _branch(atoms, model.inputs, width))]
    require(found, "its input region is empty")
    return found


def _parse(text: str) -> list:
    stack: list[list] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";[^\r\n]*", "", text)):
        if token == "(":
            stack.append([])
        elif token == ")":
            require(len(stack) > 1, "a bracket closes that was not opened")
            stack[-2].append(stack.pop())
        else:
            require('"' not in token and "|" not in token, "strings and quoted names are not supported")
            stack[-1].append(token)
    require(len(stack) == 1, "a bracket is not closed")
    return stack[0]


def _shown(expression: Any) -> str:
    return re.sub("[',]", "", ascii(expression)[:80]).replace("[", "(").replace("]", ")")


def _multiplied_out(formula: Any, names: dict[str, int]) -> list[list[Term]]:
    """An `or` of `and`s of atoms."""
    head, *parts = formula if isinstance(formula, list) and formula else [None]
    if head in ("and", "or"):
        choices = [_multiplied_out(part, names) for part in parts]
        count = (math.prod if head == "and" else sum)(map(len, choices))
        longest = (sum if head == "and" else max)([0, *(max(map(len, choice), default=0) for choice in choices)])
        require(count * (longest + 64) <= MOST_NUMBERS, "it has too many branches")
        return [list(chain(*each)) for each in product(*choices)] if head == "and" else list(chain(*choices))
    require(head in ("<=", "<", ">=", ">", "=") and len(parts) > 1, f"the formula {_shown(formula)} is not supported")
    signs, terms = {"<": [1], ">": [-1], "=": [1, -1]}[str(head)[0]], [_term(part, names) for part in parts]
    return [[_combined([(sign, a), (-sign, b)]) for a, b in pairwise(terms) for sign in signs]]


def _combined(parts: list[tuple[Any, Term]]) -> Term:
    total: Term = {}
    for factor, term in parts:
        for index, value in term.items():
            total[index] = total.get(index, 0) + factor * value
    return {index: value for index, value in total.items() if value}


def _term(term: Any, names: dict[str, int]) -> Term:
    if isinstance(term, str):
        require(term in names or NUMBER.fullmatch(term), f"{_shown(term)} is neither declared nor a number")
        return {names[term]: Fraction(1)} if term in names else {CONSTANT: Fraction(term)}
    require(len(term) > 1 and term[0] in ("+", "-", "*", "/"), f"the term {_shown(term)} is not supported")
    parts = [_term(part, names) for part in term[1:]]
    if term[0] in "+-":
        return _combined([(1 if term[0] == "+" or k == 0 < len(parts) - 1 else -1, p) for k, p in enumerate(parts)])
    first, *others = sorted(parts, key=lambda part: set(part) <= {CONSTANT}) if term[0] == "*" else parts
    require(others and all(set(part) <= {CONSTANT} for part in others), f"the term {_shown(term)} is not linear")
    factor = math.prod((part.get(CONSTANT, 0) for part in others), start=Fraction(1))
    return _combined([(factor if term[0] == "*" else 1 / factor, first)])


def _branch(atoms: list[Term], inputs: int, width: int) -> Branch | None:
    """Atoms on one input make up the box. None if that is empty, or an atom is plainly false."""
    box, rows = np.outer([-np.inf, np.inf], np.ones(inputs)), []
    for atom in atoms:
        named, offset = [index for index in atom if index != CONSTANT], atom.get(CONSTANT, 0)
        if len(named) == 1 and (i := named[0]) < inputs:
            side = int(atom[i] > 0)
            box[side, i] = (max, min)[side](box[side, i], float(-offset / atom[i]))
        elif named:
            rows.append(np.zeros(width))
            rows[-1][list(atom)] = list(map(float, atom.values()))
        elif offset > 0:
            return None
    if (box[0] > box[1]).any():
        return None
    require(np.isfinite(box).all(), f"X_{np.isfinite(box).all(axis=0).argmin()} needs a lower and an upper bound")
    return Branch(box, np.reshape(rows, (-1, width)))
