"""Minima and maxima that are written with ReLUs. Their intervals are exact, where the ReLUs' own double in each layer.

Such a layer holds `relu(z)` beside `relu(-z)`, which is `relu(z) - z`. With that put in, a reader may depend on just
one ReLU. Then it is the larger or the smaller of two affine functions of the layer's inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.bounds.batched.linear import Linear, Matrix, Span, Sparse
from vere_spec.operators import Relu

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class Extremes:
    """Of a step that reads the ReLUs of the step `layer`."""

    layer: int
    pieces: Linear
    """From the inputs of `layer` to each entry's first piece, followed by each one's second."""
    kinks: Tensor
    """[size]: positive for a maximum, negative for a minimum, zero if the pieces are the same, and NaN for neither."""

    def narrowed(self, relaxed: Relaxed, step: int, spans: list[Span], span: Span) -> Span:
        """No ReLU enlarges the error of its neuron. The shares `own` cover making the pieces, and bounding them."""
        circuit, (source,) = relaxed.circuit, relaxed.circuit.steps[self.layer].inputs
        absolute = self.pieces.mapped(Tensor.abs)
        ends = (end.chunk(2, -1) for end in self.pieces.interval(absolute, spans[source]))
        lower, upper = (torch.where(self.kinks > 0, torch.maximum(*end), torch.minimum(*end)) for end in ends)
        sizes, own = torch.maximum(-spans[source][0], spans[source][1]), circuit.rounding.own
        error = circuit.absolutes[step].apply(relaxed.errors[self.layer] + own * circuit.absolutes[self.layer](sizes))
        error = error + own * sum(absolute(sizes).chunk(2, -1)) + relaxed.errors.get(step, 0.0)
        error = (error + 0 * self.kinks).nan_to_num(torch.nan, torch.nan)  # which the next line ignores
        return torch.fmax(span[0], lower - error), torch.fmin(span[1], upper + error)


def find_extremes(circuit: Circuit) -> dict[int, Extremes]:
    """By the step that reads the ReLUs."""
    found = {}
    for i, reader in circuit.linears.items():
        before = circuit.steps[circuit.steps[i].inputs[0]]
        if isinstance(before.layer, Relu) and not before.layer.leak:
            (layer,) = before.inputs
            is_plain = all(len(circuit.steps[j].inputs) == 1 for j in (i, layer))
            if is_plain and isinstance(reader, Matrix | Sparse) and isinstance(circuit.linears[layer], Matrix | Sparse):
                found[i] = _extremes(circuit, layer, i)
    return {i: extremes for i, extremes in found.items() if extremes}


def _extremes(circuit: Circuit, layer: int, reader: int) -> Extremes | None:
    like = circuit.linears[layer].weights[0]
    probe = np.random.default_rng(0).standard_normal((1, *circuit.input_sizes(layer)))
    values = circuit.linears[layer](like.new_tensor(probe))[0].numpy(force=True)
    _, firsts, groups = np.unique(np.abs(values).astype(np.float32), return_index=True, return_inverse=True)
    if 4 * len(firsts) > 3 * len(values):
        return None
    from scipy import sparse

    neurons, outputs, own = _rows(circuit, layer), _rows(circuit, reader), np.arange(len(values))
    twins, signs = firsts[groups], np.where((values < 0) == (values < 0)[firsts[groups]], 1.0, -1.0)
    differs = abs(neurons - sparse.diags_array(signs) @ neurons[twins]).sum(axis=1) != 0
    twins, signs = np.where(differs, own, twins), np.where(differs, 1.0, signs)

    def on_twins(factors: np.ndarray) -> csr_array:
        return outputs[:, :-1] @ sparse.csr_array((factors, (own, twins)), (len(own), len(own)))

    kinks, straight = on_twins(np.ones(len(own))), on_twins(signs.clip(max=0))
    is_extreme = (kinks != 0).sum(axis=1) <= 1
    if not is_extreme.any():
        return None
    pieces = sparse.vstack([straight, straight + kinks], format="csr") @ neurons
    bias = pieces[:, [-1]].toarray()[:, 0] + np.tile(outputs[:, [-1]].toarray()[:, 0], 2)
    entries = pieces[:, :-1].tocoo()
    places = torch.tensor(np.array(entries.coords), dtype=torch.int64, device=like.device)
    linear = Sparse(places, len(bias), weights=(like.new_tensor(entries.data),), bias=like.new_tensor(bias))
    return Extremes(layer, linear, like.new_tensor(np.where(is_extreme, kinks.sum(axis=1), np.nan)))


def _rows(circuit: Circuit, step: int) -> csr_array:
    """A step's matrix, with its bias as the last column."""
    from scipy import sparse

    layer, shape = circuit.linears[step], (circuit.steps[step].size, *circuit.input_sizes(step))
    weight = layer.weights[0].numpy(force=True)
    matrix = sparse.csr_array((weight, layer.places.numpy(force=True)) if isinstance(layer, Sparse) else weight, shape)
    bias = np.zeros(shape[0]) if layer.bias is None else layer.bias.numpy(force=True)
    return sparse.hstack([matrix, sparse.csr_array(bias[:, None])], format="csr")
