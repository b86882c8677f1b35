"""Plain CROWN by the compiled kernel, for the neurons of large circuits. A lower bound is that of a pass in torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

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
from vere_spec.bounds.compiled.stencils import COLUMN, DISTANCE, EMPTY, FIELDS, ROWS, ZERO, Stencils
from vere_spec.budget import Budget
from vere_spec.operators import Activation
from vere_spec.operators.activation import Lines

if TYPE_CHECKING:
    from vere_spec.bounds.batched.crown import Relaxed

TURN = 10**8
"""The work of one call of the kernel: some tens of milliseconds."""
STRIP = 4
"""Neurons are taken in strips of an image that are so many positions high, so that their patches overlap most."""
PRICE = 8
"""Of the kernel's unit of work, in the multiplications of `Circuit.effort`."""


def suits_patches(relaxed: Relaxed, step: int, rows: int) -> bool:
    """In float64 on the CPU, without gradients, and where each step up to `step` is affine or between two lines."""
    circuit, box = relaxed.circuit, relaxed.lower
    if not (circuit.is_slow(step, rows) and box.is_cpu and box.dtype == torch.float64) or circuit.is_trained:
        return False
    has_lines = all(part.lines for i, part in relaxed.relaxations.items() if i < step)
    return has_lines and not any(isinstance(layer, Sparse) for i, layer in circuit.linears.items() if i <= step)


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
        self.taps, self.weight = np.zeros(0, np.int64), np.zeros(0)
        """Those of all links, laid end to end."""

    def extend(self, circuit: Circuit, last: int) -> None:
        self.places = self.places or [np.arange(circuit.steps[0].size)]
        first = len(self.links)
        for i, step in enumerate(circuit.steps[first : last + 1], first):
            if isinstance(step.layer, Gather):
                places = np.concatenate([*(self.places[j] for j in step.inputs), [0]])[step.layer.index.numpy()]
            elif isinstance(step.layer, Convolution):
                _, height, width = step.layer.output_shape
                y, x = np.divmod(np.arange(step.size) % (height * width), width)
                places = (y // STRIP * width + x) * STRIP + y % STRIP
            elif isinstance(step.layer, Matrix):
                places = np.arange(step.size)
            else:
                places = self.places[step.inputs[0]]
            self.links.append(_links(circuit, i))
            self.places.append(places)
        if added := [link for each in self.links[first:] for link in each]:
            self.taps = np.concatenate([self.taps, *(link.taps for link in added)], axis=None)
            self.weight = np.concatenate([self.weight, *(link.weight for link in added)], axis=None)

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
            "taps": self.taps,
        }
        return {name: np.asarray(values, np.int64) for name, values in numbers.items()} | {"weight": self.weight}


_layouts: WeakKeyDictionary[Circuit, _Layout] = WeakKeyDictionary()


def _lines(relaxed: Relaxed, last: int, columns: Mapping[int, Tensor]) -> Tensor:
    """[entries, FIELDS], over one box. An input lies between two level lines."""
    sizes, count = [step.size for step in relaxed.circuit.steps[: last + 1]], 0
    table = relaxed.lower.new_zeros(sum(sizes), FIELDS)
    for i, own in enumerate(table.split(sizes)):
        if (part := relaxed.relaxations.get(i)) and (lines := part.lines):
            tilts = ((lines.upper_slope - lines.lower_slope) * end for end in (part.lower, part.upper))
            distance = torch.maximum(*tilts) + lines.upper_offset - lines.lower_offset
        elif i:
            bias, error = relaxed.circuit.linears[i].bias, relaxed.errors.get(i, 0.0)
            bias = table.new_zeros(()) if bias is None else bias
            lines, distance = Lines(1.0, bias - error, 1.0, bias + error), 2 * error
        else:
            lines, distance = Lines(0.0, relaxed.lower, 0.0, relaxed.upper), relaxed.upper - relaxed.lower
        for place, values in enumerate((*lines, distance)):
            own[None, None, :, place] = values
        if i in columns:
            own[columns[i], COLUMN] = count + columns[i].cumsum(0)[columns[i]].double()
            count += int(columns[i].sum())
    table[:, DISTANCE].abs_()  # in case the bounds are empty
    return table


class Enclosed(NamedTuple):
    """Each row lies between `lower` and `upper`, beside `coefficients` [rows, columns] times the entries flagged."""

    lower: Tensor
    upper: Tensor
    """Where the relaxations are loose, a pass for the row's negative gives a better one."""
    coefficients: Tensor


class Patches:
    """Passes from one step, over one box. `columns` flags, for some steps, entries whose coefficients are wanted.

    Those must have lines that are zero, so that the passes end there.
    """

    def __init__(self, relaxed: Relaxed, step: int, meter: Meter, columns: Mapping[int, Tensor] | None = None) -> None:
        circuit, layout = relaxed.circuit, _layouts.setdefault(relaxed.circuit, _Layout())
        layout.extend(circuit, step)
        self._fields, self._places = layout.fields(circuit, step), layout.places[step]
        self._lines = _lines(relaxed, step, columns or {})
        self._step, self._meter, self._own = step, meter, circuit.rounding.own
        self._columns = int(self._lines[:, COLUMN].max())

    def __call__(self, entries: Tensor, is_negated: Tensor) -> Enclosed:
        """For some entries of the step, or their negatives."""
        order = np.argsort(self._places[entries.numpy()], kind="stable")
        rows = self._fields["start"][self._step] + entries.numpy()
        rows = np.where(is_negated.numpy(), ~rows, rows)[order]
        share = ROWS * max(1, math.ceil(len(rows) / ROWS / torch.get_num_threads()))
        parts = [self._workspace(part) for part in np.split(rows, range(share, len(rows), share))]
        self._run(parts)
        results = np.concatenate([part.results for part in parts]).transpose(0, 2, 1).reshape(-1, 2 + self._columns)
        found = torch.from_numpy(results[np.argsort(order)])
        lower, distance = found[:, 0], found[:, 1]
        return Enclosed(lower, lower + distance + self._own * (lower.abs() + distance), found[:, 2:])

    def _workspace(self, wanted: np.ndarray) -> Stencils:
        """Of the slots, only the pages that a pass needs at once are ever touched."""
        fields, entries = self._fields, len(self._lines)
        window = int((fields["channels"] * fields["width"]).max())
        sizes = {"done": 2, "spare": entries + 2, "pending": entries, "waiting": len(fields["start"])}
        sizes |= {"outputs": 2 * int(fields["filters"].max()), "inputs": 2 * window + 2}
        return Stencils(
            **fields,
            **{name: np.zeros(size, np.int64) for name, size in sizes.items()},
            lines=self._lines.numpy(),
            wanted=wanted,
            columns=self._columns,
            results=self._lines.new_zeros(math.ceil(len(wanted) / ROWS), 2 + self._columns, ROWS).numpy(),
            slots=self._lines.new_empty(entries, ROWS).numpy(),
            slot=np.where(self._lines.any(1).numpy(), EMPTY, ZERO),
        )

    def _run(self, parts: list[Stencils]) -> None:
        """Each part on a thread of its own."""
        from vere_spec.bounds.compiled.native import load_search
        from vere_spec.bounds.compiled.searcher import table_of

        kernel, tables = load_search(Budget(), "patches"), [table_of(part) for part in parts]

        def advance(part: Stencils, table: np.ndarray) -> int:
            kernel(table.ctypes.data, self._step, len(part.wanted), TURN)
            return int(part.done[1])

        with ThreadPoolExecutor(len(parts)) as executor:
            while any(part.done[0] < len(part.wanted) for part in parts):
                works = executor.map(advance, parts, tables) if len(parts) > 1 else map(advance, parts, tables)
                self._meter(PRICE * sum(works))

    def bounds(self, wanted: Tensor, signs: Tensor | None) -> Tensor:
        """[2, size]: lower bounds on the entries that are `wanted`, and on their negatives.

        `signs` are those that the entries are expected to keep. One pass is then enough for each that does.
        """
        found, index = wanted.new_full((2, len(wanted)), -math.inf, dtype=torch.float64), wanted.nonzero()[:, 0]
        if signs is None:
            index, side = index.repeat(2), torch.arange(2).repeat_interleave(len(index))
        else:
            side = (signs[index] < 0).long()
            lower, upper, _ = self(index, side > 0)
            found[side, index], found[1 - side, index] = lower, -upper
            index, side = index[~(lower >= 0)], 1 - side[~(lower >= 0)]
        found[side, index] = torch.fmax(found[side, index], self(index, side > 0).lower)
        return found
