"""The geometry that convolutions and pooling share: sliding windows in one or two dimensions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vere_spec.operators.table import Call


@dataclass(frozen=True)
class Window:
    """A node's geometry, with one dimension seen as two. Arrays are [height, width]."""

    channels: int
    size: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @property
    def span(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    def padded(self, total: np.ndarray, extra_at_end: bool) -> Window:
        small, large = total // 2, total - total // 2
        return replace(self, before=small if extra_at_end else large, after=large if extra_at_end else small)

    def indices(self) -> np.ndarray:
        pads = (*self.before, *self.after)
        shape = (self.channels, *self.size)
        return window_indices(shape, tuple(self.kernel), tuple(self.strides), pads, tuple(self.dilations))


def window_indices(
    shape: tuple[int, ...],
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    pads: tuple[int, ...],
    dilations: tuple[int, ...],
) -> np.ndarray:
    """[channels, kernel height, kernel width, output height, output width] indices into `shape`; -1 in padding."""
    index = np.pad(np.arange(math.prod(shape)).reshape(shape), [(0, 0), pads[::2], pads[1::2]], constant_values=-1)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    windows = sliding_window_view(index, spans, axis=(1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return np.ascontiguousarray(windows.transpose(0, 3, 4, 1, 2))


def pair(values: list[int] | tuple[int, ...], fill: int) -> np.ndarray:
    return np.array([fill, fill, *values][-2:])


def declared_window(call: Call, kernel: tuple[int, ...]) -> Window:
    shape = call.variable().shape
    if len(shape) not in (3, 4) or shape[0] != 1:
        raise call.unsupported(f"over a tensor of shape {list(shape)}")
    pads, rank = call.attribute("pads", []), len(shape) - 2
    strides, dilations = (pair(call.attribute(name, []), 1) for name in ("strides", "dilations"))
    before, after = pair(pads[:rank], 0), pair(pads[rank:], 0)
    return Window(shape[1], pair(shape[2:], 1), pair(kernel, 1), strides, dilations, before, after)


def padded_window(call: Call, kernel: tuple[int, ...]) -> Window:
    window, mode = declared_window(call, kernel), call.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window
    outputs = -(-window.size // window.strides)
    total = np.maximum(0, (outputs - 1) * window.strides + window.span - window.size)
    return window.padded(total, mode == "SAME_UPPER")


def result_shape(call: Call, channels: int, height: int, width: int) -> tuple[int, ...]:
    return (1, channels, height, width) if len(call.variable().shape) == 4 else (1, channels, width)
