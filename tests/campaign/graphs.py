"""Random ONNX graphs over every supported operator, in each opset's own spelling."""

import contextlib
import functools
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from campaign import classical, curves, products, stairs
from campaign.builder import TYPES, Graph, Refused, Tensor, opsets

GATE, GATED_SHARE = 16, 0.12
"""Inputs below the gate give one output. That hides what comes before it from any check outside the region."""


def dense(g, x, size=None):
    """One row in and one row out, as Gemm or as MatMul and Add."""
    x, size = g.reshape(x, 1, x.size), size or g.pick(2, 3, 5, 9)
    if g.pick(True, False):
        return g.node("Gemm", x, g.weights(size, x.size), g.weights(size), transB=1)
    return g.node("Add", g.node("MatMul", x, g.weights(x.size, size)), g.weights(size))


def lattice(g, x, exact=False):
    """The minima or maxima of pairs of entries, by four ReLUs each. Unless `exact`, some are only nearly that."""
    x = g.reshape(x, 1, x.size) if x.size % 2 == 0 else dense(g, x, 4)
    pairs, sign = np.eye(x.size // 2), g.pick(0.5, -0.5)
    first, second = np.kron(pairs, [[1.0, -1, 1, -1], [1, -1, -1, 1]]), np.kron(pairs, [[0.5], [-0.5], [sign], [sign]])
    bias = np.kron(g.values(x.size) * (not exact), [1, -1])
    for part in () if exact else (first, second, bias):
        part.flat[g.rng.integers(part.size)] += g.pick(0, 0, 1e-3, 1)
    hidden = g.node("Relu", g.node("Gemm", x, g.constant(first), g.constant(bias)))
    return g.node("MatMul", hidden, g.constant(second))


def table(g, x):
    """A linear spline of each entry."""
    knots = g.pick(2, 3, 5)
    shifted = g.node(g.pick("Add", "Sub"), g.reshape(x, 1, x.size, 1), g.weights(knots))
    return g.node("MatMul", g.node("Relu", shifted), g.weights(knots, g.pick(1, 2)))


def gemm(g, x):
    rows = g.pick(*(n for n in (1, 1, 2, 3) if x.size % n == 0))
    inner, size, left, flip, flip_weight = x.size // rows, g.pick(1, 2, 4), *g.integers(0, 1, 3)
    x = g.reshape(x, *((rows, inner) if left == flip else (inner, rows))[::-1])
    weight = g.weights(*((inner, size) if left != flip_weight else (size, inner)))
    result = (rows, size) if left else (size, rows)
    bias = g.pick(*[g.weights(*g.like(Tensor("", result)))] * 3, *[None] * (g.opset >= 11))
    flips = dict(zip(("transA", "transB")[:: 1 if left else -1], (flip, flip_weight), strict=True))
    scales = {"alpha": g.pick(1.0, 0.3, -2.0), "beta": g.pick(1.0, 0.0, -0.7)}
    return g.node("Gemm", *((x, weight) if left else (weight, x)), *[bias] * bool(bias), **flips, **scales)


def matmul(g, x):
    """onnxruntime can crash the process when it fuses a Transpose of batch axes into a product with a vector,
    or into any product in float16."""
    x, size = g.pick(x, g.reshape(x, x.size)), g.pick(1, 3)
    vectors = len(x.shape) < 3 or all(node.op_type != "Transpose" for node in g.nodes)
    if not vectors and g.dtype == np.float16:
        x, vectors = g.reshape(x, x.size), True
    if g.pick(True, False):
        inner = x.shape[-1]
        return g.node("MatMul", x, g.weights(*g.pick((inner, size), *[(inner,)] * vectors, (1, inner, size))))
    inner = x.shape[-2:][0]
    return g.node("MatMul", g.weights(*g.pick((size, inner), *[(inner,)] * vectors, (1, size, inner))), x)


def image(g, x, rank=None):
    """`x` if it is an image, or else one that is made from it."""
    rank = rank or g.pick(3, 4)
    if len(x.shape) == rank and x.shape[0] == 1 and min(x.shape[2:]) > 1:
        return x
    shape = (1, g.pick(1, 2), *g.integers(2, 6 if rank == 3 else 4, rank - 2))
    return g.reshape(dense(g, x, math.prod(shape)), *shape)


def window(g, x, dilated):
    """A kernel and its attributes, with any kind of padding."""
    rank = len(x.shape) - 2
    kernel = [min(size, k) for size, k in zip(x.shape[2:], g.integers(1, 3, rank), strict=True)]
    attributes = {"kernel_shape": kernel, "strides": g.integers(1, g.pick(1, 2, 3), rank)}
    if (mode := g.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) != "NOTSET":
        return kernel, attributes | {"auto_pad": mode}
    attributes["pads"] = [int(g.rng.integers(k)) for k in kernel * 2]
    if dilated:
        attributes["dilations"] = [
            g.pick(1, 2) if 2 * k <= n + 1 else 1 for k, n in zip(kernel, x.shape[2:], strict=True)
        ]
    return kernel, attributes


def conv(g, x):
    x = image(g, x)
    (kernel, attributes), groups = window(g, x, True), g.pick(1, x.shape[1])
    filters, bias = groups * g.pick(1, 2), g.pick("input", "node", "none")
    inputs = [g.weights(filters, x.shape[1] // groups, *kernel), *[g.weights(filters)] * (bias == "input")]
    y = g.node("Conv", x, *inputs, group=groups, **attributes)
    return g.node("Add", y, g.weights(filters, *[1] * len(kernel))) if bias == "node" else y


def conv_transpose(g, x):
    x = image(g, x)
    (kernel, attributes), groups, each = window(g, x, True), g.pick(1, x.shape[1]), g.pick(1, 2)
    if (form := g.pick("plain", "output_padding", "output_shape")) == "output_padding":
        attributes[form] = [int(g.rng.integers(stride)) for stride in attributes["strides"]]
    elif form == "output_shape":
        sizes = zip(x.shape[2:], attributes["strides"], kernel, strict=True)
        attributes[form] = [(size - 1) * stride + k - g.pick(0, 1) for size, stride, k in sizes]
    inputs = [g.weights(x.shape[1], each, *kernel), *[g.weights(groups * each)] * g.pick(0, 1)]
    return g.node("ConvTranspose", x, *inputs, group=groups, **attributes)


def pool(kind, g, x):
    x = image(g, x)
    attributes = window(g, x, g.opset >= (10 if kind == "MaxPool" else 19))[1]
    if g.opset >= 10:
        attributes["ceil_mode"] = g.pick(0, 1)
    if kind == "AveragePool":
        attributes["count_include_pad"] = g.pick(0, 1)
    return g.node(kind, x, **attributes)


def batch_norm(g, x):
    x = x if len(x.shape) > 1 else g.reshape(x, 1, x.size)
    gamma, beta, mean = (g.weights(x.shape[1]) for _ in range(3))
    variance = g.constant(np.abs(g.values(x.shape[1])) + 0.01)
    return g.node("BatchNormalization", x, gamma, beta, mean, variance, **g.pick({}, {"epsilon": 1e-3}))


def pad(g, x):
    x, mode = image(g, x), g.pick("constant", "constant", "reflect", "edge", *["wrap"] * (g.opset >= 19))
    rank, value = len(x.shape) - 2, g.pick(0.0, 0.0, 0.7)
    pads = [0, 0, *g.integers(0, 1, rank), 0, 0, *g.integers(-(mode == "constant"), 1, rank)]
    if g.opset < 11:
        return g.node("Pad", x, pads=pads, mode=mode, value=value)
    return g.node("Pad", x, g.index(pads), g.constant(value), mode=mode)


def with_constant(kind, g, x):
    values = g.values(*g.like(x))
    constant = g.constant(values + np.sign(values) * 0.1 if kind == "Div" else values)
    return g.node(kind, *((x, constant) if kind in ("Div", "PRelu") or g.pick(True, False) else (constant, x)))


def branches(kind, g, x):
    """A residual connection: `x` meets something computed from it."""
    other = g.reshape(dense(g, g.pick(x, g.node("Relu", x)), x.size), *x.shape)
    parts = [x, other][:: g.pick(1, -1)]
    if kind not in ("Add", "Sub"):
        parts += g.pick([], [x], [g.weights(*x.shape)])
    return g.node(kind, *parts, **({"axis": axis(g, x)} if kind == "Concat" else {}))


def twin(g, x, weight, layer):
    """Two branches that read one weight of two neurons, and one bias or each its own."""
    bias, parts = g.weights(2), []
    for part in (x, g.node("Neg", x)):
        bias = g.pick(bias, bias, g.weights(2))
        y = layer(part, g.pick(weight, g.node("Identity", weight)), bias)
        parts.append(g.node("Relu", g.reshape(y, 1, y.size)))
    return g.node("Concat", *parts, axis=1)


def dense_twin(g, x):
    def layer(part, weight, bias):
        if g.pick(True, False):
            return g.node("Gemm", part, weight, bias, transB=1)
        rows = g.pick(part, g.node("Concat", part, x, axis=0))
        return g.node("Add", g.node("MatMul", rows, g.node("Transpose", weight)), bias)

    x = g.reshape(x, 1, x.size)
    return twin(g, x, g.weights(2, x.size), layer)


def conv_twin(g, x):
    x = image(g, x)
    kernel, padded = window(g, x, True)
    unpadded = {key: value for key, value in padded.items() if "pad" not in key}
    weight = g.weights(2, x.shape[1], *kernel)
    return twin(g, x, weight, lambda *inputs: g.node("Conv", *inputs, **g.pick(padded, unpadded)))


def axis(g, x):
    return int(g.rng.integers(-len(x.shape) * (g.opset >= 11), len(x.shape)))


def clip(g, x):
    low, high = sorted(g.values(2).tolist())
    low, high = g.pick((low, high), (0.0, 6.0), (low, None), (None, high))
    return g.since(11, "Clip", x, min=low, max=high)


def reduce(kind, g, x):
    axes, keep = [axis(g, x)], g.pick(0, 1) if len(x.shape) > 1 else 1
    if g.opset < (13 if kind == "ReduceSum" else 18):
        return g.node(kind, x, axes=axes, keepdims=keep)
    return g.node(kind, x, g.index(axes), keepdims=keep)


def slice_(g, x):
    along = int(np.argmax(x.shape))
    if g.opset < 10:
        return g.node("Slice", x, starts=[x.shape[along] // 2], ends=[99], axes=[along])
    start, end, step = g.pick((x.shape[along] // 2, 99, 1), (0, 99, 2), (-1, -99, -1))
    return g.node("Slice", x, *(g.index([value]) for value in (start, end, along, step)))


def split(g, x):
    x = dense(g, x, 4)
    return g.pick(*g.node("Split", x, outputs=2, axis=1, **({"num_outputs": 2} if g.opset >= 18 else {})))


def gather(g, x):
    along = axis(g, x)
    chosen = g.rng.integers(0, x.shape[along], g.pick((2,), (1, 2), *[()] * (len(x.shape) > 1)))
    return g.node("Gather", x, g.index(chosen), axis=along)


def cast(g, x):
    """There and back. Going through a finer type keeps the outputs comparable at the model's own precision."""
    through = g.pick(*(kind for kind in TYPES if g.decades or np.dtype(kind).itemsize >= g.dtype.itemsize))
    for kind in (through, g.dtype):
        x = g.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))
    return x


def computed_shape(g, x):
    first = g.since(13, "Unsqueeze", g.node("Gather", g.node("Shape", x), g.index(0)), axes=[0])
    rest = g.node("Div", g.since(13, "Unsqueeze", g.node("Size", x), axes=[0]), first)
    return g.node("Reshape", x, g.node("Concat", first, rest, axis=0))


def constant_node(g, x):
    return g.node("Mul", x, g.node("Constant", value=numpy_helper.from_array(np.array(g.values(1), g.dtype))))


def nearly_identity(g, x):
    """float64 arithmetic that would change nothing in float32, and that onnxruntime therefore drops."""
    if g.dtype != np.float64:
        return x
    if g.pick(True, True, False):
        near_one = 1 + g.pick(-0.5, 1) * 10 ** g.rng.uniform(-11, -7)
        return g.node(g.pick("Mul", "Div"), x, g.constant(g.pick(near_one, [near_one])))
    tiny = 10 ** g.rng.uniform(-60, -46)
    shifted = g.node(g.pick("Add", "Sub"), g.node("Mul", x, g.constant(tiny)), g.constant(tiny * g.rng.uniform(-1, 1)))
    return g.node("Div", shifted, g.constant(tiny))


def computed_constant(g, x, kind=None):
    """Adds, or scales by, a constant that cancels, so that its value depends on how the runtime rounds on the way."""
    shape, eps = g.pick((), x.shape[-1:]), float(np.finfo(g.dtype).eps)
    large, small = g.constant(g.rng.uniform(0.1, 1, shape) / eps), g.constant(g.rng.uniform(-1, 1, shape))
    if (form := g.pick("sum", "sum", "moved sum", "quotient", "cast")) == "quotient":
        divisor = g.constant(g.rng.uniform(1, 2, shape))
        product = g.node("Mul", g.node("Div", g.constant(1.0), divisor), large)
        rest = g.node("Sub", product, g.node("Div", large, divisor))
    elif form == "cast":
        coarse = g.node("Cast", g.constant(g.rng.uniform(1000, 1001, shape), np.float32), to=onnx.TensorProto.FLOAT16)
        rest = g.node("Sub", g.node("Cast", coarse, to=helper.np_dtype_to_tensor_dtype(g.dtype)), g.constant(1000))
    else:
        total = g.node("Add", large, small)
        for _ in range(g.pick(1, 2) * (form == "moved sum")):
            total = g.node("Tile", total, g.index([1] * len(shape))) if shape else g.node("Max", total, small)
        rest = g.node("Sub", total, large)
    return g.node(kind or g.pick("Add", "Mul"), x, rest)


def blocks(g, x):
    x = g.node("DepthToSpace", g.reshape(dense(g, x, 8), 1, 4, 1, 2), blocksize=2)
    return g.node("SpaceToDepth", g.node("Transpose", x, perm=[0, 1, 3, 2]), blocksize=2)


def resize(g, x):
    x = image(g, x, 4)
    scales, mode = [1.0, 1.0, g.pick(1.0, 2.0, 1.5), g.pick(2.0, 3.0)], g.pick("nearest", "linear")
    if g.opset < 9:
        return g.node("Upsample", x, scales=scales, mode=mode)
    if g.opset < 11:
        return g.node("Upsample" if g.opset == 9 else "Resize", x, g.constant(scales, np.float32), mode=mode)
    settings = {
        "coordinate_transformation_mode": g.pick("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        "nearest_mode": g.pick("floor", "ceil", "round_prefer_floor"),
    }
    unused = g.constant([], np.float32) if g.opset < 13 else None
    sizes = g.index([*x.shape[:2], *g.integers(1, 5, 2)])
    inputs = g.pick([unused, g.constant(scales, np.float32)], [unused, unused, sizes])
    return g.node("Resize", x, *inputs, mode=mode, **settings)


def plain(kind, g, x):
    return g.node(kind, x)


def _each(form, *kinds, suffix=""):
    return {kind + suffix: functools.partial(form, kind) for kind in kinds}


CHAIN_STEPS = {
    "dense": dense,
    "dense twin": dense_twin,
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "Clip": clip,
    "Constant": constant_node,
    "computed constant": computed_constant,
    "nearly identity": nearly_identity,
    "Flatten": lambda g, x: g.node("Flatten", x, axis=int(g.rng.integers(len(x.shape) + 1))),
    "Gather": gather,
    "HardSigmoid": lambda g, x: g.node("HardSigmoid", x, **g.pick({}, {"alpha": 1 / 6})),
    "LeakyRelu": lambda g, x: g.node("LeakyRelu", x, **g.pick({}, {"alpha": 0.3})),
    "PRelu, one slope": lambda g, x: g.node("PRelu", x, g.constant([0.25])),
    "Shape": computed_shape,
    "Slice": slice_,
    "Split": split,
    "Squeeze": lambda g, x: g.since(13, "Squeeze", g.since(13, "Unsqueeze", x, axes=[0, 2]), axes=[0]),
    "Transpose": lambda g, x: g.node("Transpose", x, perm=g.rng.permutation(len(x.shape)).tolist()),
    **_each(plain, "Dropout", "Identity", "Neg", "Relu"),
    **_each(with_constant, "Add", "Div", "Max", "Min", "Mul", "Sub", suffix=", constant"),
}
"""These keep a network fit for the compiled engine."""

STEPS = CHAIN_STEPS | {
    **classical.STEPS,
    **curves.STEPS,
    **stairs.STEPS,
    "Conv": conv,
    "Conv twin": conv_twin,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": blocks,
    "Elu": lambda g, x: g.node("Elu", x, **g.pick({}, {"alpha": 0.3}, {"alpha": 1.7}, {"alpha": -0.5})),
    "Expand": lambda g, x: g.node("Expand", x, g.index([2, *x.shape])),
    "Gemm": gemm,
    "GlobalAveragePool": lambda g, x: g.node("GlobalAveragePool", image(g, x)),
    "GlobalMaxPool": lambda g, x: g.node("GlobalMaxPool", image(g, x)),
    "lattice": lattice,
    "LeakyRelu, any slope": lambda g, x: g.node("LeakyRelu", x, alpha=g.pick(-0.5, 2.0)),
    "MatMul": matmul,
    "Pad": pad,
    "PRelu": functools.partial(with_constant, "PRelu"),
    "Resize": resize,
    "table": table,
    "Tile": lambda g, x: g.node("Tile", x, g.index([1] * (len(x.shape) - 1) + [2])),
    **_each(branches, "Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum"),
    **_each(plain, "Abs", "Sigmoid", "Tanh"),
    **_each(pool, "AveragePool", "MaxPool"),
    **_each(reduce, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    **products.STEPS,
}

FUSED = (
    *(("Conv", second) for second in ("BatchNormalization", "Mul, constant", "Add, constant", "Clip", "Add", "Resize")),
    *(("Pad", second) for second in ("Conv", "MaxPool", "AveragePool")),
    *(("MatMul", second) for second in ("BatchNormalization", "Div, constant")),
    *(("Mul, constant", "MatMul"), ("Transpose", "Gemm"), ("Gemm", "Sum"), ("Relu", "Clip")),
    ("Transpose", "MatMul"),
    *(("Conv", second) for second in ("HardSwish, written out", "SiLU")),
    *(("dense", second) for second in ("Gelu, with Erf", "Gelu, with Tanh", "Selu")),
)
"""Pairs that runtimes like to fuse."""


def behind_a_gate(g, x):
    """Steps that onnxruntime rewrites, with no effect on inputs below `GATE`."""
    for _ in range(g.pick(0, 1, 1, 2)):
        x = nearly_identity(g, x) if g.dtype == np.float64 else computed_constant(g, x, "Add")
    x = g.node("Relu", g.node("Sub", x, g.constant(GATE)))
    return computed_constant(g, x, "Mul") if g.pick(True, g.dtype != np.float64, False) else x


def softmax(g, x):
    return g.node("Softmax", g.reshape(x, 1, x.size), **g.pick({}, {"axis": 1}))


def attempt(step, g, x):
    """`x` itself where onnxruntime refuses the step or the result is unwieldy."""
    before = len(g.nodes), len(g.tensors)
    with contextlib.suppress(Refused):
        y = step(g, x)
        if 0 < len(y.shape) < 6 and y.size <= 64:
            return y
    del g.nodes[before[0] :], g.tensors[before[1] :]
    return x


def random_steps(g, x, chain):
    """Up to three layers behind `x`, and at most six outputs."""
    steps = CHAIN_STEPS if chain else STEPS
    for _ in range(g.pick(1, 2, 3)):
        first = g.pick(("dense",), ("dense", g.pick(*steps))) if chain else g.pick((g.pick(*steps),), g.pick(*FUSED))
        for name in (*first, g.pick("Relu", "Relu", "LeakyRelu", g.pick(*steps))):
            x = attempt(steps[name], g, x)
    x = dense(g, x, g.pick(1, 2, 3)) if x.size > 6 or x == g.input or g.pick(True, True, False) else x
    return attempt(softmax, g, x) if not chain and g.rng.random() < 0.15 else x


def random_model(rng, chain):
    """A small model, whether its constants are badly scaled, and the value that its regions should lie round.

    A `chain` has only dense layers, one after another or side by side.
    """
    gated = rng.random() < GATED_SHARE
    dtype = TYPES[rng.choice(3, p=[0.45, 0.1, 0.45] if gated else [0.15, 0.7, 0.15])]
    decades = int(rng.choice([0, 0, 0, 1, 2] if dtype == np.float16 else [0, 0, 0, 0, 1, 3, 8, 15]))
    shapes = [(1, 1), (1, 2), (2,), (1, 3), (1, 5)] + ([] if chain else [(1, 1, 4), (1, 1, 2, 3), (1, 2, 4, 4)])
    g = Graph(rng, shapes[rng.integers(len(shapes))], dtype, int(rng.choice(opsets())), decades)
    x = attempt(behind_a_gate, g, g.input) if gated else g.input
    return g.model(random_steps(g, x, chain)), decades > 0, (GATE + 1) * gated
