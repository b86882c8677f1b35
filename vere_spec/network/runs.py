"""Runs of one or more models, and products of their inputs and outputs, as one model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
import onnx

from vere_spec.network.graph import Network
from vere_spec.network.importer import Guarded
from vere_spec.network.joining import join
from vere_spec.network.model import DISAGREEMENT, Model
from vere_spec.network.ports import Port, end_to_end
from vere_spec.network.runtime import Runtime
from vere_spec.network.sharing import named_by_origin, without_repeats
from vere_spec.operators import Scale, Unsupported
from vere_spec.operators.arithmetic import times
from vere_spec.operators.builder import Builder
from vere_spec.operators.lookup import Truncation, truncate
from vere_spec.operators.table import Variable

MAX_VERSIONS = 64
"""Each combination of the graphs that onnxruntime may run needs a proof of its own."""

Monomials = Sequence[tuple[int, ...]]
"""The factors of each product: `i` for input i, and `~j` for output j."""


class JoinedRuntime(Runtime):
    """Each run in its own session. The outputs are those of the runs, and then the monomials, as one tensor."""

    def __init__(self, runs: Sequence[Runtime], sources: np.ndarray, monomials: Monomials = ()) -> None:
        """`sources` gives, for the runs' inputs end to end, the input that each reads. They first occur in order."""
        self._runs, self._monomials = runs, monomials
        self._reads = np.split(sources, np.cumsum([run.inputs for run in runs])[:-1])
        firsts = np.unique(sources, return_index=True)[1]
        ports = end_to_end(port for run in runs for port in run.input_ports)
        self.input_ports = end_to_end(replace(p, shape=(int(np.isin(p.indices, firsts).sum()),)) for p in ports)
        self.inputs, self.input_shape = len(firsts), (len(firsts),)
        self.input_type = np.result_type(*(run.input_type for run in runs))
        self.working_type = np.promote_types(self.input_type, np.float32)
        self.integer_inputs = np.concatenate([np.zeros(0, int), *(p.indices for p in self.input_ports if p.is_integer)])
        self.labels, self._has_open_batch, self._complete = (), False, None
        self._give([Port("outputs", (sum(run.outputs for run in runs) + len(monomials),))])

    @property
    def is_plain(self) -> bool:
        return False

    @np.errstate(all="ignore")
    def replay(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), self.inputs)
        parts = [run.replay(x[:, index]) for run, index in zip(self._runs, self._reads, strict=True)]
        y = np.concatenate(parts, axis=1, dtype=np.float64)
        variables = np.hstack([x, y[:, ::-1]])
        return np.column_stack([y, *(variables[:, factors].prod(axis=1) for factors in self._monomials)])


@dataclass(frozen=True, eq=False)
class JoinedModel(Model):
    """For verification only: `stored` is just the first run's file."""

    reported: JoinedRuntime | None = None
    """Gives the outputs that a counterexample lists, also those that the property does not need."""

    @property
    def versions(self) -> tuple[Model, ...]:
        return (self, *(replace(self, graph=network, rewritten=()) for network in self.rewritten))

    def black_box(self, names: Sequence[str]) -> Model:
        return replace(self, graph=Unsupported(DISAGREEMENT), rewritten=())

    def all_outputs(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.reported.replay(x[None])[0] if self.reported else y


def join_models(
    runs: Sequence[Model], sources: np.ndarray, monomials: Monomials, reported: JoinedRuntime, are_whole: bool = False
) -> Model:
    """With `are_whole`, an input that a model casts to an integer will only be given whole values.

    Runs of one `Model` object share a session, and so they share the version of its graph.
    """
    runtime, models = JoinedRuntime([run.runtime for run in runs], sources, monomials), list(dict.fromkeys(runs))
    obstacle = next((run.graph for run in runs if isinstance(run.graph, Unsupported)), None)
    if isinstance(obstacle, Guarded):  # its test sees one run
        obstacle = Unsupported(*obstacle.args)
    if not obstacle and math.prod(len(model.versions) for model in models) > MAX_VERSIONS:
        obstacle = Unsupported(f"more than {MAX_VERSIONS} ways in which onnxruntime may rewrite its networks")
    if obstacle:
        return JoinedModel(runs[0].stored, runtime, obstacle, (), reported)

    def versions(model: Model) -> list[Network]:
        networks = [version.network if are_whole else _for_any_inputs(version.network) for version in model.versions]
        return named_by_origin(networks, model) if len(models) > 1 else networks

    def joined(choice: tuple[Network, ...]) -> Network:
        network = side_by_side([choice[models.index(run)] for run in runs], sources)
        return _with_monomials(without_repeats(network) if len(models) > 1 else network, monomials)

    written, *rewritten = map(joined, product(*map(versions, models)))
    return JoinedModel(runs[0].stored, runtime, written, tuple(rewritten), reported)


def side_by_side(networks: Sequence[Network], sources: np.ndarray) -> Network:
    """As `join`, but with no parameters tied, which only slows a proof."""
    return join({str(i): replace(network) for i, network in enumerate(networks)}, sources=sources)


def _builder(network: Network) -> Builder:
    return Builder(onnx.ModelProto(), network.nodes[0].name, network.inputs, network.input_type, lambda *_: [])


def _for_any_inputs(network: Network) -> Network:
    """With each cast of an input to integers computed, so that the input need not be whole."""
    if not any(isinstance(node.operator, Truncation) for node in network.nodes):
        return network
    builder, moved = _builder(network), [0]
    for node in network.nodes[1:]:
        if isinstance(node.operator, Truncation):
            moved.append(truncate(builder, builder.select(node.operator.index, builder.input)).node)
        else:
            builder.nodes.append(replace(node, inputs=tuple(moved[i] for i in node.inputs)))
            moved.append(len(builder.nodes) - 1)
    return replace(network, nodes=tuple(builder.nodes))


def _with_monomials(network: Network, monomials: Monomials) -> Network:
    """Provers allow for rounding in these products as in the network's own, which covers their exact values too."""
    if not monomials:
        return network
    builder, y = _builder(network), Variable(len(network.nodes) - 1, (network.outputs,))
    builder.nodes = list(network.nodes)

    def factor(variables: np.ndarray) -> Variable:
        index = np.where(variables >= 0, variables, network.inputs + ~variables)
        if (variables < 0).all():
            return builder.select(~variables, y)
        x = builder.select(index, *((builder.input, y) if (variables < 0).any() else (builder.input,)))
        return builder.add(Scale(np.ones(x.size), np.zeros(x.size), roundings=2), x)  # undoes an input's cast

    groups = defaultdict(list)
    for number, factors in enumerate(monomials):
        groups[len(factors), factors[0] == factors[1]].append(number)
    products = []
    for (_, is_square), numbers in groups.items():
        columns = np.array([monomials[number] for number in numbers]).T
        operands = [factor(column) for column in columns[int(is_square) :]]
        products.append(reduce(lambda a, b: times(builder, a, b), operands[:1] * is_square + operands))
    order = np.argsort(np.concatenate(list(groups.values())))
    outputs = builder.select(np.concatenate([y.entries, y.size + order]), y, *products)
    return replace(network, nodes=tuple(builder.nodes), output_ports=(Port("outputs", outputs.shape),))
