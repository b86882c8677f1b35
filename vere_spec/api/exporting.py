"""`export`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from vere_spec.api.inputs import PathLike, load, with_named_files
from vere_spec.errors import InputError
from vere_spec.files.writing import check_outputs, write_atomically
from vere_spec.network.model import Model
from vere_spec.network.ports import Port
from vere_spec.search.pairs import Pair, other_model
from vere_spec.spec.declaration import INTEGER_TYPES, DeclaredNetwork, Tensor
from vere_spec.spec.property import Property
from vere_spec.spec.rules.export import MOST_VALUES, Unstatable, Written, of_one_run, of_two_runs
from vere_spec.spec.rules.properties import by_point
from vere_spec.spec.rules.syntax import is_rule_file


@dataclass(frozen=True)
class ExportedRule:
    name: str
    files: tuple[Path, ...]
    """One for each point of a `steady` rule, and none if the standard cannot state the rule."""
    version: str
    exact: bool
    """Whether the files have the rule's very inputs and outputs as their bad case."""
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    rules: tuple[ExportedRule, ...]

    @property
    def exit_code(self) -> int:
        return int(not all(rule.files for rule in self.rules))


def export(rules: PathLike, model: PathLike, output: PathLike) -> ExportResult:
    """Write each rule's bad case as standard VNN-LIB into the folder `output`, as `NAME.vnnlib`."""
    path, folder = Path(rules), Path(output)
    if not is_rule_file(path):
        raise InputError(f"{path}: is no .rules file. The rule file comes first, and then the model.")
    if folder.is_file():
        raise InputError(f"{folder}: is a file, but `export` writes a folder. Choose another -o.")
    loaded, read = load(model, [path])
    texts: dict[Path, str] = {}
    results = tuple(
        _exported(loaded, prop, folder / stem, texts) for prop, stem in zip(read, _stems(read), strict=True)
    )
    check_outputs(texts, [*loaded.stored.files, *with_named_files(path)], may_replace_properties=True)
    for file, text in texts.items():
        write_atomically(file, text)
    return ExportResult(folder, results)


def _stems(properties: Sequence[Property]) -> Iterator[str]:
    """The rules' names as those of files, which differ even where case does not count."""
    taken: set[str] = set()
    for prop in properties:
        stem = re.sub(r"[^\w-]", "_", prop.name)[:50]
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        yield stem


def _exported(model: Model, prop: Property, stem: Path, texts: dict[Path, str]) -> ExportedRule:
    """Adds the rule's files to `texts`."""
    assert prop.rule
    version, points = "2.0" if prop.relation else "1.0", len(prop.rule.decisions)
    remarks = []
    if prop.relation and prop.relation.is_monotone:
        allowance = f"{Pair.of(model, prop).allowance:.2g}"
        prop = replace(prop, relation=replace(prop.relation, tolerance=prop.relation.tolerance + Fraction(allowance)))
        remarks.append(f"it allows {allowance} for this model's rounding")
    suffixes = {part: f".{part.regions[0].point:0{len(str(points - 1))}}" * bool(points) for part in by_point([prop])}
    try:
        files = {Path(f"{stem}{suffix}.vnnlib"): _written(model, part) for part, suffix in suffixes.items()}
    except Unstatable as cause:
        return ExportedRule(prop.name, (), version, False, (f"the standard cannot state this rule: {cause}",))
    texts |= {file: written.text for file, written in files.items()}
    if relaxed := dict.fromkeys(name for written in files.values() for name in written.relaxed):
        remarks.append(
            f"the standard cannot keep {', '.join(relaxed)} whole, with over {MOST_VALUES:,} values. "
            "So `unsat` proves the rule, but `sat` may lie between whole numbers."
        )
    if prop.relation and prop.relation.other:
        remarks.append(f"the network f is {model.path}, and g is {prop.relation.other}")
    return ExportedRule(prop.name, tuple(files), version, not relaxed, tuple(remarks))


def _written(model: Model, prop: Property) -> Written:
    if not prop.relation:
        return of_one_run(prop, model.runtime.integer_inputs)
    other = other_model(model, prop)
    first = DeclaredNetwork(
        "f", _tensors("x", model.runtime.input_ports), (), _tensors("y", model.runtime.output_ports)
    )
    inputs, outputs = _tensors("u", other.runtime.input_ports), _tensors("v", other.runtime.output_ports)
    second = DeclaredNetwork("g", inputs, (), outputs, equal_to="f" * (other is model))
    return of_two_runs(prop, (first, second), (model.sign_threshold, other.sign_threshold))


def _tensors(letter: str, ports: Sequence[Port]) -> tuple[Tensor, ...]:
    """They are `real`, since a floating-point type would round the rule's numbers."""
    for port in (port for port in ports if port.is_integer and port.kind.name not in INTEGER_TYPES):
        raise Unstatable(f"the model's input {port.name!r} is of the type {port.kind}")
    names = [letter] if len(ports) == 1 else [f"{letter}{number}" for number in range(len(ports))]
    kinds = (port.kind.name if port.is_integer else "real" for port in ports)
    return tuple(map(Tensor, names, kinds, (port.shape for port in ports)))
