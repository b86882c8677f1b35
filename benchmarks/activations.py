"""The largest absolute errors of onnxruntime's Sigmoid, Tanh and Softmax, in unit roundoffs, beside what proofs allow.

Sigmoid and Tanh get every finite float16, or two million random numbers of each other type. Softmax gets 200,000 rows.
Usage: python benchmarks/activations.py
"""

from pathlib import Path

import numpy as np
import onnx

from vere_spec.network.model import Model
from vere_spec.network.rounding import Rounding
from vere_spec.network.storage import Stored
from vere_spec.operators import Softmax

TYPES = {"float16": np.float16, "float": np.float32, "double": np.float64}
WIDTH = 10


def cell(operator: str, name: str) -> str:
    tensor, kind = f'{name}["n", {WIDTH}]', TYPES[name]
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({tensor} x) => ({tensor} y) {{y = {operator}(x)}}'
    model = Model.of(Stored(Path(operator), onnx.parser.parse_model(text)))
    x = np.random.default_rng(0).uniform(-20, 20, (200_000, WIDTH)) * np.geomspace(1e-3, 10, 200_000)[:, None]
    if kind is np.float16 and operator != "Softmax":
        x = np.resize(np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(kind)), (2**16 // WIDTH + 1, WIDTH))
    x = x.astype(kind)
    last = model.network.last
    exact = last(x.astype(np.longdouble))
    rounding = Rounding.of(model.network, "float")
    allowed = (
        Softmax.error(WIDTH, rounding.unit) if operator == "Softmax" else last.as_computed(rounding.unit, 0).error(0)
    )
    return f"{np.abs(model.runtime(x) - exact).max() / rounding.unit:.1f} of {allowed / rounding.unit:.0f}"


if __name__ == "__main__":
    print("| | float16 | float32 | float64 |\n|---|---|---|---|")
    for operator in ("Sigmoid", "Tanh", "Softmax"):
        print(f"| {operator} | {' | '.join(cell(operator, name) for name in TYPES)} |")
