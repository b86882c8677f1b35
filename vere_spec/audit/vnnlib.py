"""Reading plain VNN-LIB, in exact fractions, as an `or` of branches. Strict inequalities are read as closed."""

import math
import re
from fractions import Fraction
from itertools import chain, pairwise, product, takewhile
from typing import Any

import numpy as np

from vere_spec.audit.files import content_of, reading, require
from vere_spec.audit.model import Model

MOST_BYTES, MOST_NUMBERS, CONSTANT = 2**26, 2**25, -1
NUMBER = re.compile(r"[-+]?(\d+/\d+|(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?)", re.ASCII)
Term = dict[int, Any]  # exact factors of the inputs, the outputs and CONSTANT; as an atom, it is at most zero
Branch = tuple[np.ndarray, np.ndarray]  # a box [2, inputs] and atoms [atoms, inputs + outputs + 1], rounded to nearest


def read_property(path: object, model: Model) -> list[Branch]:
    with reading(f"{path} is no usable VNN-LIB file"):
        return branches(content_of(path, MOST_BYTES).decode("utf-8-sig"), model)


def branches(text: str, model: Model) -> list[Branch]:
    names, asserts, commands = dict[str, int](), [], iter(_parse(text))
    for command in takewhile(lambda command: command != ["check-sat"], commands):
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                first, size = (0, model.inputs) if name[0] == "X" else (model.inputs, model.outputs)
                is_known = re.fullmatch("[XY]_(0|[1-9][0-9]*)", name) and int(name[2:]) < size
                require(is_known, f"{name} is no input or output of the model")
                names[name] = first + int(name[2:])
            case ["assert", formula]:
                asserts.append(formula)
            case _:
                _accept(command[:1] == ["set-logic"] and "".join(command[1:]).isidentifier(), command)
    require(all(command[:1] != ["assert"] for command in commands), "an assert follows check-sat")
    choices, width = _multiplied_out(["and", *asserts], names), model.inputs + model.outputs + 1
    require(room := MOST_NUMBERS // width // max(len(choices), 1), "it has too many branches")
    require(found := [b for c in choices if (b := _branch(c, model.inputs, width, 4 * room))], "its region is empty")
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
            stack[-1].append(token)
    require(len(stack) == 1, "a bracket is not closed")
    return stack[0]


def _accept(is_known: object, expression: Any) -> None:
    require(is_known, "" if is_known else re.sub("[',]", "", ascii(expression)[:80]) + " is not supported")


def _multiplied_out(formula: Any, names: dict[str, int]) -> list[list[Term]]:
    """An `or` of `and`s of atoms."""
    head, *parts = formula if isinstance(formula, list) and formula else [None]
    if head in ("and", "or"):
        choices = [_multiplied_out(part, names) for part in parts]
        count = (math.prod if head == "and" else sum)(map(len, choices))
        longest = (sum if head == "and" else max)([0, *(max(map(len, choice), default=0) for choice in choices)])
        require(count * (longest + 64) <= MOST_NUMBERS, "it has too many branches")
        return [list(chain(*each)) for each in product(*choices)] if head == "and" else list(chain(*choices))
    _accept(head in ("<=", "<", ">=", ">", "=") and len(parts) > 1, formula)
    signs, terms = {"<": [1], ">": [-1], "=": [1, -1]}[str(head)[0]], [_term(part, names) for part in parts]
    return [[_combined([(sign, a), (-sign, b)]) for a, b in pairwise(terms) for sign in signs]]


def _combined(parts: list[tuple[Any, Term]]) -> Term:
    total: Term = {}
    for factor, term in parts:
        total |= {index: total.get(index, 0) + factor * value for index, value in term.items()}
    return {index: value for index, value in total.items() if value}


def _term(term: Any, names: dict[str, int]) -> Term:
    if isinstance(term, str):
        _accept(term in names or NUMBER.fullmatch(term), term)
        return {names[term]: 1} if term in names else {CONSTANT: Fraction(term)}
    _accept(len(term) > 1 and term[0] in ("+", "-", "*", "/"), term)
    parts = [_term(part, names) for part in term[1:]]
    if term[0] in "+-":
        return _combined([(1 if term[0] == "+" or k == 0 < len(parts) - 1 else -1, p) for k, p in enumerate(parts)])
    first, *others = sorted(parts, key=lambda part: set(part) <= {CONSTANT}) if term[0] == "*" else parts
    _accept(others and all(set(part) <= {CONSTANT} for part in others), term)
    factor = math.prod((part.get(CONSTANT, 0) for part in others), start=Fraction(1))
    return _combined([(factor if term[0] == "*" else 1 / factor, first)])


def _branch(atoms: list[Term], inputs: int, width: int, most_rows: int) -> Branch | None:
    """Atoms on one input make up the box. None if that is empty."""
    box, rows = [[-math.inf] * inputs, [math.inf] * inputs], list[np.ndarray]()
    for atom in atoms:
        if len(named := atom.keys() - {CONSTANT}) == 1 and (i := named.pop()) < inputs:
            (p, q), (r, s) = atom.get(CONSTANT, 0).as_integer_ratio(), atom[i].as_integer_ratio()
            box[r > 0][i] = (max, min)[r > 0](box[r > 0][i], -p * s / (q * r))  # quicker than dividing fractions
        else:
            require(len(rows) < most_rows, "it has too many branches and atoms")
            rows.append(np.bincount(np.array([*atom], int) % width, [*map(float, atom.values())], width))
    require(np.isfinite(box).all(), f"X_{np.isfinite(box).all(axis=0).argmin()} needs a lower and an upper bound")
    return None if np.greater(box[0], box[1]).any() else (np.array(box), np.reshape(rows, (-1, width)))
