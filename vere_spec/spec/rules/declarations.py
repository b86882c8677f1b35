"""Binds the inputs and outputs that a rule file declares to those of a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from vere_spec.files.columns import Columns, Header, find_name, folded, is_whole
from vere_spec.files.csv_data import read_header
from vere_spec.files.data import holds_arrays, is_one_hot, read_data
from vere_spec.spec.rules.names import DecisionKind, Names
from vere_spec.spec.rules.syntax import NAMES_SHOWN, Node, RuleFile, bare, place, spelled, suggestion

_DECISIONS: dict[str, DecisionKind] = {"HIGHEST": "argmax", "LOWEST": "argmin", "SIGN": "sign"}


@dataclass(frozen=True)
class Subject:
    """What a rule file needs to know of the model that it is about."""

    path: Path
    inputs: int
    outputs: int
    input_names: tuple[str, ...]
    """Its own name for each input, or none."""
    labels: tuple[str, ...]
    """Its own name or number for each output, or none."""
    output_tensors: tuple[str, ...]
    integer_inputs: np.ndarray
    threshold: float
    """Where the sign of a lone output changes."""
    unclear_sign: str
    """Why that is not known, if it is not."""
    classify: Callable[[Path, Names], tuple[np.ndarray, np.ndarray]]
    """The points of a data file [points, inputs], and its decision at each."""


@dataclass(frozen=True)
class Range:
    """The values of one input. `place` is where the file gives them."""

    ends: tuple[Fraction, Fraction] | None = None
    whole: bool = False
    place: int = 0


def declared(file: RuleFile, subject: Subject) -> tuple[Names, list[Range]]:
    table, everything = file.only("table"), file.only("all_inputs")
    columns = _columns(file, table, subject) if table else Columns()
    inputs, ranges = _input_names(file, subject, columns.inputs), [Range()] * subject.inputs
    rows = np.zeros((0, subject.inputs))
    if table:
        places = sorted(inputs.index(name) for name in columns.inputs) or list(range(subject.inputs))
        columns = replace(columns, inputs=tuple(inputs[i] for i in places) if columns.inputs else ())
        with file.blaming(table):
            x = read_data(file.path(table.children[0]), len(places), replace(columns, in_rule_file=True)).x
        for index, values in zip(places, x.T, strict=True):
            ends = Fraction(str(values.min())), Fraction(str(values.max()))  # the shortest decimals, as in the file
            ranges[index] = Range(ends, is_whole(values), place(table))
        rows = x if len(places) == subject.inputs else rows
    if everything:
        ranges = [_restated(file, everything, Range())] * subject.inputs

    groups: list[np.ndarray] = []
    for statement in file.statements("input") + file.statements("group"):
        indices = [_declared_input(file, token, inputs) for token in statement.children[0].children]
        if statement.data == "group":
            groups.append(_group(file, statement, indices, groups, rows))
        for index in indices:
            ranges[index] = _restated(file, statement, ranges[index])
    whole = np.union1d(subject.integer_inputs, np.flatnonzero([each.whole for each in ranges]))
    outputs, decision = _output_names(file, subject), _decision(file, subject)
    classes = outputs if file.only("outputs") else subject.labels or tuple(map(str, range(subject.outputs)))
    classes = classes if subject.outputs > 1 else ("negative", "positive")
    notices = (*_renamed(inputs, subject.input_names), *_renamed(outputs, _class_names(subject)))
    box = np.array([each.ends or (-np.inf, np.inf) for each in ranges], float).T
    names = Names(inputs, outputs, classes, decision, subject.threshold, box, whole, tuple(groups), notices)
    columns = replace(columns, inputs=inputs if names.names_inputs else (), classes=names.classes)
    return replace(names, table=file.path(table.children[0]) if len(rows) else None, columns=columns), ranges


def stated_inputs(file: RuleFile) -> int:
    """How many inputs the file has names or CSV columns for, before there is a model to ask; 0 if it is open."""
    names = {folded(bare(name)) for each in file.statements("input", "group") for name in each.children[0].children}
    if (table := file.only("table")) and (found := _header(file, table, 1)):
        header, _, kept = found
        known = {name for at, index in enumerate(kept) for name in (folded(header.names[index]), f"x_{at}")}
        return len(kept) + len(names - known)
    return 0 if table or file.statements("all_inputs") else len(names)


def index_of(name: str, names: Sequence[str], letter: str) -> int | None:
    """`X_3` and `Y_0` stand for the input or output with that index, unless they are names."""
    if (found := find_name(names, name)) is not None:
        return found
    match = re.fullmatch(rf"{letter}_(\d{{1,9}})", name)
    return int(match[1]) if match and int(match[1]) < len(names) else None


def _declared_input(file: RuleFile, token: Node, inputs: Sequence[str]) -> int:
    if (index := index_of(bare(token), inputs, "X")) is None:
        raise file.error(token, f"{bare(token)!r} could mean several inputs. {suggestion(bare(token), inputs)}")
    return index


def _header(file: RuleFile, table: Node, inputs: int) -> tuple[Header, dict[int, str], list[int]] | None:
    """That of `inputs from`, if it is a CSV file, with the columns after `except` and the others."""
    path, excepted = file.path(table.children[0]), table.children[1].children if table.children[1] else []
    if holds_arrays(path):
        return None
    with file.blaming(table):
        header = read_header(path, inputs, Columns(skipped=tuple(map(bare, excepted))))
    skipped = {_column(file, header, token): bare(token) for token in excepted}
    return header, skipped, [i for i in range(len(header.names)) if i not in header.unused and i not in skipped]


def _columns(file: RuleFile, table: Node, subject: Subject) -> Columns:
    """The columns of `inputs from` that are inputs, in the file's order, and the others."""
    if (found := _header(file, table, subject.inputs)) is None:
        return Columns()
    (header, skipped, kept), path = found, found[0].path
    read = [find_name([_as_exported(header.names[index]) for index in kept], own) for own in subject.input_names]
    if read and None not in read:  # the model reads its columns by name, and no others
        skipped |= {i: header.names[i] or str(i + 1) for number, i in enumerate(kept) if number not in read}
        kept = [index for index in kept if index not in skipped]
    names = [header.names[index] for index in kept]
    if len(kept) > subject.inputs or (len(kept) < subject.inputs and not (all(names) and file.statements("input"))):
        cause = f"{path} has {len(kept)} columns for inputs, but {subject.path} takes {subject.inputs}"
        advice = " List the labels, ids and other columns after `except`." * (len(kept) > subject.inputs)
        raise file.error(table, f"{cause}. They are {header.listed(kept)}.{advice}")
    if any(names) and (unclear := [i for i in kept if not header.names[i] or names.count(header.names[i]) > 1]):
        raise file.error(table, f"in {path}, give column {unclear[-1] + 1} a name of its own.")
    return Columns(skipped=tuple(skipped.values()), inputs=tuple(filter(None, names)))


def _column(file: RuleFile, header: Header, token: Node) -> int:
    if (index := header.find(bare(token))) is None:
        names = [name for name in header.names if name]
        advice = suggestion(bare(token), names) if names else "It has no header, so give the column's number."
        raise file.error(token, f"{header.path} has no column {bare(token)!r}. {advice}")
    return index


def _as_exported(name: str) -> str:
    """skl2onnx writes `_` for every odd character of a column's name, and in front of a first digit."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def _input_names(file: RuleFile, subject: Subject, columns: tuple[str, ...]) -> tuple[str, ...]:
    names, numbered = list(columns), [f"X_{index}" for index in range(subject.inputs)]
    has_all_ranges = bool(file.statements("all_inputs") or (file.statements("table") and not columns))
    statements = file.statements("input", "group")
    for token in (token for statement in statements for token in statement.children[0].children):
        is_numbered = bare(token) in numbered[: None if has_all_ranges else len(names)]
        if find_name(names, bare(token)) is None and not is_numbered:
            if len(names) == subject.inputs:
                cause = f"{bare(token)!r} would be input {len(names) + 1}, but {subject.path} takes {subject.inputs}"
                raise file.error(token, f"{cause}. {suggestion(bare(token), names)}")
            names.append(bare(token))
    if 0 < len(names) < subject.inputs and not has_all_ranges:
        missing = [own for own in subject.input_names if find_name(list(map(_as_exported, names)), own) is None]
        advice = (
            f"Declare {', '.join(map(spelled, missing))} too." if missing else "Declare each, in the model's order."
        )
        cause = f"the file declares {len(names)} of the {subject.inputs} inputs that {subject.path} takes"
        raise file.error(statements[-1], f"{cause}. {advice}")
    return _in_model_order(file, (statements or [file.only("table")])[0], names, subject.input_names, numbered, subject)


def _output_names(file: RuleFile, subject: Subject) -> tuple[str, ...]:
    statement, numbered = file.only("outputs"), [f"Y_{index}" for index in range(subject.outputs)]
    names: list[str] = []
    for token in statement.children[0].children if statement else ():
        if bare(token) in names:
            raise file.error(token, f"{bare(token)!r} is listed twice.")
        names.append(bare(token))
    if statement and len(names) != subject.outputs:
        tensors = f" in {', '.join(map(repr, subject.output_tensors))}"
        advice = " One output decides by its sign, as `positive` or `negative`." * (subject.outputs == 1)
        if subject.labels:
            advice += f" Name one for each of its classes: {', '.join(subject.labels[:NAMES_SHOWN])}."
        cause = f"names {len(names)} outputs, but {subject.path} has {subject.outputs}{tensors}."
        raise file.error(statement, cause + advice)
    return _in_model_order(file, statement, names, _class_names(subject), numbered, subject)


def _class_names(subject: Subject) -> tuple[str, ...]:
    return () if all(re.fullmatch(r"-?\d+", label) for label in subject.labels) else subject.labels


def _renamed(names: Sequence[str], own: Sequence[str]) -> Iterator[str]:
    pairs = zip(names, own, strict=False)
    if found := [f"{a} is {b!r}" for a, b in pairs if folded(_as_exported(a)) != folded(_as_exported(b))]:
        yield f"by its place in the model, {', '.join(found[:NAMES_SHOWN])}{'...' * (len(found) > NAMES_SHOWN)}"


def _in_model_order(
    file: RuleFile, statement: Node, names: list[str], own: Sequence[str], numbered: list[str], subject: Subject
) -> tuple[str, ...]:
    """Names that the model has too take those places, and the others the places that are left."""
    exported = list(map(_as_exported, names))
    own = own or (numbered if {*map(folded, names)} == {*map(folded, numbered)} else ())
    found = [find_name(exported, _as_exported(name)) for name in own] or [None] * len(numbered)
    others = [name for index, name in enumerate(names) if index not in found]
    if others and any(index not in (None, at) for at, index in enumerate(found)):
        free = (name for name, index in zip(own, found, strict=True) if index is None)
        cause = f"{subject.path} has these names in another order, and none like {others[0]!r}"
        raise file.error(statement, f"{cause}. {suggestion(others[0], free)}")
    rest = iter(others)
    return tuple(next(rest, (own or numbered)[at]) if index is None else names[index] for at, index in enumerate(found))


def _restated(file: RuleFile, statement: Node, before: Range) -> Range:
    """A stated range takes the place of the rows' own, so that a proof covers all that the file says."""
    if statement.data == "group":
        lower, upper = before.ends or (Fraction(0), Fraction(1))
        return Range((max(lower, Fraction(0)), min(upper, Fraction(1))), True, place(statement))
    ends, kind = statement.children[-2:]
    return Range(
        file.range(ends) if ends else before.ends, kind.type == "WHOLE" if kind else before.whole, place(statement)
    )


def _group(
    file: RuleFile, statement: Node, flags: list[int], earlier: list[np.ndarray], rows: np.ndarray
) -> np.ndarray:
    for number, (flag, token) in enumerate(zip(flags, statement.children[0].children, strict=True)):
        if flag in flags[:number] or any(flag in group for group in earlier):
            raise file.error(token, f"{bare(token)!r} is in a one-hot group already.")
    if len(flags) < 2:
        raise file.error(statement, "a one-hot group needs at least two flags.")
    if len(rows) and not is_one_hot(rows[:, flags], len(flags)):
        cause = "some rows of `inputs from` do not have exactly one of these at 1, and a proof would leave them out."
        raise file.error(statement, f"{cause} List every flag of the group, or remove this line.")
    return np.array(flags)


def _decision(file: RuleFile, subject: Subject) -> DecisionKind | None:
    mention = next(file.tree.scan_values(lambda token: getattr(token, "type", "") == "DECISION"), None)
    if mention is None:
        return None
    if len(subject.output_tensors) > 1 and len(subject.output_tensors) != subject.outputs:
        tensors = ", ".join(map(repr, subject.output_tensors))
        raise file.error(
            mention, f"{subject.path} has the outputs {tensors}, so no one decision. Compare them by name."
        )
    if subject.unclear_sign:
        raise file.error(mention, subject.unclear_sign)
    if (statement := file.only("decision")) is None:
        return "argmax" if subject.outputs > 1 else "sign"
    kind = _DECISIONS[statement.children[1].type]
    if (kind == "sign") != (subject.outputs == 1):
        needs = "one output" if kind == "sign" else "at least two outputs"
        raise file.error(statement, f"this needs {needs}, and {subject.path} has {subject.outputs}.")
    return kind
