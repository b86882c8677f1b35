"""The method's own sample of the domain, on which it scores candidates as the gate will on another."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vere_spec.metrics.baseline import COMMON_CLASS, Baseline, GroupKey
from vere_spec.metrics.behaviour import default_limits
from vere_spec.metrics.reading import lead
from vere_spec.network.graph import Network, Node
from vere_spec.repairer.auto.distillation import POINTS, Distillation, variances
from vere_spec.repairer.task import Task
from vere_spec.search.falsifier import affordable
from vere_spec.spec.sampling import sample_regions

MINOR_WEIGHT = 0.01
"""The weight of points that no limit covers, such as those drawn in the regions, beside 1 for those that one does."""
CLASS_WEIGHT = 0.25
"""What a class weighs, beside 1 for the overall agreement: most classes are far from their limit."""
CLOSE_CALLS, TRAINING_CALLS = 0.005, 0.1
"""The share of the decisions whose gaps count alike, as the first to change: in a small change, and in training."""
MAX_CACHED = 2**23
"""The most numbers of one node that are kept for the next network."""

Cache = dict[int, tuple[tuple[Node, ...], np.ndarray]]
"""A node's values, with the nodes that gave them."""


@dataclass(frozen=True)
class Reference:
    original: Network
    """Its body."""
    x: np.ndarray  # [points, inputs]
    outputs: np.ndarray  # [points, outputs] of the original's body
    floor: np.ndarray  # [points]: the least weight of each, which is all that a point in no group has
    baseline: Baseline
    activation: Network | None
    """What follows a body."""
    rng: np.random.Generator
    factors: dict[GroupKey, float] = field(default_factory=dict)
    """On the weights of the baseline's groups; 1 where none is given."""
    _cache: Cache = field(default_factory=dict, repr=False)

    def values(self, body: Network, node: int) -> np.ndarray:
        """One node's values at the points. Successive candidates share most layers, so what these gave is kept."""
        return _values(self.x, body, node, self._cache)

    def _shares(self, body: Network) -> np.ndarray:
        y = self.values(body, len(body.nodes) - 1)
        shares = self.baseline.used(self.activation(y) if self.activation else y)
        return np.nan_to_num(shares, nan=np.inf, posinf=np.inf)

    def cost(self, body: Network) -> float:
        """The largest share that it uses of any limit."""
        return float(self._shares(body).max(initial=0))

    def reweighted(self, body: Network, least: float = 0.2) -> Reference:
        """With less weight on the groups that `body` leaves further from their limits than the worst."""
        shares = np.nan_to_num(self._shares(body))
        pairs = zip(self.baseline.groups, np.clip(shares / (shares.max(initial=0) or 1), least, 1), strict=True)
        kept = (pair for pair in pairs if not pair[0].is_rare)  # their shares say little
        return replace(self, factors={group.key: self.factors.get(group.key, 1) * new for group, new in kept})

    def blame(self, body: Network) -> np.ndarray:
        """[points]: what each adds to the groups' shares of their limits, and most to those of the worst."""
        y, blame = self.values(body, len(body.nodes) - 1), np.zeros(len(self.x))
        losses = self.baseline.losses(self.activation(y) if self.activation else y)
        for group, loss, share in zip(self.baseline.groups, losses, self._shares(body), strict=True):
            blame[group.points] += np.nan_to_num(share**2 * loss / (loss.sum() or 1))
        return blame

    def redrawn(self, task: Task) -> Reference:
        """On other points. Whatever is fitted long to one sample learns its few points that matter by heart."""
        return replace(draw_reference(task, self.original, self.activation), factors=self.factors)

    @cached_property
    def loss(self) -> Distillation:
        return self.full_loss.thinned(self.rng)

    def loss_at(self, body: Network, cut: int, count: int = 2 * POINTS) -> Distillation:
        """On at most `count` points, for the part of `body` behind the node `cut`."""
        loss = self.loss[:count]
        if len(self.x) > POINTS or body.nodes[cut].size * len(self.x) > MAX_CACHED:
            return replace(loss, x=body(loss.x, cut))
        return replace(self.full_loss, x=self.values(body, cut)).batch(count, self.rng)

    def training_loss(self, body: Network | None = None) -> Distillation:
        """With a wider scale for gaps. On the narrow one, a class that long steps have lost would never come back."""
        loss = self.full_loss
        pairs = zip(loss.rules, loss.scales, strict=True)
        scales = tuple(
            max(scale, float(np.quantile(lead(loss.outputs, rule), TRAINING_CALLS))) for rule, scale in pairs
        )
        return replace(loss, scales=scales).thinned(self.rng, self.values(body, len(body.nodes) - 1) if body else None)

    @cached_property
    def full_loss(self) -> Distillation:
        y, behaviour = self.outputs, self.baseline.behaviour
        on_gaps, on_values = self._point_weights()
        if self.activation and behaviour.reading.values:
            on_values = _through(self.activation, y, on_values, self.rng)
        factor = len(y) / (on_gaps.sum() + on_values.sum(axis=0) @ variances(y) or 1)
        sizes = (y * y).mean(axis=1, keepdims=True)
        size = float(np.sqrt(np.median(sizes))) or 1.0
        if behaviour.rules:  # gaps alone would leave a shift of all outputs free
            on_values += on_gaps.mean(axis=1, keepdims=True) / (size**2 + sizes)
        leads = (lead(y, rule) for rule in behaviour.rules)
        scales = tuple(max(float(np.quantile(g[g > 0], CLOSE_CALLS)) if g.any() else size, 1e-5 * size) for g in leads)
        on_values, on_gaps = ((factor * array).astype(y.dtype) for array in (on_values, on_gaps))
        return Distillation(self.x, y, on_values, on_gaps, behaviour.rules, scales)

    def _point_weights(self) -> tuple[np.ndarray, ...]:
        """On gaps [points, rules] and on values [points, outputs]. A group weighs more, the tighter its limit."""
        baseline, rules, floor = self.baseline, self.baseline.behaviour.rules, self.floor[:, None]
        on_gaps, on_values = np.zeros((len(floor), len(rules))), np.zeros(baseline.y.shape)
        flat = 1e-4 * variances(baseline.y)  # a part where an output is constant must not outweigh all else
        for group in baseline.groups:
            weight = self.factors.get(group.key, 1) / max(len(group.points), COMMON_CLASS)
            allowed = max(group.allowed, 1e-4)
            if group.rule:
                weight *= 1 if group.index is None else CLASS_WEIGHT
                on_gaps[group.points, rules.index(group.rule)] += weight / allowed
            else:
                on_values[group.points, group.index] += weight / allowed**2 / max(group.variance, flat[group.index])
        if not baseline.groups:
            on_gaps += floor
            on_values += floor * (not rules)
        return tuple(array + floor * array.sum(axis=0) for array in (on_gaps, on_values))


def draw_reference(task: Task, body: Network, activation: Network | None) -> Reference:
    """On the domain and a few points of the regions. It aims for the default limits where the user allows more."""
    rng, count, behaviour = task.rng, affordable(body, 8 * POINTS, least=2048), task.behaviour
    behaviour = replace(behaviour, limits=behaviour.limits.at_least(default_limits(behaviour.domain)))
    domain, parts = task.sample_domain(count)
    inside = sample_regions(task.goal.regions, count // 32, rng)
    x = np.concatenate([domain, inside]).astype(body.working_type)
    cache: Cache = {}
    y = _values(x, body, len(body.nodes) - 1, cache)
    final = activation(y) if activation else y
    finite, safe = np.isfinite(y).all(axis=1), task.was_safe(x, final)
    parts = np.where(safe, np.append(parts, np.full(len(inside), -1)), -1)
    floor = MINOR_WEIGHT / np.repeat([len(domain), len(inside)], [len(domain), len(inside)])
    floor[len(domain) :] *= np.where(safe[len(domain) :], 1, MINOR_WEIGHT)
    x, y, final, parts, floor = (array[finite] for array in (x, y, final, parts, floor))
    cache = {node: (nodes, values[finite]) for node, (nodes, values) in cache.items()}
    return Reference(body, x, y, floor, Baseline(behaviour, final, parts), activation, rng, _cache=cache)


def _values(x: np.ndarray, body: Network, node: int, cache: Cache) -> np.ndarray:
    nodes = body.nodes[: node + 1]
    if node in cache and cache[node][0] == nodes:
        return cache[node][1]
    cuts = (body.nodes[layer].inputs[0] for layer in reversed(body.layers[-2:]) if layer <= node)
    cut = next((i for i in cuts if body.nodes[i].size * len(x) <= MAX_CACHED and body.tail(i)), 0)
    top = body.tail(cut) if cut else None
    cache[node] = nodes, top(_values(x, body, cut, cache), node - cut) if top else body(x, node)
    return cache[node][1]


def _through(activation: Network, y: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same weights in front of a last activation. Where that is flat, a large change would still show."""
    values = activation.trace(y.astype(float))
    probes = (np.sqrt(weights) * rng.choice([-1.0, 1.0], y.shape) for _ in range(4))
    pulled = np.mean([activation.gradients(values, probe)[0] ** 2 for probe in probes], axis=0)
    return pulled + 0.05 * weights * (pulled.sum() / weights.sum() or 1)
