"""The default method where some rules are over two runs. It finds a start that meets those, and `Auto` goes on from it.

A construction is true whatever the other weights are, so `Auto` cannot break it. Training against violating pairs may
change less, but its proof may fail. The cheaper comes first.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from vere_spec.metrics.domain import Points
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.auto.method import Auto, problem_of
from vere_spec.repairer.auto.problem import ACCEPTABLE
from vere_spec.repairer.goal import Goal
from vere_spec.repairer.task import Proposal, Task
from vere_spec.repairer.tied.adversary import Adversary, has_margin
from vere_spec.repairer.tied.construction import Construction
from vere_spec.repairer.tied.gates import with_gates
from vere_spec.repairer.tied.training import STEPS, train
from vere_spec.repairer.weight_bounds import WeightBounds, bounded, is_within_bounds
from vere_spec.search.falsifier import affordable
from vere_spec.search.pairs import Pair, plain_inputs
from vere_spec.spec.property import Property

SHARES = 1.0, 0.25, 0.0
"""Of a hidden layer's neurons that carry the input, in the constructions that are tried."""
NEAR_MISS, LONGER = 2.0, 3
"""The best construction is trained again, for so many times as long, if its cost is too high but under the first."""
GAIN = 0.8
"""Training against pairs must bring the cost down to this share of a construction's."""
PROOF_SECONDS, ATTEMPTS = 2.0, 3
"""For a proof and for training against pairs, where a construction within the limits is there to fall back on."""
LATER_ATTEMPTS = 12
"""Where none is. A proof's time then doubles whenever it runs out."""


class Start(NamedTuple):
    body: Network
    """With the bounds that keep the constructed rules true."""
    cost: float


class Tied:
    def __init__(self, task: Task, model: Model) -> None:
        self._task, self._model, self._goal, self._problem = task, model, task.goal, problem_of(task)
        x = self._problem.reference.x
        self._x = x[task.rng.permutation(len(x))[: affordable(model.network, 2000) // 2]]
        if isinstance(rows := task.behaviour.domain, Points):  # points near them may lie beyond any rule's ranges
            self._x = self._x.clip(rows.x.min(axis=0), rows.x.max(axis=0))
        self._proposals = self._all_proposals()

    def propose(self, goal: Goal) -> Proposal | None:
        self._goal = goal
        return next(self._proposals, None)

    def _all_proposals(self) -> Iterator[Proposal]:
        constructed = self._constructions(list(self._goal.relations))
        least = constructed[0].cost if constructed else np.inf
        if least > self._problem.negligible:
            yield from self._trained(least)
        for start, following in zip_longest(constructed, constructed[1:]):
            yield from self._from(start, *((4 * PROOF_SECONDS, following.cost) if following else (np.inf, np.inf)))

    def _from(self, start: Start, seconds: float, fallback: float) -> Iterator[Proposal]:
        """Until a rule over two runs is not proved, or it misses a limit that the next start, by its cost, meets."""
        if seconds < np.inf:
            importlib.import_module("torch")  # which the proof needs, and which is not to use up its time
        slack = self._task.behaviour.slack
        if not self._goal.targets:
            yield Proposal(self._problem.whole(start.body), doubtful=start.cost > slack, proof_seconds=seconds)
            return
        auto = Auto(replace(self._problem, original=start.body, goal=self._goal))
        while (proposal := auto.propose(self._goal)) and not (proposal.doubtful and fallback < slack):
            yield replace(proposal, proof_seconds=seconds)
            if self._goal.setbacks:
                return

    def _trained(self, ceiling: float) -> Iterator[Proposal]:
        """Against the rules that compare values. Those on decisions leave no margin to train for."""
        rules, setbacks = self._goal.relations, self._goal.setbacks
        exact = [prop for prop in rules if prop in setbacks and not has_margin(rules[prop])]
        if len(exact) == len(rules) or not (starts := self._constructions(exact)):
            return
        adversaries = {p: Adversary(Pair.of(self._model, p), self._task) for p in rules if has_margin(rules[p])}
        start, seconds = starts[0], PROOF_SECONDS
        for _ in range(ATTEMPTS if ceiling < 1 else LATER_ATTEMPTS):
            if start.cost <= GAIN * ceiling and (failed := adversaries.keys() & setbacks.keys()):
                for prop in failed:
                    witness = setbacks[prop].witness
                    adversaries[prop].learn(plain_inputs(prop, witness) if witness else None)
                start = self._start(train(self._problem, start.body, adversaries.values()))
            if start.cost > GAIN * ceiling:
                return
            yield from self._from(start, seconds, ceiling)
            setbacks = self._goal.setbacks
            stalled = any(decision.timed_out for decision in setbacks.values())
            if not (setbacks and setbacks.keys() <= adversaries.keys()) or (stalled and ceiling < 1):
                return
            seconds *= 1 + stalled

    def _constructions(self, properties: Sequence[Property]) -> list[Start]:
        """The cheapest first. If that is near a limit, it is trained for longer."""
        found: list[Start] = []
        for network, constructions in self._bases(properties):
            for share in SHARES if any(each.has_carriers for each in constructions) else SHARES[-1:]:
                if found and (found[0].cost <= self._problem.negligible or self._task.budget.spent):
                    break
                if (body := self._constructed(network, constructions, share)) is not None:
                    found = sorted([*found, self._start(body)], key=lambda start: start.cost)
        is_copy = any(self._goal.relations[prop].other for prop in properties)
        if found and ACCEPTABLE < found[0].cost < NEAR_MISS and not is_copy:
            longer = self._start(train(self._problem, found[0].body, steps=LONGER * STEPS))
            found[0] = min(found[0], longer, key=lambda start: start.cost)
        return found

    def _bases(self, properties: Sequence[Property]) -> Iterator[tuple[Network, list[Construction]]]:
        """The whole network to construct on, plain and then with gates. To match a model it takes its weights."""
        network, layers, constructions = self._model.network, self._problem.layers, []
        for prop in properties:
            if (relation := self._goal.relations[prop]).kind != "matches":
                constructions.append(Construction(prop, relation, layers))
            elif _shapes(other := Pair.of(self._model, prop).second.network) == _shapes(network):
                network = network.with_layers_of(other, layers)
            else:
                return
        yield network, constructions
        gated = []
        for each in constructions if network.layers[0] in layers else ():
            network, gates = with_gates(network, each.relation.varied, each.box, self._x)
            gated.append(replace(each, gates=gates))
        if any(each.gates for each in gated):
            yield network, gated

    def _constructed(self, network: Network, constructions: list[Construction], share: float) -> Network | None:
        signs = [each.signs(network, self._x, share) for each in constructions]
        if None in signs:
            return None
        network = self._fitted(network, filter(None, signs))
        network = self._fitted(network, [each.sizes(network) for each in constructions])
        return self._body(network)

    def _fitted(self, network: Network, bounds: Iterable[WeightBounds]) -> Network:
        """The whole network within these further bounds."""
        body = self._body(reduce(bounded, bounds, network))
        body = body if is_within_bounds(body) else train(self._problem, body)
        return replace(network, nodes=body.nodes + network.nodes[len(body.nodes) :])

    def _body(self, network: Network) -> Network:
        return replace(self._problem.original, nodes=network.nodes[: len(self._problem.original.nodes)])

    def _start(self, body: Network) -> Start:
        return Start(body, self._problem.reference.cost(body))


def _shapes(network: Network) -> dict[int, tuple[int, ...]]:
    return {node: network.weighted(node).weight.shape for node in network.layers}
