"""A correction that is proved by construction: a spare neuron fires throughout a region, and is silent elsewhere.

It sits in the dense layers with which the network ends, behind anything that can be bounded. Spare neurons of the
later layers pass it on, and the last moves the outputs by what their bounds lack.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from vere_spec.network.graph import Network
from vere_spec.repairer.auto.cuts import Cuts
from vere_spec.repairer.auto.folding import folded, unfolded
from vere_spec.repairer.auto.local import directions
from vere_spec.repairer.auto.problem import Problem
from vere_spec.repairer.auto.pruning import MAX_PRUNED, Pruner
from vere_spec.repairer.goal import Target
from vere_spec.repairer.layer import Layer

if TYPE_CHECKING:  # it loads torch
    from vere_spec.repairer.auto.enclosure import Enclosure

PASSES, CLOSE = 30, 0.95
"""A fit takes so many cutting planes, or ends once its bound is this share of what they promise."""
SHRINKAGES = 0.1, 10, 1000
"""Of successive fits. Loose bounds spread in every direction, so they need a fit that heeds the sample's shape less."""
RAMP = 0.1
"""The correction fades out over this share of the way from the region to the sample's mean."""
STEEPNESS = 8
"""That for a band fades out so many times faster. Its rounding error grows in proportion."""
DEPTH = 0.25
"""The outputs are moved into a band by this further share of the way, which covers the move's own rounding."""
ROOM = 2
"""A correction is this many times what the bounds lack, which covers its own rounding."""


def with_detectors(problem: Problem, chain: list[int], fronts: Mapping[Target, Enclosure]) -> Network | None:
    """The body, corrected for each target; or None. `fronts` enclose the inputs of its `relu_tail`, the `chain`."""
    first = Layer(body := folded(problem.original, chain), chain[0])
    atoms = [target.region.condition.on_outputs for target in fronts]
    bands = [len(directions(rows)) > 1 for rows in atoms]
    if any(len(rows) > 2 or np.linalg.matrix_rank(rows) > 1 for rows in compress(atoms, bands)):
        return None
    counts = [len(fronts)] * (len(chain) - 2) + [len(fronts) + 3 * sum(bands)]
    if any(count > MAX_PRUNED * body.nodes[node].size for count, node in zip(counts, chain, strict=False)):
        return None
    features, detectors = problem.reference.values(body, first.cut), []
    for front in fronts.values():
        if (detector := _separator(features, front)) is None:
            return None
        detectors.append(detector)
    loss = problem.reference.loss_at(body, first.cut)
    pruner = Pruner(first.top.network, [node - first.cut for node in chain], loss, problem.task.rng)
    parameters, freed = pruner.free(counts)
    wiring = _Wiring(body, {node: parameters[node - first.cut] for node in chain}, freed)
    for (target, front), detector, is_band in zip(fronts.items(), detectors, bands, strict=True):
        (wiring.centre if is_band else wiring.push)(target, front, wiring.passed_on(detector))
    return unfolded(problem.original, chain, body.with_parameters(wiring.parameters))


def _separator(features: np.ndarray, front: Enclosure) -> np.ndarray | None:
    """Weights and then a bias that give at least 1 in the region, and `1 - 1 / RAMP` on average on the `features`.

    Of all such they vary least on the features, and so fire on the fewest by Chebyshev's bound: a one-sided minimax
    probability machine (Lanckriet et al., JMLR 2002).
    """
    best, highest = None, 0.0
    for shrinkage in SHRINKAGES:
        cuts, point = Cuts(features, 1, shrinkage, moves_mean=False), front.centre
        for _ in range(PASSES):
            weight, bias = cuts.add(np.ones((1, 1)), point, np.ones(1))
            lows, point = front.lowest(weight)
            if (low := lows[0] + bias[0]) > highest:
                best, highest = np.append(weight, bias - (1 - RAMP) * low) / (RAMP * low), low
            if not -np.inf < low < CLOSE or front.task.budget.spent:
                return best
    return best


class _Wiring:
    """Connects the freed neurons. A form is a row of weights and then a bias, on the last hidden layer's inputs."""

    def __init__(
        self, body: Network, parameters: dict[int, tuple[np.ndarray, np.ndarray]], freed: list[list[int]]
    ) -> None:
        self.parameters, self._chain, self._spare = parameters, list(parameters), list(map(iter, freed))
        self._body = body.with_parameters(parameters)

    def passed_on(self, detector: np.ndarray) -> np.ndarray:
        """The form that gives the detector's value wherever that is positive."""
        for node, spare in zip(self._chain[:-2], self._spare, strict=False):
            neuron, (weight, bias) = next(spare), self.parameters[node]
            weight[neuron], bias[neuron] = detector[:-1], detector[-1]
            detector = np.eye(1, len(bias) + 1, neuron)[0]
        return detector

    def push(self, target: Target, front: Enclosure, detector: np.ndarray) -> None:
        """One neuron moves the outputs away from all bad cases."""
        condition = target.region.condition
        direction = directions(condition.on_outputs)[0]
        lows = self._enclosed(front).lowest(condition.on_outputs)[0] + condition.offset
        steps = (target.margin - lows) / np.maximum(condition.on_outputs @ direction, 1e-300)
        self._connect(ROOM * max(0, *(steps[clause].min() for clause in condition.clauses)) * detector, direction)

    def centre(self, target: Target, front: Enclosure, detector: np.ndarray) -> None:
        """Move the outputs into a band, and take away as much of their tangent as they need to fit.

        Two neurons that differ by that change add just it, wherever both are on. Two more undo it beyond the region.
        """
        condition, cut = target.region.condition, self._chain[-2] - 1
        row, other = condition.on_outputs
        low, high = [1, -1] * self._enclosed(front).lowest(np.array([row, -row]))[0]
        least, most = (target.margin - condition.offset) * [1, (row @ row) / (row @ other)]
        share = np.clip(ROOM * (1 - (most - least) / (high - low + 1e-300)), 0, 1)
        inputs, top = self._enclosed(front, cut), self._body.tail(cut)
        assert top
        values = top.trace(inputs.centre)
        tangent, middle = top.gradients(values, row[None])[0][0], (low + high) / 2
        offset = row @ values[-1][0] - tangent @ values[0][0]
        radius = (1 - share) * (high - low) / 2
        radius += DEPTH * max(0, least + radius - middle, middle + radius - most) + share * (most - least)
        goal = np.clip(middle, least + radius, most - radius) if 2 * radius < most - least else (least + most) / 2
        change = np.append(-share * tangent, goal - middle + share * (middle - offset))
        forms, one = np.array([change, -change, -detector]), np.eye(1, len(detector), len(tangent))[0]
        *sizes, highest = -inputs.lowest(forms[:, :-1])[0] - forms[:, -1]
        for sign, gate in ((1, STEEPNESS * (detector - one) + one), (-1, STEEPNESS * (detector - highest * one) - one)):
            self._connect(1.1 * max(sizes) * gate + change, sign * row / (row @ row))
            self._connect(1.1 * max(sizes) * gate, -sign * row / (row @ row))

    def _enclosed(self, front: Enclosure, node: int | None = None) -> Enclosure:
        """The network as it is wired so far, up to `node`."""
        network = self._body.with_parameters(self.parameters)
        return front.extended(network if node is None else network.head(node))

    def _connect(self, form: np.ndarray, outgoing: np.ndarray) -> None:
        neuron, (weight, bias) = next(self._spare[-1]), self.parameters[self._chain[-2]]
        weight[neuron], bias[neuron] = form[:-1], form[-1]
        self.parameters[self._chain[-1]][0][:, neuron] = outgoing
