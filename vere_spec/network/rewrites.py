"""The other networks that onnxruntime may run in place of the graph as written.

Most of its rewrites only reorder or fuse arithmetic, which `rounding.py` allows for. Four change the function:

- It drops a float64 Mul or Div by a scalar that is 1 as a float32, and an Add or Sub of one that is 0.
- It computes constants in its own way: float16 ones in float32 with no rounding between nodes, and fused in any type.
- It fuses a Transpose into a MatMul with a vector, and that kernel gives a wrong result.
- It fuses nodes that only resemble a layer normalisation, and forgets the axis of one that follows an Add.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import onnx
from onnx import helper

from vere_spec.network.graph import Network
from vere_spec.network.importer import Reading, Rewrite, read_graph
from vere_spec.network.runtime import Runtime, open_session, optimised_graph
from vere_spec.operators.layout import LAYOUT
from vere_spec.operators.pooling import groups
from vere_spec.operators.table import FLOAT_TYPES, Call, Unsupported, Value, Variable

MAX_DROPPABLE = 6
"""Each subset of the nodes that may be dropped needs a proof of its own."""

_COPYING = (*LAYOUT, "Constant", "ConstantOfShape", "Dropout", "Shape", "Size")
_NORMALISING = ("LayerNormalization",)
_SINGLE = np.finfo(np.float32)


def rewritten_networks(model: onnx.ModelProto, runtime: Runtime, written: Reading) -> tuple[Network, ...]:
    """Empty for nearly every model. Raises `Unsupported` where the rewrites cannot be followed."""
    _check_vector_products(model, written.calls)
    _check_normalisations(model, written)

    def read(rewrite: Rewrite) -> Reading:
        return read_graph(model, runtime.input_ports, runtime.output_names, rewrite)

    networks = []
    for constants in [{}, *_other_constants(model, runtime, written.calls)]:
        reading = read(Rewrite(constants)) if constants else written
        networks.append(reading.network)
        networks += [read(Rewrite(constants, dropped)).network for dropped in _droppable_sets(reading.calls)]
    return tuple(networks[1:])


def _check_vector_products(model: onnx.ModelProto, calls: list[Call]) -> None:
    factors = (call.arguments[1] for call in calls if call.proto.op_type == "MatMul")
    has_vector = any(factor is not None and len(factor.shape) == 1 for factor in factors)
    if has_vector and any(call.proto.op_type == "Transpose" for call in calls):
        fused = (node for node in optimised_graph(model.SerializeToString()).node if node.op_type == "FusedMatMul")
        if any(a.name in ("transA", "transBatchA") and a.i for node in fused for a in node.attribute):
            raise Unsupported("a Transpose before a MatMul with a vector, a pair that onnxruntime fuses wrongly")


def _check_normalisations(model: onnx.ModelProto, written: Reading) -> None:
    if doubts := list(_nearly_normalising(written)):
        kinds = {node.op_type for node in optimised_graph(model.SerializeToString()).node}
        for form, fused in doubts:
            if any(kind.endswith(fused) for kind in kinds):
                raise Unsupported(f"{form}, which onnxruntime may take for a usual layer normalisation")


def _nearly_normalising(written: Reading) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The forms that onnxruntime's fusions do not tell from the usual one, and how the fused operators' names end."""
    sources: dict[Variable, Variable | None] = {}
    makers: dict[tuple[str, Variable | None], Call] = {}

    def source(value: Value | None) -> Variable | None:
        return sources.get(value, value) if isinstance(value, Variable) else None

    def loses_rows(mean: Call) -> bool:
        return not mean.attribute("keepdims", 1) and groups(mean)[..., 0].size > 1

    for call in (call for call in written.calls if call.depends_on_input):
        kind, inputs, result = call.proto.op_type, list(map(source, call.arguments)), call.proto.output[0]
        if isinstance(y := written.values.get(result), Variable):
            sources[y] = inputs[0] if kind in ("Cast", "Transpose") else source(y)
            makers[kind, source(y)] = call
        if kind == "LayerNormalization" and math.prod(call.variable().shape[call.attribute("axis", -1) : -1]) > 1:
            yield "a LayerNormalization over several axes", ("SkipLayerNormalization", "EmbedLayerNormalization")
        if kind == "ReduceMean" and (power := makers.get(("Pow", inputs[0]))):
            if (power.constant(1) != 2).any():
                yield "a mean of powers other than squares", _NORMALISING
            if loses_rows(call):
                yield "a mean of squares without keepdims", _NORMALISING
        if kind == "Div" and all(inputs) and ("Sqrt", inputs[0]) in makers:
            yield "a Div of a root", _NORMALISING
        if kind == "Sub" and all(inputs):
            first, second = (makers.get(("ReduceMean", x)) for x in inputs)
            if first or (second and loses_rows(second)):
                yield "a Sub with a mean that comes first or lacks keepdims", _NORMALISING


def _droppable_sets(calls: list[Call]) -> Iterator[frozenset[int]]:
    """Which nodes are dropped depends on their neighbours and on inferred shapes, so every choice is covered."""
    nodes = [call.index for call in calls if _is_nearly_identity(call)]
    if len(nodes) > MAX_DROPPABLE:
        raise Unsupported(
            f"{len(nodes)} float64 nodes that multiply by nearly 1 or add nearly 0, which onnxruntime may drop "
            f"(the limit is {MAX_DROPPABLE})"
        )
    return (frozenset(chosen) for size in range(len(nodes)) for chosen in combinations(nodes, size + 1))


def _is_nearly_identity(call: Call) -> bool:
    """The limits lie just outside onnxruntime's, because it may first turn `x * (1 / c)` into `x / c`."""
    kind = call.proto.op_type
    if kind not in ("Add", "Sub", "Mul", "Div") or not call.depends_on_input:
        return False
    constant = call.arguments[0 if kind in ("Add", "Mul") and isinstance(call.arguments[1], Variable) else 1]
    if not isinstance(constant, np.ndarray) or constant.dtype != np.float64 or constant.size != 1:
        return False
    if kind in ("Add", "Sub"):
        return 0 < abs(constant.item()) < float(_SINGLE.smallest_subnormal)
    return 0 < abs(constant.item() - 1) < float(_SINGLE.eps)


def _other_constants(model: onnx.ModelProto, runtime: Runtime, calls: list[Call]) -> list[dict[str, np.ndarray]]:
    """The computed constants as onnxruntime has them, with its optimiser on and off, where they differ from ours."""
    ours = _computed_constants(calls)
    if not ours:
        return []
    probed, probes = _with_probes(model, ours)
    feed = runtime.feed(np.zeros(runtime.inputs))
    found = [ours]
    for optimise in (True, False):
        try:
            values = open_session(probed, optimise).run(probes, feed)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise Unsupported("computed constants that onnxruntime does not show") from error
        theirs = {name: _without_probe(value, ours[name]) for name, value in zip(ours, values, strict=True)}
        if not any(all(np.array_equal(theirs[name], known[name]) for name in ours) for known in found):
            found.append(theirs)
    return found[1:]


def _computed_constants(calls: list[Call]) -> dict[str, np.ndarray]:
    """The constants that come out of floating-point arithmetic and meet a tensor that depends on the input."""
    computed: set[str] = set()
    used: dict[str, np.ndarray] = {}
    for call in calls:
        named = zip(call.proto.input, call.arguments, strict=True)
        arrays = {name: value for name, value in named if isinstance(value, np.ndarray)}
        if call.depends_on_input:
            used |= {name: value for name, value in arrays.items() if name in computed}
            continue
        has_floats = any(value.dtype.kind not in "biu" for value in arrays.values())
        rounds = call.proto.op_type.startswith("Cast") or (has_floats and call.proto.op_type not in _COPYING)
        if rounds or computed.intersection(arrays):
            computed.update(call.proto.output)
    return used


def _with_probes(model: onnx.ModelProto, constants: Mapping[str, np.ndarray]) -> tuple[bytes, list[str]]:
    """The whole model with an extra output for each constant, and their names.

    A float16 output would be rounded. A Neg reads the constant as other arithmetic does, and a Cast keeps its digits.
    """
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    prefix = "p" * (1 + max(len(name) for node in model.graph.node for name in (*node.input, *node.output)))
    probes = [f"{prefix}{i}" for i in range(len(constants))]
    for (name, value), probe in zip(constants.items(), probes, strict=True):
        if value.dtype in FLOAT_TYPES:
            finer = helper.np_dtype_to_tensor_dtype(np.promote_types(value.dtype, np.float32))
            probed.graph.node.append(helper.make_node("Neg", [name], [f"{probe}_negated"]))
            probed.graph.node.append(helper.make_node("Cast", [f"{probe}_negated"], [probe], to=finer))
        else:
            probed.graph.node.append(helper.make_node("Identity", [name], [probe]))
        probed.graph.output.append(helper.make_empty_tensor_value_info(probe))
    return probed.SerializeToString(), probes


def _without_probe(value: np.ndarray, ours: np.ndarray) -> np.ndarray:
    return np.asarray(-value) if ours.dtype in FLOAT_TYPES else value
