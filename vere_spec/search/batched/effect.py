"""What some inputs do to a network's outputs, as far as one pass over a region shows it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from vere_spec.bounds.batched.changes import directions, moving_entries, rounding_errors
from vere_spec.bounds.batched.circuit import Assembly
from vere_spec.bounds.batched.crown import propagate
from vere_spec.network.graph import Network
from vere_spec.network.rounding import Rounding
from vere_spec.operators.softmax import LogSoftmax, Softmax
from vere_spec.search.batched.meter import Meter
from vere_spec.search.proof import Settings
from vere_spec.spec.region import Region


class Effect(NamedTuple):
    """Of raising some inputs within a region. Each field is [outputs]."""

    changes: np.ndarray
    """Whether the output as computed may change at all."""
    rises: np.ndarray
    """Whether the exact output may rise."""
    falls: np.ndarray
    error: np.ndarray
    """How far the computed output is from the exact one; infinite if a value may overflow."""


def effect(network: Network, region: Region, varied: tuple[int, ...], settings: Settings) -> Effect:
    assembly = Assembly(network, Rounding.of(network, settings.arithmetic), settings.device)
    lower, upper = assembly.rounding.box(region.lower, region.upper)  # the exact run sees its input before the cast
    box = assembly.box(np.minimum(lower, region.lower), np.maximum(upper, region.upper))
    relaxed, _, in_range = propagate(assembly.circuit(), {0: box}, Meter().crown)
    changes = moving_entries(relaxed, varied, bool(in_range))[-1].numpy(force=True)
    if not in_range:
        return Effect(changes, changes, changes, np.full(network.outputs, np.inf))
    found = directions(relaxed, varied, False)
    rises, falls = found[-1].bool().numpy(force=True)
    if isinstance(network.last, Softmax | LogSoftmax) and network.last.keeps_order:
        own = found[assembly.places[network.nodes[-1].inputs[0]]].numpy(force=True)
        rises, falls = own + (own.sum(axis=1, keepdims=True) - own)[::-1] > 0  # with its logit, and against the others
    return Effect(changes, rises, falls, rounding_errors(relaxed).nan_to_num(math.inf, math.inf).numpy(force=True))
