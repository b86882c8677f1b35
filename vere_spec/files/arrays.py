"""Data that a program holds: arrays, tensors and data frames. None of their libraries is imported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from vere_spec.errors import InputError
from vere_spec.files.columns import find_name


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

    def split(self, inputs: int, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray | None]:
        """A copy of the points, with this many inputs, and their labels. `names` picks a frame's columns."""
        sizes = list(accumulate(math.prod(part.shape[1:]) for part in self.parts))
        if len(self.parts) == 1 or (len(self.parts) == 2 and sizes[-1] != inputs):
            found = [index for name in names if (index := find_name(self.names, name)) is not None]
            x = self.parts[0][:, found] if len(found) == inputs else self.parts[0].copy()
            return x, self.parts[-1] if len(self.parts) == 2 else None
        if inputs not in sizes[-2:] or len({part.shape[:1] for part in self.parts}) > 1 or not self.parts[0].ndim:
            shapes = ", ".join(str(list(part.shape)) for part in self.parts)
            raise InputError(
                f"<{self.name}>: has the shapes {shapes}, but equally many points with {inputs} inputs in all are "
                "needed, and then at most one array of labels."
            )
        count = sizes.index(inputs) + 1
        x = np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in self.parts[:count]])
        return x, self.parts[-1] if count < len(self.parts) else None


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
        array = np.asarray(value)
        return [array if array.dtype.kind in "biuf" else array.astype(np.float64)]  # a frame of several types
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"<{name}>: must be an array or a tensor of numbers, or a tuple of them: {error}.") from None
