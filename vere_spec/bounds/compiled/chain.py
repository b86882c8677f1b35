"""A network and a region as the compiled search wants them: dense layers, each with its rounding error."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vere_spec.bounds.evidence import first_atom
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Affine, Dense, Relu, Weighted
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
    whole: np.ndarray  # [free inputs] true for those that take only whole values
    atom_inputs: np.ndarray  # [atoms, free inputs]
    first_constraint: int
    clauses: tuple[np.ndarray, ...]
    own_error: float
    variables: np.ndarray
    """For a plain chain: the numbers that its free inputs, neurons and atoms have in a proof's record."""


def is_chain(network: Network) -> bool:
    return _levels(network) is not None


def is_plain_chain(network: Network) -> bool:
    """With no branches side by side, so that its layers are those of a certificate."""
    return all(len(level) == 1 for level in _levels(network) or [[]])


def _levels(network: Network) -> list[list[int]] | None:
    """The nodes that make up the input and each hidden layer; None if the network is no chain.

    Branches may run side by side, as long as each Relu reads only the level before its own, and those of a level have
    one leak. A branch that ends early is carried through the later levels, which leave a plain Relu's value as it is.
    """
    depths, leaks, sources = {0: 0}, {0: 1.0}, [{0}]  # `sources`: what each node is an affine function of
    for i, node in enumerate(network.nodes[1:], 1):
        read = set[int]().union(*(sources[j] for j in node.inputs))
        if isinstance(node.operator, Relu) and len({depths[j] for j in read}) == 1:
            depths[i], leaks[i], read = depths[min(read)] + 1, node.operator.leak, {i}
        elif not (isinstance(node.operator, Affine) and node.operator.is_dense):
            return None
        sources.append(read)
    levels = [[i for i in depths if depths[i] == depth] for depth in range(max(depths.values()) + 1)]
    early = sorted(sources[-1].difference(levels[-1]))
    if any(leaks[i] for i in early) or any(leaks[i] != leaks[level[0]] for level in levels for i in level):
        return None
    return [level + [i for i in early if depths[i] < depth] for depth, level in enumerate(levels)]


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
    whole, first_constraint = np.isin(free, region.whole), len(region.condition.offset)
    neurons, atoms = np.arange(sum(len(layer.bias) for layer in layers)), np.arange(len(offset))
    variables = np.concatenate([free, network.inputs + neurons, first_atom(network) + atoms])
    return Chain((*layers, last), free, whole, on_inputs[:, free], first_constraint, clauses, rounding.own, variables)


def _layers(network: Network, rounding: Rounding, basis: np.ndarray, origin: np.ndarray) -> list[Layer]:
    """Merge the affine nodes in front of each level, and its Relus, into one layer. The input is `h @ basis + origin`.

    A leaky Relu is never the last, because it is the layer after it that covers the underflow of its product.
    """
    nodes, levels, layers = network.nodes, _levels(network), []
    assert levels is not None

    def merged(level: list[int], ends: list[int]) -> Layer:
        forms = {0: _Form.of(basis, origin, rounding)} if level == [0] else _parts(network, level, rounding)
        return _merge(network, forms, ends, rounding)

    for before, level in pairwise(levels):
        relu = nodes[level[0]].operator
        assert isinstance(relu, Relu)
        layer = merged(before, [i if i in before else nodes[i].inputs[0] for i in level])
        layers.append(replace(layer, leak=relu.leak))
    if not isinstance(network.last, Relu) or network.last.leak:
        layers.append(merged(levels[-1], [len(nodes) - 1]))
    return layers


class _Form(NamedTuple):
    """A node's value `h @ linear + constant`, and its magnitude. None stands for the identity."""

    linear: np.ndarray | None
    constant: np.ndarray  # [1, size]
    linear_size: np.ndarray | None
    constant_size: np.ndarray
    unit_size: np.ndarray
    """The magnitude where every entry of the level before is one."""

    @classmethod
    def of(cls, basis: np.ndarray | None, origin: np.ndarray, rounding: Rounding) -> _Form:
        return cls(basis, origin[None], basis, np.abs(origin[None]) + rounding.floor, np.ones((1, len(origin))))


def _parts(network: Network, level: list[int], rounding: Rounding) -> dict[int, _Form]:
    """Each node of a level as its part of `h`."""
    sizes = [network.nodes[i].size for i in level]
    bases = np.split(np.eye(sum(sizes)), np.cumsum(sizes[:-1]), axis=1) if len(level) > 1 else [None]
    return {i: _Form.of(basis, np.zeros(size), rounding) for i, basis, size in zip(level, bases, sizes, strict=True)}


def _merge(network: Network, forms: dict[int, _Form], ends: list[int], rounding: Rounding) -> Layer:
    """The map to the nodes `ends`, laid end to end, from the level whose `forms` are given. It adds to `forms`."""
    largest = max(1.0, *(np.abs(form.constant).max() for form in forms.values()))
    for i, node in enumerate(network.nodes[: max(ends) + 1]):
        if isinstance(operator := node.operator, Affine) and all(j in forms for j in node.inputs):
            linear, constant, linear_size, constant_size, unit_size = zip(*(forms[j] for j in node.inputs), strict=True)
            absolute, sizes = operator.absolute(rounding.floor), [part.size for part in constant]
            forms[i] = _Form(
                _compose(linear, operator, sizes),
                operator.forward(*constant),
                _compose(linear_size, absolute, sizes),
                absolute.forward(*constant_size),
                absolute.forward(*unit_size),
            )
    ceiling = rounding.ceiling / np.max([form.unit_size.max() for form in forms.values()])
    blocks = []
    for end in ends:
        form, share = forms[end], rounding.relative(network.roundings[end])
        linear, linear_size = (_matrix(rows, form.constant.size).T for rows in (form.linear, form.linear_size))
        blocks.append((linear, form.constant[0], share * linear_size, share * form.constant_size[0]))
    weight, bias, weight_error, bias_error = map(np.concatenate, zip(*blocks, strict=True))
    return Layer(weight, bias, weight_error, bias_error, ceiling if ceiling > largest else 0.0)


def _matrix(rows: np.ndarray | None, size: int) -> np.ndarray:
    return np.eye(size) if rows is None else rows


def _compose(inputs: tuple[np.ndarray | None, ...], operator: Affine, sizes: list[int]) -> np.ndarray:
    """Each input's rows through the operator without its bias."""
    if inputs[0] is None and isinstance(operator, Dense):
        return operator.weight.T
    if isinstance(operator, Weighted):
        operator = replace(operator, bias=np.zeros_like(operator.bias))
    return operator.forward(*map(_matrix, inputs, sizes))
