"""The Attention operator, written out as exporters write it: `softmax(scale * Q @ K.T + mask) @ V`."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from vere_spec.operators.builder import Builder
from vere_spec.operators.layers import matrix_product
from vere_spec.operators.softmax import Softmax, masked_logits
from vere_spec.operators.table import Call, Variable, imports

_DEFAULTS = {"softcap": 0.0, "left_window_size": -1, "right_window_size": -1}


@imports("Attention")
def attention(builder: Builder, call: Call) -> Variable:
    if changed := [name for name, default in _DEFAULTS.items() if call.attribute(name, default) != default]:
        raise call.unsupported(f"with {changed[0]}")
    if call.attribute("softmax_precision", TensorProto.FLOAT) not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        raise call.unsupported("with a softmax_precision below float32")
    if any(value is not None for value in call.arguments[4:]):
        raise call.unsupported("with a cache of keys and values")
    builder.types.add(np.dtype(np.float32))
    inputs = [builder.variable(value) for value in call.arguments[:3] if value is not None]
    is_packed = len(inputs[0].shape) == 3
    heads = call.attribute("q_num_heads") if is_packed else inputs[0].shape[1]
    queries, keys, values = (
        _by_head(builder, x, call.attribute(name), heads)
        for x, name in zip(inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=True)
    )
    scale = call.attribute("scale", queries.shape[-1] ** -0.5)
    scores = matrix_product(builder, queries, builder.swap_last_axes(keys), scale)
    scores = builder.scale(scores, shift=_mask(call, *scores.shape[-2:]), roundings=2)
    rows = scores.entries.reshape(-1, scores.shape[-1])
    weights = builder.add(Softmax(len(rows)), masked_logits(builder, scores, rows), shape=scores.shape)
    y = matrix_product(builder, weights, values)
    return builder.select(y.entries.swapaxes(1, 2).reshape(*inputs[0].shape[:2], -1), y) if is_packed else y


def _by_head(builder: Builder, x: Variable, own_heads: int | None, heads: int) -> Variable:
    """[batch, heads, sequence, size]. Several heads of the queries may share one of the keys and values."""
    index = x.entries if len(x.shape) == 4 else x.entries.reshape(*x.shape[:2], own_heads or 0, -1).swapaxes(1, 2)
    return builder.select(index.repeat(heads // index.shape[1], axis=1), x)


def _mask(call: Call, queries: int, keys: int) -> np.ndarray:
    """What is added to the scores."""
    given = call.optional(3)
    mask = np.zeros(keys) if given is None else np.where(given, 0, -np.inf) if given.dtype == bool else given
    if mask.shape[-1:] != (keys,):
        raise call.unsupported("with a mask that is shorter than the keys")
    if call.attribute("is_causal", 0):
        mask = np.where(np.tri(queries, keys, dtype=bool), mask, -np.inf)
    return mask
