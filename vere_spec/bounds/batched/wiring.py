"""A circuit of ReLUs over one box, as a sparse graph of what is left once its inactive neurons are dropped."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import (
    Convolution,
    Gather,
    Linear,
    Matrix,
    Sparse,
    TransposedConvolution,
    Winner,
)
from vere_spec.bounds.compiled.sparse_state import BLOCK
from vere_spec.operators import Relu

if TYPE_CHECKING:
    from torch import Tensor

LONGEST_RUN = 100
"""So many affine steps in a row are multiplied out, at most. That is done by recursion."""


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().ravel()


def _matrix(layer: Linear, size: int, sizes: list[int], rows: np.ndarray) -> sparse.csr_array:
    """Some rows of the map from the layer's inputs, laid end to end."""
    weights = [weight.numpy() for weight in layer.weights]
    if isinstance(layer, Matrix):
        return sparse.csr_array(np.hstack([weight[rows] for weight in weights]))
    if isinstance(layer, TransposedConvolution):
        return _convolution(layer, np.arange(sizes[0]), size).T.tocsr()[rows]
    if isinstance(layer, Convolution):
        return _convolution(layer, rows, sizes[0])
    if isinstance(layer, Sparse):
        return sparse.csr_array((weights[0], tuple(layer.places.numpy())), (size, sizes[0]))[rows]
    if isinstance(layer, Gather):
        return sparse.eye_array(sum(sizes) + 1, sum(sizes), format="csr")[layer.index.numpy()[rows]]
    factors = weights or list(np.array([1, 1, 0]) if isinstance(layer, Winner) else np.ones(len(sizes)))
    return sparse.hstack([sparse.diags_array(np.ones(size) * factor) for factor in factors], "csr")[rows]


def _convolution(layer: Convolution, rows: np.ndarray, inputs: int) -> sparse.csr_array:
    kernels, groups = layer.weights[0].flatten(1).numpy(), layer.geometry.groups
    windows = layer.geometry.windows.reshape(groups, kernels.shape[1], -1).transpose(0, 2, 1)
    channel, position = np.divmod(rows, windows.shape[1])
    columns = windows.astype(np.int32, "C")[channel // (len(kernels) // groups), position].ravel()
    entries, starts = kernels[channel].ravel(), np.arange(0, len(columns) + 1, kernels.shape[1], dtype=np.int32)
    entries[columns < 0] = 0
    matrix = sparse.csr_array((entries, columns.clip(0), starts), (len(rows), inputs))
    matrix.eliminate_zeros()
    return matrix


def _alike_together(matrix: sparse.csr_array) -> np.ndarray:
    """An order of the rows by the mean of their columns, so that the rows of a block mostly share theirs."""
    pattern = sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
    return np.argsort(pattern @ np.arange(matrix.shape[1]) / np.diff(matrix.indptr).clip(1), kind="stable")


class _Affine(NamedTuple):
    """A step's entries in terms of the nodes."""

    matrix: sparse.csr_array
    bias: np.ndarray


class Wiring:
    """The nodes of a `Graph`: the inputs, and the entries that are needed of each step that settles.

    The affine steps between them are multiplied out, whose rounding `Rounding.own` covers as it does a backward pass.
    Sums that are mixed again or repeated get nodes too, since the product may have far more entries than its factors.
    """

    def __init__(self, relaxed: Relaxed) -> None:
        self._relaxed, circuit = relaxed, relaxed.circuit
        self._room = sum(step.size + BLOCK for step in circuit.steps)
        self._layers: list[tuple[sparse.csr_array, np.ndarray, np.ndarray]] = []
        self._known: dict[int, _Affine] = {}
        self.start = [0]
        """Each layer's first node."""
        steps = list(enumerate(circuit.steps))
        self._readers = [[i for i, step in steps if j in step.inputs] for j, _ in steps]
        box = _Affine(sparse.csr_array((circuit.steps[0].size, self._room)), _flat(relaxed.centre))
        self._add(0, box, _flat(relaxed.radius), np.ones(len(box.bias)), self._input_order())
        neurons, leaks = [np.zeros(0, int)], [np.zeros(0)]
        runs = [0]
        for i, step in steps[1:]:
            runs.append(1 + max(runs[j] * (j not in self._known) for j in step.inputs))
            if isinstance(step.layer, Relu):
                neurons.append(self._activate(i))
                leaks.append(np.full(len(neurons[-1]), step.layer.leak))
            elif (step.settles and not self._feeds_one_relu(i)) or self._is_spread_sum(i) or runs[i] >= LONGEST_RUN:
                factor = self._is_read(i).astype(float)
                rows = np.flatnonzero(factor)
                self.outputs = self._add(i, self._value(i, rows), self._error(i)[rows], factor)
        self.neurons, self.leaks = np.concatenate(neurons), np.concatenate(leaks)
        """The node and the leak of each unstable neuron, in the circuit's order."""
        matrices, biases, errors = zip(*self._layers, strict=True)
        stacked = sparse.vstack(matrices, "csr")
        self.matrix = sparse.csr_array((stacked.data, stacked.indices, stacked.indptr), (self.start[-1],) * 2)
        self.bias, self.error = np.concatenate(biases), np.concatenate(errors)

    def _feeds_one_relu(self, step: int) -> bool:
        readers = self._readers[step]
        return len(readers) == 1 and readers[0] in self._relaxed.relaxations

    def _is_spread_sum(self, step: int) -> bool:
        steps, linears = self._relaxed.circuit.steps, self._relaxed.circuit.linears
        readers = (i for i in self._readers[step] if i in linears)
        if not any(linears[i].mixes or steps[i].size > steps[step].size for i in readers):
            return False
        while step not in self._known and len(steps[step].inputs) == 1 and not linears[step].mixes:
            (step,) = steps[step].inputs
        return step not in self._known

    def _is_read(self, step: int) -> np.ndarray:
        """All entries, unless the circuit's relaxations leave out those that nothing depends on."""
        circuit = self._relaxed.circuit
        return _flat(circuit.reached[step]) if circuit.unread else np.ones(circuit.steps[step].size, bool)

    def _error(self, step: int) -> np.ndarray:
        errors = self._relaxed.errors
        return _flat(errors[step]) if step in errors else np.zeros(self._relaxed.circuit.steps[step].size)

    def _input_order(self) -> np.ndarray:
        """By what reads them in the first layer that has weights, if the steps before it keep their size."""
        circuit = self._relaxed.circuit
        for i, layer in circuit.linears.items():
            if isinstance(layer, Convolution) and circuit.input_sizes(i) == [circuit.steps[0].size]:
                matrix = _matrix(layer, circuit.steps[i].size, circuit.input_sizes(i), np.arange(circuit.steps[i].size))
                return _alike_together(matrix[_alike_together(matrix)].T.tocsr())
        return np.arange(circuit.steps[0].size)

    def _value(self, i: int, rows: np.ndarray) -> _Affine:
        """Some entries of a step. Unless it has nodes of its own, that is before its error."""
        if i in self._known:
            return _Affine(self._known[i].matrix[rows], self._known[i].bias[rows])
        circuit = self._relaxed.circuit
        step, layer = circuit.steps[i], circuit.linears[i]
        for j in step.inputs:
            if j not in self._known and len(self._readers[j]) > 1:
                self._known[j] = self._value(j, np.arange(circuit.steps[j].size))
        own = _matrix(layer, step.size, circuit.input_sizes(i), rows)
        is_used = np.zeros(own.shape[1], bool)
        is_used[own.indices] = True
        used = np.split(is_used, np.cumsum(circuit.input_sizes(i))[:-1])
        matrices, biases = zip(*map(self._value, step.inputs, map(np.flatnonzero, used)), strict=True)
        columns = (is_used.cumsum(dtype=own.indices.dtype) - 1)[own.indices]
        own = sparse.csr_array((own.data, columns, own.indptr), (len(rows), is_used.sum()))
        bias = own @ np.concatenate(biases) + (0 if layer.bias is None else _flat(layer.bias)[rows])
        return _Affine(own @ sparse.vstack(matrices, "csr"), bias)

    def _activate(self, i: int) -> np.ndarray:
        """The nodes of its unstable neurons. A stable neuron's slope goes into the weights that read it."""
        part, source = self._relaxed.relaxations[i], self._relaxed.circuit.steps[i].inputs[0]
        unstable = _flat(part.gap) > 0
        factor = np.where(unstable, 1, _flat(part.slope)) * self._is_read(source)
        live = np.flatnonzero(factor)
        error = self._error(source)[live] * (source not in self._known)
        return self._add(i, self._value(source, live), error, factor)[unstable[live]]

    def _add(
        self, step: int, sums: _Affine, error: np.ndarray, factor: np.ndarray, order: np.ndarray | None = None
    ) -> np.ndarray:
        """A layer, with a node for each of the step's entries whose `factor` is not zero. Returns those nodes."""
        order = _alike_together(sums.matrix) if order is None else order
        nodes, spare = self.start[-1] + np.argsort(order), -len(order) % BLOCK
        matrix = sums.matrix[order]
        matrix.resize(len(order) + spare, self._room)
        self._layers.append((matrix, np.pad(sums.bias[order], (0, spare)), np.pad(error[order], (0, spare))))
        self.start.append(self.start[-1] + len(order) + spare)
        live = np.flatnonzero(factor)
        reading = sparse.csr_array((factor[live], (live, nodes)), (len(factor), self._room))
        self._known[step] = _Affine(reading, np.zeros(len(factor)))
        return nodes
