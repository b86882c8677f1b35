"""One call of a public function: its arguments, and the files that it reads and writes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from vere_spec.api.inputs import as_paths
from vere_spec.errors import InputError
from vere_spec.files.reading import sha256
from vere_spec.files.tables import read_instances
from vere_spec.network.storage import model_files, named_models
from vere_spec.spec.rules.syntax import named_files
from vere_spec.suites import acasxu
from vere_spec.suites.checkpoint import RESULTS, STATE
from vere_spec.suites.jobs import Row
from vere_spec.suites.running import row_defaults

Files = dict[Path, str]
"""Each file, with its role as the report names it."""

_MODELS = {"model": "model", "original": "original model", "repaired": "repaired model"}
_OTHERS = {
    "instances": "table",
    "properties": "property",
    "keep": "property",
    "domain": "domain",
    "data": "data",
    "counterexamples": "counterexamples",
    "clean": "clean samples",
    "poisoned": "triggered samples",
    "test_clean": "clean test samples",
    "test_poisoned": "triggered test samples",
}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    """By name, defaults included."""
    command: str
    """As it was typed, in the shell or in Python."""
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    _model_files: Callable[[Path], tuple[Path, ...]] = field(default_factory=lambda: cache(model_files), compare=False)
    """Cached, so that no model is read again after the work, when time may have run out."""

    @classmethod
    def of(cls, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], command: str) -> Call:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        name, arguments = function.__name__, dict(bound.arguments)
        if (options := arguments.pop("options", None)) is not None:
            repairs = arguments.get("repair") or arguments.get("command") == "repair"
            options = acasxu.with_repair_defaults(options) if repairs and name == "acasxu" else options
            arguments |= row_defaults("repair" if repairs else "verify") | options
        if "properties" in arguments:
            arguments["properties"] = as_paths(*arguments["properties"])
        arguments.pop("progress", None)
        return cls(name, arguments, command)

    def as_repair_in(self, folder: Path) -> Call:
        """The call of `repair` that `demo` made in this folder."""
        from vere_spec.api import demonstration as demo

        files = folder / demo.MODEL, folder / demo.PROPERTY
        return replace(Call.of(demo.repair, files, demo.demo_options(folder), self.command), started=self.started)

    @property
    def is_suite(self) -> bool:
        return self.name in ("batch", "acasxu")

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are not files."""
        files = {*_MODELS, *_OTHERS, "output", "certificate", "networks", "folder"}
        return {name: value for name, value in self.arguments.items() if name not in files and value not in (None, ())}

    def paths(self, *names: str) -> list[Path]:
        return as_paths(*map(self.arguments.get, names))

    def inputs(self) -> Files:
        models = {path: role for name, role in _MODELS.items() for path in self.paths(name)}
        others = {path: role for name, role in _OTHERS.items() for path in self.paths(name)}
        for table in self.paths("instances"):
            with suppress(InputError):  # the batch itself reports a bad table
                for row in read_instances(table):
                    models[table.parent / row.onnx], others[table.parent / row.vnnlib] = "model", "property"
        if self.name == "acasxu":
            models |= dict.fromkeys(acasxu.network_files(self.arguments["networks"]), "model")
            others |= dict.fromkeys(sorted(acasxu.SPECS.glob("prop_*")), "property") | {acasxu.DOMAIN: "domain"}
        models |= {model: "model to match" for path in others for model in named_files(path, ["matches"])} | models
        read = {file: "data of a rule file" for path in others for file in named_files(path, ["table", "steady"])}
        return dict(self._with_side_files(models)) | others | {file: read[file] for file in read if file not in others}

    def planned_outputs(self) -> list[Path]:
        named = self.paths("output", "folder")
        in_folder = (folder / name for folder in named for name in (RESULTS, STATE) if self.is_suite)
        return [*named, *in_folder, *self.paths("certificate")]

    def outputs(self, result: Any) -> Files:
        if self.is_suite:
            written = {result.folder / row.repaired: "repaired model" for row in result.rows if row.repaired}
            proofs = {result.folder / row.certificate: "certificate" for row in result.rows if row.certificate}
            return {result.folder / RESULTS: "results"} | dict(self._with_side_files(written)) | proofs
        wrote = self.name != "check" and getattr(result, "output", None)
        proofs = dict.fromkeys(as_paths(getattr(result, "certificate", None)), "certificate")
        return (dict(self._with_side_files({result.output: "repaired model"})) if wrote else {}) | proofs

    def row_inputs(self, row: Row) -> tuple[Path, list[Path]]:
        """The model of a batch row, and the properties that the row verifies or repairs."""
        for table in self.paths("instances"):
            return table.parent / row.onnx, [table.parent / row.vnnlib]
        networks = acasxu.network_files(self.arguments["networks"])
        model = next(path for path in networks if path.name.removesuffix(".gz") == row.onnx)
        return model, [acasxu.SPECS / name for name in row.vnnlib.split()]

    def _with_side_files(self, models: Files) -> Iterator[tuple[Path, str]]:
        for given, role in models.items():
            for path in named_models(given).values() or [given]:
                yield path, role
                yield from ((side_file, "weights") for side_file in self._model_files(path)[1:])


def digests(files: Files) -> dict[Path, str]:
    """The SHA-256 of each file that can be read."""
    found = {}
    for path in files:
        with suppress(InputError):
            found[path] = sha256(path)
    return found
