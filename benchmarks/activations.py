"""The largest errors of onnxruntime's curves and Softmax, in unit roundoffs, beside what proofs allow.

Each curve gets every finite float16, or two million random numbers of each other type. Softmax gets 200,000 rows.
The error of a curve that grows is divided by 1 + |x|. A dash marks a type that onnxruntime does not run.
Usage: python benchmarks/activations.py
"""

from pathlib import Path

import numpy as np
import onnx

from vere_spec.errors import InputError
from vere_spec.network.model import Model
from vere_spec.network.rounding import Rounding
from vere_spec.network.storage import Stored
from vere_spec.operators import Curve, Softmax

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
WIDTH = 10
NUMBERS = {"half": 0.5, "one": 1, "three": 3, "root": 2**0.5, "a": (2 / np.pi) ** 0.5, "b": 0.044715}
HALVED = "g = Add(f, one) h = Mul(x, g) y = Mul(h, half)"
PLAIN = ("Sigmoid", "Tanh", "Erf", "Elu", "Softsign", "Softplus", "Sin", "Cos", "HardSwish", "Swish", "Mish", "Gelu")
GRAPHS = {kind: f"y = {kind}(x)" for kind in PLAIN} | {
    "Gelu, `tanh`": 'y = Gelu<approximate="tanh">(x)',
    "Gelu written with Erf": f"t = Div(x, root) f = Erf(t) {HALVED}",
    "Gelu written with Tanh": f"c = Pow(x, three) d = Mul(c, b) s = Add(x, d) t = Mul(s, a) f = Tanh(t) {HALVED}",
    "`x * Sigmoid(x)`": "g = Sigmoid(x) y = Mul(x, g)",
    f"Softmax, {WIDTH} outputs": "y = Softmax(x)",
}


def load(nodes: str, name: str) -> Model | None:
    """In the newest opset that runs these nodes in this type."""
    tensor = f'{name}["n", {WIDTH}]'
    for opset in (24, 21, 17):
        proto = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : {opset}]> g ({tensor} x) => ({tensor} y) {{{nodes}}}'
        )
        used = {tensor for node in proto.graph.node for tensor in node.input} & NUMBERS.keys()
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(NUMBERS[n], TYPES[name]), n) for n in used)
        try:
            return Model.of(Stored(Path("curve"), proto))
        except InputError:
            continue
    return None


def cell(nodes: str, name: str) -> str:
    if not (model := load(nodes, name)):
        return "-"
    last, unit, kind = model.network.last, Rounding.of(model.network, "float").unit, TYPES[name]
    x = np.random.default_rng(0).uniform(-20, 20, (200_000, WIDTH)) * np.geomspace(1e-3, 10, 200_000)[:, None]
    if isinstance(last, Curve):
        x[:10_000] = np.copysign(np.geomspace(1e-30, 1e30, 10_000)[:, None], x[:10_000])
        if kind is np.float16:
            x = np.resize(np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(kind)), (2**16 // WIDTH + 1, WIDTH))
        x = np.clip(x, -getattr(last, "largest", np.inf), getattr(last, "largest", np.inf))
    x = x.astype(kind)
    error = np.abs(model.runtime(x) - last(x.astype(np.longdouble)))
    if isinstance(last, Curve):
        allowed = last.as_computed(unit, 0).absolute_error
        error /= 1 + last.grows * np.abs(x.astype(float))
    else:
        allowed = Softmax.error(WIDTH, unit)
    return f"{error.max() / unit:.1f} of {allowed / unit:.2g}"


if __name__ == "__main__":
    print("| | float16 | float32 | float64 |\n|---|---|---|---|")
    for label, nodes in GRAPHS.items():
        print(f"| {label} | {' | '.join(cell(nodes, name) for name in TYPES)} |")
