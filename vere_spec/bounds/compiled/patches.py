"""CROWN on many neurons of a large circuit. A pass visits only their receptive fields, and no neuron that is off."""

from __future__ import annotations

from vere_spec.bounds.compiled.lanes import Lanes, absolute, if_less, kernel, load, multiply_add, skip, splat, store
from vere_spec.bounds.compiled.state import Floats
from vere_spec.bounds.compiled.stencils import (
    COLUMN,
    DISTANCE,
    EMPTY,
    FIELDS,
    LOWER_OFFSET,
    LOWER_SLOPE,
    ROWS,
    UPPER_OFFSET,
    UPPER_SLOPE,
    ZERO,
    Stencils,
)

Rows = tuple[Lanes, Lanes, Lanes, Lanes]

ENTRY_WORK, INPUT_WORK = 60, 8
"""Beside the products: for each entry that is passed, and for each input that a window reads."""


@kernel
def _zeros() -> Rows:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0)


@kernel
def _load(array: Floats, slot: int) -> Rows:
    return load(array, 4 * slot), load(array, 4 * slot + 1), load(array, 4 * slot + 2), load(array, 4 * slot + 3)


@kernel
def _store(array: Floats, slot: int, rows: Rows) -> None:
    store(array, 4 * slot, rows[0])
    store(array, 4 * slot + 1, rows[1])
    store(array, 4 * slot + 2, rows[2])
    store(array, 4 * slot + 3, rows[3])


@kernel
def _plus(total: Rows, factor: float, rows: Rows) -> Rows:
    by = splat(factor)
    return (
        multiply_add(by, rows[0], total[0]),
        multiply_add(by, rows[1], total[1]),
        multiply_add(by, rows[2], total[2]),
        multiply_add(by, rows[3], total[3]),
    )


@kernel
def _slot_of(s: Stencils, step: int, entry: int) -> int:
    """An entry that has none gets the slot that was freed last, since that is likely to be in the cache."""
    if s.slot[entry] == EMPTY:
        if s.spare[1]:
            s.slot[entry] = s.spare[1 + s.spare[1]]
            s.spare[1] -= 1
        else:
            s.slot[entry] = s.spare[0]
            s.spare[0] += 1
        _store(s.slots, s.slot[entry], _zeros())
        s.pending[s.start[step] + s.waiting[step]] = entry
        s.waiting[step] += 1
    return s.slot[entry]


@kernel
def _relax(rows: Floats, lines: Floats, results: Floats) -> None:
    """A negative coefficient takes the upper line, and any other the lower."""
    if lines[COLUMN]:
        _store(results, 1 + int(lines[COLUMN]), _load(rows, 0))
    for block in range(4):
        each, zero = load(rows, block), splat(0.0)
        offset = if_less(each, zero, splat(lines[UPPER_OFFSET]), splat(lines[LOWER_OFFSET]))
        store(results, block, multiply_add(each, offset, load(results, block)))
        store(results, 4 + block, multiply_add(absolute(each), splat(lines[DISTANCE]), load(results, 4 + block)))
        store(rows, block, each * if_less(each, zero, splat(lines[UPPER_SLOPE]), splat(lines[LOWER_SLOPE])))


@kernel
def _take_outputs(s: Stencils, step: int, first: int, results: Floats) -> int:
    """Relax and list the entries that have coefficients, among the filters from the entry `first` on."""
    count = 0
    for place in range(s.filters[step]):
        entry = first + place * s.positions[step]
        slot = s.slot[entry]
        if slot >= 0:
            _relax(skip(s.slots, ROWS * slot), skip(s.lines, FIELDS * entry), results)
            s.outputs[2 * count], s.outputs[2 * count + 1], s.slot[entry] = slot, place, EMPTY
            count += 1
    return count


@kernel
def _list_inputs(s: Stencils, link: int, group: int, position: int, filters: int) -> int:
    """Those that one window reads, and that are not always zero."""
    count, channels, width, plane = 0, s.channels[link], s.width[link], s.plane[link]
    first, weights = s.start[s.source[link]], s.first_weight[link]
    for tap in range(width):
        place = s.taps[s.first_tap[link] + position * width + tap]
        if place >= 0:
            for channel in range(group * channels, (group + 1) * channels):
                entry = first + channel * plane + place
                s.inputs[2 * count], s.inputs[2 * count + 1] = entry, weights + (channel * width + tap) * filters
                count += s.slot[entry] != ZERO
    return count


@kernel
def _add(s: Stencils, source: int, place: int, rows: Rows) -> None:
    slot = _slot_of(s, source, s.inputs[2 * place])
    _store(s.slots, slot, _plus(_load(s.slots, slot), 1.0, rows))


@kernel
def _spread(s: Stencils, source: int, outputs: int, inputs: int) -> None:
    """From the listed outputs to the listed inputs. Four of those share each load."""
    for i in range(0, inputs - 3, 4):
        a = b = c = d = _zeros()
        places = s.inputs[2 * i + 1], s.inputs[2 * i + 3], s.inputs[2 * i + 5], s.inputs[2 * i + 7]
        for j in range(outputs):
            rows, weight = _load(s.slots, s.outputs[2 * j]), skip(s.weight, s.outputs[2 * j + 1])
            a, b = _plus(a, weight[places[0]], rows), _plus(b, weight[places[1]], rows)
            c, d = _plus(c, weight[places[2]], rows), _plus(d, weight[places[3]], rows)
        _add(s, source, i, a)
        _add(s, source, i + 1, b)
        _add(s, source, i + 2, c)
        _add(s, source, i + 3, d)
    for i in range(inputs - inputs % 4, inputs):
        a = _zeros()
        for j in range(outputs):
            a = _plus(a, s.weight[s.inputs[2 * i + 1] + s.outputs[2 * j + 1]], _load(s.slots, s.outputs[2 * j]))
        _add(s, source, i, a)


@kernel
def _pass_window(s: Stencils, step: int, entry: int, results: Floats) -> None:
    """Move the coefficients of all filters that read the same window as `entry` to the step's sources."""
    positions, filters = s.positions[step], s.filters[step]
    position, group = (entry - s.start[step]) % positions, (entry - s.start[step]) // (positions * filters)
    outputs = _take_outputs(s, step, s.start[step] + group * filters * positions + position, results)
    for link in range(s.first_link[step], s.first_link[step + 1]):
        inputs = _list_inputs(s, link, group, position, filters)
        _spread(s, s.source[link], outputs, inputs)
        s.done[1] += inputs * (4 * outputs + INPUT_WORK)
    for j in range(outputs):
        s.spare[1] += 1
        s.spare[1 + s.spare[1]] = s.outputs[2 * j]
    s.done[1] += ENTRY_WORK * outputs


@kernel
def bound(s: Stencils, last: int, rows: int, work: int) -> None:
    """Go on with the wanted rows of the step `last`, until all are bounded or so much work is done."""
    s.done[1] = 0
    while s.done[0] < rows and s.done[1] < work:
        first, results = s.done[0], skip(s.results, s.done[0] * (2 + s.columns))
        s.done[0] = min(rows, first + ROWS)
        for row in range(first, s.done[0]):
            slot = _slot_of(s, last, max(s.wanted[row], ~s.wanted[row]))
            s.slots[ROWS * slot + row - first] = 1.0 if s.wanted[row] >= 0 else -1.0
        for step in range(last, -1, -1):
            for i in range(s.start[step], s.start[step] + s.waiting[step]):
                if s.slot[s.pending[i]] >= 0:
                    _pass_window(s, step, s.pending[i], results)
            s.waiting[step] = 0
