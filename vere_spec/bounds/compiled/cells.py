"""The memory with which the compiled code counts the individuals that a model treats fairly.

A *variable* is a real input, a whole input or a one-hot group. A *cell* is three numbers for each variable: its lowest
value, the end of its range, and into how many equal parts it is cut if it is ignored. Whole values and a group's flags
run up to the end, without it. A *piece* of a cell has one part of each ignored variable.

A *plane* is a coefficient for each input, and then a constant.
"""

from __future__ import annotations

from typing import NamedTuple

from vere_spec.bounds.compiled.state import Floats, Integers

REAL, WHOLE, GROUP = 0, 1, 2
BOUND, ENCLOSE, GIVEN = 0, 1, 2
"""The tasks: count with the chain's bounds, write the boxes of a cell's pieces, or count with rows given for those."""
OWN_ERROR = 2.0**-36
"""Relative to a plane's terms. It covers sums over many thousands of inputs."""
MOST_BINS = 512
BLOCK_POINTS = 1024
TABLE = BLOCK_POINTS + 72
"""The room for one block's table. Vectors run over its end, and a power of two would crowd the processor's cache."""
MOST_PIECES = 256
MOST_TRIMS = 1024


class Grid(NamedTuple):
    """The uniform distribution on a cell."""

    inputs: int
    variables: int
    counted: int  # the variables from this one on are ignored
    kind: Integers  # [variables]
    first: Integers  # [variables + 1] each variable's place in `member`
    member: Integers  # [inputs]
    blur: Floats  # [inputs] how far the cast to the model's type and our own sums can move each

    # Of the current piece.
    mean: Floats  # [inputs]
    variance: Floats  # [inputs] zero for an ignored input
    radius: Floats  # [inputs] zero for the others

    # The blocks of the current cell: see `blocks.py`.
    worth: Floats  # [variables] its branching score for each of its values
    digit: Integers  # [digits, 5] its input, base and place value; its block, and how many points that had before
    points: Integers  # [blocks] how many each has
    tables: Floats  # [blocks, TABLE] what each block's points add to a plane

    # Scratch.
    left: Integers  # [variables] how many values the digits that are in no block yet have
    leading: Integers  # [variables] the base of the first of those
    rank: Floats  # [variables]
    sides: Floats  # as `tables`
    spread: Floats  # [blocks, 2]
    functions: Floats  # [3, 2 * MOST_BINS] distribution functions, each behind MOST_BINS zeros
    histogram: Floats  # [MOST_BINS + 1]


class Tally(NamedTuple):
    """An *outcome* occurs where all its rows are positive: the decision for one class.

    With a tolerance, the outcomes are instead the compared outputs, each followed by its negative.
    """

    outcomes: int
    outcome_rows: int
    has_tolerance: int
    tolerance: Floats  # [1]
    faces: int
    face: Floats  # [faces] planes that are positive inside the domain

    # The depth-first stack, beside `State.stack_bounds`.
    stack_cell: Floats  # [MAX_DEPTH] cells
    stack_volume: Floats  # [MAX_DEPTH] as a share of the first cell's
    stack_open: Floats  # [MAX_DEPTH] the share of the parent that is undecided

    # The current cell.
    piece: Floats
    bounds: Floats  # [2, neurons] on the piece, wherever all trims are positive
    row: Floats  # [pieces or 1, rows] a plane below the row, and then a branching score for each input
    always: Floats  # [outcomes] planes: where one is positive, its outcome occurs for all values that are ignored
    sometimes: Floats  # [outcomes] the same for some value
    trim: Floats  # [MOST_TRIMS] planes: nothing is proved where one is not positive
    trims: Integers  # [1] how many there are
    score: Floats  # [outcomes, inputs]
    merged: Floats  # [2] planes: scratch
    best: Floats  # [neurons + 1, inputs + 3] of lanes: the planes that were found, their means and standard deviations
    place: Integers  # [neurons] where an unstable one's plane starts in `best`; its negative's is in the next lane

    result: Floats  # [5] the shares that are fair, unfair and outside the domain; parts left; cells visited
