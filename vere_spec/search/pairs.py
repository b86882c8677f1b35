"""A rule over two runs, as a model that makes both runs and a plain property of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from vere_spec.errors import InputError
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.network.rounding import NONLINEAR_ERROR, Rounding
from vere_spec.network.runs import JoinedRuntime, join_models, side_by_side
from vere_spec.operators import Node, Scale, Select
from vere_spec.search.falsifier import affordable
from vere_spec.search.narrowing import narrowed
from vere_spec.search.proof import Witness
from vere_spec.spec.pairing import paired, second_inputs
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.relation import Relation
from vere_spec.spec.sampling import sample_regions

LEAST_UNIT = 2.0**-36
"""A finer model counts as rounding by this much, since the prover's own float64 sums round too."""
PROVED_SHARE = 0.25
"""Of the allowance: how far a proof lets the network go the wrong way over the real numbers."""
ERROR_SPREAD = 16
"""The usual error is at most so many times the least, lest that of huge outputs hide a real change in small ones."""

_others: WeakKeyDictionary[Relation, Model] = WeakKeyDictionary()


def other_model(model: Model, prop: Property) -> Model:
    """The model of the second run. Its file is read once."""
    if not (relation := prop.relation) or not relation.other:
        return model
    if relation not in _others:
        _others[relation] = _fitting(Model.load(relation.other), model, prop)
    return _others[relation]


def _fitting(other: Model, model: Model, prop: Property) -> Model:
    sizes = [f"{m.runtime.inputs} inputs and {m.runtime.complete.outputs} outputs" for m in (model, other)]
    if sizes[0] != sizes[1]:
        raise InputError(f"{prop.path}: {other.path} has {sizes[1]}, but {model.path} has {sizes[0]}.")
    ours, theirs = _places(model), _places(other)
    for kind, name in (key for key, place in ours.items() if theirs.get(key, place) != place):
        raise InputError(
            f"{prop.path}: {model.path} and {other.path} have the {kind} {name!r} at different places, and they are "
            "compared by place. Export both in one order."
        )
    if prop.relation and prop.relation.decision and other.unclear_sign:
        raise InputError(f"{prop.path}: {other.unclear_sign}")
    for index in np.setdiff1d(np.setxor1d(model.whole_inputs, other.whole_inputs), prop.regions[0].whole):
        names = f"{model.path} and {other.path}"
        raise InputError(f"{prop.path}: only one of {names} reads input {index} as an integer. Declare it whole.")
    return other


def _places(model: Model) -> dict[tuple[str, str], int]:
    """Where each tensor and class that the model names starts, among its inputs or outputs."""
    sides = {"input": model.runtime.input_ports, "output": model.runtime.complete.output_ports}
    tensors = {(side, port.name): port.start for side, ports in sides.items() for port in ports}
    return tensors | {("class", label): place for place, label in enumerate(model.output_labels)}


def as_plain(model: Model, prop: Property) -> tuple[Model, Property]:
    """Those of the `Pair` for a rule over two runs, and otherwise themselves."""
    pair = Pair.of(model, prop) if prop.relation else None
    return (pair.model, pair.prop) if pair else (model, prop)


def plain_inputs(prop: Property, witness: Witness) -> np.ndarray:
    """[1, inputs]: the witness as a point of `as_plain`."""
    own = witness.second.x[list(prop.relation.varied)] if prop.relation and witness.second else witness.x[:0]
    return np.append(witness.x, own)[None]


@dataclass(frozen=True, eq=False)
class Pair:
    """`model` and `prop` are over the first run's inputs and the second's varied ones, and over both runs' outputs."""

    relation: Relation
    first: Model
    second: Model
    model: Model
    prop: Property
    allowance: float
    """For `rises` and `falls`: the usual rounding error of two runs. A violation has to exceed it."""

    @classmethod
    def of(cls, model: Model, prop: Property) -> Pair:
        second = other_model(model, prop)
        first, (prop,) = narrowed(model, [prop])
        second, (prop,) = (first, [prop]) if second is model else narrowed(second, [prop])
        relation = prop.relation
        assert relation is not None
        sources = np.concatenate([np.arange(prop.inputs), second_inputs(relation, prop.inputs)])
        reported = JoinedRuntime([first.runtime.complete, second.runtime.complete], sources)
        joined = join_models([first, second], sources, (), reported, are_whole=True)
        allowance = 2 * usual_error(first, prop.regions, relation.outputs) if relation.is_monotone else 0.0
        both = paired(prop, [first.sign_threshold, second.sign_threshold], allowance)
        pair = cls(relation, first, second, joined, both, allowance)
        return replace(pair, prop=_BeyondRounding(**vars(both), pair=pair)) if relation.is_monotone else pair

    @property
    def inputs(self) -> int:
        """Of one run."""
        return self.first.runtime.inputs

    def runs(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's inputs, from those of the pair: [..., inputs]."""
        return x[..., : self.inputs], x[..., second_inputs(self.relation, self.inputs)]

    def joined(self, network: Network) -> Network:
        """The pair's network, with `network` in the place of the first model's."""
        sources = np.concatenate(self.runs(np.arange(self.prop.inputs)))
        return side_by_side([network, self.second.network if self.relation.other else network], sources)

    def split(self, witness: Witness) -> Witness:
        """From a witness of `prop`, that of the rule."""
        runs = zip(self.runs(witness.x), np.split(witness.y, 2), (self.first, self.second), strict=True)
        first, second = (Witness(x.astype(model.runtime.input_type), y) for x, y, model in runs)
        return replace(first, second=second)

    def remark(self, witness: Witness) -> str:
        """On a witness of `prop`."""
        if not self.relation.is_monotone:
            return ""
        errors = self.exceeded_errors(witness.x, self.model.runtime.replay(witness.x[None])[0])
        return f"the wrong way by more than rounding explains, which is {errors.max(initial=self.allowance):.2g} here"

    def exceeded_errors(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of `rises` or `falls` at one pair: what rounding explains, for each output that goes further wrong."""
        errors = _rounding_errors(self.first, np.stack(self.runs(x)), self.relation.outputs).sum(axis=0)
        errors = np.maximum(self.allowance, PROVED_SHARE * self.allowance + errors)
        wrong_way = -(self.prop.regions[0].condition.on_outputs @ y) - float(self.relation.tolerance)
        return np.asarray(errors[wrong_way > errors])

    def hull(self, region: Region) -> Region:
        """A region of one run that holds the line between the two runs of each pair in `region`."""
        faces = np.column_stack([region.normals, region.limits])
        kept = []
        for columns in self.runs(np.arange(len(region.lower))):
            is_own = ~np.delete(region.normals, columns, axis=1).any(axis=1)
            kept.append({tuple(face) for face in faces[is_own][:, [*columns, -1]].tolist()})
        common = np.array(sorted(kept[0] & kept[1])).reshape(-1, self.inputs + 1)
        lower, upper = np.minimum(*self.runs(region.lower)), np.maximum(*self.runs(region.upper))
        whole = region.whole[region.whole < self.inputs]
        return Region(lower, upper, common[:, :-1], common[:, -1], region.condition, whole=whole)

    def distances(self, region: Region, shares: np.ndarray) -> list[float]:
        """These shares of the one varied input's range, longest first. They are whole if the input is."""
        (varied,), hull = self.relation.varied, self.hull(region)
        lengths = shares * (hull.upper - hull.lower)[varied]
        return sorted(set((np.ceil(lengths) if varied in hull.whole else lengths).tolist()), reverse=True)

    def at_distance(self, x: np.ndarray, distance: float) -> np.ndarray:
        """The pairs whose first runs are `x` [points, inputs], and whose one varied input is so much higher."""
        return np.hstack([x, x[:, self.relation.varied] + distance])

    def stepping(self, network: Network, region: Region, distance: float) -> tuple[Network, Region]:
        """A joined network and its region, with only the pairs `at_distance`, and over the first run's inputs."""
        hull, size = self.hull(region), network.inputs
        upper = np.maximum(hull.lower, hull.upper - distance * np.isin(np.arange(self.inputs), self.relation.varied))
        stepped = network.behind(
            replace(network.nodes[0], size=self.inputs),
            Node(Select(np.append(np.arange(self.inputs), self.relation.varied)), (0,), size),
            Node(Scale(np.ones(size), np.eye(1, size, size - 1)[0] * distance, roundings=1), (1,), size),
        )
        return stepped, replace(hull, upper=upper)


@dataclass(frozen=True, eq=False)
class _BeyondRounding(Property):
    """Of `rises` or `falls`. Where a model rounds more than usual, a violation has to exceed that too."""

    pair: Pair = field(kw_only=True, repr=False)

    def is_witness(self, x: np.ndarray, y: np.ndarray) -> bool:
        return super().is_witness(x, y) and len(self.pair.exceeded_errors(x, y)) > 0


def usual_error(model: Model, regions: Sequence[Region], outputs: tuple[int, ...]) -> float:
    """Of one run, by rounding: the mean in the most exact of `outputs`."""
    x = sample_regions(regions, affordable(model.function, 64, least=2), np.random.default_rng(0))
    errors = np.nan_to_num(_rounding_errors(model, x, outputs), posinf=0)
    return float(min(errors.mean(axis=0).min(), ERROR_SPREAD * errors[errors > 0].min(initial=np.inf)))


@np.errstate(all="ignore")
def _rounding_errors(model: Model, x: np.ndarray, outputs: tuple[int, ...]) -> np.ndarray:
    """[points, outputs]: the most that rounding moves each, to first order. No proof rests on this."""
    if not isinstance(network := model.graph, Network):
        y = model(x)[:, outputs]
        return np.asarray(NONLINEAR_ERROR * np.finfo(model.runtime.output_type).eps * np.abs(y), float)
    rounding, values = Rounding.of(network, "float"), network.trace(x.astype(float))
    errors = replace(rounding, unit=max(rounding.unit, LEAST_UNIT)).errors(network, values)
    totals = []
    for output in outputs:
        gradients = network.gradients(values, np.eye(1, network.outputs, output).repeat(len(x), axis=0))
        totals.append(sum((np.abs(g) * error).sum(axis=1) for g, error in zip(gradients, errors, strict=True)))
    return np.column_stack(totals)
