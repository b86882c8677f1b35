"""The memory that Python shares with the compiled search.

Neurons are numbered through all layers: layer 0 holds the free inputs and the last layer the condition's atoms.
An array "of lanes" has LANES numbers for each entry, so that one vector instruction serves that many rows of a bound.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

LANES = 8
MAX_DEPTH = 48
CHAIN = 0
"""The slot of the net that is the network itself. Later slots hold folds of it."""

# NumPy arrays on Python's side, and bare pointers to float64 and int64 in compiled code.
Floats: TypeAlias = Any
Integers: TypeAlias = Any

# Why a box was handed back to Python.
UNVISITED, WEAK, ROUNDING, OVERFLOW = 0, 1, 2, 3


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


FIELD_TYPES = {name: annotation.__forward_arg__ for name, annotation in State.__annotations__.items()}
"""For each field, "int", "Floats" or "Integers"."""
