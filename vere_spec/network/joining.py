"""Several runs, of one network or of different ones, as one network."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.network.ports import Port, end_to_end
from vere_spec.network.ties import merge_layers
from vere_spec.operators import Affine, Node, Operator, Scale, Select


def join(
    runs: Mapping[str, Network], shared: Mapping[str, str] | None = None, sources: np.ndarray | None = None
) -> Network:
    """The named runs side by side, with their ports in order and named `run.port`.

    `shared` gives, for some input ports, the port that they read instead. Runs of one `Network` object have their
    parameters tied: each of its layers is one layer of the result.

    `sources` shares single entries: for each of those input ports' entries, the entry of one flat input that it reads.
    """
    shared, networks = shared or {}, runs.values()
    inputs = {f"{run}.{port.name}": port for run, network in runs.items() for port in network.input_ports}
    outputs = {f"{run}.{port.name}": port for run, network in runs.items() for port in network.output_ports}
    ports = _end_to_end({name: port for name, port in inputs.items() if name not in shared})
    for name, other in shared.items():
        if name not in inputs or other not in ports or inputs[name].shape != ports[other].shape:
            raise ValueError(f"{name} cannot read {other}: they must be inputs of one shape, the second not shared")

    input_type = np.result_type(*(network.input_type for network in networks))
    input_ports = tuple(ports.values()) if sources is None else (Port("inputs", (int(sources.max()) + 1,)),)
    nodes, ends = [Node(Operator(), (), sum(port.size for port in input_ports))], []
    # A changed copy of a network has the same objects for its unchanged layers, and must not be tied to it.
    operators = {network: [copy.copy(node.operator) for node in network.nodes] for network in networks}
    for run, network in runs.items():
        names = (f"{run}.{port.name}" for port in network.input_ports)
        index = np.concatenate([ports[shared.get(name, name)].indices for name in names])
        nodes.append(Node(Select(index if sources is None else sources[index]), (0,), len(index)))
        if network.input_type != input_type:  # its own cast, after that to the finer type
            cast = Scale(np.ones(len(index)), np.zeros(len(index)), roundings=2)
            nodes.append(Node(cast, (len(nodes) - 1,), len(index)))
        start, twins = len(nodes) - 1, count()
        for node, operator in zip(network.nodes[1:], operators[network][1:], strict=True):
            twin = None if isinstance(operator, Affine) else next(twins)
            nodes.append(replace(node, operator=operator, inputs=tuple(start + i for i in node.inputs), twin=twin))
        ends.append(len(nodes) - 1)
    size = sum(network.outputs for network in networks)
    nodes.append(Node(Select(np.arange(size)), tuple(ends), size))

    precision = min((network.precision for network in networks), key=lambda kind: kind.itemsize)
    joined = Network(tuple(nodes), input_type, precision, input_ports, tuple(_end_to_end(outputs).values()))
    return merge_layers(joined, lambda layer: layer.weight_slot and layer)


def _end_to_end(ports: Mapping[str, Port]) -> dict[str, Port]:
    return {port.name: port for port in end_to_end(replace(port, name=name) for name, port in ports.items())}
