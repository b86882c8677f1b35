"""The memory that Python shares with the compiled search.

Neurons are numbered through all layers: layer 0 holds the free inputs and the last layer the condition's atoms.
An array "of lanes" has LANES numbers for each entry, so that one vector instruction serves that many rows of a bound.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

LANES = 8
MAX_DEPTH = 48

# NumPy arrays on Python's side, and bare pointers to float64 and int64 in compiled code.
Floats: TypeAlias = Any
Integers: TypeAlias = Any

# Why a box was handed back to Python.
UNVISITED, WEAK, ROUNDING, OVERFLOW = 0, 1, 2, 3


class State(NamedTuple):
    # The problem, read only.
    inputs: int
    layers: int  # the number of the atoms' layer
    neurons: int
    start: Integers  # [layers + 2] each layer's first neuron, a multiple of LANES
    size: Integers  # [layers + 1]
    weight_start: Integers  # [layers + 1]
    weight: Floats  # for each layer, [size of the one before, own size rounded up to LANES]
    weight_error: Floats  # the same shape: rounding error for each unit of an input's magnitude
    bias: Floats  # [neurons]
    bias_error: Floats  # [neurons]
    leak: Floats  # [layers + 1] the activation's slope below zero; 1 where there is none
    ceiling: Floats  # [layers + 1] the largest input magnitude that cannot overflow
    atom_inputs: Floats  # [atoms, inputs]
    first_constraint: int  # atoms from here on describe the region, and are part of every clause
    clauses: int
    clause_start: Integers  # [clauses + 1] into clause_atoms
    clause_atoms: Integers
    stop: Integers  # [1] set by Python at any moment: skip all tightening, and return with the box still open

    # The depth-first stack.
    stack_bounds: Floats  # [MAX_DEPTH, 2, neurons] lower and upper bounds before activation; layer 0's are the box
    stack_open: Integers  # [MAX_DEPTH, clauses] 1 for a clause that is not yet refuted
    stack_score: Floats  # [MAX_DEPTH] the lowest margin seen in the parent

    # The relaxation of the current box.
    error: Floats  # [neurons] rounding error before activation
    low: Floats  # [neurons] bounds after activation
    high: Floats
    chord: Floats  # [neurons] the upper line's slope and intercept
    intercept: Floats
    alive: Integers  # [neurons] for each layer, its neurons that are not always zero, counted within the layer
    alive_count: Integers  # [layers + 1]
    unstable: Integers  # [neurons] the same for those whose sign is open
    unstable_count: Integers
    influence: Floats  # [neurons, inputs] each input's share in an unstable neuron's width
    plain_slope: Floats  # [neurons] of lanes: the lower line's slope
    tuned_slope: Floats

    # The rows being bounded.
    coefficient: Floats  # [neurons] of lanes, on values before activation
    outer: Floats  # [neurons] of lanes, on values after activation
    value: Floats  # [neurons] of lanes: a point's values before activation
    activated: Floats  # [neurons] of lanes
    lane_clause: Integers  # [LANES]
    lane_atom: Integers  # [LANES]
    lane_blame: Floats  # [inputs] of lanes
    clause_box: Floats  # [clauses, 2, inputs] what is left of the box for each clause
    clause_bound: Floats  # [clauses] the best bound found
    clause_blame: Floats  # [clauses, inputs] how much splitting each input should help
    scratch: Floats  # [LANES]

    # Results.
    point: Floats  # [2 + inputs] the lowest margin seen in the current box, its rounding error, and where it is
    worst: Floats  # [2 + inputs] the same over all boxes
    returned: Floats  # [boxes, 2 + 3 * inputs] the reason, a score, a point, and the box's lower and upper corner
    counts: Integers  # [2] boxes visited and boxes returned


FIELD_TYPES = {name: annotation.__forward_arg__ for name, annotation in State.__annotations__.items()}
"""For each field, "int", "Floats" or "Integers"."""
