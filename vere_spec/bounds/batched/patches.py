"""Plain CROWN by the compiled kernel, for the neurons of large circuits. The bounds are those of a pass in torch."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from vere_spec.bounds.batched.activations import Band, Triangle
from vere_spec.bounds.batched.circuit import Circuit, Meter
from vere_spec.bounds.batched.linear import (
    Convolution,
    Diagonal,
    Gather,
    Linear,
    Matrix,
    Sparse,
    TransposedConvolution,
    Winner,
)
from vere_spec.bounds.compiled.stencils import EMPTY, ROWS, ZERO, Stencils
from vere_spec.budget import Budget
from vere_spec.operators import Activation

if TYPE_CHECKING:
    from vere_spec.bounds.batched.crown import Relaxed

TURN = 10**8
"""The work of one call of the kernel: some tens of milliseconds."""
PRICE = 8
"""Of the kernel's unit of work, in the multiplications of `Circuit.effort`."""


def suits_patches(relaxed: Relaxed, step: int, rows: int) -> bool:
    """On the CPU, without gradients, and where every step up to `step` is affine or lies between two lines."""
    circuit = relaxed.circuit
    if not circuit.is_slow(step, rows) or not relaxed.lower.is_cpu or circuit.is_trained:
        return False
    parts = (relaxed.relaxations.get(i, each.layer) for i, each in enumerate(circuit.steps[: step + 1]))
    return all(isinstance(part, Linear | Triangle | Band) and not isinstance(part, Sparse) for part in parts)


class _Link(NamedTuple):
    """How a step reads one source. See `Stencils`."""

    taps: np.ndarray  # [positions, taps]
    weight: np.ndarray  # [groups, channels, taps, filters]
    plane: int = 1


def _links(circuit: Circuit, step: int) -> list[_Link]:
    layer, size, sizes = circuit.steps[step].layer, circuit.steps[step].size, circuit.input_sizes(step)
    one, first = np.ones((1, 1, 1, 1)), np.zeros((1, 1), np.int64)
    if isinstance(layer, Convolution):
        return [_convolution_link(layer)]
    if isinstance(layer, Matrix):
        return [_Link(first, weight.numpy().T[None, :, None]) for weight in layer.weights]
    if isinstance(layer, Diagonal):
        return [_Link(first, weight.expand(size).numpy().reshape(-1, 1, 1, 1)) for weight in layer.weights]
    if isinstance(layer, Gather):
        places = (layer.index.numpy()[:, None] - sum(sizes[:i]) for i in range(len(sizes)))
        return [_Link(np.where(place < end, place, -1), one) for place, end in zip(places, sizes, strict=True)]
    if not isinstance(layer, Activation | Winner) and type(layer) is not Linear:
        raise TypeError(f"{type(layer).__name__} has no stencil")
    return [_Link(np.arange(size)[:, None], one)] * (2 if isinstance(layer, Winner) else len(sizes))


def _convolution_link(layer: Convolution) -> _Link:
    conv, weight = layer.geometry, layer.weights[0].numpy()
    weight = weight.reshape(conv.groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    taps, plane = conv.windows[0].reshape(weight.shape[3], -1).T, math.prod(conv.input_shape[1:])
    if not isinstance(layer, TransposedConvolution):
        return _Link(taps, weight.transpose(0, 2, 3, 1), plane)
    inverse, (position, tap) = np.full((plane, weight.shape[3]), -1), np.nonzero(taps >= 0)
    inverse[taps[position, tap], tap] = position
    return _Link(inverse, weight.transpose(0, 1, 3, 2), len(taps))


class _Layout:
    """The steps of a circuit as the kernel reads them, as far as they have been asked for."""

    def __init__(self) -> None:
        self.links: list[list[_Link]] = [[]]
        self.places: list[np.ndarray] = []
        """For each step's entries, where in the image they lie. Those that lie close share most of their passes."""

    def extend(self, circuit: Circuit, last: int) -> None:
        self.places = self.places or [np.arange(circuit.steps[0].size)]
        for i, step in enumerate(circuit.steps[len(self.links) : last + 1], len(self.links)):
            links = [_Link(link.taps.copy(), link.weight.copy(), link.plane) for link in _links(circuit, i)]
            if isinstance(step.layer, Gather):
                places = np.concatenate([*(self.places[j] for j in step.inputs), [0]])[step.layer.index.numpy()]
            elif isinstance(step.layer, Convolution | Matrix):
                places = np.arange(step.size) % len(links[0].taps)
            else:
                places = self.places[step.inputs[0]]
            self.links.append(links)
            self.places.append(places)

    def fields(self, circuit: Circuit, last: int) -> dict[str, np.ndarray]:
        steps, by_step = circuit.steps[: last + 1], self.links[: last + 1]
        links = [link for each in by_step for link in each]
        numbers = {
            "start": np.cumsum([0, *(step.size for step in steps)]),
            "positions": [len(each[0].taps) if each else 1 for each in by_step],
            "filters": [each[0].weight.shape[3] if each else 1 for each in by_step],
            "first_link": np.cumsum([0, *map(len, by_step)]),
            "source": [i for step, each in zip(steps, by_step, strict=True) for i in step.inputs[: len(each)]],
            "channels": [link.weight.shape[1] for link in links],
            "plane": [link.plane for link in links],
            "width": [link.taps.shape[1] for link in links],
            "first_tap": np.cumsum([0, *(link.taps.size for link in links)]),
            "first_weight": np.cumsum([0, *(link.weight.size for link in links)]),
            "taps": np.concatenate([link.taps.ravel() for link in links]),
        }
        weight = np.concatenate([link.weight.ravel() for link in links], dtype=np.float64)
        return {name: np.asarray(values, np.int64) for name, values in numbers.items()} | {"weight": weight}


_layouts: WeakKeyDictionary[Circuit, _Layout] = WeakKeyDictionary()


def _lines(relaxed: Relaxed, last: int) -> Tensor:
    """[entries, 4], as in `Stencils`, over one box. An input lies between two level lines."""
    steps = relaxed.circuit.steps[: last + 1]
    lines = relaxed.lower.new_empty(sum(step.size for step in steps), 4)
    for i, own in enumerate(lines.split([step.size for step in steps])):
        if i in relaxed.relaxations:
            activation, part = relaxed.activation(i), relaxed.relaxations[i]
            assert isinstance(activation, Activation)
            columns = tuple(activation.lines(part.lower, part.upper))
        elif i:
            bias, error = relaxed.circuit.linears[i].bias, relaxed.errors.get(i, 0.0)
            bias = lines.new_zeros(()) if bias is None else bias
            columns = 1.0, bias - error, 1.0, bias + error
        else:
            columns = 0.0, relaxed.lower, 0.0, relaxed.upper
        for place, column in enumerate(columns):
            own[None, None, :, place] = column
    return lines


def _workspace(fields: dict[str, np.ndarray], lines: Tensor, wanted: np.ndarray) -> Stencils:
    """Of the slots, only the pages that a pass needs at once are ever touched."""
    entries, window = len(lines), int((fields["channels"] * fields["width"]).max())
    sizes = {"done": 2, "spare": entries + 2, "pending": entries, "waiting": len(fields["start"])}
    sizes |= {"outputs": 2 * int(fields["filters"].max()), "inputs": 2 * window + 2}
    return Stencils(
        **fields,
        **{name: np.zeros(size, np.int64) for name, size in sizes.items()},
        lines=lines.numpy(),
        wanted=wanted,
        bounds=np.full(len(wanted) + ROWS, -math.inf),
        slots=lines.new_empty(entries, ROWS).numpy(),
        slot=np.where(lines.numpy().any(1), EMPTY, ZERO),
    )


def patch_bounds(relaxed: Relaxed, step: int, wanted: Tensor, meter: Meter) -> Tensor:
    """[2, entries]: lower bounds over one box on the entries of `step`, and on their negatives, where `wanted`."""
    from vere_spec.bounds.compiled.native import load_search
    from vere_spec.bounds.compiled.searcher import table_of

    circuit, layout = relaxed.circuit, _layouts.setdefault(relaxed.circuit, _Layout())
    layout.extend(circuit, step)
    fields, lines = layout.fields(circuit, step), _lines(relaxed, step)
    entry, side = np.nonzero(wanted.numpy().T)
    order = np.argsort(layout.places[step][entry], kind="stable")
    entry, side = entry[order], side[order]
    rows = np.where(side, ~(fields["start"][step] + entry), fields["start"][step] + entry)

    share = ROWS * max(1, math.ceil(len(rows) / ROWS / torch.get_num_threads()))
    parts = [_workspace(fields, lines, part) for part in np.split(rows, range(share, len(rows), share))]
    kernel, tables = load_search(Budget(), "patches"), [table_of(part) for part in parts]

    def advance(part: Stencils, table: np.ndarray) -> int:
        kernel(table.ctypes.data, step, len(part.wanted), TURN)
        return int(part.done[1])

    with ThreadPoolExecutor(len(parts)) as executor:
        while any(part.done[0] < len(part.wanted) for part in parts):
            works = executor.map(advance, parts, tables) if len(parts) > 1 else map(advance, parts, tables)
            meter(PRICE * sum(works))
    bounds = np.full(wanted.shape, -math.inf)
    bounds[side, entry] = np.concatenate([part.bounds[: len(part.wanted)] for part in parts])
    return torch.from_numpy(bounds)
