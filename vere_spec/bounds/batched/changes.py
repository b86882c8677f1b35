"""How a circuit's values can change over a box: with some of its inputs, and by rounding."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from vere_spec.bounds.batched.circuit import Circuit
from vere_spec.bounds.batched.cones import Cone, ProductRule
from vere_spec.bounds.batched.crown import Bounder, Propagated, Relaxed, propagate
from vere_spec.bounds.batched.linear import Linear, Winner
from vere_spec.operators import Activation, Product


def directions(relaxed: Relaxed, varied: tuple[int, ...], as_computed: bool, in_range: bool = True) -> list[Tensor]:
    """[2, size] for each step: whether an entry may rise, and whether it may fall, as the inputs `varied` rise.

    Only signs are multiplied, so nothing is rounded. Without `as_computed` this is of the exact function. With it, an
    entry that does neither is the same number in every run. Unless the one box is `in_range`, its bounds are not used.
    """
    found = [relaxed.lower.new_zeros(2, relaxed.lower.shape[-1])]
    found[0][0, list(varied)] = 1
    for i, step in enumerate(relaxed.circuit.steps[1:], 1):
        x, layer = [found[j] for j in step.inputs], step.layer
        if isinstance(layer, Winner):
            reached = x[0] + x[2] * x[1].amax(0)
        elif isinstance(layer, Linear):
            reached = layer.mapped(lambda weight: (weight > 0).double()).apply(*x)
            if layer.weights:
                reached = reached + layer.mapped(lambda weight: (weight < 0).double()).apply(*x).flip(0)
        else:
            lower, upper = relaxed.relaxations[i].lower[0], relaxed.relaxations[i].upper[0]
            either = -torch.ones_like(lower), torch.ones_like(lower)
            if isinstance(layer, Product):
                least, most = either if as_computed else (lower, upper)
                reached = layer.tangent(x[0], (most > 0).double()) + layer.tangent(x[0], (least < 0).double()).flip(0)
            else:
                least, most = either if as_computed else layer.slope_range(lower, upper)
                is_level = torch.eq(*layer.interval(lower, upper)) & in_range
                reached = (x[0] * ~(most <= 0) + x[0].flip(0) * ~(least >= 0)) * ~is_level
        found.append((reached > 0).double())
    return found


def moving_entries(relaxed: Relaxed, varied: tuple[int, ...], in_range: bool = True) -> list[Tensor]:
    """[size] for each step: whether an entry, as computed, may change with the inputs `varied`."""
    return [each.amax(0) > 0 for each in directions(relaxed, varied, True, in_range)]


def rounding_errors(relaxed: Relaxed) -> Tensor:
    """[outputs]: how far a run, its input's cast included, can be from the exact function in the one box."""
    circuit, rounding = relaxed.circuit, relaxed.circuit.rounding
    found = [rounding.relative(2) * (torch.maximum(-relaxed.lower, relaxed.upper) + rounding.floor)]
    for i, step in enumerate(circuit.steps[1:], 1):
        x, layer = [found[j] for j in step.inputs], step.layer
        if isinstance(layer, Linear):
            found.append(circuit.absolutes[i].apply(*x) + relaxed.errors.get(i, 0.0))
            continue
        lower, upper = relaxed.relaxations[i].lower, relaxed.relaxations[i].upper
        if isinstance(layer, Product):
            found.append(layer.tangent(x[0], torch.maximum(-lower, upper)))
        else:
            (least, most), (low, high) = layer.slope_range(lower, upper), layer.interval(lower, upper)
            found.append(torch.fmin(torch.maximum(-least, most) * x[0] + layer.largest_error(lower, upper), high - low))
    return found[-1].ravel() * (1 + rounding.own)


def derivatives(relaxed: Relaxed, moving: list[Tensor], bounder: Bounder) -> Propagated:
    """Bounds on each value's derivative in one input, over each box. `moving` flags the entries that depend on it."""
    circuit, steps = relaxed.circuit, list(relaxed.circuit.steps)
    for i, step in enumerate(circuit.steps[1:], 1):
        layer: Linear | Activation | Product = step.layer
        if isinstance(layer, Winner):  # which of its inputs is the larger says nothing of their derivatives
            layer = Winner()
        elif isinstance(layer, Linear):
            layer = replace(layer, bias=None)
        else:
            lower, upper = relaxed.relaxations[i].lower, relaxed.relaxations[i].upper
            if isinstance(layer, Product):
                shape = layer.batch, layer.rows, layer.columns, layer.terms
                layer = ProductRule(*shape, centre=(lower + upper) / 2, radius=(upper - lower) / 2)
            else:
                layer = Cone(*(torch.where(moving[i], slope, 0) for slope in layer.slope_range(lower, upper)))
        steps[i] = replace(step, layer=layer, error=None, least=-torch.inf)
    direction = moving[0].double().expand_as(relaxed.lower)
    return propagate(Circuit(tuple(steps), circuit.rounding), {0: (direction, direction)}, bounder)
