"""Data that a program holds: arrays, tensors and data frames. None of their libraries is imported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.columns import Columns, Header, check_assumption, choose, find_name


@dataclass(frozen=True, eq=False)
class Arrays:
    """It stands wherever the path of a data file does."""

    name: str
    parts: tuple[np.ndarray, ...]
    """One array for each input of the model, and perhaps one of labels."""
    names: tuple[str, ...] = ()
    """The columns of the first, if it was a data frame."""

    @classmethod
    def of(cls, name: str, value: Any) -> Arrays:
        if not (parts := _parts(name, value)):
            raise InputError(f"<{name}>: is empty.")
        first = value[0] if isinstance(value, tuple) else value
        return cls(name, tuple(parts), tuple(map(str, getattr(first, "columns", ()))))

    def __fspath__(self) -> str:
        return f"<{self.name}>"

    def split(self, inputs: int, columns: Columns) -> tuple[np.ndarray, np.ndarray | None]:
        """A copy of the points, with this many inputs, and their labels, which may be the names of classes."""
        parts = self._picked(inputs, columns) if self.names and columns != Columns() else self.parts
        x, y = self._shared_out(parts, inputs)
        return numbers(self.name, x), y if y is None else numbers(self.name, y, columns.classes)

    def _picked(self, inputs: int, columns: Columns) -> tuple[np.ndarray, ...]:
        """With the frame's columns chosen as those of a CSV file are."""
        frame, *others = self.parts
        if len(self.names) < inputs and others:  # it is the first of the model's inputs
            return self.parts
        header = Header(Path(self), list(self.names), frozenset(), columns)
        layout = choose(header, inputs, columns)
        x, y = frame[:, layout.inputs], frame[:, layout.labels]
        if layout.assumed:
            check_assumption(header, layout, numbers(self.name, x[:, 0]), numbers(self.name, y[:, 0], columns.classes))
        return (x, *others) if others or not layout.labels else (x, y[:, 0] if len(layout.labels) == 1 else y)

    def _shared_out(self, parts: Sequence[np.ndarray], inputs: int) -> tuple[np.ndarray, np.ndarray | None]:
        sizes = list(accumulate(math.prod(part.shape[1:]) for part in parts))
        if len(parts) == 1 or (len(parts) == 2 and sizes[-1] != inputs):
            return parts[0].copy(), parts[-1] if len(parts) == 2 else None
        if inputs not in sizes[-2:] or len({part.shape[:1] for part in parts}) > 1 or not parts[0].ndim:
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            raise InputError(
                f"<{self.name}>: has the shapes {shapes}, but equally many points with {inputs} inputs in all are "
                "needed, and then at most one array of labels."
            )
        count = sizes.index(inputs) + 1
        x = np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts[:count]])
        return x, parts[-1] if count < len(parts) else None


def numbers(name: str, values: np.ndarray, classes: Sequence[str] = ()) -> np.ndarray:
    """Values of any type as numbers. The name of one of `classes` stands for its place."""
    if values.dtype.kind in "biuf":
        return values
    try:
        places = {
            value: place
            for value in (set(values.flat) if classes else ())
            if isinstance(value, str) and (place := find_name(classes, value)) is not None
        }
        named = [places.get(value, value) for value in values.flat] if places else values
        return np.array(named, np.float64).reshape(values.shape)
    except (TypeError, ValueError) as error:
        labels = f", or be labels among {', '.join(classes)}" * bool(classes)
        raise InputError(f"<{name}>: its values must be numbers{labels}: {error}.") from None


def _parts(name: str, value: Any) -> list[np.ndarray]:
    value = getattr(value, "tensors", value)  # a TensorDataset
    is_batch = isinstance(value, list) and len({getattr(item, "shape", None) for item in value}) > 1
    if isinstance(value, tuple) or is_batch:
        return [part for item in value if item is not None for part in _parts(name, item)]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    try:
        if not (isinstance(value, list) or hasattr(value, "__array__")):
            raise TypeError(f"it is a {type(value).__name__}")
        return [np.asarray(value)]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"<{name}>: must be an array or a tensor of numbers, or a tuple of them: {error}.") from None
