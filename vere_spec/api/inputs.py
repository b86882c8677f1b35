"""Turning the public functions' arguments into models, properties and settings, with one clear error for bad ones."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from vere_spec.api.binding import Binding, check_tensors
from vere_spec.budget import Budget, Progress
from vere_spec.errors import InputError
from vere_spec.files.columns import Columns
from vere_spec.files.data import Data, read_data
from vere_spec.metrics.reading import decide
from vere_spec.network.model import Model
from vere_spec.network.ports import input_ports, own_names
from vere_spec.network.rounding import Arithmetic
from vere_spec.network.storage import named_models, read_model
from vere_spec.search.decide import check_sizes, in_fixed_order
from vere_spec.search.proof import Device, Settings
from vere_spec.spec.property import Property
from vere_spec.spec.rules.declarations import Subject
from vere_spec.spec.rules.names import Names
from vere_spec.spec.rules.properties import read_rules
from vere_spec.spec.rules.syntax import is_rule_file, named_files
from vere_spec.spec.vnnlib import read_property

if TYPE_CHECKING:
    from vere_spec.certificates.writer import Writer

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
ColumnNames = str | int | Iterable[str | int]


def as_paths(*given: Paths | None) -> list[Path]:
    """Paths and lists of paths as one list, without repeats."""
    groups = ([item] if isinstance(item, str | os.PathLike) else item or () for item in given)
    return list(dict.fromkeys(Path(path) for group in groups for path in group))


def with_named_files(*given: Paths | None) -> list[Path]:
    """These paths, and the files that the rule files among them read."""
    return as_paths(*given, *map(named_files, as_paths(*given)))


def as_columns(labels: ColumnNames, skipped: ColumnNames) -> Columns:
    labels, skipped = (tuple(map(str, [c] if isinstance(c, str | int) else c)) for c in (labels, skipped))
    return Columns(labels, skipped)


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InputError(f"--{name} is {value!r}; choose from {', '.join(str(c) for c in choices if c is not None)}")


def require_range(name: str, value: float | None, least: float, most: float = float("inf")) -> None:
    if value is not None and not least <= value <= most:
        raise InputError(
            f"--{name} is {value:g}; it must be at least {least:g}" + f" and at most {most:,}" * (most < 1e99)
        )


def load(model: PathLike, properties: Sequence[Path], may_join: bool = False) -> tuple[Model, list[Property]]:
    """Every file is read before any work starts. With `may_join`, a lone property may need more than one plain run.

    A rule file gives a property for each of its rules.
    """
    if not properties:
        raise InputError("give at least one property file")
    files: Mapping[str, PathLike] = named_models(Path(model))
    stored = None if files else read_model(model)
    read = [read_property(path) for path in properties if not is_rule_file(path)]
    for prop, declared in ((prop, prop.declared) for prop in read if prop.declared):
        if what := declared.beyond_one_run or (files and "named models"):
            if not may_join:
                raise InputError(f"{prop.path}: has {what}, so it can be verified, but not repaired or used here.")
            if len(properties) > 1:
                raise InputError(f"{prop.path}: has {what}, so it must be verified on its own.")
            files = files or {declared.networks[0].name: model}
            joined, prop = Binding.of(prop.path, declared, files, False).joined(prop)
            return joined, [prop]
    if stored is None:
        raise InputError(f"{properties[0]}: a list of named models needs a VNN-LIB 2.0 file that declares them.")
    networks = {prop: prop.declared.networks[0] for prop in read if prop.declared}
    size = sum(port.size for port in input_ports(stored.proto.graph, str(stored.path), None))
    loaded = Model.of(stored, next((n.inputs[0].shape for prop, n in networks.items() if prop.inputs != size), None))
    for path in filter(is_rule_file, properties):
        read += read_rules(path, as_subject(loaded))
    read.sort(key=lambda prop: properties.index(prop.path))
    for prop in read:
        check_sizes(loaded, prop)
    for prop, network in networks.items():
        check_tensors(prop.path, loaded, network.inputs, loaded.runtime.input_ports, False)
        check_tensors(prop.path, loaded, network.outputs, loaded.runtime.output_ports, False)
    read[0] = replace(read[0], notices=(*loaded.notices, *read[0].notices))
    return loaded, read


def given_and_kept(read: Sequence[Property], given: Sequence[Path]) -> tuple[list[Property], list[Property]]:
    """The properties from the `given` files, and those from `--keep`."""
    ordered = in_fixed_order(read)
    return [prop for prop in ordered if prop.path in given], [prop for prop in ordered if prop.path not in given]


def as_subject(model: Model) -> Subject:
    """A rule file speaks of all the file's outputs, also where `model` has only some."""
    model = model.black_box(model.runtime.complete.output_names)
    runtime = model.runtime

    def classify(path: Path, names: Names) -> tuple[np.ndarray, np.ndarray]:
        x = read_rows(path, model, names.columns).x
        if not (finite := np.isfinite(y := runtime.replay(x)).all(axis=1)).all():
            raise InputError(f"{path}: the model makes no decision at x[{finite.argmin()}]: it overflows or fails.")
        return x, decide(y, names.decision or "argmax", names.threshold)

    sizes, sign = (runtime.inputs, runtime.outputs), (model.sign_threshold, model.unclear_sign)
    names = own_names(runtime.input_ports), model.output_labels, tuple(runtime.output_names)
    return Subject(model.path, *sizes, *names, runtime.integer_inputs, *sign, classify)


def read_rows(source: PathLike, model: Model, columns: Columns) -> Data:
    """A data file's points, with the columns found by name where a rule file or the model names each input."""
    names, integers = columns.inputs or own_names(model.runtime.input_ports), model.runtime.integer_inputs
    path, data = Path(source), read_data(source, model.runtime.inputs, replace(columns, inputs=names))
    for row, column in np.argwhere(data.x[:, integers] % 1)[:1].tolist():
        name = names[integers[column]] if len(names) == model.runtime.inputs else f"X_{integers[column]}"
        raise InputError(
            f"{path}: {name} is an integer, but x[{row}] has {data.x[row, integers[column]]:g} there. "
            "The columns must be in the order of the model's inputs."
        )
    if len(whole := model.whole_inputs):
        data.x[:, whole] = np.trunc(data.x[:, whole])  # as the graph's own cast would
    return data


def require_one_output(model: Model) -> None:
    if len(names := model.runtime.output_names) > 1:
        raise InputError(f"{model.path}: has the outputs {', '.join(map(repr, names))}, but one of scores is needed.")


def layer_number(model: Model, given: int, option: str = "--layer") -> int:
    """The layer's number, counted from 1. A negative `given` counts from the end."""
    if not (count := len(model.network.layers)):
        raise InputError(f"{model.path}: stores no weights that could be changed.")
    if not 0 < abs(given) <= count:
        raise InputError(f"{model.path}: has no layer {given}. {option} takes 1 to {count}, or -1 for the last.")
    return given if given > 0 else count + 1 + given


def make_settings(arithmetic: Any, device: Any, seed: int, attack: bool = True, certify: bool = False) -> Settings:
    require_choice("arithmetic", arithmetic, get_args(Arithmetic))
    require_choice("device", device, get_args(Device))
    require_range("seed", seed, 0)
    if device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise InputError("--device cuda: this installation of torch sees no GPU")
    return Settings(arithmetic, device, seed, attack, certify=certify)


def certificate_writer(path: PathLike | None) -> Writer | None:
    """It removes an earlier certificate at `path`, so this comes before anything that can fail."""
    if path is None:
        return None
    from vere_spec.certificates.writer import Writer

    return Writer(Path(path))


def start_clock(timeout: float | None, threads: int | None, progress: Progress | None) -> Budget:
    require_range("timeout", timeout, 0)
    require_range("threads", threads, 1)
    return Budget.of(timeout, threads, progress)
