"""auto_LiRPA's linear bounds on a converted graph. They are real-valued, and checked against onnxruntime."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from vere_spec.budget import Budget
from vere_spec.operators import Unsupported
from vere_spec.search.conversion import Conversion, agrees, contained, tolerance

TRUSTED = {
    *("Abs", "Atan", "Exp", "HardTanh", "LeakyRelu", "Log", "Max", "Min", "Mul", "Pow", "Reciprocal", "Relu"),
    *("Sigmoid", "Smooth", "Sqr", "Sqrt", "Tanh"),
    *("Add", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "Linear", "MatMul"),
    *("MaxPool", "Neg", "ReduceMean", "ReduceSum", "Resize", "Sub"),
    *("Concat", "Flatten", "Gather", "Identity", "Input", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "Pad"),
}
"""auto_LiRPA's nodes that may depend on the input. Of the others, Cast, Sin and Softmax can give wrong bounds."""
POSITIVE = ("Log", "Reciprocal", "Sqrt")
"""auto_LiRPA clamps the arguments of these, so a bound counts only if they are proved to exceed `SMALLEST`."""
SMALLEST = 1e-8
OPTIONS = {"conv_mode": "matrix", "crown_batch_size": 256, "batched_crown_max_vram_ratio": 0.9}
"""The default `conv_mode` gives wrong bounds for a grouped convolution."""


class Bounder:
    """Raises `Unsupported` where auto_LiRPA cannot be used, and `TimeoutError` once the budget is spent."""

    def __init__(self, conversion: Conversion, budget: Budget) -> None:
        self._conversion, self._budget = conversion, budget
        if not conversion.takes_batches:
            raise Unsupported("auto_LiRPA needs a graph whose first axis can be a batch")
        with contained("auto_LiRPA", budget.threads):
            self._module = self._build()
            if not agrees(self._forward, conversion.runtime, conversion.points, conversion.batch_shape):
                raise Unsupported("auto_LiRPA's reading of the graph differs from onnxruntime")
            nodes = [node for node in self._module.nodes() if node.perturbed]
            if doubtful := sorted({_kind(node) for node in nodes} - TRUSTED):
                raise Unsupported(f"auto_LiRPA's bounds are not trusted for {', '.join(doubtful)}")
        self.size = sum(int(np.prod(node.output_shape[1:])) for node in nodes)
        self._typical = conversion.runtime.replay(conversion.points)

    def _build(self) -> Any:
        from auto_LiRPA import BoundedModule

        from vere_spec.search.lirpa_rules import RULES

        x = self._conversion.points[:2]
        module = BoundedModule(self._conversion.module, self._box(x, x), dict(OPTIONS), "cpu", custom_ops=RULES)
        bound_layer = module.backward_general

        def in_time(*arguments: Any, **options: Any) -> Any:
            if self._budget.spent:
                raise TimeoutError
            return bound_layer(*arguments, **options)

        module.backward_general = in_time
        return module

    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._module(self._box(x.numpy(), x.numpy()))

    def _box(self, lower: np.ndarray, upper: np.ndarray) -> Any:
        from auto_LiRPA import BoundedTensor, PerturbationLpNorm

        low, high = (torch.tensor(end).reshape(self._conversion.batch_shape) for end in (lower, upper))
        return BoundedTensor(low / 2 + high / 2, PerturbationLpNorm(x_L=low, x_U=high))

    def __call__(self, rows: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Slopes [boxes, rows, inputs] and intercepts [boxes, rows] that lie below `rows @ y` on each box."""
        with contained("auto_LiRPA", self._budget.threads), torch.no_grad(), _no_progress_bar():
            module, boxes = self._module, len(lower)
            source, result = module.input_name[0], module.output_name[0]
            *_, linear = module.compute_bounds(
                (self._box(lower, upper),),
                C=torch.tensor(rows).repeat(boxes, 1, 1),
                method="CROWN",
                bound_upper=False,
                return_A=True,
                needed_A_dict={result: [source]},
            )
            slopes = linear[result][source]["lA"].numpy(force=True).reshape(boxes, len(rows), -1)
            intercepts = linear[result][source]["lbias"].numpy(force=True).reshape(boxes, len(rows))
            for node in module.nodes():
                if node.perturbed and _kind(node) in POSITIVE:
                    least = node.inputs[0].lower.numpy(force=True).reshape(boxes, -1).min(axis=1, keepdims=True)
                    intercepts = np.where(least > SMALLEST, intercepts, np.nan)
        return slopes, intercepts

    def contradicted(self, rows: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray, x: np.ndarray) -> bool:
        """Whether onnxruntime's output at a point of each box [boxes, inputs] shows some bound to be wrong."""
        runtime = self._conversion.runtime
        x = x.astype(runtime.input_type).astype(float)
        y = runtime(x)
        with np.errstate(all="ignore"):
            moved = np.finfo(runtime.input_type).eps * np.einsum("bri,bi->br", np.abs(slopes), np.abs(x))
            doubt = tolerance(np.vstack([y, self._typical]))[: len(y)] * np.abs(rows).sum(axis=1) + 4 * moved
            return bool((np.einsum("bri,bi->br", slopes, x) + intercepts > y @ rows.T + doubt).any())


def _no_progress_bar() -> AbstractContextManager[Any]:
    from tqdm import tqdm

    return patch("auto_LiRPA.backward_bound.tqdm", partial(tqdm, disable=True))


def _kind(node: Any) -> str:
    """The node's name, qualified in the forms where auto_LiRPA's rule is wrong."""
    kind = type(node).__name__.removeprefix("Bound")
    if kind == "Pad" and (node.value != 0 or node.attr.get("mode", "constant") != "constant"):
        return "Pad with other values than zero"
    if kind in ("AveragePool", "MaxPool") and (any(node.attr.get("pads", ())) or node.attr.get("ceil_mode")):
        return f"{kind} with padding"
    if kind == "LeakyRelu" and not 0 <= node.attr["alpha"] <= 1:
        return "LeakyRelu with a slope outside [0, 1]"
    return kind
