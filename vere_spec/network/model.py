"""A user's model: its file, the referee that runs it, and our reading of its graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from vere_spec.errors import InputError
from vere_spec.network import nnet
from vere_spec.network.builder import Unsupported
from vere_spec.network.export import with_weights
from vere_spec.network.graph import Network
from vere_spec.network.importer import import_graph
from vere_spec.network.rounding import Rounding
from vere_spec.network.runtime import Runtime
from vere_spec.network.storage import Stored, format_of, read_model, write_model


@dataclass(frozen=True, eq=False)
class Model:
    stored: Stored
    runtime: Runtime
    graph: Network | Unsupported

    @classmethod
    def load(cls, path: Path, shape: tuple[int, ...] | None = None) -> Model:
        """`shape` gives sizes to the input's open dimensions."""
        return cls.of(read_model(path), shape)

    @classmethod
    def of(cls, stored: Stored, shape: tuple[int, ...] | None = None) -> Model:
        runtime = Runtime(stored.proto, str(stored.path), shape)
        try:
            with np.errstate(all="ignore"):  # a parameter that is not finite keeps every proof from succeeding
                network = import_graph(stored.proto, runtime.input_name, runtime.input_shape, runtime.input_type)
        except Unsupported as reason:
            return cls(stored, runtime, reason)
        if not _agrees(network, runtime):
            return cls(stored, runtime, Unsupported("a graph that onnxruntime computes differently from our reading"))
        return cls(stored, runtime, network)

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def notices(self) -> tuple[str, ...]:
        """What a user should know of how the file was read."""
        return (nnet.UNITS,) if format_of(self.path) == ".nnet" else ()

    @property
    def network(self) -> Network:
        """For work that cannot do without our own reading of the graph."""
        if isinstance(self.graph, Unsupported):
            raise InputError(f"{self.path}: this needs a graph that can be bounded, and the model has {self.graph}")
        return self.graph

    @property
    def function(self) -> Network | Runtime:
        """The fastest way to evaluate the model."""
        return self.graph if isinstance(self.graph, Network) else self.runtime

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """[points, outputs], fast. Its rounding may differ from `runtime.replay`."""
        return evaluate(self.function, x)

    def with_network(self, changed: Network, original: Network | None = None) -> Model:
        """The model with `changed`'s parameters, serialised and loaded again.

        `original` is the import that `changed` was made from, if that is not this model's own.
        """
        proto = with_weights(self.stored.proto, original or self.network, changed)
        reloaded = onnx.load_from_string(proto.SerializeToString())
        return Model.of(replace(self.stored, proto=reloaded), self.runtime.input_shape)

    def save(self, path: Path) -> None:
        write_model(self.stored, self.graph if isinstance(self.graph, Network) else None, path)


def evaluate(function: Network | Runtime, x: np.ndarray) -> np.ndarray:
    kind = function.working_type
    return function(x.astype(kind, copy=False)).astype(kind, copy=False)


def _agrees(network: Network, runtime: Runtime) -> bool:
    """Whether onnxruntime's outputs are ours, up to what rounding can explain, at inputs of several sizes."""
    if network.outputs != runtime.outputs or not network.outputs:
        return False
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4, network.inputs)) * np.array([[0.1], [1], [1], [10]])
    x = x.astype(runtime.input_type).astype(np.float64)
    ours, theirs = network(x), runtime.replay(x).astype(np.float64)
    with np.errstate(all="ignore"):
        gap = np.where(np.isfinite(theirs), np.abs(ours - theirs), 0)
        close = 64 * np.finfo(network.precision).eps * np.abs(ours).max(axis=1, keepdims=True)
        if (gap <= close).all():
            return True
        errors = Rounding.of(network, "float").errors(network, network.trace(x))
        noise = np.max([np.abs(_with_noise(network, x, errors, rng) - ours) for _ in range(8)], axis=0)
        return not (gap > close + 8 * noise.max(axis=1, keepdims=True)).any()


def _with_noise(network: Network, x: np.ndarray, errors: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """The outputs when each node errs by so much, in a random direction."""
    values = [x]
    for node, error in zip(network.nodes[1:], errors[1:], strict=True):
        value = node.operator.forward(*(values[i] for i in node.inputs))
        values.append(value + error * rng.choice([-1.0, 1.0], value.shape))
    return values[-1]
