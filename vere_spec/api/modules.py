"""torch modules in and out: the shape of a module's inputs, its checked export, and `to_module`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch.nn import Module

from vere_spec.api.inputs import PathLike
from vere_spec.api.objects import require_module
from vere_spec.errors import InputError
from vere_spec.files.arrays import Arrays, numbers
from vere_spec.files.data import holds_arrays, read_arrays
from vere_spec.network.agreement import agrees
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.modules import Arguments, Export
from vere_spec.network.storage import Stored
from vere_spec.network.unfolding import tensors_like
from vere_spec.spec.rules.declarations import stated_inputs
from vere_spec.spec.rules.syntax import RuleFile, is_rule_file, named_files
from vere_spec.spec.vnnlib import read_property

UNBOUNDED_TOLERANCE = 1e-3
"""How far two runs may differ, as a share of the largest output, where we have no rounding model for the graph."""


def exported(module: Module, properties: Sequence[Path], example: PathLike | None, data: PathLike | None) -> Stored:
    """The module as a model for one point, which has been compared with the module itself."""
    if not properties:
        raise InputError("give at least one property file")
    first = properties[0]
    inputs = stated_inputs(RuleFile.read(first)) if is_rule_file(first) else read_property(first).inputs
    sources = filter(None, (data, *named_files(first, ("table", "steady"))))
    examples = _forms(example) if example else list(_rows(sources, inputs))
    if not examples:
        raise InputError(f"{first}: does not say how many inputs there are. Pass example=, with one of the module's.")
    export = Export.of(module, sorted(examples, key=lambda arguments: sum(x.size for x in arguments) != inputs))
    if not _computes(Model.of(export.stored), *export.trial()):
        raise InputError(
            f"{export.stored.path}: its export gives other outputs than it does. Is it random in evaluation mode, as "
            "`F.dropout(x)` is without `training=self.training`, or does it keep a state between calls?"
        )
    return export.stored


def to_module(model: PathLike, module: Module) -> Module:
    """A copy of `module` with the weights of `model`, which is a repaired export of it.

    The two agree to rounding. For a proof of the copy itself, pass it to `verify`.
    """
    require_module(module, "to_module takes the path of an ONNX file, and then a torch.nn.Module")
    theirs = Model.load(model)
    export = Export.of(module, [[np.zeros(port.shape, port.kind) for port in theirs.runtime.input_ports]])
    ours = Model.of(Stored(export.stored.path, export.proto))  # with its frozen layers too
    tensors = tensors_like(ours, theirs)
    export = export.with_tensors({name: values for name, values in tensors.items() if name in export.homes})
    if not _computes(theirs, *export.trial()):
        raise InputError(
            f"{theirs.path}: with its layers' weights, {ours.path} still gives other outputs. Load the weights that "
            "were exported into the module first, or pass the module itself to `repair`."
        )
    return export.module


def _forms(example: PathLike) -> list[Arguments]:
    """What the module might take, the likeliest first: the example's first row, all of it, and a batch of it."""
    if not isinstance(example, Arrays):
        raise InputError(f"example= is a tensor or a tuple of tensors, not the path {os.fspath(example)!r}")
    parts = [numbers(example.name, x) for x in example.parts]
    return [[x[:1] if x.ndim else x for x in parts], parts, [x[None] for x in parts]]


def _rows(sources: Iterable[PathLike], inputs: int) -> Iterator[Arguments]:
    """The first row of the first data that has a shape, or else a flat row, in the types that a module might take."""
    rows: list[np.ndarray]
    data = next((s for s in sources if isinstance(s, Arrays) or holds_arrays(Path(s))), None)
    if data is None or (isinstance(data, Arrays) and 0 < inputs <= len(data.names)):  # a frame may have other columns
        rows = [np.zeros((1, inputs), np.int64)] if inputs else []
    else:
        parts = data.parts if isinstance(data, Arrays) else Arrays.of("data", read_arrays(Path(data))[0]).parts
        rows = [np.atleast_1d(x)[:1] for x in parts]
        # Reading the data reports text and values that are not finite.
        rows = [np.nan_to_num(x, posinf=0, neginf=0) if x.dtype.kind in "biuf" else np.zeros(x.shape) for x in rows]
        if not all(x.size for x in rows):
            raise InputError(f"{Path(data)}: holds no points.")
    for arguments in filter(None, (rows[:-1], rows)):  # the last may be labels
        yield [x.astype(np.float64) for x in arguments]  # rows may be whole by chance; a proof over reals says more
        yield arguments
        yield [x.astype(np.int64) for x in arguments]


def _computes(model: Model, x: np.ndarray, y: np.ndarray) -> bool:
    if isinstance(model.graph, Network):
        return agrees((model.graph, *model.rewritten), x, y)
    ours, size = model.runtime.replay(x), np.abs(y[np.isfinite(y)]).max(initial=0)
    return ours.shape == y.shape and np.allclose(ours, y, 0, UNBOUNDED_TOLERANCE * size, equal_nan=True)
