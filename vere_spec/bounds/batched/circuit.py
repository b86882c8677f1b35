"""A network in the form that is bounded: affine layers, activations and products, with its rounding marked."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.cones import Residual, Secant
from vere_spec.bounds.batched.linear import (
    Convolution,
    Diagonal,
    Gather,
    Larger,
    Linear,
    Matrix,
    Span,
    Sparse,
    TransposedConvolution,
    Winner,
)
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Activation, Affine, Conv, Product, Relu
from vere_spec.operators.rowwise import Ball, Simplex

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from vere_spec.bounds.batched.record import Recorder

Overrides = Mapping[int, tuple[Tensor, Tensor]]
"""A weight and a bias, shaped like the operator's own, for some of a network's nodes."""

NEURON_COST = 100
"""The entrywise work on one neuron, in multiplications of a matrix product."""

STEP_COST = 500_000
"""The fixed cost of passing one step with a batch of any size, in the same unit."""

SLOW = 2**29
"""Passes that take so many in torch repay the search for ways to shorten them."""

Meter = Callable[[int], None]
"""Told of each piece of effort before it is spent. It may raise to stop the work."""


@dataclass(frozen=True, eq=False)
class Step:
    layer: Linear | Activation | Product
    inputs: tuple[int, ...]
    size: int
    roundings: int = 0
    """As in `Network.roundings`. Zero for a step that the model does not compute."""
    settles: bool = False
    """A run of affine steps ends here, and its rounding error is added. Every activation reads such a step."""
    error: Tensor | None = None
    """A further error of a step that settles."""
    least: float = -math.inf
    """No entry of a step that settles is below this, whatever the rounding."""
    shares: Tensor | None = None
    """[2, size]: the share of `roundings` that each entry meets, with and without its first layer's additions."""
    beside: tuple[int, ...] = ()
    """For a `Secant`, the activations of the two runs. For a `Residual`, those and their `Secant`."""
    limited_by: tuple[int, ...] = ()
    """For a `Ball`, the step at which its deviations settle, and the activations that give its other inputs."""


@dataclass(frozen=True, eq=False)
class Circuit:
    """Steps in evaluation order. The first is the input, and the last settles."""

    steps: tuple[Step, ...]
    rounding: Rounding
    recorder: Recorder | None = None
    """For a certificate. Bounds that it cannot record are then not taken."""

    @cached_property
    def activations(self) -> dict[int, Activation | Product]:
        """The steps that are relaxed. The entries of their inputs are the neurons."""
        return {i: step.layer for i, step in enumerate(self.steps) if not isinstance(step.layer, Linear)}

    @cached_property
    def linears(self) -> dict[int, Linear]:
        return {i: step.layer for i, step in enumerate(self.steps) if i and isinstance(step.layer, Linear)}

    @cached_property
    def has_products(self) -> bool:
        return any(isinstance(layer, Product) for layer in self.activations.values())

    @cached_property
    def residuals(self) -> list[int]:
        return [i for i, layer in self.activations.items() if isinstance(layer, Residual)]

    @cached_property
    def contests(self) -> set[int]:
        """The ReLUs that choose the larger of two values."""
        return {step.inputs[1] for step in self.steps if isinstance(step.layer, Larger)}

    @cached_property
    def is_trained(self) -> bool:
        """Whether gradients are wanted for some of its parameters."""
        parameters = (part for layer in self.linears.values() for part in (*layer.weights, layer.bias))
        return any(part is not None and part.requires_grad for part in parameters)

    @cached_property
    def reached(self) -> list[Tensor]:
        """For each step, flags the entries that the last step may depend on."""
        device = next((weight.device for layer in self.linears.values() for weight in layer.weights), None)
        flags = [torch.zeros(step.size, dtype=torch.bool, device=device) for step in self.steps]
        flags[-1].fill_(True)
        for i, step in reversed(list(enumerate(self.steps))[1:]):
            if isinstance(step.layer, Linear):
                pattern = step.layer.mapped(lambda part: (part != 0).float())
                parts = [part[0] > 0 for part in pattern.transpose(flags[i][None].float(), self.input_sizes(i))]
            elif isinstance(step.layer, Product):
                parts = [step.layer.gradient(flags[i].float(), torch.ones_like(flags[step.inputs[0]]).float()) > 0]
            else:
                parts = [flags[i] | flags[i].any() if isinstance(step.layer, Simplex) else flags[i]]
            for source, part in zip(step.inputs, parts, strict=False):
                flags[source] |= part
        return flags

    @cached_property
    def unread(self) -> dict[int, Tensor]:
        """In a large circuit, flags the neurons that are not `reached`, for each activation that has some."""
        is_large = self.is_slow(self.last, sum(map(self.neurons, self.activations)))
        reached = {i: self.reached[self.steps[i].inputs[0]] for i in self.activations} if is_large else {}
        return {i: ~flags for i, flags in reached.items() if not flags.all()}

    @cached_property
    def absolutes(self) -> dict[int, Linear]:
        return {i: layer.mapped(lambda p: p.abs() + self.rounding.floor) for i, layer in self.linears.items()}

    @cached_property
    def monotone_runs(self) -> dict[int, list[int]]:
        """The affine runs that have no negative weight, by the step at which each settles."""
        runs: dict[int, set[int]] = {0: set()}
        found = {}
        for i, step in enumerate(self.steps[1:], 1):
            goes_on = i in self.linears and step.error is None and all(j in runs for j in step.inputs)
            if goes_on and all((weight >= 0).all() for weight in self.linears[i].weights):
                runs[i] = {i}.union(*(runs[j] for j in step.inputs))
            if step.settles and i in runs:
                found[i] = sorted(runs[i])
            sums_terms = isinstance(step.layer, Product) and step.layer.terms > 1  # which the next run is charged for
            if step.settles or (i in self.activations and not sums_terms):
                runs[i] = set()
        return found

    @cached_property
    def single(self) -> Circuit:
        """In float32, for searches."""
        return self.with_layers({i: layer.mapped(Tensor.float) for i, layer in self.linears.items()})

    def with_layers(self, layers: Mapping[int, Linear | Activation | Product]) -> Circuit:
        return replace(self, steps=tuple(replace(s, layer=layers.get(i, s.layer)) for i, s in enumerate(self.steps)))

    @property
    def last(self) -> int:
        return len(self.steps) - 1

    def input_sizes(self, step: int) -> list[int]:
        return [self.steps[i].size for i in self.steps[step].inputs]

    def neurons(self, step: int) -> int:
        """How many bounds are kept for the input, or for an activation."""
        return sum(self.input_sizes(step)) or self.steps[step].size

    @cached_property
    def costs(self) -> list[int]:
        """Of taking one row from each step back to the input, in multiplications."""
        products = (step.layer.products if isinstance(step.layer, Linear) else 0 for step in self.steps)
        return list(accumulate(n + NEURON_COST * step.size // 2 for n, step in zip(products, self.steps, strict=True)))

    def effort(self, step: int, rows: int) -> int:
        """A measure of time that is the same in every run."""
        return rows * self.costs[step] + STEP_COST * (step + 2)

    def is_slow(self, step: int, rows: int) -> bool:
        return rows * self.costs[step] >= SLOW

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
    """A circuit being built: the `Assembler` to which each operator of a network adds its steps."""

    def __init__(
        self,
        network: Network,
        rounding: Rounding,
        device: torch.device | str,
        overrides: Overrides | None = None,
        links_twins: bool = False,
    ) -> None:
        """With `links_twins`, the differences between the activations of joined runs are bounded too."""
        self.rounding, self.device = rounding, device
        self._network, self._settled = network, dict[int, int]()
        """For each step at which a node settles, that node."""
        self._twins: Iterator[int] = iter(())
        firsts: dict[int | None, list[int]] = {}
        self.steps = [Step(Linear(), (), network.inputs, network.roundings[0])]
        uses = Counter(i for node in network.nodes for i in node.inputs)
        self.places = places = [0]
        """The step of each node."""

        def settled(node: int) -> int:
            step = self.settle(places[node], network.roundings[node], shared=uses[node] > 1)
            self._settled[step] = node
            if (least := float(np.min(network.nodes[node].limits[0]))) >= 0:  # a runtime may round the limit
                least -= rounding.relative(2) * (least + rounding.floor)
                self.steps[step] = replace(self.steps[step], least=max(0.0, least))
            return step

        for i, node in enumerate(network.nodes[1:], 1):
            operator = node.operator
            if overrides and i in overrides:
                weight, bias = overrides[i]
                operator = replace(network.weighted(i), weight=weight, bias=bias)  # type: ignore[arg-type]
            if isinstance(operator, Affine):
                places.append(operator.assemble(self, *(places[j] for j in node.inputs)))
                self.steps[places[i]] = replace(self.steps[places[i]], roundings=network.roundings[i])
            else:
                start, self._twins = len(self.steps), iter(firsts.get(node.twin, ()))
                places.append(operator.assemble(self, *map(settled, node.inputs)))
                if links_twins and node.twin is not None:
                    added = range(start, len(self.steps))
                    firsts.setdefault(node.twin, [j for j in added if isinstance(self.steps[j].layer, Activation)])
        self.output = places[-1] if self.steps[places[-1]].settles else settled(len(places) - 1)
        """The step that holds the network's outputs."""

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        source = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64, order="C"))
        return source.to(self.device, torch.float64)

    def box(self, lower: np.ndarray, upper: np.ndarray) -> Span:
        """[1, 1, inputs] each."""
        return self.tensor(lower)[None, None], self.tensor(upper)[None, None]

    def circuit(self) -> Circuit:
        return Circuit(tuple(self.steps), self.rounding)

    def counted(self, spans: Mapping[int, Span], recorder: Recorder | None = None) -> Circuit:
        """The circuit with each entry charged its own roundings, and not the most of any in its node.

        It holds where the activations' inputs are within `spans`, since a ReLU that is off adds nothing to a sum.
        The auditor charges a sum that cancels like any other, and so must a circuit with a `recorder`.
        """
        network, steps, off = self._network, list(self.steps), {}
        for i, node in enumerate(network.nodes):
            if isinstance(node.operator, Relu) and not node.operator.leak and self.places[i] in spans:
                off[i] = (spans[self.places[i]][1] <= 0).all(0)[0].numpy(force=True)
        counts = network.entry_roundings(off), network.entry_roundings(off, adds=bool(recorder))
        for step, i in self._settled.items():
            shares = np.minimum([each[i] for each in counts], counts[0][i]) / network.roundings[i]
            if shares.min() < 1:
                steps[step] = replace(steps[step], shares=self.tensor(shares))
        return Circuit(tuple(steps), self.rounding, recorder)

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def settle(self, source: int, roundings: int, shared: bool = True, *, error: float = 0.0) -> int:
        """The value of `source` as computed. Other readers of a shared step may see it rounded differently."""
        step, further = self.steps[source], self.tensor(np.full(1, error)) if error else None
        if shared or not source or step.settles or not isinstance(step.layer, Linear):
            return self.add(Step(Linear(), (source,), step.size, roundings, settles=True, error=further))
        self.steps[source] = replace(step, roundings=roundings, settles=True, error=further)
        return source

    @property
    def unit(self) -> float:
        return self.rounding.unit

    def size(self, source: int) -> int:
        return self.steps[source].size

    def activate(self, activation: Activation, source: int) -> int:
        computed = activation.as_computed(self.rounding.unit, self.rounding.own)
        own, twin = self.add(Step(computed, (source,), self.size(source))), next(self._twins, None)
        other = self.steps[twin].layer if twin and self.size(twin) == self.size(own) else None
        if twin and isinstance(other, Activation) and other.is_lipschitz and other.equals(computed):
            return self._linked(twin, own, Secant(other, computed))
        return own

    def _linked(self, first: int, second: int, layer: Secant) -> int:
        """The second step's value, which a bound may also take as the first's plus the change between them."""
        size, change = self.size(second), self.difference(*(self.steps[i].inputs[0] for i in (second, first)))
        secant = self.add(Step(layer, (change,), size, beside=(first, second)))
        nothing = self.difference(self.total(first, secant), second)
        return self.total(second, self.add(Step(Residual(), (nothing,), size, beside=(first, second, secant))))

    def confine(self, ball: Ball, source: int, deviations: int, *others: int) -> int:
        step = self.activate(ball, source)
        limited_by = (deviations, *(self.steps[i].inputs[0] for i in others))
        self.steps[step] = replace(self.steps[step], limited_by=limited_by)
        return step

    def multiply(self, product: Product, source: int) -> int:
        return self.add(Step(product, (source,), product.outputs))

    def matrix(self, weight: np.ndarray, bias: np.ndarray, source: int) -> int:
        return self.add(Step(Matrix(weights=(self.tensor(weight),), bias=self.tensor(bias)), (source,), len(bias)))

    def diagonal(self, weight: np.ndarray, bias: np.ndarray, source: int) -> int:
        return self.add(Step(Diagonal(weights=(self.tensor(weight),), bias=self.tensor(bias)), (source,), len(bias)))

    def sparse(self, weight: csr_array, bias: np.ndarray, source: int) -> int:
        entries = weight.tocoo()
        places = torch.tensor(np.array(entries.coords), dtype=torch.int64, device=self.device)
        linear = Sparse(places, len(bias), weights=(self.tensor(entries.data),), bias=self.tensor(bias))
        return self.add(Step(linear, (source,), len(bias)))

    def convolution(self, layer: Conv, source: int, *, transposed: bool = False) -> int:
        windows = torch.from_numpy(layer.windows.ravel() + 1).to(self.device)
        if transposed:
            transpose = TransposedConvolution(layer, windows, weights=(self.tensor(layer.weight),))
            return self.add(Step(transpose, (source,), math.prod(layer.input_shape)))
        bias = self.tensor(layer.bias).repeat_interleave(math.prod(layer.output_shape[1:]))
        linear = Convolution(layer, windows, weights=(self.tensor(layer.weight),), bias=bias)
        return self.add(Step(linear, (source,), len(bias)))

    def gather(self, index: np.ndarray, *sources: int) -> int:
        """Entries of the sources laid end to end. Index -1 gives zero."""
        places = np.where(index < 0, sum(map(self.size, sources)), index).ravel()
        return self.add(Step(Gather(torch.tensor(places, dtype=torch.int64, device=self.device)), sources, index.size))

    def total(self, *sources: int) -> int:
        return self.add(Step(Linear(), sources, self.size(sources[0])))

    def difference(self, first: int, second: int) -> int:
        ones = self.tensor(np.ones(1))
        return self.add(Step(Diagonal(weights=(ones, -ones)), (first, second), self.size(first), settles=True))

    def tournament(self, source: int, index: np.ndarray, activation: Activation) -> int:
        """Reduce each column of `source[index]` in pairs by `a + activation(b - a)`."""
        sources: tuple[int, ...] = (source,)
        while len(index) > 1:
            pairs = len(index) // 2
            first, second = (self.gather(index[k : 2 * pairs : 2], *sources) for k in (0, 1))
            excess = self.activate(activation, self.difference(second, first))
            layer = Larger() if isinstance(activation, Relu) else Winner()
            winners = self.add(Step(layer, (first, excess, second), self.size(first)))
            bye = index[2 * pairs :]
            sources = (winners, self.gather(bye, *sources)) if len(bye) else (winners,)
            index = np.arange(self.size(winners) + bye.size).reshape(-1, index.shape[1])
        return self.gather(index, *sources)
