"""Each ACAS Xu network against a copy with noise on its weights: do the outputs match on property 1's box?

    python benchmarks/equivalence.py ../shared/benchmarks/acasxu/onnx

onnxruntime alone judges: a counterexample is replayed, and a proof is compared with 20,000 sampled points. Exits with 1
if a verdict is wrong.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from processes import VERE_SPEC, measure, pin, warm_up

BOX = np.array([[0.6, -0.5, -0.5, 0.45, -0.5], [0.679857769, 0.5, 0.5, 0.5, -0.45]])


def with_noise(path: Path, deviation: float, rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.load(path)
    weights = {name for node in model.graph.node if node.op_type in ("MatMul", "Gemm") for name in node.input[:2]}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in weights):
        values = numpy_helper.to_array(tensor)
        noisy = values + rng.normal(0, deviation, values.shape)
        tensor.CopyFrom(numpy_helper.from_array(noisy.astype(values.dtype), tensor.name))
    return model


def largest_difference(models: list[Path], x: np.ndarray) -> float:
    outputs = []
    for session in (onnxruntime.InferenceSession(model, options()) for model in models):
        port = session.get_inputs()[0]
        outputs.append([session.run(None, {port.name: row.reshape(port.shape)})[0] for row in x.astype(np.float32)])
    return float(np.abs(np.subtract(*outputs, dtype=float)).max())


def options() -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return settings


def run(number: int, path: Path, arguments: argparse.Namespace) -> tuple[str, float]:
    rng = np.random.default_rng([arguments.seed, number])
    with tempfile.TemporaryDirectory() as scratch:
        models, rules = [Path(scratch, "noisy.onnx"), path.resolve()], Path(scratch, "match.rules")
        onnx.save(with_noise(path, arguments.deviation, rng), models[0])
        inputs = "".join(f"input x{i} in {low}..{high}\n" for i, (low, high) in enumerate(BOX.T))
        rules.write_text(f'{inputs}rule port: outputs match "{models[1]}" within {arguments.within}\n')
        done = measure([*VERE_SPEC, "verify", models[0], rules, "--json", "-q", "--timeout", arguments.timeout])
        (result,) = json.loads(done.stdout)["properties"]
        verdict, found = result["verdict"], result["counterexample"]
        x = np.array([found["x"]]) if found else rng.uniform(*BOX, (20_000, 5))
        difference = largest_difference(models, x)
    is_inside = ((BOX[0] <= x) & (x <= BOX[1])).all()
    if verdict != "unknown" and (verdict == "violated") != (difference > arguments.within and is_inside):
        verdict = "wrong"
    print(
        f"{path.stem:30}{verdict:9}{done.seconds:6.1f} s{result['branches']:>12,} branches  {difference:.4f}",
        flush=True,
    )
    return verdict, done.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the 45 networks")
    parser.add_argument("--deviation", type=float, default=0.001)
    parser.add_argument("--within", type=float, default=0.05)
    parser.add_argument("--timeout", type=float, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the networks' file names")
    parser.add_argument("--cores", type=int, help="pin everything to this many")
    arguments = parser.parse_args()
    networks = enumerate(sorted(arguments.folder.glob("*.onnx")))
    chosen = [(number, path) for number, path in networks if re.search(arguments.only, path.name)]
    pin(arguments.cores)
    warm_up()
    results = [run(number, path, arguments) for number, path in chosen or sys.exit("no network was selected")]
    counts, times = Counter(verdict for verdict, _ in results), [seconds for _, seconds in results]
    print(f"{len(results)} pairs:", ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    print(f"A median of {statistics.median(times):.1f} s, at most {max(times):.1f} s, and {sum(times):.0f} s in all")
    return int(bool(counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
