"""The memory that Python shares with the compiled alpha- and beta-CROWN of `sparse.py`."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from vere_spec.bounds.compiled.state import Floats, Integers

Singles: TypeAlias = Any
"""An array of float32."""
Reals: TypeAlias = Any
"""An array in the precision of its `Graph`."""

BLOCK = 4
"""How many nodes share a list of the nodes that they read."""
NO_NODE = -1
CERTIFY, RECORD = -1, -2
"""In place of a number of steps: the sound pass, and the same with what a certificate needs."""
GRID = 255
"""A recorded pass uses lower slopes that are multiples of one over this, so that each takes one byte."""
LOWER_LINE_LOSS = 100
"""A ReLU's lower line, whose slope is optimised, is taken to cost this many times less than its upper line."""

# The lanes that are kept for each neuron, and for each term of the objective.
SLOPE, INTERCEPT, SIDE, DUAL, OUTER, MEAN, SQUARE, INNER, BEST, BEST_OUTER, FIELDS = range(11)


class Graph(NamedTuple):
    """A circuit of ReLUs over one box. A node is a sum of earlier nodes and a bias, known to within an error.

    An input reads nothing: its bias is its centre, and its error its radius. A *neuron* is a node that passes an
    unstable ReLU. Each layer has a multiple of BLOCK nodes, and reads only the layers before it.
    """

    lanes: int
    layers: int
    start: Integers  # [layers + 1] each layer's first node
    first: Integers  # [layers + 1] its first neuron
    node: Integers  # [neurons]
    place: Integers  # [neurons] its column in the tables of `Rows`
    leak: Reals  # [neurons]
    bias: Reals  # [nodes]
    error: Reals

    read_start: Integers  # [blocks + 1] each block's place in `read`
    read: Integers
    read_weight: Reals  # [len(read), BLOCK]
    reader_start: Integers  # the same for the transpose
    reader: Integers
    reader_weight: Reals

    value: Reals = 0  # [nodes, lanes] scratch: coefficients on the way back, and values on the way forward
    neuron: Reals = 0  # [neurons, FIELDS, lanes] scratch
    typical: Reals = 0  # [layers, lanes] scratch: the size of a coefficient on each layer's neurons


class Rows(NamedTuple):
    """Bounds to compute. Each objective is a sum of terms: a target or `NO_NODE`, and then constraints."""

    size: int
    terms: int
    layers: int  # how many of them the terms reach
    width: int  # how many neurons the tables have: all, or at least those in front of the last of these layers
    term: Floats  # [terms, FIELDS, lanes] scratch, in either precision
    steps: Integers  # [1] how many were taken, by all groups of lanes together
    lower: Floats  # [domains, width]
    upper: Floats
    duals: Singles  # [sources, width]
    trust: Singles  # [width, 2] pseudo-costs

    domain: Integers  # [size] its row in `lower` and `upper`
    source: Integers  # [size] its row in `duals`
    node: Integers  # [size, terms]
    weight: Singles  # [size, terms] to start from, and then the best
    bound: Floats  # [size]
    best: Singles  # [size, width] duals
    outer: Singles  # [size, width] their coefficients on the values after activation
    choice: Integers  # [size] as in `Found`
    gains: Singles  # [size, 2]
    slack: Singles  # [size]
