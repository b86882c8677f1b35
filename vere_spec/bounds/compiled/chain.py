"""A network and a region as the compiled search wants them: dense layers, each with its rounding error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Affine, Dense, Node, Relu, Scale, Select, Weighted
from vere_spec.spec.region import Region


@dataclass(frozen=True)
class Layer:
    """`leaky_relu(weight @ h + bias + e)`, where `|e| <= weight_error @ |h| + bias_error` if all `|h| < ceiling`."""

    weight: np.ndarray
    bias: np.ndarray
    weight_error: np.ndarray
    bias_error: np.ndarray
    ceiling: float
    leak: float = 1.0


@dataclass(frozen=True)
class Chain:
    layers: tuple[Layer, ...]
    """From the free inputs to the atoms."""
    free: np.ndarray
    atom_inputs: np.ndarray  # [atoms, free inputs]
    first_constraint: int
    clauses: tuple[np.ndarray, ...]
    own_error: float


def is_chain(network: Network) -> bool:
    kinds = Dense | Scale | Select | Relu
    return network.is_sequential and all(isinstance(node.operator, kinds) for node in network.nodes[1:])


def free_and_fixed(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of at least one free input, and a point [inputs] that is zero at those."""
    free = np.flatnonzero(lower < upper) if (lower < upper).any() else np.zeros(1, int)
    fixed = lower.copy()
    fixed[free] = 0
    return free, fixed


@np.errstate(all="ignore")  # an overflow shows in the ceilings
def build_chain(network: Network, region: Region, rounding: Rounding) -> Chain:
    lower, upper = rounding.box(region.lower, region.upper)
    free, fixed = free_and_fixed(lower, upper)
    layers = _layers(network, rounding, np.equal.outer(free, np.arange(len(fixed))).astype(float), fixed)

    on_outputs, on_inputs, offset, clauses = region.bad_case_on_box()
    slack = rounding.own * np.abs(offset) + rounding.input_slack(on_inputs, lower, upper) + 1e-160
    last = Layer(on_outputs, offset + on_inputs @ fixed, rounding.own * np.abs(on_outputs), slack, 1e150)
    return Chain((*layers, last), free, on_inputs[:, free], len(region.condition.offset), clauses, rounding.own)


def _layers(network: Network, rounding: Rounding, basis: np.ndarray, origin: np.ndarray) -> list[Layer]:
    """Merge each affine run, and the Relu after it, into one layer.

    A leaky Relu is never the last, because it is the layer after it that covers the underflow of its product.
    """
    nodes = network.nodes
    ends = [i for i, node in enumerate(nodes) if isinstance(node.operator, Relu)]
    ends += [] if isinstance(network.last, Relu) and not network.last.leak else [len(nodes)]
    layers, start = [], 0
    for end in ends:
        run = nodes[start + 1 : end]
        if start:
            basis, origin = None, np.zeros(nodes[start].size)  # type: ignore[assignment]
        layer = _merge(run, basis, origin, rounding, network.roundings[end - 1])
        activation = nodes[end].operator if end < len(nodes) else None
        layers.append(replace(layer, leak=activation.leak) if isinstance(activation, Relu) else layer)
        start = end
    return layers


def _merge(
    run: tuple[Node, ...], basis: np.ndarray | None, origin: np.ndarray, rounding: Rounding, roundings: int
) -> Layer:
    """The run's map from `h`, where its input is `h @ basis + origin`. A basis of None is the identity."""
    linear, constant = basis, origin[None]
    linear_size, constant_size = basis, np.abs(constant) + rounding.floor
    growth, unit_size = 1.0, np.ones_like(constant)
    for node in run:
        assert isinstance(node.operator, Affine)
        absolute = node.operator.absolute(rounding.floor)
        linear, constant = _compose(linear, node.operator, len(origin)), node.operator.forward(constant)
        linear_size, constant_size = _compose(linear_size, absolute, len(origin)), absolute.forward(constant_size)
        unit_size = absolute.forward(unit_size)
        growth = np.maximum(growth, unit_size.max())
    if linear is None or linear_size is None:
        linear = linear_size = np.eye(len(origin))
    ceiling = rounding.ceiling / growth
    share = rounding.relative(roundings)
    safe = ceiling > max(1.0, np.abs(origin).max())
    return Layer(linear.T, constant[0], share * linear_size.T, share * constant_size[0], ceiling if safe else 0.0)


def _compose(rows: np.ndarray | None, operator: Affine, size: int) -> np.ndarray:
    """`rows`, or the identity, through the operator without its bias."""
    if rows is None and isinstance(operator, Dense):
        return operator.weight.T
    if isinstance(operator, Weighted):
        operator = replace(operator, bias=np.zeros_like(operator.bias))
    return operator.forward(np.eye(size) if rows is None else rows)
