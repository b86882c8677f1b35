"""A network as a graph of operators over flat vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vere_spec.network.ports import Port
from vere_spec.operators import Add, Affine, Conv, Dense, Node, Operator, Relu, Select, Weighted

Parameters = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""A new weight and bias for each changed node."""


@dataclass(frozen=True, eq=False)
class Network:
    """Nodes in evaluation order: the first is the input, the last the output, and each feeds the output.

    Parameters are float64 and equal the file's. Tied ones are held once, or cannot be changed: see `ties.py`.
    """

    nodes: tuple[Node, ...]
    input_type: np.dtype
    precision: np.dtype
    """The coarsest floating-point type that the graph computes in."""
    input_ports: tuple[Port, ...]
    output_ports: tuple[Port, ...]

    @property
    def inputs(self) -> int:
        return self.nodes[0].size

    @property
    def outputs(self) -> int:
        return self.nodes[-1].size

    @property
    def last(self) -> Operator:
        return self.nodes[-1].operator

    @property
    def ends_behind_relu(self) -> bool:
        """Whether the last node is a dense layer that reads a plain Relu."""
        before = self.nodes[self.nodes[-1].inputs[0]].operator if isinstance(self.last, Dense) else None
        return isinstance(before, Relu) and not before.leak

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """The nodes whose weights a repair may change. `--layer 1` is the first of them."""
        operators = (node.operator for node in self.nodes)
        return tuple(i for i, op in enumerate(operators) if isinstance(op, Weighted) and op.weight_slot)

    def weighted(self, node: int) -> Weighted:
        operator = self.nodes[node].operator
        assert isinstance(operator, Weighted)
        return operator

    def parameters(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        return self.weighted(node).weight, self.weighted(node).bias

    @property
    def has_twins(self) -> bool:
        twins = [node.twin for node in self.nodes if node.twin is not None]
        return len(set(twins)) < len(twins)

    def without_twins(self) -> Network:
        return replace(self, nodes=tuple(replace(node, twin=None) for node in self.nodes)) if self.has_twins else self

    @cached_property
    def is_sequential(self) -> bool:
        return all(node.inputs == (i,) for i, node in enumerate(self.nodes[1:]))

    @cached_property
    def roundings(self) -> tuple[int, ...]:
        """For each node, the most roundings that a term has met since the last non-linear operator.

        The count starts at two, which covers a leaky slope and its product. The sides of an Add count together,
        because a runtime may start one side's sum from the other's result.
        """
        return tuple(map(int, self._along_runs(2, lambda count, operator: count + operator.roundings, sum)))

    def entry_roundings(self, off: Mapping[int, np.ndarray], adds: bool = True) -> list[np.ndarray]:
        """As `roundings`, for each entry of each node, where the entries `off` of some nodes are exactly zero.

        Without `adds`, it leaves out the additions within a layer that starts a run. No fusion repeats those.
        """
        counts: list[np.ndarray] = []
        zeros: list[np.ndarray] = []
        starts: list[bool] = []
        for i, (node, most) in enumerate(zip(self.nodes, self.roundings, strict=True)):
            operator, count, is_zero = node.operator, np.array(most), off.get(i, np.zeros(node.size, bool))
            is_first = all(starts[j] for j in node.inputs)
            if isinstance(operator, Dense | Conv) and is_first and not adds:
                count = count - operator.weight[0].size + 1
            elif isinstance(operator, Affine):
                count = operator.entry_roundings(most, [counts[j] for j in node.inputs], zeros[node.inputs[0]])
            if isinstance(operator, Select):
                is_zero = ~Select.forward(operator, *(~zeros[j][None] for j in node.inputs))[0]
            counts.append(np.broadcast_to(np.clip(count, 2, most), node.size))
            zeros.append(is_zero)
            starts.append(is_first if isinstance(operator, Select) else not isinstance(operator, Affine))
        return counts

    @cached_property
    def products(self) -> int:
        """The most constants that a term is multiplied by between two non-linear operators."""
        return int(max(self._along_runs(0, lambda n, op: n + op.products if isinstance(op, Weighted) else n, max)))

    @cached_property
    def gain(self) -> float:
        """The most that any choice among those constants can enlarge a value."""
        with np.errstate(all="ignore"):
            gains = self._along_runs(1, lambda gain, op: gain * op.gain if isinstance(op, Weighted) else gain, sum)
        return float(np.max(gains))

    def _along_runs(
        self, start: float, step: Callable[[float, Affine], float], at_add: Callable[[Iterable[float]], float]
    ) -> list[float]:
        """For each node, a quantity that builds up through affine operators and starts afresh after any other."""
        found: list[float] = []
        for node in self.nodes:
            operator, join = node.operator, at_add if isinstance(node.operator, Add) else max
            found.append(step(join(found[i] for i in node.inputs), operator) if isinstance(operator, Affine) else start)
        return found

    @cached_property
    def working_type(self) -> np.dtype:
        """The type that searches run in: float32, unless the model is finer."""
        return np.promote_types(self.precision, np.float32)

    @cached_property
    def _single(self) -> tuple[Operator, ...]:
        return tuple(node.operator.single for node in self.nodes)

    def _operators(self, dtype: np.dtype) -> tuple[Operator, ...]:
        return self._single if dtype == np.float32 else tuple(node.operator for node in self.nodes)

    def trace(self, x: np.ndarray, until: int = -1) -> list[np.ndarray]:
        """The values of all nodes up to `until`, each [points, size]: float32 for float32 `x`, else float64."""
        values = [x if x.dtype == np.float32 else x.astype(np.float64, copy=False)]
        nodes = self.nodes[1 : until % len(self.nodes) + 1]
        with np.errstate(all="ignore"):
            for node, operator in zip(nodes, self._operators(x.dtype)[1:], strict=False):
                values.append(operator.forward(*(values[i] for i in node.inputs)))
        return values

    def __call__(self, x: np.ndarray, node: int = -1) -> np.ndarray:
        """One node's values, by default the outputs. Works in chunks, so any number of points is fine."""
        if not len(x):
            return np.zeros((0, self.nodes[node].size), x.dtype)
        rows = max(16, 2**19 // sum(node.size for node in self.nodes))
        return np.concatenate([self.trace(x[i : i + rows], node)[-1] for i in range(0, len(x), rows)])

    def gradients(self, values: list[np.ndarray], at_end: np.ndarray, until: int = 0) -> list[np.ndarray]:
        """The gradient at the nodes of a `trace` from `until` on, given the gradient at its last node."""
        found = {len(values) - 1: at_end.astype(values[0].dtype, copy=False)}
        operators = self._operators(values[0].dtype)
        with np.errstate(all="ignore"):
            for i in range(len(values) - 1, until, -1):
                if i in found:
                    inputs = self.nodes[i].inputs
                    parts = operators[i].backward(found[i], values[i], *(values[j] for j in inputs))
                    for j, part in zip(inputs, parts, strict=True):
                        found[j] = found[j] + part if j in found else part
        zero = values[0].dtype.type(0)
        return [found[i] if i in found else np.broadcast_to(zero, value.shape) for i, value in enumerate(values)]

    def with_parameters(self, parameters: Parameters) -> Network:
        """A copy with new parameters, rounded to what the file can hold. One without a slot stays."""
        nodes = list(self.nodes)
        for i, (weight, bias) in parameters.items():
            old = self.weighted(i)
            new = replace(
                old,
                weight=old.weight_slot.rounded(weight) if old.weight_slot else old.weight,
                bias=old.bias_slot.rounded(bias) if old.bias_slot else old.bias,
            )
            nodes[i] = replace(nodes[i], operator=new)
        return replace(self, nodes=tuple(nodes))

    def with_layers_of(self, other: Network, nodes: Iterable[int]) -> Network:
        """A copy with the parameters that `other`, whose nodes are numbered alike, has at `nodes`."""
        different = (node for node in nodes if other.nodes[node].operator is not self.nodes[node].operator)
        return self.with_parameters({node: other.parameters(node) for node in different})

    def head(self, node: int) -> Network:
        """The network that ends at `node`."""
        needed = {0, node}
        for i in range(node, 0, -1):
            if i in needed:
                needed.update(self.nodes[i].inputs)
        return self._subgraph(sorted(needed))

    def tail(self, node: int) -> Network | None:
        """The network whose input is `node`'s value; None if a connection passes round that node."""
        if any(i < node for later in self.nodes[node + 1 :] for i in later.inputs):
            return None
        return self._subgraph(list(range(node, len(self.nodes))))

    def behind(self, *front: Node) -> Network:
        """The network that reads the last of these nodes, of which the first is the new input."""
        rest = (replace(node, inputs=tuple(i + len(front) - 1 for i in node.inputs)) for node in self.nodes[1:])
        return replace(self, nodes=(*front, *rest), input_ports=(Port(front[0].name, (front[0].size,)),))

    def split_activation(self, after: int = -2) -> tuple[Network, Network | None]:
        """The network in front of its last activation, and the rest; or itself and None where it cannot be cut there.

        The rest starts at the first non-linear node behind the node `after`. By default it is the last node alone.
        """
        later = range(after % len(self.nodes) + 1, len(self.nodes))
        end = next((i - 1 for i in later if not isinstance(self.nodes[i].operator, Affine)), None)
        if end is None or self.nodes[end].size != self.outputs or (rest := self.tail(end)) is None:
            return self, None
        return self.head(end), rest

    def _subgraph(self, kept: list[int]) -> Network:
        first, last = self.nodes[kept[0]], self.nodes[kept[-1]]
        nodes = {i: self.nodes[i] for i in kept} | {kept[0]: replace(first, operator=Operator(), inputs=())}
        inputs = self.input_ports if first is self.nodes[0] else (Port(first.name, (first.size,)),)
        outputs = self.output_ports if last is self.nodes[-1] else (Port(last.name, (last.size,)),)
        return replace(self, nodes=renumbered(nodes), input_ports=inputs, output_ports=outputs)


def renumbered(nodes: Mapping[int, Node]) -> tuple[Node, ...]:
    """From nodes in evaluation order that name their inputs by their keys."""
    position = {key: i for i, key in enumerate(nodes)}
    return tuple(replace(node, inputs=tuple(position[key] for key in node.inputs)) for node in nodes.values())
