"""The memory that Python shares with the compiled search.

Neurons are numbered through all layers: layer 0 holds the free inputs and the last layer the condition's atoms.
An array "of lanes" has LANES numbers for each entry, so that one vector instruction serves that many rows of a bound.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

LANES, SINGLE_LANES = 8, 32
MAX_DEPTH = 48
CHAIN = 0
"""The slot of the net that is the network itself. Later slots hold folds of it."""

# NumPy arrays on Python's side, and bare pointers to float64 and int64 in compiled code.
Floats: TypeAlias = Any
Integers: TypeAlias = Any

# Why a box was handed back to Python.
UNVISITED, WEAK, ROUNDING, OVERFLOW, TOO_LARGE = 0, 1, 2, 3, 4


class Net(NamedTuple):
    """What a box is bounded on: the chain, or a fold of it in which every layer reads all those before it."""

    folded: bool
    weight: Floats  # `weight[row[m] + column[n]]` joins the neurons m and n, in either order
    row: Integers  # [neurons]
    column: Integers
    bias: Floats  # [neurons]
    error: Floats  # [neurons] rounding error before activation
    member: Integers  # its neurons, in order
    member_start: Integers  # [layers + 2] each layer's place in `member`


class State(NamedTuple):
    # The problem, read only.
    inputs: int
    layers: int  # the number of the atoms' layer
    neurons: int
    start: Integers  # [layers + 2] each layer's first neuron, a multiple of LANES
    weight: Floats  # the chain's, whose columns are the neurons' own numbers
    weight_error: Floats  # laid out alike: rounding error for each unit of an input's magnitude
    bias_error: Floats  # [neurons]
    leak: Floats  # [layers + 1] the activation's slope below zero; 1 where there is none
    ceiling: Floats  # [layers + 1] the largest input magnitude that cannot overflow
    atom_inputs: Floats  # [atoms, inputs]
    first_constraint: int  # atoms from here on describe the region, and are part of every clause
    clauses: int
    clause_start: Integers  # [clauses + 1] into clause_atoms
    clause_atoms: Integers
    own_error: Floats  # [1] as `Rounding.own`
    fold_room: int  # the size of `fold_weight`
    fold_price: int  # the work that one row of a fold is thought to take; zero folds at every split

    stop: Integers  # [1] set by Python at any moment: skip all tightening, and return with the box still open

    # The nets, as in `Net`, for each of MAX_DEPTH slots.
    rows: Integers
    columns: Integers
    biases: Floats
    errors: Floats
    members: Integers
    member_starts: Integers
    fold_weight: Floats  # the folds' weights, end to end
    fold_end: Integers  # [MAX_DEPTH] where each slot's weights end

    # The depth-first stack.
    stack_bounds: Floats  # [MAX_DEPTH, 2, neurons] lower and upper bounds before activation; layer 0's are the box
    stack_open: Integers  # [MAX_DEPTH, clauses] 1 for a clause that is not yet refuted
    stack_margin: Floats  # [MAX_DEPTH] the lowest margin seen in the parent
    stack_slot: Integers  # [MAX_DEPTH] the net to bound it on

    # The relaxation of the current box.
    centre: Floats  # [neurons] the interval before activation
    radius: Floats
    low: Floats  # [neurons] bounds after activation
    high: Floats
    chord: Floats  # [neurons] the upper line's slope and intercept
    intercept: Floats
    alive: Integers  # [neurons] the net's members that are not always zero; in the top layer, those of the rows
    alive_start: Integers  # [layers + 2]
    unstable: Integers  # [neurons] the same for those whose sign is open
    unstable_start: Integers
    influence: Floats  # [neurons, inputs] each input's share in an unstable neuron's width
    plain_slope: Floats  # [neurons] of lanes: the lower line's slope
    tuned_slope: Floats

    # The rows being bounded.
    coefficient: Floats  # [neurons] of lanes, on values before activation
    outer: Floats  # [neurons] of lanes, on values after activation
    value: Floats  # [neurons] of lanes: a point's values before activation
    activated: Floats  # [neurons] of lanes
    listed: Integers  # [neurons] 1 for an atom that is in `alive`
    lane_clause: Integers  # [LANES]
    lane_atom: Integers  # [LANES]
    lane_score: Floats  # [inputs] of lanes
    clause_box: Floats  # [clauses, 2, inputs] what is left of the box for each clause
    clause_bound: Floats  # [clauses] the best bound found
    clause_score: Floats  # [clauses, inputs] how much splitting each input should help
    scratch: Floats  # [LANES]

    # Results.
    point: Floats  # [2 + inputs] the lowest margin seen in the current box, its rounding error, and where it is
    worst: Floats  # [2 + inputs] the same over all boxes
    returned: Floats  # [boxes, 2 + 3 * inputs] the reason, a margin, a point, and the box's lower and upper corner
    returned_bounds: Floats  # [boxes, 2, neurons] as in `stack_bounds`
    counts: Integers  # [3] boxes visited, boxes returned, and work: about how many vector instructions
    log: Integers  # as in `log.py`, if the search records


class Tableau(NamedTuple):
    """A linear program at one basis: how each basic variable changes with the nonbasic ones."""

    rows: int
    columns: int
    width: int  # of a row: the columns, and zeros up to a multiple of LANES
    entries: Floats  # [rows, width]
    value: Floats  # [variables]
    low: Floats
    high: Floats
    basic: Integers  # [rows] each row's variable
    nonbasic: Integers  # [columns]
    place: Integers  # [variables] its row, or the complement of its column
    touched: Integers  # [variables] scratch
    ratio: Floats  # [columns] scratch
    work: Integers  # [1]


class Program(NamedTuple):
    """What neuron splitting needs beside a `State`. Its first fields repeat those of the state and of its chain."""

    inputs: int
    layers: int
    neurons: int
    start: Integers
    weight: Floats
    leak: Floats
    atom_inputs: Floats
    first_constraint: int
    own_error: Floats
    stop: Integers
    log: Integers
    row: Integers
    bias: Floats
    error: Floats
    work: Integers  # [1] the last of `State.counts`

    size: Integers  # [layers + 1] how many neurons each layer has
    whole: Integers  # [inputs] 1 for those that take only whole values
    matters: Integers  # [neurons] 1 for those whose bounds are worth tightening
    layer_matters: Integers  # [layers + 1] how many each layer has
    atoms: Integers  # how many atoms the clause has, and then those
    goal: Integers  # [2] the layer to bound, and unless that is the atoms', the place in the bounds
    patience: Integers  # [1] as `Branch.patience`
    most_columns: int
    room: int  # the size of `frames`

    # The proof of a leaf or of a bound.
    slope: Floats  # [neurons]
    multiplier: Floats
    outer: Floats  # [neurons] scratch: coefficients on the values after activation

    # The linear program of the stack's first subproblem.
    shape: Integers  # [5] its rows, columns and width, and how many rows and columns are filled
    forms: Floats  # [neurons, width] each neuron before activation, in terms of the first columns
    constant: Floats  # [neurons] the forms' constants
    passed: Floats  # [neurons] the multiple of its form that a neuron passes on, beside its positive part
    variable: Integers  # [neurons] the first variable of an input or an unstable neuron, or NONE
    unit: Floats  # [neurons] what one unit of its variables is
    owner: Integers  # [variables] the neuron of each
    rate: Floats  # [variables] how it rises with its neuron's value before activation, at a fixed value after it
    touched: Integers  # as in `Tableau`
    ratio: Floats
    pending: Integers  # [2, neurons] scratch: 1 for a bound that is still to be tightened

    # The depth-first stack, beside `State.stack_bounds`.
    frames: Floats  # a tableau for each depth, with its variables
    indices: Integers
    stack_share: Floats  # [MAX_DEPTH] of the region, if each split halves it
    stack_work: Integers  # [MAX_DEPTH] the work done when it was split off
    returned_share: Floats  # [boxes]
    returned_patience: Integers
    mark: Integers  # the log's header, as it was before a lemma's latest tree


def field_types(fields: type) -> dict[str, str]:
    """For each field of a `State` or a `Program`, "int", "Floats" or "Integers"."""
    return {name: annotation.__forward_arg__ for name, annotation in fields.__annotations__.items()}
