"""A network in the form that is bounded: affine layers and entrywise activations, with its rounding marked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vere_spec import operators
from vere_spec.bounds.batched.activations import Activation, Rectifier, SCurve, Softplus
from vere_spec.bounds.batched.linear import Convolution, Diagonal, Gather, Larger, Linear, Matrix
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding

Overrides = Mapping[int, tuple[Tensor, Tensor]]
"""A weight and a bias, shaped like the operator's own, for some of a network's nodes."""

NEURON_COST = 100
"""The entrywise work on one neuron, in multiplications of a matrix product."""

STEP_COST = 500_000
"""The fixed cost of passing one step with a batch of any size, in the same unit."""

Meter = Callable[[int], None]
"""Told of each piece of effort before it is spent. It may raise to stop the work."""


@dataclass(frozen=True, eq=False)
class Step:
    layer: Linear | Activation
    inputs: tuple[int, ...]
    size: int
    roundings: int = 0
    """As in `Network.roundings`. Zero for a step that the model does not compute."""
    settles: bool = False
    """An affine run ends here and is charged its error. Every activation reads such a step."""
    error: Tensor | None = None
    """A further error of a step that settles."""


@dataclass(frozen=True, eq=False)
class Circuit:
    """Steps in evaluation order. The first is the input, and the last settles."""

    steps: tuple[Step, ...]
    rounding: Rounding

    @cached_property
    def activations(self) -> dict[int, Activation]:
        return {i: step.layer for i, step in enumerate(self.steps) if isinstance(step.layer, Activation)}

    @cached_property
    def linears(self) -> dict[int, Linear]:
        return {i: step.layer for i, step in enumerate(self.steps) if i and isinstance(step.layer, Linear)}

    @cached_property
    def absolutes(self) -> dict[int, Linear]:
        return {i: layer.mapped(lambda p: p.abs() + self.rounding.floor) for i, layer in self.linears.items()}

    @cached_property
    def single(self) -> Circuit:
        """In float32, for searches."""
        layers = {i: layer.mapped(Tensor.float) for i, layer in self.linears.items()}
        return replace(self, steps=tuple(replace(s, layer=layers.get(i, s.layer)) for i, s in enumerate(self.steps)))

    @property
    def last(self) -> int:
        return len(self.steps) - 1

    def input_sizes(self, step: int) -> list[int]:
        return [self.steps[i].size for i in self.steps[step].inputs]

    @cached_property
    def costs(self) -> list[int]:
        """Of taking one row from each step back to the input, in multiplications."""
        products = (step.layer.products if isinstance(step.layer, Linear) else 0 for step in self.steps)
        return list(accumulate(n + NEURON_COST * step.size // 2 for n, step in zip(products, self.steps, strict=True)))

    def effort(self, step: int, rows: int) -> int:
        """A measure of time that is the same in every run."""
        return rows * self.costs[step] + STEP_COST * (step + 2)

    def capacity(self, step: int) -> int:
        """How many rows to take back from `step` at once: a few megabytes a tensor, a fraction of a second a pass."""
        return max(1, min(2**22 // sum(earlier.size for earlier in self.steps[: step + 1]), 2**30 // self.costs[step]))

    def values(self, x: Tensor, until: int) -> list[Tensor]:
        values = [x]
        for step in self.steps[1 : until + 1]:
            values.append(step.layer(*(values[i] for i in step.inputs)))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x, self.last)[-1]


class Assembly:
    """A circuit being built from a network. A final Softmax is left for the caller to add."""

    def __init__(
        self, network: Network, rounding: Rounding, device: torch.device | str, overrides: Overrides | None = None
    ) -> None:
        self.rounding, self.device = rounding, device
        self.steps = [Step(Linear(), (), network.inputs, network.roundings[0])]
        self.has_softmax = isinstance(network.nodes[-1].operator, operators.Softmax)
        uses = Counter(i for node in network.nodes for i in node.inputs)
        places = [0]

        def settled(node: int) -> int:
            return self.settle(places[node], network.roundings[node], shared=uses[node] > 1)

        for i, node in enumerate(network.nodes[1 : len(network.nodes) - self.has_softmax], 1):
            operator, rule = node.operator, _RULES[type(node.operator)]
            if not isinstance(operator, operators.Affine):
                places.append(rule(self, operator, settled(node.inputs[0])))
                continue
            inputs = tuple(places[j] for j in node.inputs)
            if isinstance(operator, operators.Weighted):
                parameters = (overrides or {}).get(i, (operator.weight, operator.bias))
                layer = rule(operator, *map(self.tensor, parameters))
            else:
                layer = rule(self, operator, sum(self.steps[j].size for j in inputs))
            places.append(self.add(Step(layer, inputs, node.size, network.roundings[i])))
        self.output = settled(network.nodes[-1].inputs[0] if self.has_softmax else len(places) - 1)
        """The step that holds the outputs, or the logits."""

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        source = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64, order="C"))
        return source.to(self.device, torch.float64)

    def circuit(self) -> Circuit:
        return Circuit(tuple(self.steps), self.rounding)

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def settle(self, source: int, roundings: int, shared: bool = True) -> int:
        """The value of `source` as computed. Other readers of a shared step may see it rounded differently."""
        step = self.steps[source]
        if shared or not source or isinstance(step.layer, Activation):
            return self.add(Step(Linear(), (source,), step.size, roundings, settles=True))
        self.steps[source] = replace(step, roundings=roundings, settles=True)
        return source

    def activate(self, activation: Activation, source: int) -> int:
        return self.add(Step(activation, (source,), self.steps[source].size))

    def gathering(self, index: np.ndarray, size: int) -> Gather:
        """Index -1 gives zero."""
        return Gather(torch.tensor(np.where(index < 0, size, index).ravel(), dtype=torch.int64, device=self.device))

    def gather(self, index: np.ndarray, *sources: int) -> int:
        layer = self.gathering(index, sum(self.steps[i].size for i in sources))
        return self.add(Step(layer, sources, index.size))

    def difference(self, first: int, second: int) -> int:
        ones = self.tensor(np.ones(1))
        return self.add(Step(Diagonal(weights=(ones, -ones)), (first, second), self.steps[first].size, settles=True))

    def tournament(self, source: int, index: np.ndarray, activation: Activation) -> int:
        """Reduce each column of `source[index]` in pairs by `a + activation(b - a)`."""
        sources: tuple[int, ...] = (source,)
        while len(index) > 1:
            pairs = len(index) // 2
            first, second = (self.gather(index[k : 2 * pairs : 2], *sources) for k in (0, 1))
            excess = self.activate(activation, self.difference(second, first))
            size = self.steps[first].size
            exact = isinstance(activation, Rectifier)
            join = Step(Larger(), (first, excess, second), size) if exact else Step(Linear(), (first, excess), size)
            winners, bye = self.add(join), index[2 * pairs :]
            sources = (winners, self.gather(bye, *sources)) if len(bye) else (winners,)
            index = np.arange(size + bye.size).reshape(-1, index.shape[1])
        return self.gather(index, *sources)

    def probabilities(self, classes: np.ndarray) -> int:
        """Some outputs of the final Softmax, each the Sigmoid of its logit less the log-sum-exp of the others."""
        size, own = self.steps[self.output].size, self.rounding.own
        if size == 1:
            one = Diagonal(weights=(self.tensor(np.zeros(1)),), bias=self.tensor(np.ones(1)))
            error = self.tensor(np.array([self.rounding.softmax(size)]))
            return self.add(Step(one, (self.output,), 1, settles=True, error=error))
        others = (classes + np.arange(1, size)[:, None]) % size
        rest = self.tournament(self.output, others, Softplus(own, own))
        odds = self.difference(self.gather(classes, self.output), rest)
        return self.settle(self.activate(SCurve(self.rounding.softmax(size), own, 0.5), odds), 0)

    def whole(self) -> Circuit:
        """The circuit that ends in the network's outputs."""
        if self.has_softmax:
            self.probabilities(np.arange(self.steps[self.output].size))
        return self.circuit()


def _convolution(operator: operators.Conv, weight: Tensor, bias: Tensor) -> Linear:
    windows = torch.from_numpy(operator.windows.ravel() + 1).to(weight.device)
    bias = bias.repeat_interleave(math.prod(operator.output_shape[1:]))
    return Convolution(operator, windows, weights=(weight,), bias=bias)


def _s_curve(scale: float) -> Callable[[Assembly, Any, int], int]:
    return lambda into, _, source: into.activate(SCurve(into.rounding.curve, into.rounding.own, scale), source)


_RULES: dict[type, Callable[[Any, Any, Any], Any]] = {
    # Weighted operators give a layer for a weight and a bias.
    operators.Dense: lambda _, weight, bias: Matrix(weights=(weight,), bias=bias),
    operators.Scale: lambda _, weight, bias: Diagonal(weights=(weight,), bias=bias),
    operators.Conv: _convolution,
    # Other affine operators give a layer for their inputs' total size.
    operators.Select: lambda into, operator, size: into.gathering(operator.index, size),
    operators.Add: lambda into, operator, size: Linear(),
    # The rest add their steps after a settled one.
    operators.Relu: lambda into, operator, source: into.activate(Rectifier(float(operator.leak)), source),
    operators.Sigmoid: _s_curve(0.5),
    operators.Tanh: _s_curve(1.0),
    operators.Max: lambda into, operator, source: into.tournament(source, operator.index, Rectifier()),
}
