"""A user's model: its file, onnxruntime running it, and our reading of its graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from vere_spec.errors import InputError
from vere_spec.network import nnet
from vere_spec.network.agreement import agrees
from vere_spec.network.export import changed_tensors, with_weights
from vere_spec.network.graph import Network
from vere_spec.network.importer import read_graph, truncated_inputs
from vere_spec.network.limits import output_limit
from vere_spec.network.ports import (
    KEEPING_PROBABILITIES,
    class_labels,
    last_operator,
    map_keys,
    one_signed_tail,
    own_names,
)
from vere_spec.network.rewrites import rewritten_networks
from vere_spec.network.runtime import Runtime
from vere_spec.network.storage import Stored, format_of, read_model, write_model
from vere_spec.network.ties import changing_only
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
    def load(cls, path: str | os.PathLike[str], shape: tuple[int, ...] | None = None) -> Model:
        """`shape` gives sizes to the input's open dimensions."""
        return cls.of(read_model(path), shape)

    @classmethod
    def of(cls, stored: Stored, shape: tuple[int, ...] | None = None) -> Model:
        return cls._read(stored, Runtime(stored.proto, str(stored.path), shape, stored.content))

    @classmethod
    def _read(cls, stored: Stored, runtime: Runtime) -> Model:
        try:
            with np.errstate(all="ignore"):  # a parameter that is not finite keeps every proof from succeeding
                written = read_graph(stored.proto, runtime.input_ports, runtime.output_names)
                rewritten = rewritten_networks(stored.proto, runtime, written)
        except Unsupported as reason:
            return cls(stored, runtime, reason)
        x = np.random.default_rng(0).uniform(-1, 1, (4, runtime.inputs)) * np.array([[0.1], [1], [1], [10]])
        network = changing_only(written.network, stored.export.changeable) if stored.export else written.network
        model = cls(stored, runtime, network, rewritten)
        x[:, model.whole_inputs] = np.abs(x[:, model.whole_inputs]).round()
        x = x.astype(runtime.input_type)
        if not agrees((written.network, *rewritten), x, runtime.replay(x)):
            return cls(stored, runtime, Unsupported(DISAGREEMENT))
        return model

    def part(self, names: Sequence[str]) -> Model:
        """The model with only these of its file's floating-point outputs. Nothing else of the graph is read."""
        return self if list(names) == self.runtime.output_names else Model._read(self.stored, self.runtime.only(names))

    def ending_at(self, tensor: str) -> Model:
        """The model whose only output is this tensor of its graph."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.stored.proto)
        del proto.graph.output[:]
        proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(tensor))
        return Model.of(replace(self.stored, proto=proto, content=None), self.runtime.input_shape)

    def black_box(self, names: Sequence[str]) -> Model:
        """As `part`, but run in onnxruntime alone."""
        return Model(self.stored, self.runtime.only(names), Unsupported(DISAGREEMENT))

    @cached_property
    def whole_inputs(self) -> np.ndarray:
        """The indices of the inputs that take whole values. `graph` says nothing of any other values there."""
        is_whole = np.zeros(self.runtime.inputs, bool)
        is_whole[self.runtime.integer_inputs] = True
        if isinstance(self.graph, Network):
            is_whole[truncated_inputs(self.graph)] = True
        return np.flatnonzero(is_whole)

    def all_outputs(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Every `Y_j` of the file at one point, given this model's own outputs `y` there."""
        return y if self.runtime.outputs == self.runtime.complete.outputs else self.runtime.complete.replay(x[None])[0]

    @property
    def versions(self) -> tuple[Model, ...]:
        """The model with its graph as written, and with each rewritten one."""
        return (self, *(Model(self.stored, self.runtime, network) for network in self.rewritten))

    def output_limit(self, output: int, sign: int) -> float:
        """What `sign * y[output]` exceeds in no version, whatever the rounding."""
        if not isinstance(self.graph, Network):
            return np.inf
        return max(output_limit(network, output, sign) for network in (self.graph, *self.rewritten))

    @property
    def last_operator(self) -> str:
        """The ONNX operator that computes its output, if it has just one."""
        first, *others = self.runtime.output_names
        return "" if others else last_operator(self.stored.proto.graph, first)

    @property
    def output_labels(self) -> tuple[str, ...]:
        """Its own name or number for each of its file's outputs, or none."""
        runtime, graph = self.runtime.complete, self.stored.proto.graph
        listed = [own_names(runtime.output_ports), *(class_labels(graph, name) for name in runtime.labels)]
        listed.append(tuple(map(str, map_keys(graph, runtime.output_names[0]))))
        return next((tuple(each) for each in listed if len(set(each)) == len(each) == runtime.outputs), ())

    @cached_property
    def _one_signed_tail(self) -> frozenset[str]:
        is_lone = self.runtime.outputs == 1
        return one_signed_tail(self.stored.proto.graph, self.runtime.output_names[0]) if is_lone else frozenset()

    @property
    def sign_threshold(self) -> float:
        """Above this, a lone output decides for `positive`."""
        return 0.5 if self._one_signed_tail and not self.unclear_sign else 0.0

    @property
    def unclear_sign(self) -> str:
        """Why a rule cannot speak of a lone output's decision, if it cannot: its sign might never change."""
        if not (others := sorted(self._one_signed_tail - KEEPING_PROBABILITIES)):
            return ""
        return (
            f"{self.path} makes its output by {', '.join(others)}, so it is not known where its decision changes. "
            "Compare the output with a number, or export a probability or a logit."
        )

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def notices(self) -> tuple[str, ...]:
        """What a user should know of how the file was read."""
        return (nnet.UNITS,) if format_of(self.path) == ".nnet" else ()

    @property
    def left_alone(self) -> str:
        """For the end of a message: which weights of a torch module no repair changes, if any."""
        names = self.stored.export.left_alone(self.network) if self.stored.export else ()
        return f" (frozen, shared or computed, and so left alone: {', '.join(names)})" * bool(names)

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
        """The model with `changed`'s parameters, serialised and loaded again. A module is exported again with them.

        `original` is the import that `changed` was made from, if that is not this model's own.
        """
        if export := self.stored.export:
            tensors = changed_tensors(original or self.network, changed)
            return self._reloaded(export.with_tensors({slot.tensor: values for slot, values in tensors}).stored)
        return self.with_proto(with_weights(self.stored.proto, original or self.network, changed))

    def with_proto(self, proto: onnx.ModelProto) -> Model:
        """A changed file with the same inputs and outputs, serialised and loaded again."""
        content = proto.SerializeToString()
        return self._reloaded(replace(self.stored, proto=onnx.load_from_string(content), content=content))

    def _reloaded(self, stored: Stored) -> Model:
        runtime = Runtime(stored.proto, str(self.path), self.runtime.input_shape, stored.content)
        return Model._read(stored, runtime.only(self.runtime.output_names))

    def save(self, path: Path) -> None:
        write_model(self.stored, self.graph if isinstance(self.graph, Network) else None, path)


def evaluate(function: Network | Runtime, x: np.ndarray) -> np.ndarray:
    kind = function.working_type
    return function(x.astype(kind, copy=False)).astype(kind, copy=False)
