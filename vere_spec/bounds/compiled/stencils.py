"""The memory that Python shares with `patches.py`. Entries are numbered through all steps of a circuit."""

from __future__ import annotations

from typing import NamedTuple

from vere_spec.bounds.compiled.state import LANES, Floats, Integers

ROWS = 4 * LANES
"""So many bounds are taken back together."""
LOWER_SLOPE, LOWER_OFFSET, UPPER_SLOPE, UPPER_OFFSET, DISTANCE, COLUMN = range(FIELDS := 6)
"""Of an entry: the lines below and above it, in what it reads; the most that they are apart; its column, from one."""
EMPTY, ZERO = -1, -2
"""In place of a slot: the entry has no coefficients yet, or it is always zero and needs none."""


class Stencils(NamedTuple):
    """A circuit in which every step is a grouped convolution of each of its sources, between two lines.

    The entry `(group * filters + filter) * positions + position` reads, for each channel and tap, the source's entry
    `(group * channels + channel) * plane + taps[position, tap]`, times `weight[group, channel, tap, filter]`.
    """

    # Steps.
    start: Integers  # [steps] the first entry of each
    positions: Integers
    filters: Integers
    first_link: Integers  # [steps + 1]

    # Links, from a step to one of its sources.
    source: Integers
    channels: Integers
    plane: Integers
    width: Integers  # how many taps
    first_tap: Integers
    first_weight: Integers
    taps: Integers  # negative for padding
    weight: Floats

    lines: Floats  # [entries, FIELDS]

    # The task.
    wanted: Integers  # [rows] an entry of the last step, or its complement for its negative
    columns: int
    results: Floats  # [rows / ROWS, 2 + columns, ROWS] a lower bound, how far above it a row may be, its coefficients
    done: Integers  # [2] how many rows are bounded, and the work: about how many vector instructions

    # Scratch. A slot holds one entry's coefficients in all ROWS rows.
    slots: Floats
    slot: Integers  # [entries]
    spare: Integers  # how many slots were ever used, how many of them are free, and those
    pending: Integers  # [entries] from each step's `start` on, its entries that have a slot
    waiting: Integers  # [steps] how many those are
    outputs: Integers  # pairs of a slot and a filter
    inputs: Integers  # pairs of an entry and the place of its weights
