"""The part of a model that properties are about, so that its other outputs block no proof and no repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vere_spec.network.model import Model
from vere_spec.operators import Unsupported
from vere_spec.operators.lookup import LARGEST_INTEGER
from vere_spec.spec.narrowing import named_outputs, on_outputs, whole_box, with_whole_inputs
from vere_spec.spec.property import Property
from vere_spec.spec.region import UnboundedRegion


def narrowed(
    model: Model, properties: Sequence[Property], with_fractions: bool = False
) -> tuple[Model, list[Property]]:
    """The model with only the output tensors that the properties name, and the properties as they apply to that.

    Whatever needs no change is returned as it is. `with_fractions` keeps the fractions of inputs that the graph casts
    to integers, for a guard, which reads them before that cast.
    """
    ports = model.runtime.output_ports
    if len(ports) > 1:
        named = [index for prop in properties for index in named_outputs(prop)]
        if 0 < len(kept := [port for port in ports if np.isin(named, port.indices).any()]) < len(ports):
            model, outputs = model.part([port.name for port in kept]), np.concatenate([port.indices for port in kept])
            properties = [on_outputs(prop, outputs) for prop in properties]
    whole = model.runtime.integer_inputs if with_fractions else model.whole_inputs
    if not len(whole):
        return model, list(properties)
    truncated = np.setdiff1d(whole, model.runtime.integer_inputs)
    if len(truncated) and not all(_needs_only_whole_values(prop, truncated) for prop in properties):
        reason = "a Cast to integers of an input that has a fractional or open bound, or is in a linear term"
        model, whole = replace(model, graph=Unsupported(reason), rewritten=()), model.runtime.integer_inputs
    properties = [with_whole_inputs(prop, whole) for prop in properties]
    for prop in properties:
        _check_ranges(model, prop)
    return model, properties


def _needs_only_whole_values(prop: Property, inputs: np.ndarray) -> bool:
    """Whether truncating these inputs takes each point of a region to one with the same bad case."""
    for region in prop.regions:
        box = np.array([region.lower[inputs], region.upper[inputs]])
        is_whole = np.array_equal(box, whole_box(region, inputs)) and np.abs(box).max() <= LARGEST_INTEGER
        if not is_whole or region.bad_case_on_box()[1][:, inputs].any():
            return False
    return not (prop.query and prop.query.rounds_arithmetic)  # which loosens bounds


def _check_ranges(model: Model, prop: Property) -> None:
    lower = np.min([region.lower for region in prop.regions], axis=0)
    upper = np.max([region.upper for region in prop.regions], axis=0)
    for port in (port for port in model.runtime.input_ports if port.is_integer):
        least, greatest = (0, 1) if port.kind.kind == "b" else (np.iinfo(port.kind).min, np.iinfo(port.kind).max)
        least, greatest = max(least, -LARGEST_INTEGER), min(greatest, LARGEST_INTEGER)
        for index in port.indices[(lower[port.indices] < least) | (upper[port.indices] > greatest)]:
            raise UnboundedRegion(
                f"{prop.path}: X_{index} is in the {port.kind} input {port.name!r}, so its bounds must lie between "
                f"{least:,} and {greatest:,}."
            )
