"""A user's model: its file, onnxruntime running it, and our reading of its graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from vere_spec.errors import InputError
from vere_spec.network import nnet
from vere_spec.network.agreement import agrees
from vere_spec.network.export import with_weights
from vere_spec.network.graph import Network
from vere_spec.network.importer import Rewrite, read_graph
from vere_spec.network.rewrites import rewritten_networks
from vere_spec.network.runtime import Runtime
from vere_spec.network.storage import Stored, format_of, read_model, write_model
from vere_spec.operators import Unsupported

DISAGREEMENT = "a graph that onnxruntime computes differently from our reading"


@dataclass(frozen=True, eq=False)
class Model:
    stored: Stored
    runtime: Runtime
    graph: Network | Unsupported
    rewritten: tuple[Network, ...] = ()
    """What onnxruntime may run in place of `graph`. A proof has to cover each of these too."""

    @classmethod
    def load(cls, path: Path, shape: tuple[int, ...] | None = None) -> Model:
        """`shape` gives sizes to the input's open dimensions."""
        return cls.of(read_model(path), shape)

    @classmethod
    def of(cls, stored: Stored, shape: tuple[int, ...] | None = None) -> Model:
        proto, runtime = stored.proto, Runtime(stored.proto, str(stored.path), shape, stored.content)
        try:
            with np.errstate(all="ignore"):  # a parameter that is not finite keeps every proof from succeeding
                written = read_graph(proto, runtime.input_name, runtime.input_shape, runtime.input_type, Rewrite())
                rewritten = rewritten_networks(proto, runtime, written)
        except Unsupported as reason:
            return cls(stored, runtime, reason)
        x = np.random.default_rng(0).uniform(-1, 1, (4, runtime.inputs)) * np.array([[0.1], [1], [1], [10]])
        x = x.astype(runtime.input_type)
        if not agrees((written.network, *rewritten), x, runtime.replay(x)):
            return cls(stored, runtime, Unsupported(DISAGREEMENT))
        return cls(stored, runtime, written.network, rewritten)

    @property
    def versions(self) -> tuple[Model, ...]:
        """The model with its graph as written, and with each rewritten one."""
        return (self, *(Model(self.stored, self.runtime, network) for network in self.rewritten))

    @property
    def output_limits(self) -> tuple[float, float]:
        """What no output can exceed in any version. A runtime may round a limit, so these are rounded outwards."""
        if not isinstance(self.graph, Network):
            return -np.inf, np.inf
        ends = np.array([network.nodes[-1].limits for network in (self.graph, *self.rewritten)])
        limits, outwards = np.array([ends[:, 0].min(), ends[:, 1].max()]), np.array([-np.inf, np.inf])
        with np.errstate(over="ignore"):
            rounded = limits.astype(self.graph.precision)
            moved = np.nextafter(rounded, outwards.astype(rounded.dtype))
        lower, upper = np.where([rounded[0] > limits[0], rounded[1] < limits[1]], moved, rounded).tolist()
        return lower, upper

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
        content = proto.SerializeToString()
        return Model.of(
            replace(self.stored, proto=onnx.load_from_string(content), content=content), self.runtime.input_shape
        )

    def save(self, path: Path) -> None:
        write_model(self.stored, self.graph if isinstance(self.graph, Network) else None, path)


def evaluate(function: Network | Runtime, x: np.ndarray) -> np.ndarray:
    kind = function.working_type
    return function(x.astype(kind, copy=False)).astype(kind, copy=False)
