"""Resize and Upsample, to the nearest entry or linearly. The weights are those that onnxruntime uses."""

from __future__ import annotations

import math
from itertools import product

import numpy as np

from vere_spec.operators.builder import Builder
from vere_spec.operators.pooling import summed
from vere_spec.operators.table import Call, Variable, imports

BASE = 4096
"""Indices are read off in two digits of this base, which float32 arithmetic leaves legible."""
ROUNDINGS = 12
"""In a weight, as it is read off and as it is used."""


@imports("Resize", "Upsample")
def resize(builder: Builder, call: Call) -> Variable:
    x, mode = call.variable(), call.attribute("mode", "nearest")
    coordinates = call.attribute("coordinate_transformation_mode")
    if mode == "cubic" or call.attribute("antialias", 0) or coordinates == "tf_crop_and_resize":
        raise call.unsupported("that is cubic, antialiased or cropped")
    weights, index = _terms(builder, call, 1 if mode == "nearest" else 2)
    if mode == "nearest":
        return builder.select(index[..., 0], x)
    roundings = ROUNDINGS + (
        _corner_roundings(builder, call, index.shape[:-1]) if coordinates == "align_corners" else 0
    )
    terms = builder.scale(builder.select(index, x), weights, roundings=roundings)
    return summed(builder, terms, terms.entries)


def _terms(builder: Builder, call: Call, span: int) -> tuple[np.ndarray, np.ndarray]:
    """[*outputs, terms]: the weight and index of each entry that an output reads.

    An output reads at most `span` neighbours along each axis. So of the entries whose coordinates leave the same
    remainders, it reads at most one, and running the node on those alone shows which and how much.
    """
    x, settings = call.variable(), [call.optional(i) for i in range(1, len(call.arguments))]
    found = []
    for starts in product(*(range(min(span, size)) for size in x.shape)):
        mask = np.zeros(x.shape, np.float32)
        mask[tuple(slice(start, None, span) for start in starts)] = 1
        probes = (mask * part.astype(np.float32) for part in (np.ones(()), *np.divmod(x.entries, BASE)))
        found.append([builder.run(call, [probe, *settings])[0] for probe in probes])
    weights, *digits = np.moveaxis(np.array(found, np.float64), 0, -1)
    high, low = (np.round(digit / np.where(weights > 0, weights, 1)).astype(np.int64) for digit in digits)
    used = np.argsort(-weights, kind="stable")[..., : (weights > 0).sum(-1).max(initial=1)]
    index = np.where(weights > 0, high * BASE + low, -1)
    return np.take_along_axis(weights, used, -1), np.take_along_axis(index, used, -1)


def _corner_roundings(builder: Builder, call: Call, shape: tuple[int, ...]) -> int:
    """How far the weights may move, in roundoffs, if a coordinate's quotient is taken before its product.

    onnxruntime does that in the kernel that follows a convolution, which takes whole factors only.
    """
    share = 0.0
    for before, after in zip(call.variable().shape, shape, strict=True):
        if after > before and after % before == 0:
            steps, (old, new) = np.arange(after, dtype=np.float32), np.array([before - 1, after - 1], np.float32)
            ours, theirs = steps * old / new, steps * (old / new)
            moved = ours != theirs
            share += float((np.abs(ours - theirs)[moved] / np.abs(ours - ours.round())[moved]).max(initial=0))
    if share > 0.01:
        raise call.unsupported("with aligned corners, at a size where onnxruntime's kernels read different entries")
    return math.ceil(4 * share / float(builder.format.eps))
